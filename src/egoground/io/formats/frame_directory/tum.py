"""TUM RGB-D: its depth scale, published intrinsics and timestamp lists."""

import re

from egoground.io.parsing.cells import read_text
from egoground.io.parsing.file_series import NumberedFiles
from egoground.io.parsing.file_store import FileStore
from egoground.io.parsing.intrinsics import Calibration, parse_calibration

DEPTH_SCALE = 5000.0

_FREIBURG_INTRINSICS = {
    "1": (517.3, 516.5, 318.6, 255.3),
    "2": (520.9, 521.0, 325.1, 249.7),
    "3": (535.4, 539.2, 320.1, 247.6),
}
_CAMERA_NAME = re.compile(r"(?:freiburg|(?<![a-z])fr)[ _]?([123])(?!\d)")
_IMAGE_LIST_LINE = re.compile(r"^\s*(\d+(?:\.\d+)?)[\s,;]+(\S.*?)\s*$", re.MULTILINE)


def is_tum(files: FileStore) -> bool:
    return bool(files.find_by_name("rgb.txt") and files.find_by_name("depth.txt"))


def find_calibration(files: FileStore) -> Calibration | None:
    """Return the intrinsics of the Freiburg camera named in a list header or a directory name."""
    for entry in filter(None, map(files.find_by_name, ("rgb.txt", "depth.txt", "groundtruth.txt"))):
        text = f"{read_text(entry)[:500]} {files.root.resolve().name} {entry.directory}"
        if match := _CAMERA_NAME.search(text.lower()):
            source = f"TUM's camera freiburg{match[1]}"
            return parse_calibration(_FREIBURG_INTRINSICS[match[1]], source, (640, 480))
    return None


def index_by_timestamp(files: FileStore, list_name: str, images: NumberedFiles) -> NumberedFiles:
    """Rekey `images` by their timestamps in the file `list_name`, unless it lists none of them."""
    list_file = files.find_by_name(list_name)
    if list_file is None:
        return images
    timestamps_by_stem = {
        re.split(r"[/\\]", path)[-1].lower().rpartition(".")[0]: float(timestamp)
        for timestamp, path in _IMAGE_LIST_LINE.findall(read_text(list_file))
    }
    images_by_timestamp = {
        timestamps_by_stem[entry.stem]: entry
        for entry in images.values()
        if entry.stem in timestamps_by_stem
    }
    return dict(sorted(images_by_timestamp.items())) or images
