"""The box priors, the pruning prior and the relation scorer of `LiftedNetwork`."""

import pytest
import torch
from torch.testing import assert_close

from egoground.networks.lifted.box_priors import (
    PRIOR_FEATURE_DIM,
    build_small_object_prior,
    compute_box_priors,
)
from egoground.networks.lifted.detection_features import LiftedDetections
from egoground.networks.lifted.layout_attention import PAIR_EMBED_DIM, RelationScorer
from egoground.ops.voxels import Voxels

PILLOW, BED = [1.0, 2.0, 0.6, 0.4, 0.4, 0.2], [1.3, 2.0, 0.4, 2.0, 1.6, 0.6]


def make_detections(*boxes, batch_shape=(1, 1)):
    """Return one view's detections, with points distributed uniformly in `boxes` (center, size)."""
    centroid_m, size_m = torch.tensor(boxes).view(*batch_shape, -1, 6).split(3, dim=-1)
    probabilities = torch.full((*batch_shape, len(boxes), 1), 0.2)
    return LiftedDetections(None, None, probabilities, centroid_m, size_m / 12**0.5, None)


@pytest.mark.parametrize(("voxel_m", "expected"), [(0.16, PILLOW), (0.64, BED)])
def test_box_prior_follows_detection_matching_voxel_size(voxel_m, expected):
    positions_m = torch.tensor([[[1.05, 2, 0.55]]])
    boxes, features = compute_box_priors(positions_m, voxel_m, make_detections(PILLOW, BED))
    assert_close(boxes[0, 0, :6], torch.tensor(expected), rtol=0.12, atol=0.02)
    assert features.shape == (1, 1, PRIOR_FEATURE_DIM)


def test_box_prior_far_from_detections_is_cube_at_voxel():
    positions_m = torch.tensor([[[9.0, 9, 1]]])
    boxes, features = compute_box_priors(positions_m, 0.1, make_detections(PILLOW, BED))
    assert_close(boxes[0, 0], torch.tensor([9, 9, 1, 0.3, 0.3, 0.3, 0, 0, 0]))
    assert features.abs().max() < 1e-3


def test_pruning_prior_scores_only_small_objects_of_same_sample():
    cup = [-0.3, 0.2, 0.9, 0.1, 0.1, 0.1]
    samples = [make_detections(BED, batch_shape=[1]), make_detections(cup, PILLOW, batch_shape=[1])]
    prior = build_small_object_prior(samples, 0.08)
    coords = [[0, 128, 200, 40], [0, -32, 16, 88], [1, -32, 16, 88], [1, -24, 16, 88]]
    scores = prior.compute_voxel_scores(Voxels(torch.tensor(coords), 8, 2), 0.01)
    assert_close(scores, torch.tensor([0, 0, 0.2**0.25, 0]))


def test_relation_scorer_scores_queries_relative_to_mentioned_object():
    scorer = RelationScorer(embed_dim=1)
    scorer.wanted_layout.weight.data[0] = -1  # score = -distance
    x_m = torch.tensor([0.0, 1, 5])
    distances_m = (x_m[:, None] - x_m).abs()[None, ..., None].expand(-1, -1, -1, PAIR_EMBED_DIM)
    word_logits = torch.tensor([[[-20.0, 9], [-20, -20], [-20, -20]]])  # word 1 refers to query 0
    scores = scorer(word_logits, torch.ones(1, 2, 1), distances_m + 7 * torch.eye(3)[..., None])
    assert_close(scores.flatten(), -x_m)
