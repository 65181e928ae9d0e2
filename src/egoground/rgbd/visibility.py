"""Ranking of views by the visibility of a box."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from egoground.geometry.boxes import Boxes
from egoground.geometry.cameras import project_points
from egoground.geometry.transforms import transform_points
from egoground.rgbd.scan import View

_UNIT_BOX_SAMPLES = np.array(list(product((-0.4, -0.13, 0.13, 0.4), repeat=3)))


def select_best_views(views: Sequence[View], box: Boxes, count: int) -> list[View]:
    """Return up to `count` views in which the single `box` is visible, best first.

    The score increases with apparent size and decreases with occlusion and truncation.
    """
    if not views or not len(box):
        return []
    samples_world = box.center + (_UNIT_BOX_SAMPLES * box.size) @ box.rotation[0].T
    T_world_cams = np.stack([view.T_world_cam for view in views])
    samples_cam = transform_points(np.linalg.inv(T_world_cams), samples_world)
    pixels = project_points(np.stack([view.K_depth for view in views]), samples_cam).round()
    sizes = np.array([view.depth_m.shape[::-1] for view in views])[:, None]
    in_frustum = ((pixels >= 0) & (pixels < sizes)).all(axis=-1) & (samples_cam[..., 2] > 0.05)

    # Ray parameter of the measured surface: 0 at the camera, 1 at the sample.
    ray_t = np.zeros(in_frustum.shape)
    for index in np.flatnonzero(in_frustum.any(axis=1)).tolist():
        mask = in_frustum[index]
        x, y = pixels[index, mask].astype(int).T
        ray_t[index, mask] = views[index].depth_m[y, x] / samples_cam[index, mask, 2]
    origins = T_world_cams[:, None, :3, 3]
    hits_world = origins + (samples_world - origins) * ray_t[..., None]
    hit_distances_m = box.compute_point_distances(hits_world.reshape(-1, 3)).reshape(ray_t.shape)
    is_on_box = (hit_distances_m < 0.03) & (ray_t > 0)

    camera_distances_m = np.linalg.norm(origins[:, 0] - box.center, axis=1).clip(0.1)
    apparent_size = np.linalg.norm(box.size) / camera_distances_m
    scores = is_on_box.mean(axis=1) * in_frustum.mean(axis=1) ** 2 * np.minimum(apparent_size, 0.6)
    return [views[index] for index in np.argsort(-scores)[:count] if scores[index] > 0]
