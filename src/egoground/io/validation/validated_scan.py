"""A scan with deferred validation, convention repair and upright rotation."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
from jaxtyping import Float

from egoground.io.options import ReadOptions
from egoground.io.raw_scan import RawScan
from egoground.io.validation.corrections import convert_range_frame
from egoground.io.validation.diagnosis import Diagnosis, diagnose_scan
from egoground.io.validation.upright import compute_rot90_counts, rotate_frame
from egoground.rgbd.scan import Frame, Scan, compute_frames_fingerprint
from egoground.utils.logging import logger


@dataclass(frozen=True, eq=False)
class ValidationResult:
    estimate: Diagnosis
    frames: list[Frame]
    rotated_frame_count: int

    @property
    def up_world(self) -> Float[np.ndarray, "3"]:
        return self.estimate.up_world


class ValidatedScan(Scan):
    """A `RawScan` that is validated on demand.

    `len` and `compute_fingerprint` do not validate, so a scene cache hit decodes nothing.
    """

    def __init__(self, raw_scan: RawScan, options: ReadOptions) -> None:
        self.name, self.raw_scan, self.options = raw_scan.name, raw_scan, options
        self._result: ValidationResult | None = None
        if skip_counts := raw_scan.skip_counts:
            causes = ", ".join(f"{count} for a {cause}" for cause, count in skip_counts.items())
            skip_count = skip_counts.total()
            logger.warning(f"Skipped {skip_count} of {skip_count + len(self)} frames: {causes}.")

    def __len__(self) -> int:
        """Return the frame count. A repaired time or frame offset drops frames at the ends."""
        return len(self._result.frames if self._result else self.raw_scan.raw_frames)

    @property
    def frames(self) -> Sequence[Frame]:
        return self.get_validation_result().frames

    def validate(self) -> None:
        self.get_validation_result()

    def get_validation_result(self) -> ValidationResult:
        """Return the cached result of `validate_raw_scan`, running it on the first call."""
        if self._result is None:
            self._result = validate_raw_scan(self.raw_scan, self.options)
        return self._result

    def compute_fingerprint(self) -> str:
        settings = repr((self.options, self.raw_scan.format_defaults, self.raw_scan.up_world))
        for option in fields(self.options):
            if not option.repr and (value := getattr(self.options, option.name)) is not None:
                settings += f"{option.name}={value!r}"
        return compute_frames_fingerprint(self.raw_scan.build_frames(), settings)


def validate_raw_scan(raw_scan: RawScan, options: ReadOptions) -> ValidationResult:
    """Diagnose `raw_scan` on a sample of its frames, and build the repaired, upright frames."""
    estimate = diagnose_scan(raw_scan, options)
    raw_scan, up_world = estimate.corrected_scan, estimate.up_world
    frames = raw_scan.build_frames()
    if estimate.conventions.depth_type == "range":
        frames = [convert_range_frame(frame) for frame in frames]
    R_world_cams = np.stack([frame.T_world_cam[:3, :3] for frame in frames])
    rot90_counts = compute_rot90_counts(R_world_cams, up_world)
    if options.keep_sideways:
        rot90_counts[:] = 0
    if rotated_frame_count := int(np.count_nonzero(rot90_counts)):
        logger.info(f"Turned {rotated_frame_count} of {len(frames)} frames upright.")
    for index, raw_frame in enumerate(raw_scan.raw_frames):
        sizes = raw_frame.color.size, raw_frame.depth.size
        frame = rotate_frame(frames[index], int(rot90_counts[index]), *sizes)
        frames[index] = replace(frame, up_cam=up_world @ frame.T_world_cam[:3, :3])
    return ValidationResult(estimate, frames, rotated_frame_count)
