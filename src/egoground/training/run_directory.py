"""The files of a training run. Each is written atomically, so an interruption corrupts none."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from egoground.errors import InputError
from egoground.networks.checkpoints import save_network
from egoground.training.overrides import flatten_dict, parse_recipe
from egoground.training.recipe import TrainConfig
from egoground.training.trainer import Trainer
from egoground.utils.output_directory import (
    Manifest,
    acquire_output_directory,
    read_manifest,
    write_manifest,
)
from egoground.utils.safetensors_io import load_tensors, save_tensors

RUN_FORMAT, STATE_FORMAT, VERSION = "egoground-run", "egoground-training-state", 1


@dataclass
class TrainingProgress:
    """Step counters and validation history. The field names are keys in state.safetensors."""

    step: int = 0
    """Number of completed steps, including skipped ones."""
    skipped: int = 0
    """Number of steps skipped because of a non-finite loss or gradient."""
    skipped_in_a_row: int = 0
    validations: list[dict[str, Any]] = field(default_factory=list)
    """Each entry has `step`, the selection metric as `score`, and all metrics as `figures`."""

    @property
    def best(self) -> dict[str, Any] | None:
        """The latest entry of `validations` with the highest `score`, or None if it is empty."""
        return max(reversed(self.validations), key=lambda entry: entry["score"], default=None)


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_path = path / "run.json"
        self.state_path = path / "state.safetensors"
        self.last_checkpoint_path = path / "last.safetensors"
        self.best_checkpoint_path = path / "best.safetensors"
        self.log_directory = path / "tensorboard"

    @contextmanager
    def acquire_run(
        self, recipe: TrainConfig, input_fingerprints: dict[str, str | None]
    ) -> Iterator[None]:
        """Lock the directory for a new run, or to resume one with the same arguments."""
        run_config = _normalize_json({"recipe": asdict(recipe), "inputs": input_fingerprints})
        with acquire_output_directory(self.config_path) as directory:
            if (stored_config := read_manifest(self.config_path)) is None:
                manifest = {"format": RUN_FORMAT, "version": VERSION, **run_config}
                write_manifest(self.config_path, manifest)
            else:
                self._check_resumable(stored_config, run_config)
                directory.remove_temp_files()
            yield

    def save_network(self, trainer: Trainer, path: Path) -> None:
        with self._wrap_write_errors():
            save_network(trainer.network, path)

    def save_state(self, trainer: Trainer, progress: TrainingProgress) -> None:
        tensors, scaler_state = trainer.get_state()
        scalars_json = json.dumps({"progress": asdict(progress), "scaler": scaler_state})
        metadata = {"format": STATE_FORMAT, "version": str(VERSION), "numbers": scalars_json}
        with self._wrap_write_errors():
            save_tensors(tensors, self.state_path, metadata)

    def load_state(self, trainer: Trainer) -> TrainingProgress:
        """Restore `trainer` from the state file, and return the saved progress."""
        try:
            tensors, metadata = load_tensors(self.state_path)
            if (metadata["format"], metadata["version"]) != (STATE_FORMAT, str(VERSION)):
                raise ValueError(f"expected {STATE_FORMAT} version {VERSION}")
            scalars = json.loads(metadata["numbers"])
            trainer.load_state(tensors, scalars["scaler"])
            return TrainingProgress(**scalars["progress"])
        except (OSError, SafetensorError, KeyError, ValueError, TypeError, RuntimeError) as error:
            raise InputError(
                f"Cannot resume from {self.state_path} ({error}). Restore the file, or start a new "
                f"run with --start {self.last_checkpoint_path}."
            ) from error

    @contextmanager
    def _wrap_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.path} ({error}). Free disk space, and rerun the command to "
                "resume."
            ) from error

    def _check_resumable(self, stored_config: Manifest, run_config: Manifest) -> None:
        # Parsing the stored recipe fills in the defaults of fields added since the run started.
        stored_recipe = _normalize_json(asdict(read_recipe(self.config_path)))
        old_values = flatten_dict({"recipe": stored_recipe, "inputs": stored_config.get("inputs")})
        new_values = flatten_dict(run_config)
        differences = [
            f"{name} was {old_values.get(name)} and is now {new_values.get(name)}"
            for name in old_values | new_values
            if old_values.get(name) != new_values.get(name)
        ]
        if differences:
            raise InputError(
                f"{self.path} contains another run: {'; '.join(differences[:3])}. Rerun that run's "
                "command to resume it, or pass a new directory as --out."
            )
        has_checkpoint = self.last_checkpoint_path.exists() or self.best_checkpoint_path.exists()
        if has_checkpoint and not self.state_path.exists():
            raise InputError(
                f"{self.path} contains checkpoints but no {self.state_path.name} to resume from. "
                "Pass a new directory as --out."
            )


def read_recipe(path: Path) -> TrainConfig:
    """Return the recipe stored in `path`, a run directory or its run.json."""
    path = RunDirectory(path).config_path if path.is_dir() else path
    try:
        run_config = json.loads(path.read_bytes())
        format_name, version = run_config["format"], run_config["version"]
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(
            f"{path} is not a valid run.json ({error}). Pass one written by `egoground train`."
        ) from error
    if (format_name, version) != (RUN_FORMAT, VERSION):
        raise InputError(
            f"{path} has format {format_name} version {version}; expected {RUN_FORMAT} version "
            f"{VERSION}. Pass a run.json, or upgrade egoground."
        )
    return parse_recipe(run_config.get("recipe"), f"The recipe in {path}")


def _normalize_json(values: dict[str, Any]) -> dict[str, Any]:
    """Round-trip `values` through JSON, which converts tuples to lists."""
    return json.loads(json.dumps(values))
