"""Assembly of a `RawFrame` from its stored images and declared calibrations."""

from collections import defaultdict
from functools import lru_cache

import numpy as np
from PIL import Image

from egoground.errors import InputError
from egoground.io.parsing.file_series import NumberedFiles
from egoground.io.parsing.images import (
    ArrayImage,
    ColorImage,
    Size,
    make_depth_image,
    probe_image_size,
)
from egoground.io.parsing.intrinsics import Calibration, CameraMatrix
from egoground.io.parsing.orientation import compute_aspect_error, probe_color_orientation
from egoground.io.parsing.rectification import undistort_frame
from egoground.io.raw_scan import ImageSource, RawFrame

_MAX_ASPECT_ERROR = 0.02


def open_image_pairs(
    colors: NumberedFiles, depths: NumberedFiles, compares_edges: bool = True
) -> dict[float, tuple[ColorImage, ArrayImage]]:
    """Return the lazy images of the keys in both series. Each directory has its own image size.

    `compares_edges` is as in `probe_color_orientation`.
    """
    keys_by_directories = defaultdict(list)
    for key in sorted(colors.keys() & depths.keys()):
        keys_by_directories[colors[key].directory, depths[key].directory].append(key)
    image_pairs = {}
    for keys in keys_by_directories.values():
        depth_size = probe_image_size([depths[key] for key in keys], is_depth=True)
        entry_pairs = [(colors[key], depths[key]) for key in keys]
        color_size, applies_exif = probe_color_orientation(entry_pairs, depth_size, compares_edges)
        for key in keys:
            color = ColorImage(colors[key], color_size, applies_exif)
            image_pairs[key] = color, make_depth_image(depths[key], depth_size)
    return image_pairs


def build_raw_frame(
    name: str,
    color: ImageSource[Image.Image],
    depth: ImageSource[np.ndarray],
    color_calibration: Calibration,
    depth_calibration: Calibration,
    pose: np.ndarray,
    confidence: ImageSource[np.ndarray] | None = None,
) -> RawFrame:
    """Return an undistorted frame, with the calibrations rescaled to its images."""
    K_pair = resize_calibrations(color_calibration, depth_calibration, color.size, depth.size)
    frame = RawFrame(name, color, depth, *K_pair, pose, confidence)
    return undistort_frame(frame, color_calibration.distortion, depth_calibration.distortion)


def has_different_aspect_ratios(size: Size, other_size: Size) -> bool:
    """Return whether the aspect ratios differ by more than a tolerance and one pixel's rounding."""
    return compute_aspect_error(size, other_size) > _MAX_ASPECT_ERROR + 1 / min(*size, *other_size)


@lru_cache(maxsize=4)
def resize_calibrations(
    color: Calibration, depth: Calibration, color_size: Size, depth_size: Size
) -> tuple[CameraMatrix, CameraMatrix]:
    """Return `(K_color, K_depth)`. Raises `InputError` if the aspect ratios contradict them."""
    is_shared = np.array_equal(color.K, depth.K)
    sizes = "color images are {}x{} and the depth images are {}x{}".format(*color_size, *depth_size)
    transposed_error = compute_aspect_error(color_size[::-1], depth_size)
    aspect_error = compute_aspect_error(color_size, depth_size)
    if aspect_error > transposed_error + 0.3:
        raise InputError(
            f"{color.source} does not describe both cameras: the {sizes}, so one is rotated by 90 "
            "degrees. Save both in the orientation that the intrinsics describe."
        )
    if not is_shared:
        return color.resize_to_image(color_size), depth.resize_to_image(depth_size)
    if has_different_aspect_ratios(color_size, depth_size):
        raise InputError(
            f"{color.source} describes one camera, but the {sizes}, which have different aspect "
            "ratios. Register depth to color, or give each camera its own intrinsics "
            "(for a frame directory, --color-intrinsics FX FY CX CY)."
        )
    return color.resize_to_images(color_size, depth_size)
