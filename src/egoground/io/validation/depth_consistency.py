"""Multi-view depth consistency: reproject each view's points and compare with the others' depth."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int
from scipy import ndimage

from egoground.geometry.cameras import compute_pixel_rays
from egoground.io.conventions import Conventions

SAMPLE_SIZE = (256, 192)
METRIC = Conventions(depth_scale=1.0)
"""The conventions of a sample that is already in meters, with OpenCV camera-to-world poses."""
_MIN_OVERLAP = 0.04
_REPROJECTION_BUDGET = 40_000


@dataclass(frozen=True)
class DepthConsistency:
    """Reprojection counts over all view pairs, divided by the total number of sampled points."""

    inliers: float
    """Points within 8% of the depth that the target view measured."""
    violations: float
    """Free-space violations: points in front of the surface that the target view measured."""
    soft_inliers: float
    """`inliers`, averaged over thresholds of 0.5%, 1.5%, 4% and 8%."""

    @property
    def overlap(self) -> float:
        return self.inliers + self.violations

    @property
    def inlier_ratio(self) -> float:
        return self.inliers / max(self.overlap, 1e-9)

    @property
    def is_measurable(self) -> bool:
        return self.overlap > _MIN_OVERLAP

    @property
    def is_rejected(self) -> bool:
        # Pose noise can cost a third of the inliers. Small overlaps have more accidental inliers.
        return self.is_measurable and self.inlier_ratio < (0.6 if self.overlap > 0.25 else 0.75)

    @property
    def error(self) -> float:
        return 1 - self.soft_inliers / max(self.overlap, 1e-9)

    @property
    def score(self) -> float:
        return self.soft_inliers - 2 * self.violations


class DepthSample:
    """Depth images of `SAMPLE_SIZE` in stored units, on which `Conventions` can be evaluated."""

    def __init__(
        self,
        frame_indices: Int[np.ndarray, "views"],
        raw_poses: Float[np.ndarray, "views 4 4"],
        depths: Float[np.ndarray, "views h w"],
        K: Float[np.ndarray, "views 3 3"],
    ) -> None:
        self.frame_indices, self.raw_poses = frame_indices, raw_poses
        self.depths, self.K = depths, K
        self.median_depth = float(np.median(self.depths[self.depths > 0]))

    @cached_property
    def _min_depths(self) -> Float[np.ndarray, "views h w"]:
        """Pose noise shifts depth edges, so free space ends at the minimum of a 9x9 window."""
        return ndimage.minimum_filter(np.where(self.depths > 0, self.depths, np.inf), (1, 9, 9))

    @cached_property
    def _pairs(self) -> tuple[np.ndarray, np.ndarray, Float[np.ndarray, "pairs 3 points"]]:
        """The source index, the target index and sampled source points of each view pair."""
        source_indices, target_indices = find_view_pairs(self.raw_poses, 100)
        point_count = int(np.clip(_REPROJECTION_BUDGET / max(len(source_indices), 1), 100, 2000))
        points_cam = []
        for K, depth in zip(self.K, self.depths, strict=True):
            pixels = 2 * np.argwhere(depth[::2, ::2] > 0)
            y, x = pixels[np.random.default_rng(0).integers(len(pixels), size=point_count)].T
            points_cam.append(compute_pixel_rays(K, np.c_[x, y]).T * depth[y, x])
        return source_indices, target_indices, np.array(points_cam, np.float32)[source_indices]

    def replace_poses(self, frame_poses: Float[np.ndarray, "frames 4 4"]) -> "DepthSample":
        return DepthSample(self.frame_indices, frame_poses[self.frame_indices], self.depths, self.K)

    def compute_consistency(self, conventions: Conventions) -> DepthConsistency:
        """Reproject the sampled points from source to target views under `conventions`."""
        source_indices, target_indices, source_points = self._pairs
        T_world_cams = conventions.convert_poses(self.raw_poses)
        T_world_source = T_world_cams[source_indices]
        T_world_target = T_world_cams[target_indices]
        KR = self.K[target_indices] @ T_world_target[:, :3, :3].mT
        baselines_m = T_world_source[:, :3, 3:] - T_world_target[:, :3, 3:]
        projections = (KR @ T_world_source[:, :3, :3]).astype(np.float32) @ source_points
        projections += (KR @ baselines_m * conventions.depth_scale).astype(np.float32)

        z = projections[:, 2].clip(1e-3 * self.median_depth)
        x, y = projections[:, 0] / z + 0.5, projections[:, 1] / z + 0.5
        in_frustum = (x >= 0) & (x < SAMPLE_SIZE[0]) & (y >= 0) & (y < SAMPLE_SIZE[1])
        in_frustum &= projections[:, 2] > 0.05 * self.median_depth
        view_indices = target_indices[in_frustum.nonzero()[0]]
        pixel_indices = view_indices, y[in_frustum].astype(int), x[in_frustum].astype(int)
        z, measured_z = z[in_frustum], self.depths[pixel_indices]

        errors = np.abs(z - measured_z) / z
        is_violation = (measured_z > 0) & (z < 0.92 * self._min_depths[pixel_indices])
        inlier_counts = [(errors < threshold).sum() for threshold in (0.005, 0.015, 0.04, 0.08)]
        counts = np.array([inlier_counts[-1], is_violation.sum(), np.mean(inlier_counts)])
        total_point_count = len(self.depths) * source_points.shape[2]
        return DepthConsistency(*(counts / total_point_count).tolist())


def find_view_pairs(poses: Float[np.ndarray, "n 4 4"], max_angle_deg: float) -> tuple:
    """Return source and target indices of the views within `max_angle_deg` of relative rotation."""
    R = poses[:, :3, :3]
    is_pair = np.einsum("aij,bij->ab", R, R) > 1 + 2 * np.cos(np.radians(max_angle_deg))
    np.fill_diagonal(is_pair, False)
    return np.nonzero(is_pair)
