"""Weights of attributes and relations in the ranking.

A weight is the exponent of the clause's likelihood: 2 counts the clause twice, and 0 ignores it.
"""

from egoground.language.plurals import singularize_noun
from egoground.language.query import Attribute, Relation
from egoground.language.spatial.attributes import COLOR_PROTOTYPES

LIKELIHOOD_FLOOR = 0.01
"""Added to every likelihood, so that a false clause does not eliminate a candidate."""
SUPERLATIVE_RELATIONS = ("closest to", "farthest from")

_GRADABLE_ATTRIBUTES = ("largest", "smallest", "tallest", "shortest", "longest", "narrowest",
                        "highest", "lowest", "dark", "light")  # fmt: skip
_ATTRIBUTE_WEIGHTS = {
    **dict.fromkeys(COLOR_PROTOTYPES, 1.4),
    **dict.fromkeys(("white", "grey"), 0.9),
    "brown": 0.6,  # also denotes wood of any shade
    "front": 0.4,
    "back": 0.4,
    "corner": 2.0,
    "middle": 3.0,
}
_RELATION_WEIGHTS = {
    **dict.fromkeys(("near", "with", "on", "in front of", "closest to", "facing"), 1.0),
    **dict.fromkeys(("mentioned with", "in", "back to"), 0.6),
}


def get_attribute_weight(attribute: Attribute) -> float:
    """Return the weight of `attribute`, which is higher for "larger" than for the vague "large"."""
    if attribute.name in ("left", "right"):
        return 1.0 if attribute.rank > 1 else 3.0 if attribute.is_comparative else 1.5
    if attribute.name in _GRADABLE_ATTRIBUTES:
        return 1.7 if attribute.is_comparative else 0.6
    return _ATTRIBUTE_WEIGHTS.get(attribute.name, 0.9)


def get_relation_weight(relation: Relation, is_subject: bool) -> float:
    """Return the weight of `relation` for scoring its subject (`is_subject`) or its anchor."""
    weight = _RELATION_WEIGHTS.get(relation.name, 1.5) * (1 if is_subject else 0.7)
    if relation.negated:
        weight *= 2
    if relation.alternative_subject and relation.name in SUPERLATIVE_RELATIONS:
        weight *= 0.4  # a superlative more often attaches to the nearer noun
    # A wall's box often includes a corner of the room, and with it objects far from the wall.
    is_room_surface = singularize_noun(relation.anchors[0].noun) in ("wall", "floor")
    return weight * 0.4 if is_room_surface else weight
