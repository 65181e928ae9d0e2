"""Oriented 3D bounding boxes with nine degrees of freedom."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from array_api_compat import array_namespace, device
from jaxtyping import Float
from numpy.typing import ArrayLike

from egoground.errors import InputError
from egoground.geometry.rotations import Array, euler_to_matrix, matrix_to_euler
from egoground.geometry.transforms import transform_points

CORNER_SIGNS = [
    [-1, -1, -1], [-1, -1, 1], [-1, 1, 1], [-1, 1, -1],
    [1, -1, -1], [1, -1, 1], [1, 1, 1], [1, 1, -1],
]  # fmt: skip
"""The sign of each corner along the box's axes, in EmbodiedScan's corner order."""

BOX_EDGES = [
    (0, 1), (1, 2), (2, 3), (3, 0), (4, 5), (5, 6), (6, 7), (7, 4), (0, 4), (1, 5), (2, 6), (3, 7),
]  # fmt: skip
"""The corner indices of the twelve edges."""


def compute_box_corners(center: Array, size: Array, rotation: Array) -> Array:
    """Return the (..., 8, 3) corners, for NumPy arrays and (differentiably) for tensors."""
    signs = array_namespace(size).asarray(CORNER_SIGNS, dtype=size.dtype, device=device(size))
    return center[..., None, :] + (signs * size[..., None, :] / 2) @ rotation.mT


@dataclass(frozen=True, eq=False, repr=False)
class Boxes:
    """A batch of n oriented 3D boxes in one coordinate frame, in meters.

    The frame is not stored: by convention the variable name states it, as in `boxes_world`.
    `len(boxes)` is n, and indexing returns another `Boxes`.

    >>> boxes = Boxes.from_nine([[0, 0, 0.5, 2, 1, 1, 0, 0, 0]])
    >>> boxes
    Boxes(count=1)
    >>> boxes.volume
    array([2.])
    """

    center: Float[np.ndarray, "n 3"]
    """The geometric center of each box."""
    size: Float[np.ndarray, "n 3"]
    """Full edge lengths along the box's axes."""
    rotation: Float[np.ndarray, "n 3 3"]
    """Box-to-frame rotation matrices: the columns are the box's axes."""

    @classmethod
    def from_nine(cls, nine: ArrayLike) -> Self:
        """Build boxes from EmbodiedScan's (n, 9) parameters: center, size, Z-X-Y Euler angles."""
        box_params = np.asarray(nine, dtype=float)
        if box_params.size and box_params.shape[-1:] != (9,):
            raise InputError(f"Boxes must have shape (n, 9). Got {box_params.shape}.")
        box_params = box_params.reshape(-1, 9)
        return cls(box_params[:, :3], box_params[:, 3:6], euler_to_matrix(box_params[:, 6:]))

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        """Concatenate `batches`, which must be in one frame. An empty list gives zero boxes."""
        batches = batches or [cls.from_nine(np.empty((0, 9)))]
        return cls(
            np.concatenate([boxes.center for boxes in batches]),
            np.concatenate([boxes.size for boxes in batches]),
            np.concatenate([boxes.rotation for boxes in batches]),
        )

    def to_9dof(self) -> Float[np.ndarray, "n 9"]:
        """Return center, size and Z-X-Y Euler angles, which `from_nine` and `box_iou` accept."""
        return np.hstack([self.center, self.size, matrix_to_euler(self.rotation)])

    def __len__(self) -> int:
        return len(self.center)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(count={len(self)})"

    def __getitem__(self, index: Any) -> Self:
        """Select boxes by NumPy indexing. An integer `index` gives a batch of one box."""
        indices = np.atleast_1d(np.arange(len(self))[index])
        return type(self)(self.center[indices], self.size[indices], self.rotation[indices])

    @property
    def volume(self) -> Float[np.ndarray, "n"]:
        """The volume of each box, in m³."""
        return self.size.prod(axis=1)

    def compute_corners(self) -> Float[np.ndarray, "n 8 3"]:
        """Return the eight corners of each box, in EmbodiedScan's order."""
        return compute_box_corners(self.center, self.size, self.rotation)

    def transform(self, T_new_old: Float[np.ndarray, "4 4"]) -> Self:
        """Return the boxes in another frame, given the rigid transform `T_new_old`."""
        rotation = T_new_old[:3, :3] @ self.rotation
        return type(self)(transform_points(T_new_old, self.center), self.size, rotation)

    def compute_point_distances(self, points: Float[np.ndarray, "m 3"]) -> Float[np.ndarray, "n m"]:
        """Return the distance in meters from each box to each of `points`; 0 inside the box."""
        points_box = (points - self.center[:, None]) @ self.rotation
        axis_distances = (np.abs(points_box) - self.size[:, None] / 2).clip(0)
        return np.linalg.norm(axis_distances, axis=-1)
