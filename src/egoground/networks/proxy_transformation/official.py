"""The released form of ProxyTransformation: where the official code differs from the paper.

The authors' checkpoints require it. docs/papers.md compares the two forms.
"""

from typing import Literal

import torch
from jaxtyping import Float
from torch import Tensor, nn

from egoground.networks.config import ProxyConfig
from egoground.networks.layers import ChannelsLastBatchNorm, TokenFeatures
from egoground.networks.proxy_transformation.attention import ProxyBlock, ProxyStack
from egoground.networks.proxy_transformation.clustering import (
    Clusters,
    DeformablePointClustering,
    PointNet,
    RetainedClusters,
)
from egoground.networks.proxy_transformation.transformation import ProxyTransformation
from egoground.ops.points import ball_query

_SPARSE_CLUSTER_DROP_RATIO = 0.3
"""The fraction of clusters, those with the fewest members, that is dropped before sampling."""


class OfficialPointNet(PointNet):
    """Adds batch normalization, and pools over the padding as well as the members."""

    def __init__(self, embed_dim: int, pooling: Literal["max", "mean"]) -> None:
        super().__init__(embed_dim, pooling)
        self.norm = ChannelsLastBatchNorm(embed_dim)

    def _encode_members(self, inputs: Tensor, member_mask: Tensor) -> tuple[Tensor, Tensor]:
        return self.norm(self.linear(inputs)).relu(), torch.ones_like(member_mask)


class OfficialDeformablePointClustering(DeformablePointClustering):
    point_net_class = OfficialPointNet

    def group_points(self, points: Float[Tensor, "n 3"], centers: Float[Tensor, "m 3"]) -> Clusters:
        """A ball contains its first points in the cloud's order, not its nearest points."""
        if self.config.gather != "ball":
            return super().group_points(points, centers)
        members = ball_query(points, centers, self.config.radius_m, self.config.cluster_points)
        return Clusters(points, centers, members)

    def drop_clusters(self, clusters: Clusters) -> RetainedClusters:
        """Drop the sparsest clusters, then a sample of the rest, whose points are deleted."""
        retained_count, cluster_count = self.config.retained_cluster_count, len(clusters.centers)
        dense_count = cluster_count - int(cluster_count * _SPARSE_CLUSTER_DROP_RATIO)
        density_order = (clusters.members < 0).sum(dim=1).argsort(stable=True)
        candidates = clusters[density_order[: max(retained_count, dense_count)]]
        candidate_count = len(candidates.centers)
        drop_indices = self._sample_centers(candidates.centers, candidate_count - retained_count)
        indices = torch.arange(candidate_count, device=drop_indices.device)
        deleted_indices = candidates.members[drop_indices].unique()
        return RetainedClusters(
            candidates[indices[~torch.isin(indices, drop_indices)]],
            indices[:retained_count],
            deleted_indices[deleted_indices >= 0],
        )

    def _compute_grid_margin(self, extent_m: Float[Tensor, "3"]) -> Tensor:
        """Return `max_offset_m`, which inverts the grid if it exceeds half of `extent_m`."""
        return extent_m.new_tensor(self.config.max_offset_m)


class OfficialProxyBlock(ProxyBlock):
    def _add_bias(self, x: TokenFeatures, bias: Tensor | int) -> tuple[Tensor, Tensor]:
        """Add `bias` to the attention's input only, after the layer norm."""
        return x, self.norm1(x) + bias


class OfficialTransformHead(nn.Module):
    """Randomly initialized and batch-normalized, so the initial output is not the identity."""

    def __init__(self, embed_dim: int, out_features: int) -> None:
        super().__init__()
        self.linear = nn.Linear(embed_dim, out_features)
        self.norm = ChannelsLastBatchNorm(out_features)

    def forward(self, features: TokenFeatures) -> Tensor:
        return self.norm(self.linear(features).float())


class OfficialProxyTransformation(ProxyTransformation):
    clustering_class = OfficialDeformablePointClustering

    def _build_stack(self, config: ProxyConfig, embed_dim: int, num_heads: int) -> ProxyStack:
        """Build only the last block: the official code discards the outputs of the others."""
        bias_count = config.retained_cluster_count
        block = OfficialProxyBlock(config, embed_dim, num_heads, bias_count, config.drop_path)
        return ProxyStack([block], embed_dim)

    def _build_head(self, embed_dim: int, identity: list[float]) -> nn.Module:
        return OfficialTransformHead(embed_dim, len(identity))

    def _apply_displacements(
        self, retained: RetainedClusters, displacements: Float[Tensor, "m k 3"]
    ) -> Float[Tensor, "_ 3"]:
        """The last write to a point determines its value, but every write receives its gradient."""
        points, members = retained.clusters.points, retained.clusters.members
        indices, displacements = members[members >= 0], displacements[members >= 0]
        write_order = torch.arange(len(indices), device=indices.device)
        last_write = indices.new_zeros(len(points)).scatter_reduce(0, indices, write_order, "amax")
        overwritten = displacements.detach() * (last_write[indices] != write_order)[:, None]
        keep_mask = torch.ones_like(last_write, dtype=torch.bool)
        keep_mask[retained.deleted_indices] = False
        keep_mask[0] |= ~keep_mask.any()  # all points of a very small cloud may be deleted
        return points.index_add(0, indices, displacements - overwritten)[keep_mask]
