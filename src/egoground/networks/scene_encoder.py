"""The scene encoder of the grounder and the detector: both backbones, fusion and the neck."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from egoground.networks.backbones.resnet import FeatureMaps, ImageEncoder
from egoground.networks.backbones.sparse_resnet import SparseResNet
from egoground.networks.config import NetworkConfig
from egoground.networks.fusion import project_to_views, sample_bilinear, sample_nearest_official
from egoground.networks.inputs import Cameras, SceneInput
from egoground.networks.neck import FeatureLevel, Neck, compute_voxel_positions
from egoground.ops.voxels import SparseTensor, voxelize


@dataclass(frozen=True, eq=False)
class EncodedViews:
    """The image features and cameras of one scene."""

    feature_maps: FeatureMaps
    cameras: Cameras


class SceneEncoder(nn.Module):
    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config = config
        self.image_encoder = self._build_image_encoder()
        self.point_encoder = SparseResNet(config.sparse)
        self.neck = Neck(config)

    def encode_views(self, scene: SceneInput) -> EncodedViews:
        feature_maps = scene.feature_maps or self.image_encoder(scene.images)
        return EncodedViews(list(feature_maps), scene.cameras)

    def forward(
        self,
        clouds: Sequence[Float[Tensor, "_ 3"]],
        views: Sequence[EncodedViews],
        scene_index: Sequence[int],
    ) -> list[FeatureLevel]:
        """Return the feature levels, fine to coarse, with one sample per cloud.

        `clouds[i]` is fused with `views[scene_index[i]]`. `scene_index` must be sorted.
        """
        levels = self.point_encoder(voxelize(clouds, self.config.sparse.voxel_m))
        fused_levels = [
            self._fuse_level(level_index, level, views, scene_index)
            for level_index, level in enumerate(levels)
        ]
        return self._apply_neck(fused_levels, [views[index] for index in scene_index])

    def _build_image_encoder(self) -> Any:
        return ImageEncoder(self.config.image)

    def _apply_neck(
        self, fused_levels: Sequence[SparseTensor], sample_views: Sequence[Any]
    ) -> list[FeatureLevel]:
        """Subclasses may derive pruning parameters from `sample_views`, one entry per sample."""
        return self.neck(fused_levels)

    def _fuse_level(
        self,
        level_index: int,
        level: SparseTensor,
        views: Sequence[EncodedViews],
        scene_index: Sequence[int],
    ) -> SparseTensor:
        """Append to each voxel's features the image features at its projections."""
        sparse, fusion = self.config.sparse, self.config.fusion
        half_diagonal_m = level.voxels.stride * sparse.voxel_m * 3**0.5 / 2
        tolerance_m = None if fusion.occlusion_m is None else fusion.occlusion_m + half_diagonal_m
        # The samples of one scene are adjacent, so one call samples the features of all of them.
        voxel_counts: Counter[int] = Counter()
        for index, voxel_count in zip(scene_index, level.voxels.voxel_counts, strict=True):
            voxel_counts[index] += voxel_count
        positions_m = compute_voxel_positions(level.voxels, sparse).split([*voxel_counts.values()])
        image_features = []
        for index, points in zip(voxel_counts, positions_m, strict=True):
            feature_map, cameras = views[index].feature_maps[level_index], views[index].cameras
            if fusion.sampling == "released":
                image_features.append(sample_nearest_official(feature_map, cameras, points))
            else:
                projections = project_to_views(cameras, points, tolerance_m)
                image_features.append(sample_bilinear(feature_map, projections))
        return level.replace_features(torch.cat([level.features, torch.cat(image_features)], dim=1))
