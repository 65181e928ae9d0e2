"""Micro-batch losses, normalized so that their sum over a step equals the full-batch loss."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from egoground.benchmark.spans import find_mentions
from egoground.errors import InputError
from egoground.networks.detection.losses import DetectionTargets, compute_detection_losses
from egoground.networks.detection.network import DetectionNetwork
from egoground.networks.grounding import GroundingNetwork
from egoground.networks.lifted.losses import DenseTargets, compute_dense_losses
from egoground.networks.lifted.network import LiftedNetwork
from egoground.networks.lifted.proposals import PAD_COORDINATE_M
from egoground.networks.losses import Target, grounding_losses
from egoground.networks.network import Network
from egoground.training.dataset import TrainingSample
from egoground.utils.logging import logger


class Criterion(nn.Module):
    """The forward pass and the losses as one module, which `DistributedDataParallel` wraps."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(
        self, samples: Sequence[TrainingSample], global_batch_size: int, global_box_count: int
    ) -> dict[str, Tensor]:
        """Return the loss terms of `samples`, by name.

        `global_batch_size` and `global_box_count`, the numbers of batch items and target boxes of
        the step over all ranks, normalize the terms.
        """
        network, device = self.network, next(self.parameters()).device
        try:
            if isinstance(network, DetectionNetwork):
                return _compute_detection_losses(network, samples, device, global_batch_size)
            if isinstance(network, LiftedNetwork):
                return _compute_dense_losses(network, samples, device, global_batch_size)
            return _compute_grounding_losses(
                network, samples, device, global_batch_size, global_box_count
            )
        except InputError as error:
            # The proxy module can output NaN points, which cannot be voxelized. Return a NaN loss
            # instead of raising, because the other ranks wait for this rank's backward pass.
            logger.error(f"{', '.join(sample.scan_name for sample in samples)}: {error}")
            trainable_param = next(param for param in self.parameters() if param.requires_grad)
            return {"class": trainable_param.sum() * torch.nan}


def _compute_detection_losses(
    network: DetectionNetwork,
    samples: Sequence[TrainingSample],
    device: torch.device,
    global_batch_size: int,
) -> dict[str, Tensor]:
    proposals = network([sample.scene.to(device) for sample in samples])
    targets = [
        DetectionTargets(sample.boxes.to(device), sample.labels.to(device)) for sample in samples
    ]
    with torch.autocast(device.type, enabled=False):  # half precision has centimeter errors
        losses = compute_detection_losses(proposals, targets, network.config.loss)
    return {name: loss * len(samples) / global_batch_size for name, loss in losses.items()}


def _compute_dense_losses(
    network: LiftedNetwork,
    samples: Sequence[TrainingSample],
    device: torch.device,
    global_batch_size: int,
) -> dict[str, Tensor]:
    texts = [sentence.text for sample in samples for sentence in sample.sentences]
    tokens = network.text_encoder.tokenize(texts)
    targets = _build_dense_targets(samples, tokens.spans.numpy(), device)
    scenes = [sample.scene.to(device) for sample in samples]
    prediction = network(scenes, tokens, [len(sample.sentences) for sample in samples])
    with torch.autocast(device.type, enabled=False):
        losses = compute_dense_losses(prediction, targets)
    return {name: loss * len(texts) / global_batch_size for name, loss in losses.items()}


def _build_dense_targets(
    samples: Sequence[TrainingSample], token_spans: np.ndarray, device: torch.device
) -> DenseTargets:
    """Pad the annotations of `samples`. Objects with no detection label get unique class IDs."""
    max_object_count = max(len(sample.boxes) for sample in samples)
    boxes = torch.ones(len(samples), max_object_count, 9)
    boxes[..., :3] = -PAD_COORDINATE_M
    class_ids = np.tile(np.arange(max_object_count), (len(samples), 1))
    target_mask = np.zeros((len(token_spans), max_object_count), bool)
    token_class_ids = np.full(token_spans.shape[:2], -1)
    target_token_mask = np.zeros(token_class_ids.shape, bool)
    sentence_indices = iter(range(len(token_spans)))
    for scene_index, sample in enumerate(samples):
        labels, scene_class_ids = sample.labels.numpy(), class_ids[scene_index]
        boxes[scene_index, : len(labels)] = sample.boxes
        scene_class_ids[np.flatnonzero(labels >= 0)] = max_object_count + labels[labels >= 0]
        class_id_by_object_id = dict(zip(sample.object_ids, scene_class_ids, strict=False))
        for sentence, sentence_index in zip(sample.sentences, sentence_indices, strict=False):
            token_starts, token_ends = token_spans[sentence_index].T
            for anchor_name, anchor_id in sentence.anchors:
                if anchor_id not in class_id_by_object_id:
                    continue
                for start, end in find_mentions(sentence.text, anchor_name):
                    token_mask = (token_starts < end) & (token_ends > start)
                    token_class_ids[sentence_index, token_mask] = class_id_by_object_id[anchor_id]
            for target_index, spans in zip(sentence.target_indices, sentence.spans, strict=True):
                target_mask[sentence_index, target_index] = True
                for start, end in spans:
                    token_mask = (token_starts < end) & (token_ends > start)
                    token_class_ids[sentence_index, token_mask] = scene_class_ids[target_index]
                    target_token_mask[sentence_index] |= token_mask
    arrays = class_ids, target_mask, token_class_ids, target_token_mask
    return DenseTargets(boxes.to(device), *(torch.from_numpy(array).to(device) for array in arrays))


def _compute_grounding_losses(
    network: GroundingNetwork,
    samples: Sequence[TrainingSample],
    device: torch.device,
    global_batch_size: int,
    global_box_count: int,
) -> dict[str, Tensor]:
    batch_items = [(sample, sentence) for sample in samples for sentence in sample.sentences]
    tokens = network.text_encoder.tokenize([sentence.text for _, sentence in batch_items])
    targets = [
        Target(
            sample.boxes[list(sentence.target_indices)].to(device),
            torch.stack([tokens.covering(index, spans) for spans in sentence.spans]).to(device),
        )
        for index, (sample, sentence) in enumerate(batch_items)
    ]
    scenes = [sample.scene.to(device) for sample in samples]
    prediction = network(scenes, tokens, [len(sample.sentences) for sample in samples])
    scene_boxes = [sample.boxes.to(device) for sample in samples]
    with torch.autocast(device.type, enabled=False):
        losses = grounding_losses(
            prediction, targets, scene_boxes, network.config, global_box_count
        )
    return {
        name: loss.sum()
        if name in ("class", "box")
        else loss * len(batch_items) / global_batch_size
        for name, loss in losses.items()
    }
