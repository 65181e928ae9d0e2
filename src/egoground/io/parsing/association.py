"""Association of color images with depth images and poses, by frame number, timestamp or order."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from egoground.errors import InputError
from egoground.geometry.transforms import make_transform
from egoground.io.parsing.poses import LOST_POSE, PoseList, Poses

MAX_TIME_OFFSET_S = 0.04
"""Maximum timestamp difference within one frame: slightly over one frame period at 30 Hz."""
_MIN_INTERPOLATION_OFFSET_S = 0.006
_MAX_TRACKING_GAP_S = 0.35

FrameKeys = Float[np.ndarray, "n"]
"""Frame numbers or timestamps."""


def are_timestamps(keys: Sequence[float] | FrameKeys) -> bool:
    """Return whether `keys` are timestamps: any is fractional, or all exceed 1e9."""
    values = np.asarray(keys, float)
    return bool((values % 1 > 0).any() or values.min(initial=np.inf) > 1e9)


def convert_to_seconds(timestamps: Sequence[float] | FrameKeys) -> FrameKeys:
    """Convert Unix `timestamps` in s, ms, us or ns to seconds, inferring the unit by magnitude."""
    values = np.asarray(timestamps, float)
    return values / 1000.0 ** np.searchsorted([1e11, 1e14, 1e17], np.nanmax(values))


def associate_frames(color_keys: Sequence[float], keys: Sequence[float]) -> dict[float, float]:
    """Return a one-to-one map from `color_keys` to the `keys` of another stream. Both are sorted.

    Frame numbers must be equal. Timestamps match their nearest neighbor within `MAX_TIME_OFFSET_S`.
    """
    if not (are_timestamps(color_keys) and are_timestamps(keys)):
        return {key: key for key in sorted({*color_keys} & {*keys})}
    color_times_s, times_s = convert_to_seconds(color_keys), convert_to_seconds(keys)
    nearest_indices = _find_nearest_indices(times_s, color_times_s)
    offsets_s = np.abs(times_s[nearest_indices] - color_times_s)
    inverse_map: dict[float, float] = {}
    for index in np.argsort(offsets_s, kind="stable"):
        if offsets_s[index] <= MAX_TIME_OFFSET_S:
            inverse_map.setdefault(keys[nearest_indices[index]], color_keys[index])
    return dict(sorted((color_key, key) for key, color_key in inverse_map.items()))


def match_poses(
    pose_list: PoseList, frame_keys: Sequence[float], is_indexed_by_frame: bool = False
) -> Poses:
    """Return the pose of each of the sorted `frame_keys`, or `LOST_POSE` if `pose_list` has none.

    With `is_indexed_by_frame`, a list without keys has the pose of frame n at index n, even if
    some frames are missing.
    """
    poses, has_timestamps = pose_list.poses, are_timestamps(frame_keys)
    match_ratio, are_keys_unrelated = 0.0, True
    if best_match := _match_key_columns(pose_list, frame_keys):
        pose_keys, keyed_poses = best_match
        match_ratio = _compute_tracked_ratio(keyed_poses)
        are_keys_unrelated = match_ratio == 0
        if not has_timestamps and len(poses) == len(frame_keys):
            # Frame numbers that match in part may be shifted, or come from another counter.
            is_shifted = len(np.unique(pose_keys - frame_keys)) == 1
            are_keys_unrelated |= match_ratio < _compute_tracked_ratio(poses) / (2 - is_shifted)
    if len(poses) == len(frame_keys) and are_keys_unrelated:
        return poses
    if match_ratio > 0:
        if not has_timestamps:
            _check_unique_keys(pose_keys, poses, pose_list.source)
        return keyed_poses

    if not has_timestamps:
        first_key, last_key = int(frame_keys[0]), int(frame_keys[-1])
        stride = np.median(np.diff(frame_keys)) if len(frame_keys) > 1 else 1
        if is_indexed_by_frame or (stride > 1 and last_key < len(poses) <= last_key + stride):
            return _gather_poses(dict(enumerate(poses)), frame_keys)
        if len(poses) == last_key - first_key + 1:
            return _gather_poses(dict(enumerate(poses, first_key)), frame_keys)
    raise InputError(
        f"{pose_list.source} has {len(poses)} poses for {len(frame_keys)} frames. Matching by "
        "order requires exactly one pose per frame. Otherwise, start each line with the frame "
        "number or timestamp of its images."
    )


def get_timed_poses(
    pose_list: PoseList, frame_keys: Sequence[float]
) -> tuple[FrameKeys, Poses] | None:
    """Return the times in seconds and the poses, if `frame_keys` are on the same clock."""
    matches = _match_key_columns(pose_list, frame_keys) if are_timestamps(frame_keys) else None
    if matches is None or not _compute_tracked_ratio(matches[1]):
        return None
    is_finite = np.isfinite(matches[0])
    return convert_to_seconds(matches[0][is_finite]), pose_list.poses[is_finite]


def interpolate_poses(query_times_s: FrameKeys, times_s: FrameKeys, poses: Poses) -> Poses:
    """Interpolate `poses` at `query_times_s` (lerp and slerp). Tracking gaps give `LOST_POSE`."""
    order = np.flatnonzero(np.isfinite(times_s))
    order = order[np.argsort(times_s[order], kind="stable")]
    times_s, poses = times_s[order], poses[order]
    nearest_indices = _find_nearest_indices(times_s, query_times_s)
    offsets_s = np.abs(times_s[nearest_indices] - query_times_s)
    is_matched = offsets_s <= MAX_TIME_OFFSET_S
    query_poses = np.where(is_matched[:, None, None], poses[nearest_indices], LOST_POSE)

    end_indices = np.searchsorted(times_s, query_times_s).clip(max=len(poses) - 1)
    start_indices = (end_indices - 1).clip(0)
    start_s, end_s = times_s[start_indices], times_s[end_indices]
    mask = (start_s < query_times_s) & (query_times_s < end_s)
    mask &= (offsets_s > _MIN_INTERPOLATION_OFFSET_S) & (end_s - start_s <= _MAX_TRACKING_GAP_S)
    mask &= np.isfinite(poses[start_indices] + poses[end_indices]).all(axis=(1, 2))
    if mask.any():
        T_start, T_end = poses[start_indices[mask]], poses[end_indices[mask]]
        weights = ((query_times_s - start_s)[mask] / (end_s - start_s)[mask])[:, None]
        R_start, R_end = (Rotation.from_matrix(T[:, :3, :3]) for T in (T_start, T_end))
        rotations = R_start * Rotation.from_rotvec(weights * (R_start.inv() * R_end).as_rotvec())
        positions = (1 - weights) * T_start[:, :3, 3] + weights * T_end[:, :3, 3]
        query_poses[mask] = make_transform(rotations.as_matrix(), positions)
    return query_poses


def _match_key_columns(
    pose_list: PoseList, frame_keys: Sequence[float]
) -> tuple[FrameKeys, Poses] | None:
    """Return the key column that matches the most frames, and the frames' poses by that column."""
    matches = [
        (keys, _match_keys(keys, pose_list.poses, frame_keys))
        for keys in (pose_list.frame_keys, pose_list.alternative_keys)
        if keys is not None and np.isfinite(keys).any()
    ]
    return max(matches, key=lambda match: _compute_tracked_ratio(match[1]), default=None)


def _match_keys(pose_keys: FrameKeys, poses: Poses, frame_keys: Sequence[float]) -> Poses:
    is_finite = np.isfinite(pose_keys)
    pose_keys, poses = pose_keys[is_finite], poses[is_finite]
    if are_timestamps(frame_keys):
        return interpolate_poses(
            convert_to_seconds(frame_keys), convert_to_seconds(pose_keys), poses
        )
    poses_by_key = {} if are_timestamps(pose_keys) else dict(zip(pose_keys, poses, strict=True))
    return _gather_poses(poses_by_key, frame_keys)


def _check_unique_keys(keys: FrameKeys, poses: Poses, source: str) -> None:
    order = np.argsort(keys, kind="stable")
    keys, poses = keys[order], poses[order]
    is_conflict = (keys[1:] == keys[:-1]) & (np.abs(np.diff(poses, axis=0)) > 1e-3).any(axis=(1, 2))
    if is_conflict.any():
        raise InputError(
            f"{source} has different poses for frame {keys[is_conflict.argmax()]:g}. Keep one."
        )


def _compute_tracked_ratio(poses: Poses) -> float:
    return float(np.isfinite(poses).all(axis=(1, 2)).mean())


def _gather_poses(poses_by_key: dict, frame_keys: Sequence[float]) -> Poses:
    return np.stack([poses_by_key.get(key, LOST_POSE) for key in frame_keys])


def _find_nearest_indices(sorted_values: FrameKeys, queries: FrameKeys) -> np.ndarray:
    return np.searchsorted((sorted_values[1:] + sorted_values[:-1]) / 2, queries)
