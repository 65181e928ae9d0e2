"""Hungarian matching, the grounding losses, and the loss functions that all networks share."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from egoground.geometry.box_iou import box_iou
from egoground.geometry.boxes import compute_box_corners
from egoground.geometry.rotations import euler_to_matrix
from egoground.networks.config import LossConfig, NetworkConfig
from egoground.networks.grounding import Prediction

BoxComponents = tuple[Float[Tensor, "*n 3"], Float[Tensor, "*n 3"], Float[Tensor, "*n 3 3"]]
"""Center, size and rotation matrix."""

_VOXELS_PER_OBJECT = 8


@dataclass(frozen=True, eq=False)
class Target:
    """The ground truth of one sentence: any number of boxes, each with its positive tokens."""

    boxes: Float[Tensor, "k 9"]
    tokens: Bool[Tensor, "k tokens"]


def split_box_params(box_params: Float[Tensor, "*n 9"]) -> BoxComponents:
    return box_params[..., :3], box_params[..., 3:6], euler_to_matrix(box_params[..., 6:])


def compute_focal_loss(logits: Tensor, is_positive: Tensor) -> Tensor:
    """Elementwise sigmoid focal loss with alpha 0.25 and gamma 2. Padding at -inf has zero loss."""
    error_logits = torch.where(is_positive, -logits, logits)
    alpha = torch.where(is_positive, 0.25, 0.75)
    return alpha * error_logits.sigmoid().square() * F.softplus(error_logits)


def compute_corner_distance(
    a: BoxComponents, b: BoxComponents, config: LossConfig
) -> Float[Tensor, "*n"]:
    """Return the L1 Chamfer distance between the corners of `a` and `b`."""
    offsets = compute_box_corners(*a)[..., :, None, :] - compute_box_corners(*b)[..., None, :, :]
    distances = offsets.abs().sum(dim=-1)
    a_to_b = distances.min(dim=-1).values.mean(dim=-1)
    if config.corners == "one way":  # zero also if `a` collapses onto one corner of `b`
        return a_to_b
    return (a_to_b + distances.min(dim=-2).values.mean(dim=-1)) / 2


def compute_box_loss(
    boxes: BoxComponents, gt_boxes: BoxComponents, config: LossConfig
) -> Float[Tensor, "*n"]:
    """Disentangled corner loss: center, size and rotation separately, then all three jointly."""
    (center, size, rotation), (gt_center, gt_size, gt_rotation) = boxes, gt_boxes
    disentangled_boxes = [
        (center, gt_size, gt_rotation),
        (gt_center, size, gt_rotation),
        (gt_center, gt_size, rotation),
    ]
    joint_loss = 0.4 * compute_corner_distance(boxes, gt_boxes, config)
    terms = (0.2 * compute_corner_distance(box, gt_boxes, config) for box in disentangled_boxes)
    return sum(terms, joint_loss)


@torch.no_grad()
def compute_matching_costs(
    boxes: Float[Tensor, "layers q 9"],
    logits: Float[Tensor, "layers q tokens"],
    target: Target,
    config: LossConfig,
) -> Float[Tensor, "layers 3 q k"]:
    """Return the weighted classification, distance and IoU costs."""
    class_cost = compute_focal_loss(logits[:, :, None], target.tokens).sum(dim=-1)
    if config.match_on == "numbers":
        distance = (boxes[:, :, None] - target.boxes).abs().sum(dim=-1)
    else:
        distance = compute_corner_distance(
            split_box_params(boxes[:, :, None]), split_box_params(target.boxes), config
        )
    ious = box_iou(boxes.flatten(0, 1), target.boxes).view(distance.shape)
    return torch.stack([class_cost, 2 * distance, -2 * ious], dim=1)


def match_queries(
    prediction: Prediction, targets: Sequence[Target], config: LossConfig
) -> Int[Tensor, "4 matches"]:
    """Return each match's layer, sentence and query index, and its index in all target boxes."""
    matches, box_offset = [], 0
    for sentence_index, target in enumerate(targets):
        boxes, logits = prediction.boxes[:, sentence_index], prediction.logits[:, sentence_index]
        costs = compute_matching_costs(boxes, logits, target, config).sum(dim=1)
        for layer_index, cost_matrix in enumerate(costs.nan_to_num(100, 100, -100).cpu().numpy()):
            matches += [
                (layer_index, sentence_index, int(query_index), box_offset + int(box_index))
                for query_index, box_index in zip(*linear_sum_assignment(cost_matrix), strict=True)
            ]
        box_offset += len(target.boxes)
    return torch.tensor(matches, dtype=torch.long, device=prediction.boxes.device).view(-1, 4).T


def grounding_losses(
    prediction: Prediction,
    targets: Sequence[Target],
    objects: Sequence[Float[Tensor, "_ 9"]],
    config: NetworkConfig,
    box_count: float | None = None,
) -> dict[str, Tensor]:
    """Return terms to be summed: `class` and `box` per decoder layer, `pruning` and `selection`.

    `targets` has one entry per sentence, and `objects` has all boxes of each scene. `box_count`
    normalizes `class` and `box`; in distributed training it is the mean target count per rank.
    """
    gt_boxes = torch.cat([target.boxes for target in targets])
    normalizer = max(1.0, len(gt_boxes) if box_count is None else box_count)
    layer_index, sentence_index, query_index, gt_index = match_queries(
        prediction, targets, config.loss
    )

    is_positive = torch.zeros_like(prediction.logits, dtype=torch.bool)
    gt_tokens = torch.cat([target.tokens for target in targets])
    is_positive[layer_index, sentence_index, query_index] = gt_tokens[gt_index]
    token_loss = compute_focal_loss(prediction.logits, is_positive)

    boxes = split_box_params(prediction.boxes[layer_index, sentence_index, query_index])
    box_loss = compute_box_loss(boxes, split_box_params(gt_boxes[gt_index]), config.loss)
    layer_count = len(prediction.boxes)
    losses = {
        "class": token_loss.sum(dim=(1, 2, 3)) / normalizer,
        "box": box_loss.new_zeros(layer_count).index_add(0, layer_index, box_loss) / normalizer,
    }
    if config.neck.pruning == "trained":
        losses["pruning"] = _compute_pruning_loss(prediction, objects)
    if config.loss.selection:
        losses["selection"] = _compute_selection_loss(prediction, targets)
    return losses


def assign_center_voxels(
    positions_m: Float[Tensor, "*b n 3"], voxel_m: float, boxes: Float[Tensor, "*b k 9"]
) -> Bool[Tensor, "*b k n"]:
    """Mask the `_VOXELS_PER_OBJECT` voxels nearest each box's center, of those that touch the box.

    The count is fixed, so that large objects do not dominate small ones.
    """
    center, size, rotation = split_box_params(boxes)
    positions_box = (positions_m[..., None, :, :] - center[..., None, :]) @ rotation
    touches_box = (positions_box.abs() <= size[..., None, :] / 2 + voxel_m / 2).all(dim=-1)
    distances_m = positions_box.norm(dim=-1).masked_fill(~touches_box, torch.inf)
    indices = distances_m.argsort(stable=True)[..., :_VOXELS_PER_OBJECT]
    return torch.zeros_like(touches_box).scatter(-1, indices, True) & touches_box


def _compute_pruning_loss(prediction: Prediction, objects: Sequence[Tensor]) -> Tensor:
    """Train the neck to keep the voxels of `objects`. The finest level prunes nothing: no term.

    The loss is a mean over sentences, so it is independent of micro-batching.
    """
    sentence_counts = [len(logits) for logits in prediction.queries.token_logits]
    terms = []
    for level in prediction.samples.levels[1:]:
        for logits, positions_m, sentence_count, scene_index in zip(
            level.logits[:, 0].float().split(level.voxels.voxel_counts),
            level.positions_m.split(level.voxels.voxel_counts),
            sentence_counts,
            prediction.samples.scene_index,
            strict=True,
        ):
            center_mask = assign_center_voxels(positions_m, level.voxel_m, objects[scene_index])
            is_positive = center_mask.any(dim=0)
            terms.append(sentence_count * _compute_normalized_focal_loss(logits, is_positive))
    return torch.stack(terms).sum() / sum(sentence_counts)


def _compute_selection_loss(prediction: Prediction, targets: Sequence[Target]) -> Tensor:
    """Train the scene tokens at a target's center to match the target's positive text tokens."""
    queries, voxel_m = prediction.queries, prediction.samples.levels[1].voxel_m
    samples = zip(queries.token_logits, queries.token_positions_m, strict=True)
    sentences = [(logits, positions_m) for batch, positions_m in samples for logits in batch]
    terms = []
    for (logits, positions_m), target in zip(sentences, targets, strict=True):
        center_mask = assign_center_voxels(positions_m, voxel_m, target.boxes)
        is_positive = (center_mask[..., None] & target.tokens[:, None]).any(dim=0)
        terms.append(_compute_normalized_focal_loss(logits, is_positive))
    return torch.stack(terms).mean()


def _compute_normalized_focal_loss(logits: Tensor, is_positive: Tensor) -> Tensor:
    return compute_focal_loss(logits, is_positive).sum() / is_positive.sum().clamp(min=1)
