"""FCAF3D's assignment of voxels to boxes, and its losses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from egoground.networks.config import LossConfig
from egoground.networks.detection.network import VoxelPredictions
from egoground.networks.losses import compute_box_loss, compute_focal_loss, split_box_params

_MIN_VOXELS_PER_LEVEL = 27
_VOXELS_PER_OBJECT = 18


@dataclass(frozen=True, eq=False)
class DetectionTargets:
    """The annotations of one scene."""

    boxes: Float[Tensor, "k 9"]
    labels: Int[Tensor, "k"]
    """A box with label -1 takes part in the assignment, and its voxels are background."""


@torch.no_grad()
def assign_voxels_to_boxes(
    positions_m: Float[Tensor, "n 3"], level_index: Int[Tensor, "n"], boxes: Float[Tensor, "k 9"]
) -> tuple[Int[Tensor, "n"], Float[Tensor, "n"]]:
    """Return each voxel's box index, or -1, and its centerness in that box, from 0 to 1."""
    if not len(boxes):
        return torch.full_like(level_index, -1), torch.zeros_like(positions_m[:, 0])
    center, size, rotation = split_box_params(boxes)
    offsets_m = ((positions_m - center[:, None]) @ rotation).abs()
    near_face_m, far_face_m = size[:, None] / 2 - offsets_m, size[:, None] / 2 + offsets_m
    is_inside = (near_face_m > 0).all(dim=-1)

    # A box uses the coarsest level up to which every level has enough voxels inside it.
    counts = torch.stack([(is_inside & (level_index == i)).sum(dim=1) for i in range(4)], dim=1)
    level_counts = (counts >= _MIN_VOXELS_PER_LEVEL).long().cumprod(dim=1).sum(dim=1)
    is_candidate = is_inside & (level_index == (level_counts - 1).clamp(min=0)[:, None])

    centerness = torch.where(is_candidate, (near_face_m / far_face_m).prod(dim=-1).sqrt(), -1)
    padded_centerness = F.pad(centerness, (0, _VOXELS_PER_OBJECT + 1), value=-1)
    is_top_k = centerness > padded_centerness.topk(_VOXELS_PER_OBJECT + 1).values[:, -1:]
    box_indices = torch.where(is_top_k, size.prod(dim=1, keepdim=True), torch.inf).argmin(dim=0)
    target_centerness = centerness.gather(0, box_indices[None])[0]
    return box_indices.masked_fill(~is_top_k.any(dim=0), -1), target_centerness


def compute_detection_losses(
    batch: Sequence[VoxelPredictions],
    targets: Sequence[DetectionTargets],
    config: LossConfig,
    reduce_mean: Callable[[Tensor], Tensor] = lambda count: count,
) -> dict[str, Tensor]:
    """Return terms to be summed, each a mean over the scenes.

    `reduce_mean` averages a scene's count of positive voxels over all ranks.
    """
    scene_losses = []
    for predictions, target in zip(batch, targets, strict=True):
        box_indices, centerness = assign_voxels_to_boxes(
            predictions.positions_m, predictions.level_index, target.boxes
        )
        labels = F.pad(target.labels, (0, 1), value=-1)[box_indices]
        is_positive = labels >= 0
        positive_count = reduce_mean(is_positive.sum().float()).clamp(min=1)
        class_ids = torch.arange(predictions.class_logits.shape[1], device=labels.device)
        positives = predictions[is_positive]
        class_loss = compute_focal_loss(predictions.class_logits, labels[:, None] == class_ids)
        centerness_loss = F.binary_cross_entropy_with_logits(
            positives.centerness_logits, centerness[is_positive], reduction="none"
        )
        gt_boxes = split_box_params(target.boxes[box_indices[is_positive]])
        box_loss = compute_box_loss(positives.decode_boxes(), gt_boxes, config)
        sums = torch.stack([class_loss.sum(), centerness_loss.sum(), box_loss.sum()])
        scene_losses.append(sums / positive_count)
    means = torch.stack(scene_losses).mean(dim=0)
    return dict(zip(("class", "centerness", "box"), means, strict=True))
