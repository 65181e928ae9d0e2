"""Scores of unary attributes: color, size, shape and position in the room."""

import numpy as np
from jaxtyping import Float
from scipy.special import expit

from egoground.language.query import Attribute
from egoground.language.spatial.relations import compute_distance_m
from egoground.language.spatial.room import HEADINGS, RIGHT_OF_HEADING, RoomGeometry, find_neighbors
from egoground.language.spatial.viewpoint import Indices, Viewpoint

POSITIONAL_ATTRIBUTES = {
    "left", "right", "back", "front", "middle", "end", "outermost", "highest", "lowest",
}  # fmt: skip

# Two RGB prototypes per name: the mean over an object under indoor lighting, which has low
# saturation, and the color of a clean, well-lit surface.
COLOR_PROTOTYPES = {
    "black": [(40, 38, 38), (20, 20, 20)],
    "white": [(180, 172, 158), (225, 225, 225)],
    "grey": [(105, 101, 96), (135, 135, 137)],
    "brown": [(100, 73, 52), (130, 80, 42)],
    "beige": [(150, 128, 96), (215, 190, 150)],
    "red": [(135, 55, 50), (190, 35, 35)],
    "orange": [(175, 100, 42), (230, 130, 35)],
    "yellow": [(170, 145, 70), (225, 200, 70)],
    "green": [(80, 105, 70), (140, 195, 130)],
    "teal": [(60, 110, 110), (70, 175, 175)],
    "blue": [(70, 85, 115), (110, 150, 215)],
    "purple": [(95, 70, 110), (150, 100, 190)],
    "pink": [(185, 125, 130), (235, 160, 185)],
}
_RGB_TO_OPPONENT = np.array([[0.3, 0.55, 0.15], [1, -1, 0], [0.5, 0.5, -1]]).T
MAX_DISTRACTORS = 48
"""The most objects that one object is compared with, which keeps the cost linear."""


def score_rank(
    values: Float[np.ndarray, "n *m"],
    distractor_weights: Float[np.ndarray, "n"],
    temperature: float,
    rank: int = 1,
) -> Float[np.ndarray, "n *m"]:
    """Return the probability that each of `values` is the `rank`-th highest along axis 0.

    Pairs are compared by a sigmoid with `temperature` and weighted by `distractor_weights`. Only
    the `MAX_DISTRACTORS` highest values compete, those with a weight above 0.1 first.
    """
    column_shape = (-1, *[1] * (values.ndim - 1))
    priority = values + 1e6 * (distractor_weights > 0.1).reshape(column_shape)
    distractors = np.argsort(-priority, axis=0)[:MAX_DISTRACTORS]
    distractor_values = np.take_along_axis(values, distractors, axis=0)
    outrank_probability = expit((distractor_values - values[:, None]) / temperature)
    outrank_probability *= distractor_weights[distractors]
    outrank_probability *= distractors != np.arange(len(values)).reshape(column_shape)[:, None]
    if rank == 1:
        return (1 - 0.98 * outrank_probability).prod(axis=1)
    return _score_rank_match(outrank_probability.sum(axis=1), rank)


def _score_rank_match(predecessor_count: np.ndarray, rank: int) -> np.ndarray:
    return np.exp(-3 * (predecessor_count - rank + 1) ** 2)


def _score_rank_in_row(
    lateral_m: Float[np.ndarray, "n 4"],
    depth_m: Float[np.ndarray, "n 4"],
    distractor_weights: Float[np.ndarray, "n"],
    rank: int,
) -> Float[np.ndarray, "n 4"]:
    """Score the `rank` of `lateral_m` per heading, among the distractors at a similar `depth_m`."""
    count, headings = len(depth_m), np.arange(4)
    # An object's row is within a window around it in the order of depth.
    order, window_size = np.lexsort((lateral_m, depth_m), axis=0), min(count, MAX_DISTRACTORS)
    starts = (order.argsort(axis=0) - window_size // 2).clip(0, count - window_size)
    others = order[starts[:, None] + np.arange(window_size)[:, None], headings]
    pair_weights = np.exp(-(((depth_m[:, None] - depth_m[others, headings]) / 0.35) ** 2))
    pair_weights *= distractor_weights[others] * (others != np.arange(count)[:, None, None])
    precedes = expit((lateral_m[others, headings] - lateral_m[:, None]) / 0.1)
    predecessor_count = (pair_weights * precedes).sum(axis=1)
    return _score_rank_match(predecessor_count, rank) * pair_weights.sum(axis=1).clip(max=1)


def score_attribute(
    attribute: Attribute,
    viewpoint: Viewpoint,
    indices: Indices,
    distractor_weights: Float[np.ndarray, "n"],
) -> Float[np.ndarray, "n"]:
    """Return the likelihood of `attribute` for each object in `indices`, from 0 to about 1.

    `distractor_weights` is the probability that each object is in the comparison set.
    """
    room, name = viewpoint.room, attribute.name
    aabbs, size_m = room.aabbs[indices], room.boxes.size[indices]
    length_m, width_m = size_m[:, :2].max(axis=1) + 0.02, size_m[:, :2].min(axis=1) + 0.02
    xy_room = aabbs.center[:, :2]

    def score_highest(values: np.ndarray, temperature: float) -> np.ndarray:
        return score_rank(values, distractor_weights, temperature, attribute.rank)

    def score_room_center() -> np.ndarray:
        return score_highest(-np.linalg.norm(xy_room - room.bounds.center[:2], axis=1), 0.3)

    match name:
        case "largest" | "smallest":
            return score_highest(compute_log_size(size_m) * (1 if name == "largest" else -1), 0.4)
        case "tallest":
            return score_highest(np.log(size_m[:, 2] + 0.02), 0.2)
        case "shortest":
            return score_highest(-np.log(np.maximum(size_m[:, 2], 0.02)) - np.log(length_m), 0.4)
        case "longest":
            return score_highest(np.log(length_m), 0.2)
        case "narrowest":
            return score_highest(-np.log(length_m), 0.2)
        case "square" | "oblong":
            _, median_edge_m, max_edge_m = np.sort(size_m + 0.02, axis=1).T
            is_thin = width_m < 0.25 * length_m
            aspect_ratio = np.maximum(width_m / length_m, median_edge_m / max_edge_m * is_thin)
            squareness = expit((aspect_ratio - 0.72) / 0.08)
            return squareness if name == "square" else 1 - squareness
        case "highest":
            return score_highest(aabbs.center[:, 2], 0.08)
        case "lowest":
            return score_highest(-aabbs.center[:, 2], 0.08)
        case "left" | "right":
            lateral_m = (1 if name == "right" else -1) * xy_room @ RIGHT_OF_HEADING.T
            group_heading = viewpoint.estimate_group_heading(indices, distractor_weights)
            global_scores = score_highest(lateral_m, 0.1) @ group_heading
            row_scores = _score_rank_in_row(
                lateral_m, xy_room @ HEADINGS.T, distractor_weights, attribute.rank
            )
            if viewpoint.explicit_heading is not None:
                return (global_scores + row_scores @ viewpoint.explicit_heading) / 2
            object_headings = viewpoint.estimate_object_headings(indices)
            return (global_scores + 2.5 * (row_scores * object_headings).sum(axis=1)) / 3.5
        case "back" | "front":
            depth_m = (1 if name == "back" else -1) * xy_room @ HEADINGS.T
            group_heading = viewpoint.estimate_group_heading(indices, distractor_weights)
            return score_highest(depth_m, 0.2) @ group_heading
        case "outermost":  # north is unknown, so average over 8 compass directions
            directions = np.r_[HEADINGS, 0.7 * (HEADINGS + RIGHT_OF_HEADING)]
            return score_highest(xy_room @ directions.T, 0.2).mean(1)
        case "corner":
            return 1 / (1 + (compute_corner_gap_m(room)[indices] / 0.6) ** 2)
        case "room center":
            return score_room_center()
        case "end":
            return expit((_compute_asymmetry(aabbs.center, distractor_weights) - 0.65) / 0.15)
        case "middle":
            asymmetry = _compute_asymmetry(aabbs.center, distractor_weights)
            return expit((0.65 - asymmetry) / 0.15) + 0.15 * score_room_center()
        case "alone":
            others = find_neighbors(aabbs.center, aabbs.center, MAX_DISTRACTORS)
            proximity = np.exp(-compute_distance_m(aabbs[:, None], aabbs[others]) / 0.6)
            proximity *= distractor_weights[others] * (others != np.arange(len(indices))[:, None])
            return score_highest(-np.log(proximity.sum(axis=1) + 1e-3), 0.4)

    is_known = ~np.isnan(room.colors[indices]).any(axis=1)
    known_indices = indices[is_known]
    if name in ("dark", "light"):
        lightness = compute_lightness(room.colors[known_indices]) * (1 if name == "light" else -1)
        known_scores = score_rank(lightness, distractor_weights[is_known], 15, attribute.rank)
    else:
        probabilities = compute_color_probabilities(room.balanced_colors[known_indices])
        known_scores = probabilities[:, list(COLOR_PROTOTYPES).index(name)]
    # An object without a color ranks below one of that color, and above one of another.
    scores = np.full(len(indices), 1 / len(COLOR_PROTOTYPES))
    scores[is_known] = known_scores
    return scores


def _compute_asymmetry(
    centers: Float[np.ndarray, "n 3"], distractor_weights: Float[np.ndarray, "n"]
) -> Float[np.ndarray, "n"]:
    """Return the norm of the mean direction to the distractors: 0 amid them, 1 at a row's end."""
    others = find_neighbors(centers, centers, MAX_DISTRACTORS)
    offsets = centers[:, None] - centers[others]
    distance_m = np.linalg.norm(offsets, axis=-1, keepdims=True)
    weights = distractor_weights[others, None] / (1 + distance_m) ** 1.5 * (distance_m > 0)
    resultant = np.linalg.norm((offsets / (distance_m + 1e-6) * weights).sum(axis=1), axis=-1)
    return (resultant + 0.05) / (weights.sum(axis=(1, 2)) + 0.05)


def compute_log_size(size_m: Float[np.ndarray, "n 3"]) -> Float[np.ndarray, "n"]:
    """Return the apparent log size. The diagonal term keeps it informative for flat objects."""
    return np.log(np.linalg.norm(size_m, axis=1) + 0.02) + np.log(size_m + 0.1).sum(axis=1) / 3


def compute_corner_gap_m(room: RoomGeometry) -> Float[np.ndarray, "objects"]:
    """Return the Manhattan distance from each object's AABB to the nearest corner of the walls."""
    return room.wall_gaps_m[:, ::2].min(axis=1) + room.wall_gaps_m[:, 1::2].min(axis=1)


def compute_lightness(rgb: Float[np.ndarray, "n 3"]) -> Float[np.ndarray, "n"]:
    return rgb @ _RGB_TO_OPPONENT[:, 0]


def compute_color_probabilities(rgb: Float[np.ndarray, "n 3"]) -> Float[np.ndarray, "n colors"]:
    """Return a distribution over the names in `COLOR_PROTOTYPES` for each `rgb` in [0, 255]."""
    similarity = np.exp(-_compute_color_distances(rgb) / 14)
    return similarity / similarity.sum(axis=1, keepdims=True)


def compute_color_excess(rgb: Float[np.ndarray, "n 3"], name: str) -> Float[np.ndarray, "n"]:
    """Return how much farther each `rgb` is from the color `name` than from its nearest color."""
    distances = _compute_color_distances(rgb)
    return distances[:, list(COLOR_PROTOTYPES).index(name)] - distances.min(axis=1)


def _compute_color_distances(rgb: Float[np.ndarray, "n 3"]) -> Float[np.ndarray, "n colors"]:
    prototypes = _to_perceptual_space(np.array(list(COLOR_PROTOTYPES.values())).reshape(-1, 3))
    distances = np.linalg.norm(_to_perceptual_space(rgb)[:, None] - prototypes, axis=-1)
    return distances.reshape(len(rgb), len(COLOR_PROTOTYPES), 2).min(axis=2)


def _to_perceptual_space(rgb: np.ndarray) -> np.ndarray:
    """Return lightness and two chroma axes. Chroma is divided by lightness to discount shading."""
    opponent = rgb @ _RGB_TO_OPPONENT
    lightness = opponent[:, :1]
    return np.hstack([0.4 * lightness, opponent[:, 1:] * 160 / (lightness + 60)])
