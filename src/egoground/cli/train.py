"""`egoground train`."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypedDict

import tyro

from egoground.errors import InputError
from egoground.training.overrides import apply_overrides, iterate_fields
from egoground.training.recipe import RECIPES, RuntimeConfig, TrainConfig

if TYPE_CHECKING:
    Overrides = dict[str, Any]
else:
    # One flag per field of `TrainConfig`. Omitted flags keep the preset's values.
    Overrides = TypedDict(
        "Overrides",
        {
            name: Annotated[field_type, tyro.conf.arg(help=docstring, help_behavior_hint="")]
            for name, field_type, docstring in iterate_fields()
        },
        total=False,
    )
    Overrides.__doc__ = "Overrides of the preset's values."


@dataclass(frozen=True)
class Train:
    """Train a grounder or a detector. Rerun the command to resume an interrupted run."""

    data_root: tyro.conf.Positional[Path]
    """Root directory of a dataset in EmbodiedScan's format."""
    out: Path
    """Output directory for the config, checkpoints and logs."""
    preset: Annotated[
        str, tyro.conf.arg(help=f"{', '.join(RECIPES)}; or the run.json of another run.")
    ] = "baseline"
    start: str | None = None
    """Initial checkpoint: a path or a pretrained name. Modules with matching shapes are loaded."""
    same_network: bool = False
    """Use the network config of --start instead of the preset's."""
    annotations: Path | None = None
    """Directory of the info and sentence files, if it is not the data root."""
    machine: Annotated[RuntimeConfig, tyro.conf.arg(name="")] = field(default_factory=RuntimeConfig)
    recipe: Annotated[Overrides, tyro.conf.arg(name=""), tyro.conf.FlagConversionOff] = field(
        default_factory=dict
    )

    def run(self) -> None:
        recipe = apply_overrides(self._resolve_preset(), self.recipe)

        import torch.distributed

        from egoground.training.run import train
        from egoground.training.run_directory import RunDirectory

        progress = train(
            self.data_root, self.out, recipe, self.start, self.annotations, self.machine
        )
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if not is_distributed or torch.distributed.get_rank() == 0:
            run_directory = RunDirectory(self.out.expanduser())
            print(
                run_directory.best_checkpoint_path
                if progress.best
                else run_directory.last_checkpoint_path
            )
        if is_distributed:
            torch.distributed.destroy_process_group()

    def _resolve_preset(self) -> TrainConfig:
        if self.preset in RECIPES:
            recipe = RECIPES[self.preset]
        elif Path(self.preset).exists():
            from egoground.training.run_directory import read_recipe

            recipe = read_recipe(Path(self.preset))
        else:
            raise InputError(
                f"--preset {self.preset!r} is neither a preset nor a file. Pass one of "
                f"{', '.join(RECIPES)}, or the run.json of another run."
            )
        if not self.same_network:
            return recipe
        if not self.start:
            raise InputError("--same-network requires a checkpoint. Pass one as --start.")

        from egoground.networks.checkpoints import load_network
        from egoground.training.initialization import find_checkpoint

        network_config = load_network(find_checkpoint(self.start)).config
        if bool(network_config.detector) != bool(recipe.network.detector):
            preset_name = "detector" if network_config.detector else "baseline"
            raise InputError(
                f"--start {self.start} is incompatible with --preset {self.preset}. "
                f"Pass --preset {preset_name}."
            )
        return replace(recipe, network=network_config)
