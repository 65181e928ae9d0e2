"""Frame assembly for the formats that store intrinsics and a pose for each frame."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from egoground.errors import InputError
from egoground.io.options import ReadOptions
from egoground.io.parsing.distortion import UnsupportedLensError
from egoground.io.parsing.file_series import NumberedFiles
from egoground.io.parsing.file_store import FileEntry
from egoground.io.parsing.frame_assembly import build_raw_frame, open_image_pairs
from egoground.io.parsing.images import make_confidence_image
from egoground.io.parsing.intrinsics import Calibration, get_calibration_override
from egoground.io.parsing.poses import LOST_POSE
from egoground.io.raw_scan import RawFrame

PosedCamera = tuple[Calibration, np.ndarray]
"""A frame's calibration and its raw (4, 4) pose."""
RecordT = TypeVar("RecordT")

ARKIT_UP = (0.0, 1.0, 0.0)


def read_per_frame_files(
    files: NumberedFiles, read_file: Callable[[FileEntry], RecordT]
) -> dict[float, RecordT]:
    """Map `read_file` over `files`, skipping invalid ones. If all fail, raise the first error."""
    records, errors = {}, []
    for key, entry in files.items():
        try:
            records[key] = read_file(entry)
        except UnsupportedLensError:
            raise
        except InputError as error:
            errors.append(error)
    if errors and not records:
        raise errors[0]
    return records


def join_frames(
    colors: NumberedFiles,
    depths: NumberedFiles,
    confidences: NumberedFiles,
    cameras: dict[float, PosedCamera],
    options: ReadOptions,
) -> list[RawFrame | None]:
    """Join images and `cameras` on the frame key. A frame with a missing image is None."""
    # These formats store both images in the sensor's orientation.
    image_pairs = open_image_pairs(colors, depths, compares_edges=False)
    override = get_calibration_override(options)

    def build_frame(key: float) -> RawFrame:
        name, (color, depth) = colors[key].name, image_pairs[key]
        if key not in cameras:  # `RawScan.from_frames` skips it as a lost pose.
            return RawFrame(name, color, depth, np.eye(3), np.eye(3), LOST_POSE)
        calibration, pose = override or cameras[key][0], cameras[key][1]
        confidence = make_confidence_image(confidences.get(key))
        return build_raw_frame(name, color, depth, calibration, calibration, pose, confidence)

    keys = sorted(colors.keys() | depths.keys())
    return [build_frame(key) if key in image_pairs else None for key in keys]
