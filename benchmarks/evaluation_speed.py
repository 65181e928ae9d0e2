"""Time the evaluation of one scan with 80 sentences, on full-size networks with random weights.

    python benchmarks/evaluation_speed.py CAPTURE [PRESET ...]

The capture is first converted to a dataset. The timing covers `evaluate`, in a new process, after
the model is loaded. One unit is the time of a 2048x2048 float32 matrix multiplication.
"""

import resource
import statistics
import tempfile
from functools import partial
from itertools import islice, product
from pathlib import Path

import torch
import tyro

import egoground
from egoground.align import align_views
from egoground.benchmark.dataset import open_dataset
from egoground.benchmark.evaluation import EvaluationProtocol, evaluate
from egoground.benchmark.layout import sentences_name
from egoground.benchmark.writing import sentence_record, write_infos, write_scan, write_sentences
from egoground.geometry.boxes import Boxes
from egoground.rgbd.scan import Frame, read_frames
from networks_speed import measure_seconds, run_in_subprocess, write_checkpoint

OFFICIAL_UNITS = {"baseline-released": 73, "proxy-released": 60}
"""Units per sentence of the authors' code on the same capture (docs/figures.md)."""
TARGETS = ("chair", "monitor", "table", "cabinet")
RELATIONS = ("close to", "far away from", "on the left side of", "in front of")
ANCHORS = ("door", "window", "trash can", "whiteboard", "shelf")


def write_dataset(capture: Path, root: Path, sentence_count: int) -> None:
    views = read_frames(egoground.open_scan(capture).frames, Frame.decode)
    box = Boxes.from_nine([0, 0, 0, 1, 1, 1, 0, 0, 0])
    entry = write_scan(root, "custom/room", views, box, ["chair"], T_room_world=align_views(views))
    write_infos(root, "val", [entry])
    records = (
        sentence_record(
            "custom/room", f"select the {target} that is {relation} the {anchor}", 0, target
        )
        for target, relation, anchor in islice(product(TARGETS, RELATIONS, ANCHORS), sentence_count)
    )
    write_sentences(root / sentences_name("val"), records)


def time_evaluation(
    preset: str, path: Path, root: Path, thread_count: int, batch_size: int | None
) -> str:
    """Return the table row for the checkpoint at `path`."""
    torch.set_num_threads(thread_count)
    grounder, dataset = egoground.load(path, "cpu"), open_dataset(root, "val")
    total_s = measure_seconds(
        partial(evaluate, dataset, grounder, EvaluationProtocol(batch_size=batch_size))
    )
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    matrix = torch.randn(2048, 2048)
    multiply_matrices = partial(torch.mm, matrix, matrix, out=torch.empty_like(matrix))
    unit_s = statistics.median(measure_seconds(multiply_matrices) for _ in range(9))
    sentence_units = total_s / len(dataset.sentences) / unit_s
    speedup = f"{OFFICIAL_UNITS[preset] / sentence_units:.1f}" if preset in OFFICIAL_UNITS else "-"
    timings = f"{total_s:.1f} s | {sentence_units:.2f} | {speedup}"
    return f"| `{preset}` | {timings} | {peak_gib:.2f} | {unit_s:.3f} s |"


def main(
    capture: Path,
    presets: tuple[str, ...] = tuple(OFFICIAL_UNITS),
    /,
    threads: int = 2,
    sentences: int = 80,
    batch: int | None = None,
) -> None:
    print(
        "| Preset | Scan | Units per sentence | Speedup over the authors' code | Peak GiB | Unit |"
    )
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temp_directory:
        root, path = Path(temp_directory), Path(temp_directory) / "network.safetensors"
        run_in_subprocess(write_dataset, capture, root, sentences)
        for preset in presets:
            run_in_subprocess(write_checkpoint, preset, path)
            print(
                run_in_subprocess(time_evaluation, preset, path, root, threads, batch), flush=True
            )


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
