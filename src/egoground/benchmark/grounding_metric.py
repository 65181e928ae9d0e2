"""EmbodiedScan's grounding metric. Its "AP" is the fraction of sentences with a top-10 hit."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from egoground.benchmark.dataset import Dataset
from egoground.benchmark.results import BenchmarkPrediction, Results
from egoground.benchmark.sentences import Sentence
from egoground.geometry.box_iou import compute_paired_iou
from egoground.geometry.boxes import Boxes

IOU_THRESHOLDS = (0.25, 0.5)
VIEW_DEPENDENT_WORDS = frozenset(
    "front behind back left right facing leftmost rightmost looking across".split()
)
_Z_95 = 1.959964


@dataclass(frozen=True, eq=False)
class GroundingScores:
    """Per-sentence IoUs and subset flags of the scored sentences."""

    sentence_indices: Int[np.ndarray, "n"]
    """Indices into `Dataset.sentences`."""
    scan_indices: Int[np.ndarray, "n"]
    ious: Float[np.ndarray, "n 2"]
    """Maximum IoU with any target: over the top 10 boxes, and of the top-1 box."""
    subset_flags: Bool[np.ndarray, "n 3"]
    """Columns: hard, view-dependent, unique."""

    @classmethod
    def from_results(cls, dataset: Dataset, results: Results) -> Self:
        sentence_indices, ious, subset_flags = [], [np.empty((0, 2))], []
        for scan_index in dataset.scan_rows:
            predictions, target_indices = [], []
            for sentence_index in dataset.sentences_of(scan_index):
                sentence = dataset.sentences[sentence_index]
                if sentence.target_rows and (prediction := results[sentence.file_index]):
                    sentence_indices.append(sentence_index)
                    predictions.append(prediction)
                    target_indices.append(sentence.target_rows)
                    subset_flags.append(classify_sentence(sentence))
            gt_boxes = dataset.scans[scan_index].boxes
            ious.append(compute_best_ious(predictions, gt_boxes, target_indices))
        indices = np.array(sentence_indices, int)
        scan_indices = dataset.sentence_table.scan_indices[indices]
        flags = np.array(subset_flags, bool).reshape(-1, 3)
        return cls(indices, scan_indices, np.vstack(ious), flags)

    def get_subset_masks(self) -> Mapping[str, Bool[np.ndarray, "n"]]:
        is_hard, is_view_dependent, is_unique = self.subset_flags.T
        return {
            "Easy": ~is_hard,
            "Hard": is_hard,
            "View-Dep": is_view_dependent,
            "View-Indep": ~is_view_dependent,
            "Unique": is_unique,
            "Multi": ~is_unique,
            "Overall": np.ones_like(is_hard),
        }

    def compute_metrics(self) -> dict[str, float]:
        """Return hit rates in [0, 1]: official keys (`Overall@0.25`), then `Overall-top1@0.25`."""
        return {
            key: float(hits.mean()) if len(hits) else 0.0 for key, hits, _ in self._compute_hits()
        }

    def to_dict(self) -> dict[str, Any]:
        return self.compute_metrics() | {
            "intervals": {
                key: compute_confidence_interval(hits, scan_indices)
                for key, hits, scan_indices in self._compute_hits()
            },
            "counts": {subset: int(mask.sum()) for subset, mask in self.get_subset_masks().items()},
        }

    def _compute_hits(self) -> Iterator[tuple[str, Bool[np.ndarray, "m"], Int[np.ndarray, "m"]]]:
        """Yield each metric's key, with the hit mask and the scan indices of its subset."""
        for column, suffix in enumerate(("", "-top1")):
            for threshold in IOU_THRESHOLDS:
                for subset, mask in self.get_subset_masks().items():
                    hits = self.ious[mask, column] > threshold
                    yield f"{subset}{suffix}@{threshold}", hits, self.scan_indices[mask]


def compute_best_ious(
    predictions: Sequence[BenchmarkPrediction],
    gt_boxes: Float[np.ndarray, "objects 9"],
    target_indices: Sequence[Sequence[int]],
) -> Float[np.ndarray, "sentences 2"]:
    """Return `GroundingScores.ious` for one scan, given each sentence's indices into `gt_boxes`."""
    sentence_indices = np.repeat(np.arange(len(predictions)), list(map(len, target_indices)))
    gt_indices = np.array([index for indices in target_indices for index in indices], int)
    top_boxes = np.zeros((len(predictions), 10, 9))  # zero-size padding has an IoU of 0
    for padded_boxes, prediction in zip(top_boxes, predictions, strict=True):
        padded_boxes[: len(prediction.scores)] = prediction.select_top_k(10).boxes
    ious_by_rank = np.zeros((len(predictions), 10))
    with np.errstate(invalid="ignore"):
        paired_ious = compute_paired_iou(
            Boxes.from_nine(top_boxes[sentence_indices]),
            Boxes.from_nine(gt_boxes)[gt_indices.repeat(10)],
        )
        np.maximum.at(ious_by_rank, sentence_indices, paired_ious.reshape(-1, 10))
    return np.c_[ious_by_rank.max(axis=1), ious_by_rank[:, 0]]


def classify_sentence(sentence: Sentence) -> tuple[bool, bool, bool]:
    """Return (hard, view-dependent, unique). Officially, "Left" and "left," are not keywords."""
    distractor_count = len(sentence.distractor_ids)
    is_view_dependent = not VIEW_DEPENDENT_WORDS.isdisjoint(sentence.text.split())
    return distractor_count > 3, is_view_dependent, distractor_count == 0


def compute_confidence_interval(
    hits: Bool[np.ndarray, "n"], scan_indices: Int[np.ndarray, "n"]
) -> tuple[float, float]:
    """Return the 95% Wilson score interval of the mean of `hits`, clustered by `scan_indices`.

    The sentences of a scan are correlated, so the sample size is reduced to the number of
    independent sentences that would give the observed between-scan variance.
    """
    if not len(hits):
        return 0.0, 1.0
    hit_rate, sample_size = hits.mean(), float(len(hits))
    _, cluster_indices = np.unique(scan_indices, return_inverse=True)
    residuals = np.bincount(cluster_indices, hits - hit_rate)
    if len(residuals) > 1 and residuals.any():
        variance = (residuals**2).sum() / sample_size**2 * len(residuals) / (len(residuals) - 1)
        sample_size = min(sample_size, hit_rate * (1 - hit_rate) / variance)
    shrinkage = _Z_95**2 / sample_size
    half_width = np.sqrt(shrinkage * hit_rate * (1 - hit_rate) + shrinkage**2 / 4)
    bounds = (hit_rate + shrinkage / 2 + np.array([-half_width, half_width])) / (1 + shrinkage)
    lower_bound, upper_bound = bounds.clip(0, 1).tolist()
    return lower_bound, upper_bound
