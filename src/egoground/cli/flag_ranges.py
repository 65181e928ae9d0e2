"""Range checks for numeric flags."""

from collections.abc import Mapping

from egoground.errors import InputError


def check_flag_ranges(command: object, ranges: Mapping[str, tuple[float, float]]) -> None:
    """Check each field of `command` named in `ranges` against its inclusive range, unless None."""
    for name, (min_value, max_value) in ranges.items():
        value = getattr(command, name)
        if value is not None and not min_value <= value <= max_value:
            raise InputError(
                f"--{name.replace('_', '-')} is {value}; expected {min_value} to {max_value:,}."
            )
