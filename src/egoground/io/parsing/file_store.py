"""Uniform read-only access to the files of a directory or a zip archive."""

import os
import posixpath
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import IO, Self

from egoground.errors import InputError

MAX_FILES = 600_000
MAX_FILE_BYTES = 256 * 2**20
"""Limit on the uncompressed size of one image or table."""
MAX_ARCHIVE_BYTES = 256 * 2**30
"""Limit on the total uncompressed size of an archive."""
ZIP_SUFFIXES = (".zip", ".r3d")
ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError)
"""The exceptions other than `OSError` from reading a corrupt archive member."""
_MAX_DIRECTORY_DEPTH = 5
_SYSTEM_DIRECTORIES = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information")


@dataclass(frozen=True)
class FileEntry:
    """A file under the directory `root`, or a member of the archive `root` (never extracted)."""

    root: Path
    relative_path: str
    """POSIX path relative to `root`."""
    is_zipped: bool = False

    def __str__(self) -> str:
        return str(self.root / self.relative_path)

    @property
    def name(self) -> str:
        return posixpath.basename(self.relative_path)

    @property
    def directory(self) -> str:
        return posixpath.dirname(self.relative_path)

    @property
    def stem(self) -> str:
        """The lowercase file name without its suffix."""
        return posixpath.splitext(self.name)[0].lower()

    @property
    def suffix(self) -> str:
        """The lowercase suffix, including the dot."""
        return posixpath.splitext(self.name)[1].lower()

    def open_binary(self) -> IO[bytes]:
        if not self.is_zipped:
            return (self.root / self.relative_path).open("rb")
        try:
            return _get_archive(self.root).open(self.relative_path)
        except (*ARCHIVE_ERRORS, RuntimeError, KeyError, ValueError) as error:
            raise OSError(f"{self}: {error}") from error

    def read_bytes(self) -> bytes:
        if self.is_zipped:
            size = _get_archive(self.root).getinfo(self.relative_path).file_size
        else:
            size = (self.root / self.relative_path).stat().st_size
        if size > MAX_FILE_BYTES:
            raise InputError(
                f"{self} is larger than the limit of {MAX_FILE_BYTES >> 20} MB for an image or a "
                "table. Downscale or split the capture."
            )
        try:
            with self.open_binary() as file:
                return file.read(size)
        except ARCHIVE_ERRORS as error:
            raise OSError(f"{self}: {error}") from error


@dataclass(frozen=True, eq=False)
class FileStore:
    """The sorted files of a directory tree or an archive, excluding hidden and system files."""

    root: Path
    entries: list[FileEntry]

    @classmethod
    def from_path(cls, root: Path) -> Self:
        is_zipped = not root.is_dir()
        entries = []
        for relative_path in _list_archive(root) if is_zipped else _walk_directory(str(root), ""):
            entries.append(FileEntry(root, relative_path, is_zipped))
            if len(entries) > MAX_FILES:
                raise InputError(
                    f"{root} contains over {MAX_FILES:,} files. Pass the directory of a single "
                    "capture, or subsample the frames."
                )
        return cls(root, sorted(entries, key=lambda entry: entry.relative_path))

    @cached_property
    def _entries_by_path(self) -> dict[str, FileEntry]:
        return {entry.relative_path.lower(): entry for entry in self.entries}

    def get_entry(self, *parts: str) -> FileEntry | None:
        """Return the file at the path joined from `parts` (case-insensitive)."""
        return self._entries_by_path.get(posixpath.normpath(posixpath.join(*parts)).lower())

    def find_by_name(self, *names: str) -> FileEntry | None:
        """Return the shallowest file whose lowercase name is in `names`."""
        matches = [entry for entry in self.entries if entry.name.lower() in names]
        return self.select_shallowest(matches)

    def select_shallowest(self, entries: list[FileEntry]) -> FileEntry | None:
        """Return the least nested of `entries`. A tie between directories raises `InputError`."""
        min_depth = min((entry.relative_path.count("/") for entry in entries), default=0)
        matches = [entry for entry in entries if entry.relative_path.count("/") == min_depth]
        if len({entry.directory for entry in matches}) > 1:
            raise make_multiple_captures_error(
                self.root, matches[0].directory, matches[-1].directory
            )
        return matches[0] if matches else None

    def list_directory(self, *parts: str) -> list[FileEntry]:
        """Return the files directly in the directory joined from `parts` (case-insensitive)."""
        directory = posixpath.join(*parts).lower().rstrip("/")
        return [entry for entry in self.entries if entry.directory.lower() == directory]


def make_multiple_captures_error(root: Path, first_path: str, second_path: str) -> InputError:
    return InputError(
        f"{root} contains several captures, such as {first_path} and {second_path}. "
        "Pass one of them."
    )


def _is_system_file(name: str) -> bool:
    return name.startswith((".", "~$")) or name in _SYSTEM_DIRECTORIES


def _walk_directory(directory: str, prefix: str) -> Iterator[str]:
    can_descend = prefix.count("/") < _MAX_DIRECTORY_DEPTH
    with os.scandir(directory) as children:
        for child in children:
            if _is_system_file(child.name):
                continue
            if child.is_file():
                yield prefix + child.name
            elif child.is_dir() and can_descend and os.access(child, os.R_OK):
                yield from _walk_directory(child.path, f"{prefix}{child.name}/")


def _list_archive(path: Path) -> list[str]:
    members = _get_archive(path).infolist()
    if sum(member.file_size for member in members) > MAX_ARCHIVE_BYTES:
        raise InputError(
            f"{path} is over {MAX_ARCHIVE_BYTES >> 30} GB uncompressed. Split the capture."
        )
    return [
        member.filename
        for member in members
        if posixpath.basename(member.filename)
        and not any(map(_is_system_file, member.filename.split("/")))
    ]


def get_file_state(path: Path) -> tuple[int, ...]:
    """Return a cache key for an open handle of `path`: inode, size, mtime, ctime and process ID.

    The process ID keeps a forked process from sharing its parent's file offsets.
    """
    stat = path.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, os.getpid()


def _get_archive(path: Path) -> zipfile.ZipFile:
    return _open_archive(path, get_file_state(path))


@lru_cache(maxsize=16)
def _open_archive(path: Path, _file_state: tuple[int, ...]) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise InputError(f"{path} is not a valid zip archive. Copy or export it again.") from error
