"""`open_scan`: detect a capture's format and index its frames."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from egoground.errors import InputError
from egoground.io.formats.arkitscenes import read_arkitscenes
from egoground.io.formats.frame_directory.reader import read_frame_directory
from egoground.io.formats.nerfstudio import read_nerfstudio
from egoground.io.formats.object_json import read_object_list
from egoground.io.formats.polycam import read_polycam
from egoground.io.formats.record3d import read_record3d
from egoground.io.formats.scanner_app import read_scanner_app
from egoground.io.formats.sens import read_sens
from egoground.io.formats.stray import read_stray_scanner
from egoground.io.options import (
    CameraAxes,
    DepthType,
    DriftHandling,
    PoseDirection,
    QuaternionOrder,
    ReadOptions,
    format_flag_name,
)
from egoground.io.parsing.file_store import (
    ZIP_SUFFIXES,
    FileEntry,
    FileStore,
    make_multiple_captures_error,
)
from egoground.io.raw_scan import RawScan
from egoground.io.validation.validated_scan import ValidatedScan
from egoground.rgbd.object_list import ObjectList

FormatReader = Callable[[FileStore, ReadOptions], RawScan | None]
"""Returns None if the files are in another format, and raises `InputError` if they are invalid."""

READERS: dict[str, FormatReader] = {
    "Record3D": read_record3d,
    "Stray Scanner": read_stray_scanner,
    "Polycam raw data": read_polycam,
    "3D Scanner App": read_scanner_app,
    "ARKitScenes": read_arkitscenes,
    "nerfstudio transforms.json": read_nerfstudio,
    "numbered color and depth images with poses and intrinsics": read_frame_directory,
}
"""Readers of directories and archives, tried in order. The generic reader must be last."""


def open_scan(
    path: str | os.PathLike[str],
    intrinsics: Sequence[float] | None = None,
    depth_scale: float | None = None,
    *,
    pose_scale: float | None = None,
    poses: PoseDirection | None = None,
    camera_axes: CameraAxes | None = None,
    quaternion_order: QuaternionOrder | None = None,
    up: Sequence[float] | None = None,
    keep_sideways: bool = False,
    trust: bool = False,
    depth_type: DepthType | None = None,
    focal_scale: float | None = None,
    camera_offset: Sequence[float] | None = None,
    pose_time_offset: float | None = None,
    drift: DriftHandling | None = None,
    color_intrinsics: Sequence[float] | None = None,
    color_frame_offset: int | None = None,
) -> ValidatedScan | ObjectList:
    """Open the RGB-D capture or the JSON object list at `path`.

    Opening only indexes the frames. They are validated later, on a sample of the depth images, by
    `scan.validate()` or on first access to `scan.frames`. An option left as None is taken from the
    capture's files or inferred during validation; any other value is never repaired.

    Args:
        path: A directory, a `.zip`, `.r3d` or `.sens` file, a nerfstudio `transforms.json`, or any
            other `.json` file, which is read as an object list (see `scan_from_objects`). A list
            accepts no option but `up`.
        intrinsics: `(fx, fy, cx, cy)` in pixels. Never inferred: required if the capture has none.
        depth_scale: Stored depth units per meter, such as 1000 for millimeters.
        pose_scale: Stored translation units per meter.
        poses: Direction of the stored pose transforms.
        camera_axes: Camera x, y, z of the stored poses: right, down, forward ("opencv"); right,
            up, back ("opengl", also ARKit); or forward, left, up ("ros"). For the left-handed
            "unity" and "unreal", the world's z or y axis is negated in every result.
        quaternion_order: Component order of the stored quaternions, if there are any.
        up: Approximate direction opposite to gravity, in the capture's world frame. It is refined
            with the surface normals.
        keep_sideways: Do not rotate the images upright by multiples of 90 degrees.
        trust: Neither repair nor reject a capture that fails validation.
        depth_type: Whether depth is measured along the optical axis or along each pixel's ray.
        focal_scale: Factor on the stored focal lengths.
        camera_offset: Pose of the camera relative to the stored pose, along right, down and
            forward: a translation in meters, then a rotation vector in degrees.
        pose_time_offset: A frame at time t takes the pose at t plus this offset, in seconds, or in
            frames if the capture has no timestamps.
        drift: Whether to correct odometry drift, relative to the first frame.
        color_intrinsics: `(fx, fy, cx, cy)` of the color images only.
        color_frame_offset: Depth image i takes color image i plus this offset.

    Raises:
        InputError: An option is invalid, or `path` is missing, unreadable or in an unknown format.
    """
    options = ReadOptions(
        intrinsics=intrinsics,
        depth_scale=depth_scale,
        pose_scale=pose_scale,
        poses=poses,
        camera_axes=camera_axes,
        quaternion_order=quaternion_order,
        up=up,
        keep_sideways=keep_sideways,
        trust=trust,
        depth_type=depth_type,
        focal_scale=focal_scale,
        camera_offset=camera_offset,
        pose_time_offset=pose_time_offset,
        drift=drift,
        color_intrinsics=color_intrinsics,
        color_frame_offset=color_frame_offset,
    )
    path = Path(path).expanduser()
    if path.suffix.lower() == ".json" and not _is_transforms_json(path) and path.is_file():
        return _open_object_list(path, options)
    return ValidatedScan(read_raw_scan(path, options), options)


def _open_object_list(path: Path, options: ReadOptions) -> ObjectList:
    if flags := [format_flag_name(name) for name in options.get_set_values() if name != "up"]:
        raise InputError(
            f"{path} is an object list, which has no images or poses. Remove {', '.join(flags)}: "
            "only --up applies, and the boxes must be in meters."
        )
    return read_object_list(path, options.up)


def read_raw_scan(path: Path, options: ReadOptions | None = None) -> RawScan:
    """Index the capture at `path` with the matching reader, without validation."""
    try:
        return _read_path(path, options or ReadOptions())
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error}. Check or copy it again.") from error


def _read_path(path: Path, options: ReadOptions) -> RawScan:
    if not path.exists():
        raise InputError(f"{path} does not exist. Pass the capture's directory or archive.")
    suffix, raw_scan = path.suffix.lower(), None
    if path.is_file() and suffix == ".sens":
        return read_sens(path, options)
    if _is_transforms_json(path):
        files = FileStore.from_path(path.parent)
        raw_scan = read_nerfstudio(files, options, FileEntry(path.parent, path.name))
    elif path.is_dir() or (path.is_file() and suffix in ZIP_SUFFIXES):
        files = FileStore.from_path(path)
        _check_single_capture(files, options)
        raw_scan = _read_file_store(files, options)
    if raw_scan is None:
        raise InputError(
            f"{path} is not a capture in a known layout. Pass a .sens file, a .json object list, "
            f"or a directory or zip archive in one of these layouts: {'; '.join(READERS)}."
        )
    return raw_scan


def _check_single_capture(files: FileStore, options: ReadOptions) -> None:
    """Reject a directory of several captures, of which `READERS` would read the first to match."""
    suffixes_by_directory: dict[str, set[str]] = {}
    for entry in files.entries:
        directory, separator, _ = entry.relative_path.partition("/")
        if separator and not entry.is_zipped:
            suffixes_by_directory.setdefault(directory, set()).add(entry.suffix)
    # A subdirectory with a single file type, such as depth/, cannot be a capture.
    candidates = [name for name, suffixes in suffixes_by_directory.items() if len(suffixes) > 1]
    if len(candidates) < 2:
        return
    capture_names = []
    for name in candidates[:50]:
        with suppress(InputError):
            if _read_file_store(FileStore.from_path(files.root / name), options) is not None:
                capture_names.append(name)
        if len(capture_names) > 1:
            raise make_multiple_captures_error(files.root, *capture_names)


def _read_file_store(files: FileStore, options: ReadOptions) -> RawScan | None:
    # A ScanNet or 3RScan download has its frames in one container file, next to meshes and labels.
    containers = [
        entry.relative_path
        for entry in files.entries
        if not entry.is_zipped
        and (entry.suffix in (".sens", ".r3d") or entry.name.lower() == "sequence.zip")
    ]
    try:
        for reader in READERS.values():
            if (raw_scan := reader(files, options)) is not None:
                return raw_scan
    except InputError:
        if len(containers) != 1:
            raise
    if len(containers) > 1:
        raise make_multiple_captures_error(files.root, containers[0], containers[1])
    return _read_path(files.root / containers[0], options) if containers else None


def _is_transforms_json(path: Path) -> bool:
    return path.match("[Tt]ransforms*.[Jj][Ss][Oo][Nn]") and path.is_file()
