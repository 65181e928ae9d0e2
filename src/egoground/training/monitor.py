"""Progress bar, log messages and TensorBoard scalars of a training run."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from egoground.training.sampler import BatchSampler
from egoground.training.trainer import StepResult
from egoground.utils.logging import logger

_LOG_INTERVAL_S = 60.0


class TrainingMonitor:
    """Reports progress on rank 0. Step numbers are 1-based."""

    def __init__(self, log_directory: Path, sampler: BatchSampler, completed_steps: int) -> None:
        self.sampler = sampler
        log_directory.mkdir(exist_ok=True)
        self.events_path = log_directory / f"events.out.tfevents.{time.time():.6f}"
        self._write_event(file_version="brain.Event:2")
        # Purge the events that an interrupted run logged after its last saved state.
        self._write_event(step=completed_steps + 1, session_log=SessionLog(status=SessionLog.START))
        console = Console(stderr=True)
        self.progress_bar = Progress(
            *Progress.get_default_columns(),
            MofNCompleteColumn(),
            console=console,
            transient=True,
            disable=not (console.is_terminal or console.is_jupyter),
            speed_estimate_period=1800,
        )
        self.task_id = self.progress_bar.add_task(
            "Training", total=sampler.total_steps, completed=completed_steps
        )
        self.last_log_time_s, self.last_step_time_s = -math.inf, time.monotonic()

    @contextmanager
    def show_progress(self) -> Iterator[None]:
        with self.progress_bar:
            yield

    @contextmanager
    def pause_progress(self) -> Iterator[None]:
        """Hide the progress bar while a log message or another progress bar is printed."""
        if not self.progress_bar.disable:  # stopping a disabled bar prints an empty line
            self.progress_bar.stop()
        yield
        self.progress_bar.start()

    def log_step(self, step: int, learning_rate: float, result: StepResult) -> None:
        now_s, total_loss = time.monotonic(), sum(result.losses.values())
        items_per_s = self.sampler.recipe.batch / max(now_s - self.last_step_time_s, 1e-6)
        self.last_step_time_s = now_s
        if not result.non_finite_samples:
            self._write_scalars("loss", {"total": total_loss, **result.losses}, step)
            step_scalars = {
                "rate": learning_rate,
                "gradient_norm": result.gradient_norm,
                "items_per_s": items_per_s,
            }
            self._write_scalars("step", step_scalars, step)
        epoch = math.ceil(step / self.sampler.epoch_steps)
        description = f"Epoch {epoch}/{self.sampler.recipe.epochs}, loss {total_loss:.3f}"
        self.progress_bar.update(self.task_id, completed=step, description=description)
        if self.progress_bar.disable and now_s - self.last_log_time_s >= _LOG_INTERVAL_S:
            logger.info(f"{description}, step {step:,}/{self.sampler.total_steps:,}")
            self.last_log_time_s = now_s

    def log_validation(self, step: int, metrics: Mapping[str, float]) -> None:
        self._write_scalars("val", metrics, step)
        self.last_step_time_s = time.monotonic()

    def _write_scalars(self, tag_prefix: str, scalars: Mapping[str, float], step: int) -> None:
        values = [
            Summary.Value(tag=f"{tag_prefix}/{name}", simple_value=value)
            for name, value in scalars.items()
        ]
        self._write_event(step=step, summary=Summary(value=values))

    def _write_event(self, **fields: Any) -> None:
        """Append in this thread: `SummaryWriter`'s thread dies with a traceback on a full disk."""
        try:
            with self.events_path.open("ab") as file:
                RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
        except OSError as error:
            error.filename = str(self.events_path)
            raise
