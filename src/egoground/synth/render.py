"""Ray-traced RGB-D rendering of a `Room` from camera poses."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8

from egoground.geometry.cameras import unproject_depth
from egoground.rgbd.scan import View
from egoground.synth.camera import Camera
from egoground.synth.lighting import (
    denoise_irradiance,
    sample_ambient_factor,
    sample_direct_light,
    upsample_irradiance,
)
from egoground.synth.room import Room
from egoground.synth.tracer import GAMMA, RayHits, RayTracer, Vectors
from egoground.utils.logging import track_progress

Pose = Float[np.ndarray, "4 4"]

_RAY_OFFSET_M = 0.002
"""Offset of secondary ray origins along the normal, which prevents self-intersection."""
_EMISSIVE_INTENSITY = 1.8


@dataclass(frozen=True)
class RenderQuality:
    supersampling: int = 1
    """Number of camera rays per color pixel along each image axis."""
    light_ray_count: int = 1
    """Number of secondary rays per hit point, for each light and for ambient occlusion."""
    denoise_passes: int = 3
    light_stride: int = 1
    """Irradiance is sampled at every `light_stride`-th ray along each axis, then upsampled."""


@dataclass(frozen=True, eq=False)
class RenderBuffers:
    """Per-ray color and geometry buffers, before tone mapping and sensor simulation."""

    linear_rgb: Float[np.ndarray, "h w 3"]
    depth_m: Float[np.ndarray, "h w"]
    item_indices: Int[np.ndarray, "h w"]
    emissive: Bool[np.ndarray, "h w"]
    normals_world: Float[np.ndarray, "h w 3"]
    rays_world: Float[np.ndarray, "h w 3"]


@dataclass(frozen=True, eq=False)
class Renderer:
    room: Room
    camera: Camera = field(default_factory=Camera)
    quality: RenderQuality = field(default_factory=RenderQuality)

    @cached_property
    def tracer(self) -> RayTracer:
        return RayTracer(self.room)

    def views(self, poses: Sequence[Pose], seed: int = 0) -> Iterator[View]:
        """Yield one view per T_world_cam in `poses`. The pixels are deterministic given `seed`."""
        K_color = self.camera.compute_intrinsics(self.camera.color_size)
        K_depth = self.camera.compute_intrinsics(self.camera.depth_size)
        for index, pose in enumerate(track_progress(poses, "Rendering views")):
            rgb = self.render_color(pose, np.random.default_rng([seed, index]))
            yield View(str(index), rgb, self.render_depth(pose), K_color, K_depth, pose)

    def render_depth(self, T_world_cam: Pose) -> Float[np.ndarray, "h w"]:
        return self.render_items_and_depth(T_world_cam, self.camera.depth_size)[1]

    def item_map(self, T_world_cam: Pose) -> Int[np.ndarray, "h w"]:
        """Return the index in `room.items` at each depth pixel, or -1 where there is no item."""
        return self.render_items_and_depth(T_world_cam, self.camera.depth_size)[0]

    def render_items_and_depth(
        self, T_world_cam: Pose, image_size: tuple[int, int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the item index and depth in meters per pixel, at `image_size` (width, height)."""
        hits, _ = self._cast_camera_rays(T_world_cam, image_size)
        item_indices = self.tracer.surface_item_indices[hits.surface_indices]
        return item_indices.reshape(image_size[::-1]), hits.distances.reshape(image_size[::-1])

    def render_color(
        self, T_world_cam: Pose, rng: np.random.Generator
    ) -> UInt8[np.ndarray, "h w 3"]:
        supersampling, (width, height) = self.quality.supersampling, self.camera.color_size
        buffers = self.render_buffers(T_world_cam, rng)
        # tanh tone mapping compresses highlights into [0, 1].
        tone_mapped_rgb = np.where(
            buffers.emissive[..., None],
            buffers.linear_rgb / _EMISSIVE_INTENSITY,
            np.tanh(buffers.linear_rgb),
        )
        pixels = (
            tone_mapped_rgb.reshape(height, supersampling, width, supersampling, 3)
            .sum(axis=1)
            .sum(axis=2)
            / supersampling**2
        )
        return np.rint(255 * pixels ** (1 / GAMMA)).astype(np.uint8)

    def render_buffers(self, T_world_cam: Pose, rng: np.random.Generator) -> RenderBuffers:
        tracer, supersampling, stride = (
            self.tracer,
            self.quality.supersampling,
            self.quality.light_stride,
        )
        width, height = (supersampling * size_px for size_px in self.camera.color_size)
        hits, directions = self._cast_camera_rays(T_world_cam, (width, height))
        face_normals, normals, albedo = (
            attribute.reshape(height, width, 3)
            for attribute in tracer.interpolate_attributes(hits, directions)
        )
        directions = directions.reshape(height, width, 3)
        depth_m, surface_indices = (
            hits.distances.reshape(height, width),
            hits.surface_indices.reshape(height, width),
        )

        sample_slice = np.s_[stride // 2 :: stride, stride // 2 :: stride]
        camera_center = T_world_cam[:3, 3].astype(np.float32)
        sample_points = (
            camera_center
            + directions[sample_slice] * depth_m[sample_slice][..., None]
            + _RAY_OFFSET_M * face_normals[sample_slice]
        )
        sample_normals = np.ascontiguousarray(normals[sample_slice])
        noisy_irradiance = self._sample_irradiance(
            sample_points.reshape(-1, 3), sample_normals.reshape(-1, 3), rng
        )
        pass_count = self.quality.denoise_passes
        irradiance = denoise_irradiance(
            noisy_irradiance.reshape(sample_points.shape), sample_points, sample_normals, pass_count
        )
        if stride > 1:
            irradiance = upsample_irradiance(
                irradiance,
                sample_points - camera_center,
                sample_normals,
                directions,
                depth_m,
                normals,
                stride,
            )
        emissive = tracer.emissive[surface_indices]
        irradiance[emissive] = _EMISSIVE_INTENSITY
        item_indices = tracer.surface_item_indices[surface_indices]
        return RenderBuffers(
            albedo * irradiance, depth_m, item_indices, emissive, face_normals, directions
        )

    def _cast_camera_rays(
        self, T_world_cam: Pose, image_size: tuple[int, int]
    ) -> tuple[RayHits, Vectors]:
        directions = _compute_rays_cam(self.camera, image_size) @ T_world_cam[:3, :3].T.astype(
            np.float32
        )
        return self.tracer.cast_rays(T_world_cam[:3, 3], directions), directions

    def _sample_irradiance(
        self, points: Vectors, normals: Vectors, rng: np.random.Generator
    ) -> Vectors:
        ambient_rgb = np.array(self.room.ambient_rgb, np.float32)
        irradiance_sum = np.zeros_like(points)
        for _ in range(self.quality.light_ray_count):
            irradiance_sum += ambient_rgb * sample_ambient_factor(self.tracer, points, normals, rng)
            for light in self.room.lights:
                irradiance_sum += sample_direct_light(self.tracer, light, points, normals, rng)
        return irradiance_sum / self.quality.light_ray_count


@lru_cache(maxsize=4)
def _compute_rays_cam(camera: Camera, image_size: tuple[int, int]) -> Vectors:
    """Return camera-frame ray directions with z = 1, so that hit distance equals depth."""
    rays = unproject_depth(camera.compute_intrinsics(image_size), np.ones(image_size[::-1]))
    return rays.reshape(-1, 3).astype(np.float32)
