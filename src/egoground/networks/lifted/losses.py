"""Dense losses: every object supervises the proposals, and every noun supervises the matcher.

The queries have passed NMS, so there is no Hungarian matching and no step on the host.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from egoground.geometry.approximate_iou import compute_approximate_iou
from egoground.networks.config import LossConfig
from egoground.networks.grounding import Prediction
from egoground.networks.lifted.decoder import (
    ObjectQueries,
    ObjectSampleFeatures,
    repeat_sample_indices,
)
from egoground.networks.losses import (
    assign_center_voxels,
    compute_corner_distance,
    compute_focal_loss,
    split_box_params,
)

_MATCH_PADDING_M = 0.025
"""Added to each edge length in matching, or no prediction would overlap a flat object."""
_MATCH_IOU_THRESHOLD = 0.25


@dataclass(frozen=True, eq=False)
class DenseTargets:
    boxes: Float[Tensor, "scenes k 9"]
    """Padded with boxes far outside the room."""
    class_ids: Int[Tensor, "scenes k"]
    target_mask: Bool[Tensor, "sentences k"]
    token_class_ids: Int[Tensor, "sentences tokens"]
    """The class of the target or anchor that each token refers to, or -1."""
    target_token_mask: Bool[Tensor, "sentences tokens"]


def compute_dense_losses(prediction: Prediction, targets: DenseTargets) -> dict[str, Tensor]:
    """Return terms to be summed. Each is a mean over sentences, independent of micro-batching."""
    queries, samples = prediction.queries, prediction.samples
    assert isinstance(queries, ObjectQueries) and isinstance(samples, ObjectSampleFeatures)
    sentence_counts = [len(logits) for logits in queries.token_logits]
    sample_index = repeat_sample_indices(sentence_counts, targets.boxes.device)
    scene_index = torch.tensor(samples.scene_index)
    gt_boxes, gt_class_ids = targets.boxes[scene_index], targets.class_ids[scene_index]
    sample_losses = _compute_proposal_losses(samples, gt_boxes)
    losses = {name: loss[sample_index].mean() for name, loss in sample_losses.items()}

    object_boxes = torch.stack([tokens.objects.boxes for tokens in samples.tokens])
    ious = _compute_padded_iou(object_boxes[:, :, None], gt_boxes[:, None], _MATCH_PADDING_M)
    object_ious, object_gt_indices = ious.max(dim=2)
    object_ious = object_ious * (object_ious > _MATCH_IOU_THRESHOLD)
    class_ids = gt_class_ids.gather(1, object_gt_indices).masked_fill(object_ious == 0, -2)
    is_mentioned = class_ids[sample_index, :, None] == targets.token_class_ids[:, None]
    word_loss = compute_focal_loss(torch.cat(queries.token_logits), is_mentioned).sum(dim=(1, 2))
    losses["selection"] = 2 * (word_loss / is_mentioned.sum(dim=(1, 2)).clamp(min=1)).mean()

    query_gt_indices = object_gt_indices[sample_index[:, None], queries.object_indices]
    query_ious = object_ious[sample_index[:, None], queries.object_indices]
    is_target = targets.target_mask.gather(1, query_gt_indices) & (query_ious > 0)
    is_positive = is_target[..., None] & targets.target_token_mask[:, None]
    token_loss = compute_focal_loss(prediction.logits, is_positive).sum(dim=(2, 3))
    losses["class"] = (token_loss / is_positive.sum(dim=(1, 2)).clamp(min=1)).mean()
    soft_labels = F.normalize(is_target * query_ious**2, p=1, dim=1)
    log_probs = prediction.logits.amax(dim=3).log_softmax(dim=2)
    losses["ranking"] = -(soft_labels * log_probs).sum(dim=2).mean()

    max_iou, best_query_index = (is_target * query_ious).max(dim=1, keepdim=True)
    boxes = prediction.boxes.take_along_dim(best_query_index[None, ..., None], dim=2)
    target_boxes = gt_boxes[sample_index[:, None], query_gt_indices.gather(1, best_query_index)]
    losses["box"] = (_compute_relative_box_loss(boxes, target_boxes) * (max_iou > 0)).mean()
    return losses


def _compute_proposal_losses(
    samples: ObjectSampleFeatures, gt_boxes: Float[Tensor, "samples k 9"]
) -> dict[str, Float[Tensor, "samples"]]:
    """Assign each object to the voxels at its center, on the two levels that match its size."""
    proposals, levels = samples.proposals, samples.levels
    max_edge_m = gt_boxes[..., 3:6].amax(dim=2, keepdim=True)
    max_edge_m = max_edge_m.clamp(levels[0].voxel_m * 4.01, levels[3].voxel_m * 4.01)
    center_masks, assignment_masks = [], []
    level_positions_m = proposals.positions_m.split(proposals.level_sizes, dim=1)
    for level, positions_m in zip(levels, level_positions_m, strict=True):
        center_masks.append(assign_center_voxels(positions_m, level.voxel_m, gt_boxes))
        matches_level = (max_edge_m / (4 * level.voxel_m)).log2().abs() < 1
        assignment_masks.append(center_masks[-1] & matches_level)
    keep_mask = torch.cat(center_masks[1:], dim=2).any(dim=1)
    pruning_logits = proposals.pruning_logits[:, proposals.level_sizes[0] :]
    pruning_loss = compute_focal_loss(pruning_logits, keep_mask).sum(dim=1)

    distances_m = (proposals.positions_m[:, None] - gt_boxes[:, :, None, :3]).norm(dim=3)
    distances_m = distances_m.masked_fill(~torch.cat(assignment_masks, dim=2), torch.inf)
    min_distances_m, gt_indices = distances_m.min(dim=1)
    is_positive = min_distances_m.isfinite()
    sample_index, voxel_index = is_positive.nonzero().T
    boxes = proposals.boxes[sample_index, voxel_index]
    target_boxes = gt_boxes[sample_index, gt_indices[sample_index, voxel_index]]
    ious = _compute_padded_iou(boxes.detach(), target_boxes, _MATCH_PADDING_M)
    target_quality = torch.zeros_like(min_distances_m)
    target_quality[sample_index, voxel_index] = 0.1 + 0.9 * ious
    logits = proposals.quality_logits.clamp(min=-30)
    cross_entropy = F.binary_cross_entropy_with_logits(logits, target_quality, reduction="none")
    quality_loss = (cross_entropy * (logits.sigmoid() - target_quality).square()).sum(dim=1)
    voxel_box_loss = _compute_relative_box_loss(boxes, target_boxes)
    box_loss = torch.zeros_like(quality_loss).index_add(0, sample_index, voxel_box_loss)
    positive_count = is_positive.sum(dim=1).clamp(min=1)
    return {
        "pruning": pruning_loss / keep_mask.sum(dim=1).clamp(min=1),
        "quality": 4 * quality_loss / positive_count,
        "proposal": 2 * box_loss / positive_count,
    }


def _compute_relative_box_loss(boxes: Tensor, gt_boxes: Tensor) -> Tensor:
    """IoU loss plus corner distance over the target's size, so that all sizes weigh equally."""
    distance_m = compute_corner_distance(
        split_box_params(boxes), split_box_params(gt_boxes), LossConfig()
    )
    relative_distance = distance_m / (0.2 + gt_boxes[..., 3:6].mean(dim=-1))
    return relative_distance + 1 - _compute_padded_iou(boxes, gt_boxes, 0.01)


def _compute_padded_iou(boxes: Tensor, gt_boxes: Tensor, padding_m: float) -> Tensor:
    return compute_approximate_iou(split_box_params(boxes), split_box_params(gt_boxes), padding_m)
