"""A grounder that fuses the boxes of several grounders."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Int

from egoground.ensemble.box_fusion import WeightedBoxFusion
from egoground.geometry.boxes import Boxes
from egoground.geometry.transforms import transform_points
from egoground.grounders.answer import Answer
from egoground.grounders.base import Grounder, Scene, UnsupportedQueryError, truncate_answer
from egoground.rgbd.object_list import ObjectList
from egoground.rgbd.scan import Scan

MIN_BOXES_PER_MEMBER = 20
"""A result file holds as many per sentence, so fusing live and fusing result files agree."""


@dataclass(frozen=True, eq=False)
class EnsembleScene(Scene):
    members: Sequence[Scene]

    @classmethod
    def from_members(cls, members: Sequence[Scene]) -> Self:
        """Use the room frame and the views of the first member."""
        return cls(members[0].T_room_world, members[0].views_room, members)

    def get_outline_boxes_room(self) -> Boxes:
        return self.members[0].get_outline_boxes_room()


class EnsembleGrounder(Grounder[EnsembleScene]):
    """Weighted box fusion over `members`, in the world frame, which they all share.

    `weights` has one positive number per member and defaults to equal weights. Boxes are fused if
    their IoU is at least `min_iou`. A member that does not support a sentence contributes no boxes.
    """

    def __init__(
        self, members: Sequence[Grounder[Any]], weights: Sequence[float] = (), min_iou: float = 0.5
    ) -> None:
        self.box_fusion = WeightedBoxFusion.from_model_count(len(members), weights, min_iou)
        self.members, self.cache = members, members[0].cache

    def __repr__(self) -> str:
        min_iou = self.box_fusion.min_iou
        return f"{type(self).__name__}(member_count={len(self.members)}, min_iou={min_iou})"

    @property
    def preferred_batch_size(self) -> int:
        return min(member.preferred_batch_size for member in self.members)

    def get_source_modules(self) -> set[str]:
        member_modules = (member.get_source_modules() for member in self.members)
        return super().get_source_modules().union(*member_modules)

    def encode(self, scan: Scan | ObjectList) -> EnsembleScene:
        return EnsembleScene.from_members([member.encode(scan) for member in self.members])

    def encode_aligned_scan(
        self, scan: Scan, frame_indices: Int[np.ndarray, "n"] | None = None, seed: int = 0
    ) -> EnsembleScene:
        scenes = [member.encode_aligned_scan(scan, frame_indices, seed) for member in self.members]
        return EnsembleScene.from_members(scenes)

    def extend(self, scene: EnsembleScene, scan: Scan | ObjectList) -> EnsembleScene:
        pairs = zip(self.members, scene.members, strict=True)
        scenes = [member.extend(member_scene, scan) for member, member_scene in pairs]
        return EnsembleScene.from_members(scenes)

    def apply_viewpoint(
        self, scene: EnsembleScene, viewpoint_room: Float[np.ndarray, "3"]
    ) -> EnsembleScene:
        viewpoint_world = transform_points(np.linalg.inv(scene.T_room_world), viewpoint_room[None])
        scenes = []
        for member, member_scene in zip(self.members, scene.members, strict=True):
            [viewpoint_member] = transform_points(member_scene.T_room_world, viewpoint_world)
            scenes.append(member.apply_viewpoint(member_scene, viewpoint_member))
        return EnsembleScene.from_members(scenes)

    def locate_batch(self, scene: EnsembleScene, texts: Sequence[str], top: int) -> list[Answer]:
        answers_by_member = [
            member.locate_batch(member_scene, texts, max(top, MIN_BOXES_PER_MEMBER))
            for member, member_scene in zip(self.members, scene.members, strict=True)
        ]
        fused_answers = []
        for text, *answers in zip(texts, *answers_by_member, strict=True):
            boxes, scores = self.box_fusion.fuse_boxes(
                [answer.boxes for answer in answers], [answer.scores for answer in answers]
            )
            # Members vote on presence. A tie counts as absent, since a network always has a box.
            votes = [answer.matches > 0 for answer in answers if len(answer.boxes)]
            presence = sum(votes) / (len(votes) + 0.01)
            # A member without a parser would answer a prohibition such as "never touch the sofa".
            rejections = (answer.reading for answer in answers if answer.status == "not understood")
            answer = Answer(text, boxes, scores, reading=next(rejections, None), presence=presence)
            fused_answers.append(truncate_answer(answer, top))
        return fused_answers

    def locate_in_room(self, scene: EnsembleScene, text: str, top: int) -> Answer:
        return self._locate_in_world(scene, text, top).transform(scene.T_room_world)

    def _locate_in_world(self, scene: EnsembleScene, text: str, top: int) -> Answer:
        [answer] = self.locate_batch(scene, [text], top)
        if answer.status == "not understood":
            return truncate_answer(answer, 0)
        if not len(answer.boxes):
            raise UnsupportedQueryError(
                f"No model of the ensemble returned a box for {text!r}. Rephrase the sentence."
            )
        best_box_room = answer.boxes[:1].transform(scene.T_room_world)
        return replace(answer, frames=scene.find_supporting_frames(best_box_room))
