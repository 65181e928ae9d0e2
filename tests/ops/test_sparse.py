from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from egoground import InputError
from egoground.ops import convolution
from egoground.ops.convolution import sparse_conv3d
from egoground.ops.hash_table import find_keys, find_keys_by_sorting, group_keys
from egoground.ops.layers import BatchNorm, GenerativeConv, InstanceNorm, SparseConv, max_pool
from egoground.ops.voxels import SparseTensor, Voxels, voxelize
from egoground.utils import devices

GRID_SIZE = 8


@pytest.fixture(autouse=True)
def disable_im2col(monkeypatch):
    """Run these small inputs through the code path of production-size inputs."""
    monkeypatch.setattr(convolution, "IM2COL_MAX_MACS", 0)


def make_random_tensor(seed, occupancy=0.3, stride=2, channel_count=3, batch_size=2):
    """Return voxels with positive and negative coordinates, shuffled within each sample."""
    torch.manual_seed(seed)
    coords = (torch.rand(batch_size, GRID_SIZE, GRID_SIZE, GRID_SIZE) < occupancy).nonzero()
    coords = coords[torch.randperm(len(coords))]
    coords = coords[coords[:, 0].argsort(stable=True)]
    coords[:, 1:] = (coords[:, 1:] - GRID_SIZE // 2) * stride
    features = torch.randn(len(coords), channel_count, requires_grad=True)
    return SparseTensor(Voxels(coords, stride, batch_size), features)


def get_grid_indices(voxels):
    batch_indices, x, y, z = voxels.coords.T
    return batch_indices, *((axis + GRID_SIZE) // voxels.stride for axis in (z, y, x))


def to_dense(x, fill_value=0.0):
    shape = (x.voxels.batch_size, GRID_SIZE, GRID_SIZE, GRID_SIZE, x.features.shape[1])
    grid = torch.full(shape, fill_value)
    return grid.index_put(get_grid_indices(x.voxels), x.features).movedim(4, 1)


def assert_matches_dense(actual, grid, inputs):
    """Compare the features of `actual`, and their gradients for `inputs`, with those of `grid`."""
    expected = grid.movedim(1, 4)[get_grid_indices(actual.voxels)]
    assert_close(actual.features, expected)
    grad_output = torch.randn_like(expected)
    grads = (torch.autograd.grad(y, inputs, grad_output) for y in (actual.features, expected))
    assert_close(*grads, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("occupancy", [0.0, 0.02, 0.3, 1.0])
@pytest.mark.parametrize(("kernel_size", "stride"), [(3, 1), (3, 2), (1, 1), (1, 2)])
@pytest.mark.parametrize("im2col_max_macs", [0, torch.inf])
def test_convolution_matches_dense(occupancy, kernel_size, stride, im2col_max_macs, monkeypatch):
    monkeypatch.setattr(convolution, "IM2COL_MAX_MACS", im2col_max_macs)
    x, conv = make_random_tensor(0, occupancy), SparseConv(3, 4, kernel_size, stride)
    weight = conv.kernel.view(*[kernel_size] * 3, 3, 4).permute(4, 3, 0, 1, 2)
    grid = F.conv3d(to_dense(x), weight, stride=stride, padding=kernel_size // 2)
    assert_matches_dense(conv(x), grid, [x.features, conv.kernel])


def test_convolution_rejects_an_unsupported_stride():
    with pytest.raises(ValueError, match="stride must be 1 or 2, got 3"):
        SparseConv(3, 4, stride=3)


@pytest.mark.parametrize("occupancy", [0.0, 0.3])
def test_generative_convolution_matches_dense(occupancy):
    x, conv = make_random_tensor(1, occupancy), GenerativeConv(3, 4)
    weight = conv.kernel.view(2, 2, 2, 3, 4).permute(3, 4, 0, 1, 2)
    grid = F.conv_transpose3d(to_dense(x), weight, stride=2)
    assert len(conv(x).voxels) == 8 * len(x.voxels)
    assert_matches_dense(conv(x), grid, [x.features, conv.kernel])


@pytest.mark.parametrize("occupancy", [0.0, 0.3])
def test_max_pool_matches_dense(occupancy):
    x = make_random_tensor(2, occupancy)
    assert_matches_dense(max_pool(x), F.max_pool3d(to_dense(x, -torch.inf), 2), [x.features])
    x.features.data[::7, 0] = torch.nan
    no_grad_output = max_pool(x.replace_features(x.features.detach()))
    assert_close(max_pool(x).features, no_grad_output.features, equal_nan=True)


def test_reference_convolution_passes_gradcheck():
    x = make_random_tensor(3, 0.05)
    convolve = partial(sparse_conv3d, kernel_map=x.voxels.get_kernel_map(x.voxels, 3))
    # float64 selects the reference implementation on the CPU too.
    features, kernel = x.features.double(), torch.randn(27, 3, 2).double().requires_grad_()
    assert torch.autograd.gradcheck(convolve, (features, kernel), fast_mode=True)
    assert_close(convolve(features, kernel).float(), convolve(x.features, kernel.float()))


@pytest.mark.parametrize("thread_count", [1, 2])
@pytest.mark.parametrize(
    ("batch_size", "c_in", "c_out", "kernel_size", "stride"),
    [(16, 3, 32, 3, 1), (2, 37, 70, 3, 2), (1, 700, 130, 1, 1), (2, 5, 1, 2, 1)],
)
def test_fused_convolution_matches_reference(
    batch_size, c_in, c_out, kernel_size, stride, thread_count, monkeypatch, request
):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(thread_count)
    x = make_random_tensor(8, channel_count=c_in, batch_size=batch_size)
    conv = SparseConv(c_in, c_out, kernel_size, stride)
    actual = conv(x).features
    monkeypatch.setattr(devices, "FORCE_REFERENCE_OPS", True)
    expected, grad_output = conv(x).features, torch.randn_like(actual)
    assert_close(actual, expected)
    inputs = [x.features, conv.kernel]
    grads = (torch.autograd.grad(y, inputs, grad_output) for y in (actual, expected))
    assert_close(*grads, atol=1e-3, rtol=1e-4)


def test_convolution_respects_autocast():
    x, conv = make_random_tensor(3), SparseConv(3, 4)
    with torch.autocast("cpu", torch.bfloat16):
        output = conv(x).features
    assert output.dtype == torch.bfloat16
    assert_close(output.float(), conv(x).features, atol=0.05, rtol=0)
    grads = (torch.autograd.grad(y.sum(), x.features) for y in (output, conv(x).features))
    assert_close(*grads, atol=0.05, rtol=0)


def test_addition_takes_the_union_with_the_left_operand_first():
    a, b = make_random_tensor(4), make_random_tensor(5)
    output = a + b
    assert_close(to_dense(output), to_dense(a) + to_dense(b))
    sample_coords = (x.voxels.coords.split(x.voxels.voxel_counts) for x in (output, a))
    for union_coords, left_coords in zip(*sample_coords, strict=True):
        assert_close(union_coords[: len(left_coords)], left_coords)


def test_interpolation_matches_grid_sample():
    x = make_random_tensor(6, batch_size=1)
    positions = torch.rand(200, 3) * 20 - 11
    grid = ((positions + GRID_SIZE) / (GRID_SIZE - 1) - 1).view(1, 1, 1, -1, 3)
    expected = F.grid_sample(to_dense(x), grid, align_corners=True)[0, :, 0, 0].T
    assert_close(x.interpolate_features(F.pad(positions, (1, 0))), expected)


def test_norms_accept_empty_samples_and_single_voxels():
    cloud = voxelize([torch.rand(50, 3), torch.empty(0, 3), torch.rand(1, 3)], 0.01)
    norm = InstanceNorm(3)
    output = norm(cloud).features
    assert_close(output[:50], F.instance_norm(cloud.features[:50].T[None], eps=1e-8)[0].T)
    output.square().sum().backward()
    assert norm.weight.grad.isfinite().all()
    for point_count in (0, 1):
        cloud = voxelize([torch.rand(point_count, 3)], 0.01)
        assert BatchNorm(3)(cloud).features.shape == (point_count, 3)


def test_padded_instance_norm_matches_per_sample_instance_norm():
    cloud = voxelize([torch.rand(point_count, 3) for point_count in (50, 0, 1, 7)], 0.01)
    norm, grad_output = InstanceNorm(3), torch.randn_like(cloud.features)
    inputs = [cloud.features.requires_grad_(), *map(torch.nn.init.normal_, norm.parameters())]
    outputs = [norm.forward_padded(cloud).features, norm(cloud).features]
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(y, inputs, grad_output) for y in outputs), atol=1e-4, rtol=0)


def test_voxels_keep_the_order_of_first_occurrence():
    points = torch.tensor([[5.5, 0, 0], [-0.5, 0, 0], [5.1, 0, 0], [2.5, 0, 0], [4.5, 0, 0]])
    cloud = voxelize([points], 1.0)
    assert cloud.voxels.coords[:, 1].tolist() == [5, -1, 2, 4]
    assert_close(cloud.features, points[[0, 1, 3, 4]])
    parents, parent_indices = cloud.voxels.downsampled
    assert (parents.coords[:, 1].tolist(), parent_indices.tolist()) == ([4, -2, 2], [0, 1, 2, 0])


def test_voxelize_accepts_extreme_coordinates_and_rejects_out_of_range_points():
    corners = torch.tensor(list(product([-30_000.0, 0, 30_000], repeat=3)))
    assert len(voxelize([corners, corners], 1.0).voxels) == 54
    for invalid_value in (301.0, torch.nan):
        with pytest.raises(InputError, match="300 m"):
            voxelize([torch.full((1, 3), invalid_value)], 0.01)


def test_kernel_maps_are_cached():
    voxels = make_random_tensor(7).voxels
    assert voxels.get_kernel_map(voxels, 3) is voxels.get_kernel_map(voxels, 3)
    strided_map = voxels.get_kernel_map(voxels.downsampled[0], 3)
    assert voxels.get_kernel_map(voxels.downsampled[0], 3) is strided_map


@pytest.mark.parametrize("key_count", [0, 1, 1000])
def test_key_lookup_and_grouping_match_python_lists(key_count):
    torch.manual_seed(key_count)
    keys, queries = torch.randint(-300, 300, (key_count,)) << 32, torch.arange(-310, 310) << 32
    key_list = keys.tolist()
    expected = [key_list.index(key) if key in key_list else -1 for key in queries.tolist()]
    assert find_keys(keys, queries).tolist() == expected
    assert find_keys_by_sorting(keys, queries).tolist() == expected
    first_indices, group_indices = group_keys(keys)
    assert keys[first_indices].tolist() == list(dict.fromkeys(key_list))
    assert_close(keys[first_indices][group_indices], keys)
