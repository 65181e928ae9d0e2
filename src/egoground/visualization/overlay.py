"""Wireframe overlays of 3D boxes on color images."""

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageDraw, ImageOps

from egoground.geometry.boxes import BOX_EDGES, Boxes
from egoground.geometry.cameras import project_points
from egoground.geometry.transforms import transform_points
from egoground.rgbd.scan import View
from egoground.rgbd.visibility import select_best_views
from egoground.visualization.drawing import BoxAnnotation, draw_label

NEAR_PLANE_M = 0.05


def draw_view(
    view: View, annotations: list[BoxAnnotation], size_px: tuple[int, int]
) -> Image.Image:
    """Resize `view.rgb` to fit `size_px`, and draw the `annotations` that are visible in it."""
    image = ImageOps.contain(Image.fromarray(view.rgb), size_px)
    draw = ImageDraw.Draw(image)
    for annotation in annotations:
        if not select_best_views([view], annotation.box, 1):
            continue
        edges_px = project_box_edges(view, annotation.box) * image.size - 0.5
        for edge_px in edges_px:
            draw.line(edge_px.ravel().tolist(), annotation.color, width=max(2, size_px[0] // 170))
        if len(edges_px):
            corners_px = edges_px.reshape(-1, 2).clip(0, image.size)
            top_left_px = corners_px[(corners_px @ [0.3, 1]).argmin()]
            draw_label(draw, top_left_px, annotation, size_px[0] // 28)
    return image


def project_box_edges(view: View, box: Boxes) -> Float[np.ndarray, "edges 2 2"]:
    """Clip the edges of `box` to the near plane, and project them to normalized image space."""
    corners_cam = transform_points(np.linalg.inv(view.T_world_cam), box.compute_corners()[0])
    edges_cam = [
        _clip_to_near_plane(edge_cam)
        for edge_cam in corners_cam[BOX_EDGES, :]
        if edge_cam[:, 2].max() > NEAR_PLANE_M
    ]
    edges_px = project_points(view.K_color, np.reshape(edges_cam, (-1, 2, 3)))
    return (edges_px + 0.5) / view.rgb.shape[1::-1]


def _clip_to_near_plane(edge_cam: Float[np.ndarray, "2 3"]) -> Float[np.ndarray, "2 3"]:
    start, end = edge_cam[np.argsort(edge_cam[:, 2])]
    if start[2] < NEAR_PLANE_M:
        start = start + (end - start) * (NEAR_PLANE_M - start[2]) / (end[2] - start[2])
    return np.stack([start, end])
