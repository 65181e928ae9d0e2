"""The JSON file that lists an ensemble's members. It is accepted wherever a model name is."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from egoground.ensemble.box_fusion import WeightedBoxFusion
from egoground.errors import InputError
from egoground.utils.file_io import write_atomically


class _MemberConfig(BaseModel, extra="forbid", strict=True):
    name: str | None = None
    path: str | None = None
    """Relative to the directory of the ensemble file, so that both can be moved together."""
    weight: float = 1.0


class _EnsembleConfig(BaseModel, extra="forbid", strict=True):
    format: Literal["egoground-ensemble"]
    version: Literal[1]
    members: list[_MemberConfig]
    min_iou: float = 0.5


def write_ensemble_config(
    path: Path, models: Sequence[str | Path], box_fusion: WeightedBoxFusion
) -> None:
    """Write `models` to `path`. A `Path` is stored as a relative path, and a string as a name."""
    members = []
    for model, weight in zip(models, box_fusion.weights, strict=True):
        member = _MemberConfig(weight=weight)
        if isinstance(model, str):
            member.name = model
        else:
            member.path = os.path.relpath(model.absolute(), path.parent.resolve())
        members.append(member)
    config = _EnsembleConfig(
        format="egoground-ensemble", version=1, members=members, min_iou=box_fusion.min_iou
    )
    with write_atomically(path) as temp_path:
        temp_path.write_bytes(config.model_dump_json(indent=2, exclude_none=True).encode() + b"\n")


def read_ensemble_config(path: Path) -> tuple[list[str | Path], WeightedBoxFusion]:
    """Return the members' names or absolute paths, and the fusion settings."""
    try:
        config = _EnsembleConfig.model_validate_json(path.read_text("utf-8-sig"))
        models: list[str | Path] = []
        for member in config.members:
            if bool(member.name) == bool(member.path):
                raise ValueError("each member needs either a `name` or a `path`")
            models.append(member.name or path.resolve().parent / str(member.path))
        weights = [member.weight for member in config.members]
        return models, WeightedBoxFusion.from_model_count(len(models), weights, config.min_iou)
    except (OSError, ValueError) as error:
        raise InputError(
            f"{path} is not a valid ensemble file ({_format_cause(error)}). Write one with "
            "`egoground ensemble --models A B --out FILE.json`."
        ) from error


def _format_cause(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    details = error.errors()[0]
    return f"{'.'.join(map(str, details['loc'])) or 'top level'}: {details['msg']}"
