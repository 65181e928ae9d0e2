"""Matching of a need, such as "something to drink", to object categories by sentence embedding."""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.special import expit

from egoground.geometry.transforms import normalize_vectors
from egoground.language.object_classes import CLASS_NAMES, CLASS_USES
from egoground.utils.hub import load_from_hub

SENTENCE_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
SUITABLE_COSINE = 0.44
"""The similarity between a need and a category's name or use at which its suitability is 0.5."""
SYNONYM_COSINE = 0.65
"""The least similarity at which a label has the uses of its nearest class."""
COSINE_TEMPERATURE = 0.1
MAX_CATEGORIES = 12
_BATCH_SIZE = 64


@lru_cache(maxsize=256)
def match_need(need: str, categories: tuple[str, ...]) -> dict[str, float]:
    """Return the `MAX_CATEGORIES` best of `categories` and the probability that each meets `need`.

    A category matches by its own name, or by the `CLASS_USES` of the class that it is a name for.
    """
    [need_embedding] = _embed_texts([need])
    name_embeddings, class_ids, is_class = _embed_categories(categories)
    use_cosine = np.array([(uses @ need_embedding).max() for uses in _embed_uses()])
    cosine = np.maximum(name_embeddings @ need_embedding, use_cosine[class_ids] * is_class)
    suitability = expit((cosine - SUITABLE_COSINE) / COSINE_TEMPERATURE)
    suitability *= np.exp((cosine - cosine.max()) / (2 * COSINE_TEMPERATURE))
    best_indices = np.argsort(-suitability, kind="stable")[:MAX_CATEGORIES]
    return {categories[index]: float(suitability[index]) for index in best_indices}


@lru_cache(maxsize=8)
def _embed_categories(categories: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each category's embedding, its nearest class, and whether that class is a synonym."""
    embeddings = _embed_texts([*CLASS_NAMES, *categories])
    class_embeddings, embeddings = np.split(embeddings, [len(CLASS_NAMES)])
    cosine = embeddings @ class_embeddings.T
    return embeddings, cosine.argmax(axis=1), cosine.max(axis=1) >= SYNONYM_COSINE


@cache
def _embed_uses() -> list[Float[np.ndarray, "_ d"]]:
    embeddings = _embed_texts([use for uses in CLASS_USES for use in uses])
    return np.split(embeddings, np.cumsum([len(uses) for uses in CLASS_USES])[:-1])


def _embed_texts(texts: Sequence[str]) -> Float[np.ndarray, "texts d"]:
    """Return the normalized mean of each text's token embeddings."""
    tokenizer, model = _load_encoder()
    embeddings = []
    for start in range(0, len(texts), _BATCH_SIZE):
        batch = list(texts[start : start + _BATCH_SIZE])
        tokens = tokenizer(batch, padding=True, truncation=True, return_tensors="pt")
        features = model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]
        embeddings.append(features.sum(dim=1).numpy())
    return normalize_vectors(np.vstack(embeddings))


@cache
def _load_encoder() -> tuple[Any, Any]:
    from transformers import AutoModel, AutoTokenizer  # takes seconds, and only needs require it

    model = load_from_hub(AutoModel, SENTENCE_ENCODER).requires_grad_(False)
    return load_from_hub(AutoTokenizer, SENTENCE_ENCODER), model
