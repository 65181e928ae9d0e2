"""Per-view observations: the projections of the superpoints, and the 2D detections."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int
from scipy.spatial import KDTree
from scipy.special import expit

from egoground.geometry.transforms import transform_points
from egoground.grounders.open_vocab.superpoints import VOXEL_M, Superpoints, segment_superpoints
from egoground.networks.backbones.owlvit.detector import ImageDetections
from egoground.rgbd.point_cloud import MAX_RANGE_M, fuse_views
from egoground.rgbd.scan import View

SAMPLES_PER_SUPERPOINT = 14


class SuperpointProjections(NamedTuple):
    """A CSR matrix of visible (view, superpoint) pairs, with views or superpoints as rows."""

    indptr: Int[np.ndarray, "rows+1"]
    indices: Int[np.ndarray, "projections"]
    """Superpoint indices if the rows are views, and view indices if they are superpoints."""
    values: Float[np.ndarray, "projections 5"]
    """The superpoint's normalized xyxy box, and the fraction of it that is visible."""

    def transpose_csr(self, column_count: int) -> "SuperpointProjections":
        row_indices = np.repeat(np.arange(len(self.indptr) - 1), np.diff(self.indptr))
        order = np.argsort(self.indices, kind="stable")
        indptr = np.searchsorted(self.indices[order], np.arange(column_count + 1))
        return SuperpointProjections(indptr, row_indices[order], self.values[order])


@dataclass(frozen=True, eq=False)
class SceneGeometry:
    """The superpoints and their projections, which can be computed while the detector runs."""

    superpoints: Superpoints
    by_view: SuperpointProjections

    @classmethod
    def from_views(cls, views_room: Sequence[View]) -> Self:
        superpoints = segment_superpoints(fuse_views(views_room, VOXEL_M))
        jitter = np.random.default_rng(0).random((len(superpoints), SAMPLES_PER_SUPERPOINT))
        quantiles = (np.arange(SAMPLES_PER_SUPERPOINT) + jitter) / SAMPLES_PER_SUPERPOINT
        point_indices = superpoints.point_offsets[:-1, None] + quantiles * superpoints.area[:, None]
        samples_room = superpoints.cloud.points[point_indices.astype(int)]
        center_tree = KDTree(superpoints.center)
        indices, values = zip(
            *(project_superpoints(view, center_tree, samples_room) for view in views_room),
            strict=True,
        )
        indptr = np.cumsum([0, *map(len, indices)])
        by_view = SuperpointProjections(indptr, np.concatenate(indices), np.vstack(values))
        return cls(superpoints, by_view)


@dataclass(frozen=True, eq=False)
class ViewObservations:
    """The projections and detections of all views. 2D boxes are xyxy, normalized to [0, 1]."""

    by_view: SuperpointProjections
    by_superpoint: SuperpointProjections
    xyxy: Float[np.ndarray, "views detections 4"]
    embedding: Float[np.ndarray, "views detections d"]
    confidence: Float[np.ndarray, "views detections"]
    """Each detection's maximum probability over `CLASS_NAMES`."""

    @classmethod
    def from_detections(
        cls,
        geometry: SceneGeometry,
        detections: Sequence[ImageDetections],
        class_embeddings: Float[np.ndarray, "classes d"],
    ) -> Self:
        embedding = np.stack([image_detections.embedding for image_detections in detections])
        confidence = expit((embedding @ class_embeddings.T).max(axis=-1))
        xyxy = np.stack([image_detections.xyxy for image_detections in detections])
        by_superpoint = geometry.by_view.transpose_csr(len(geometry.superpoints))
        return cls(geometry.by_view, by_superpoint, xyxy.astype(np.float32), embedding, confidence)


def project_superpoints(
    view: View, center_tree: KDTree, samples_room: Float[np.ndarray, "superpoints samples 3"]
) -> tuple[Int[np.ndarray, "n"], Float[np.ndarray, "n 5"]]:
    """Return the superpoints with over 20% of `samples_room` visible in `view`, and their boxes."""
    # Cull against a padded frustum before the per-sample occlusion test.
    tan_half_fov = np.abs(view.K_color[:2, 2] / view.K_color.diagonal()[:2]).max() * 1.3
    far_m = min(float(view.depth_m.max()), 2 * MAX_RANGE_M) + 0.3
    radius_m = far_m * np.hypot(1, tan_half_fov)
    indices = np.sort(
        np.array(center_tree.query_ball_point(view.T_world_cam[:3, 3], radius_m), int)
    )
    centers_cam = transform_points(np.linalg.inv(view.T_world_cam), center_tree.data[indices])
    z = centers_cam[:, 2]
    indices = indices[
        (np.abs(centers_cam[:, :2]).max(axis=1) < tan_half_fov * z + 0.3) & (z < far_m)
    ]

    is_visible, uv = view.compute_visibility(samples_room[indices].reshape(-1, 3), tolerance_m=0.03)
    is_visible = is_visible.reshape(-1, SAMPLES_PER_SUPERPOINT)
    keep_mask = is_visible.mean(axis=1) > 0.2
    is_visible, uv = is_visible[keep_mask], uv.reshape(-1, SAMPLES_PER_SUPERPOINT, 2)[keep_mask]
    min_uv = np.where(is_visible[..., None], uv, 1).min(axis=1) - 0.002
    max_uv = np.where(is_visible[..., None], uv, 0).max(axis=1) + 0.002
    return indices[keep_mask], np.c_[min_uv, max_uv, is_visible.mean(axis=1)].astype(np.float32)
