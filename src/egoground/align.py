"""Estimation of the room frame, in which all grounders operate, from decoded views."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from egoground.errors import InputError
from egoground.geometry.cameras import unproject_depth
from egoground.geometry.room_frame import estimate_normals, estimate_room_frame
from egoground.geometry.transforms import transform_points
from egoground.rgbd.scan import View


def align_views(views: Sequence[View]) -> Float[np.ndarray, "4 4"]:
    """Return `T_room_world`: Z-up, floor at z=0, walls along x and y, origin at the room center."""
    points_world, normals_world = [], []
    for view in views:
        stride = max(1, max(view.depth_m.shape) // 64)
        points_cam = unproject_depth(view.K_depth, view.depth_m, stride)
        normals_cam = estimate_normals(points_cam)
        has_normal = normals_cam.any(axis=-1)
        points_world.append(transform_points(view.T_world_cam, points_cam[has_normal]))
        normals_world.append(normals_cam[has_normal] @ view.T_world_cam[:3, :3].T)
    if sum(map(len, points_world)) < 50:
        raise InputError(
            f"No valid depth: the depth images (such as frame {views[0].name}) contain no surface. "
            "Expected 16-bit depth, with 0 only at invalid pixels."
        )
    T_world_cams = np.stack([view.T_world_cam for view in views])
    up_world = next(
        (view.T_world_cam[:3, :3] @ view.up_cam for view in views if view.up_cam is not None), None
    )
    return estimate_room_frame(
        np.vstack(points_world), np.vstack(normals_world), T_world_cams, up_world
    )
