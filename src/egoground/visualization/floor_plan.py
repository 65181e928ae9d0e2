"""Orthographic top-down images of a scene."""

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageDraw
from scipy import ndimage

from egoground.geometry.boxes import BOX_EDGES, Boxes
from egoground.grounders.base import Scene
from egoground.rgbd.point_cloud import PointCloud
from egoground.visualization.drawing import (
    BACKGROUND_COLOR,
    OUTLINE_COLOR,
    TEXT_COLOR,
    BoxAnnotation,
    Color,
    draw_label,
)
from egoground.visualization.fonts import load_default_font
from egoground.visualization.point_cloud import (
    VOXEL_SIZE_M,
    compute_bounds_room,
    compute_clip_height_m,
)


class FloorPlan:
    """A square top-down image with a 1 m scale bar, rasterized once and annotated per answer."""

    def __init__(self, scene: Scene, cloud: PointCloud, size_px: int) -> None:
        min_xy, max_xy = compute_bounds_room(scene, cloud)[:, :2]
        self.size_px, self.center_xy = size_px, (min_xy + max_xy) / 2
        self.pixels_per_m = size_px / (1.1 * (max_xy - min_xy).max() + 0.3)

        self.background = Image.new("RGB", (size_px, size_px), BACKGROUND_COLOR)
        if len(cloud.points):
            mask = cloud.points[:, 2] <= compute_clip_height_m(cloud)
            self.background = self._rasterize_points(cloud.points[mask], cloud.colors[mask])
        draw = ImageDraw.Draw(self.background)
        self._draw_boxes(draw, scene.get_outline_boxes_room(), OUTLINE_COLOR, 2)
        left, bottom = size_px // 30, size_px - size_px // 30
        draw.line((left, bottom, left + self.pixels_per_m, bottom), TEXT_COLOR, size_px // 250)
        font = load_default_font(size_px // 45)
        draw.text((left, bottom - size_px // 100), "1 m", TEXT_COLOR, font, anchor="ls")

    def draw_annotations(self, annotations: list[BoxAnnotation]) -> Image.Image:
        """Return a copy of the floor plan with `annotations`, which are in the room frame."""
        image = self.background.copy()
        draw = ImageDraw.Draw(image)
        for annotation in annotations:
            self._draw_boxes(draw, annotation.box, annotation.color, self.size_px // 200)
        for annotation in annotations:
            corners_px = self._project_to_pixels(annotation.box.compute_corners()[0])
            top_left_px = corners_px[(corners_px @ [0.3, 1]).argmin()]
            draw_label(draw, top_left_px, annotation, self.size_px // 42)
        return image

    def _project_to_pixels(
        self, points_room: Float[np.ndarray, "*n 3"]
    ) -> Float[np.ndarray, "*n 2"]:
        offsets_m = (points_room[..., :2] - self.center_xy) * [1, -1]
        return self.size_px / 2 + offsets_m * self.pixels_per_m

    def _rasterize_points(
        self, points_room: Float[np.ndarray, "n 3"], colors: Float[np.ndarray, "n 3"]
    ) -> Image.Image:
        grid_size = int(np.clip(self.size_px / self.pixels_per_m / VOXEL_SIZE_M, 8, self.size_px))
        z_order = np.argsort(points_room[:, 2])  # the highest point of a cell is written last
        points_px = self._project_to_pixels(points_room[z_order])
        cells = np.floor(points_px * grid_size / self.size_px).astype(int)
        in_bounds = ((cells >= 0) & (cells < grid_size)).all(axis=1)
        x, y = cells[in_bounds].T
        rgb = np.zeros((grid_size, grid_size, 3), np.uint8)
        is_empty = np.ones((grid_size, grid_size), bool)
        rgb[y, x], is_empty[y, x] = colors[z_order][in_bounds], False
        # Nearest-neighbor inpainting closes the one-cell holes of sparsely sampled surfaces.
        distances, nearest_cells = ndimage.distance_transform_edt(is_empty, return_indices=True)
        rgb = rgb[tuple(nearest_cells)]
        rgb[distances > 1.5] = BACKGROUND_COLOR
        return Image.fromarray(rgb).resize((self.size_px, self.size_px), Image.Resampling.BICUBIC)

    def _draw_boxes(
        self, draw: ImageDraw.ImageDraw, boxes_room: Boxes, color: Color, line_width_px: int
    ) -> None:
        corners_px = self._project_to_pixels(boxes_room.compute_corners())
        for edge_px in corners_px[:, BOX_EDGES].reshape(-1, 4):
            draw.line(edge_px.tolist(), color, line_width_px)
