"""The detector that pretrains the backbones: FCAF3D with 9-DoF boxes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from egoground.geometry.boxes import Boxes
from egoground.geometry.nms import nms_3d
from egoground.geometry.rotations import matrix_to_euler
from egoground.networks.base import BaseNetwork
from egoground.networks.config import DetectorConfig, NetworkConfig
from egoground.networks.inputs import SceneInput
from egoground.networks.scene_encoder import SceneEncoder


@dataclass(frozen=True, eq=False)
class VoxelPredictions:
    """The detection head's outputs at each voxel of one scene."""

    level_index: Int[Tensor, "n"]
    positions_m: Float[Tensor, "n 3"]
    class_logits: Float[Tensor, "n classes"]
    centerness_logits: Float[Tensor, "n"]
    face_distances_m: Float[Tensor, "n 6"]
    """Distances to the box's faces x-, x+, y-, y+, z-, z+."""
    axes: Float[Tensor, "n 6"]
    """6D rotation: the box's x and y axes before orthonormalization."""

    def __getitem__(self, indices: Tensor) -> Self:
        return type(self)(*(tensor[indices] for tensor in vars(self).values()))

    def compute_scores(self) -> Float[Tensor, "n classes"]:
        return self.class_logits.sigmoid() * self.centerness_logits.sigmoid()[:, None]

    def decode_boxes(
        self,
    ) -> tuple[Float[Tensor, "n 3"], Float[Tensor, "n 3"], Float[Tensor, "n 3 3"]]:
        """Return the center, size and rotation matrix of each voxel's box."""
        y = _normalize_vectors(self.axes[:, 3:])
        z = _normalize_vectors(torch.linalg.cross(self.axes[:, :3], y))
        rotation = torch.stack([torch.linalg.cross(y, z), y, z], dim=-1)
        to_min_m, to_max_m = self.face_distances_m[:, 0::2], self.face_distances_m[:, 1::2]
        offset_m = (rotation * (to_max_m - to_min_m)[:, None] / 2).sum(dim=-1)
        return self.positions_m + offset_m, to_min_m + to_max_m, rotation

    def select_top_k(self, count_per_level: int) -> Self:
        order = self.compute_scores().amax(dim=1).argsort(descending=True, stable=True)
        level_indices = [order[self.level_index[order] == i][:count_per_level] for i in range(4)]
        return self[torch.cat(level_indices)]


@dataclass(frozen=True, eq=False)
class Detections3D:
    """Detections sorted by descending score."""

    boxes: Boxes
    scores: Float[np.ndarray, "n"]
    labels: Int[np.ndarray, "n"]


class DetectionNetwork(BaseNetwork):
    def __init__(self, config: NetworkConfig) -> None:
        super().__init__(config, SceneEncoder(config))
        self.centerness = nn.Linear(config.width, 1, bias=False)
        self.regress = nn.Linear(config.width, 12, bias=False)
        self.scales = nn.ParameterList(torch.tensor(1.0) for _ in range(4))
        nn.init.normal_(self.centerness.weight, std=0.01)
        nn.init.normal_(self.regress.weight, std=0.01)

    def forward(self, scenes: Sequence[SceneInput]) -> list[VoxelPredictions]:
        views = [self.trunk.encode_views(scene) for scene in scenes]
        levels = self.trunk([scene.points_room for scene in scenes], views, range(len(scenes)))
        features = torch.cat([level.features for level in levels])
        scene_index = torch.cat([level.voxels.coords[:, 0] for level in levels])
        level_index = torch.cat(
            [scene_index.new_full((len(level.voxels),), i) for i, level in enumerate(levels)]
        )
        log_distances, axes = self.regress(features).float().split(6, dim=1)
        scales = torch.stack(list(self.scales))[level_index, None]
        predictions = VoxelPredictions(
            level_index,
            torch.cat([level.positions_m for level in levels]),
            torch.cat([level.logits for level in levels]).float(),
            self.centerness(features).float()[:, 0],
            (scales * log_distances).exp().clamp(min=1e-3),
            axes,
        )
        return [predictions[scene_index == index] for index in range(len(scenes))]


@torch.no_grad()
def decode_detections(predictions: VoxelPredictions, config: DetectorConfig) -> Detections3D:
    """Decode the top `config.candidates` voxels of each level, and apply per-class NMS."""
    candidates = predictions.select_top_k(config.candidates)
    center, size, rotation = candidates.decode_boxes()
    box_params = torch.cat([center, size, matrix_to_euler(rotation)], dim=1).cpu().numpy()
    if config.upright:
        box_params[:, 7:] = 0
    boxes, scores = Boxes.from_nine(box_params), candidates.compute_scores().cpu().numpy()
    indices, labels = np.nonzero(scores > config.min_score)
    order = np.argsort(-scores[indices, labels], kind="stable")
    indices, labels = indices[order], labels[order]
    keep_mask = np.zeros(len(indices), dtype=bool)
    for label in np.unique(labels):
        class_indices = np.flatnonzero(labels == label)
        keep_mask[class_indices[nms_3d(boxes[indices[class_indices]], config.max_iou)]] = True
    indices, labels = indices[keep_mask], labels[keep_mask]
    return Detections3D(boxes[indices], scores[indices, labels], labels)


def _normalize_vectors(vectors: Float[Tensor, "n 3"]) -> Float[Tensor, "n 3"]:
    return vectors / (vectors.norm(dim=1, keepdim=True) + 1e-8)
