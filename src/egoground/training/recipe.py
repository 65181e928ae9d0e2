"""Training configs and the presets of both papers. Does not import PyTorch.

Field names are also command-line flags and keys of run.json.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

from egoground.networks.config import Config, NetworkConfig
from egoground.networks.presets import PRESETS


@dataclass(frozen=True)
class AugmentationConfig(Config):
    """A random similarity transform applied to each scene's points, boxes and cameras."""

    _non_negative_fields = ("turn_deg", "scale", "shift_m")

    flip: bool = False
    """Flip x and y, each with probability 0.5. Detectors only, because it swaps left and right."""
    turn_deg: float = 5.0
    """Maximum absolute yaw rotation, in degrees."""
    scale: float = 0.1
    """The scale factor is sampled uniformly from [1 - scale, 1 + scale]."""
    shift_m: float = 0.1
    """Standard deviation of the translation along each axis, in meters."""
    quarter_turns: bool = False
    """Also rotate by a random multiple of 90°, which keeps the walls axis-aligned."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_field(self.scale < 1, "scale", "below 1")


@dataclass(frozen=True)
class OptimizerConfig(Config):
    """AdamW, optionally with Muon, and the learning rate schedule."""

    _non_negative_fields = (
        "weight_decay",
        "warmup_steps",
        "decoder_gain",
        "image_gain",
        "text_gain",
        "proxy_gain",
    )

    rate: float = 5e-4
    """Base learning rate."""
    weight_decay: float = 5e-4
    clip: float = 10.0
    """Maximum gradient norm."""
    schedule: Literal["steps", "cosine"] = "steps"
    drop_after: tuple[int, ...] = (8, 11)
    """With the `steps` schedule, the epochs after which the learning rate is multiplied by 0.1."""
    warmup_steps: int = 0
    decoder_gain: float = 0.1
    """Learning rate multiplier of the decoder, excluding its box head."""
    image_gain: float = 0.1
    """Learning rate multiplier of the image encoder."""
    text_gain: float = 0.1
    """Learning rate multiplier of the text encoder, if it is not frozen."""
    proxy_gain: float = 1.0
    """Learning rate multiplier of the proxy module."""
    muon: bool = False
    """Update matrices and sparse kernels with Muon, which converges faster in short runs."""


@dataclass(frozen=True)
class ValidationConfig(Config):
    _non_negative_fields = ("every",)

    every: int = 1
    """Validation interval in epochs. The last epoch is also validated. 0 disables validation."""
    sentences: str | None = None
    """Validation sentences: mini, full, complex or a file. Default: mini if present, else full."""
    scans: int | None = None
    """Validate on only this many scans, evenly spaced over the split."""
    views: Literal["official", "own"] = "official"
    """official: the benchmark's 50 views. own: up to `network.input.views` evenly spaced frames."""
    best_by: Literal["top10", "top1"] = "top10"
    """Hit rate at IoU 0.25 that selects a grounder's best checkpoint. Detectors use mAP."""


@dataclass(frozen=True)
class TrainConfig(Config):
    """The settings that determine a run's result. They must be unchanged when it resumes."""

    _non_negative_fields = ("seed", "category_ratio")

    sentences: str | None = None
    """Training sentences: mini, full, complex or a file. Default: mini if present, else full."""
    epochs: int = 12
    passes: int = 1
    """Passes over the dataset per epoch."""
    epoch_steps: int | None = None
    """Fixed number of steps per epoch, regardless of the dataset size."""
    batch: int = 96
    """Global batch size over all processes, in sentences (for a detector, in scans)."""
    sentences_per_scene: int = 32
    """Maximum number of sentences that share one scene encoding. The papers' code uses 1."""
    category_ratio: float = 0.0
    """Number of category sentences, such as "every chair", added per annotated sentence."""
    balance_classes: bool = False
    """Sample a detector's scans so that all classes are equally frequent (CBGS)."""
    views: int = 20
    """Number of frames sampled from each scan per step."""
    detector_neck: bool = True
    """When a grounder is initialized from a detector, also load the compatible neck modules."""
    precision: Literal["auto", "float32", "bf16", "fp16"] = "auto"
    """`auto` selects bf16 on a CUDA GPU that supports it, and float32 otherwise."""
    seed: int = 0
    optimiser: OptimizerConfig = OptimizerConfig()
    augmentation: AugmentationConfig = AugmentationConfig()
    validation: ValidationConfig = ValidationConfig()
    network: NetworkConfig = PRESETS["baseline"]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.network.detector:
            self._check_field(not self.category_ratio, "category_ratio", "0 for a detector")
        else:
            self._check_field(not self.balance_classes, "balance_classes", "False for a grounder")
            self.augmentation._check_field(
                not self.augmentation.flip, "flip", "False for a grounder"
            )

    def compute_learning_rate(self, step: int, epoch_steps: int) -> float:
        """Return the learning rate of the 0-based `step`, with `epoch_steps` steps per epoch."""
        config = self.optimiser
        if config.schedule == "cosine":
            decay_factor = (1 + math.cos(math.pi * step / (self.epochs * epoch_steps))) / 2
        else:
            decay_factor = 0.1 ** sum(step >= epoch * epoch_steps for epoch in config.drop_after)
        return config.rate * decay_factor * min(1, (step + 1) / (config.warmup_steps + 1))


@dataclass(frozen=True)
class RuntimeConfig(Config):
    """Device, memory and I/O settings. They may change when a run resumes."""

    _non_negative_fields = ("workers", "save_minutes")

    device: str | None = None
    """PyTorch device, such as cpu, cuda or mps. Default: the fastest available."""
    scenes_at_once: int | None = None
    """Micro-batch size in scenes. Default: 1 on a CPU; on a GPU 4, 2 with the proxy module, or 16
    for small."""
    recompute: bool | None = None
    """Gradient checkpointing of the decoder, which saves 40 MB per sentence. Default: on a CPU
    only, and never for small."""
    workers: int | None = None
    """Number of data loader processes. Default: 0 on a CPU, and up to 8 per GPU."""
    features: str | None = None
    """Cache directory for the frozen detector's outputs. Default: features/ in the data root."""
    save_minutes: float = 15.0
    """Interval between saves of the training state, from which an interrupted run resumes."""


def _make_released_recipe(recipe: TrainConfig, preset: str) -> TrainConfig:
    """Return `recipe` with network `preset` and the training settings of the authors' code."""
    return replace(
        recipe,
        network=PRESETS[preset],
        optimiser=replace(recipe.optimiser, image_gain=1.0),
        precision="float32",
        detector_neck=False,
        balance_classes=False,
    )


_BASELINE_RECIPE = TrainConfig()
# The proxy module runs the sparse backbone once per sentence, so fewer fit in memory.
_PROXY_RECIPE = TrainConfig(network=PRESETS["proxy"], batch=48, sentences_per_scene=3)
_COSINE_OPTIMIZER = OptimizerConfig(schedule="cosine")
_DETECTOR_RECIPE = TrainConfig(
    network=PRESETS["detector"],
    passes=10,
    batch=32,
    balance_classes=True,
    optimiser=OptimizerConfig(rate=1e-3, weight_decay=1e-4),
    augmentation=AugmentationConfig(flip=True),
)

_SMALL_RECIPE = TrainConfig(
    network=PRESETS["small"],
    epochs=5,
    epoch_steps=500,
    batch=48,
    sentences_per_scene=48,
    category_ratio=0.1,
    views=16,
    optimiser=OptimizerConfig(
        2e-3, 0.05, 1.0, "cosine", warmup_steps=60, decoder_gain=1.0, text_gain=1.0, muon=True
    ),
    augmentation=AugmentationConfig(turn_deg=1, scale=0.15, shift_m=0.03, quarter_turns=True),
    validation=ValidationConfig(views="own", best_by="top1"),
)

RECIPES = {
    "baseline": _BASELINE_RECIPE,
    "proxy": _PROXY_RECIPE,
    "spatio-aware": TrainConfig(
        network=PRESETS["spatio-aware"], epochs=24, optimiser=_COSINE_OPTIMIZER
    ),
    "combined": replace(
        _PROXY_RECIPE, network=PRESETS["combined"], epochs=24, optimiser=_COSINE_OPTIMIZER
    ),
    "small": _SMALL_RECIPE,
    "detector": _DETECTOR_RECIPE,
    "baseline-released": _make_released_recipe(_BASELINE_RECIPE, "baseline-released"),
    "proxy-released": _make_released_recipe(_PROXY_RECIPE, "proxy-released"),
    "detector-released": _make_released_recipe(_DETECTOR_RECIPE, "detector-released"),
}
