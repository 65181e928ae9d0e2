"""The output directory of a dataset that is generated one scan at a time, resumably.

A manifest stores the command and its settings. A scan's record is written after its images, so
it marks the scan as complete. The info and sentence files are updated from the records last.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from egoground.benchmark.layout import get_infos_filename, sentences_name
from egoground.benchmark.safe_pickle import read_pickle
from egoground.benchmark.writing import write_infos
from egoground.datagen.sentence_merging import compute_scan_checksums, merge_sentences
from egoground.errors import InputError
from egoground.utils.file_io import write_file
from egoground.utils.logging import format_count
from egoground.utils.output_directory import (
    Manifest,
    OutputDirectory,
    acquire_output_directory,
    read_manifest,
    write_manifest,
)

RECORD_FILENAME = "room.json"


@dataclass(frozen=True)
class SplitCounts:
    room_count: int
    object_count: int
    sentence_count: int

    def __str__(self) -> str:
        return (
            f"{format_count(self.room_count, 'room')}, {format_count(self.object_count, 'object')}"
            f", {format_count(self.sentence_count, 'sentence')}"
        )


@contextmanager
def acquire_dataset_directory(
    manifest_path: Path,
    manifest: Manifest,
    list_other_differences: Callable[[Manifest], list[str]] = lambda stored_manifest: [],
) -> Iterator[OutputDirectory]:
    """Lock the parent of `manifest_path`, which must be empty or have a matching manifest.

    `manifest` has a "version", and "settings" keyed by flag name. `list_other_differences`
    describes any further mismatches of a stored manifest.
    """
    with acquire_output_directory(manifest_path) as directory:
        if (stored_manifest := read_manifest(manifest_path)) is None:
            write_manifest(manifest_path, manifest)
        else:
            _check_manifest(manifest_path, stored_manifest, manifest, list_other_differences)
        directory.remove_temp_files()
        directory.check_unmodified(*map(get_infos_filename, ("train", "val")))
        yield directory


def _check_manifest(
    manifest_path: Path,
    stored_manifest: Manifest,
    expected_manifest: Manifest,
    list_other_differences: Callable[[Manifest], list[str]],
) -> None:
    try:
        version, stored_settings = stored_manifest["version"], dict(stored_manifest["settings"])
        other_differences = list_other_differences(stored_manifest)
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"{manifest_path} is corrupt. Choose a new or empty output directory."
        ) from error
    if version != expected_manifest["version"]:
        raise InputError(
            f"{manifest_path.parent} has format version {version}; expected "
            f"{expected_manifest['version']}. Choose a new or empty output directory."
        )
    flag_differences = [
        f"--{name.replace('_', '-')} {stored_settings.get(name)}"
        for name, value in expected_manifest["settings"].items()
        if stored_settings.get(name) != value
    ]
    if differences := flag_differences + other_differences:
        raise InputError(
            f"{manifest_path.parent} was generated with {', '.join(differences)}. Pass the same "
            "settings to extend it, or choose a new output directory."
        )


def read_record(path: Path) -> dict[str, Any]:
    """Return a scan's record, which has its info file "entry" and its "sentences"."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is corrupt. Delete the file and rerun the command.") from error


def list_split_scans(root: Path, split: str) -> list[str]:
    """Return the names of the scans in the info file of `split`, if it exists."""
    path = root / get_infos_filename(split)
    if not path.is_file():
        return []
    try:
        return [entry["sample_idx"] for entry in read_pickle(path)["data_list"]]
    except (LookupError, TypeError) as error:
        raise InputError(f"{path} is corrupt. Delete the file and rerun the command.") from error


def write_split(
    directory: OutputDirectory, split: str, record_paths: Sequence[Path], categories: Sequence[str]
) -> SplitCounts:
    """Write the info and sentence files of `split`, or delete them if `record_paths` is empty."""
    root, entries, record_checksums = directory.path, [], {}
    for record in map(read_record, record_paths):
        entries.append(record["entry"])
        scan_name = record["entry"]["sample_idx"]
        record_checksums[scan_name] = compute_scan_checksums(record["sentences"])[0][scan_name]
    path_by_scan = dict(zip(record_checksums, record_paths, strict=True))
    sentence_count = merge_sentences(
        root / sentences_name(split),
        list_split_scans(root, split),
        record_checksums,
        lambda scan_name: read_record(path_by_scan[scan_name])["sentences"],
    )
    with directory.replace_file(get_infos_filename(split)) as infos_path:
        if entries:
            write_infos(root, split, entries, categories)
        else:
            infos_path.unlink(missing_ok=True)
    object_count = sum(len(entry["instances"]) for entry in entries)
    return SplitCounts(len(record_paths), object_count, sentence_count)


def write_notice(path: Path, text: str) -> None:
    """Write a README or credits file, unless it exists: the user may have added to it."""
    if not path.exists():
        write_file(path, text + "\n")
