"""File locks that prevent two commands from writing the same output."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from egoground.errors import InputError

LOCK_TIMEOUT_S = 6.0
"""Data loader workers inherit the lock, and outlive a killed run by up to five seconds."""


@contextmanager
def lock_output(lock_path: Path, output: Path) -> Iterator[None]:
    """Hold `lock_path`, which guards `output`. The OS releases it if the process is killed."""
    lock = FileLock(lock_path)
    try:
        lock.acquire(timeout=LOCK_TIMEOUT_S)
    except Timeout as error:
        raise InputError(
            f"Another process is writing {output}. Wait for it, or choose another --out."
        ) from error
    except OSError as error:
        raise InputError(f"Cannot write {output} ({error}). Choose another --out.") from error
    try:
        yield
    finally:
        lock.release()
