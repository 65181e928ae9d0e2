"""Validation of pinhole intrinsics, and their rescaling to the stored image sizes."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from egoground.errors import InputError
from egoground.geometry.cameras import make_intrinsics, resize_intrinsics
from egoground.io.options import ReadOptions
from egoground.io.parsing.distortion import Distortion
from egoground.io.parsing.images import Size

CameraMatrix = Float[np.ndarray, "3 3"]

_STANDARD_SIZES = [
    *[(256, 192), (320, 240), (640, 480), (960, 720), (1280, 960), (1296, 968), (1920, 1440)],
    *[(640, 360), (848, 480), (960, 540), (1280, 720), (1920, 1080), (1280, 1024), (2048, 1536)],
]


@dataclass(frozen=True, eq=False)
class Calibration:
    K: CameraMatrix
    source: str
    size: Size | None = None
    """The image size that `K` refers to, if the source specifies it."""
    depth_scale: float | None = None
    distortion: Distortion | None = None
    """None for an ideal pinhole camera."""
    T_body_cam: Float[np.ndarray, "4 4"] | None = None
    """The pose of the optical frame in the robot's base frame, if the source specifies it."""

    def resize_to_image(self, size: Size) -> CameraMatrix:
        """Return `K` rescaled to an image of `size`."""
        return resize_intrinsics(self.K, self._infer_reference_size(size), size)

    def resize_to_images(
        self, color_size: Size, depth_size: Size
    ) -> tuple[CameraMatrix, CameraMatrix]:
        """Return `(K_color, K_depth)` for two images with the same field of view."""
        reference_size = self._infer_reference_size(color_size, depth_size)
        return (
            resize_intrinsics(self.K, reference_size, color_size),
            resize_intrinsics(self.K, reference_size, depth_size),
        )

    def _infer_reference_size(self, *image_sizes: Size) -> Size:
        """Return the image size that `K` refers to, assuming a near-central principal point."""
        image_size = min(image_sizes, key=self._compute_center_offset)
        if self.size and (offset := self._compute_center_offset(self.size)) < 0.15:
            if _has_similar_aspect_ratio(self.size, image_size, 0.02 + 1 / min(image_size)):
                return self.size
            if offset < self._compute_center_offset(image_size):
                raise InputError(
                    f"{self.source} is for {self.size[0]}x{self.size[1]} images, but the images "
                    f"are {image_size[0]}x{image_size[1]}, which may be cropped, stretched or "
                    "rotated. Pass their --intrinsics FX FY CX CY."
                )
        # The images may have been resized from a standard resolution after calibration.
        standard_size = min(_STANDARD_SIZES, key=self._compute_center_offset)
        is_standard = self._compute_center_offset(standard_size) < 0.03
        is_standard &= _has_similar_aspect_ratio(standard_size, image_size, 0.02)
        if self._compute_center_offset(image_size) < (0.08 if is_standard else 0.15):
            return image_size
        if is_standard:
            return standard_size
        raise InputError(
            f"{self.source} has the principal point ({self.K[0, 2]:g}, {self.K[1, 2]:g}), but the "
            f"images are {image_size[0]}x{image_size[1]}. If they were resized, cropped or "
            "rotated, pass matching --intrinsics FX FY CX CY."
        )

    def _compute_center_offset(self, size: Size) -> float:
        """Return the principal point's largest offset from the image center, relative to `size`."""
        return float(np.abs(self.K[:2, 2] / size - 0.5).max())


def get_calibration_override(options: ReadOptions) -> Calibration | None:
    if options.intrinsics is None:
        return None
    return parse_calibration(options.intrinsics, "--intrinsics")


def parse_calibration(values: ArrayLike, source: str, size: Size | None = None) -> Calibration:
    """Parse `values` as `fx fy cx cy`, or as a 3x3, 3x4 or 4x4 matrix that may be transposed."""
    flat_values = np.ravel(np.asarray(values, float))
    shape = {9: (3, 3), 12: (3, 4), 16: (4, 4)}.get(len(flat_values))
    if shape is not None:
        K = flat_values.reshape(shape)[:3, :3]
        K = K.T if K[2, :2].any() else K
    else:
        K = make_intrinsics(*flat_values) if len(flat_values) == 4 else np.zeros((3, 3))
    is_pinhole = np.isfinite(K).all() and min(K[0, 0], K[1, 1]) > 0 and K[1, 0] == 0
    if not (is_pinhole and np.allclose(K[2], [0, 0, 1])):
        raise InputError(
            f"{source} is not a camera matrix. Expected the rows 'fx 0 cx', '0 fy cy', '0 0 1'; "
            "or pass --intrinsics FX FY CX CY."
        )
    fx, fy, max_center = K[0, 0], K[1, 1], K[:2, 2].max()
    if not (fy / 4 < fx and fx / 4 < fy and max_center / 20 < fx < 1e5):
        raise InputError(
            f"{source} has the implausible focal lengths fx={fx:g} and fy={fy:g}. Give them in "
            "pixels, without thousands separators."
        )
    return Calibration(K, source, size if size and min(size) > 0 else None)


def _has_similar_aspect_ratio(a: Size, b: Size, log_tolerance: float) -> bool:
    return bool(abs(np.log(a[0] * b[1] / (a[1] * b[0]))) < log_tolerance)
