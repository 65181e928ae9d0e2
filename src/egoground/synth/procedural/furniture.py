"""Procedural seats, beds and tables."""

from functools import partial

import numpy as np
from numpy.random import Generator

from egoground.synth.materials import BLACK, WHITE, sample_color, sample_material
from egoground.synth.mesh import Mesh
from egoground.synth.procedural.components import (
    BuilderRegistry,
    build_board,
    build_legs,
    build_pad,
    concatenate_meshes,
)
from egoground.synth.procedural.storage import build_cabinet_body
from egoground.synth.shapes import build_cushion, build_cylinder


def build_chair(rng: Generator) -> Mesh:
    width, depth, seat_height, height = rng.uniform(
        (0.42, 0.42, 0.41, 0.76), (0.56, 0.52, 0.46, 0.95)
    )
    frame_material = sample_material(rng, "wood" if rng.random() < 0.5 else "metal")
    seat_material = frame_material if rng.random() < 0.25 else sample_material(rng, "seat")
    bar_width, backrest_height = (
        rng.uniform(0.022, 0.045),
        rng.uniform(0.16, height - seat_height - 0.04),
    )
    backrest_parts = [
        build_pad(
            (width, rng.uniform(0.03, 0.07), backrest_height),
            seat_material,
            z=height - seat_height - backrest_height,
        )
    ]
    parts = [
        build_legs(width, depth, seat_height, bar_width, frame_material),
        build_pad((width, depth, 0.06), seat_material, z=seat_height - 0.02),
    ]
    has_arms = rng.random() < 0.35
    for x in (-(width - bar_width) / 2, (width - bar_width) / 2):
        backrest_parts.append(
            build_board(
                (bar_width, bar_width, height - seat_height - 0.03), frame_material, x, 0.015
            )
        )
        if has_arms:
            parts.append(build_board((0.04, depth, 0.025), frame_material, x, 0, seat_height + 0.2))
            parts.append(
                build_board(
                    (bar_width, bar_width, 0.2),
                    frame_material,
                    x,
                    (bar_width - depth) / 2,
                    seat_height,
                )
            )
    backrest = concatenate_meshes(*backrest_parts).rotate(angle_x=-rng.uniform(0.03, 0.2))
    return concatenate_meshes(*parts, backrest.translate((0, depth / 2 - bar_width, seat_height)))


def build_office_chair(rng: Generator) -> Mesh:
    width, seat_height, backrest_height = rng.uniform((0.45, 0.4, 0.33), (0.54, 0.48, 0.66))
    seat_material, base_yaw = sample_material(rng, "dark cloth"), rng.uniform(0, 2)
    base_color = sample_color(rng, "electronics")
    spoke = concatenate_meshes(
        build_board((0.31, 0.04, 0.03), base_color, 0.155, z=0.06),
        build_board((0.05,) * 3, BLACK, 0.29),
    )
    backrest = build_cushion(
        (width * 0.95, 0.08, backrest_height), seat_material, rng.uniform(0.25, 0.6)
    )
    parts = [
        *(spoke.rotate(base_yaw + 0.4 * np.pi * spoke_index) for spoke_index in range(5)),
        build_cylinder(0.05, seat_height - 0.06, base_color).translate((0, 0, 0.06)),
        build_cushion((width, width, 0.08), seat_material, 0.45).translate((0, 0, seat_height)),
        build_board((0.07, 0.03, 0.3), BLACK, y=width / 2 + 0.03, z=seat_height),
        backrest.rotate(angle_x=-rng.uniform(0, 0.2)).translate(
            (0, width / 2 - 0.03, seat_height + 0.11)
        ),
    ]
    if rng.random() < 0.7:
        for x in (-width / 2 - 0.03, width / 2 + 0.03):
            parts.append(build_board((0.025, 0.05, 0.22), BLACK, x, 0.04, seat_height))
            parts.append(build_pad((0.07, 0.27, 0.035), BLACK, x, 0, seat_height + 0.21))
    return concatenate_meshes(*parts)


def build_sofa(rng: Generator, seat_count_range: tuple[int, int] = (2, 4)) -> Mesh:
    seat_count = rng.integers(*seat_count_range)
    seat_width, depth, height, arm_width = rng.uniform(
        (0.52, 0.72, 0.72, 0.07), (0.7, 0.98, 0.95, 0.23)
    )
    leg_height, arm_height = rng.uniform((0.02, 0.52), (0.15, 0.68))
    upholstery, inner_width = sample_material(rng, "cloth"), seat_count * seat_width
    arm_material = sample_material(rng, "wood") if arm_width < 0.09 else upholstery
    roundness = rng.uniform(0.15, 0.45)
    parts = [
        build_legs(
            inner_width + arm_width,
            depth - 0.1,
            leg_height + 0.03,
            0.05,
            sample_material(rng, "wood"),
        ),
        build_board(
            (inner_width + arm_width, depth - 0.06, 0.3 - leg_height), upholstery, z=leg_height
        ),
        build_pad(
            (inner_width + arm_width, 0.16, height - 0.08 - leg_height),
            upholstery,
            y=depth / 2 - 0.08,
            z=leg_height,
        ),
    ]
    for x in (-(inner_width + arm_width) / 2, (inner_width + arm_width) / 2):
        parts.append(
            build_cushion(
                (arm_width, depth, arm_height - leg_height), arm_material, roundness
            ).translate((x, 0, leg_height))
        )
    for x in (np.arange(seat_count) - (seat_count - 1) / 2) * seat_width:
        parts.append(build_pad((seat_width, depth - 0.15, 0.16), upholstery, x, -0.075, 0.28))
        back_cushion = build_cushion(
            (seat_width, 0.19, height - 0.4), upholstery, roundness
        ).rotate(angle_x=-0.18)
        parts.append(back_cushion.translate((x, depth / 2 - 0.23, 0.41)))
    return concatenate_meshes(*parts)


def build_ottoman(rng: Generator) -> Mesh:
    width, depth, height = rng.uniform((0.42, 0.42, 0.3), (0.9, 0.62, 0.42))
    body = build_pad((width, depth, height), sample_material(rng, "cloth"), z=0.04)
    return concatenate_meshes(body, build_legs(width * 0.8, depth * 0.8, 0.07, 0.04, BLACK))


def build_bed(rng: Generator) -> Mesh:
    width, length = rng.uniform((0.9, 1.9), (1.85, 2.1))
    frame_height, headboard_height = rng.uniform((0.24, 0.75), (0.45, 1.25))
    frame_material, quilt_length = sample_material(rng, "wood"), length * rng.uniform(0.68, 1)
    sheet_material = WHITE if rng.random() < 0.6 else sample_material(rng, "cloth")
    quilt_material = WHITE if rng.random() < 0.25 else sample_material(rng, "cloth")
    quilt = build_cushion((width + 0.09, quilt_length, 0.36), quilt_material, 0.14)
    parts = [
        build_legs(width, length, frame_height, 0.06, frame_material),
        build_board((width, length, 0.16), frame_material, z=frame_height - 0.16),
        build_cushion((width, length, 0.2), sheet_material, 0.12).translate((0, 0, frame_height)),
        quilt.translate((0, (quilt_length - length) / 2 - 0.03, frame_height - 0.12)),
    ]
    if rng.random() < 0.8:
        parts.append(
            build_board((width + 0.06, 0.05, headboard_height), frame_material, y=length / 2 + 0.02)
        )
    if rng.random() < 0.25:
        parts.append(
            build_board(
                (width + 0.06, 0.04, frame_height + 0.3), frame_material, y=-length / 2 - 0.05
            )
        )
    return concatenate_meshes(*parts)


def build_table(rng: Generator, min_size: tuple[float, ...], max_size: tuple[float, ...]) -> Mesh:
    width, depth, height = rng.uniform(min_size, max_size)
    top_material, thickness = sample_material(rng, "wood"), rng.uniform(0.022, 0.05)
    frame_material = top_material if rng.random() < 0.55 else sample_color(rng, "metal")
    if rng.random() < 0.22:
        diameter = depth * 1.15
        tabletop = build_cylinder(diameter, thickness, top_material).translate(
            (0, 0, height - thickness)
        )
        return concatenate_meshes(
            tabletop,
            build_cylinder(0.08, height - thickness, frame_material),
            build_cylinder(diameter / 2, 0.03, frame_material),
        )
    inset = rng.uniform(0, 0.12)
    parts = [
        build_board((width, depth, thickness), top_material, z=height - thickness),
        build_legs(
            width - inset,
            depth - inset,
            height - thickness,
            rng.uniform(0.03, 0.07),
            frame_material,
        ),
    ]
    if height < 0.65 and rng.random() < 0.4:
        parts.append(
            build_board((width - inset - 0.01, depth - inset - 0.01, 0.02), top_material, z=0.13)
        )
    return concatenate_meshes(*parts)


def build_desk(rng: Generator) -> Mesh:
    width, depth, height = rng.uniform((1.05, 0.58, 0.69), (1.9, 0.8, 0.74))
    top_material = sample_material(rng, "wood")
    frame_material = top_material if rng.random() < 0.55 else sample_color(rng, "metal")
    parts = [build_board((width, depth, 0.03), top_material, z=height)]
    if rng.random() < 0.45:
        parts.append(build_legs(width - 0.04, depth - 0.04, height, 0.045, frame_material))
    else:
        parts += [
            build_board((0.03, depth - 0.04, height), frame_material, sign * (width / 2 - 0.03))
            for sign in (-1, 1)
        ]
        parts.append(
            build_board(
                (width - 0.06, 0.02, 0.4), frame_material, y=depth / 2 - 0.05, z=height - 0.4
            )
        )
    if rng.random() < 0.45:
        drawers = build_cabinet_body(
            rng, (0.38, depth - 0.08, height), frame_material, row_count=3, column_count=1
        )
        parts.append(drawers.translate((rng.choice([-1, 1]) * (width / 2 - 0.24), 0, 0)))
    return concatenate_meshes(*parts)


BUILDERS: BuilderRegistry = {
    "chair": build_chair,
    "office chair": build_office_chair,
    "armchair": partial(build_sofa, seat_count_range=(1, 2)),
    "sofa": build_sofa,
    "ottoman": build_ottoman,
    "bed": build_bed,
    "table": partial(build_table, min_size=(0.8, 0.65, 0.71), max_size=(2.4, 1.15, 0.77)),
    "coffee table": partial(build_table, min_size=(0.75, 0.48, 0.36), max_size=(1.3, 0.72, 0.48)),
    "side table": partial(build_table, min_size=(0.4, 0.38, 0.45), max_size=(0.62, 0.56, 0.64)),
    "desk": build_desk,
}
