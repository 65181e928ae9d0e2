"""Cached access to the frozen 2D detector and its text embeddings."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from jaxtyping import UInt8

from egoground.language.object_classes import CLASS_NAMES
from egoground.networks.backbones.owlvit.detector import Detector
from egoground.networks.backbones.owlvit.prompts import OBJECT_PROMPT_TEMPLATES, PromptEmbedder
from egoground.networks.config import LiftedConfig
from egoground.networks.inputs import ViewDetections
from egoground.utils.cache.store import NO_CACHE, DiskCache, get_user_cache


@cache
def get_prompt_embedder(detector_name: str) -> PromptEmbedder:
    return PromptEmbedder(Detector.load(detector_name), OBJECT_PROMPT_TEMPLATES, get_user_cache())


@cache
def _get_detector(detector_name: str, device: torch.device) -> Detector:
    return Detector.load(detector_name, device)


def detect_objects(
    images: Sequence[UInt8[np.ndarray, "h w 3"]],
    config: LiftedConfig,
    device: torch.device,
    store: DiskCache = NO_CACHE,
) -> ViewDetections:
    """Return, on the CPU, each image's top `config.detections` boxes for any of `CLASS_NAMES`."""
    class_embeddings = get_prompt_embedder(config.detector).class_embeddings[: len(CLASS_NAMES)]
    results = _get_detector(config.detector, device).detect_batch(images, class_embeddings, store)
    xyxy = np.stack([result.xyxy[: config.detections] for result in results])
    embedding = np.stack([result.embedding[: config.detections] for result in results])
    return ViewDetections(torch.from_numpy(xyxy).float(), torch.from_numpy(embedding).half())
