"""ScanNet's `.sens` stream: a header, followed by each frame's pose, color and depth."""

import os
import struct
import zlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image

from egoground.errors import InputError
from egoground.io.conventions import Conventions
from egoground.io.options import ReadOptions
from egoground.io.parsing.file_store import MAX_FILE_BYTES
from egoground.io.parsing.frame_assembly import resize_calibrations
from egoground.io.parsing.images import ArrayImage, Blob, ColorImage, Size, check_pixel_count
from egoground.io.parsing.intrinsics import get_calibration_override, parse_calibration
from egoground.io.parsing.poses import convert_pose_matrices
from egoground.io.parsing.rectification import parse_depth_to_color, register_depth
from egoground.io.raw_scan import RawFrame, RawScan, check_frame_count

_PREAMBLE = struct.Struct("<IQ")
_STREAM_HEADER = struct.Struct("<64f2i4IfQ")
_FRAME_HEADER = struct.Struct("<16f4Q")
_CODEC_RAW, _CODEC_ZLIB = 0, 1


@dataclass(frozen=True)
class _FileSlice:
    path: Path
    offset: int
    length: int

    def __str__(self) -> str:
        return f"{self.path} at byte {self.offset}"

    def read_bytes(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.length)


@dataclass(frozen=True)
class _RawColorImage(ColorImage):
    def load_pixels(self) -> Image.Image:
        data, shape = self.blob.read_bytes(), (*self.size[::-1], 3)
        return Image.fromarray(_decode_pixels(data, self.blob, np.uint8, shape, is_zlib=False))


def read_sens(path: Path, options: ReadOptions | None = None) -> RawScan:
    """Index the stream at `path`. Frames are named as in ScanNet's export: 00000, 00001, ..."""
    with path.open("rb") as file:
        header = _read_header(file, path)
        color_codec, depth_codec, *dimensions, depth_scale, frame_count = header[64:]
        check_frame_count(str(path), frame_count)
        records = _read_records(file, path, frame_count)
    color_size: Size = (dimensions[0], dimensions[1])
    depth_size: Size = (dimensions[2], dimensions[3])
    for size in (color_size, depth_size):
        check_pixel_count(size, path)
    if color_codec not in (0, 1, 2) or depth_codec not in (_CODEC_RAW, _CODEC_ZLIB):
        raise InputError(
            f"{path} uses color codec {color_codec} and depth codec {depth_codec}. Only raw, PNG "
            "or JPEG color with raw or zlib depth is supported. Extract the frames with ScanNet's "
            "SensReader."
        )
    if not (records and min(dimensions) > 0 and 0 < depth_scale < np.inf):
        raise InputError(f"{path} contains no complete frame. Download it again.")

    options = options or ReadOptions()
    if override := get_calibration_override(options):
        K_color, K_depth = resize_calibrations(override, override, color_size, depth_size)
    else:
        K_color = parse_calibration(header[:16], str(path)).K
        K_depth = parse_calibration(header[32:48], str(path)).K
    color_class = _RawColorImage if color_codec == _CODEC_RAW else ColorImage
    depth_decoder = partial(
        _decode_pixels, dtype="<u2", shape=depth_size[::-1], is_zlib=depth_codec == _CODEC_ZLIB
    )
    poses = convert_pose_matrices(np.reshape([pose for pose, _, _ in records], (-1, 4, 4)))
    raw_frames = [
        RawFrame(
            f"{index:05d}",
            color_class(color_slice, color_size),
            ArrayImage(depth_slice, depth_decoder, depth_size),
            K_color,
            K_depth,
            poses[index],
        )
        for index, (_, color_slice, depth_slice) in enumerate(records)
    ]
    T_color_depth = parse_depth_to_color(header[16:32], header[48:64], str(path))
    units_per_m = options.depth_scale or depth_scale
    frames: list[RawFrame | None] = [
        register_depth(frame, T_color_depth, units_per_m) for frame in raw_frames
    ]
    frames += [None] * (frame_count - len(records))
    defaults = Conventions(depth_scale=depth_scale)
    return RawScan.from_frames(str(path), "ScanNet .sens", frames, defaults)


def _read_header(file: IO[bytes], path: Path) -> tuple:
    try:
        version, name_length = _PREAMBLE.unpack(file.read(_PREAMBLE.size))
        if version == 4 and name_length < 4096:
            file.seek(name_length, os.SEEK_CUR)
            return _STREAM_HEADER.unpack(file.read(_STREAM_HEADER.size))
    except struct.error:
        pass
    raise InputError(f"{path} is not a ScanNet stream of version 4. Download it again.")


def _read_records(
    file: IO[bytes], path: Path, frame_count: int
) -> list[tuple[list, _FileSlice, _FileSlice]]:
    """Return each frame's pose, color slice and depth slice, up to the first truncated frame."""
    records: list[tuple[list, _FileSlice, _FileSlice]] = []
    file_size = path.stat().st_size
    while len(records) < frame_count:
        header = file.read(_FRAME_HEADER.size)
        if len(header) < _FRAME_HEADER.size:
            break
        *pose, _, _, color_length, depth_length = _FRAME_HEADER.unpack(header)
        start = file.tell()
        end = start + color_length + depth_length
        if end > file_size or end - start > MAX_FILE_BYTES:
            break
        color_slice = _FileSlice(path, start, color_length)
        records.append((pose, color_slice, _FileSlice(path, start + color_length, depth_length)))
        file.seek(end)
    return records


def _decode_pixels(
    data: bytes, blob: Blob, dtype: type | str, shape: tuple[int, ...], is_zlib: bool
) -> np.ndarray:
    try:
        if is_zlib:
            data = zlib.decompressobj().decompress(data, 2 * int(np.prod(shape)))
        return np.frombuffer(data, dtype).reshape(shape)
    except (zlib.error, ValueError) as error:
        raise OSError(f"{blob}: {error}") from error
