"""Inference of the conventions that maximize a capture's multi-view depth consistency."""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from egoground.errors import InputError
from egoground.io.conventions import MIRRORED_WORLD_AXES, STANDARD_DEPTH_SCALES, Conventions
from egoground.io.options import CONVENTION_CHOICES, ReadOptions
from egoground.io.validation.depth_consistency import DepthConsistency, DepthSample

_PLAUSIBLE_DEPTH_RANGE_M = (0.15, 20.0)
"""Conventions that put the median depth outside this range are not candidates."""
_TYPICAL_DEPTH_RANGE_M = (0.4, 6.0)
"""Prior on the median depth. For a static camera, it is the only evidence of the depth scale."""
POSE_CONVENTION_NAMES = ("poses", "camera_axes", "quaternion_order")
_MAX_BASELINE_M = 30.0


@dataclass(frozen=True)
class ConventionSelection:
    conventions: Conventions
    tied_conventions: Conventions | None
    """A different repair that the views support equally."""
    fallbacks: list[Conventions]
    """The other pose conventions under which most points agree, as initial values of a fit."""


def select_conventions(
    scan_name: str, sample: DepthSample, default: Conventions, options: ReadOptions
) -> ConventionSelection:
    """Select `default`, unless a combination of standard conventions is significantly better."""
    candidates = enumerate_candidates(sample, default, options)
    if not candidates:
        raise InputError(
            f"{scan_name}: either the median depth ({sample.median_depth:g} stored units, or "
            f"{sample.median_depth / default.depth_scale:.3g} m) is implausible, or consecutive "
            f"cameras are over {_MAX_BASELINE_M:g} m apart. Set the units per meter with "
            "--depth-scale and --pose-scale."
        )
    results = {candidate: sample.compute_consistency(candidate) for candidate in candidates}
    results = _remove_low_support_candidates(sample, results, default)
    improvements = [
        candidate
        for candidate, result in results.items()
        if default not in results
        or _outperforms_default(sample, candidate, result, default, results[default])
    ]
    best = max(improvements or results, key=lambda candidate: results[candidate].score)
    selected = _select_minimal_changes(sample, results, best, default)
    if improvements:
        # A candidate that only ties with an improvement does not replace a consistent default.
        if selected[0] not in improvements and results[default].inlier_ratio > 0.8:
            selected = [default]
    elif (
        options.depth_scale
        or results[selected[0]].is_rejected
        or _is_depth_scale_supported(sample, results, default)
    ):
        selected = [default]
    depth_scale = (default if default in results else selected[0]).depth_scale
    fallbacks = [
        candidate
        for candidate, result in results.items()
        if candidate.depth_scale == depth_scale
        and candidate != selected[0]
        and result.soft_inliers > 0.5 * results[selected[0]].soft_inliers
    ]
    fallbacks.sort(key=lambda candidate: -results[candidate].soft_inliers)
    return ConventionSelection(selected[0], next(iter(selected[1:]), None), fallbacks[:2])


def enumerate_candidates(
    sample: DepthSample, default: Conventions, options: ReadOptions
) -> list[Conventions]:
    """Return the plausible combinations of the fields that `options` leaves unset."""
    choices: dict[str, tuple] = {
        "depth_scale": STANDARD_DEPTH_SCALES,
        "pose_scale": (1.0,),
        **{name: CONVENTION_CHOICES[name] for name in POSE_CONVENTION_NAMES},
    }
    if _compute_median_baseline_m(sample, default) > _MAX_BASELINE_M:
        choices["pose_scale"] = (1.0, 100.0, 1000.0)
    for name in choices:
        default_value = getattr(default, name)
        is_free = getattr(options, name) is None and default_value is not None
        choices[name] = tuple(dict.fromkeys([default_value, *(choices[name] if is_free else ())]))
    candidates = (
        replace(default, **dict(zip(choices, values, strict=True)))
        for values in product(*choices.values())
    )
    return [
        candidate
        for candidate in candidates
        if _is_depth_in_range(sample, candidate, _PLAUSIBLE_DEPTH_RANGE_M)
        and _compute_median_baseline_m(sample, candidate) < _MAX_BASELINE_M
    ]


def _remove_low_support_candidates(
    sample: DepthSample, results: dict[Conventions, DepthConsistency], default: Conventions
) -> dict[Conventions, DepthConsistency]:
    """Remove the candidates that avoid violations only by moving the views apart."""
    declared_inliers = [
        result.soft_inliers
        for candidate, result in results.items()
        if result.is_measurable
        and replace(candidate, depth_scale=default.depth_scale) == default
        and (
            candidate == default
            or (default not in results and _has_typical_depth(sample, candidate))
        )
    ]
    min_inliers = 0.5 * max(declared_inliers, default=0)
    return {key: result for key, result in results.items() if result.soft_inliers >= min_inliers}


def _is_depth_scale_supported(
    sample: DepthSample, results: dict[Conventions, DepthConsistency], default: Conventions
) -> bool:
    """Return whether `default` gives a typical median depth or outscores all other depth scales."""
    return _has_typical_depth(sample, default) or all(
        results[default].score > 1.1 * result.score + 0.01
        for candidate, result in results.items()
        if candidate.depth_scale != default.depth_scale
    )


def _select_minimal_changes(
    sample: DepthSample,
    results: dict[Conventions, DepthConsistency],
    best: Conventions,
    default: Conventions,
) -> list[Conventions]:
    """Return the candidates tied with `best` that differ least from `default`, best first."""
    ties = [
        candidate
        for candidate, result in results.items()
        if not _is_significantly_better(results[best], result)
    ]
    ties = [candidate for candidate in ties if _has_typical_depth(sample, candidate)] or ties
    # For a level camera at constant height, a mirrored world is equally consistent.
    ties = [tie for tie in ties if tie.camera_axes not in MIRRORED_WORLD_AXES] or ties
    changed_fields = {candidate: {*candidate.get_differing_fields(default)} for candidate in ties}
    minimal_candidates = [
        candidate
        for candidate in ties
        if not any(fields < changed_fields[candidate] for fields in changed_fields.values())
    ]
    return sorted(minimal_candidates, key=lambda candidate: -results[candidate].score)


def _outperforms_default(
    sample: DepthSample,
    candidate: Conventions,
    result: DepthConsistency,
    default: Conventions,
    default_result: DepthConsistency,
) -> bool:
    """Return whether `candidate` passes both the absolute and the relative replacement tests."""
    if result.inlier_ratio < 0.85 or result.overlap < 0.1:
        return False
    if result.score < default_result.score + 0.03:
        return False
    if not default_result.is_measurable:
        # Floors and walls can align loosely by accident, so require a low error.
        return result.inlier_ratio > 0.93 and result.error < (0.5 if result.overlap > 0.2 else 0.3)
    # A smaller depth_scale enlarges the scene and so hides pose error. Require a low error there.
    is_default_plausible = (
        default_result.inlier_ratio > 0.55
        and _has_typical_depth(sample, default)
        and result.soft_inliers < 4 * default_result.soft_inliers
    )
    if is_default_plausible and candidate.depth_scale < default.depth_scale and result.error > 0.3:
        return False
    if (
        result.soft_inliers > 2 * default_result.soft_inliers
        and result.error < default_result.error + 0.05
    ):
        return True
    if default_result.inlier_ratio < 0.95 or not _has_typical_depth(sample, default):
        return default_result.error > 1.25 * result.error + 0.02
    # The default is consistent. With a short baseline, a wrong depth scale can absorb pose error,
    # so accept only a low error under substantially different conventions.
    is_small_rescale = candidate.get_differing_fields(default) == ["depth_scale"] and (
        0.6 < candidate.depth_scale / default.depth_scale < 1 / 0.6
    )
    max_error = min(0.65 * default_result.error, 0.4 if default_result.error > 0.5 else 0.2)
    return (
        result.error < max_error and not is_small_rescale and _has_typical_depth(sample, candidate)
    )


def _is_significantly_better(result: DepthConsistency, other: DepthConsistency) -> bool:
    if not result.is_measurable or result.score < other.score + 0.01:
        return False
    return other.error > 1.1 * result.error + 0.005 or other.score < 0.8 * result.score


def _has_typical_depth(sample: DepthSample, conventions: Conventions) -> bool:
    return _is_depth_in_range(sample, conventions, _TYPICAL_DEPTH_RANGE_M)


def _is_depth_in_range(
    sample: DepthSample, conventions: Conventions, range_m: tuple[float, float]
) -> bool:
    return range_m[0] < sample.median_depth / conventions.depth_scale < range_m[1]


def _compute_median_baseline_m(sample: DepthSample, conventions: Conventions) -> float:
    """Return the median distance between consecutive cameras of `sample`."""
    baselines = np.diff(conventions.convert_poses(sample.raw_poses)[:, :3, 3], axis=0)
    return float(np.median(np.linalg.norm(baselines, axis=1))) if len(baselines) else 0.0
