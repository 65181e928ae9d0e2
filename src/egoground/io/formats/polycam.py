"""Polycam's raw export: `keyframes/` with per-frame color, depth, confidence and camera JSON.

`corrected_cameras/` has globally optimized poses, and the intrinsics of the undistorted
`corrected_images/` and `corrected_depth/`. Each may be absent, or lack some frames.
"""

import posixpath

import numpy as np
from pydantic import create_model

from egoground.io.conventions import Conventions
from egoground.io.options import ReadOptions
from egoground.io.parsing.file_series import ROLE_SUFFIXES, NumberedFiles, index_by_number
from egoground.io.parsing.file_store import FileEntry, FileStore
from egoground.io.parsing.intrinsics import parse_calibration
from egoground.io.parsing.json_files import read_json_model
from egoground.io.parsing.per_frame import ARKIT_UP, PosedCamera, join_frames, read_per_frame_files
from egoground.io.parsing.poses import convert_pose_matrices
from egoground.io.raw_scan import RawScan
from egoground.utils.logging import logger

_INTRINSICS_KEYS = ["fx", "fy", "cx", "cy"]
_POSE_KEYS = [f"t_{row}{column}" for row in range(3) for column in range(4)]
_CAMERA_FIELDS: dict = {
    **dict.fromkeys(_INTRINSICS_KEYS, (float, ...)),
    **dict.fromkeys(["width", "height"], (int, ...)),
    **dict.fromkeys(_POSE_KEYS, (float | None, ...)),
}
_CameraRecord = create_model("_CameraRecord", **_CAMERA_FIELDS)


def read_polycam(files: FileStore, options: ReadOptions) -> RawScan | None:
    camera_files = [
        entry
        for entry in files.entries
        if entry.suffix == ".json"
        and posixpath.basename(entry.directory).lower() in ("cameras", "corrected_cameras")
    ]
    if not any(b'"t_00"' in entry.read_bytes() for entry in camera_files[:5]):
        return None
    # `ns-process-data polycam` unpacks the export inside its output, which has another world frame.
    transforms_file = files.find_by_name("transforms.json")
    if transforms_file and b"keyframes" not in transforms_file.read_bytes():
        return None
    root = posixpath.dirname(camera_files[0].directory)
    # Called only to raise if there is a second capture at the same directory depth.
    other_files = [entry for entry in camera_files if posixpath.dirname(entry.directory) != root]
    files.select_shallowest([*other_files, camera_files[0]])

    def index_series(directory: str, role: str) -> NumberedFiles:
        entries = files.list_directory(root, directory)
        plain_files, clean_files = (
            index_by_number(
                [entry for entry in entries if entry.stem.endswith(".clean") == is_clean],
                ROLE_SUFFIXES[role],
            )
            for is_clean in (False, True)
        )
        return clean_files | plain_files

    raw_cameras, corrected_cameras = (
        read_per_frame_files(
            index_by_number(files.list_directory(root, name), (".json",)), _read_camera
        )
        for name in ("cameras", "corrected_cameras")
    )
    raw_colors, raw_depths = index_series("images", "color"), index_series("depth", "depth")
    corrected_colors = index_series("corrected_images", "color")
    corrected_depths = index_series("corrected_depth", "depth")
    colors, depths = corrected_colors | raw_colors, corrected_depths | raw_depths
    cameras = raw_cameras | corrected_cameras
    for key, (_, pose) in corrected_cameras.items():
        if key in corrected_colors:
            colors[key] = corrected_colors[key]
            if key in corrected_depths:
                depths[key] = corrected_depths[key]
        elif key in raw_cameras:
            cameras[key] = raw_cameras[key][0], pose
    if corrected_cameras and (raw_keys := (cameras.keys() - corrected_cameras) & colors.keys()):
        logger.warning(f"{len(raw_keys)} frames have no corrected camera, and use ARKit's pose.")
    frames = join_frames(colors, depths, index_series("confidence", "confidence"), cameras, options)
    defaults = Conventions(camera_axes="opengl")
    return RawScan.from_frames(str(files.root), "Polycam raw data", frames, defaults, ARKIT_UP)


def _read_camera(entry: FileEntry) -> PosedCamera:
    record = read_json_model(entry, _CameraRecord).model_dump()
    matrix = np.array([record[key] for key in _POSE_KEYS], float).reshape(1, 3, 4)
    intrinsics = [record[key] for key in _INTRINSICS_KEYS]
    calibration = parse_calibration(intrinsics, str(entry), (record["width"], record["height"]))
    return calibration, convert_pose_matrices(matrix)[0]
