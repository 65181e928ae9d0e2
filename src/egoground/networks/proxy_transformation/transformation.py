"""Proxy Transformation (section 3.4): image-guided matrices and text-guided translations."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from egoground.networks.backbones.text import Words
from egoground.networks.config import NetworkConfig, ProxyConfig
from egoground.networks.layers import MultiheadAttention, TokenFeatures, build_zero_linear
from egoground.networks.proxy_transformation.attention import ProxyBlock, ProxyStack
from egoground.networks.proxy_transformation.clustering import (
    DeformablePointClustering,
    RetainedClusters,
)

_HEAD_OUTPUT_SCALE = 0.1
"""At a scale of 1, one Adam step on a head can displace a cluster by ten voxels."""


@dataclass(frozen=True, eq=False)
class ClusteredScenes:
    """The text-independent part of the module's forward pass."""

    retained: list[RetainedClusters]
    features: Float[Tensor, "scenes m embed_dim"]
    bias_indices: Int[Tensor, "scenes m"]
    matrices: Float[Tensor, "scenes m 3 3"]


class AttentionPool2d(nn.Module):
    """One image proxy per view: the mean of its coarsest feature map attends to all its cells."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        embed_dim, self.map_size = config.width, math.ceil(config.input.image_px / 32)
        self.project = nn.Linear(config.image.widths[3], embed_dim)
        self.positions = nn.Parameter(torch.randn(1 + self.map_size**2, embed_dim) / embed_dim**0.5)
        self.attention = MultiheadAttention(embed_dim, config.heads)
        self.norm = nn.LayerNorm(embed_dim)

    def forward(
        self, feature_maps: Float[Tensor, "views h w channels"]
    ) -> Float[Tensor, "views embed_dim"]:
        if feature_maps.shape[1:3] != (self.map_size, self.map_size):  # not from the ResNet
            channels_first = feature_maps.movedim(3, 1)
            feature_maps = F.adaptive_avg_pool2d(channels_first, self.map_size).movedim(1, 3)
        tokens = self.project(feature_maps.flatten(1, 2))
        tokens = torch.cat([tokens.mean(dim=1, keepdim=True), tokens], dim=1) + self.positions
        return self.norm(self.attention(tokens[:, :1], tokens, tokens)[:, 0])


class TransformHead(nn.Module):
    """Eqs. 11 and 13. The initial output is `identity`, which leaves the cloud unchanged."""

    def __init__(self, embed_dim: int, identity: list[float]) -> None:
        super().__init__()
        self.identity = identity
        self.linear = build_zero_linear(embed_dim, len(identity))

    def forward(self, features: TokenFeatures) -> Tensor:
        residual = self.linear(features).float()
        return residual.new_tensor(self.identity) + _HEAD_OUTPUT_SCALE * residual


class ProxyTransformation(nn.Module):
    clustering_class: ClassVar[type[DeformablePointClustering]] = DeformablePointClustering

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        assert config.proxy
        embed_dim, num_heads = config.width, config.heads
        self.clustering = self.clustering_class(config.proxy, embed_dim)
        self.point_net = self.clustering_class.point_net_class(embed_dim, "max")
        # Self-attention uses no proxies.
        self.view_pool = None if config.proxy.attention == "self" else AttentionPool2d(config)
        self.image_stack = self._build_stack(config.proxy, embed_dim, num_heads)
        self.text_stack = self._build_stack(config.proxy, embed_dim, num_heads)
        self.matrix_head = self._build_head(embed_dim, [1, 0, 0, 0, 1, 0, 0, 0, 1])
        self.translation_head = self._build_head(embed_dim, [0, 0, 0])

    def encode(
        self, clouds: list[Float[Tensor, "_ 3"]], coarsest_maps: Sequence[Tensor]
    ) -> ClusteredScenes:
        """Cluster `clouds`, and predict each cluster's matrix from the image proxies."""
        retained = self.clustering(clouds)
        features = self.point_net([scene.clusters for scene in retained])
        bias_indices = torch.stack([scene.bias_indices for scene in retained])
        proxies = proxy_mask = None
        if self.view_pool:
            scene_proxies = [self.view_pool(feature_maps) for feature_maps in coarsest_maps]
            proxies = pad_sequence(scene_proxies, batch_first=True)
            proxy_mask = pad_sequence([p.new_ones(len(p)) for p in scene_proxies], True) > 0
        matrices = self.matrix_head(self.image_stack(features, bias_indices, proxies, proxy_mask))
        return ClusteredScenes(retained, features, bias_indices, matrices.unflatten(2, (3, 3)))

    def forward(
        self, scenes: ClusteredScenes, words: Words, scene_index: list[int]
    ) -> list[Float[Tensor, "_ 3"]]:
        """Return a transformed cloud per sentence. Sentence i refers to scene `scene_index[i]`."""
        features, bias_indices = scenes.features[scene_index], scenes.bias_indices[scene_index]
        text_guided_features = self.text_stack(features, bias_indices, words.features, words.mask)
        sentence_translations = self.translation_head(text_guided_features)
        clouds = []
        for index, translations in zip(scene_index, sentence_translations, strict=True):
            retained = scenes.retained[index]
            displacements = compute_displacements(retained, scenes.matrices[index], translations)
            clouds.append(self._apply_displacements(retained, displacements))
        return clouds

    def _build_stack(self, config: ProxyConfig, embed_dim: int, num_heads: int) -> ProxyStack:
        rates = (config.drop_path * (i + 1) / config.blocks for i in range(config.blocks))
        blocks = (ProxyBlock(config, embed_dim, num_heads, config.grid**3, rate) for rate in rates)
        return ProxyStack(blocks, embed_dim)

    def _build_head(self, embed_dim: int, identity: list[float]) -> nn.Module:
        return TransformHead(embed_dim, identity)

    def _apply_displacements(
        self, retained: RetainedClusters, displacements: Float[Tensor, "m k 3"]
    ) -> Float[Tensor, "n 3"]:
        """Return the points plus `displacements`, averaged over the clusters of each point."""
        points, members = retained.clusters.points, retained.clusters.members
        indices = members[members >= 0]
        sums = torch.zeros_like(points).index_add(0, indices, displacements[members >= 0])
        return points + sums / indices.bincount(minlength=len(points)).clamp(min=1)[:, None]


def compute_displacements(
    retained: RetainedClusters, matrices: Float[Tensor, "m 3 3"], translations: Float[Tensor, "m 3"]
) -> Float[Tensor, "m k 3"]:
    """Eq. 15 about each cluster's center, minus the point: exactly zero for the identity."""
    points_local = retained.clusters.member_points - retained.clusters.centers[:, None]
    with torch.autocast(points_local.device.type, enabled=False):
        return points_local @ matrices.mT - points_local + translations[:, None]
