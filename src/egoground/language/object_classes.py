"""Common indoor object classes, their size priors and their uses, loaded from object_classes.csv.

The classes separate objects from background, compete with the query noun, and provide expected
sizes. They do not restrict the query vocabulary. The sizes are estimates, not measurements.
"""

from importlib.resources import files

import numpy as np
from jaxtyping import Float

from egoground.geometry.boxes import Boxes
from egoground.language.plurals import is_plural

_CLASS_TABLE = np.genfromtxt(
    files(__package__).joinpath("object_classes.csv").read_text(encoding="utf-8").splitlines(),
    delimiter=",",
    names=True,
    dtype=None,
)
CLASS_NAMES: list[str] = _CLASS_TABLE["name"].tolist()
CLASS_USES = [uses.split(";") for uses in _CLASS_TABLE["uses"].tolist()]
"""Per class, the purposes that a need such as "something to drink" is compared with."""
STRUCTURE_NAMES = ["wall", "floor", "ceiling"]
_EXTRA_NOUNS = """couch fridge freezer cupboard closet armoire bookcase television screen computer
pc phone painting photo mat carpet bin trashcan hamper tub washer dryer coat seat board countertop
footrest footstool stand rack container machine dispenser bear teapot dish sheet cooker"""
KNOWN_NOUNS = (*CLASS_NAMES, *STRUCTURE_NAMES, *_EXTRA_NOUNS.split())
"""The parser's base vocabulary, for spelling correction and noun phrase boundaries."""
IS_FLOOR_STANDING = _CLASS_TABLE["support"] == "floor"
IS_GROUP = np.array([is_plural(name) for name in CLASS_NAMES])
"""Whether each class has a plural name, such as "books"."""
IS_WALL_MOUNTED = _CLASS_TABLE["support"] == "wall"
"""Whether each class is flat and mounted on a wall."""
MIN_WIDTH_M = _CLASS_TABLE["min_width_m"]
"""Minimum length of the shorter horizontal edge, per class."""


def compute_size_prior(boxes_room: Boxes) -> Float[np.ndarray, "boxes classes"]:
    """Return a prior in (0, 1] per box and class: 1 inside the class's size and elevation range."""
    length_m = boxes_room.size[:, :2].max(axis=1, keepdims=True)
    width_m = boxes_room.size[:, :2].min(axis=1, keepdims=True)
    height_m = boxes_room.size[:, 2:]
    top_m = boxes_room.center[:, 2:] + height_m / 2
    size_penalty = 3 * IS_FLOOR_STANDING * (top_m - height_m - 0.6).clip(0)
    # An unobserved back face makes a box too thin, and clutter makes a flat object too thick.
    size_penalty += 0.3 * np.log(MIN_WIDTH_M / (width_m + 0.05)).clip(0) ** 2
    max_width_m = _CLASS_TABLE["max_width_m"] + 0.05 + 0.1 * IS_WALL_MOUNTED * length_m
    size_penalty += 4 * np.log(width_m.clip(0.02) / max_width_m).clip(0) ** 2
    # Legs are often occluded, so a floor-standing object's height is measured from the floor.
    class_height_m = np.where(IS_FLOOR_STANDING, top_m, height_m)
    for extent_m, dimension in ((length_m, "length"), (class_height_m, "height")):
        min_m, max_m = _CLASS_TABLE[f"min_{dimension}_m"], _CLASS_TABLE[f"max_{dimension}_m"]
        # 5 cm tolerance for sensor noise. Undersize costs less because occlusion can cause it.
        size_penalty += np.log(min_m / extent_m.clip(0.02)).clip(0) ** 2
        size_penalty += 4 * np.log(extent_m.clip(0.02) / (max_m + 0.05)).clip(0) ** 2
    return 1 / (1 + 2 * size_penalty) ** 2
