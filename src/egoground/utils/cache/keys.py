"""Digests for cache keys. A key covers every input of its entry, so an entry is never stale."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np


def compute_digest(*parts: object) -> str:
    """Return the SHA-256 of `parts`: arrays and bytes by content, anything else by `repr`."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            hasher.update(f"{part.dtype}{part.shape}".encode())
            part = part.tobytes()
        content = part if isinstance(part, bytes) else ascii(part).encode()
        hasher.update(len(content).to_bytes(8))
        hasher.update(content)
    return hasher.hexdigest()


def compute_file_fingerprint(files: Iterable[Path]) -> str:
    """Return a SHA-256 of the path, size, mtime and ctime of each of `files`.

    Contents are not read, because weights and datasets are too large to hash on every run.
    """
    stats = ((str(file.resolve()), file.stat()) for file in sorted(files))
    return compute_digest(
        [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]
    )
