"""Measure the latency of full-size networks with random weights on a capture.

    python benchmarks/networks_speed.py CAPTURE [PRESET ...]

Times are in units of one 2048x2048 float32 matrix multiplication on the same machine. Each preset
is loaded from a checkpoint in a new process, so its first query includes all cold-start costs.
"""

import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch
import tyro

import egoground
from egoground.networks.checkpoints import save_network
from egoground.networks.network import new_network
from egoground.networks.official_checkpoints import EMBEDDED_CLIP_CONFIG, EMBEDDED_ROBERTA_CONFIG
from egoground.networks.presets import PRESETS

SENTENCES = [
    "find the chair that is closer to the door",
    "the monitor on the left of the desk",
    "select the chair that is far away from the window",
    "facing the shelf, choose the chair on the right of it",
    "the table that is between the cabinet and the window",
    "the cabinet under the picture",
]


def measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def write_checkpoint(preset: str, path: Path) -> None:
    torch.manual_seed(0)
    config = PRESETS[preset]
    text_config = EMBEDDED_CLIP_CONFIG if "clip" in config.text.name else EMBEDDED_ROBERTA_CONFIG
    config = replace(config, text=text_config)
    if config.detector:
        class_names = ("chair", "monitor", "table", "cabinet", *map(str, range(280)))
        config = replace(config, detector=replace(config.detector, names=class_names))
    save_network(new_network(config), path)


def benchmark_preset(preset: str, checkpoint_path: Path, capture: Path, thread_count: int) -> str:
    """Return the table row of `preset`."""
    torch.set_num_threads(thread_count)
    os.environ["EGOGROUND_CACHE"] = "off"  # or the warm runs would load the scene from the cache
    grounder = egoground.load(checkpoint_path, "cpu")
    first_query_times_s, query_times_s = [], []
    for _ in range(4):
        start_time = time.perf_counter()
        scene = grounder.encode(egoground.open_scan(capture))
        grounder.locate(scene, SENTENCES[0])
        first_query_times_s.append(time.perf_counter() - start_time)
        if not query_times_s:
            query_times_s = [
                measure_seconds(partial(grounder.locate, scene, text)) for text in SENTENCES[1:]
            ]
        del scene
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    matrix = torch.randn(2048, 2048)
    run_matmul = partial(torch.mm, matrix, matrix, out=torch.empty_like(matrix))
    matmul_s = statistics.median(measure_seconds(run_matmul) for _ in range(9))
    cold_s, *warm_times_s = first_query_times_s
    times_s = (cold_s, statistics.median(warm_times_s), statistics.median(query_times_s))
    cells = [f"{time_s / matmul_s:.1f} ({time_s:.2f} s)" for time_s in times_s]
    return f"| `{preset}` | {' | '.join(cells)} | {peak_gib:.2f} | {matmul_s:.3f} s |"


def run_in_subprocess(function: Callable[..., str | None], *args: object) -> str | None:
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        return executor.submit(function, *args).result()


def main(
    capture: Path,
    presets: tuple[str, ...] = ("baseline-released", "proxy-released"),
    /,
    threads: int = 2,
) -> None:
    print("| Preset | First query, cold | First query, warm | After encoding | Peak GiB | Unit |")
    print("|---|---|---|---|---|---|")
    for preset in presets:
        with tempfile.TemporaryDirectory() as temp_directory:
            path = Path(temp_directory) / "network.safetensors"
            run_in_subprocess(write_checkpoint, preset, path)
            print(run_in_subprocess(benchmark_preset, preset, path, capture, threads), flush=True)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
