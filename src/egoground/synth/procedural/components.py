"""Components shared by procedural models. (x, y, z) is the center of a component's base."""

from collections.abc import Callable
from itertools import product

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from egoground.synth.mesh import Material, Mesh
from egoground.synth.shapes import (
    build_block,
    build_cushion,
    build_cylinder,
    build_grid_surface,
    revolve_profile,
)
from egoground.synth.textures import sample_noise

BuilderRegistry = dict[str, Callable[[Generator], Mesh]]


def concatenate_meshes(*meshes: Mesh) -> Mesh:
    return Mesh.concatenate(list(meshes))


def build_board(
    size: ArrayLike, material: Material, x: float = 0, y: float = 0, z: float = 0
) -> Mesh:
    return build_block(size, material, tile_size_m=0.6).translate((x, y, z))


def build_panel(
    size: ArrayLike, material: Material, x: float = 0, y: float = 0, z: float = 0
) -> Mesh:
    """Build a cuboid of `size` with the full texture of `material` mapped to each face."""
    return build_block(size, material).translate((x, y, z))


def build_pad(
    size: ArrayLike, material: Material, x: float = 0, y: float = 0, z: float = 0
) -> Mesh:
    return build_cushion(size, material).translate((x, y, z))


def build_legs(
    width: float, depth: float, height: float, thickness: float, material: Material
) -> Mesh:
    leg_positions = product(
        *((-(extent - thickness) / 2, (extent - thickness) / 2) for extent in (width, depth))
    )
    return concatenate_meshes(
        *(build_board((thickness, thickness, height), material, x, y) for x, y in leg_positions)
    )


def build_disk(diameter: float, thickness: float, material: Material) -> Mesh:
    """Build a disk centered on the y axis that extends from y = 0 to y = -`thickness`."""
    return build_cylinder(diameter, thickness, material).rotate(angle_x=np.pi / 2)


def build_vessel(
    size: ArrayLike, material: Material, taper: float = 0.8, roundness: float = 1
) -> Mesh:
    """Build an open container of `size`. `taper` is the ratio of base width to top width."""
    profile = [(0, 0), (taper, 0), (1, 1), (0.93, 1), (0.93 * taper, 0.05), (0, 0.05)]
    return revolve_profile(profile, material, roundness).resize(size)


def build_drape(rng: Generator, size: ArrayLike, material: Material, fold_count: float) -> Mesh:
    """Build a hanging cloth of `size` with `fold_count` vertical folds."""
    z, x = np.mgrid[0:1:5j, 0 : 1 : (int(fold_count * 6) + 4) * 1j]
    phase = 2 * np.pi * fold_count * x + 1.1 * sample_noise(rng, x.shape, (2, 3))
    return build_grid_surface(np.dstack([x, np.sin(phase) * (1 - 0.4 * z), z]), material).resize(
        size
    )


def build_cloth_pile(rng: Generator, size: ArrayLike, material: Material) -> Mesh:
    """Build a crumpled cloth of `size` from a dome with radial and height noise."""
    radius, angle = np.mgrid[0:1:10j, 0 : 2 * np.pi : 33j]
    boundary_radius = 1 + 0.16 * np.resize(sample_noise(rng, (32,), 1.5), 33)
    x, y = radius * boundary_radius * np.cos(angle), radius * boundary_radius * np.sin(angle)
    height_noise = sample_noise(rng, (32, 32), (1.2, 2.5))[
        (x * 10 + 16).astype(int) % 32, (y * 10 + 16).astype(int) % 32
    ]
    return build_grid_surface(
        np.dstack([x, y, (1 - radius**4) * (4 + height_noise).clip(0)]), material
    ).resize(size)
