"""Lazy decoding of stored color, depth and confidence images."""

import hashlib
import io
import re
import struct
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import IO, Protocol

import numpy as np
from PIL import ExifTags, Image

from egoground.errors import InputError
from egoground.io.parsing.file_store import ARCHIVE_ERRORS, FileEntry

MAX_PIXELS = 64_000_000
# An allowlist, because Pillow detects formats by content and runs external programs for some (EPS).
_PILLOW_FORMATS = ("JPEG", "PNG", "PPM", "TIFF", "BMP", "WEBP")
_PGM_SEPARATOR = rb"(?:\s|#.*\n)+"
_PGM_HEADER = re.compile(rb"P5" + (_PGM_SEPARATOR + rb"(\d+)") * 3 + rb"\s")
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Size = tuple[int, int]
"""(width, height) in pixels."""


class Blob(Protocol):
    def read_bytes(self) -> bytes: ...


@dataclass(frozen=True)
class _EncodedImage:
    blob: Blob

    def compute_digest(self) -> bytes:
        try:
            return hashlib.sha256(self.blob.read_bytes()).digest()
        except OSError:  # An unreadable frame is skipped, so a constant digest is sufficient.
            return b"unreadable"


@dataclass(frozen=True)
class ColorImage(_EncodedImage):
    size: Size
    """The size that the intrinsics assume. Loading an image of another size raises `OSError`."""
    applies_exif: bool = False
    """Whether to transpose the stored pixels as the EXIF orientation tag specifies."""

    def compute_digest(self) -> bytes:
        return super().compute_digest() + (b"exif" if self.applies_exif else b"")

    def load_pixels(self) -> Image.Image:
        image = open_image(io.BytesIO(self.blob.read_bytes()), self.blob)
        if self.applies_exif and (transpose := get_exif_transpose(image)) is not None:
            image = image.transpose(transpose)
        _check_size(image.size, self.size)
        return image


@dataclass(frozen=True)
class ArrayImage(_EncodedImage):
    """A depth or confidence image, which `decoder` converts to an array."""

    decoder: Callable[[bytes, Blob], np.ndarray]
    size: Size
    """The expected size, or (0, 0) if it is unknown before decoding."""

    def load_pixels(self) -> np.ndarray:
        array = self.decoder(self.blob.read_bytes(), self.blob)
        if any(self.size):
            _check_size(array.shape[::-1], self.size)
        return array


def make_depth_image(entry: FileEntry, size: Size) -> ArrayImage:
    return ArrayImage(entry, decode_depth, size)


def make_confidence_image(entry: FileEntry | None) -> ArrayImage | None:
    return None if entry is None else ArrayImage(entry, decode_array, (0, 0))


def decode_depth(data: bytes, blob: Blob) -> np.ndarray:
    return validate_depth_array(decode_array(data, blob), str(blob))


def validate_depth_array(array: np.ndarray, source: str) -> np.ndarray:
    """Return `array` as (h, w). Raises `InputError` unless it has one channel of over 8 bits."""
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.ndim != 2 or array.dtype.itemsize == 1 or array.dtype.kind not in "uif":
        raise _make_not_depth_error(source)
    return array


def decode_array(data: bytes, blob: Blob) -> np.ndarray:
    """Decode NPY, OpenEXR or image file `data` without rescaling the values."""
    try:
        if data.startswith(b"\x93NUMPY"):
            return _decode_npy(data, blob)
        if data.startswith(b"v/1\x01"):
            return _decode_exr(data, blob)
        header = _PGM_HEADER.match(data)
        if header and int(header[3]) > 255:  # Pillow would rescale a 16-bit PGM to [0, 65535].
            width, height = int(header[1]), int(header[2])
            check_pixel_count((width, height), blob)
            return np.frombuffer(data, ">u2", width * height, header.end()).reshape(height, width)
        return np.asarray(open_image(io.BytesIO(data), blob))
    except InputError:
        raise
    except Exception as error:  # Decoders raise almost any exception for corrupt data.
        raise OSError(str(error)) from error


def probe_image_size(
    entries: Sequence[FileEntry], is_depth: bool = False, applies_exif: bool = False
) -> Size:
    """Return the most common size among five of `entries`. Only NPY and EXR files are decoded."""
    size_counts: Counter[Size] = Counter()
    for entry in [*entries[:: len(entries) // 5 + 1], *entries[:100]]:
        try:
            size_counts[_read_image_size(entry, is_depth, applies_exif)] += 1
        except (OSError, SyntaxError):
            continue
        if size_counts.total() == min(5, len(entries)):
            break
    if not size_counts:
        raise InputError(
            f"{entries[0]} and the other files of its sequence are not valid images. "
            "Copy the capture again."
        )
    return size_counts.most_common(1)[0][0]


def is_high_bit_depth(entry: FileEntry) -> bool:
    """Return whether `entry` is a single-channel image with more than 8 bits per pixel."""
    try:
        with entry.open_binary() as file:
            return open_image(file, entry).mode[0] in "IF"
    except (OSError, SyntaxError):
        return False


def check_pixel_count(size: Sequence[int], source: object) -> None:
    if np.prod(size, dtype=float) > MAX_PIXELS:
        raise _make_too_large_error(source)


def _read_image_size(entry: FileEntry, is_depth: bool, applies_exif: bool) -> Size:
    if entry.suffix in (".npy", ".exr"):
        height, width = decode_depth(entry.read_bytes(), entry).shape
        return width, height
    with entry.open_binary() as file:
        image = open_image(file, entry)
    if is_depth and image.mode[0] not in "IF":
        raise _make_not_depth_error(entry)
    return get_oriented_size(image) if applies_exif else image.size


def get_exif_transpose(image: Image.Image) -> Image.Transpose | None:
    """Return the operation that the EXIF orientation tag specifies, without decoding `image`."""
    exif = Image.Exif()
    try:
        exif.load(image.info.get("exif", b""))  # `getexif` would decode a PNG.
        return _EXIF_TRANSPOSES.get(exif.get(ExifTags.Base.Orientation, 1))
    except (OSError, SyntaxError, TypeError, ValueError, LookupError, struct.error):
        return None


def get_oriented_size(image: Image.Image) -> Size:
    """Return the size of `image` after its EXIF orientation."""
    swaps_axes = get_exif_transpose(image) in [_EXIF_TRANSPOSES[tag] for tag in range(5, 9)]
    return image.size[::-1] if swaps_axes else image.size


def open_image(file: IO[bytes], source: object) -> Image.Image:
    """Read the image header from `file`. Pillow decodes the pixels on first access."""
    try:
        image = Image.open(file, formats=_PILLOW_FORMATS)
    except Image.DecompressionBombError as error:
        raise _make_too_large_error(source) from error
    except (Image.UnidentifiedImageError, ValueError, *ARCHIVE_ERRORS) as error:
        raise OSError(f"{source} is not an image") from error
    check_pixel_count(image.size, source)
    return image


def _decode_npy(data: bytes, source: object) -> np.ndarray:
    file, npy = io.BytesIO(data), np.lib.format
    is_version_1 = npy.read_magic(file) == (1, 0)
    shape, *_ = (npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0)(file)
    check_pixel_count(shape, source)
    return np.load(io.BytesIO(data), allow_pickle=False)


def _decode_exr(data: bytes, source: object) -> np.ndarray:
    import OpenEXR

    min_corner, max_corner = OpenEXR.File(io.BytesIO(data), header_only=True).header()["dataWindow"]
    check_pixel_count(max_corner.astype(float) - min_corner + 1, source)
    file = OpenEXR.File(io.BytesIO(data), separate_channels=True)
    if not file.parts:
        raise OSError(f"{source} is truncated")
    channels = file.channels()
    return channels[next((name for name in "ZRY" if name in channels), min(channels))].pixels


def _check_size(size: tuple[int, ...], expected_size: Size) -> None:
    if size != expected_size:
        raise OSError(f"the image size is {size}, but the intrinsics are for {expected_size}")


def _make_too_large_error(source: object) -> InputError:
    return InputError(f"{source} has more than {MAX_PIXELS:,} pixels. Downscale the images.")


def _make_not_depth_error(source: object) -> InputError:
    return InputError(
        f"{source} is an 8-bit or multi-channel image, not metric depth. "
        "Export depth as one channel of 16-bit integers or floats."
    )
