"""The predicates that are true of each object, and the distractors that each one excludes.

The scores come from `language.spatial`. Each predicate has two thresholds: it is true above the
upper one and false below the lower one. In between, it selects no object and excludes none.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from egoground.geometry.rotations import yaw_to_matrix
from egoground.geometry.transforms import make_transform
from egoground.language.generation.nouns import CONCAVE_NOUNS, MULTICOLORED_NOUNS, OPEN_BASE_NOUNS
from egoground.language.generation.scene import SceneObjects
from egoground.language.spatial import attributes, relations
from egoground.language.spatial.room import (
    AABB,
    HEADINGS,
    compute_axis_gaps_m,
    compute_gap_m,
    compute_overlap_m,
)

_UNIT_BOX_GRID = np.array(list(product((-0.5, 0, 0.5), repeat=3)))


class Predicate(NamedTuple):
    """A true statement about one object. `subject` and `anchors` index the `SceneObjects`."""

    name: str
    subject: int
    anchors: tuple[int, ...]
    remaining_distractors: frozenset[int]
    """The subject's distractors for which the predicate is not false."""


def find_predicates(objects: SceneObjects) -> list[Predicate]:
    """Return every true predicate whose subject and anchors are referable."""
    finders = (
        find_pairwise_predicates, find_distance_predicates, _find_between, _find_allocentric,
        _find_ordinals, _find_colors, _find_sizes, _find_positions,
    )  # fmt: skip
    return [predicate for finder in finders for predicate in finder(objects)]


def _emit_predicates(
    objects: SceneObjects,
    name: str,
    is_true: Bool[np.ndarray, "n"],
    is_false: Bool[np.ndarray, "n"] | None = None,
    anchors: tuple[int, ...] = (),
) -> Iterator[Predicate]:
    """Yield a predicate per subject in `is_true`. `is_false=None` excludes every distractor."""
    is_true = is_true & objects.is_referable
    for anchor in anchors:
        is_true &= objects.is_referable[anchor] & ~objects.distractor_mask[anchor]
        is_true[anchor] = False
    for subject in is_true.nonzero()[0].tolist():
        distractors = []
        if is_false is not None:
            distractors = (objects.distractor_mask[subject] & ~is_false).nonzero()[0].tolist()
        yield Predicate(name, subject, anchors, frozenset(distractors))


def _exceeds_distractors(
    objects: SceneObjects, values: Float[np.ndarray, "n *m"], margin: np.ndarray | float
) -> Bool[np.ndarray, "n *m"]:
    """Return whether a comparable object's value exceeds each distractor's by over `margin`."""
    distractor_max = np.array(
        [values[mask].max(axis=0, initial=-np.inf) for mask in objects.distractor_mask]
    )
    return ((values > distractor_max + margin).T & objects.is_comparable).T


def _compute_gap_upper_bound_m(objects: SceneObjects) -> Float[np.ndarray, "n n"]:
    """Return an upper bound on the gap between oriented boxes. The AABB gap is a lower bound."""
    boxes = objects.boxes
    points = boxes.center[:, None] + (_UNIT_BOX_GRID * boxes.size[:, None]) @ boxes.rotation.mT
    distance_m = boxes.compute_point_distances(points.reshape(-1, 3))
    gap_m = distance_m.reshape(len(boxes), len(boxes), -1).min(axis=2)
    return np.minimum(gap_m, gap_m.T)


def find_pairwise_predicates(objects: SceneObjects) -> Iterator[Predicate]:
    """Yield the proximity, support and vertical relations, each with one anchor."""
    aabbs = objects.room.aabbs
    a, b = aabbs[:, None], aabbs[None]
    min_gap_m, max_gap_m = compute_gap_m(a, b), _compute_gap_upper_bound_m(objects)
    on_score, above_score = relations.score_on(a, b), relations.score_above(a, b)
    bottom_m = a.min_corner[..., 2]
    clearance_m = bottom_m - b.max_corner[..., 2]
    footprint_m2 = aabbs.size[:, :2].prod(axis=1)
    bottom_centers = np.c_[aabbs.center[:, :2], aabbs.min_corner[:, 2]]
    has_contact = objects.boxes.compute_point_distances(bottom_centers).T < 0.06
    has_contact &= footprint_m2[:, None] < footprint_m2
    is_on_top = has_contact & (np.abs(clearance_m) < 0.06)
    is_on_inner_surface = has_contact & objects.has_head_noun(CONCAVE_NOUNS)
    is_on_inner_surface &= ~is_on_top.any(axis=1, keepdims=True)
    is_on_inner_surface &= bottom_m > b.min_corner[..., 2] + 0.25
    is_on = (on_score > 0.6) & (is_on_top | is_on_inner_surface)
    is_inside = relations.score_inside(a, b) > 0.9
    is_inside_base = is_inside & objects.has_head_noun(OPEN_BASE_NOUNS) & (bottom_m < 0.1)
    is_inside_base &= a.max_corner[..., 2] < b.max_corner[..., 2] - 0.1
    is_above = (above_score > 0.7) & (clearance_m > 0.1) & (max_gap_m < 1.5)
    is_separate = ~(is_on | is_on.T | is_inside | is_inside.T)
    overlaps_in_z = np.maximum(clearance_m, clearance_m.T) < -0.03
    truth_masks = {
        "next to": (is_separate & overlaps_in_z & (max_gap_m < 0.3), min_gap_m > 0.8),
        "near": (is_separate & (max_gap_m < 0.7), min_gap_m > 1.4),
        "far from": ((min_gap_m > 2.5) & objects.is_comparable[:, None], max_gap_m < 1.2),
        "on": (is_on, on_score < 0.15),
        "supporting": (is_on.T, on_score.T < 0.15),
        "above": (is_above, above_score < 0.15),
        "under": (is_above.T | is_inside_base, (above_score.T < 0.15) & ~is_inside),
    }
    for name, (is_true, is_false) in truth_masks.items():
        for anchor in is_true.any(axis=0).nonzero()[0].tolist():
            yield from _emit_predicates(
                objects, name, is_true[:, anchor], is_false[:, anchor], (anchor,)
            )


def find_distance_predicates(objects: SceneObjects) -> Iterator[Predicate]:
    """Yield the distance ranks that hold for both the surface and the center distance."""
    aabbs = objects.room.aabbs
    distance_m = relations.compute_distance_m(aabbs[:, None], aabbs[None])
    center_distance_m = np.linalg.norm(aabbs.center[:, None] - aabbs.center, axis=-1)
    margin_m = 0.25 + 0.08 * distance_m
    truth_masks = {
        name: _exceeds_distractors(objects, sign * distance_m, margin_m)
        & _exceeds_distractors(objects, sign * center_distance_m, 0.15)
        for name, sign in (("closest to", -1), ("farthest from", 1))
    }
    truth_masks["closest to"] &= distance_m < 3
    truth_masks["farthest from"] &= distance_m > 1
    is_second_closest = truth_masks["second closest to"] = np.zeros(distance_m.shape, bool)
    has_two_distractors = objects.distractor_mask.sum(axis=1) > 1
    for subject in np.flatnonzero(objects.is_countable & has_two_distractors):
        distractors = objects.distractor_mask[subject]
        is_nearer = distance_m[distractors] < distance_m[subject] - margin_m[subject]
        is_nearer &= center_distance_m[distractors] < center_distance_m[subject] - 0.15
        is_farther = distance_m[distractors] > distance_m[subject] + margin_m[subject]
        is_farther &= center_distance_m[distractors] > center_distance_m[subject] + 0.15
        is_second_closest[subject] = (is_nearer.sum(0) == 1) & (is_nearer | is_farther).all(0)
    for name, is_true in truth_masks.items():
        for anchor in is_true.any(axis=0).nonzero()[0].tolist():
            yield from _emit_predicates(objects, name, is_true[:, anchor], anchors=(anchor,))


def _find_between(objects: SceneObjects) -> Iterator[Predicate]:
    aabbs = objects.room.aabbs
    unique_indices = (objects.is_referable & ~objects.has_distractors).nonzero()[0]
    first_anchors, second_anchors = (
        unique_indices[indices] for indices in np.triu_indices(len(unique_indices), 1)
    )
    a, b, c = aabbs[:, None], aabbs[first_anchors], aabbs[second_anchors]
    scores = relations.score_between(a, b, c)
    is_true = scores > 0.5
    for anchor_aabbs in (b, c):
        overlap_m = compute_overlap_m(a, anchor_aabbs)
        is_true &= (overlap_m[..., 2] > 0) & (overlap_m[..., :2].min(axis=-1) < 0.05)
    for pair_index in np.flatnonzero(is_true.any(axis=0)):
        anchors = (int(first_anchors[pair_index]), int(second_anchors[pair_index]))
        is_false = scores[:, pair_index] < 0.1
        yield from _emit_predicates(objects, "between", is_true[:, pair_index], is_false, anchors)


def _compute_view_aabbs(objects: SceneObjects, heading: Float[np.ndarray, "2"]) -> AABB:
    """Return the AABBs in a frame with x along `heading` and y to its left."""
    R_view_room = yaw_to_matrix(-np.arctan2(heading[1], heading[0]))
    return AABB.from_boxes(objects.boxes.transform(make_transform(R_view_room, np.zeros(3))))


def _find_allocentric(objects: SceneObjects) -> Iterator[Predicate]:
    """Yield left, right, front and behind relations for a viewer who faces the anchor's front."""
    has_front = np.isfinite(objects.front_directions).all(axis=1)
    for anchor in (objects.is_referable & has_front).nonzero()[0]:
        aabbs_view = _compute_view_aabbs(objects, -objects.front_directions[anchor])
        anchor_view = aabbs_view[anchor]
        offsets = aabbs_view.center - anchor_view.center
        gaps_m = compute_axis_gaps_m(aabbs_view, anchor_view)
        for name, axis, sign in (
            ("left of", 1, 1), ("right of", 1, -1), ("behind", 0, 1), ("in front of", 0, -1),
        ):  # fmt: skip
            axial_m = sign * offsets[:, axis]
            is_true = relations.VIEW_DEPENDENT_SCORERS[name](aabbs_view, anchor_view)[:, 0] > 0.25
            is_true &= (axial_m > anchor_view.size[axis] / 2 + 0.05) & (gaps_m[:, axis] > -0.15)
            is_true &= (gaps_m[:, 1 - axis] < 0) & (gaps_m[:, 2] < 0.3)
            is_false = (axial_m < 0) | ((axis == 0) & (gaps_m[:, 1] > 0.3 + 0.5 * axial_m))
            yield from _emit_predicates(objects, name, is_true, is_false, (int(anchor),))


def _find_ordinals(objects: SceneObjects) -> Iterator[Predicate]:
    """Yield left-to-right ranks in a row of distractors with one front direction or one wall."""
    fronts = objects.front_directions
    for subject in (objects.is_countable & objects.is_referable).nonzero()[0].tolist():
        group_indices = [subject, *objects.distractor_mask[subject].nonzero()[0]]
        wall_gaps_m = objects.room.wall_gaps_m[group_indices].max(axis=0)
        if (fronts[group_indices] @ fronts[subject] > 0.9).all():
            heading = -fronts[subject]
        elif np.isnan(fronts[group_indices]).all() and (wall_gaps_m < 0.4).sum() == 1:
            heading = HEADINGS[wall_gaps_m.argmin()]
        else:
            continue
        xy_room = objects.boxes.center[group_indices, :2]
        lateral_m = xy_room @ [heading[1], -heading[0]]
        if np.ptp(xy_room @ heading) > 0.6 or np.diff(np.sort(lateral_m)).min() < 0.2:
            continue
        left_count, right_count = (lateral_m < lateral_m[0]).sum(), (lateral_m > lateral_m[0]).sum()
        names = ["middle"] * int(left_count == right_count)
        for side, predecessor_count, successor_count in (
            ("left", left_count, right_count), ("right", right_count, left_count),
        ):  # fmt: skip
            if predecessor_count == 0:
                names.append(f"{side}most")
            elif predecessor_count < 3 and successor_count > 0:
                names.append(f"{('second', 'third')[predecessor_count - 1]} from {side}")
        yield from (Predicate(name, subject, (), frozenset()) for name in names)


def _find_colors(objects: SceneObjects) -> Iterator[Predicate]:
    colors = np.asarray(objects.colors, float)
    is_uniform = ~objects.has_head_noun(MULTICOLORED_NOUNS)
    probabilities = attributes.compute_color_probabilities(colors)
    max_probability = probabilities.max(axis=1)
    is_unambiguous = is_uniform & (max_probability > 1.8 * np.sort(probabilities, axis=1)[:, -2])
    for name, probability in zip(attributes.COLOR_PROTOTYPES, probabilities.T, strict=True):
        is_true = is_unambiguous & (probability == max_probability)
        yield from _emit_predicates(objects, name, is_true, probability < 0.15 * max_probability)
    for name, sign in (("lightest", 1), ("darkest", -1)):
        is_true = _exceeds_distractors(objects, sign * attributes.compute_lightness(colors), 45)
        yield from _emit_predicates(objects, name, is_uniform & is_true)


def _find_sizes(objects: SceneObjects) -> Iterator[Predicate]:
    size_m = objects.boxes.size.clip(0.01)
    is_horizontal_axis = np.abs(objects.boxes.rotation[:, 2]) < 0.7
    log_length = np.log((size_m * is_horizontal_axis).max(axis=1))
    log_height = np.log(objects.room.aabbs.size[:, 2])
    for name, sign in (("largest", 1), ("smallest", -1)):
        is_true = _exceeds_distractors(objects, sign * attributes.compute_log_size(size_m), 0.4)
        is_true &= _exceeds_distractors(objects, sign * np.log(size_m).sum(1), 0.3)
        yield from _emit_predicates(objects, name, is_true)
    is_true = (log_height > log_length - 0.5) & _exceeds_distractors(objects, log_height, 0.25)
    yield from _emit_predicates(objects, "tallest", is_true)
    is_true = (log_length > log_height) & _exceeds_distractors(objects, log_length, 0.25)
    yield from _emit_predicates(objects, "longest", is_true)
    # "Shorter" can also refer to length, so the subject must not be longer than a distractor.
    is_true = _exceeds_distractors(objects, -log_height, 0.25)
    is_true &= _exceeds_distractors(objects, -log_length, -0.05)
    yield from _emit_predicates(objects, "shortest", is_true)


def _find_positions(objects: SceneObjects) -> Iterator[Predicate]:
    room, aabbs = objects.room, objects.room.aabbs
    corner_gap_m, wall_gap_m = attributes.compute_corner_gap_m(room), room.wall_gaps_m.min(axis=1)
    relative_offset = (np.abs(aabbs.center - room.bounds.center) / room.bounds.size)[:, :2].max(1)
    is_central = (relative_offset < 0.16) & (wall_gap_m > 0.6)
    is_wall_mounted = (wall_gap_m < 0.1) & (aabbs.min_corner[:, 2] > 0.2)
    is_at_wall = (wall_gap_m < 0.12) & ~is_wall_mounted
    yield from _emit_predicates(objects, "corner", corner_gap_m < 0.45, corner_gap_m > 1.1)
    yield from _emit_predicates(objects, "room center", is_central, relative_offset > 0.3)
    yield from _emit_predicates(objects, "at wall", is_at_wall, wall_gap_m > 0.6)
    for name, sign in (("highest", 1), ("lowest", -1)):
        is_true = _exceeds_distractors(objects, sign * aabbs.min_corner[:, 2], 0.3)
        is_true &= _exceeds_distractors(objects, sign * aabbs.max_corner[:, 2], 0.2)
        yield from _emit_predicates(objects, name, is_true)
