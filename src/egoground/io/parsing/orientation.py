"""The choice between the stored and the EXIF orientation of color images.

Some apps save depth in the orientation that the color image's tag specifies. Others keep depth in
the sensor's orientation, and the tag is only a hint for display.
"""

import io
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from PIL import Image

from egoground.errors import InputError
from egoground.io.parsing.file_store import FileEntry
from egoground.io.parsing.images import (
    Size,
    decode_depth,
    get_exif_transpose,
    get_oriented_size,
    open_image,
    probe_image_size,
)
from egoground.utils.logging import logger

_SAMPLE_COUNT = 8
_EDGE_MAP_SIZE = (96, 96)
_MIN_CORRELATION_MARGIN = 0.04


def probe_color_orientation(
    pairs: Sequence[tuple[FileEntry, FileEntry]], depth_size: Size, compares_edges: bool
) -> tuple[Size, bool]:
    """Return the size of the color images of `pairs`, and whether it is after EXIF orientation.

    The aspect ratio of `depth_size` decides. If it cannot, as for a tag of 180 degrees, a sample is
    decoded with `compares_edges`, and the stored orientation is kept without it.
    """
    tagged_pairs, aspect_gain = [], 0.0
    for color, depth in pairs[:: len(pairs) // _SAMPLE_COUNT + 1]:
        with suppress(OSError, SyntaxError), color.open_binary() as file:
            image = open_image(file, color)
            if get_exif_transpose(image) is not None:
                tagged_pairs.append((color, depth))
                aspect_gain += compute_aspect_error(image.size, depth_size)
                aspect_gain -= compute_aspect_error(get_oriented_size(image), depth_size)
    applies_exif = aspect_gain > 1e-6
    if compares_edges and tagged_pairs and abs(aspect_gain) < 1e-6:
        applies_exif = _is_exif_closer_to_depth(tagged_pairs)
    if applies_exif:
        logger.warning(
            f"Applied the EXIF orientation of the color images, such as {tagged_pairs[0][0]}, "
            "so that they match the depth images."
        )
    return probe_image_size([color for color, _ in pairs], applies_exif=applies_exif), applies_exif


def compute_aspect_error(size: Size, other_size: Size) -> float:
    """Return the absolute difference between the logarithms of the two aspect ratios."""
    return abs(float(np.log(size[0] * other_size[1] / (size[1] * other_size[0]))))


def _is_exif_closer_to_depth(pairs: Sequence[tuple[FileEntry, FileEntry]]) -> bool:
    """Return whether the color edges correlate better with the depth edges after orientation."""
    gains = []
    for color, depth in pairs:
        with suppress(OSError, SyntaxError):
            image = open_image(io.BytesIO(color.read_bytes()), color)
            transpose = get_exif_transpose(image)
            gray = image.convert("L").resize(_EDGE_MAP_SIZE)
            values = decode_depth(depth.read_bytes(), depth).astype(np.float32)
            values[~(np.isfinite(values) & (values > 0) & (values != 65535))] = np.nan
            log_depth = Image.fromarray(np.log(values))
            log_depth = log_depth.resize(_EDGE_MAP_SIZE, Image.Resampling.NEAREST)
            depth_edges = _compute_edge_map(log_depth, max_gradient=0.05)
            stored_edges, oriented_edges = (
                _compute_edge_map(candidate, max_gradient=25)
                for candidate in (gray, gray.transpose(transpose))  # type: ignore[arg-type]
            )
            gains.append(np.sum(depth_edges * (oriented_edges - stored_edges)))
    if not gains or abs(np.mean(gains)) < _MIN_CORRELATION_MARGIN:
        raise InputError(
            f"{pairs[0][0]} has an EXIF orientation tag, and its edges match the depth image "
            "equally with and without it. Save the color images in the orientation of the depth "
            "images, without the tag."
        )
    return bool(np.mean(gains) > 0)


def _compute_edge_map(image: Image.Image, max_gradient: float) -> np.ndarray:
    """Return the clipped gradient magnitude with zero mean and unit norm. NaN pixels give 0."""
    magnitude = np.hypot(*np.gradient(np.asarray(image, np.float32))).clip(max=max_gradient)
    is_valid = np.isfinite(magnitude)
    edges = np.where(is_valid, magnitude - np.nansum(magnitude) / max(is_valid.sum(), 1), 0)
    return edges / (np.linalg.norm(edges) + 1e-9)
