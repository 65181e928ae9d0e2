"""Measure top-1 accuracy for "the LABEL", and the "not here" rate on present and absent classes.

    python experiments/presence.py CAPTURE LABELS.json [CAPTURE LABELS.json ...]
    python experiments/presence.py --rendered 12

LABELS.json is a list of objects with a `label` and a box, at the top level or under "objects".
Annotations are incomplete, so a false positive may be an unlabeled object. Errors are listed.
"""

import json
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import tyro

import egoground
from egoground.geometry.box_iou import compute_iou
from egoground.geometry.boxes import Boxes
from egoground.synth.export import make_object_records, write_capture

CANDIDATE_CLASSES = """
bed, toilet, bathtub, sink, refrigerator, stove, microwave, piano, guitar, bicycle,
sofa, tv, plant, washing machine, dishwasher, pillow, towel, mirror, ladder, suitcase, umbrella,
fireplace, laptop, printer, fan, curtain, toaster, kettle, treadmill, crib, teddy bear, backpack,
fire extinguisher, vacuum cleaner, bookshelf, wardrobe, whiteboard, lamp, clock, shoes, bowl, stool,
radiator, dog, skateboard, aquarium, sewing machine, wheelchair, helmet, easel"""


def iterate_labeled_captures(paths):
    for capture, labels_path in zip(paths[::2], paths[1::2], strict=True):
        document = json.loads(labels_path.read_text(encoding="utf-8"))
        yield capture, document["objects"] if isinstance(document, dict) else document


def iterate_rendered_captures(count):
    from egoground.synth.catalogue import ModelCatalog
    from egoground.synth.furnishing import sample_room
    from egoground.synth.library import DEBIAN_LIBRARY_DIRECTORY
    from egoground.synth.scanning import simulate_scan

    catalog = ModelCatalog.from_directory(
        DEBIAN_LIBRARY_DIRECTORY if DEBIAN_LIBRARY_DIRECTORY.is_dir() else None
    )
    for seed in range(count):
        rng = np.random.default_rng(seed)
        furnished_room = sample_room(catalog, "val", rng)
        scan = simulate_scan(furnished_room, 24, (512, 384), rng)
        objects = zip(make_object_records(furnished_room.room), scan.visible, strict=True)
        with tempfile.TemporaryDirectory() as directory:
            write_capture(
                scan.views, capture := Path(directory, f"{furnished_room.room_type} {seed}")
            )
            yield capture, [record | {"hidden": not visible} for record, visible in objects]


def build_boxes(records):
    keys = ("center", "size", "rotation")
    return Boxes(*(np.array([record[key] for record in records]) for key in keys))


def main(paths: tuple[Path, ...] = (), /, rendered: int = 0):
    grounder, outcomes = egoground.load(), defaultdict(list)
    captures = iterate_rendered_captures(rendered) if rendered else iterate_labeled_captures(paths)
    candidate_classes = {name.strip() for name in CANDIDATE_CLASSES.split(",")}
    for capture, records in captures:
        present_classes = {record["label"] for record in records if not record.get("hidden")}
        present_classes -= {"wall", "floor", "ceiling", "object"}
        absent_classes = candidate_classes - {record["label"] for record in records}
        scene, errors = grounder.encode(egoground.open_scan(capture)), []
        for class_name in sorted(present_classes) + sorted(absent_classes):
            answer = grounder.locate(scene, f"the {class_name}")
            is_present = class_name in present_classes
            group = "present" if is_present else "absent"
            is_rejected = answer.reading.status == "not here"
            outcomes[f"{group}, status 'not here'"].append(is_rejected)
            if is_rejected == is_present:
                errors.append(f"{class_name} ({group})")
            if is_present:
                gt_records = [record for record in records if record["label"] == class_name]
                iou = compute_iou(answer.boxes[:1], build_boxes(gt_records)).max()
                for threshold in (0.25, 0.5):
                    outcomes[f"top-1 at IoU {threshold}"].append(iou > threshold)
        print(f"{capture.name}, presence errors: {', '.join(errors) or 'none'}", flush=True)
    for metric, hits in sorted(outcomes.items()):
        print(f"{metric}: {sum(hits)} of {len(hits)} ({np.mean(hits):.1%})")


if __name__ == "__main__":
    tyro.cli(main)
