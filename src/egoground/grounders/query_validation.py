"""Validation of `locate`'s arguments. It imports no heavy library, so commands can fail early."""

import math
from collections.abc import Sequence

from egoground.errors import InputError

MAX_TEXT_LENGTH = 2000


def is_structured_query(text: str) -> bool:
    return text.lstrip().startswith("{")


def validate_query(text: str, top: int = 1, viewpoint: Sequence[float] | None = None) -> None:
    if top < 1:
        raise InputError(f"top is {top}; it must be at least 1.")
    if viewpoint is not None and (len(viewpoint) != 3 or not all(map(math.isfinite, viewpoint))):
        raise InputError(
            f"The viewpoint is {viewpoint}; pass finite x, y and z in the capture's world frame."
        )
    if len(text) > MAX_TEXT_LENGTH and not is_structured_query(text):
        raise InputError(
            f"The sentence has {len(text):,} characters and the limit is {MAX_TEXT_LENGTH:,}. "
            "Describe one object at a time."
        )
    if not any(character.isalpha() for character in text):
        raise InputError(
            f"The sentence {text!r} is empty or has no words. Describe an object, such as "
            '"the chair by the door".'
        )
