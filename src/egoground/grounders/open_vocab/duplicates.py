"""Detection of proposals that are the same instance. Only spatial neighbors are compared."""

import numpy as np
from jaxtyping import Int
from scipy import sparse
from scipy.spatial import KDTree

from egoground.geometry.approximate_iou import compute_intersection_upper_bound
from egoground.geometry.boxes import Boxes
from egoground.language.spatial.room import AABB, compute_axis_gaps_m

_BLOCK_SIZE = 64


def find_duplicates(boxes: Boxes, intersection_areas: sparse.csr_array) -> sparse.csr_array:
    """Return a boolean matrix of the duplicate pairs among `boxes`.

    A pair is a duplicate if its intersection exceeds 60% of the smaller surface area or 70% of the
    smaller volume, or if its IoU exceeds 0.3.
    """
    area, volume = intersection_areas.diagonal(), boxes.volume
    i, j, intersection = sparse.find(intersection_areas)
    is_duplicate = intersection > 0.6 * np.minimum(area[i], area[j])
    surface_duplicates = build_pair_matrix(i[is_duplicate], j[is_duplicate], len(boxes))

    i, j = find_overlapping_pairs(AABB.from_boxes(boxes))
    a, b = ((boxes.center[index], boxes.size[index], boxes.rotation[index]) for index in (i, j))
    intersection = np.minimum(
        compute_intersection_upper_bound(a, b), compute_intersection_upper_bound(b, a)
    )
    is_duplicate = intersection > 0.7 * np.minimum(volume[i], volume[j])
    is_duplicate |= intersection > 0.3 * (volume[i] + volume[j] - intersection)
    return surface_duplicates + build_pair_matrix(i[is_duplicate], j[is_duplicate], len(boxes))


def find_overlapping_pairs(aabbs: AABB) -> Int[np.ndarray, "2 pairs"]:
    """Return the indices of all intersecting pairs of `aabbs`, in both orders."""
    pairs = []
    spatial_order = KDTree(aabbs.center).indices
    for block in np.split(spatial_order, range(_BLOCK_SIZE, len(spatial_order), _BLOCK_SIZE)):
        block_aabbs = aabbs[block, None]
        block_bounds = AABB(block_aabbs.min_corner.min(axis=0), block_aabbs.max_corner.max(axis=0))
        neighbors = np.flatnonzero(_test_intersection(aabbs, block_bounds))
        i, j = np.nonzero(_test_intersection(aabbs[neighbors], block_aabbs))
        pairs.append([block[i], neighbors[j]])
    return np.hstack(pairs)


def _test_intersection(a: AABB, b: AABB) -> np.ndarray:
    return compute_axis_gaps_m(a, b).max(axis=-1) < 0


def build_pair_matrix(
    i: Int[np.ndarray, "pairs"], j: Int[np.ndarray, "pairs"], count: int
) -> sparse.csr_array:
    """Return a boolean (`count`, `count`) matrix that is True at each (`i`, `j`)."""
    return sparse.csr_array((np.ones(len(i), bool), (i, j)), (count, count))
