"""Indexing of per-frame files by the frame number or timestamp in their names."""

from egoground.errors import InputError
from egoground.io.parsing.file_store import FileEntry
from egoground.io.parsing.tables import NUMBER_IN_NAME
from egoground.io.raw_scan import check_frame_count

NumberedFiles = dict[float, FileEntry]
"""Files by frame key (frame number or timestamp), in ascending order."""

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".ppm", ".tif", ".tiff", ".bmp", ".webp")
ROLE_SUFFIXES = {
    "color": IMAGE_SUFFIXES,
    # The 8-bit formats are included so that 8-bit depth is rejected with a specific message.
    "depth": (".npy", ".exr", ".pfm", ".pgm", *IMAGE_SUFFIXES),
    "confidence": (".png", ".npy", ".exr", ".pgm", ".tif", ".tiff"),
    "pose": (".txt", ".csv", ".npy"),
    "intrinsics": (".txt", ".csv", ".npy", ".json", ".yaml", ".yml"),
}
"""Accepted suffixes for each file role, in order of precedence."""
ROLE_SUFFIXES["depth intrinsics"] = ROLE_SUFFIXES["intrinsics"]


def index_by_number(entries: list[FileEntry], suffixes: tuple[str, ...]) -> NumberedFiles:
    """Index the `entries` with one of `suffixes` by the last number that varies between names.

    If a frame has several files, the one whose suffix comes first in `suffixes` is used.
    """
    matches = [
        (numbers, entry)
        for entry in entries
        if entry.suffix in suffixes and (numbers := NUMBER_IN_NAME.findall(entry.stem))
    ]
    if not matches:
        return {}
    # Exclude duplicates such as "7 (1).jpg", whose names contain an extra number.
    number_count = min(len(numbers) for numbers, _ in matches)
    matches = [(numbers, entry) for numbers, entry in matches if len(numbers) == number_count]
    columns = zip(*(numbers for numbers, _ in matches), strict=True)
    key_index = max((i for i, column in enumerate(columns) if len(set(column)) > 1), default=-1)
    files: NumberedFiles = {}
    for numbers, entry in sorted(matches, key=lambda match: suffixes.index(match[1].suffix)):
        first_entry = files.setdefault(float(numbers[key_index]), entry)
        if first_entry is not entry and first_entry.suffix == entry.suffix:
            raise InputError(f"{first_entry} and {entry} have the same frame number. Remove one.")
    check_frame_count(str(entries[0].root), len(files))
    return dict(sorted(files.items()))
