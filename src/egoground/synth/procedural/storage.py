"""Procedural cabinets and shelves."""

from functools import partial
from itertools import pairwise, product

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from egoground.synth.materials import BLACK, STEEL, sample_choice, sample_color, sample_material
from egoground.synth.mesh import Material, Mesh
from egoground.synth.procedural.components import (
    BuilderRegistry,
    build_board,
    build_panel,
    concatenate_meshes,
)
from egoground.synth.shapes import Size


def build_cabinet_body(
    rng: Generator,
    size: ArrayLike,
    body_material: Material,
    row_count: int,
    column_count: int,
    has_top: bool = True,
) -> Mesh:
    """Build a cabinet of `size` with doors if `row_count` is 1, otherwise with drawers."""
    width, depth, height = np.asarray(size)
    handle_color, handle_length = (
        sample_choice(rng, [STEEL, STEEL, BLACK, (170, 140, 80)]),
        rng.uniform(0.03, 0.16),
    )
    plinth_height, has_inlay = rng.uniform(0.01, 0.09), rng.random() < 0.4
    gap_material = (np.asarray(body_material) * 0.45).astype(np.uint8)
    parts = [
        build_board((0.02, depth, height), body_material, sign * (width / 2 - 0.01))
        for sign in (-1, 1)
    ]
    parts += [
        build_board((width - 0.04, 0.02, height), body_material, y=depth / 2 - 0.01),
        build_board((width - 0.04, 0.01, height - 0.002), gap_material, y=0.012 - depth / 2),
        build_board((width - 0.04, depth - 0.002, plinth_height), body_material),
    ]
    if has_top:
        parts.append(
            build_board((width + 0.01, depth + 0.02, 0.022), body_material, z=height - 0.02)
        )
    cell_width, cell_height, y = (
        (width - 0.02) / column_count,
        (height - plinth_height - 0.02) / row_count,
        -depth / 2,
    )
    for row, column in product(range(row_count), range(column_count)):
        x, z = (column - (column_count - 1) / 2) * cell_width, plinth_height + row * cell_height
        parts.append(
            build_board(
                (cell_width - 0.009, 0.02, cell_height - 0.009), body_material, x, y, z + 0.005
            )
        )
        if has_inlay and cell_height > 0.3:
            inlay_material = (np.asarray(body_material) * 0.88).astype(np.uint8)
            parts.append(
                build_board(
                    (cell_width - 0.12, 0.024, cell_height - 0.12), inlay_material, x, y, z + 0.06
                )
            )
        if row_count > 1:
            parts.append(
                build_board(
                    (handle_length, 0.03, 0.018), handle_color, x, y - 0.02, z + cell_height * 0.62
                )
            )
        else:
            x += (cell_width / 2 - 0.045) * (-1) ** column
            parts.append(
                build_board(
                    (0.018, 0.03, handle_length),
                    handle_color,
                    x,
                    y - 0.02,
                    z + min(cell_height * 0.6, 1),
                )
            )
    return concatenate_meshes(*parts)


def build_cabinet(
    rng: Generator,
    min_size: Size,
    max_size: Size,
    drawer_height_m: float = 0,
    palette: str = "wood",
) -> Mesh:
    width, _, height = size = rng.uniform(min_size, max_size)
    row_count = max(round(height / drawer_height_m), 2) if drawer_height_m else 1
    column_count = max(round(width / (0.75 if drawer_height_m else 0.45)), 1)
    return build_cabinet_body(rng, size, sample_material(rng, palette), row_count, column_count)


def build_generic_cabinet(rng: Generator) -> Mesh:
    height_range = (0.65, 1.15) if rng.random() < 0.6 else (1.3, 2.1)
    palette = "wood" if rng.random() < 0.75 else "metal"
    return build_cabinet(
        rng, (0.45, 0.36, height_range[0]), (1.6, 0.6, height_range[1]), palette=palette
    )


def build_kitchen_cabinet(rng: Generator, is_upper: bool = False) -> Mesh:
    """Build a base or upper cabinet. Both consume `rng` identically, so equal seeds match."""
    body_material, width = sample_material(rng, "wood"), rng.uniform(0.8, 2.6)
    size = (
        (width, 0.33, rng.uniform(0.6, 0.9)) if is_upper else (width, 0.57, rng.uniform(0.85, 0.88))
    )
    return build_cabinet_body(rng, size, body_material, 1, round(width / 0.45), has_top=is_upper)


def build_counter(rng: Generator) -> Mesh:
    return build_board(
        (1.6, 0.62, 0.04), sample_material(rng, "stone" if rng.random() < 0.75 else "wood")
    )


def build_vanity(rng: Generator) -> Mesh:
    """Build a vanity whose last surface is the countertop, where the layout cuts the sink hole."""
    width, depth, height = size = rng.uniform((0.7, 0.52, 0.75), (1.5, 0.58, 0.85))
    cabinet = build_cabinet_body(
        rng, size, sample_material(rng, "wood"), 1, round(width / 0.4), has_top=False
    )
    return concatenate_meshes(
        cabinet,
        build_board((width + 0.02, depth + 0.04, 0.035), sample_material(rng, "stone"), z=height),
    )


def build_book_row(rng: Generator, length: float, depth: float, max_height: float) -> Mesh:
    """Build a row of upright books of `length`, in groups of equal height, spines facing -y."""
    group_edges = np.linspace(-length / 2, length / 2, max(round(length / 0.11), 1) + 1)
    book_groups = []
    for start, end in pairwise(group_edges):
        colors = np.array([sample_color(rng, "cloth") for _ in range(rng.integers(2, 6))], np.uint8)
        spine_texture = np.tile(colors.repeat(6, axis=0), (16, 1, 1))
        spine_texture[rng.integers(2, 5) : rng.integers(5, 12), 2::6] = (205, 198, 180)
        spine_texture[:, ::6] //= 2
        size = (end - start, depth * rng.uniform(0.8, 1), max_height * rng.uniform(0.7, 1))
        book_groups.append(build_panel(size, spine_texture, (start + end) / 2))
    return concatenate_meshes(*book_groups)


def build_shelves(rng: Generator, has_books: bool = False) -> Mesh:
    width, depth, height = rng.uniform((0.6, 0.27, 0.8), (1.4, 0.36 if has_books else 0.48, 2.1))
    is_rack = not has_books and rng.random() < 0.35
    body_material = sample_material(rng, "metal" if is_rack else "wood")
    shelf_heights = np.linspace(
        0.05, height - 0.025, round(height / (0.35 if has_books else 0.42)) + 1
    )
    parts = [
        build_board((width - 0.002, depth - 0.002, 0.025), body_material, z=z)
        for z in shelf_heights
    ]
    for x in (0.015 - width / 2, width / 2 - 0.015):
        if is_rack:
            parts += [
                build_board((0.03, 0.03, height), body_material, x, sign * (depth / 2 - 0.015))
                for sign in (-1, 1)
            ]
        else:
            parts.append(build_board((0.03, depth, height - 0.001), body_material, x))
    if not is_rack:
        parts.append(
            build_board((width - 0.004, 0.012, height - 0.002), body_material, y=depth / 2 - 0.005)
        )
    for z, next_z in pairwise(shelf_heights if has_books else []):
        length = (width - 0.07) * min(rng.uniform(0.45, 1.3), 1)
        x = rng.choice([-1, 1]) * (width - 0.07 - length) / 2
        book_row = build_book_row(rng, length, depth - 0.06, min(next_z - z - 0.05, 0.3))
        parts.append(book_row.translate((x, 0, z + 0.025)))
    return concatenate_meshes(*parts)


def build_wall_shelf(rng: Generator) -> Mesh:
    width, depth = rng.uniform((0.6, 0.22), (1.6, 0.32))
    body_material = sample_material(rng, "wood")
    brackets = [
        build_board((0.02, depth * 0.7, 0.1), body_material, sign * width / 3, depth * 0.15)
        for sign in (-1, 1)
    ]
    return concatenate_meshes(*brackets, build_board((width, depth, 0.03), body_material, z=0.1))


BUILDERS: BuilderRegistry = {
    "cabinet": build_generic_cabinet,
    "nightstand": partial(
        build_cabinet, min_size=(0.38, 0.35, 0.45), max_size=(0.6, 0.46, 0.68), drawer_height_m=0.25
    ),
    "dresser": partial(
        build_cabinet, min_size=(0.7, 0.42, 0.72), max_size=(1.6, 0.54, 1.25), drawer_height_m=0.23
    ),
    "wardrobe": partial(build_cabinet, min_size=(0.8, 0.52, 1.8), max_size=(1.9, 0.64, 2.2)),
    "file cabinet": partial(
        build_cabinet,
        min_size=(0.38, 0.46, 0.6),
        max_size=(0.55, 0.66, 1.35),
        drawer_height_m=0.32,
        palette="metal",
    ),
    "tv stand": partial(build_cabinet, min_size=(1.1, 0.38, 0.4), max_size=(1.9, 0.5, 0.65)),
    "kitchen cabinet": build_kitchen_cabinet,
    "kitchen cabinet.upper": partial(build_kitchen_cabinet, is_upper=True),
    "counter": build_counter,
    "bathroom vanity": build_vanity,
    "shelf": build_shelves,
    "shelf.wall": build_wall_shelf,
    "bookshelf": partial(build_shelves, has_books=True),
}
