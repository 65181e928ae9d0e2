"""numba kernels for the exact intersection volume of oriented boxes.

In the frame of box A, with half extents h, the field F = (clamp(x + hx, 0, 2 hx), 0, 0), set to
zero where |y| > hy or |z| > hz, has divergence 1 inside A and 0 outside. The intersection volume of
A and B is therefore the flux of F through B's six faces. F is continuous along x, and faces
parallel to x carry no flux, so touching and coplanar faces need no tolerance and no special case.

Every compiled caller of `_intersect_pair`, including the NMS loop, belongs in this file: numba does
not invalidate a cached function when a callee in another file changes.
"""

import numba
import numpy as np
from jaxtyping import Float

from egoground.geometry.boxes import Boxes


def pack_boxes(boxes: Boxes) -> Float[np.ndarray, "n 5 3"]:
    """Convert `boxes` to the kernels' layout: three axes, the center and the half extents.

    Empty and non-finite boxes become all zeros.
    """
    vectors = [boxes.rotation.mT, boxes.center[:, None], boxes.size[:, None] / 2]
    packed = np.ascontiguousarray(np.concatenate(vectors, axis=1), dtype=float)
    packed[~(np.abs(packed) < 1e50).all(axis=(1, 2)) | (boxes.size <= 0).any(axis=1)] = 0
    return packed


@numba.njit(cache=True, nogil=True)
def intersect_all_pairs(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the (n, m) intersection volumes of the packed boxes `a` and `b`."""
    volumes, workspace = np.empty((len(a), len(b))), _allocate_workspace()
    for i in range(len(a)):
        for j in range(len(b)):
            volumes[i, j] = _intersect_pair(a, i, b, j, workspace)
    return volumes


@numba.njit(cache=True, nogil=True)
def intersect_aligned_pairs(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the intersection volume of the packed boxes `a[i]` and `b[i]` for each i."""
    workspace = _allocate_workspace()
    return np.array([_intersect_pair(a, i, b, i, workspace) for i in range(len(a))])


@numba.njit(cache=True, nogil=True)
def assign_representatives(
    boxes: np.ndarray, group_ids: np.ndarray, max_iou: float, max_count: int
) -> np.ndarray:
    """Run greedy NMS on each contiguous group of the packed `boxes`.

    Return for each box the index of the box that suppresses it, or its index if it is kept. After
    `max_count` boxes of a group are kept, the remaining ones get -1.
    """
    volumes = 8 * boxes[:, 4, 0] * boxes[:, 4, 1] * boxes[:, 4, 2]
    representatives, keep_indices = np.full(len(boxes), -1), np.empty(len(boxes), np.int64)
    workspace, keep_count = _allocate_workspace(), 0
    for index in range(len(boxes)):
        if group_ids[index] != group_ids[max(index - 1, 0)]:
            keep_count = 0
        if keep_count == max_count:
            continue
        for keep_index in keep_indices[:keep_count]:
            intersection = _intersect_pair(boxes, keep_index, boxes, index, workspace)
            if intersection > max_iou * (volumes[keep_index] + volumes[index] - intersection):
                representatives[index] = keep_index
                break
        else:
            representatives[index] = keep_indices[keep_count] = index
            keep_count += 1
    return representatives


@numba.njit(cache=True)
def _allocate_workspace() -> np.ndarray:
    """Allocate buffers for one box and two polygons.

    Each clip adds at most one vertex; the extra capacity covers rounding errors.
    """
    return np.empty((3, 64, 3))


@numba.njit(cache=True, inline="always")
def _intersect_pair(a: np.ndarray, i: int, b: np.ndarray, j: int, workspace: np.ndarray) -> float:
    """Return the intersection volume of `a[i]` and `b[j]`.

    `workspace[0]` receives `b[j]` in the frame of `a[i]`: three half-edge vectors, then the center.
    """
    is_disjoint = a[i, 4, 0] == 0 or b[j, 4, 0] == 0
    for axis in range(3):
        if is_disjoint:
            break
        for vector in range(4):
            workspace[0, vector, axis] = 0.0
        for k in range(3):
            workspace[0, 3, axis] += a[i, axis, k] * (b[j, 3, k] - a[i, 3, k])
            for edge in range(3):
                workspace[0, edge, axis] += a[i, axis, k] * b[j, edge, k] * b[j, 4, edge]
        half_extent = (
            abs(workspace[0, 0, axis]) + abs(workspace[0, 1, axis]) + abs(workspace[0, 2, axis])
        )
        is_disjoint = abs(workspace[0, 3, axis]) >= a[i, 4, axis] + half_extent
    return (
        0.0
        if is_disjoint
        else abs(_compute_flux(workspace[0], a[i, 4], workspace[1], workspace[2]))
    )


@numba.njit(cache=True)
def _compute_flux(
    box: np.ndarray, half_extents: np.ndarray, polygon: np.ndarray, buffer: np.ndarray
) -> float:
    """Return the flux of F through the faces of `box`. Overwrites `polygon` and `buffer`."""
    flux = 0.0
    for normal in range(3):
        u, v = (normal + 1) % 3, (normal + 2) % 3
        for sign in (-1.0, 1.0):
            for k in range(3):
                face_center = box[3, k] + sign * box[normal, k]
                polygon[0, k] = face_center - box[u, k] - box[v, k]
                polygon[1, k] = face_center + box[u, k] - box[v, k]
                polygon[2, k] = face_center + box[u, k] + box[v, k]
                polygon[3, k] = face_center - box[u, k] + box[v, k]
            vertex_count = _clip_polygon(polygon, 4, 1, 1.0, half_extents[1], buffer)
            vertex_count = _clip_polygon(buffer, vertex_count, 1, -1.0, half_extents[1], polygon)
            vertex_count = _clip_polygon(polygon, vertex_count, 2, 1.0, half_extents[2], buffer)
            vertex_count = _clip_polygon(buffer, vertex_count, 2, -1.0, half_extents[2], polygon)
            # clamp(x + h, 0, 2h) = max(x + h, 0) - max(x - h, 0)
            vertex_count = _clip_polygon(polygon, vertex_count, 0, -1.0, half_extents[0], buffer)
            flux += sign * _compute_prism_volume(buffer, vertex_count, -half_extents[0])
            vertex_count = _clip_polygon(buffer, vertex_count, 0, -1.0, -half_extents[0], polygon)
            flux -= sign * _compute_prism_volume(polygon, vertex_count, half_extents[0])
    return flux


@numba.njit(cache=True, inline="always")
def _clip_polygon(
    polygon: np.ndarray, vertex_count: int, axis: int, sign: float, limit: float, out: np.ndarray
) -> int:
    """Clip `polygon` to sign * p[axis] <= limit, write it to `out`, and return its vertex count."""
    out_count = 0
    previous = vertex_count - 1
    for current in range(vertex_count):
        previous_distance = limit - sign * polygon[previous, axis]
        current_distance = limit - sign * polygon[current, axis]
        if (previous_distance < 0) != (current_distance < 0):
            t = previous_distance / (previous_distance - current_distance)
            for k in range(3):
                start = polygon[previous, k]
                out[out_count, k] = start + t * (polygon[current, k] - start)
            out_count += 1
        if current_distance >= 0:
            for k in range(3):
                out[out_count, k] = polygon[current, k]
            out_count += 1
        previous = current
    return out_count


@numba.njit(cache=True, inline="always")
def _compute_prism_volume(polygon: np.ndarray, vertex_count: int, plane_x: float) -> float:
    """Return the signed volume of the prism between `polygon` and the plane x = `plane_x`."""
    volume = 0.0
    for i in range(1, vertex_count - 1):
        twice_area = (polygon[i, 1] - polygon[0, 1]) * (polygon[i + 1, 2] - polygon[0, 2])
        twice_area -= (polygon[i, 2] - polygon[0, 2]) * (polygon[i + 1, 1] - polygon[0, 1])
        volume += twice_area * (polygon[0, 0] + polygon[i, 0] + polygon[i + 1, 0] - 3 * plane_x)
    return volume / 6
