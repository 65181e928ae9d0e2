"""Grounders that wrap a grounding network or a 3D detection network."""

import copy
import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import numpy as np
import torch
from jaxtyping import Float, Int

from egoground.align import align_views
from egoground.errors import InputError
from egoground.geometry.boxes import Boxes
from egoground.geometry.nms import nms_3d
from egoground.grounders.answer import Answer
from egoground.grounders.base import (
    DetectorClasses,
    Grounder,
    PointClusters,
    Scene,
    UnsupportedQueryError,
)
from egoground.grounders.scene_cache import get_or_encode_scene
from egoground.grounders.view_coverage import complete_coverage
from egoground.io.frame_sampling import decode_views, rotate_scan_upright, sample_uniform_indices
from egoground.language.plurals import build_noun_pattern
from egoground.networks.checkpoints import load_network
from egoground.networks.detection.network import DetectionNetwork, Detections3D, decode_detections
from egoground.networks.grounding import EncodedScenes, GroundingNetwork
from egoground.networks.inputs import SceneInput
from egoground.networks.lifted.network import LiftedNetwork
from egoground.networks.network import Network
from egoground.rgbd.object_list import ObjectList
from egoground.rgbd.scan import Frame, Scan, View, read_frames
from egoground.rgbd.view_selection import select_views
from egoground.utils.cache.keys import compute_file_fingerprint
from egoground.utils.cache.store import NO_CACHE, DiskCache
from egoground.utils.devices import select_device

NMS_IOU_THRESHOLD = 0.25
MIN_VIEW_LIMIT = 100
"""A large scan is read with up to twice a network's configured views, and at least this many."""

EncodingT = TypeVar("EncodingT")
NetworkT = TypeVar("NetworkT", GroundingNetwork, DetectionNetwork)


@dataclass(frozen=True, eq=False)
class NetworkScene(Scene, Generic[EncodingT]):
    encoding: EncodingT


class BaseNetworkGrounder(Grounder[NetworkScene[EncodingT]], Generic[NetworkT, EncodingT]):
    """Moves `network` to `device` and puts it in eval mode."""

    checkpoint_fingerprint: str | None = None
    """Scenes are cached only if this is set. Set it to None after modifying loaded weights."""

    def __init__(self, network: NetworkT, device: str | None = None) -> None:
        self.device = select_device(device)
        self.network: NetworkT = network.to(self.device).eval()

    def __repr__(self) -> str:
        return f"{type(self).__name__}(device='{self.device}')"

    def encode(self, scan: Scan | ObjectList) -> NetworkScene[EncodingT]:
        """Select views from the whole scan, align them like the training data, and encode them."""
        if not isinstance(scan, Scan):
            raise InputError(
                "This model needs a capture's frames. For a list of objects, use the default model."
            )
        if self.checkpoint_fingerprint is None:
            return self._encode_scan(scan)
        return get_or_encode_scene(
            self, scan, self._get_settings(), lambda: self._encode_scan(scan)
        )

    def encode_aligned_scan(
        self, scan: Scan, frame_indices: Int[np.ndarray, "n"] | None = None, seed: int = 0
    ) -> NetworkScene[EncodingT]:
        if frame_indices is None:
            frame_indices = sample_uniform_indices(len(scan), self.network.config.input.views)
        views = decode_views(scan, frame_indices, torch.get_num_threads())
        return self.encode_views(views, np.eye(4), seed)

    def encode_views(
        self,
        views: Sequence[View],
        T_room_world: Float[np.ndarray, "4 4"],
        seed: int = 0,
        cache: DiskCache = NO_CACHE,
    ) -> NetworkScene[EncodingT]:
        """Encode exactly `views`. `seed` seeds point sampling, and `cache` stores 2D detections."""
        views_room = [view.transform(T_room_world) for view in views]
        network_input = self.network.build_input(views_room, seed, self.device, cache)
        with torch.no_grad():
            return NetworkScene(T_room_world, views_room, self._encode_input(network_input))

    def _encode_scan(self, scan: Scan) -> NetworkScene[EncodingT]:
        view_count = self.network.config.input.views
        views = self._select_views(scan, min(len(scan), view_count))
        if len(scan) > view_count:
            views = complete_coverage(scan, views, max(2 * view_count, MIN_VIEW_LIMIT))
        return self.encode_views(views, align_views(views), cache=self.cache)

    def _select_views(self, scan: Scan, view_count: int) -> list[View]:
        frame_indices = sample_uniform_indices(len(scan), view_count)
        return read_frames([scan.frames[index] for index in frame_indices], Frame.decode)

    def _get_settings(self) -> tuple[object, ...]:
        """Return all that a cached scene depends on, other than the scan and the code."""
        return self.checkpoint_fingerprint, self.network.config, self.device

    @abstractmethod
    def _encode_input(self, network_input: SceneInput) -> EncodingT: ...


class NetworkGrounder(BaseNetworkGrounder[GroundingNetwork, EncodedScenes]):
    """EmbodiedScan's baseline, with or without the papers' modules."""

    def __init__(self, network: GroundingNetwork, device: str | None = None) -> None:
        super().__init__(network, device)
        network.text_encoder.tokenize(["room"])  # report a missing tokenizer before encoding

    @property
    def preferred_batch_size(self) -> int:
        return self.network.inference_batch_size

    def locate_in_room(self, scene: NetworkScene[EncodedScenes], text: str, top: int) -> Answer:
        [answer] = self._locate_batch_in_room(scene, [text], top)
        keep_indices = nms_3d(answer.boxes, NMS_IOU_THRESHOLD, top)
        return Answer(text, answer.boxes[keep_indices], answer.scores[keep_indices])

    def get_point_clusters(self, scene: NetworkScene[EncodedScenes]) -> PointClusters | None:
        if scene.encoding.clusters is None:
            return None
        [retained] = scene.encoding.clusters.retained
        clusters = retained.clusters
        points, centers, members, deleted_indices = (
            tensor.numpy(force=True)
            for tensor in (
                clusters.points,
                clusters.centers,
                clusters.members,
                retained.deleted_indices,
            )
        )
        keep_indices = np.delete(np.arange(len(points)), deleted_indices)
        return PointClusters(points, centers, members, keep_indices)

    def compute_displaced_points(
        self, scene: NetworkScene[EncodedScenes], text: str
    ) -> Float[np.ndarray, "m 3"]:
        if (clusters := self.get_point_clusters(scene)) is None:
            return super().compute_displaced_points(scene, text)
        with torch.no_grad():
            tokens = self.network.text_encoder.tokenize([text])
            [moved_points] = self.network.move_points(scene.encoding, tokens, [1])
        return moved_points.numpy(force=True)[: len(clusters.keep_indices)]

    def _encode_input(self, network_input: SceneInput) -> EncodedScenes:
        return self.network.encode([network_input])

    def _locate_batch_in_room(
        self, scene: NetworkScene[EncodedScenes], texts: Sequence[str], top: int
    ) -> list[Answer]:
        """Return the boxes of all decoder queries, best first, regardless of `top`."""
        with torch.no_grad():
            tokens = self.network.text_encoder.tokenize(texts)
            prediction = self.network.ground(scene.encoding, tokens, [len(texts)])
        scores, order = prediction.scores.sort(descending=True, stable=True)
        boxes = prediction.boxes[-1].take_along_dim(order[..., None], dim=1)
        if not (boxes.isfinite().all() and scores.isfinite().all()):
            raise InputError("The network's output is not finite. Its weights may have diverged.")
        batch = zip(texts, boxes.cpu().numpy(), scores.cpu().numpy(), strict=True)
        return [
            Answer(text, Boxes.from_nine(box_params), box_scores)
            for text, box_params, box_scores in batch
        ]


class LiftedNetworkGrounder(NetworkGrounder):
    """`small`, which runs a frozen 2D detector on each view, and so needs few and upright views."""

    def encode_aligned_scan(
        self, scan: Scan, frame_indices: Int[np.ndarray, "n"] | None = None, seed: int = 0
    ) -> NetworkScene[EncodedScenes]:
        return super().encode_aligned_scan(rotate_scan_upright(scan), frame_indices, seed)

    def _select_views(self, scan: Scan, view_count: int) -> list[View]:
        return select_views(scan, view_count)


class DetectorGrounder(BaseNetworkGrounder[DetectionNetwork, Detections3D]):
    """Returns the detections of the first class that a sentence names, and ignores other words."""

    def __init__(self, network: DetectionNetwork, device: str | None = None) -> None:
        super().__init__(network, device)
        assert network.config.detector is not None
        self._decoding_config = network.config.detector

    @property
    def detector_classes(self) -> DetectorClasses:
        return DetectorClasses(self._decoding_config.classes, self._decoding_config.names)

    def detect_objects(self, scene: NetworkScene[Detections3D]) -> Detections3D:
        return scene.encoding

    def with_upright_boxes(self) -> Self:
        grounder = copy.copy(self)
        grounder._decoding_config = replace(self._decoding_config, upright=True)
        return grounder

    def locate_in_room(self, scene: NetworkScene[Detections3D], text: str, top: int) -> Answer:
        detections = scene.encoding
        indices = np.flatnonzero(detections.labels == self._find_class_id(text))[:top]
        return Answer(text, detections.boxes[indices], detections.scores[indices])

    def _get_settings(self) -> tuple[object, ...]:
        return *super()._get_settings(), self._decoding_config

    def _encode_input(self, network_input: SceneInput) -> Detections3D:
        return decode_detections(self.network([network_input])[0], self._decoding_config)

    def _find_class_id(self, text: str) -> int:
        """Return the class whose name or plural occurs first in `text`; the longest wins a tie."""
        names = self.detector_classes.names
        mentions = [
            (match.start(), -len(name), class_id)
            for class_id, name in enumerate(names)
            if (match := re.search(rf"\b{build_noun_pattern(name)}\b", text, re.IGNORECASE))
        ]
        if not mentions:
            examples = f"{', '.join(names[:5])}, ..." if names else "it has no class names stored"
            raise UnsupportedQueryError(
                f"{text!r} names no class of this detector ({examples}). Name one, or use a "
                "grounder such as embodiedscan-full."
            )
        return min(mentions)[2]


def wrap_network(network: Network, device: str | None = None) -> BaseNetworkGrounder[Any, Any]:
    """Return the grounder of the class that matches `network`. It caches nothing."""
    if isinstance(network, DetectionNetwork):
        return DetectorGrounder(network, device)
    if isinstance(network, LiftedNetwork):
        return LiftedNetworkGrounder(network, device)
    return NetworkGrounder(network, device)


def load_network_grounder(
    path: Path, device: str | None = None, cache: DiskCache = NO_CACHE
) -> BaseNetworkGrounder[Any, Any]:
    """Load the checkpoint at `path` for inference only."""
    # Read before the weights, so that old weights never get the fingerprint of a replaced file.
    fingerprint = compute_file_fingerprint(filter(Path.exists, [path]))
    grounder = wrap_network(load_network(path), device)
    grounder.network.optimize_for_inference()
    grounder.cache, grounder.checkpoint_fingerprint = cache, fingerprint
    return grounder
