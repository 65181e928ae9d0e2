"""Matching of an open-vocabulary noun to the `CLASS_NAMES` that are its synonyms or hypernyms."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Float, Int

from egoground.geometry.transforms import normalize_vectors
from egoground.language.object_classes import CLASS_NAMES
from egoground.language.plurals import singularize_noun
from egoground.networks.backbones.owlvit.prompts import PromptEmbedder

UNRELATED_COSINE, SYNONYM_COSINE = 0.65, 0.8
TIE_COSINE = 0.04
"""Classes within this margin of the best also match: "armchair" and "sofa" for "sofa chair"."""


@dataclass(frozen=True, eq=False)
class ClassMatch:
    embedding: Float[np.ndarray, "d"]
    """The noun's embedding, shifted toward the matched classes in proportion to `confidence`."""
    class_ids: Int[np.ndarray, "matches"]
    """Indices of the most similar `CLASS_NAMES`."""
    confidence: float
    """From 0 if the noun is unrelated to those classes, to 1 if it is a synonym."""

    @classmethod
    def from_noun(cls, noun: str, embedder: PromptEmbedder) -> Self:
        embedding = embedder.embed_nouns([noun])[0]
        if noun in CLASS_NAMES:
            return cls(embedding, np.array([CLASS_NAMES.index(noun)]), 1.0)
        class_directions = embedder.class_embeddings[: len(CLASS_NAMES), :-1]
        cosine = class_directions @ embedding[:-1]
        class_ids = np.flatnonzero(cosine >= cosine.max() - TIE_COSINE)
        confidence = float(np.interp(cosine.max(), [UNRELATED_COSINE, SYNONYM_COSINE], [0, 1]))
        if (singular := singularize_noun(noun)) in CLASS_NAMES:
            class_ids, confidence = np.array([CLASS_NAMES.index(singular)]), 1.0
        # The detector is most accurate for a class's common name: "wardrobe" rather than "closet".
        class_direction = class_directions[class_ids].mean(axis=0)
        direction = normalize_vectors(embedding[:-1] + confidence * class_direction)
        return cls(np.append(direction, embedding[-1]), class_ids, confidence)
