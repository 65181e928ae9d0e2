"""Keyframe selection: a small set of sharp views that covers a scan."""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float, Int
from PIL import Image
from scipy import ndimage, sparse

from egoground.errors import InputError
from egoground.geometry.cameras import resize_intrinsics, unproject_depth
from egoground.geometry.transforms import transform_points
from egoground.rgbd.point_cloud import compute_voxel_keys
from egoground.rgbd.scan import Frame, Scan, View, read_frames

COVERAGE_VOXEL_M = 0.25
"""Edge length of the voxels in which coverage is measured."""
COVERAGE_DECAY = 0.6
"""Factor applied to a voxel's gain each time a selected view observes it."""
MIN_GAIN_RATIO = 0.12
"""Selection stops when the best marginal gain is below this fraction of the median initial gain."""
MIN_POSE_DISTANCE_M = 0.12
DENSE_POSE_COUNT = 320
SPARSE_POSE_DISTANCE_M = 0.5
"""Replaces `MIN_POSE_DISTANCE_M` once `DENSE_POSE_COUNT` poses have been sampled."""
MAX_COLOR_SIDE = 1024


@dataclass(frozen=True, eq=False)
class _FrameCoverage:
    frame: Frame
    voxel_keys: Int[np.ndarray, "n"]
    voxel_weights: Float[np.ndarray, "n"]
    sharpness: float


def select_views(scan: Scan, max_count: int) -> list[View]:
    """Validate `scan` and decode up to `max_count` views that cover it, in recording order.

    Selection opens at most `2.5 * max_count` frames, regardless of the scan's length.
    """
    scan.validate()
    T_world_cams = np.stack([frame.T_world_cam for frame in scan.frames])
    candidate_indices = sample_farthest_poses(T_world_cams, int(2.5 * max_count), DENSE_POSE_COUNT)
    candidates = [scan.frames[index] for index in candidate_indices]
    coverages = read_frames(candidates, _measure_coverage, "Selecting views")
    if not any(len(coverage.voxel_keys) for coverage in coverages):
        raise InputError(
            f"{scan.name} has no valid depth: its depth images are empty. Expected 16-bit depth, "
            "with 0 only at invalid pixels."
        )
    keyframes = [coverages[index].frame for index in _solve_set_cover(coverages, max_count)]
    return read_frames(keyframes, _decode_downscaled)


def sample_farthest_poses(
    T_world_cams: Float[np.ndarray, "n 4 4"], max_count: int, dense_count: float = np.inf
) -> list[int]:
    """Return the sorted indices of up to `max_count` poses, by farthest point sampling.

    A pose is represented by its position and the point 2 m along its optical axis. Sampling stops
    at a distance of `MIN_POSE_DISTANCE_M`, or `SPARSE_POSE_DISTANCE_M` after `dense_count` poses.
    """
    positions = T_world_cams[:, :3, 3]
    features = np.hstack([positions, positions + 2.0 * T_world_cams[:, :3, 2]])
    indices = [0]
    distances = np.full(len(features), np.inf)
    while len(indices) < max_count:
        distances = np.minimum(distances, np.linalg.norm(features - features[indices[-1]], axis=1))
        is_dense = len(indices) < dense_count
        if distances.max() < (MIN_POSE_DISTANCE_M if is_dense else SPARSE_POSE_DISTANCE_M):
            break
        indices.append(int(distances.argmax()))
    # With few distinct poses, add evenly spaced frames as fallbacks for corrupt or blurred ones.
    min_count = min(max_count, 8)
    if len(indices) < min_count:
        indices += np.linspace(0, len(features) - 1, min_count - len(indices), dtype=int).tolist()
    return sorted(set(indices))


def _measure_coverage(frame: Frame) -> _FrameCoverage:
    with frame.open_color() as image:
        image.draft("L", (320, 240))
        gray = np.asarray(image.convert("L").resize((320, 240), Image.Resampling.BOX), np.float32)
    # The Laplacian-to-gradient ratio falls with blur, but not with low texture or low brightness.
    mean_gradient = np.abs(np.diff(gray, axis=0)).mean() + np.abs(np.diff(gray, axis=1)).mean()
    sharpness = np.abs(ndimage.laplace(gray)).mean() / (mean_gradient + 0.5)

    depth_m = frame.read_depth_m()
    points_cam = unproject_depth(frame.K_depth, depth_m, max(1, max(depth_m.shape) // 48))
    points_cam = points_cam[points_cam[..., 2] > 0]
    keys = compute_voxel_keys(transform_points(frame.T_world_cam, points_cam), COVERAGE_VOXEL_M)
    keys, point_indices = np.unique(keys, return_index=True)
    # Weight by projected area beyond 2 m: a distant voxel gives the detector few pixels.
    weights = np.minimum(1, 2.0 / points_cam[point_indices, 2]) ** 2
    return _FrameCoverage(frame, keys, weights, float(sharpness))


def _solve_set_cover(coverages: list[_FrameCoverage], max_count: int) -> list[int]:
    """Return sorted indices into `coverages`, by greedy weighted set cover with decaying gains."""
    keys = [coverage.voxel_keys for coverage in coverages]
    _, voxel_indices = np.unique(np.concatenate(keys), return_inverse=True)
    frame_indices = np.repeat(np.arange(len(coverages)), list(map(len, keys)))
    weights = np.concatenate([coverage.voxel_weights for coverage in coverages])
    coverage_matrix = sparse.csr_array(
        (weights, (frame_indices, voxel_indices)), shape=(len(coverages), voxel_indices.max() + 1)
    )
    sharpness = np.array([coverage.sharpness for coverage in coverages]) + 1e-3
    quality = (sharpness / np.median(sharpness)).clip(0.2, 1.2) ** 2
    voxel_gains = np.ones(coverage_matrix.shape[1])
    initial_gains = quality * (coverage_matrix @ voxel_gains)
    min_gain = MIN_GAIN_RATIO * np.median(initial_gains[initial_gains > 0])
    selected_indices: list[int] = []
    while len(selected_indices) < max_count:
        gains = quality * (coverage_matrix @ voxel_gains)
        best_index = int(gains.argmax())
        if gains[best_index] < min_gain:
            break
        selected_indices.append(best_index)
        quality[best_index] = 0
        voxel_gains[coverage_matrix[[best_index]].indices] *= COVERAGE_DECAY
    return sorted(selected_indices)


def _decode_downscaled(frame: Frame) -> View:
    view = frame.decode()
    image = Image.fromarray(view.rgb)
    original_size = image.size
    image.thumbnail((MAX_COLOR_SIDE, MAX_COLOR_SIDE))
    K_color = resize_intrinsics(view.K_color, original_size, image.size)
    return replace(view, rgb=np.asarray(image), K_color=K_color)
