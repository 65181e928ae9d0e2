"""The sparse FPN neck: generative upsampling from coarse to fine, pruned by predicted scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from egoground.networks.config import NetworkConfig, SparseConfig
from egoground.ops.layers import BatchNorm, GenerativeConv, SparseConv
from egoground.ops.voxels import SparseTensor, Voxels

PRIOR_BIAS = math.log(0.01 / 0.99)
"""Initial logit for a probability of 1%, so that negatives do not dominate the initial loss."""


def compute_voxel_positions(voxels: Voxels, config: SparseConfig) -> Float[Tensor, "n 3"]:
    """Return each voxel's center or minimum corner in meters, according to `config.position`."""
    offset = voxels.stride / 2 if config.position == "centre" else 0.0
    return (voxels.coords[:, 1:] + offset) * config.voxel_m


@dataclass(frozen=True, eq=False)
class FeatureLevel:
    voxels: Voxels
    features: Float[Tensor, "n embed_dim"]
    logits: Float[Tensor, "n classes"]
    """Scores that prune the next finer level: a detector's classes, or one for a grounder."""
    positions_m: Float[Tensor, "n 3"]
    voxel_m: float


@dataclass(frozen=True, eq=False)
class PruningPrior:
    """Locations whose voxels on the finest level have `keep_score` added to their pruning score."""

    locations_m: Float[Tensor, "n 4"]
    """Sample index, x, y, z."""
    keep_score: Float[Tensor, "n"]

    def compute_voxel_scores(self, voxels: Voxels, voxel_m: float) -> Float[Tensor, "voxels"]:
        """Return the maximum `keep_score` in each of `voxels`, or 0 if it has no location."""
        cells = (self.locations_m[:, 1:] / (voxels.stride * voxel_m)).floor() * voxels.stride
        coords = torch.cat([self.locations_m[:, :1], cells], dim=1).long()
        indices = voxels.find_indices(Voxels(coords, voxels.stride, voxels.batch_size))
        scores = self.keep_score.new_zeros(1 + len(voxels))
        return scores.scatter_reduce(0, indices + 1, self.keep_score, "amax")[1:]


class _SparseConvNormELU(nn.Module):
    def __init__(self, conv: SparseConv | GenerativeConv) -> None:
        super().__init__()
        self.conv, self.norm = conv, BatchNorm(conv.kernel.shape[2])

    def forward(self, x: SparseTensor, *output_voxels: Voxels) -> SparseTensor:
        y = self.norm(self.conv(x, *output_voxels))
        return y.replace_features(F.elu_(y.features))


class UpsampleBlock(nn.Module):
    """Upsample a level and add the backbone's features of the next finer level."""

    def __init__(self, coarse_channels: int, fine_channels: int, norm_over: str) -> None:
        super().__init__()
        self.norm_over = norm_over
        self.grow = _SparseConvNormELU(GenerativeConv(coarse_channels, fine_channels))
        self.smooth = _SparseConvNormELU(SparseConv(fine_channels, fine_channels))

    def forward(
        self, coarse: SparseTensor, fine: SparseTensor, output_voxels: Voxels
    ) -> SparseTensor:
        children = self.grow(coarse)
        conv_voxels = children.voxels
        if not self.training or self.norm_over == "kept":
            # Most children are pruned, and are needed only for the batch statistics.
            conv_voxels = conv_voxels.masked_select(output_voxels.find_indices(conv_voxels) >= 0)
        lateral = fine.gather_at(output_voxels)
        return lateral + self.smooth(children, conv_voxels).gather_at(output_voxels)


class VoxelPruner(nn.Module):
    """Select each sample's top-k candidate voxels by the scores of the coarser level."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config = config

    def forward(
        self,
        coarse_level: FeatureLevel,
        candidates: Voxels,
        size_ratio: float,
        prior: PruningPrior | None,
    ) -> Bool[Tensor, "n"]:
        """Return a mask of `size_ratio * config.neck.keep` `candidates` per sample."""
        sample_indices = candidates.coords[:, 0].contiguous()
        scores = self.score_candidates(coarse_level, candidates)
        if prior:
            scores = scores + prior.compute_voxel_scores(candidates, self.config.sparse.voxel_m)
        order = scores.argsort(descending=True, stable=True)
        order = order[sample_indices[order].argsort(stable=True)]
        sample_offsets = torch.searchsorted(sample_indices, sample_indices)
        ranks = torch.arange(len(order), device=order.device) - sample_offsets
        keep_mask = ranks < round(size_ratio * self.config.neck.keep)
        return torch.empty_like(keep_mask).scatter_(0, order, keep_mask)

    def score_candidates(
        self, coarse_level: FeatureLevel, candidates: Voxels
    ) -> Float[Tensor, "n"]:
        """Interpolate the maximum class score of `coarse_level` at `candidates`."""
        scores = coarse_level.logits.detach().float().amax(dim=1, keepdim=True)
        if self.config.neck.pruning == "trained":
            scores = scores.sigmoid()  # missing neighbors contribute 0, which must rank last
        coords = candidates.coords.float()
        if self.config.sparse.position == "centre":
            coords[:, 1:] -= candidates.stride / 2
        return SparseTensor(coarse_level.voxels, scores).interpolate_features(coords)[:, 0]


class Neck(nn.Module):
    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config = config
        channels = [a + b for a, b in zip(config.sparse.widths, config.image.widths, strict=True)]
        self.merges = nn.ModuleList(
            UpsampleBlock(channels[i + 1], channels[i], config.neck.norm_over) for i in range(3)
        )
        self.outputs = nn.ModuleList(
            _SparseConvNormELU(SparseConv(in_channels, config.width)) for in_channels in channels
        )
        self.prune = VoxelPruner(config)
        self.classify = nn.Linear(config.width, config.detector.classes if config.detector else 1)
        nn.init.normal_(self.classify.weight, std=0.01)
        nn.init.constant_(self.classify.bias, PRIOR_BIAS)
        self.classify.requires_grad_(bool(config.detector) or config.neck.pruning == "trained")

    def forward(
        self,
        fused_levels: Sequence[SparseTensor],
        size_ratio: float = 1,
        prior: PruningPrior | None = None,
    ) -> list[FeatureLevel]:
        """Input and output are fine to coarse. `size_ratio` multiplies `config.neck.keep`."""
        x = fused_levels[3]
        levels = [self._build_level(3, x)]
        for i in (2, 1, 0):
            candidates = fused_levels[i].voxels.compute_union(x.voxels.children)
            keep_mask = self.prune(levels[0], candidates, size_ratio, prior if i == 0 else None)
            x = self.merges[i](x, fused_levels[i], candidates.masked_select(keep_mask))
            levels.insert(0, self._build_level(i, x))
        return levels

    def _build_level(self, level_index: int, x: SparseTensor) -> FeatureLevel:
        features = self.outputs[level_index](x).features
        positions_m = compute_voxel_positions(x.voxels, self.config.sparse)
        voxel_m = x.voxels.stride * self.config.sparse.voxel_m
        return FeatureLevel(x.voxels, features, self.classify(features), positions_m, voxel_m)
