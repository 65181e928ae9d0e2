"""Writers for datasets in EmbodiedScan's format.

    entry = write_scan(root, "rendered/room0", views, boxes, labels)  # per scan, in any process
    write_infos(root, "train", entries)
    write_sentences(root / sentences_name("train"), [sentence_record(entry["sample_idx"], ...)])

A split exists only once its info file does, so an interrupted writer leaves no partial split.
"""

import json
import pickle
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float
from PIL import Image
from scipy.linalg import block_diag

from egoground.benchmark.infos import FORMAT, VERSION
from egoground.benchmark.layout import get_infos_filename
from egoground.benchmark.sources import get_depth_units_per_m
from egoground.benchmark.spans import find_target_spans
from egoground.errors import InputError
from egoground.geometry.boxes import Boxes
from egoground.rgbd.scan import View
from egoground.utils.file_io import write_atomically, write_image

_MATRIX_KEYS = frozenset({"axis_align_matrix", "cam2img", "depth_cam2img", "cam2global"})


def write_scan(
    root: Path,
    name: str,
    views: Iterable[View],
    boxes: Boxes | None = None,
    labels: Sequence[str] = (),
    ids: Sequence[int] | None = None,
    T_room_world: Float[np.ndarray, "4 4"] | None = None,
    jpeg_quality: int = 90,
) -> dict[str, Any]:
    """Write a scan's images under `root`, and return its JSON-serializable entry for `write_infos`.

    `name` is `source/scan`. `views` and `boxes` share a world frame, which `T_room_world` aligns.
    If that is None, the frame must have z up, the floor at 0 and the origin at the room's center.
    `ids` default to the box indices. A scan of a test split has no `boxes`.
    """
    T_room_world = np.eye(4) if T_room_world is None else T_room_world
    units_per_m = get_depth_units_per_m(name.partition("/")[0])
    images = []
    for index, view in enumerate(views):
        color_path, depth_path = f"{name}/{index:05}.jpg", f"{name}/{index:05}.png"
        raw_depth = np.rint(view.depth_m * units_per_m)
        raw_depth = np.where((raw_depth > 0) & (raw_depth < 65535), raw_depth, 0).astype(np.uint16)
        write_image(root / color_path, Image.fromarray(view.rgb), "JPEG", quality=jpeg_quality)
        # Level 1 is 10% larger than the default, and much faster.
        write_image(root / depth_path, Image.fromarray(raw_depth), "PNG", compress_level=1)
        images.append(
            {
                "img_path": color_path,
                "depth_path": depth_path,
                "cam2global": view.T_world_cam.tolist(),
                "cam2img": block_diag(view.K_color, 1).tolist(),
                "depth_cam2img": block_diag(view.K_depth, 1).tolist(),
            }
        )
    entry = {"sample_idx": name, "axis_align_matrix": T_room_world.tolist(), "images": images}
    for key in ("cam2img", "depth_cam2img"):
        if images and all(image[key] == images[0][key] for image in images):
            entry[key] = [image.pop(key) for image in images][0]  # noqa: RUF015
    boxes_room = [] if boxes is None else boxes.transform(T_room_world).to_9dof().tolist()
    object_ids = range(len(boxes_room)) if ids is None else ids
    instances = [
        {"bbox_3d": box_params, "label": label, "bbox_id": int(object_id)}
        for box_params, label, object_id in zip(boxes_room, labels, object_ids, strict=True)
    ]
    return entry | {"instances": instances}


def write_infos(
    root: Path, split: str, entries: Sequence[dict[str, Any]], categories: Sequence[str] = ()
) -> Path:
    """Write the info file of `split` from `write_scan`'s `entries`, and return its path.

    Pass the same `categories` for every split. They default to this split's labels, sorted.
    """
    labels = {instance["label"] for entry in entries for instance in entry["instances"]}
    category_ids = {name: index + 1 for index, name in enumerate(categories or sorted(labels))}
    if unknown_labels := labels - category_ids.keys():
        raise InputError(f"The label {min(unknown_labels)!r} is not in `categories`. Add it.")

    def convert_entry(entry: dict[str, Any]) -> dict[str, Any]:
        instances = [
            {
                "bbox_3d": instance["bbox_3d"],
                "bbox_label_3d": category_ids[instance["label"]],
                "bbox_id": instance["bbox_id"],
            }
            for instance in entry["instances"]
        ]
        images = list(map(_convert_matrices_to_arrays, entry["images"]))
        return _convert_matrices_to_arrays(entry) | {"images": images, "instances": instances}

    path = root / get_infos_filename(split)
    metainfo = {"categories": category_ids, "format": FORMAT, "version": VERSION}
    with write_atomically(path) as temp_path, temp_path.open("wb") as file:
        pickle.dump({"metainfo": metainfo, "data_list": list(map(convert_entry, entries))}, file, 4)
    return path


def _convert_matrices_to_arrays(record: dict[str, Any]) -> dict[str, Any]:
    return record | {key: np.array(record[key]) for key in record.keys() & _MATRIX_KEYS}


def sentence_record(
    scan: str,
    text: str,
    target_id: int | Sequence[int],
    target: str | Sequence[str],
    distractor_ids: Sequence[int] = (),
    anchors: Sequence[str] = (),
    anchor_ids: Sequence[int] = (),
) -> dict[str, Any]:
    """Return the record of a labeled sentence, with `tokens_positive` computed from `target`.

    For several targets, pass sequences as `target_id` and `target`.
    """
    if isinstance(target, str):
        spans = list(find_target_spans(text, target, anchors))
    else:  # one span per target; (0, 0) if its name does not occur
        spans = [(*find_target_spans(text, name, anchors), (0, 0))[0] for name in target]
    return {
        "scan_id": scan,
        "text": text,
        "target_id": np.asarray(target_id).tolist(),
        "target": target if isinstance(target, str) else list(target),
        "distractor_ids": list(map(int, distractor_ids)),
        "anchors": list(anchors),
        "anchor_ids": list(map(int, anchor_ids)),
        "tokens_positive": list(map(list, spans)),
    }


def write_sentences(path: Path, records: Iterable[dict[str, Any]]) -> None:
    """Stream `records` to a JSON list. Those of a test split have only `scan_id` and `text`."""
    with write_atomically(path) as temp_path, temp_path.open("w", encoding="utf-8") as file:
        file.write("[")
        for index, record in enumerate(records):
            file.write("," * (index > 0) + "\n" + json.dumps(record))
        file.write("\n]\n")
