"""Validation, convention repair and upright rotation of scans."""

import inspect
import json
import pickle
from dataclasses import asdict, replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from egoground import InputError, open_scan, scan_from_arrays
from egoground.align import align_views
from egoground.cli import main
from egoground.geometry.transforms import make_transform
from egoground.io import raw_scan
from egoground.io.options import ReadOptions
from egoground.io.parsing import file_store, images
from egoground.rgbd.scan import Scan
from egoground.rgbd.view_selection import select_views
from support.capture_writers import (
    T_YUP_ZUP,
    CaptureWriter,
    assert_matches_reference,
    render_reference_views,
    save_image,
)

T_DISTANT_ROOM = make_transform(
    Rotation.from_rotvec([2, 1, -0.5]).as_matrix(), np.array([4000, -9000, 250])
)
WRITER_VARIANTS = {
    "depth_scale": [1, 256, 4000, 5000, 6553.5],
    "invalid_depth": [65535, np.nan],
    "invert_poses": [True],
    "camera_axes": ["opengl", "ros"],
    "rotation_format": ["xyzw", "wxyz"],
    "T_world_room": [T_YUP_ZUP, T_DISTANT_ROOM],
    "rot90_count": [1, 2, 3],
    "intrinsics_format": ["4x4", "transposed"],
    "separator": [",", "\t"],
    "newline": ["\r\n\r\n"],
    "preamble": ["\ufeff", "my values\n"],
    "zero_padding": [5],
    "color_extension": ["JPG"],
}
REAL_CAPTURE_NAMES = (
    "armchair canteen desk dining-room kitchen-corner lounge office patio red-kitchen "
    "replica-office"
).split()


@pytest.fixture
def capture_directory(tmp_path):
    return CaptureWriter().write_capture(tmp_path / "salle à manger")


@pytest.fixture
def depth_reads(monkeypatch):
    """A list to which each `RawFrame.read_depth` call appends its frame."""
    frames, read_depth = [], raw_scan.RawFrame.read_depth

    def record_read(frame):
        frames.append(frame)
        return read_depth(frame)

    monkeypatch.setattr(raw_scan.RawFrame, "read_depth", record_read)
    return frames


def run_check(capsys, *arguments):
    exit_status = main(["check", *map(str, arguments), "--json"])
    assert exit_status == 0
    return json.loads(capsys.readouterr().out)


def get_reference_arrays():
    views = render_reference_views()
    poses = np.stack([view.T_world_cam for view in views])
    return [view.rgb for view in views], [view.depth_m for view in views], poses, views[0].K_color


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}


@pytest.mark.parametrize(
    ("name", "value"),
    [(name, value) for name, values in WRITER_VARIANTS.items() for value in values],
)
def test_open_scan_handles_each_storage_convention(tmp_path, name, value):
    writer = CaptureWriter(**{name: value})
    assert_matches_reference(open_scan(writer.write_capture(tmp_path)), writer.T_world_room)


@pytest.mark.parametrize("seed", range(12))
def test_open_scan_handles_combined_storage_conventions(tmp_path, seed):
    rng = np.random.default_rng(seed)
    settings = {
        name: values[rng.integers(len(values))]
        for name, values in WRITER_VARIANTS.items()
        if rng.random() < 0.7
    }
    writer = CaptureWriter(**settings)
    scan = open_scan(writer.write_capture(tmp_path))
    assert_matches_reference(scan, writer.T_world_room)
    T_room_world = align_views([frame.decode() for frame in scan.frames])
    expected = align_views(render_reference_views())
    np.testing.assert_allclose(T_room_world @ writer.T_world_room, expected, atol=0.02)


def test_validate_logs_one_warning_only_for_repair(tmp_path, capture_directory, caplog):
    caplog.set_level("WARNING", "egoground")  # an earlier `main` call enables progress messages
    assert_matches_reference(open_scan(capture_directory))
    assert not caplog.messages
    writer = CaptureWriter(depth_scale=5000, invert_poses=True)
    assert_matches_reference(open_scan(writer.write_capture(tmp_path / "other")))
    (warning,) = caplog.messages
    assert "--depth-scale 5000 --poses world-to-camera" in warning


def test_validate_is_deferred_and_runs_once(capture_directory, depth_reads):
    scan = open_scan(capture_directory)
    assert repr(scan) == f"ValidatedScan(name={str(capture_directory)!r}, frame_count=7)"
    assert len(scan) == 7
    assert not depth_reads
    scan.validate()
    assert len(depth_reads) == 7
    scan.validate()
    assert len(scan.frames) == len(depth_reads) == 7


def test_scan_frame_and_view_reprs_omit_arrays(capture_directory):
    frame = replace(open_scan(capture_directory).frames[0], T_world_cam=np.eye(4))
    assert repr(Scan("room", [frame])) == "Scan(name='room', frame_count=1)"
    assert repr(frame) == "Frame(name='0.jpg', position=(0.000, 0.000, 0.000))"
    assert repr(frame.decode()) == "View(name='0.jpg', color_size=(160, 120), depth_size=(128, 96))"


def test_entry_points_forward_every_read_option(capture_directory):
    conventions = (None, 500, 100, "world-to-camera", "ros", "wxyz", (0, 1, 0), True, True)
    repairs = ("range", 1.1, (0, 0, 1, 5, 0, 0), 0.1, "keep", (90, 90, 80, 60), 1)
    options = ReadOptions(*conventions, *repairs)
    keywords = asdict(options)
    assert list(inspect.signature(open_scan).parameters)[1:] == list(keywords)
    assert open_scan(capture_directory, **keywords).options == options
    del keywords["intrinsics"]
    assert scan_from_arrays(*get_reference_arrays(), **keywords).options == options


def test_check_accepts_flags_before_path_and_rejects_invalid_value(capture_directory, capsys):
    assert run_check(capsys, "--up", 0, 0, -1, capture_directory)["up"][2] < -0.999
    exit_status = main(["check", str(capture_directory), "--depth-scale", "0"])
    assert exit_status == 2
    assert "depth_scale=0.0 must be" in capsys.readouterr().err


@pytest.mark.parametrize("indices", [[0], [0, 6], [2, 3], range(7)])
@pytest.mark.parametrize("noise_scale", [1, 2])
def test_validate_keeps_defaults_for_few_frames_with_noisy_poses(indices, noise_scale):
    colors, depths, poses, K = get_reference_arrays()
    rng = np.random.default_rng(0)
    poses = poses @ make_transform(
        Rotation.from_rotvec(rng.normal(0, 0.015 * noise_scale, (7, 3))).as_matrix(),
        rng.normal(0, 0.025 * noise_scale, (7, 3)),
    )
    subsets = ([array[index] for index in indices] for array in (colors, depths, poses))
    scan = scan_from_arrays(*subsets, K)
    result = scan.get_validation_result()
    assert result.estimate.conventions == scan.raw_scan.format_defaults
    assert result.rotated_frame_count == 0


def test_scan_from_arrays_copies_repairs_and_rejects_inputs():
    colors, depths, poses, K = get_reference_arrays()
    depths = np.stack(depths) * 1000
    scan = scan_from_arrays(colors, depths, np.linalg.inv(poses), K)
    depths[:] = 0
    assert_matches_reference(scan)
    with pytest.raises(InputError, match="7 colors but 6 camera_poses"):
        scan_from_arrays(colors, depths, poses[1:], K)
    with pytest.raises(InputError, match="no valid depth"):
        select_views(scan_from_arrays(colors, depths, poses, K), 4)


def test_validate_repairs_poses_in_millimeters():
    colors, depths, poses, K = get_reference_arrays()
    poses[:, :3, 3] *= 1000
    assert_matches_reference(scan_from_arrays(colors, depths, poses, K))


def test_validate_rejects_shuffled_poses_unless_trusted():
    colors, depths, poses, K = get_reference_arrays()
    shuffled_poses = poses[[3, 6, 0, 5, 1, 4, 2]]
    scan = scan_from_arrays(colors, depths, shuffled_poses, K)
    with pytest.raises(InputError, match="--"):
        scan.validate()
    with pytest.raises(InputError, match="--"):
        len(scan.frames)
    assert len(scan_from_arrays(colors, depths, shuffled_poses, K, trust=True).frames) == 7


def test_validate_rejects_nonstandard_depth_scale_unless_overridden(tmp_path):
    directory = CaptureWriter(depth_scale=2000).write_capture(tmp_path)
    with pytest.raises(InputError, match="--depth-scale"):
        open_scan(directory).validate()
    assert_matches_reference(open_scan(directory, depth_scale=2000))


def test_open_scan_applies_keep_sideways_and_up(tmp_path):
    directory = CaptureWriter(rot90_count=1).write_capture(tmp_path)
    views = select_views(open_scan(directory, keep_sideways=True), 7)
    assert views[0].rgb.shape == (160, 120, 3)
    assert align_views(views)[2, 2] > 0.999
    assert open_scan(directory, up=(0.1, 0, -1)).get_validation_result().up_world[2] < -0.999


def test_check_counts_skipped_frames_without_modifying_capture(capture_directory, capsys):
    (capture_directory / "depth/2.png").unlink()
    for path in (capture_directory / "rgb/4.jpg", capture_directory / "depth/6.png"):
        path.write_bytes(path.read_bytes()[:1500])
    lines = (capture_directory / "poses.txt").read_text().splitlines()
    (capture_directory / "poses.txt").write_text("\n".join([*lines[:6], "-inf " * 16]))
    modification_times = get_modification_times(capture_directory)
    report = run_check(capsys, capture_directory)
    assert report["frames"] == 3
    assert report["skipped"] == {"missing image": 1, "lost pose": 1, "damaged image": 2}
    assert get_modification_times(capture_directory) == modification_times


@pytest.mark.parametrize(
    ("name", "edit_text", "message"),
    [
        ("poses.txt", lambda text: text.split("\n", 1)[1], "poses.txt has 6 poses for 7 frames"),
        ("poses.txt", lambda text: ("nan " * 16 + "\n") * 7, "no frame has a usable pose"),
        ("intrinsic.txt", lambda text: "1 2 3", "intrinsic.txt is not a camera matrix"),
    ],
)
def test_check_reports_cause_for_invalid_file(capture_directory, capsys, name, edit_text, message):
    path = capture_directory / name
    path.write_text(edit_text(path.read_text()))
    exit_status = main(["check", str(capture_directory)])
    assert exit_status == 2
    assert message in capsys.readouterr().err


def test_open_scan_rejects_8_bit_depth(capture_directory):
    for path in capture_directory.glob("depth/*.png"):
        save_image(path, np.full((96, 128), 90, np.uint8))
    with pytest.raises(InputError, match=r"0\.png is an 8-bit"):
        open_scan(capture_directory)


@pytest.mark.parametrize(
    ("module", "limit_name"),
    [
        (raw_scan, "MAX_FRAMES"),
        (images, "MAX_PIXELS"),
        (file_store, "MAX_FILES"),
        (file_store, "MAX_FILE_BYTES"),
    ],
)
def test_open_scan_enforces_size_limits(capture_directory, monkeypatch, module, limit_name):
    monkeypatch.setattr(module, limit_name, 5)
    with pytest.raises(InputError, match=r"over 5|more than 5|limit of"):
        open_scan(capture_directory)


def test_fingerprint_depends_on_content_and_decodes_nothing(capture_directory, monkeypatch):
    for image_class in (images.ArrayImage, images.ColorImage):
        monkeypatch.setattr(image_class, "load_pixels", lambda _: pytest.fail("decoded an image"))
    fingerprint = open_scan(capture_directory).compute_fingerprint()
    assert open_scan(capture_directory).compute_fingerprint() == fingerprint
    for options in ({"trust": True}, {"depth_type": "range"}, {"color_frame_offset": 0}):
        assert open_scan(capture_directory, **options).compute_fingerprint() != fingerprint
    save_image(capture_directory / "depth/4.png", np.ones((96, 128), np.uint16))
    assert open_scan(capture_directory).compute_fingerprint() != fingerprint


def test_rotated_frame_is_picklable(tmp_path):
    frame = open_scan(CaptureWriter(rot90_count=1).write_capture(tmp_path)).frames[0]
    restored_frame = pickle.loads(pickle.dumps(frame))
    np.testing.assert_array_equal(restored_frame.decode().rgb, frame.decode().rgb)


def test_select_views_read_count_is_independent_of_scan_length(capture_directory, depth_reads):
    read_counts = []
    for frame_count in (100, 3000):
        scan = open_scan(capture_directory)
        raw_frames = [
            replace(scan.raw_scan.raw_frames[7 * index // frame_count], name=str(index))
            for index in range(frame_count)
        ]
        scan.raw_scan = replace(scan.raw_scan, raw_frames=raw_frames)
        depth_reads.clear()
        views = select_views(scan, 16)
        assert len(views) >= 4
        read_counts.append(len(set(depth_reads)))
    assert read_counts[1] <= read_counts[0] + 5 <= 24 + 2.5 * 16 + 5


@pytest.mark.parametrize("seed", range(4))
def test_align_views_is_equivariant_to_rigid_transform(seed):
    rng = np.random.default_rng(seed)
    T_world_true = make_transform(Rotation.random(rng=rng).as_matrix(), rng.normal(0, 1000, 3))
    views = [view.transform(T_world_true) for view in render_reference_views()]
    T_room_true = align_views(views) @ T_world_true
    np.testing.assert_allclose(T_room_true[2], [0, 0, 1, 0], atol=0.02)
    assert np.abs(T_room_true[0, :2]).max() > 0.999


@pytest.mark.parametrize("name", REAL_CAPTURE_NAMES)
def test_check_reads_real_capture_without_repair(reference_data_directory, capsys, name):
    expected = json.loads((reference_data_directory / f"truth/{name}.json").read_text())
    path, flags = reference_data_directory / "captures" / name, []
    if name == "dining-room":
        with pytest.raises(InputError, match="--intrinsics"):
            open_scan(path)
        flags = ["--intrinsics", 518, 519, 325.5, 253.5]
    report = run_check(capsys, path, *flags)
    assert (report["frames"], report["repaired"]) == (expected["frames"], [])
    assert np.dot(report["up"], expected["up"]) > np.cos(np.radians(5))
