"""Streaming parser for large JSON lists of objects.

A million sentences parsed at once would take over a gigabyte, and pydantic has no incremental
parser. The list is therefore split into chunks at `}, {`. A chunk in brackets parses only if that
separator lies between two top-level items: inside a string or a nested list it leaves an
unterminated value, and the chunk is then extended.
"""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from pydantic_core import ValidationError, from_json

from egoground.errors import InputError

CHUNK_BYTES = 2**14
"""Larger chunks are slower: their objects leave the CPU cache and trigger garbage collections."""
_LAST_SEPARATOR = re.compile(rb".*\}\s*(,)\s*\{", re.DOTALL)


def iterate_json_list(path: Path) -> Iterator[Any]:
    """Yield the parsed items of the UTF-8 JSON list in `path`, holding one chunk in memory."""
    item_count = 0
    try:
        with path.open("rb") as file:
            for items in _parse_chunks(file):
                yield from items
                item_count += len(items)
    except (OSError, ValueError) as error:
        origin = f", counted from item {item_count}" if item_count else ""
        raise InputError(
            f"{path} cannot be read as a JSON list ({error}{origin}). Check the path, or copy the "
            "file again."
        ) from error


def format_validation_error(error: ValidationError) -> str:
    """Return the field and the message of the first error in a record."""
    details = error.errors()[0]
    return f"`{details['loc'][0]}`: {details['msg']}" if details["loc"] else details["msg"]


def _parse_chunks(file: BinaryIO) -> Iterator[list[Any]]:
    buffer = file.read(max(CHUNK_BYTES, 3)).removeprefix(codecs.BOM_UTF8)
    # The buffer doubles while no chunk parses, so the total time stays linear in the file size.
    while block := file.read(max(CHUNK_BYTES, len(buffer))):
        buffer += block
        if separator := _LAST_SEPARATOR.match(buffer):
            try:
                items = _parse_list(buffer[: separator.start(1)] + b"]")
            except ValueError as error:
                if not str(error).startswith("EOF while parsing"):
                    raise
            else:
                yield items
                buffer = b"[" + buffer[separator.end(1) :]
    yield _parse_list(buffer)


def _parse_list(content: bytes) -> list[Any]:
    # Interned values would be memoized by pickle, which would change `Dataset`'s fingerprint.
    items = from_json(content, allow_inf_nan=False, cache_strings="keys")
    if not isinstance(items, list):
        raise ValueError(f"it contains a {type(items).__name__}")
    return items
