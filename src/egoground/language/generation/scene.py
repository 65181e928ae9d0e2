"""The labeled objects that descriptions are generated for."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float

from egoground.geometry.boxes import Boxes
from egoground.language.generation.nouns import NON_REFERABLE_NOUNS, get_confusion_keys
from egoground.language.plurals import get_head_noun
from egoground.language.spatial.room import AABB, RoomGeometry


@dataclass(frozen=True, eq=False)
class SceneObjects:
    """Labeled boxes in the room frame: z up, the floor at z = 0, walls along x and y."""

    boxes: Boxes
    labels: Sequence[str]
    colors: Float[np.ndarray, "n 3"]
    """Mean observed sRGB in [0, 255], or NaN if unknown."""
    visible: Bool[np.ndarray, "n"]
    """An invisible object is never a target or an anchor, but still counts as a distractor."""
    front_directions: Float[np.ndarray, "n 2"]
    """The horizontal unit normal of each object's front, or NaN if it has none."""
    bounds: AABB

    @cached_property
    def room(self) -> RoomGeometry:
        return RoomGeometry(self.boxes, self.colors, Boxes.concatenate([]), self.bounds)

    @cached_property
    def class_names(self) -> list[str]:
        """The labels in lowercase, with single spaces between words."""
        return [" ".join(label.replace("_", " ").lower().split()) for label in self.labels]

    @cached_property
    def head_nouns(self) -> np.ndarray:
        return np.array([get_head_noun(name) for name in self.class_names])

    def has_head_noun(self, head_nouns: set[str]) -> Bool[np.ndarray, "n"]:
        return np.isin(self.head_nouns, list(head_nouns))

    @cached_property
    def is_referable(self) -> Bool[np.ndarray, "n"]:
        """Whether each object can be a target or an anchor."""
        return np.asarray(self.visible, bool) & ~self.has_head_noun(NON_REFERABLE_NOUNS)

    @cached_property
    def distractor_mask(self) -> Bool[np.ndarray, "n n"]:
        """[i, j] is True if the name of object i could refer to a different object j."""
        keys = [get_confusion_keys(name) for name in self.class_names]
        is_confusable = np.array([[not a.isdisjoint(b) for b in keys] for a in keys])
        return is_confusable & ~np.eye(len(keys), dtype=bool)

    @cached_property
    def has_distractors(self) -> Bool[np.ndarray, "n"]:
        return self.distractor_mask.sum(axis=1) > 0

    @cached_property
    def same_class_mask(self) -> Bool[np.ndarray, "n n"]:
        """The subset of `distractor_mask` with equal class names: the benchmark's distractors."""
        class_names = np.array(self.class_names)
        return self.distractor_mask & (class_names[:, None] == class_names)

    @cached_property
    def is_comparable(self) -> Bool[np.ndarray, "n"]:
        """Whether a referable distractor has the same head noun, as a superlative requires."""
        return (self.distractor_mask & self._is_referable_by_head).any(axis=1)

    @cached_property
    def is_countable(self) -> Bool[np.ndarray, "n"]:
        """Whether all distractors are referable by the same head noun, as an ordinal requires."""
        is_ambiguous = (self.distractor_mask & ~self._is_referable_by_head).any(axis=1)
        return self.is_comparable & ~is_ambiguous

    @cached_property
    def _is_referable_by_head(self) -> Bool[np.ndarray, "n n"]:
        return self.is_referable & (self.head_nouns[:, None] == self.head_nouns)
