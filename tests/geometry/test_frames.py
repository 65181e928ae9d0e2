import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from egoground.geometry.box_fitting import fit_upright_box
from egoground.geometry.box_iou import compute_iou
from egoground.geometry.boxes import Boxes
from egoground.geometry.cameras import (
    make_intrinsics,
    project_points,
    resize_intrinsics,
    unproject_depth,
)
from egoground.geometry.rotations import euler_to_matrix, matrix_to_euler
from egoground.geometry.transforms import make_transform, transform_points


@pytest.mark.parametrize("as_array", [np.asarray, torch.tensor])
def test_euler_angles_are_intrinsic_zxy(as_array):
    angles = np.random.default_rng(0).uniform(-1.5, 1.5, (50, 3))
    matrices = euler_to_matrix(as_array(angles))
    np.testing.assert_allclose(matrices, Rotation.from_euler("ZXY", angles).as_matrix(), atol=1e-12)
    np.testing.assert_allclose(matrix_to_euler(matrices), angles, atol=1e-12)


@pytest.mark.parametrize("pitch", [np.pi / 2, -np.pi / 2, np.pi / 2 - 1e-9])
def test_euler_round_trip_preserves_the_rotation_at_gimbal_lock(pitch):
    """An upright box in a y-up world frame can be at this singularity."""
    angles = np.random.default_rng(1).uniform(-3, 3, (50, 3))
    angles[:, 1] = pitch
    matrices = Rotation.from_euler("ZXY", angles).as_matrix()
    np.testing.assert_allclose(euler_to_matrix(matrix_to_euler(matrices)), matrices, atol=1e-12)


def test_unproject_depth_matches_an_analytic_value():
    depth_m = np.zeros((4, 6))
    depth_m[3, 5] = 2
    points_cam = unproject_depth(make_intrinsics(10, 20, 3, 2), depth_m)
    np.testing.assert_allclose(points_cam[3, 5], [0.4, 0.1, 2])
    assert np.count_nonzero(points_cam.any(axis=-1)) == 1


def test_project_points_inverts_unproject_depth():
    K = make_intrinsics(50, 55, 15.2, 11.7)
    points_cam = unproject_depth(K, np.random.default_rng(2).uniform(0.5, 5, (24, 32)), step=3)
    np.testing.assert_allclose(project_points(K, points_cam), np.mgrid[:32:3, :24:3].T, atol=1e-9)


def test_resize_intrinsics_keeps_the_principal_point_centered():
    K = resize_intrinsics(make_intrinsics(500, 500, 319.5, 239.5), (640, 480), (160, 240))
    np.testing.assert_allclose(K, make_intrinsics(125, 250, 79.5, 119.5))


def test_box_transform_commutes_with_compute_corners():
    rng = np.random.default_rng(3)
    boxes = Boxes.from_nine(rng.uniform(0.1, 2, (5, 9)))
    T_new_old = make_transform(Rotation.random(rng=rng).as_matrix(), rng.normal(size=3))
    expected = transform_points(T_new_old, boxes.compute_corners())
    np.testing.assert_allclose(boxes.transform(T_new_old).compute_corners(), expected)


def test_boxes_repr_omits_the_arrays():
    assert repr(Boxes.from_nine(np.ones((500, 9)))) == "Boxes(count=500)"


def test_point_distance_is_zero_inside_and_measured_from_the_surface():
    box = Boxes.from_nine(np.array([1, 0, 0, 4, 2, 2, np.pi / 2, 0, 0]))
    distances = box.compute_point_distances(np.array([[1, 1.9, 0], [3, 0, 0], [5, 6, 0]]))
    np.testing.assert_allclose(distances, [[0, 1, 5]])


@pytest.mark.parametrize("seed", range(8))
def test_fit_upright_box_recovers_a_rotated_box_despite_outliers(seed):
    rng = np.random.default_rng(seed)
    gt_box = Boxes.from_nine(np.array([2, 1, 0.4, 1.6, 0.6, 0.8, rng.uniform(-3, 3), 0, 0]))
    points = gt_box.center + rng.uniform(-0.5, 0.5, (3000, 3)) * gt_box.size @ gt_box.rotation[0].T
    points[:5] += 3
    box = fit_upright_box(points)
    assert compute_iou(box, gt_box).item() > 0.8
    np.testing.assert_allclose(box.rotation[0, 2], [0, 0, 1])
