"""Triton kernels for `ops/points.py`. All distances are squared.

Fused multiply-add is disabled, so distances, and therefore ties, equal those on the CPU.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from egoground.utils.devices import launch_kernel

_BLOCK_SIZE = tl.constexpr(2048)
_BUCKET_SIZE = tl.constexpr(32)
_LAUNCH_OPTIONS = {"enable_fp_fusion": False, "num_warps": 8}


def ball_query(points: Tensor, centers: Tensor, radius_m: float, k: int) -> Tensor:
    indices = torch.full((len(centers), k), -1, device=points.device)
    tensors = (_to_planar(points), _to_planar(centers), indices)
    scalars = (len(points), len(centers), radius_m**2, k)
    launch_kernel(_ball_query_kernel, (len(centers),), *tensors, *scalars, **_LAUNCH_OPTIONS)
    return indices


def knn_query(points: Tensor, centers: Tensor, k: int) -> Tensor:
    """Partition `points` into buckets, and search only the `k` buckets of least minimum distance.

    The result is exact, because those buckets contain the `k` nearest points.
    """
    point_count, center_count = len(points), len(centers)
    bucket_count = -(-point_count // _BUCKET_SIZE.value)
    inputs = (_to_planar(points), _to_planar(centers), point_count, center_count)
    distances = inputs[0].new_empty(center_count, bucket_count)
    grid = (-(-point_count // _BLOCK_SIZE.value), -(-center_count // 16))
    launch_kernel(_bucket_distance_kernel, grid, *inputs, distances, **_LAUNCH_OPTIONS)

    buckets = distances.topk(min(k, bucket_count), largest=False, sorted=False).indices
    candidate_count = buckets.shape[1] * _BUCKET_SIZE.value
    candidates = buckets.new_empty(center_count, candidate_count)
    distances = distances.new_empty(candidates.shape)
    grid = (center_count, -(-candidate_count // _BLOCK_SIZE.value))
    args = (*inputs, buckets, candidate_count, candidates, distances)
    launch_kernel(_candidate_distance_kernel, grid, *args, **_LAUNCH_OPTIONS)
    indices = candidates.gather(1, distances.topk(min(k, point_count), largest=False).indices)
    return F.pad(indices, (0, k - point_count), value=-1) if point_count < k else indices


def sample_farthest_points(points: Tensor, sample_count: int) -> Tensor:
    indices = torch.zeros(sample_count, dtype=torch.long, device=points.device)
    min_distances = torch.full((len(points),), torch.inf, dtype=torch.float32, device=points.device)
    args = (_to_planar(points), min_distances, indices, len(points), sample_count)
    launch_kernel(_farthest_point_kernel, (int(sample_count > 1),), *args, **_LAUNCH_OPTIONS)
    return indices


def _to_planar(points: Tensor) -> Tensor:
    """Convert (n, 3) `points` to a contiguous (3, n) float32 tensor."""
    return points.detach().float().T.contiguous()


@triton.jit
def _load_points(planar_points, point_count, index):
    x = tl.load(planar_points + index, index < point_count, 0.0)
    y = tl.load(planar_points + point_count + index, index < point_count, 0.0)
    return x, y, tl.load(planar_points + 2 * point_count + index, index < point_count, 0.0)


@triton.jit
def _compute_squared_distances(x, y, z, centers, center_count, center_index):
    cx, cy, cz = _load_points(centers, center_count, center_index)
    return (x - cx) * (x - cx) + (y - cy) * (y - cy) + (z - cz) * (z - cz)


@triton.jit(do_not_specialize=["point_count", "center_count", "k"])
def _ball_query_kernel(points, centers, indices, point_count, center_count, squared_radius, k):
    center_index, start, neighbor_count = tl.program_id(0), 0, 0
    while (start < point_count) & (neighbor_count < k):
        index = start + tl.arange(0, _BLOCK_SIZE)
        x, y, z = _load_points(points, point_count, index)
        distance = _compute_squared_distances(x, y, z, centers, center_count, center_index)
        is_inside = (distance < squared_radius) & (index < point_count)
        slot = neighbor_count + tl.cumsum(is_inside.to(tl.int32), 0) - 1
        tl.store(indices + center_index.to(tl.int64) * k + slot, index, is_inside & (slot < k))
        neighbor_count += tl.sum(is_inside.to(tl.int32))
        start += _BLOCK_SIZE


@triton.jit(do_not_specialize=["point_count", "center_count"])
def _bucket_distance_kernel(points, centers, point_count, center_count, distances):
    """Store each center's minimum distance to each bucket. Point i is in bucket i % buckets."""
    bucket_count = tl.cdiv(point_count, _BUCKET_SIZE)
    first_bucket = tl.program_id(0) * (_BLOCK_SIZE // _BUCKET_SIZE)
    bucket = first_bucket + tl.arange(0, _BLOCK_SIZE // _BUCKET_SIZE)
    center_index = tl.program_id(1) * 16 + tl.arange(0, 16)[:, None]
    min_distance = tl.full([16, _BLOCK_SIZE // _BUCKET_SIZE], float("inf"), tl.float32)
    for i in range(_BUCKET_SIZE):
        index = (bucket + i * bucket_count)[None, :]
        x, y, z = _load_points(points, point_count, index)
        distance = _compute_squared_distances(x, y, z, centers, center_count, center_index)
        distance = tl.where(index < point_count, distance, float("inf"))
        min_distance = tl.minimum(min_distance, distance)
    pointers = distances + center_index.to(tl.int64) * bucket_count + bucket[None, :]
    mask = (center_index < center_count) & (bucket < bucket_count)[None, :]
    tl.store(pointers, min_distance, mask)


@triton.jit(do_not_specialize=["point_count", "center_count", "candidate_count"])
def _candidate_distance_kernel(
    points, centers, point_count, center_count, buckets, candidate_count, candidates, distances
):
    """Store the index and distance of every point in each center's `buckets`."""
    center_index = tl.program_id(0)
    slot = tl.program_id(1) * _BLOCK_SIZE + tl.arange(0, _BLOCK_SIZE)
    flat_index, mask = center_index.to(tl.int64) * candidate_count + slot, slot < candidate_count
    bucket = tl.load(buckets + flat_index // _BUCKET_SIZE, mask, 0)
    index = bucket + slot % _BUCKET_SIZE * tl.cdiv(point_count, _BUCKET_SIZE)
    x, y, z = _load_points(points, point_count, index)
    distance = _compute_squared_distances(x, y, z, centers, center_count, center_index)
    tl.store(distances + flat_index, tl.where(index < point_count, distance, float("inf")), mask)
    tl.store(candidates + flat_index, tl.where(index < point_count, index, -1), mask)


@triton.jit(do_not_specialize=["point_count", "sample_count"])
def _farthest_point_kernel(points, min_distances, indices, point_count, sample_count):
    """Select all samples in one program, because each depends on the previous one."""
    last_index = 0
    for sample in range(1, sample_count):
        max_distance, farthest_index = -2.0, 0
        for start in range(0, point_count, _BLOCK_SIZE):
            index = start + tl.arange(0, _BLOCK_SIZE)
            x, y, z = _load_points(points, point_count, index)
            distance = _compute_squared_distances(x, y, z, points, point_count, last_index)
            previous_distance = tl.load(min_distances + index, index < point_count, -2.0)
            distance = tl.where(index == last_index, -1.0, tl.minimum(distance, previous_distance))
            tl.store(min_distances + index, distance, index < point_count)
            block_max, block_argmax = tl.max(
                distance, 0, return_indices=True, return_indices_tie_break_left=True
            )
            is_farther = block_max > max_distance
            farthest_index = tl.where(is_farther, start + block_argmax, farthest_index)
            max_distance = tl.maximum(block_max, max_distance)
        last_index = farthest_index
        tl.store(indices + sample, last_index)
        tl.debug_barrier()
