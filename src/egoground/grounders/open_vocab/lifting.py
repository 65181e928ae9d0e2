"""Lifting of 2D detections to instance proposals, which are sets of superpoints.

A detection is lifted to the superpoints inside it. That set is projected into every view and
matched to a detection there, and the matched detections vote on the set's members. Iterating
removes background and extends large furniture beyond any single view.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from egoground.grounders.open_vocab.observations import ViewObservations
from egoground.grounders.open_vocab.superpoints import Superpoints, compute_color_distance
from egoground.grounders.open_vocab.voting import (
    EMPTY_SLOT,
    compute_box_ious_2d,
    compute_component_bounds,
    compute_group_totals,
    compute_inside_fractions,
)

MIN_CONFIDENCE = 0.02
MATCH_IOU = 0.35
"""A detection above this IoU with a proposal's projection may vote on the proposal."""
COVERED_IOU = 0.65
"""A detection above this IoU with a proposal's projection is not lifted separately."""
BOX_PADDING = 0.025
"""Normalized padding, so that a few pixels of misalignment do not penalize small objects."""
MIN_INSIDE_FRACTION = 0.6
MAX_ITERATIONS = 4
MAX_VOTING_VIEWS = 16

SuperpointIndices = Int[np.ndarray, "members"]


@dataclass(frozen=True, eq=False)
class InstanceProposal:
    """One object's superpoints, and their overlap with the detections of the views that show it."""

    superpoint_indices: SuperpointIndices
    view_indices: Int[np.ndarray, "views"]
    view_weight: Float[np.ndarray, "views"]
    """The fraction of the object's area that is visible in each view."""
    detection_iou: Float[np.ndarray, "views detections"]
    """The IoU of the object's projected box with each detection."""


@dataclass(frozen=True, eq=False)
class MatchedDetections:
    """One weighted 2D box for each of `view_indices`."""

    view_indices: Int[np.ndarray, "n"]
    weight: Float[np.ndarray, "n"]
    xyxy: Float[np.ndarray, "n 4"]


class DetectionLifter:
    def __init__(self, superpoints: Superpoints, observations: ViewObservations) -> None:
        self.superpoints, self.observations = superpoints, observations
        self.area = superpoints.area.astype(np.float32)
        self.plane_totals = np.zeros(len(superpoints))
        features = observations.embedding[..., :-1]
        self.appearance_features = features / np.linalg.norm(features, axis=-1, keepdims=True)

    def lift_detections(self) -> list[InstanceProposal]:
        """Lift the detections by descending confidence, skipping those that a proposal covers."""
        confidence = self.observations.confidence
        is_skipped = confidence < MIN_CONFIDENCE
        proposals: dict[bytes, InstanceProposal] = {}
        for flat_index in np.argsort(-confidence, axis=None, kind="stable"):
            view, detection = divmod(int(flat_index), confidence.shape[1])
            if is_skipped[view, detection]:
                continue
            xyxy = self.observations.xyxy[view]
            is_skipped[view] |= compute_box_ious_2d(xyxy[[detection]], xyxy[None], 0.0)[0] > 0.8
            if (proposal := self.lift_detection(view, detection)) and proposal.view_weight.any():
                proposals[proposal.superpoint_indices.tobytes()] = proposal
                is_skipped[proposal.view_indices] |= proposal.detection_iou > COVERED_IOU
        return list(proposals.values())

    def lift_detection(self, view: int, detection: int) -> InstanceProposal | None:
        """Alternate voting and matching until the set converges, for up to `MAX_ITERATIONS`."""
        xyxy = self.observations.xyxy[view, detection]
        matches: MatchedDetections | None
        matches, proposal = MatchedDetections(np.array([view]), np.ones(1), xyxy[None]), None
        for _ in range(MAX_ITERATIONS):
            indices = self._select_superpoints(matches) if matches else None
            if indices is None or (
                proposal and np.array_equal(indices, proposal.superpoint_indices)
            ):
                break
            proposal = self._project_proposal(indices)
            matches = self._match_detections(proposal, self.appearance_features[view, detection])
        return proposal

    def _project_proposal(self, indices: SuperpointIndices) -> InstanceProposal:
        xyxy = self.observations.xyxy
        bounds = self._compute_bounds(indices, np.zeros_like(indices), 1, np.arange(len(xyxy)))[
            :, 0
        ]
        visible_fraction = bounds[:, 5] / self.area[indices].sum()
        view_indices = np.flatnonzero(visible_fraction >= 0.15 * visible_fraction.max())
        ious = compute_box_ious_2d(bounds[view_indices], xyxy[view_indices], BOX_PADDING)
        return InstanceProposal(
            indices, view_indices, visible_fraction[view_indices], ious.astype(np.float32)
        )

    def _compute_bounds(
        self,
        indices: SuperpointIndices,
        labels: Int[np.ndarray, "members"],
        component_count: int,
        view_indices: np.ndarray,
    ) -> Float[np.ndarray, "views components 6"]:
        slot_by_view = np.full(len(self.observations.xyxy), EMPTY_SLOT)
        slot_by_view[view_indices] = np.arange(len(view_indices))
        bounds = np.empty((len(view_indices), component_count, 6), np.float32)
        compute_component_bounds(
            *self.observations.by_superpoint, self.area, indices, labels, slot_by_view, bounds
        )
        return bounds

    def _match_detections(
        self, proposal: InstanceProposal, seed_features: Float[np.ndarray, "d"]
    ) -> MatchedDetections | None:
        """Select one detection per view by IoU, confidence and similarity to `seed_features`."""
        slots, detections = np.nonzero(proposal.detection_iou > MATCH_IOU)
        if not len(slots):
            return None
        views = proposal.view_indices[slots]
        scores = np.zeros_like(proposal.detection_iou)
        scores[slots, detections] = (
            proposal.detection_iou[slots, detections] ** 2
            * np.sqrt(self.observations.confidence[views, detections])
            * np.exp(4 * (self.appearance_features[views, detections] @ seed_features - 1))
        )
        weights = scores.max(axis=1) * np.sqrt(proposal.view_weight)
        top_slots = np.argsort(-weights)[:MAX_VOTING_VIEWS]
        top_slots = top_slots[weights[top_slots] >= 0.1 * weights.max()]
        view_indices, weights = proposal.view_indices[top_slots], weights[top_slots].astype(float)
        xyxy = self.observations.xyxy[view_indices, scores[top_slots].argmax(axis=1)]
        return MatchedDetections(view_indices, weights / weights.sum(), xyxy)

    def _select_superpoints(self, matches: MatchedDetections) -> SuperpointIndices | None:
        """Return the connected superpoints whose projections best fill the boxes of `matches`."""
        superpoints = self.superpoints
        visible_indices, inside_fraction = compute_inside_fractions(
            *self.observations.by_view,
            matches.view_indices,
            matches.weight,
            matches.xyxy,
            superpoints.slot_buffer,
        )
        is_inside = inside_fraction > MIN_INSIDE_FRACTION
        candidates = visible_indices[is_inside]
        # A plane that lies mostly outside the boxes is a background wall or a support surface.
        plane_id = superpoints.plane_id[visible_indices]
        signed_area = self.area[visible_indices] * (inside_fraction - 0.5)
        is_mostly_outside = compute_group_totals(plane_id, signed_area, self.plane_totals) < 0
        plane_id, is_floor = plane_id[is_inside], superpoints.is_floor[candidates]
        is_background = is_mostly_outside[is_inside] & superpoints.in_large_plane[candidates]
        is_background &= ~is_floor
        is_foreground = ~is_background & ~is_floor
        foreground, foreground_iou = self._select_best_component(candidates[is_foreground], matches)

        # If the foreground does not fill the boxes, the object is planar: a rug, door or picture.
        if foreground_iou < 0.25 and is_floor.any():
            on_floor = self._remove_floor_color(candidates[is_floor], visible_indices[~is_inside])
            component, iou = self._select_best_component(on_floor, matches)
            if iou > 0.5:
                return component
        if foreground_iou < 0.8 and is_background.any():
            background_area = (self.area[candidates] * is_background).astype(float)
            plane_area = compute_group_totals(plane_id, background_area, self.plane_totals)
            in_largest_plane = (plane_id == plane_id[plane_area.argmax()]) & ~is_floor
            component, iou = self._select_best_component(
                candidates[is_foreground | in_largest_plane], matches
            )
            if iou > foreground_iou + 0.2:
                return component
        return foreground

    def _remove_floor_color(
        self, indices: SuperpointIndices, outside_indices: SuperpointIndices
    ) -> SuperpointIndices:
        """Remove `indices` of the outer floor's color, which fill a rotated rug's box corners."""
        floor_indices = outside_indices[self.superpoints.is_floor[outside_indices]]
        if not len(floor_indices) or not len(indices):
            return indices
        color = self.superpoints.color
        floor_color = np.median(color[floor_indices], axis=0)
        return indices[compute_color_distance(color[indices], floor_color) > 0.1]

    def _select_best_component(
        self, candidates: SuperpointIndices, matches: MatchedDetections
    ) -> tuple[SuperpointIndices | None, float]:
        """Return the component of `candidates` that best fills `matches`, and its mean 2D IoU."""
        if not len(candidates):
            return None, 0.0
        labels, component_count = self.superpoints.label_components(candidates)
        bounds = self._compute_bounds(candidates, labels, component_count, matches.view_indices)
        ious = matches.weight @ compute_box_ious_2d(matches.xyxy, bounds, 0.0)
        if component_count == 1:
            return np.sort(candidates), ious[0]
        size = matches.xyxy[:, 2:] - matches.xyxy[:, :2]
        density = matches.weight @ np.minimum(
            bounds[..., 4] / (size[:, :1] * size[:, 1:] + 1e-6), 1
        )
        best = (ious * np.sqrt(density)).argmax()
        keep_mask = np.arange(len(ious)) == best
        if ious[best] < 0.8:
            # The joint between a tabletop and its legs, or a plant and its pot, is often occluded.
            # Merge up to two components above or below the best one if they raise the IoU.
            xy = self.superpoints.center[candidates, :2]
            footprint = xy[labels == best]
            is_outside = (xy < footprint.min(axis=0) - 0.1) | (xy > footprint.max(axis=0) + 0.1)
            is_stacked = np.bincount(labels, is_outside.any(axis=1)) < 0.3 * np.bincount(labels)
            for _ in range(2 if is_stacked.sum() > 1 else 0):
                unions = np.maximum(bounds, bounds[:, best, None])
                unions[..., :2] = np.minimum(bounds[..., :2], bounds[:, best, None, :2])
                union_ious = matches.weight @ compute_box_ious_2d(matches.xyxy, unions, 0.0)
                union_ious = union_ious * is_stacked
                label = union_ious.argmax()
                if union_ious[label] < ious[best] + 0.12:
                    break
                keep_mask[label], ious[best] = True, union_ious[label]
                bounds[:, best] = unions[:, label]
        return np.sort(candidates[keep_mask[labels]]), ious[best]
