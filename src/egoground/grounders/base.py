"""The interface of all grounders: `encode` once per scan, then `locate` once per sentence."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import numpy as np
from jaxtyping import Float, Int

from egoground.errors import InputError
from egoground.geometry.boxes import Boxes
from egoground.geometry.transforms import transform_points
from egoground.grounders.answer import Answer, ObjectId
from egoground.grounders.query_validation import is_structured_query, validate_query
from egoground.io.frame_sampling import rotate_scan_upright
from egoground.rgbd.object_list import ObjectList
from egoground.rgbd.scan import Scan, View
from egoground.rgbd.visibility import select_best_views
from egoground.utils.cache.store import NO_CACHE, DiskCache

if TYPE_CHECKING:
    from egoground.networks.detection.network import Detections3D

SUPPORTING_FRAME_COUNT = 4


class UnsupportedQueryError(InputError):
    """The model does not support a sentence, such as one that names no class of a detector."""


@dataclass(frozen=True, eq=False, repr=False)
class Scene:
    """A scan as encoded by `Grounder.encode`. Pass it only to the grounder that encoded it.

    A scene is immutable and serves any number of sentences. Each grounder's subclass adds its own
    fields, all in the room frame.
    """

    T_room_world: Float[np.ndarray, "4 4"]
    """From the scan's world frame to the room frame: z up, floor at 0, walls along x and y."""
    views_room: Sequence[View]
    """The views that the grounder used, posed in the room frame. Empty for an object list."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # `dataclass` generates a `__repr__` of every array unless the class itself defines one.
        cls.__repr__ = cls.__repr__  # type: ignore[method-assign]

    def __repr__(self) -> str:
        return f"{type(self).__name__}(view_count={len(self.views_room)})"

    def get_outline_boxes_room(self) -> Boxes:
        """Return the boxes that a floor plan draws in addition to the points of `views_room`."""
        return Boxes.concatenate([])

    def find_supporting_frames(self, box_room: Boxes) -> tuple[str, ...]:
        """Return the names of the views in which `box_room` is most visible, best first."""
        views = select_best_views(self.views_room, box_room, SUPPORTING_FRAME_COUNT)
        return tuple(view.name for view in views)


@dataclass(frozen=True)
class DetectorClasses:
    """The label space of a 3D detector."""

    count: int
    names: Sequence[str]
    """Indexed by label. Empty if the checkpoint stores no names."""


@dataclass(frozen=True, eq=False)
class PointClusters:
    """The input of ProxyTransformation's proxy module for one scene."""

    points_room: Float[np.ndarray, "n 3"]
    centers_room: Float[np.ndarray, "clusters 3"]
    member_indices: Int[np.ndarray, "clusters k"]
    """Indices into `points_room`, padded with -1."""
    keep_indices: Int[np.ndarray, "m"]
    """The points that remain in the output. Only the released form deletes points."""


SceneT = TypeVar("SceneT", bound=Scene)


class Grounder(ABC, Generic[SceneT]):
    """A model that finds the object that a sentence describes. `egoground.load` creates one.

        scene = grounder.encode(egoground.open_scan("kitchen/"))
        answer = grounder.locate(scene, "the mug nearest the sink")

    A subclass implements `encode` and `locate_in_room`. All other methods have defaults, with
    which it can be evaluated, viewed and used in an ensemble.
    """

    cache: DiskCache = NO_CACHE
    """Where `encode` stores and looks up scenes."""
    accepts_structured_queries = False
    """Whether `locate_in_room` takes a JSON object as `text`."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    @abstractmethod
    def encode(self, scan: Scan | ObjectList) -> SceneT:
        """Do all the work that does not depend on a sentence, and return it as a scene.

        Raises `InputError` if `scan` is unusable. Only the default grounder accepts an object list.
        """

    def extend(self, scene: SceneT, scan: Scan | ObjectList) -> SceneT:
        """Return a new scene that also has the frames of `scan`, posed in the same world frame.

        Only the default grounder supports this, and only for frames. Otherwise it raises
        `InputError`.
        """
        raise InputError(
            "This model encodes all frames at once and cannot extend a scene. Encode the longer "
            "scan, or use the default model."
        )

    def locate(
        self,
        scene: SceneT,
        text: str | Mapping[str, Any],
        top: int = 10,
        viewpoint: Sequence[float] | None = None,
        exclude: Collection[ObjectId] = (),
    ) -> Answer:
        """Return at most `top` boxes for the object that `text` describes, best first.

        Boxes are in the scan's world frame, in meters. `viewpoint` is the speaker's (x, y, z)
        position in that frame, which defines left and right. `exclude` has the ids of objects that
        are not the target. Only the default grounder accepts these two, and a structured query as
        `text`; it returns more than `top` boxes if more match.
        Raises `InputError` if an argument is invalid or the model does not support `text`.
        """
        if not isinstance(scene, Scene):
            raise TypeError(
                f"`locate` takes an encoded scene, not a {type(scene).__name__}. "
                "Pass `grounder.encode(scan)`."
            )
        if isinstance(text, Mapping):
            text = json.dumps(dict(text), ensure_ascii=False, default=repr)
        validate_query(text, top, viewpoint)
        if is_structured_query(text) and not self.accepts_structured_queries:
            raise InputError("This model takes no structured query. Pass a sentence.")
        excluded_ids = [exclude] if isinstance(exclude, str | int) else list(exclude)
        query_scene = self.exclude_objects(scene, excluded_ids) if excluded_ids else scene
        if viewpoint is not None:
            [viewpoint_room] = transform_points(scene.T_room_world, np.array([viewpoint]))
            query_scene = self.apply_viewpoint(query_scene, viewpoint_room)
        return self._locate_in_world(query_scene, text, top).attach_scene(scene)

    @abstractmethod
    def locate_in_room(self, scene: SceneT, text: str, top: int) -> Answer:
        """Implement `locate` for validated arguments, with boxes in the room frame.

        Raise `UnsupportedQueryError` if the model does not support `text`.
        """

    def apply_viewpoint(self, scene: SceneT, viewpoint_room: Float[np.ndarray, "3"]) -> SceneT:
        """Return `scene` with view-dependent relations evaluated from `viewpoint_room`."""
        raise InputError("This model takes no viewpoint. Omit it, or use the default model.")

    def exclude_objects(self, scene: SceneT, ids: Sequence[ObjectId]) -> SceneT:
        """Return `scene` with the objects `ids` available only as anchors."""
        raise InputError("This model has no object ids. Omit `exclude`, or use the default model.")

    def _locate_in_world(self, scene: SceneT, text: str, top: int) -> Answer:
        answer = self.locate_in_room(scene, text, top)
        answer = replace(answer, frames=scene.find_supporting_frames(answer.boxes[:1]))
        return answer.transform(np.linalg.inv(scene.T_room_world))

    # Evaluation and ensembles

    @property
    def preferred_batch_size(self) -> int:
        """The number of sentences that evaluation passes to `locate_batch` by default."""
        return 16

    def encode_aligned_scan(
        self, scan: Scan, frame_indices: Int[np.ndarray, "n"] | None = None, seed: int = 0
    ) -> SceneT:
        """Encode a dataset's scan, whose world frame is already a room frame, without the cache.

        Only the frames at `frame_indices` are used; with None the model selects among all frames.
        `seed` controls random sampling.
        """
        if frame_indices is not None:
            scan = Scan(scan.name, [scan.frames[index] for index in np.unique(frame_indices)])
        return self._encode_uncached(rotate_scan_upright(scan))

    def locate_batch(self, scene: SceneT, texts: Sequence[str], top: int) -> list[Answer]:
        """Return the `top` best boxes for each of `texts`, in the world frame.

        Unlike `locate`, this validates no arguments, sets no `frames`, and applies no non-maximum
        suppression to a network's output. An unsupported sentence gets an answer with no boxes.
        """
        T_world_room = np.linalg.inv(scene.T_room_world)
        answers = self._locate_batch_in_room(scene, texts, top)
        return [truncate_answer(answer, top).transform(T_world_room) for answer in answers]

    def get_source_modules(self) -> set[str]:
        """Return the modules of this package that implement the model, for code fingerprints."""
        modules = {cls.__module__ for cls in type(self).__mro__}
        return {module for module in modules if module.startswith("egoground.")}

    def _encode_uncached(self, scan: Scan) -> SceneT:
        return self.encode(scan)

    def _locate_batch_in_room(self, scene: SceneT, texts: Sequence[str], top: int) -> list[Answer]:
        answers = []
        for text in texts:
            try:
                answers.append(self.locate_in_room(scene, text, top))
            except UnsupportedQueryError:
                answers.append(Answer(text, Boxes.concatenate([]), np.empty(0)))
        return answers

    # 3D detectors

    @property
    def detector_classes(self) -> DetectorClasses | None:
        """The classes that `detect_objects` predicts, or None if the model is not a detector."""
        return None

    def detect_objects(self, scene: SceneT) -> "Detections3D":
        """Return a detector's boxes, scores and labels in the room frame, best first.

        For detection metrics, `encode_aligned_scan` must keep the scan's frame as the room frame.
        """
        raise InputError("This model is not a detector. Check `detector_classes` first.")

    def with_upright_boxes(self) -> Self:
        """Return a detector with the same weights whose boxes have zero pitch and roll."""
        raise InputError("--upright applies only to detectors. Omit it.")

    # ProxyTransformation

    def get_point_clusters(self, scene: SceneT) -> PointClusters | None:
        """Return the proxy module's clusters, or None if the model has no proxy module."""
        return None

    def compute_displaced_points(self, scene: SceneT, text: str) -> Float[np.ndarray, "m 3"]:
        """Return the points at `PointClusters.keep_indices` as the proxy module moves them.

        They are in the room frame, and depend on `text`.
        """
        raise InputError("This model has no proxy module. Check `get_point_clusters` first.")


def truncate_answer(answer: Answer, top: int) -> Answer:
    """Return `answer` with only its first `top` boxes."""
    ids = answer.ids and answer.ids[:top]
    return replace(answer, boxes=answer.boxes[:top], scores=answer.scores[:top], ids=ids)
