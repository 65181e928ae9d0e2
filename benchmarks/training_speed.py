"""Time full-size `egoground train` steps on one capture, with synthetic boxes and sentences.

    python benchmarks/training_speed.py CAPTURE [--preset baseline] [--scenes 2] [--steps 2]

A step has `scenes` encodings of the capture, each with the preset's `sentences_per_scene`. Its time
includes frame decoding and the optimizer; the first step is excluded. The time unit is one
2048x2048 float32 matrix multiplication on the same machine.
"""

import resource
import statistics
import tempfile
import timeit
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch
import tyro
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import egoground
from egoground.align import align_views
from egoground.benchmark.layout import sentences_name
from egoground.benchmark.writing import sentence_record, write_infos, write_scan, write_sentences
from egoground.geometry.boxes import Boxes
from egoground.networks.official_checkpoints import EMBEDDED_CLIP_CONFIG
from egoground.training.recipe import RECIPES, RuntimeConfig, TrainConfig, ValidationConfig
from egoground.training.run import train
from networks_speed import SENTENCES, run_in_subprocess

TARGET_LABELS = ("chair", "monitor", "chair", "chair", "table", "cabinet")
OBJECT_COUNT = 45


def write_dataset(capture_path: Path, root: Path, sentence_count: int) -> None:
    views = [frame.decode() for frame in egoground.open_scan(capture_path).frames]
    points_world = np.vstack([view.compute_points_world(16) for view in views])
    rng = np.random.default_rng(0)
    sizes_m = rng.uniform(0.2, 1, (OBJECT_COUNT, 3))
    centers_world = rng.choice(points_world, OBJECT_COUNT)
    boxes = Boxes.from_nine(np.hstack([centers_world, sizes_m, np.zeros((OBJECT_COUNT, 3))]))
    labels, scan_name = list(islice(cycle(TARGET_LABELS), OBJECT_COUNT)), "timed/capture"
    entry = write_scan(root, scan_name, views, boxes, labels, None, align_views(views))
    write_infos(root, "train", [entry])
    records = [
        sentence_record(scan_name, SENTENCES[index], index, TARGET_LABELS[index])
        for index in np.arange(sentence_count) % len(SENTENCES)
    ]
    write_sentences(root / sentences_name("train"), records)


def measure_training(root: Path, recipe: TrainConfig, thread_count: int) -> str:
    """Return the table cells for time per batch item, peak memory and the time unit."""
    torch.set_num_threads(thread_count)
    train(root, root / "run", recipe, machine=RuntimeConfig("cpu"))
    peak_memory_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    events = EventAccumulator(str(root / "run/tensorboard")).Reload().Scalars("step/items_per_s")
    item_time_s = 1 / statistics.median(event.value for event in events[1:])
    matrix = torch.randn(2048, 2048)
    run_matmul = partial(torch.mm, matrix, matrix, out=torch.empty_like(matrix))
    matmul_time_s = statistics.median(timeit.repeat(run_matmul, number=1, repeat=9))
    return (
        f"{item_time_s / matmul_time_s:.1f} ({item_time_s:.2f} s) | {peak_memory_gib:.2f} | "
        f"{matmul_time_s:.3f} s"
    )


def main(
    capture: Path, /, preset: str = "baseline", scenes: int = 2, steps: int = 2, threads: int = 2
) -> None:
    recipe = RECIPES[preset]
    if "clip" in recipe.network.text.name:  # the same architecture, with random weights
        recipe = replace(recipe, network=replace(recipe.network, text=EMBEDDED_CLIP_CONFIG))
    items_per_scene = 1 if recipe.network.detector else recipe.sentences_per_scene
    recipe = replace(
        recipe,
        batch=scenes * items_per_scene,
        epochs=1,
        epoch_steps=steps,
        validation=ValidationConfig(every=0),
    )
    with tempfile.TemporaryDirectory() as temp_directory:
        run_in_subprocess(write_dataset, capture, Path(temp_directory), recipe.batch)
        cells = run_in_subprocess(measure_training, Path(temp_directory), recipe, threads)
    print("| Preset | Items per scene | Units per item | Peak GiB | Unit |\n|---|---|---|---|---|")
    print(f"| `{preset}` | {items_per_scene} | {cells} |")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
