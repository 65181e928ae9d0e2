"""Parsing of tables: plain text, CSV in any locale, and NPY."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float

from egoground.errors import InputError
from egoground.io.parsing.cells import (
    UNITS,
    detect_delimiter,
    is_number,
    normalize_text,
    parse_number,
    read_text,
    split_cells,
    split_numbers,
    split_words,
)
from egoground.io.parsing.file_store import FileEntry
from egoground.io.parsing.images import decode_array

NUMBER_IN_NAME = re.compile(r"\d+(?:\.\d+)?")
_COMMENT = re.compile(r"#.*|^\s*(?:%|//).*")
_LABEL = re.compile(r"(?i)[./\\]*[^\W\d].*|.*\.[a-z]{3,4}")
_AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")

_Rows = dict[int, list[str]]
"""Cells by line number."""


@dataclass(frozen=True, eq=False)
class Table:
    source: str
    numbers: Float[np.ndarray, "rows columns"]
    """NaN for a cell that is empty or text."""
    header: list[str] = field(default_factory=list)
    """Column names, with any unit in brackets. Empty unless the file names every column."""
    preamble: str = ""
    """All text above the first row."""
    labels: dict[int, list[str]] = field(default_factory=dict)
    """The cells of each column of words or file names, by column index."""
    errors: dict[int, str] = field(default_factory=dict)
    """The error message for each column that contains text, by column index."""

    @property
    def values(self) -> Float[np.ndarray, "rows columns"]:
        return self.get_columns(range(self.numbers.shape[1]))

    def get_columns(self, indices: Iterable[int]) -> Float[np.ndarray, "rows selected"]:
        """Return the columns at `indices`. Raises `InputError` if one contains text."""
        indices = list(indices)
        if messages := [self.errors[index] for index in indices if index in self.errors]:
            raise InputError(messages[0])
        return self.numbers[:, indices]


def read_table(entry: FileEntry) -> Table:
    """Read a rectangular table, skipping any title, comments and blank lines."""
    if entry.suffix == ".npy":
        array = np.atleast_2d(decode_array(entry.read_bytes(), entry))
        if not array.size or array.dtype.kind not in "uif":
            raise InputError(f"{entry} contains no real numbers. Save a float array.")
        return Table(str(entry), array.reshape(len(array), -1).astype(float))
    rows, preamble, delimiter = _read_cells(entry)
    column_count = _count_columns(rows, entry)
    header = _find_header(preamble, delimiter, column_count, entry)
    columns = [*map(list, zip(*rows.values(), strict=False))][:column_count]
    # Drop unnamed empty columns at both edges, which leading and trailing delimiters leave.
    used = [i for i, cells in enumerate(columns) if any(cells) or any(header[i : i + 1])]
    columns, header = columns[used[0] : used[-1] + 1], header[used[0] : used[-1] + 1]

    numbers, labels, errors = [], {}, {}
    for index, cells in enumerate(columns):
        values = [parse_number(cell) for cell in cells]
        numbers.append(values)
        if None in values:
            row_index = values.index(None)
            errors[index] = _format_cell_error(entry, list(rows)[row_index], cells[row_index])
            if all(_LABEL.fullmatch(cell) for cell in cells if cell):
                labels[index] = cells
    return Table(
        str(entry), np.array(numbers, float).T, header, "\n".join(preamble), labels, errors
    )


def read_rows(entry: FileEntry) -> tuple[dict[int, list[float]], list[str]]:
    """Return rows of any length by line number, and the lines above the first row."""
    rows, preamble, _ = _read_cells(entry)
    numbers: dict[int, list[float]] = {}
    for line_number, cells in rows.items():
        numbers[line_number] = []
        for cell in cells[: max(index for index, cell in enumerate(cells) if cell) + 1]:
            if (value := parse_number(cell)) is None:
                raise InputError(_format_cell_error(entry, line_number, cell))
            numbers[line_number].append(value)
    return numbers, preamble


def _read_cells(entry: FileEntry) -> tuple[_Rows, list[str], str]:
    """Return the data rows, the lines above them and the delimiter."""
    lines = normalize_text(read_text(entry)).splitlines()
    contents = {
        line_number: content
        for line_number, line in enumerate(lines, start=1)
        if re.search(r"[^\W_]", content := _COMMENT.sub("", line))
    }
    delimiter = detect_delimiter([*contents.values()][:50])
    rows = {number: split_numbers(content, delimiter) for number, content in contents.items()}
    rows = {number: cells for number, cells in rows.items() if any(cells)}
    first_line_number = _find_first_row(rows)
    if first_line_number is None:
        raise InputError(
            f"{entry} contains no line of numbers. Save it as plain text, with spaces, tabs, "
            "commas or semicolons between the numbers."
        )
    # Concatenated files repeat their header.
    titles = {
        tuple(cells)
        for number, cells in rows.items()
        if number < first_line_number and not any(map(is_number, cells))
    }
    rows = {
        number: cells
        for number, cells in rows.items()
        if number >= first_line_number and tuple(cells) not in titles
    }
    if delimiter == "\t" and len({sum(map(bool, cells)) for cells in rows.values()}) == 1:
        # Repeated tabs align the columns, and are not empty cells.
        rows = {number: [*filter(None, cells)] for number, cells in rows.items()}
    _check_decimal_separator(rows, entry)
    return rows, lines[: first_line_number - 1], delimiter


def _find_first_row(rows: _Rows) -> int | None:
    """Return the number of the first line of data. Titles may contain a few numbers."""
    start = None
    for line_number, cells in rows.items():
        filled_cells = [*filter(None, cells)]
        number_count = sum(is_number(cell) or not _LABEL.fullmatch(cell) for cell in filled_cells)
        if any(map(is_number, cells)) and 2 * number_count > max(len(filled_cells), 4):
            # A single number above a wider table is a row count or a year.
            return start if start and len(rows[start]) > 1 else line_number
        is_numeric = all(map(is_number, filled_cells))
        # A row of three numbers with a typo is as long as the next row, unlike most titles.
        is_numeric |= number_count == 2 and len(cells) == len(rows.get(line_number + 1, [])) == 3
        start = (start or line_number) if is_numeric and any(map(is_number, cells)) else None
    return start


def _check_decimal_separator(rows: _Rows, entry: FileEntry) -> None:
    """Reject a cell such as `1,250` if the other numbers have a decimal point, or vice versa."""
    cells = [cell for row in rows.values() for cell in row]
    if not any("," in cell for cell in cells):
        return
    separators = {
        match[1]
        for cell in cells
        if (match := re.search(r"([.,])\d+$", cell))
        and cell.count(match[1]) == 1
        and is_number(cell)
        and not _AMBIGUOUS_NUMBER.fullmatch(cell)
    }
    for line_number, row in rows.items():
        for cell in row:
            if separators and _AMBIGUOUS_NUMBER.fullmatch(cell) and cell[-4] not in separators:
                raise InputError(
                    f"{entry}, line {line_number}: {cell!r} may have a decimal or a thousands "
                    "separator. Use one decimal separator, and no thousands separator."
                )


def _count_columns(rows: _Rows, entry: FileEntry) -> int:
    """Return the number of columns. Rows may differ only in the text after their last number."""
    lengths = {len(cells) for cells in rows.values()}
    if len(lengths) > 1:
        extents = {
            line_number: max((i + 1 for i, cell in enumerate(cells) if is_number(cell)), default=0)
            for line_number, cells in rows.items()
        }
        expected_count = Counter(extents.values()).most_common(1)[0][0]
        for line_number, count in extents.items():
            if count != expected_count:
                raise InputError(
                    f"{entry}, line {line_number}: {count} numeric columns, but other lines have "
                    f"{expected_count} ({' '.join(rows[line_number])[:60]!r}). Use the same "
                    "columns on every line, with nan for a missing value."
                )
    return min(lengths)


def _find_header(
    lines: list[str], delimiter: str, column_count: int, entry: FileEntry
) -> list[str]:
    """Return the last of `lines` that names `column_count` columns, joined with a row of units."""
    units, short_count = [""] * column_count, 0
    for line in reversed(lines[-20:]):
        text = re.sub(r"^\s*(?:#+|%+|//)", "", line)
        is_comment, names = text != line, split_cells(text, delimiter)
        if len(names) >= column_count and all(
            {*split_words(name)} <= {*UNITS, "1", "sec"} for name in names
        ):
            units = [" ".join(split_words(name)) for name in names] if any(names) else units
            continue
        if delimiter in ",;" and not is_comment and any(names) and len(names) > 2:
            short_count = short_count or len(names)
            names = names[:column_count]
        if delimiter == " " or len(names) != column_count:
            # A comment need not use the delimiter of the data, and may start with "Format:".
            names = re.findall(r"[^\s,;|\[(\"]+(?: ?[\[(][^\[\]()]*[\])])?", text.split(":")[-1])
        if len(names) == column_count and not any(map(is_number, names)):
            pairs = zip(names, units, strict=False)
            return [f"{name} [{unit}]" if name and unit else name for name, unit in pairs]
    if 0 < short_count < column_count:
        raise InputError(
            f"{entry} has {short_count} column names for {column_count} columns. Name every "
            "column. With decimal commas, separate the columns by semicolons."
        )
    return []


def _format_cell_error(entry: FileEntry, line_number: int, cell: str) -> str:
    is_negative = cell.startswith("(") or cell.endswith("-")
    remedy = "Write a negative number as -0.5" if is_negative else "Correct it"
    return (
        f"{entry}, line {line_number}: expected a number, got {cell[:60]!r}. {remedy}, "
        "or comment the line out with #."
    )
