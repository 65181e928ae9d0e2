"""Diagnosis of a capture: which repairs the evidence supports, or the cause of its rejection."""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float

from egoground.errors import InputError
from egoground.io.conventions import MIRRORED_WORLD_AXES, Conventions
from egoground.io.options import ReadOptions, format_flag_name
from egoground.io.raw_scan import RawScan
from egoground.io.validation.color_registration import fit_color_registration
from egoground.io.validation.convention_inference import (
    POSE_CONVENTION_NAMES,
    enumerate_candidates,
    select_conventions,
)
from egoground.io.validation.corrections import Trajectory, correct_raw_scan, correct_sample
from egoground.io.validation.depth_consistency import METRIC, DepthConsistency
from egoground.io.validation.depth_sampling import read_depth_sample, sample_frame_indices
from egoground.io.validation.drift import MAX_DRIFT_FRAMES, MIN_DRIFT_FRAMES, fit_drift
from egoground.io.validation.geometry_fitting import (
    MAX_REPAIRED_ERROR,
    GeometryFitter,
)
from egoground.io.validation.up_estimation import estimate_up_world
from egoground.utils.logging import logger

_ROOM_DEPTH_RANGE_M = (0.7, 5.0)
_HANDHELD_HEIGHT_RANGE_M = (0.8, 2.2)
_MIN_ROTATION_STD = 0.03
"""A camera offset is unobservable along an axis whose direction varies less, in radians."""
_MIN_DRIFT_ERROR = 0.0045
_HEAVY_DRIFT_M = 0.1
_MAX_CORRECTED_DRIFT_ERROR = 0.009
_FAULTS = {
    "pose_scale": "the poses are not in meters",
    "depth_type": "depth is range along the ray",
    "focal_scale": "the focal length does not fit the depth images",
    "camera_offset": "the poses are those of a base or mount",
    "pose_time_offset": "the poses are not synchronized with the images",
    "drift": "the poses drift",
    "color_intrinsics": "color has other intrinsics than depth",
    "color_frame_offset": "each color image belongs to a neighboring frame",
}


@dataclass(frozen=True, eq=False)
class Diagnosis:
    conventions: Conventions
    inlier_ratio: float | None
    """None if the overlap between views is too small to measure it."""
    median_depth_m: float
    up_world: Float[np.ndarray, "3"]
    corrected_scan: RawScan
    """The scan with `conventions` applied, except for the depth scale and the depth type."""


def diagnose_scan(raw_scan: RawScan, options: ReadOptions) -> Diagnosis:
    """Infer the conventions, repairs and up axis. Raises `InputError` unless they are settled."""
    return _Diagnostician(raw_scan, options).diagnose_scan()


class _Diagnostician:
    def __init__(self, raw_scan: RawScan, options: ReadOptions) -> None:
        self.raw_scan, self.options = raw_scan, options
        self.default = raw_scan.format_defaults.apply_overrides(options)
        self.trajectory = Trajectory.from_raw_scan(raw_scan)
        self.sample = read_depth_sample(raw_scan, sample_frame_indices(self.trajectory.frame_poses))
        self.fitter = GeometryFitter(self.sample, self.trajectory, options)

    def diagnose_scan(self) -> Diagnosis:
        raw_scan, options = self.raw_scan, self.options
        conventions = self.default if options.trust else self._infer_geometry()
        sample = correct_sample(self.sample, conventions, self.trajectory)
        T_world_cams = self.trajectory.compute_poses(
            conventions, np.arange(len(raw_scan.raw_frames))
        )
        if (T_corrected := self._correct_drift(conventions, T_world_cams)) is not None:
            conventions, T_world_cams = replace(conventions, drift="correct"), T_corrected
            sample = sample.replace_poses(T_world_cams)
        consistency = sample.compute_consistency(METRIC)
        if not options.trust:
            self._check_consistency(conventions, consistency)
            if options.color_intrinsics is None and options.color_frame_offset is None:
                conventions = fit_color_registration(raw_scan, self.sample, conventions)
        up = estimate_up_world(sample, METRIC, options.up, raw_scan.up_world)
        if up.is_ambiguous and not options.trust:
            raise self._make_error(
                "the up axis is ambiguous: the surfaces, the camera motion and the image "
                "orientation fit several directions. Pass the direction opposite to gravity in "
                "the world frame with --up X Y Z."
            )
        inlier_ratio = consistency.inlier_ratio if consistency.is_measurable else None
        if not options.trust:
            self._log_result(conventions, sample.median_depth, inlier_ratio)
        tracked_mask = self.trajectory.compute_tracked_mask(conventions.pose_time_offset)
        corrected_scan = correct_raw_scan(raw_scan, conventions, T_world_cams, tracked_mask)
        return Diagnosis(
            conventions, inlier_ratio, sample.median_depth, up.up_world, corrected_scan
        )

    def _infer_geometry(self) -> Conventions:
        """Return the conventions and rigid repairs that make the depth images consistent."""
        selection = select_conventions(self.raw_scan.name, self.sample, self.default, self.options)
        conventions = self.fitter.fit_conventions(selection)
        fitted_names = conventions.get_differing_fields(selection.conventions)
        is_scale_fitted = "pose_scale" in fitted_names
        if selection.tied_conventions and not {*fitted_names} & {*POSE_CONVENTION_NAMES}:
            names = selection.tied_conventions.get_differing_fields(selection.conventions)
            if not (is_scale_fitted and names == ["depth_scale"]):
                raise self._make_error(
                    "the views do not support the declared conventions, and fit several others "
                    f"equally. Set {' and '.join(map(format_flag_name, names))} from the "
                    "documentation of the program that recorded the capture."
                )
        if fitted_names and self.fitter.compute_alignment(conventions).error > MAX_REPAIRED_ERROR:
            raise self._make_error(
                f"the views indicate that {self._describe_faults(conventions)}, but the best "
                "correction leaves them inconsistent. Export the camera's own pose at the time of "
                "each image, in meters, or a pose table at a higher rate."
            )
        conventions = self._attribute_scale(conventions, is_scale_fitted)
        mirrored_axis = MIRRORED_WORLD_AXES.get(conventions.camera_axes)
        if mirrored_axis and conventions.camera_axes != self.default.camera_axes:
            raise self._make_error(
                "the poses are left-handed, as in Unity or Unreal. The views are consistent with "
                f"{self._format_repairs(conventions)}, which negates the world's {mirrored_axis} "
                "axis in every result. Pass that, or convert the poses to a right-handed frame."
            )
        if "camera_offset" in fitted_names:
            R_world_cams = conventions.convert_poses(self.sample.raw_poses)[:, :3, :3]
            if np.linalg.norm(R_world_cams.mean(axis=0), 2) ** 2 > 1 - _MIN_ROTATION_STD**2:
                raise self._make_error(
                    f"{_FAULTS['camera_offset']}, not of the camera. It rotates about one axis "
                    "only, so the views cannot determine the camera's height. Pass the camera's "
                    "pose on the robot with --camera-offset, or export the camera's own poses."
                )
        if "focal_scale" in fitted_names and self.options.intrinsics is not None:
            raise self._make_error(
                f"{_FAULTS['focal_scale']}: they are consistent at {conventions.focal_scale:.2f} "
                "times the fx and fy of --intrinsics. Pass the depth camera's calibration."
            )
        return conventions

    def _attribute_scale(self, conventions: Conventions, is_scale_fitted: bool) -> Conventions:
        """Views only fix `depth_scale / pose_scale`. The room's size tells which one is wrong."""
        default, options = self.default, self.options
        if conventions.depth_scale == default.depth_scale and not is_scale_fitted:
            return conventions
        factor = default.depth_scale / conventions.depth_scale
        by_pose = replace(
            conventions,
            depth_scale=default.depth_scale,
            pose_scale=float(f"{conventions.pose_scale * factor:.4g}"),
            camera_offset=conventions.camera_offset
            if options.camera_offset is not None
            else tuple(np.divide(conventions.camera_offset, [factor] * 3 + [1] * 3).tolist()),
        )
        if options.depth_scale is not None:
            return by_pose
        if options.pose_scale is not None and not is_scale_fitted:
            return conventions
        depth_m = self.sample.median_depth / default.depth_scale
        height_m = estimate_up_world(self.sample, by_pose, options.up).camera_height_m
        min_height_m, max_height_m = _HANDHELD_HEIGHT_RANGE_M
        is_room = _ROOM_DEPTH_RANGE_M[0] < depth_m < _ROOM_DEPTH_RANGE_M[1]
        is_room &= height_m < max_height_m
        if is_scale_fitted:
            # No standard depth unit fits, so a camera at a person's height confirms the default.
            if is_room and height_m > min_height_m and options.pose_scale is None:
                return by_pose
        elif not is_room or height_m < min_height_m < height_m * factor < max_height_m:
            return conventions
        depth_scale = default.depth_scale * default.pose_scale / by_pose.pose_scale
        raise self._make_error(
            "the depth images and the poses have different scales, and the views cannot tell "
            f"which is metric. If depth has {default.depth_scale:g} units per meter (median depth "
            f"{depth_m:.2g} m), as with monocular poses, pass --pose-scale {by_pose.pose_scale:g}. "
            f"If the poses are metric (median depth {self.sample.median_depth / depth_scale:.2g} "
            f"m), pass the sensor's --depth-scale, which is about {depth_scale:.4g}."
        )

    def _correct_drift(
        self, conventions: Conventions, T_world_cams: np.ndarray
    ) -> np.ndarray | None:
        """Return corrected poses if heavy drift explains the residual or `options` request it."""
        is_forced, frame_count = self.options.drift == "correct", len(T_world_cams)
        if not is_forced and (
            self.options.trust
            or self.options.drift == "keep"
            or frame_count < MIN_DRIFT_FRAMES
            or self.fitter.compute_alignment(conventions).error < _MIN_DRIFT_ERROR
        ):
            return None
        indices = np.linspace(0, frame_count - 1, min(frame_count, MAX_DRIFT_FRAMES)).round()
        sample = read_depth_sample(self.raw_scan, indices.astype(int).tolist())
        sample = correct_sample(sample, conventions, self.trajectory)
        # A phone's visual-inertial tracker drifts by 10 cm or more in captures that work well.
        is_phone = self.raw_scan.up_world is not None
        min_loop_error, min_displacement_m = (0.016, 0.2) if is_phone else (0.006, 0.04)
        fit = fit_drift(sample, T_world_cams, 0 if is_forced else min_loop_error)
        if fit is None or is_forced:
            return None if fit is None else fit.T_world_cams
        is_explained = fit.corrected.has_lower_error(fit.stored, 0.72)
        if fit.displacement_m < min_displacement_m or not is_explained:
            return None
        sample = sample.replace_poses(fit.T_world_cams)
        is_heavy = fit.displacement_m > _HEAVY_DRIFT_M
        min_inlier_ratio = (
            0.93 if is_heavy or fit.corrected.has_lower_error(fit.stored, 0.52) else 0.985
        )
        is_consistent = sample.compute_consistency(METRIC).inlier_ratio > min_inlier_ratio
        if is_consistent and fit.corrected.error < _MAX_CORRECTED_DRIFT_ERROR:
            return fit.T_world_cams
        if is_phone or not is_heavy:
            return None
        raise self._make_error(
            f"the poses drift: two passes over the same surface are {fit.displacement_m:.2f} m "
            "apart, and a smooth correction does not align them. Export poses from a SLAM system "
            "with loop closure instead of odometry."
        )

    def _check_consistency(self, conventions: Conventions, consistency: DepthConsistency) -> None:
        if consistency.is_rejected:
            raise self._make_error(
                f"the depth images are inconsistent (inlier ratio {consistency.inlier_ratio:.0%}), "
                "and no convention, scale, mounting offset, time offset or drift explains it. "
                "Check that each pose belongs to its frame, and that the intrinsics "
                "(--intrinsics) are this camera's."
            )
        if consistency.is_measurable or len(self.sample.depths) < 3:
            return
        # Without overlap, the views must still share a floor direction and a camera height.
        options = replace(
            self.options, depth_scale=conventions.depth_scale, pose_scale=conventions.pose_scale
        )
        scores = {
            candidate: estimate_up_world(self.sample, candidate).score
            for candidate in enumerate_candidates(self.sample, conventions, options)
            if candidate.camera_axes not in MIRRORED_WORLD_AXES
        }
        if conventions in scores and max(scores.values()) > scores[conventions] + 0.8:
            raise self._make_error(
                "the views do not overlap, and their floors and walls contradict the declared "
                f"pose conventions. Set {', '.join(map(format_flag_name, POSE_CONVENTION_NAMES))} "
                "from the documentation of the program that recorded the capture."
            )

    def _log_result(
        self, conventions: Conventions, median_depth_m: float, inlier_ratio: float | None
    ) -> None:
        if conventions != self.default:
            evidence = f"the median depth is then {median_depth_m:.1f} m"
            if inlier_ratio is not None:
                evidence += f" and the depth inlier ratio is {inlier_ratio:.0%}"
            faults = self._describe_faults(conventions)
            cause = f", because {faults}" if faults else ""
            logger.warning(f"Read with {self._format_repairs(conventions)}{cause}: {evidence}.")
        elif inlier_ratio is None:
            logger.warning(
                "The views overlap too little to validate the poses and the depth scale."
            )
        elif inlier_ratio < 0.9:
            logger.warning(
                f"The multi-view depth inlier ratio is {inlier_ratio:.0%}: boxes may be inaccurate."
            )

    def _describe_faults(self, conventions: Conventions) -> str:
        names = conventions.get_differing_fields(self.default)
        return " and ".join(_FAULTS[name] for name in names if name in _FAULTS)

    def _format_repairs(self, conventions: Conventions) -> str:
        return conventions.format_flags(conventions.get_differing_fields(self.default))

    def _make_error(self, cause: str) -> InputError:
        return InputError(f"{self.raw_scan.name}: {cause}")
