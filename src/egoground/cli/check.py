"""`egoground check`."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import tyro

from egoground.cli.capture import CaptureFlags, CaptureFlagsField


@dataclass(frozen=True)
class Check:
    """Validate a capture's poses, intrinsics and depth scale, and report what was read."""

    capture: tyro.conf.Positional[Path]
    """A directory or archive of posed RGB-D frames, or a JSON object list."""
    json: bool = False
    """Print the report as one line of JSON."""
    capture_flags: CaptureFlagsField = field(default_factory=CaptureFlags)

    def run(self) -> None:
        from egoground.io.validation.report import build_report, format_report

        report = build_report(self.capture_flags.open_capture(self.capture))
        print(json.dumps(report) if self.json else format_report(report))
