"""Application of `Conventions` to a scan: pose timing, focal length, range depth and color."""

import hashlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.spatial.transform import Rotation

from egoground.errors import InputError
from egoground.geometry.cameras import make_intrinsics, unproject_depth
from egoground.geometry.transforms import make_transform
from egoground.io.conventions import Conventions
from egoground.io.raw_scan import RawScan
from egoground.io.validation.depth_consistency import DepthSample
from egoground.rgbd.scan import Frame


@dataclass(frozen=True, eq=False)
class Trajectory:
    """Stored poses as a function of time: seconds, or frame indices if there are no timestamps."""

    frame_poses: Float[np.ndarray, "frames 4 4"]
    frame_times: Float[np.ndarray, "frames"]
    poses: Float[np.ndarray, "n 4 4"]
    times: Float[np.ndarray, "n"]
    """Strictly increasing."""
    has_timestamps: bool

    @classmethod
    def from_raw_scan(cls, raw_scan: RawScan) -> Self:
        frame_poses = raw_scan.stack_poses()
        frame_times = np.array([frame.timestamp_s for frame in raw_scan.raw_frames], float)
        if has_timestamps := bool(np.isfinite(frame_times).all()):
            times, poses = raw_scan.trajectory or (frame_times, frame_poses)
        else:
            times = frame_times = np.arange(len(frame_poses), dtype=float)
            poses = frame_poses
        is_tracked = np.isfinite(times) & np.isfinite(poses).all(axis=(1, 2))
        times, indices = np.unique(times[is_tracked], return_index=True)
        start = times[0]  # Unix times are too coarse in float64 for finite differences.
        poses = poses[is_tracked][indices]
        return cls(frame_poses, frame_times - start, poses, times - start, has_timestamps)

    def compute_poses(
        self, conventions: Conventions, frame_indices: Int[np.ndarray, "n"]
    ) -> Float[np.ndarray, "n 4 4"]:
        """Return `T_world_cam` of the frames, interpolated or extrapolated to the time offset."""
        if not conventions.pose_time_offset or len(self.times) < 2:
            return conventions.convert_poses(self.frame_poses[frame_indices])
        times = self.frame_times[frame_indices] + conventions.pose_time_offset
        end = np.searchsorted(self.times, times).clip(1, len(self.times) - 1)
        T_start, T_end = (conventions.convert_poses(self.poses[index]) for index in (end - 1, end))
        weights = (times - self.times[end - 1]) / (self.times[end] - self.times[end - 1])
        weights = weights.clip(-1, 2)[:, None]
        T_step = np.linalg.solve(T_start, T_end)
        rotation_vectors = weights * Rotation.from_matrix(T_step[:, :3, :3]).as_rotvec()
        R_partial = Rotation.from_rotvec(rotation_vectors).as_matrix()
        return T_start @ make_transform(R_partial, weights * T_step[:, :3, 3])

    def compute_tracked_mask(self, time_offset: float) -> Bool[np.ndarray, "frames"]:
        """Return which frames are near a stored pose after adding `time_offset` to their times."""
        if not time_offset or len(self.times) < 2:
            return np.ones(len(self.frame_times), bool)
        times = self.frame_times + time_offset
        nearest_indices = np.searchsorted((self.times[1:] + self.times[:-1]) / 2, times)
        max_distance = max(0.6 * np.median(np.diff(self.times)), 0.1)
        return np.abs(self.times[nearest_indices] - times) <= max_distance


def convert_range_to_z(
    ranges: Float[np.ndarray, "h w"], K: Float[np.ndarray, "3 3"]
) -> Float[np.ndarray, "h w"]:
    ray_lengths = np.linalg.norm(unproject_depth(K, np.ones_like(ranges)), axis=-1)
    return (ranges / ray_lengths).astype(np.float32)


def scale_focal_length(K: np.ndarray, conventions: Conventions) -> np.ndarray:
    return K @ np.diag([conventions.focal_scale, conventions.focal_scale, 1])


def correct_sample(
    sample: DepthSample, conventions: Conventions, trajectory: Trajectory
) -> DepthSample:
    """Return `sample` with z-depth in meters and OpenCV camera-to-world poses."""
    K, depths_m = scale_focal_length(sample.K, conventions), sample.depths / conventions.depth_scale
    if conventions.depth_type == "range":
        depths_m = np.stack(list(map(convert_range_to_z, depths_m, K)))
    T_world_cams = trajectory.compute_poses(conventions, sample.frame_indices)
    return DepthSample(sample.frame_indices, T_world_cams, depths_m.astype(np.float32), K)


def correct_raw_scan(
    raw_scan: RawScan,
    conventions: Conventions,
    T_world_cams: Float[np.ndarray, "frames 4 4"],
    tracked_mask: Bool[np.ndarray, "frames"],
) -> RawScan:
    """Return `raw_scan` with the poses `T_world_cams`, and corrected intrinsics and color order."""
    frames, corrected_frames = raw_scan.raw_frames, []
    color_warp = np.eye(3)
    if conventions.color_intrinsics is not None:
        K_first = scale_focal_length(frames[0].K_color, conventions)
        color_warp = make_intrinsics(*conventions.color_intrinsics) @ np.linalg.inv(K_first)
    for index in np.flatnonzero(tracked_mask).tolist():
        if 0 <= (color_index := int(index + conventions.color_frame_offset)) < len(frames):
            color_frame = frames[color_index]
            corrected_frames.append(
                replace(
                    frames[index],
                    name=color_frame.name,
                    color=color_frame.color,
                    K_color=color_warp @ scale_focal_length(color_frame.K_color, conventions),
                    K_depth=scale_focal_length(frames[index].K_depth, conventions),
                    pose=T_world_cams[index],
                )
            )
    if not corrected_frames:
        flags = conventions.format_flags(["pose_time_offset", "color_frame_offset"])
        raise InputError(f"{raw_scan.name}: no frame is complete with {flags}. Reduce the offset.")
    skip_counts = {
        "lost pose": int(np.sum(~tracked_mask)),
        "missing image": int(tracked_mask.sum()) - len(corrected_frames),
    }
    return replace(
        raw_scan,
        raw_frames=corrected_frames,
        format_defaults=Conventions(depth_scale=conventions.depth_scale),
        skip_counts=raw_scan.skip_counts + Counter(skip_counts),
    )


def convert_range_frame(frame: Frame) -> Frame:
    """Return `frame` with its depth converted from range along the ray to z."""
    return replace(
        frame,
        read_depth_m=partial(_read_z_depth, frame.read_depth_m, frame.K_depth),
        compute_digest=frame.compute_digest and partial(_compute_z_digest, frame.compute_digest),
    )


def _read_z_depth(read_ranges_m: Callable[[], np.ndarray], K: np.ndarray) -> np.ndarray:
    return convert_range_to_z(read_ranges_m(), K)


def _compute_z_digest(compute_range_digest: Callable[[], bytes]) -> bytes:
    return hashlib.sha256(b"range" + compute_range_digest()).digest()
