"""Units and coordinate conventions of stored depth images and poses."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from egoground.geometry.transforms import make_transform
from egoground.io.options import ReadOptions, format_flag_name

STANDARD_DEPTH_SCALES = (1000.0, 1.0, 256.0, 4000.0, 5000.0, 6553.5, 10000.0)

_R_STORED_OPENCV = {
    "opencv": np.eye(3),
    "opengl": np.diag([1.0, -1, -1]),
    "ros": np.array([[0.0, 0, 1], [-1, 0, 0], [0, -1, 0]]),
    "unity": np.diag([1.0, -1, 1]),
    "unreal": np.array([[0.0, 0, 1], [1, 0, 0], [0, -1, 0]]),
}
MIRRORED_WORLD_AXES = {"unity": "z", "unreal": "y"}
"""For left-handed `camera_axes`, the world axis that is negated to make the frame right-handed."""


@dataclass(frozen=True)
class Conventions:
    """How to interpret stored values. Each field has the name of its `ReadOptions` override.

    The `repr` is part of a scan's fingerprint, which `egoground label` stores.
    """

    depth_scale: float = 1000.0
    pose_scale: float = 1.0
    poses: str = "camera-to-world"
    camera_axes: str = "opencv"
    quaternion_order: str | None = None
    """None if rotations are not stored as quaternions."""
    depth_type: str = field(default="z", repr=False)
    focal_scale: float = field(default=1.0, repr=False)
    camera_offset: tuple[float, ...] = field(default=(0.0,) * 6, repr=False)
    pose_time_offset: float = field(default=0.0, repr=False)
    drift: str = field(default="keep", repr=False)
    color_intrinsics: tuple[float, ...] | None = field(default=None, repr=False)
    color_frame_offset: int = field(default=0, repr=False)

    def apply_overrides(self, options: ReadOptions) -> Self:
        """Return a copy with the values set in `options`. A None `quaternion_order` stays None."""
        overrides: dict[str, Any] = {
            name: tuple(np.asarray(value, float).tolist())
            if isinstance(value, Iterable) and not isinstance(value, str)
            else value
            for name, value in options.get_set_values().items()
            if hasattr(self, name) and (name != "quaternion_order" or self.quaternion_order)
        }
        return replace(self, **overrides)

    def get_differing_fields(self, other: Self) -> list[str]:
        names = [convention.name for convention in fields(self)]
        return [name for name in names if getattr(self, name) != getattr(other, name)]

    def format_flags(self, field_names: list[str]) -> str:
        """Return the command-line flags that set `field_names` to their current values."""
        words = []
        for name in dict.fromkeys(field_names):
            values = np.atleast_1d(getattr(self, name)).tolist()
            words += [format_flag_name(name)]
            words += [value if isinstance(value, str) else f"{value:g}" for value in values]
        return " ".join(words)

    def convert_poses(self, raw_poses: Float[np.ndarray, "n 4 4"]) -> Float[np.ndarray, "n 4 4"]:
        """Convert `raw_poses`, whose quaternions were parsed as xyzw, to OpenCV `T_world_cam`."""
        R, t = raw_poses[:, :3, :3], raw_poses[:, :3, 3] / self.pose_scale
        if self.quaternion_order == "wxyz":
            raw_quaternions = Rotation.from_matrix(R).as_quat()
            R = Rotation.from_quat(raw_quaternions, scalar_first=True).as_matrix()
        if self.poses == "world-to-camera":
            R, t = R.mT, -np.einsum("nji,nj->ni", R, t)
        T_world_cams = make_transform(R @ _R_STORED_OPENCV[self.camera_axes], t)
        if mirrored_axis := MIRRORED_WORLD_AXES.get(self.camera_axes):
            T_world_cams[:, "xyz".index(mirrored_axis)] *= -1
        if any(self.camera_offset):
            return T_world_cams @ convert_offsets(np.array(self.camera_offset))
        return T_world_cams


def convert_offsets(offsets: Float[np.ndarray, "*n 6"]) -> Float[np.ndarray, "*n 4 4"]:
    """Return the transform of each translation in meters and rotation vector in degrees."""
    R = Rotation.from_rotvec(offsets[..., 3:], degrees=True).as_matrix()
    return make_transform(R, offsets[..., :3])
