"""Scores of a relation between two mentions' candidates, in time linear in their number."""

import numpy as np
from jaxtyping import Float, Int
from scipy.special import softmax

from egoground.language.query import Relation
from egoground.language.spatial.attributes import score_rank
from egoground.language.spatial.candidates import Candidates
from egoground.language.spatial.clause_truth import compute_relation_truth
from egoground.language.spatial.clause_weights import SUPERLATIVE_RELATIONS
from egoground.language.spatial.relations import (
    VIEW_DEPENDENT_SCORERS,
    VIEW_INDEPENDENT_SCORERS,
    compute_distance_m,
    score_between,
    score_direction,
    score_distance,
    score_far,
    score_near,
    score_next_to,
)
from egoground.language.spatial.room import HEADINGS, RoomGeometry, find_neighbors
from egoground.language.spatial.viewpoint import Viewpoint

MAX_PARTNERS = 24
"""The most objects of the other mention that one candidate is paired with."""
_MAX_PAIRS, _MIN_PARTNERS = 20_000, 6
PairScores = tuple[np.ndarray, np.ndarray]
"""Per pair of objects: the ranking score, and the probability that the relation is true."""


def select_partners(
    relation: Relation, candidates: Candidates, child: Candidates, room: RoomGeometry
) -> tuple[Int[np.ndarray, "#n k"], Float[np.ndarray, "#n k"]]:
    """Return the positions in `child` that each candidate is paired with, and their probability.

    If `child` is too large to pair fully, these are its most probable objects and the instances
    nearest to each candidate. A superlative compares all candidates with the same objects.
    """
    probability = child.probability
    count = int(np.clip(_MAX_PAIRS // len(candidates.indices), _MIN_PARTNERS, MAX_PARTNERS))
    if len(probability) <= count:
        return np.arange(len(probability))[None], probability[None]
    centers, child_centers = room.aabbs.center[candidates.indices], room.aabbs.center[child.indices]
    if relation.name in SUPERLATIVE_RELATIONS:
        nearest = find_neighbors(child_centers, centers, 2)  # one may be the object itself
        distances_m = np.linalg.norm(child_centers[:, None] - centers[nearest], axis=-1)
        is_distinct = candidates.indices[nearest] != child.indices[:, None]
        distance_m = distances_m.min(axis=1, where=is_distinct, initial=np.inf)
        positions = np.argsort(-probability / (1 + distance_m), kind="stable")[None, :count]
    else:
        best, others = np.split(np.argsort(-probability, kind="stable"), [count // 3])
        plausible_count = (child.relative_probability[others] > 0.05).sum()
        others = others[: max(plausible_count, count - len(best))]
        nearest = others[find_neighbors(centers, child_centers[others], count - len(best))]
        positions = np.hstack([np.tile(best, (len(nearest), 1)), nearest])
    return positions, probability[positions] / probability[positions].sum(axis=1, keepdims=True)


def score_pairs(
    relation: Relation,
    viewpoint: Viewpoint,
    subject_indices: Int[np.ndarray, "subjects #anchors"],
    anchor_indices: Int[np.ndarray, "#subjects anchors"],
    distractor_weights: Float[np.ndarray, "subjects"],
) -> PairScores:
    """Score `relation`. Only superlatives use `distractor_weights`."""
    name, room = relation.name, viewpoint.room
    a, b = room.aabbs[subject_indices], room.aabbs[anchor_indices]
    is_distinct = subject_indices != anchor_indices
    if name in SUPERLATIVE_RELATIONS:
        is_closest = name == "closest to"
        signed_distance_m = compute_distance_m(a, b) * (-1 if is_closest else 1)
        signed_distance_m[~is_distinct] = -1e9
        truth = score_rank(signed_distance_m, distractor_weights, 0.05, relation.rank)
        scores = truth * score_near(a, b) ** 0.7 if is_closest else truth
        if not relation.is_comparative:
            truth = compute_relation_truth(name, (score_near if is_closest else score_far)(a, b))
    else:
        scores = _score_geometry(name, viewpoint, subject_indices, anchor_indices)
        truth = compute_relation_truth(name, scores)
    if relation.distance:
        distance_scores = score_distance(a, b, relation.distance)
        scores, truth = scores * distance_scores, truth * distance_scores
    return scores * is_distinct, truth * is_distinct


def score_triples(room: RoomGeometry, i: np.ndarray, j: np.ndarray, k: np.ndarray) -> PairScores:
    """Score the objects `i` lying between the objects `j` and `k`. The indices broadcast."""
    a, b, c = room.aabbs[i], room.aabbs[j], room.aabbs[k]
    scores = score_between(a, b, c) * ((i != j) & (i != k) & (j != k))
    proximity = (score_near(a, b) * score_near(a, c)) ** 0.7
    return scores * proximity, compute_relation_truth("between", scores)


def _score_geometry(
    name: str, viewpoint: Viewpoint, subject_indices: np.ndarray, anchor_indices: np.ndarray
) -> np.ndarray:
    room = viewpoint.room
    a, b = room.aabbs[subject_indices], room.aabbs[anchor_indices]
    if name == "distance from":
        return np.ones(np.broadcast_shapes(subject_indices.shape, anchor_indices.shape))
    if name in ("facing", "back to"):
        front_probabilities = softmax(room.front_logits[subject_indices], axis=-1)
        directions = HEADINGS if name == "facing" else -HEADINGS
        scores = (score_direction(b, a, directions, 0.5) * front_probabilities).sum(axis=-1)
        return scores + 0.4 * score_near(a, b)
    if name not in VIEW_DEPENDENT_SCORERS:
        return VIEW_INDEPENDENT_SCORERS.get(name, score_near)(a, b)

    # An object's front is intrinsic, so "in front of" ignores the viewer's position.
    viewpoint = Viewpoint(room) if name == "in front of" else viewpoint
    heading = viewpoint.explicit_heading
    if heading is None or name == "behind":
        heading = viewpoint.estimate_object_headings(anchor_indices, subject_indices)
    scores = (VIEW_DEPENDENT_SCORERS[name](a, b) * heading).sum(axis=-1)
    # Speakers disagree on an object's orientation more than on adjacency, so add the latter.
    is_ambiguous = name in ("in front of", "behind") and viewpoint.position_room is None
    return scores + (0.1 if is_ambiguous else 0.01) * score_next_to(a, b)
