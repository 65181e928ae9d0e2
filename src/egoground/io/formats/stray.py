"""Stray Scanner: `rgb.mp4`, `depth/`, `confidence/`, `odometry.csv` and `camera_matrix.csv`."""

import numpy as np

from egoground.errors import InputError
from egoground.io.conventions import Conventions
from egoground.io.options import ReadOptions
from egoground.io.parsing.file_series import ROLE_SUFFIXES, index_by_number
from egoground.io.parsing.file_store import FileEntry, FileStore
from egoground.io.parsing.frame_assembly import build_raw_frame
from egoground.io.parsing.images import make_confidence_image, make_depth_image, probe_image_size
from egoground.io.parsing.intrinsics import Calibration, get_calibration_override, parse_calibration
from egoground.io.parsing.per_frame import ARKIT_UP
from egoground.io.parsing.poses import LOST_POSE, convert_quaternion_poses
from egoground.io.parsing.tables import read_rows, read_table
from egoground.io.parsing.video import Video, VideoFrame
from egoground.io.raw_scan import RawFrame, RawScan


def read_stray_scanner(files: FileStore, options: ReadOptions) -> RawScan | None:
    odometry_file = files.find_by_name("odometry.csv")
    video_file = odometry_file and files.get_entry(odometry_file.directory, "rgb.mp4")
    if not odometry_file or not video_file:
        return None
    depths, confidences = (
        index_by_number(files.list_directory(odometry_file.directory, role), ROLE_SUFFIXES[role])
        for role in ("depth", "confidence")
    )
    if not depths:
        raise InputError(f"{files.root} has no depth images. Record on a device with LiDAR.")
    if files.list_directory(odometry_file.directory, "distortion") and options.intrinsics is None:
        raise InputError(
            f"{files.root} has lens distortion lookup tables in distortion/, which are not "
            "supported. To read the recording as a pinhole camera, remove that directory or pass "
            "--intrinsics FX FY CX CY."
        )
    depth_size = probe_image_size(list(depths.values()), is_depth=True)
    video = Video.from_entry(video_file)

    odometry = _read_odometry(odometry_file)
    vectors = np.array([row[2:9] for row in odometry.values()])
    pose_matrices = convert_quaternion_poses(vectors[:, :3], vectors[:, 3:])
    poses = dict(zip(odometry, pose_matrices, strict=True))

    default_calibration = override = get_calibration_override(options)
    matrix_file = files.get_entry(odometry_file.directory, "camera_matrix.csv")
    if matrix_file and not override:
        default_calibration = parse_calibration(read_table(matrix_file).values, str(matrix_file))

    def get_calibration(frame_number: float) -> Calibration:
        intrinsics = odometry.get(frame_number, [])[9:13]
        if not override and len(intrinsics) == 4 and all(value > 0 for value in intrinsics):
            return parse_calibration(intrinsics, str(odometry_file))
        if not default_calibration:
            raise InputError(
                f"{files.root} has no camera_matrix.csv. Pass --intrinsics FX FY CX CY."
            )
        return default_calibration

    def build_frame(frame_number: float) -> RawFrame:
        calibration = get_calibration(frame_number)
        return build_raw_frame(
            f"{int(frame_number):06d}",
            VideoFrame(video, video_indices[frame_number]),
            make_depth_image(depths[frame_number], depth_size),
            calibration,
            calibration,
            poses.get(frame_number, LOST_POSE),
            make_confidence_image(confidences.get(frame_number)),
        )

    video_indices = _index_video_frames(video, len(odometry))
    frames = [
        build_frame(number) if number in depths and number in video_indices else None
        for number in sorted({*depths, *video_indices})
    ]
    defaults = Conventions(quaternion_order="xyzw")
    return RawScan.from_frames(str(files.root), "Stray Scanner", frames, defaults, ARKIT_UP)


def _index_video_frames(video: Video, frame_count: int) -> dict[float, int]:
    """Map frame numbers to indices in `video`. A dropped frame leaves a gap in the timestamps."""
    numbers, steps = np.arange(len(video.frame_pts)), np.diff(video.frame_pts)
    if len(numbers) < frame_count and len(steps) and np.median(steps) > 0:
        timed_numbers = np.append(0, np.cumsum((steps / np.median(steps)).round().clip(1)))
        numbers = timed_numbers if timed_numbers[-1] < frame_count else numbers
    return {number: index for index, number in enumerate(numbers.tolist())}


def _read_odometry(entry: FileEntry) -> dict[float, list[float]]:
    """Return the rows `timestamp frame x y z qx qy qz qw [fx fy cx cy]` by frame number."""
    rows = list(read_rows(entry)[0].values())
    if len(rows[0]) == 7:  # The first app version wrote only the pose.
        rows = [[0, index, *row] for index, row in enumerate(rows)]
    odometry = {row[1]: row for row in rows if len(row) >= 9}
    if not odometry:
        raise InputError(f"{entry} must have the columns: timestamp frame x y z qx qy qz qw.")
    return odometry
