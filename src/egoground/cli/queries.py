"""Streaming readers of `locate` requests from a file or standard input."""

import codecs
import io
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from egoground.errors import InputError
from egoground.grounders.query_validation import validate_query

STANDARD_INPUT = "-"
MAX_LINE_LENGTH = 100_000
MAX_JSON_BYTES = 64 * 2**20


@dataclass(frozen=True)
class LocateRequest:
    text: str
    top: int
    viewpoint: tuple[float, ...] | None
    exclude: tuple[int | str, ...] = ()
    """The ids of objects that are not the target."""
    id: Any = None
    """The client's request id, which the JSON answer echoes."""
    source_location: str = ""
    """File and line or item number, for error messages. Empty for a command-line argument."""
    error: str | None = None
    """The parse error, if any. It is raised by `validate_fields`, so the request gets a reply."""

    def validate_fields(self) -> None:
        if self.error:
            raise InputError(self.error)
        if any("\ud800" <= char <= "\udfff" or char == "\ufffd" for char in self.text):
            raise InputError(f"The sentence {self.text[:60]!a} is not UTF-8. Save it as UTF-8.")
        validate_query(self.text, self.top, self.viewpoint)


def read_requests(path: Path, defaults: LocateRequest) -> Iterator[LocateRequest]:
    """Open `path` eagerly, so that a wrong path fails before encoding, and read it lazily."""
    if str(path) == STANDARD_INPUT:
        return _read_lines(sys.stdin.buffer, "standard input", defaults)
    try:
        file = path.expanduser().open("rb")
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. Pass a text file with one sentence per line."
        ) from error
    if path.suffix.lower() == ".json":
        with file:
            return iter(_parse_json_list(file.read(MAX_JSON_BYTES + 1), path, defaults))
    return _read_lines(file, str(path), defaults)


def _read_lines(file: Any, source_name: str, defaults: LocateRequest) -> Iterator[LocateRequest]:
    # Windows PowerShell and Excel's "Unicode text" write UTF-16.
    is_utf16 = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    with io.TextIOWrapper(file, "utf-16" if is_utf16 else "utf-8-sig", "replace") as stream:
        lines = iter(lambda: stream.readline(MAX_LINE_LENGTH + 1), "")
        for line_number, line in enumerate(lines, start=1):
            source_location = f"{source_name}, line {line_number}"
            request = replace(defaults, text=line.strip(), source_location=source_location)
            if len(line) > MAX_LINE_LENGTH:
                while line and not line.endswith("\n"):
                    line = stream.readline(MAX_LINE_LENGTH)
                message = (
                    f"The line exceeds {MAX_LINE_LENGTH:,} characters. Write one sentence per line."
                )
                yield replace(request, text="", error=message)
            elif request.text.startswith("{"):
                try:
                    yield _parse_json_item(json.loads(line, parse_constant=str), request)
                except (ValueError, RecursionError) as error:
                    yield replace(request, error=f"The line is not valid JSON ({error}). Fix it.")
            elif request.text and not request.text.startswith("#"):
                yield request


def _parse_json_list(content: bytes, path: Path, defaults: LocateRequest) -> list[LocateRequest]:
    if len(content) > MAX_JSON_BYTES:
        raise InputError(
            f"{path} exceeds {MAX_JSON_BYTES >> 20} MB. Pass a file with one sentence per line."
        )
    remedy = 'Expected a list of sentences or of {"text": ...}. For JSON Lines, use .jsonl.'
    try:
        items = json.loads(content, parse_constant=str)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). {remedy}") from error
    if not isinstance(items, list) or not items:
        raise InputError(f"{path} contains no list of sentences. {remedy}")
    return [
        _parse_json_item(item, replace(defaults, source_location=f"{path}, item {item_number}"))
        for item_number, item in enumerate(items, start=1)
    ]


def _parse_json_item(item: Any, defaults: LocateRequest) -> LocateRequest:
    record = item if isinstance(item, dict) else {"text": item}
    fields = {key: value for key, value in record.items() if value is not None}
    request = replace(defaults, id=fields.get("id"))
    text, top = fields.get("text"), fields.get("top", request.top)
    viewpoint = fields.get("viewpoint", request.viewpoint)
    if "query" in fields:
        if text is not None or not isinstance(fields["query"], dict):
            return replace(request, error='"query" must be a JSON object, and replaces "text".')
        text = json.dumps(fields["query"], ensure_ascii=False)
    if not isinstance(text, str):
        return replace(request, error='The request has no sentence. Pass {"text": "the chair"}.')
    request = replace(request, text=text)
    exclude = fields.get("exclude", request.exclude)
    if not isinstance(exclude, list | tuple) or not set(map(type, exclude)) <= {int, str}:
        return replace(request, error=f"exclude={exclude!r} must be a list of object ids.")
    request = replace(request, exclude=tuple(exclude))
    if type(top) is not int:
        return replace(request, error=f"top={top!r} must be an integer.")
    if viewpoint is None:
        return replace(request, top=top)
    if not isinstance(viewpoint, list | tuple) or not all(
        type(coordinate) in (int, float) and abs(coordinate) < 1e12 for coordinate in viewpoint
    ):
        return replace(request, error=f"viewpoint={viewpoint!r} must be three numbers, [x, y, z].")
    return replace(request, top=top, viewpoint=tuple(viewpoint))
