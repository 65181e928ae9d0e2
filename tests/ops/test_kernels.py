"""Triton kernels against their references. test_without_gpu.py runs these in the interpreter."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from egoground import box_iou
from egoground.ops import points as point_ops
from egoground.ops.convolution import sparse_conv3d
from egoground.ops.hash_table import find_keys, find_keys_by_sorting, group_keys
from egoground.ops.voxels import Voxels
from egoground.utils import devices

pytestmark = pytest.mark.gpu


def force_reference_ops():
    return patch.object(devices, "FORCE_REFERENCE_OPS", True)


@contextmanager
def forbid_synchronization(device):
    """Raise if PyTorch synchronizes the host with the GPU."""
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


def compute_relative_error(actual, expected):
    assert actual.shape == expected.shape
    actual, expected = actual.detach().cpu(), expected.detach()
    return float((actual - expected).norm() / (expected.norm() + 1e-30))


def compute_convolution_errors(device, grid_size, c_in, c_out, kernel_size, stride, dtype):
    """Return the relative errors of the output and both gradients against float64 on the CPU."""
    torch.manual_seed(grid_size)
    coords = (torch.rand(1, grid_size, grid_size, grid_size) < 0.4).nonzero()
    coords = coords[torch.randperm(len(coords))]

    def build_kernel_map(coords):
        voxels = Voxels(coords, 1, 1)
        return voxels.get_kernel_map(voxels.downsampled[0] if stride == 2 else voxels, kernel_size)

    inputs = [torch.randn(len(coords), c_in), torch.randn(kernel_size**3, c_in, c_out)]
    with force_reference_ops():
        float64_inputs = [tensor.double().requires_grad_() for tensor in inputs]
        output = sparse_conv3d(*float64_inputs, build_kernel_map(coords))
        grad_output = torch.randn_like(output)
        expected = [output, *torch.autograd.grad(output, float64_inputs, grad_output)]
    inputs = [tensor.to(device).requires_grad_() for tensor in inputs]
    kernel_map, grad_output = build_kernel_map(coords.to(device)), grad_output.to(device, dtype)
    with forbid_synchronization(device):
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            output = sparse_conv3d(*inputs, kernel_map)
        actual = [output, *torch.autograd.grad(output, inputs, grad_output)]
    assert output.dtype == dtype
    return list(map(compute_relative_error, actual, expected))


@pytest.mark.parametrize(
    ("grid_size", "c_in", "c_out", "kernel_size", "stride", "dtype"),
    [
        (0, 16, 16, 1, 1, torch.float32),
        (4, 3, 16, 3, 2, torch.float32),
        (3, 128, 16, 3, 1, torch.float32),
        (6, 35, 70, 1, 2, torch.float16),
        (4, 16, 16, 2, 1, torch.float32),
        (7, 16, 16, 1, 1, torch.float32),
        (28, 3, 64, 3, 2, torch.bfloat16),
        (28, 32, 32, 3, 1, torch.bfloat16),
        (26, 64, 128, 3, 2, torch.bfloat16),
        (26, 64, 128, 3, 1, torch.float32),
        (7, 256, 512, 3, 1, torch.bfloat16),
    ],
)
def test_convolution_and_gradients_match_reference(
    device, grid_size, c_in, c_out, kernel_size, stride, dtype, monkeypatch
):
    if device == "cpu" and (dtype == torch.bfloat16 or grid_size > 24):
        pytest.skip("the interpreter is slow and does not support bfloat16")
    monkeypatch.setattr("egoground.ops.triton.implicit_gemm.MIN_ROWS_PER_SPLIT", 32)
    tolerance = {torch.float32: 5e-6, torch.float16: 1e-3, torch.bfloat16: 6e-3}[dtype]
    errors = compute_convolution_errors(device, grid_size, c_in, c_out, kernel_size, stride, dtype)
    assert all(error < tolerance for error in errors), errors


def test_convolution_respects_the_tf32_setting(device, monkeypatch):
    if device == "cpu":
        pytest.skip("the interpreter does not support TF32")
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    errors = compute_convolution_errors(device, 12, 64, 64, 3, 1, torch.float32)
    assert all(2e-5 < error < 2e-3 for error in errors), errors


@pytest.mark.parametrize("key_count", [0, 1, 1000, 500_000])
def test_hash_table_matches_reference(device, key_count):
    if device == "cpu" and key_count > 1000:
        pytest.skip("the interpreter is slow")
    torch.manual_seed(key_count)
    values = torch.randint(-key_count // 3 - 1, key_count // 3 + 1, (2, key_count + 9))
    keys, queries = values * (2**32 + 2**16)
    keys = keys[:key_count].clone()
    indices = find_keys(keys.to(device), queries.clone().to(device))
    assert_close(indices.cpu(), find_keys_by_sorting(keys, queries))
    with force_reference_ops():
        expected = group_keys(keys)
    assert_close(group_keys(keys.to(device)), expected, check_device=False)


@pytest.mark.parametrize(("point_count", "center_count"), [(0, 3), (5, 0), (5, 3), (2100, 17)])
def test_point_searches_match_reference(device, point_count, center_count):
    torch.manual_seed(point_count)
    points, centers = torch.rand(point_count, 3), torch.rand(center_count, 3)
    lattice, sample_count = (points * 12).floor(), min(point_count, 20)  # many tied distances
    device_inputs, device_lattice = (points.to(device), centers.to(device)), lattice.to(device)
    with forbid_synchronization(device):
        ball_indices = point_ops.ball_query(*device_inputs, 0.1, 9)
        knn_indices = point_ops.knn_query(*device_inputs, 9)
        fps_indices = point_ops.sample_farthest_points(device_lattice, sample_count)
    assert_close(ball_indices.cpu(), point_ops.ball_query_torch(points, centers, 0.1, 9))
    assert_close(knn_indices.cpu(), point_ops.knn_query_torch(points, centers, 9))
    assert_close(fps_indices.cpu(), point_ops.sample_farthest_points_torch(lattice, sample_count))


@pytest.mark.parametrize("case", ["random", "coplanar", "thin", "invalid"])
def test_box_iou_matches_cpu_implementation(device, case):
    rng, shape = np.random.default_rng(0), (2, 1 if device == "cpu" else 200, 3)
    center, size = rng.normal(0, 0.3, shape), rng.uniform(0.5, 1.5, shape)
    a, b = np.concatenate([center, size, rng.uniform(-3, 3, shape)], axis=-1)
    if case == "coplanar":
        a[:, :6], a[:, 6:] = (2 * a[:, :6]).round() / 2, a[:, 6:].round() * np.pi / 4
    if case == "thin":
        a[:, 5] = 1e-4
    if case == "invalid":
        a, b = np.vstack([a[:1], a]), np.vstack([b[:1], b])
        a[0, 4], b[0, 7] = -1, np.nan
    b = a if case in ("coplanar", "thin") else b
    tensors = [torch.tensor(boxes, device=device) for boxes in (a, b)]
    with forbid_synchronization(device):
        ious = box_iou(*tensors)
    assert box_iou(a, b).any()
    np.testing.assert_allclose(ious.cpu(), box_iou(a, b), atol=1e-9)
    assert box_iou(tensors[0][:0].float(), b).shape == (0, len(b))
