"""Pseudo-labeling of captures with the default grounder; see docs/synth.md."""

import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cache, partial
from itertools import count
from pathlib import Path

import numpy as np
from anyascii import anyascii
from PIL import Image, ImageOps

from egoground.benchmark.writing import write_scan
from egoground.datagen.dataset_directory import (
    RECORD_FILENAME,
    SplitCounts,
    acquire_dataset_directory,
    read_record,
    write_notice,
    write_split,
)
from egoground.errors import InputError
from egoground.geometry.boxes import Boxes
from egoground.geometry.nms import nms_3d
from egoground.grounders.open_vocab.grounder import OpenVocabGrounder, OpenVocabScene
from egoground.language.generation import Description, SceneObjects, generate_descriptions
from egoground.language.object_classes import CLASS_NAMES, IS_WALL_MOUNTED
from egoground.language.spatial.room import AABB, HEADINGS, RoomGeometry
from egoground.rgbd.object_list import ObjectList
from egoground.rgbd.scan import Scan
from egoground.rgbd.visibility import select_best_views
from egoground.utils.cache.keys import compute_digest
from egoground.utils.cache.store import get_user_cache
from egoground.utils.file_io import write_file, write_image
from egoground.utils.logging import logger
from egoground.visualization.drawing import BACKGROUND_COLOR, BoxAnnotation
from egoground.visualization.floor_plan import FloorPlan
from egoground.visualization.overlay import draw_view
from egoground.visualization.point_cloud import fuse_scene_cloud

FORMAT, VERSION = "egoground-label", 1
MANIFEST_FILENAME, PREVIEW_FILENAME, SCANS_DIRECTORY = "label.json", "labels.jpg", "model-labelled"
README_TEXT = f"""# Model-labelled data

`egoground label` wrote this directory. A model predicted the boxes and their classes, and the
sentences were generated from those boxes. No person checked them: some are wrong, and some objects
are missing. A score on this data measures agreement with that model, not accuracy.

Each directory under `{SCANS_DIRECTORY}/` has a `{PREVIEW_FILENAME}` that shows its labels."""

DISTRACTOR_MIN_CONFIDENCE = 0.4
"""Unlabeled objects with at least this confidence are distractors in sentence generation."""
_PART_CLASSES = ("drawer", "door handle")
_WALL_BACKED_CLASSES = (
    "sofa", "desk", "dresser", "wardrobe", "cabinet", "kitchen cabinet", "bookshelf", "tv stand",
    "tv", "piano", "fireplace", "refrigerator", "stove", "radiator",
)  # fmt: skip
_UNOBSERVED_WALL_OFFSET_M = 50.0
_TILE_SIZE_PX, _GRID_SIZE = (800, 600), 3


@dataclass(frozen=True)
class LabelSettings:
    """With the capture, determines its labels. Stored in label.json."""

    confidence: float = 0.85
    sentences: int = 150
    seed: int = 0


def label_captures(
    root: Path,
    capture_paths: Sequence[Path],
    open_capture: Callable[[Path], Scan | ObjectList],
    settings: LabelSettings,
    val_fraction: float = 0.2,
    device: str | None = None,
) -> tuple[dict[str, SplitCounts], list[Path]]:
    """Label the captures missing from `root`. Return the split counts and the failed captures."""
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "labels": SCANS_DIRECTORY,
        "settings": asdict(settings),
    }
    get_grounder = cache(partial(OpenVocabGrounder.load, None, device, get_user_cache()))
    with acquire_dataset_directory(root / MANIFEST_FILENAME, manifest) as directory:
        record_paths = sorted((root / SCANS_DIRECTORY).glob(f"*/{RECORD_FILENAME}"))
        records = {path: read_record(path) for path in record_paths}
        split_by_path = {path: record["split"] for path, record in records.items()}
        fingerprint_by_path = {path: record["content"] for path, record in records.items()}
        failed_captures = []
        for capture_path in capture_paths:
            try:
                scan = _open_rgbd_scan(capture_path, open_capture)
                fingerprint = scan.compute_fingerprint()
            except InputError as error:
                logger.warning(error)
                failed_captures.append(capture_path)
                continue
            if fingerprint in fingerprint_by_path.values():  # also matches a moved or copied one
                logger.info(f"{capture_path} is already labeled")
                continue
            logger.info(f"Labeling {capture_path}")
            grounder = get_grounder()
            split_sizes = Counter(split_by_path.values())
            base_name = _make_scan_name(capture_path)
            scan_name = _find_unused_name(root, base_name)
            record_path = root / scan_name / RECORD_FILENAME
            # Captures from one path may show one room, so they share a split.
            previous_split = next(
                (
                    split_by_path[path]
                    for path in split_by_path
                    if path.parent.name.startswith(Path(base_name).name)
                ),
                None,
            )
            split = previous_split or _select_next_split(split_sizes, val_fraction)
            try:
                scene = grounder.encode(scan)
                objects = _label_objects(grounder, scene, settings.confidence)
            except InputError as error:
                logger.warning(f"{capture_path}: {error}")
                failed_captures.append(capture_path)
                continue
            descriptions = _generate_sentences(objects, split, settings)
            if not descriptions:
                logger.warning(
                    f"No unambiguous sentence could be generated for {capture_path}, so only its "
                    "boxes are written. Capture more of the room."
                )
                split = previous_split or "train"  # validation requires sentences
            write_notice(root / "README.md", README_TEXT)
            record = _write_capture(root, scan_name, scene, objects, descriptions)
            write_file(record_path, json.dumps({"content": fingerprint, "split": split} | record))
            if previous_split:
                logger.warning(
                    f"Another capture was labeled from {capture_path} before, and is kept. If "
                    f"{root / scan_name} supersedes it, delete its directory and rerun the command."
                )
            split_by_path[record_path], fingerprint_by_path[record_path] = split, fingerprint
        counts_by_split = {}
        for split in ("train", "val"):
            record_paths = sorted(path for path in split_by_path if split_by_path[path] == split)
            counts_by_split[split] = write_split(directory, split, record_paths, CLASS_NAMES)
        if not split_by_path and not (root / "README.md").exists():
            directory.manifest_path.unlink()  # nothing was labeled, so allow other settings
        return counts_by_split, failed_captures


def _make_scan_name(capture_path: Path) -> str:
    """Return a slug of the basename plus a hash of the full path, because basenames collide."""
    absolute_path = capture_path.resolve()
    slug = re.sub(r"[^\w-]+", "-", anyascii(absolute_path.name)).strip("-")[:40] or "capture"
    return f"{SCANS_DIRECTORY}/{slug}-{compute_digest(str(absolute_path))[:8]}"


def _find_unused_name(root: Path, base_name: str) -> str:
    """Return `base_name`, or else the first of `base_name`-2, -3 and so on that has no record."""
    names = (f"{base_name}-{number}" if number > 1 else base_name for number in count(1))
    return next(name for name in names if not (root / name / RECORD_FILENAME).exists())


def _open_rgbd_scan(capture_path: Path, open_capture: Callable[[Path], Scan | ObjectList]) -> Scan:
    scan = open_capture(capture_path)
    if isinstance(scan, ObjectList):
        raise InputError(f"{capture_path} is an object list. Pass a capture with RGB-D frames.")
    return scan


def _select_next_split(split_sizes: Counter[str], val_fraction: float) -> str:
    """Return the split of a new capture. It is permanent, so training data never moves to val."""
    target_val_size = val_fraction * (split_sizes.total() + 1)
    return "val" if split_sizes["train"] and split_sizes["val"] < target_val_size else "train"


def _label_objects(
    grounder: OpenVocabGrounder, scene: OpenVocabScene, min_confidence: float
) -> SceneObjects:
    """Classify the proposals and apply NMS. Those below `min_confidence` get `visible=False`."""
    room = scene.objects.room
    class_scores = np.column_stack(
        [
            scene.objects.score_noun(name, grounder.prompt_embedder) * (name not in _PART_CLASSES)
            for name in CLASS_NAMES
        ]
    )
    confidences = class_scores.max(axis=1)
    if confidences.max() < min_confidence:
        raise InputError(
            f"No object reaches --confidence {min_confidence}; the maximum is "
            f"{confidences.max():.2f}. Capture more of the room, or lower --confidence."
        )
    candidate_count = (confidences >= min(DISTRACTOR_MIN_CONFIDENCE, min_confidence)).sum()
    candidate_indices = np.argsort(-confidences, kind="stable")[:candidate_count]
    keep_indices = candidate_indices[nms_3d(room.boxes[candidate_indices], max_iou=0.25)]
    boxes, colors = room.boxes[keep_indices], room.colors[keep_indices]
    class_ids = class_scores[keep_indices].argmax(axis=1)
    labels = [CLASS_NAMES[class_id] for class_id in class_ids]

    # An object's front direction is known only if its back is against a wall.
    bounds = _compute_room_bounds(room)
    wall_gaps_m = RoomGeometry(boxes, colors, room.walls, bounds).wall_gaps_m
    heading_indices = room.heading_logits[keep_indices].argmax(axis=1)
    sizes_m = room.aabbs.size[keep_indices]
    widths_m, depths_m = np.where(heading_indices % 2, sizes_m[:, :2].T, sizes_m[:, 1::-1].T)
    has_front = IS_WALL_MOUNTED[class_ids] | np.isin(labels, _WALL_BACKED_CLASSES)
    has_front &= wall_gaps_m[np.arange(len(keep_indices)), heading_indices] < 0.25
    has_front &= widths_m > 1.2 * depths_m
    front_directions = np.where(has_front[:, None], -HEADINGS[heading_indices], np.nan)
    is_confident = confidences[keep_indices] >= min_confidence
    return SceneObjects(boxes, labels, colors, is_confident, front_directions, bounds)


def _compute_room_bounds(room: RoomGeometry) -> AABB:
    """Return `room.bounds`, extended by `_UNOBSERVED_WALL_OFFSET_M` on sides without a wall."""
    walls, corners = AABB.from_boxes(room.walls), []
    is_normal_axis = walls.size[:, :2] < walls.size[:, 1::-1]
    for corner, outward_sign in ((room.bounds.min_corner, -1), (room.bounds.max_corner, 1)):
        has_wall = (is_normal_axis & (np.abs(walls.center - corner)[:, :2] < 0.4)).any(axis=0)
        corners.append(corner + np.r_[outward_sign * _UNOBSERVED_WALL_OFFSET_M * ~has_wall, 0])
    return AABB(*corners)


def _generate_sentences(
    objects: SceneObjects, split: str, settings: LabelSettings
) -> list[Description]:
    rng = np.random.default_rng(settings.seed)
    descriptions = generate_descriptions(
        objects, settings.sentences, rng, "val" if split == "val" else "train"
    )
    if objects.bounds.size.max() <= _UNOBSERVED_WALL_OFFSET_M:
        return descriptions
    # With an unobserved wall, the room center is unknown.
    return [
        description
        for description in descriptions
        if all(predicate.name != "room center" for predicate in description.predicates)
    ]


def _write_capture(
    root: Path,
    scan_name: str,
    scene: OpenVocabScene,
    objects: SceneObjects,
    descriptions: list[Description],
) -> dict[str, object]:
    """Write the images and the preview of `scan_name`, and return its entry and sentences."""
    provenance = {"labels": SCANS_DIRECTORY}
    object_ids = np.flatnonzero(objects.visible).tolist()
    sentences = [description.to_record(scan_name) | provenance for description in descriptions]
    for sentence in sentences:
        sentence["distractor_ids"] = [i for i in sentence["distractor_ids"] if i in object_ids]

    boxes_room, labels = objects.boxes[object_ids], [objects.labels[i] for i in object_ids]
    T_world_room = np.linalg.inv(scene.T_room_world)
    views_world = (view.transform(T_world_room) for view in scene.views_room)
    boxes_world = boxes_room.transform(T_world_room)
    entry = write_scan(
        root, scan_name, views_world, boxes_world, labels, object_ids, scene.T_room_world
    )
    preview = _draw_preview(scene, boxes_room, labels)
    write_image(root / scan_name / PREVIEW_FILENAME, preview, "JPEG", quality=88)
    return {"entry": entry | provenance, "sentences": sentences}


def _draw_preview(scene: OpenVocabScene, boxes_room: Boxes, labels: Sequence[str]) -> Image.Image:
    """Draw a floor plan with all labels, and views selected greedily to cover the most objects."""
    tile_width, tile_height = _TILE_SIZE_PX
    annotations = [BoxAnnotation(boxes_room[i], label, "target") for i, label in enumerate(labels)]
    pending_views = {
        annotation: select_best_views(scene.views_room, annotation.box, 4)
        for annotation in annotations
    }
    floor_plan = FloorPlan(scene, fuse_scene_cloud(scene, get_user_cache()), 2 * tile_height)
    tiles = [floor_plan.draw_annotations(annotations)]
    while len(tiles) < _GRID_SIZE**2 and (
        view_votes := Counter(view for views in pending_views.values() for view in views)
    ):
        ((view, _),) = view_votes.most_common(1)
        view_annotations = [key for key, views in pending_views.items() if view in views]
        tiles.append(draw_view(view, view_annotations, _TILE_SIZE_PX))
        pending_views = {key: views for key, views in pending_views.items() if view not in views}
    row_count = -(-len(tiles) // _GRID_SIZE)
    preview = Image.new("RGB", (_GRID_SIZE * tile_width, row_count * tile_height), BACKGROUND_COLOR)
    for index, tile in enumerate(tiles):
        top_left_px = index % _GRID_SIZE * tile_width, index // _GRID_SIZE * tile_height
        preview.paste(ImageOps.pad(tile, _TILE_SIZE_PX, color=BACKGROUND_COLOR), top_left_px)
    return preview
