"""Three-way merge of generated sentences into a sentence file that the user may have edited.

Sentences are compared per scan, by checksum: those in the file, those in the scan's record, and
those that the record had at the previous merge (the base), which a hidden file stores.
"""

import json
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

from egoground.benchmark.json_stream import iterate_json_list
from egoground.benchmark.writing import write_sentences
from egoground.utils.file_io import write_file
from egoground.utils.logging import logger
from egoground.utils.output_directory import read_manifest, write_manifest


def compute_scan_checksums(sentences: Iterable[Any]) -> tuple[Counter[str], int]:
    """Return the CRC-32 of each scan's `sentences`, which is 0 for none, and their total count."""
    checksums: Counter[str] = Counter()
    sentence_count = 0
    for sentence in sentences:
        scan_name, content = _get_scan_name(sentence), json.dumps(sentence, sort_keys=True)
        checksums[scan_name] = zlib.crc32(content.encode(), checksums[scan_name])
        sentence_count += 1
    return checksums, sentence_count


def merge_sentences(
    path: Path,
    listed_scans: Collection[str],
    record_checksums: dict[str, int],
    read_sentences: Callable[[str], Iterable[Any]],
) -> int:
    """Update the file at `path` for the scans of `record_checksums`. Return its sentence count.

    Only the sentences of new, changed and removed scans are touched. If the user has edited some
    of those, the file is backed up first. `listed_scans` are those in the current info file.
    """

    def iterate_stored_sentences() -> Iterator[Any]:
        return iterate_json_list(path) if path.exists() else iter(())

    base_path = path.with_name(f".{path.name}.checksums")
    file_checksums, sentence_count = compute_scan_checksums(iterate_stored_sentences())
    base_checksums: dict[str, int] = {}
    if path.exists():  # without a stored base, the records of its scans count as unchanged
        known_scans = {*listed_scans, *(file_checksums.keys() & record_checksums.keys())}
        base_checksums = {name: record_checksums.get(name, -1) for name in known_scans}
        base_checksums |= read_manifest(base_path) or {}
    outdated_scans = {
        name
        for name in base_checksums | record_checksums
        if record_checksums.get(name, 0) not in (base_checksums.get(name, 0), file_checksums[name])
    }
    if any(file_checksums[name] not in (base_checksums.get(name), 0) for name in outdated_scans):
        backup_paths = (path.with_name(f"{path.name}.{number}.bak") for number in count(1))
        backup_path = next(candidate for candidate in backup_paths if not candidate.exists())
        write_file(backup_path, path.read_bytes())
        logger.warning(
            f"{path} has edited sentences of scans that were since changed or removed. "
            f"The edited file is kept as {backup_path}."
        )

    def iterate_merged_sentences() -> Iterator[Any]:
        for sentence in iterate_stored_sentences():
            if _get_scan_name(sentence) not in outdated_scans:
                yield sentence
        for name in filter(outdated_scans.__contains__, record_checksums):
            yield from read_sentences(name)

    if outdated_scans or (record_checksums and not path.exists()):
        write_sentences(path, iterate_merged_sentences())
        sentence_count = sum(1 for _ in iterate_stored_sentences())
    if record_checksums or sentence_count:
        write_manifest(base_path, record_checksums)
    else:
        path.unlink(missing_ok=True)
        base_path.unlink(missing_ok=True)
    return sentence_count


def _get_scan_name(sentence: Any) -> str:
    return str(sentence.get("scan_id")) if isinstance(sentence, dict) else ""
