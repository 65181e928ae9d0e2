"""Colored point clouds of a scene and of its objects, shared by all visualizations."""

from dataclasses import replace

import numpy as np
from jaxtyping import Float, Int

from egoground.geometry.boxes import Boxes
from egoground.geometry.cameras import unproject_depth
from egoground.geometry.transforms import transform_points
from egoground.grounders.base import Scene
from egoground.rgbd.point_cloud import PointCloud, fuse_views
from egoground.rgbd.scan import View
from egoground.rgbd.visibility import select_best_views
from egoground.utils.cache.code_fingerprint import compute_code_fingerprint
from egoground.utils.cache.keys import compute_digest
from egoground.utils.cache.store import NO_CACHE, DiskCache

VOXEL_SIZE_M = 0.02
MAX_POINTS = 600_000
"""A browser with software rendering stays interactive at this point count."""
MIN_CLIP_HEIGHT_M = 1.9
"""Points above this height would occlude the furniture in a top-down view."""
OBJECT_VOXEL_SIZE_M = 0.005
OBJECT_VIEW_COUNT = 12


def fuse_scene_cloud(scene: Scene, cache: DiskCache = NO_CACHE) -> PointCloud:
    """Fuse the views of `scene` into at most `MAX_POINTS` shuffled points in the room frame.

    The cloud of an object list is empty.
    """
    views = scene.views_room
    if not views:
        return PointCloud(*np.empty((3, 0, 3)))

    def fuse_uncached() -> PointCloud:
        cloud = fuse_views(views, VOXEL_SIZE_M, samples_per_row=240)
        indices = np.random.default_rng(0).permutation(len(cloud.points))[:MAX_POINTS]
        return _select_points(cloud, indices)

    if cache.directory is None:
        return fuse_uncached()
    view_fields = (value for view in views for value in vars(view).values())
    key = compute_digest(compute_code_fingerprint(__name__, cache=cache), *view_fields)
    return cache.get_or_compute("cloud", key, fuse_uncached)


def compute_clip_height_m(cloud: PointCloud) -> float:
    """Return a height that clips the ceiling but, even without a floor, at most half of `cloud`."""
    if not len(cloud.points):
        return MIN_CLIP_HEIGHT_M
    return max(MIN_CLIP_HEIGHT_M, float(np.median(cloud.points[:, 2])))


def compute_bounds_room(scene: Scene, cloud: PointCloud) -> Float[np.ndarray, "2 3"]:
    """Return the min and max corner of `cloud` and the scene's outline boxes, without outliers."""
    corners = scene.get_outline_boxes_room().compute_corners().reshape(-1, 3)
    return np.percentile(np.vstack([cloud.points, corners]), [0.2, 99.8], axis=0)


def fuse_object_cloud(scene: Scene, boxes_room: Boxes) -> PointCloud:
    """Fuse the surface inside `boxes_room` at full depth resolution, excluding the floor."""
    masked_views = [
        _mask_depth_to_box(view, boxes_room[index])
        for index in range(len(boxes_room))
        for view in select_best_views(scene.views_room, boxes_room[index], OBJECT_VIEW_COUNT)
    ]
    if not any(view.depth_m.any() for view in masked_views):
        return PointCloud(*np.empty((3, 0, 3)))
    return fuse_views(masked_views, OBJECT_VOXEL_SIZE_M, samples_per_row=1000)


def _mask_depth_to_box(view: View, box_room: Boxes) -> View:
    points_room = transform_points(view.T_world_cam, unproject_depth(view.K_depth, view.depth_m))
    distances_m = box_room.compute_point_distances(points_room.reshape(-1, 3))
    mask = distances_m.reshape(view.depth_m.shape) == 0
    if box_room.compute_corners()[..., 2].max() > 0.15:  # a lower box may be a rug
        mask &= np.abs(points_room[..., 2]) > 0.03
    return replace(view, depth_m=view.depth_m * mask)


def _select_points(cloud: PointCloud, indices: Int[np.ndarray, "n"]) -> PointCloud:
    return PointCloud(*(array[indices].astype(np.float32) for array in vars(cloud).values()))
