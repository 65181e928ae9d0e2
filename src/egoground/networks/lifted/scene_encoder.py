"""The scene encoder with a frozen detector's output as its image features."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from egoground.networks.inputs import SceneInput
from egoground.networks.lifted.box_priors import build_small_object_prior
from egoground.networks.lifted.detection_features import DetectionFeatureEncoder, LiftedDetections
from egoground.networks.neck import FeatureLevel
from egoground.networks.scene_encoder import EncodedViews, SceneEncoder
from egoground.ops.voxels import SparseTensor


@dataclass(frozen=True, eq=False)
class LiftedViews(EncodedViews):
    detections: LiftedDetections
    bounds_m: Float[Tensor, "2 3"]
    """The 1st and 99th percentile of the cloud along each axis."""
    size_ratio: float
    """The cloud's point count over `config.input.points`, and at least 1."""


class LiftedSceneEncoder(SceneEncoder):
    def encode_views(self, scene: SceneInput) -> LiftedViews:
        feature_maps, detections = self.image_encoder(scene)
        sorted_coords = scene.points_room[:4000].sort(dim=0).values
        outlier_count = len(sorted_coords) // 100
        bounds_m = torch.stack([sorted_coords[outlier_count], sorted_coords[-1 - outlier_count]])
        size_ratio = max(1, len(scene.points_room) / self.config.input.points)
        return LiftedViews(feature_maps, scene.cameras, detections, bounds_m, size_ratio)

    def _build_image_encoder(self) -> DetectionFeatureEncoder:
        return DetectionFeatureEncoder(self.config)

    def _apply_neck(
        self, fused_levels: Sequence[SparseTensor], sample_views: Sequence[LiftedViews]
    ) -> list[FeatureLevel]:
        """Keep more voxels in a larger scene, and prefer the voxels of small detections."""
        voxel_m = fused_levels[0].voxels.stride * self.config.sparse.voxel_m
        prior = build_small_object_prior([views.detections for views in sample_views], voxel_m)
        return self.neck(fused_levels, max(views.size_ratio for views in sample_views), prior)
