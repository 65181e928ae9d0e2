"""`egoground synth`."""

import os
from dataclasses import dataclass
from pathlib import Path

import tyro

from egoground.cli.flag_ranges import check_flag_ranges
from egoground.errors import InputError

_FLAG_RANGES = {
    "rooms": (0, 1_000_000),
    "val_rooms": (0, 1_000_000),
    "views": (1, 200),
    "sentences": (1, 5000),
    "val_sentences": (1, 5000),
    "width": (32, 2048),
    "height": (32, 2048),
    "seed": (0, 2**32 - 1),
    "workers": (1, 512),
}


@dataclass(frozen=True)
class Synth:
    """Render a synthetic dataset of rooms and sentences. Rerun it to resume or to add rooms."""

    out: tyro.conf.Positional[Path]
    """Output directory: new, empty, or written by this command with the same settings."""
    rooms: int | None = None
    """Number of training rooms. Default: as many as the dataset has, or 200 for a new one."""
    val_rooms: int | None = None
    """Number of validation rooms, which use held-out models and sentence templates. Default: as
    many as the dataset has, or 40 for a new one."""
    shrink: bool = False
    """Let a lower --rooms or --val-rooms remove rooms from the annotation files."""
    views: int = 18
    """Number of views per room."""
    sentences: int = 150
    """Maximum number of sentences per training room."""
    val_sentences: int = 20
    """Maximum number of sentences per validation room."""
    width: int = 512
    """Color image width in pixels. Depth images have half the width and height."""
    height: int = 384
    furniture: Path | None = None
    """Directory of Sweet Home 3D libraries (.sh3f), or of one mesh directory per class. Default:
    the install directory of Debian's sweethome3d-furniture."""
    shapes: bool = False
    """Use only the built-in procedural models, which require no assets."""
    seed: int = 0
    workers: int | None = None
    """Number of processes, which does not affect the output. Default: one per core."""

    def run(self) -> None:
        self._validate_flags()
        from egoground.datagen.synthetic import (
            CONTACT_SHEET_FILENAME,
            SynthSettings,
            render_dataset,
        )
        from egoground.synth.library import DEBIAN_LIBRARY_DIRECTORY
        from egoground.synth.tracer import require_embree

        require_embree()
        output_directory = self.out.expanduser()
        furniture_directory = (
            None if self.shapes else (self.furniture or DEBIAN_LIBRARY_DIRECTORY).expanduser()
        )
        settings = SynthSettings(
            self.seed, self.views, self.width, self.height, self.sentences, self.val_sentences
        )
        core_count = (
            len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        )
        counts_by_split = render_dataset(
            output_directory,
            {"train": self.rooms, "val": self.val_rooms},
            settings,
            furniture_directory,
            self.workers or core_count or 1,
            self.shrink,
        )
        for split, counts in counts_by_split.items():
            print(f"{split}: {counts}")
        print(f"Preview: {output_directory / CONTACT_SHEET_FILENAME}")

    def _validate_flags(self) -> None:
        check_flag_ranges(self, _FLAG_RANGES)
        if self.width % 4 or self.height % 4:
            raise InputError(
                f"--width is {self.width} and --height is {self.height}. Pass multiples of 4."
            )
        if self.rooms == self.val_rooms == 0:
            raise InputError("--rooms and --val-rooms are both 0. Set at least one to 1 or more.")
        if self.shapes and self.furniture:
            raise InputError("--shapes uses no furniture. Pass --shapes or --furniture, not both.")
