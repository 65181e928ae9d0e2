"""Posed RGB-D data: a `Scan` is a sequence of lazy `Frame`s, each of which decodes to a `View`."""

import hashlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import numpy as np
from jaxtyping import Bool, Float, UInt8
from PIL import Image

from egoground.errors import InputError
from egoground.geometry.cameras import project_points, unproject_depth
from egoground.geometry.transforms import transform_points
from egoground.utils.logging import logger, track_progress

ResultT = TypeVar("ResultT")

_THREAD_COUNT = min(8, os.cpu_count() or 1)


@dataclass(frozen=True, eq=False)
class View:
    """A decoded frame. Color and depth share a pose but may differ in size and intrinsics."""

    name: str
    rgb: UInt8[np.ndarray, "color_h color_w 3"]
    depth_m: Float[np.ndarray, "depth_h depth_w"]
    """float32 z-depth in the camera frame; 0 where invalid."""
    K_color: Float[np.ndarray, "3 3"]
    K_depth: Float[np.ndarray, "3 3"]
    T_world_cam: Float[np.ndarray, "4 4"]
    up_cam: Float[np.ndarray, "3"] | None = None
    """Unit vector opposite to gravity, if `Scan.validate` estimated it."""

    def __repr__(self) -> str:
        return (
            f"View(name={self.name!r}, color_size={self.rgb.shape[1::-1]}, "
            f"depth_size={self.depth_m.shape[::-1]})"
        )

    def compute_points_world(self, step: int = 1) -> Float[np.ndarray, "n 3"]:
        """Unproject the valid depth pixels, at a stride of `step`, into the world frame."""
        points_cam = unproject_depth(self.K_depth, self.depth_m, step)
        return transform_points(self.T_world_cam, points_cam[points_cam[..., 2] > 0])

    def compute_visibility(
        self, points_world: Float[np.ndarray, "n 3"], tolerance_m: float = 0.05
    ) -> tuple[Bool[np.ndarray, "n"], Float[np.ndarray, "n 2"]]:
        """Return the visibility mask of `points_world` and their color image coordinates `uv`.

        `uv` is normalized to [0, 1). A point is visible if its z-depth matches the depth image
        within `tolerance_m` plus 2% of that depth, because sensor noise grows with range.
        """
        points_cam = transform_points(np.linalg.inv(self.T_world_cam), points_world)
        z = points_cam[:, 2]
        uv = (project_points(self.K_color, points_cam) + 0.5) / self.rgb.shape[1::-1]
        pixels = project_points(self.K_depth, points_cam) + 0.5
        mask = (z > 0) & ((uv >= 0) & (uv < 1)).all(axis=1)
        mask &= ((pixels >= 0) & (pixels < self.depth_m.shape[::-1])).all(axis=1)
        x, y = pixels[mask].astype(int).T
        mask[mask] = np.abs(self.depth_m[y, x] - z[mask]) < tolerance_m + 0.02 * z[mask]
        return mask, uv

    def sample_colors(self, points_cam: Float[np.ndarray, "n 3"]) -> UInt8[np.ndarray, "n 3"]:
        """Sample `rgb` at the projections of `points_cam` (nearest neighbor, clamped to edge)."""
        max_pixel = np.subtract(self.rgb.shape[1::-1], 1)
        x, y = project_points(self.K_color, points_cam).clip(0, max_pixel).round().astype(int).T
        return self.rgb[y, x]

    def transform(self, T_new_world: Float[np.ndarray, "4 4"]) -> Self:
        """Return the view with its pose expressed in the `new` frame. The images are shared."""
        return replace(self, T_world_cam=T_new_world @ self.T_world_cam)


@dataclass(frozen=True, eq=False)
class Frame:
    """A posed frame whose images are loaded on demand by `decode`."""

    name: str
    open_color: Callable[[], Image.Image]
    read_depth_m: Callable[[], Float[np.ndarray, "h w"]]
    K_color: Float[np.ndarray, "3 3"]
    K_depth: Float[np.ndarray, "3 3"]
    T_world_cam: Float[np.ndarray, "4 4"]
    compute_digest: Callable[[], bytes] | None = None
    """Hashes the encoded images and the depth scale. If None, the decoded pixels are hashed."""
    up_cam: Float[np.ndarray, "3"] | None = None
    """Unit vector opposite to gravity, if `Scan.validate` estimated it."""

    def __repr__(self) -> str:
        position = ", ".join(f"{value:.3f}" for value in self.T_world_cam[:3, 3])
        return f"Frame(name={self.name!r}, position=({position}))"

    def compute_fingerprint(self) -> str:
        """Return a SHA-256 of the name, images, intrinsics and pose."""
        digest = hashlib.sha256(self.name.encode(errors="replace"))
        arrays = [self.K_color, self.K_depth, self.T_world_cam]
        if self.compute_digest is not None:
            digest.update(self.compute_digest())
        else:
            view = self.decode()
            arrays += [view.rgb, view.depth_m]
        for array in arrays:
            digest.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
        return digest.hexdigest()

    def decode(self) -> View:
        """Load the color and depth images. Raises `OSError` if either is corrupt."""
        with self.open_color() as image:
            rgb = np.asarray(image.convert("RGB"))
        depth_m = self.read_depth_m()
        return View(
            self.name, rgb, depth_m, self.K_color, self.K_depth, self.T_world_cam, self.up_cam
        )


class Scan:
    """The frames of one capture, in recording order, posed in the capture's world frame.

    `len(scan)` and `repr(scan)` decode nothing and never trigger validation.
    """

    def __init__(self, name: str, frames: Sequence[Frame]) -> None:
        self.name, self._frames = name, frames

    @property
    def frames(self) -> Sequence[Frame]:
        """The validated frames. Calls `validate` if it has not run yet."""
        return self._frames

    def __len__(self) -> int:
        return len(self.frames)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(name={self.name!r}, frame_count={len(self)})"

    def validate(self) -> None:
        """Validate poses, intrinsics and depth scale, and repair the conventions if necessary.

        For a scan from `open_scan` or `scan_from_arrays`, the first call decodes a sample of the
        depth images, logs any repair, and raises `InputError` if the views are inconsistent. After
        one success, further calls return immediately. A `Scan` constructed directly from frames
        is assumed valid, so this is a no-op.
        """

    def compute_fingerprint(self) -> str:
        """Return a SHA-256 of the scan's content and read options, without decoding any file."""
        return compute_frames_fingerprint(self.frames)


def compute_frames_fingerprint(frames: Sequence[Frame], settings: str = "") -> str:
    """Return a SHA-256 of `settings` and the fingerprints of `frames`, hashed in parallel."""
    with ThreadPoolExecutor(_THREAD_COUNT) as executor:
        parts = [settings, *executor.map(Frame.compute_fingerprint, frames)]
    return hashlib.sha256("".join(parts).encode()).hexdigest()


def read_frames(
    frames: Sequence[Frame],
    read_frame: Callable[[Frame], ResultT],
    description: str = "Reading frames",
) -> list[ResultT]:
    """Map `read_frame` over `frames` in parallel, skipping corrupt frames with a warning."""
    errors: list[str] = []

    def try_read_frame(frame: Frame) -> ResultT | None:
        try:
            return read_frame(frame)
        except (OSError, SyntaxError) as error:  # Pillow raises SyntaxError for a corrupt PNG.
            errors.append(f"{frame.name}: {error}")
            return None

    with ThreadPoolExecutor(_THREAD_COUNT) as executor:
        outputs = executor.map(try_read_frame, frames)
        results = list(track_progress(outputs, description, len(frames)))
    if errors and len(errors) == len(frames):
        raise InputError(f"No frame can be decoded ({min(errors)}). Copy the capture again.")
    if errors:
        logger.warning(f"Skipped {len(errors)} corrupt frame(s), such as {min(errors)}")
    return [result for result in results if result is not None]
