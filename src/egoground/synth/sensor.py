"""Noise model of a consumer RGB-D camera, applied to noise-free render buffers."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numba
import numpy as np
from jaxtyping import Float, UInt8
from numpy.random import Generator
from scipy.spatial.transform import Rotation

from egoground.geometry.transforms import make_transform, normalize_vectors
from egoground.synth.render import Pose, RenderBuffers
from egoground.synth.textures import sample_noise
from egoground.synth.tracer import dot_product

_MAX_INTENSITY, _LUT_SIZE = 4.0, 8192
_TONE_CURVE = (255 * np.tanh(np.linspace(0, _MAX_INTENSITY, _LUT_SIZE)) ** 0.54).astype(np.float32)
"""Lookup table from linear intensity to 8-bit value, with higher contrast than sRGB."""
_MIN_RANGE_M = 0.35
_EDGE_DEPTH_RATIO = 0.04
"""Relative depth difference between adjacent pixels that marks a depth discontinuity."""


@dataclass(frozen=True)
class SensorModel:
    """Noise parameters of one camera, constant over a scan."""

    max_range_m: float
    depth_std_at_1m_m: float
    hole_fraction: float
    flying_pixel_fraction: float
    """Fraction of edge pixels with interpolated depth. An equal fraction is invalidated."""
    blur_px: float
    color_noise_std: float
    mean_brightness: float
    vignette: float
    saturation: float
    pose_std_m: float

    @classmethod
    def sample_parameters(cls, rng: Generator) -> Self:
        return cls(
            max_range_m=rng.uniform(4.5, 8),
            depth_std_at_1m_m=rng.uniform(0.0005, 0.0018),
            hole_fraction=rng.uniform(0, 0.03),
            flying_pixel_fraction=rng.uniform(0.05, 0.35),
            blur_px=rng.uniform(0.3, 1.8),
            color_noise_std=rng.uniform(0.5, 3),
            mean_brightness=rng.uniform(0.24, 0.44),
            vignette=rng.uniform(0, 0.35),
            saturation=rng.uniform(0.7, 1),
            pose_std_m=rng.uniform(0.001, 0.006),
        )

    def simulate_color(self, buffers: RenderBuffers, rng: Generator) -> UInt8[np.ndarray, "h w 3"]:
        """Return 8-bit RGB with auto-exposure, white balance jitter, motion blur and noise."""
        brightness = buffers.linear_rgb[::8, ::8].clip(0, 1).mean() + 1e-3
        exposure = (self.mean_brightness / brightness) ** 0.7 * rng.lognormal(0, 0.12)
        gains = (exposure * rng.lognormal(0, 0.03, 3)).astype(np.float32)
        blur_angle = rng.normal(0, 0.6)
        blur_length_px = rng.exponential(self.blur_px) * buffers.linear_rgb.shape[1] / 512
        motion_offsets = (
            np.linspace(-0.5, 0.5, 4)[:, None]
            * blur_length_px
            * np.array([np.sin(blur_angle), np.cos(blur_angle)])
        )
        # The four extra offsets model the lens point spread function and also antialias edges.
        kernel_offsets = np.rint(
            np.vstack([motion_offsets, [[0, 1], [1, 0], [0, -1], [-1, 0]]])
        ).astype(np.int64)
        kernel_weights = np.repeat(np.array([0.17, 0.08], np.float32), 4)
        color_noise = self.color_noise_std * np.roll(
            _get_color_noise(buffers.depth_m.shape), rng.integers(2**20)
        )
        return _apply_image_pipeline(
            buffers.linear_rgb,
            gains,
            self.vignette,
            self.saturation,
            kernel_offsets,
            kernel_weights,
            color_noise,
        )

    def simulate_depth(self, buffers: RenderBuffers, rng: Generator) -> Float[np.ndarray, "h w"]:
        """Return noisy depth at half the resolution of `buffers`, with 0 at invalid pixels."""
        block_depths = np.stack([buffers.depth_m[y::2, x::2] for y in (0, 1) for x in (0, 1)])
        min_depth, max_depth = block_depths.min(axis=0), block_depths.max(axis=0)
        on_edge = max_depth - min_depth > _EDGE_DEPTH_RATIO * min_depth
        uniform_samples = rng.random(min_depth.shape, np.float32)
        flying_pixel_depth = (
            min_depth + (max_depth - min_depth) * uniform_samples / self.flying_pixel_fraction
        )
        depth = np.where(
            on_edge,
            np.where(uniform_samples < self.flying_pixel_fraction, flying_pixel_depth, min_depth),
            block_depths.mean(axis=0),
        )
        depth = depth + self.depth_std_at_1m_m * depth**2 * sample_noise(rng, depth.shape, 0.9)

        incidence_cosines = np.abs(
            dot_product(
                buffers.normals_world[::2, ::2], normalize_vectors(buffers.rays_world[::2, ::2])
            )
        )
        is_dark = buffers.linear_rgb[::2, ::2] @ np.ones(3, np.float32) < 0.036
        hole_noise = sample_noise(rng, depth.shape, len(depth) / 45)
        is_invalid = on_edge & (uniform_samples > 1 - self.flying_pixel_fraction)
        hole_threshold = np.quantile(hole_noise[::4, ::4], 1 - self.hole_fraction)
        is_invalid |= hole_noise + 0.9 * is_dark > hole_threshold
        is_invalid |= buffers.emissive[::2, ::2] & (hole_noise > -0.5)
        is_invalid |= incidence_cosines < 0.1 + 0.03 * hole_noise
        is_invalid |= (depth < _MIN_RANGE_M) | (depth > self.max_range_m + 0.1 * hole_noise)
        return np.where(is_invalid, 0, depth).astype(np.float32)

    def perturb_pose(self, T_room_cam: Pose, rng: Generator) -> Pose:
        """Add tracking error: translation of `pose_std_m`, and as much at 2 m from rotation."""
        rotation_noise, translation_noise = rng.normal(0, self.pose_std_m, (2, 3))
        return T_room_cam @ make_transform(
            Rotation.from_rotvec(rotation_noise / 2).as_matrix(), translation_noise
        )


@lru_cache(maxsize=2)
def _get_color_noise(shape: tuple[int, int]) -> Float[np.ndarray, "h w 3"]:
    """Return a cached unit Gaussian noise image. Rolling it is much cheaper than resampling."""
    return np.random.default_rng(0).standard_normal((*shape, 3), np.float32)


@numba.njit(cache=True, nogil=True, fastmath=True)
def _apply_image_pipeline(
    linear_rgb: np.ndarray,
    gains: np.ndarray,
    vignette: float,
    saturation: float,
    kernel_offsets: np.ndarray,
    kernel_weights: np.ndarray,
    color_noise: np.ndarray,
) -> np.ndarray:
    height, width, _ = linear_rgb.shape
    pixels = np.empty((height, width, 3), np.uint8)
    for y in range(height):
        for x in range(width):
            red = green = blue = np.float32(0)
            for offset_index in range(len(kernel_offsets)):
                row = max(min(y + kernel_offsets[offset_index, 0], height - 1), 0)
                column = max(min(x + kernel_offsets[offset_index, 1], width - 1), 0)
                red += kernel_weights[offset_index] * linear_rgb[row, column, 0]
                green += kernel_weights[offset_index] * linear_rgb[row, column, 1]
                blue += kernel_weights[offset_index] * linear_rgb[row, column, 2]
            falloff = 1 - 2 * vignette * ((x / width - 0.5) ** 2 + (y / height - 0.5) ** 2)
            gray = (1 - saturation) * (red + green + blue) / 3
            for channel, channel_value in enumerate((red, green, blue)):
                intensity = gray + saturation * channel_value
                level = min(
                    int(intensity * gains[channel] * falloff * (_LUT_SIZE / _MAX_INTENSITY)),
                    _LUT_SIZE - 1,
                )
                pixels[y, x, channel] = max(
                    min(_TONE_CURVE[max(level, 0)] + color_noise[y, x, channel] + 0.5, 255), 0
                )
    return pixels
