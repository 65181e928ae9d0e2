"""A self-contained HTML page with a scene's point cloud, its answers and a WebGL renderer."""

import base64
import hashlib
import io
import json
from importlib.resources import files
from string import Template
from typing import Any

import numpy as np
from PIL import Image

from egoground.geometry.boxes import BOX_EDGES
from egoground.grounders.answer import Answer
from egoground.grounders.base import SUPPORTING_FRAME_COUNT, Scene
from egoground.rgbd.point_cloud import PointCloud
from egoground.rgbd.scan import View
from egoground.rgbd.visibility import select_best_views
from egoground.visualization.drawing import (
    OUTLINE_COLOR,
    BoxAnnotation,
    annotate_anchors,
    annotate_candidates,
    select_annotations,
)
from egoground.visualization.overlay import project_box_edges
from egoground.visualization.point_cloud import (
    VOXEL_SIZE_M,
    compute_bounds_room,
    compute_clip_height_m,
)
from egoground.visualization.text import format_box_params, format_parse_notes

FORMAT, VERSION = "egoground-page", 1
MAX_CANDIDATES = 10
"""Runners-up beyond this rank are omitted from the page. answers.json has all of them."""
THUMBNAIL_PX = 480


def render_scene_page(capture: str, scene: Scene, cloud: PointCloud, answers: list[Answer]) -> str:
    """Return the HTML of the page, titled `capture`. Point coordinates are quantized to int16."""
    records = [_serialize_answer(scene, answer) for answer in answers]
    frame_names = {
        frame["name"] for record in records for box in record["boxes"] for frame in box["frames"]
    }
    views = [view for view in scene.views_room if view.name in frame_names]
    scale_m = max(1.0, float(np.abs(cloud.points).max(initial=0)))
    data = {
        "format": FORMAT,
        "version": VERSION,
        "capture": capture,
        "bounds": compute_bounds_room(scene, cloud).tolist(),
        "cut": compute_clip_height_m(cloud),
        "voxel": VOXEL_SIZE_M,
        "reach": scale_m,
        "points": _encode_base64((cloud.points / scale_m * 32767).round().astype("<i2").tobytes()),
        "normals": _encode_base64((cloud.normals * 127).astype(np.int8).tobytes()),
        "colors": _encode_base64(cloud.colors.round().astype(np.uint8).tobytes()),
        "edges": BOX_EDGES,
        "outlines": scene.get_outline_boxes_room().compute_corners().round(3).tolist(),
        "faint": OUTLINE_COLOR,
        "pictures": [[view.name, *_encode_thumbnail(view)] for view in views],
        "answers": records,
    }
    resources = files(__package__)
    script = resources.joinpath("page.js").read_text(encoding="utf-8")
    return Template(resources.joinpath("page.html").read_text(encoding="utf-8")).substitute(
        # Escaping "<" prevents a sentence from closing the <script> element.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        script=script,
        script_hash=_encode_base64(hashlib.sha256(script.encode()).digest()),
    )


def _serialize_answer(scene: Scene, answer: Answer) -> dict[str, Any]:
    answer_room = answer.transform(scene.T_room_world)
    visible_labels = {
        annotation.label
        for annotation in select_annotations(answer_room)
        if annotation.role != "anchor"
    }
    boxes = [
        _serialize_annotation(candidate)
        | {
            "score": float(answer.scores[index]),
            "numbers": format_box_params(answer, index),
            "atFirst": candidate.label in visible_labels,
            "frames": _serialize_supporting_frames(scene, candidate),
        }
        for index, candidate in enumerate(annotate_candidates(answer_room))
        if index < MAX_CANDIDATES or candidate.role == "target"
    ]
    anchors = [_serialize_annotation(anchor) for anchor in annotate_anchors(answer_room)]
    notes = format_parse_notes(answer)
    return {"text": answer.text, "notes": notes, "boxes": boxes, "anchors": anchors}


def _serialize_annotation(annotation: BoxAnnotation) -> dict[str, Any]:
    corners = annotation.box.compute_corners()[0].round(3).tolist()
    return {"label": annotation.label, "color": annotation.color, "corners": corners}


def _serialize_supporting_frames(scene: Scene, annotation: BoxAnnotation) -> list[dict[str, Any]]:
    return [
        {
            "name": view.name,
            "eye": view.T_world_cam[:3, 3].round(3).tolist(),
            "lines": project_box_edges(view, annotation.box).round(4).tolist(),
        }
        for view in select_best_views(scene.views_room, annotation.box, SUPPORTING_FRAME_COUNT)
    ]


def _encode_thumbnail(view: View) -> tuple[int, int, str]:
    """Return the width, the height and the JPEG data URL of a thumbnail of `view.rgb`."""
    image, buffer = Image.fromarray(view.rgb), io.BytesIO()
    image.thumbnail((THUMBNAIL_PX, THUMBNAIL_PX))
    image.save(buffer, "JPEG", quality=80)
    return *image.size, f"data:image/jpeg;base64,{_encode_base64(buffer.getvalue())}"


def _encode_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
