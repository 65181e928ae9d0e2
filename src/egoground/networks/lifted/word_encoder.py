"""A text encoder on the detector's word embeddings, contextualized by a small transformer.

The detector's text encoder accepts only 16 tokens, and only its last token is comparable with
image features. Embedding each word separately lifts that limit and gives each noun a query vector.
"""

import re
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from egoground.language.object_classes import CLASS_NAMES
from egoground.networks.backbones.text import Tokens, Words
from egoground.networks.config import NetworkConfig
from egoground.networks.lifted.frozen_detector import get_prompt_embedder
from egoground.utils.logging import logger

MAX_WORDS = 96

_COMPOUND_NOUNS = sorted((name for name in CLASS_NAMES if " " in name), key=len, reverse=True)
# Not `plurals.build_noun_pattern`: the shipped weights read an -ies plural as separate words.
_WORD_PATTERN = re.compile(
    rf"(?:{'|'.join(map(re.escape, _COMPOUND_NOUNS))})(?:e?s)?\b|\w+|[.,;]", re.IGNORECASE
)


class WordEncoder(nn.Module):
    """Replaces `TextEncoder`."""

    usual_word: Tensor
    """The mean of the class embeddings."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        assert config.lifted
        self.detector_name, self.embed_dim = config.lifted.detector, config.width
        embed_dim, word_dim = config.width, config.lifted.embedding
        self.register_buffer("usual_word", torch.zeros(word_dim))
        self.embed = nn.Sequential(nn.Dropout(0.1), nn.Linear(word_dim, embed_dim))
        self.positions = nn.Parameter(torch.zeros(1 + MAX_WORDS, embed_dim))
        self.neighbours = nn.Conv1d(embed_dim, embed_dim, 5, padding=2)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                embed_dim,
                config.heads,
                dim_feedforward=2 * embed_dim,
                dropout=0.0,
                activation="gelu",
                batch_first=True,
                norm_first=True,
            )
            for _ in range(config.lifted.text_layers)
        )
        self.norm = nn.LayerNorm(embed_dim)

    def load_pretrained(self, detector_name: str) -> None:
        class_embeddings = get_prompt_embedder(detector_name).class_embeddings
        self.usual_word.copy_(torch.from_numpy(class_embeddings[:, :-1].mean(axis=0)))

    def tokenize(self, sentences: Sequence[str]) -> Tokens:
        """Split `sentences` into words, after a [CLS]-like token. A compound noun is one word."""
        sentence_matches = [list(_WORD_PATTERN.finditer(sentence)) for sentence in sentences]
        for sentence, matches in zip(sentences, sentence_matches, strict=True):
            if len(matches) > MAX_WORDS:
                logger.warning(
                    f"This model reads the first {MAX_WORDS} words of {sentence[:40]!r}..."
                )
        vocabulary = {"": 0}
        token_count = 1 + min(max(map(len, sentence_matches)), MAX_WORDS)
        table = np.zeros((len(sentences), token_count, 4), np.int64)  # id, mask, start, end
        for sentence_table, matches in zip(table, sentence_matches, strict=True):
            word_entries = [
                (vocabulary.setdefault(match[0].lower(), len(vocabulary)), 1, *match.span())
                for match in matches
            ]
            entries = [(0, 1, 0, 0), *word_entries[:MAX_WORDS]]
            sentence_table[: len(entries)] = entries
        embedder = get_prompt_embedder(self.detector_name)
        # One call per word: in a batch, rounding would depend on which words are memoized already.
        embeddings = np.vstack([embedder.embed_nouns([word or "thing"]) for word in vocabulary])
        columns = torch.from_numpy(table)
        ids, mask, spans = columns[..., 0], columns[..., 1].bool(), columns[..., 2:]
        return Tokens(ids, mask, spans, torch.from_numpy(embeddings).float())

    def forward(self, tokens: Tokens) -> Words:
        assert tokens.word_embeddings is not None
        device = self.positions.device
        ids, mask = tokens.ids.to(device), tokens.mask.to(device)
        embeddings = tokens.word_embeddings.to(device)
        # The embeddings are nearly collinear, so subtract their mean.
        residuals = F.normalize(embeddings[:, :-1] - self.usual_word, dim=1)
        x = self.embed((residuals * len(self.usual_word) ** 0.5)[ids]) * mask[..., None]
        x = x + F.gelu(self.neighbours(x.mT)).mT + self.positions[: ids.shape[1]]
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=~mask)
        return Words(self.norm(x), mask, ids.new_zeros(len(ids)), embeddings, ids)
