"""Latency and memory of the default grounder, relative to Transformers' OWL-ViT on one frame.

python benchmarks/default_grounder.py [--capture DIRECTORY] [--parts first later lists]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Literal

import numpy as np
import tyro

import egoground
from egoground.grounders.query_validation import MAX_TEXT_LENGTH
from egoground.language.object_classes import CLASS_NAMES
from egoground.networks.backbones.owlvit.detector import DEFAULT_DETECTOR
from egoground.synth.export import write_capture
from egoground.utils.hub import load_from_hub

RELATIONS = ["near", "on", "under", "left of", "farthest from", "closest to", "behind"]
NOUNS = CLASS_NAMES[:40]
FRAME_COUNT = 300
MIN_FLOOR_AREA_M2, MAX_FLOOR_AREA_M2 = 28, 34
BenchmarkName = Literal["first", "later", "lists"]


def render_capture(output_directory):
    from egoground.synth.catalogue import ModelCatalog
    from egoground.synth.furnishing import sample_room
    from egoground.synth.library import DEBIAN_LIBRARY_DIRECTORY
    from egoground.synth.scanning import simulate_scan

    library_directory = DEBIAN_LIBRARY_DIRECTORY if DEBIAN_LIBRARY_DIRECTORY.is_dir() else None
    catalog, rng = ModelCatalog.from_directory(library_directory), np.random.default_rng(0)
    room = sample_room(catalog, "val", rng)
    while not MIN_FLOOR_AREA_M2 < room.size[:2].prod() < MAX_FLOOR_AREA_M2:
        room = sample_room(catalog, "val", rng)
    write_capture(simulate_scan(room, FRAME_COUNT, (640, 480), rng).views, output_directory)


def time_call(function, *args):
    """Return the wall-clock and CPU seconds of a call. CPU time depends less on system load."""
    start_s = time.perf_counter(), time.process_time()
    function(*args)
    return np.subtract((time.perf_counter(), time.process_time()), start_s)


def run_in_subprocess(function, *args):
    """Keep this process small, because a child's peak RSS starts at its parent's."""
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        return executor.submit(function, *args).result()


def time_reference_detector(capture):
    import torch
    import transformers

    rgb = egoground.open_scan(capture).frames[0].decode().rgb.copy()
    model = load_from_hub(transformers.OwlViTForObjectDetection, DEFAULT_DETECTOR)
    tokenizer = load_from_hub(transformers.AutoTokenizer, DEFAULT_DETECTOR)
    tokens = tokenizer(["a chair"], return_tensors="pt")
    image_processor = transformers.OwlViTImageProcessor()

    @torch.inference_mode()
    def run_detector():
        model(**tokens, **image_processor(rgb, return_tensors="pt"))

    return np.median([time_call(run_detector) for _ in range(7)], axis=0)


def time_locate_command(capture, label, reference_s):
    """Time `egoground locate` in a new process, including its imports."""
    start_s = time.perf_counter()
    command = [sys.executable, "-m", "egoground", "locate", capture, "the chair near the door"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        stderr = process.stderr.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(stderr)
    elapsed_s = np.array([time.perf_counter() - start_s, usage.ru_utime + usage.ru_stime])
    view_count_lines = [line for line in stderr.splitlines() if line.startswith("Detecting")][:1]
    print_timing(
        label, elapsed_s, reference_s, f"{usage.ru_maxrss / 2**20:.1f} GiB", *view_count_lines
    )


def print_timing(label, elapsed_s, reference_s, *details):
    wall_ratio, cpu_ratio = elapsed_s / reference_s
    ratios = f"{wall_ratio:.3g} frames ({cpu_ratio:.3g} in CPU time)"
    print(f"{label}: {elapsed_s[0]:.3g} s", ratios, *details, sep=", ", flush=True)


def sample_sentence(rng, clause_count, adjective=""):
    clauses = [f"{rng.choice(RELATIONS)} the {rng.choice(NOUNS)}" for _ in range(clause_count)]
    return f"the {adjective} {rng.choice(NOUNS)} {' and '.join(clauses)}"[:MAX_TEXT_LENGTH]


def time_sentences(grounder, scene, texts, label, reference_s):
    timings_s = [time_call(grounder.locate, scene, text) for text in texts]
    print_timing(label, np.median(timings_s, axis=0), reference_s)


def time_queries(capture, reference_s):
    rng, grounder = np.random.default_rng(0), egoground.load()
    scene = grounder.encode(egoground.open_scan(capture))
    texts = [sample_sentence(rng, 2) for _ in range(50)]
    time_sentences(grounder, scene, texts, "query after encoding", reference_s)
    texts = [sample_sentence(rng, 2, f"model{index}") for index in range(50)]
    time_sentences(grounder, scene, texts, "query with an uncached noun", reference_s)


def time_object_lists(path, reference_s):
    rng, grounder = np.random.default_rng(0), egoground.load()
    for object_count in (50, 500, 5000):
        side_m = object_count**0.5
        centers = rng.uniform(0, [side_m, side_m, 2], (object_count, 3))
        objects = [
            {"id": index, "label": rng.choice(NOUNS), "center": list(center), "size": [0.5] * 3}
            for index, center in enumerate(centers)
        ]
        path.write_text(json.dumps(objects))
        scene = grounder.encode(egoground.open_scan(path))
        for clause_count in (1, 8, 64):
            texts = [sample_sentence(rng, clause_count) for _ in range(9)]
            label = f"list of {object_count} objects, {clause_count} clauses"
            time_sentences(grounder, scene, texts, label, reference_s)


def main(
    capture: Path | None = None, parts: tuple[BenchmarkName, ...] = ("first", "later", "lists")
):
    """Run the benchmarks in `parts` on `capture`, by default a rendered room of 300 frames."""
    with tempfile.TemporaryDirectory() as temp_name:
        temp_directory = Path(temp_name)
        if capture is None:
            run_in_subprocess(render_capture, capture := temp_directory / "room")
        reference_s = run_in_subprocess(time_reference_detector, capture)
        print(f"reference detector, one frame: {reference_s[0]:.2f} s ({reference_s[1]:.2f} s CPU)")

        os.environ["EGOGROUND_CACHE"] = str(temp_directory / "cache")
        if "first" in parts:
            os.environ["NUMBA_CACHE_DIR"] = str(temp_directory / "numba")
            time_locate_command(capture, "first run, with JIT compilation", reference_s)
            for namespace in ("scene", "detections"):
                for entry in (temp_directory / "cache").glob(f"{namespace}-*"):
                    entry.unlink()
            time_locate_command(capture, "uncached capture", reference_s)
            time_locate_command(capture, "cached capture", reference_s)
        if "later" in parts:
            run_in_subprocess(time_queries, capture, reference_s)
        if "lists" in parts:
            run_in_subprocess(time_object_lists, temp_directory / "objects.json", reference_s)


if __name__ == "__main__":
    tyro.cli(main)
