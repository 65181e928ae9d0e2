"""Weighted box fusion of result files."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
from jaxtyping import Float, Int

from egoground.benchmark.results import BenchmarkPrediction, Results, has_detections, read_results
from egoground.ensemble.box_fusion import WeightedBoxFusion
from egoground.errors import InputError
from egoground.geometry.boxes import Boxes
from egoground.utils.logging import track_progress

_BATCH_SIZE = 256


def merge_results(paths: Sequence[Path], fusion: WeightedBoxFusion) -> Results:
    """Fuse the result files at `paths`. A sentence that any of them did not run is None."""
    member_results = list(map(read_results, paths))
    entry_count = len(member_results[0])
    for path, results in zip(paths, member_results, strict=True):
        if len(results) != entry_count:
            raise InputError(
                f"{path} has {len(results):,} entries and {paths[0]} has {entry_count:,}. "
                "Entries are matched by index, so pass results for the same sentence file."
            )
        if has_detections(results):
            raise InputError(f"{path} holds detections. Pass grounding results.")
        if any(prediction and prediction.scores.min(initial=0) < 0 for prediction in results):
            raise InputError(f"{path} has negative scores. Pass probabilities, not logits.")
    fused_results: Results = [None] * entry_count
    common_indices = [
        index for index in range(entry_count) if all(results[index] for results in member_results)
    ]
    for offset in track_progress(range(0, len(common_indices), _BATCH_SIZE), "Merging the results"):
        indices = common_indices[offset : offset + _BATCH_SIZE]
        batches = (_concatenate_predictions(results, indices) for results in member_results)
        boxes, scores, sentence_indices = fusion.fuse_boxes_by_sentence(*zip(*batches, strict=True))
        box_params, ends = boxes.to_9dof(), np.searchsorted(sentence_indices, indices, "right")
        for index, (start, end) in zip(indices, pairwise([0, *ends]), strict=True):
            fused_results[index] = BenchmarkPrediction.from_box_params(
                box_params[start:end], scores[start:end]
            )
    return fused_results


def _concatenate_predictions(
    results: Results, indices: list[int]
) -> tuple[Boxes, Float[np.ndarray, "n"], Int[np.ndarray, "n"]]:
    """Return the boxes, scores and sentence indices of `results` at `indices`, none being None."""
    predictions = [prediction for index in indices if (prediction := results[index])]
    boxes = Boxes.from_nine(np.concatenate([prediction.boxes for prediction in predictions]))
    scores = [prediction.scores for prediction in predictions]
    return boxes, np.concatenate(scores), np.repeat(indices, list(map(len, scores)))
