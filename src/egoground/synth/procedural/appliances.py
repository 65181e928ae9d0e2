"""Procedural electronics, kitchen appliances, lamps and plumbing fixtures."""

from functools import partial
from itertools import product

import numpy as np
from numpy.random import Generator

from egoground.synth.materials import (
    BLACK,
    GRAY,
    STEEL,
    WHITE,
    make_artwork_texture,
    make_grid_texture,
    make_print_texture,
    sample_color,
)
from egoground.synth.mesh import Mesh
from egoground.synth.procedural.components import (
    BuilderRegistry,
    build_board,
    build_disk,
    build_pad,
    build_panel,
    build_vessel,
    concatenate_meshes,
)
from egoground.synth.shapes import build_cushion, build_cylinder, revolve_profile
from egoground.synth.textures import sample_noise, scale_brightness


def build_screen(rng: Generator, width_range: tuple[float, float], stand_height: float) -> Mesh:
    """Build a display on a stand of about `stand_height`, or without a stand if it is 0."""
    width, case_color = rng.uniform(*width_range), sample_color(rng, "electronics")
    height, bezel_width = width * rng.uniform(0.57, 0.68), rng.uniform(0.012, 0.028)
    display_texture = scale_brightness((24, 26, 30), 1 + 0.25 * sample_noise(rng, (32, 32), 7))
    if rng.random() < 0.22:
        display_texture = (
            make_artwork_texture(rng)
            if rng.random() < 0.5
            else make_print_texture(rng, (200, 212, 230), block_count=8)
        )
    stand_height *= rng.uniform(0.7, 1.3)
    parts = [
        build_board((width, 0.04, height), case_color, z=stand_height),
        build_panel(
            (width - 2 * bezel_width, 0.004, height - 2 * bezel_width),
            display_texture,
            y=-0.02,
            z=stand_height + bezel_width,
        ),
    ]
    if stand_height:
        parts.append(build_board((0.07, 0.03, stand_height + height / 2), case_color, y=0.035))
        parts.append(build_pad((width * 0.42, 0.19, 0.018), case_color, y=0.02))
    return concatenate_meshes(*parts)


def build_keyboard(rng: Generator, width: float = 0.44) -> Mesh:
    case_color = sample_color(rng, "electronics")
    key_texture = make_grid_texture(
        case_color, (74, 74, 78) if sum(case_color) < 300 else (245, 245, 245), 6, 19
    )
    return build_panel(
        (width * rng.uniform(0.85, 1.05), width / 3, rng.uniform(0.018, 0.03)), key_texture
    )


def build_laptop(rng: Generator) -> Mesh:
    width, case_color = rng.uniform(0.3, 0.38), sample_color(rng, "electronics")
    depth = width * 0.68
    lid = build_screen(rng, (width, width), 0).resize((width, 0.012, depth))
    keyboard = build_panel(
        (width * 0.85, depth * 0.45, 0.02),
        make_grid_texture(case_color, (48, 48, 52), 5, 13),
        y=depth * 0.14,
    )
    open_lid = lid.rotate(angle_x=-rng.uniform(0.1, 0.5)).translate((0, depth / 2, 0.015))
    return concatenate_meshes(build_board((width, depth, 0.018), case_color), keyboard, open_lid)


def build_computer_tower(rng: Generator) -> Mesh:
    width, depth, height = size = rng.uniform((0.16, 0.36, 0.34), (0.22, 0.48, 0.47))
    case_color = sample_color(rng, "electronics")
    drive_bays = build_panel(
        (width * 0.85, 0.01, height * 0.3),
        make_grid_texture(case_color, GRAY, 3, 1),
        0,
        -depth / 2,
        height * 0.62,
    )
    vent = build_panel(
        (width * 0.8, 0.01, height * 0.35),
        make_grid_texture(BLACK, case_color, 9, 7),
        0,
        -depth / 2,
        0.03,
    )
    return concatenate_meshes(build_board(size, case_color), drive_bays, vent)


def build_printer(rng: Generator, min_size: tuple[float, ...], max_size: tuple[float, ...]) -> Mesh:
    width, depth, height = rng.uniform(min_size, max_size)
    case_color, lid_color, lid_height = (
        sample_color(rng, "appliance"),
        sample_color(rng, "electronics"),
        min(height * 0.25, 0.14),
    )
    parts = [
        build_board((width, depth, height - 2 * lid_height), case_color),
        build_board(
            (width * 0.85, depth * 0.8, lid_height), BLACK, y=depth * 0.1, z=height - 2 * lid_height
        ),
        build_pad((width, depth, lid_height), lid_color, z=height - lid_height),
        build_panel(
            (width * 0.4, 0.1, 0.02),
            make_grid_texture(GRAY, WHITE, 3, 6),
            width / 4,
            -depth / 2,
            height - lid_height,
        ),
        build_board((0.22, 0.2, 0.008), WHITE, y=-depth * 0.35, z=height - 2 * lid_height),
    ]
    for z in np.arange(0.04, height - 2 * lid_height - 0.03, 0.16):
        parts.append(build_board((width * 0.94, 0.01, 0.012), BLACK, y=-depth / 2, z=z))
    return concatenate_meshes(*parts)


def build_telephone(rng: Generator) -> Mesh:
    case_color = sample_color(rng, "electronics")
    keypad = build_panel((0.11, 0.13, 0.044), make_grid_texture(case_color, STEEL, 5, 4), 0.035)
    handset = build_cushion((0.055, 0.21, 0.04), case_color, 0.5).translate((-0.065, 0, 0.04))
    return concatenate_meshes(build_board((0.2, 0.19, 0.04), case_color), keypad, handset).rotate(
        angle_x=rng.uniform(0.1, 0.5)
    )


def build_speaker(rng: Generator) -> Mesh:
    width, depth, height = size = np.array([0.15, 0.17, 0.27]) * rng.uniform(0.7, 1.5)
    cones = [
        build_disk(width * diameter_ratio, 0.006, (70, 70, 74)).translate(
            (0, -depth / 2, height * height_ratio)
        )
        for diameter_ratio, height_ratio in ((0.75, 0.33), (0.35, 0.77))
    ]
    return concatenate_meshes(build_board(size, sample_color(rng, "electronics")), *cones)


def build_refrigerator(rng: Generator) -> Mesh:
    is_compact = rng.random() < 0.2
    width, depth, height = rng.uniform((0.6, 0.6, 1.5), (0.9, 0.75, 1.85))
    if is_compact:
        width, depth, height = rng.uniform((0.46, 0.46, 0.6), (0.55, 0.55, 0.88))
    case_color, divider_z = sample_color(rng, "appliance"), height * rng.choice([0.33, 0.68])
    parts = [build_board((width, depth - 0.06, height), case_color, y=0.03)]
    for z, door_height in (
        ((0.04, height - 0.04),)
        if is_compact
        else ((0.04, divider_z - 0.05), (divider_z, height - divider_z))
    ):
        door_texture = make_print_texture(rng, case_color, block_count=rng.choice([0, 0, 2]))
        parts.append(
            build_panel((width, 0.05, door_height), door_texture, y=0.025 - depth / 2, z=z)
        )
        parts.append(
            build_board(
                (0.025, 0.04, door_height / 2),
                STEEL,
                0.06 - width / 2,
                -depth / 2 - 0.02,
                z + door_height / 4,
            )
        )
    return concatenate_meshes(*parts)


def build_kitchen_appliance(rng: Generator, is_stove: bool) -> Mesh:
    """Build a stove if `is_stove`, otherwise a dishwasher."""
    width, case_color = rng.uniform(0.58, 0.77) if is_stove else 0.6, sample_color(rng, "appliance")
    parts = [
        build_board((width, 0.6, 0.89), case_color),
        build_board((width * 0.8, 0.04, 0.025), STEEL, y=-0.32, z=0.7),
        build_panel(
            (width, 0.01, 0.09),
            make_grid_texture(sample_color(rng, "electronics"), GRAY, 1, 7),
            y=-0.3,
            z=0.78,
        ),
        build_board((width, 0.006, 0.08), BLACK, y=-0.3),
    ]
    if is_stove:
        parts.append(build_board((width * 0.72, 0.01, 0.3), BLACK, y=-0.3, z=0.3))
        parts.append(build_board((width, 0.06, rng.uniform(0.02, 0.2)), case_color, y=0.27, z=0.89))
        for x, y in product((-width / 4, width / 4), (-0.16, 0.1)):
            parts.append(
                build_cylinder(rng.uniform(0.15, 0.21), 0.012, (44, 44, 46)).translate((x, y, 0.89))
            )
    return concatenate_meshes(*parts)


def build_microwave(rng: Generator) -> Mesh:
    width, depth, height = size = rng.uniform((0.44, 0.32, 0.25), (0.6, 0.42, 0.34))
    case_color, y = sample_color(rng, "appliance"), -depth / 2
    pane = build_board(
        (width * 0.62, 0.008, height * 0.7), (22, 22, 24), -width * 0.12, y, height * 0.15
    )
    keypad = build_panel(
        (width * 0.19, 0.008, height * 0.8),
        make_grid_texture(case_color, GRAY, 6, 3),
        width * 0.37,
        y,
        height * 0.1,
    )
    return concatenate_meshes(build_board(size, case_color), pane, keypad)


def build_lamp(rng: Generator, height_range: tuple[float, float]) -> Mesh:
    height, radius, shade_height = rng.uniform(
        (height_range[0], 0.11, 0.16), (height_range[1], 0.21, 0.28)
    )
    stem_radius = 0.013 if height > 1 else rng.uniform(0.012, 0.08)
    base_profile = [
        (0, 0),
        (radius * 0.6, 0),
        (radius * 0.6, 0.02),
        (0.015, 0.03),
        (stem_radius, height * 0.25),
    ]
    stem = revolve_profile(
        [*base_profile, (0.01, height - shade_height), (0.01, height - shade_height / 2)],
        sample_color(rng, "metal"),
    )
    shade_profile = [(radius, height - shade_height), (radius * rng.uniform(0.5, 1), height)]
    return concatenate_meshes(
        stem,
        revolve_profile(
            shade_profile, sample_color(rng, "ceramic" if rng.random() < 0.75 else "cloth")
        ),
    )


def _build_faucet(y: float, z: float) -> Mesh:
    spout = build_board((0.025, 0.13, 0.02), STEEL, 0, y - 0.055, z + 0.09)
    return concatenate_meshes(build_cylinder(0.035, 0.11, STEEL).translate((0, y, z)), spout)


def build_basin(rng: Generator) -> Mesh:
    """Build a basin whose faucet extends 0.11 m above the rim."""
    width, depth, height = rng.uniform((0.42, 0.36, 0.13), (0.62, 0.44, 0.18))
    body_color = STEEL if rng.random() < 0.45 else sample_color(rng, "ceramic")
    profile = [(0, 0), (0.6, 0), (0.8, 0.95), (0.82, 1), (1, 1), (1, 0.93)]
    bowl = revolve_profile(profile, body_color, roundness=rng.uniform(0.2, 0.4)).resize(
        (width, depth, height)
    )
    return concatenate_meshes(
        bowl, build_cylinder(0.05, 0.004, BLACK), _build_faucet(depth / 2 - 0.025, height)
    )


def build_sink(rng: Generator) -> Mesh:
    bowl, pedestal_height = build_basin(rng), rng.uniform(0.64, 0.72)
    return concatenate_meshes(
        build_cylinder(0.18, pedestal_height, WHITE).translate((0, 0.06, 0)),
        bowl.translate((0, 0, pedestal_height)),
    )


def build_toilet(rng: Generator) -> Mesh:
    body_color, length = sample_color(rng, "ceramic"), rng.uniform(0.46, 0.54)
    profile = [(0.62, 0), (0.55, 0.4), (0.95, 0.8), (1, 1), (0.68, 1), (0.3, 0.55), (0, 0.5)]
    lid = build_cushion((0.37, length - 0.04, 0.03), body_color, 0.8)
    if rng.random() < 0.5:
        lid = lid.translate((0, 0, 0.4))
    else:
        lid = lid.rotate(angle_x=np.pi / 2).center_base().translate((0, length / 2 - 0.03, 0.4))
    tank = build_pad(
        (rng.uniform(0.38, 0.5), 0.19, rng.uniform(0.34, 0.44)),
        body_color,
        y=length / 2 + 0.08,
        z=0.37,
    )
    trap = build_board((0.2, 0.3, 0.38), body_color, y=length / 2)
    return concatenate_meshes(
        revolve_profile(profile, body_color, 0.85).resize((0.37, length, 0.4)), lid, tank, trap
    )


def build_bathtub(rng: Generator) -> Mesh:
    profile = [(1, 0), (1, 1), (0.86, 1), (0.72, 0.15), (0, 0.15)]
    size = rng.uniform((1.45, 0.7, 0.38), (1.75, 0.8, 0.56))
    return revolve_profile(profile, sample_color(rng, "ceramic"), roundness=0.15).resize(size)


def build_kettle(rng: Generator) -> Mesh:
    body_color, height = sample_color(rng, "appliance"), rng.uniform(0.17, 0.24)
    jug = revolve_profile(
        [(0, 0), (0.085, 0), (0.06, height), (0.015, height + 0.02), (0, height + 0.035)],
        body_color,
    )
    handle = build_vessel((0.11, 0.12, 0.025), BLACK, 1).rotate(angle_x=np.pi / 2)
    return concatenate_meshes(
        jug,
        handle.translate((0.07, 0.012, height * 0.6)),
        build_board((0.05, 0.03, 0.03), body_color, -0.07, z=height - 0.04),
    )


BUILDERS: BuilderRegistry = {
    "monitor": partial(build_screen, width_range=(0.42, 0.68), stand_height=0.12),
    "tv": partial(build_screen, width_range=(0.75, 1.3), stand_height=0.07),
    "tv.wall": partial(build_screen, width_range=(0.9, 1.6), stand_height=0),
    "keyboard": build_keyboard,
    "computer mouse": lambda rng: build_cushion(
        (0.065, 0.11, 0.038), sample_color(rng, "electronics"), 0.8
    ),
    "laptop": build_laptop,
    "computer tower": build_computer_tower,
    "printer": partial(build_printer, min_size=(0.38, 0.32, 0.2), max_size=(0.52, 0.46, 0.42)),
    "copier": partial(build_printer, min_size=(0.58, 0.58, 1.0), max_size=(0.9, 0.72, 1.2)),
    "telephone": build_telephone,
    "speaker": build_speaker,
    "refrigerator": build_refrigerator,
    "stove": partial(build_kitchen_appliance, is_stove=True),
    "dishwasher": partial(build_kitchen_appliance, is_stove=False),
    "microwave": build_microwave,
    "kettle": build_kettle,
    "lamp": partial(build_lamp, height_range=(0.4, 0.7)),
    "floor lamp": partial(build_lamp, height_range=(1.35, 1.8)),
    "sink": build_sink,
    "sink.inset": build_basin,
    "toilet": build_toilet,
    "bathtub": build_bathtub,
}
