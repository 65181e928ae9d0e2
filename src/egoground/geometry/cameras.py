"""Pinhole cameras in OpenCV's convention: x right, y down, z forward, pixel centers at integers."""

import numpy as np
from jaxtyping import Float

from egoground.geometry.rotations import Array


def make_intrinsics(fx: float, fy: float, cx: float, cy: float) -> Float[np.ndarray, "3 3"]:
    return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]], dtype=float)


def resize_intrinsics(
    K: Float[np.ndarray, "3 3"], from_size: tuple[int, int], to_size: tuple[int, int]
) -> Float[np.ndarray, "3 3"]:
    """Return `K` for an image resized from `from_size` to `to_size`, both (width, height)."""
    scale_x, scale_y = np.divide(to_size, from_size)
    return make_intrinsics(scale_x, scale_y, (scale_x - 1) / 2, (scale_y - 1) / 2) @ K


def project_points(K: Array, points_cam: Array) -> Array:
    """Project (..., n, 3) points to (..., n, 2) pixel coordinates (x, y). Valid only for z > 0."""
    homogeneous = points_cam @ K.mT
    return homogeneous[..., :2] / homogeneous[..., 2:].clip(1e-6)


def compute_pixel_rays(
    K: Float[np.ndarray, "3 3"], pixels: Float[np.ndarray, "*n 2"]
) -> Float[np.ndarray, "*n 3"]:
    """Return the camera-frame ray through each (x, y) of `pixels`, scaled to z = 1."""
    K_inverse = np.linalg.inv(K)
    return pixels @ K_inverse[:, :2].T + K_inverse[:, 2]


def unproject_depth(
    K: Float[np.ndarray, "3 3"], depth_m: Float[np.ndarray, "h w"], step: int = 1
) -> Float[np.ndarray, "rows columns 3"]:
    """Return the camera-frame point of every `step`-th pixel; (0, 0, 0) where `depth_m` is 0."""
    y, x = np.mgrid[: depth_m.shape[0] : step, : depth_m.shape[1] : step]
    return compute_pixel_rays(K, np.stack([x, y], axis=-1)) * depth_m[::step, ::step, None]
