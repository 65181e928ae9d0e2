"""The cache directory: one file per entry, with least-recently-used eviction.

Processes share it without locks. An entry is created by an atomic rename, equal keys imply equal
content, and a missing or corrupt entry is recomputed.
"""

import functools
import math
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from platformdirs import user_cache_path

from egoground.errors import InputError
from egoground.utils.cache.records import read_record, write_record
from egoground.utils.file_io import OWNER_ONLY_MODE, write_atomically
from egoground.utils.logging import logger

DEFAULT_LIMIT_GB = 5.0
_HEADROOM_FRACTION = 0.02
"""Eviction runs whenever this fraction of the limit has been written, and frees that much."""
_TEMP_FILE_MAX_AGE_S = 3600
# The directory may contain other files, so only names that match these are ever removed.
_ENTRY_PATTERN = re.compile(r"[a-z]+-[0-9a-f]{64}\.egocache")
_TEMP_FILE_PATTERN = re.compile(r"\.[0-9a-f]{32}\.egocache")
_OFF_VALUES = ("off", "0", "false", "no", "none")

RecordT = TypeVar("RecordT")


@dataclass(eq=False)
class DiskCache:
    """Maps a lowercase `namespace` and a SHA-256 `key` to a record; see `records`."""

    directory: Path | None
    """None disables the cache."""
    limit_bytes: float = DEFAULT_LIMIT_GB * 1e9
    _bytes_since_eviction: float = field(default=math.inf, repr=False)
    _logged_errors: set[str] = field(default_factory=set, repr=False)

    def get_or_compute(self, namespace: str, key: str, compute: Callable[[], RecordT]) -> RecordT:
        """Return the stored record, or call `compute` and store its result."""
        record = self.get(namespace, key)
        if record is None:
            record = compute()
            self.put(namespace, key, record)
        return record

    def get(self, namespace: str, key: str) -> Any:
        """Return the stored record, or None if it is missing or corrupt."""
        if self.directory is None:
            return None
        path = self.directory / f"{namespace}-{key}.egocache"
        try:
            record = read_record(path, key)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except Exception as error:  # corruption can raise from the zip, the JSON or a constructor
            logger.warning(f"The cache entry {path} cannot be used ({error}); recomputing it.")
            return None
        with suppress(OSError):
            os.utime(path)
        return record

    def put(self, namespace: str, key: str, record: object) -> None:
        """Store `record`. A failure raises nothing, and is logged once per cause."""
        if self.directory is None:
            return
        max_bytes = self.limit_bytes * (1 - _HEADROOM_FRACTION)
        try:
            # Owner-only, because entries contain images of private rooms.
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            path = self.directory / f"{namespace}-{key}.egocache"
            with write_atomically(path, owner_only=True) as temp_path:
                write_record(temp_path, key, record)
                size_bytes = temp_path.stat().st_size
                if size_bytes > max_bytes:
                    raise OSError("it is larger than EGOGROUND_CACHE_GB allows")
            self._bytes_since_eviction += size_bytes
            if self._bytes_since_eviction > _HEADROOM_FRACTION * self.limit_bytes:
                self._bytes_since_eviction = 0
                _evict_entries(self.directory, max_bytes)
        except (OSError, TypeError) as error:
            cause = getattr(error, "strerror", None) or str(error)
            if cause not in self._logged_errors:
                self._logged_errors.add(cause)
                logger.warning(
                    f"The {namespace} entry cannot be cached in {self.directory}: {cause}. "
                    "Set EGOGROUND_CACHE to another directory, or to off."
                )


NO_CACHE = DiskCache(None)
"""A cache that reads and writes nothing."""


def list_cache_files(directory: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Yield the entries and the temporary files in `directory`, and no other file."""
    for path in directory.iterdir() if directory.is_dir() else ():
        is_ours = _ENTRY_PATTERN.fullmatch(path.name) or _TEMP_FILE_PATTERN.fullmatch(path.name)
        with suppress(FileNotFoundError):  # another process is evicting concurrently
            if is_ours and path.is_file() and not path.is_symlink():
                yield path, path.stat()


def _evict_entries(directory: Path, max_bytes: float) -> None:
    """Remove stale temporary files, and the least recently used entries beyond `max_bytes`."""
    entries = []
    for path, stat in list_cache_files(directory):
        if stat.st_mode & 0o077:  # release 0.1.0 wrote entries with the umask's mode
            with suppress(OSError):
                path.chmod(OWNER_ONLY_MODE)
        if _ENTRY_PATTERN.fullmatch(path.name):
            entries.append((stat.st_mtime_ns, stat.st_size, path))
        elif time.time() - stat.st_mtime > _TEMP_FILE_MAX_AGE_S:
            path.unlink(missing_ok=True)
    total_bytes = 0
    for _, size_bytes, path in sorted(entries, reverse=True):
        total_bytes += size_bytes
        if total_bytes > max_bytes:
            path.unlink(missing_ok=True)


def get_user_cache() -> DiskCache:
    """Return the cache that EGOGROUND_CACHE and EGOGROUND_CACHE_GB currently configure.

    Only entry points call this. All other code receives a cache as an argument.
    """
    if os.environ.get("EGOGROUND_CACHE", "").lower() in _OFF_VALUES:
        return NO_CACHE
    limit_gb = os.environ.get("EGOGROUND_CACHE_GB") or str(DEFAULT_LIMIT_GB)
    return _create_cache(get_user_cache_directory(), limit_gb)


def get_user_cache_directory() -> Path:
    """Return the directory that EGOGROUND_CACHE names, or else the default, even if it is off."""
    location = os.environ.get("EGOGROUND_CACHE", "")
    if location.lower() in ("", *_OFF_VALUES):
        return user_cache_path("egoground") / "encoded"
    return Path(location).expanduser().absolute()


@functools.cache
def _create_cache(directory: Path, limit_gb: str) -> DiskCache:
    with suppress(ValueError):
        if float(limit_gb) >= 0:
            return DiskCache(directory if float(limit_gb) else None, float(limit_gb) * 1e9)
    raise InputError(f"EGOGROUND_CACHE_GB is {limit_gb!r}. Set a number of gigabytes, such as 5.")
