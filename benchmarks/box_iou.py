"""Measure the throughput of `box_iou`, and of PyTorch3D's CPU implementation on the same boxes.

python benchmarks/box_iou.py [--peer-python PYTHON_WITH_PYTORCH3D]
"""

import json
import subprocess
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import tyro

from egoground import box_iou
from egoground.geometry.boxes import Boxes

PYTORCH3D_SCRIPT = """
import json, sys, timeit, torch
from pytorch3d.ops import box3d_overlap
a, b = torch.tensor(json.load(sys.stdin))
print(min(timeit.repeat(lambda: box3d_overlap(a, b), number=1, repeat=3)))
"""


def main(peer_python: Path | None = None):
    rng = np.random.default_rng(0)
    for box_count, center_std_m in ((16, 0.2), (128, 0.2), (128, 2.0)):
        shape = (2, box_count, 3)
        center, size = rng.normal(0, center_std_m, shape), rng.uniform(0.5, 1.5, shape)
        a, b = np.concatenate([center, size, rng.uniform(-3, 3, shape)], axis=-1)
        throughput = box_count**2 / min(timeit.repeat(partial(box_iou, a, b), number=1, repeat=4))
        overlap_ratio = np.mean(box_iou(a, b) > 0)
        line = f"{box_count} x {box_count}, {overlap_ratio:.0%} overlap: {throughput:,.0f} pairs/s"
        if peer_python:
            corners = [Boxes.from_nine(boxes).compute_corners().tolist() for boxes in (a, b)]
            command = [peer_python, "-c", PYTORCH3D_SCRIPT]
            seconds = float(subprocess.check_output(command, input=json.dumps(corners), text=True))
            peer_throughput = box_count**2 / seconds
            line += f"; PyTorch3D {peer_throughput:,.0f}; {throughput / peer_throughput:.0f} times"
        print(line)


if __name__ == "__main__":
    tyro.cli(main)
