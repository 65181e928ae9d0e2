"""What a capture declares (orientation, lens, extrinsics, masks) is applied or rejected."""

import json
import pickle
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import map_coordinates
from scipy.spatial.transform import Rotation

from egoground import InputError, open_scan
from egoground.geometry.transforms import make_transform
from egoground.io.open_scan import read_raw_scan
from support.capture_writers import (
    T_OPENCV_ROS,
    CaptureWriter,
    assert_matches_reference,
    get_depth_mm,
    render_reference_views,
    render_views,
    save_image,
)
from support.format_writers import write_nerfstudio, write_rows, write_sens

STORE_BY_EXIF_TAG = {
    2: np.fliplr,
    3: lambda rgb: np.rot90(rgb, 2),
    5: lambda rgb: rgb.transpose(1, 0, 2),
    6: np.rot90,
    8: lambda rgb: np.rot90(rgb, -1),
}
"""The stored pixels for which each orientation tag displays `rgb`."""
T_COLOR_DEPTH = make_transform(
    Rotation.from_euler("y", 2, degrees=True).as_matrix(), np.array([0.06, 0.01, 0.02])
)


@pytest.fixture
def capture_directory(tmp_path):
    return CaptureWriter().write_capture(tmp_path)


def rewrite_colors(directory, edit_pixels, exif_tag=1):
    exif = Image.Exif()
    exif[274] = exif_tag
    for index, view in enumerate(render_reference_views()):
        image = Image.fromarray(edit_pixels(view.rgb))
        image.save(directory / f"rgb/{2 * index}.jpg", quality=95, exif=exif)


def write_transforms(directory, views=None, **keys):
    path = write_nerfstudio(directory, views or render_reference_views())
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))
    return path


def compute_depth_outlier_fraction(view, expected):
    is_valid = view.depth_m > 0
    assert is_valid.mean() > 0.85
    return np.mean(np.abs(view.depth_m / expected.depth_m - 1)[is_valid] > 0.02)


@pytest.mark.parametrize("tag", STORE_BY_EXIF_TAG)
def test_exif_orientation_is_applied_if_depth_is_oriented(capture_directory, tag):
    rewrite_colors(capture_directory, STORE_BY_EXIF_TAG[tag], tag)
    assert_matches_reference(open_scan(capture_directory))


@pytest.mark.parametrize("tag", [3, 6])
def test_exif_orientation_is_ignored_if_depth_matches_stored_pixels(capture_directory, tag):
    rewrite_colors(capture_directory, np.copy, tag)
    assert_matches_reference(open_scan(capture_directory))


@pytest.mark.parametrize(
    ("edit_pixels", "tag", "message"),
    [
        (np.zeros_like, 3, "EXIF orientation tag"),
        (np.rot90, 1, "120x160 and the depth images are 128x96.*rotated"),
        (lambda rgb: rgb[15:-15], 1, "160x90 and the depth images are 128x96.*aspect ratios"),
    ],
)
def test_color_that_contradicts_depth_is_rejected(capture_directory, edit_pixels, tag, message):
    rewrite_colors(capture_directory, edit_pixels, tag)
    with pytest.raises(InputError, match=message):
        open_scan(capture_directory)


def test_color_intrinsics_permit_another_aspect_ratio(capture_directory):
    rewrite_colors(capture_directory, lambda rgb: rgb[15:-15])
    expected = render_reference_views()[0]
    intrinsics = expected.K_color[[0, 1, 0, 1], [0, 1, 2, 2]] - [0, 0, 0, 15]
    write_rows(capture_directory / "intrinsic.txt", *expected.K_depth)
    frame = open_scan(capture_directory, color_intrinsics=intrinsics.tolist()).frames[0]
    np.testing.assert_allclose(frame.K_color[[0, 1, 0, 1], [0, 1, 2, 2]], intrinsics)
    np.testing.assert_allclose(frame.K_depth, expected.K_depth)


def distort_points(x, y, lens):
    """Project normalized coordinates by the formulas in OpenCV's documentation."""
    k1, k2, k3, k4, k5, k6, p1, p2 = (lens.get(key, 0) for key in "k1 k2 k3 k4 k5 k6 p1 p2".split())
    r2 = x**2 + y**2 + 1e-12
    if lens["camera_model"] == "OPENCV_FISHEYE":
        theta = np.arctan(np.sqrt(r2))
        return np.array([x, y]) * theta * np.polyval([k4, k3, k2, k1, 1], theta**2) / np.sqrt(r2)
    radial = np.polyval([k3, k2, k1, 1], r2) / np.polyval([k6, k5, k4, 1], r2)
    tangential = [2 * p1 * x * y + p2 * (r2 + 2 * x**2), p1 * (r2 + 2 * y**2) + 2 * p2 * x * y]
    return np.array([x, y]) * radial + tangential


def distort_image(image, K, lens, order):
    focal_lengths, center = K.diagonal()[:2, None, None], K[:2, 2, None, None]
    distorted = (np.indices(image.shape[:2])[::-1] - center) / focal_lengths
    points = distorted.copy()
    for _ in range(15):
        points += distorted - distort_points(*points, lens)
    coordinates = (points * focal_lengths + center)[::-1]
    channels = np.atleast_3d(image).transpose(2, 0, 1)
    resampled = [map_coordinates(c, coordinates, order=order, mode="nearest") for c in channels]
    return np.stack(resampled, axis=-1).squeeze()


@pytest.mark.parametrize(
    "lens",
    [
        {"camera_model": "OPENCV", "k1": -0.25, "k2": 0.08, "p1": 0.02, "p2": -0.01},
        {"camera_model": "FULL_OPENCV", "k1": 0.1, "k3": 0.02, "k4": 0.35, "k5": 0.05},
        {"camera_model": "OPENCV_FISHEYE", "k1": 0.06, "k2": -0.02},
        {"camera_model": "OPENCV_FISHEYE"},
    ],
)
def test_declared_lens_is_undistorted(tmp_path, lens):
    expected = render_reference_views()[0]
    distorted_view = replace(
        expected,
        rgb=distort_image(expected.rgb, expected.K_color, lens, order=1),
        depth_m=distort_image(expected.depth_m, expected.K_depth, lens, order=0),
    )
    assert compute_depth_outlier_fraction(distorted_view, expected) > 0.1
    [frame] = read_raw_scan(write_transforms(tmp_path, [distorted_view], **lens)).build_frames()
    view = pickle.loads(pickle.dumps(frame)).decode()
    np.testing.assert_allclose(view.K_depth, expected.K_depth)
    assert compute_depth_outlier_fraction(view, expected) < 0.03
    color_errors = [np.abs(v.rgb.astype(int) - expected.rgb).mean() for v in (view, distorted_view)]
    assert color_errors[0] < 0.7 * color_errors[1]
    path = write_transforms(tmp_path, [distorted_view], **lens | {"k1": 0.01})
    assert (
        read_raw_scan(path).build_frames()[0].compute_fingerprint() != frame.compute_fingerprint()
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"camera_model": "EQUIRECTANGULAR"}, "EQUIRECTANGULAR"),
        ({"camera_model": "FISHEYE624"}, "FISHEYE624"),
        ({"latlong": True}, "latlong"),
        ({"distortion_params": [0.1, 0, 0, 0.1, 0, 0]}, "k4"),
        ({"applied_transform": (2 * np.eye(4)[:3]).tolist()}, "applied_transform"),
    ],
)
def test_unsupported_nerfstudio_key_is_rejected_by_name(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        open_scan(write_transforms(tmp_path, **keys))


def test_applied_transform_and_scale_are_undone(tmp_path):
    T_saved_world = np.array([[1.0, 0, 0, 0.5], [0, 0, 1, 0], [0, -1, 0, 2], [0, 0, 0, 1]])
    views = [view.transform(T_saved_world) for view in render_reference_views()]
    for view in views:
        view.T_world_cam[:3, 3] *= 0.5
    keys = {"applied_transform": T_saved_world[:3].tolist(), "applied_scale": 0.5}
    assert_matches_reference(open_scan(write_transforms(tmp_path, views, **keys)))


def test_nerfstudio_mask_invalidates_depth(tmp_path):
    path = write_transforms(tmp_path, render_reference_views()[:1])
    path.write_text(path.read_text().replace('"file_path"', '"mask_path": "m.png", "file_path"'))
    save_image(tmp_path / "m.png", np.tile(np.repeat(np.uint8([0, 255]), 80), (120, 1)))
    depth_m = read_raw_scan(path).build_frames()[0].decode().depth_m
    assert not depth_m[:, :64].any() and depth_m[:, 64:].all()


@pytest.mark.parametrize("directory_name", ["confidence", "depth_confidence"])
def test_confidence_map_is_resized_to_depth(capture_directory, directory_name):
    confidence = np.full((24, 32), 2, np.uint8)
    confidence[5:10, 8:12] = 0
    save_image(capture_directory / directory_name / "0.png", confidence)
    depth_m = read_raw_scan(capture_directory).build_frames()[0].decode().depth_m
    assert not depth_m[20:40, 32:48].any()
    assert np.count_nonzero(depth_m[3:] == 0) == 20 * 16
    save_image(capture_directory / directory_name / "0.png", confidence.T)
    with pytest.raises(InputError, match=r"confidence map .* \(32, 24\)"):
        open_scan(capture_directory).validate()


@cache
def render_unregistered_views():
    """Return views with the color camera's image, and the depth camera's image and pose."""
    views = render_reference_views()[:2]
    depth_views = render_views([view.T_world_cam @ T_COLOR_DEPTH for view in views])
    return [replace(other, rgb=view.rgb) for view, other in zip(views, depth_views, strict=True)]


def write_scannet_export(directory, views, T_color_depth):
    for index, view in enumerate(views):
        save_image(directory / f"color/{index}.jpg", view.rgb)
        save_image(directory / f"depth/{index}.png", get_depth_mm(view))
        write_rows(directory / f"pose/{index}.txt", *view.T_world_cam)
    write_rows(directory / "intrinsic/intrinsic_color.txt", *view.K_color)
    write_rows(directory / "intrinsic/intrinsic_depth.txt", *view.K_depth)
    write_rows(directory / "intrinsic/extrinsic_color.txt", *np.eye(4))
    write_rows(directory / "intrinsic/extrinsic_depth.txt", *T_color_depth)


@pytest.mark.parametrize("writer", [write_sens, write_scannet_export])
def test_depth_to_color_extrinsic_registers_depth(tmp_path, writer):
    directory, views = tmp_path / "room", render_unregistered_views()
    directory.mkdir()
    writer(directory, views, T_COLOR_DEPTH)
    frames = pickle.loads(pickle.dumps(read_raw_scan(directory).build_frames()))
    for frame, expected in zip(frames, render_reference_views()[:2], strict=True):
        np.testing.assert_allclose(frame.T_world_cam, expected.T_world_cam, atol=1e-5)
        assert compute_depth_outlier_fraction(frame.decode(), expected) < 0.03
    assert compute_depth_outlier_fraction(views[1], expected) > 0.1
    writer(directory, views, 2 * T_COLOR_DEPTH)
    with pytest.raises(InputError, match="extrinsics must be rigid"):
        open_scan(directory)


def test_per_frame_depth_intrinsics_are_used_for_depth(capture_directory):
    for index, view in enumerate(render_reference_views()):
        write_rows(capture_directory / f"intrinsic_color/{2 * index}.txt", *view.K_color)
        K_depth = view.K_depth @ np.diag([1.2, 1.2, 1])
        write_rows(capture_directory / f"intrinsic_depth/{2 * index}.txt", *K_depth)
    frame = read_raw_scan(capture_directory).raw_frames[-1]
    np.testing.assert_allclose([frame.K_color, frame.K_depth], [view.K_color, K_depth])


def test_corrupt_exif_block_is_ignored(capture_directory):
    image = Image.fromarray(render_reference_views()[0].rgb)
    image.save(capture_directory / "rgb/0.jpg", quality=95, exif=b"Exif\0\0MM\0*\0")
    assert_matches_reference(open_scan(capture_directory))


def format_opencv_matrix(name, matrix):
    rows, columns = matrix.shape
    return f"{name}:\n   rows: {rows}\n   cols: {columns}\n   data: {matrix.ravel().tolist()}"


@pytest.mark.parametrize("pose_file_name", ["map_poses.txt", "map_camera_poses.txt"])
def test_rtabmap_export_applies_local_transform_to_base_poses(tmp_path, pose_file_name):
    pose_rows = []
    for index, view in enumerate(render_reference_views(), 1):
        T_base_cam = np.linalg.inv(T_OPENCV_ROS) @ T_COLOR_DEPTH
        T_base_cam[:3, 3] = 0.1, 0.02 * index, 0.4
        save_image(tmp_path / f"map_rgb/{index}.jpg", view.rgb)
        save_image(tmp_path / f"map_depth/{index}.png", get_depth_mm(view))
        write_rows(
            tmp_path / f"map_calib/{index}.yaml",
            ["%YAML:1.0\n---\nimage_width: 160\nimage_height: 120"],
            [format_opencv_matrix("camera_matrix", view.K_color)],
            [format_opencv_matrix("local_transform", T_base_cam[:3])],
        )
        T_cam_body = np.eye(4) if "camera" in pose_file_name else np.linalg.inv(T_base_cam)
        pose_rows.append((view.T_world_cam @ T_cam_body)[:3].ravel())
    write_rows(tmp_path / pose_file_name, *pose_rows)
    scan = open_scan(tmp_path)
    assert_matches_reference(scan)
    assert scan.get_validation_result().estimate.conventions == scan.raw_scan.format_defaults
    shutil.copy(tmp_path / "map_calib/1.yaml", tmp_path / "map_calib/1_1.yaml")
    for path in tmp_path.glob("map_calib/?.yaml"):
        path.rename(path.with_stem(f"{path.stem}_0"))
    with pytest.raises(InputError, match="multi-camera"):
        open_scan(tmp_path)


def test_frame_directory_undistorts_with_calibration_file(tmp_path):
    lens = {"camera_model": "OPENCV", "k1": -0.25, "k2": 0.08, "p1": 0.02}
    expected = render_reference_views()[0]
    depth_m = distort_image(expected.depth_m, expected.K_depth, lens, order=0)
    save_image(tmp_path / "rgb/0.jpg", distort_image(expected.rgb, expected.K_color, lens, order=1))
    save_image(tmp_path / "depth/0.png", get_depth_mm(replace(expected, depth_m=depth_m)))
    write_rows(tmp_path / "pose/0.txt", *expected.T_world_cam)
    write_rows(
        tmp_path / "camera_info.yaml",
        ["distortion_model: plumb_bob\nd: [-0.25, 0.08, 0.02, 0, 0]"],
        [f"k: {expected.K_color.ravel().tolist()}"],
    )
    [frame] = read_raw_scan(tmp_path).build_frames()
    assert compute_depth_outlier_fraction(frame.decode(), expected) < 0.03
