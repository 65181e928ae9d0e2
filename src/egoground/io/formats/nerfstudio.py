"""nerfstudio's `transforms.json`, for frames that have a `depth_file_path`."""

import posixpath
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, PositiveFloat

from egoground.errors import InputError
from egoground.io.conventions import Conventions
from egoground.io.options import ReadOptions
from egoground.io.parsing.distortion import (
    Distortion,
    UnsupportedLensError,
    parse_named_distortion,
)
from egoground.io.parsing.file_store import FileEntry, FileStore
from egoground.io.parsing.frame_assembly import build_raw_frame, open_image_pairs
from egoground.io.parsing.images import Size, make_confidence_image
from egoground.io.parsing.intrinsics import Calibration, get_calibration_override, parse_calibration
from egoground.io.parsing.json_files import read_json_model
from egoground.io.parsing.poses import LOST_POSE, convert_pose_matrices
from egoground.io.parsing.tables import NUMBER_IN_NAME
from egoground.io.raw_scan import RawFrame, RawScan, check_frame_count

_MatrixRow = tuple[float | None, float | None, float | None, float | None]
_DISTORTION_KEYS = ("k1", "k2", "k3", "k4", "p1", "p2")
"""The order of `distortion_params`."""
_NGP_LENS_KEYS = ("is_fisheye", "latlong", "equirectangular", "orthographic", "ftheta_p0")


class _CameraFields(BaseModel):
    """The keys that may appear at the top level or in each frame."""

    fl_x: float | None = None
    fl_y: float | None = None
    cx: float | None = None
    cy: float | None = None
    w: int | None = None
    h: int | None = None
    camera_angle_x: PositiveFloat | None = None
    camera_angle_y: PositiveFloat | None = None
    camera_model: str | None = None
    k1: float | None = None
    k2: float | None = None
    k3: float | None = None
    k4: float | None = None
    k5: float | None = None
    k6: float | None = None
    p1: float | None = None
    p2: float | None = None
    distortion_params: list[float] | None = None
    # Instant NGP selects the lens model with the following keys.
    is_fisheye: bool | None = None
    latlong: bool | None = None
    equirectangular: bool | None = None
    orthographic: bool | None = None
    ftheta_p0: float | None = None


class _TransformsFrame(_CameraFields):
    file_path: str
    depth_file_path: str | None = None
    depth_path: str | None = None
    """Instant NGP's equivalent of `depth_file_path`."""
    mask_path: str | None = None
    """An image that is 0 at the pixels to ignore."""
    transform_matrix: list[_MatrixRow] | None = None


class _Transforms(_CameraFields):
    frames: list[_TransformsFrame]
    depth_unit_scale_factor: PositiveFloat | None = None
    """Meters per stored depth unit."""
    integer_depth_scale: PositiveFloat | None = None
    """Instant NGP's equivalent of `depth_unit_scale_factor`."""
    applied_transform: list[_MatrixRow] | None = None
    """From the capture's original world frame to the frame of each `transform_matrix`."""
    applied_scale: PositiveFloat = 1.0
    """The factor by which the positions were then multiplied."""


def read_nerfstudio(
    files: FileStore, options: ReadOptions, entry: FileEntry | None = None
) -> RawScan | None:
    """Read the transforms file `entry` (default: the `transforms.json` in `files`)."""
    entry = entry or files.find_by_name("transforms.json")
    if entry is None:
        return None
    transforms = read_json_model(entry, _Transforms)
    check_frame_count(str(entry), len(transforms.frames))
    if not any(record.depth_file_path or record.depth_path for record in transforms.frames):
        raise InputError(
            f"{entry} has no frame with a depth_file_path. Export it with depth, as with "
            "`ns-process-data polycam --use-depth`, or pass the app's own export."
        )
    # The file need not list its frames in recording order.
    records = sorted(transforms.frames, key=lambda record: _get_natural_sort_key(record.file_path))
    color_files, depth_files, mask_files = (
        {
            float(i): file
            for i, path in enumerate(paths)
            if (file := _resolve_path(files, entry, path))
        }
        for paths in (
            [record.file_path for record in records],
            [record.depth_file_path or record.depth_path for record in records],
            [record.mask_path for record in records],
        )
    )
    image_pairs = open_image_pairs(color_files, depth_files)
    override = get_calibration_override(options)
    T_saved_world = _parse_matrix(transforms.applied_transform or np.eye(4).tolist())
    if not np.isfinite(T_saved_world).all():
        raise InputError(f"{entry}['applied_transform'] must be a rigid 3x4 or 4x4 transform.")
    shared_camera = transforms.model_dump(include={*_CameraFields.model_fields})
    frames: list[RawFrame | None] = []
    for index, record in enumerate(records):
        if index not in image_pairs or (record.mask_path and index not in mask_files):
            frames.append(None)
            continue
        color, depth = image_pairs[index]
        camera = shared_camera | record.model_dump(include={*shared_camera}, exclude_none=True)
        calibration = override or _build_calibration(camera, color.size, entry)
        pose = _parse_matrix(record.transform_matrix or []).copy()
        pose[:3, 3] /= transforms.applied_scale
        if transforms.applied_transform:
            pose = np.linalg.inv(T_saved_world) @ pose
        name, mask = color_files[index].name, make_confidence_image(mask_files.get(index))
        frames.append(build_raw_frame(name, color, depth, calibration, calibration, pose, mask))
    depth_unit_m = transforms.depth_unit_scale_factor or transforms.integer_depth_scale or 0.001
    defaults = Conventions(depth_scale=float(f"{1 / depth_unit_m:.6g}"), camera_axes="opengl")
    return RawScan.from_frames(str(entry), "nerfstudio transforms.json", frames, defaults)


def _get_natural_sort_key(path: str) -> tuple[str, list[float]]:
    return NUMBER_IN_NAME.sub("", path.lower()), list(map(float, NUMBER_IN_NAME.findall(path)))


def _resolve_path(
    files: FileStore, transforms_file: FileEntry, path: str | None
) -> FileEntry | None:
    """Resolve `path` relative to `transforms_file`. A path outside `files` gives None."""
    if not path:
        return None
    if Path(path).is_relative_to(files.root.resolve()):
        return files.get_entry(Path(path).relative_to(files.root.resolve()).as_posix())
    relative_path = posixpath.join(transforms_file.directory, path.replace("\\", "/"))
    entries = (files.get_entry(relative_path + suffix) for suffix in ("", ".png", ".jpg"))
    return next(filter(None, entries), None)


def _parse_matrix(rows: Sequence[Sequence[float | None]]) -> np.ndarray:
    return convert_pose_matrices(np.array([rows], float))[0] if len(rows) in (3, 4) else LOST_POSE


def _build_calibration(camera: dict[str, Any], image_size: Size, entry: FileEntry) -> Calibration:
    """Build a frame's calibration from `camera`, which has the keys of `_CameraFields`."""
    distortion = _parse_lens(camera, str(entry))
    width, height = camera["w"] or image_size[0], camera["h"] or image_size[1]
    fov_x_rad, fov_y_rad = camera["camera_angle_x"], camera["camera_angle_y"]
    fx = camera["fl_x"] or (fov_x_rad and width / 2 / np.tan(fov_x_rad / 2))
    fy = camera["fl_y"] or (fov_y_rad and height / 2 / np.tan(fov_y_rad / 2))
    if not (fx or fy):
        raise InputError(f"{entry} has no fl_x. Pass --intrinsics FX FY CX CY.")
    intrinsics = [fx or fy, fy or fx, camera["cx"] or width / 2, camera["cy"] or height / 2]
    calibration = parse_calibration(intrinsics, str(entry), (width, height))
    return replace(calibration, distortion=distortion)


def _parse_lens(camera: dict[str, Any], source: str) -> Distortion | None:
    ngp_model = next((key for key in _NGP_LENS_KEYS if camera[key]), "").removeprefix("is_")
    parameters = camera["distortion_params"] or []
    coefficients = camera | dict(zip(_DISTORTION_KEYS, parameters, strict=False))
    model = ngp_model or camera["camera_model"]
    distortion = parse_named_distortion(model, coefficients, source)
    # In nerfstudio's perspective model k4 multiplies r^8; in OpenCV's it is in the denominator.
    is_rational = model == "FULL_OPENCV" or camera["k5"] is not None
    has_eighth_order = (
        coefficients["k4"] and distortion and not (distortion.is_fisheye or is_rational)
    )
    if has_eighth_order or any(parameters[6:]):
        raise UnsupportedLensError(
            f"{source} has a perspective camera with k4, or over six distortion_params, which "
            "OpenCV's lens models lack. Undistort the color and depth images first."
        )
    return distortion
