"""`egoground ensemble`."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from egoground.errors import InputError

logger = logging.getLogger("egoground")


@dataclass(frozen=True, kw_only=True)
class EnsembleCommand:
    """Fuse the boxes of several models, from their result files or live as an ensemble model."""

    results: Annotated[
        tuple[Path, ...], tyro.conf.Positional, tyro.conf.arg(metavar="RESULTS...")
    ] = ()
    """Result lists or submissions for the same sentences."""
    out: Path
    """The .json file to write: a result list, or with --models a file to pass as --model."""
    models: tuple[str, ...] = ()
    """Model names or checkpoints, as for locate, instead of result files."""
    weights: tuple[float, ...] = ()
    """One weight per file or model. If omitted, equal weights."""
    iou: float = 0.5
    """The minimum IoU at which boxes are fused."""
    overwrite: bool = False
    """Replace the file at --out, if it exists."""

    def run(self) -> None:
        from egoground.ensemble.box_fusion import WeightedBoxFusion

        if bool(self.results) == bool(self.models):
            raise InputError("Pass either result files or --models.")
        box_fusion = WeightedBoxFusion.from_model_count(
            len(self.results or self.models), self.weights, self.iou
        )
        if self.out.suffix.lower() != ".json":
            raise InputError(f"--out is {self.out}; it must end in .json.")
        output_path = self.out.expanduser()
        if os.path.lexists(output_path) and not self.overwrite:
            raise InputError(f"{self.out} exists. Choose another --out, or add --overwrite.")
        if self.models:
            from egoground.ensemble.config_file import write_ensemble_config
            from egoground.grounders.registry import resolve_ensemble_member

            members = list(map(resolve_ensemble_member, self.models))
            write_ensemble_config(output_path, members, box_fusion)
            logger.info(f"Use it as --model {self.out}")
        else:
            from egoground.benchmark.result_fusion import merge_results
            from egoground.benchmark.results import write_results

            fused_results = merge_results(self.results, box_fusion)
            if os.path.lexists(output_path) and not self.overwrite:
                raise InputError(f"Another process has created {self.out}. Choose another --out.")
            write_results(output_path, fused_results)
            logger.info(f"Score or submit it with: egoground eval DATA_ROOT --results {self.out}")
