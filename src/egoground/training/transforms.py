"""Geometric augmentation: random flip, yaw rotation, scaling and translation, in that order."""

import numpy as np
from jaxtyping import Float

from egoground.geometry.boxes import Boxes
from egoground.geometry.rotations import yaw_to_matrix
from egoground.geometry.transforms import make_transform, transform_points
from egoground.training.recipe import AugmentationConfig


def sample_random_transform(
    config: AugmentationConfig, rng: np.random.Generator
) -> Float[np.ndarray, "4 4"]:
    """Return `A_new_room`, a similarity transform from the room frame to the augmented frame."""
    reflection = np.diag([*(rng.choice([-1, 1], 2) if config.flip else (1, 1)), 1])
    yaw_deg = rng.uniform(-1, 1) * config.turn_deg
    yaw_deg += 90 * rng.integers(4) if config.quarter_turns else 0
    rotation = yaw_to_matrix(np.radians(np.array(yaw_deg)))
    scale = 1 + rng.uniform(-1, 1) * config.scale
    return make_transform(scale * rotation @ reflection, rng.normal(0, config.shift_m, 3))


def transform_box_params(
    box_params: Float[np.ndarray, "n 9"], A_new_room: Float[np.ndarray, "4 4"]
) -> Float[np.ndarray, "n 9"]:
    """Apply the similarity transform `A_new_room`, which may reflect, to 9-DoF boxes."""
    boxes = Boxes.from_nine(box_params)
    determinant = np.linalg.det(A_new_room)
    scale = abs(determinant) ** (1 / 3)
    # A reflection makes the box axes left-handed. Negating one axis gives the same cuboid.
    rotation = A_new_room[:3, :3] / scale @ boxes.rotation * [np.sign(determinant), 1, 1]
    return Boxes(transform_points(A_new_room, boxes.center), boxes.size * scale, rotation).to_9dof()
