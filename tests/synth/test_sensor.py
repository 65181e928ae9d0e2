from dataclasses import replace

import numpy as np
import pytest

from egoground.synth import shapes
from egoground.synth.camera import Camera, look_at
from egoground.synth.collision import UprightBoxSet
from egoground.synth.furnishing import FurnishedRoom
from egoground.synth.render import Renderer, RenderQuality
from egoground.synth.room import Light, Room, place, shell
from egoground.synth.scanning import simulate_scan
from egoground.synth.sensor import SensorModel

GRAY = (150, 150, 150)
CAMERA = Camera((256, 192), (128, 96))
POSE = look_at((0.5, 2, 1.3), (4, 2, 1.0))
IDEAL_SENSOR = SensorModel(
    max_range_m=99, depth_std_at_1m_m=0, hole_fraction=0, flying_pixel_fraction=1e-9, blur_px=0,
    color_noise_std=0, mean_brightness=0.3, vignette=0, saturation=1, pose_std_m=0,
)  # fmt: skip


@pytest.fixture(scope="module")
def renderer():
    items = [place("box", shapes.build_block((0.4, 0.6, 1.2), (200, 30, 30)), (2, 2, 0))]
    lights = [Light((1, 1, 2.2), (0.5, 0.5, 0), (2, 2, 2))]
    return Renderer(Room(items, shell((6, 4, 2.5)), lights), CAMERA, RenderQuality(light_stride=4))


@pytest.fixture(scope="module")
def buffers(renderer):
    return renderer.render_buffers(POSE, np.random.default_rng(0))


def simulate_depth_with(buffers, **sensor_overrides):
    return replace(IDEAL_SENSOR, **sensor_overrides).simulate_depth(
        buffers, np.random.default_rng(0)
    )


def test_strided_light_sampling_approximates_dense_sampling(renderer):
    images = [
        replace(renderer, quality=quality)
        .render_color(POSE, np.random.default_rng(0))
        .astype(float)
        for quality in (
            RenderQuality(light_ray_count=4),
            RenderQuality(light_ray_count=4, denoise_passes=1, light_stride=4),
        )
    ]
    assert np.abs(images[0] - images[1]).mean() < 3


def test_ideal_sensor_depth_matches_rendered_depth(renderer, buffers):
    assert (
        np.quantile(np.abs(simulate_depth_with(buffers) - renderer.render_depth(POSE)), 0.95)
        < 0.002
    )


def test_depth_noise_is_quadratic_in_range(buffers):
    gt_depth = simulate_depth_with(buffers)
    error = simulate_depth_with(buffers, depth_std_at_1m_m=0.001) - gt_depth
    near_mask, far_mask = (gt_depth > 1) & (gt_depth < 1.6), gt_depth > 5
    assert error[near_mask].std() == pytest.approx(0.001 * 1.35**2, rel=0.3)
    assert error[far_mask].std() == pytest.approx(0.001 * 5.4**2, rel=0.3)


def test_holes_and_max_range_invalidate_depth(buffers):
    valid_mask = simulate_depth_with(buffers) > 0  # not at a grazing angle
    hole_mask = simulate_depth_with(buffers, hole_fraction=0.1)[valid_mask] == 0
    assert hole_mask.mean() == pytest.approx(0.1, abs=0.04)
    assert 2.5 < simulate_depth_with(buffers, max_range_m=3).max() < 3.5


def test_flying_pixels_lie_between_foreground_and_background(buffers):
    def count_flying_pixels(depth):
        center_crop = depth[40:60, 40:90]
        return ((center_crop > 2) & (center_crop < 4)).sum()

    shifted_buffers = replace(
        buffers, depth_m=np.roll(buffers.depth_m, 1, axis=1)
    )  # edges inside 2x2 blocks
    assert (
        sum(
            count_flying_pixels(simulate_depth_with(variant))
            for variant in (buffers, shifted_buffers)
        )
        == 0
    )
    assert (
        sum(
            count_flying_pixels(simulate_depth_with(variant, flying_pixel_fraction=0.4))
            for variant in (buffers, shifted_buffers)
        )
        > 3
    )


def test_motion_blur_reduces_sharpness(buffers):
    def compute_sharpness(blur_px):
        rgb = replace(IDEAL_SENSOR, blur_px=blur_px).simulate_color(
            buffers, np.random.default_rng(0)
        )
        return (np.diff(rgb.astype(float), axis=1) ** 2).mean()

    assert compute_sharpness(30) < 0.7 * compute_sharpness(0)


def test_perturb_pose_is_rigid_with_expected_std():
    rng, sensor = np.random.default_rng(0), replace(IDEAL_SENSOR, pose_std_m=0.005)
    poses = np.array([sensor.perturb_pose(POSE, rng) for _ in range(100)])
    assert (poses - POSE)[:, :3, 3].std() == pytest.approx(0.005, rel=0.2)
    np.testing.assert_allclose(np.linalg.det(poses), 1)


def test_simulate_scan_marks_occluded_and_tiny_objects_invisible():
    items = [
        place("box", shapes.build_block((0.6, 0.6, 0.6), (200, 30, 30)), (0, 0, 0)),
        place("ball", shapes.build_sphere(0.3, GRAY), (0, 0, 0.1)),
        place("crumb", shapes.build_sphere(0.01, GRAY), (1, 1, 0)),
    ]
    room = Room(items, shell((4, 4, 2.5)).translate((-2, -2, 0)))
    furnished_room = FurnishedRoom(
        "test", room, np.array([4, 4, 2.5]), np.zeros((3, 2)), UprightBoxSet()
    )
    scan = simulate_scan(furnished_room, 4, (128, 96), np.random.default_rng(0))
    assert scan.visible.tolist() == [True, False, False]
    assert scan.mean_colors[0, 0] > 1.5 * scan.mean_colors[0, 1]
    assert np.isnan(scan.mean_colors[1]).all()
