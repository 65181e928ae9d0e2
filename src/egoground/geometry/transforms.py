"""Rigid transforms as 4x4 matrices."""

import numpy as np
from jaxtyping import Float

from egoground.geometry.rotations import Array


def make_transform(
    R_a_b: Float[np.ndarray, "*n 3 3"], origin_b_in_a: Float[np.ndarray, "*n 3"]
) -> Float[np.ndarray, "*n 4 4"]:
    """Build T_a_b from the rotation `R_a_b` and the translation `origin_b_in_a`."""
    T_a_b = np.zeros((*R_a_b.shape[:-2], 4, 4))
    T_a_b[..., :3, :3], T_a_b[..., :3, 3], T_a_b[..., 3, 3] = R_a_b, origin_b_in_a, 1
    return T_a_b


def transform_points(T_a_b: Array, points_b: Array) -> Array:
    """Apply the (..., 4, 4) transforms `T_a_b` to the (..., n, 3) points `points_b`."""
    return points_b @ T_a_b[..., :3, :3].mT + T_a_b[..., None, :3, 3]


def normalize_vectors(vectors: Float[np.ndarray, "*n d"]) -> Float[np.ndarray, "*n d"]:
    """Scale `vectors` to unit length. A zero vector stays zero."""
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)
