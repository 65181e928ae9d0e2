"""OWL-ViT and OWLv2 with separate image and text stages: an image is encoded once for all prompts.

PyTorch is imported only when an image is not in the cache.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from jaxtyping import Float, UInt8

from egoground.networks.backbones.owlvit.model_files import ModelFiles
from egoground.networks.backbones.owlvit.text_encoder import NumpyTextEncoder
from egoground.utils.cache.code_fingerprint import compute_code_fingerprint
from egoground.utils.cache.keys import compute_digest, compute_file_fingerprint
from egoground.utils.cache.store import NO_CACHE, DiskCache

if TYPE_CHECKING:
    import torch

    from egoground.networks.backbones.owlvit.vision_encoder import VisionEncoder

DEFAULT_DETECTOR = "google/owlvit-base-patch32"
DETECTIONS_PER_IMAGE = 96
_GPU_BATCH_SIZE = 32
_PACKAGE_NAME = __name__.rpartition(".")[0]

Images = Sequence[UInt8[np.ndarray, "h w 3"]]
QueryEmbeddings = Float[np.ndarray, "queries d"]


@dataclass(frozen=True, eq=False)
class ImageDetections:
    """Class-agnostic 2D boxes in one image."""

    xyxy: Float[np.ndarray, "n 4"]
    """Left, top, right and bottom, normalized by the image width and height."""
    embedding: Float[np.ndarray, "n d"]
    """Its dot product with a text embedding is the detector's logit for that text."""

    def __getitem__(self, indices: np.ndarray) -> Self:
        return type(self)(self.xyxy[indices], self.embedding[indices])


class Detector:
    """An open-vocabulary 2D detector. Weights are read on first use.

    If `device` is None, the best available device is selected then.
    """

    def __init__(self, model_files: ModelFiles, device: "torch.device | None" = None) -> None:
        self.model_files, self.device, self.tokenizer = model_files, device, model_files.tokenizer
        self.fingerprint = compute_file_fingerprint(model_files.files)
        """Changes whenever a model file changes."""
        self._vision_encoders: dict[bool, VisionEncoder] = {}

    @classmethod
    def load(cls, name_or_path: str, device: "torch.device | None" = None) -> Self:
        """Load `name_or_path` from a directory or the Hugging Face cache, or else download it."""
        return cls(ModelFiles(name_or_path), device)

    def detect(self, rgb: UInt8[np.ndarray, "h w 3"]) -> ImageDetections:
        """Run the exact model on `rgb`, and return one box for each image patch."""
        return self.detect_batch([rgb])[0]

    def detect_batch(
        self,
        images: Images,
        query_embeddings: QueryEmbeddings | None = None,
        cache: DiskCache = NO_CACHE,
    ) -> list[ImageDetections]:
        """Run `detect` on each of `images`, whose sizes may differ, reusing results in `cache`.

        With `query_embeddings`, a faster approximate model returns only the `DETECTIONS_PER_IMAGE`
        boxes with the highest logit for any query, in descending order.
        """
        return list(self.iter_detections(images, query_embeddings, cache))

    def iter_detections(
        self,
        images: Images,
        query_embeddings: QueryEmbeddings | None = None,
        cache: DiskCache = NO_CACHE,
    ) -> Iterator[ImageDetections]:
        """Yield the results of `detect_batch`, and store each in `cache` as soon as it is ready."""
        if cache.directory is None:
            yield from self._detect_uncached(images, query_embeddings)
            return
        key_prefix = self.compute_cache_key(cache, query_embeddings)
        keys = [compute_digest(key_prefix, rgb) for rgb in images]
        detections = {key: cache.get("detections", key) for key in keys}
        misses = {
            key: rgb for key, rgb in zip(keys, images, strict=True) if detections[key] is None
        }
        new_detections = self._detect_uncached([*misses.values()], query_embeddings)
        for key in keys:
            if detections[key] is None:
                detections[key] = next(new_detections)
                cache.put("detections", key, detections[key])
            yield detections[key]

    def compute_cache_key(self, cache: DiskCache, *inputs: object) -> str:
        """Return a digest of `inputs`, the model files, and every module of this sub-package."""
        code_fingerprint = compute_code_fingerprint(_PACKAGE_NAME, cache=cache)
        return compute_digest(code_fingerprint, self.fingerprint, *inputs)

    def _detect_uncached(
        self, images: Images, query_embeddings: QueryEmbeddings | None
    ) -> Iterator[ImageDetections]:
        if not len(images):
            return
        encoder = self.get_vision_encoder(approximate=query_embeddings is not None)
        is_cpu = encoder.device.type == "cpu"
        batch_size = 1 if is_cpu else _GPU_BATCH_SIZE
        groups = [list(group) for _, group in groupby(images, encoder.get_grid_shape)]
        batches = [
            group[start : start + batch_size]
            for group in groups
            for start in range(0, len(group), batch_size)
        ]
        encode = partial(encoder, query_embeddings=query_embeddings, top_k=DETECTIONS_PER_IMAGE)
        with _open_parallel_map(len(batches) if is_cpu else 1) as parallel_map:
            for xyxy, embeddings in parallel_map(encode, batches):
                yield from map(ImageDetections, xyxy, embeddings)

    def get_vision_encoder(self, approximate: bool) -> "VisionEncoder":
        """Return the exact or the `approximate` vision encoder, building it on first use."""
        from egoground.networks.backbones.owlvit.vision_encoder import VisionEncoder
        from egoground.utils.devices import select_device

        if approximate not in self._vision_encoders:
            encoder = VisionEncoder(self.model_files, self.device or select_device(), approximate)
            self._vision_encoders[approximate] = encoder
        return self._vision_encoders[approximate]

    def embed_texts(self, texts: Sequence[str]) -> Float[np.ndarray, "texts d"]:
        """Return the unit-length embedding of each of `texts`, with a 1 appended for the bias."""
        embeddings = self._text_encoder([self.tokenizer.encode(text).ids for text in texts])
        embeddings = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)
        return np.pad(embeddings, ((0, 0), (0, 1)), constant_values=1)

    @cached_property
    def _text_encoder(self) -> NumpyTextEncoder:
        config, weights = self.model_files.text_config, self.model_files.read_text_weights()
        return NumpyTextEncoder(weights, config.num_layers, config.num_heads, config.norm_eps)


@contextmanager
def _open_parallel_map(job_count: int) -> Iterator[Callable[..., Any]]:
    """Yield a `map` that divides PyTorch's threads among jobs, to avoid intra-op barriers."""
    import torch

    thread_count = torch.get_num_threads()
    worker_count = min(job_count, thread_count)
    if worker_count == 1:
        yield map
        return
    executor = ThreadPoolExecutor(
        worker_count, "detect", torch.set_num_threads, (thread_count // worker_count,)
    )
    try:
        yield executor.map
    finally:
        executor.shutdown(cancel_futures=True)
        torch.set_num_threads(thread_count)  # the workers also changed the default for new threads
