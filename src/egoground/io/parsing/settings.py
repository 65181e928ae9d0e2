"""Reading of named values from JSON, YAML, `name = value` text and tables with a header."""

import re
from typing import Any

import yaml

from egoground.errors import InputError
from egoground.io.parsing.cells import (
    detect_delimiter,
    is_number,
    normalize_text,
    read_text,
    split_numbers,
    split_unit,
)
from egoground.io.parsing.file_store import FileEntry
from egoground.io.parsing.json_files import read_json
from egoground.io.parsing.tables import Table

KeyValuePairs = list[tuple[str, list[str]]]
"""Dotted names with their cells: one for a scalar, and row by row for a matrix."""

MAX_YAML_CHARACTERS = 2**18
_MAX_NODES = 1_000_000
"""Limit on the values of a document. A value counts once per YAML alias that reaches it."""
_MAX_DEPTH = 12
_SECTION = re.compile(r"\s*\[([A-Za-z][\w .]*)\]\s*")
# A name of several words must start its line. So must one without "=" or ":", unless it is like
# `fy` or `k1`.
_NAME = re.compile(
    r"""^["' \t]{0,40}([A-Za-z][\w.]{0,60}(?: [A-Za-z(\[][\w)\]]{0,20}){0,4})["']?"""
    r"""(?:[ \t]{0,40}[=:]|[ \t,;]{1,40}(?="?[-+]?\d))"""
    r"""|(?<![\w.])([A-Za-z][\w.]{0,60})(?:["']?[ \t]{0,40}[=:]|(?<= [fckp][xy\d]) (?=-?\d))"""
)


def read_settings(entry: FileEntry) -> KeyValuePairs:
    if entry.suffix == ".json":
        return _flatten_document(read_json(entry, has_unique_keys=True), entry)
    if entry.suffix == ".npy":
        return []
    text = normalize_text(read_text(entry))
    if entry.suffix in (".yaml", ".yml"):
        return _flatten_document(_parse_yaml(text, entry), entry)
    return _parse_assignments(text)


def convert_table_to_settings(table: Table) -> KeyValuePairs:
    """Return each cell under its column name, prefixed by its row's labels, such as `depth`."""
    settings = []
    for row_index, row in enumerate(table.numbers):
        prefix = " ".join(cells[row_index][:40] for cells in [*table.labels.values()][:4])
        for index, name in enumerate(table.header):
            cell = table.labels[index][row_index] if index in table.labels else str(row[index])
            settings.append((f"{prefix.replace('.', ' ')}.{split_unit(name[:200])[0]}", [cell]))
    return settings


def _parse_yaml(text: str, entry: FileEntry) -> Any:
    """Return the first document as dicts, lists and strings. `BaseLoader` ignores all tags."""
    if len(text) > MAX_YAML_CHARACTERS:
        raise InputError(f"{entry} is over {MAX_YAML_CHARACTERS >> 10} KB. Keep one calibration.")
    # OpenCV's dialect has a malformed directive, and allows tabs and `name:value`.
    text = re.sub(r"(?m)^%YAML.*", "", text.expandtabs(4))
    text = re.sub(r"(?m)^( *\w[\w.]*):(?=\S)", r"\1: ", text)
    try:
        return next(filter(None, yaml.load_all(text, yaml.BaseLoader)), {})
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>",', "at").split())[:200]
        raise InputError(f"{entry} is not valid YAML ({cause}). Correct it.") from error


def _flatten_document(document: Any, entry: FileEntry) -> KeyValuePairs:
    cells_by_name: dict[str, list[str]] = {}
    stack, node_count = [("", document, 0)], 0
    while stack:
        name, node, depth = stack.pop()
        if isinstance(node, dict):
            merged = node.get("<<")  # The keys of a mapping override those that it merges.
            node = (merged if isinstance(merged, dict) else {}) | node
            children = [
                (f"{name}.{key[:100]}", child)
                for key, child in node.items()
                if key != "<<" and child is not None
            ]
        elif isinstance(node, list):
            children = [
                (f"{name}.{index}" if isinstance(child, dict) else name, child)
                for index, child in enumerate(node)
            ]
        else:
            cells_by_name.setdefault(name or "matrix", []).append(str(node)[:100].strip())
            continue
        node_count += len(children)
        if node_count > _MAX_NODES or depth > _MAX_DEPTH:
            raise InputError(
                f"{entry} expands to over {_MAX_NODES:,} values or {_MAX_DEPTH} levels. "
                "Keep one calibration, without nested aliases."
            )
        stack += [(child_name, child, depth + 1) for child_name, child in reversed(children)]
    return [*cells_by_name.items()]


def _parse_assignments(text: str) -> KeyValuePairs:
    """Parse `name = value` pairs. A value continues on the following lines of numbers."""
    assignments: list[tuple[str, list[str]]] = []
    section = parent = ""
    is_continued = False
    for line in text.splitlines():
        line = re.sub(r"#.*|//.*|^\s*[%;].*| ; [A-Za-z ]+$", "", line)
        matches = [*_NAME.finditer(line)]
        if section_match := _SECTION.fullmatch(line):
            section, is_continued = section_match[1][:100], False
        elif not matches and line.strip():
            is_continued &= not line.lstrip()[0].isalpha()
            if is_continued:
                assignments[-1][1].append(line.strip().removeprefix("- "))
        for index, match in enumerate(matches):
            end = matches[index + 1].start() if index + 1 < len(matches) else None
            name, value = split_unit(match[1] or match[2])[0], line[match.end() : end].strip()
            name = match[1] or match[2] if "." in match[0] else name
            # A name without a value is the parent of the names after it or indented below it.
            is_nested = index > 0 or line[0].isspace()
            assignments.append((f"{section}.{parent if is_nested else ''}.{name}", [value]))
            if not is_nested:
                parent = "" if value else name
            is_continued = not is_number(value.strip('"'))
    return [(name, _split_value(lines) or [""]) for name, lines in assignments]


def _split_value(lines: list[str]) -> list[str]:
    lines = [re.sub(r"(?<=\d) ?(px|pixels?)\b", "", line).strip(" \t,;|") for line in lines]
    lines = [*filter(None, lines)]
    if len(lines) == 1 and is_number(scalar := lines[0].strip("\"'")) and " " not in scalar:
        return [scalar]
    if lines and lines[0].strip("\"'")[:1].isalpha() and "(" not in lines[0]:
        return [lines[0].strip("\"'")]
    delimiter = detect_delimiter(lines[:50])
    return [cell for line in lines for cell in split_numbers(line, delimiter) if cell.strip("-")]
