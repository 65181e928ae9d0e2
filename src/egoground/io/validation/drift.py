"""Detection and correction of odometry drift, as a piecewise-linear offset in the world frame."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from egoground.geometry.transforms import make_transform
from egoground.io.conventions import convert_offsets
from egoground.io.validation.depth_consistency import DepthSample, find_view_pairs
from egoground.io.validation.registration import OFFSET_UNITS, Alignment, Poses, Registration

MAX_DRIFT_FRAMES = 48
MIN_DRIFT_FRAMES = 12
_MAX_SEGMENT_COUNT = 10


@dataclass(frozen=True, eq=False)
class DriftFit:
    T_world_cams: Float[np.ndarray, "frames 4 4"]
    """The corrected poses of all frames. The first is unchanged."""
    stored: Alignment
    corrected: Alignment
    displacement_m: float
    """The distance between two passes over the same surface, under the stored poses."""


def fit_drift(
    sample: DepthSample, T_world_cams: Float[np.ndarray, "frames 4 4"], min_loop_error: float
) -> DriftFit | None:
    """Fit drift to the metric `sample`, or return None if loop closures have a low error."""
    view_count, T_stored = len(sample.depths), sample.raw_poses
    pairs = _find_overlapping_pairs(sample)
    is_loop = np.abs(pairs[0] - pairs[1]) >= view_count / 8
    registration = Registration(sample.depths, sample.K, pairs)
    loop_registration = registration.replace_pairs((pairs[0][is_loop], pairs[1][is_loop]))
    if not is_loop.any() or loop_registration.compute_alignment(T_stored).error < min_loop_error:
        return None
    T_world_center = make_transform(np.eye(3), T_stored[:, :3, 3].mean(axis=0))
    T_center_cams = np.linalg.inv(T_world_center) @ T_world_cams

    def correct_poses(parameters: np.ndarray, frame_indices: Int[np.ndarray, "n"]) -> Poses:
        increments = parameters.reshape(-1, 6) * OFFSET_UNITS
        progress = frame_indices[:, None] / (len(T_world_cams) - 1) * len(increments)
        offsets = (progress - np.arange(len(increments))).clip(0, 1) @ increments
        return T_world_center @ convert_offsets(offsets) @ T_center_cams[frame_indices]

    def correct_sample_poses(parameters: np.ndarray) -> Poses:
        return correct_poses(parameters, sample.frame_indices)

    # The constant rate has the wider basin of convergence, and initializes the segments.
    rate = registration.fit_model(correct_sample_poses, np.zeros(6), 8)
    segment_count = int(np.clip(view_count // 4, 1, _MAX_SEGMENT_COUNT))
    increments = np.tile(rate / segment_count, segment_count)
    increments = registration.fit_model(correct_sample_poses, increments, 8)
    constant, piecewise = (
        registration.compute_alignment(correct_sample_poses(parameters))
        for parameters in (rate, increments)
    )
    is_piecewise = piecewise.support > 1.1 * constant.support
    parameters, corrected = (increments, piecewise) if is_piecewise else (rate, constant)
    return DriftFit(
        correct_poses(parameters, np.arange(len(T_world_cams))),
        registration.compute_alignment(T_stored),
        corrected,
        loop_registration.compute_displacement_m(correct_sample_poses(parameters), T_stored),
    )


def _find_overlapping_pairs(sample: DepthSample) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs in which the target view faces the center of the source view's surface."""
    T_world_cams = sample.raw_poses
    source_indices, target_indices = find_view_pairs(T_world_cams, 75)
    depths_m = np.array([np.median(depth[depth > 0]) for depth in sample.depths[:, ::2, ::2]])
    centers_world = T_world_cams[:, :3, 3] + T_world_cams[:, :3, 2] * depths_m[:, None]
    rays = centers_world[source_indices] - T_world_cams[target_indices, :3, 3]
    z = np.vecdot(rays, T_world_cams[target_indices, :3, 2])
    mask = (z > 0.75 * np.linalg.norm(rays, axis=1)) & (z < 2 * depths_m[target_indices])
    return source_indices[mask], target_indices[mask]
