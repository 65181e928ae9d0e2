"""Classification of numbered files by role: color, depth, confidence, pose or intrinsics."""

import posixpath
import re
from collections import defaultdict
from dataclasses import dataclass

from egoground.errors import InputError
from egoground.io.parsing.file_series import (
    IMAGE_SUFFIXES,
    ROLE_SUFFIXES,
    NumberedFiles,
    index_by_number,
)
from egoground.io.parsing.file_store import FileEntry, FileStore, make_multiple_captures_error
from egoground.io.parsing.images import is_high_bit_depth
from egoground.io.parsing.tables import NUMBER_IN_NAME

_ROLE_BY_WORD = {
    word: role
    for role, words in {
        "color": "color colour colors colours rgb rgbs",
        "depth": "depth depths depthmap depthmaps",
        "confidence": "conf confidence confidences",
        "pose": "pose poses extrinsic extrinsics",
        "intrinsics": "intrinsic intrinsics",
    }.items()
    for word in words.split()
}
_IMAGE_WORDS = {"image", "images", "img", "imgs"}
_GENERIC_WORDS = {*_ROLE_BY_WORD, *_IMAGE_WORDS, "frame", "frames", "camera", "cam", "to"}
_REGISTERED_WORDS = {"aligned", "registered"}
_CALIBRATION_WORDS = {"calib", "calibration", "calibrations", "info"}
_DERIVED_IMAGE_NAME = re.compile(
    r"label|instance|semantic|mask|normal|thumb|preview|colou?ri[sz]ed|\bvis"
)


@dataclass(frozen=True, eq=False)
class _FileSeries:
    """Files of one directory whose names differ only in their numbers and suffixes."""

    role: str
    has_explicit_role: bool
    """True if a word in the path gives the role; False if it is inferred from the file type."""
    entries: list[FileEntry]

    @property
    def capture_directory(self) -> str:
        """The series' directory, or its parent if the directory is named after a role."""
        directory = self.entries[0].directory
        parent, name = posixpath.split(directory)
        role_words = {*_ROLE_BY_WORD, *_IMAGE_WORDS}
        role_words |= _CALIBRATION_WORDS if "intrinsics" in self.role else set()
        return parent if {*_split_words(name)} & role_words else directory

    def compute_priority(self, capture_directory: str) -> tuple:
        """Return the sort key that selects among series of the same role. Higher is better."""
        entry = self.entries[0]
        subdirectory = entry.directory.removeprefix(self.capture_directory).lower()
        words = {*_split_words(entry.stem), *re.findall(r"[a-z]+|\d+", subdirectory)}
        return (
            self.capture_directory == capture_directory,
            self.has_explicit_role,
            -len(words - _GENERIC_WORDS - _REGISTERED_WORDS),
            bool(words & _REGISTERED_WORDS),
            len(self.entries),
        )


def classify_files(files: FileStore) -> dict[str, NumberedFiles]:
    """Return the highest-priority file series of each role that occurs in `files`."""
    all_series = _group_series(files)
    directory = _find_capture_directory(files, all_series)
    files_by_role = {}
    for role in {series.role for series in all_series}:
        *alternatives, best_series = sorted(
            (series for series in all_series if series.role == role),
            key=lambda series: series.compute_priority(directory),
        )
        if (
            role in ("color", "depth")
            and alternatives
            and alternatives[-1].compute_priority(directory)
            == best_series.compute_priority(directory)
        ):
            raise InputError(
                f"The {role} images are ambiguous: {alternatives[-1].entries[0]} or "
                f"{best_series.entries[0]}. Move one sequence out of the capture directory."
            )
        if role == "intrinsics" and any(map(_is_second_rig_camera, best_series.entries)):
            raise InputError(
                f"{best_series.entries[0]} is one of several calibrations of its frame, as in "
                "RTAB-Map's multi-camera export. Only one camera per frame is supported. Split "
                "the images, and number each camera's part as a frame."
            )
        files_by_role[role] = index_by_number(best_series.entries, ROLE_SUFFIXES[role])
    if "depth intrinsics" in files_by_role and "intrinsics" not in files_by_role:
        files_by_role["intrinsics"] = files_by_role.pop("depth intrinsics")
    return files_by_role


def _group_series(files: FileStore) -> list[_FileSeries]:
    groups = defaultdict(list)
    for entry in files.entries:
        pattern = NUMBER_IN_NAME.sub("#", entry.stem)
        if "#" in pattern:
            groups[entry.directory, pattern, entry.suffix].append(entry)
    merged_groups: dict[tuple, list[FileEntry]] = defaultdict(list)
    for (directory, pattern, _), entries in groups.items():
        words = [*_split_words(pattern), *_split_words(posixpath.basename(directory))]
        has_jpeg = any((directory, pattern, suffix) in groups for suffix in (".jpg", ".jpeg"))
        role, is_explicit = _infer_role(entries, words, has_jpeg)
        if role == "intrinsics" and "depth" in words:
            role = "depth intrinsics"
        if role:
            merged_groups[role, is_explicit, directory, pattern] += entries
    return [
        _FileSeries(role, is_explicit, entries)
        for (role, is_explicit, *_), entries in merged_groups.items()
    ]


def _find_capture_directory(files: FileStore, all_series: list[_FileSeries]) -> str:
    """Return the shallowest directory with a depth series. A tie raises `InputError`."""
    depth_series = [series for series in all_series if series.role == "depth"]
    depth_series = [series for series in depth_series if series.has_explicit_role] or depth_series
    directories = sorted(
        {series.capture_directory for series in depth_series},
        key=lambda directory: (_get_path_depth(directory), directory),
    )
    if len(directories) > 1 and _get_path_depth(directories[0]) == _get_path_depth(directories[1]):
        raise make_multiple_captures_error(files.root, directories[0], directories[1])
    return directories[0] if directories else ""


def _infer_role(
    entries: list[FileEntry], words: list[str], has_jpeg: bool
) -> tuple[str | None, bool]:
    """Return the role of `entries`, and whether it is explicit in the `words` of their path.

    `has_jpeg` is true if JPEG files with the same name pattern are in the same directory.
    """
    suffix = entries[0].suffix
    if _DERIVED_IMAGE_NAME.search(" ".join(words)):
        return None, False
    if suffix in (".yaml", ".yml") and _CALIBRATION_WORDS & {*words}:
        return "intrinsics", True
    # In a name such as "depth_confidence", the second word gives the role.
    if re.search(r"\bdepth conf(idence)?\b", " ".join(words)):
        words = ["confidence", *words]
    for word in words:
        if word in _ROLE_BY_WORD and suffix in ROLE_SUFFIXES[_ROLE_BY_WORD[word]]:
            return _ROLE_BY_WORD[word], True
    if suffix == ".txt":
        return "pose", False
    if suffix in (".pgm", ".pfm", ".exr", ".npy"):
        return "depth", False
    if suffix not in IMAGE_SUFFIXES:
        return None, False
    has_image_word = bool(_IMAGE_WORDS & {*words})
    if suffix not in (".jpg", ".jpeg") and (
        (has_jpeg and not has_image_word) or any(map(is_high_bit_depth, entries[:3]))
    ):
        return "depth", False
    return "color", has_image_word


def _is_second_rig_camera(entry: FileEntry) -> bool:
    return bool(re.fullmatch(r"[\d.]+_1\.ya?ml", entry.name))


def _split_words(name: str) -> list[str]:
    return re.findall(r"[a-z]+", name.lower())


def _get_path_depth(directory: str) -> int:
    return directory.count("/") + bool(directory)
