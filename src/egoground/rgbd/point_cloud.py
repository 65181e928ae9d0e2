"""Voxel-grid fusion of RGB-D views into a colored point cloud."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from egoground.geometry.cameras import unproject_depth
from egoground.geometry.room_frame import estimate_normals
from egoground.geometry.transforms import transform_points
from egoground.rgbd.scan import View

MAX_RANGE_M = 8.0
"""Depth beyond this range is too noisy to recover an object's shape."""


@dataclass(frozen=True, eq=False)
class PointCloud:
    """One point per occupied voxel, in the coordinate frame of the views' poses."""

    points: Float[np.ndarray, "n 3"]
    normals: Float[np.ndarray, "n 3"]
    """Mean normals, facing the cameras. The norm is below 1 at edges and where views disagree."""
    colors: Float[np.ndarray, "n 3"]
    """RGB in [0, 255]."""


def fuse_views(views: Sequence[View], voxel_m: float, samples_per_row: int = 160) -> PointCloud:
    """Average subsampled pixels of `views` into voxels of `voxel_m`, weighted by inverse depth.

    The pixel stride gives about `samples_per_row` samples along the longer image side.
    """

    def fuse_chunk(chunk: Sequence[View]) -> np.ndarray:
        samples = np.vstack([_sample_points(view, samples_per_row) for view in chunk])
        return _merge_by_voxel(samples, voxel_m)

    # Fuse in chunks, so that memory scales with surface area instead of pixel count.
    chunks = (views[start : start + 8] for start in range(0, len(views), 8))
    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as executor:
        voxels = _merge_by_voxel(np.vstack(list(executor.map(fuse_chunk, chunks))), voxel_m)
    return PointCloud(*map(np.ascontiguousarray, np.hsplit(voxels[:, :9], 3)))


def _sample_points(view: View, samples_per_row: int) -> Float[np.ndarray, "n 10"]:
    """Return the position (3), normal (3), color (3) and weight (1) of each valid sample."""
    stride = max(1, round(max(view.depth_m.shape) / samples_per_row))
    points_cam = unproject_depth(view.K_depth, view.depth_m, stride)
    z = points_cam[..., 2]
    is_valid = (z > 0) & (z < MAX_RANGE_M)
    normals_world = estimate_normals(points_cam)[is_valid] @ view.T_world_cam[:3, :3].T
    points_cam = points_cam[is_valid]
    points_world = transform_points(view.T_world_cam, points_cam)
    weights = 1 / z[is_valid].clip(0.5)
    return np.c_[points_world, normals_world, view.sample_colors(points_cam), weights]


def _merge_by_voxel(
    samples: Float[np.ndarray, "n 10"], voxel_m: float
) -> Float[np.ndarray, "voxels 10"]:
    _, voxel_indices = np.unique(compute_voxel_keys(samples[:, :3], voxel_m), return_inverse=True)
    weights = samples[:, 9]
    means = compute_group_means(samples[:, :9], voxel_indices, weights)
    return np.c_[means, np.bincount(voxel_indices, weights)]


def compute_voxel_keys(points: Float[np.ndarray, "n 3"], voxel_m: float) -> Int[np.ndarray, "n"]:
    """Pack each point's voxel coordinates into an int64. Keys wrap every 2**21 voxels per axis."""
    coordinates = (np.floor(points / voxel_m).astype(np.int64) + 2**20) % 2**21
    return coordinates[:, 0] << 42 | coordinates[:, 1] << 21 | coordinates[:, 2]


def compute_group_means(
    values: Float[np.ndarray, "n c"],
    group_indices: Int[np.ndarray, "n"],
    weights: Float[np.ndarray, "n"] | None = None,
) -> Float[np.ndarray, "groups c"]:
    """Return the weighted mean of `values` per group. `group_indices` are contiguous from 0."""
    count = len(group_indices)
    weights = np.ones(count) if weights is None else weights
    weight_sums = np.bincount(group_indices, weights)
    weight_matrix = sparse.csc_array(
        (weights, group_indices, np.arange(count + 1)), (len(weight_sums), count)
    )
    return weight_matrix @ values / weight_sums[:, None]
