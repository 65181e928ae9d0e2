"""Calibration files as their tools write them, and their discovery in a frame directory."""

import numpy as np
import pytest

from egoground import InputError
from egoground.io.formats.frame_directory.intrinsics_lookup import find_intrinsics
from egoground.io.options import ReadOptions
from egoground.io.parsing.calibration_files import read_calibration
from egoground.io.parsing.file_store import FileEntry, FileStore

EXPECTED_K = [[600.5, 0, 320], [0, 610, 240], [0, 0, 1]]
MATRIX = "[600.5, 0., 320, 0., 6.1e+02, 240, 0., 0., 1.]"
NAMED = "fx: 600.5\nfy: 610\ncx: 320\ncy: 240\n"
OPENCV_YAML = (
    f"%YAML:1.0\n---\ncamera_matrix: !!opencv-matrix\n  rows: 3\n  dt: d\n  data: {MATRIX}\n"
)
ROS_2_LIST = "k:\n- 600.5\n- 0\n- 320\n- 0\n- 610\n- 240\n- 0\n- 0\n- 1\n"
MOUNT = "local_transform:\n  data: [0, 0, 1, 0.5, -1, 0, 0, 0, 0, -1, 0, 0.25]\n"


def read_text_calibration(directory, name, text, camera="color"):
    (directory / name).write_text(text, encoding="utf-8")
    return read_calibration(FileEntry(directory, name), camera)


def find_lookup(directory, texts, options=None, frame_files=()):
    for name, text in texts.items():
        (directory / name).write_text(text)
    entries = {key: FileEntry(directory, name) for key, name in enumerate(frame_files)}
    roles = {"color": dict.fromkeys([0, 1]), "intrinsics": entries}
    files = FileStore.from_path(directory)
    return find_intrinsics(files, roles, options or ReadOptions(), (640, 480))[0]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("K.txt", "600.5 610 320 240"),
        ("K.txt", "640 480 600.5 610 320 240"),
        ("K.txt", "600.5 610 320 240 640 480"),
        ("K.txt", "Intrinsics: camera 2\n600,5\t0\t320\n0\t610\t240\n0\t0\t1"),
        ("K.txt", "K = [600.5 0 320; 0 610 240; 0 0 1];"),
        ("K.txt", "Camera matrix:\n[[600.5 0. 320.]\n [0. 610. 240.]\n [0. 0. 1.]]\nRMS 0.3"),
        ("K.txt", "fx=600.5 fy=610 cx=320 cy=240"),
        ("K.txt", "fx 600.5 fy 610 cx 320 cy 240 ; in pixels"),
        ("K.csv", "Width,640\nHeight,480\n600.5,0,320\n0,610,240\n0,0,1"),
        ("K.json", '{"K": [600.5, 610, 320, 240], "k1": null}'),
        ("K.txt", "fx=600,5, fy=610, cx=320 px, cy=240"),
        ("K.txt", "[depth]\nfx = 1\n[color]\n" + NAMED),
        ("K.txt", "depth: fx=1 fy=1 cx=1 cy=1\ncolor: fx=600.5 fy=610 cx=320 cy=240"),
        ("K.txt", "fx_depth = 1\nfx_color = 600.5\nfy_color = 610\nmx_color = 320\nmy_color = 240"),
        ("K.txt", "height: 480\nwidth: 640\n" + ROS_2_LIST + "roi:\n  height: 0\n  width: 0\n---"),
        ("K.csv", "name;value\nfx;600,5\nfy;610\ncx;320\ncy;240"),
        ("K.csv", "Calibration 2024\ncy,cx,fy,fx [px],width,height\n240,320,610,600.5,640,480"),
        ("K.csv", "camera,fx,fy,cx,cy\ndepth,500,500,300,200\ncolor,600.5,610,320,240"),
        ("K.json", '{"width": 640, "height": 480, "fx": 600.5, "fy": 610, "ppx": 320, "ppy": 240}'),
        ("K.json", '{"model": "D435", "intrinsic_matrix": [600.5, 0, 0, 0, 610, 0, 320, 240, 1]}'),
        ("K.yaml", OPENCV_YAML + "distortion_coefficients: {rows: 1, cols: 0, data: []}"),
        ("K.yaml", ROS_2_LIST + "roi:\n  x_offset: 0\n  y_offset: 0\n---\n" + ROS_2_LIST),
        ("K.yaml", "%YAML:1.0\nCamera.fx:600,5\nCamera.fy: 610\nCamera.cx: 320\nCamera.cy: 240"),
        ("K.yaml", "base: &base {fx: 1, fy: 610, cx: 320, cy: 240}\nrgb: {<<: *base, fx: 600.5}"),
    ],
)
def test_read_calibration_parses_each_file_format(tmp_path, name, text):
    calibration = read_text_calibration(tmp_path, name, text)
    np.testing.assert_array_equal(calibration.K, EXPECTED_K)
    assert calibration.distortion is None
    assert calibration.size in (None, (640, 480))


@pytest.mark.parametrize(
    ("name", "text", "is_fisheye"),
    [
        (
            "K.yaml",
            OPENCV_YAML + "dist_coeffs: !!opencv-matrix\n  data: [.1, -.2, .01, .02]",
            False,
        ),
        ("K.yaml", f"K: {MATRIX}\nD: [0.1, -0.2, 0.01, 0.02]\ndistortion_model: equidistant", True),
        ("K.yaml", NAMED + "p2: 0.02\np1: 0.01\nk2: -0.2\nk1: 0.1", False),
        ("K.yaml", NAMED + "type: KannalaBrandt8\nk1: 0.1\nk2: -0.2\nk3: 0.01\nk4: 0.02", True),
        (
            "K.txt",
            NAMED + "model: distortion.brown_conrady\ncoeffs: [0.1, -0.2, 0.01, 0.02]",
            False,
        ),
        ("K.txt", f"distortion = 0.1 -0.2 0.01 0.02\nK = {MATRIX}", False),
        ("K.csv", "fx,fy,cx,cy,k1,k2,p1,p2\n600.5,610,320,240,0.1,-0.2,0.01,0.02", False),
        (
            "K.json",
            '{"K": [600, 610, 320, 240], "model": 5, "coeffs": [0.1, -0.2, 0.01, 0.02]}',
            True,
        ),
    ],
)
def test_read_calibration_keeps_declared_distortion(tmp_path, name, text, is_fisheye):
    distortion = read_text_calibration(tmp_path, name, text).distortion
    assert distortion.coefficients[:4] == (0.1, -0.2, 0.01, 0.02)
    assert distortion.is_fisheye == is_fisheye


NESTED_ALIASES = "a0: &a0 [1]\n" + "".join(
    f"a{level + 1}: &a{level + 1} [{f'*a{level},' * 30}]\n" for level in range(9)
)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("K.yaml", "camera_model: omni\nintrinsics: [1, 600, 610, 320, 240]", "lens model 'omni'"),
        ("K.yaml", NAMED + "distortion: {alpha: 0.3}", "distortion.alpha"),
        ("K.yaml", f"left: {{K: {MATRIX}}}\nright: {{K: [9, 9, 1, 1]}}", "left.K and right.K"),
        ("K.yaml", NAMED + "roi: {x_offset: 16, y_offset: 0}", "region of interest"),
        ("K.yaml", "fx: [1", "not valid YAML"),
        ("K.yaml", NESTED_ALIASES, "nested aliases"),
        ("K.json", '{"fx": 600, "fx": 500, "cx": 320, "cy": 240}', "'fx' is repeated"),
        ("K.txt", "f600 0 320\n0 610 240\n0 0 1", "line 1.*'f600'"),
        ("K.txt", "fx=600 fy=610 cx=320", "cx and cy"),
        ("K.txt", "fx=600 fy=about cx=320 cy=240", "fy is 'about'"),
        ("K.txt", "fx=600\nfy=\ncx=320\ncy=240", "fy is"),
        ("K.txt", "fx=1,170 fy=1,170 cx=648 cy=484", "thousands"),
        ("K.csv", "fx,fy,cx,cy\n600,5,610,5,320,240", "4 column names for 6 columns"),
        ("K.csv", "fx,fy,cx,cy\n600,,320,240", "fy is 'nan'"),
    ],
    ids=lambda value: value[:30],
)
def test_read_calibration_names_cause_of_rejection(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        read_text_calibration(tmp_path, name, text)


@pytest.mark.parametrize("intrinsics", [None, (500, 500, 320, 240)])
def test_per_frame_calibrations_keep_their_mount(tmp_path, intrinsics):
    texts = {"0.yaml": OPENCV_YAML + MOUNT, "1.yaml": OPENCV_YAML + MOUNT.replace("0.5", "0.75")}
    lookup = find_lookup(tmp_path, texts, ReadOptions(intrinsics=intrinsics), texts)
    assert [lookup(key)[0].T_body_cam[0, 3] for key in (0, 1)] == [0.5, 0.75]
    assert lookup(0)[0].K[0, 0] == (500 if intrinsics else 600.5)


@pytest.mark.parametrize(
    "texts", [{"distortion.txt": "0.1 0 0 0 0"}, {"camera_info.yaml": NAMED + "k1: 0.1"}]
)
def test_distortion_beside_matrix_file_is_used(tmp_path, texts):
    color, _ = find_lookup(tmp_path, {"intrinsic.txt": MATRIX} | texts)(0)
    assert color.distortion.coefficients[0] == 0.1


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ({"calibration.yaml": "fx: 600\ncx: 320"}, r"calibration\.yaml.*cx and cy"),
        ({"K.txt": MATRIX, "calib.yaml": NAMED + "distortion_model: fov"}, "lens model 'fov'"),
        (
            {"calib.yaml": f"depth: {{K: {MATRIX}}}\ndepth_to_color: {{t: [0.015, 0, 0]}}"},
            "depth_to_color.t",
        ),
        ({"cam_left.txt": MATRIX, "cam_right.txt": "500 500 320 240"}, "different intrinsics"),
    ],
)
def test_find_intrinsics_names_unusable_file(tmp_path, texts, message):
    with pytest.raises(InputError, match=message):
        find_lookup(tmp_path, texts)


def test_declared_size_with_another_aspect_ratio_is_rejected(tmp_path):
    calibration = read_text_calibration(tmp_path, "K.yaml", NAMED + "width: 640\nheight: 480")
    assert calibration.resize_to_image((320, 240))[1, 1] == 305
    with pytest.raises(InputError, match="640x480 images, but the images are 848x480"):
        calibration.resize_to_image((848, 480))


def test_rtabmap_sample_has_intrinsics_and_mount(reference_data_directory):
    entry = FileEntry(reference_data_directory / "samples/rtabmap", "calib/17.yaml")
    calibration = read_calibration(entry)
    assert (calibration.K[0, 0], calibration.size) == (525, (640, 480))
    assert calibration.T_body_cam[0, 2] > 0.99  # The optical axis is the base's x axis.
