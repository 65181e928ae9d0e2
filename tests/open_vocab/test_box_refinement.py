"""Box refinement on synthetic planar surfaces."""

import numpy as np
import pytest

from egoground.geometry.boxes import Boxes
from egoground.grounders.open_vocab.box_refinement import fit_initial_box, refine_box
from egoground.grounders.open_vocab.superpoints import VOXEL_M, segment_superpoints
from egoground.language.object_classes import CLASS_NAMES, compute_size_prior
from egoground.rgbd.point_cloud import PointCloud

U, V = (np.mgrid[:80, :80].reshape(2, -1) + 0.5) * VOXEL_M


def fit_boxes(points, normal, is_dark, half_size_m, class_name):
    """Return the initial and refined box of the superpoints within `half_size_m` of the center."""
    colors = np.where(is_dark[:, None], 30.0, 200.0) * np.ones(3)
    superpoints = segment_superpoints(PointCloud(points, np.tile(normal, (len(points), 1)), colors))
    offsets_m = np.abs(superpoints.center - points.mean(axis=0))
    indices = np.flatnonzero((offsets_m < half_size_m).all(axis=1))
    initial_box = fit_initial_box(indices, superpoints)
    class_probabilities = np.equal(CLASS_NAMES, class_name).astype(float)
    return initial_box, refine_box(indices, initial_box, class_probabilities, [], superpoints)[1]


def test_refine_box_removes_support_plane_around_small_object():
    is_keyboard = (np.abs(U - 1) < 0.225) & (np.abs(V - 1) < 0.1)
    desk = np.c_[U, V, 0.75 + 0 * U]
    initial_box, box = fit_boxes(desk, [0, 0, 1.0], is_keyboard, [0.25, 0.22, 1], "keyboard")
    assert initial_box.size[0, :2].min() > 0.35
    np.testing.assert_allclose(box.size[0], [0.425, 0.175, 0.02], atol=0.01)


def test_refine_box_keeps_flat_object_with_background_color():
    wall = np.c_[U, 0 * U, 0.5 + V]
    initial_box, box = fit_boxes(wall, [0, 1.0, 0], U < 0, [0.4, 1, 0.4], "poster")
    np.testing.assert_allclose(box.size, initial_box.size)


@pytest.mark.parametrize("normal_y", [-1.0, 1.0])
def test_refine_box_extends_min_depth_behind_visible_face(normal_y):
    front_face = np.c_[U, 0 * U, 1 + V / 2]
    _, box = fit_boxes(front_face, [0, normal_y, 0], U < 0, [1, 1, 1], "kitchen cabinet")
    assert box.size[0, 1] == pytest.approx(0.28)
    assert box.center[0, 1] == pytest.approx(-normal_y * 0.13)


def test_size_prior_penalizes_excess_width():
    box_params = np.array([[0, 0, 1, 0.6, width_m, 0.42, 0, 0, 0] for width_m in (0.2, 0.6)])
    priors = compute_size_prior(Boxes.from_nine(box_params))[:, CLASS_NAMES.index("monitor")]
    assert priors[0] == 1 and priors[1] < 0.25
