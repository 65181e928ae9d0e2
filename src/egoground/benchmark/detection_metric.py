"""EmbodiedScan's detection metrics: per-class average precision and recall."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from egoground.benchmark.dataset import Dataset
from egoground.benchmark.grounding_metric import IOU_THRESHOLDS
from egoground.benchmark.results import MIN_EDGE_M, BenchmarkPrediction, Results
from egoground.errors import InputError
from egoground.geometry.box_iou import box_iou

_MIN_FACE_AREA_M2 = 2e-4
_OFFICIAL_CLASS_COUNT = 284
_HEAD_LABELS = """5 6 14 15 18 19 22 23 24 25 26 28 30 31 32 36 37 45 47 48 51 52 57 58 59 61 65 66
71 72 73 74 75 80 82 84 88 96 97 102 107 125 135 137 141 142 145 152 155 156 158 160 163 170 177 178
179 182 183 190 192 195 196 198 200 201 215 217 219 221 225 229 231 236 238 242 243 246 249 251 252
257 258 263 269 272 274 277 278 279"""
_COMMON_LABELS = """1 2 4 8 10 13 16 17 20 35 38 41 46 49 53 55 60 63 67 68 78 79 85 86 91 95 98 99
100 101 104 105 106 108 109 111 117 118 119 120 121 122 123 124 127 131 133 134 140 143 147 151 157
162 164 165 168 171 174 175 176 180 185 189 194 199 203 204 205 207 209 211 220 222 223 224 226 230
233 234 237 240 245 248 253 259 261 262 264 267 268 270 273 280"""


@dataclass(frozen=True, eq=False)
class DetectionScores:
    class_names: Sequence[str]
    gt_counts: Int[np.ndarray, "classes"]
    """Number of ground-truth objects per class. Classes with none are excluded from the means."""
    average_precision: Float[np.ndarray, "classes thresholds"]
    recall: Float[np.ndarray, "classes thresholds"]

    @classmethod
    def from_results(cls, dataset: Dataset, results: Results) -> Self:
        class_names = dataset.categories.detection_names
        class_count = len(class_names)
        gt_counts = np.zeros(class_count, int)
        scan_matches = [(np.empty(0), np.empty(0, int), np.empty((0, len(IOU_THRESHOLDS)), bool))]
        for scan_index in dataset.scan_rows:
            if (detections := results[scan_index]) is None:
                continue
            labels = detections.labels
            if labels is None or ((labels < 0) | (labels >= class_count)).any():
                raise InputError(
                    f"The detections of {dataset.scan_names[scan_index]} need `labels_3d` from 0 "
                    f"to {class_count - 1}. Pass results for this dataset's classes."
                )
            info = dataset.scans[scan_index]
            gt_labels = dataset.categories.get_detection_labels(info.labels)
            gt_counts += np.bincount(gt_labels[gt_labels >= 0], minlength=class_count)
            true_positives = match_detections(detections, info.boxes, gt_labels)
            scan_matches.append((detections.scores, labels, true_positives))
        scores, labels, true_positives = map(np.concatenate, zip(*scan_matches, strict=True))
        order = np.argsort(-scores, kind="stable")
        labels, true_positives = labels[order], true_positives[order]
        average_precision, recall = np.zeros((2, class_count, len(IOU_THRESHOLDS)))
        for label in np.flatnonzero(gt_counts):
            class_hits = true_positives[labels == label]
            average_precision[label] = _sum_interpolated_precision(class_hits) / gt_counts[label]
            recall[label] = class_hits.sum(axis=0) / gt_counts[label]
        return cls(class_names, gt_counts, average_precision, recall)

    def get_subset_masks(self) -> dict[str, Bool[np.ndarray, "classes"]]:
        """Return masks of the classes that occur: "Overall", and the official frequency subsets."""
        masks = {}
        if len(self.class_names) == _OFFICIAL_CLASS_COUNT:
            is_head, is_common = (
                np.isin(np.arange(_OFFICIAL_CLASS_COUNT), list(map(int, labels.split())))
                for labels in (_HEAD_LABELS, _COMMON_LABELS)
            )
            masks = {"Head": is_head, "Common": is_common, "Tail": ~is_head & ~is_common}
        masks["Overall"] = np.ones(len(self.class_names), bool)
        return {subset: mask & (self.gt_counts > 0) for subset, mask in masks.items()}

    def compute_metrics(self) -> dict[str, float]:
        """Return `mAP_0.25`, `mAR_0.50` and so on, also prefixed `Head_`, `Common_`, `Tail_`."""
        return {
            f"{subset}_{metric}_{threshold:.2f}".removeprefix("Overall_"): float(
                values[mask, column].sum() / max(1, mask.sum())
            )
            for subset, mask in self.get_subset_masks().items()
            for column, threshold in enumerate(IOU_THRESHOLDS)
            for metric, values in (("mAP", self.average_precision), ("mAR", self.recall))
        }

    def to_dict(self) -> dict[str, Any]:
        return self.compute_metrics() | {
            f"{self.class_names[label]}_{metric}_{threshold:.2f}": float(values[label, column])
            for label in np.flatnonzero(self.gt_counts).tolist()
            for column, threshold in enumerate(IOU_THRESHOLDS)
            for metric, values in (("AP", self.average_precision), ("rec", self.recall))
        }


def match_detections(
    detections: BenchmarkPrediction,
    gt_boxes: Float[np.ndarray, "k 9"],
    gt_labels: Int[np.ndarray, "k"],
) -> Bool[np.ndarray, "n thresholds"]:
    """Return the true-positive mask of `detections` at each of `IOU_THRESHOLDS`.

    In order of score, a detection matches the same-class ground truth with the highest IoU, unless
    that IoU does not exceed the threshold or the ground truth is already matched.
    """
    true_positives = np.zeros((len(detections.scores), len(IOU_THRESHOLDS)), bool)
    boxes = detections.boxes.copy()
    is_thin = np.sort(boxes[:, 3:6], axis=1)[:, :2].prod(axis=1) < _MIN_FACE_AREA_M2
    boxes[is_thin, 3:6] = boxes[is_thin, 3:6].clip(MIN_EDGE_M)
    for label in np.unique(gt_labels):
        indices = np.flatnonzero(detections.labels == label)
        indices = indices[np.argsort(-detections.scores[indices], kind="stable")]
        ious = box_iou(boxes[indices], gt_boxes[gt_labels == label])
        for column, threshold in enumerate(IOU_THRESHOLDS):
            has_overlap = ious.max(axis=1) > threshold
            _, first_matches = np.unique(ious[has_overlap].argmax(axis=1), return_index=True)
            true_positives[indices[has_overlap][first_matches], column] = True
    return true_positives


def _sum_interpolated_precision(
    true_positives: Bool[np.ndarray, "n thresholds"],
) -> Float[np.ndarray, "thresholds"]:
    """Sum, over the ranked `true_positives`, the maximum precision at that rank or later."""
    precision = true_positives.cumsum(axis=0) / np.arange(1, len(true_positives) + 1)[:, None]
    return (np.maximum.accumulate(precision[::-1])[::-1] * true_positives).sum(axis=0)
