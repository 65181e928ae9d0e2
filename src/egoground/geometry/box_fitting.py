"""Oriented bounding box fitting for the points of one object."""

import numpy as np
from jaxtyping import Float

from egoground.geometry.boxes import Boxes
from egoground.geometry.rotations import yaw_to_matrix

_CANDIDATE_YAWS = np.radians(np.r_[0:45:3, -45:0:3])
_CANDIDATE_ROTATIONS = yaw_to_matrix(_CANDIDATE_YAWS)


def fit_upright_box(points_room: Float[np.ndarray, "n 3"], margin_m: float = 0.0) -> Boxes:
    """Fit the z-aligned box of minimum footprint area, ignoring outliers, and add `margin_m`.

    The yaw is 0, parallel to the walls, unless another yaw reduces the area by more than 10%.
    """
    subsample = points_room[:: max(1, len(points_room) // 600)]
    outlier_count = len(subsample) // 100
    sorted_xy = np.sort(_CANDIDATE_ROTATIONS.mT[:, :2] @ subsample.T, axis=-1)
    areas = (sorted_xy[..., -1 - outlier_count] - sorted_xy[..., outlier_count] + 0.05).prod(axis=1)
    R_room_box = _CANDIDATE_ROTATIONS[areas.argmin() if areas.min() < 0.9 * areas[0] else 0]
    sorted_xyz = np.sort(points_room @ R_room_box, axis=0)
    outlier_count = len(points_room) // 200
    min_corner, max_corner = sorted_xyz[outlier_count], sorted_xyz[-1 - outlier_count]
    center = R_room_box @ (min_corner + max_corner) / 2
    return Boxes(center[None], (max_corner - min_corner + 2 * margin_m)[None], R_room_box[None])
