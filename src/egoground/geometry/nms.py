"""Greedy non-maximum suppression (NMS), by exact box IoU or by a precomputed duplicate graph."""

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from egoground.geometry.box_iou_numba import assign_representatives, pack_boxes
from egoground.geometry.boxes import Boxes


def nms_3d(sorted_boxes: Boxes, max_iou: float, max_count: int | None = None) -> list[int]:
    """Return the indices of up to `max_count` boxes that greedy NMS keeps.

    `sorted_boxes` is in descending score order. A box is suppressed if its IoU with an earlier
    kept box exceeds `max_iou`.
    """
    box_count = len(sorted_boxes)
    representatives = assign_representatives(
        pack_boxes(sorted_boxes),
        np.zeros(box_count, np.int64),
        float(max_iou),
        box_count if max_count is None else max_count,
    )
    return np.flatnonzero(representatives == np.arange(box_count)).tolist()


def cluster_boxes_by_iou(
    sorted_boxes: Boxes, group_ids: Int[np.ndarray, "n"], max_iou: float
) -> Int[np.ndarray, "n"]:
    """Run `nms_3d` within each group, and return the index of each box's representative.

    A kept box represents itself and the boxes that it is the first to suppress. Boxes with equal
    `group_ids` must be contiguous.
    """
    packed = pack_boxes(sorted_boxes)
    return assign_representatives(packed, group_ids, float(max_iou), len(group_ids))


def suppress_duplicates(
    scores: Float[np.ndarray, "n"], is_duplicate: sparse.csr_array
) -> Float[np.ndarray, "n"]:
    """Return `scores` with 0 for each item that greedy NMS suppresses.

    Keeping item i suppresses every lower-scoring j for which the (n, n) matrix `is_duplicate` has
    an entry (i, j). Ties go to the lower index.
    """
    output_scores, is_suppressed = np.zeros_like(scores), np.zeros(len(scores), bool)
    indptr, indices = is_duplicate.indptr, is_duplicate.indices
    for index in np.argsort(-scores, kind="stable").tolist():
        if not is_suppressed[index]:
            output_scores[index] = scores[index]
            is_suppressed[indices[indptr[index] : indptr[index + 1]]] = True
    return output_scores
