"""`scan_from_arrays`: a scan from in-memory images, poses and intrinsics."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from egoground.errors import InputError
from egoground.io.conventions import Conventions
from egoground.io.options import (
    CameraAxes,
    DepthType,
    DriftHandling,
    PoseDirection,
    QuaternionOrder,
    ReadOptions,
)
from egoground.io.parsing.frame_assembly import build_raw_frame
from egoground.io.parsing.images import check_pixel_count, validate_depth_array
from egoground.io.parsing.intrinsics import Calibration, parse_calibration
from egoground.io.parsing.poses import PoseList, convert_pose_matrices, convert_pose_vectors
from egoground.io.raw_scan import RawScan, check_frame_count
from egoground.io.validation.validated_scan import ValidatedScan

_SCAN_NAME = "the scan in memory"


@dataclass(frozen=True, eq=False)
class _InMemoryImage:
    """An `ImageSource` for an (h, w, 3) color array or an (h, w) depth array."""

    pixels: np.ndarray

    @property
    def size(self) -> tuple[int, int]:
        return self.pixels.shape[1], self.pixels.shape[0]

    def load_pixels(self) -> Any:
        return Image.fromarray(self.pixels) if self.pixels.ndim == 3 else self.pixels

    def compute_digest(self) -> bytes:
        header = f"{self.pixels.dtype}{self.pixels.shape}".encode()
        return hashlib.sha256(header + self.pixels.tobytes()).digest()


def scan_from_arrays(
    colors: Sequence[ArrayLike] | np.ndarray,
    depths: Sequence[ArrayLike] | np.ndarray,
    camera_poses: ArrayLike,
    intrinsics: ArrayLike,
    *,
    depth_intrinsics: ArrayLike | None = None,
    names: Sequence[str] | None = None,
    depth_scale: float | None = None,
    pose_scale: float | None = None,
    poses: PoseDirection | None = None,
    camera_axes: CameraAxes | None = None,
    quaternion_order: QuaternionOrder | None = None,
    up: Sequence[float] | None = None,
    keep_sideways: bool = False,
    trust: bool = False,
    depth_type: DepthType | None = None,
    focal_scale: float | None = None,
    camera_offset: Sequence[float] | None = None,
    pose_time_offset: float | None = None,
    drift: DriftHandling | None = None,
    color_intrinsics: Sequence[float] | None = None,
    color_frame_offset: int | None = None,
) -> ValidatedScan:
    """Build a scan from copies of the arrays. It is validated and repaired like one on disk.

    The keywords from `depth_scale` on are those of `open_scan`.

    Args:
        colors: One (h, w, 3) uint8 RGB image per frame. An alpha channel is dropped.
        depths: One (h, w) z-depth image per frame, of any resolution. By default floats are meters
            and integers are millimeters. 0, 65535 and non-finite values are invalid.
        camera_poses: (n, 4, 4) or (n, 3, 4) matrices, or (n, 7) rows of `x y z qx qy qz qw`. By
            default they are camera-to-world with OpenCV axes. Frames with a NaN pose are skipped.
        intrinsics: A camera matrix or `(fx, fy, cx, cy)`, either shared or one per frame.
        depth_intrinsics: The same for depth. Default: `intrinsics`, scaled to the depth images.
        names: One name per frame. Default: the frame indices.

    Raises:
        InputError: An option, or an array's shape, dtype or length, is invalid.
    """
    options = ReadOptions(
        depth_scale=depth_scale,
        pose_scale=pose_scale,
        poses=poses,
        camera_axes=camera_axes,
        quaternion_order=quaternion_order,
        up=up,
        keep_sideways=keep_sideways,
        trust=trust,
        depth_type=depth_type,
        focal_scale=focal_scale,
        camera_offset=camera_offset,
        pose_time_offset=pose_time_offset,
        drift=drift,
        color_intrinsics=color_intrinsics,
        color_frame_offset=color_frame_offset,
    )
    frame_count = len(colors)
    check_frame_count(_SCAN_NAME, frame_count)
    names = [str(index) for index in range(frame_count)] if names is None else names
    pose_list = _parse_camera_poses(camera_poses)
    lengths = {"depths": len(depths), "camera_poses": len(pose_list.poses), "names": len(names)}
    for parameter, length in lengths.items():
        if length != frame_count:
            raise InputError(
                f"Got {frame_count} colors but {length} {parameter}. Pass one per frame."
            )
    color_calibrations = _parse_calibrations(intrinsics, "intrinsics", frame_count)
    depth_calibrations = color_calibrations
    if depth_intrinsics is not None:
        depth_calibrations = _parse_calibrations(depth_intrinsics, "depth_intrinsics", frame_count)

    frames, default_depth_scales = [], set()
    for index in range(frame_count):
        color = _InMemoryImage(_copy_color_image(colors[index], f"colors[{index}]"))
        depth = _InMemoryImage(_copy_depth_image(depths[index], f"depths[{index}]"))
        default_depth_scales.add(1.0 if depth.pixels.dtype.kind == "f" else 1000.0)
        calibrations = color_calibrations[index], depth_calibrations[index]
        pose = pose_list.poses[index]
        frames.append(build_raw_frame(names[index], color, depth, *calibrations, pose))
    if len(default_depth_scales) > 1:
        raise InputError("depths mixes float and integer arrays. Pass one dtype and one unit.")
    defaults = Conventions(
        depth_scale=default_depth_scales.pop(), quaternion_order=pose_list.quaternion_order
    )
    return ValidatedScan(RawScan.from_frames(_SCAN_NAME, "arrays", frames, defaults), options)


def _copy_color_image(array: ArrayLike, source: str) -> np.ndarray:
    rgb = np.asarray(array)
    if rgb.ndim != 3 or rgb.shape[2] not in (3, 4) or rgb.dtype != np.uint8 or not rgb.size:
        raise InputError(
            f"{source} is {rgb.dtype} of shape {rgb.shape}. Expected (height, width, 3) uint8 RGB."
        )
    check_pixel_count(rgb.shape[:2], source)
    return rgb[..., :3].copy()


def _copy_depth_image(array: ArrayLike, source: str) -> np.ndarray:
    depth = validate_depth_array(np.asarray(array), source)
    check_pixel_count(depth.shape, source)
    return depth.copy()


def _parse_camera_poses(camera_poses: ArrayLike) -> PoseList:
    poses = np.asarray(camera_poses, float)
    if len(poses) and poses.shape[1:] == (7,):
        return convert_pose_vectors(poses, _SCAN_NAME)
    if len(poses) and poses.shape[1:] in ((4, 4), (3, 4)):
        return PoseList(_SCAN_NAME, convert_pose_matrices(poses))
    raise InputError(
        f"camera_poses has shape {poses.shape}. Expected (frames, 4, 4), or (frames, 7) for "
        "x y z qx qy qz qw, with at least one frame."
    )


def _parse_calibrations(intrinsics: ArrayLike, source: str, frame_count: int) -> list[Calibration]:
    values = np.asarray(intrinsics, float)
    # With four frames, rows of fx fy cx cy differ from a 4x4 matrix by containing no zero.
    is_per_frame = values.ndim == 3 or (values.shape == (frame_count, 4) and values.all())
    if not is_per_frame:
        return [parse_calibration(values, source)] * frame_count
    if len(values) != frame_count:
        raise InputError(
            f"Got {frame_count} colors but {len(values)} {source}. Pass one, or one per frame."
        )
    return [parse_calibration(values[index], f"{source}[{index}]") for index in range(frame_count)]
