"""Pinhole camera parameters and look-at poses for rendering."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from egoground.geometry.cameras import make_intrinsics, resize_intrinsics
from egoground.geometry.rotations import yaw_to_matrix
from egoground.geometry.transforms import make_transform


@dataclass(frozen=True)
class Camera:
    color_size: tuple[int, int] = (640, 480)
    depth_size: tuple[int, int] = (640, 480)
    fov_deg: float = 65.0
    """Horizontal field of view."""

    def compute_intrinsics(self, image_size: tuple[int, int]) -> Float[np.ndarray, "3 3"]:
        """Return the color camera's intrinsic matrix, rescaled to `image_size` (width, height)."""
        width, height = self.color_size
        focal_px = width / 2 / np.tan(np.radians(self.fov_deg) / 2)
        K_color = make_intrinsics(focal_px, focal_px, (width - 1) / 2, (height - 1) / 2)
        return resize_intrinsics(K_color, self.color_size, image_size)


def look_at(eye: ArrayLike, target: ArrayLike, roll_deg: float = 0) -> Float[np.ndarray, "4 4"]:
    """Return T_world_cam for a camera at `eye` whose optical axis passes through `target`."""
    forward = np.subtract(target, eye, dtype=float)
    forward /= np.linalg.norm(forward)
    yaw = np.arctan2(forward[1], forward[0])
    right = np.array([np.sin(yaw), -np.cos(yaw), 0])
    R_world_unrolled = np.column_stack([right, np.cross(forward, right), forward])
    return make_transform(
        R_world_unrolled @ yaw_to_matrix(np.radians([roll_deg]))[0], np.asarray(eye)
    )
