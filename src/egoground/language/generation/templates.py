"""Phrase templates for each predicate, and the sentence templates that contain them.

Phrase syntax: " | " separates alternatives, {0} and {1} are the anchors, and a leading "~" marks an
adjective. "A > B" puts clause A before the sentence. "A / B" uses B instead of "is A" after "that"
or "it". A leading "*" marks a validation-only phrase. The splits have no sentence template in
common. A sentence contains one of the benchmark's `VIEW_DEPENDENT_WORDS` if and only if it is
view-dependent.
"""

from egoground.language.spatial.attributes import COLOR_PROTOTYPES


def _build_side_phrases(side: str) -> str:
    return (
        f"to the {side} of {{0}} | on the {side} side of {{0}} | {side} of {{0}}"
        f" | on the {side} of {{0}} | to the {side} of {{0}} as you face it"
        f" | facing the front of {{0}} > on the {side} of it | facing {{0}} > to its {side}"
        f" | looking at the front of {{0}} > on the {side} side of it"
        f" | when facing {{0}} > to the {side} of it | if you face {{0}} > just {side} of it"
        f" | * when looking at {{0}} > on its {side} side"
    )


def _build_ordinal_phrases(position: str) -> str:
    return f"{position} | facing them > {position} | * when looking at them > {position}"


def _build_extreme_phrases(side: str) -> str:
    ordinal_phrases = _build_ordinal_phrases(f"on the {side}")
    return f"~{side}most | ~{side} | farthest to the {side} | {ordinal_phrases}"


_PHRASES_BY_FAMILY = {
    "nearest": {
        "closest to": "closest to {0} | nearest to {0} | nearest {0} | closer to {0}"
        " | closest to {0} / is the one closest to {0} | * nearer to {0}",
        "farthest from": "farthest from {0} | furthest from {0} | farthest away from {0}"
        " | farther from {0} | farthest from {0} / is the one farthest from {0}"
        " | * furthest away from {0}",
    },
    "near": {
        "next to": "next to {0} | beside {0} | by {0} | adjacent to {0} | directly next to {0}"
        " | next to {0} / sits next to {0} | * just beside {0}",
        "near": "near {0} | close to {0} | near {0} / is located near {0} | * close by {0}",
        "far from": "far from {0} | far away from {0} | * away from {0}",
    },
    "support": {
        "on": "on {0} | on top of {0} | sitting on {0} | resting on {0} | on {0} / sits on {0}"
        " | placed on {0} | * sitting on top of {0}",
        "supporting": "with {0} on it / has {0} on it | with {0} on top / has {0} on top"
        " | supporting {0} | holding {0} / holds {0}"
        " | * with {0} sitting on it / has {0} sitting on it",
    },
    "vertical": {
        "above": "above {0} | over {0} | above {0} / is located above {0} | * up above {0}",
        "under": "under {0} | below {0} | beneath {0} | underneath {0} | * down below {0}",
    },
    "between": {
        "between": "between {0} and {1} | in between {0} and {1} | in the middle of {0} and {1}"
        " | * placed between {0} and {1}",
    },
    "allocentric": {
        "left of": _build_side_phrases("left"),
        "right of": _build_side_phrases("right"),
        "in front of": "in front of {0} | directly in front of {0} | * just in front of {0}",
        "behind": "behind {0} | at the back of {0} | directly behind {0} | * just behind {0}",
    },
    "ordinal": {
        "leftmost": _build_extreme_phrases("left"),
        "rightmost": _build_extreme_phrases("right"),
        "middle": "~middle | ~center | in the middle / is the one in the middle",
        "second closest to": "second closest to {0} | second nearest to {0}",
        **{
            f"{rank} from {side}": _build_ordinal_phrases(f"{rank} from the {side}")
            for rank in ("second", "third")
            for side in ("left", "right")
        },
    },
    "color": {
        **{name: f"~{name}" for name in COLOR_PROTOTYPES},
        "grey": "~grey | ~gray",
        "beige": "~beige | ~tan",
        "lightest": "~lighter | ~lightest | ~lighter colored",
        "darkest": "~darker | ~darkest | ~darker colored",
    },
    "size": {
        "largest": "~largest | ~biggest | ~larger | ~bigger | ~large | ~big",
        "smallest": "~smallest | ~smaller | ~small | ~little",
        "tallest": "~tallest | ~taller | ~tall",
        "shortest": "~shortest | ~shorter",
        "longest": "~longest | ~longer | ~widest | ~wider",
    },
    "room": {
        "corner": "in the corner | in the corner of the room | in a corner"
        " | * in a corner of the room",
        "room center": "in the middle of the room | in the center of the room"
        " | * at the center of the room",
        "at wall": "against the wall | against a wall | by the wall | * up against the wall",
        "highest": "~highest | ~upper | ~higher | ~top | highest up",
        "lowest": "~lowest | ~lower | ~bottom",
    },
}
FAMILY_BY_PREDICATE = {
    name: family for family, phrases in _PHRASES_BY_FAMILY.items() for name in phrases
}
VIEW_DEPENDENT_PREDICATES = {
    name for name in FAMILY_BY_PREDICATE if "left" in name or "right" in name
} | {
    "in front of",
    "behind",
}

_TRAIN_COMMANDS = ["find", "select", "choose", "pick", "locate", "show me", "point to", "i need",
             "go to", "please find", "can you find", "look for", "i want"]  # fmt: skip
_VAL_COMMANDS = ["please show me", "can you point to", "pick out", "i need you to find"]

# {the}, {a} and {bare} are the target with its adjectives, and {do} is a command. {at} and {is_at}
# are the attributive and predicative forms of the first phrase; {is_also} is the second phrase.
SENTENCE_TEMPLATES = {
    "train": {
        "no phrase": [
            "{the}",
            "{the}",
            "{do} {the}",
            "{do} {the}",
            "where is {the}?",
            "it is {the}",
        ],
        "one phrase": [
            *["{the} {at}", "{do} {the} {at}", "{do} {the} that {is_at}"] * 2,
            *["{the} that {is_at}", "{the} which {is_at}", "it is {the} {at}"],
            *["where is {the} {at}?", "this is {the} {at}"],
        ],
        "declarative": [
            *["this is {a}. it {is_at}", "there is {a}. it {is_at}", "{the} {is_at}"],
            *["{do} {the}. it {is_at}", "there is {a} {at}", "{a} {at}", "it is {a} {at}"],
            *["the object is {a}. it {is_at}", "this {bare} {is_at}"],
        ],
        "two phrases": [
            "this is {a} {at}. it {is_also}",
            "{the} {is_at}. it {is_also}",
            "there is {a} {at}. it {is_also}",
            "{do} {the} that {is_at}, and it {is_also}",
            "{do} {the} that {is_at} and {is_also}",
            "{the} that {is_at} and {is_also}",
            "this is {a}. it {is_at} and {is_also}",
        ],
    },
    "val": {
        "no phrase": ["{do} {the}", "{the} is the one i want", "which one is {the}?"],
        "one phrase": [
            *["{do} {the} {at}", "{do} {the} which {is_at}", "{the} {at}, please"],
            *["the object i want is {the} {at}", "which one is {the} that {is_at}?"],
        ],
        "declarative": [
            *["you can see {a}. this one {is_at}", "{a}, which {is_at}"],
            *["there is {a} in the room, and it {is_at}", "{the} i need {is_at}"],
        ],
        "two phrases": [
            "you can see {a} {at}. it also {is_also}",
            "{do} {the} which {is_at}. that one {is_also}",
            "{the} i need {is_at}, and it {is_also}",
        ],
    },
}


def _parse_options(text: str, split: str) -> list[str]:
    """Split `text` into alternatives. Validation adds each held-out phrase with weight 2."""
    options = text.split(" | ")
    held_out = [option.removeprefix("* ") for option in options if option.startswith("* ")]
    common = [option for option in options if not option.startswith("* ")]
    return common + 2 * held_out * (split == "val")


PHRASES = {
    split: {
        name: _parse_options(text, split)
        for phrases in _PHRASES_BY_FAMILY.values()
        for name, text in phrases.items()
    }
    for split in SENTENCE_TEMPLATES
}
COMMANDS = {"train": _TRAIN_COMMANDS, "val": _VAL_COMMANDS}
