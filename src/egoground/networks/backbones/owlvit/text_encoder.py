"""The detector's text encoder, in NumPy.

A query on a cached scene needs no other network, and importing PyTorch and Transformers takes a
hundred times as long as embedding its nouns.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import expit, softmax


@dataclass(frozen=True, eq=False)
class NumpyTextEncoder:
    """CLIP's causal transformer."""

    weights: dict[str, np.ndarray]
    """The state dict of Transformers' text model, plus `projection.weight`."""
    num_layers: int
    num_heads: int
    norm_eps: float

    def __call__(self, token_ids: Sequence[Sequence[int]]) -> Float[np.ndarray, "sequences d"]:
        """Return the projected hidden state of the last token of each sequence in `token_ids`.

        Attention is causal, so common prefixes are computed once and no padding is needed: the
        batch is a prefix tree, in which each node attends to itself and its ancestors.
        """
        node_indices: dict[tuple[int, ...], int] = {}
        paths = []
        for ids in token_ids:
            prefixes = (tuple(ids[: end + 1]) for end in range(len(ids)))
            paths.append([node_indices.setdefault(key, len(node_indices)) for key in prefixes])
        attention_mask = np.zeros((len(node_indices), len(node_indices)), bool)
        for path in paths:
            attention_mask[np.ix_(path, path)] = np.tri(len(path), dtype=bool)
        positions = [len(prefix) - 1 for prefix in node_indices]
        x = self.weights["embeddings.token_embedding.weight"][[ids[-1] for ids in node_indices]]
        x += self.weights["embeddings.position_embedding.weight"][positions]
        for layer in (f"encoder.layers.{index}" for index in range(self.num_layers)):
            hidden = self._apply_layer_norm(f"{layer}.layer_norm1", x)
            x += self._apply_attention(f"{layer}.self_attn", hidden, attention_mask)
            hidden = self._apply_layer_norm(f"{layer}.layer_norm2", x)
            hidden = self._apply_linear(f"{layer}.mlp.fc1", hidden)
            x += self._apply_linear(f"{layer}.mlp.fc2", hidden * expit(1.702 * hidden))
        pooled_output = self._apply_layer_norm("final_layer_norm", x[[path[-1] for path in paths]])
        return pooled_output @ self.weights["projection.weight"].T

    def _apply_attention(
        self, name: str, x: np.ndarray, mask: Bool[np.ndarray, "n n"]
    ) -> np.ndarray:
        projections = (self._apply_linear(f"{name}.{letter}_proj", x) for letter in "qkv")
        q, k, v = (y.reshape(len(x), self.num_heads, -1).swapaxes(0, 1) for y in projections)
        attention = softmax(np.where(mask, q @ k.mT / q.shape[-1] ** 0.5, -np.inf), axis=-1)
        output = (attention @ v).swapaxes(0, 1).reshape(x.shape)
        return self._apply_linear(f"{name}.out_proj", output)

    def _apply_linear(self, name: str, x: np.ndarray) -> np.ndarray:
        # For a small batch, BLAS is faster with the weight as the left operand.
        return (self.weights[f"{name}.weight"] @ x.T).T + self.weights[f"{name}.bias"]

    def _apply_layer_norm(self, name: str, x: np.ndarray) -> np.ndarray:
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + self.norm_eps)
        return x * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]
