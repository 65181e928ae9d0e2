"""A prior box for each voxel, from the lifted detections around it.

The network regresses only deltas to these boxes, which needs a fraction of the training steps.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from egoground.networks.lifted.detection_features import LiftedDetections
from egoground.networks.neck import PruningPrior

PRIOR_FEATURE_DIM = 13
_EDGE_PER_STD = 3.1
_DEFAULT_EDGE_VOXELS, _MAX_EDGE_VOXELS = 3, 8


def build_small_object_prior(
    sample_detections: Sequence[LiftedDetections], finest_voxel_m: float
) -> PruningPrior:
    """Prioritize the centroids of detections that only the finest level can propose.

    Without this prior, the neck prunes half of those objects.
    """
    locations_m, keep_scores = [], []
    for sample_index, detections in enumerate(sample_detections):
        is_small = _EDGE_PER_STD * detections.std_m.amax(dim=2) < _MAX_EDGE_VOXELS * finest_voxel_m
        confidence = detections.class_probabilities.amax(dim=2)
        locations_m.append(F.pad(detections.centroid_m.flatten(0, 1), (1, 0), value=sample_index))
        keep_scores.append((confidence**0.25 * is_small).flatten())
    return PruningPrior(torch.cat(locations_m), torch.cat(keep_scores))


def compute_box_priors(
    positions_m: Float[Tensor, "samples m 3"], voxel_m: float, detections: LiftedDetections
) -> tuple[Float[Tensor, "samples m 9"], Float[Tensor, "samples m features"]]:
    """Return the prior box of each voxel of one level, and features that describe its support.

    Far from all `detections`, the prior is a cube centered on the voxel.
    """
    centroid = detections.centroid_m.flatten(1, 2)
    std = detections.std_m.flatten(1, 2).clamp(min=0.01)
    log_confidence = (detections.class_probabilities.amax(dim=3).flatten(1)[..., None] + 1e-9).log()
    default_edge_m = _DEFAULT_EDGE_VOXELS * voxel_m
    size_penalty = (_EDGE_PER_STD * std.amax(dim=2, keepdim=True) / default_edge_m).log().square()

    # A Gaussian's exponent is quadratic in the position, so one matmul evaluates all pairs.
    precision = 1 / (std**2 + (voxel_m / 2) ** 2)
    bias = 2 * log_confidence - 4 * size_penalty - (precision * centroid**2).sum(2, keepdim=True)
    monomials = F.pad(torch.cat([positions_m**2, positions_m], dim=2), (0, 1), value=1)
    logits = monomials @ torch.cat([-precision, 2 * precision * centroid, bias], dim=2).mT
    max_logit = logits.amax(dim=2, keepdim=True)
    weights = logits.sub_(max_logit).clamp_(min=-30).exp_()
    total_weight = weights.sum(dim=2, keepdim=True)
    values = torch.cat([centroid, centroid**2 + std**2, std.log(), log_confidence], dim=2)
    center, mean_squares, log_std, log_confidence = (weights @ values / total_weight).split(3, 2)

    gate = (max_logit / 2 + 7).sigmoid()
    mixture_log_std = (mean_squares - center**2).clamp(min=1e-4).log() / 2
    offset_m = (center - positions_m) * gate
    log_scale = log_std + math.log(_EDGE_PER_STD / default_edge_m)
    boxes = torch.cat([positions_m + offset_m, default_edge_m * (log_scale * gate).exp()], dim=2)
    support = [max_logit / 4 + 2, log_confidence + 2.5, total_weight.clamp(max=8).log()]
    gated_features = gate * torch.cat([log_scale, mixture_log_std - log_std, *support], dim=2)
    return F.pad(boxes, (0, 3)), torch.cat([offset_m / voxel_m, gated_features, gate], dim=2)
