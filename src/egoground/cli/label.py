"""`egoground label`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import tyro

from egoground.cli.capture import CaptureFlags, CaptureFlagsField
from egoground.cli.flag_ranges import check_flag_ranges
from egoground.errors import InputError

_FLAG_RANGES = {
    "confidence": (0.05, 0.999),
    "sentences": (1, 5000),
    "val_share": (0, 0.9),
    "seed": (0, 2**32 - 1),
}


@dataclass(frozen=True)
class Label:
    """Build a model-labeled training dataset from captures. Rerun it to resume or to add more."""

    captures: Annotated[tuple[Path, ...], tyro.conf.Positional, tyro.conf.arg(metavar="CAPTURE...")]
    """Directories or archives of posed RGB-D frames, one per room."""
    out: Path
    """Output directory: new, empty, or written by this command with the same settings."""
    confidence: float = 0.85
    """Minimum confidence of a labeled object. A lower value gives more but noisier labels."""
    sentences: int = 150
    """Maximum number of sentences per capture."""
    val_share: float = 0.2
    """Fraction of captures assigned to the val split. The first capture is always train."""
    seed: int = 0
    device: str | None = None
    """PyTorch device, such as cpu, cuda or mps. Default: the fastest available."""
    reading: CaptureFlagsField = field(default_factory=CaptureFlags)

    def run(self) -> None:
        output_directory = self.out.expanduser()
        capture_paths = [path.expanduser() for path in self.captures]
        self._validate_flags(output_directory, capture_paths)
        from egoground.datagen.pseudo_label import (
            PREVIEW_FILENAME,
            SCANS_DIRECTORY,
            LabelSettings,
            label_captures,
        )

        settings = LabelSettings(self.confidence, self.sentences, self.seed)
        counts_by_split, failed_captures = label_captures(
            output_directory,
            capture_paths,
            self.reading.open_capture,
            settings,
            self.val_share,
            self.device,
        )
        for split, counts in counts_by_split.items():
            print(f"{split}: {counts}")
        if any(counts.room_count for counts in counts_by_split.values()):
            preview_pattern = output_directory / SCANS_DIRECTORY / "*" / PREVIEW_FILENAME
            print(f"The data is model-labeled. Previews: {preview_pattern}")
        if failed_captures:
            raise InputError(
                f"{len(failed_captures)} of {len(capture_paths)} captures could not be labeled. "
                "See the warnings above."
            )

    def _validate_flags(self, output_directory: Path, capture_paths: list[Path]) -> None:
        check_flag_ranges(self, _FLAG_RANGES)
        if not capture_paths:
            raise InputError("CAPTURE is missing. Pass one or more captures before --out.")
        for capture_path in capture_paths:
            if not capture_path.exists():
                raise InputError(f"{capture_path} does not exist. Check the path.")
            if output_directory.resolve().is_relative_to(capture_path.resolve()):
                raise InputError(
                    f"--out {output_directory} is inside {capture_path}, so its files would be "
                    "read as frames. Pass another directory as --out."
                )
