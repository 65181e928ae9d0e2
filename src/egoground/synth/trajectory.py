"""Camera trajectory of a simulated handheld scan."""

import numpy as np
from jaxtyping import Float
from numpy.random import Generator

from egoground.synth.camera import look_at
from egoground.synth.collision import UprightBox
from egoground.synth.furnishing import FurnishedRoom
from egoground.synth.render import Pose, Renderer

_PREVIEW_SIZE = (28, 21)
_CANDIDATES_PER_VIEW = 4
_MIN_DEPTH_M = 0.55


def sample_trajectory(
    furnished_room: FurnishedRoom, renderer: Renderer, view_count: int, rng: Generator
) -> list[Pose]:
    """Sample `view_count` poses that cover the room's objects, ordered as a continuous path."""
    positions_xy = _sample_free_positions(furnished_room, rng)
    boxes = furnished_room.room.boxes
    mean_height_m = rng.uniform(1.25, 1.55)
    poses, pixel_fractions = [], []
    target_order = rng.permutation(len(boxes))
    for candidate_index in range(max(_CANDIDATES_PER_VIEW * view_count, 12)):
        item_index = target_order[candidate_index % len(target_order)]
        target = boxes.center[item_index] + rng.normal(0, 0.2, 3)
        distances_m = np.linalg.norm(positions_xy - target[:2], axis=1)
        preferred_distance_m = rng.uniform(0.9, 2.9) + 0.45 * boxes.size[item_index].max()
        position_index = np.argmin(
            np.abs(distances_m - preferred_distance_m) + rng.uniform(0, 0.6, len(distances_m))
        )
        eye = np.append(
            positions_xy[position_index], np.clip(rng.normal(mean_height_m, 0.1), 1.1, 1.7)
        )
        pitch = np.arctan2(target[2] - eye[2], distances_m[position_index]) - rng.uniform(0, 0.27)
        target[2] = eye[2] + distances_m[position_index] * np.tan(np.clip(pitch, -0.9, 0.1))
        poses.append(look_at(eye, target, roll_deg=rng.normal(0, 3)))
        item_indices, depth_m = renderer.render_items_and_depth(poses[-1], _PREVIEW_SIZE)
        item_fractions = (
            np.bincount(item_indices.ravel() + 1, minlength=len(boxes) + 1)[1:] / item_indices.size
        )
        pixel_fractions.append(item_fractions * ((depth_m < _MIN_DEPTH_M).mean() < 0.15))
    return _order_poses(
        [poses[index] for index in _select_covering_views(np.array(pixel_fractions), view_count)]
    )


def _sample_free_positions(
    furnished_room: FurnishedRoom, rng: Generator
) -> Float[np.ndarray, "n 2"]:
    """Sample positions with clearance for a person or, if under 12 have it, for the camera only."""
    positions_xy = rng.uniform(-1, 1, (150, 2)) * (furnished_room.size[:2] / 2 - 0.3)
    for z, width in ((0.3, 0.35), (1.0, 0.2)):
        clearance_boxes = (
            UprightBox(np.append(position_xy, z), np.array([width, width, 1.8 - z]), 0)
            for position_xy in positions_xy
        )
        is_free = [
            not furnished_room.obstacles.compute_overlap_mask(box).any() for box in clearance_boxes
        ]
        if sum(is_free) >= 12:
            return positions_xy[is_free]
    return positions_xy


def _select_covering_views(
    pixel_fractions: Float[np.ndarray, "views items"], view_count: int
) -> list[int]:
    """Greedily select `view_count` view indices, favoring the items with the least coverage."""
    utilities = np.sqrt(pixel_fractions.clip(0, 0.08))
    coverage = np.zeros(pixel_fractions.shape[1])
    selected_indices: list[int] = []
    for _ in range(view_count):
        gains = (utilities * np.exp(-5 * coverage)).sum(axis=1)
        gains[selected_indices] = -1
        selected_indices.append(int(gains.argmax()))
        coverage += utilities[selected_indices[-1]]
    return selected_indices


def _order_poses(poses: list[Pose]) -> list[Pose]:
    """Order `poses` by greedy nearest neighbor on position and viewing direction."""
    ordered_poses = [poses.pop()]
    while poses:
        costs = [np.linalg.norm((pose - ordered_poses[-1])[:3, 2:] * (2, 1)) for pose in poses]
        ordered_poses.append(poses.pop(int(np.argmin(costs))))
    return ordered_poses
