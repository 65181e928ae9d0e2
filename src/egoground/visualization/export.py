"""GLB and PLY export."""

import numpy as np
import trimesh
from jaxtyping import Float

from egoground.geometry.boxes import BOX_EDGES, Boxes
from egoground.geometry.transforms import transform_points
from egoground.grounders.answer import Answer
from egoground.grounders.base import Scene
from egoground.rgbd.point_cloud import PointCloud
from egoground.visualization.drawing import OUTLINE_COLOR, Color, select_annotations

VERSION = 1
EDGE_THICKNESS_M = 0.015
T_GLTF_ROOM = np.array([[1.0, 0, 0, 0], [0, 0, 1, 0], [0, -1, 0, 0], [0, 0, 0, 1]])
"""Rotation from the z-up room frame to glTF's y-up frame."""
_UNIT_CUBE = trimesh.creation.box()


def export_scene_glb(scene: Scene, cloud: PointCloud, answers: list[Answer]) -> bytes:
    """Export `cloud` as node "room", and targets and anchors as nodes such as "01-1-target"."""
    T_gltf_world = T_GLTF_ROOM @ scene.T_room_world
    gltf_scene = trimesh.Scene(
        metadata={
            "format": "egoground-scene",
            "version": VERSION,
            "T_world_gltf": np.linalg.inv(T_gltf_world).tolist(),
            "sentences": [answer.text for answer in answers],
        }
    )
    if len(cloud.points):
        points_gltf = transform_points(T_GLTF_ROOM, cloud.points)
        colors = _convert_srgb_to_linear(cloud.colors)
        gltf_scene.add_geometry(trimesh.PointCloud(points_gltf, colors), "room", "room")
    else:
        boxes_gltf = scene.get_outline_boxes_room().transform(T_GLTF_ROOM)
        gltf_scene.add_geometry(_make_wireframe_mesh(boxes_gltf, OUTLINE_COLOR), "room", "room")
    for number, answer in enumerate(answers, start=1):
        annotations = select_annotations(answer.transform(T_gltf_world))
        annotations = [annotation for annotation in annotations if annotation.role != "runner-up"]
        for index, annotation in enumerate(reversed(annotations), start=1):
            node_name = f"{number:02}-{index}-{annotation.role}"
            mesh = _make_wireframe_mesh(annotation.box, annotation.color)
            gltf_scene.add_geometry(mesh, node_name, node_name)
    return gltf_scene.export(file_type="glb")


def export_cloud_ply(cloud_room: PointCloud, T_world_room: Float[np.ndarray, "4 4"]) -> bytes:
    """Export `cloud_room` in the world frame, in float64: the origin may be kilometers away."""
    header = [
        "ply",
        "format binary_little_endian 1.0",
        f"comment egoground-points {VERSION}",
        f"element vertex {len(cloud_room.points)}",
        *(f"property double {axis}" for axis in "xyz"),
        *(f"property uchar {channel}" for channel in ("red", "green", "blue")),
        "end_header\n",
    ]
    vertices = np.empty(len(cloud_room.points), [("xyz", "<f8", 3), ("rgb", "u1", 3)])
    vertices["xyz"] = transform_points(T_world_room, cloud_room.points)
    vertices["rgb"] = cloud_room.colors.round()
    return "\n".join(header).encode() + vertices.tobytes()


def _make_wireframe_mesh(boxes: Boxes, color: Color) -> trimesh.Trimesh:
    """Mesh each edge as a thin cuboid: glTF viewers draw lines one pixel wide or not at all."""
    edges = boxes.compute_corners()[:, BOX_EDGES]
    cuboid_sizes = np.abs((edges[:, :, 1] - edges[:, :, 0]) @ boxes.rotation) + EDGE_THICKNESS_M
    offsets = (cuboid_sizes[:, :, None] * _UNIT_CUBE.vertices) @ boxes.rotation[:, None].mT
    vertices = (edges.mean(axis=2, keepdims=True) + offsets).reshape(-1, 3)
    faces = (_UNIT_CUBE.faces + np.arange(0, len(vertices), 8)[:, None, None]).reshape(-1, 3)
    material = trimesh.visual.material.PBRMaterial(
        baseColorFactor=[*_convert_srgb_to_linear(np.array(color)), 255], metallicFactor=0.0
    )
    visual = trimesh.visual.TextureVisuals(material=material)
    return trimesh.Trimesh(vertices, faces, visual=visual, process=False)


def _convert_srgb_to_linear(srgb: np.ndarray) -> np.ndarray:
    """Convert 8-bit sRGB to the 8-bit linear RGB that glTF specifies."""
    normalized = srgb / 255
    linear = np.where(
        normalized < 0.04045, normalized / 12.92, ((normalized + 0.055) / 1.055) ** 2.4
    )
    return (255 * linear).round().astype(np.uint8)
