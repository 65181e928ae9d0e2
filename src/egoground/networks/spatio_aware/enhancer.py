"""The Visual Language Enhancer Layer (section 2.2)."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from egoground.networks.backbones.text import Words
from egoground.networks.config import NetworkConfig
from egoground.networks.layers import DropPath, TokenFeatures, build_feed_forward, compute_attention
from egoground.networks.scene_tokens import SceneBatch


class _EnhancerBranch(nn.Module):
    """The parameters of one modality, scene or text. `gain` is the layer scale."""

    def __init__(self, embed_dim: int) -> None:
        super().__init__()
        inner_dim = 4 * embed_dim
        self.norm, self.final_norm = nn.LayerNorm(embed_dim), nn.LayerNorm(embed_dim)
        self.match, self.value = nn.Linear(embed_dim, inner_dim), nn.Linear(embed_dim, inner_dim)
        self.out = nn.Linear(inner_dim, embed_dim)
        self.gain = nn.Parameter(torch.full((embed_dim,), 1e-4))
        self.drop_path = DropPath(0.1)
        self.feed_forward = build_feed_forward(embed_dim, inner_dim)

    def forward(self, x: TokenFeatures, attention_output: TokenFeatures) -> TokenFeatures:
        x = x + self.drop_path(self.gain * self.out(attention_output))
        return self.final_norm(x + self.feed_forward(x))


class VisualLanguageEnhancerLayer(nn.Module):
    """Bidirectional cross-attention between scene and text, with one shared matrix of logits."""

    num_heads = 4

    def __init__(self, embed_dim: int) -> None:
        super().__init__()
        self.scene, self.text = _EnhancerBranch(embed_dim), _EnhancerBranch(embed_dim)

    def forward(
        self,
        scene: Float[Tensor, "copies n embed_dim"],
        text: TokenFeatures,
        text_mask: Bool[Tensor, "s tokens"],
    ) -> tuple[TokenFeatures, TokenFeatures]:
        scene, text = self.scene.norm(scene), self.text.norm(text)
        scene_qk = self.scene.match(scene).expand(len(text), -1, -1)
        scene_values = self.scene.value(scene).expand(len(text), -1, -1)
        text_qk, text_values = self.text.match(text), self.text.value(text)
        text_to_scene = compute_attention(scene_qk, text_qk, text_values, self.num_heads, text_mask)
        scene_to_text = compute_attention(text_qk, scene_qk, scene_values, self.num_heads)
        return self.scene(scene, text_to_scene), self.text(text, scene_to_text)


class VisualLanguageEnhancer(nn.ModuleList):
    """A stack of enhancer layers, applied to each sample. Without layers it is the identity."""

    def forward(
        self, batches: Sequence[SceneBatch], words: Words
    ) -> tuple[Sequence[SceneBatch], Words]:
        if not self:
            return batches, words
        counts = [batch.sentence_count for batch in batches]
        enhanced_batches, enhanced_texts = [], []
        texts = zip(words.features.split(counts), words.mask.split(counts), strict=True)
        for batch, (text, text_mask) in zip(batches, texts, strict=True):
            scene = batch.tokens.features
            for layer in self:
                scene, text = layer(scene, text, text_mask)
            enhanced_batches.append(replace(batch, tokens=replace(batch.tokens, features=scene)))
            enhanced_texts.append(text)
        return enhanced_batches, words.replace_features(torch.cat(enhanced_texts))


def build_enhancer(config: NetworkConfig) -> VisualLanguageEnhancer:
    layer_count = config.spatio_aware.enhancer_layers if config.spatio_aware else 0
    return VisualLanguageEnhancer(
        VisualLanguageEnhancerLayer(config.width) for _ in range(layer_count)
    )
