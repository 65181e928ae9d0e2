"""Discovery of the intrinsics in a frame directory."""

import posixpath
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from egoground.errors import InputError
from egoground.geometry.cameras import make_intrinsics
from egoground.io.formats.frame_directory import tum
from egoground.io.options import ReadOptions
from egoground.io.parsing.calibration_files import (
    get_camera_name,
    read_calibration,
    read_calibrations,
    read_distortion,
)
from egoground.io.parsing.distortion import UnsupportedLensError
from egoground.io.parsing.file_series import NumberedFiles
from egoground.io.parsing.file_store import FileEntry, FileStore
from egoground.io.parsing.images import Size
from egoground.io.parsing.intrinsics import Calibration, get_calibration_override

CalibrationPair = tuple[Calibration, Calibration]
"""The color and depth calibrations as declared, not rescaled to the stored images."""
IntrinsicsLookup = Callable[[float], CalibrationPair | None]
"""Maps a frame key to its calibrations, or to None if the frame has none."""

_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".yaml", ".yml", ".npy")
_EXPLICIT_NAME = re.compile(r"intrinsic|^((cam|camera|color|rgb|depth)_)?k(_(color|rgb|depth))?$")
_FALLBACK_NAME = re.compile(r"calib|^cam|info|^scene\d+_\d+$|^meta")
_DISTORTION_NAME = re.compile(r"(?<!un)distortion|dist_?coef|^dist(_(color|rgb|depth))?$")

# 7-Scenes gives only the Kinect's nominal depth intrinsics, and its color is not registered.
_K_KINECT_DEPTH = make_intrinsics(585, 585, 320, 240)
_K_KINECT_COLOR = make_intrinsics(525, 525, 320, 240)


def find_intrinsics(
    files: FileStore,
    files_by_role: dict[str, NumberedFiles],
    options: ReadOptions,
    depth_size: Size,
) -> tuple[IntrinsicsLookup, float | None]:
    """Return the frames' intrinsics, and the depth scale if a calibration file specifies one."""
    override = get_calibration_override(options)
    colors, per_frame_files = files_by_role["color"], files_by_role.get("intrinsics", {})
    if 2 * len(per_frame_files.keys() & colors.keys()) > len(colors):
        pairs = {
            key: _read_frame_calibrations(per_frame_files[key], override)
            for key in sorted(per_frame_files.keys() & colors.keys())
        }
        if first_pair := next(filter(None, pairs.values()), None):
            default_pair = (override, override) if override else None
            return lambda key: pairs.get(key) or default_pair, first_pair[1].depth_scale

    errors: list[InputError] = []
    try:
        color_calibration, depth_calibration = _find_calibrations(files, errors)
    except InputError:
        if not override:
            raise
        color_calibration = depth_calibration = None
    depth_scale = depth_calibration.depth_scale if depth_calibration else None
    if override:
        color_calibration = depth_calibration = _apply_override(color_calibration, override)
    elif not (color_calibration and depth_calibration):
        color_calibration = depth_calibration = tum.find_calibration(files)
    if not (color_calibration and depth_calibration):
        raise InputError(
            f"{files.root} has no camera intrinsics. Pass --intrinsics FX FY CX CY, "
            f"or add intrinsic.txt with the 3x3 matrix. {errors[0] if errors else ''}".strip()
        )

    cameras = (color_calibration, depth_calibration)
    if depth_size == (640, 480) and all((camera.K == _K_KINECT_DEPTH).all() for camera in cameras):
        color_calibration = replace(color_calibration, K=_K_KINECT_COLOR)
    return lambda _key: (color_calibration, depth_calibration), depth_scale


def _read_frame_calibrations(
    entry: FileEntry, override: Calibration | None
) -> CalibrationPair | None:
    color = depth = None
    with suppress(*([InputError] if override else [])):
        color, depth = read_calibrations(entry, ["color", "depth"])
    if override:
        color = depth = _apply_override(color or depth, override)
    color, depth = color or depth, depth or color
    return (color, depth) if color and depth else None


def _apply_override(calibration: Calibration | None, override: Calibration) -> Calibration:
    """Replace the lens of `calibration` by `override`, keeping its mount and its depth scale."""
    if calibration is None:
        return override
    return replace(override, depth_scale=calibration.depth_scale, T_body_cam=calibration.T_body_cam)


def _find_calibrations(
    files: FileStore, errors: list[InputError]
) -> tuple[Calibration | None, Calibration | None]:
    """Return the color and depth calibrations. If only one exists, it is used for both.

    A file that matches only `_FALLBACK_NAME` need not be a calibration, so its error is appended to
    `errors` and not raised.
    """
    entries = [
        entry for entry in files.entries if entry.suffix in _SUFFIXES and "copy" not in entry.stem
    ]
    explicit_files = [entry for entry in entries if _EXPLICIT_NAME.search(entry.stem)][:20]
    distortion_files = [entry for entry in entries if _DISTORTION_NAME.search(entry.stem)][:20]
    fallback_files = [
        entry
        for entry in entries
        if (_FALLBACK_NAME.search(entry.stem) or "calib" in posixpath.basename(entry.directory))
        and entry not in explicit_files
    ][:20]
    # Replica has one calibration file for all scenes, in their parent directory.
    replica_path = files.root.resolve().parent / "cam_params.json"
    replica_files = [FileEntry(replica_path.parent, replica_path.name)] * replica_path.is_file()

    def read_all(entries: list[FileEntry], camera: str, is_optional: bool) -> list[Calibration]:
        for name in (camera, None):
            calibrations = []
            for entry in entries:
                try:
                    if get_camera_name(entry.stem) == name:
                        calibrations.append(read_calibration(entry, camera))
                except InputError as error:
                    if not is_optional or isinstance(error, UnsupportedLensError):
                        raise
                    errors.append(error)
            if any(calibrations):
                return [*filter(None, calibrations)]
        return []

    explicit = {camera: read_all(explicit_files, camera, False) for camera in ("color", "depth")}

    def find_calibration(camera: str) -> Calibration | None:
        fallback = read_all(fallback_files, camera, is_optional=True)
        calibrations = explicit[camera]
        if not any(explicit.values()):
            calibrations = fallback or read_all(replica_files, camera, is_optional=True)
        if not calibrations:
            return None
        calibration = calibrations[0]
        for other in [*calibrations, *fallback]:
            if np.allclose(other.K, calibration.K, rtol=1e-3):
                # A file with the same matrix may declare more about the camera.
                calibration = replace(
                    calibration,
                    distortion=calibration.distortion or other.distortion,
                    T_body_cam=other.T_body_cam
                    if calibration.T_body_cam is None
                    else calibration.T_body_cam,
                )
            elif other in calibrations:
                raise InputError(
                    f"{calibration.source} and {other.source} contain different intrinsics. "
                    "Remove one, or pass --intrinsics FX FY CX CY."
                )
        for entry in distortion_files:
            if not calibration.distortion and get_camera_name(entry.stem) in (camera, None):
                calibration = replace(calibration, distortion=read_distortion(entry, camera))
        return calibration

    color_calibration, depth_calibration = find_calibration("color"), find_calibration("depth")
    return color_calibration or depth_calibration, depth_calibration or color_calibration
