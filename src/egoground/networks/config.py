"""Network configuration. `presets.py` overrides the defaults to reproduce the official code."""

import math
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal

from egoground.errors import InputError

StageValues = tuple[int, int, int, int]

MAX_LAYER_COUNT = 100
_LAYER_COUNT_FIELDS = ("blocks", "layers", "enhancer_layers", "text_layers")


@dataclass(frozen=True)
class Config:
    """Base class that validates numeric fields, and rejects unknown fields in JSON."""

    __pydantic_config__: ClassVar[Any] = {"extra": "forbid"}
    _non_negative_fields: ClassVar[tuple[str, ...]] = ()
    """Numeric fields that may be zero. All others must be positive."""

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self)):
            value = getattr(self, name)
            for number in value if isinstance(value, tuple) else (value,):
                if type(number) not in (int, float):
                    continue
                if name in self._non_negative_fields:
                    self._check_field(0 <= number < math.inf, name, "zero or more")
                else:
                    self._check_field(0 < number < math.inf, name, "more than zero")
                if name in _LAYER_COUNT_FIELDS:
                    self._check_field(number <= MAX_LAYER_COUNT, name, f"≤ {MAX_LAYER_COUNT}")

    def _check_field(self, is_valid: bool, name: str, requirement: str) -> None:
        if not is_valid:
            value = getattr(self, name)
            raise InputError(
                f"{type(self).__name__}.{name} is {value!r}; it must be {requirement}."
            )


@dataclass(frozen=True)
class InputConfig(Config):
    views: int = 50
    """Maximum number of frames read from a capture."""
    points: int = 100_000
    image_px: int = 480
    """Side length of the square to which color images are resized."""
    antialias: bool = True


@dataclass(frozen=True)
class ImageConfig(Config):
    """The image ResNet. The default, ResNet-18, has the official model's four output widths."""

    _non_negative_fields = ("frozen_stages",)

    pretrained: str | None = "microsoft/resnet-18"
    """Hub name or directory of the Transformers ResNet that initializes a new network."""
    stem: int = 64
    widths: StageValues = (64, 128, 256, 512)
    blocks: StageValues = (2, 2, 2, 2)
    bottleneck: bool = False
    frozen_stages: int = 2
    """Number of frozen stages, including the stem; 5 freezes the whole ResNet."""
    frozen_norm: bool = True
    """Freeze the statistics and affine parameters of the batch norm layers."""


@dataclass(frozen=True)
class SparseConfig(Config):
    """The sparse ResNet. Its four levels have voxels of 8, 16, 32 and 64 times `voxel_m`."""

    voxel_m: float = 0.01
    widths: StageValues = (64, 128, 256, 512)
    blocks: StageValues = (3, 4, 6, 3)
    stem_norm: Literal["instance", "batch"] = "instance"
    position: Literal["centre", "corner"] = "centre"
    """The position of a voxel for projection, position embedding and reference points."""


@dataclass(frozen=True)
class FusionConfig(Config):
    _non_negative_fields = ("occlusion_m",)

    sampling: Literal["bilinear", "released"] = "bilinear"
    """`released` samples the nearest cell, also in views where a voxel is just out of bounds."""
    occlusion_m: float | None = 0.1
    """A view is ignored for voxels this far behind its depth map. None disables the test."""


@dataclass(frozen=True)
class NeckConfig(Config):
    keep: int = 1000
    """Number of voxels that pruning keeps on each level except the coarsest."""
    pruning: Literal["trained", "released"] = "trained"
    """`released` ranks by interpolated logits, which receive no gradient in a grounder."""
    norm_over: Literal["children", "kept"] = "children"
    """The voxels in a level's batch statistics. `kept` avoids computing the pruned voxels."""


@dataclass(frozen=True)
class TextTransformerConfig(Config):
    family: Literal["roberta", "clip"]
    vocabulary: int
    positions: int
    width: int = 768
    layers: int = 12
    heads: int = 12


@dataclass(frozen=True)
class TextConfig(Config):
    name: str = "FacebookAI/roberta-base"
    """Hub name or directory of a RoBERTa, CLIP or OWL-ViT model and its tokenizer."""
    frozen: bool = True
    shape: TextTransformerConfig | None = None
    """If set, the transformer has this architecture and its weights are in the checkpoint. `name`
    then selects only the tokenizer."""


@dataclass(frozen=True)
class DecoderConfig(Config):
    queries: int = 256
    layers: int = 6
    feed_forward: int = 2048


@dataclass(frozen=True)
class ProxyConfig(Config):
    """ProxyTransformation. Table numbers refer to the paper."""

    _non_negative_fields = ("drop_ratio", "dropout", "drop_path")

    form: Literal["paper", "released"] = "paper"
    grid_prior: bool = True
    """Tables 2 and 4. If false, the initial cluster centers are random points of the cloud."""
    grid: int = 12
    """Table 4: number of cluster centers along each axis."""
    offsets: bool = True
    """Table 2: predict an offset for each cluster center."""
    max_offset_m: float = 0.4
    """Table 6: s, which the paper gives without a unit. The official code uses 4 m."""
    gather: Literal["ball", "knn"] = "ball"
    radius_m: float = 0.5
    cluster_points: int = 64
    drop_ratio: float = 0.6
    """Table 5: β, the fraction of clusters that is dropped."""
    drop: Literal["farthest", "random"] = "farthest"
    attention: Literal["proxy", "self", "cross"] = "proxy"
    """Table 3: the attention type of the proxy blocks."""
    bias: bool = True
    blocks: int = 3
    """Table 7: blocks per stack. The released form builds only the last; the others are unused."""
    dropout: float = 0.0
    drop_path: float = 0.0
    """Stochastic depth rate of the last block. It increases linearly over the blocks."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_field(self.grid <= 64, "grid", "≤ 64")
        self._check_field(
            self.retained_cluster_count > 1, "drop_ratio", "low enough to leave two clusters"
        )
        self._check_field(self.dropout < 1, "dropout", "below 1")
        self._check_field(self.drop_path < 1, "drop_path", "below 1")

    @property
    def retained_cluster_count(self) -> int:
        return int(self.grid**3 * (1 - self.drop_ratio))


@dataclass(frozen=True)
class SpatioAwareConfig(Config):
    """SpatioAwareGrounding3D's three modules, each of which can be disabled."""

    _non_negative_fields = ("enhancer_layers", "image_points")

    enhancer_layers: int = 2
    spatial_attention: Literal["distance", "direction", "off"] = "distance"
    """`distance` is the paper's Eq. 1; `direction` is the five pairwise features of ViL3DRel."""
    image_points: int = 3
    """Number of sampling points per query in the Vision2D cross-attention."""
    image_offsets: Literal["metres", "box"] = "metres"
    """`metres` offsets the reference point (Eq. 5); `box` uses the box frame, as in SparseBEV."""


@dataclass(frozen=True)
class LiftedConfig(Config):
    """`LiftedNetwork`: a frozen 2D detector replaces both encoders, and tokens are objects."""

    detector: str = "google/owlvit-base-patch32"
    """Hub name or directory of an OWL-ViT or OWLv2 model."""
    embedding: int = 512
    """Dimension of the detector's text embeddings."""
    detections: int = 48
    """Number of detections per view."""
    things: int = 184
    """Number of class embeddings in the checkpoint, which separate objects from background."""
    objects: int = 192
    """Number of object proposals per scene, from which each sentence's queries are selected."""
    training_queries: int = 32
    """Number of queries in training; less than `decoder.queries`, to reduce the step time."""
    room_m2: float = 40.0
    """Floor area above which `objects`, `neck.keep` and `input.points` scale proportionally."""
    text_layers: int = 2
    layout_attention: bool = True
    """Add attention over the pairwise geometry of the queries' boxes."""


@dataclass(frozen=True)
class DetectorConfig(Config):
    _non_negative_fields = ("min_score",)

    classes: int = 284
    names: tuple[str, ...] = ()
    """Class names, if known."""
    candidates: int = 1000
    """Number of voxels per level that are passed to NMS."""
    min_score: float = 0.01
    max_iou: float = 0.5
    upright: bool = False
    """Set pitch and roll to zero, as the official code does before evaluation."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_field(len(self.names) in (0, self.classes), "classes", "the number of names")


@dataclass(frozen=True)
class LossConfig(Config):
    match_on: Literal["corners", "numbers"] = "corners"
    """`numbers` is the L1 distance of the 9-DoF parameters, which differ for equivalent boxes."""
    corners: Literal["both ways", "one way"] = "both ways"
    selection: bool = True
    """Supervise the query selection scores. If false, the target may never be selected."""


@dataclass(frozen=True)
class NetworkConfig(Config):
    width: int = 256
    """Embedding dimension of the neck's output and of all later modules."""
    heads: int = 8
    input: InputConfig = InputConfig()
    image: ImageConfig = ImageConfig()
    sparse: SparseConfig = SparseConfig()
    fusion: FusionConfig = FusionConfig()
    neck: NeckConfig = NeckConfig()
    text: TextConfig = TextConfig()
    decoder: DecoderConfig = DecoderConfig()
    proxy: ProxyConfig | None = None
    spatio_aware: SpatioAwareConfig | None = None
    detector: DetectorConfig | None = None
    """If set, a detection head replaces the text encoder and the decoder."""
    loss: LossConfig = LossConfig()
    lifted: LiftedConfig | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_field(
            self.width % self.heads == 0, "width", f"a multiple of {self.heads} heads"
        )
        if self.proxy or self.spatio_aware or self.lifted:
            self._check_field(
                not self.detector, "detector", "None if `proxy`, `spatio_aware` or `lifted` is set"
            )
        if self.lifted:
            widths, max_width = self.image.widths, self.lifted.things
            is_valid = len(set(widths)) == 1 and 16 <= widths[0] <= max_width
            self.image._check_field(is_valid, "widths", f"four equal values from 16 to {max_width}")
            self.input._check_field(
                self.input.image_px <= 128, "image_px", "≤ 128 if `lifted` is set"
            )
