"""Primitive meshes that need no assets. Sizes are (width, depth, height) in meters."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import trimesh
from jaxtyping import Float
from numpy.typing import ArrayLike

from egoground.geometry.transforms import normalize_vectors
from egoground.synth.mesh import Material, Mesh, Surface, as_texture

Size = tuple[float, float, float]


(_CUBE,) = Mesh.from_trimesh(trimesh.creation.box(), (0, 0, 0)).surfaces
_SEGMENT_COUNT = 20


def build_block(
    size: ArrayLike, material: Material, tile_size_m: float | None = None, emissive: bool = False
) -> Mesh:
    """Build a cuboid. The texture repeats every `tile_size_m`, or spans each face if it is None."""
    uv_scale = 1 if tile_size_m is None else np.divide(size, tile_size_m)
    uv = project_box_uv((_CUBE.triangles + 0.5) * uv_scale, _CUBE.normals[:, 0])
    triangles = np.add(_CUBE.triangles, (0, 0, 0.5)) * size
    return Mesh((Surface(triangles, _CUBE.normals, uv, as_texture(material), emissive=emissive),))


def project_box_uv(
    triangles: Float[np.ndarray, "n 3 3"], normals: Float[np.ndarray, "n 3"]
) -> Float[np.ndarray, "n 3 2"]:
    """Project each of `triangles` along the coordinate axis closest to its normal (box mapping)."""
    face_axes = np.array([[1, 2], [0, 2], [0, 1]])[np.abs(normals).argmax(axis=1)]
    return np.take_along_axis(triangles, face_axes[:, None], axis=2)


def build_sphere(diameter: float, material: Material) -> Mesh:
    return Mesh.from_trimesh(trimesh.creation.icosphere(), material).resize([diameter] * 3)


def build_cylinder(diameter: float, height: float, material: Material) -> Mesh:
    return revolve_profile(
        [(0, 0), (diameter / 2, 0), (diameter / 2, height), (0, height)], material
    )


def build_grid_surface(points: Float[np.ndarray, "h w 3"], material: Material) -> Mesh:
    """Triangulate a grid of `points` with smooth normals and one texture across the grid."""
    normals = normalize_vectors(np.cross(np.gradient(points, axis=0), np.gradient(points, axis=1)))
    row_count, column_count, _ = points.shape
    v, u = np.mgrid[0 : 1 : row_count * 1j, 0 : 1 : column_count * 1j]
    quad_start_indices = (
        np.arange(row_count * column_count)
        .reshape(row_count, column_count)[:-1, :-1]
        .reshape(-1, 1)
    )
    faces = np.add(
        quad_start_indices, [0, 1, column_count + 1, 0, column_count + 1, column_count]
    ).reshape(-1, 3)
    grids = points, normals, np.dstack([u, v])
    triangles, normals, uv = (grid.reshape(row_count * column_count, -1)[faces] for grid in grids)
    return Mesh((Surface(triangles, normals, uv, as_texture(material)),))


def revolve_profile(
    profile: Sequence[tuple[float, float]], material: Material, roundness: float = 1
) -> Mesh:
    """Revolve (radius, z) `profile` about z. The cross-section is square as `roundness` nears 0."""
    profile_points = np.array(profile)
    # Extra points near both ends of each segment keep the normals sharp at corners.
    segment_fractions = np.array([0, 0.02, 0.98])[:, None]
    dense_points = (
        profile_points[:-1, None] + segment_fractions * np.diff(profile_points, axis=0)[:, None]
    )
    radius, z = np.vstack([dense_points.reshape(-1, 2), profile_points[-1]]).T[..., None]
    x, y = _evaluate_superellipse(np.linspace(0, 2 * np.pi, _SEGMENT_COUNT + 1), roundness)
    return build_grid_surface(np.dstack(np.broadcast_arrays(radius * x, radius * y, z)), material)


def build_cushion(
    size: ArrayLike, material: Material, roundness: float = 0.25, bulge: float = 0
) -> Mesh:
    """Build a rounded box (superellipsoid). `bulge=1` tapers it toward the rim, like a pillow."""
    radius, z = _evaluate_superellipse(
        np.linspace(-np.pi / 2, np.pi / 2, 13)[:, None], roundness + bulge
    )
    x, y = _evaluate_superellipse(np.linspace(0, 2 * np.pi, 25), roundness)
    points = np.dstack(np.broadcast_arrays(radius * x, radius * y, z + 1)) * np.divide(size, 2)
    (surface,) = build_grid_surface(points, material).surfaces
    uv = project_box_uv(surface.triangles, surface.normals[:, 2]) / 0.5
    return Mesh((replace(surface, uv=uv),))


def _evaluate_superellipse(angle: np.ndarray, roundness: float) -> tuple[np.ndarray, np.ndarray]:
    x, y = np.cos(angle).round(9), np.sin(angle).round(9)
    return np.sign(x) * np.abs(x) ** roundness, np.sign(y) * np.abs(y) ** roundness


def table(size: Size = (1.2, 0.7, 0.74), material: Material = (150, 105, 65)) -> Mesh:
    """Build a four-legged table of `size`."""
    width, depth, height = size
    thickness = 0.04
    top = build_block((width, depth, thickness), material).translate((0, 0, height - thickness))
    leg = build_block((thickness, thickness, height - thickness), material)
    x, y = width / 2 - thickness, depth / 2 - thickness
    return Mesh.concatenate(
        [top, *(leg.translate((*leg_xy, 0)) for leg_xy in product((-x, x), (-y, y)))]
    )


def chair(size: Size = (0.45, 0.45, 0.9), material: Material = (60, 90, 150)) -> Mesh:
    """Build a chair of `size` that faces -y, with the seat at half its height."""
    width, depth, height = size
    backrest = build_block((width, 0.04, height / 2), material).translate(
        (0, depth / 2 - 0.02, height / 2)
    )
    return Mesh.concatenate([table((width, depth, height / 2), material), backrest])
