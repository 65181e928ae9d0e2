"""Ray casting with Embree, and interpolation of surface attributes at the hit points."""

from dataclasses import dataclass
from importlib import import_module

import numba
import numpy as np
from jaxtyping import Float, Int

from egoground.errors import InputError
from egoground.synth.room import Room

Vectors = Float[np.ndarray, "n 3"]

GAMMA = 2.2
_LINEAR_FROM_SRGB = (np.arange(256, dtype=np.float32) / 255) ** GAMMA


def require_embree() -> None:
    """Raise `InputError` if the optional dependency embreex cannot be imported."""
    try:
        import_module("embreex")
    except ImportError as error:
        raise InputError(
            "Rendering needs embreex, which is not installed. Install the `synth` extra: "
            "pip install 'egoground[synth]'. embreex has no wheel for Linux on ARM."
        ) from error


@dataclass(frozen=True, eq=False)
class RayHits:
    surface_indices: Int[np.ndarray, "n"]
    """-1 for rays that hit nothing."""
    triangle_indices: Int[np.ndarray, "n"]
    distances: Float[np.ndarray, "n"]
    """In units of the length of the ray direction; 0 for rays that hit nothing."""
    u: Float[np.ndarray, "n"]
    v: Float[np.ndarray, "n"]
    """`u` and `v` are the barycentric weights of the triangle's second and third vertices."""


class RayTracer:
    """Embree scene of a room. Per-surface arrays end with an entry for misses, at index -1."""

    def __init__(self, room: Room) -> None:
        require_embree()
        from embreex.mesh_construction import TriangleMesh
        from embreex.rtcore_scene import EmbreeScene

        meshes = [room.structure, *(item.mesh.transform(item.T_world_item) for item in room.items)]
        surfaces = [surface for mesh in meshes for surface in mesh.surfaces]
        surface_textures = [
            *(surface.texture for surface in surfaces),
            np.zeros((1, 1, 3), np.uint8),
        ]
        unique_textures = list({id(texture): texture for texture in surface_textures}.values())
        index_by_id = {id(texture): index for index, texture in enumerate(unique_textures)}
        texture_indices = [index_by_id[id(texture)] for texture in surface_textures]
        self.surface_item_indices = np.array(
            [*(index for index, mesh in enumerate(meshes, -1) for _ in mesh.surfaces), -1]
        )
        self.emissive = np.array([*(surface.emissive for surface in surfaces), True])
        texture_albedos = [
            _LINEAR_FROM_SRGB[texture[::5, ::5]].mean(axis=(0, 1)) for texture in unique_textures
        ]
        self.mean_albedo = np.array(texture_albedos)[texture_indices]

        triangle_counts = [len(surface.triangles) for surface in surfaces]
        self._triangle_surface_indices = np.append(
            np.repeat(np.arange(len(triangle_counts)), triangle_counts), -1
        )
        self._triangles = np.concatenate(
            [surface.triangles for surface in surfaces], dtype=np.float32
        )
        self._normals = np.concatenate([surface.normals for surface in surfaces], dtype=np.float32)
        self._uv = np.concatenate([surface.uv for surface in surfaces], dtype=np.float32)
        self._texels = np.concatenate([texture.reshape(-1, 3) for texture in unique_textures])
        texture_shapes = np.array([texture.shape[:2] for texture in unique_textures])
        self._texture_shapes = texture_shapes[texture_indices]
        self._texel_offsets = np.append(0, texture_shapes.prod(axis=1).cumsum())[texture_indices]
        self._scene = EmbreeScene(robust=True)
        TriangleMesh(self._scene, self._triangles)

    def cast_rays(self, origins: Vectors, directions: Vectors) -> RayHits:
        intersections = self._scene.run(
            np.ascontiguousarray(np.broadcast_to(origins, directions.shape), dtype=np.float32),
            np.ascontiguousarray(directions, dtype=np.float32),
            output=True,
        )
        triangle_indices = np.where(intersections["geomID"] < 0, -1, intersections["primID"])
        distances, u, v = (
            np.where(triangle_indices < 0, 0, intersections[key]) for key in ("tfar", "u", "v")
        )
        return RayHits(
            self._triangle_surface_indices[triangle_indices], triangle_indices, distances, u, v
        )

    def interpolate_attributes(
        self, hits: RayHits, directions: Vectors
    ) -> tuple[Vectors, Vectors, Vectors]:
        """Return face normals, shading normals and linear albedo. Normals face the ray origin."""
        hit_arrays = hits.surface_indices, hits.triangle_indices, hits.u, hits.v
        geometry_arrays = self._triangles, self._normals, self._uv
        texture_arrays = self._texels, self._texture_shapes, self._texel_offsets
        return _interpolate_attributes(*hit_arrays, directions, *geometry_arrays, *texture_arrays)


def dot_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("...i,...i->...", a, b)


@numba.njit(cache=True, nogil=True, fastmath=True)
def _interpolate_attributes(
    surface_indices: np.ndarray,
    triangle_indices: np.ndarray,
    u: np.ndarray,
    v: np.ndarray,
    directions: Vectors,
    triangles: Float[np.ndarray, "t 3 3"],
    normals: Float[np.ndarray, "t 3 3"],
    uv: Float[np.ndarray, "t 3 2"],
    texels: np.ndarray,
    texture_shapes: np.ndarray,
    texel_offsets: np.ndarray,
) -> tuple[Vectors, Vectors, Vectors]:
    face_normals, shading_normals, albedo = np.zeros((3, len(u), 3), np.float32)
    for ray_index in range(len(u)):
        t = triangle_indices[ray_index]
        if t < 0:
            continue
        a, b, c = 1 - u[ray_index] - v[ray_index], u[ray_index], v[ray_index]
        face_dot_view = face_dot_shading = face_norm_sq = shading_norm_sq = 0.0
        for k in range(3):
            i, j = (k + 1) % 3, (k + 2) % 3
            face_component = (triangles[t, 1, i] - triangles[t, 0, i]) * (
                triangles[t, 2, j] - triangles[t, 0, j]
            )
            face_component -= (triangles[t, 1, j] - triangles[t, 0, j]) * (
                triangles[t, 2, i] - triangles[t, 0, i]
            )
            shading_component = a * normals[t, 0, k] + b * normals[t, 1, k] + c * normals[t, 2, k]
            face_normals[ray_index, k], shading_normals[ray_index, k] = (
                face_component,
                shading_component,
            )
            face_dot_view -= face_component * directions[ray_index, k]
            face_dot_shading += face_component * shading_component
            face_norm_sq += face_component * face_component
            shading_norm_sq += shading_component * shading_component
        face_scale = np.copysign(1 / np.sqrt(face_norm_sq + 1e-30), face_dot_view)
        shading_scale = np.copysign(
            1 / np.sqrt(shading_norm_sq + 1e-30), face_dot_view * face_dot_shading
        )
        height, width = (
            texture_shapes[surface_indices[ray_index], 0],
            texture_shapes[surface_indices[ray_index], 1],
        )
        texture_u = a * uv[t, 0, 0] + b * uv[t, 1, 0] + c * uv[t, 2, 0]
        texture_v = a * uv[t, 0, 1] + b * uv[t, 1, 1] + c * uv[t, 2, 1]
        row = max(min(int((1 - texture_v + np.floor(texture_v)) * height), height - 1), 0)
        column = max(min(int((texture_u - np.floor(texture_u)) * width), width - 1), 0)
        texel_index = texel_offsets[surface_indices[ray_index]] + row * width + column
        for k in range(3):
            face_normals[ray_index, k] *= face_scale
            shading_normals[ray_index, k] *= shading_scale
            albedo[ray_index, k] = _LINEAR_FROM_SRGB[texels[texel_index, k]]
    return face_normals, shading_normals, albedo
