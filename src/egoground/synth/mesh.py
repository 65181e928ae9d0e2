"""Textured triangle meshes. A model has its base at z = 0, is centered on z and faces -y."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import trimesh
from jaxtyping import Float, UInt8
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from egoground.geometry.rotations import euler_to_matrix
from egoground.geometry.transforms import make_transform, transform_points

Color = tuple[int, int, int]
"""sRGB, 0 to 255."""

Material = Color | UInt8[np.ndarray, "h w 3"]
"""A uniform color or a texture."""

_CREASE_ANGLE_RAD = np.radians(40)


@dataclass(frozen=True, eq=False)
class Surface:
    """Two-sided triangles that share one material."""

    triangles: Float[np.ndarray, "n 3 3"]
    normals: Float[np.ndarray, "n 3 3"]
    uv: Float[np.ndarray, "n 3 2"]
    """Texture coordinates: (0, 0) is bottom left, (1, 1) is top right; other values wrap."""
    texture: UInt8[np.ndarray, "h w 3"]
    name: str = ""
    emissive: bool = False
    """Whether the surface is rendered unshaded and transmits light, like a window pane."""


@dataclass(frozen=True, eq=False)
class Mesh:
    surfaces: tuple[Surface, ...]

    @classmethod
    def from_trimesh(cls, source_mesh: trimesh.Trimesh, material: Material, name: str = "") -> Self:
        """Convert `source_mesh`, with smooth normals except across `_CREASE_ANGLE_RAD` creases."""
        uv = getattr(source_mesh.visual, "uv", None)
        uv = np.zeros((len(source_mesh.vertices), 2)) if uv is None else uv
        normals = _compute_corner_normals(source_mesh)
        return cls(
            (
                Surface(
                    source_mesh.triangles,
                    normals,
                    uv[source_mesh.faces],
                    as_texture(material),
                    name,
                ),
            )
        )

    @classmethod
    def concatenate(cls, meshes: list[Self]) -> Self:
        return cls(tuple(surface for mesh in meshes for surface in mesh.surfaces))

    @cached_property
    def triangles(self) -> Float[np.ndarray, "n 3 3"]:
        return np.concatenate([surface.triangles for surface in self.surfaces], dtype=float)

    @cached_property
    def bounds(self) -> Float[np.ndarray, "2 3"]:
        coordinates = np.ascontiguousarray(self.triangles.reshape(-1, 3).T)
        return np.array([coordinates.min(axis=1), coordinates.max(axis=1)])

    @property
    def size(self) -> Float[np.ndarray, "3"]:
        return np.ptp(self.bounds, axis=0)

    def transform(self, T_new_old: Float[np.ndarray, "4 4"]) -> Self:
        """Apply the invertible affine map `T_new_old`. Normals are not renormalized."""
        normal_matrix = np.linalg.inv(T_new_old[:3, :3])

        def transform_surface(surface: Surface) -> Surface:
            # NumPy multiplies (n, 3) arrays faster than (n, 3, 3) ones.
            triangles = transform_points(T_new_old, surface.triangles.reshape(-1, 3)).reshape(
                -1, 3, 3
            )
            normals = (surface.normals.reshape(-1, 3) @ normal_matrix).reshape(-1, 3, 3)
            return replace(surface, triangles=triangles, normals=normals)

        return type(self)(tuple(map(transform_surface, self.surfaces)))

    def translate(self, offset: ArrayLike) -> Self:
        return type(self)(
            tuple(
                replace(surface, triangles=surface.triangles + offset) for surface in self.surfaces
            )
        )

    def rotate(self, angle_z: float = 0, angle_x: float = 0, angle_y: float = 0) -> Self:
        """Rotate about the origin by angles in radians: first about y, then x, then z."""
        R_new_old = euler_to_matrix(np.array([angle_z, angle_x, angle_y], float))
        return self.transform(make_transform(R_new_old, np.zeros(3)))

    def center_base(self) -> Self:
        """Translate the bottom center of the bounding box to the origin."""
        min_corner, max_corner = self.bounds
        return self.translate(-np.append((min_corner + max_corner)[:2] / 2, min_corner[2]))

    def resize(self, size: ArrayLike) -> Self:
        """Scale the bounding box to `size` (width, depth, height) and center its base."""
        scale = np.divide(size, self.size, out=np.ones(3), where=self.size > 0)
        return self.center_base().transform(np.diag([*scale, 1]))

    def replace_material(self, material: Material, name_substring: str = "") -> Self:
        """Apply `material` to the surfaces whose name contains `name_substring`."""
        texture = as_texture(material)
        return type(self)(
            tuple(
                replace(surface, texture=texture) if name_substring in surface.name else surface
                for surface in self.surfaces
            )
        )


def as_texture(material: Material) -> UInt8[np.ndarray, "h w 3"]:
    texture = np.asarray(material, dtype=np.uint8)
    return texture.reshape(1, 1, 3) if texture.ndim == 1 else texture


def _compute_corner_normals(mesh: trimesh.Trimesh) -> Float[np.ndarray, "n 3 3"]:
    """Average, per triangle corner, the normals of adjacent faces within `_CREASE_ANGLE_RAD`."""
    # Mesh files duplicate vertices at texture seams, so vertices are merged by position.
    _, vertex_ids = trimesh.grouping.unique_rows(mesh.vertices / mesh.scale, digits=6)
    corner_indices = np.arange(mesh.faces.size)
    incidence = csr_array(
        (np.ones(len(corner_indices)), (corner_indices, vertex_ids[mesh.faces].ravel()))
    )
    target_corners, neighbor_corners = (incidence @ incidence.T).nonzero()
    face_normals = mesh.face_normals
    cosine = np.einsum(
        "ij,ij->i", face_normals[target_corners // 3], face_normals[neighbor_corners // 3]
    )
    # The sign corrects for neighboring faces with inconsistent winding order.
    weight = np.sign(cosine) * (np.abs(cosine) > np.cos(_CREASE_ANGLE_RAD))
    weight *= (mesh.face_angles * np.sqrt(mesh.area_faces)[:, None]).ravel()[neighbor_corners]
    normal_sums = (
        csr_array(
            (weight, (target_corners, neighbor_corners // 3)),
            shape=(len(corner_indices), len(face_normals)),
        )
        @ face_normals
    )
    length = np.linalg.norm(normal_sums, axis=1, keepdims=True)
    return (normal_sums / length.clip(1e-30)).reshape(-1, 3, 3)
