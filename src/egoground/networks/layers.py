"""Layers that the decoder and both papers' modules share."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

TokenFeatures = Float[Tensor, "batch n embed_dim"]


def compute_attention(
    queries: TokenFeatures,
    keys: TokenFeatures,
    values: TokenFeatures,
    num_heads: int,
    mask: Tensor | None = None,
    dropout: float = 0.0,
) -> TokenFeatures:
    """Compute softmax(QKᵀ/√d)V for each of `num_heads` heads.

    `mask` is either a (batch, keys) boolean tensor that is true for valid keys, or a
    (batch, heads, queries, keys) bias that is added to the logits.
    """
    if mask is not None and mask.ndim == 2:
        mask = mask[:, None, None]
    q, k, v = (x.unflatten(2, (num_heads, -1)).transpose(1, 2) for x in (queries, keys, values))
    return F.scaled_dot_product_attention(q, k, v, mask, dropout).transpose(1, 2).flatten(2)


class MultiheadAttention(nn.Module):
    """Multi-head attention with separate projections, so that keys and values can be cached."""

    def __init__(self, embed_dim: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.query, self.value, self.out = (nn.Linear(embed_dim, embed_dim) for _ in range(3))
        self.key = nn.Linear(embed_dim, embed_dim, bias=False)  # the softmax would cancel a bias
        for layer in (self.query, self.key, self.value, self.out):
            nn.init.xavier_uniform_(layer.weight)

    def forward(
        self,
        queries: TokenFeatures,
        keys: TokenFeatures,
        values: TokenFeatures,
        mask: Tensor | None = None,
    ) -> TokenFeatures:
        q, k, v = self.query(queries), self.key(keys), self.value(values)
        return self.out(compute_attention(q, k, v, self.num_heads, mask))


def build_feed_forward(embed_dim: int, ffn_dim: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(embed_dim, ffn_dim), nn.ReLU(inplace=True), nn.Linear(ffn_dim, embed_dim)
    )


class DropPath(nn.Dropout):
    """Stochastic depth: in training, zero a sample's residual branch with probability `p`."""

    def forward(self, residual: TokenFeatures) -> TokenFeatures:
        return residual * super().forward(residual.new_ones(len(residual), 1, 1))


class ChannelsLastBatchNorm(nn.BatchNorm1d):
    """Batch normalization of the last dimension, with statistics over all the others."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(0, -2)).view(x.shape)


def build_zero_linear(in_features: int, out_features: int) -> nn.Linear:
    """Build a linear layer whose weight and bias are initialized to zero."""
    layer = nn.Linear(in_features, out_features)
    with torch.no_grad():
        layer.weight.zero_()
        layer.bias.zero_()
    return layer
