"""Rotation of frames by multiples of 90 degrees, so that the up axis points to the image top."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from jaxtyping import Float, Int
from PIL import Image

from egoground.geometry.transforms import make_transform
from egoground.rgbd.scan import Frame

_R_Z_90 = np.array([[0.0, -1, 0], [1, 0, 0], [0, 0, 1]])
R_CAM_ROTATED = np.stack([np.linalg.matrix_power(_R_Z_90, count) for count in range(4)])
"""The camera rotation that corresponds to `np.rot90(image, count)`, indexed by `count`."""


def compute_rot90_counts(
    R_world_cams: Float[np.ndarray, "n 3 3"], up_world: Float[np.ndarray, "3"]
) -> Int[np.ndarray, "n"]:
    """Return the `np.rot90` count that makes each frame upright.

    An ambiguous frame (rolled diagonally, or facing straight down) gets the scan's dominant count.
    """
    scores = -(up_world @ R_world_cams) @ R_CAM_ROTATED[:, :, 1].T
    dominant_count = scores.sum(axis=0).argmax()
    is_exception = scores.max(axis=1) > scores[:, dominant_count] + 0.5
    return np.where(is_exception, scores.argmax(axis=1), dominant_count)


def rotate_frame(frame: Frame, rot90_count: int, color_size: tuple, depth_size: tuple) -> Frame:
    """Rotate the images counterclockwise, and update intrinsics and pose to preserve every ray.

    `color_size` and `depth_size` are (width, height) before the rotation.
    """
    if not rot90_count:
        return frame
    return replace(
        frame,
        open_color=partial(_open_rotated_color, frame.open_color, rot90_count),
        read_depth_m=partial(_read_rotated_depth, frame.read_depth_m, rot90_count),
        K_color=_rotate_intrinsics(frame.K_color, color_size, rot90_count),
        K_depth=_rotate_intrinsics(frame.K_depth, depth_size, rot90_count),
        T_world_cam=frame.T_world_cam @ make_transform(R_CAM_ROTATED[rot90_count], np.zeros(3)),
    )


def _rotate_intrinsics(K: np.ndarray, size: tuple, rot90_count: int) -> np.ndarray:
    for _ in range(rot90_count):
        K = np.array([[0, 1, 0], [-1, 0, size[0] - 1], [0, 0, 1]]) @ K @ _R_Z_90
        size = size[::-1]
    return K


def _open_rotated_color(open_color: Callable[[], Image.Image], rot90_count: int) -> Image.Image:
    with open_color() as image:
        return image.rotate(90 * rot90_count, expand=True)


def _read_rotated_depth(read_depth_m: Callable[[], np.ndarray], rot90_count: int) -> np.ndarray:
    return np.ascontiguousarray(np.rot90(read_depth_m(), rot90_count))
