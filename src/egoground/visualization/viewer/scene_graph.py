"""The viewer's 3D scene graph. All geometry is in the room frame."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import viser
from jaxtyping import Float, Shaped
from viser.transforms import SO3

from egoground.geometry.boxes import BOX_EDGES, Boxes
from egoground.grounders.base import Scene
from egoground.rgbd.point_cloud import PointCloud
from egoground.rgbd.scan import View
from egoground.visualization.drawing import OUTLINE_COLOR, BoxAnnotation, Color
from egoground.visualization.point_cloud import (
    VOXEL_SIZE_M,
    compute_bounds_room,
    compute_clip_height_m,
)

FRUSTUM_COLOR, HIGHLIGHTED_FRUSTUM_COLOR = (110, 113, 120), (200, 60, 220)


@dataclass(frozen=True, eq=False)
class PointLayer:
    points_room: Float[np.ndarray, "n 3"]
    colors: Shaped[np.ndarray, "n 3"]
    point_size_m: float = VOXEL_SIZE_M


class SceneGraph:
    """The viser nodes of one scene: point layers, camera frustums and box annotations."""

    def __init__(self, server: viser.ViserServer, scene: Scene, cloud: PointCloud) -> None:
        self.server, self.cloud = server, cloud
        self.min_corner, self.max_corner = compute_bounds_room(scene, cloud)
        self.clip_height_m = compute_clip_height_m(cloud)
        self.layer_handles: list[Any] = []
        self.annotation_handles: list[Any] = []

        server.scene.reset()
        server.scene.configure_environment_map(None)
        if len(outline_boxes := scene.get_outline_boxes_room()):
            self._add_wireframe("/outlines", outline_boxes, OUTLINE_COLOR, 1)
        self.frustum_group = server.scene.add_frame("/cameras", show_axes=False)
        self.frustums = {
            view: self._add_frustum(index, view) for index, view in enumerate(scene.views_room)
        }

        center = (self.min_corner + self.max_corner) / 2
        distance_m = 0.65 * np.linalg.norm(self.max_corner - self.min_corner) + 0.5
        server.initial_camera.look_at = (*center[:2], self.min_corner[2])
        server.initial_camera.position = center + distance_m * np.array([-0.2, -0.55, 0.95])

    def set_layers(self, *layers: PointLayer) -> None:
        """Replace the displayed points by `layers`, clipped at `clip_height_m`."""
        remove_handles(self.layer_handles)
        for index, layer in enumerate(layers):
            mask = layer.points_room[:, 2] <= self.clip_height_m
            if mask.any():
                self.layer_handles.append(
                    self.server.scene.add_point_cloud(
                        f"/points {index}",
                        layer.points_room[mask].astype(np.float32),
                        layer.colors[mask].astype(np.uint8),
                        point_size=layer.point_size_m,
                        point_shape="square" if layer.point_size_m <= VOXEL_SIZE_M else "circle",
                        precision="float32",
                        point_shading="flat",
                    )
                )

    def clear_annotations(self) -> None:
        remove_handles(self.annotation_handles)
        self.highlight_frustums([])

    def set_annotations(
        self,
        annotations: list[BoxAnnotation],
        selection: BoxAnnotation,
        on_click: Callable[[BoxAnnotation], None],
    ) -> None:
        """Show `annotations`, emphasizing `selection`. Clicking a candidate calls `on_click`."""
        scene_api = self.server.scene
        remove_handles(self.annotation_handles)
        for index, annotation in enumerate(annotations):
            prefix, box, color = f"/annotation {index}", annotation.box, annotation.color
            is_selected = annotation is selection
            top_center = (*box.center[0, :2], box.compute_corners()[..., 2].max())
            self.annotation_handles += [
                self._add_wireframe(f"{prefix} edges", box, color, 5 if is_selected else 2),
                scene_api.add_label(
                    f"{prefix} label", annotation.label, position=top_center, anchor="bottom-center"
                ),
            ]
            if annotation.role != "anchor":
                mesh = scene_api.add_box(
                    f"{prefix} mesh",
                    color,
                    tuple(box.size[0]),
                    opacity=0.2 if is_selected else 0.05,
                    cast_shadow=False,
                    wxyz=SO3.from_matrix(box.rotation[0]).wxyz,
                    position=box.center[0],
                )
                mesh.on_click(lambda _, annotation=annotation: on_click(annotation))  # type: ignore[misc]
                self.annotation_handles.append(mesh)

    def highlight_frustums(self, views: list[View]) -> None:
        for view, frustum in self.frustums.items():
            frustum.color = HIGHLIGHTED_FRUSTUM_COLOR if view in views else FRUSTUM_COLOR

    def look_at(self, box_room: Boxes) -> None:
        for client in self.server.get_clients().values():
            client.camera.look_at = box_room.center[0]

    def _add_wireframe(self, name: str, boxes: Boxes, color: Color, line_width_px: float) -> Any:
        edges = boxes.compute_corners()[:, BOX_EDGES].reshape(-1, 2, 3)
        return self.server.scene.add_line_segments(
            name, edges, color, thickness=line_width_px, thickness_units="screen"
        )

    def _add_frustum(self, index: int, view: View) -> viser.CameraFrustumHandle:
        height, width = view.rgb.shape[:2]
        position, optical_axis = view.T_world_cam[:3, 3], view.T_world_cam[:3, 2]
        frustum = self.server.scene.add_camera_frustum(
            f"/cameras/{index}",
            fov=2 * np.arctan(height / 2 / view.K_color[1, 1]),
            aspect=width / height,
            scale=0.08,
            thickness=1.5,
            thickness_units="screen",
            color=FRUSTUM_COLOR,
            variant="filled",  # a wireframe is too thin to click
            cast_shadow=False,
            wxyz=SO3.from_matrix(view.T_world_cam[:3, :3]).wxyz,
            position=position,
        )

        @frustum.on_click
        def move_camera_to_view(event: viser.SceneNodePointerEvent) -> None:
            with event.client.atomic():
                # The offset puts the camera in front of the frustum's translucent faces.
                event.client.camera.position = position + 0.2 * optical_axis
                event.client.camera.look_at = position + 2 * optical_axis

        return frustum


def remove_handles(handles: list[Any]) -> None:
    """Remove the viser nodes or controls in `handles`, and empty the list."""
    while handles:
        handles.pop().remove()
