"""Memory use of a synthetic training set of the official size, with its workers. Linux only.

    python benchmarks/dataset_memory.py

Memory is the proportional set size (PSS), which divides a shared page among its processes, and
includes the interpreter and libraries. Each worker reads every scan and sentence.
"""

import json
import multiprocessing
import os
import resource
import tempfile
import time
from itertools import chain
from pathlib import Path

import numpy as np
import tyro

from egoground.benchmark.dataset import Dataset, open_dataset
from egoground.benchmark.layout import sentences_name
from egoground.benchmark.writing import sentence_record, write_infos

OBJECT_COUNT = 50
CLASS_NAMES = [
    f"{word} {noun}" for word in ("small", "office", "kitchen") for noun in ("chair", "lamp")
]


def write_annotations(root: Path, scan_count: int, frame_count: int, sentence_count: int) -> None:
    rng = np.random.default_rng(0)
    scan_names = [f"scannet/scene{index:04}_00" for index in range(scan_count)]

    def make_entry(scan_name: str) -> dict:
        stems = (
            f"scannet/posed_images/{scan_name[8:]}/{10 * frame:05}" for frame in range(frame_count)
        )
        images = [
            {
                "img_path": f"{stem}.jpg",
                "depth_path": f"{stem}.png",
                "cam2global": rng.random((4, 4)),
                "visible_instance_ids": np.arange(10),
            }
            for stem in stems
        ]
        instances = [
            {"bbox_3d": rng.random(9).tolist(), "label": CLASS_NAMES[index % 6], "bbox_id": index}
            for index in range(OBJECT_COUNT)
        ]
        return {
            "sample_idx": scan_name,
            "cam2img": np.eye(4),
            "images": images,
            "instances": instances,
        }

    write_infos(root, "train", list(map(make_entry, scan_names)))
    records = []
    for index in range(sentence_count):
        target, anchor = CLASS_NAMES[index % 6], CLASS_NAMES[(index + 1) % 6]
        text = f"choose the {target} that is farthest from the {anchor}, number {index}"
        scan_name, target_id = (
            scan_names[index * scan_count // sentence_count],
            index % OBJECT_COUNT,
        )
        records.append(
            sentence_record(scan_name, text, target_id, target, [1, 2, 3], [anchor], [4])
        )
    with (root / sentences_name("train")).open("w") as file:
        json.dump(records, file)


def read_records(dataset: Dataset, barrier: "multiprocessing.synchronize.Barrier") -> None:
    for _ in chain(dataset.sentences, dataset.scans):
        pass
    barrier.wait()
    barrier.wait()  # the parent measures between the two waits


def read_pss_mb(pid: int | None) -> float:
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Pss:")) * 1024 / 1e6


def main(
    sentences: int = 1_000_000, scans: int = 3113, frames: int = 200, workers: int = 4
) -> None:
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as directory:
        writer = context.Process(
            target=write_annotations, args=(Path(directory), scans, frames, sentences)
        )
        writer.start()
        writer.join()
        for path in sorted(Path(directory).iterdir()):
            print(f"{path.name}: {path.stat().st_size / 1e6:.0f} MB")
        start_s, cpu_start_s = time.perf_counter(), time.process_time()
        dataset = open_dataset(Path(directory), "train")
    wall_s, cpu_s = time.perf_counter() - start_s, time.process_time() - cpu_start_s
    print(f"Opened in {wall_s:.1f} s ({cpu_s:.1f} s of CPU)")
    print(f"Peak: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6:.0f} MB")
    shared_bytes = len(dataset.scans.buffer) + len(dataset.sentence_table.records.buffer)
    print(f"Shared: {shared_bytes / 1e6:.0f} MB")
    for start_method in ("fork", "spawn"):
        context = multiprocessing.get_context(start_method)
        barrier = context.Barrier(workers + 1)
        processes = [
            context.Process(target=read_records, args=(dataset, barrier)) for _ in range(workers)
        ]
        for worker in processes:
            worker.start()
        barrier.wait()
        total_mb = sum(map(read_pss_mb, [os.getpid(), *(worker.pid for worker in processes)]))
        barrier.wait()
        print(f"With {workers} workers ({start_method}): {total_mb:.0f} MB in total")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
