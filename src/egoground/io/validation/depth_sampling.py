"""Selection and decoding of the depth images on which a scan is validated."""

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from egoground.errors import InputError
from egoground.geometry.cameras import resize_intrinsics
from egoground.io.raw_scan import RawScan
from egoground.io.validation.depth_consistency import SAMPLE_SIZE, DepthSample

MAX_SAMPLE_FRAMES = 24
_MIN_ROTATION_DEG = 12


def read_depth_sample(raw_scan: RawScan, indices: list[int]) -> DepthSample:
    """Decode the depth images at `indices`, replacing corrupt or empty ones."""
    frames = raw_scan.raw_frames
    fallback_indices = np.linspace(0, len(frames) - 1, MAX_SAMPLE_FRAMES).astype(int).tolist()
    depths: dict[int, np.ndarray] = {}
    cause = "they are empty"
    for index in dict.fromkeys([*indices, *fallback_indices]):
        if len(depths) == len(indices):
            break
        try:
            depth = _resize_nearest(frames[index].read_depth())
        except OSError as error:
            cause = f"{frames[index].name}: {error}"
            continue
        if np.mean(depth[::2, ::2] > 0) > 0.005:
            depths[index] = depth
    if not depths:
        raise InputError(
            f"{raw_scan.name} has no valid depth in its depth images ({cause}). Expected 16-bit "
            "integers or floats, with 0 only at invalid pixels."
        )
    indices = sorted(depths)
    K = [resize_intrinsics(frames[i].K_depth, frames[i].depth.size, SAMPLE_SIZE) for i in indices]
    return DepthSample(
        np.array(indices),
        np.stack([frames[index].pose for index in indices]),
        np.stack([depths[index] for index in indices]),
        np.stack(K),
    )


def sample_frame_indices(raw_poses: Float[np.ndarray, "n 4 4"]) -> list[int]:
    """Return triplets of nearby frames, one from each of several equal segments of the scan.

    The stride within a triplet is set by the relative rotation angle, which is invariant to the
    pose conventions.
    """
    if len(raw_poses) <= MAX_SAMPLE_FRAMES:
        return list(range(len(raw_poses)))
    quaternions = Rotation.from_matrix(raw_poses[:, :3, :3]).as_quat()
    max_cosine = np.cos(np.radians(_MIN_ROTATION_DEG / 2))
    indices = []
    for segment in np.array_split(np.arange(len(raw_poses)), MAX_SAMPLE_FRAMES // 3):
        indices.append(int(segment[0]))
        for remaining_count in (2, 1):
            last_index = indices[-1]
            candidates = last_index + 1 + np.arange((segment[-1] - last_index) // remaining_count)
            is_rotated = np.abs(quaternions[candidates] @ quaternions[last_index]) < max_cosine
            indices.append(int(candidates[is_rotated.argmax() if is_rotated.any() else -1]))
    return indices


def _resize_nearest(depth: np.ndarray) -> np.ndarray:
    y, x = (
        ((np.arange(new_length) + 0.5) * old_length / new_length).astype(int)
        for new_length, old_length in zip(SAMPLE_SIZE[::-1], depth.shape, strict=True)
    )
    return depth[np.ix_(y, x)]
