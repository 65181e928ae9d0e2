"""Simulated RGB-D scan of a furnished room, with per-object visibility."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float
from numpy.random import Generator

from egoground.rgbd.scan import View
from egoground.synth.camera import Camera
from egoground.synth.furnishing import FurnishedRoom
from egoground.synth.render import Renderer, RenderQuality
from egoground.synth.sensor import SensorModel
from egoground.synth.trajectory import sample_trajectory

_QUALITY = RenderQuality(light_ray_count=2, denoise_passes=2, light_stride=4)
_MIN_PIXEL_FRACTION = 0.0012
"""Minimum fraction of one view's pixels on a visible object: 15 x 15 at 512 x 384."""
_MIN_AREA_FRACTION = 0.2
"""Minimum area observed in one view, as a fraction of a mid-sized face of the object's box."""


@dataclass(frozen=True, eq=False)
class SimulatedScan:
    views: list[View]
    visible: Bool[np.ndarray, "items"]
    mean_colors: Float[np.ndarray, "items 3"]
    """Mean sRGB of each item over all views, or NaN if it covers no pixel."""


def simulate_scan(
    furnished_room: FurnishedRoom, view_count: int, color_size: tuple[int, int], rng: Generator
) -> SimulatedScan:
    """Render `view_count` views. `color_size` is an even (width, height); depth is half of it."""
    camera = Camera(
        color_size, (color_size[0] // 2, color_size[1] // 2), fov_deg=rng.uniform(55, 70)
    )
    K_color, K_depth = (
        camera.compute_intrinsics(camera.color_size),
        camera.compute_intrinsics(camera.depth_size),
    )
    renderer, sensor = (
        Renderer(furnished_room.room, camera, _QUALITY),
        SensorModel.sample_parameters(rng),
    )
    item_count = len(furnished_room.room.items)
    views, view_sums = [], []
    for view_index, pose in enumerate(sample_trajectory(furnished_room, renderer, view_count, rng)):
        buffers = renderer.render_buffers(pose, rng)
        rgb, depth_m = sensor.simulate_color(buffers, rng), sensor.simulate_depth(buffers, rng)
        views.append(
            View(str(view_index), rgb, depth_m, K_color, K_depth, sensor.perturb_pose(pose, rng))
        )
        bin_indices = buffers.item_indices[::2, ::2].ravel() + 1
        area_m2 = (buffers.depth_m[::2, ::2] / K_depth[0, 0]) ** 2
        weight_maps = None, depth_m > 0, area_m2, *np.moveaxis(rgb[::2, ::2], 2, 0)
        view_sums.append(
            [
                np.bincount(
                    bin_indices, weights if weights is None else weights.ravel(), item_count + 1
                )[1:]
                for weights in weight_maps
            ]
        )
    pixel_counts, valid_depth_counts, area_m2, *channel_sums = np.moveaxis(
        np.array(view_sums), 1, 0
    )

    _, median_extents, max_extents = np.sort(furnished_room.room.boxes.size, axis=1).T
    min_extents = furnished_room.room.boxes.size.min(axis=1)
    has_min_pixels = valid_depth_counts >= _MIN_PIXEL_FRACTION * views[0].depth_m.size
    has_min_area = area_m2 >= _MIN_AREA_FRACTION * np.minimum(
        max_extents * np.sqrt(median_extents * min_extents), 1
    )
    total_pixel_counts = pixel_counts.sum(axis=0)
    mean_colors = (
        np.sum(channel_sums, axis=1).T
        / np.where(total_pixel_counts > 0, total_pixel_counts, np.nan)[:, None]
    )
    return SimulatedScan(views, (has_min_pixels & has_min_area).any(axis=0), mean_colors)
