"""Each reader is tested on the reference views, written as its format's documentation specifies."""

import json
import pickle
import zipfile

import av
import numpy as np
import pytest

from egoground import InputError, open_scan
from egoground.io.open_scan import read_raw_scan
from egoground.io.parsing import file_store
from support.capture_writers import (
    T_YUP_ZUP,
    CaptureWriter,
    assert_matches_reference,
    render_reference_views,
    save_image,
)
from support.format_writers import (
    create_capture,
    write_3rscan,
    write_arkitscenes,
    write_embodiedscan_demo,
    write_nerfstudio,
    write_polycam,
    write_r3d,
    write_record3d_export,
    write_rows,
    write_scanner_app,
    write_sens,
    write_stray_scanner,
    write_tum,
    zip_directory,
)

WRITERS_WITHOUT_CONFIDENCE = [
    write_sens,
    write_3rscan,
    write_embodiedscan_demo,
    write_tum,
    write_nerfstudio,
    write_record3d_export,
]
WRITERS_WITH_CONFIDENCE = [
    write_arkitscenes,
    write_r3d,
    write_stray_scanner,
    write_polycam,
    write_scanner_app,
]


@pytest.mark.parametrize("writer", WRITERS_WITHOUT_CONFIDENCE + WRITERS_WITH_CONFIDENCE)
def test_open_scan_reads_each_format_without_repair(tmp_path, writer):
    scan = open_scan(create_capture(writer, tmp_path))
    assert_matches_reference(scan, T_YUP_ZUP)
    assert scan.get_validation_result().estimate.conventions == scan.raw_scan.format_defaults
    assert len({frame.compute_fingerprint() for frame in scan.frames}) == 7
    for frame in pickle.loads(pickle.dumps(scan.raw_scan.build_frames()))[::-2]:
        assert (frame.decode().depth_m[0, 0] == 0) == (writer in WRITERS_WITH_CONFIDENCE)


def test_read_sens_keeps_complete_frames_of_truncated_stream(tmp_path):
    path = create_capture(write_sens, tmp_path) / "scene.sens"
    path.write_bytes(path.read_bytes()[:-100])
    names = [frame.name for frame in read_raw_scan(path).build_frames()]
    assert names == [f"{index:05d}" for index in range(6)]


@pytest.mark.parametrize(
    ("writer", "name"),
    [(write_record3d_export, "depth/3.exr"), (write_scanner_app, "depth_00003.png")],
)
def test_decode_raises_os_error_for_truncated_depth(tmp_path, writer, name):
    directory = create_capture(writer, tmp_path)
    (directory / name).write_bytes((directory / name).read_bytes()[:900])
    with pytest.raises(OSError):
        open_scan(directory).frames[3].decode()


def test_open_scan_rejects_oversized_or_truncated_archive(tmp_path, monkeypatch):
    path = create_capture(write_r3d, tmp_path)
    monkeypatch.setattr(file_store, "MAX_ARCHIVE_BYTES", 1000)
    with pytest.raises(InputError, match="GB uncompressed"):
        open_scan(path)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(InputError, match="not a valid zip"):
        open_scan(path)


def test_open_scan_rejects_directory_of_several_captures(tmp_path):
    for name in ("office", "living room"):
        CaptureWriter().write_capture(tmp_path / name)
    with pytest.raises(InputError, match="several captures"):
        open_scan(tmp_path)


def rewrite_video(path, views, frame_pts):
    """Write `views` at `frame_pts`, in 60ths of a second. The edit list hides negative ones."""
    with av.open(path, "w", container_options={"avoid_negative_ts": "disabled"}) as container:
        options = {"crf": "8", "g": "3", "bf": "0"}
        stream = container.add_stream("libx264", 60, options, width=160, height=120)
        for view, pts in zip(views, frame_pts, strict=True):
            frame = av.VideoFrame.from_ndarray(view.rgb, "rgb24")
            frame.pts = pts
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


@pytest.mark.filterwarnings("error::DeprecationWarning")
def test_zipped_stray_recording_is_inflated_once_and_keeps_first_frame(tmp_path, monkeypatch):
    directory = create_capture(write_stray_scanner, tmp_path)
    rewrite_video(directory / "rgb.mp4", render_reference_views(), range(-1, 6))
    path, opened_names = zip_directory(directory, "room.zip"), []
    open_member = zipfile.ZipFile.open

    def record_open(archive, name, *arguments):
        opened_names.append(name)
        return open_member(archive, name, *arguments)

    monkeypatch.setattr(zipfile.ZipFile, "open", record_open)
    monkeypatch.setattr(zipfile.ZipExtFile, "seek", guard_video_seek(zipfile.ZipExtFile.seek))
    scan = open_scan(path)
    assert_matches_reference(scan, T_YUP_ZUP)
    assert scan.compute_fingerprint() == open_scan(directory).compute_fingerprint()
    assert opened_names.count("rgb.mp4") == 1


def guard_video_seek(seek):
    def seek_unless_video(member, *arguments):
        assert member.name != "rgb.mp4"
        return seek(member, *arguments)

    return seek_unless_video


def test_stray_frame_dropped_from_video_does_not_shift_later_frames(tmp_path):
    directory, views = create_capture(write_stray_scanner, tmp_path), render_reference_views()
    numbers = [0, 1, 3, 4, 5, 6]
    rewrite_video(directory / "rgb.mp4", [views[number] for number in numbers], numbers)
    for frame, number in zip(read_raw_scan(directory).build_frames(), numbers, strict=True):
        assert int(frame.name) == number
        assert np.abs(frame.decode().rgb.astype(int) - views[number].rgb).mean() < 6


def test_stray_distortion_tables_are_rejected(tmp_path):
    directory = create_capture(write_stray_scanner, tmp_path)
    write_rows(directory / "distortion/000000.bin", [0])
    with pytest.raises(InputError, match="distortion lookup tables"):
        open_scan(directory)


@pytest.fixture
def keyframes_directory(tmp_path):
    """A Polycam export whose `cameras/` have wrong poses, and that has no `images/`."""
    create_capture(write_polycam, tmp_path)
    return tmp_path / "room/keyframes"


def test_polycam_pairs_corrected_images_with_corrected_depth(keyframes_directory):
    (keyframes_directory / "corrected_depth").mkdir()
    for path in list(keyframes_directory.glob("depth/*")):
        path.rename(keyframes_directory / f"corrected_depth/{path.stem}.Clean.png")
        for name in (path.name, f"{path.stem}.Clean.png"):
            save_image(path.with_name(name), np.full((48, 64), 900, np.uint16))
    assert_matches_reference(open_scan(keyframes_directory.parent), T_YUP_ZUP)


def test_polycam_uses_corrected_poses_without_corrected_images(keyframes_directory):
    (keyframes_directory / "corrected_images").rename(keyframes_directory / "images")
    for path in keyframes_directory.glob("corrected_cameras/*"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"fx": 100}))
    assert_matches_reference(open_scan(keyframes_directory), T_YUP_ZUP)


def test_polycam_falls_back_to_uncorrected_files_per_frame(keyframes_directory):
    (keyframes_directory / "images").mkdir()
    for name in ("cameras/2000.json", "images/2000.jpg", "images/4000.jpg"):
        (keyframes_directory / f"corrected_{name}").replace(keyframes_directory / name)
    assert_matches_reference(open_scan(keyframes_directory), T_YUP_ZUP)


def test_nerfstudio_output_with_unpacked_polycam_export_is_read_as_nerfstudio(keyframes_directory):
    write_nerfstudio(keyframes_directory.parent, render_reference_views())
    assert_matches_reference(open_scan(keyframes_directory.parent))


def test_arkitscenes_reads_sample_layout(tmp_path):
    directory = create_capture(write_arkitscenes, tmp_path)
    for name, new_name in {
        "lowres_wide": "wide",
        "lowres_depth": "depth_densified",
        "lowres_wide_intrinsics": "color_intrinsics",
        "lowres_wide.traj": "color.traj",
    }.items():
        (directory / name).rename(directory / new_name)
    scan = open_scan(directory)
    assert_matches_reference(scan, T_YUP_ZUP)
    assert scan.raw_scan.raw_frames[2].timestamp_s == 52.125
