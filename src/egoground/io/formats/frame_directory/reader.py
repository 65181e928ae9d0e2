"""The frame directory reader: associates color, depth, poses and intrinsics."""

import re
from dataclasses import replace

from egoground.errors import InputError
from egoground.io.conventions import Conventions
from egoground.io.formats.frame_directory import extrinsics, tum
from egoground.io.formats.frame_directory.file_roles import classify_files
from egoground.io.formats.frame_directory.intrinsics_lookup import CalibrationPair, find_intrinsics
from egoground.io.formats.frame_directory.pose_lookup import find_poses
from egoground.io.options import ReadOptions
from egoground.io.parsing.association import are_timestamps, associate_frames, convert_to_seconds
from egoground.io.parsing.file_series import NumberedFiles
from egoground.io.parsing.file_store import FileStore
from egoground.io.parsing.frame_assembly import (
    build_raw_frame,
    has_different_aspect_ratios,
    open_image_pairs,
)
from egoground.io.parsing.images import make_confidence_image, probe_image_size
from egoground.io.parsing.intrinsics import parse_calibration
from egoground.io.parsing.poses import LOST_POSE
from egoground.io.parsing.rectification import register_depth
from egoground.io.raw_scan import RawFrame, RawScan

_REPLICA_DEPTH_SCALE = 6553.5


def read_frame_directory(files: FileStore, options: ReadOptions) -> RawScan | None:
    files_by_role = classify_files(files)
    colors, depths, confidences, pose_files = (
        files_by_role.get(role, {}) for role in ("color", "depth", "confidence", "pose")
    )
    if not colors and not depths:
        return None
    if not colors or not depths:
        raise InputError(
            f"{files.root} has no {'depth' if colors else 'color'} images. Each frame needs "
            "both, such as rgb/0.jpg and depth/0.png (16-bit)."
        )
    confidence_keys = associate_frames(list(depths), list(confidences)) if confidences else {}
    confidence_by_depth = {
        depths[key]: confidences[other] for key, other in confidence_keys.items()
    }
    is_tum = tum.is_tum(files)
    if is_tum and not pose_files:
        colors = tum.index_by_timestamp(files, "rgb.txt", colors)
        depths = tum.index_by_timestamp(files, "depth.txt", depths)

    depth_keys = associate_frames(list(colors), list(depths))
    if not depth_keys:
        raise InputError(
            f"{files.root}: no color image has the frame number or timestamp of a depth image "
            f"({colors[min(colors)].name}, {depths[min(depths)].name}). Use the same number in "
            "both file names of a frame."
        )
    unpaired_depth_keys = depths.keys() - set(depth_keys.values())
    frame_keys = sorted(colors.keys() | unpaired_depth_keys)
    files_by_role |= {"depth": depths}
    calibrations, depth_scale = _read_calibrations(files, files_by_role, depth_keys, options)
    is_replica = _is_replica(colors)
    poses = find_poses(files, pose_files, frame_keys, list(colors), is_indexed_by_frame=is_replica)

    mount_offsets = extrinsics.find_mount_offsets(calibrations, poses.source, options)
    T_color_depth = extrinsics.find_depth_to_color(files)
    # EmbodiedScan's demo data stores the pose of the robot body (ROS axes), not of the camera.
    is_demo = bool(poses.quaternion_order and files.find_by_name("axis_align_matrix.txt"))
    default_scale = tum.DEPTH_SCALE if is_tum else _REPLICA_DEPTH_SCALE if is_replica else 1000
    defaults = Conventions(
        depth_scale=depth_scale or default_scale,
        poses="world-to-camera" if poses.is_world_to_camera else "camera-to-world",
        camera_axes="ros" if is_demo or mount_offsets else "opencv",
        quaternion_order=poses.quaternion_order,
    )
    conventions = defaults.apply_overrides(options)
    if mount_offsets or T_color_depth is not None:
        extrinsics.check_pose_conventions(files, conventions, "ros" if mount_offsets else "opencv")
    paired_depths = {key: depths[depth_key] for key, depth_key in depth_keys.items()}
    image_pairs = open_image_pairs(colors, paired_depths)
    times_s = convert_to_seconds(frame_keys).tolist() if are_timestamps(frame_keys) else []
    times_by_key = dict(zip(frame_keys, times_s, strict=False))

    color_override = None
    if options.color_intrinsics is not None:
        color_override = parse_calibration(options.color_intrinsics, "--color-intrinsics")

    def build_frame(key: float) -> RawFrame:
        (color, depth), (color_calibration, depth_calibration) = image_pairs[key], calibrations[key]
        if color_override and has_different_aspect_ratios(color.size, depth.size):
            color_calibration = replace(color_calibration, K=color_override.K, size=color.size)
        pose = poses.poses_by_key.get(key, LOST_POSE)
        frame = build_raw_frame(
            colors[key].name,
            color,
            depth,
            color_calibration,
            depth_calibration,
            pose @ mount_offsets[key] if key in mount_offsets else pose,
            make_confidence_image(confidence_by_depth.get(paired_depths[key])),
        )
        frame = replace(frame, timestamp_s=times_by_key.get(key))
        return register_depth(frame, T_color_depth, conventions.depth_scale)

    frames = [build_frame(key) if key in calibrations else None for key in frame_keys]
    variants = {
        "RTAB-Map": any(color.T_body_cam is not None for color, _ in calibrations.values()),
        "TUM RGB-D": is_tum,
        "Replica": is_replica,
        "EmbodiedScan demo folder": is_demo,
        "3RScan": files.find_by_name("_info.txt"),
    }
    format_name = next((name for name in variants if variants[name]), "folder of frames")
    raw_scan = RawScan.from_frames(str(files.root), format_name, frames, defaults)
    has_extrinsics = bool(mount_offsets) or T_color_depth is not None
    return replace(raw_scan, trajectory=None if has_extrinsics else poses.trajectory)


def _read_calibrations(
    files: FileStore,
    files_by_role: dict[str, NumberedFiles],
    depth_keys: dict[float, float],
    options: ReadOptions,
) -> tuple[dict[float, CalibrationPair], float | None]:
    """Return the calibrations by color key, and the depth scale if a file specifies one."""
    depths = files_by_role["depth"]
    depth_size = probe_image_size(list(depths.values()), is_depth=True)
    get_intrinsics, depth_scale = find_intrinsics(files, files_by_role, options, depth_size)
    calibrations = {key: pair for key in depth_keys if (pair := get_intrinsics(key))}
    if depth_intrinsics_files := files_by_role.get("depth intrinsics"):
        depth_roles = {"color": depths, "intrinsics": depth_intrinsics_files}
        get_depth_intrinsics, _ = find_intrinsics(files, depth_roles, options, depth_size)
        calibrations = {
            key: (color_calibration, pair[1])
            for key, (color_calibration, _) in calibrations.items()
            if (pair := get_depth_intrinsics(depth_keys[key]))
        }
    return calibrations, depth_scale


def _is_replica(colors: NumberedFiles) -> bool:
    """Detect NICE-SLAM's Replica export, whose trajectory is indexed by frame number."""
    first_path = colors[min(colors)].relative_path.lower()
    return bool(re.search(r"(^|/)results/frame\d{6}\.", first_path))
