"""User overrides for reading a capture. The CLI imports this module, so it must not load NumPy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Literal, get_args

from egoground.errors import InputError

PoseDirection = Literal["camera-to-world", "world-to-camera"]
CameraAxes = Literal["opencv", "opengl", "ros", "unity", "unreal"]
QuaternionOrder = Literal["xyzw", "wxyz"]
DepthType = Literal["z", "range"]
DriftHandling = Literal["keep", "correct"]

CONVENTION_CHOICES: dict[str, tuple[str, ...]] = {
    "poses": get_args(PoseDirection),
    "camera_axes": get_args(CameraAxes),
    "quaternion_order": get_args(QuaternionOrder),
    "depth_type": get_args(DepthType),
    "drift": get_args(DriftHandling),
}


@dataclass(frozen=True)
class ReadOptions:
    """The keywords of `open_scan` and the capture flags. None means: use the format, or infer.

    The `repr` is part of a scan's fingerprint, which `egoground label` stores. Fields with
    `repr=False` enter the fingerprint only when they are set.
    """

    intrinsics: Sequence[float] | None = None
    """Pinhole camera intrinsics, in pixels."""
    depth_scale: float | None = None
    """Stored depth units per meter: 1000 for millimeters, 1 for meters."""
    pose_scale: float | None = None
    """Stored translation units per meter, for poses that are not in meters."""
    poses: PoseDirection | None = None
    """Direction of the stored pose transforms."""
    camera_axes: CameraAxes | None = None
    """Camera x y z: right down forward, right up back (also ARKit), or forward left up."""
    quaternion_order: QuaternionOrder | None = None
    """Component order of the stored quaternions."""
    up: Sequence[float] | None = None
    """Approximate direction opposite to gravity, in the capture's world frame."""
    keep_sideways: bool = False
    """Do not rotate the images upright."""
    trust: bool = False
    """Neither repair nor reject a capture that fails validation."""
    depth_type: DepthType | None = field(default=None, repr=False)
    """Whether depth is measured along the optical axis (z) or along each pixel's ray (range)."""
    focal_scale: float | None = field(default=None, repr=False)
    """Factor on the stored focal lengths."""
    camera_offset: Sequence[float] | None = field(default=None, repr=False)
    """Pose of the camera relative to the stored pose, along right, down and forward: a translation
    in meters, then a rotation vector in degrees."""
    pose_time_offset: float | None = field(default=None, repr=False)
    """A frame at time t takes the pose at t plus this offset, in seconds (in frames if the capture
    has no timestamps)."""
    drift: DriftHandling | None = field(default=None, repr=False)
    """Whether to correct odometry drift, relative to the first frame."""
    color_intrinsics: Sequence[float] | None = field(default=None, repr=False)
    """Intrinsics of the color images only, in pixels."""
    color_frame_offset: int | None = field(default=None, repr=False)
    """Depth image i takes color image i plus this offset."""

    def __post_init__(self) -> None:
        for name in ("intrinsics", "color_intrinsics"):
            values = getattr(self, name)
            if values is not None and not (
                len(values) == 4 and all(0 < value < math.inf for value in values)
            ):
                raise InputError(f"{name}={values} must be four positive numbers: fx fy cx cy.")
        if self.camera_offset is not None and not (
            len(self.camera_offset) == 6 and math.hypot(*self.camera_offset) < 1e6
        ):
            raise InputError(
                f"camera_offset={self.camera_offset} must be six finite numbers: x y z in meters "
                "and a rotation vector in degrees."
            )
        if self.focal_scale is not None and not 0.01 < self.focal_scale < 100:
            raise InputError(f"focal_scale={self.focal_scale} must be between 0.01 and 100.")
        if not math.isfinite(self.pose_time_offset or 0):
            raise InputError(f"pose_time_offset={self.pose_time_offset} must be a finite number.")
        if (self.color_frame_offset or 0) % 1:
            raise InputError(f"color_frame_offset={self.color_frame_offset} must be an integer.")
        if self.depth_scale is not None and not 0 < self.depth_scale < math.inf:
            raise InputError(
                f"depth_scale={self.depth_scale} must be a positive number of stored units per "
                "meter, such as 1000 for millimeters."
            )
        if self.pose_scale is not None and not 0 < self.pose_scale < math.inf:
            raise InputError(
                f"pose_scale={self.pose_scale} must be a positive number of stored units per meter."
            )
        if self.up is not None and not (len(self.up) == 3 and 0 < math.hypot(*self.up) < math.inf):
            raise InputError(f"up={self.up} must be a nonzero vector x y z, such as 0 0 1.")
        for name, choices in CONVENTION_CHOICES.items():
            if getattr(self, name) not in (None, *choices):
                raise InputError(f"{name}={getattr(self, name)!r} must be one of {choices}.")

    def get_set_values(self) -> dict[str, object]:
        """Return the options that differ from their defaults, by name."""
        return {
            option.name: getattr(self, option.name)
            for option in fields(self)
            if getattr(self, option.name) is not None and getattr(self, option.name) is not False
        }


def format_flag_name(option_name: str) -> str:
    return f"--{option_name.replace('_', '-')}"
