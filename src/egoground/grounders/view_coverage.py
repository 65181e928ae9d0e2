"""Addition of views to a network's input, until they cover a scan that is larger than a room."""

import numpy as np
from jaxtyping import Bool, Int
from scipy import sparse

from egoground.errors import InputError
from egoground.geometry.cameras import unproject_depth
from egoground.geometry.transforms import transform_points
from egoground.rgbd.point_cloud import compute_voxel_keys
from egoground.rgbd.scan import Frame, Scan, View, read_frames
from egoground.rgbd.view_selection import sample_farthest_poses
from egoground.utils.logging import logger

VOXEL_SIZE_M = 0.5
MAX_DEPTH_M = 4.0
"""Surfaces beyond this range are too sparsely sampled to count as observed."""
TARGET_COVERAGE, MIN_COVERAGE = 0.95, 0.9
"""Fractions of the scan's voxels. Below the first, views are added; below the second, it fails."""
_MIN_POINTS_PER_VOXEL = 3
_DENSE_POSE_COUNT = 100


def complete_coverage(scan: Scan, views: list[View], max_count: int) -> list[View]:
    """Return `views` and the frames of `scan` that show what they miss, at most `max_count` in all.

    Raises `InputError` if that many views cover less than `MIN_COVERAGE` of the scan.
    """
    T_world_cams = np.stack([frame.T_world_cam for frame in scan.frames])
    indices = sample_farthest_poses(T_world_cams, 5 * max_count, _DENSE_POSE_COUNT)
    candidates = read_frames(
        [scan.frames[index] for index in indices],
        lambda frame: (frame, _compute_observed_voxels(frame, frame.read_depth_m())),
        "Measuring coverage",
    )
    keys = [_compute_observed_voxels(view, view.depth_m) for view in views]
    observations = _build_observation_matrix([*keys, *(voxels for _, voxels in candidates)])
    is_missed = observations[: len(views)].sum(axis=0) == 0
    added_indices: list[int] = []
    while (
        _compute_coverage(is_missed) < TARGET_COVERAGE
        and len(views) + len(added_indices) < max_count
    ):
        best_index = int((observations @ is_missed.astype(float)).argmax())
        is_missed[observations[[best_index]].indices] = False
        added_indices.append(best_index - len(views))
    coverage = _compute_coverage(is_missed)
    if coverage < MIN_COVERAGE:
        raise InputError(
            f"{scan.name} is too large for this network: its limit of {max_count} views covers "
            f"{coverage:.0%} of the surfaces. Use the default model, or one capture per room."
        )
    if not added_indices:
        return views
    logger.info(
        f"Reading {len(views) + len(added_indices)} views instead of {len(views)}, to cover "
        f"{coverage:.0%} of the surfaces."
    )
    return views + read_frames([candidates[i][0] for i in sorted(added_indices)], Frame.decode)


def _compute_observed_voxels(camera: Frame | View, depth_m: np.ndarray) -> Int[np.ndarray, "n"]:
    points_cam = unproject_depth(camera.K_depth, depth_m, max(1, max(depth_m.shape) // 48))
    points_cam = points_cam[(points_cam[..., 2] > 0) & (points_cam[..., 2] < MAX_DEPTH_M)]
    keys = compute_voxel_keys(transform_points(camera.T_world_cam, points_cam), VOXEL_SIZE_M)
    keys, point_counts = np.unique(keys, return_counts=True)
    return keys[point_counts >= _MIN_POINTS_PER_VOXEL]


def _build_observation_matrix(keys_by_view: list[np.ndarray]) -> sparse.csr_array:
    """Return the (views, voxels) matrix that is 1 where a view observes a voxel."""
    keys, voxel_indices = np.unique(np.concatenate(keys_by_view), return_inverse=True)
    offsets = np.r_[0, np.cumsum(list(map(len, keys_by_view)))]
    values = np.ones(len(voxel_indices))
    return sparse.csr_array((values, voxel_indices, offsets), (len(keys_by_view), len(keys)))


def _compute_coverage(is_missed: Bool[np.ndarray, "voxels"]) -> float:
    return 1 - np.count_nonzero(is_missed) / max(1, len(is_missed))
