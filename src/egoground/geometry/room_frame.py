"""Estimation of the up axis, wall orientation and floor height from normals and camera poses."""

import numpy as np
from jaxtyping import Float

from egoground.geometry.rotations import yaw_to_matrix
from egoground.geometry.transforms import make_transform, normalize_vectors


def estimate_normals(points_cam: Float[np.ndarray, "h w 3"]) -> Float[np.ndarray, "h w 3"]:
    """Return camera-facing unit normals; zero at missing depth, depth edges and image borders."""
    left, right = points_cam[1:-1, :-2], points_cam[1:-1, 2:]
    top, bottom = points_cam[:-2, 1:-1], points_cam[2:, 1:-1]
    z = points_cam[1:-1, 1:-1, 2]
    curvature = np.abs(left[..., 2] + right[..., 2] - 2 * z)
    curvature += np.abs(top[..., 2] + bottom[..., 2] - 2 * z)
    cross_products = np.cross(bottom - top, right - left)
    normals = np.zeros_like(points_cam)
    normals[1:-1, 1:-1] = normalize_vectors(cross_products) * (curvature < 0.04 * z)[..., None]
    return normals


def estimate_room_frame(
    points_world: Float[np.ndarray, "n 3"],
    normals_world: Float[np.ndarray, "n 3"],
    T_world_cams: Float[np.ndarray, "views 4 4"],
    initial_up: Float[np.ndarray, "3"] | None = None,
) -> Float[np.ndarray, "4 4"]:
    """Return T_room_world: z up, floor at z = 0, walls along x and y, origin at the room center.

    The up axis is refined from `initial_up`, or estimated from the cameras if that is None.
    """
    if initial_up is None:
        up = estimate_up_axis(normals_world, T_world_cams[:, :3, :3])
    else:
        up = refine_up_axis(normals_world, initial_up)
    # Starting from an axis of the first camera makes the result independent of the world frame.
    camera_x, camera_y = T_world_cams[0, :3, :2].T
    x = normalize_vectors(np.cross(up, camera_x if abs(camera_x @ up) < 0.9 else camera_y))
    R_level_world = np.stack([x, np.cross(up, x), up])
    wall_yaw = estimate_wall_yaw(normals_world @ R_level_world.T)
    R_room_world = yaw_to_matrix(-wall_yaw) @ R_level_world

    points = points_world @ R_room_world.T
    origin = np.percentile(points, [1, 99], axis=0).mean(axis=0)
    camera_heights = T_world_cams[:, :3, 3] @ up
    origin[2] = _estimate_floor_height(points[:, 2], normals_world @ up, camera_heights)
    return make_transform(R_room_world, -origin)


def estimate_up_axis(
    normals: Float[np.ndarray, "n 3"], R_world_cams: Float[np.ndarray, "views 3 3"]
) -> Float[np.ndarray, "3"]:
    """Return the axis near the cameras' up to which most `normals` are parallel or orthogonal."""
    right, down = R_world_cams[:, :, 0], R_world_cams[:, :, 1]
    # Handheld cameras have arbitrary pitch but little roll, so up is orthogonal to their x axes.
    prior = normalize_vectors(-down.mean(axis=0))
    second_moment = right.T @ right / len(right)
    prior = normalize_vectors(np.linalg.solve(second_moment + 0.05 * np.eye(3), prior))

    subsample = normals[:: max(1, len(normals) // 4000)]
    candidates = np.vstack([prior, subsample[::4], -subsample[::4]])
    candidates = candidates[candidates @ prior > np.cos(np.radians(55))]
    cosines = np.abs(candidates @ subsample.T)
    support = (cosines > np.cos(0.15)).sum(axis=1) + 0.7 * (cosines < np.sin(0.15)).sum(axis=1)
    roll = np.square(candidates @ right.T).mean(axis=1)
    up = candidates[np.argmax((support + 1) * (1 - roll) ** 2 * np.sqrt(candidates @ prior))]
    return refine_up_axis(normals, up)


def refine_up_axis(
    normals: Float[np.ndarray, "n 3"], up: Float[np.ndarray, "3"]
) -> Float[np.ndarray, "3"]:
    """Refine `up` by at most about 15°, so that `normals` are parallel or orthogonal to it."""
    for tolerance_rad in (0.2, 0.15, 0.1, 0.1, 0.07, 0.07):
        cosines = normals @ up
        parallel = normals[np.abs(cosines) > np.cos(tolerance_rad)]
        orthogonal = normals[np.abs(cosines) < np.sin(tolerance_rad)]
        # Least squares over both sets of inliers, regularized toward the current estimate.
        regularizer = 1e-3 * (len(normals) + 1) * np.outer(up, up)
        scatter = parallel.T @ parallel - orthogonal.T @ orthogonal + regularizer
        principal_axis = np.linalg.eigh(scatter).eigenvectors[:, -1]
        up = principal_axis * np.sign(principal_axis @ up)
    return up


def estimate_wall_yaw(normals_level: Float[np.ndarray, "n 3"]) -> np.ndarray:
    """Return the dominant yaw of vertical surfaces, within ±45°. `normals_level` has z up."""
    wall_normals = normals_level[np.abs(normals_level[:, 2]) < 0.3]
    # Wall orientations have a period of 90°, so mean shift runs on four times the angle.
    phasors = np.exp(4j * np.arctan2(wall_normals[:, 1], wall_normals[:, 0]))
    mode = phasors.sum()
    for _ in range(8):
        mode = (phasors * np.exp(4 * np.cos(np.angle(phasors) - np.angle(mode)))).sum()
    return np.asarray(np.angle(mode) / 4)


def _estimate_floor_height(
    heights: Float[np.ndarray, "n"],
    normals_z: Float[np.ndarray, "n"],
    camera_heights: Float[np.ndarray, "views"],
) -> float:
    """Return the height of the lowest large horizontal plane.

    If no floor is observed, return a height 0.1 m below the 0.5th percentile of `heights`.
    """
    min_height = float(np.percentile(heights, 0.5))
    plane_z = np.sort(heights[normals_z > 0.9])
    slab_counts = np.searchsorted(plane_z, plane_z + 0.05) - np.arange(len(plane_z))
    candidates = plane_z[slab_counts > max(0.004 * len(heights), 0.08 * slab_counts.max(initial=0))]
    if len(candidates) and candidates[0] < camera_heights.min():
        is_floor = (plane_z >= candidates[0]) & (plane_z < candidates[0] + 0.12)
        floor_height = float(np.median(plane_z[is_floor]))
        if np.mean(heights < floor_height - 0.2) < 0.02:
            return floor_height
    return min_height - 0.1
