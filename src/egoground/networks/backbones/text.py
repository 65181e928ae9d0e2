"""Tokenization and encoding of sentences with RoBERTa or a CLIP text transformer."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from egoground.errors import InputError
from egoground.networks.config import TextConfig, TextTransformerConfig
from egoground.utils.hub import load_from_hub
from egoground.utils.logging import logger

_CLIP_TYPES = ("clip", "clip_text_model", "owlvit", "owlv2")


@dataclass(frozen=True, eq=False)
class Tokens:
    """A right-padded batch of tokenized sentences."""

    ids: Int[Tensor, "sentences tokens"]
    mask: Bool[Tensor, "sentences tokens"]
    """False for padding tokens."""
    spans: Int[Tensor, "sentences tokens 2"]
    """Each token's [start, end) character offsets in its sentence; (0, 0) for special tokens."""
    word_embeddings: Float[Tensor, "words d"] | None = None
    """The embedding table that `ids` indexes, if the tokens are words embedded by a detector."""

    def covering(self, sentence: int, spans: Sequence[tuple[int, int]]) -> Bool[Tensor, "tokens"]:
        """Return a mask of the tokens of sentence index `sentence` that overlap any of `spans`.

        `spans` are [start, end) character offsets.
        """
        starts, ends = self.spans[sentence, :, :, None].unbind(dim=1)
        query_spans = self.spans.new_tensor(spans).view(-1, 2)
        return ((starts < query_spans[:, 1]) & (ends > query_spans[:, 0])).any(dim=1)


@dataclass(frozen=True, eq=False)
class Words:
    """Token features of a batch of sentences. They can be cached if the encoder is frozen."""

    features: Float[Tensor, "sentences tokens channels"]
    mask: Bool[Tensor, "sentences tokens"]
    sentence_token_index: Int[Tensor, "sentences"]
    """The token that represents the whole sentence: the first for RoBERTa, the last for CLIP."""
    word_embeddings: Float[Tensor, "words d"] | None = None
    """See `Tokens.word_embeddings`."""
    ids: Int[Tensor, "sentences tokens"] | None = None
    """Indices into `word_embeddings`."""

    def replace_features(self, features: Tensor) -> Self:
        return replace(self, features=features)

    @property
    def sentence_embedding(self) -> Float[Tensor, "sentences 1 channels"]:
        return self.features.take_along_dim(self.sentence_token_index[:, None, None], dim=1)


class TextEncoder(nn.Module):
    def __init__(self, config: TextConfig) -> None:
        super().__init__()
        self.config = config
        self.tower: Any = (
            _build_transformer(config.shape)
            if config.shape
            else _load_pretrained_transformer(config.name)
        )
        self.is_causal = self.tower.config.model_type != "roberta"
        self.embed_dim: int = self.tower.config.hidden_size
        self.tower.requires_grad_(not config.frozen)
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.tower.train(mode and not self.config.frozen)
        return self

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        # Treat special tokens in a sentence as text: "</s>", and "!", OWL-ViT's padding token.
        return load_from_hub(AutoTokenizer, self.config.name, split_special_tokens=True)

    def tokenize(self, sentences: Sequence[str]) -> Tokens:
        """Tokenize and pad `sentences`. Those over the model's limit are truncated and logged."""
        # RoBERTa's position IDs start at 2.
        max_length = self.tower.config.max_position_embeddings - (0 if self.is_causal else 2)
        batch = self.tokenizer(
            list(sentences),
            padding=True,
            truncation=True,
            max_length=max_length,
            return_offsets_mapping=True,
        )
        for sentence, encoding in zip(sentences, batch.encodings, strict=True):
            if encoding.overflowing:
                logger.warning(
                    f"The model uses only the first {max_length} tokens of {sentence[:40]!r}..."
                )
        keys = ("input_ids", "attention_mask", "offset_mapping")
        ids, mask, spans = (torch.tensor(batch[key]) for key in keys)
        return Tokens(ids, mask.bool(), spans)

    def forward(self, tokens: Tokens) -> Words:
        device = next(self.parameters()).device
        ids, mask = tokens.ids.to(device), tokens.mask.to(device)
        with torch.no_grad() if self.config.frozen else nullcontext():
            features = self.tower(input_ids=ids, attention_mask=mask).last_hidden_state
        return Words(features, mask, (mask.sum(dim=1) - 1) * self.is_causal)


def _load_pretrained_transformer(name: str) -> Any:
    from transformers import AutoConfig, AutoModel, RobertaForMaskedLM

    model_type = load_from_hub(AutoConfig, name).model_type
    with torch.device("cpu"):  # even when the rest of the network is built on the meta device
        if model_type == "roberta":
            return load_from_hub(RobertaForMaskedLM, name, dtype=torch.float32).roberta
        if model_type in _CLIP_TYPES:
            model = load_from_hub(AutoModel, name, dtype=torch.float32)
            return getattr(model, "text_model", model)
    raise InputError(
        f"{name} is a {model_type} model. Set text.name to a RoBERTa, CLIP or OWL-ViT model."
    )


def _build_transformer(config: TextTransformerConfig) -> Any:
    from transformers import CLIPTextConfig, CLIPTextModel, RobertaConfig, RobertaModel

    dimensions = {
        "vocab_size": config.vocabulary,
        "max_position_embeddings": config.positions,
        "hidden_size": config.width,
        "intermediate_size": 4 * config.width,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
    }
    if config.family == "roberta":
        roberta_config = RobertaConfig(**dimensions, type_vocab_size=1, layer_norm_eps=1e-5)
        model = RobertaModel(roberta_config, add_pooling_layer=False)
        model.embeddings.token_type_ids = torch.zeros(1, config.positions, device="cpu").long()
    else:
        model = CLIPTextModel(CLIPTextConfig(**dimensions))
        model = getattr(model, "text_model", model)
    # These buffers are not in checkpoints, so they must be allocated even under the meta device.
    model.embeddings.position_ids = torch.arange(config.positions, device="cpu")[None]
    return model
