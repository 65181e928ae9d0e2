"""Parametric windows, doors, pictures, clocks and bookshelves, with the back face at y = 0."""

from itertools import pairwise

import numpy as np

from egoground.synth.mesh import Color, Material, Mesh
from egoground.synth.shapes import Size, build_block, build_cylinder, build_sphere

_WHITE = (243, 242, 238)
_BOOK_COLORS: list[Color] = [
    (150, 45, 42), (40, 70, 110), (222, 208, 178), (52, 98, 80), (205, 150, 55), (55, 52, 58),
    (232, 230, 224), (120, 150, 170),
]  # fmt: skip


def build_picture(
    width: float, height: float, artwork: Material, frame_material: Material = (48, 38, 32)
) -> Mesh:
    mat_width = 0.055
    return Mesh.concatenate(
        [
            build_frame(width, height, 0.025, 0.035, frame_material),
            build_slab((width - 0.01, 0.015, height - 0.01), _WHITE, z=0.005),
            build_slab(
                (width - 2 * mat_width, 0.018, height - 2 * mat_width), artwork, z=mat_width
            ),
        ]
    )


def build_window(width: float, height: float, outdoor_texture: Material) -> Mesh:
    """Build a window whose emissive pane shows `outdoor_texture`.

    The pane transmits lights placed behind it, so the wall needs no opening.
    """
    return Mesh.concatenate(
        [
            build_slab(
                (width - 0.02, 0.012, height - 0.02), outdoor_texture, z=0.01, emissive=True
            ),
            build_frame(width, height, 0.075, 0.06, _WHITE),
            build_slab((0.06, 0.05, height), _WHITE),
            build_slab((width, 0.035, 0.03), _WHITE, z=height * 0.36),
            build_slab((width, 0.035, 0.03), _WHITE, z=height * 0.66),
            build_slab((width + 0.1, 0.12, 0.035), _WHITE),
        ]
    )


def build_door(
    width: float = 0.96, height: float = 2.1, material: Material = (150, 104, 66)
) -> Mesh:
    """Build a closed four-panel door with its casing."""
    casing_width, stile_width = 0.07, 0.12
    leaf_width = width - 2 * casing_width - 0.01
    parts = [
        build_slab((leaf_width, 0.025, height - casing_width - 0.015), material, z=0.01),
        build_slab((width, 0.055, casing_width), _WHITE, z=height - casing_width),
    ]
    panel_width = (leaf_width - 3 * stile_width) / 2
    for sign in (-1, 1):
        parts.append(
            build_slab((casing_width, 0.055, height), _WHITE, x=sign * (width - casing_width) / 2)
        )
        for z, panel_height in ((0.1 * height, 0.3 * height), (0.48 * height, 0.42 * height)):
            molding = build_frame(
                panel_width, panel_height, 0.022, 0.04, _darken_material(material)
            )
            parts.append(molding.translate((sign * (panel_width + stile_width) / 2, 0, z)))
    brass_color, x = (205, 180, 110), leaf_width / 2 - 0.06
    parts += [
        build_slab((0.045, 0.03, 0.17), brass_color, x, 0.9),
        build_sphere(0.06, brass_color).translate((x, -0.06, 0.98)),
    ]
    return Mesh.concatenate(parts)


def build_clock(diameter: float = 0.36) -> Mesh:
    """Build a round wall clock that shows 10:10."""
    mark_color = (30, 30, 34)

    def build_radial_bar(hour: float, start_radius: float, length: float, width: float) -> Mesh:
        bar = build_slab(
            (width * diameter, 0.046, length * diameter), mark_color, z=start_radius * diameter
        )
        return bar.rotate(angle_y=hour * np.pi / 6)

    dial = Mesh.concatenate(
        [build_cylinder(diameter, 0.04, mark_color), build_cylinder(0.9 * diameter, 0.043, _WHITE)]
    )
    hour_marks = [build_radial_bar(hour, 0.34, 0.075, 0.02) for hour in range(12)]
    hands = [build_radial_bar(10.17, -0.04, 0.26, 0.03), build_radial_bar(2, -0.05, 0.37, 0.02)]
    return Mesh.concatenate([dial.rotate(angle_x=np.pi / 2), *hour_marks, *hands]).translate(
        (0, 0, diameter / 2)
    )


def build_bookshelf(
    size: Size, rng: np.random.Generator, material: Material = (176, 132, 88)
) -> Mesh:
    """Build open shelves of `size`, each partly filled with random books."""
    width, depth, height = size
    board_thickness = 0.025
    shelf_heights = np.linspace(board_thickness, height - board_thickness, round(height / 0.35) + 1)
    parts = [
        build_frame(width, height, board_thickness, depth, material),
        build_slab((width, 0.02, height), material),
    ]
    for z, next_z in pairwise(shelf_heights):
        parts.append(
            build_slab((width - board_thickness, depth - 0.005, board_thickness), material, z=z)
        )
        x, sign = board_thickness - width / 2, rng.choice([-1, 1])
        end_x = x + rng.uniform(0.6, 0.9) * (width - 2 * board_thickness)
        while x < end_x:
            book_width, book_height = (
                rng.uniform(0.022, 0.05),
                rng.uniform(0.58, 0.82) * (next_z - z),
            )
            spine_texture = np.tile(_BOOK_COLORS[rng.integers(len(_BOOK_COLORS))], (16, 1, 1))
            spine_texture[rng.integers(2, 6) :: 9] = (215, 200, 160)
            book_size = (book_width - 0.002, depth * rng.uniform(0.78, 0.92), book_height)
            parts.append(
                build_slab(
                    book_size, spine_texture, sign * (x + book_width / 2), z + board_thickness
                )
            )
            x += book_width
    return Mesh.concatenate(parts)


def build_slab(
    size: Size, material: Material, x: float = 0, z: float = 0, emissive: bool = False
) -> Mesh:
    return build_block(size, material, emissive=emissive).translate((x, -size[1] / 2, z))


def build_frame(
    width: float, height: float, bar_width: float, depth: float, material: Material
) -> Mesh:
    uprights = [
        build_slab((bar_width, depth, height), material, x=sign * (width - bar_width) / 2)
        for sign in (-1, 1)
    ]
    rails = [
        build_slab((width - 2 * bar_width, depth, bar_width), material, z=z)
        for z in (0, height - bar_width)
    ]
    return Mesh.concatenate(uprights + rails)


def _darken_material(material: Material) -> Material:
    return (np.asarray(material) * 0.8).astype(np.uint8)
