"""Predictions, and the benchmark's two file formats for them: result list and submission."""

import pickle
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NotRequired, Self

import numpy as np
from jaxtyping import Float, Int
from pydantic import StrictBool, TypeAdapter, ValidationError
from pydantic_core import to_json
from typing_extensions import TypedDict  # pydantic rejects typing's before Python 3.12

from egoground.benchmark.dataset import Dataset
from egoground.benchmark.json_stream import format_validation_error, iterate_json_list
from egoground.benchmark.safe_pickle import read_pickle
from egoground.errors import InputError
from egoground.geometry.boxes import Boxes
from egoground.utils.file_io import write_atomically

MAX_BOXES_PER_SENTENCE = 20
"""The test server expects exactly this many."""
MIN_EDGE_M = 0.02
"""A box with a shorter edge in a sentence's top 10 can crash the official scorer."""
SUBMISSION_FIELDS = ("method", "team", "authors", "e-mail", "institution", "country")

_PLACEHOLDER_BOX = [0.0] * 3 + [MIN_EDGE_M] * 3 + [0.0] * 3


@dataclass(frozen=True, eq=False)
class BenchmarkPrediction:
    """Boxes in the aligned frame for one sentence or, with `labels`, one scan's detections."""

    boxes: Float[np.ndarray, "n 9"]
    scores: Float[np.ndarray, "n"]
    labels: Int[np.ndarray, "n"] | None = None

    @classmethod
    def from_boxes(cls, boxes: Boxes, scores: Float[np.ndarray, "n"]) -> Self:
        return cls.from_box_params(boxes[:MAX_BOXES_PER_SENTENCE].to_9dof(), scores)

    @classmethod
    def from_box_params(
        cls, box_params: Float[np.ndarray, "n 9"], scores: Float[np.ndarray, "n"]
    ) -> Self:
        """Truncate, round and clamp ranked boxes as in a result file, so both score the same."""
        box_params = box_params[:MAX_BOXES_PER_SENTENCE].round(6)
        box_params[:, 3:6] = box_params[:, 3:6].clip(MIN_EDGE_M)
        # The scorer sorts by score. Non-increasing scores preserve the grounder's ranking.
        return cls(box_params, np.minimum.accumulate(scores[:MAX_BOXES_PER_SENTENCE].astype(float)))

    def select_top_k(self, k: int) -> "BenchmarkPrediction":
        indices = np.argsort(-self.scores, kind="stable")[:k]
        return BenchmarkPrediction(self.boxes[indices], self.scores[indices])


Results = list[BenchmarkPrediction | None]
"""One entry per sentence of the file, or per scan. None means not run, and is not scored."""


class _ResultEntry(TypedDict):
    """A record of a result file. NumPy validates the arrays, which a pickle may store directly."""

    bboxes_3d: Any
    scores_3d: Any
    labels_3d: NotRequired[Any]
    not_run: NotRequired[StrictBool]


_ENTRY_ADAPTER = TypeAdapter(_ResultEntry)


def read_results(path: Path) -> Results:
    """Read a JSON result list or, if `path` ends in .pkl or .pickle, a submission."""
    results: Results = []
    is_pickle = path.suffix.lower() in (".pkl", ".pickle")
    for item in _read_pickled_entries(path) if is_pickle else iterate_json_list(path):
        try:
            results.append(_parse_entry(_ENTRY_ADAPTER.validate_python(item)))
        except (ValueError, TypeError, AttributeError, OverflowError) as error:
            cause = format_validation_error(error) if isinstance(error, ValidationError) else error
            raise InputError(
                f"Entry {len(results)} of {path} is invalid ({cause}). Each entry needs "
                "`bboxes_3d` of shape (n, 9) and `scores_3d` of shape (n,)."
            ) from error
    return results


def _read_pickled_entries(path: Path) -> list[Any]:
    content = read_pickle(path)
    entries = content.get("results") if isinstance(content, dict) else content
    if not isinstance(entries, list):
        raise InputError(f"{path} has no list of `results`. Pass a submission or a result list.")
    return entries


def _parse_entry(entry: _ResultEntry) -> BenchmarkPrediction | None:
    if entry.get("not_run"):
        return None
    boxes, scores = np.asarray(entry["bboxes_3d"], float), np.asarray(entry["scores_3d"], float)
    boxes = boxes if boxes.size else np.empty((0, 9))
    if scores.ndim != 1 or boxes.shape != (len(scores), 9):
        raise ValueError(f"its boxes have shape {boxes.shape} and its scores {scores.shape}")
    if not (np.isfinite(boxes).all() and np.isfinite(scores).all()):
        raise ValueError("a number is not finite")
    labels = None if entry.get("labels_3d") is None else np.asarray(entry["labels_3d"], np.int64)
    if labels is not None and labels.shape != scores.shape:
        raise ValueError(f"it has {labels.size} labels for {len(scores)} boxes")
    return BenchmarkPrediction(boxes, scores, labels)


def align_results(dataset: Dataset, results: Results, path: Path) -> Results:
    """Return `results`, read from `path`, with one entry per sentence of the file or per scan.

    The official code writes no entry for an unresolved sentence, so None is inserted there.
    """
    table = dataset.sentence_table
    if not dataset.sentences_path:
        expected_count, description = len(dataset.scans), f"scans in {dataset.infos_path}"
    else:
        expected_count, description = table.total_count, f"sentences in {dataset.sentences_path}"
        if len(results) == len(dataset.sentences) < expected_count:
            results_by_index = dict(zip(table.file_indices.tolist(), results, strict=True))
            return [results_by_index.get(file_index) for file_index in range(expected_count)]
    if len(results) != expected_count:
        raise InputError(
            f"{path} has {len(results):,} entries for the {expected_count:,} {description}. "
            "Entries are matched by index, so check --split and --sentences."
        )
    return results


def has_detections(results: Results) -> bool:
    return any(prediction is not None and prediction.labels is not None for prediction in results)


def write_results(path: Path, results: Results, official: bool = False) -> None:
    """Write a JSON result list. `official` pads each entry to `MAX_BOXES_PER_SENTENCE` boxes."""
    entries = map(_make_official_entry if official else _make_entry, results)
    with write_atomically(path) as temp_path, temp_path.open("wb") as file:
        file.write(b"[")
        for index, entry in enumerate(entries):
            file.write(b"," * (index > 0) + b"\n" + to_json(entry, inf_nan_mode="null"))
        file.write(b"\n]\n")


def write_submission(path: Path, results: Results, metadata: Iterable[str]) -> None:
    """Write the test server's pickle. `metadata` has the values of `SUBMISSION_FIELDS`."""
    submission: dict[str, Any] = dict(zip(SUBMISSION_FIELDS, metadata, strict=True))
    submission["results"] = list(map(_make_official_entry, results))
    with write_atomically(path) as temp_path, temp_path.open("wb") as file:
        pickle.dump(submission, file, protocol=2)


def _make_entry(prediction: BenchmarkPrediction | None) -> _ResultEntry:
    if prediction is None:
        return _ResultEntry(bboxes_3d=[], scores_3d=[], not_run=True)
    entry = _ResultEntry(bboxes_3d=prediction.boxes.tolist(), scores_3d=prediction.scores.tolist())
    if prediction.labels is not None:
        entry["labels_3d"] = prediction.labels.tolist()
    return entry


def _make_official_entry(prediction: BenchmarkPrediction | None) -> _ResultEntry:
    if prediction is None:
        prediction = BenchmarkPrediction(np.empty((0, 9)), np.empty(0))
    top_k = prediction.select_top_k(MAX_BOXES_PER_SENTENCE)
    top_k.boxes[:, 3:6] = top_k.boxes[:, 3:6].clip(MIN_EDGE_M)
    pad_count = MAX_BOXES_PER_SENTENCE - len(top_k.scores)
    return _ResultEntry(
        bboxes_3d=top_k.boxes.tolist() + [list(_PLACEHOLDER_BOX) for _ in range(pad_count)],
        scores_3d=top_k.scores.tolist() + [float(top_k.scores.min(initial=0))] * pad_count,
    )
