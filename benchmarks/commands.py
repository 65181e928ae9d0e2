"""Wall time and peak memory of each command as a process, at 1x and 10x a typical input size.

    python benchmarks/commands.py [CASE ...]

The inputs are rendered on the first run, and cached. docs/figures.md describes each row.
"""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Self

import tyro
from platformdirs import user_cache_path

SIZES = (1, 10)
FRAME_COUNT, SENTENCE_COUNT = 300, 10_000
"""Frames per capture and sentences per split at size 1."""
QUERY_COUNT = 20
BENCHMARKS_DIRECTORY = Path(__file__).parent
INPUT_DIRECTORY = user_cache_path("egoground") / "benchmark-inputs"


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_gib: float | None = None

    def __str__(self) -> str:
        duration = f"{1000 * self.seconds:.0f} ms" if self.seconds < 1 else f"{self.seconds:.1f} s"
        return duration if self.peak_gib is None else f"{duration}, {self.peak_gib:.2f} GiB"


Measurements = dict[str, Measurement]


class CommandProcess:
    """A running command. It inherits this script's peak RSS, so the script imports little."""

    def __init__(self, cache_directory: Path, *arguments: object) -> None:
        self.command = [sys.executable, "-m", "egoground", *map(str, arguments)]
        self.cache_directory = cache_directory

    def __enter__(self) -> Self:
        self.stderr_file, self.start_s = tempfile.TemporaryFile("w+"), time.perf_counter()
        self.popen = subprocess.Popen(
            self.command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.stderr_file,
            text=True,
            env=os.environ | {"EGOGROUND_CACHE": str(self.cache_directory)},
        )
        return self

    def __exit__(self, *_: object) -> None:
        with self.stderr_file, self.popen:
            self.popen.kill()

    @property
    def elapsed_s(self) -> float:
        return time.perf_counter() - self.start_s

    def read_line(self) -> str:
        if line := self.popen.stdout.readline():
            return line
        self.wait_for_exit()
        sys.exit(f"{' '.join(self.command)} exited without the expected output.")

    def time_request(self, text: str) -> float:
        start_s = self.elapsed_s
        print(text, file=self.popen.stdin, flush=True)
        self.read_line()
        return self.elapsed_s - start_s

    def wait_for_exit(self) -> Measurement:
        self.popen.stdin.close()
        self.popen.stdout.read()
        _, status, usage = os.wait4(self.popen.pid, 0)
        self.popen.returncode = os.waitstatus_to_exitcode(status)
        if self.popen.returncode not in (0, -signal.SIGTERM):
            self.stderr_file.seek(0)
            sys.exit(f"{' '.join(self.command)} failed:\n{self.stderr_file.read()}")
        return Measurement(
            self.elapsed_s, usage.ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)
        )


@dataclass
class BenchmarkContext:
    inputs: Path
    size: int
    temp_directory: Path
    cached_models: set[str] = field(default_factory=set)

    @property
    def capture(self) -> Path:
        return self.inputs / f"capture-{self.size}"

    @property
    def data_root(self) -> Path:
        return self.inputs / f"data-{self.size}"

    def start_command(self, *arguments: object, cache_name: str = "default") -> CommandProcess:
        return CommandProcess(self.temp_directory / f"cache-{cache_name}", *arguments)

    def run_command(self, *arguments: object, cache_name: str = "default") -> Measurement:
        with self.start_command(*arguments, cache_name=cache_name) as process:
            return process.wait_for_exit()

    def warm_cache(self) -> None:
        """Cache the default grounder's scene, for the cases that exclude the encoding time."""
        if "default" not in self.cached_models:
            self.run_command("locate", self.capture, "the chair")
            self.cached_models.add("default")


def measure_startup(context: BenchmarkContext) -> Measurements:
    return {"start-up": context.run_command("--help")}


def measure_check(context: BenchmarkContext) -> Measurements:
    return {"`check`": context.run_command("check", context.capture)}


def measure_locate(name: str, context: BenchmarkContext) -> Measurements:
    model = context.inputs / "full.safetensors" if name == "full" else name
    first_text, *query_texts, last_text = (
        (context.inputs / "sentences.txt").read_text().splitlines()
    )
    command = ("locate", "--model", model, "--json", context.capture)
    with context.start_command(*command, "-", cache_name=name) as process:
        process.time_request(first_text)
        first_s = process.elapsed_s
        latency_s = statistics.median(map(process.time_request, query_texts[:QUERY_COUNT]))
        process_total = process.wait_for_exit()
    context.cached_models.add(name)
    return {
        f"`locate`, {name}: first answer": replace(process_total, seconds=first_s),
        f"`locate`, {name}: query latency": Measurement(latency_s),
        f"`locate`, {name}: second call": context.run_command(*command, last_text, cache_name=name),
    }


def measure_eval(context: BenchmarkContext) -> Measurements:
    command = ("eval", context.data_root)
    flags = ("--scans", context.size, "--out", context.temp_directory / "eval")
    return {
        "`eval`, default": context.run_command(*command, *flags, cache_name="eval"),
        "`eval --results`": context.run_command(
            *command, "--results", context.data_root / "a.json"
        ),
    }


def measure_train(context: BenchmarkContext) -> Measurements:
    command = ["train", context.data_root, "--preset", "small", "--validation.every", 0]
    command += ["--epochs", 1, "--epoch-steps", 2 * context.size, "--batch", 48]
    command += ["--out", context.temp_directory / "run"]
    command += ["--features", context.temp_directory / "features"]
    return {"`train`": context.run_command(*command, cache_name="train")}


def measure_ensemble(context: BenchmarkContext) -> Measurements:
    result_paths = (context.data_root / "a.json", context.data_root / "b.json")
    output_path = context.temp_directory / "fused.json"
    return {"`ensemble`": context.run_command("ensemble", *result_paths, "--out", output_path)}


def measure_synth(context: BenchmarkContext) -> Measurements:
    flags = ("--rooms", 2 * context.size, "--val-rooms", 0, "--shapes")
    return {"`synth`": context.run_command("synth", context.temp_directory / "rooms", *flags)}


def measure_label(context: BenchmarkContext) -> Measurements:
    context.warm_cache()
    output_directory = context.temp_directory / "labeled"
    return {"`label`": context.run_command("label", context.capture, "--out", output_directory)}


def measure_view(context: BenchmarkContext) -> Measurements:
    sys.path.append(str(BENCHMARKS_DIRECTORY.parent / "tests"))
    from support.browser import open_browser_page, take_screenshot

    context.warm_cache()
    center_region = {"x": 200, "y": 200, "width": 300, "height": 300}
    with (
        open_browser_page() as page,
        context.start_command("view", context.capture, "--port", 0) as process,
    ):
        page.goto(process.read_line().strip(), wait_until="domcontentloaded")
        deadline_s = process.elapsed_s + 120
        # The canvas is grayscale until the point cloud is rendered.
        while (take_screenshot(page, clip=center_region).std(axis=2) > 4).mean() < 0.05:
            if process.elapsed_s > deadline_s:
                sys.exit("The viewer rendered no point cloud in 120 s.")
            time.sleep(0.1)
        first_frame_s = process.elapsed_s
        page.close()
        process.popen.terminate()  # a background job ignores SIGINT
        return {"`view`, first frame": replace(process.wait_for_exit(), seconds=first_frame_s)}


CASES: dict[str, Callable[[BenchmarkContext], Measurements]] = {
    "start-up": measure_startup,
    "check": measure_check,
    **{name: partial(measure_locate, name) for name in ("default", "small", "full")},
    "eval": measure_eval,
    "train": measure_train,
    "ensemble": measure_ensemble,
    "synth": measure_synth,
    "label": measure_label,
    "view": measure_view,
}


def format_table_rows(measurements_by_size: list[Measurements]) -> Iterator[str]:
    for name in measurements_by_size[0]:
        row = [measurements[name] for measurements in measurements_by_size]
        yield f"| {name} | {' | '.join(map(str, row))} |"


def main(
    cases: tuple[tyro.extras.literal_type_from_choices(CASES), ...] = tuple(CASES),
    /,
    inputs: Path = INPUT_DIRECTORY,
    sizes: tuple[tyro.extras.literal_type_from_choices(SIZES), ...] = SIZES,
) -> None:
    subprocess.run([sys.executable, BENCHMARKS_DIRECTORY / "command_inputs.py", inputs], check=True)
    print(f"| Command | {' | '.join(f'Size {size}' for size in sizes)} |")
    print("|---" * (1 + len(sizes)) + "|")
    with tempfile.TemporaryDirectory() as temp_directory:
        contexts = [
            BenchmarkContext(inputs, size, Path(temp_directory, str(size))) for size in sizes
        ]
        for name in filter(cases.__contains__, CASES):
            print(
                *format_table_rows([CASES[name](context) for context in contexts]),
                sep="\n",
                flush=True,
            )


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
