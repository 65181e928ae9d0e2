"""The grounding network over objects that are lifted from a frozen 2D detector."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from egoground.networks.grounding import GroundingNetwork
from egoground.networks.inputs import SceneInput, scene_input
from egoground.networks.lifted.decoder import ObjectDecoder
from egoground.networks.lifted.frozen_detector import detect_objects
from egoground.networks.lifted.scene_encoder import LiftedSceneEncoder
from egoground.networks.lifted.word_encoder import WordEncoder
from egoground.rgbd.scan import View
from egoground.utils.cache.store import NO_CACHE, DiskCache

MAX_SIZE_RATIO = 5
"""Limit on floor area over `LiftedConfig.room_m2`. Beyond it, proposal NMS would need gigabytes."""
_FLOOR_CELL_M = 0.5
_MIN_POINTS_PER_CELL = 5


class LiftedNetwork(GroundingNetwork):
    """Replaces the image encoder, the text encoder and the decoder. Both papers' modules apply."""

    uses_detections = True
    scene_encoder_class = LiftedSceneEncoder
    decoder_class = ObjectDecoder

    def load_pretrained(self) -> None:
        assert self.config.lifted
        self.text_encoder.load_pretrained(self.config.lifted.detector)
        self.trunk.image_encoder.load_pretrained(self.config.lifted.detector)

    def build_input(
        self,
        views_room: Sequence[View],
        seed: int,
        device: torch.device,
        cache: DiskCache = NO_CACHE,
    ) -> SceneInput:
        """Scale the point count with the floor area, and run the 2D detector on `views_room`."""
        lifted, input_config = self.config.lifted, self.config.input
        assert lifted
        scene = scene_input(views_room, input_config, np.random.default_rng(seed))
        size_ratio = min(_estimate_floor_area(scene.points_room) / lifted.room_m2, MAX_SIZE_RATIO)
        if size_ratio > 1:
            scaled_config = replace(input_config, points=round(size_ratio * input_config.points))
            scene = scene_input(views_room, scaled_config, np.random.default_rng(seed))
        detections = detect_objects([view.rgb for view in views_room], lifted, device, cache)
        return replace(scene, detections=detections).to(device)

    def optimize_for_inference(self) -> None:
        """Do nothing: only the large pretrained text encoders benefit from packed weights."""

    def get_default_micro_batch_size(self, device: torch.device) -> int:
        return 1 if device.type == "cpu" else 16

    def get_default_gradient_checkpointing(self, device: torch.device) -> bool:
        return False

    def _build_text_encoder(self) -> WordEncoder:
        return WordEncoder(self.config)


def _estimate_floor_area(points_room: Float[Tensor, "n 3"]) -> float:
    """Return the area in m² of the xy grid cells that have `_MIN_POINTS_PER_CELL` points."""
    _, point_counts = (points_room[:, :2] / _FLOOR_CELL_M).floor().unique(dim=0, return_counts=True)
    return int((point_counts >= _MIN_POINTS_PER_CELL).sum()) * _FLOOR_CELL_M**2
