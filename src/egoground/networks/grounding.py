"""The grounding network: EmbodiedScan's baseline, with each paper's modules as options.

images -> image encoder ------------------+
points -> [ProxyTransformation] -> sparse ResNet -> fusion -> neck -> scene tokens
sentence -> text encoder
scene tokens, words -> [enhancer] -> query selection -> [spatio-aware] decoder -> boxes
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from jaxtyping import Float
from torch import Tensor, nn

from egoground.networks.backbones.text import TextEncoder, Tokens, Words
from egoground.networks.base import BaseNetwork
from egoground.networks.config import NetworkConfig
from egoground.networks.cpu_inference import pack_linear_layers
from egoground.networks.decoder import Decoder, Queries
from egoground.networks.inputs import SceneInput
from egoground.networks.proxy_transformation.official import OfficialProxyTransformation
from egoground.networks.proxy_transformation.transformation import (
    ClusteredScenes,
    ProxyTransformation,
)
from egoground.networks.scene_encoder import EncodedViews, SceneEncoder
from egoground.networks.scene_tokens import SampleFeatures, SceneBatch
from egoground.networks.spatio_aware.enhancer import build_enhancer

PROXY_CLASSES = {"paper": ProxyTransformation, "released": OfficialProxyTransformation}
"""The module class for each `ProxyConfig.form`."""


@dataclass(frozen=True, eq=False)
class EncodedScenes:
    """The text-independent part of the forward pass. Either `clusters` or `samples` is set."""

    views: Sequence[EncodedViews | None]
    """One entry per scene; None if `ground` does not read the image features."""
    clusters: ClusteredScenes | None = None
    """With the proxy module, whose point clouds depend on the sentence."""
    samples: SampleFeatures | None = None


@dataclass(frozen=True, eq=False)
class Prediction:
    boxes: Float[Tensor, "layers sentences queries 9"]
    logits: Float[Tensor, "layers sentences queries tokens"]
    """Logit that a query is the object that a text token refers to; -inf on padding."""
    queries: Queries
    samples: SampleFeatures
    moved_points: Sequence[Float[Tensor, "_ 3"]] | None = None
    """With the proxy module: the transformed point cloud of each sentence, in the room frame."""

    @property
    def scores(self) -> Float[Tensor, "sentences queries"]:
        """Confidence of the last layer's boxes."""
        return self.logits[-1].amax(dim=-1).sigmoid()


class GroundingNetwork(BaseNetwork):
    scene_encoder_class: ClassVar[type[SceneEncoder]] = SceneEncoder
    decoder_class: ClassVar[type[Decoder]] = Decoder

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__(config, self.scene_encoder_class(config))
        self.text_encoder = self._build_text_encoder()
        self.text_projection = nn.Linear(self.text_encoder.embed_dim, config.width)
        self.proxy = PROXY_CLASSES[config.proxy.form](config) if config.proxy else None
        self.enhancer = build_enhancer(config)
        self.decoder = self.decoder_class(config)

    def forward(
        self, scenes: Sequence[SceneInput], text: Tokens | Words, counts: Sequence[int]
    ) -> Prediction:
        """Ground `text`, in which `counts[i]` consecutive sentences refer to `scenes[i]`."""
        return self.ground(self.encode(scenes), text, counts)

    def encode(self, scenes: Sequence[SceneInput]) -> EncodedScenes:
        """Run every stage that does not depend on the text."""
        views = [self.trunk.encode_views(scene) for scene in scenes]
        clouds = [scene.points_room for scene in scenes]
        if self.proxy:
            coarsest_maps = [scene_views.feature_maps[3] for scene_views in views]
            return EncodedScenes(views, clusters=self.proxy.encode(clouds, coarsest_maps))
        samples = self._encode_clouds(clouds, views, list(range(len(scenes))))
        if not self.enhancer:  # the enhancer would change the features behind keys and values
            samples = replace(samples, tokens=self.decoder.cache_keys_values(samples.tokens))
        decoder_views = views if self.decoder.reads_images else [None] * len(views)
        return EncodedScenes(decoder_views, samples=samples)

    def ground(
        self, scenes: EncodedScenes, text: Tokens | Words, counts: Sequence[int]
    ) -> Prediction:
        """Run the text-dependent stages. `counts[i]` consecutive sentences refer to scene i."""
        words = self.encode_text(text)
        scene_index = _build_scene_index(counts, len(scenes.views), len(words.mask))

        if self.proxy:  # one sample per sentence
            moved_points = self.proxy(scenes.clusters, words, scene_index)
            samples = self._encode_clouds(moved_points, scenes.views, scene_index)
            sentences_per_sample: Sequence[int] = [1] * len(scene_index)
        else:  # one sample per scene
            assert scenes.samples
            moved_points, samples, sentences_per_sample = None, scenes.samples, counts

        sample_views = [scenes.views[index] for index in samples.scene_index]
        batches = list(map(SceneBatch, samples.tokens, sample_views, sentences_per_sample))
        enhanced_batches, enhanced_words = self.enhancer(batches, words)
        queries = self.decoder.select_queries(enhanced_batches, enhanced_words)
        boxes, logits = self.decoder(queries, enhanced_batches, enhanced_words)
        return Prediction(boxes, logits, queries, samples, moved_points)

    def encode_text(self, text: Tokens | Words) -> Words:
        """Return token features with `config.width` channels. `Words` skip the text encoder."""
        words = text if isinstance(text, Words) else self.text_encoder(text)
        return words.replace_features(self.text_projection(words.features))

    def move_points(
        self, scenes: EncodedScenes, text: Tokens | Words, counts: Sequence[int]
    ) -> list[Float[Tensor, "_ 3"]]:
        """Return `Prediction.moved_points` without running the stages after the proxy module."""
        if not self.proxy:
            raise ValueError("move_points requires the proxy module, but config.proxy is None.")
        words = self.encode_text(text)
        scene_index = _build_scene_index(counts, len(scenes.views), len(words.mask))
        return self.proxy(scenes.clusters, words, scene_index)

    @property
    def inference_batch_size(self) -> int:
        """Sentences per call of `ground`. The proxy module allocates a cloud per sentence."""
        return 4 if self.proxy else 16

    def optimize_for_inference(self) -> None:
        pack_linear_layers(self.text_encoder)

    def _build_text_encoder(self) -> Any:
        """Return a module with `tokenize` and `embed_dim` that maps `Tokens` to `Words`."""
        return TextEncoder(self.config.text)

    def _encode_clouds(
        self, clouds: Sequence[Tensor], views: Sequence[Any], scene_index: list[int]
    ) -> SampleFeatures:
        """Encode one sample per cloud. `clouds[i]` is fused with `views[scene_index[i]]`."""
        levels = self.trunk(clouds, views, scene_index)
        return self.decoder.build_sample_features(levels, views, scene_index)


def _build_scene_index(counts: Sequence[int], scene_count: int, sentence_count: int) -> list[int]:
    """Return the index of each sentence's scene."""
    if len(counts) != scene_count or sum(counts) != sentence_count or min(counts) < 1:
        raise ValueError(
            f"counts={list(counts)} must have one positive entry per scene "
            f"(scene_count={scene_count}) and sum to the batch size ({sentence_count})."
        )
    return [index for index, count in enumerate(counts) for _ in range(count)]
