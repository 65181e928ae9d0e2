import math

import pytest
import torch

from egoground import box_iou
from egoground.geometry.rotations import euler_to_matrix
from egoground.geometry.transforms import transform_points
from egoground.networks.detection.losses import DetectionTargets, compute_detection_losses
from egoground.networks.detection.network import decode_detections
from egoground.networks.losses import Target, grounding_losses
from egoground.networks.presets import PRESETS
from support.tiny_networks import (
    make_room_scene,
    make_synthetic_tokens,
    make_tiny_network,
    perturb_weights,
    render_test_room,
)

TOKENS = make_synthetic_tokens([3, 5, 4])


def make_training_sample(config):
    return make_room_scene(config), render_test_room()[1]


def align_to_coarsest_voxels(scene, boxes, config):
    """Apply the similarity transform that puts each box's center near a coarsest voxel's corner.

    The corner loss does not pull a predicted center into its target from half a box size to one
    box size away, so a matched query must start inside its target. The `-released` grounders train
    neither pruning nor query selection, and only the coarsest voxels, which are never pruned, are
    certain to be queries. The chair and the bin are equally far from the table, at a right angle.
    """
    dx, dy, _ = (boxes[0, :3] - boxes[1, :3]).tolist()
    scale, yaw = 64 * config.sparse.voxel_m / math.hypot(dx, dy), -math.atan2(dy, dx)
    angles = torch.tensor([yaw, 0, 0])
    A_new_room = torch.eye(4)
    A_new_room[:3, :3] = scale * euler_to_matrix(angles)
    A_new_room[:3, 3] = -A_new_room[:3, :3] @ boxes[0, :3]
    centers = transform_points(A_new_room, boxes[:, :3])
    new_boxes = torch.cat([centers, scale * boxes[:, 3:6], boxes[:, 6:] + angles], dim=1)
    return scene.moved(A_new_room), new_boxes


def compute_loss(network, scene, boxes):
    config = network.config
    if config.detector:
        targets = [DetectionTargets(boxes, torch.arange(3))]
        losses = compute_detection_losses(network([scene]), targets, config.loss)
    else:
        targets = [Target(box[None], torch.arange(5)[None] == 1) for box in boxes]
        losses = grounding_losses(network([scene], TOKENS, [3]), targets, [boxes], config)
    return sum(term.sum() for term in losses.values())


@torch.no_grad()
def compute_top1_ious(network, scene, boxes):
    """Return the IoU of each of `boxes` with the top prediction for its sentence or class."""
    if network.config.detector:
        detections = decode_detections(network([scene])[0], network.config.detector)
        ious = box_iou(detections.boxes.to_9dof(), boxes)
        return torch.stack([ious[detections.labels == i, i][:1].sum() for i in range(3)])
    prediction = network([scene], TOKENS, [3])
    top_boxes = prediction.boxes[-1, torch.arange(3), prediction.scores.argmax(dim=1)]
    return box_iou(top_boxes, boxes).diagonal()


@pytest.mark.parametrize("preset", [name for name in PRESETS if not PRESETS[name].lifted])
def test_preset_overfits_one_room(preset):
    network = make_tiny_network(preset)
    scene, boxes = make_training_sample(network.config)
    if not (network.config.detector or network.config.loss.selection):
        scene, boxes = align_to_coarsest_voxels(scene, boxes, network.config)
    optimizer = torch.optim.Adam(network.parameters(), 3e-3, betas=(0.9, 0.95), fused=True)
    for step in range(1, 301):
        optimizer.zero_grad()
        compute_loss(network.train(), scene, boxes).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimizer.step()
        if step % 10 == 0 and step >= 30:
            ious = compute_top1_ious(network.eval(), scene, boxes)
            if ious.min() > 0.25:
                break
    assert ious.min() > 0.25


@pytest.mark.parametrize("preset", ["baseline", "proxy", "spatio-aware", "combined", "detector"])
def test_every_trainable_parameter_receives_gradient(preset):
    # In training mode, batch norm cancels the gradient of some biases.
    network = perturb_weights(make_tiny_network(preset)).eval()
    compute_loss(network, *make_training_sample(network.config)).backward()
    for name, parameter in network.named_parameters():
        is_encoder = name.startswith(("text_encoder.", "trunk.image_encoder."))
        if is_encoder and not parameter.requires_grad:
            assert parameter.grad is None
        elif not name.startswith("scales."):  # a scale needs an object assigned to its level
            assert 0 < parameter.grad.abs().max() < torch.inf, name


@pytest.mark.parametrize("preset", ["combined", "proxy-released", "detector"])
def test_bfloat16_loss_approximates_float32_loss(preset):
    network = make_tiny_network(preset).eval()
    scene, boxes = make_training_sample(network.config)
    with torch.autocast("cpu", torch.bfloat16):
        loss = compute_loss(network, scene, boxes)
    loss.backward()
    assert loss.item() == pytest.approx(compute_loss(network, scene, boxes).item(), rel=0.2)
    assert all(p.grad.isfinite().all() for p in network.parameters() if p.grad is not None)


def test_optimizer_step_leaves_frozen_encoders_unchanged():
    network = make_tiny_network("baseline").train()
    assert not any(module.training for module in network.text_encoder.tower.modules())
    initial_state = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    compute_loss(network, *make_training_sample(network.config)).backward()
    torch.optim.AdamW(network.parameters()).step()
    changed_keys = [
        key for key, tensor in network.state_dict().items() if (tensor != initial_state[key]).any()
    ]
    assert "trunk.image_encoder.stages.1.0.layer.0.convolution.weight" in changed_keys
    frozen_patterns = (
        "text_encoder",
        "image_encoder.stem",
        "image_encoder.stages.0",
        ".normalization.",
    )
    assert not [key for key in changed_keys if any(pattern in key for pattern in frozen_patterns)]
