import pytest
import torch

from egoground.ops import points as ops

cloud_sizes = pytest.mark.parametrize(
    ("point_count", "center_count"), [(0, 3), (5, 0), (5, 20), (400, 20)]
)


def make_random_points(point_count, seed):
    return torch.rand(point_count, 3, generator=torch.Generator().manual_seed(seed))


def pad_indices(indices, k):
    return (indices + [-1] * k)[:k]


@pytest.mark.parametrize("ball_query", [ops.ball_query, ops.ball_query_torch])
@cloud_sizes
def test_ball_query_returns_the_first_points_in_radius(ball_query, point_count, center_count):
    points, centers = make_random_points(point_count, 0), make_random_points(center_count, 1)
    expected = [
        pad_indices([i for i, point in enumerate(points) if (point - center).norm() < 0.2], 8)
        for center in centers
    ]
    assert ball_query(points, centers, 0.2, 8).tolist() == expected


@pytest.mark.parametrize("knn_query", [ops.knn_query, ops.knn_query_torch])
@cloud_sizes
@pytest.mark.parametrize("k", [1, 8])
def test_knn_query_sorts_by_distance(knn_query, point_count, center_count, k):
    points, centers = make_random_points(point_count, 2), make_random_points(center_count, 3)
    expected = [
        pad_indices((points - center).norm(dim=1).argsort().tolist(), k) for center in centers
    ]
    assert knn_query(points, centers, k).tolist() == expected


@pytest.mark.parametrize("sampler", [ops.sample_farthest_points, ops.sample_farthest_points_torch])
def test_farthest_point_sampling_matches_brute_force(sampler):
    points, expected = make_random_points(200, 4), [0]
    while len(expected) < 40:
        expected.append(int(torch.cdist(points, points[expected]).amin(dim=1).argmax()))
    assert sampler(points, 40).tolist() == expected
    assert sampler(torch.ones(4, 3), 4).tolist() == [0, 1, 2, 3]
    assert sampler(points[:0], 0).tolist() == []


def test_farthest_point_sampling_rejects_more_samples_than_points():
    with pytest.raises(ValueError, match=r"sample_count=5 .* \(4\)"):
        ops.sample_farthest_points(make_random_points(4, 0), 5)
