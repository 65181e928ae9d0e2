"""Random pose proposals for an object of a given size, relative to the room or to a parent object.

Each sampler returns one `UprightBox` in the room frame. The caller checks it for collisions.
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float
from numpy.random import Generator

from egoground.synth.collision import UprightBox

BoxSize = Float[np.ndarray, "3"]
PoseSampler = Callable[[Generator, UprightBox, BoxSize], UprightBox]

_BASEBOARD_DEPTH_M = 0.015


def sample_pose_by_wall(
    rng: Generator, room: UprightBox, size: BoxSize, gap_m: float, z: float = 0
) -> UprightBox:
    """Sample a pose at height `z` whose back face is `gap_m` from a random wall.

    A `gap_m` above the baseboard depth marks a floor-standing object, which is biased to corners.
    """
    wall_index = rng.integers(4)
    wall_length, room_depth = room.size[:2] if wall_index % 2 == 0 else room.size[1::-1]
    normalized_x = np.clip(
        rng.uniform(-1, 1) * (1.3 if gap_m > _BASEBOARD_DEPTH_M else 0.97), -1, 1
    )
    x = normalized_x * ((wall_length - size[0]) / 2 - 0.03)
    y = (room_depth - size[1]) / 2 - gap_m
    wall_frame = UprightBox(room.base_center, size, wall_index * np.pi / 2)
    return wall_frame.make_relative_box((x, y, z), size)


def sample_pose_against_wall(rng: Generator, room: UprightBox, size: BoxSize) -> UprightBox:
    yaw_noise = rng.normal(0, 0.07) if rng.random() < 0.15 else 0
    gap_m = _BASEBOARD_DEPTH_M + 0.001 + rng.exponential(0.025) + abs(yaw_noise) * size[0] / 2
    return sample_pose_by_wall(rng, room, size, gap_m).make_relative_box((0, 0, 0), size, yaw_noise)


def sample_pose_in_center(rng: Generator, room: UprightBox, size: BoxSize) -> UprightBox:
    yaw_noise = rng.normal(0, 0.3 if rng.random() < 0.25 else 0.02)
    offset = rng.uniform(-0.5, 0.5, 2) * (room.size[:2] - 1.9).clip(0.3)
    return room.make_relative_box((*offset, 0), size, rng.integers(4) * np.pi / 2 + yaw_noise)


def sample_pose_on_floor(rng: Generator, room: UprightBox, size: BoxSize) -> UprightBox:
    gap_m = 0.04 + rng.exponential(0.1 if rng.random() < 0.6 else 0.8)
    box = sample_pose_by_wall(rng, room, size, gap_m)
    return box.make_relative_box((0, 0, 0), size, rng.normal(0, 0.1 if rng.random() < 0.5 else 0.9))


def sample_pose_on_ceiling(rng: Generator, room: UprightBox, size: BoxSize) -> UprightBox:
    box = sample_pose_in_center(rng, room, size)
    return box.make_relative_box((0, 0, room.size[2] - size[2] - 0.001), size)


def _align_back_faces(parent: UprightBox, size: BoxSize, x: float, z: float = 0) -> UprightBox:
    return parent.make_relative_box((x, (parent.size[1] - size[1]) / 2, z), size)


def sample_pose_beside(rng: Generator, parent: UprightBox, size: BoxSize) -> UprightBox:
    x = (parent.size[0] + size[0]) / 2 + 0.003 + rng.exponential(0.04)
    return _align_back_faces(parent, size, rng.choice([-1, 1]) * x, -parent.base_center[2])


def sample_pose_in_front(rng: Generator, parent: UprightBox, size: BoxSize) -> UprightBox:
    y = -(parent.size[1] + size[1]) / 2 - rng.uniform(0.25, 0.6)
    return parent.make_relative_box((rng.normal(0, 0.15), y, 0), size, rng.normal(0, 0.05))


def sample_pose_along_front(rng: Generator, parent: UprightBox, size: BoxSize) -> UprightBox:
    x = rng.choice([-1, 1]) * (parent.size[0] - size[0]) / 2
    y = -(parent.size[1] + size[1]) / 2
    return parent.make_relative_box((x, y, rng.uniform(0.05, 0.15)), size)


def sample_pose_stacked(rng: Generator, parent: UprightBox, size: BoxSize) -> UprightBox:
    return _align_back_faces(parent, size, 0, parent.size[2])


def sample_pose_under(rng: Generator, parent: UprightBox, size: BoxSize) -> UprightBox:
    x, y = rng.uniform(-0.5, 0.5, 2) * (parent.size - size)[:2]
    return parent.make_relative_box((x, y, 0), size, rng.normal(0, 0.05))


def sample_pose_facing(rng: Generator, parent: UprightBox, size: BoxSize) -> UprightBox:
    """Sample a seat pose that faces the front of `parent`, partly under it or up to 0.6 m away."""
    gap_m = rng.uniform(-0.22, 0.1) + (rng.random() < 0.25) * rng.uniform(0.1, 0.5)
    x = rng.uniform(-0.5, 0.5) * max(parent.size[0] - size[0], 0)
    yaw = np.pi + rng.normal(0, 0.08 + max(gap_m, 0) * 1.6)
    return parent.make_relative_box((x, -(parent.size[1] + size[1]) / 2 - gap_m, 0), size, yaw)


def sample_pose_around(rng: Generator, parent: UprightBox, size: BoxSize) -> UprightBox:
    """Sample a seat pose at one of the evenly spaced slots on a random side of `parent`."""
    side_index = rng.integers(4)
    side_length, table_depth = parent.size[:2] if side_index % 2 == 0 else parent.size[1::-1]
    slot_count = max(int(side_length / (size[0] + 0.14)), 1)
    x = (rng.integers(slot_count) - (slot_count - 1) / 2) * side_length / slot_count
    slot_size = size[0] + 0.08, table_depth, 0
    side_frame = parent.make_relative_box((0, 0, 0), slot_size, side_index * np.pi / 2)
    return sample_pose_facing(rng, side_frame.make_relative_box((x, 0, 0), side_frame.size), size)


def _sample_pose_above(
    rng: Generator, parent: UprightBox, size: BoxSize, y_range: tuple[float, float], yaw_std: float
) -> UprightBox:
    """Sample a pose 1 cm above `parent`. In `y_range`, -1 is the front edge and 1 the back edge."""
    max_offset = (parent.size - size).clip(0) / 2
    x, y = rng.uniform(-1, 1) * max_offset[0], rng.uniform(*y_range) * max_offset[1]
    return parent.make_relative_box((x, y, parent.size[2] + 0.01), size, rng.normal(0, yaw_std))


def sample_pose_on_top(rng: Generator, parent: UprightBox, size: BoxSize) -> UprightBox:
    return _sample_pose_above(rng, parent, size, (-1, 1), 0.08 if rng.random() < 0.5 else 0.7)


def sample_pose_on_back(rng: Generator, parent: UprightBox, size: BoxSize) -> UprightBox:
    return _sample_pose_above(rng, parent, size, (0.55, 0.98), 0.12)


def sample_pose_on_front(rng: Generator, parent: UprightBox, size: BoxSize) -> UprightBox:
    return _sample_pose_above(rng, parent, size, (-0.9, -0.2), 0.12)


POSE_SAMPLERS: dict[str, PoseSampler] = {
    "wall": sample_pose_against_wall,
    "center": sample_pose_in_center,
    "floor": sample_pose_on_floor,
    "ceiling": sample_pose_on_ceiling,
    "beside": sample_pose_beside,
    "in_front": sample_pose_in_front,
    "along_front": sample_pose_along_front,
    "stacked": sample_pose_stacked,
    "under": sample_pose_under,
    "facing": sample_pose_facing,
    "around": sample_pose_around,
}
"""Samplers that return the final pose, by placement name."""

SUPPORTED_POSE_SAMPLERS: dict[str, PoseSampler] = {
    "on": sample_pose_on_top,
    "on_back": sample_pose_on_back,
    "on_front": sample_pose_on_front,
}
"""Samplers whose pose must still be lowered onto the parent's surface, by placement name."""
