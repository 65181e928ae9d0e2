"""Numba kernels for lifting.

Each runs in time proportional to its input superpoints, not to the scene: `slot_buffer` and
`total_buffer` are preallocated with one entry per superpoint and are restored before returning. The
loops are scalar because Numba compiles them several times faster than array expressions.
"""

import numba
import numpy as np

EMPTY_SLOT = -1
"""The value of every `slot_buffer` entry between calls."""


@numba.njit(cache=True, nogil=True)
def compute_inside_fractions(
    indptr: np.ndarray,
    superpoint_indices: np.ndarray,
    projections: np.ndarray,
    view_indices: np.ndarray,
    view_weights: np.ndarray,
    xyxy: np.ndarray,
    slot_buffer: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the superpoints visible in `view_indices` and their mean fraction inside `xyxy`."""
    capacity = count = 0
    for view in view_indices:
        capacity += indptr[view + 1] - indptr[view]
    visible_indices = np.empty(capacity, np.int64)
    fractions, total_weights = np.empty(capacity), np.empty(capacity)
    for j in range(len(view_indices)):
        for n in range(indptr[view_indices[j]], indptr[view_indices[j] + 1]):
            superpoint = superpoint_indices[n]
            if slot_buffer[superpoint] == EMPTY_SLOT:
                slot_buffer[superpoint], visible_indices[count] = count, superpoint
                fractions[count], total_weights[count] = 0, 0
                count += 1
            left, top = projections[n, 0], projections[n, 1]
            right, bottom = projections[n, 2], projections[n, 3]
            width = min(right, xyxy[j, 2]) - max(left, xyxy[j, 0])
            height = min(bottom, xyxy[j, 3]) - max(top, xyxy[j, 1])
            i, weight = slot_buffer[superpoint], view_weights[j] * projections[n, 4]
            if width > 0 and height > 0:
                fractions[i] += weight * width * height / ((right - left) * (bottom - top))
            total_weights[i] += weight
    for i in range(count):
        slot_buffer[visible_indices[i]] = EMPTY_SLOT
        fractions[i] /= total_weights[i]
    return visible_indices[:count], fractions[:count]


@numba.njit(cache=True, nogil=True)
def compute_group_totals(
    group_ids: np.ndarray, values: np.ndarray, total_buffer: np.ndarray
) -> np.ndarray:
    """Return, per element, the sum of `values` over its group. `total_buffer` must be all zeros."""
    totals = np.empty(len(group_ids))
    for i in range(len(group_ids)):
        total_buffer[group_ids[i]] += values[i]
    for i in range(len(group_ids)):
        totals[i] = total_buffer[group_ids[i]]
    for i in range(len(group_ids)):
        total_buffer[group_ids[i]] = 0
    return totals


@numba.njit(cache=True, nogil=True)
def label_connected_components(
    nodes: np.ndarray, indptr: np.ndarray, neighbors: np.ndarray, slot_buffer: np.ndarray
) -> tuple[np.ndarray, int]:
    """Return the component labels and count of the CSR graph's subgraph induced by `nodes`."""
    labels, queue = np.empty(len(nodes), np.int64), np.empty(len(nodes), np.int64)
    for i in range(len(nodes)):
        slot_buffer[nodes[i]] = i
    count = head = tail = 0
    for seed in range(len(nodes)):
        if slot_buffer[nodes[seed]] == EMPTY_SLOT:
            continue
        queue[tail], slot_buffer[nodes[seed]] = seed, EMPTY_SLOT
        tail += 1
        while head < tail:
            labels[queue[head]], node = count, nodes[queue[head]]
            head += 1
            for edge in range(indptr[node], indptr[node + 1]):
                neighbor = neighbors[edge]
                if slot_buffer[neighbor] != EMPTY_SLOT:
                    queue[tail], slot_buffer[neighbor] = slot_buffer[neighbor], EMPTY_SLOT
                    tail += 1
        count += 1
    return labels, count


@numba.njit(cache=True, nogil=True)
def compute_component_bounds(
    indptr: np.ndarray,
    view_indices: np.ndarray,
    projections: np.ndarray,
    area: np.ndarray,
    superpoint_indices: np.ndarray,
    labels: np.ndarray,
    slot_by_view: np.ndarray,
    bounds: np.ndarray,
) -> None:
    """Fill `bounds` (views, components, 6) with xyxy, total 2D box area and visible 3D area."""
    for slot in range(bounds.shape[0]):
        for label in range(bounds.shape[1]):
            for k in range(6):
                bounds[slot, label, k] = k < 2  # (1, 1, 0, 0) is the identity of the box union
    for i in range(len(superpoint_indices)):
        superpoint = superpoint_indices[i]
        for n in range(indptr[superpoint], indptr[superpoint + 1]):
            slot, label = slot_by_view[view_indices[n]], labels[i]
            if slot == EMPTY_SLOT:
                continue
            for k in range(2):
                bounds[slot, label, k] = min(bounds[slot, label, k], projections[n, k])
                bounds[slot, label, k + 2] = max(bounds[slot, label, k + 2], projections[n, k + 2])
            width = projections[n, 2] - projections[n, 0]
            height = projections[n, 3] - projections[n, 1]
            bounds[slot, label, 4] += width * height
            bounds[slot, label, 5] += area[superpoint] * projections[n, 4]


@numba.njit(cache=True, nogil=True)
def compute_box_ious_2d(a: np.ndarray, b: np.ndarray, padding: float) -> np.ndarray:
    """Return the (views, n) IoUs of `a` (views, 4+) and `b` (views, n, 4+), grown by `padding`.

    The first four values of the last axis are xyxy.
    """
    ious = np.empty((b.shape[0], b.shape[1]))
    for i in range(b.shape[0]):
        for j in range(b.shape[1]):
            intersection = area_a = area_b = 1.0
            for k in range(2):
                start, end = max(a[i, k], b[i, j, k]), min(a[i, k + 2], b[i, j, k + 2])
                intersection *= max(end - start + 2 * padding, 0.0)
                area_a *= max(a[i, k + 2] - a[i, k] + 2 * padding, 0.0)
                area_b *= max(b[i, j, k + 2] - b[i, j, k] + 2 * padding, 0.0)
            ious[i, j] = intersection / (area_a + area_b - intersection + 1e-9)
    return ious
