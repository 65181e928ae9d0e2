"""Resumable prediction in one or several processes, with one stored file per scan."""

import multiprocessing
import signal
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path
from typing import Any

import numpy as np
import torch

from egoground.benchmark.dataset import Dataset
from egoground.benchmark.evaluation import (
    EvaluationProtocol,
    PredictionsByScan,
    ScanEvaluationError,
    make_empty_predictions,
    predict_scan,
)
from egoground.benchmark.results import BenchmarkPrediction
from egoground.benchmark.sources import list_image_files
from egoground.errors import InputError
from egoground.grounders.base import Grounder
from egoground.utils.cache.code_fingerprint import compute_code_fingerprint
from egoground.utils.cache.keys import compute_digest, compute_file_fingerprint
from egoground.utils.file_io import write_atomically
from egoground.utils.logging import logger
from egoground.utils.workers import exit_with_parent

_LOG_INTERVAL_S = 30

_ScanResult = tuple[int, list[BenchmarkPrediction] | ScanEvaluationError]
"""A scan index, and its predictions or the error that prevented them."""


@dataclass
class EvaluationJob:
    """Everything that a process needs to predict any scan and store the predictions."""

    dataset: Dataset
    load_grounder: Callable[[str | None], Grounder[Any]]
    """Loads the model on a device. Each worker calls it, so it must be picklable."""
    protocol: EvaluationProtocol
    output_directory: Path
    device: str | None = None

    @cached_property
    def grounder(self) -> Grounder[Any]:
        return self.load_grounder(self.device)

    @cached_property
    def code_fingerprint(self) -> str:
        return compute_code_fingerprint(__name__, *self.grounder.get_source_modules())

    def get_prediction_path(self, scan_index: int) -> Path:
        """Return a path whose name changes with the scan's image files and with the code."""
        image_files = list_image_files(self.dataset.root, self.dataset.scans[scan_index])
        digest = compute_digest(self.code_fingerprint, compute_file_fingerprint(image_files))
        return self.output_directory / "scans" / f"{scan_index}-{digest[:16]}.npz"

    def process_scan(self, scan_index: int) -> _ScanResult:
        path = self.get_prediction_path(scan_index)
        try:
            predictions = predict_scan(self.dataset, scan_index, self.grounder, self.protocol)
        except ScanEvaluationError as error:
            return scan_index, error
        _save_predictions(path, predictions)
        return scan_index, predictions


def run_job(
    job: EvaluationJob, worker_count: int = 1, thread_count: int | None = None
) -> tuple[PredictionsByScan, list[str]]:
    """Return the predictions for all scans, and the names of the scans that the model failed on."""
    dataset, scan_count = job.dataset, len(job.dataset.scan_rows)
    predictions: PredictionsByScan = {
        index: stored_predictions
        for index in dataset.scan_rows
        if (stored_predictions := _load_predictions(job.get_prediction_path(index))) is not None
    }
    if predictions:
        logger.info(f"Resuming: {len(predictions):,} of {scan_count:,} scans are done.")
    pending_indices = [index for index in dataset.scan_rows if index not in predictions]
    worker_count = min(worker_count, len(pending_indices))
    if worker_count > 1:
        results = _process_in_workers(job, pending_indices, worker_count, thread_count)
    else:
        if thread_count:
            torch.set_num_threads(thread_count)
        results = map(job.process_scan, pending_indices)

    failed_scans, start_s, last_log_s = [], time.monotonic(), -np.inf
    for done_count, (index, result) in enumerate(results, start=1):
        if isinstance(result, ScanEvaluationError):
            logger.warning(str(result))
            failed_scans.append(dataset.scan_names[index])
            result = make_empty_predictions(dataset, index)
        predictions[index] = result
        remaining_count = len(pending_indices) - done_count
        if remaining_count and time.monotonic() - last_log_s > _LOG_INTERVAL_S:
            last_log_s = time.monotonic()
            eta = timedelta(seconds=round((last_log_s - start_s) / done_count * remaining_count))
            logger.info(f"{len(predictions):,} of {scan_count:,} scans; about {eta} remaining")
    if len(failed_scans) == len(predictions):
        raise InputError("The model failed on every scan; see the warnings above.")
    return predictions, sorted(failed_scans)


def _process_in_workers(
    job: EvaluationJob, scan_indices: Sequence[int], worker_count: int, thread_count: int | None
) -> Iterator[_ScanResult]:
    context = multiprocessing.get_context("spawn")  # neither CUDA nor OpenMP is fork-safe
    del job.grounder  # frees its memory; each worker loads a copy
    thread_count = thread_count or max(1, torch.get_num_threads() // worker_count)
    # `replace` drops the code fingerprint, so that each worker hashes the code that it runs.
    initargs = (replace(job), thread_count, context.Value("i"))
    executor = ProcessPoolExecutor(worker_count, context, _initialize_worker, initargs)
    try:
        futures = [executor.submit(_process_scan_in_worker, index) for index in scan_indices]
        for future in as_completed(futures):
            yield future.result()
    except BrokenProcessPool as error:
        raise InputError(
            "A worker was killed, most likely for lack of memory. Run again with fewer --workers; "
            f"the finished scans are stored in {job.output_directory}."
        ) from error
    finally:
        executor.shutdown(cancel_futures=True)


_worker_job: EvaluationJob


def _initialize_worker(job: EvaluationJob, thread_count: int, counter: "Synchronized[int]") -> None:
    global _worker_job
    _worker_job = job
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # exit on Ctrl-C without a traceback
    torch.set_num_threads(thread_count)
    with counter.get_lock():
        worker_index, counter.value = counter.value, counter.value + 1
    if job.device in (None, "cuda") and torch.cuda.is_available():
        job.device = f"cuda:{worker_index % torch.cuda.device_count()}"
    exit_with_parent()


def _process_scan_in_worker(scan_index: int) -> _ScanResult:
    return _worker_job.process_scan(scan_index)


def _save_predictions(path: Path, predictions: list[BenchmarkPrediction]) -> None:
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(prediction, name) for prediction in predictions])
        for name, value in vars(predictions[0]).items()
        if value is not None
    }
    end_offsets = np.cumsum([len(prediction.scores) for prediction in predictions])
    with write_atomically(path) as temp_path:
        np.savez(temp_path, ends=end_offsets, **arrays)


def _load_predictions(path: Path) -> list[BenchmarkPrediction] | None:
    """Return None if `path` is missing or corrupt."""
    try:
        with np.load(path) as file:
            names = [name for name in ("boxes", "scores", "labels") if name in file]
            columns = [np.split(file[name], file["ends"][:-1]) for name in names]
    except (OSError, ValueError, LookupError, EOFError, zipfile.BadZipFile):
        return None
    return [BenchmarkPrediction(*arrays) for arrays in zip(*columns, strict=True)]
