"""EmbodiedScan's rules for sampling the frames of a scan."""

import numpy as np
from jaxtyping import Int

OFFICIAL_VIEW_COUNT = 50


def sample_official_indices(frame_count: int, rng: np.random.Generator) -> Int[np.ndarray, "50"]:
    """Apply the evaluation rule. It drops the end of a scan, and repeats frames of a short one."""
    stride = (frame_count - 1) // (OFFICIAL_VIEW_COUNT - 1)
    if stride < 1:
        return rng.integers(frame_count, size=OFFICIAL_VIEW_COUNT)
    return np.arange(OFFICIAL_VIEW_COUNT) * stride


def sample_random_indices(
    frame_count: int, view_count: int, rng: np.random.Generator
) -> Int[np.ndarray, "view_count"]:
    """Apply the training rule: sample with replacement only if `frame_count < view_count`."""
    return rng.choice(frame_count, view_count, replace=frame_count < view_count)
