"""Fitting of a proposal's box to its superpoints, refined with class size priors."""

import numpy as np
from jaxtyping import Float
from scipy import sparse

from egoground.geometry.box_fitting import fit_upright_box
from egoground.geometry.boxes import Boxes
from egoground.geometry.nms import suppress_duplicates
from egoground.geometry.transforms import normalize_vectors
from egoground.grounders.open_vocab.duplicates import build_pair_matrix
from egoground.grounders.open_vocab.lifting import SuperpointIndices
from egoground.grounders.open_vocab.superpoints import Superpoints, compute_color_distance
from egoground.language.object_classes import (
    IS_FLOOR_STANDING,
    IS_WALL_MOUNTED,
    MIN_WIDTH_M,
    compute_size_prior,
)

MIN_EDGE_M = 0.02
"""The depth resolution. A box with zero volume would have zero IoU with every box."""
SMALL_OBJECT_M = 0.8
"""The size limit for background removal. Larger objects may match a neighbor's plane and color."""


def fit_initial_box(indices: SuperpointIndices, superpoints: Superpoints) -> Boxes:
    box = fit_upright_box(superpoints.get_points(indices))
    return Boxes(box.center, box.size.clip(MIN_EDGE_M), box.rotation)


def find_contained_proposals(
    intersection_areas: sparse.csr_array, scores: Float[np.ndarray, "objects classes"]
) -> list[np.ndarray]:
    """Return, per proposal, the confident proposals of other classes that it partly contains.

    For example, a table's 2D boxes include chair backs, and a door's include a hanging coat.
    """
    area, confidence = intersection_areas.diagonal(), scores.max(axis=1)
    i, j, intersection = sparse.find(intersection_areas)
    is_duplicate = intersection > 0.3 * (area[i] + area[j] - intersection)
    duplicates = build_pair_matrix(i[is_duplicate], j[is_duplicate], len(area))
    is_confident = suppress_duplicates(confidence, duplicates) > 0.03
    is_contained = is_confident[j] & (intersection < 0.4 * area[i])
    is_contained &= confidence[j] > np.where(area[j] < area[i], 0.3, 1) * confidence[i]
    i, j = i[is_contained], j[is_contained]
    order = np.lexsort([-confidence[j], i])
    i, j = i[order], j[order]
    unit_scores = normalize_vectors(scores)
    is_other_class = np.vecdot(unit_scores[i], unit_scores[j]) < 0.6
    return np.split(j[is_other_class], np.searchsorted(i[is_other_class], np.arange(1, len(area))))


def refine_box(
    indices: SuperpointIndices,
    box: Boxes,
    class_probabilities: Float[np.ndarray, "classes"],
    contained_proposals: list[SuperpointIndices],
    superpoints: Superpoints,
) -> tuple[SuperpointIndices, Boxes]:
    """Remove `contained_proposals` and background from `indices`, then complete the `box`."""
    is_flat = class_probabilities @ IS_WALL_MOUNTED > 0.5
    if contained_proposals and box.size.max() > 0.7:
        subset = _subtract_proposals(indices, contained_proposals, superpoints)
        indices, box = _select_by_size_prior(subset, indices, box, class_probabilities, superpoints)
    if is_flat or box.size.max() < SMALL_OBJECT_M:
        subset = remove_background_plane(indices, superpoints)
        indices, box = _select_by_size_prior(subset, indices, box, class_probabilities, superpoints)
    if is_flat:
        box = trim_thickness(box, superpoints.get_points(indices))
    mean_normal = np.average(superpoints.normal[indices], axis=0, weights=superpoints.area[indices])
    min_width_m = np.exp(class_probabilities @ np.log(MIN_WIDTH_M))
    # A flat object's frame protrudes in front of its surface, so its box grows in both directions.
    box = apply_min_depth(box, min_width_m, mean_normal * (0.25 if is_flat else 1))
    return indices, extend_to_floor(box, class_probabilities @ IS_FLOOR_STANDING > 0.5)


def _select_by_size_prior(
    subset: SuperpointIndices,
    indices: SuperpointIndices,
    box: Boxes,
    class_probabilities: Float[np.ndarray, "classes"],
    superpoints: Superpoints,
) -> tuple[SuperpointIndices, Boxes]:
    """Return `subset` and its box, unless a lower size prior suggests that it lost a part."""
    if len(subset) == len(indices):
        return indices, box
    subset_box = fit_initial_box(subset, superpoints)
    subset_prior = compute_size_prior(subset_box)[0] @ class_probabilities
    is_plausible = subset_prior > 0.98 * compute_size_prior(box)[0] @ class_probabilities
    return (subset, subset_box) if is_plausible else (indices, box)


def _subtract_proposals(
    indices: SuperpointIndices, proposals: list[SuperpointIndices], superpoints: Superpoints
) -> SuperpointIndices:
    """Subtract each of `proposals` while half the area remains, then drop small components."""
    min_area = superpoints.area[indices].sum() / 2
    for proposal in proposals:
        subset = np.setdiff1d(indices, proposal, assume_unique=True)
        indices = subset if superpoints.area[subset].sum() > min_area else indices
    labels, _ = superpoints.label_components(indices)
    component_area = np.bincount(labels, superpoints.area[indices])
    return indices[component_area[labels] > 0.1 * component_area.max()]


def remove_background_plane(
    indices: SuperpointIndices, superpoints: Superpoints
) -> SuperpointIndices:
    """Remove the superpoints that match the plane and color of the surrounding desk or wall.

    If 75% of the area matches, as for a white door in a white wall, return `indices` unchanged.
    """
    area, plane_id, color = superpoints.area, superpoints.plane_id, superpoints.color
    neighbors = np.setdiff1d(superpoints.adjacency[indices].indices, indices)
    neighbors = neighbors[superpoints.in_large_plane[neighbors]]
    coplanar_area = (plane_id[indices, None] == plane_id[neighbors]) * area[neighbors]
    has_same_color = compute_color_distance(color[indices, None], color[neighbors]) < 0.11
    subset = indices[
        (coplanar_area * has_same_color).sum(axis=1) <= 0.25 * coplanar_area.sum(axis=1)
    ]
    return subset if area[subset].sum() > 0.25 * area[indices].sum() else indices


def trim_thickness(box: Boxes, points: Float[np.ndarray, "n 3"]) -> Boxes:
    """Set a flat `box`'s thickness from the 3% and 97% quantiles of `points`, to reject noise."""
    axis = int(box.size[0, :2].argmin())
    normal = box.rotation[0, :, axis]
    min_m, max_m = np.quantile((points - box.center) @ normal, [0.03, 0.97])
    size = box.size.copy()
    size[0, axis] = max(max_m - min_m + 0.01, MIN_EDGE_M)
    return Boxes(box.center + normal * (min_m + max_m) / 2, size, box.rotation)


def apply_min_depth(box: Boxes, min_width_m: float, mean_normal: Float[np.ndarray, "3"]) -> Boxes:
    """Grow the shorter horizontal edge of a `box` observed from one side to `min_width_m`.

    The box grows away from `mean_normal`, or in both directions if that vector is short.
    """
    axis = int(box.size[0, :2].argmin())
    normal, size = box.rotation[0, :, axis], box.size.copy()
    growth_m = max(min_width_m - size[0, axis], 0)
    size[0, axis] += growth_m
    shift_m = np.clip(2 * mean_normal @ normal, -1, 1) * growth_m / 2
    return Boxes(box.center - normal * shift_m, size, box.rotation)


def extend_to_floor(box: Boxes, is_floor_standing: bool) -> Boxes:
    """Extend `box` to z = 0 across a gap of up to 0.1 m, or 0.85 m for unobserved legs."""
    clearance_m = box.center[0, 2] - box.size[0, 2] / 2
    if not 0 < clearance_m < (0.85 if is_floor_standing else min(0.1, box.size[0, 2] / 2)):
        return box
    growth_m = np.array([0, 0, clearance_m])
    return Boxes(box.center - growth_m / 2, box.size + growth_m, box.rotation)
