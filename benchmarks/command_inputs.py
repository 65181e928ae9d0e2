"""Generate the inputs of commands.py in the directory `argv[1]`, skipping those that exist.

One room is rendered. The large capture tiles ten copies of it, each at a different brightness,
because detections of identical images would come from the cache.
"""

import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import count, cycle, islice
from pathlib import Path

import numpy as np

from commands import FRAME_COUNT, SENTENCE_COUNT, SIZES
from egoground.benchmark.layout import sentences_name
from egoground.benchmark.results import BenchmarkPrediction, write_results
from egoground.benchmark.writing import sentence_record, write_infos, write_scan, write_sentences
from egoground.geometry.transforms import make_transform
from egoground.rgbd.scan import View
from egoground.synth.catalogue import ModelCatalog
from egoground.synth.export import write_capture
from egoground.synth.furnishing import FurnishedRoom, sample_room
from egoground.synth.scanning import simulate_scan

ROOM_AREA_M2 = 30
VIEWS_PER_SCAN, SENTENCES_PER_SCAN, BOXES_PER_SENTENCE = 16, 80, 20
RELATIONS = ("near", "farthest from", "left of", "behind", "closest to")


@cache
def get_room() -> FurnishedRoom:
    catalog = ModelCatalog.from_directory(None)
    rooms = (sample_room(catalog, "train", np.random.default_rng(seed)) for seed in count())
    return next(
        candidate for candidate in rooms if abs(candidate.size[:2].prod() - ROOM_AREA_M2) < 1.5
    )


@cache
def render_room_views() -> list[View]:
    return simulate_scan(get_room(), FRAME_COUNT, (640, 480), np.random.default_rng(0)).views


def tile_room_views(room_count: int) -> Iterator[View]:
    for index in range(room_count):
        T_floor_room = make_transform(
            np.eye(3), (get_room().size + 0.2) * (index // 2, index % 2, 0)
        )
        brightness_lut = (np.arange(256) * (1 - 0.02 * index)).astype(np.uint8)
        for view in render_room_views():
            yield replace(view.transform(T_floor_room), rgb=brightness_lut[view.rgb])


@cache
def make_sentence_records() -> list[dict]:
    labels, rng = [item.label for item in get_room().room.items], np.random.default_rng(0)
    pairs = (rng.choice(len(labels), 2, replace=False) for _ in range(SENTENCES_PER_SCAN))
    return [
        sentence_record(
            "", f"the {labels[target]} {relation} the {labels[anchor]}", target, labels[target]
        )
        for (target, anchor), relation in zip(pairs, cycle(RELATIONS))
    ]


def write_dataset(size: int, root: Path) -> None:
    """Write a train split of few scans with many sentences, and a val split that shares images."""
    labels = [item.label for item in get_room().room.items]
    frame_stride = FRAME_COUNT // VIEWS_PER_SCAN
    entries = [
        write_scan(
            root,
            f"own/{index}",
            render_room_views()[index::frame_stride][:VIEWS_PER_SCAN],
            get_room().room.boxes,
            labels,
        )
        for index in range(size)
    ]
    for split, sentences_per_scan in (("train", SENTENCE_COUNT), ("val", SENTENCES_PER_SCAN)):
        scan_names = [
            f"own/{index}" for index in range(size * SENTENCE_COUNT // sentences_per_scan)
        ]
        split_entries = [
            entry | {"sample_idx": name} for name, entry in zip(scan_names, cycle(entries))
        ]
        write_infos(root, split, split_entries)
        sentences = (
            record | {"scan_id": name}
            for name in scan_names
            for record in islice(cycle(make_sentence_records()), sentences_per_scan)
        )
        write_sentences(root / sentences_name(split), sentences)

    rng, gt_boxes = np.random.default_rng(0), get_room().room.boxes.to_9dof()

    def sample_prediction() -> BenchmarkPrediction:
        """Sample boxes that cluster around five objects, as a network's do."""
        box_params = rng.choice(rng.choice(gt_boxes, 5), BOXES_PER_SENTENCE)
        box_params += rng.normal(0, 0.1, box_params.shape) * box_params[:, 3:6].min(
            axis=1, keepdims=True
        )
        return BenchmarkPrediction(
            box_params.round(6), np.sort(rng.random(BOXES_PER_SENTENCE))[::-1]
        )

    for name in ("a.json", "b.json"):
        write_results(root / name, [sample_prediction() for _ in range(size * SENTENCE_COUNT)])


def write_sentence_file(path: Path) -> None:
    path.write_text("".join(record["text"] + "\n" for record in make_sentence_records()))


def write_full_network(path: Path) -> None:
    from networks_speed import write_checkpoint

    write_checkpoint("baseline", path)


def main(directory: Path) -> None:
    writers: dict[str, Callable[[Path], None]] = {
        "sentences.txt": write_sentence_file,
        "full.safetensors": write_full_network,
    }
    for size in SIZES:
        writers[f"capture-{size}"] = partial(write_capture, tile_room_views(size))
        writers[f"data-{size}"] = partial(write_dataset, size)
    directory.mkdir(parents=True, exist_ok=True)
    for name, write_input in writers.items():
        if not (directory / name).exists():
            print(f"Generating {directory / name}", file=sys.stderr)
            with tempfile.TemporaryDirectory(dir=directory) as temp_directory:
                write_input(Path(temp_directory, name))
                Path(temp_directory, name).replace(directory / name)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
