"""Object proposals from the neck's voxels, each matched to the 2D detections of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from egoground.geometry.boxes import compute_box_corners
from egoground.geometry.rotations import euler_to_matrix
from egoground.networks.config import NetworkConfig
from egoground.networks.layers import build_feed_forward, build_zero_linear
from egoground.networks.lifted.box_priors import PRIOR_FEATURE_DIM, compute_box_priors
from egoground.networks.lifted.detection_features import LiftedDetections
from egoground.networks.lifted.scene_encoder import LiftedViews
from egoground.networks.neck import PRIOR_BIAS, FeatureLevel
from egoground.networks.projection import (
    is_occluded,
    pixels_to_uv,
    project_to_pixels,
    sample_depth_maps,
)

PAD_COORDINATE_M = 1e3
"""The coordinate of padding entries, far from any object."""
_CANDIDATES_PER_OBJECT = 8
_NMS_IOU_THRESHOLD = 0.3
_MIN_DEPTH_M = 0.1
_OCCLUSION_TOLERANCE_M = 0.1


@dataclass(frozen=True, eq=False)
class VoxelProposals:
    """One proposal per voxel, with levels from fine to coarse. Each level is padded separately."""

    boxes: Float[Tensor, "samples m 9"]
    quality_logits: Float[Tensor, "samples m"]
    """Logit of the predicted IoU with a ground-truth box; -inf on padding."""
    pruning_logits: Float[Tensor, "samples m"]
    positions_m: Float[Tensor, "samples m 3"]
    level_sizes: list[int]


@dataclass(frozen=True, eq=False)
class LiftedObjects:
    """The proposals of one sample that remain after NMS."""

    boxes: Float[Tensor, "n 9"]
    detection_weights: Float[Tensor, "n detections"]
    """Weights that average per-detection word probabilities into per-object ones."""
    embedding: Float[Tensor, "detections d"]
    objectness: Float[Tensor, "n 2"]
    """The box's quality logit, and the log-probability of its most probable class."""
    inward_directions: Float[Tensor, "n 4"]
    """Two unit vectors in the xy plane: away from the nearest wall, and to the room's center."""


def compute_half_extents(boxes: Float[Tensor, "*n 9"]) -> Float[Tensor, "*n 3"]:
    """Return half the size of each box's axis-aligned bounding box."""
    return (euler_to_matrix(boxes[..., 6:]).abs() * boxes[..., None, 3:6]).sum(dim=-1) / 2


def apply_box_deltas(
    boxes: Float[Tensor, "*n 9"], deltas: Float[Tensor, "*n 9"]
) -> Float[Tensor, "*n 9"]:
    """Apply size-relative offsets, log scales and rotations. Pitch and roll deltas are damped."""
    size = boxes[..., 3:6]
    # A thin box needs small offsets and yaw steps, or it would never overlap a thin target.
    offset_scale_m = 2 * compute_half_extents(boxes) + 0.15 * size.mean(dim=-1, keepdim=True)
    short_side, long_side = size[..., :2].aminmax(dim=-1, keepdim=True)
    center = boxes[..., :3] + 0.3 * deltas[..., :3] * offset_scale_m
    size = (size * deltas[..., 3:6].clamp(max=4).exp()).clamp(min=0.02)
    yaw_delta = 0.5 * deltas[..., 6:7] * short_side / long_side
    angle_deltas = torch.cat([yaw_delta, 0.03 * deltas[..., 7:]], dim=-1)
    return torch.cat([center, size, boxes[..., 6:] + angle_deltas], dim=-1)


class ObjectProposalHead(nn.Module):
    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        assert config.lifted
        self.object_count, embed_dim = config.lifted.objects, config.width
        self.read_hints = nn.Linear(PRIOR_FEATURE_DIM + 4, embed_dim)
        self.propose = nn.Sequential(
            nn.Linear(embed_dim, embed_dim), nn.GELU(), build_zero_linear(embed_dim, 10)
        )
        self.describe = nn.Sequential(
            nn.Linear(28, embed_dim), nn.GELU(), *build_feed_forward(embed_dim, embed_dim)
        )
        self.norm = nn.LayerNorm(embed_dim)

    def forward(
        self, levels: Sequence[FeatureLevel], sample_views: Sequence[LiftedViews]
    ) -> tuple[Float[Tensor, "samples n embed_dim"], list[LiftedObjects], VoxelProposals]:
        """Return the objects' features, each sample's objects, and the proposals before NMS."""
        detections = _stack_detections(sample_views)
        features, proposals = self._propose_boxes(levels, detections)
        level_counts = [level.voxels.voxel_counts for level in levels]
        min_voxel_count = min(map(sum, zip(*level_counts, strict=True)))
        with torch.no_grad(), torch.autocast(features.device.type, enabled=False):
            count = round(self.object_count * max(views.size_ratio for views in sample_views))
            indices = _apply_fast_nms(proposals, min(count, min_voxel_count))[..., None]
            boxes = proposals.boxes.take_along_dim(indices, dim=1)
            quality = proposals.quality_logits[..., None].take_along_dim(indices, dim=1)
            weights, log_view_count = _match_detections(boxes, detections, sample_views)
            probabilities = weights @ detections.class_probabilities.flatten(1, 2)
            log_confidence = (probabilities.amax(dim=2, keepdim=True) + 1e-3).log()
            objectness = torch.cat([quality, log_confidence], dim=2)
            bounds_m = _stack_padded([views.bounds_m for views in sample_views])
            position_features, inward_directions = _compute_position_features(boxes, bounds_m)
            appearance_features = _compute_appearance_features(boxes, weights, detections)
            descriptors = torch.cat(
                [objectness / 2 + 1, log_view_count, position_features, appearance_features], dim=2
            )
        features = self.norm(features.take_along_dim(indices, dim=1) + self.describe(descriptors))
        embedding = detections.embedding.flatten(1, 2)
        objects = map(LiftedObjects, boxes, weights, embedding, objectness, inward_directions)
        return features, list(objects), proposals

    def _propose_boxes(
        self, levels: Sequence[FeatureLevel], detections: LiftedDetections
    ) -> tuple[Float[Tensor, "samples m embed_dim"], VoxelProposals]:
        indices, is_valid = _build_padded_indices(levels)
        features = torch.cat([level.features for level in levels])[indices]
        positions_m = torch.cat([level.positions_m for level in levels])[indices]
        positions_m = positions_m.masked_fill(~is_valid[..., None], PAD_COORDINATE_M)
        pruning_logits = torch.cat([level.logits[:, 0] for level in levels]).float()[indices]
        level_sizes = [max(level.voxels.voxel_counts) for level in levels]
        prior_boxes, prior_features = [], []
        with torch.no_grad(), torch.autocast(features.device.type, enabled=False):
            level_codes = 2 * torch.eye(4, device=indices.device)
            level_inputs = zip(positions_m.split(level_sizes, 1), levels, level_codes, strict=True)
            for points, level, level_code in level_inputs:
                level_boxes, level_features = compute_box_priors(points, level.voxel_m, detections)
                one_hot = level_code.expand(*points.shape[:2], -1)
                prior_boxes.append(level_boxes)
                prior_features.append(torch.cat([level_features, one_hot], dim=2))
        features = features + self.read_hints(torch.cat(prior_features, dim=1))
        outputs = self.propose(features).float()
        quality_logits = (2 * outputs[..., 9] + PRIOR_BIAS).masked_fill(~is_valid, -torch.inf)
        boxes = apply_box_deltas(torch.cat(prior_boxes, dim=1), outputs[..., :9])
        pruning_logits = pruning_logits.masked_fill(~is_valid, -torch.inf)
        return features, VoxelProposals(
            boxes, quality_logits, pruning_logits, positions_m, level_sizes
        )


def _build_padded_indices(
    levels: Sequence[FeatureLevel],
) -> tuple[Int[Tensor, "samples m"], Bool[Tensor, "samples m"]]:
    """Return each sample's indices into the concatenated `levels`, and a mask of the valid ones."""
    level_indices, level_offset = [], 0
    for level in levels:
        voxel_counts = level.voxels.voxel_counts
        sample_offsets = torch.tensor([level_offset, *voxel_counts[:-1]]).cumsum(0)
        local_indices = torch.arange(max(voxel_counts))
        is_valid = local_indices < torch.tensor(voxel_counts)[:, None]
        level_indices.append(torch.where(is_valid, sample_offsets[:, None] + local_indices, -1))
        level_offset += sum(voxel_counts)
    indices = torch.cat(level_indices, dim=1).to(levels[0].features.device)
    return indices.clamp(min=0), indices >= 0


def _apply_fast_nms(proposals: VoxelProposals, count: int) -> Int[Tensor, "samples count"]:
    """Return the indices of the top `count` proposals by quality. Suppressed ones rank last.

    Fast NMS (YOLACT) on axis-aligned bounding boxes: a suppressed box still suppresses others. It
    is batched and needs no host synchronization, unlike the greedy `geometry.nms.nms_3d`.
    """
    candidate_count = min(_CANDIDATES_PER_OBJECT * count, proposals.boxes.shape[1])
    logits, indices = proposals.quality_logits.topk(candidate_count)
    boxes = proposals.boxes.take_along_dim(indices[..., None], dim=1)
    half_extents = compute_half_extents(boxes) + 0.01  # or flat duplicates might not intersect
    min_corner, max_corner = boxes[..., :3] - half_extents, boxes[..., :3] + half_extents
    intersection: Tensor = boxes.new_ones(())
    for start, end in zip(min_corner.unbind(dim=2), max_corner.unbind(dim=2), strict=True):
        overlap = end[:, None].minimum(end[..., None]) - start[:, None].maximum(start[..., None])
        intersection = overlap.clamp_(min=0).mul_(intersection)
    volume = (2 * half_extents).prod(dim=2)
    ious = intersection.div_(volume[:, None] + volume[..., None] - intersection)
    is_suppressed = ious.tril_(-1).amax(dim=2) > _NMS_IOU_THRESHOLD
    return indices.gather(1, (logits - 100 * is_suppressed).topk(count).indices)


def _stack_detections(sample_views: Sequence[LiftedViews]) -> LiftedDetections:
    """Add a leading sample dimension. Padded views have zero class probabilities."""
    fields = zip(*(vars(views.detections).values() for views in sample_views), strict=True)
    return LiftedDetections(*map(_stack_padded, fields))


def _stack_padded(tensors: Sequence[Any]) -> Tensor:
    if len({tensor.shape for tensor in tensors}) == 1:
        return torch.stack(list(tensors))
    return pad_sequence(list(tensors), batch_first=True)


def _match_detections(
    boxes: Float[Tensor, "samples n 9"],
    detections: LiftedDetections,
    sample_views: Sequence[LiftedViews],
) -> tuple[Float[Tensor, "samples n detections"], Float[Tensor, "samples n 1"]]:
    """Return `LiftedObjects.detection_weights`, and the log count of views that observe each box.

    A detection matches a box if it overlaps the box's projection and its centroid is in the box.
    """
    center, half_extents = boxes[..., :3], compute_half_extents(boxes)
    corners = compute_box_corners(center, boxes[..., 3:6], euler_to_matrix(boxes[..., 6:]))
    # Few objects fill the corners of their box, so shrink it to approximate their silhouette.
    keypoints = torch.cat([center[:, :, None], corners.lerp(center[:, :, None], 0.1)], dim=2)
    P, image_size, depth_m = (
        _stack_padded([getattr(views.cameras, name) for views in sample_views])
        for name in ("P_color", "color_size", "depth_m")
    )
    pixels, depths_m = project_to_pixels(P, keypoints.flatten(1, 2)[:, None], _MIN_DEPTH_M)
    uv = pixels_to_uv(pixels, image_size).nan_to_num(-1, -1, -1).unflatten(2, (-1, 9))
    min_uv, max_uv = (bound.clamp(0, 1)[:, :, :, None] for bound in uv.aminmax(dim=3))
    detection_min, detection_max = detections.xyxy[:, :, None].split(2, dim=-1)
    overlaps = max_uv.minimum(detection_max) - min_uv.maximum(detection_min)
    intersection = overlaps.clamp(min=0).prod(dim=-1)
    area_sum = (max_uv - min_uv).prod(dim=-1) + (detection_max - detection_min).prod(dim=-1)
    offsets_m = (detections.centroid_m[:, :, None] - center[:, None, :, None]).abs()
    distances_m = (offsets_m - half_extents[:, None, :, None]).clamp(min=0).norm(dim=-1)
    match_scores = (intersection / (area_sum - intersection + 1e-6) / 0.75).clamp(max=1) ** 3
    match_scores = match_scores * (-(distances_m / 0.12).square()).exp()

    # A view in which the box's center is visible counts even if it has no matching detection.
    center_depths_m = depths_m[..., ::9]
    surface_depths_m = sample_depth_maps(depth_m.flatten(0, 1), uv[:, :, :, 0].flatten(0, 1))
    surface_depths_m = surface_depths_m.view(center_depths_m.shape)
    tolerance_m = half_extents.norm(dim=2)[:, None] + _OCCLUSION_TOLERANCE_M
    is_visible = (center_depths_m > _MIN_DEPTH_M) & (surface_depths_m > 0)
    is_visible &= ~is_occluded(center_depths_m, surface_depths_m, tolerance_m)
    view_count = match_scores.amax(dim=3).maximum(is_visible).sum(dim=1)[..., None]
    weights = match_scores.transpose(1, 2).flatten(2) / (view_count + 1)
    return weights, view_count.clamp(max=8).log1p()


def _compute_appearance_features(
    boxes: Tensor, detection_weights: Tensor, detections: LiftedDetections
) -> Float[Tensor, "samples n 16"]:
    """Encode each object's size and color, and its detections' centroid and std within its box."""
    weights = detection_weights * detections.class_probabilities.amax(dim=3).flatten(1)[:, None]
    values = torch.cat([detections.centroid_m, detections.std_m, detections.color], dim=3)
    total_weight = weights.sum(dim=2, keepdim=True)
    means = weights @ values.flatten(1, 2) / total_weight.clamp(min=1e-9)
    centroid, std, color = means.split(3, dim=2)
    half_extents, gate = compute_half_extents(boxes), total_weight / (total_weight + 1e-3)
    relative_centroid = (centroid - boxes[..., :3]) / (half_extents + 0.05)
    relative_log_std = (2 * std / half_extents + 0.1).log()
    chroma = 4 * (color - color.mean(dim=2, keepdim=True))
    gated_features = gate * torch.cat([relative_centroid, relative_log_std, color, chroma], dim=2)
    log_size = torch.cat([boxes[..., 3:5].sort().values, boxes[..., 5:6]], dim=2).log()
    return torch.cat([gated_features.clamp(-4, 4), log_size, gate], dim=2)


def _compute_position_features(
    boxes: Tensor, bounds_m: Tensor
) -> tuple[Float[Tensor, "samples n 9"], Float[Tensor, "samples n 4"]]:
    """Encode each box's position in `bounds_m`. Also return `LiftedObjects.inward_directions`."""
    min_xy, max_xy = bounds_m[:, None, 0, :2], bounds_m[:, None, 1, :2]
    half_extents, offset_m = compute_half_extents(boxes), boxes[..., :2] - (min_xy + max_xy) / 2
    half_xy, half_z = half_extents[..., :2], half_extents[..., 2:]
    wall_gaps_m = ((max_xy - min_xy) / 2 - offset_m.abs() - half_xy).clamp(min=0)
    wall_normal = -offset_m.sign() * (-wall_gaps_m / 0.15).softmax(dim=2) * half_xy.flip(2)
    directions = torch.cat([F.normalize(wall_normal, dim=2), F.normalize(-offset_m, dim=2)], dim=2)
    z_range_m = boxes[..., 2:3] + torch.cat([-half_z, half_z], dim=2)
    features = [
        z_range_m,
        (z_range_m[..., :1] * 5).tanh(),
        (-wall_gaps_m.sort().values).exp(),
        (2 * offset_m / (max_xy - min_xy).clamp(min=0.1)).abs().sort().values,
        offset_m.norm(dim=2, keepdim=True).log1p(),
        (4 * boxes[..., 6:7]).cos(),
    ]
    return torch.cat(features, dim=2), directions
