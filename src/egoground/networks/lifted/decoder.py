"""The decoder over objects: words select the queries, and the layers rerank and refine them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from egoground.networks.backbones.text import Words
from egoground.networks.config import NetworkConfig
from egoground.networks.decoder import Decoder, DecoderLayer, Queries
from egoground.networks.layers import TokenFeatures, build_zero_linear
from egoground.networks.lifted.layout_attention import (
    PAIR_EMBED_DIM,
    PAIR_FEATURE_DIM,
    LayoutAttention,
    RelationScorer,
    compute_pair_features,
)
from egoground.networks.lifted.proposals import (
    LiftedObjects,
    ObjectProposalHead,
    VoxelProposals,
    apply_box_deltas,
)
from egoground.networks.lifted.scene_encoder import LiftedViews
from egoground.networks.neck import PRIOR_BIAS, FeatureLevel
from egoground.networks.scene_tokens import SampleFeatures, SceneBatch, SceneTokens


@dataclass(frozen=True, eq=False, kw_only=True)
class ObjectTokens(SceneTokens):
    """Scene tokens that are objects instead of voxels."""

    objects: LiftedObjects


@dataclass(frozen=True, eq=False)
class ObjectSampleFeatures(SampleFeatures):
    tokens: Sequence[ObjectTokens]
    proposals: VoxelProposals


@dataclass(frozen=True, eq=False)
class ObjectQueries(Queries):
    object_indices: Int[Tensor, "sentences queries"]
    boxes: Float[Tensor, "sentences queries 9"]
    logits: Float[Tensor, "sentences queries tokens"]
    """The word logits before the decoder layers."""
    pair_embeddings: Float[Tensor, "sentences queries queries channels"] | None


class WordMatcher(nn.Module):
    """Compute the logit that a word refers to an object.

    An MLP combines the detector's scores without access to the word, so it generalizes to nouns
    outside the training set. A learned bilinear term corrects it for the nouns inside.
    """

    def __init__(self, embed_dim: int) -> None:
        super().__init__()
        self.weigh = nn.Sequential(nn.Linear(5, 16), nn.GELU(), build_zero_linear(16, 1))
        self.object = build_zero_linear(embed_dim, embed_dim)
        self.is_noun = build_zero_linear(embed_dim, 1)

    def forward(
        self,
        features: TokenFeatures,
        sample_objects: Sequence[LiftedObjects],
        sentence_counts: list[int],
        words: Words,
    ) -> Float[Tensor, "s n tokens"]:
        assert words.word_embeddings is not None and words.ids is not None
        with torch.no_grad(), torch.autocast(features.device.type, enabled=False):
            probabilities = [
                objects.detection_weights @ (objects.embedding @ words.word_embeddings.T).sigmoid()
                for objects in sample_objects
            ]
            log_probs = (torch.stack(probabilities) + 1e-3).log()
            objectness = torch.stack([objects.objectness for objects in sample_objects])
            quality, log_confidence = objectness.split(1, dim=2)
            object_margin = log_probs - log_probs.amax(dim=1, keepdim=True)
            class_margin = (log_probs - log_confidence).clamp(max=0.5)
            mlp_inputs = torch.broadcast_tensors(
                log_probs + 3, object_margin, class_margin, quality + 2, log_confidence + 3
            )
            base_logits = object_margin + class_margin + 0.5 * quality
        word_logits = base_logits + 4 * self.weigh(torch.stack(mlp_inputs, 3) / 2)[..., 0].float()
        sample_indices = repeat_sample_indices(sentence_counts, features.device)[:, None]
        token_logits = word_logits.mT[sample_indices, words.ids].mT
        bilinear_term = self.object(features) @ words.features.mT * features.shape[2] ** -0.5
        logits = token_logits + bilinear_term + 2 * self.is_noun(words.features).mT
        return logits.masked_fill(~words.mask[:, None], -torch.inf)


def repeat_sample_indices(sentence_counts: Sequence[int], device: torch.device) -> Tensor:
    """Return the index of each sentence's sample."""
    sample_indices = torch.arange(len(sentence_counts))
    return sample_indices.repeat_interleave(torch.tensor(sentence_counts)).to(device)


class LayoutDecoderLayer(DecoderLayer):
    """A decoder layer with layout attention after the text cross-attention."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__(config)
        self.layout_attention = LayoutAttention(config)

    def _attend_to_text(
        self, x: TokenFeatures, query_pos: TokenFeatures, queries: Queries, words: Words
    ) -> TokenFeatures:
        assert isinstance(queries, ObjectQueries)
        x = super()._attend_to_text(x, query_pos, queries, words)
        return self.layout_attention(x, queries.pair_embeddings)


class ObjectDecoder(Decoder):
    def __init__(self, config: NetworkConfig) -> None:
        assert config.lifted
        uses_layout = config.lifted.layout_attention
        super().__init__(config, LayoutDecoderLayer if uses_layout else DecoderLayer)
        self.training_query_count = config.lifted.training_queries
        self.finder, self.matcher = ObjectProposalHead(config), WordMatcher(config.width)
        self.named_by = nn.Linear(config.width + 2, config.width)
        self.pair_net = None
        if uses_layout:
            self.pair_net = nn.Sequential(
                nn.Linear(PAIR_FEATURE_DIM, 64), nn.GELU(), nn.Linear(64, PAIR_EMBED_DIM)
            )
            self.relations = RelationScorer(config.width)
        nn.init.zeros_(self.head.regress[-1].bias)  # type: ignore[arg-type]

    def build_sample_features(
        self,
        levels: Sequence[FeatureLevel],
        views: Sequence[LiftedViews],
        scene_index: Sequence[int],
    ) -> ObjectSampleFeatures:
        """Make a scene token of each object that the voxels of `levels` propose."""
        features, objects, proposals = self.finder(levels, [views[index] for index in scene_index])
        centers_m = torch.stack([sample.boxes[:, :3] for sample in objects])
        samples = zip(features, centers_m, self.token_position(centers_m), objects, strict=True)
        tokens = [
            ObjectTokens(sample_features[None], positions_m, embeddings, objects=sample_objects)
            for sample_features, positions_m, embeddings, sample_objects in samples
        ]
        return ObjectSampleFeatures(levels, tokens, scene_index, proposals)

    def select_queries(self, batches: Sequence[SceneBatch], words: Words) -> ObjectQueries:
        """Select the objects with the highest logit for any word: target candidates and anchors."""
        counts = [batch.sentence_count for batch in batches]
        sample_objects = [cast(ObjectTokens, batch.tokens).objects for batch in batches]
        features = torch.cat([b.tokens.features.expand(b.sentence_count, -1, -1) for b in batches])
        logits = self.matcher(features, sample_objects, counts, words)
        query_count = min(self.config.decoder.queries, logits.shape[1])
        if self.training:
            query_count = min(query_count, self.training_query_count)
        max_logits, indices = logits.detach().amax(dim=2).topk(query_count)
        sample_indices = repeat_sample_indices(counts, indices.device)[:, None]
        boxes = torch.stack([objects.boxes for objects in sample_objects])[sample_indices, indices]
        query_logits = logits.detach().take_along_dim(indices[..., None], dim=1)

        # Add the features of the words that refer to each query: they encode its syntactic role.
        word_weights = query_logits.softmax(dim=2) * (max_logits[..., None] + 2).sigmoid()
        confidence = torch.stack([max_logits.sigmoid(), (max_logits / 4).tanh()], dim=2)
        word_context = self.named_by(torch.cat([word_weights @ words.features, 4 * confidence], 2))
        pair_embeddings = None
        if self.pair_net:
            directions = torch.stack([objects.inward_directions for objects in sample_objects])
            pair_features = compute_pair_features(boxes, directions[sample_indices, indices])
            pair_embeddings = self.pair_net(pair_features)
            relation_scores = self.relations(query_logits, words.features, pair_embeddings)
            query_logits = query_logits + relation_scores
        return ObjectQueries(
            features=features.take_along_dim(indices[..., None], dim=1) + 2 * word_context,
            reference_points_m=boxes[..., :3],
            token_logits=list(logits.split(counts)),
            token_positions_m=[batch.tokens.positions_m for batch in batches],
            object_indices=indices,
            boxes=boxes,
            logits=query_logits,
            pair_embeddings=pair_embeddings,
        )

    def forward(
        self, queries: Queries, batches: Sequence[SceneBatch], words: Words
    ) -> tuple[Tensor, Tensor]:
        """The layers predict residuals to the word logits in `queries`."""
        assert isinstance(queries, ObjectQueries)
        boxes, logits = super().forward(queries, batches, words)
        return boxes, logits - PRIOR_BIAS + queries.logits

    def regress_boxes(self, x: TokenFeatures, queries: Queries) -> Float[Tensor, "s q 9"]:
        assert isinstance(queries, ObjectQueries)
        return apply_box_deltas(queries.boxes, 0.3 * self.head.regress(x).float())
