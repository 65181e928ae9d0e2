"""In-process evaluation of a grounder or a detector on a dataset.

To distribute the work, each process calls `predict_dataset` on `dataset.select_scans(...)`. Scoring
`collect_results` of the merged dictionaries gives the same metrics as `evaluate`.
"""

import logging
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import numpy as np
from jaxtyping import Int

from egoground.benchmark.dataset import Dataset
from egoground.benchmark.results import MAX_BOXES_PER_SENTENCE, BenchmarkPrediction, Results
from egoground.benchmark.summary import score_results
from egoground.benchmark.view_sampling import sample_official_indices
from egoground.errors import InputError
from egoground.grounders.base import Grounder, SceneT
from egoground.grounders.query_validation import MAX_TEXT_LENGTH
from egoground.io.frame_sampling import CorruptFrameError
from egoground.utils.logging import logger, track_progress

PredictionsByScan = dict[int, list[BenchmarkPrediction]]
"""By scan index: one prediction per sentence, or a single one for detection."""
SceneProvider = Callable[[int, np.random.Generator], SceneT]
"""Maps a scan index and its RNG to its scene, for callers that need not decode the frames."""


@dataclass(frozen=True)
class EvaluationProtocol:
    """The settings of an evaluation that can affect its predictions."""

    views: Literal["official", "own"] = "official"
    """The benchmark's 50 views, for comparable metrics, or the views that the model selects."""
    seed: int = 0
    """Seeds the sampling of views and points, together with each scan's name."""
    batch_size: int | None = None
    """Sentences per forward pass. The default is `Grounder.preferred_batch_size`."""

    def __post_init__(self) -> None:
        if self.seed < 0:
            raise InputError(f"seed is {self.seed}; it must be at least 0.")
        if self.batch_size is not None and self.batch_size < 1:
            raise InputError(f"batch_size is {self.batch_size}; it must be at least 1.")


class ScanEvaluationError(InputError):
    """The model failed on one scan, whose sentences count as misses."""


def evaluate(
    dataset: Dataset, grounder: Grounder[SceneT], protocol: EvaluationProtocol | None = None
) -> dict[str, float]:
    """Run `grounder` on each scan of `dataset`, and return the benchmark's metrics as fractions.

    `dataset` comes from `egoground.benchmark.dataset.open_dataset` and must have labels.
    `protocol` defaults to the benchmark's 50 views and seed 0.

    With sentences, the keys are the top-10 hit rate per group and IoU threshold, such as
    "Overall@0.25", and the top-1 hit rate, such as "Overall-top1@0.25". A dataset that was opened
    without sentences is scored for detection, under keys such as "mAP_0.25".

    A scan on which the model raises `InputError` is logged and counts as missed. A corrupt frame
    raises `InputError`. No scene is cached and no result is written; for a resumable evaluation
    with a report, use `egoground.benchmark.evaluation_run.EvaluationRun`.
    """
    results = collect_results(dataset, predict_dataset(dataset, grounder, protocol))
    return score_results(dataset, results).compute_metrics()


def predict_dataset(
    dataset: Dataset,
    grounder: Grounder[SceneT],
    protocol: EvaluationProtocol | None = None,
    scene_provider: SceneProvider[SceneT] | None = None,
) -> PredictionsByScan:
    """Run `predict_scan` on each scan. A scan that the model fails on gets empty predictions."""
    protocol = protocol or EvaluationProtocol()
    predictions = {}
    for index in track_progress(dataset.scan_rows, "Evaluating"):
        try:
            predictions[index] = predict_scan(dataset, index, grounder, protocol, scene_provider)
        except ScanEvaluationError as error:
            logger.warning(str(error))
            predictions[index] = make_empty_predictions(dataset, index)
    return predictions


def collect_results(
    dataset: Dataset, predictions_by_scan: Mapping[int, list[BenchmarkPrediction]]
) -> Results:
    """Order the predictions as in a result file, with None for entries that were not run."""
    if not dataset.sentences_path:
        return [
            predictions_by_scan[scan_index][0] if scan_index in predictions_by_scan else None
            for scan_index in range(len(dataset.scans))
        ]
    results: Results = [None] * dataset.sentence_table.total_count
    for scan_index, predictions in predictions_by_scan.items():
        file_indices = dataset.sentence_table.file_indices[dataset.sentences_of(scan_index)]
        for file_index, prediction in zip(file_indices, predictions, strict=True):
            results[file_index] = prediction
    return results


def make_empty_predictions(dataset: Dataset, scan_index: int) -> list[BenchmarkPrediction]:
    if not dataset.sentences_path:
        return [BenchmarkPrediction(np.empty((0, 9)), np.empty(0), np.empty(0, int))]
    sentence_count = len(dataset.sentences_of(scan_index))
    return [BenchmarkPrediction(np.empty((0, 9)), np.empty(0))] * sentence_count


def predict_scan(
    dataset: Dataset,
    scan_index: int,
    grounder: Grounder[SceneT],
    protocol: EvaluationProtocol,
    scene_provider: SceneProvider[SceneT] | None = None,
) -> list[BenchmarkPrediction]:
    """Return one scan's predictions, which depend on neither the scan order nor the process."""
    label_map = None if dataset.sentences_path else map_class_labels(dataset, grounder)
    scan = dataset.scan(scan_index)
    rng = np.random.default_rng([protocol.seed, zlib.crc32(ascii(scan.name).encode())])
    is_official = protocol.views == "official"
    frame_indices = sample_official_indices(len(scan), rng) if is_official else None
    try:
        if scene_provider:
            scene = scene_provider(scan_index, rng)
        else:
            with _suppress_info_logs():
                scene = grounder.encode_aligned_scan(scan, frame_indices, int(rng.integers(2**32)))
        if label_map is not None:
            return [_predict_detections(grounder, scene, label_map)]
        sentences = (dataset.sentences[index] for index in dataset.sentences_of(scan_index))
        texts = [sentence.text[:MAX_TEXT_LENGTH] for sentence in sentences]
        batch_size = protocol.batch_size or grounder.preferred_batch_size
        return _predict_sentences(grounder, scene, texts, batch_size)
    except CorruptFrameError:
        raise
    except InputError as error:
        raise ScanEvaluationError(
            f"The model failed on {scan.name}, which counts as missed: {error}"
        ) from error


def map_class_labels(dataset: Dataset, grounder: Grounder[SceneT]) -> Int[np.ndarray, "classes"]:
    """Return the dataset's detection label for each class of a detector, or -1 if it has none."""
    if (classes := grounder.detector_classes) is None:
        raise InputError("This model is not a detector. Pass one, or use --task grounding.")
    dataset_names = dataset.categories.detection_names
    # The official files spell one class as both "step" and "steps".
    labels = {name.replace("steps", "step"): label for label, name in enumerate(dataset_names)}
    label_map = np.array([labels.get(name.replace("steps", "step"), -1) for name in classes.names])
    if (label_map >= 0).any():
        return label_map
    if classes.names or classes.count != len(dataset_names):
        raise InputError(
            f"The detector's {classes.count} classes do not match the {len(dataset_names)} of "
            f"{dataset.infos_path}. Evaluate it on a dataset with the classes it was trained on."
        )
    return np.arange(len(dataset_names))


@contextmanager
def _suppress_info_logs() -> Iterator[None]:
    """Hide the per-scan messages of encoding, since a dataset has thousands of scans."""
    level = logger.level
    logger.setLevel(max(level, logging.WARNING))
    try:
        yield
    finally:
        logger.setLevel(level)


def _predict_sentences(
    grounder: Grounder[SceneT], scene: SceneT, texts: list[str], batch_size: int
) -> list[BenchmarkPrediction]:
    unique_texts = sorted(set(texts), key=lambda text: (len(text), text))  # minimizes padding
    predictions_by_text = {}
    for start in range(0, len(unique_texts), batch_size):
        batch = unique_texts[start : start + batch_size]
        for answer in grounder.locate_batch(scene, batch, MAX_BOXES_PER_SENTENCE):
            prediction = BenchmarkPrediction.from_boxes(answer.boxes, answer.scores)
            predictions_by_text[answer.text] = prediction
    return [predictions_by_text[text] for text in texts]


def _predict_detections(
    grounder: Grounder[SceneT], scene: SceneT, label_map: Int[np.ndarray, "classes"]
) -> BenchmarkPrediction:
    detections = grounder.detect_objects(scene)
    box_params, labels = detections.boxes.to_9dof().round(6), label_map[detections.labels]
    is_valid = (labels >= 0) & np.isfinite(box_params).all(axis=1)
    scores = detections.scores.astype(float)
    return BenchmarkPrediction(box_params[is_valid], scores[is_valid], labels[is_valid])
