"""Transforms that a frame directory declares between its cameras, or to a robot's base."""

import re

import numpy as np

from egoground.errors import InputError
from egoground.io.conventions import Conventions
from egoground.io.formats.frame_directory.intrinsics_lookup import CalibrationPair
from egoground.io.options import ReadOptions
from egoground.io.parsing.cells import read_text
from egoground.io.parsing.file_store import FileEntry, FileStore
from egoground.io.parsing.rectification import Transform, parse_depth_to_color
from egoground.io.parsing.tables import read_table

_T_OPENCV_ROS = np.array([[0.0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1]])


def find_depth_to_color(files: FileStore) -> Transform | None:
    """Return `T_color_depth` from an export of ScanNet's SensReader, or None if it is the identity.

    `colorToDepthExtrinsics` in a scene's text file describes the sensor before ScanNet registered
    the frames, and does not apply to them.
    """
    info_file = files.find_by_name("_info.txt")
    source, matrices = str(info_file), []
    for camera in ("Color", "Depth"):
        pattern, matrix = rf"m_calibration{camera}Extrinsic *=(.*)", np.eye(4)
        if entry := files.find_by_name(f"extrinsic_{camera.lower()}.txt"):
            source, matrix = str(entry), read_table(entry).values
        elif info_file and (match := re.search(pattern, read_text(info_file))):
            matrix = np.array(re.findall(r"-?\d+\.?\d*(?:[eE][-+]?\d+)?", match[1]), float)
        matrices.append(matrix)
    return parse_depth_to_color(matrices[0], matrices[1], source)


def find_mount_offsets(
    calibrations: dict[float, CalibrationPair], pose_file: FileEntry | None, options: ReadOptions
) -> dict[float, Transform]:
    """Return each frame's camera pose in the robot's base frame, with ROS camera axes.

    The result is empty if the name of `pose_file`, or `options.camera_axes`, says that the stored
    poses are the camera's.
    """
    is_camera_file = pose_file and re.search(r"(\b|_)cam(era)?(\b|_)", pose_file.stem)
    if is_camera_file or options.camera_axes not in (None, "ros"):
        return {}
    return {
        key: color.T_body_cam @ _T_OPENCV_ROS
        for key, (color, _) in calibrations.items()
        if color.T_body_cam is not None
    }


def check_pose_conventions(files: FileStore, conventions: Conventions, camera_axes: str) -> None:
    """Raise `InputError` unless the stored poses can be multiplied by a declared transform."""
    actual = (conventions.poses, conventions.pose_scale, conventions.camera_axes)
    if actual != ("camera-to-world", 1, camera_axes) or conventions.quaternion_order == "wxyz":
        raise InputError(
            f"{files.root} declares camera extrinsics, which require camera-to-world poses in "
            f"meters, with {camera_axes} axes and xyzw quaternions. Convert the poses."
        )
