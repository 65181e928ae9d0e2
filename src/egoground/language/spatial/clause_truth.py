"""The probability that a clause is true of an object, whatever the other candidates are.

The ranking only compares candidates, so its best one may still contradict the sentence.
"""

import numpy as np
from jaxtyping import Float
from scipy.special import expit

from egoground.language.query import Attribute, Relation
from egoground.language.spatial.attributes import COLOR_PROTOTYPES, compute_color_excess
from egoground.language.spatial.clause_weights import SUPERLATIVE_RELATIONS
from egoground.language.spatial.relations import VIEW_DEPENDENT_SCORERS
from egoground.language.spatial.room import RoomGeometry
from egoground.language.spatial.viewpoint import Indices

UNKNOWN_TRUTH = 0.5
"""For a clause about an object without a color, or about an anchor that is not in the scene."""
COLOR_TOLERANCE, COLOR_SOFTNESS = 22.0, 7.0
"""The center and the width of the sigmoid over `compute_color_excess`."""
_BORDERLINE_SCORES = {
    **dict.fromkeys(("distance from", "farthest from"), 0.5),
    **dict.fromkeys(("on", "supporting", "in"), 0.35),
    **dict.fromkeys(("above", "under"), 0.2),
}
"""The geometric score at which a relation is as likely true as false."""
_DEFAULT_BORDERLINE_SCORE = 0.05
"""Corresponds to 1.3 m for "near", and to a gap of 0.6 m for "next to"."""
_RELATIVE_RELATIONS = (*VIEW_DEPENDENT_SCORERS, "facing", "back to", "opposite", "same wall as")


def is_absolute_relation(relation: Relation) -> bool:
    """Return whether the boxes alone decide `relation`, without a heading or a comparison."""
    if relation.name in SUPERLATIVE_RELATIONS:
        return not relation.is_comparative
    return relation.name not in _RELATIVE_RELATIONS


def compute_relation_truth(name: str, scores: np.ndarray) -> np.ndarray:
    """Convert the geometric `scores` of the relation `name` to probabilities."""
    return sharpen_scores(scores, _BORDERLINE_SCORES.get(name, _DEFAULT_BORDERLINE_SCORE))


def sharpen_scores(scores: np.ndarray, threshold: float) -> np.ndarray:
    """Map `scores` in [0, 1] to probabilities that are 0 at 0, 0.5 at `threshold` and 1 at 1."""
    odds = (scores / threshold) ** 3
    return odds / (odds + (1 - scores.clip(max=1)) / (1 - threshold))


def compute_attribute_truth(
    attribute: Attribute, room: RoomGeometry, indices: Indices, scores: Float[np.ndarray, "n"]
) -> Float[np.ndarray, "n"]:
    """Return the probability of `attribute`, given its ranking `scores` for `indices`."""
    if attribute.name not in COLOR_PROTOTYPES:
        return scores.clip(0, 1)
    # No white balance: with few objects, its estimate would give a white one a tint.
    excess = compute_color_excess(room.colors[indices], attribute.name)
    return np.nan_to_num(expit((COLOR_TOLERANCE - excess) / COLOR_SOFTNESS), nan=UNKNOWN_TRUTH)
