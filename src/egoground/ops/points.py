"""Neighbor searches and sampling in one point cloud.

Results are point indices, padded with -1, without gradient. Each operation has a compiled CPU
implementation, a Triton kernel, and a PyTorch reference that runs on all other devices.
"""

import numba
import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from numba.cpython.unsafe.numbers import trailing_zeros
from scipy.spatial import KDTree
from torch import Tensor

from egoground.ops.cpu.simd import compute_radius_mask
from egoground.utils.devices import uses_triton

Points = Float[Tensor, "n 3"]
Centers = Float[Tensor, "m 3"]

_MAX_PAIRS_PER_CHUNK = 1 << 24


def ball_query(points: Points, centers: Centers, radius_m: float, k: int) -> Int[Tensor, "m k"]:
    """Return the lowest `k` indices of `points` closer than `radius_m` to each of `centers`."""
    if uses_triton(points):
        from egoground.ops.triton import searches

        return searches.ball_query(points, centers, radius_m, k)
    if not points.is_cpu:
        return ball_query_torch(points, centers, radius_m, k)
    return torch.from_numpy(_ball_query_cpu(_to_numpy(points), _to_numpy(centers), radius_m**2, k))


def knn_query(points: Points, centers: Centers, k: int) -> Int[Tensor, "m k"]:
    """Return the indices of the `k` nearest `points` to each of `centers`, nearest first."""
    if uses_triton(points):
        from egoground.ops.triton import searches

        return searches.knn_query(points, centers, k)
    if not points.is_cpu:
        return knn_query_torch(points, centers, k)
    tree = KDTree(_to_numpy(points), balanced_tree=False)
    indices = torch.from_numpy(tree.query(_to_numpy(centers), range(1, k + 1))[1])
    return indices.masked_fill(indices == len(points), -1)


def sample_farthest_points(points: Points, sample_count: int) -> Int[Tensor, "samples"]:
    """Return `sample_count` unique indices by farthest point sampling, starting at index 0.

    Ties go to the lowest index.
    """
    if sample_count > len(points):
        raise ValueError(f"sample_count={sample_count} exceeds the point count ({len(points)}).")
    if uses_triton(points):
        from egoground.ops.triton import searches

        return searches.sample_farthest_points(points, sample_count)
    if not points.is_cpu:
        return sample_farthest_points_torch(points, sample_count)
    return torch.from_numpy(_sample_farthest_points_cpu(_to_numpy(points.T), sample_count))


def ball_query_torch(points: Points, centers: Centers, radius_m: float, k: int) -> Tensor:
    ranks = torch.arange(1, k + 1, device=points.device)
    chunk_indices = []
    for chunk in _split_centers(points, centers):
        cumulative_counts = (_compute_squared_distances(points, chunk) < radius_m**2).cumsum(dim=1)
        chunk_indices.append(torch.searchsorted(cumulative_counts, ranks.repeat(len(chunk), 1)))
    indices = torch.cat(chunk_indices)
    return indices.masked_fill(indices == len(points), -1)


def knn_query_torch(points: Points, centers: Centers, k: int) -> Tensor:
    neighbor_count = min(k, len(points))
    chunk_indices = [
        _compute_squared_distances(points, chunk).topk(neighbor_count, largest=False).indices
        for chunk in _split_centers(points, centers)
    ]
    return F.pad(torch.cat(chunk_indices), (0, k - neighbor_count), value=-1)


def sample_farthest_points_torch(points: Points, sample_count: int) -> Tensor:
    indices = torch.zeros(sample_count, dtype=torch.long, device=points.device)
    min_distances = torch.full((len(points),), torch.inf, device=points.device)
    for i in range(1, sample_count):
        last_index = indices[i - 1 : i]
        distances = _compute_squared_distances(points, points[last_index])[0]
        min_distances = min_distances.minimum(distances).index_fill(0, last_index, -1)
        indices[i] = min_distances.argmax()
    return indices


def _compute_squared_distances(points: Points, centers: Centers) -> Float[Tensor, "m n"]:
    return (centers.detach()[:, None] - points.detach()).square().sum(dim=-1)


def _split_centers(points: Points, centers: Centers) -> tuple[Tensor, ...]:
    return centers.split(max(1, _MAX_PAIRS_PER_CHUNK // max(1, len(points))))


def _to_numpy(points: Tensor) -> np.ndarray:
    return points.detach().float().contiguous().numpy()


@numba.njit(cache=True, nogil=True)
def _ball_query_cpu(
    points: np.ndarray, centers: np.ndarray, squared_radius: float, k: int
) -> np.ndarray:
    """Scan `points` in blocks of 64, and stop when every center has `k` neighbors."""
    indices, active_centers = np.empty((len(centers), k), np.int64), np.arange(len(centers))
    neighbor_counts, block = np.zeros(len(centers), np.int64), np.empty((3, 64), np.float32)
    for start in range(0, len(points), 64):
        for j in range(64):
            for axis in range(3):
                block[axis, j] = points[start + j, axis] if start + j < len(points) else np.nan
        active_count = 0
        for i in active_centers:
            x, y, z = centers[i, 0], centers[i, 1], centers[i, 2]
            mask, count = compute_radius_mask(block, x, y, z, squared_radius), neighbor_counts[i]
            while mask and count < k:
                indices[np.uint64(i), np.uint64(count)] = start + np.int64(trailing_zeros(mask))
                mask &= mask - np.uint64(1)
                count += 1
            neighbor_counts[i], active_centers[active_count] = count, i
            active_count += count < k
        active_centers = active_centers[:active_count]
        if not active_count:
            break
    for i in active_centers:
        indices[i, neighbor_counts[i] :] = -1
    return indices


@numba.njit(cache=True, nogil=True)
def _sample_farthest_points_cpu(planar_points: np.ndarray, sample_count: int) -> np.ndarray:
    xs, ys, zs = planar_points[0], planar_points[1], planar_points[2]
    indices = np.zeros(sample_count, np.int64)
    min_distances = np.full(len(xs), np.inf, np.float32)
    for i in range(1, sample_count):
        last_index = indices[i - 1]
        x, y, z = xs[last_index], ys[last_index], zs[last_index]
        for j in range(len(xs)):
            dx, dy, dz = xs[j] - x, ys[j] - y, zs[j] - z
            min_distances[j] = min(min_distances[j], dx * dx + dy * dy + dz * dz)
        min_distances[last_index] = -1
        indices[i] = min_distances.argmax()
    return indices
