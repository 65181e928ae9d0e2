"""Object proposals: their boxes, and their multi-view scores for a text embedding."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse
from scipy.special import expit

from egoground.geometry.boxes import Boxes
from egoground.geometry.nms import suppress_duplicates
from egoground.grounders.open_vocab.box_refinement import (
    find_contained_proposals,
    fit_initial_box,
    refine_box,
)
from egoground.grounders.open_vocab.class_matching import ClassMatch
from egoground.grounders.open_vocab.duplicates import find_duplicates
from egoground.grounders.open_vocab.lifting import InstanceProposal, SuperpointIndices
from egoground.grounders.open_vocab.observations import ViewObservations
from egoground.grounders.open_vocab.superpoints import Superpoints
from egoground.language.object_classes import (
    CLASS_NAMES,
    IS_GROUP,
    IS_WALL_MOUNTED,
    compute_size_prior,
)

DETECTIONS_PER_OBSERVATION = 3
TRUNCATED_WEIGHT = 0.5
"""The weight of a view whose detection touches the image border, where scores are less reliable."""
VIEW_PSEUDOCOUNT = 0.2
"""The weight of a virtual view with score 0, which lowers the score of rarely visible objects."""
CLASS_MARGIN_EXPONENT = 0.6
"""The strength of the penalty on an object that scores higher for another class."""


@dataclass(frozen=True, eq=False)
class MultiViewScores:
    """The best-overlapping detections of each observation, which is one object in one view."""

    embedding: Float[np.ndarray, "detections d"]
    detection_indices: Int[np.ndarray, "3 observations"]
    overlap_weights: Float[np.ndarray, "3 observations"]
    view_weights: sparse.csr_array
    """(objects, observations) weights that average over each object's views."""

    def score_embeddings(
        self, text_embeddings: Float[np.ndarray, "prompts d"]
    ) -> Float[np.ndarray, "objects prompts"]:
        """Return the view-averaged, overlap-weighted detector score for `text_embeddings`."""
        # Averaging square roots favors consistent views over one high-confidence view.
        sqrt_scores = np.sqrt(expit(self.embedding @ text_embeddings.T))
        view_scores = np.zeros((self.detection_indices.shape[1], len(text_embeddings)), np.float32)
        for indices, weights in zip(self.detection_indices, self.overlap_weights, strict=True):
            np.maximum(view_scores, sqrt_scores[indices] * weights[:, None], out=view_scores)
        return (self.view_weights @ view_scores).astype(float) ** 2 + 1e-9


@dataclass(frozen=True, eq=False)
class ObjectProposals:
    """Overlapping proposals in the room frame. Duplicates are suppressed per query noun."""

    boxes: Boxes
    colors: Float[np.ndarray, "objects 3"]
    area: Float[np.ndarray, "objects"]
    multi_view_scores: MultiViewScores
    size_prior: Float[np.ndarray, "objects classes"]
    best_score: Float[np.ndarray, "objects"]
    """The maximum score over `CLASS_NAMES` and `STRUCTURE_NAMES`."""
    is_furniture: Bool[np.ndarray, "objects"]
    """Whether the proposal has a high score for a class that is not wall-mounted."""
    duplicates: sparse.csr_array
    """(objects, objects) mask of the pairs that cannot both be instances of one class."""

    def score_class(self, match: ClassMatch) -> Float[np.ndarray, "objects"]:
        """Return each proposal's appearance score for `match` times its size prior, after NMS."""
        scores = self.multi_view_scores.score_embeddings(match.embedding[None])[:, 0]
        scores *= self.size_prior[:, match.class_ids].max(axis=1) ** match.confidence
        scores *= np.minimum(1, scores / self.best_score) ** CLASS_MARGIN_EXPONENT
        if IS_GROUP[match.class_ids].all():
            # For a plural class, prefer the larger group: a full bookshelf over two books.
            mean_area = np.average(self.area, weights=scores**4)
            scores *= (self.area / mean_area) ** (0.6 * match.confidence)
        return suppress_duplicates(scores, self.duplicates)


def build_object_proposals(
    instances: list[InstanceProposal],
    superpoints: Superpoints,
    observations: ViewObservations,
    class_embeddings: Float[np.ndarray, "classes+structure d"],
) -> ObjectProposals:
    """Classify `instances` and refine their boxes. `class_embeddings` ends with the structure."""
    members = [instance.superpoint_indices for instance in instances]
    initial_boxes = [fit_initial_box(indices, superpoints) for indices in members]
    multi_view_scores = _build_multi_view_scores(instances, observations)
    size_prior = compute_size_prior(Boxes.concatenate(initial_boxes))
    class_scores, structure_scores = np.hsplit(
        multi_view_scores.score_embeddings(class_embeddings), [len(CLASS_NAMES)]
    )
    class_scores = class_scores * size_prior
    probabilities = class_scores**2 / (class_scores**2).sum(axis=1, keepdims=True)

    intersection_areas = _compute_intersection_areas(members, superpoints)
    refined_boxes, colors = [], []
    for i, contained_indices in enumerate(
        find_contained_proposals(intersection_areas, class_scores)
    ):
        contained_proposals = [members[j] for j in contained_indices]
        indices, box = refine_box(
            members[i], initial_boxes[i], probabilities[i], contained_proposals, superpoints
        )
        refined_boxes.append(box)
        colors.append(superpoints.cloud.colors[superpoints.get_point_indices(indices)].mean(axis=0))
    boxes = Boxes.concatenate(refined_boxes)
    return ObjectProposals(
        boxes,
        colors=np.array(colors),
        area=intersection_areas.diagonal(),
        multi_view_scores=multi_view_scores,
        size_prior=size_prior,
        best_score=np.maximum(class_scores.max(axis=1), structure_scores.max(axis=1)),
        is_furniture=(class_scores.max(axis=1) > 0.08) & (probabilities @ IS_WALL_MOUNTED < 0.3),
        duplicates=find_duplicates(boxes, intersection_areas),
    )


def _compute_intersection_areas(
    members: list[SuperpointIndices], superpoints: Superpoints
) -> sparse.csr_array:
    """Return the area in voxels of the superpoints common to each pair of `members`."""
    indices, indptr = np.concatenate(members), np.cumsum([0, *map(len, members)])
    shape = (len(members), len(superpoints))
    membership = sparse.csr_array((np.ones(len(indices)), indices, indptr), shape)
    return membership * superpoints.area @ membership.T


def _build_multi_view_scores(
    instances: list[InstanceProposal], observations: ViewObservations
) -> MultiViewScores:
    view_indices = np.concatenate([instance.view_indices for instance in instances])
    overlap_weights = np.vstack([instance.detection_iou for instance in instances]) ** 1.5
    order = np.argsort(-(overlap_weights**4) * observations.confidence[view_indices], axis=1)
    top_detections = order[:, :DETECTIONS_PER_OBSERVATION]
    xyxy = observations.xyxy[view_indices, top_detections[:, 0]]
    is_truncated = (xyxy[:, :2] < 0.01).any(axis=1) | (xyxy[:, 2:] > 0.99).any(axis=1)
    weights = np.concatenate([instance.view_weight for instance in instances]) ** 1.5
    weights *= np.where(is_truncated, TRUNCATED_WEIGHT, 1)
    view_counts = [len(instance.view_indices) for instance in instances]
    instance_indices = np.repeat(np.arange(len(instances)), view_counts)
    weights = (
        weights / (np.bincount(instance_indices, weights) + VIEW_PSEUDOCOUNT)[instance_indices]
    )
    indptr = np.cumsum([0, *view_counts])
    return MultiViewScores(
        embedding=np.vstack(list(observations.embedding)),
        detection_indices=(view_indices[:, None] * overlap_weights.shape[1] + top_detections).T,
        overlap_weights=np.take_along_axis(overlap_weights, top_detections, axis=1).T,
        view_weights=sparse.csr_array((weights, np.arange(len(weights)), indptr)),
    )
