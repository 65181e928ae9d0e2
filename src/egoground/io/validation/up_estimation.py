"""Estimation of a capture's up axis, for any roll of the camera."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from egoground.geometry.cameras import unproject_depth
from egoground.geometry.room_frame import estimate_normals, estimate_up_axis, refine_up_axis
from egoground.geometry.transforms import transform_points
from egoground.io.conventions import Conventions
from egoground.io.validation.depth_consistency import DepthSample
from egoground.io.validation.upright import R_CAM_ROTATED, compute_rot90_counts

_UPRIGHT_BONUS = 0.4
_WORLD_AXIS_BONUS = 0.7
_FORMAT_UP_BONUS = 2.0
_MIN_SCORE_MARGIN = 0.4


@dataclass(frozen=True, eq=False)
class UpEstimate:
    up_world: Float[np.ndarray, "3"]
    camera_height_m: float
    """Median height of the cameras above the lowest observed surface."""
    score: float = 0.0
    """How well the surfaces and the camera motion fit a room with this up axis."""
    is_ambiguous: bool = False


def estimate_up_world(
    sample: DepthSample,
    conventions: Conventions,
    override_up: Sequence[float] | None = None,
    format_up: Sequence[float] | None = None,
) -> UpEstimate:
    """Estimate the up axis in the world frame, from one hypothesis per 90-degree image rotation.

    The user's `override_up` is only refined. The format's `format_up` adds a hypothesis with a
    strong prior.
    """
    T_world_cams = conventions.convert_poses(sample.raw_poses)
    T_world_cams[:, :3, 3] -= T_world_cams[0, :3, 3].copy()
    R_world_cams, camera_positions = T_world_cams[:, :3, :3], T_world_cams[:, :3, 3]
    view_points, view_normals = [], []
    for K, depth, T_world_cam in zip(sample.K, sample.depths, T_world_cams, strict=True):
        points_cam = unproject_depth(K, depth / conventions.depth_scale, 4)
        normals_cam = estimate_normals(points_cam)
        view_points.append(transform_points(T_world_cam, points_cam.reshape(-1, 3)[::7]))
        view_normals.append(normals_cam[normals_cam.any(axis=-1)] @ T_world_cam[:3, :3].T)
    dense_normals = np.vstack(view_normals)

    def make_estimate(up: np.ndarray, score: float = 0, is_ambiguous: bool = False) -> UpEstimate:
        up = refine_up_axis(dense_normals, up / np.linalg.norm(up))
        height_m = np.median(camera_positions @ up) - np.percentile(np.vstack(view_points) @ up, 2)
        return UpEstimate(up, float(height_m), score, is_ambiguous)

    if override_up is not None:
        return make_estimate(np.array(override_up, float))
    if len(dense_normals) < 50:
        return make_estimate(np.array(format_up or -R_world_cams[0, :, 1]))
    normals = dense_normals[:: len(dense_normals) // 8000 + 1]

    rotations = [R_world_cams @ R_cam_rotated for R_cam_rotated in R_CAM_ROTATED]
    hypotheses = [estimate_up_axis(normals[::2], R) for R in rotations]
    if format_up is not None:
        hypotheses.append(refine_up_axis(normals, np.array(format_up)))
        rot90_counts = compute_rot90_counts(R_world_cams, hypotheses[-1])
        rotations.append(R_world_cams @ R_CAM_ROTATED[rot90_counts])
    scores = np.array(
        [
            _score_up_hypothesis(up, normals, R, camera_positions)
            for up, R in zip(hypotheses, rotations, strict=True)
        ]
    )
    scores[0] += _UPRIGHT_BONUS
    if format_up is not None and hypotheses[-1] @ format_up > 0.99:
        scores[-1] += _FORMAT_UP_BONUS
    ups = np.array(hypotheses)
    # Gravity-aligned worlds have y or z up. A world that is a camera's own frame says nothing.
    is_camera_frame = np.trace(R_world_cams, axis1=1, axis2=2).max() > 2.99
    is_world_axis = (ups[:, 1:].max(axis=1) > 0.99) & ~is_camera_frame
    scores += _WORLD_AXIS_BONUS * is_world_axis
    # Among tied hypotheses, the stronger cue decides: the format, a world axis, upright images.
    cue_ranks = 4 * (ups @ (format_up or np.zeros(3)) > 0.99) + 2 * is_world_axis
    cue_ranks += ups @ ups[0] > 0.7
    cue_ranks[scores < scores.max() - _MIN_SCORE_MARGIN] = -1
    best_index = np.lexsort([scores, cue_ranks])[-1]
    is_ambiguous = (cue_ranks[ups @ ups[best_index] < 0.7] == cue_ranks[best_index]).any()
    return make_estimate(ups[best_index], float(scores.max()), bool(is_ambiguous))


def _score_up_hypothesis(
    up: Float[np.ndarray, "3"],
    normals: Float[np.ndarray, "n 3"],
    R_world_cams: Float[np.ndarray, "views 3 3"],
    camera_positions: Float[np.ndarray, "views 3"],
) -> float:
    """Score `up` with priors on indoor surfaces and on the motion of the upright `R_world_cams`."""
    cosines = normals @ up
    # Upward-facing surfaces (floors, table tops) are observed more often than ceilings.
    score = np.tanh(4 * (np.sum(cosines > 0.9) - np.sum(cosines < -0.9)) / len(normals))
    axis_aligned_ratio = np.mean((np.abs(cosines) > 0.97) | (np.abs(cosines) < 0.2))
    # Handheld cameras have little roll, a level or downward pitch, and a near-constant height.
    roll, _, pitch = (up @ R_world_cams).T
    rms_roll = np.sqrt(np.mean(roll**2))
    score += axis_aligned_ratio - 8 * rms_roll + np.clip(-2 * pitch.mean(), -1, 0.2)
    offsets = camera_positions - camera_positions.mean(axis=0)
    vertical_ratio = np.sum((offsets @ up) ** 2) / (np.sum(offsets**2) + 0.1 * len(offsets))
    return float(score - 2 * vertical_ratio)
