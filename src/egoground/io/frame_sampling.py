"""Sampling and strict decoding of the frames of a scan that is already in its room frame."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from jaxtyping import Int

from egoground.errors import InputError
from egoground.io.validation.upright import compute_rot90_counts, rotate_frame
from egoground.rgbd.scan import Frame, Scan, View


class CorruptFrameError(InputError):
    """A frame cannot be decoded. Evaluation stops on it instead of counting misses."""


def sample_uniform_indices(total_count: int, sample_count: int) -> Int[np.ndarray, "n"]:
    """Return at most `sample_count` distinct, evenly spaced indices below `total_count`."""
    return np.linspace(0, total_count - 1, min(total_count, sample_count)).round().astype(int)


def rotate_scan_upright(scan: Scan) -> Scan:
    """Rotate sideways images, such as 3RScan's, so that +z is up. The 2D detector needs this."""
    scan.validate()
    R_room_cams = np.stack([frame.T_world_cam[:3, :3] for frame in scan.frames])
    rot90_counts = compute_rot90_counts(R_room_cams, np.array([0.0, 0, 1]))
    if not rot90_counts.any():
        return scan
    [view] = decode_views(scan, [0])
    color_size, depth_size = view.rgb.shape[1::-1], view.depth_m.shape[::-1]
    frames = [
        rotate_frame(frame, rot90_count, color_size, depth_size)
        for frame, rot90_count in zip(scan.frames, rot90_counts.tolist(), strict=True)
    ]
    return Scan(scan.name, frames)


def decode_views(scan: Scan, frame_indices: Iterable[int], thread_count: int = 1) -> list[View]:
    """Return one view for each of `frame_indices`, which may repeat.

    A corrupt frame raises `CorruptFrameError`, because skipping it would change the metrics.
    """

    def decode_frame(frame: Frame) -> View:
        try:
            return frame.decode()
        except (OSError, SyntaxError, ValueError) as error:  # Pillow raises all three
            raise CorruptFrameError(
                f"Frame {frame.name} of {scan.name} cannot be read ({error}). Copy it again."
            ) from error

    scan.validate()
    frames = [scan.frames[index] for index in frame_indices]
    unique_frames = list(dict.fromkeys(frames))
    with ThreadPoolExecutor(thread_count) as executor:
        views = dict(zip(unique_frames, executor.map(decode_frame, unique_frames), strict=True))
    return [views[frame] for frame in frames]
