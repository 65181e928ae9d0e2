"""Extraction of the floor, walls and ceiling from planar superpoints, without the detector."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float

from egoground.geometry.box_fitting import fit_upright_box
from egoground.geometry.boxes import Boxes
from egoground.grounders.open_vocab.superpoints import VOXEL_M, Superpoints
from egoground.rgbd.point_cloud import compute_group_means

MIN_PLANE_M2 = 0.8


@dataclass(frozen=True, eq=False)
class RoomStructure:
    names: tuple[str, ...]
    """Per box: "floor", "ceiling" or "wall"."""
    boxes: Boxes
    colors: Float[np.ndarray, "n 3"]


def find_room_structure(
    superpoints: Superpoints, is_furniture: Bool[np.ndarray, "superpoints"]
) -> RoomStructure:
    """Fit a box to the floor, the ceiling and each wall, skipping planes of mostly furniture."""
    _, plane_index = np.unique(superpoints.plane_id, return_inverse=True)
    features = np.c_[superpoints.normal[:, 2], superpoints.center[:, 2], is_furniture]
    plane_means = compute_group_means(features, plane_index, superpoints.area)
    normal_z, height_m, furniture_fraction = plane_means.T
    area_m2 = np.bincount(plane_index, superpoints.area) * VOXEL_M**2
    is_structure = (area_m2 > MIN_PLANE_M2) & (furniture_fraction < 0.5)
    is_ceiling = is_structure & (normal_z < -0.9) & (height_m > 1.9)
    wall_indices = np.flatnonzero(is_structure & (np.abs(normal_z) < 0.2))

    masks = [("floor", superpoints.is_floor), ("ceiling", is_ceiling[plane_index])]
    masks += [("wall", plane_index == wall_index) for wall_index in wall_indices]
    masks = [(name, mask) for name, mask in masks if mask.any()]
    point_indices = [superpoints.get_point_indices(np.flatnonzero(mask)) for _, mask in masks]
    cloud = superpoints.cloud
    return RoomStructure(
        tuple(name for name, _ in masks),
        Boxes.concatenate([fit_upright_box(cloud.points[indices]) for indices in point_indices]),
        np.reshape([cloud.colors[indices].mean(axis=0) for indices in point_indices], (-1, 3)),
    )
