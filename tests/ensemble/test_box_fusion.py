import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from egoground.ensemble.box_fusion import WeightedBoxFusion
from egoground.errors import InputError
from egoground.geometry.box_iou import compute_iou
from egoground.geometry.boxes import Boxes
from egoground.geometry.transforms import make_transform

make_fusion = WeightedBoxFusion.from_model_count


def make_boxes(*poses):
    """Return a 2 x 1 x 0.5 m box for each (x, yaw) in `poses`."""
    return Boxes.from_nine([[x, 0, 0, 2, 1, 0.5, yaw, 0, 0] for x, yaw in poses])


def test_fusion_matches_worked_example():
    fused_boxes, fused_scores = make_fusion(2, [3, 1]).fuse_boxes(
        [make_boxes((0, 0), (9, 0)), make_boxes((20, 0), (0.4, 0))],
        [np.array([0.6, 0.7]), np.array([1, 0.8])],
    )
    assert fused_boxes.center[:, 0] == pytest.approx([0.1, 9, 20])
    assert fused_scores == pytest.approx([0.75 * 0.6 + 0.25 * 0.8, 0.75 * 0.7, 0.25])
    assert np.allclose(fused_boxes.size, [2, 1, 0.5])


def test_fusion_averages_yaw_across_wraparound():
    boxes = [make_boxes((0, yaw)) for yaw in (np.pi - 0.1, 0.1 - np.pi, 0)]
    fused_boxes, _ = make_fusion(3).fuse_boxes(boxes, np.ones((3, 1)))
    assert compute_iou(fused_boxes, make_boxes((0, 0))).item() == pytest.approx(1)


def test_equivalent_parameterizations_fuse_to_same_box():
    box = Boxes.from_nine([1, 2, 3, 0.3, 0.8, 1.7, 0.4, -np.pi / 2, 0.2])
    equivalent_boxes = [
        Boxes(box.center, box.size @ np.abs(rotation), box.rotation @ rotation)
        for rotation in Rotation.create_group("O").as_matrix().round()
    ]
    fusion = make_fusion(24, range(1, 25), 1)
    fused_boxes, fused_scores = fusion.fuse_boxes(equivalent_boxes, np.full((24, 1), 0.5))
    assert compute_iou(fused_boxes, box).item() == pytest.approx(1)
    assert fused_scores == pytest.approx([0.5])


def test_duplicates_of_one_model_score_once_and_clustering_is_not_transitive():
    boxes = make_boxes((0, 0), (0.5, 0), (1, 0))
    scores = [np.array([0.8, 0.6, 0.4]), np.empty(0)]
    fused_boxes, fused_scores = make_fusion(2).fuse_boxes([boxes, boxes[:0]], scores)
    assert fused_boxes.center[:, 0] == pytest.approx([0.25, 1])
    assert fused_scores == pytest.approx([0.4, 0.2])
    assert not len(make_fusion(1).fuse_boxes([boxes[:0]], [np.empty(0)])[0])


@pytest.mark.parametrize("seed", range(5))
def test_fusion_is_invariant_to_frame_model_order_and_weight_scale(seed):
    rng = np.random.default_rng(seed)
    box_params = np.hstack([rng.normal(size=(4, 3)), rng.uniform(0.5, 2, (4, 6))]).repeat(3, 0)
    boxes_by_model = [Boxes.from_nine(box_params + rng.normal(0, 0.1, (12, 9))) for _ in range(3)]
    scores, weights = rng.random((3, 12)), rng.uniform(0.5, 2, 3)
    T_new_world = make_transform(Rotation.random(rng=rng).as_matrix(), rng.normal(size=3))

    boxes_world, expected_scores = WeightedBoxFusion(tuple(weights)).fuse_boxes(
        boxes_by_model, scores
    )
    boxes_new, actual_scores = WeightedBoxFusion(tuple(7 * weights[::-1])).fuse_boxes(
        [boxes.transform(T_new_world) for boxes in boxes_by_model[::-1]], scores[::-1]
    )
    assert 4 <= len(boxes_world) < 24 and actual_scores == pytest.approx(expected_scores)
    expected_corners = boxes_world.transform(T_new_world).compute_corners()
    assert np.allclose(boxes_new.compute_corners(), expected_corners)
    assert np.allclose(boxes_world.rotation.mT @ boxes_world.rotation, np.eye(3))
    assert np.allclose(np.linalg.det(boxes_world.rotation), 1)


def test_batched_fusion_matches_per_sentence_fusion():
    rng, fusion = np.random.default_rng(0), make_fusion(2, [2, 1])
    boxes = [make_boxes(*rng.normal(0, 0.7, (30, 2))) for _ in range(2)]
    scores, sentence_indices = rng.random((2, 30)), rng.choice([3, 4, 9], (2, 30))
    fused_boxes, fused_scores, fused_indices = fusion.fuse_boxes_by_sentence(
        boxes, scores, sentence_indices
    )
    for sentence_index in (3, 4, 9):
        mask_a, mask_b = sentence_indices == sentence_index
        expected_boxes, expected_scores = fusion.fuse_boxes(
            [boxes[0][mask_a], boxes[1][mask_b]], [scores[0, mask_a], scores[1, mask_b]]
        )
        mask = fused_indices == sentence_index
        assert np.allclose(fused_boxes[mask].compute_corners(), expected_boxes.compute_corners())
        assert np.array_equal(fused_scores[mask], expected_scores)


@pytest.mark.parametrize(
    "arguments", [(0,), (2, [1]), (2, [1, 0]), (2, [1, np.nan]), (2, [], 0), (2, [], 1.5)]
)
def test_invalid_settings_are_rejected(arguments):
    with pytest.raises(InputError):
        make_fusion(*arguments)
