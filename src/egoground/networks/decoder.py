"""Language-guided query selection, the transformer decoder and the 9-DoF head."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from egoground.networks.backbones.text import Words
from egoground.networks.config import NetworkConfig
from egoground.networks.layers import (
    ChannelsLastBatchNorm,
    MultiheadAttention,
    TokenFeatures,
    build_feed_forward,
    build_zero_linear,
    compute_attention,
)
from egoground.networks.neck import PRIOR_BIAS, FeatureLevel
from egoground.networks.scene_tokens import KeysValues, SampleFeatures, SceneBatch, SceneTokens
from egoground.networks.spatio_aware.spatial_condition_attention import (
    SpatialConditionAttentionBias,
    compute_pairwise_spatial_features,
)
from egoground.networks.spatio_aware.vision2d_cross_attention import Vision2DCrossAttention

_MIN_SIZE_M = 0.02


@dataclass(frozen=True, eq=False)
class Queries:
    features: Float[Tensor, "sentences queries embed_dim"]
    reference_points_m: Float[Tensor, "sentences queries 3"]
    token_logits: list[Float[Tensor, "_ n tokens"]]
    """For each sample, the logits of all scene tokens, which determined the query selection."""
    token_positions_m: list[Float[Tensor, "n 3"]]


def _build_position_embedding(in_features: int, embed_dim: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(in_features, embed_dim),
        ChannelsLastBatchNorm(embed_dim),
        nn.ReLU(),
        nn.Linear(embed_dim, embed_dim),
    )


class GroundingHead(nn.Module):
    """Contrastive classification and box regression, shared by query selection and all layers."""

    def __init__(self, embed_dim: int) -> None:
        super().__init__()
        self.logit_bias = nn.Parameter(torch.tensor(PRIOR_BIAS))
        output_layer = build_zero_linear(embed_dim, 9)
        nn.init.constant_(output_layer.bias[3:6], -2.0)
        self.regress = nn.Sequential(
            *build_feed_forward(embed_dim, embed_dim), nn.ReLU(inplace=True), output_layer
        )

    def compute_logits(
        self, features: TokenFeatures, text: TokenFeatures, text_mask: Bool[Tensor, "s tokens"]
    ) -> Float[Tensor, "s n tokens"]:
        logits = (features @ text.mT).float() * text.shape[-1] ** -0.5 + self.logit_bias
        return logits.masked_fill(~text_mask[:, None], -torch.inf)

    def regress_boxes(
        self, features: TokenFeatures, reference_points_m: Tensor
    ) -> Float[Tensor, "s n 9"]:
        offset_m, log_size, angles = self.regress(features).float().split(3, dim=-1)
        center_m, size_m = reference_points_m + offset_m, log_size.exp().clamp(min=_MIN_SIZE_M)
        return torch.cat([center_m, size_m, angles], dim=-1)


class DecoderLayer(nn.Module):
    """Self-attention, cross-attention to the images, the text and the scene, and an FFN.

    `config.spatio_aware` adds the self-attention's spatial bias and the image cross-attention.
    """

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        embed_dim, num_heads, spatio_aware = config.width, config.heads, config.spatio_aware
        self.self_attention = MultiheadAttention(embed_dim, num_heads)
        self.text_attention = MultiheadAttention(embed_dim, num_heads)
        self.scene_attention = MultiheadAttention(embed_dim, num_heads)
        self.feed_forward = build_feed_forward(embed_dim, config.decoder.feed_forward)
        self.norms = nn.ModuleList(nn.LayerNorm(embed_dim) for _ in range(4))
        has_spatial_bias = spatio_aware and spatio_aware.spatial_attention != "off"
        self.spatial_gate = SpatialConditionAttentionBias(config) if has_spatial_bias else None
        reads_images = spatio_aware and spatio_aware.image_points
        self.image_attention = Vision2DCrossAttention(config) if reads_images else None

    def forward(
        self,
        x: TokenFeatures,
        query_pos: TokenFeatures,
        queries: Queries,
        boxes: Float[Tensor, "s q 9"],
        pair_features: Tensor | None,
        words: Words,
        batches: Sequence[SceneBatch],
        keys_values: Sequence[KeysValues],
    ) -> TokenFeatures:
        """Update the query features `x`. `query_pos` embeds the previous layer's `boxes`."""
        sentence_counts = [batch.sentence_count for batch in batches]
        bias = None
        if self.spatial_gate:
            bias = self.spatial_gate(x, words.sentence_embedding, pair_features)
        qk = x + query_pos
        x = self.norms[0](x + self.self_attention(qk, qk, x, bias))
        if self.image_attention:
            views, reference_points_m = [b.views for b in batches], queries.reference_points_m
            x = self.image_attention(
                x, query_pos, reference_points_m, boxes, views, sentence_counts
            )
        x = self._attend_to_text(x, query_pos, queries, words)
        x = self.norms[2](x + self._attend_to_scenes(x + query_pos, sentence_counts, keys_values))
        return self.norms[3](x + self.feed_forward(x))

    def project_keys_values(self, tokens: SceneTokens) -> KeysValues:
        keys = self.scene_attention.key(tokens.features + tokens.position_embeddings)
        return keys, self.scene_attention.value(tokens.features)

    def _attend_to_text(
        self, x: TokenFeatures, query_pos: TokenFeatures, queries: Queries, words: Words
    ) -> TokenFeatures:
        """The text cross-attention block. Subclasses extend it, and may read `queries`."""
        residual = self.text_attention(x + query_pos, words.features, words.features, words.mask)
        return self.norms[1](x + residual)

    def _attend_to_scenes(
        self, x: TokenFeatures, sentence_counts: list[int], keys_values: Sequence[KeysValues]
    ) -> TokenFeatures:
        attention, outputs = self.scene_attention, []
        sample_queries = attention.query(x).split(sentence_counts)
        for q, (keys, values) in zip(sample_queries, keys_values, strict=True):
            # Sentences that share keys are concatenated into one query sequence.
            flat_q = q.reshape(len(keys), -1, q.shape[2])
            output = compute_attention(flat_q, keys, values, attention.num_heads)
            outputs.append(output.reshape(q.shape))
        return attention.out(torch.cat(outputs))


class Decoder(nn.Module):
    def __init__(
        self, config: NetworkConfig, layer_class: type[DecoderLayer] = DecoderLayer
    ) -> None:
        super().__init__()
        self.config = config
        self.layers = nn.ModuleList(layer_class(config) for _ in range(config.decoder.layers))
        self.box_position = _build_position_embedding(9, config.width)
        self.token_position = _build_position_embedding(3, config.width)
        self.norm = nn.LayerNorm(config.width)
        self.head = GroundingHead(config.width)
        self.gradient_checkpointing = False
        """Recompute each layer in the backward pass instead of storing its activations."""

    @property
    def reads_images(self) -> bool:
        return any(layer.image_attention for layer in self.layers)

    def build_sample_features(
        self, levels: Sequence[FeatureLevel], views: Sequence[Any], scene_index: Sequence[int]
    ) -> SampleFeatures:
        """Make a scene token of each voxel of `levels`, ordered coarse to fine within a sample.

        Subclasses may read `views`, which has one entry per scene.
        """
        coarse_to_fine = levels[::-1]
        sample_indices = torch.cat([level.voxels.coords[:, 0] for level in coarse_to_fine])
        order, counts = sample_indices.argsort(stable=True), sample_indices.bincount().tolist()
        features = torch.cat([level.features for level in coarse_to_fine])[order]
        positions_m = torch.cat([level.positions_m for level in coarse_to_fine])[order]
        tokens = map(
            SceneTokens,
            features[None].split(counts, dim=1),
            positions_m.split(counts),
            self.token_position(positions_m).split(counts),
        )
        return SampleFeatures(levels, list(tokens), scene_index)

    def cache_keys_values(self, sample_tokens: Sequence[SceneTokens]) -> list[SceneTokens]:
        """Return `sample_tokens` with `keys_values` set, so that later sentences reuse them."""
        return [
            replace(tokens, keys_values=self._project_keys_values(tokens))
            for tokens in sample_tokens
        ]

    def select_queries(self, batches: Sequence[SceneBatch], words: Words) -> Queries:
        """Select the scene tokens with the highest logit for any text token."""
        positions_m = [batch.tokens.positions_m for batch in batches]
        query_count = min(self.config.decoder.queries, *map(len, positions_m))
        counts = [batch.sentence_count for batch in batches]
        features, reference_points_m, token_logits = [], [], []
        texts = zip(words.features.split(counts), words.mask.split(counts), strict=True)
        for batch, (text, text_mask) in zip(batches, texts, strict=True):
            logits = self.head.compute_logits(batch.tokens.features, text, text_mask)
            indices = logits.amax(dim=2).argsort(descending=True, stable=True)[:, :query_count]
            copy_indices = torch.arange(len(batch.tokens.features), device=indices.device)[:, None]
            features.append(batch.tokens.features[copy_indices, indices])
            reference_points_m.append(batch.tokens.positions_m[indices])
            token_logits.append(logits)
        return Queries(
            torch.cat(features), torch.cat(reference_points_m), token_logits, positions_m
        )

    def forward(
        self, queries: Queries, batches: Sequence[SceneBatch], words: Words
    ) -> tuple[Float[Tensor, "layers s q 9"], Float[Tensor, "layers s q tokens"]]:
        """Return each layer's boxes and text-token logits."""
        x, pair_features = queries.features, None
        if spatio_aware := self.config.spatio_aware:
            pair_features = compute_pairwise_spatial_features(
                queries.reference_points_m, spatio_aware.spatial_attention
            )
        memories = [b.tokens.keys_values or self._project_keys_values(b.tokens) for b in batches]
        boxes, logits = [self.regress_boxes(x, queries)], []
        for layer, keys_values in zip(self.layers, zip(*memories, strict=True), strict=True):
            input_boxes = boxes[-1].detach()
            query_pos = self.box_position(input_boxes)
            run_layer: Any = layer
            if self.gradient_checkpointing:
                run_layer = partial(checkpoint, layer, use_reentrant=False)
            x = run_layer(
                x, query_pos, queries, input_boxes, pair_features, words, batches, keys_values
            )
            boxes.append(self.regress_boxes(x, queries))
            logits.append(self.head.compute_logits(self.norm(x), words.features, words.mask))
        return torch.stack(boxes[1:]), torch.stack(logits)

    def regress_boxes(self, x: TokenFeatures, queries: Queries) -> Float[Tensor, "s q 9"]:
        return self.head.regress_boxes(x, queries.reference_points_m)

    def _project_keys_values(self, tokens: SceneTokens) -> list[KeysValues]:
        return [layer.project_keys_values(tokens) for layer in self.layers]  # type: ignore[operator]
