"""Discovery of the poses in a frame directory: one file per frame, or one trajectory file."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from egoground.errors import InputError
from egoground.io.parsing.association import (
    are_timestamps,
    associate_frames,
    get_timed_poses,
    match_poses,
)
from egoground.io.parsing.file_series import NumberedFiles
from egoground.io.parsing.file_store import FileEntry, FileStore
from egoground.io.parsing.per_frame import read_per_frame_files
from egoground.io.parsing.poses import read_poses

_TRAJECTORY_SUFFIXES = (".txt", ".csv", ".tsv", ".log", ".npy", ".tum", ".freiburg")
_TRAJECTORY_NAMES = [
    re.compile(pattern)
    for pattern in (
        r"ground.?truth|(\b|_)gt(\b|_)",
        r"camera_poses$",
        r"pose|traj",
        r"odom|^extrinsics?$|c2w|w2c",
    )
]
"""File name patterns, in order of precedence."""


@dataclass(frozen=True, eq=False)
class FramePoses:
    poses_by_key: dict[float, np.ndarray]
    quaternion_order: str | None
    is_world_to_camera: bool = False
    """True if the trajectory file has "w2c" in its name."""
    source: FileEntry | None = None
    """The trajectory file, or None if each frame has a pose file."""
    trajectory: tuple[np.ndarray, np.ndarray] | None = None
    """All timestamps in seconds and poses of `source`, if frames are matched to it by time."""


def find_poses(
    files: FileStore,
    per_frame_files: NumberedFiles,
    frame_keys: Sequence[float],
    color_keys: Sequence[float],
    is_indexed_by_frame: bool,
) -> FramePoses:
    """Read the raw poses of `frame_keys`, preferring `per_frame_files` if they cover most frames.

    `color_keys` is the subset with a color image. `is_indexed_by_frame` is as in `match_poses`.
    """
    trajectory_file = _find_trajectory_file(files, per_frame_files)
    pairs = associate_frames(frame_keys, list(per_frame_files)) if per_frame_files else {}
    if pairs and (trajectory_file is None or 2 * len(pairs) > len(frame_keys)):
        # An interrupted recording can leave a truncated pose file, which is skipped.
        pose_files = {key: per_frame_files[pose_key] for key, pose_key in pairs.items()}
        pose_lists = read_per_frame_files(pose_files, read_poses)
        orders = {pose_list.quaternion_order for pose_list in pose_lists.values()}
        poses_by_key = {key: pose_list.poses[0] for key, pose_list in pose_lists.items()}
        return FramePoses(poses_by_key, orders.pop() if len(orders) == 1 else None)
    if trajectory_file is None:
        raise InputError(
            f"{files.root} has no camera poses. Add poses.txt with one line per frame, "
            "or one 4x4 matrix per frame in pose/."
        )
    trajectory = read_poses(trajectory_file)
    if are_timestamps(frame_keys) and len(trajectory.poses) == len(color_keys):
        frame_keys = color_keys
    poses = match_poses(trajectory, frame_keys, is_indexed_by_frame)
    return FramePoses(
        dict(zip(frame_keys, poses, strict=True)),
        trajectory.quaternion_order,
        "w2c" in trajectory_file.stem,
        trajectory_file,
        get_timed_poses(trajectory, frame_keys),
    )


def _find_trajectory_file(files: FileStore, per_frame_files: NumberedFiles) -> FileEntry | None:
    excluded_files = set(per_frame_files.values()) if len(per_frame_files) > 1 else set()
    candidates = [
        entry
        for entry in files.entries
        if entry.suffix in _TRAJECTORY_SUFFIXES
        and entry not in excluded_files
        and not re.search("copy|bounds", entry.stem)
    ]
    for pattern in _TRAJECTORY_NAMES:
        matches = [entry for entry in candidates if pattern.search(entry.stem)]
        if len(matches) > 1:
            raise InputError(
                f"The pose file is ambiguous: {matches[0]} or {matches[1]}. Remove one."
            )
        if matches:
            return matches[0]
    return None
