"""Access to the fields of a `TrainConfig` by dotted name, such as `network.proxy.grid`."""

import ast
import inspect
import sys
from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields, is_dataclass
from functools import cache
from itertools import pairwise
from typing import Any, Literal, get_args

from egoground.errors import InputError
from egoground.training.recipe import TrainConfig

OFF = "off"
"""The override value that sets an optional sub-config to None."""


def iterate_fields(
    config_class: Any = TrainConfig, prefix: str = ""
) -> Iterator[tuple[str, Any, str]]:
    """Yield the dotted name, type and docstring of each field of `config_class`, recursively."""
    docstrings = _parse_field_docstrings(config_class.__module__)[config_class.__name__]
    for field in fields(config_class):
        name = prefix + field.name
        nested_class = next(filter(is_dataclass, (field.type, *get_args(field.type))), None)
        if nested_class is None:
            yield name, field.type, docstrings.get(field.name, "")
            continue
        if nested_class is not field.type:
            yield name, Literal["off"], "Remove this module. Setting any of its fields adds it."
        yield from iterate_fields(nested_class, f"{name}.")


def apply_overrides(recipe: TrainConfig, overrides: Mapping[str, Any]) -> TrainConfig:
    """Return a validated copy of `recipe` with `overrides`, a mapping of dotted names to values."""
    recipe_dict = asdict(recipe)
    optional_names = {
        name for name, field_type, _ in iterate_fields() if field_type == Literal["off"]
    }
    for name, value in overrides.items():
        *parent_keys, leaf_key = name.split(".")
        node = recipe_dict
        for key in parent_keys:
            node[key] = node.get(key) or {}
            node = node[key]
        node[leaf_key] = None if name in optional_names and value == OFF else value
    return parse_recipe(recipe_dict, "The recipe")


def parse_recipe(recipe_dict: Any, description: str) -> TrainConfig:
    """Validate `recipe_dict`. `description` is the subject of the error message."""
    from pydantic import TypeAdapter, ValidationError

    try:
        return TypeAdapter(TrainConfig).validate_python(recipe_dict)
    except ValidationError as error:
        first_error = error.errors()[0]
        cause = first_error.get("ctx", {}).get("error") or f"{first_error['msg']}."
        field_name = ".".join(map(str, first_error["loc"]))
        raise InputError(
            f"{description} is invalid. {field_name}{': ' * bool(field_name)}{cause} "
            "`egoground train --help` lists the fields."
        ) from error


def flatten_dict(nested_dict: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat_dict: dict[str, Any] = {}
    for key, value in nested_dict.items():
        is_nested = isinstance(value, Mapping)
        flat_dict |= flatten_dict(value, f"{prefix}{key}.") if is_nested else {prefix + key: value}
    return flat_dict


@cache
def _parse_field_docstrings(module_name: str) -> dict[str, dict[str, str]]:
    """Return the attribute docstrings of module `module_name`, by class name and field name."""
    return {
        node.name: {
            ast.unparse(statement.target): " ".join(str(next_statement.value.value).split())
            for statement, next_statement in pairwise(node.body)
            if isinstance(statement, ast.AnnAssign)
            and isinstance(next_statement, ast.Expr)
            and isinstance(next_statement.value, ast.Constant)
        }
        for node in ast.parse(inspect.getsource(sys.modules[module_name])).body
        if isinstance(node, ast.ClassDef)
    }
