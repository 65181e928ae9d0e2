"""Accuracy and confidence intervals of the variants in ablation.py."""

import numpy as np
from scipy import stats

METRICS = {"top10@0.25": (0, 0.25), "top1@0.25": (1, 0.25), "top1@0.5": (1, 0.5)}
"""The column of `GroundingScores.ious` and the IoU threshold of each metric."""


def summarize_group(scores_by_variant):
    """Return a summary per variant from its runs' `GroundingScores`. The first is the control."""
    summaries = [{"name": name, "runs": len(runs)} for name, runs in scores_by_variant.items()]
    scan_indices = next(iter(scores_by_variant.values()))[0].scan_indices
    for metric, (column, iou_threshold) in METRICS.items():
        group_hits = [
            100.0 * np.stack([scores.ious[:, column] > iou_threshold for scores in runs])
            for runs in scores_by_variant.values()
        ]
        for summary, hits in zip(summaries, group_hits, strict=True):
            summary[metric] = {"mean": hits.mean(), "by_run": hits.mean(axis=1).tolist()}
            if hits is not group_hits[0]:
                summary[metric] |= compare_to_control(hits, group_hits, scan_indices)
    return summaries


def compare_to_control(hits, group_hits, scan_indices):
    """Return the mean difference of `hits` from `group_hits[0]`, and its 95% half-width.

    Each array is (runs, sentences). The variance has a between-room component and a between-seed
    component pooled over the group. Both include per-sentence noise, so the interval is
    conservative.
    """
    control_hits = group_hits[0]
    differences = hits.mean(axis=0) - control_hits.mean(axis=0)
    room_indices = np.unique(scan_indices, return_inverse=True)[1]
    room_residuals = np.bincount(room_indices, differences - differences.mean())
    room_term = len(room_residuals) * (room_residuals**2).sum() / len(differences) ** 2
    seed_sum_of_squares = sum(len(runs) * runs.mean(axis=1).var() for runs in group_hits)
    seed_term = seed_sum_of_squares * (1 / len(hits) + 1 / len(control_hits))
    dofs = np.array([len(room_residuals) - 1, sum(len(runs) - 1 for runs in group_hits)])
    variances = np.array([room_term, seed_term]) / dofs + 1e-12  # identical runs would give 0 / 0
    effective_dof = variances.sum() ** 2 / (variances**2 / dofs).sum()  # Welch-Satterthwaite
    margin = stats.t.ppf(0.975, effective_dof) * variances.sum() ** 0.5
    return {"change": differences.mean(), "margin": margin}
