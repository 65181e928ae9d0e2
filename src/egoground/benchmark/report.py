"""A self-contained, script-free HTML report: the metrics, and images of the worst failures."""

import base64
import io
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from pathlib import Path

import jinja2
import numpy as np
from jaxtyping import Float
from PIL import Image

from egoground.benchmark.dataset import Dataset
from egoground.benchmark.detection_metric import DetectionScores
from egoground.benchmark.grounding_metric import IOU_THRESHOLDS, GroundingScores
from egoground.benchmark.results import Results
from egoground.benchmark.summary import EvaluationSummary
from egoground.errors import InputError
from egoground.geometry.boxes import Boxes
from egoground.grounders.base import Scene
from egoground.io.frame_sampling import (
    decode_views,
    rotate_scan_upright,
    sample_uniform_indices,
)
from egoground.rgbd.point_cloud import PointCloud, fuse_views
from egoground.rgbd.visibility import select_best_views
from egoground.utils.file_io import write_atomically
from egoground.utils.logging import track_progress
from egoground.visualization.drawing import BoxAnnotation
from egoground.visualization.floor_plan import FloorPlan
from egoground.visualization.overlay import draw_view
from egoground.visualization.point_cloud import VOXEL_SIZE_M

_VIEW_COUNT = 30
_TILE_SIZE_PX = (640, 480)
_MAX_DRAWN_EXTENT_M = 100.0


@dataclass(frozen=True, eq=False)
class FailureCase:
    """A sentence whose top-1 box does not exceed the lowest IoU threshold."""

    scan_index: int
    file_index: int
    text: str
    gt_boxes: Float[np.ndarray, "targets 9"]
    top_box: Float[np.ndarray, "_ 9"]
    """Empty if the model predicted no box."""
    best_iou: float
    """Maximum over the top 10 boxes."""

    @cached_property
    def distance_m(self) -> float:
        """Distance from the center of `top_box` to the nearest target's; inf without a box."""
        distances_m = np.linalg.norm(self.gt_boxes[:, None, :3] - self.top_box[:, :3], axis=-1)
        return float(distances_m.min(initial=np.inf))


@dataclass(frozen=True, eq=False)
class _GroundTruthScene(Scene):
    boxes_room: Boxes

    def get_outline_boxes_room(self) -> Boxes:
        return self.boxes_room


def write_report(
    path: Path, title: str, summary: EvaluationSummary, results: Results, failure_count: int
) -> None:
    """Write the metrics with per-class AP (detection) or `failure_count` failures (grounding)."""
    dataset, scores = summary.dataset, summary.scores
    failures, class_rows = [], []
    if isinstance(scores, DetectionScores):
        labels, ap_percent = np.flatnonzero(scores.gt_counts), 100 * scores.average_precision
        class_rows = [
            (scores.class_names[label], scores.gt_counts[label], ap_percent[label])
            for label in labels[np.argsort(scores.average_precision[labels, 0], kind="stable")]
        ]
    else:
        failures = select_worst_failures(dataset, scores, results, failure_count)
    figures = []
    for failure in track_progress(failures, "Rendering failure cases") if failures else ():
        images = list(map(_encode_jpeg_base64, _render_failure(dataset, failure)))
        figures.append((failure, dataset.scan_names[failure.scan_index], images))
    template = files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True).render(
        title=title,
        table=summary.build_table(),
        notes=summary.format_notes(),
        figures=figures,
        class_rows=class_rows,
    )
    with write_atomically(path) as temp_path:
        temp_path.write_text(page, encoding="utf-8", errors="replace")


def select_worst_failures(
    dataset: Dataset, scores: GroundingScores, results: Results, count: int
) -> list[FailureCase]:
    """Return `count` failures with distinct targets, by ascending IoU, then descending distance."""
    failures_by_target: dict[tuple[int, tuple[int, ...]], FailureCase] = {}
    scan_indices = np.unique(scores.scan_indices).tolist()
    boxes_by_scan = {scan_index: dataset.scans[scan_index].boxes for scan_index in scan_indices}
    for index in np.flatnonzero(scores.ious[:, 1] <= IOU_THRESHOLDS[0]).tolist():
        sentence = dataset.sentences[int(scores.sentence_indices[index])]
        prediction = results[sentence.file_index]
        assert prediction
        failure = FailureCase(
            sentence.scan_index,
            sentence.file_index,
            sentence.text,
            gt_boxes=boxes_by_scan[sentence.scan_index][list(sentence.target_rows)],
            top_box=prediction.select_top_k(1).boxes,
            best_iou=scores.ious[index, 0],
        )
        key = sentence.scan_index, sentence.target_rows
        previous_failure = failures_by_target.get(key, failure)
        failures_by_target[key] = min(previous_failure, failure, key=_get_sort_key)
    return sorted(failures_by_target.values(), key=_get_sort_key)[:count]


def _get_sort_key(failure: FailureCase) -> tuple[float, float]:
    return failure.best_iou, -failure.distance_m


def _render_failure(dataset: Dataset, failure: FailureCase) -> list[Image.Image]:
    """Render the best views of target and prediction, if the scan has images, and a floor plan."""
    try:
        scan = rotate_scan_upright(dataset.scan(failure.scan_index))
        views = decode_views(scan, sample_uniform_indices(len(scan), _VIEW_COUNT), thread_count=4)
    except InputError:
        views = []
    gt_boxes, top_box = Boxes.from_nine(failure.gt_boxes), Boxes.from_nine(failure.top_box)
    annotations = [
        BoxAnnotation(gt_boxes[index], "target", "target") for index in range(len(gt_boxes))
    ]
    if failure.distance_m < _MAX_DRAWN_EXTENT_M and top_box.size.max() < _MAX_DRAWN_EXTENT_M:
        annotations.append(BoxAnnotation(top_box, "answer", "doubted"))
    best_views = [
        view
        for annotation in (annotations[0], annotations[-1])
        for view in select_best_views(views, annotation.box, 1)
    ]
    has_depth = any(view.depth_m.any() for view in views)
    cloud = fuse_views(views, VOXEL_SIZE_M) if has_depth else PointCloud(*np.empty((3, 0, 3)))
    object_boxes = Boxes.from_nine(dataset.scans[failure.scan_index].boxes)
    outline_boxes = Boxes.concatenate([object_boxes, annotations[-1].box])
    scene = _GroundTruthScene(np.eye(4), views, outline_boxes)
    return [
        *(draw_view(view, annotations, _TILE_SIZE_PX) for view in dict.fromkeys(best_views)),
        FloorPlan(scene, cloud, 2 * _TILE_SIZE_PX[1]).draw_annotations(annotations).reduce(2),
    ]


def _encode_jpeg_base64(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85)
    return base64.b64encode(buffer.getvalue()).decode()
