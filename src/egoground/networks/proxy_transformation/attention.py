"""Proxy Attention, Proxy Bias and the Proxy Block (section 3.2, Eqs. 2 and 5 to 9)."""

import math
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from egoground.networks.config import ProxyConfig
from egoground.networks.layers import DropPath, TokenFeatures, compute_attention


class ProxyBias(nn.Module):
    """Appendix C: a table upsampled to a square, plus a column and a row vector, flattened."""

    def __init__(self, cluster_count: int, embed_dim: int) -> None:
        super().__init__()
        self.embed_dim, self.side_length = embed_dim, math.ceil(embed_dim**0.5)
        table_size = math.ceil(self.side_length**0.5)
        self.table, self.column, self.row = (
            nn.Parameter(nn.init.trunc_normal_(torch.empty(cluster_count, *shape), std=0.02))
            for shape in ((table_size, table_size), (self.side_length, 1), (1, self.side_length))
        )

    def forward(self, indices: Int[Tensor, "batch m"]) -> TokenFeatures:
        square = F.interpolate(self.table[indices], self.side_length, mode="bilinear")
        return (square + self.column[indices] + self.row[indices]).flatten(2)[..., : self.embed_dim]


class ProxyAttention(nn.Module):
    """Proxy attention, or by `config.attention` the self- or cross-attention of Table 3."""

    def __init__(self, config: ProxyConfig, embed_dim: int, num_heads: int) -> None:
        super().__init__()
        self.mode, self.num_heads = config.attention, num_heads
        self.query, self.key, self.value = (
            nn.Linear(embed_dim, embed_dim, bias=False) for _ in range(3)
        )
        if self.mode == "proxy":
            self.proxy = nn.Linear(embed_dim, embed_dim)
        self.out = nn.Linear(embed_dim, embed_dim)
        self.dropout = nn.Dropout(config.dropout)

    def forward(
        self, x: TokenFeatures, proxies: TokenFeatures, proxy_mask: Bool[Tensor, "batch proxies"]
    ) -> TokenFeatures:
        num_heads, dropout = self.num_heads, self.dropout.p * self.training
        if self.mode == "self":
            keys, values, key_mask = self.key(x), self.value(x), None
        elif self.mode == "cross":
            keys, values, key_mask = self.key(proxies), self.value(proxies), proxy_mask
        else:
            # Eq. 2: the proxies compress the clusters, and then broadcast back to them.
            keys, key_mask = self.proxy(proxies), proxy_mask
            values = compute_attention(keys, self.key(x), self.value(x), num_heads, dropout=dropout)
        output = compute_attention(self.query(x), keys, values, num_heads, key_mask, dropout)
        return self.dropout(self.out(output))


class ProxyBlock(nn.Module):
    """Eqs. 5 to 9. `bias_count` is the number of entries of the proxy bias."""

    def __init__(
        self, config: ProxyConfig, embed_dim: int, num_heads: int, bias_count: int, drop_path: float
    ) -> None:
        super().__init__()
        self.bias = ProxyBias(bias_count, embed_dim) if config.bias else None
        self.norm1, self.norm2 = nn.LayerNorm(embed_dim), nn.LayerNorm(embed_dim)
        self.attention = ProxyAttention(config, embed_dim, num_heads)
        self.feed_forward = nn.Sequential(
            nn.Linear(embed_dim, 4 * embed_dim),
            nn.GELU(),
            nn.Dropout(config.dropout),
            nn.Linear(4 * embed_dim, embed_dim),
            nn.Dropout(config.dropout),
        )
        self.drop_path = DropPath(drop_path)

    def forward(
        self, x: TokenFeatures, bias_indices: Tensor, proxies: TokenFeatures, proxy_mask: Tensor
    ) -> TokenFeatures:
        x, attention_input = self._add_bias(x, self.bias(bias_indices) if self.bias else 0)
        x = x + self.drop_path(self.attention(attention_input, proxies, proxy_mask))
        return x + self.drop_path(self.feed_forward(self.norm2(x)))

    def _add_bias(self, x: TokenFeatures, bias: Tensor | int) -> tuple[Tensor, Tensor]:
        """Eq. 5. Return the residual stream and the attention's input."""
        x = x + bias
        return x, self.norm1(x)


class ProxyStack(nn.Module):
    """Eqs. 10 and 12: a sequence of proxy blocks, then a layer norm."""

    def __init__(self, blocks: Iterable[ProxyBlock], embed_dim: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        self.norm = nn.LayerNorm(embed_dim)

    def forward(
        self,
        x: TokenFeatures,
        bias_indices: Int[Tensor, "batch m"],
        proxies: Float[Tensor, "batch proxies embed_dim"],
        proxy_mask: Bool[Tensor, "batch proxies"],
    ) -> TokenFeatures:
        for block in self.blocks:
            x = block(x, bias_indices, proxies, proxy_mask)
        return self.norm(x)
