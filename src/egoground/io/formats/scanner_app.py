"""The "All Data" export of 3D Scanner App: `frame_N.jpg`, `frame_N.json` and `depth_N.png`."""

import re

import numpy as np
from pydantic import BaseModel, Field

from egoground.io.conventions import Conventions
from egoground.io.options import ReadOptions
from egoground.io.parsing.file_series import ROLE_SUFFIXES, NumberedFiles, index_by_number
from egoground.io.parsing.file_store import FileEntry, FileStore
from egoground.io.parsing.intrinsics import parse_calibration
from egoground.io.parsing.json_files import read_json_model
from egoground.io.parsing.per_frame import ARKIT_UP, PosedCamera, join_frames, read_per_frame_files
from egoground.io.parsing.poses import convert_pose_matrices
from egoground.io.raw_scan import RawScan


class _FrameRecord(BaseModel):
    pose: list[float | None] = Field(alias="cameraPoseARFrame", min_length=16, max_length=16)
    intrinsics: list[float]


def read_scanner_app(files: FileStore, options: ReadOptions) -> RawScan | None:
    camera_files = [
        entry
        for entry in files.entries
        if entry.suffix == ".json" and re.fullmatch(r"frame_\d+", entry.stem)
    ]
    if not any(b"cameraPoseARFrame" in entry.read_bytes() for entry in camera_files[:5]):
        return None
    directory = (files.select_shallowest(camera_files) or camera_files[0]).directory
    entries = files.list_directory(directory)

    def index_series(prefix: str, suffixes: tuple[str, ...]) -> NumberedFiles:
        matches = [entry for entry in entries if re.fullmatch(rf"{prefix}_\d+", entry.stem)]
        return index_by_number(matches, suffixes)

    frames = join_frames(
        index_series("frame", ROLE_SUFFIXES["color"]),
        index_series("depth", ROLE_SUFFIXES["depth"]),
        index_series("conf", ROLE_SUFFIXES["confidence"]),
        read_per_frame_files(index_series("frame", (".json",)), _read_camera),
        options,
    )
    defaults = Conventions(camera_axes="opengl")
    return RawScan.from_frames(str(files.root), "3D Scanner App", frames, defaults, ARKIT_UP)


def _read_camera(entry: FileEntry) -> PosedCamera:
    record = read_json_model(entry, _FrameRecord)
    pose = convert_pose_matrices(np.array(record.pose, float).reshape(1, 4, 4))[0]
    return parse_calibration(record.intrinsics, str(entry)), pose
