"""Memoized noun embeddings, averaged over an ensemble of prompt templates."""

from collections import ChainMap
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from jaxtyping import Float

from egoground.language.object_classes import CLASS_NAMES, STRUCTURE_NAMES
from egoground.networks.backbones.owlvit.detector import Detector
from egoground.utils.cache.store import NO_CACHE, DiskCache

PROMPT_TEMPLATES = ("{}", "a photo of a {}", "a {} in a room")
OBJECT_PROMPT_TEMPLATES = PROMPT_TEMPLATES[:2]
"""For classifying detections: "in a room" would raise the scores of background boxes."""
MAX_MEMOIZED_NOUNS = 20_000
_BATCH_SIZE = 16


class PromptEmbedder:
    """Embeds nouns with `detector`. `cache` stores the embeddings of the built-in class names."""

    def __init__(
        self,
        detector: Detector,
        templates: Sequence[str] = PROMPT_TEMPLATES,
        cache: DiskCache = NO_CACHE,
    ) -> None:
        self.detector, self.templates, self.cache = detector, templates, cache
        self.memoized_embeddings: dict[str, np.ndarray] = {}

    def embed_nouns(self, nouns: Sequence[str]) -> Float[np.ndarray, "nouns d"]:
        """Return each noun's normalized mean over `templates`, in the format of `embed_texts`."""
        lookup = ChainMap(self.memoized_embeddings, self._class_embeddings_by_name)
        embeddings = {noun: lookup[noun] for noun in nouns if noun in lookup}
        embeddings |= self._embed_uncached(sorted(set(nouns) - embeddings.keys()))
        if len(self.memoized_embeddings) < MAX_MEMOIZED_NOUNS:
            self.memoized_embeddings.update(embeddings)
        return np.stack([embeddings[noun] for noun in nouns])

    @cached_property
    def class_embeddings(self) -> Float[np.ndarray, "classes+structures d"]:
        """The embeddings of `CLASS_NAMES`, followed by those of `STRUCTURE_NAMES`."""
        return self.embed_nouns(CLASS_NAMES + STRUCTURE_NAMES)

    @cached_property
    def _class_embeddings_by_name(self) -> dict[str, np.ndarray]:
        nouns = CLASS_NAMES + STRUCTURE_NAMES
        if self.cache.directory is None:  # the key is expensive to compute without a cache
            return self._embed_uncached(nouns)
        key = self.detector.compute_cache_key(self.cache, self.templates, nouns)
        return self.cache.get_or_compute("vocabulary", key, lambda: self._embed_uncached(nouns))

    def _embed_uncached(self, nouns: list[str]) -> dict[str, np.ndarray]:
        embeddings: dict[str, np.ndarray] = {}
        for start in range(0, len(nouns), _BATCH_SIZE):
            batch = nouns[start : start + _BATCH_SIZE]
            prompts = [template.format(noun) for noun in batch for template in self.templates]
            prompt_embeddings = self.detector.embed_texts(prompts)
            means = prompt_embeddings.reshape(len(batch), len(self.templates), -1).mean(axis=1)
            means[:, :-1] /= np.linalg.norm(means[:, :-1], axis=1, keepdims=True)
            embeddings.update(zip(batch, means, strict=True))
        return embeddings

    @cached_property
    def _vocabulary_words(self) -> frozenset[str]:
        tokens = self.detector.tokenizer.get_vocab()
        return frozenset(token.removesuffix("</w>") for token in tokens if token.endswith("</w>"))

    def is_vocabulary_word(self, word: str) -> bool:
        """Return whether `word` is a single token, as about 34,000 common English words are."""
        return word in self._vocabulary_words
