"""Noun scores for the objects detected in a capture."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from jaxtyping import Float

from egoground.errors import InputError
from egoground.geometry.boxes import Boxes
from egoground.geometry.nms import suppress_duplicates
from egoground.grounders.open_vocab.class_matching import ClassMatch
from egoground.grounders.open_vocab.lifting import DetectionLifter
from egoground.grounders.open_vocab.observations import SceneGeometry, ViewObservations
from egoground.grounders.open_vocab.proposals import ObjectProposals, build_object_proposals
from egoground.grounders.open_vocab.room_structure import RoomStructure, find_room_structure
from egoground.language.object_classes import CLASS_NAMES
from egoground.language.plurals import singularize_noun
from egoground.language.spatial.room import AABB, RoomGeometry
from egoground.networks.backbones.owlvit.detector import ImageDetections
from egoground.networks.backbones.owlvit.prompts import PromptEmbedder

PRESENCE_SCORE = 0.0155
"""The best instance's score at which a noun's presence probability is 0.5."""
REFERENCE_AREA_VOXELS, MAX_AREA_VOXELS = 300, 3000
"""The area for `PRESENCE_SCORE`. Smaller objects fit 2D boxes worse and get a lower threshold."""
ROOM_PROPOSAL_COUNT = 1000
"""A scene with more proposals has more look-alikes, and gets a higher threshold."""
INSTANCE_SCORE_RATIO = 0.25
"""The fraction of the best instance's score at which an object's probability is about 0.5."""


@dataclass(frozen=True, eq=False)
class DetectedObjects:
    """A capture's objects, indexed as `proposals` followed by `structure`."""

    proposals: ObjectProposals
    structure: RoomStructure
    bounds: AABB

    nouns = ()

    @classmethod
    def from_detections(
        cls,
        geometry: SceneGeometry,
        detections: Sequence[ImageDetections],
        embedder: PromptEmbedder,
    ) -> Self:
        """Lift the per-view `detections` onto `geometry`, then fit the floor, walls and ceiling."""
        superpoints, class_embeddings = geometry.superpoints, embedder.class_embeddings
        observations = ViewObservations.from_detections(
            geometry, detections, class_embeddings[: len(CLASS_NAMES)]
        )
        instances = DetectionLifter(superpoints, observations).lift_detections()
        if not instances:
            raise InputError(
                f"No detection in the {len(detections)} selected frames has valid depth. Check "
                "that the color images are well exposed and correspond to the depth images."
            )
        proposals = build_object_proposals(instances, superpoints, observations, class_embeddings)
        is_furniture = np.zeros(len(superpoints), bool)
        for index in np.flatnonzero(proposals.is_furniture):
            is_furniture[instances[index].superpoint_indices] = True
        min_corner, max_corner = np.percentile(superpoints.cloud.points, [1, 99], axis=0)
        structure = find_room_structure(superpoints, is_furniture)
        return cls(proposals, structure, AABB(min_corner, max_corner))

    @property
    def ids(self) -> range:
        return range(len(self.room.boxes))

    @cached_property
    def room(self) -> RoomGeometry:
        structure = self.structure
        boxes = Boxes.concatenate([self.proposals.boxes, structure.boxes])
        colors = np.vstack([self.proposals.colors, structure.colors])
        walls = structure.boxes[np.array([name == "wall" for name in structure.names], bool)]
        return RoomGeometry(boxes, colors, walls, self.bounds)

    def score_noun(self, noun: str, embedder: PromptEmbedder) -> Float[np.ndarray, "objects"]:
        """Return the probability that each object is a `noun`, or any object if `noun` is empty."""
        proposals = self.proposals
        head_noun = singularize_noun(noun).rpartition(" ")[2].replace("ground", "floor")
        structure_scores = np.array([name == head_noun for name in self.structure.names], float)
        if structure_scores.any():
            return np.r_[np.zeros(len(proposals.boxes)), structure_scores]
        if noun:
            scores = proposals.score_class(ClassMatch.from_noun(noun, embedder))
        else:
            scores = suppress_duplicates(proposals.best_score, proposals.duplicates)
        # Detector scores are not calibrated across classes, so instances are scored relative to
        # the best one, and only the best one is compared with an absolute threshold.
        best_index = int(scores.argmax())
        relative_scores = scores / scores[best_index]
        if noun:
            relative_scores *= self._compute_similarity(scores, best_index)
        class_scores = (
            soft_threshold(relative_scores, INSTANCE_SCORE_RATIO) + 0.02 * relative_scores
        )
        presence = self._compute_presence(scores[best_index], best_index)
        return np.r_[class_scores / class_scores.max() * presence, structure_scores]

    def _compute_presence(self, score: np.ndarray, index: int) -> np.ndarray:
        """Return the probability that proposal `index`, with the best `score`, is an instance."""
        proposals = self.proposals
        area_ratio = min(proposals.area[index], MAX_AREA_VOXELS) / REFERENCE_AREA_VOXELS
        count_ratio = max(1, len(proposals.boxes) / ROOM_PROPOSAL_COUNT)
        # A look-alike usually scores higher for its own class.
        class_margin = np.minimum(1, score / proposals.best_score[index])
        threshold = PRESENCE_SCORE * area_ratio**0.3 * count_ratio**0.25
        return soft_threshold(score * class_margin**0.3, threshold)

    def _compute_similarity(
        self, scores: Float[np.ndarray, "proposals"], best_index: int
    ) -> Float[np.ndarray, "proposals"]:
        """Return each proposal's similarity to proposal `best_index` in size and class margin."""
        class_margin = np.minimum(1, scores / self.proposals.best_score)
        log_size = np.log(np.sort(self.proposals.boxes.size, axis=1))
        size_distance = np.abs(log_size - log_size[best_index]).mean(axis=1)
        relative_margin = np.minimum(1, class_margin / class_margin[best_index])
        return relative_margin**0.4 * np.exp(-size_distance)


def soft_threshold(values: np.ndarray, threshold: float) -> np.ndarray:
    """Map non-negative `values` to [0, 1), with 0.5 at `threshold`."""
    return values**2 / (values**2 + threshold**2)
