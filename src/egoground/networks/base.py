"""The interface that the grounding and detection networks share."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import nn

from egoground.networks.config import NetworkConfig
from egoground.networks.inputs import SceneInput, scene_input
from egoground.networks.scene_encoder import SceneEncoder
from egoground.rgbd.scan import View
from egoground.utils.cache.store import NO_CACHE, DiskCache


class BaseNetwork(nn.Module):
    uses_detections: ClassVar[bool] = False
    """Whether the input includes the output of a frozen 2D detector on each view."""

    def __init__(self, config: NetworkConfig, scene_encoder: SceneEncoder) -> None:
        super().__init__()
        self.config = config
        self.trunk = scene_encoder

    def load_pretrained(self) -> None:
        """Load the weights of the pretrained encoders that `config` names."""
        if self.config.image.pretrained:
            self.trunk.image_encoder.load_pretrained(self.config.image.pretrained)

    def build_input(
        self,
        views_room: Sequence[View],
        seed: int,
        device: torch.device,
        cache: DiskCache = NO_CACHE,
    ) -> SceneInput:
        """Build the inference input on `device`.

        `seed` determines the sampled points. `cache` stores 2D detections, if `uses_detections`.
        """
        return scene_input(views_room, self.config.input, np.random.default_rng(seed)).to(device)

    def optimize_for_inference(self) -> None:
        """Apply optimizations that are valid only if the weights never change afterwards."""

    def get_default_micro_batch_size(self, device: torch.device) -> int:
        """Return the number of scenes per training forward pass on `device`."""
        if device.type == "cpu":
            return 1
        return 2 if self.config.proxy else 4

    def get_default_gradient_checkpointing(self, device: torch.device) -> bool:
        """Return whether training on `device` recomputes the decoder's activations."""
        return device.type == "cpu"
