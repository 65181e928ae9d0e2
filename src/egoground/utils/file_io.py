"""Atomic file writes, so that neither a crash nor a full disk leaves a partial file."""

import io
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from PIL import Image

OWNER_ONLY_MODE = 0o600


@contextmanager
def write_atomically(path: Path, owner_only: bool = False) -> Iterator[Path]:
    """Yield an empty temporary file, which is renamed to `path` if the block raises no error.

    The file gets mode 0600 if `owner_only`, and otherwise the mode of the file that it replaces.
    An `OSError` of the write has `path` as its `filename`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temp_path = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        temp_path.touch(OWNER_ONLY_MODE if owner_only or path.is_file() else 0o666)
        mode = (path if path.is_file() and not owner_only else temp_path).stat().st_mode
        yield temp_path
        with temp_path.open("rb+") as file:  # or a power loss could leave `path` empty
            os.fsync(file.fileno())
        with suppress(OSError):  # FAT and some network file systems have no modes
            temp_path.chmod(mode)
        temp_path.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(temp_path)):
            error.filename = str(path)
        raise
    finally:
        temp_path.unlink(missing_ok=True)


def write_file(path: Path, content: bytes | str) -> None:
    """Write `content` atomically. Text is UTF-8, with lone surrogates as backslash escapes."""
    with write_atomically(path) as temp_path:
        temp_path.write_bytes(
            content.encode(errors="backslashreplace") if isinstance(content, str) else content
        )


def write_image(path: Path, image: "Image.Image", image_format: str, **options: Any) -> None:
    """Encode in memory, because Pillow ignores a short write of a JPEG file to a full disk."""
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    write_file(path, buffer.getvalue())
