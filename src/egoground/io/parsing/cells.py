"""Splitting of text into cells, and parsing of numbers, names and units in any locale."""

import csv
import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from egoground.io.parsing.file_store import FileEntry

METERS_PER_UNIT = {
    name: meters
    for meters, names in {
        1.0: "m meter meters metre metres",
        0.01: "cm centimeter centimeters centimetre centimetres",
        0.001: "mm millimeter millimeters millimetre millimetres",
        0.0254: "in inch inches",
        0.3048: "ft foot feet",
    }.items()
    for name in names.split()
}
RADIANS_PER_UNIT = dict.fromkeys(("rad", "radian", "radians"), 1.0)
RADIANS_PER_UNIT |= dict.fromkeys(("deg", "degree", "degrees", "°"), math.pi / 180)
UNITS = {*METERS_PER_UNIT, *RADIANS_PER_UNIT, "s", "ms", "us", "ns", "px", "pixel", "pixels"}

# Typographic hyphens and minus signs, zero-width characters and typographic quotes.
_TRANSLATION = str.maketrans(
    "\u2010\u2012\u2013\u2212\u201c\u201d\u2018\u2019", "----\"\"''", "\u200b\u200e\u200f\ufeff"
)
_NAN_TOKEN = re.compile(  # MSVC and Excel
    r"[-+]?1\.#(INF|IND|QNAN)\d*|-?nan\(ind\)|#N/A|#(DIV/0|VALUE|REF|NUM)!"
)
_MISSING_CELLS = ("", "na", "n/a", "null", "none")
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")
_GROUPED_DIGITS = re.compile(r"[-+]?[1-9]\d{0,2}([ ,.'])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_PARENTHESIZED_NUMBER = re.compile(r"\( ?\d[\d.,eE+-]* ?\)")
_BRACKETS = re.compile(r"\b(?:np\.)?(?:float\d\d|array|tensor)\(|[\[\](){}]")


def read_text(entry: FileEntry) -> str:
    """Decode UTF-8, UTF-16 or UTF-32 text."""
    data = entry.read_bytes()
    return data.decode(json.detect_encoding(data), errors="replace")


def normalize_text(text: str) -> str:
    """Replace typographic characters by ASCII, and spreadsheet and MSVC errors by `nan`."""
    return _NAN_TOKEN.sub("nan", unicodedata.normalize("NFKC", text).translate(_TRANSLATION))


def parse_number(cell: str) -> float | None:
    """Parse `cell`, with a decimal point or comma. Returns NaN if it is missing, None for text."""
    try:
        return float(cell)
    except ValueError:
        if cell.lower() in _MISSING_CELLS:
            return math.nan
    if _DECIMAL_COMMA.fullmatch(cell):
        return float(cell.replace(",", "."))
    if match := _GROUPED_DIGITS.fullmatch(cell):
        return float(cell.replace(match[1], "").replace(",", "."))
    return None


def is_number(cell: str) -> bool:
    return bool(cell) and parse_number(cell) is not None


def detect_delimiter(lines: Sequence[str]) -> str:
    """Return the delimiter of most of the numbers in `lines`. A space stands for any whitespace."""
    if not any(re.search(r"[,;|\t]", line) for line in lines):
        return " "
    votes: Counter[str] = Counter()
    for line in lines:
        unquoted = re.sub(r'"[^"]*"', "0", line).strip()
        delimiter = next((character for character in ";|\t" if character in unquoted), " ")
        tokens = re.split(r"[\s;|]+", _BRACKETS.sub("", unquoted))
        if "," in unquoted and (
            len(tokens) == 1
            or any(re.search(r"\d,|^,", token) and not is_number(token) for token in tokens)
        ):
            delimiter = ","
        votes[delimiter] += sum(map(is_number, split_numbers(line, delimiter)))
    return max(votes, key=votes.__getitem__, default=" ")


def split_cells(line: str, delimiter: str) -> list[str]:
    line = " ".join(line.split()) if delimiter == " " else line
    cells = line.split(delimiter)
    if '"' in line and len(line) < csv.field_size_limit():
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip().strip("'") for cell in cells]


def split_numbers(line: str, delimiter: str) -> list[str]:
    """Split `line` into cells without brackets. A cell that lists several numbers is expanded."""
    cells = []
    for cell in split_cells(line, delimiter):
        if parse_number(cell) is not None:
            cells.append(cell)
            continue
        if _PARENTHESIZED_NUMBER.search(_BRACKETS.sub(_keep_parenthesis, cell)):
            cells.append(cell)  # Accountants write negative numbers so, and others uncertainties.
            continue
        content = _BRACKETS.sub(" ", cell).strip(" \t;")
        parts = [content] if is_number(content) else re.split(r",?[\s;|]+", content)
        if content or delimiter != " ":
            cells += parts if not content or all(map(is_number, parts)) else [cell]
    return cells


def _keep_parenthesis(match: re.Match[str]) -> str:
    return match[0] if match[0] in "()" else ""


def split_words(name: str) -> list[str]:
    """Return the lowercase words of a camelCase, snake_case or dotted `name`."""
    return re.findall(r"[^\W_]+|°", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def split_unit(name: str) -> tuple[str, str]:
    """Split a name such as `Pos X [mm]` or `yaw_in_deg` into a snake_case name and a unit."""
    name, *bracketed = re.split(r"[\[(]", name, maxsplit=1)
    words, unit_words = split_words(name), split_words("".join(bracketed))
    if not unit_words and len(words) > 1 and words[-1] in UNITS:
        return "_".join(words[:-1]).removesuffix("_in"), words[-1]
    return "_".join(words), " ".join(unit_words).removeprefix("in ")
