import numpy as np
import pytest
import torch

from egoground import box_iou
from egoground.geometry.approximate_iou import (
    compute_approximate_iou,
    compute_intersection_upper_bound,
)
from egoground.geometry.box_iou import compute_intersection_volume
from egoground.geometry.boxes import Boxes
from egoground.geometry.rotations import euler_to_matrix

array_types = pytest.mark.parametrize("as_array", [np.asarray, torch.tensor])


def make_box_pairs():
    box_params = np.random.default_rng(0).random((2, 200, 9)) * np.repeat([0.5, 1, 3], 3)
    box_params[..., 3:6] += 0.2
    return box_params


def split_boxes(box_params):
    return box_params[..., :3], box_params[..., 3:6], euler_to_matrix(box_params[..., 6:])


@array_types
def test_approximate_iou_is_exact_for_parallel_axes_and_not_biased_upward(as_array):
    a, b = as_array(make_box_pairs())
    ious = compute_approximate_iou(split_boxes(a), split_boxes(b))
    assert (ious - box_iou(a, b).diagonal()).mean() < 0.02
    a[:, 6:] = b[:, 6:]
    ious = compute_approximate_iou(split_boxes(a), split_boxes(b))
    np.testing.assert_allclose(ious, box_iou(a, b).diagonal(), atol=1e-9, rtol=0)


@array_types
def test_intersection_upper_bound_broadcasts_and_bounds_the_exact_volume(as_array):
    a, b = make_box_pairs()
    components = split_boxes(as_array(a[:, None])), split_boxes(as_array(b))
    bounds = np.asarray(compute_intersection_upper_bound(*components))
    exact_volumes = compute_intersection_volume(Boxes.from_nine(a), Boxes.from_nine(b))
    assert (exact_volumes - 1e-12 <= bounds).all() and (bounds <= b[:, 3:6].prod(1) + 1e-12).all()


def test_padding_lets_zero_thickness_boxes_overlap():
    a, b = (split_boxes(np.array([0, 0, z, 1, 1, 0, 0, 0, 0])) for z in (0.0, 0.01))
    assert compute_approximate_iou(a, b, padding_m=0.02) == pytest.approx(1 / 3)


def test_approximate_iou_has_correct_gradients_and_ignores_autocast():
    a, b = torch.tensor(make_box_pairs()[:, :8])
    assert torch.autograd.gradcheck(
        lambda boxes: compute_approximate_iou(split_boxes(boxes), split_boxes(b)),
        a.clone().requires_grad_(),
    )
    components = split_boxes(a.float()), split_boxes(b.float())
    with torch.autocast("cpu", torch.bfloat16):
        actual = compute_approximate_iou(*components)
    assert torch.equal(actual, compute_approximate_iou(*components))
