"""Ownership of an output directory: its lock, its manifest and the files it may replace."""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from egoground.errors import InputError
from egoground.utils.file_io import write_file
from egoground.utils.locks import lock_output

Manifest = dict[str, Any]
"""The JSON object that records which command wrote a directory, and with which settings."""

_TEMP_FILE_PATTERN = re.compile(r"\.[0-9a-f]{32}\.\w+|\.tmp[0-9A-Za-z]{6}")
"""The names that an interrupted `write_atomically` or safetensors' `save_file` leaves."""


class OutputDirectory:
    """The locked parent directory of `manifest_path`; see `acquire_output_directory`.

    A hidden file stores the SHA-256 of each file that a rerun replaces, so that an edit by the
    user is detected instead of overwritten.
    """

    def __init__(self, manifest_path: Path) -> None:
        self.path, self.manifest_path = manifest_path.parent, manifest_path
        self._digests_path = manifest_path.with_name(f".{manifest_path.name}.digests")
        self._digests = read_manifest(self._digests_path) or {}

    def check_unmodified(self, *filenames: str) -> None:
        """Raise `InputError` if one of `filenames` exists with content that we did not write.

        A file without a stored digest, such as one from release 0.1.0, counts as unmodified.
        """
        for filename in filenames:
            digest = self._compute_digest(filename)
            if digest not in (self._digests.setdefault(filename, digest), None):
                raise InputError(
                    f"{self.path / filename} was edited or was not written by egoground, and would "
                    "be overwritten. Move or delete it, or choose another output path."
                )
        write_manifest(self._digests_path, self._digests)

    @contextmanager
    def replace_file(self, filename: str) -> Iterator[Path]:
        """Yield the path of `filename`, if it is unmodified, to be written atomically."""
        self.check_unmodified(filename)
        del self._digests[filename]  # after a crash, both the old and the new content are accepted
        write_manifest(self._digests_path, self._digests)
        try:
            yield self.path / filename
        finally:
            self._digests[filename] = self._compute_digest(filename)
            write_manifest(self._digests_path, self._digests)

    def create_files(self, content_by_filename: dict[str, bytes]) -> bool:
        """Write the files, or return False and write none if a name is taken by other content."""
        contents = {self.path / name: content for name, content in content_by_filename.items()}
        existing_paths = set(filter(os.path.lexists, contents))
        if not all(
            path.is_file() and path.read_bytes() == contents[path] for path in existing_paths
        ):
            return False
        for path in sorted(contents.keys() - existing_paths):
            write_file(path, contents[path])
        return True

    def remove_temp_files(self) -> None:
        """Delete the partial files of a killed run. Valid only in an exclusive directory."""
        for path in list(self.path.iterdir()):
            if _TEMP_FILE_PATTERN.fullmatch(path.name) and path.is_file():
                path.unlink()

    def _compute_digest(self, filename: str) -> str | None:
        if not (self.path / filename).exists():
            return None
        with (self.path / filename).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def acquire_output_directory(
    manifest_path: Path, exclusive: bool = True
) -> Iterator[OutputDirectory]:
    """Create and lock the parent of `manifest_path`. The caller reads or writes the manifest.

    If `exclusive`, a non-empty directory without a manifest is rejected before anything is written
    to it. Otherwise it may contain other files, and only `manifest_path` is locked.
    """
    directory = manifest_path.parent
    if exclusive and not manifest_path.is_file() and any(directory.glob("[!.]*")):
        raise InputError(
            f"{directory} contains other files and no {manifest_path.name}. Choose a new or empty "
            "output directory."
        )
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise InputError(
            f"Cannot write to {directory} ({error}). Choose another output directory."
        ) from error
    lock_name = ".lock" if exclusive else f".{manifest_path.name}.lock"
    with lock_output(directory / lock_name, directory if exclusive else manifest_path):
        yield OutputDirectory(manifest_path)


def write_manifest(path: Path, manifest: Manifest) -> None:
    write_file(path, json.dumps(manifest, indent=1) + "\n")


def read_manifest(path: Path) -> Manifest | None:
    """Return the JSON object at `path`, or None if there is no such file."""
    if not os.path.lexists(path):
        return None
    try:
        return {**json.loads(path.read_bytes())}
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise InputError(
            f"{path} is corrupt or was not written by egoground ({error}). Move it, or choose "
            "another output directory."
        ) from error
