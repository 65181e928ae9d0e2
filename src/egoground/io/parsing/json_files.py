"""JSON parsing and pydantic validation, with failures reported as `InputError`."""

import json
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from egoground.errors import InputError
from egoground.io.parsing.file_store import FileEntry

ModelT = TypeVar("ModelT", bound=BaseModel)


def read_json(entry: FileEntry, has_unique_keys: bool = False) -> Any:
    """Parse `entry`. With `has_unique_keys`, a key with two different values is an error."""
    data = entry.read_bytes()
    try:
        return json.loads(data, object_pairs_hook=_make_unique_dict if has_unique_keys else None)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{entry} is not valid JSON ({error}). Correct it, and save it as UTF-8."
        ) from error


def _make_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    for key, value in pairs:
        if result[key] is not value and result[key] != value:
            raise ValueError(f"the key {key!r} is repeated")
    return result


def read_json_model(entry: FileEntry, model: type[ModelT]) -> ModelT:
    try:
        return model.model_validate(read_json(entry))
    except ValidationError as error:
        raise InputError(
            f"{entry}{format_validation_error(error)}. Export the capture again."
        ) from error


def format_validation_error(error: ValidationError) -> str:
    """Format the first failure in `error` as `[0]['size']: message`."""
    details = error.errors()[0]
    message = details["msg"].removeprefix("Value error, ")
    return "".join(f"[{key!r}]" for key in details["loc"][:3]) + f": {message}"
