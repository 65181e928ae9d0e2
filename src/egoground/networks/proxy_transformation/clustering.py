"""Deformable Point Clustering (section 3.3), and the PointNet that encodes a cluster."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from egoground.networks.config import ProxyConfig
from egoground.ops.points import knn_query, sample_farthest_points


@dataclass(frozen=True, eq=False)
class Clusters:
    """The clusters of one point cloud."""

    points: Float[Tensor, "n 3"]
    centers: Float[Tensor, "m 3"]
    members: Int[Tensor, "m k"]
    """Indices into `points`, padded with -1."""

    def __getitem__(self, indices: Int[Tensor, "_"]) -> "Clusters":
        return Clusters(self.points, self.centers[indices], self.members[indices])

    @property
    def member_points(self) -> Float[Tensor, "m k 3"]:
        return self.points[self.members]


@dataclass(frozen=True, eq=False)
class RetainedClusters:
    """The clusters that remain after the cluster drop."""

    clusters: Clusters
    bias_indices: Int[Tensor, "m"]
    """Each cluster's index in the proxy bias: its grid cell, or in the released form its rank."""
    deleted_indices: Int[Tensor, "_"]
    """Points that are removed from the cloud. Empty except in the released form."""


class PointNet(nn.Module):
    """One layer on each member's relative and absolute position, pooled over its cluster."""

    def __init__(self, embed_dim: int, pooling: Literal["max", "mean"]) -> None:
        super().__init__()
        self.pooling = pooling
        self.linear = nn.Linear(6, embed_dim)

    def forward(self, batch: list[Clusters]) -> Float[Tensor, "batch m embed_dim"]:
        points = torch.stack([clusters.member_points for clusters in batch])
        centers = torch.stack([clusters.centers for clusters in batch])
        member_mask = torch.stack([clusters.members >= 0 for clusters in batch])[..., None]
        inputs = torch.cat([points - centers[:, :, None], points], dim=-1) * member_mask
        if self.training:
            return self._pool_members(inputs, member_mask)
        # No batch statistics are needed, so use chunks that fit in the CPU cache.
        chunks = map(self._pool_members, inputs.split(128, dim=1), member_mask.split(128, dim=1))
        return torch.cat(list(chunks), dim=1)

    def _pool_members(self, inputs: Tensor, member_mask: Tensor) -> Tensor:
        features, pooling_mask = self._encode_members(inputs, member_mask)
        if self.pooling == "max":
            return features.max(dim=2).values
        return features.sum(dim=2) / pooling_mask.sum(dim=2).clamp(min=1)

    def _encode_members(
        self, inputs: Float[Tensor, "batch m k 6"], member_mask: Bool[Tensor, "batch m k 1"]
    ) -> tuple[Tensor, Tensor]:
        """Return the members' features, and the mask of the members that are pooled."""
        return self.linear(inputs).relu() * member_mask, member_mask


class DeformablePointClustering(nn.Module):
    point_net_class: ClassVar[type[PointNet]] = PointNet

    def __init__(self, config: ProxyConfig, embed_dim: int) -> None:
        super().__init__()
        self.config = config
        self.offset_net = None
        if config.offsets:
            point_net = self.point_net_class(embed_dim, "mean")
            self.offset_net = nn.Sequential(point_net, nn.Linear(embed_dim, 3, bias=False))

    def forward(self, clouds: list[Float[Tensor, "_ 3"]]) -> list[RetainedClusters]:
        batch = [self.group_points(points, self.build_grid_prior(points)) for points in clouds]
        if self.offset_net:
            offsets_m = self.config.max_offset_m * self.offset_net(batch).float().tanh()
            batch = list(map(self.apply_offsets, batch, offsets_m))
        return list(map(self.drop_clusters, batch))

    def build_grid_prior(self, points: Float[Tensor, "n 3"]) -> Float[Tensor, "m 3"]:
        """Eq. 3: the initial cluster centers, a uniform grid in the bounding box of `points`."""
        grid_size = self.config.grid
        if not self.config.grid_prior:  # a random sample, because the cloud is in random order
            return points[torch.arange(grid_size**3, device=points.device) % len(points)]
        min_corner, max_corner = points.aminmax(dim=0)
        extent_m = max_corner - min_corner
        margin_m = self._compute_grid_margin(extent_m)
        steps = torch.linspace(0, 1, grid_size, device=points.device)
        unit_grid = torch.cartesian_prod(steps, steps, steps)
        return min_corner + margin_m + unit_grid * (extent_m - 2 * margin_m)

    def group_points(self, points: Float[Tensor, "n 3"], centers: Float[Tensor, "m 3"]) -> Clusters:
        """Eqs. 3 and 4: each center's nearest points, within `radius_m` if `gather` is "ball"."""
        members = knn_query(points, centers, self.config.cluster_points)
        if self.config.gather == "ball":
            distances_m = (points[members] - centers.detach()[:, None]).norm(dim=-1)
            members = members.masked_fill(distances_m >= self.config.radius_m, -1)
        return Clusters(points, centers, members)

    def apply_offsets(self, clusters: Clusters, offsets_m: Float[Tensor, "m 3"]) -> Clusters:
        """Eq. 4: shift the centers, clamped to the cloud's bounding box, and group again."""
        min_corner, max_corner = clusters.points.aminmax(dim=0)
        centers = (clusters.centers + offsets_m).clamp(min_corner, max_corner)
        return self.group_points(clusters.points, centers)

    def drop_clusters(self, clusters: Clusters) -> RetainedClusters:
        """Retain a sample of `clusters`. Empty ones are used only to reach the required count."""
        count = self.config.retained_cluster_count
        is_empty = clusters.members[:, 0] < 0
        candidates = is_empty.long().argsort(stable=True)[: max(count, int((~is_empty).sum()))]
        keep_indices = candidates[self._sample_centers(clusters.centers[candidates], count)]
        return RetainedClusters(clusters[keep_indices], keep_indices, keep_indices[:0])

    def _compute_grid_margin(self, extent_m: Float[Tensor, "3"]) -> Tensor:
        """Return `max_offset_m`, limited to half a grid cell so that the grid cannot invert."""
        half_cell_m = extent_m / (2 * self.config.grid)
        return extent_m.new_tensor(self.config.max_offset_m).minimum(half_cell_m)

    def _sample_centers(self, centers: Float[Tensor, "m 3"], count: int) -> Int[Tensor, "count"]:
        if self.config.drop == "farthest":
            return sample_farthest_points(centers, count)
        generator = None if self.training else torch.Generator().manual_seed(0)
        return torch.randperm(len(centers), generator=generator)[:count].to(centers.device)
