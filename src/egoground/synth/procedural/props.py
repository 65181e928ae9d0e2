"""Procedural containers, textiles and small household objects."""

from functools import partial

import numpy as np
from numpy.random import Generator

from egoground.synth.materials import (
    BLACK,
    STEEL,
    WHITE,
    make_grid_texture,
    make_print_texture,
    sample_choice,
    sample_color,
    sample_material,
)
from egoground.synth.mesh import Material, Mesh
from egoground.synth.procedural.components import (
    BuilderRegistry,
    build_board,
    build_cloth_pile,
    build_pad,
    build_panel,
    build_vessel,
    concatenate_meshes,
)
from egoground.synth.procedural.storage import build_book_row
from egoground.synth.shapes import Size, build_cushion, build_cylinder, revolve_profile


def build_trash_can(rng: Generator, is_recycling_bin: bool = False) -> Mesh:
    width = rng.uniform(0.24, 0.5)
    is_round = rng.random() < 0.4
    size = width, width * (1 if is_round else rng.uniform(0.65, 0.9)), width * rng.uniform(1.1, 1.7)
    body_color = (
        (36, 84, int(rng.integers(150, 200))) if is_recycling_bin else sample_color(rng, "metal")
    )
    roundness = 1 if is_round else 0.3
    parts = [build_vessel(size, body_color, rng.uniform(0.72, 0.95), roundness)]
    style_sample = rng.random()
    if is_recycling_bin:
        parts.append(build_board((0.07, size[1] * 0.95, 0.07), WHITE, z=size[2] * 0.6))
    elif style_sample < 0.55:  # a liner folded over the rim
        liner = revolve_profile(
            [(1, 0), (1.02, 1), (0.9, 1), (0.85, -2)], sample_choice(rng, [BLACK, WHITE]), roundness
        )
        parts.append(
            liner.resize((size[0] * 1.03, size[1] * 1.03, 0.2)).translate((0, 0, size[2] - 0.195))
        )
    elif style_sample < 0.75:
        lid = revolve_profile([(1, 0), (0.95, 0.6), (0, 1)], body_color, roundness)
        parts.append(lid.resize((size[0], size[1], 0.05)).translate((0, 0, size[2])))
    return concatenate_meshes(*parts)


def build_box(rng: Generator) -> Mesh:
    width, _, height = size = rng.uniform(0.2, 0.5) * rng.uniform((1, 0.65, 0.4), (1.3, 1, 1))
    box_color = sample_color(rng, "cardboard" if rng.random() < 0.8 else "plastic")
    tape = build_board(
        (width + 0.002, 0.05, 0.05), sample_color(rng, "cardboard"), z=height - 0.049
    )
    return concatenate_meshes(
        build_panel(size, make_print_texture(rng, box_color, block_count=int(rng.integers(4)))),
        tape,
    )


def build_storage_bin(rng: Generator) -> Mesh:
    width, depth, height = size = rng.uniform((0.32, 0.26, 0.18), (0.65, 0.45, 0.42))
    lid = build_board((width, depth, 0.025), sample_color(rng, "plastic"), z=height)
    return concatenate_meshes(build_vessel(size, sample_color(rng, "plastic"), 0.88, 0.2), lid)


def build_basket(rng: Generator, min_size: Size, max_size: Size) -> Mesh:
    body_color = sample_color(rng, "cardboard" if rng.random() < 0.5 else "plastic")
    weave_texture = make_grid_texture(
        body_color, (body_color[0] // 2, body_color[1] // 2, body_color[2] // 2), 24, 36
    )
    return build_vessel(rng.uniform(min_size, max_size), weave_texture, 0.82, rng.uniform(0.3, 1))


def _build_handle(width: float, height: float, material: Material) -> Mesh:
    sides = [build_board((0.015, 0.02, height), material, sign * width / 2) for sign in (-1, 1)]
    return concatenate_meshes(*sides, build_board((width + 0.015, 0.02, 0.015), material, z=height))


def build_backpack(rng: Generator) -> Mesh:
    width, depth, height = size = rng.uniform((0.28, 0.16, 0.38), (0.37, 0.26, 0.52))
    material = sample_material(rng, "dark cloth")
    pocket = build_cushion(
        (width * 0.8, 0.12, height * 0.55), sample_choice(rng, [material, material, BLACK]), 0.5
    )
    straps = [
        build_pad((0.06, 0.04, height * 0.8), BLACK, sign * width / 4, depth / 2, 0.04)
        for sign in (-1, 1)
    ]
    handle = _build_handle(0.07, 0.05, BLACK).translate((0, depth / 5, height - 0.02))
    return concatenate_meshes(
        build_cushion(size, material, 0.6), pocket.translate((0, -depth / 2, 0.03)), handle, *straps
    )


def build_bag(rng: Generator) -> Mesh:
    width, depth, height = size = rng.uniform((0.28, 0.12, 0.22), (0.55, 0.28, 0.4))
    material = sample_material(rng, "cloth")
    handles = [
        _build_handle(width / 3, 0.11, material).translate((0, sign * depth / 5, height - 0.03))
        for sign in (-1, 1)
    ]
    return concatenate_meshes(build_cushion(size, material, rng.uniform(0.25, 0.6)), *handles)


def build_suitcase(rng: Generator) -> Mesh:
    width, depth, height = size = np.array([0.4, 0.24, 0.58]) * rng.uniform(0.88, 1.25, 3)
    material = sample_material(rng, "dark cloth")
    wheels = [
        build_board((0.04, depth * 0.8, 0.06), BLACK, sign * width * 0.38) for sign in (-1, 1)
    ]
    pocket = build_pad((width * 0.8, 0.04, height * 0.6), material, y=-depth / 2, z=0.1)
    handle = _build_handle(0.15, rng.choice([0.04, 0.04, 0.3]), STEEL).translate(
        (0, depth / 3, height + 0.03)
    )
    return concatenate_meshes(build_pad(size, material, z=0.04), pocket, handle, *wheels)


def build_pillow(rng: Generator) -> Mesh:
    depth = rng.uniform(0.34, 0.48)
    size = depth * rng.uniform(1, 1.55), depth, rng.uniform(0.12, 0.18)
    return build_cushion(
        size, WHITE if rng.random() < 0.3 else sample_material(rng, "cloth"), 0.3, bulge=0.75
    )


def build_book(rng: Generator) -> Mesh:
    width, depth, thickness = rng.uniform((0.14, 0.2, 0.02), (0.22, 0.29, 0.055))
    cover_texture = make_print_texture(rng, sample_color(rng, "saturated"), WHITE)
    pages = build_board((width - 0.004, depth + 0.001, thickness - 0.008), WHITE, 0.003, z=0.004)
    return concatenate_meshes(build_panel((width, depth, thickness), cover_texture), pages)


def build_books(rng: Generator) -> Mesh:
    if rng.random() < 0.5:
        return build_book_row(rng, rng.uniform(0.18, 0.5), 0.19, 0.27)
    stack, stack_height = [], 0.0
    for _ in range(rng.integers(3, 7)):
        stack.append(build_book(rng).rotate(rng.normal(0, 0.1)).translate((0, 0, stack_height)))
        stack_height = stack[-1].bounds[1, 2]
    return concatenate_meshes(*stack)


def build_bottle(rng: Generator) -> Mesh:
    radius, height = rng.uniform((0.031, 0.19), (0.05, 0.31))
    shoulder_height, neck_radius = height * rng.uniform(0.6, 0.8), radius * rng.uniform(0.35, 0.6)
    profile = [
        (0, 0),
        (radius, 0),
        (radius, shoulder_height),
        (neck_radius, height * 0.9),
        (neck_radius, height * 0.93),
    ]
    label = build_cylinder(
        2.03 * radius, shoulder_height / 2, sample_color(rng, "plastic")
    ).translate((0, 0, shoulder_height / 4))
    cap = build_cylinder(2.2 * neck_radius, height * 0.08, sample_color(rng, "plastic")).translate(
        (0, 0, height * 0.92)
    )
    return concatenate_meshes(
        revolve_profile(profile, sample_color(rng, "plastic")),
        cap,
        *[label] * int(rng.random() < 0.6),
    )


def build_cup(rng: Generator) -> Mesh:
    diameter, height, taper = rng.uniform((0.075, 0.085, 0.7), (0.1, 0.14, 1.1))
    body_color = sample_color(rng, "plastic")
    handle = (
        _build_handle(0.05, 0.035, body_color)
        .rotate(angle_y=np.pi / 2)
        .translate((diameter * 0.43, 0, height / 2))
    )
    return concatenate_meshes(
        build_vessel((diameter, diameter, height), body_color, min(taper, 1)),
        *[handle] * int(taper > 0.88),
    )


def build_dish(rng: Generator, diameter: float, height: float, taper: float, palette: str) -> Mesh:
    size = np.array([diameter, diameter, height * rng.uniform(0.85, 1.15)]) * rng.uniform(0.8, 1.25)
    return build_vessel(size, sample_color(rng, palette), taper)


def build_tissue_box(rng: Generator) -> Mesh:
    size = sample_choice(rng, [(0.23, 0.12, 0.08), (0.12, 0.12, 0.13)]) * rng.uniform(0.9, 1.1, 3)
    return concatenate_meshes(
        build_board(size, sample_material(rng, "cloth")),
        build_cloth_pile(rng, (0.09, 0.04, 0.06), WHITE).translate((0, 0, size[2])),
    )


def build_loose_cloth(rng: Generator, min_size: Size, max_size: Size) -> Mesh:
    return build_cloth_pile(rng, rng.uniform(min_size, max_size), sample_material(rng, "cloth"))


BUILDERS: BuilderRegistry = {
    "trash can": build_trash_can,
    "recycling bin": partial(build_trash_can, is_recycling_bin=True),
    "bucket": partial(build_dish, diameter=0.29, height=0.28, taper=0.78, palette="saturated"),
    "box": build_box,
    "storage bin": build_storage_bin,
    "basket": partial(build_basket, min_size=(0.26, 0.22, 0.14), max_size=(0.45, 0.34, 0.3)),
    "laundry basket": partial(build_basket, min_size=(0.4, 0.36, 0.35), max_size=(0.6, 0.45, 0.65)),
    "backpack": build_backpack,
    "bag": build_bag,
    "suitcase": build_suitcase,
    "pillow": build_pillow,
    "blanket": partial(build_loose_cloth, min_size=(0.55, 0.4, 0.07), max_size=(1.1, 0.7, 0.18)),
    "clothes": partial(build_loose_cloth, min_size=(0.35, 0.3, 0.07), max_size=(0.65, 0.5, 0.22)),
    "book": build_book,
    "books": build_books,
    "paper": lambda rng: build_panel(
        (0.21, 0.297, rng.uniform(0.01, 0.025)), make_print_texture(rng, WHITE, block_count=6)
    ),
    "bottle": build_bottle,
    "cup": build_cup,
    "bowl": partial(build_dish, diameter=0.2, height=0.08, taper=0.45, palette="plastic"),
    "plate": partial(build_dish, diameter=0.23, height=0.025, taper=0.6, palette="ceramic"),
    "pot": partial(build_dish, diameter=0.23, height=0.14, taper=0.97, palette="electronics"),
    "paper towel roll": lambda rng: build_cylinder(
        rng.uniform(0.1, 0.14), rng.uniform(0.23, 0.29), WHITE
    ),
    "tissue box": build_tissue_box,
}
