"""One ARKitScenes video, from the `3dod` or the `raw` download."""

from dataclasses import replace

import numpy as np
from scipy.spatial.transform import Rotation

from egoground.errors import InputError
from egoground.geometry.transforms import make_transform
from egoground.io.conventions import Conventions
from egoground.io.options import ReadOptions
from egoground.io.parsing.association import associate_frames, interpolate_poses
from egoground.io.parsing.calibration_files import read_calibration
from egoground.io.parsing.file_series import ROLE_SUFFIXES, NumberedFiles, index_by_number
from egoground.io.parsing.file_store import FileEntry, FileStore
from egoground.io.parsing.per_frame import join_frames, read_per_frame_files
from egoground.io.parsing.poses import Poses
from egoground.io.parsing.tables import read_table
from egoground.io.raw_scan import RawScan

_COLOR_ASSETS = [
    ("vga_wide", "vga_wide_intrinsics"),
    ("lowres_wide", "lowres_wide_intrinsics"),
    ("wide", "color_intrinsics"),
    ("wide", "wide_intrinsics"),
]
"""Color and intrinsics directories of the same camera, in order of precedence."""
_DEPTH_ASSETS = ["lowres_depth", "depth_densified", "highres_depth"]


def read_arkitscenes(files: FileStore, options: ReadOptions) -> RawScan | None:
    trajectory_file = files.find_by_name("lowres_wide.traj", "color.traj")
    if trajectory_file is None:
        return None
    root = trajectory_file.directory

    def index_series(directory: str, suffixes: tuple[str, ...]) -> NumberedFiles:
        return index_by_number(files.list_directory(root, directory), suffixes)

    def has_assets(*names: str) -> bool:
        return all(files.list_directory(root, name) for name in names)

    color_asset, intrinsics_asset = next(
        (names for names in _COLOR_ASSETS if has_assets(*names)), _COLOR_ASSETS[0]
    )
    depth_asset = next(filter(has_assets, _DEPTH_ASSETS), _DEPTH_ASSETS[0])
    colors = index_series(color_asset, ROLE_SUFFIXES["color"])
    pincams = index_series(intrinsics_asset, (".pincam",))
    depths = index_series(depth_asset, ROLE_SUFFIXES["depth"])
    if not (colors and depths and pincams):
        raise InputError(
            f"{trajectory_file} requires sibling directories of color, depth and intrinsics: "
            "lowres_wide, lowres_depth and lowres_wide_intrinsics, or wide, depth_densified and "
            "color_intrinsics. Download those assets."
        )
    trajectory = _read_trajectory(trajectory_file)
    T_cam_worlds = interpolate_poses(np.array(list(colors)), *trajectory)

    def associate_with_colors(series: NumberedFiles) -> NumberedFiles:
        """Rekey `series` by color timestamp. Timestamps within a frame can differ by 1 ms."""
        pairs = associate_frames(list(colors), list(series)) if series else {}
        return {color_key: series[key] for color_key, key in pairs.items()}

    calibrations = read_per_frame_files(associate_with_colors(pincams), read_calibration)
    cameras = {
        timestamp: (calibration, T_cam_world)
        for timestamp, T_cam_world in zip(colors, T_cam_worlds, strict=True)
        if (calibration := calibrations.get(timestamp))
    }
    confidences = associate_with_colors(index_series("confidence", ROLE_SUFFIXES["confidence"]))
    if depth_asset == "highres_depth":  # From a laser scanner, which ARKit's confidence is not for.
        confidences = {}
    frames = join_frames(colors, associate_with_colors(depths), confidences, cameras, options)
    frames = [
        frame and replace(frame, timestamp_s=timestamp_s)
        for frame, timestamp_s in zip(frames, colors, strict=True)
    ]
    defaults = Conventions(poses="world-to-camera")
    scan = RawScan.from_frames(str(files.root), "ARKitScenes", frames, defaults, (0.0, 0.0, 1.0))
    return replace(scan, trajectory=trajectory)


def _read_trajectory(entry: FileEntry) -> tuple[np.ndarray, Poses]:
    """Return the timestamps in seconds and `T_cam_world` of the finite rows of `entry`."""
    rows = read_table(entry).values
    if rows.shape[1] != 7:
        raise InputError(
            f"{entry} has {rows.shape[1]} columns. Expected 7: timestamp, rotation vector and "
            "translation."
        )
    rows = rows[np.isfinite(rows).all(axis=1)]
    if not len(rows):
        raise InputError(f"{entry} has no usable pose. Download it again.")
    return rows[:, 0], make_transform(Rotation.from_rotvec(rows[:, 1:4]).as_matrix(), rows[:, 4:])
