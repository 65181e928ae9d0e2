"""The boxes and walls that a query is scored against, and the heading priors derived from them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy.spatial import KDTree

from egoground.geometry.boxes import Boxes

HEADINGS = np.array([[1.0, 0.0], [0.0, 1.0], [-1.0, 0.0], [0.0, -1.0]])
"""The four horizontal unit vectors parallel to the walls: +x, +y, -x, -y."""
RIGHT_OF_HEADING = np.stack([HEADINGS[:, 1], -HEADINGS[:, 0]], axis=1)
_NEIGHBOR_COUNT = 16
_MAX_WALLS_PER_OBJECT = 64


@dataclass(frozen=True, eq=False)
class AABB:
    """Axis-aligned bounding boxes in the room frame: z up, walls along x and y."""

    min_corner: Float[np.ndarray, "*n 3"]
    max_corner: Float[np.ndarray, "*n 3"]

    @classmethod
    def from_boxes(cls, boxes_room: Boxes) -> "AABB":
        corners = boxes_room.compute_corners()
        return cls(corners.min(axis=1), corners.max(axis=1))

    def __getitem__(self, index: Any) -> "AABB":
        return AABB(self.min_corner[index], self.max_corner[index])

    @cached_property
    def center(self) -> Float[np.ndarray, "*n 3"]:
        return (self.min_corner + self.max_corner) / 2

    @cached_property
    def size(self) -> Float[np.ndarray, "*n 3"]:
        """Edge lengths, clipped to at least 1 cm."""
        return np.maximum(self.max_corner - self.min_corner, 0.01)


def compute_overlap_m(a: AABB, b: AABB) -> Float[np.ndarray, "*n 3"]:
    """Return the overlap of `a` and `b` along each axis, negative where they are disjoint."""
    return np.minimum(a.max_corner, b.max_corner) - np.maximum(a.min_corner, b.min_corner)


def compute_axis_gaps_m(a: AABB, b: AABB) -> Float[np.ndarray, "*n 3"]:
    """Return the separation of `a` and `b` along each axis, negative where they overlap."""
    return np.maximum(a.min_corner - b.max_corner, b.min_corner - a.max_corner)


def compute_gap_m(a: AABB, b: AABB) -> Float[np.ndarray, "*n"]:
    """Return the minimum distance between `a` and `b`, which is 0 if they intersect."""
    return np.linalg.norm(compute_axis_gaps_m(a, b).clip(0), axis=-1)


def find_neighbors(
    points: Float[np.ndarray, "n d"], reference_points: Float[np.ndarray, "m d"], count: int
) -> Int[np.ndarray, "#n k"]:
    """Return the `count` nearest `reference_points` per point, or all in one row if too few."""
    if len(reference_points) <= count:
        return np.arange(len(reference_points))[None]
    return KDTree(reference_points).query(points, count)[1].reshape(len(points), count)


@dataclass(frozen=True, eq=False)
class RoomGeometry:
    """The object boxes, wall boxes and bounds of a scene, in the room frame."""

    boxes: Boxes
    colors: Float[np.ndarray, "objects 3"]
    """Mean RGB in [0, 255], or NaN if unknown."""
    walls: Boxes
    bounds: AABB
    instance_threshold: float = 0.5
    """Fraction of the best noun score above which an object counts in "all the chairs"."""

    @cached_property
    def aabbs(self) -> AABB:
        return AABB.from_boxes(self.boxes)

    @cached_property
    def balanced_colors(self) -> Float[np.ndarray, "objects 3"]:
        """`colors` after a partial gray-world white balance, from the mean object color."""
        known_colors = self.colors[~np.isnan(self.colors).any(axis=1)]
        illuminant = known_colors.mean(axis=0) if len(known_colors) else 0
        return self.colors * (115 / (illuminant + 1)) ** 0.25

    @cached_property
    def wall_gaps_m(self) -> Float[np.ndarray, "objects 4"]:
        """The distance from each object's AABB to the first wall or bound along each heading."""
        aabbs, walls, bounds = self.aabbs, AABB.from_boxes(self.walls), self.bounds
        walls = walls[find_neighbors(aabbs.center, walls.center, _MAX_WALLS_PER_OBJECT)]
        gaps_m = []
        for heading in HEADINGS:
            axis, lateral_axis = (0, 1) if heading[0] else (1, 0)
            sign = heading[axis]
            center_m = sign * aabbs.center[:, axis]
            bound_m = max(sign * bounds.min_corner[axis], sign * bounds.max_corner[axis])
            wall_offset_m = sign * walls.center[..., axis] - center_m[:, None]
            is_hit = (walls.size[..., axis] < walls.size[..., lateral_axis]) & (
                wall_offset_m > -0.1
            )
            is_hit &= (
                np.abs(walls.center[..., lateral_axis] - aabbs.center[:, lateral_axis, None])
                < walls.size[..., lateral_axis] / 2
            )
            # An object embedded in a wall hits it in both directions. Keep the outward one.
            is_hit &= (wall_offset_m > 0.1) | (center_m > sign * bounds.center[axis])[:, None]
            hit_distance_m = np.where(is_hit, wall_offset_m, np.inf).min(axis=1, initial=np.inf)
            gaps_m.append(np.minimum(hit_distance_m, bound_m - center_m) - aabbs.size[:, axis] / 2)
        return np.stack(gaps_m, axis=1).clip(0)

    @cached_property
    def furniture_direction(self) -> Float[np.ndarray, "objects 4"]:
        """The weighted mean direction to nearby furniture, projected on each heading: [-1, 1]."""
        aabbs = self.aabbs
        size_m = aabbs.size
        is_furniture = (size_m[:, :2].min(axis=1) > 0.3) & (size_m[:, :2].prod(axis=1) < 12)
        (furniture_indices,) = (is_furniture & (size_m[:, 2] < 2.2)).nonzero()
        if not len(furniture_indices):
            return np.zeros((len(size_m), 4))
        furniture_centers = aabbs.center[furniture_indices]
        neighbor_indices = furniture_indices[
            find_neighbors(aabbs.center, furniture_centers, _NEIGHBOR_COUNT)
        ]
        objects, neighbors = aabbs[:, None], aabbs[neighbor_indices]
        gap_m = compute_gap_m(objects, neighbors)
        weights = np.exp(-gap_m / 0.5) * neighbors.size.prod(axis=-1).clip(max=1)
        weights *= neighbor_indices != np.arange(len(size_m))[:, None]
        offsets = (neighbors.center - objects.center)[..., :2]
        directions = offsets / (np.linalg.norm(offsets, axis=-1, keepdims=True) + 0.1)
        direction_sum = (directions * weights[..., None]).sum(axis=1)
        return direction_sum / (weights.sum(axis=1)[:, None] + 0.5) @ HEADINGS.T

    @cached_property
    def front_logits(self) -> Float[np.ndarray, "objects 4"]:
        """Logits of each object's front direction: toward furniture and away from walls."""
        return 5 * self.furniture_direction - 2 * np.exp(-self.wall_gaps_m / 0.4)

    @cached_property
    def heading_logits(self) -> Float[np.ndarray, "objects 4"]:
        """Logits of the heading of a viewer who faces each object.

        The prior assumes that an object's back is at a wall and its long side faces free space.
        """
        size_m = self.aabbs.size
        log_aspect = np.log(size_m[:, [1, 0, 1, 0]] / size_m[:, [0, 1, 0, 1]]).clip(-1.2, 1.2)
        offsets = self.aabbs.center[:, :2] - self.bounds.center[:2]
        return (
            2 * np.exp(-self.wall_gaps_m / 0.5)
            + 1.5 * self.furniture_direction
            + 0.5 * log_aspect
            + 2.2 * offsets @ HEADINGS.T / (np.linalg.norm(offsets, axis=1, keepdims=True) + 0.5)
        )
