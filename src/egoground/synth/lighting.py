"""Per-pixel irradiance: Monte Carlo light sampling, then edge-aware filtering."""

import numba
import numpy as np
from jaxtyping import Float

from egoground.geometry.transforms import normalize_vectors
from egoground.synth.room import Light
from egoground.synth.tracer import RayTracer, Vectors, dot_product

ImageBuffer = Float[np.ndarray, "h w 3"]

_OCCLUSION_RADIUS_M = 0.9
_BOUNCE_RATIO = 0.35
_PLANE_TOLERANCE_M = 0.015


def sample_direct_light(
    tracer: RayTracer, light: Light, points: Vectors, normals: Vectors, rng: np.random.Generator
) -> Vectors:
    """Return the RGB irradiance at `points`, with one shadow ray each to a sample of `light`."""
    light_offsets = (rng.random(points.shape, dtype=np.float32) - 0.5) * np.array(
        light.size, np.float32
    )
    light_vectors = np.array(light.center, np.float32) + light_offsets - points
    squared_distances_m2 = dot_product(light_vectors, light_vectors)
    # Adding 1 m^2 to the denominator prevents overexposure of surfaces close to the light.
    attenuation = (
        (dot_product(normals, light_vectors) / np.sqrt(squared_distances_m2)).clip(0)
        * 2
        / (1 + squared_distances_m2)
    )
    front_facing_indices = np.flatnonzero(attenuation)
    hits = tracer.cast_rays(points[front_facing_indices], light_vectors[front_facing_indices])
    attenuation[front_facing_indices] *= tracer.emissive[hits.surface_indices] | (
        hits.distances >= 1
    )
    return attenuation[:, None] * np.array(light.rgb_at_1m, np.float32)


def sample_ambient_factor(
    tracer: RayTracer, points: Vectors, normals: Vectors, rng: np.random.Generator
) -> Vectors:
    """Return the RGB fraction of ambient light at `points`, from one occlusion ray each.

    A surface within `_OCCLUSION_RADIUS_M` blocks ambient light and reflects part of its albedo.
    """
    cosine_weighted_directions = normalize_vectors(
        normals + normalize_vectors(rng.standard_normal(points.shape, dtype=np.float32))
    )
    hits = tracer.cast_rays(points, cosine_weighted_directions)
    occlusion = (1 - (hits.distances / _OCCLUSION_RADIUS_M) ** 2).clip(0) * ~tracer.emissive[
        hits.surface_indices
    ]
    return 1 - occlusion[:, None] * (1 - _BOUNCE_RATIO * tracer.mean_albedo[hits.surface_indices])


def denoise_irradiance(
    irradiance: ImageBuffer, points: ImageBuffer, normals: ImageBuffer, pass_count: int
) -> ImageBuffer:
    """Average `irradiance` over coplanar neighbors. Each pass doubles the dilation (a-trous)."""
    for pass_index in range(pass_count):
        irradiance = _apply_bilateral_filter(irradiance, points, normals, 2**pass_index)
    return irradiance


@numba.njit(cache=True, nogil=True, fastmath=True)
def _apply_bilateral_filter(
    irradiance: ImageBuffer, points: ImageBuffer, normals: ImageBuffer, dilation: int
) -> ImageBuffer:
    height, width, _ = irradiance.shape
    filtered_irradiance = irradiance.copy()
    for y in range(height):
        for x in range(width):
            weight_sum = red = green = blue = 0.0
            for row in range(y - dilation, y + dilation + 1, dilation):
                for column in range(x - dilation, x + dilation + 1, dilation):
                    if not (0 <= row < height and 0 <= column < width):
                        continue
                    cosine = plane_distance_m = 0.0
                    for k in range(3):
                        cosine += normals[y, x, k] * normals[row, column, k]
                        plane_distance_m += normals[y, x, k] * (
                            points[row, column, k] - points[y, x, k]
                        )
                    weight = max(cosine, 0.0) ** 8
                    weight *= max(1 - abs(plane_distance_m) / _PLANE_TOLERANCE_M, 0.0)
                    weight_sum += weight
                    red += weight * irradiance[row, column, 0]
                    green += weight * irradiance[row, column, 1]
                    blue += weight * irradiance[row, column, 2]
            if weight_sum > 0:
                filtered_irradiance[y, x, 0] = red / weight_sum
                filtered_irradiance[y, x, 1] = green / weight_sum
                filtered_irradiance[y, x, 2] = blue / weight_sum
    return filtered_irradiance


@numba.njit(cache=True, nogil=True, fastmath=True)
def upsample_irradiance(
    irradiance: ImageBuffer,
    sample_offsets: ImageBuffer,
    sample_normals: ImageBuffer,
    ray_directions: ImageBuffer,
    depth_m: Float[np.ndarray, "h w"],
    normals: ImageBuffer,
    stride: int,
) -> ImageBuffer:
    """Upsample `irradiance` by `stride` with joint bilateral weights on the four nearest samples.

    `sample_offsets` are the sample positions relative to the camera center, in world axes.
    """
    height, width = depth_m.shape
    dense_irradiance = np.empty((height, width, 3), np.float32)
    for y in range(height):
        top, dy = divmod(y - stride // 2, stride)
        for x in range(width):
            left, dx = divmod(x - stride // 2, stride)
            weight_sum = red = green = blue = 0.0
            for corner in range(4):
                row = max(min(top + corner // 2, irradiance.shape[0] - 1), 0)
                column = max(min(left + corner % 2, irradiance.shape[1] - 1), 0)
                cosine = plane_distance_m = 0.0
                for k in range(3):
                    cosine += normals[y, x, k] * sample_normals[row, column, k]
                    offset_m = (
                        sample_offsets[row, column, k] - ray_directions[y, x, k] * depth_m[y, x]
                    )
                    plane_distance_m += normals[y, x, k] * offset_m
                weight = (dy if corner // 2 else stride - dy) + 0.05
                weight *= (dx if corner % 2 else stride - dx) + 0.05
                weight *= max(cosine, 0.2) ** 4 / (1 + (plane_distance_m / _PLANE_TOLERANCE_M) ** 2)
                weight_sum += weight
                red += weight * irradiance[row, column, 0]
                green += weight * irradiance[row, column, 1]
                blue += weight * irradiance[row, column, 2]
            dense_irradiance[y, x, 0], dense_irradiance[y, x, 1], dense_irradiance[y, x, 2] = (
                red / weight_sum,
                green / weight_sum,
                blue / weight_sum,
            )
    return dense_irradiance
