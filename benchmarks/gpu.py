"""Run all GPU tests, then time the kernels and a network. Nothing is downloaded.

    python benchmarks/gpu.py [PART ...]

Each part runs in a separate process, so a failure does not affect the others. All parts warm up
concurrently while the tests run, and are then timed one at a time.
"""

import multiprocessing
import os
import subprocess
import sys
import time
import traceback
from pathlib import Path
from typing import Literal

import tyro

Part = Literal["tests", "convolution", "searches", "resnet", "scene", "tiles"]
REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
TEST_PATHS = ["tests/ops/test_kernels.py", "tests/networks/test_gpu.py"]


def run_worker(part: str, pipe) -> None:
    """Warm up `gpu_timings.time_<part>`, wait for a message on `pipe`, then print its timings."""
    import gpu_timings

    time_part = getattr(gpu_timings, f"time_{part}")
    try:
        list(time_part(gpu_timings.Timer(repeat_count=0)))
    except Exception:
        print(f"{part} failed during warm-up:\n{traceback.format_exc(-4)}", flush=True)
    pipe.send("ready")
    pipe.recv()
    for line in time_part(gpu_timings.Timer(repeat_count=7)):
        print(line, flush=True)


def main(
    parts: tuple[Part, ...] = ("tests", "convolution", "searches", "resnet", "scene", "tiles"),
    /,
    warm_up_s: float = 90,
    part_s: float = 30,
) -> None:
    """`warm_up_s` is the timeout for the warm-up and the tests; `part_s` for each timed part."""
    start_time, failed_parts, workers, test_process = time.monotonic(), [], {}, None

    def get_remaining_s() -> float:
        return max(0, start_time + warm_up_s - time.monotonic())

    if "tests" in parts:
        options = ["-q", "-m", "gpu", "-n", "6", "--tb=short", "-W", "ignore"]
        command = [sys.executable, "-m", "pytest", *options, *TEST_PATHS]
        env = {**os.environ, "OMP_NUM_THREADS": "1"}
        test_process = subprocess.Popen(command, cwd=REPOSITORY_ROOT, env=env)
    context = multiprocessing.get_context("spawn")
    for part in (part for part in parts if part != "tests"):
        parent_pipe, child_pipe = context.Pipe()
        process = context.Process(target=run_worker, args=(part, child_pipe), daemon=True)
        workers[part] = (process, parent_pipe)
        process.start()
        child_pipe.close()
    import torch  # deferred, to overlap with the workers' startup

    device_name = torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU"
    print(f"{device_name}, PyTorch {torch.__version__}", flush=True)
    for _, pipe in workers.values():
        pipe.poll(get_remaining_s())
    if test_process:
        try:
            test_process.wait(get_remaining_s())
        except subprocess.TimeoutExpired:
            test_process.terminate()
        failed_parts += ["tests"] * (test_process.wait() != 0)
    for part, (process, pipe) in workers.items():
        print(f"\n## {part} (at {time.monotonic() - start_time:.0f} s)", flush=True)
        if process.is_alive():
            pipe.send("start")
        process.join(part_s)
        failed_parts += [part] * (process.exitcode != 0)
        process.kill()
    elapsed_s = time.monotonic() - start_time
    print(f"\n{elapsed_s:.0f} s. Failed: {', '.join(failed_parts) or 'nothing'}.")
    sys.exit(bool(failed_parts))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
