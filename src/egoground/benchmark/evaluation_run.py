"""The workflow of `egoground eval`: select scans, predict or read results, score, write files."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

from egoground.benchmark.dataset import Dataset, open_dataset
from egoground.benchmark.evaluation import EvaluationProtocol, collect_results, map_class_labels
from egoground.benchmark.report import write_report
from egoground.benchmark.results import (
    SUBMISSION_FIELDS,
    Results,
    align_results,
    has_detections,
    read_results,
    write_results,
    write_submission,
)
from egoground.benchmark.safe_pickle import read_pickle
from egoground.benchmark.submission_metadata import SubmissionMetadata
from egoground.benchmark.summary import EvaluationSummary
from egoground.errors import InputError
from egoground.grounders.base import Grounder, Scene
from egoground.grounders.registry import compute_model_fingerprint, load
from egoground.io.frame_sampling import sample_uniform_indices
from egoground.utils.cache.keys import compute_digest, compute_file_fingerprint
from egoground.utils.cache.store import NO_CACHE
from egoground.utils.file_io import write_file
from egoground.utils.logging import logger
from egoground.utils.output_directory import (
    OutputDirectory,
    acquire_output_directory,
    read_manifest,
    write_manifest,
)

FORMAT, VERSION = "egoground-evaluation", 1
_OUTPUT_FILENAMES = (
    "results.json",
    "scores.json",
    "report.html",
    "test_results.json",
    "submission.pkl",
)


@dataclass(frozen=True)
class EvaluationOutput:
    summary: EvaluationSummary | None
    """None if the split has no labels."""
    paths: dict[str, Path]
    """The files that were written, under "results", "submission", "scores" and "report"."""


@dataclass(frozen=True)
class EvaluationRun:
    """The data and the outputs of an evaluation. The first four fields go to `open_dataset`."""

    data_root: Path
    split: str = "val"
    sentences: str = "full"
    annotations: Path | None = None
    task: Literal["grounding", "detection"] | None = None
    """The default is detection for a detector or its results, and grounding otherwise."""
    max_scans: int | None = None
    """Evaluate at most this many scans, evenly spaced over the split."""
    output_directory: Path | None = None
    """The default is egoground-eval/SPLIT-DIGEST, where the digest covers the settings."""
    miss_count: int = 12
    """The number of misses that the report draws."""
    submission: SubmissionMetadata = field(default_factory=SubmissionMetadata)
    on_summary: Callable[[EvaluationSummary], None] | None = None
    """Called with the scores before the report, which is slow to render, is written."""

    def evaluate_model(
        self,
        model: str | Path | None = None,
        protocol: EvaluationProtocol | None = None,
        *,
        upright: bool = False,
        device: str | None = None,
        worker_count: int = 1,
        thread_count: int | None = None,
    ) -> EvaluationOutput:
        """Evaluate `egoground.load(model, device)`, resuming from the output directory.

        `upright` sets a detector's pitch and roll to zero. `thread_count` is per worker.
        """
        # This imports PyTorch, which scoring a result file does not need.
        from egoground.benchmark.runner import EvaluationJob, run_job

        protocol = protocol or EvaluationProtocol()
        grounder = _load_grounder(model, upright, None, device)
        fingerprint = compute_model_fingerprint(model)
        load_grounder = partial(_load_grounder, model, upright, fingerprint)
        is_detector = grounder.detector_classes is not None
        dataset = self._subsample_scans(self._open_dataset(is_detector).with_images())
        if not dataset.sentences_path:
            map_class_labels(dataset, grounder)  # raises on a mismatch before anything is written
        with self._acquire_directory(
            dataset,
            model=fingerprint,
            views=protocol.views,
            seed=protocol.seed,
            upright=upright,
        ) as directory:
            _check_scans_available(dataset, directory.path)
            scan_count = len(dataset.scan_rows)
            logger.info(
                f"Evaluating {scan_count:,} scan(s). Progress is stored in {directory.path}"
            )
            job = EvaluationJob(dataset, load_grounder, protocol, directory.path, device)
            job.grounder = grounder
            del grounder  # lets the job free it when workers load their copies
            predictions, failed_scans = run_job(job, worker_count, thread_count)
            results = collect_results(dataset, predictions)
            if _needs_submission(dataset):
                return self._write_submission(results, directory)
            paths = {"results": _write_result_list(results, directory)}
            if not dataset.has_labels:
                return EvaluationOutput(None, paths)
            summary = self._score_results(dataset, results, protocol.views, failed_scans)
            name = Path(model or "default").name
            paths |= self._write_scores(dataset, results, summary, name, directory)
            return EvaluationOutput(summary, paths)

    def evaluate_result_file(self, path: Path) -> EvaluationOutput:
        """Score a result list or a submission, without reading images.

        On a split with labels, files are written only if `output_directory` is set.
        """
        results = read_results(path)
        is_detection = has_detections(results)
        if is_detection and self.task == "grounding":
            raise InputError(f"{path} contains detections. Omit --task grounding.")
        dataset = self._subsample_scans(self._open_dataset(is_detection))
        results = align_results(dataset, results, path)
        if dataset.has_labels and not self.output_directory:
            return EvaluationOutput(self._score_results(dataset, results), {})
        with self._acquire_directory(
            dataset, results=compute_file_fingerprint([path])
        ) as directory:
            if _needs_submission(dataset):
                return self._write_submission(results, directory)
            if not dataset.has_labels:
                return EvaluationOutput(None, {"results": _write_result_list(results, directory)})
            summary = self._score_results(dataset, results)
            paths = self._write_scores(dataset, results, summary, path.name, directory)
            return EvaluationOutput(summary, paths)

    def _open_dataset(self, default_to_detection: bool) -> Dataset:
        is_detection = self.task == "detection" if self.task else default_to_detection
        sentences = None if is_detection else self.sentences
        return open_dataset(self.data_root, self.split, sentences, self.annotations)

    def _subsample_scans(self, dataset: Dataset) -> Dataset:
        scan_indices = dataset.scan_rows
        sample = sample_uniform_indices(len(scan_indices), self.max_scans or len(scan_indices))
        return dataset.select_scans(scan_indices[index] for index in sample)

    @contextmanager
    def _acquire_directory(self, dataset: Dataset, **settings: Any) -> Iterator[OutputDirectory]:
        """Lock and yield the output directory, which must be empty or have the same settings."""
        settings = {"data": dataset.compute_fingerprint(), "scans": self.max_scans, **settings}
        default_name = f"{self.split}-{compute_digest(settings)[:8]}"
        path = (self.output_directory or Path("egoground-eval", default_name)).expanduser()
        manifest_path = path / "run.json"
        manifest = {"format": FORMAT, "version": VERSION, **settings}
        with acquire_output_directory(manifest_path) as directory:
            if (stored_manifest := read_manifest(manifest_path)) is None:
                write_manifest(manifest_path, manifest)
            elif keys := [key for key in manifest if stored_manifest.get(key) != manifest[key]]:
                raise InputError(
                    f"{path} contains an evaluation that differs in its {', '.join(keys)}. "
                    "Choose another --out, or remove that directory."
                )
            directory.remove_temp_files()
            directory.check_unmodified(*_OUTPUT_FILENAMES)
            yield directory

    def _score_results(
        self,
        dataset: Dataset,
        results: Results,
        views: str | None = None,
        failed_scans: Sequence[str] = (),
    ) -> EvaluationSummary:
        summary = EvaluationSummary.from_results(dataset, results, views, failed_scans)
        if self.on_summary:
            self.on_summary(summary)
        return summary

    def _write_scores(
        self,
        dataset: Dataset,
        results: Results,
        summary: EvaluationSummary,
        name: str,
        directory: OutputDirectory,
    ) -> dict[str, Path]:
        with directory.replace_file("scores.json") as scores_path:
            write_file(scores_path, json.dumps(summary.to_dict()) + "\n")
        title = f"{name} on {(dataset.sentences_path or dataset.infos_path).name}"
        with directory.replace_file("report.html") as report_path:
            write_report(report_path, title, summary, results, self.miss_count)
        logger.info(f"The report is {report_path}")
        return {"scores": scores_path, "report": report_path}

    def _write_submission(self, results: Results, directory: OutputDirectory) -> EvaluationOutput:
        """Write both files. Metadata left at its default keeps the stored submission's value."""
        with directory.replace_file("test_results.json") as results_path:
            write_results(results_path, results, official=True)
        with directory.replace_file("submission.pkl") as submission_path:
            stored_fields = read_pickle(submission_path) if submission_path.exists() else {}
            metadata, defaults = asdict(self.submission), asdict(SubmissionMetadata())
            for name, key in zip(defaults, SUBMISSION_FIELDS, strict=True):
                if metadata[name] == defaults[name]:
                    metadata[name] = stored_fields.get(key, defaults[name])
            write_submission(submission_path, results, metadata.values())
        if not_run_count := sum(prediction is None for prediction in results):
            logger.warning(
                f"{not_run_count:,} of {len(results):,} sentences were not run. They have "
                "placeholder boxes, and will count as misses."
            )
        if flags := [f"--{name}" for name, value in metadata.items() if not value]:
            logger.warning(f"Before submitting, run this again with {', '.join(flags)}.")
        return EvaluationOutput(None, {"results": results_path, "submission": submission_path})


def _needs_submission(dataset: Dataset) -> bool:
    return dataset.sentences_path is not None and not dataset.has_labels


def _write_result_list(results: Results, directory: OutputDirectory) -> Path:
    with directory.replace_file("results.json") as path:
        write_results(path, results)
    return path


def _check_scans_available(dataset: Dataset, directory: Path) -> None:
    """Reject a rerun that lacks the images of evaluated scans, whose results it would drop."""
    prefixes = (path.name.partition("-")[0] for path in directory.glob("scans/*.npz"))
    stored_indices = set(map(int, filter(str.isdecimal, prefixes)))
    if missing_indices := stored_indices - set(dataset.scan_rows):
        raise InputError(
            f"{directory} has results for {len(missing_indices):,} scan(s) that this run excludes, "
            f"such as {dataset.scan_names[min(missing_indices)]}. Restore the scans' images, or "
            "choose another --out."
        )


def _load_grounder(
    model: str | Path | None, upright: bool, expected_fingerprint: str | None, device: str | None
) -> Grounder[Scene]:
    grounder = load(model, device, cache=NO_CACHE)
    if expected_fingerprint and expected_fingerprint != compute_model_fingerprint(model):
        raise InputError(f"{model} was replaced during the evaluation. Evaluate a copy of it.")
    return grounder.with_upright_boxes() if upright else grounder
