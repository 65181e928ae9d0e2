"""The Numba kernels and block-wise algorithms, against NumPy and SciPy references."""

import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from egoground.geometry.box_iou import compute_intersection_volume, compute_iou
from egoground.geometry.boxes import Boxes
from egoground.grounders.open_vocab import voting
from egoground.grounders.open_vocab.duplicates import find_duplicates
from egoground.grounders.open_vocab.observations import SuperpointProjections
from egoground.grounders.open_vocab.superpoints import (
    MAX_SUPERPOINT_M,
    VOXEL_M,
    segment_superpoints,
)
from egoground.rgbd.point_cloud import PointCloud, compute_group_means


def make_random_xyxy(rng, *shape):
    return np.sort(rng.random((*shape, 2, 2)), axis=-2).reshape(*shape, 4).astype(np.float32)


def compute_area(xyxy):
    return (xyxy[..., 2:] - xyxy[..., :2]).clip(0).prod(axis=-1)


def compute_intersection_area(a, b):
    corners = [np.maximum(a, b)[..., :2], np.minimum(a, b)[..., 2:]]
    return compute_area(np.concatenate(corners, axis=-1))


@pytest.mark.parametrize("seed", range(3))
def test_voting_kernels_match_numpy(seed):
    rng = np.random.default_rng(seed)
    visibility = (rng.random((6, 30)) * (rng.random((6, 30)) > 0.5)).astype(np.float32)
    is_visible, empty_xyxy = visibility > 0, np.float32([1, 1, 0, 0])
    projected_xyxy = np.where(is_visible[..., None], make_random_xyxy(rng, 6, 30), empty_xyxy)
    by_view = SuperpointProjections(
        np.r_[0, is_visible.sum(axis=1).cumsum()],
        visibility.nonzero()[1].copy(),
        np.dstack([projected_xyxy, visibility])[is_visible],
    )
    view_indices, view_weights, xyxy = np.array([4, 1, 2]), rng.random(3), make_random_xyxy(rng, 3)
    projected_xyxy, visibility = projected_xyxy[view_indices], visibility[view_indices]
    weights = visibility * view_weights[:, None]

    slot_buffer = np.full(30, voting.EMPTY_SLOT)
    visible_indices, fractions = voting.compute_inside_fractions(
        *by_view, view_indices, view_weights, xyxy, slot_buffer
    )
    assert sorted(visible_indices) == np.flatnonzero(weights.any(axis=0)).tolist()
    projected_area = compute_area(projected_xyxy)
    intersection = compute_intersection_area(projected_xyxy, xyxy[:, None])
    view_fractions = (intersection / projected_area.clip(1e-12))[:, visible_indices]
    expected = np.average(view_fractions, axis=0, weights=weights[:, visible_indices])
    np.testing.assert_allclose(fractions, expected, atol=1e-5)
    assert (slot_buffer == voting.EMPTY_SLOT).all()

    superpoint_indices, labels = np.arange(0, 30, 2), np.arange(15) % 4
    area, bounds = rng.random(30, np.float32), np.empty((3, 4, 6), np.float32)
    slot_by_view = np.array([voting.EMPTY_SLOT, 1, 2, voting.EMPTY_SLOT, 0, voting.EMPTY_SLOT])
    voting.compute_component_bounds(
        *by_view.transpose_csr(30), area, superpoint_indices, labels, slot_by_view, bounds
    )
    for label in range(4):
        indices = superpoint_indices[labels == label]
        expected = np.c_[
            projected_xyxy[:, indices, :2].min(axis=1),
            projected_xyxy[:, indices, 2:].max(axis=1),
            projected_area[:, indices].sum(axis=1),
            visibility[:, indices] @ area[indices],
        ]
        np.testing.assert_allclose(bounds[:, label], expected, atol=1e-6)

    padding = np.array([-0.02, -0.02, 0.02, 0.02])
    a, b = xyxy[:, None] + padding, bounds[..., :4] + padding
    intersection = compute_intersection_area(a, b)
    expected = intersection / (compute_area(a) + compute_area(b) - intersection)
    np.testing.assert_allclose(voting.compute_box_ious_2d(xyxy, bounds, 0.02), expected, atol=1e-5)


def test_group_totals_and_means_match_known_values():
    group_ids, values, buffer = np.array([2, 0, 2, 1]), np.array([1.0, 2, 4, 8]), np.zeros(3)
    totals = voting.compute_group_totals(group_ids, values, buffer)
    assert totals.tolist() == [5, 2, 5, 8] and not buffer.any()
    means = compute_group_means(values[:, None], group_ids, np.array([2.0, 5, 1, 1]))
    assert means.tolist() == [[2], [8], [2]]


def test_find_duplicates_matches_all_pairs_reference():
    rng = np.random.default_rng(0)
    boxes = Boxes.from_nine(
        rng.uniform([0] * 3 + [0.1] * 3 + [0] * 3, [9, 9, 1, 2, 2, 1, 3, 0, 0], (500, 9))
    )
    boxes = Boxes(boxes.center, boxes.size, boxes.rotation[[0] * 500])
    min_volume = np.minimum(boxes.volume, boxes.volume[:, None])
    expected = compute_intersection_volume(boxes, boxes) > 0.7 * min_volume
    expected |= compute_iou(boxes, boxes) > 0.3
    duplicates = find_duplicates(boxes, sparse.eye_array(500, format="csr")).toarray()
    np.testing.assert_array_equal(duplicates, expected)
    assert expected.sum() > 700


@pytest.mark.parametrize("seed", range(3))
def test_connected_components_match_scipy(seed):
    rng = np.random.default_rng(seed)
    graph = sparse.random_array((60, 60), density=0.02, format="csr", rng=rng)
    graph = graph + graph.T
    nodes = np.flatnonzero(rng.random(60) > 0.3)
    slot_buffer = np.full(60, voting.EMPTY_SLOT)
    labels, count = voting.label_connected_components(
        nodes, graph.indptr, graph.indices, slot_buffer
    )
    np.testing.assert_equal((count, labels), connected_components(graph[nodes][:, nodes]))
    assert (slot_buffer == voting.EMPTY_SLOT).all()


def test_superpoints_are_bounded_and_split_at_creases_and_color_edges():
    u, v = (np.mgrid[:40, :40].reshape(2, -1) + 0.5) * VOXEL_M
    points = np.vstack([np.c_[u, v, 0 * u], np.c_[0 * u, u, v]])  # a floor and a wall
    normals = np.repeat([[0, 0, 1.0], [1, 0, 0]], len(u), axis=0)
    is_poster = (points[:, 2] > 0.4) & (points[:, 1] > 0.3)
    colors = np.where(is_poster[:, None], 20.0, 220.0) * np.ones(3)
    superpoints = segment_superpoints(PointCloud(points, normals, colors))

    assert superpoints.area.sum() > 0.98 * len(points)
    is_off_crease = np.hypot(superpoints.center[:, 0], superpoints.center[:, 2]) > 0.12
    for index in np.flatnonzero(is_off_crease):
        point_indices = superpoints.get_point_indices(np.array([index]))
        extent_m = np.ptp(superpoints.cloud.points[point_indices], axis=0).max()
        assert extent_m < 1.3 * MAX_SUPERPOINT_M
        assert np.ptp(superpoints.cloud.colors[point_indices]) == 0
    is_floor = superpoints.center[is_off_crease, 2] < 0.01
    np.testing.assert_array_equal(superpoints.is_floor[is_off_crease], is_floor)
    plane_ids = superpoints.plane_id[is_off_crease]
    assert len(set(plane_ids[is_floor])) == len(set(plane_ids[~is_floor])) == 1
    assert len(set(plane_ids)) == 2
