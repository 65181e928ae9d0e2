"""The output of a format reader: frames in stored units, and the format's default conventions."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol, Self, TypeVar

import numpy as np
from jaxtyping import Bool, Float
from PIL import Image

from egoground.errors import InputError
from egoground.io.conventions import Conventions
from egoground.rgbd.scan import Frame

MAX_FRAMES = 100_000
MAX_DEPTH_M = 65.0
"""Beyond the range of any depth camera. Larger values are treated as invalid."""

PixelsT = TypeVar("PixelsT", covariant=True)


class ImageSource(Protocol[PixelsT]):
    """A picklable reference to one stored image."""

    @property
    def size(self) -> tuple[int, int]:
        """(width, height) in pixels."""

    def load_pixels(self) -> PixelsT:
        """Decode the image. Raises `OSError` if it is corrupt."""

    def compute_digest(self) -> bytes:
        """Hash the encoded bytes without decoding them."""


@dataclass(frozen=True, eq=False)
class RawFrame:
    """A frame whose depth and pose are in the units and conventions of its files."""

    name: str
    color: ImageSource[Image.Image]
    depth: ImageSource[np.ndarray]
    K_color: Float[np.ndarray, "3 3"]
    K_depth: Float[np.ndarray, "3 3"]
    pose: Float[np.ndarray, "4 4"]
    """Rigid transform as stored (see `Conventions`), or NaN if tracking was lost."""
    confidence: ImageSource[np.ndarray] | None = None
    """Depth confidence map of any resolution. Depth is invalid where it is 0."""
    timestamp_s: float | None = None

    def read_depth(self) -> Float[np.ndarray, "h w"]:
        """Return depth in stored units, with every invalid value replaced by 0."""
        depth = self.depth.load_pixels().astype(np.float32)
        is_valid = np.isfinite(depth) & (depth > 0) & (depth != 65535)
        if self.confidence is not None:
            is_valid &= self._resize_mask(self.confidence.load_pixels() > 0, depth.shape)
        return np.where(is_valid, depth, np.float32(0))

    def read_depth_m(self, depth_scale: float) -> Float[np.ndarray, "h w"]:
        depth_m = self.read_depth() / np.float32(depth_scale)
        depth_m[depth_m > MAX_DEPTH_M] = 0
        return depth_m

    def compute_digest(self, depth_scale: float) -> bytes:
        sources = [self.color, self.depth, *filter(None, [self.confidence])]
        digests = [source.compute_digest() for source in sources]
        return hashlib.sha256(b"".join([repr(float(depth_scale)).encode(), *digests])).digest()

    def _resize_mask(self, mask: np.ndarray, shape: tuple[int, ...]) -> Bool[np.ndarray, "h w"]:
        """Resize the confidence `mask` to the depth image's `shape` by nearest neighbor."""
        mask = mask[..., 0] if mask.ndim == 3 and mask.size else mask
        if mask.shape == shape:
            return mask
        scales = np.divide(mask.shape, shape) if mask.ndim == 2 else np.zeros(2)
        if scales.min() <= 0.95 * scales.max():
            raise InputError(
                f"The confidence map of frame {self.name} has shape {mask.shape}, but its depth "
                f"image has shape {shape}. Their aspect ratios must be equal. Export the "
                "confidence maps again, or remove them."
            )
        return np.asarray(Image.fromarray(mask).resize([*shape[::-1]], Image.Resampling.NEAREST))


@dataclass(frozen=True, eq=False)
class RawScan:
    """The usable frames of a capture, before validation."""

    name: str
    format_name: str
    raw_frames: Sequence[RawFrame]
    format_defaults: Conventions = field(default_factory=Conventions)
    """The conventions that the format specifies, or else the most common ones."""
    up_world: tuple[float, float, float] | None = None
    """The up axis, if the format specifies a gravity-aligned world frame."""
    skip_counts: Counter[str] = field(default_factory=Counter)
    """Number of skipped frames by cause. The keys appear in `egoground check --json`."""
    trajectory: tuple[np.ndarray, np.ndarray] | None = None
    """Times in seconds and stored poses of the table that the frame poses are interpolated from."""

    @classmethod
    def from_frames(
        cls,
        name: str,
        format_name: str,
        frames: Sequence[RawFrame | None],
        format_defaults: Conventions,
        up_world: tuple[float, float, float] | None = None,
    ) -> Self:
        """Build a scan from `frames`, skipping those with a missing image (None) or a lost pose."""
        check_frame_count(name, len(frames))
        complete_frames = [frame for frame in frames if frame is not None]
        if not complete_frames:
            raise InputError(
                f"{name} has no frame with both a color and a depth image. Their file names must "
                "have the same frame number or timestamp. Copy or export the capture again."
            )
        tracked_mask = _compute_tracked_mask(np.stack([frame.pose for frame in complete_frames]))
        raw_frames = [complete_frames[index] for index in np.flatnonzero(tracked_mask)]
        if not raw_frames:
            raise InputError(
                f"{name}: no frame has a usable pose. Each pose must be a finite rigid transform, "
                "without scale or reflection, that matches its frame's number or timestamp."
            )
        skip_counts = {
            "missing image": len(frames) - len(complete_frames),
            "lost pose": len(complete_frames) - len(raw_frames),
        }
        return cls(name, format_name, raw_frames, format_defaults, up_world, +Counter(skip_counts))

    def stack_poses(self) -> Float[np.ndarray, "n 4 4"]:
        return np.stack([frame.pose for frame in self.raw_frames])

    def build_frames(self, conventions: Conventions | None = None) -> list[Frame]:
        """Apply `conventions` (default: `format_defaults`), without validation or rotation."""
        conventions = conventions or self.format_defaults
        T_world_cams = conventions.convert_poses(self.stack_poses())
        return [
            Frame(
                name=frame.name,
                open_color=frame.color.load_pixels,
                read_depth_m=partial(frame.read_depth_m, conventions.depth_scale),
                K_color=frame.K_color,
                K_depth=frame.K_depth,
                T_world_cam=T_world_cam,
                compute_digest=partial(frame.compute_digest, conventions.depth_scale),
            )
            for frame, T_world_cam in zip(self.raw_frames, T_world_cams, strict=True)
        ]


def check_frame_count(name: str, frame_count: int) -> None:
    if frame_count > MAX_FRAMES:
        raise InputError(f"{name} has over {MAX_FRAMES:,} frames. Subsample or split the capture.")


def _compute_tracked_mask(poses: Float[np.ndarray, "n 4 4"]) -> Bool[np.ndarray, "n"]:
    is_finite = np.isfinite(poses).all(axis=(1, 2))
    is_identity = np.abs(poses - np.eye(4)).max(axis=(1, 2)) < 1e-9
    on_trajectory = is_finite & ~is_identity
    if on_trajectory.sum() < 3:
        return is_finite
    # Some trackers write the identity when tracking is lost. Accept it only near a neighboring
    # pose, with a looser bound before the first motion, where it may be the trajectory's origin.
    trajectory = poses[on_trajectory].reshape(-1, 16)
    step_p90 = np.percentile(np.linalg.norm(np.diff(trajectory, axis=0), axis=1), 90)
    previous_indices = (np.cumsum(on_trajectory) - 1).clip(0)
    next_indices = (previous_indices + 1).clip(max=len(trajectory) - 1)
    neighbors = trajectory[np.stack([previous_indices, next_indices])]
    distances = np.linalg.norm(neighbors - np.eye(4).ravel(), axis=-1).min(axis=0)
    max_distances = np.where(np.cumsum(on_trajectory), 1.5, 10) * step_p90 + 0.1
    return on_trajectory | (is_identity & (distances <= max_distances))
