"""Random floor, walls and lights of a room, in the room frame."""

import numpy as np
from numpy.random import Generator

from egoground.synth import materials
from egoground.synth.collision import UprightBox
from egoground.synth.materials import sample_choice
from egoground.synth.mesh import Material, Mesh
from egoground.synth.room import Light, Vector, shell
from egoground.synth.shapes import build_block
from egoground.synth.textures import sample_noise, scale_brightness


def sample_structure(
    rng: Generator,
    room_size: np.ndarray,
    partitions: list[UprightBox],
    floor_type: str,
    prefer_tiled_walls: bool,
) -> Mesh:
    """Sample the floor, ceiling and walls.

    Walls are tiled with probability 0.6 if `prefer_tiled_walls`, otherwise 0.06.
    """
    floor_material: Material
    if floor_type == "planks":
        floor_material = materials.make_plank_texture(rng)
    elif floor_type == "tiles":
        tile_count = int(rng.integers(4, 11))
        floor_material = materials.make_tile_texture(
            rng, materials.sample_color(rng, "tile"), tile_count, tile_count, rng.uniform(0.6, 0.95)
        )
    else:
        carpet_noise = sample_noise(rng, (384, 384), rng.uniform(0.6, 2)) + 0.4 * sample_noise(
            rng, (384, 384), 20
        )
        floor_material = scale_brightness(
            materials.sample_color(rng, "carpet"), 1 + rng.uniform(0.03, 0.13) * carpet_noise
        )
    wall_color = materials.sample_color(rng, "wall")
    if rng.random() < (0.6 if prefer_tiled_walls else 0.06):
        wall_material = materials.make_tile_texture(
            rng, wall_color, sample_choice(rng, [8, 12]), sample_choice(rng, [4, 6, 12]), 0.84
        )
    else:
        wall_material = scale_brightness(
            wall_color,
            1 + 0.008 * (sample_noise(rng, (256, 256), 1) + sample_noise(rng, (256, 256), 25)),
        )
    baseboard_color = sample_choice(
        rng, [materials.WHITE, wall_color, materials.sample_color(rng, "wood"), materials.GRAY]
    )
    width, depth, height = room_size
    room_shell = shell(
        (width, depth, height), floor_material, wall_material, baseboard_material=baseboard_color
    )
    partition_meshes = [
        build_block(partition.size, wall_material, tile_size_m=2).transform(partition.T_room_box)
        for partition in partitions
    ]
    return Mesh.concatenate([room_shell.translate((-width / 2, -depth / 2, 0)), *partition_meshes])


def sample_lighting(
    rng: Generator, room_size: np.ndarray, windows: list[UprightBox]
) -> tuple[list[Light], Vector]:
    """Sample a ceiling light, optional daylight at one of `windows`, and the ambient RGB."""
    color_shift = rng.uniform(-0.03, 0.12)
    tint = np.array([1 + color_shift, 1, 1 - 1.5 * color_shift])
    lamp_center = np.append(rng.uniform(-0.2, 0.2, 2) * room_size[:2], room_size[2] - 0.3)
    lamp_size = np.append(rng.uniform(0.1, 0.55) * room_size[:2], 0)
    intensity = rng.uniform(1.2, 3.2) * np.sqrt(room_size[0] * room_size[1] / 16)
    lights = [Light(tuple(lamp_center), tuple(lamp_size), tuple(intensity * tint))]
    if windows and rng.random() < 0.75:
        window = sample_choice(rng, windows)
        pane_box = window.make_relative_box(
            (0, -0.2, window.size[2] / 2), window.size * (0.9, 0, 0.9)
        )
        daylight_rgb = rng.uniform(0.4, 2) * np.array([0.93, 1, 1.1])
        lights.append(
            Light(
                tuple(pane_box.base_center),
                tuple(np.abs(pane_box.R_room_box @ pane_box.size)),
                tuple(daylight_rgb),
            )
        )
    red, green, blue = rng.uniform(0.28, 0.55) * np.sqrt(tint)
    return lights, (red, green, blue)
