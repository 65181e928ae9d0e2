"""Record3D: an `.r3d` archive, its extracted contents, or the "EXR + JPG sequence" export."""

from dataclasses import replace
from functools import partial

import numpy as np
from pydantic import BaseModel, Field, PositiveInt

from egoground.errors import InputError
from egoground.io.conventions import Conventions
from egoground.io.options import ReadOptions
from egoground.io.parsing.file_series import ROLE_SUFFIXES, NumberedFiles, index_by_number
from egoground.io.parsing.file_store import FileEntry, FileStore
from egoground.io.parsing.frame_assembly import build_raw_frame
from egoground.io.parsing.images import (
    ArrayImage,
    Blob,
    ColorImage,
    Size,
    check_pixel_count,
    probe_image_size,
)
from egoground.io.parsing.intrinsics import get_calibration_override, parse_calibration
from egoground.io.parsing.json_files import read_json_model
from egoground.io.parsing.per_frame import PosedCamera, join_frames
from egoground.io.parsing.poses import convert_quaternion_poses
from egoground.io.raw_scan import RawFrame, RawScan, check_frame_count

_Number = float | None
_PoseVector = tuple[_Number, _Number, _Number, _Number, _Number, _Number, _Number]


class _Record3DMetadata(BaseModel):
    K: list[float]
    w: PositiveInt
    h: PositiveInt
    dw: PositiveInt | None = None
    dh: PositiveInt | None = None
    poses: list[_PoseVector] = []
    """`qx qy qz qw x y z`, indexed by frame number."""
    per_frame_intrinsics: list[list[float]] = Field([], alias="perFrameIntrinsicCoeffs")


def read_record3d(files: FileStore, options: ReadOptions) -> RawScan | None:
    metadata_file = files.find_by_name("metadata", "metadata.json")
    if metadata_file is None:
        return None
    root = metadata_file.directory
    r3d_entries = files.list_directory(root, "rgbd")
    r3d_depths = index_by_number(r3d_entries, (".depth",))
    exr_depths = index_by_number(files.list_directory(root, "depth"), (".exr",))
    if not r3d_depths and not (exr_depths and b'"poses"' in metadata_file.read_bytes()):
        return None

    metadata = read_json_model(metadata_file, _Record3DMetadata)
    cameras = _parse_cameras(metadata, str(metadata_file))
    if r3d_depths:
        frames = _list_r3d_frames(r3d_entries, r3d_depths, metadata, cameras, options)
    else:
        colors = index_by_number(files.list_directory(root, "rgb"), ROLE_SUFFIXES["color"])
        frames = join_frames(colors, exr_depths, {}, cameras, options)
    # No `up_world`: older recordings start at the identity pose and are not gravity-aligned.
    defaults = Conventions(depth_scale=1.0, camera_axes="opengl", quaternion_order="xyzw")
    return RawScan.from_frames(str(files.root), "Record3D", frames, defaults)


def _parse_cameras(metadata: _Record3DMetadata, source: str) -> dict[float, PosedCamera]:
    if not metadata.poses:
        raise InputError(f"{source} has no poses. Record with the LiDAR camera, not with Face ID.")
    check_frame_count(source, len(metadata.poses))
    vectors = np.array(metadata.poses, float)
    default_calibration = parse_calibration(metadata.K, source, (metadata.w, metadata.h))
    calibrations = {
        index: replace(default_calibration, K=parse_calibration(intrinsics, source).K)
        for index, intrinsics in enumerate(metadata.per_frame_intrinsics)
    }
    return {
        index: (calibrations.get(index, default_calibration), pose)
        for index, pose in enumerate(convert_quaternion_poses(vectors[:, 4:], vectors[:, :4]))
    }


def _list_r3d_frames(
    entries: list[FileEntry],
    depths: NumberedFiles,
    metadata: _Record3DMetadata,
    cameras: dict[float, PosedCamera],
    options: ReadOptions,
) -> list[RawFrame | None]:
    colors = index_by_number(entries, ROLE_SUFFIXES["color"])
    confidence_files = index_by_number(entries, (".conf",))
    if not colors:
        return []
    color_size = probe_image_size(list(colors.values()))
    depth_size = _infer_depth_size(metadata, depths)
    check_pixel_count(depth_size, entries[0].root)
    depth_decoder = partial(_decode_pixels, dtype="<f4", size=depth_size)
    confidence_decoder = partial(_decode_pixels, dtype="u1", size=depth_size)
    confidences = {
        key: ArrayImage(entry, confidence_decoder, depth_size)
        for key, entry in confidence_files.items()
    }
    override = get_calibration_override(options)
    return [
        build_raw_frame(
            colors[key].name,
            ColorImage(colors[key], color_size),
            ArrayImage(depths[key], depth_decoder, depth_size),
            override or cameras[key][0],
            override or cameras[key][0],
            cameras[key][1],
            confidences.get(key),
        )
        if key in colors and key in depths and key in cameras
        else None
        for key in sorted(colors.keys() | depths.keys())
    ]


def _infer_depth_size(metadata: _Record3DMetadata, depths: NumberedFiles) -> Size:
    if metadata.dw and metadata.dh:
        return metadata.dw, metadata.dh
    # Older recordings omit `dw` and `dh`, but their depth has the color image's aspect ratio.
    entry = depths[min(depths)]
    pixel_count = len(_decompress_lzfse(entry.read_bytes(), entry)) / 4
    scale = np.sqrt(pixel_count / (metadata.w * metadata.h))
    return max(1, round(scale * metadata.w)), max(1, round(scale * metadata.h))


def _decompress_lzfse(data: bytes, blob: Blob) -> bytes:
    import lzfse

    # The decoder misreads a missing end-of-stream marker as an output buffer that is too small.
    if not (data.startswith(b"bvx") and data.endswith(b"bvx$")):
        raise OSError(f"{blob} is not a complete LZFSE stream")
    try:
        return lzfse.decompress(data)
    except lzfse.error as error:
        raise OSError(f"{blob} is corrupt") from error


def _decode_pixels(data: bytes, blob: Blob, dtype: str, size: Size) -> np.ndarray:
    try:
        return np.frombuffer(_decompress_lzfse(data, blob), dtype).reshape(size[::-1])
    except ValueError as error:
        raise OSError(f"{blob}: {error}") from error
