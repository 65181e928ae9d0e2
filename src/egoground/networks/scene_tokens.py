"""The records that carry encoded scenes to the enhancer and the decoder."""

from collections.abc import Sequence
from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from egoground.networks.layers import (
    TokenFeatures,
)
from egoground.networks.neck import FeatureLevel
from egoground.networks.scene_encoder import EncodedViews

KeysValues = tuple[TokenFeatures, TokenFeatures]


@dataclass(frozen=True, eq=False)
class SceneTokens:
    """The decoder's memory for one sample. Samples are not stacked, so there is no padding."""

    features: Float[Tensor, "copies n embed_dim"]
    """One copy shared by all sentences, or one per sentence after the enhancer."""
    positions_m: Float[Tensor, "n 3"]
    position_embeddings: Float[Tensor, "n embed_dim"]
    keys_values: Sequence[KeysValues] | None = None
    """Cached projections for each decoder layer."""


@dataclass(frozen=True, eq=False)
class SampleFeatures:
    """Encoded point clouds: one sample per scene, or one per sentence with the proxy module."""

    levels: Sequence[FeatureLevel]
    tokens: Sequence[SceneTokens]
    scene_index: Sequence[int]
    """The scene of each sample."""


@dataclass(frozen=True, eq=False)
class SceneBatch:
    """One sample, and the number of consecutive sentences of the batch that refer to it."""

    tokens: SceneTokens
    views: EncodedViews | None
    sentence_count: int
