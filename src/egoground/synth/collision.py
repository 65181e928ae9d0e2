"""Collision and support queries for object placement, in the room frame."""

from dataclasses import dataclass, field
from functools import cached_property

import numba
import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from egoground.geometry.transforms import make_transform, transform_points
from egoground.synth.mesh import Mesh

_CONTACT_TOLERANCE_M = 0.001


@dataclass(frozen=True, eq=False)
class UprightBox:
    """A gravity-aligned box that faces its local -y axis."""

    base_center: Float[np.ndarray, "3"]
    size: Float[np.ndarray, "3"]
    yaw: float

    @cached_property
    def R_room_box(self) -> Float[np.ndarray, "3 3"]:
        cos, sin = np.cos(self.yaw), np.sin(self.yaw)
        return np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])

    @cached_property
    def T_room_box(self) -> Float[np.ndarray, "4 4"]:
        return make_transform(self.R_room_box, self.base_center)

    def make_relative_box(
        self, offset: ArrayLike, size: ArrayLike, relative_yaw: float = 0
    ) -> "UprightBox":
        """Return a box of `size` whose base center is at `offset` in this box's frame."""
        return UprightBox(
            self.base_center + self.R_room_box @ offset, np.asarray(size), self.yaw + relative_yaw
        )

    def compute_footprint(self, scale: float = 1) -> Float[np.ndarray, "5 3"]:
        """Return the four base corners, scaled by `scale`, followed by the base center."""
        signs = np.array([[-1, -1, 0], [-1, 1, 0], [1, 1, 0], [1, -1, 0], [0, 0, 0]])
        return transform_points(self.T_room_box, signs * self.size * scale / 2)


@dataclass(eq=False)
class UprightBoxSet:
    box_params: Float[np.ndarray, "n 7"] = field(default_factory=lambda: np.empty((0, 7)))
    """Base center (3), size (3) and yaw of each box."""

    def add_box(self, box: UprightBox) -> None:
        self.box_params = np.vstack([self.box_params, [*box.base_center, *box.size, box.yaw]])

    def compute_overlap_mask(self, box: UprightBox) -> Bool[np.ndarray, "n"]:
        """Return which boxes overlap `box` by more than `_CONTACT_TOLERANCE_M`."""
        return _compute_overlap_mask(
            self.box_params, np.array([*box.base_center, *box.size, box.yaw])
        )


def intersects_mesh(mesh_room: Mesh, box: UprightBox) -> bool:
    """Return whether a triangle intersects `box`. Oblique triangles may give false positives."""
    return _intersects_triangles(
        mesh_room.triangles, box.base_center, box.R_room_box, box.size / 2 - _CONTACT_TOLERANCE_M
    )


@numba.njit(cache=True)
def compute_support_heights(
    triangles: Float[np.ndarray, "t 3 3"], points: np.ndarray
) -> np.ndarray:
    """Return the z of the highest of `triangles` below each of `points`, or -1 if there is none."""
    heights = np.full(len(points), -1.0)
    for t in range(len(triangles)):
        x, y, z = triangles[t, 0, 0], triangles[t, 0, 1], triangles[t, 0, 2]
        ux, uy, uz = triangles[t, 1, 0] - x, triangles[t, 1, 1] - y, triangles[t, 1, 2] - z
        vx, vy, vz = triangles[t, 2, 0] - x, triangles[t, 2, 1] - y, triangles[t, 2, 2] - z
        determinant = ux * vy - uy * vx
        if abs(determinant) < 1e-12:
            continue
        for p in range(len(points)):
            u = ((points[p, 0] - x) * vy - (points[p, 1] - y) * vx) / determinant
            v = ((points[p, 1] - y) * ux - (points[p, 0] - x) * uy) / determinant
            if min(u, v, 1 - u - v) > -1e-9 and heights[p] < z + u * uz + v * vz <= points[p, 2]:
                heights[p] = z + u * uz + v * vz
    return heights


@numba.njit(cache=True)
def _compute_overlap_mask(box_params: np.ndarray, query: np.ndarray) -> np.ndarray:
    """Run the separating axis test between `query` and each box of `box_params`."""
    overlap_mask = np.zeros(len(box_params), np.bool_)
    for index in range(len(box_params)):
        candidate = box_params[index]
        max_separation = max(
            candidate[2] - query[2] - query[5], query[2] - candidate[2] - candidate[5]
        )
        for axis_angle in (query[6], query[6] + np.pi / 2, candidate[6], candidate[6] + np.pi / 2):
            separation = abs(
                (candidate[0] - query[0]) * np.cos(axis_angle)
                + (candidate[1] - query[1]) * np.sin(axis_angle)
            )
            for params in (query, candidate):
                separation -= (
                    abs(params[3] * np.cos(axis_angle - params[6]))
                    + abs(params[4] * np.sin(axis_angle - params[6]))
                ) / 2
            max_separation = max(max_separation, separation)
        overlap_mask[index] = max_separation < -_CONTACT_TOLERANCE_M
    return overlap_mask


@numba.njit(cache=True)
def _intersects_triangles(
    triangles: np.ndarray, base_center: np.ndarray, R_room_box: np.ndarray, half_size: np.ndarray
) -> bool:
    for t in range(len(triangles)):
        for axis in (2, 0, 1):
            min_projection, max_projection = np.inf, -np.inf
            for corner in range(3):
                projection = -half_size[2] - _CONTACT_TOLERANCE_M if axis == 2 else 0.0
                for k in range(3):
                    projection += (triangles[t, corner, k] - base_center[k]) * R_room_box[k, axis]
                min_projection = min(min_projection, projection)
                max_projection = max(max_projection, projection)
            if min_projection >= half_size[axis] or max_projection <= -half_size[axis]:
                break
        else:
            return True
    return False
