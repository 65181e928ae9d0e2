"""The default grounder: open-vocabulary 2D detections lifted to 3D, ranked by a parsed query."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path
from typing import Self

import numpy as np
from jaxtyping import Float

from egoground.align import align_views
from egoground.errors import InputError
from egoground.geometry.boxes import Boxes
from egoground.grounders.answer import Answer, ObjectId
from egoground.grounders.base import Grounder, Scene
from egoground.grounders.open_vocab.answering import answer_sentence
from egoground.grounders.open_vocab.detected_objects import DetectedObjects
from egoground.grounders.open_vocab.labeled_objects import LabeledObjects, estimate_list_room_frame
from egoground.grounders.open_vocab.observations import SceneGeometry
from egoground.grounders.scene_cache import get_or_encode_scene
from egoground.language.object_classes import CLASS_NAMES
from egoground.networks.backbones.owlvit.detector import DEFAULT_DETECTOR, Detector, ImageDetections
from egoground.networks.backbones.owlvit.prompts import OBJECT_PROMPT_TEMPLATES, PromptEmbedder
from egoground.rgbd.object_list import ObjectList
from egoground.rgbd.scan import Scan, View
from egoground.rgbd.view_selection import sample_farthest_poses, select_views
from egoground.utils.cache.store import NO_CACHE, DiskCache
from egoground.utils.logging import logger, track_progress

MAX_VIEWS = 1000
"""Covers about 400 m² of floor. Each view takes about 3 MB of memory."""


@dataclass(frozen=True, eq=False)
class OpenVocabScene(Scene):
    objects: DetectedObjects | LabeledObjects
    detections: Sequence[ImageDetections] = ()
    """The top detections of each view, stored so that `extend` does not recompute them."""
    viewpoint_room: Float[np.ndarray, "3"] | None = None
    excluded_indices: Sequence[int] = ()

    def __repr__(self) -> str:
        counts = f"view_count={len(self.views_room)}, object_count={len(self.objects.room.boxes)}"
        return f"{type(self).__name__}({counts})"

    def get_outline_boxes_room(self) -> Boxes:
        return Boxes.concatenate([]) if self.views_room else self.objects.room.boxes


class OpenVocabGrounder(Grounder[OpenVocabScene]):
    accepts_structured_queries = True

    def __init__(
        self, detector: Detector, max_views: int = MAX_VIEWS, cache: DiskCache = NO_CACHE
    ) -> None:
        self.detector, self.max_views, self.cache = detector, max_views, cache
        self.prompt_embedder = PromptEmbedder(detector, OBJECT_PROMPT_TEMPLATES, cache)
        self.label_embedder = PromptEmbedder(detector, cache=cache)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(max_views={self.max_views})"

    @classmethod
    def load(
        cls,
        detector: str | Path | None = None,
        device: str | None = None,
        cache: DiskCache = NO_CACHE,
    ) -> Self:
        """Load the OWL-ViT or OWLv2 `detector`, given by hub name or directory."""
        name = DEFAULT_DETECTOR if detector in (None, "default") else str(detector)
        if device is None:
            return cls(Detector.load(name), cache=cache)
        # This imports PyTorch, which a cached scene does not need.
        from egoground.utils.devices import select_device

        return cls(Detector.load(name, select_device(device)), cache=cache)

    def encode(self, scan: Scan | ObjectList) -> OpenVocabScene:
        if isinstance(scan, ObjectList):
            T_room_world = estimate_list_room_frame(scan)
            objects = LabeledObjects.from_object_list(scan, T_room_world, self.label_embedder)
            return OpenVocabScene(T_room_world, [], objects)
        settings = (self.detector.fingerprint, self.max_views)
        return get_or_encode_scene(
            self, scan, settings, lambda: self._encode_scan(scan, self.cache)
        )

    def extend(self, scene: OpenVocabScene, scan: Scan | ObjectList) -> OpenVocabScene:
        """Run the detector on the new views only, then merge the detections of all views again."""
        if not scene.views_room or not isinstance(scan, Scan):
            raise InputError("Only frames can be added, and only to a scene made from frames.")
        T_world_room = np.linalg.inv(scene.T_room_world)
        old_views = [view.transform(T_world_room) for view in scene.views_room]
        new_views = _select_new_views(select_views(scan, self.max_views), old_views)
        if not new_views:
            return scene
        views = old_views + new_views
        if len(views) > self.max_views:
            poses = np.stack([view.T_world_cam for view in views])
            views = [views[index] for index in sample_farthest_poses(poses, self.max_views)]
        old_detections = dict(zip(old_views, scene.detections, strict=True))
        return self._encode_views(views, len(scan), old_detections, self.cache)

    def apply_viewpoint(
        self, scene: OpenVocabScene, viewpoint_room: Float[np.ndarray, "3"]
    ) -> OpenVocabScene:
        return replace(scene, viewpoint_room=viewpoint_room)

    def exclude_objects(self, scene: OpenVocabScene, ids: Sequence[ObjectId]) -> OpenVocabScene:
        # A command line gives every id as a string.
        indices = {str(object_id): index for index, object_id in enumerate(scene.objects.ids)}
        if unknown_ids := [object_id for object_id in ids if str(object_id) not in indices]:
            raise InputError(
                f"`exclude` has the id {unknown_ids[0]!r}, which no object of this scene has. Pass "
                "the `id` of a box in an answer for the same scene."
            )
        return replace(scene, excluded_indices=[indices[str(object_id)] for object_id in ids])

    def locate_in_room(self, scene: OpenVocabScene, text: str, top: int) -> Answer:
        embedder = self.prompt_embedder if scene.views_room else self.label_embedder
        return answer_sentence(
            text, scene.objects, embedder, top, scene.viewpoint_room, scene.excluded_indices
        )

    def _encode_uncached(self, scan: Scan) -> OpenVocabScene:
        return self._encode_scan(scan, NO_CACHE)

    def _encode_scan(self, scan: Scan, cache: DiskCache) -> OpenVocabScene:
        scan.validate()  # reject an invalid capture before loading the vision encoder
        with ThreadPoolExecutor(1) as executor:
            encoder_future = executor.submit(self.detector.get_vision_encoder, approximate=True)
            views = select_views(scan, self.max_views)
            self._embed_class_names()  # memoized here, while the vision encoder loads
            encoder_future.result()
        return self._encode_views(views, len(scan), {}, cache)

    def _encode_views(
        self,
        views: list[View],
        frame_count: int,
        old_detections: Mapping[View, ImageDetections],
        cache: DiskCache,
    ) -> OpenVocabScene:
        T_room_world = align_views(views)
        views_room = [view.transform(T_room_world) for view in views]
        class_embeddings = self._embed_class_names()
        new_views = [view for view in views if view not in old_detections]
        detections_by_view = dict(old_detections)
        with ThreadPoolExecutor(1) as executor:
            geometry_future = executor.submit(SceneGeometry.from_views, views_room)
            images = [view.rgb for view in new_views]
            new_detections = track_progress(
                self.detector.iter_detections(images, class_embeddings, cache),
                f"Detecting objects in {len(new_views)} of {frame_count} frames",
                len(new_views),
            )
            detections_by_view.update(zip(new_views, new_detections, strict=True))
        detections = [detections_by_view[view] for view in views]
        logger.info("Merging the detections into objects")
        geometry = geometry_future.result()
        objects = DetectedObjects.from_detections(geometry, detections, self.prompt_embedder)
        return OpenVocabScene(T_room_world, views_room, objects, detections)

    def _embed_class_names(self) -> Float[np.ndarray, "classes d"]:
        return self.prompt_embedder.class_embeddings[: len(CLASS_NAMES)]


def _select_new_views(views: list[View], old_views: list[View]) -> list[View]:
    """Return the `views` that are not in `old_views`, with unique names for `Answer.frames`."""
    used_names = {view.name for view in old_views}
    new_views = []
    for view in views:
        if not any(
            np.allclose(view.T_world_cam, old_view.T_world_cam, rtol=0, atol=1e-6)
            and np.array_equal(view.rgb, old_view.rgb)
            for old_view in old_views
        ):
            candidates = chain([view.name], (f"{view.name} ({suffix})" for suffix in count(2)))
            name = next(candidate for candidate in candidates if candidate not in used_names)
            new_views.append(replace(view, name=name))
            used_names.add(name)
    return new_views
