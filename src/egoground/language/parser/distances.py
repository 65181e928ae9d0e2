"""Metric distance phrases, such as "at least two and a half feet"."""

import math
import re

from egoground.language.query import Distance

_UNITS_M = {
    "m|meters?|metres?": 1.0,
    "cms?|centimeters?|centimetres?": 0.01,
    "mm|millimeters?|millimetres?": 0.001,
    "ft|foot|feet": 0.3048,
    "inch|inches": 0.0254,
    "yards?": 0.9144,
}
_SMALL_NUMBERS = """zero one two three four five six seven eight nine ten eleven twelve thirteen
fourteen fifteen sixteen seventeen eighteen nineteen""".split()
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety".split()
_NUMBER_VALUES = {
    **{word: value for value, word in enumerate(_SMALL_NUMBERS)},
    **{word: 10 * value for value, word in enumerate(_TENS, start=2)},
    "half": 0.5,
    "quarter": 0.25,
    "couple": 2,
    "few": 3,
}
_NUMERAL = rf"(?:[0-9]{{1,6}}(?:\.[0-9]+)?|hundred|{'|'.join(_NUMBER_VALUES)})"
_NUMERALS = rf"{_NUMERAL}(?: (?:and |and a |point )?{_NUMERAL}){{0,3}}"
_NUMBER = rf"(?:(?:an? )?{_NUMERALS}(?: of)?(?: an?)?|an?)"
_UNIT = f"(?:{'|'.join(_UNITS_M)})"
_LENGTH = rf"{_NUMBER} {_UNIT}(?: and a half| {_NUMBER} {_UNIT})?"
_UPPER_BOUND = r"(?:less|fewer|closer|nearer) than|within|under|up to|at most|a maximum of"
_LOWER_BOUND = r"(?:more|greater|farther|further) than|over|beyond|at least|a minimum of"
_APPROXIMATION = r"(?:(?:about|around|roughly|approximately|exactly|nearly|almost|just|some) )?"
DISTANCE_PATTERN = (
    rf"(?:at (?:a distance of )?)?(?:no )?{_APPROXIMATION}(?:(?:{_UPPER_BOUND}|{_LOWER_BOUND}) )?"
    rf"{_APPROXIMATION}(?:between {_NUMBER}(?: {_UNIT})? and |{_NUMBER}(?: {_UNIT})? (?:to|or) )?"
    rf"(?:a (?=[0-9]))?{_LENGTH}(?: radius| distance| away)?"
    r"(?: or (?:so|more|less|closer|farther|further)| at (?:most|least))?(?: away)?"
)


def parse_distance(text: str) -> Distance:
    """Convert `text`, which matches `DISTANCE_PATTERN`, to a range in meters."""
    is_upper_bound = bool(re.search(rf"{_UPPER_BOUND}|or less|or closer", text))
    is_lower_bound = bool(re.search(rf"{_LOWER_BOUND}|or more|or f[au]rther", text))
    if text.startswith("no "):
        is_upper_bound, is_lower_bound = is_lower_bound, is_upper_bound
    separator = r"and(?! a half)" if "between" in text else "(?<!up )to|or"
    *start_texts, end_text = re.split(rf" (?:{separator}) (?={_NUMBER} )", text, maxsplit=1)
    length_m, unit_m = _parse_length(end_text, 1.0)
    start_m = _parse_length(start_texts[0], unit_m)[0] if start_texts else length_m
    min_m, max_m = sorted((start_m, length_m))
    return Distance(0.0 if is_upper_bound else min_m, math.inf if is_lower_bound else max_m)


def _parse_length(text: str, unit_m: float) -> tuple[float, float]:
    """Return the length in `text` and its last unit, in meters. `unit_m` is the default unit."""
    number: float | None = None
    length_m, decimal_scale = 0.0, 1.0
    for word in text.split():
        if units_m := [value for unit, value in _UNITS_M.items() if re.fullmatch(unit, word)]:
            unit_m = units_m[0]
            length_m, number = length_m + unit_m * (1 if number is None else number), None
        elif word == "hundred":
            number = 100 * (number or 1)
        elif word == "point":
            decimal_scale = 0.1
        elif re.fullmatch(_NUMERAL, word):
            value = _NUMBER_VALUES[word] if word in _NUMBER_VALUES else float(word)
            number = (number or 0) + decimal_scale * value
            decimal_scale *= 0.1 if decimal_scale < 1 else 1
    return length_m + unit_m * (number or 0), unit_m
