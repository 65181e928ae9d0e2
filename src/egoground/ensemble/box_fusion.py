"""Algorithm 1 of SpatioAwareGrounding3D, normalized so that identical boxes fuse to that box."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Float, Int
from scipy.spatial.transform import Rotation

from egoground.errors import InputError
from egoground.geometry.boxes import Boxes
from egoground.geometry.nms import cluster_boxes_by_iou
from egoground.rgbd.point_cloud import compute_group_means

CUBE_ROTATIONS = Rotation.create_group("O").as_matrix().round()
"""The 24 signed axis permutations that give equivalent parameterizations of a box."""


@dataclass(frozen=True)
class WeightedBoxFusion:
    weights: tuple[float, ...]
    """One per model. Only their ratios matter."""
    min_iou: float = 0.5
    """A box joins a cluster if its IoU with the cluster's highest-scoring box is at least this."""

    @classmethod
    def from_model_count(
        cls, model_count: int, weights: Sequence[float] = (), min_iou: float = 0.5
    ) -> Self:
        """Validate the settings. Empty `weights` means equal weights."""
        if model_count < 1:
            raise InputError("An ensemble needs at least one model. Name two or more.")
        are_positive = all(0 < weight < math.inf for weight in weights)
        if weights and (len(weights) != model_count or not are_positive):
            raise InputError(
                f"The weights are {list(weights)}; pass one positive number for each of the "
                f"{model_count} models."
            )
        if not 0 < min_iou <= 1:
            raise InputError(f"The IoU threshold is {min_iou}; it must be above 0 and at most 1.")
        return cls(tuple(weights or [1.0] * model_count), min_iou)

    def fuse_boxes(
        self, boxes: Sequence[Boxes], scores: Sequence[Float[np.ndarray, "_"]]
    ) -> tuple[Boxes, Float[np.ndarray, "clusters"]]:
        """Fuse the `boxes` and `scores` of all models into one box per cluster, best first.

        A cluster's score is the weighted mean, over all models, of each model's best score in it.
        """
        sentence_indices = [np.zeros(len(model_boxes), np.int64) for model_boxes in boxes]
        return self.fuse_boxes_by_sentence(boxes, scores, sentence_indices)[:2]

    def fuse_boxes_by_sentence(
        self,
        boxes: Sequence[Boxes],
        scores: Sequence[Float[np.ndarray, "_"]],
        sentence_indices: Sequence[Int[np.ndarray, "_"]],
    ) -> tuple[Boxes, Float[np.ndarray, "clusters"], Int[np.ndarray, "clusters"]]:
        """Run `fuse_boxes` per sentence. Also return each cluster's sentence index, ascending."""
        weights = np.divide(self.weights, sum(self.weights))
        model_index = np.repeat(np.arange(len(weights)), list(map(len, boxes)))
        weighted_scores = weights[model_index] * np.concatenate(scores)
        sentence_index = np.concatenate(sentence_indices)
        order = np.lexsort((-weighted_scores, sentence_index))
        sorted_boxes, weighted_scores = (
            Boxes.concatenate(list(boxes))[order],
            weighted_scores[order],
        )
        model_index, sentence_index = model_index[order], sentence_index[order]
        if not len(sorted_boxes):
            return sorted_boxes, weighted_scores, sentence_index

        seed_index = cluster_boxes_by_iou(sorted_boxes, sentence_index, self.min_iou * (1 - 1e-9))
        unique_seeds, cluster_index = np.unique(seed_index, return_inverse=True)
        max_scores = np.zeros((len(unique_seeds), len(weights)))
        np.maximum.at(max_scores, (cluster_index, model_index), weighted_scores)
        aligned_boxes = align_box_axes(sorted_boxes, sorted_boxes.rotation[seed_index])
        fused_boxes = _average_boxes(aligned_boxes, cluster_index, weights[model_index])
        fused_scores, fused_sentence_index = max_scores.sum(axis=1), sentence_index[unique_seeds]
        ranking = np.lexsort((-fused_scores, fused_sentence_index))
        return fused_boxes[ranking], fused_scores[ranking], fused_sentence_index


def align_box_axes(boxes: Boxes, rotations: Float[np.ndarray, "n 3 3"]) -> Boxes:
    """Return each box in the one of its 24 parameterizations that is closest to `rotations`."""
    similarity = (boxes.rotation.mT @ rotations).reshape(-1, 9) @ CUBE_ROTATIONS.reshape(-1, 9).T
    permutations = CUBE_ROTATIONS[similarity.argmax(axis=1)]
    size = np.einsum("ni,nij->nj", boxes.size, np.abs(permutations))
    return Boxes(boxes.center, size, boxes.rotation @ permutations)


def _average_boxes(
    boxes: Boxes, cluster_index: Int[np.ndarray, "n"], weights: Float[np.ndarray, "n"]
) -> Boxes:
    box_params = np.hstack([boxes.center, boxes.size, boxes.rotation.reshape(-1, 9)])
    mean_params = compute_group_means(box_params, cluster_index, weights)
    center, size, mean_rotation = np.hsplit(mean_params, [3, 6])
    # Aligned rotations are within 63° of their seed, so the SVD projection has determinant +1.
    u, _, vh = np.linalg.svd(mean_rotation.reshape(-1, 3, 3))
    return Boxes(center, size, u @ vh)
