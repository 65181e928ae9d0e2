import json
from dataclasses import replace

import numpy as np
import pytest

from egoground import InputError, open_scan
from egoground.geometry.cameras import unproject_depth
from egoground.geometry.transforms import transform_points
from egoground.synth import shapes
from egoground.synth.camera import Camera, look_at
from egoground.synth.export import write_capture, write_objects
from egoground.synth.lighting import denoise_irradiance
from egoground.synth.mesh import Mesh
from egoground.synth.render import Renderer, RenderQuality
from egoground.synth.room import Light, Room, place, shell

CAMERA = Camera(color_size=(128, 96), depth_size=(64, 48))
TOP_DOWN_POSE = look_at((2, 2, 2.4), (2, 2, 0))
GRAY = (180, 180, 180)


def make_room():
    items = [
        place("table", shapes.table(), (2, 2, 0), yaw_deg=30),
        place("chair", shapes.chair(), (1, 2.6, 0), yaw_deg=100),
        place("ball", shapes.build_sphere(0.3, (200, 30, 30)), (2, 2, 0.74)),
        place("bin", shapes.build_cylinder(0.3, 0.4, GRAY), (3, 2.5, 0)),
    ]
    return Room(items, shell((4, 4, 2.5)), [Light((2, 2, 2.3), (0.5, 0.5, 0), (1, 1, 1))])


def render_rgb(room, pose, quality=None):
    renderer = Renderer(room, CAMERA, quality or RenderQuality(light_ray_count=4))
    return next(renderer.views([pose])).rgb.astype(float)


def test_render_depth_measures_along_optical_axis():
    depth_m = Renderer(Room([], shell((4, 4, 2.5))), CAMERA).render_depth(TOP_DOWN_POSE)
    assert depth_m.dtype == np.float32
    np.testing.assert_allclose(depth_m, np.full((48, 64), 2.4), atol=1e-5)


def test_rotated_item_box_matches_analytic_values():
    box = place("crate", shapes.build_block((1, 0.5, 0.2), GRAY), (3, 4, 1), yaw_deg=90).box
    np.testing.assert_allclose(box.to_9dof(), [[3, 4, 1.1, 1, 0.5, 0.2, np.pi / 2, 0, 0]])


@pytest.mark.parametrize("seed", range(3))
def test_item_map_pixels_unproject_into_item_boxes(seed):
    rng = np.random.default_rng(seed)
    pose = look_at((rng.uniform(1.5, 2.5), 0.1, 2.2), (2, 2.2, 0.4), rng.uniform(-20, 20))
    renderer = Renderer(make_room(), CAMERA)
    K_depth = CAMERA.compute_intrinsics(CAMERA.depth_size)
    points = transform_points(pose, unproject_depth(K_depth, renderer.render_depth(pose)))
    for index, item in enumerate(renderer.room.items):
        assert (
            item.box.compute_point_distances(points[renderer.item_map(pose) == index]).max() < 1e-4
        )


def test_renderer_preserves_texture_orientation():
    quadrant_texture = np.array([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [90, 90, 90]]], np.uint8)
    screen = shapes.build_block((4, 0.1, 4), quadrant_texture, emissive=True)
    rgb = render_rgb(Room([], screen), look_at((0, -1, 2), (0, 0, 2)))
    np.testing.assert_array_equal(rgb[::95, ::127], quadrant_texture)


def test_missed_ray_has_no_depth_item_or_color():
    room = Room([place("ball", shapes.build_sphere(1, GRAY), (0, 0, 0))], Mesh(()))
    renderer, pose = Renderer(room, CAMERA), look_at((3, 0, 0.5), (0, 0, 0.5))
    (view,) = renderer.views([pose])
    assert (view.depth_m[0, 0], renderer.item_map(pose)[0, 0], view.rgb[0, 0].max()) == (0, -1, 0)
    assert view.depth_m[24, 32] == pytest.approx(2.5, abs=0.01)


def test_occluder_casts_shadow_unless_emissive():
    def compute_floor_brightness(occluders):
        room = Room(
            [], Mesh.concatenate([shell((4, 4, 2.5)), *occluders]), make_room().lights, (0.1,) * 3
        )
        return render_rgb(room, look_at((2, 2, 1), (2, 2, 0))).mean()

    opaque_slab, emissive_slab = (
        shapes.build_block((2, 2, 0.1), GRAY, emissive=emissive).translate((2, 2, 1.5))
        for emissive in (False, True)
    )
    assert compute_floor_brightness([opaque_slab]) < 0.6 * compute_floor_brightness([])
    assert compute_floor_brightness([emissive_slab]) == pytest.approx(
        compute_floor_brightness([]), abs=0.5
    )


def test_ambient_occlusion_darkens_floor_near_wall():
    rgb = render_rgb(Room([], shell((4, 4, 2.5))), look_at((3.3, 2, 1), (3.3, 2, 0)))
    assert rgb[:5].mean() < rgb[-5:].mean() - 3


def test_supersampling_antialiases_edges():
    room = Room([], shapes.build_block((1, 0.1, 1), (255, 255, 255), emissive=True))
    pose = look_at((0, -2, 0.5), (0, 0, 0.5), roll_deg=10)
    assert len(np.unique(render_rgb(room, pose, RenderQuality(supersampling=1)))) == 2
    assert len(np.unique(render_rgb(room, pose, RenderQuality(supersampling=2)))) == 5


def test_denoise_irradiance_averages_only_coplanar_neighbors():
    irradiance = np.random.default_rng(0).random((6, 8, 3), dtype=np.float32)
    points, normals = np.zeros_like(irradiance), np.zeros_like(irradiance)
    normals[..., 2], points[:, 4:, 2] = 1, 0.1
    denoised_irradiance = denoise_irradiance(irradiance, points, normals, pass_count=1)
    for row, column in np.ndindex(6, 4):
        window = irradiance[:, :4][max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2]
        np.testing.assert_allclose(
            denoised_irradiance[row, column], window.mean(axis=(0, 1)), rtol=1e-5
        )


def test_normals_are_smooth_on_sphere_and_flat_on_block():
    (sphere,), (block,) = (
        shapes.build_sphere(2, GRAY).surfaces,
        shapes.build_block((1, 1, 1), GRAY).surfaces,
    )
    np.testing.assert_allclose(sphere.normals, sphere.triangles - (0, 0, 1), atol=0.02)
    np.testing.assert_allclose(np.abs(block.normals).max(axis=-1), 1)


def test_views_are_determined_by_seed():
    renderer = Renderer(make_room(), CAMERA)
    reference_rgb, same_seed_rgb, other_seed_rgb = (
        next(renderer.views([TOP_DOWN_POSE], seed)).rgb for seed in (0, 0, 1)
    )
    assert np.array_equal(reference_rgb, same_seed_rgb) and not np.array_equal(
        reference_rgb, other_seed_rgb
    )


def test_write_capture_round_trips_through_open_scan(tmp_path):
    poses = [look_at((x, 0.5, 1.5), (2, 2, 0.5)) for x in np.linspace(1, 3, 11)]
    views = list(Renderer(make_room(), CAMERA).views(poses))
    write_capture(views, tmp_path)
    for frame, view in zip(open_scan(tmp_path).frames, views, strict=True):
        decoded_view = frame.decode()
        np.testing.assert_allclose(
            decoded_view.compute_points_world(), view.compute_points_world(), atol=1e-3
        )
        np.testing.assert_allclose(decoded_view.K_color, view.K_color, atol=1e-5)
        assert np.abs(decoded_view.rgb.astype(float) - view.rgb).mean() < 4


def test_write_capture_stores_depth_beyond_uint16_as_zero(tmp_path):
    (view,) = Renderer(make_room(), CAMERA).views([TOP_DOWN_POSE])
    write_capture([replace(view, depth_m=view.depth_m + 70)], tmp_path)
    assert not open_scan(tmp_path).raw_scan.build_frames()[0].decode().depth_m.any()


def test_write_capture_rejects_non_empty_directory(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="new or empty directory"):
        write_capture([], tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_interrupted_write_capture_leaves_no_files(tmp_path):
    def generate_interrupted_views():
        yield from Renderer(make_room(), CAMERA).views([TOP_DOWN_POSE])
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_capture(generate_interrupted_views(), tmp_path / "room")
    assert not list(tmp_path.iterdir())


def test_write_objects_stores_ground_truth_boxes(tmp_path):
    write_objects(make_room(), tmp_path / "objects.json")
    assert json.loads((tmp_path / "objects.json").read_text())[2] == {
        "id": 2,
        "label": "ball",
        "center": [2, 2, 0.89],
        "size": [0.3, 0.3, 0.3],
        "rotation": np.eye(3).tolist(),
    }
