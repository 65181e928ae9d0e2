"""Soft scores in [0, 1] of spatial relations between a subject `a` and an anchor `b`.

Lengths are in meters and approximate the tolerances of natural language. Arguments broadcast, so
one call scores every subject against every anchor.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import expit

from egoground.language.query import Distance
from egoground.language.spatial.room import (
    AABB,
    HEADINGS,
    RIGHT_OF_HEADING,
    compute_gap_m,
    compute_overlap_m,
)


def compute_distance_m(a: AABB, b: AABB) -> np.ndarray:
    """Return 0.8 * gap + 0.2 * center distance. The second term orders boxes with a gap of 0."""
    return 0.8 * compute_gap_m(a, b) + 0.2 * np.linalg.norm(a.center - b.center, axis=-1)


def cauchy_kernel(distance: np.ndarray, scale: float) -> np.ndarray:
    return 1 / (1 + (distance / scale) ** 2)


def _score_footprint_overlap(a: AABB, b: AABB) -> np.ndarray:
    """Score the xy overlap. A 15 cm margin puts wall-mounted objects over adjacent furniture."""
    min_size_m = np.minimum(a.size, b.size)[..., :2]
    overlap_ratio = (compute_overlap_m(a, b)[..., :2] + 0.15) / (min_size_m + 0.15)
    return expit((overlap_ratio - 0.35) / 0.17).prod(axis=-1)


def score_near(a: AABB, b: AABB) -> np.ndarray:
    return cauchy_kernel(compute_distance_m(a, b), 0.3)


def score_far(a: AABB, b: AABB) -> np.ndarray:
    return 1 - cauchy_kernel(compute_distance_m(a, b), 1.0)


def score_distance(a: AABB, b: AABB, distance: Distance) -> np.ndarray:
    """Score the gap between `a` and `b`. An approximate `distance` may also be between centers."""
    gap_m = compute_gap_m(a, b)
    if distance.min_m == distance.max_m:
        center_distance_m = np.linalg.norm(a.center - b.center, axis=-1)
        error_m = np.maximum(gap_m - distance.min_m, distance.min_m - center_distance_m).clip(0)
        return np.exp(-((error_m / (0.05 + 0.25 * distance.min_m)) ** 2))
    softness_m = 0.01 + 0.02 * gap_m
    lower_score = expit((gap_m - distance.min_m) / softness_m) if distance.min_m else 1
    return lower_score * expit((distance.max_m - gap_m) / softness_m)


def score_at(a: AABB, b: AABB) -> np.ndarray:
    return cauchy_kernel(compute_gap_m(a, b), 0.2) * score_near(a, b) ** 0.3


def score_next_to(a: AABB, b: AABB) -> np.ndarray:
    return score_at(a, b) * (1 - 0.3 * _score_footprint_overlap(a, b))


def score_inside(a: AABB, b: AABB) -> np.ndarray:
    inside_fraction = ((compute_overlap_m(a, b) + 0.05).clip(0) / (a.size + 0.05)).prod(axis=-1)
    return np.maximum(inside_fraction, 0.3 * score_next_to(a, b))


def score_on(a: AABB, b: AABB) -> np.ndarray:
    """Score `a` resting on `b`, or hanging on `b` if `b` is thin and vertical."""
    # The box of a bed or sofa includes its backrest, so `a` may start below the top of `b`.
    bottom_m, anchor_height_m = a.min_corner[..., 2], b.size[..., 2]
    elevation_m = bottom_m - b.min_corner[..., 2] - 0.25 * np.minimum(anchor_height_m, 0.8)
    contact_score = cauchy_kernel((bottom_m - b.max_corner[..., 2]).clip(0), 0.15)
    contact_score = contact_score * expit((elevation_m + 0.05) / 0.06)
    resting_score = _score_footprint_overlap(a, b) * contact_score
    is_thin = b.size[..., :2].min(axis=-1) < 0.25 * anchor_height_m
    hanging_score = is_thin * cauchy_kernel(compute_gap_m(a, b), 0.1)
    return np.maximum(np.maximum(resting_score, hanging_score), 0.1 * score_next_to(a, b))


def score_above(a: AABB, b: AABB) -> np.ndarray:
    z_offset_m = (a.center - b.center)[..., 2] + 0.5 * (a.max_corner - b.max_corner)[..., 2]
    xy_gap_m = np.linalg.norm(compute_overlap_m(a, b)[..., :2].clip(max=0), axis=-1)
    alignment_score = 0.8 * _score_footprint_overlap(a, b) + 0.2 * cauchy_kernel(xy_gap_m, 0.3)
    return expit((z_offset_m - 0.08) / 0.07) * alignment_score


def score_under(a: AABB, b: AABB) -> np.ndarray:
    """Score `a` below `b`, or within its footprint: a chair is under a table that it overtops."""
    starts_below = a.min_corner[..., 2] < np.minimum(b.min_corner[..., 2] + 0.15, b.center[..., 2])
    is_smaller = a.size[..., :2].prod(axis=-1) < b.size[..., :2].prod(axis=-1)
    return np.maximum(score_above(b, a), _score_footprint_overlap(a, b) * starts_below * is_smaller)


def score_between(a: AABB, b: AABB, c: AABB) -> np.ndarray:
    """Score the center of `a` lying on the xy segment from the center of `b` to that of `c`."""
    segment, offset = (c.center - b.center)[..., :2], (a.center - b.center)[..., :2]
    length_m = np.linalg.norm(segment, axis=-1) + 1e-6
    segment_fraction = (offset * segment).sum(axis=-1) / length_m**2
    lateral_m = np.linalg.norm(offset - segment_fraction[..., None] * segment, axis=-1)
    interior_score = expit((0.48 - np.abs(segment_fraction - 0.5)) / 0.06)
    proximity_score = cauchy_kernel(compute_gap_m(a, b) + compute_gap_m(a, c), 2.5)
    return interior_score * cauchy_kernel(lateral_m, 0.5) * proximity_score


def score_at_end(a: AABB, b: AABB) -> np.ndarray:
    """Score `a` next to `b` and near an end of the longer horizontal axis of `b`."""
    relative_offset = np.abs(a.center - b.center)[..., :2] / (b.size[..., :2] / 2)
    is_long_axis = b.size[..., :2] > 0.8 * b.size[..., :2].max(axis=-1, keepdims=True)
    return score_next_to(a, b) * expit(((relative_offset * is_long_axis).max(axis=-1) - 0.8) / 0.15)


def score_opposite(a: AABB, b: AABB) -> np.ndarray:
    """Score a gap of over 0.6 m between `a` and `b` with their centers aligned along x or y."""
    offset_m = np.abs(a.center - b.center)[..., :2]
    slope = offset_m.min(axis=-1) / (offset_m.max(axis=-1) + 0.01)
    return expit((compute_gap_m(a, b) - 0.6) / 0.3) * cauchy_kernel(slope, 0.6)


def score_same_wall(a: AABB, b: AABB) -> np.ndarray:
    """Score `a` and `b` having a pair of coplanar vertical faces."""
    offset_m = np.minimum(np.abs(a.min_corner - b.min_corner), np.abs(a.max_corner - b.max_corner))
    return cauchy_kernel(offset_m[..., :2].min(axis=-1), 0.25)


def score_direction(a: AABB, b: AABB, directions: np.ndarray, radius_m: float) -> np.ndarray:
    """Return (..., 4) scores of `a` lying within about `radius_m` of `b` along `directions`."""
    offset, overlap_m = (a.center - b.center)[..., :2], compute_overlap_m(a, b)
    axial_m = offset @ directions.T
    lateral_m = (-overlap_m[..., :2]).clip(0) @ np.abs(directions[:, ::-1]).T
    lateral_m = lateral_m + 0.25 * np.abs(offset @ (directions[:, ::-1] * [1, -1]).T)
    slope = lateral_m / (np.abs(axial_m) + 0.2)
    bearing_score = expit((axial_m - 0.1) / 0.1) * cauchy_kernel(slope, 0.25)
    height_score = cauchy_kernel((-overlap_m[..., 2]).clip(0), 1)
    return bearing_score * (height_score * cauchy_kernel(compute_gap_m(a, b), radius_m))[..., None]


def score_at_corner(a: AABB, b: AABB) -> np.ndarray:
    outer_edge_m = np.abs(a.center - b.center)[..., :2] + a.size[..., :2] / 2
    relative_offset = outer_edge_m / (b.size[..., :2] / 2)
    return score_next_to(a, b) * expit((relative_offset - 0.75) / 0.15).prod(axis=-1)


def score_on_side(a: AABB, b: AABB, directions: np.ndarray) -> np.ndarray:
    """Return (..., 4) scores of `a` lying on or beside the half of `b` along `directions`."""
    relative_offset = ((a.center - b.center)[..., :2] / (b.size[..., :2] / 2 + 0.05)) @ directions.T
    contact_score = cauchy_kernel(compute_gap_m(a, b), 0.2)[..., None]
    half_score = expit((relative_offset - 0.2) / 0.1) * contact_score
    return np.maximum(0.7 * half_score, score_direction(a, b, directions, 0.5))


def score_at_center(a: AABB, b: AABB) -> np.ndarray:
    return cauchy_kernel(np.linalg.norm((a.center - b.center)[..., :2], axis=-1), 0.5)


VIEW_INDEPENDENT_SCORERS: dict[str, Callable[[AABB, AABB], np.ndarray]] = {
    "near": score_near,
    "mentioned with": score_near,
    "next to": score_next_to,
    "at": score_at,
    "with": lambda a, b: np.maximum(0.6 * score_next_to(a, b), score_on(b, a)),
    "middle of": score_at_center,
    "end of": score_at_end,
    "corner of": score_at_corner,
    "on": score_on,
    "supporting": lambda a, b: score_on(b, a),
    "in": score_inside,
    "above": score_above,
    "under": score_under,
    "opposite": score_opposite,
    "same wall as": score_same_wall,
}

VIEW_DEPENDENT_SCORERS: dict[str, Callable[[AABB, AABB], np.ndarray]] = {
    "left of": lambda a, b: score_direction(a, b, -RIGHT_OF_HEADING, 0.5),
    "right of": lambda a, b: score_direction(a, b, RIGHT_OF_HEADING, 0.5),
    "left side of": lambda a, b: score_on_side(a, b, -RIGHT_OF_HEADING),
    "right side of": lambda a, b: score_on_side(a, b, RIGHT_OF_HEADING),
    "in front of": lambda a, b: score_direction(a, b, -HEADINGS, 0.6),
    "behind": lambda a, b: score_direction(a, b, HEADINGS, 0.6),
}
"""Each returns shape (..., 4): one score per viewer heading in `HEADINGS`."""
