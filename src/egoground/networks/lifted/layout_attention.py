"""Pairwise geometric features of the queries' boxes, and attention over them.

"Nearest", "on" and "left of" are relations between two boxes. A decoder that has only absolute
positions must first learn to subtract them, which needs far more steps than a short run has.
"""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from egoground.networks.config import NetworkConfig
from egoground.networks.layers import TokenFeatures, build_feed_forward, build_zero_linear
from egoground.networks.lifted.proposals import compute_half_extents

PAIR_FEATURE_DIM = 20
PAIR_EMBED_DIM = 32
_NULL_OBJECT_LOGIT = -4.0
"""The logit of an extra softmax entry, which absorbs the weight of words that are not nouns."""


def compute_pair_features(
    boxes: Float[Tensor, "s q 9"], inward_directions: Float[Tensor, "s q 4"]
) -> Float[Tensor, "s q q features"]:
    """Entry [:, i, j] describes box i relative to box j."""
    half_extents = compute_half_extents(boxes)
    half_i, half_j = half_extents[:, :, None], half_extents[:, None]
    offset_m = boxes[:, :, None, :3] - boxes[:, None, :, :3]
    axis_gaps_m = offset_m.abs() - half_i - half_j
    distance_xy_m, gap_m = offset_m[..., :2].norm(dim=-1), axis_gaps_m.clamp(min=0).norm(dim=-1)
    overlaps_m = (-axis_gaps_m).clamp(min=0).minimum(2 * half_i.minimum(half_j))
    intersection_xy = overlaps_m[..., :2].prod(dim=-1)
    dz_m, contact_dz_m = offset_m[..., 2], half_i[..., 2] + half_j[..., 2]
    x, y = (offset_m[..., :2] / (distance_xy_m[..., None] + 0.1)).unbind(dim=-1)
    features = [
        (offset_m.norm(dim=-1) + 0.1).log(),
        distance_xy_m / 2 - 1,
        (gap_m + 0.1).log(),
        (-gap_m / 0.3).exp(),
        dz_m,
        ((dz_m - contact_dz_m) / 0.15).tanh(),
        ((-dz_m - contact_dz_m) / 0.15).tanh(),
        intersection_xy / (4 * half_i[..., :2].prod(dim=-1)),
        intersection_xy / (4 * half_j[..., :2].prod(dim=-1)),
        (half_i.prod(dim=-1) / half_j.prod(dim=-1)).log().tanh(),
        (2 * (half_i[..., 2] / half_j[..., 2]).log()).tanh(),
        (2 * (half_i[..., :2].amax(dim=-1) / half_j[..., :2].amax(dim=-1)).log()).tanh(),
        x,
        y,
    ]
    for direction in inward_directions[:, None].split(2, dim=-1):
        front_x, front_y = direction.unbind(dim=-1)
        lateral = y * front_x - x * front_y
        features += [x * front_x + y * front_y, lateral, (3 * lateral * distance_xy_m).tanh()]
    return torch.stack(features, dim=-1)


class RelationScorer(nn.Module):
    """Score each query by its pair embeddings with the objects that each word refers to.

    `LayoutAttention` can learn the same function, but must first learn to identify the anchors.
    """

    def __init__(self, embed_dim: int) -> None:
        super().__init__()
        self.wanted_layout = build_zero_linear(embed_dim, PAIR_EMBED_DIM)

    def forward(
        self,
        word_logits: Float[Tensor, "s q tokens"],
        text: TokenFeatures,
        pair_embeddings: Float[Tensor, "s q q channels"],
    ) -> Float[Tensor, "s q 1"]:
        padded_logits = F.pad(2 * word_logits, (0, 0, 0, 1), value=_NULL_OBJECT_LOGIT)
        relation_embeddings = padded_logits.softmax(dim=1)[:, :-1] @ self.wanted_layout(text)
        pair_scores = (pair_embeddings * relation_embeddings[:, None]).sum(dim=3).float()
        return (pair_scores.sum(dim=2) - pair_scores.diagonal(dim1=1, dim2=2))[..., None]


class LayoutAttention(nn.Module):
    """Attention between queries, with pair embeddings in both the logits and the values."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        embed_dim, self.num_heads = config.width, config.heads
        self.parts = nn.Linear(embed_dim, 3 * embed_dim)  # the QKV projection
        self.wanted_layout = nn.Linear(embed_dim, self.num_heads * PAIR_EMBED_DIM)
        self.out = nn.Linear(embed_dim + self.num_heads * PAIR_EMBED_DIM, embed_dim)
        # A multiplicative gate, because the relevance of a pair feature depends on the sentence.
        self.worth = build_zero_linear(embed_dim, self.num_heads * PAIR_EMBED_DIM)
        self.feed_forward = build_feed_forward(embed_dim, 2 * embed_dim)
        self.norms = nn.ModuleList(nn.LayerNorm(embed_dim) for _ in range(2))

    def forward(
        self, x: TokenFeatures, pair_embeddings: Float[Tensor, "s q q channels"]
    ) -> TokenFeatures:
        q, k, v = self.parts(x).unflatten(2, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        pair_queries = self.wanted_layout(x).unflatten(2, (self.num_heads, -1))
        logits = (q @ k.mT).transpose(1, 2) + pair_queries @ pair_embeddings.mT
        diagonal = torch.eye(x.shape[1], dtype=torch.bool, device=x.device)[:, None]
        logits = logits.float().masked_fill(diagonal, -torch.inf) * PAIR_EMBED_DIM**-0.5
        # An extra key with a zero value lets a head attend to no query.
        weights = F.pad(logits, (0, 1)).softmax(dim=-1)[..., :-1].to(pair_embeddings.dtype)
        content = (weights.transpose(1, 2) @ v).transpose(1, 2).flatten(2)
        geometry = (weights @ pair_embeddings).flatten(2) * (1 + self.worth(x))
        x = self.norms[0](x + self.out(torch.cat([content, geometry], dim=2)))
        return self.norms[1](x + self.feed_forward(x))
