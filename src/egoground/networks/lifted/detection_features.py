"""Feature maps from 2D detections: each detection is rasterized over its depth-based mask."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from egoground.networks.backbones.resnet import FeatureMaps
from egoground.networks.config import NetworkConfig
from egoground.networks.inputs import Cameras, SceneInput
from egoground.networks.lifted.frozen_detector import get_prompt_embedder
from egoground.networks.projection import sample_depth_maps

_LEVEL_OBJECT_SIZES_M = (0.2, 0.45, 1.0, 2.0)
"""Each level weights detections by size, so that both a pillow and its bed are represented."""
_LEVEL_STRIDES = (1, 1, 2, 4)
_NON_SEMANTIC_CHANNELS = 10
"""Color (3), total weight (1), offset to the centroid (3) and log std (3). The rest is a class
code."""


@dataclass(frozen=True, eq=False)
class LiftedDetections:
    """Each view's 2D detections, with statistics of the 3D points in their masks."""

    xyxy: Float[Tensor, "views k 4"]
    embedding: Float[Tensor, "views k d"]
    class_probabilities: Float[Tensor, "views k classes"]
    centroid_m: Float[Tensor, "views k 3"]
    std_m: Float[Tensor, "views k 3"]
    color: Float[Tensor, "views k 3"]


class DetectionFeatureEncoder(nn.Module):
    """Replaces the image encoder. It has no trainable parameters."""

    things: Float[Tensor, "classes d"]
    """The detector's text embedding of each class."""
    gists: Float[Tensor, "classes channels"]
    """Class codes: the leading principal components of `things`."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        assert config.lifted
        class_count = config.lifted.things
        code_dim = config.image.widths[0] - _NON_SEMANTIC_CHANNELS
        self.register_buffer("things", torch.zeros(class_count, config.lifted.embedding + 1))
        self.register_buffer("gists", torch.zeros(class_count, code_dim))

    def load_pretrained(self, detector_name: str) -> None:
        embedder = get_prompt_embedder(detector_name)
        embeddings = np.resize(embedder.class_embeddings, self.things.shape)
        components = np.linalg.svd(embeddings - embeddings.mean(axis=0), full_matrices=False).U
        components = components[:, : self.gists.shape[1]]
        # A component's sign is arbitrary, and must not depend on the platform.
        components *= np.sign((components**3).sum(axis=0))
        self.things.copy_(torch.from_numpy(embeddings))
        self.gists.copy_(torch.from_numpy(components) * len(embeddings) ** 0.5)

    @torch.no_grad()
    def forward(self, scene: SceneInput) -> tuple[FeatureMaps, LiftedDetections]:
        with torch.autocast(scene.images.device.type, enabled=False):
            return self._rasterize_detections(scene)

    def _rasterize_detections(self, scene: SceneInput) -> tuple[FeatureMaps, LiftedDetections]:
        assert scene.detections
        xyxy, embedding = scene.detections.xyxy, scene.detections.embedding.float()
        view_count, map_size = scene.images.shape[:2]
        points, depth_m, image_extent = _unproject_cells(scene.cameras, map_size)
        masks, size_m = _compute_masks(xyxy, depth_m, image_extent)
        color = scene.images.flatten(1, 2) / 64 - 2
        mask_areas = masks.sum(dim=2, keepdim=True)
        origin = points[:, :1]  # near the points, so that their squares lose no precision
        points_local = points - origin
        cell_values = torch.cat([points_local, points_local**2, color], dim=2)
        means = masks @ cell_values / mask_areas.clamp(min=1e-6)
        centroid, mean_squares, mean_color = means.split(3, dim=2)
        std = (mean_squares - centroid**2).clamp(min=1e-4).sqrt()

        probabilities = (embedding @ self.things.T).sigmoid() * (mask_areas > 1e-3)
        confidence = probabilities.amax(dim=2)
        class_code = F.normalize(probabilities**2, p=1, dim=2) @ self.gists
        values = torch.cat([torch.ones_like(mask_areas), centroid, (5 * std).log(), class_code], 2)
        feature_maps = []
        for level_size_m, stride in zip(_LEVEL_OBJECT_SIZES_M, _LEVEL_STRIDES, strict=True):
            weights = confidence * (-(size_m / level_size_m).log().square()).exp()
            sums = masks.mT @ (values * weights[..., None])
            total_weight = sums[..., :1]
            offset = (sums[..., 1:4] - total_weight * points_local) * 3 / level_size_m
            features = torch.cat([2 * total_weight, offset, sums[..., 4:]], dim=2)
            features = torch.cat([color, features / (total_weight + 0.03)], dim=2)
            feature_map = features.view(view_count, map_size, map_size, -1).movedim(3, 1)
            feature_maps.append(F.avg_pool2d(feature_map, stride).movedim(1, 3).contiguous())
        return feature_maps, LiftedDetections(
            xyxy, embedding, probabilities, centroid + origin, std, mean_color
        )


def _unproject_cells(
    cameras: Cameras, map_size: int
) -> tuple[Float[Tensor, "views cells 3"], Float[Tensor, "views h w"], Float[Tensor, "views 2"]]:
    """Return each map cell's 3D point and depth, and each image's width and height at depth 1."""
    steps = (torch.arange(map_size, device=cameras.P_color.device) + 0.5) / map_size
    uv = torch.cartesian_prod(steps, steps).flip(1)
    pixels = F.pad(uv * cameras.color_size[:, None] - 0.5, (0, 1), value=1)
    pixel_to_ray = torch.linalg.inv_ex(cameras.P_color[..., :3]).inverse
    rays = pixels @ pixel_to_ray.mT
    depth_pixels = (rays @ cameras.P_depth[..., :3].mT)[..., :2]
    depth_m = sample_depth_maps(cameras.depth_m, (depth_pixels + 0.5) / cameras.depth_m.shape[2])
    points = rays * depth_m[..., None] - (pixel_to_ray @ cameras.P_color[..., 3:]).mT
    image_extent = pixel_to_ray[..., :2].norm(dim=1) * cameras.color_size
    return points, depth_m.view(-1, map_size, map_size), image_extent


def _compute_masks(
    xyxy: Float[Tensor, "views k 4"],
    depth_m: Float[Tensor, "views h w"],
    image_extent: Float[Tensor, "views 2"],
) -> tuple[Float[Tensor, "views k cells"], Float[Tensor, "views k"]]:
    """Return each detection's soft mask over the map cells, and its object's size in meters."""
    min_uv, max_uv = xyxy[..., None, :2], xyxy[..., None, 2:]
    steps = torch.linspace(0.2, 0.8, 6, device=xyxy.device)
    sample_uv = min_uv + (max_uv - min_uv) * torch.cartesian_prod(steps, steps)
    samples_m = sample_depth_maps(depth_m, sample_uv.flatten(1, 2)).view(*xyxy.shape[:2], -1)
    # The 35th percentile of the valid depths: behind occluders, and in front of the background.
    rank = (samples_m == 0).sum(dim=2, keepdim=True) * 0.65 + 0.35 * samples_m.shape[2]
    object_depth_m = samples_m.sort().values.gather(2, rank.long().clamp(max=len(steps) ** 2 - 1))
    extent_m = (max_uv - min_uv)[:, :, 0] * image_extent[:, None] * object_depth_m
    size_m = extent_m.amax(dim=2).clamp(min=0.02)

    map_size = depth_m.shape[1]
    edges = torch.arange(map_size, device=xyxy.device)[:, None]
    overlaps = (max_uv * map_size).minimum(edges + 1) - (min_uv * map_size).maximum(edges)
    overlaps = overlaps.clamp(min=0)
    coverage = (overlaps[..., :, None, 1] * overlaps[..., None, :, 0]).flatten(2)
    cell_depth_m = depth_m.flatten(1)[:, None]
    depth_error = (cell_depth_m - object_depth_m).div_(0.04 + 0.45 * size_m[..., None])
    depth_weights = depth_error.square_().square_().add_(1).reciprocal_()
    return depth_weights.mul_(coverage).mul_(cell_depth_m > 0), size_m
