"""Oversegmentation of a point cloud into superpoints: small, smooth surfaces within one object."""

from dataclasses import dataclass
from functools import cached_property, reduce

import numba
import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse
from scipy.spatial import KDTree

from egoground.geometry.transforms import normalize_vectors
from egoground.grounders.open_vocab.voting import EMPTY_SLOT, label_connected_components
from egoground.rgbd.point_cloud import PointCloud, compute_group_means

VOXEL_M = 0.025
MAX_SUPERPOINT_M = 0.2
MIN_SUPERPOINT_POINTS = 6


@dataclass(frozen=True, eq=False)
class Superpoints:
    """Superpoints in the room frame. `cloud` is sorted by superpoint, with `point_offsets`."""

    cloud: PointCloud
    point_offsets: Int[np.ndarray, "superpoints+1"]
    center: Float[np.ndarray, "superpoints 3"]
    normal: Float[np.ndarray, "superpoints 3"]
    adjacency: sparse.csr_array
    plane_id: Int[np.ndarray, "superpoints"]
    """Equal for superpoints of one connected planar surface."""
    is_floor: Bool[np.ndarray, "superpoints"]

    def __len__(self) -> int:
        return len(self.center)

    @cached_property
    def area(self) -> Int[np.ndarray, "superpoints"]:
        """Surface area in voxels."""
        return np.diff(self.point_offsets)

    @cached_property
    def color(self) -> Float[np.ndarray, "superpoints 3"]:
        return np.add.reduceat(self.cloud.colors, self.point_offsets[:-1]) / self.area[:, None]

    @cached_property
    def in_large_plane(self) -> Bool[np.ndarray, "superpoints"]:
        """Whether the superpoint's plane exceeds 100 voxels, and so may be background."""
        return np.bincount(self.plane_id, self.area)[self.plane_id] > 100

    @cached_property
    def slot_buffer(self) -> Int[np.ndarray, "superpoints"]:
        """The work buffer of the kernels in `voting`."""
        return np.full(len(self), EMPTY_SLOT)

    def label_components(self, indices: Int[np.ndarray, "n"]) -> tuple[Int[np.ndarray, "n"], int]:
        """Return the component labels and count of the subgraph induced by `indices`."""
        graph = self.adjacency
        return label_connected_components(indices, graph.indptr, graph.indices, self.slot_buffer)

    def get_point_indices(self, indices: Int[np.ndarray, "n"]) -> Int[np.ndarray, "points"]:
        """Return the indices into `cloud` of the points of the superpoints `indices`."""
        ends = self.point_offsets[indices + 1]
        counts = ends - self.point_offsets[indices]
        return np.repeat(ends - counts.cumsum(), counts) + np.arange(counts.sum())

    def get_points(self, indices: Int[np.ndarray, "n"]) -> Float[np.ndarray, "points 3"]:
        return self.cloud.points[self.get_point_indices(indices)]


def compute_color_distance(
    rgb_a: Float[np.ndarray, "*n 3"], rgb_b: Float[np.ndarray, "*n 3"]
) -> Float[np.ndarray, "*n"]:
    """Return a distance, below about 0.1 on one surface, that weights hue over shading."""
    log_ratio = np.log((rgb_a + 10) / (rgb_b + 10))
    return np.ptp(log_ratio, axis=-1) + 0.3 * np.abs(log_ratio.mean(axis=-1))


def segment_superpoints(cloud: PointCloud) -> Superpoints:
    """Segment the k-NN graph of `cloud` at normal and color edges, then label planes and floor."""
    neighbors = KDTree(cloud.points, balanced_tree=False).query(
        cloud.points, k=9, distance_upper_bound=3 * VOXEL_M, workers=-1
    )[1]
    point_count = len(neighbors)
    point_indices = np.arange(point_count, dtype=np.int32)[:, None]
    neighbors = np.where(neighbors < point_count, neighbors, point_indices).astype(np.int32)
    raw_normals = cloud.normals.astype(np.float32)
    normals = normalize_vectors(reduce(np.add, (raw_normals[column] for column in neighbors.T)))
    is_edge = neighbors != point_indices
    sources, targets = np.broadcast_to(point_indices, neighbors.shape)[is_edge], neighbors[is_edge]

    costs = np.empty(len(sources), np.float32)
    _compute_edge_costs(cloud.points, normals, cloud.colors, sources, targets, costs)
    order = np.argsort(costs)
    roots = point_indices[:, 0].copy()
    segment_stats = np.c_[cloud.points, cloud.points, np.ones(point_count), np.zeros(point_count)]
    _merge_segments(sources[order], targets[order], costs[order], roots, segment_stats)

    keep_indices = np.flatnonzero(np.bincount(roots)[roots] >= MIN_SUPERPOINT_POINTS)
    keep_indices = keep_indices[np.argsort(roots[keep_indices], kind="stable")]
    _, labels, area = np.unique(roots[keep_indices], return_inverse=True, return_counts=True)
    point_labels = np.full(point_count, -1)
    point_labels[keep_indices] = labels
    sources, targets = point_labels[sources], point_labels[targets]
    is_boundary = (sources != targets) & (sources >= 0) & (targets >= 0)
    edges = sources[is_boundary], targets[is_boundary]
    adjacency = sparse.csr_array((np.ones(is_boundary.sum()), edges), (len(area),) * 2)
    adjacency = adjacency + adjacency.T

    center = compute_group_means(cloud.points[keep_indices], labels)
    normal = normalize_vectors(compute_group_means(normals[keep_indices], labels))
    plane_id, seeds = np.full(len(area), -1), np.argsort(-area)
    _grow_planes(np.c_[center, normal], area, seeds, adjacency.indptr, adjacency.indices, plane_id)
    # Poses drift, so the floor test uses the normal and plane area as well as the height.
    is_horizontal = (normal[:, 2] > 0.85) & (center[:, 2] < 0.15)
    plane_area = np.bincount(plane_id, area)[plane_id]
    is_floor = is_horizontal & ((plane_area > 400) | (center[:, 2] < 0.03))
    is_floor |= center[:, 2] < -0.02
    cloud = PointCloud(
        cloud.points[keep_indices], normals[keep_indices], cloud.colors[keep_indices]
    )
    point_offsets = np.r_[0, area.cumsum()]
    return Superpoints(cloud, point_offsets, center, normal, adjacency, plane_id, is_floor)


@numba.njit(cache=True, nogil=True)
def _compute_edge_costs(
    points: np.ndarray,
    normals: np.ndarray,
    colors: np.ndarray,
    sources: np.ndarray,
    targets: np.ndarray,
    costs: np.ndarray,
) -> None:
    """Fill `costs` from normal and color differences. Concave edges, between objects, cost more."""
    for edge in range(len(sources)):
        i, j = sources[edge], targets[edge]
        normal_distance, convexity, contrast = 1.0, 0.0, 0.0
        for k in range(3):
            normal_distance -= normals[i, k] * normals[j, k]
            convexity += (normals[j, k] - normals[i, k]) * (points[j, k] - points[i, k])
            contrast += abs(colors[i, k] - colors[j, k]) / 765
        costs[edge] = normal_distance * (0.4 if convexity > 0 else 1.0) + 0.6 * contrast


@numba.njit(cache=True, nogil=True)
def _merge_segments(
    sources: np.ndarray,
    targets: np.ndarray,
    costs: np.ndarray,
    parent: np.ndarray,
    segment_stats: np.ndarray,
) -> None:
    """Run Felzenszwalb-Huttenlocher segmentation on cost-sorted edges, with a maximum extent.

    A row of `segment_stats` is a segment's min corner, max corner, size and internal difference.
    `parent` starts as the identity and ends as each point's root.
    """
    min_corner, max_corner = segment_stats[:, :3], segment_stats[:, 3:6]
    size, internal_cost = segment_stats[:, 6], segment_stats[:, 7]
    for merge_small_segments in (False, True):
        for edge in range(len(sources)):
            i, j = _find_root(parent, sources[edge]), _find_root(parent, targets[edge])
            if i == j:
                continue
            extent_m = 0.0
            for k in range(3):
                end_m = max(max_corner[i, k], max_corner[j, k])
                extent_m = max(extent_m, end_m - min(min_corner[i, k], min_corner[j, k]))
            if merge_small_segments:
                is_small = min(size[i], size[j]) <= MIN_SUPERPOINT_POINTS
                should_merge = is_small and extent_m < 1.3 * MAX_SUPERPOINT_M
            else:
                max_cost = min(internal_cost[i] + 0.3 / size[i], internal_cost[j] + 0.3 / size[j])
                should_merge = costs[edge] <= max_cost and extent_m < MAX_SUPERPOINT_M
            if should_merge:
                parent[j], size[i], internal_cost[i] = i, size[i] + size[j], costs[edge]
                for k in range(3):
                    min_corner[i, k] = min(min_corner[i, k], min_corner[j, k])
                    max_corner[i, k] = max(max_corner[i, k], max_corner[j, k])
    for i in range(len(parent)):
        parent[i] = _find_root(parent, i)


@numba.njit(cache=True, nogil=True)
def _find_root(parent: np.ndarray, i: int) -> int:
    while parent[i] != i:
        parent[i] = parent[parent[i]]
        i = parent[i]
    return i


@numba.njit(cache=True, nogil=True)
def _grow_planes(
    planes: np.ndarray,
    area: np.ndarray,
    seeds: np.ndarray,
    indptr: np.ndarray,
    neighbors: np.ndarray,
    plane_id: np.ndarray,
) -> None:
    """Fill `plane_id` by region growing from each of `seeds` over coplanar adjacent superpoints.

    A row of `planes` is a center and a normal. A seed's row becomes the mean of its region.
    """
    queue = np.empty(len(plane_id), np.int64)
    for seed in seeds:
        if plane_id[seed] >= 0:
            continue
        plane_id[seed], queue[0], head, tail, total_area = seed, seed, 0, 1, area[seed]
        while head < tail:
            for edge in range(indptr[queue[head]], indptr[queue[head] + 1]):
                j, cosine, offset_m = neighbors[edge], 0.0, 0.0
                for k in range(3):
                    cosine += planes[j, k + 3] * planes[seed, k + 3]
                    offset_m += (planes[j, k] - planes[seed, k]) * planes[seed, k + 3]
                if plane_id[j] < 0 and cosine > 0.9 and abs(offset_m) < 0.045:
                    plane_id[j], queue[tail] = seed, j
                    tail, total_area = tail + 1, total_area + area[j]
                    for k in range(6):
                        planes[seed, k] += (planes[j, k] - planes[seed, k]) * area[j] / total_area
            head += 1
