"""Noun scores and the room frame for a list of labeled boxes."""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Float, Int
from scipy.spatial.transform import Rotation
from scipy.special import expit

from egoground.geometry.room_frame import estimate_wall_yaw
from egoground.geometry.rotations import yaw_to_matrix
from egoground.geometry.transforms import make_transform
from egoground.language.object_classes import STRUCTURE_NAMES
from egoground.language.plurals import singularize_noun
from egoground.language.spatial.room import AABB, RoomGeometry
from egoground.networks.backbones.owlvit.prompts import PromptEmbedder
from egoground.rgbd.object_list import ObjectList

SAME_HEAD_SCORE = 0.15
"""The score of a label that matches only the head noun: "coffee table" for "side table"."""


def estimate_list_room_frame(objects: ObjectList) -> Float[np.ndarray, "4 4"]:
    """Return `T_room_world`: z up, x and y along the boxes, origin at their bottom center."""
    R_level_world = Rotation.align_vectors([0, 0, 1], _estimate_up_axis(objects))[0].as_matrix()
    yaw = estimate_wall_yaw((R_level_world @ objects.boxes.rotation).mT.reshape(-1, 3))
    R_room_world = yaw_to_matrix(-yaw) @ R_level_world
    corners = objects.boxes.compute_corners().reshape(-1, 3) @ R_room_world.T
    min_corner, max_corner = corners.min(axis=0), corners.max(axis=0)
    origin = np.array([*(min_corner + max_corner)[:2] / 2, min_corner[2]])
    return make_transform(R_room_world, -origin)


def _estimate_up_axis(objects: ObjectList) -> Float[np.ndarray, "3"]:
    """Return the declared axis, the normal of a thin and tilted "floor" box, or else +z."""
    if objects.up is not None:
        return objects.up
    boxes = objects.boxes
    floors = boxes[np.array([_normalize_label(label) == "floor" for label in objects.labels])]
    if len(floors):
        floor = floors[np.linalg.norm(floors.size, axis=1).argmax()]
        thickness_m, width_m, _ = np.sort(floor.size[0])
        normal = floor.rotation[0, :, floor.size.argmin()]
        median_height_m = np.median((boxes.center - floor.center) @ normal)
        up_world = np.sign(median_height_m) * normal
        if thickness_m < 0.2 * width_m and abs(median_height_m) > 0.1 and up_world[2] < 0.98:
            return up_world
    return np.array([0.0, 0, 1])


@dataclass(frozen=True, eq=False)
class LabeledObjects:
    """An object list in the room frame, with a text embedding per unique label."""

    room: RoomGeometry
    ids: tuple[int | str, ...]
    nouns: list[str]
    """The unique normalized labels."""
    noun_indices: Int[np.ndarray, "objects"]
    """Each object's index into `nouns`."""
    noun_embeddings: Float[np.ndarray, "nouns d"]

    @classmethod
    def from_object_list(
        cls, objects: ObjectList, T_room_world: Float[np.ndarray, "4 4"], embedder: PromptEmbedder
    ) -> Self:
        labels = [_normalize_label(label) for label in objects.labels]
        unique_labels, noun_indices = np.unique(labels, return_inverse=True)
        boxes_room = objects.boxes.transform(T_room_world)
        aabbs = AABB.from_boxes(boxes_room)
        walls = boxes_room[np.array([singularize_noun(label) == "wall" for label in labels])]
        bounds = AABB(aabbs.min_corner.min(axis=0), aabbs.max_corner.max(axis=0))
        # Labels have no false positives, so "all the chairs" can include an "office chair".
        room = RoomGeometry(boxes_room, objects.colors, walls, bounds, instance_threshold=0.15)
        nouns = unique_labels.tolist()
        return cls(room, objects.ids, nouns, noun_indices, embedder.embed_nouns(nouns))

    def score_noun(self, noun: str, embedder: PromptEmbedder) -> Float[np.ndarray, "objects"]:
        """Return the probability that each object is a `noun`, or any object if `noun` is empty."""
        if not noun:
            return np.where(np.isin(self.nouns, STRUCTURE_NAMES), 0.01, 1)[self.noun_indices]
        cosine = self.noun_embeddings[:, :-1] @ embedder.embed_nouns([noun])[0, :-1]
        lexical_scores = np.array([_score_lexical_match(noun, label) for label in self.nouns])
        # A closed compound, such as "basketball" for "ball".
        is_compound = np.char.endswith(self.nouns, singularize_noun(noun)) & (cosine > 0.55)
        lexical_scores = np.maximum(lexical_scores, SAME_HEAD_SCORE * is_compound)
        semantic_scores = np.exp(16 * (cosine - 1))
        scores = np.maximum(lexical_scores, semantic_scores) + 0.1 * semantic_scores
        # Without a lexical match, the most similar label can answer: "radiator" for "heater".
        has_lexical_match = lexical_scores.max() >= SAME_HEAD_SCORE
        presence = 1.0 if has_lexical_match else expit((cosine.max() - 0.68) / 0.03)
        return (presence * scores / scores.max())[self.noun_indices]


def _normalize_label(label: str) -> str:
    """Convert a `label` such as "Office_Chair.002" or "officeChair" to "office chair"."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", label))
    return " ".join(words).casefold() or label


def _score_lexical_match(noun: str, label: str) -> float:
    """Return a score in [0, 1] from the word overlap of `noun` and `label`."""
    if noun.replace(" ", "") == label.replace(" ", ""):
        return 1.0
    noun_words = [singularize_noun(word) for word in noun.split()]
    label_words = [singularize_noun(word) for word in label.split()]
    if "".join(noun_words) == "".join(label_words):
        return 0.25  # noun "door", label "doors"
    if noun_words[-len(label_words) :] == label_words:
        return 0.25  # noun "swivel chair", label "chair"
    if label_words[-len(noun_words) :] == noun_words:
        return 0.2  # noun "chair", label "office chair"
    if noun_words[-1] == label_words[-1]:
        return SAME_HEAD_SCORE
    if set(label_words) <= set(noun_words):
        return 0.03
    return 0.01 * bool(set(noun_words) & set(label_words))
