"""`ClassMatch` with one-hot class embeddings."""

from types import SimpleNamespace

import numpy as np
import pytest

from egoground.grounders.open_vocab.class_matching import ClassMatch
from egoground.language.object_classes import CLASS_NAMES

BASIS = np.eye(len(CLASS_NAMES) + 1)


def match_noun(noun, **cosines):
    """Match a `noun` with the given `cosines` to classes. Return (names, confidence, embedding)."""
    direction = sum(cosine * BASIS[CLASS_NAMES.index(name)] for name, cosine in cosines.items())
    direction[-1] = np.sqrt(1 - direction @ direction)
    embedder = SimpleNamespace(
        class_embeddings=np.c_[BASIS, np.ones(len(BASIS))],
        embed_nouns=lambda _: np.append(direction, 1)[None],
    )
    match = ClassMatch.from_noun(noun, embedder)
    assert match.embedding[-1] == 1 and np.linalg.norm(match.embedding[:-1]) == pytest.approx(1)
    class_names = [CLASS_NAMES[class_id] for class_id in match.class_ids]
    return class_names, match.confidence, match.embedding


def test_synonym_embedding_moves_halfway_to_class():
    class_names, confidence, embedding = match_noun("closet", wardrobe=0.8, dresser=0.5)
    assert (class_names, confidence) == (["wardrobe"], 1)
    assert embedding[CLASS_NAMES.index("wardrobe")] == pytest.approx(np.cos(np.arccos(0.8) / 2))


def test_unrelated_noun_embedding_is_unchanged():
    _, confidence, embedding = match_noun("giraffe", dog=0.4)
    assert confidence == 0 and embedding[CLASS_NAMES.index("dog")] == pytest.approx(0.4)


def test_classes_within_tie_margin_both_match():
    class_names, confidence, _ = match_noun("settee", sofa=0.71, armchair=0.69)
    assert class_names == ["armchair", "sofa"] and confidence == pytest.approx(0.4)


def test_plural_matches_singular_class_regardless_of_cosine():
    assert match_noun("doors", wardrobe=0.7, door=0.6)[:2] == (["door"], 1)
