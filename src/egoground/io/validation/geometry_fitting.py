"""Fits of the faults that no convention covers: range, scale, focal length, clock and mounting."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from egoground.io.conventions import Conventions
from egoground.io.options import ReadOptions
from egoground.io.validation.convention_inference import ConventionSelection
from egoground.io.validation.corrections import Trajectory, convert_range_to_z, correct_sample
from egoground.io.validation.depth_consistency import METRIC, DepthSample, find_view_pairs
from egoground.io.validation.registration import OFFSET_UNITS, Alignment, Poses, Registration

_MAX_CLEAN_ERROR = 0.0055
"""`Alignment.error` of a well-registered depth camera. No fit is attempted below it."""
MAX_REPAIRED_ERROR = 0.012
_MAX_LOCAL_ERROR = 0.011
"""Above this error the optimum may be far from the stored values, so a grid search runs first."""
_MAX_REPAIR_COUNT = 3


class GeometryFitter:
    """Evaluates and fits the geometric fields of `Conventions` that `options` leaves unset."""

    def __init__(self, sample: DepthSample, trajectory: Trajectory, options: ReadOptions) -> None:
        self._sample, self._trajectory, self._options = sample, trajectory, options
        self._registrations: dict[tuple, Registration] = {}

    def fit_conventions(self, selection: ConventionSelection) -> Conventions:
        """Return the selected conventions with every repair that clearly explains the residual."""
        best = self._apply_repairs(selection.conventions)
        for fallback in selection.fallbacks:
            alignment = self.compute_alignment(best)
            has_more_support = self.compute_alignment(fallback).support > alignment.support
            if alignment.error < _MAX_LOCAL_ERROR and not has_more_support:
                continue
            result = self.compute_alignment(repaired := self._apply_repairs(fallback))
            is_better = (
                result.error < MAX_REPAIRED_ERROR and result.support > 1.5 * alignment.support
            )
            if repaired != fallback and is_better:
                best = repaired
        return best

    def compute_alignment(self, conventions: Conventions) -> Alignment:
        registration = self._get_registration(conventions)
        return registration.compute_alignment(self._compute_poses(conventions))

    def _apply_repairs(self, conventions: Conventions) -> Conventions:
        """Greedily apply the hypothesis with the most support, then test the others again."""
        for _ in range(_MAX_REPAIR_COUNT):
            alignment = self.compute_alignment(conventions)
            if alignment.error < _MAX_CLEAN_ERROR:
                break
            supports = {
                candidate: result.support / (1.05 if parameter_count > 1 else 1)
                for candidate, parameter_count in self._fit_hypotheses(conventions, alignment)
                if _is_explained(
                    result := self.compute_alignment(candidate), alignment, parameter_count
                )
            }
            best = max(supports, key=supports.__getitem__, default=None)
            if best is None or not self._has_few_violations(best, conventions):
                break
            conventions = best
        return conventions

    def _fit_hypotheses(
        self, conventions: Conventions, alignment: Alignment
    ) -> Iterator[tuple[Conventions, int]]:
        """Yield each fitted hypothesis of a harmful magnitude, and its number of parameters."""
        options, is_local = self._options, alignment.error < _MAX_LOCAL_ERROR

        def fit_field(name: str, to_value: Callable, grid: Sequence[Any], steps: int = 5) -> Any:
            def build_candidate(parameters: np.ndarray) -> Conventions:
                return replace(conventions, **{name: to_value(parameters)})

            starts = np.reshape(grid, (len(grid), -1)).astype(float)
            supports = [self.compute_alignment(build_candidate(start)).support for start in starts]
            parameters = self._get_registration(conventions).fit_model(
                lambda parameters: self._compute_poses(build_candidate(parameters)),
                starts[np.argmax(supports)],
                steps,
            )
            return to_value(parameters)

        def fit_factor(name: str, max_log_factor: float, log_step: float) -> tuple[float, float]:
            value = getattr(conventions, name)
            grid = np.arange(-max_log_factor, max_log_factor, log_step).tolist()
            fitted = fit_field(
                name, lambda p: value * np.exp(p[0].clip(-9, 9)), [0] if is_local else [0, *grid]
            )
            return float(f"{fitted:.4g}"), abs(np.log(fitted / value))

        if options.depth_type is None and conventions.depth_type == "z":
            yield replace(conventions, depth_type="range"), 1
        if options.pose_scale is None or options.depth_scale is None:
            pose_scale, log_change = fit_factor("pose_scale", 5, 0.25)
            if log_change > 0.04:
                yield replace(conventions, pose_scale=pose_scale), 1
        if options.focal_scale is None:
            focal_scale, log_change = fit_factor("focal_scale", 0.75, 0.15)
            if log_change > 0.06:
                yield replace(conventions, focal_scale=focal_scale), 1
        if options.pose_time_offset is None and len(self._sample.depths) > 1:
            unit = 0.1 if self._trajectory.has_timestamps else 1
            frame_period = np.median(np.diff(self._trajectory.frame_times)) / unit
            grid = [0.2] if is_local else [0.2, 0.5, 1, 1.5, 2, 3, 5, frame_period]
            grid += [-offset for offset in grid]
            time_offset = round(
                float(fit_field("pose_time_offset", lambda p: p[0] * unit, grid)), 3
            )
            if abs(time_offset) > (0.02 if self._trajectory.has_timestamps else 0.03):
                yield replace(conventions, pose_time_offset=time_offset), 1
        if options.camera_offset is None:
            grid = [conventions.camera_offset / OFFSET_UNITS]
            offset = fit_field(
                "camera_offset", lambda p: tuple(p * OFFSET_UNITS), grid, 6 if is_local else 14
            )
            if np.linalg.norm(offset / OFFSET_UNITS - grid[0]) > 0.09:
                offset = tuple((np.round(offset, 3) + 0.0).tolist())
                yield replace(conventions, camera_offset=offset), 6

    def _has_few_violations(self, candidate: Conventions, baseline: Conventions) -> bool:
        """Floors and walls can align by accident, but then other surfaces enter free space."""
        result, baseline_result = (
            correct_sample(self._sample, conventions, self._trajectory).compute_consistency(METRIC)
            for conventions in (candidate, baseline)
        )
        if not baseline_result.is_measurable:
            return result.overlap > 0.2 and result.inlier_ratio > 0.95
        min_inlier_ratio = np.clip(baseline_result.inlier_ratio - 0.02, 0.7, 0.9)
        return result.is_measurable and result.inlier_ratio > min_inlier_ratio

    def _compute_poses(self, conventions: Conventions) -> Poses:
        """Return `T_world_cam` for points that were unprojected with the stored focal length."""
        T_world_cams = self._trajectory.compute_poses(conventions, self._sample.frame_indices)
        return T_world_cams / [conventions.focal_scale, conventions.focal_scale, 1, 1]

    def _get_registration(self, conventions: Conventions) -> Registration:
        key = conventions.depth_scale, conventions.depth_type
        if key not in self._registrations:
            sample, depths_m = self._sample, self._sample.depths / np.float32(key[0])
            if conventions.depth_type == "range":
                depths_m = np.stack(list(map(convert_range_to_z, depths_m, sample.K)))
            pairs = find_view_pairs(sample.raw_poses, 75)
            self._registrations[key] = Registration(depths_m, sample.K, pairs)
        return self._registrations[key]


def _is_explained(result: Alignment, baseline: Alignment, parameter_count: int) -> bool:
    """With few views, several parameters can absorb pose noise, so they need a larger gain."""
    is_overdetermined = result.view_count >= 2 * parameter_count
    return result.view_count >= max(4, parameter_count) and result.has_lower_error(
        baseline, 0.75 if is_overdetermined else 0.6
    )
