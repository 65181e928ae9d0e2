import numpy as np
import torch
from scipy.spatial.distance import cdist

from egoground.geometry.boxes import Boxes
from egoground.geometry.transforms import transform_points
from egoground.training.dataset import TrainingDataset
from egoground.training.recipe import AugmentationConfig
from egoground.training.sampler import SampleSpec
from egoground.training.transforms import sample_random_transform, transform_box_params
from support.tiny_training import make_tiny_recipe


def test_transform_box_params_matches_transformed_corners_with_tilt_and_reflection():
    rng = np.random.default_rng(0)
    box_params = rng.uniform([-2] * 3 + [0.1] * 3 + [-3] * 3, 3, (5, 9))
    corners_room = Boxes.from_nine(box_params).compute_corners()
    transforms = [sample_random_transform(AugmentationConfig(flip=True), rng) for _ in range(12)]
    assert {np.linalg.det(A_new_room) > 0 for A_new_room in transforms} == {True, False}
    for A_new_room in transforms:
        boxes_new = Boxes.from_nine(transform_box_params(box_params, A_new_room))
        expected_corners = transform_points(A_new_room, corners_room)
        for corners, expected in zip(boxes_new.compute_corners(), expected_corners, strict=True):
            assert cdist(expected, corners).min(axis=1).max() < 1e-9


def test_augmentation_preserves_point_projections_and_box_membership(dataset):
    def load_geometry(augmentation):
        recipe = make_tiny_recipe("detector", augmentation=augmentation)
        sample = TrainingDataset(dataset, recipe).load_sample(SampleSpec(0, 5))
        points = sample.scene.points_room
        distances_m = Boxes.from_nine(sample.boxes.numpy()).compute_point_distances(points.numpy())
        return points, transform_points(sample.scene.cameras.P_color, points), distances_m == 0

    strong_augmentation = AugmentationConfig(flip=True, turn_deg=90, scale=0.3, shift_m=1)
    no_augmentation = AugmentationConfig(turn_deg=0, scale=0, shift_m=0)
    points, pixels, inside_mask = load_geometry(strong_augmentation)
    original_points, original_pixels, original_inside_mask = load_geometry(no_augmentation)
    assert (points - original_points).norm(dim=1).mean() > 0.5
    torch.testing.assert_close(pixels, original_pixels, atol=2e-3, rtol=1e-4)
    assert inside_mask.sum() > 50
    assert (inside_mask != original_inside_mask).sum() < 3
