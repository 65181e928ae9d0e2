"""Each geometric fault, applied to a rendered capture, is repaired to the truth or rejected."""

import json
import pickle
import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from egoground import InputError, open_scan, scan_from_arrays
from egoground.cli import main
from egoground.geometry.transforms import make_transform
from egoground.synth import shapes
from egoground.synth.camera import Camera, look_at
from egoground.synth.render import Renderer, RenderQuality
from egoground.synth.room import Room, place, shell
from support.capture_writers import T_OPENCV_ROS, CaptureWriter, save_image

FRAME_COUNT = 16
T_BASE_CAM = make_transform(
    Rotation.from_rotvec([-12, 4, 0], degrees=True).as_matrix(), np.array([0.05, -0.25, 0.1])
)


def compute_pose(time, is_planar=False):
    """Return the camera pose at `time`, in frames, on a closed loop of varying speed."""
    angle = 2 * np.pi * time / (FRAME_COUNT - 1)
    yaw = 4.4 + 0.9 * np.sin(angle) + 0.15 * np.sin(3 * angle)
    position = np.array([2.4 + 1.7 * np.cos(yaw), 2 + 1.6 * np.sin(yaw), 1.5])
    position[2] += 0 if is_planar else 0.2 * np.cos(2 * angle)
    heading, pitch = yaw + 0.3 * np.cos(angle), 0.5 if is_planar else 0.5 + 0.2 * np.sin(2 * angle)
    return look_at(position, position - [np.cos(heading), np.sin(heading), pitch])


@cache
def render_views(is_planar=False):
    items = [
        place("table", shapes.table(), (2.4, 2, 0), yaw_deg=30),
        place("chair", shapes.chair(), (1.3, 2.6, 0), yaw_deg=100),
        place("ball", shapes.build_sphere(0.3, (200, 30, 30)), (2.4, 2, 0.74)),
        place("chest", shapes.build_block((0.6, 1.2, 1.0), (40, 140, 60)), (4.6, 3, 0)),
    ]
    camera, quality = Camera((160, 120), (160, 120)), RenderQuality(denoise_passes=0)
    renderer = Renderer(Room(items, shell((5, 4, 2.6))), camera, quality)
    return list(renderer.views([compute_pose(time, is_planar) for time in range(FRAME_COUNT)]))


def get_arrays(is_planar=False):
    views = render_views(is_planar)
    return {
        "colors": np.stack([view.rgb for view in views]),
        "depths": np.stack([np.rint(view.depth_m * 1000) for view in views]).astype(np.uint16),
        "camera_poses": np.stack([view.T_world_cam for view in views]),
        "intrinsics": views[0].K_color,
    }


def add_mount(arrays):
    arrays["camera_poses"] = arrays["camera_poses"] @ np.linalg.inv(T_BASE_CAM)


def add_drift(arrays):
    progress = np.linspace(0, 1, FRAME_COUNT)[:, None]
    R_drift = Rotation.from_rotvec(progress * [0, 0, 10], degrees=True).as_matrix()
    center = np.array([2.4, 2, 0])
    T_drift = make_transform(R_drift, center - R_drift @ center + progress * [0.3, 0, 0])
    arrays["camera_poses"] = T_drift @ arrays["camera_poses"]


def convert_depth_to_range(arrays):
    (fx, _, cx), (_, fy, cy), _ = arrays["intrinsics"]
    y, x = np.mgrid[:120, :160]
    ray_lengths = np.sqrt(1 + ((x - cx) / fx) ** 2 + ((y - cy) / fy) ** 2)
    arrays["depths"] = np.rint(arrays["depths"] * ray_lengths).astype(np.uint16)


def scale_translations(arrays, factor=0.37):
    arrays["camera_poses"][:, :3, 3] *= factor


def lengthen_focal_length(arrays):
    arrays["intrinsics"] = arrays["intrinsics"] @ np.diag([1.25, 1.25, 1])


def delay_colors(arrays):
    arrays["colors"] = np.roll(arrays["colors"], 1, axis=0)


def delay_poses(arrays):
    arrays["camera_poses"] = np.stack([compute_pose(time - 1) for time in range(FRAME_COUNT)])


def store_base_poses_and_range(arrays):
    add_mount(arrays)
    convert_depth_to_range(arrays)


def assert_matches_truth(scan, T_world_room=None):
    T_world_room = np.eye(4) if T_world_room is None else T_world_room
    assert len(scan.frames) == len(scan) >= FRAME_COUNT - 1
    for frame, expected in zip(scan.frames, render_views(), strict=False):
        view = pickle.loads(pickle.dumps(frame)).decode()
        np.testing.assert_allclose(view.T_world_cam, T_world_room @ expected.T_world_cam, atol=0.04)
        np.testing.assert_allclose(view.K_depth, expected.K_depth, rtol=0.01)
        np.testing.assert_allclose(view.depth_m, expected.depth_m, atol=2e-3)
        np.testing.assert_array_equal(view.rgb, expected.rgb)


def get_repairs(scan):
    conventions = scan.get_validation_result().estimate.conventions
    names = conventions.get_differing_fields(scan.raw_scan.format_defaults)
    return {name: getattr(conventions, name) for name in names}


def test_validate_leaves_clean_capture_unchanged(caplog):
    caplog.set_level("WARNING", "egoground")  # an earlier `main` call enables progress messages
    arrays = get_arrays()
    poses = [frame.T_world_cam for frame in scan_from_arrays(**arrays).frames]
    np.testing.assert_allclose(poses, arrays["camera_poses"], atol=1e-9)
    assert not caplog.messages


@pytest.mark.parametrize(
    ("add_fault", "option_names"),
    [
        (add_mount, ["camera_offset"]),
        (add_drift, ["drift"]),
        (convert_depth_to_range, ["depth_type"]),
        (scale_translations, ["pose_scale"]),
        (lengthen_focal_length, ["focal_scale"]),
        (delay_colors, ["color_frame_offset"]),
        (delay_poses, ["pose_time_offset"]),
        (store_base_poses_and_range, ["depth_type", "camera_offset"]),
    ],
)
def test_validate_repairs_fault_and_its_options_reproduce_repair(add_fault, option_names, caplog):
    caplog.set_level("WARNING", "egoground")  # an earlier `main` call enables progress messages
    arrays = get_arrays()
    add_fault(arrays)
    scan = scan_from_arrays(**arrays)
    repairs = get_repairs(scan)
    assert list(repairs) == option_names
    assert_matches_truth(scan)
    (message,) = caplog.messages
    assert all(f"--{name.replace('_', '-')} " in message for name in option_names)
    assert_matches_truth(scan_from_arrays(**arrays, **repairs, trust=True))


@pytest.mark.parametrize(
    ("add_fault", "options"),
    [(add_drift, {"drift": "keep"}), (delay_colors, {"color_frame_offset": 0})],
)
def test_validate_never_changes_an_explicit_option(add_fault, options):
    arrays = get_arrays()
    add_fault(arrays)
    assert not options.keys() & get_repairs(scan_from_arrays(**arrays, **options)).keys()


def test_validate_fits_time_offset_along_timestamped_trajectory():
    arrays = get_arrays()
    arrays["camera_poses"] = np.stack([compute_pose(time - 0.4) for time in range(FRAME_COUNT)])
    scan, start_s, period_s = scan_from_arrays(**arrays), 1.7e9, 0.25
    times = np.arange(-1, FRAME_COUNT + 1, 0.1)
    scan.raw_scan = replace(
        scan.raw_scan,
        raw_frames=[
            replace(frame, timestamp_s=start_s + index * period_s)
            for index, frame in enumerate(scan.raw_scan.raw_frames)
        ],
        trajectory=(start_s + 0.1 + times * period_s, np.stack(list(map(compute_pose, times)))),
    )
    assert get_repairs(scan) == {"pose_time_offset": pytest.approx(0.1, abs=0.005)}
    assert_matches_truth(scan)


def test_validate_fits_color_field_of_view():
    arrays = get_arrays()
    arrays["colors"] = [
        np.asarray(Image.fromarray(rgb).resize((160, 120), box=(16, 12, 144, 108)))
        for rgb in arrays["colors"]
    ]
    frame, K = scan_from_arrays(**arrays).frames[3], arrays["intrinsics"]
    np.testing.assert_allclose(frame.K_color, K @ np.diag([1.25, 1.25, 1]), atol=2)
    np.testing.assert_allclose(frame.K_depth, K)


def test_validate_rejects_color_from_unrecorded_times():
    arrays = get_arrays()
    for name, start in (("colors", 1), ("depths", 0), ("camera_poses", 0)):
        arrays[name] = arrays[name][start::2]
    with pytest.raises(InputError, match="color images are not aligned"):
        scan_from_arrays(**arrays).validate()


def test_validate_rejects_unobservable_camera_offset():
    arrays = get_arrays(is_planar=True)
    add_mount(arrays)
    with pytest.raises(InputError, match=r"base or mount.*--camera-offset"):
        scan_from_arrays(**arrays).validate()


def test_validate_rejects_left_handed_poses_with_verified_flag():
    arrays = get_arrays()
    T_unity_room = np.eye(4)[[0, 2, 1, 3]]
    arrays["camera_poses"] = T_unity_room @ arrays["camera_poses"] @ np.diag([1, -1, 1, 1])
    with pytest.raises(InputError, match="left-handed") as error:
        scan_from_arrays(**arrays).validate()
    assert re.findall(r"--[\w-]+ \w+", str(error.value)) == ["--camera-axes unity"]
    scan = scan_from_arrays(**arrays, camera_axes="unity")
    assert_matches_truth(scan, np.diag([1, 1, -1, 1]) @ T_unity_room)


def test_validate_does_not_mistake_pose_scale_for_standard_depth_scale():
    arrays = get_arrays()
    scale_translations(arrays, 0.25)
    with pytest.raises(InputError, match=r"--pose-scale 0\.25\b"):
        scan_from_arrays(**arrays).validate()
    assert_matches_truth(scan_from_arrays(**arrays, depth_scale=1000))


def test_validate_rejects_wrong_axes_without_overlap():
    views = render_views()
    poses = np.stack([view.T_world_cam for view in views[::3]])
    poses[:, 0, 3] += 20 * np.arange(len(poses))
    arrays = {name: value[::3] for name, value in get_arrays().items()}
    arrays |= {"camera_poses": poses, "intrinsics": views[0].K_color, "pose_scale": 1}
    assert scan_from_arrays(**arrays).get_validation_result().estimate.inlier_ratio is None
    arrays["camera_poses"] = poses @ T_OPENCV_ROS
    with pytest.raises(InputError, match=r"do not overlap.*--camera-axes"):
        scan_from_arrays(**arrays).validate()


def test_check_reports_repair_and_accepts_its_flag(tmp_path, capsys):
    arrays = get_arrays()
    add_mount(arrays)
    for index in range(FRAME_COUNT):
        save_image(tmp_path / f"color/{index}.jpg", arrays["colors"][index])
        save_image(tmp_path / f"depth/{index}.png", arrays["depths"][index])
    np.savetxt(tmp_path / "poses.txt", arrays["camera_poses"].reshape(-1, 16))
    np.savetxt(tmp_path / "intrinsic.txt", arrays["intrinsics"])
    for flags, expected_repairs in (
        ("", ["camera_offset"]),
        ("--camera-offset 0.05 -0.25 0.1 -12 4 0", []),
    ):
        assert main(["check", *flags.split(), str(tmp_path), "--json"]) == 0
        report = json.loads(capsys.readouterr().out)
        assert report["repaired"] == expected_repairs
        np.testing.assert_allclose(report["camera_offset"][:3], T_BASE_CAM[:3, 3], atol=0.03)
        np.testing.assert_allclose(report["camera_offset"][3:], [-12, 4, 0], atol=1)


@pytest.mark.parametrize(
    "options",
    [
        {"camera_offset": (0, 0, np.nan, 0, 0, 0)},
        {"color_intrinsics": (100, 100, 80)},
        {"color_frame_offset": 0.5},
        {"pose_time_offset": np.inf},
        {"focal_scale": 0},
        {"depth_type": "disparity"},
    ],
)
def test_open_scan_rejects_invalid_repair_option(tmp_path, options):
    with pytest.raises(InputError, match=f"{next(iter(options))}=.* must be"):
        open_scan(tmp_path, **options)


def test_validate_rejects_offset_that_leaves_no_frame(tmp_path):
    scan = open_scan(CaptureWriter().write_capture(tmp_path), color_frame_offset=7)
    with pytest.raises(InputError, match="no frame is complete"):
        scan.validate()


def test_object_list_applies_up_and_rejects_other_options(tmp_path):
    path = tmp_path / "objects.json"
    path.write_text(json.dumps([{"id": 1, "label": "box", "center": [0] * 3, "size": [1] * 3}]))
    np.testing.assert_allclose(open_scan(path, up=(0, 2, 0)).up, [0, 1, 0])
    with pytest.raises(InputError, match="Remove --pose-scale, --color-frame-offset:"):
        open_scan(path, pose_scale=100, color_frame_offset=0)
