"""The viewer's heading, as a distribution over the four wall-aligned `HEADINGS`."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int
from scipy.special import softmax

from egoground.language.spatial.room import HEADINGS, RIGHT_OF_HEADING, RoomGeometry

Indices = Int[np.ndarray, "n"]


@dataclass(frozen=True, eq=False)
class Viewpoint:
    """The viewer in `room`. Without a position or heading, `room.heading_logits` is the prior."""

    room: RoomGeometry
    position_room: Float[np.ndarray, "3"] | None = None
    explicit_heading: Float[np.ndarray, "4"] | None = None
    """Heading probabilities from a "facing ..." clause."""

    def estimate_object_headings(
        self, indices: Int[np.ndarray, "*n"], context_indices: Int[np.ndarray, "*#n"] | None = None
    ) -> Float[np.ndarray, "*n 4"]:
        """Return the heading probabilities of a viewer who faces each object in `indices`.

        Without `position_room`, the objects at `context_indices` are assumed to be in view too.
        """
        if self.position_room is not None:
            direction = self.room.aabbs.center[indices, :2] - self.position_room[:2]
            direction /= np.linalg.norm(direction, axis=-1, keepdims=True) + 0.1
            return softmax(6 * direction @ HEADINGS.T, axis=-1)
        logits = self.room.heading_logits
        if context_indices is None:
            return _compute_heading_probabilities(logits[indices])
        return _compute_heading_probabilities(0.7 * logits[indices] + 0.3 * logits[context_indices])

    def estimate_group_heading(
        self, indices: Indices, weights: Float[np.ndarray, "n"]
    ) -> Float[np.ndarray, "4"]:
        """Return the heading probabilities of a viewer who faces the weighted set `indices`."""
        if self.explicit_heading is not None:
            return self.explicit_heading
        weights = weights**2 / (weights**2).sum()
        if self.position_room is not None:
            return weights @ self.estimate_object_headings(indices)
        # Viewers prefer the heading in which the objects have the largest lateral extent.
        lateral_m = self.room.aabbs.center[indices, :2] @ RIGHT_OF_HEADING.T
        lateral_std_m = np.sqrt(weights @ (lateral_m - weights @ lateral_m) ** 2) + 0.1
        logits = weights @ self.room.heading_logits[indices] + np.log(lateral_std_m)
        return _compute_heading_probabilities(logits)


def _compute_heading_probabilities(logits: Float[np.ndarray, "*n 4"]) -> Float[np.ndarray, "*n 4"]:
    """Softmax with 5% on the opposite heading, since some speakers use the object's frame."""
    probabilities = softmax(logits, axis=-1)
    return 0.95 * probabilities + 0.05 * np.roll(probabilities, 2, axis=-1)
