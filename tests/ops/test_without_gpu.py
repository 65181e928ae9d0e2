"""CPU-only checks of the Triton kernels: results in the interpreter, and compilation."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from egoground import box_iou
from egoground.ops import points as point_ops
from egoground.ops.convolution import sparse_conv3d
from egoground.ops.hash_table import find_keys
from egoground.ops.voxels import KernelMap
from egoground.utils import devices

triton = pytest.importorskip("triton")


def test_kernels_pass_in_the_interpreter():
    """Use a subprocess, because Triton reads TRITON_INTERPRET on import."""
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("test_kernels.py")]
    env = {**os.environ, "TRITON_INTERPRET": "1"}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout


@pytest.fixture
def compiled_kernels(monkeypatch):
    """Replace each launch by compilation for an H100, and collect the kernels by hash."""
    kernels, original_run = {}, triton.JITFunction.run
    h100_driver = SimpleNamespace(
        get_current_device=lambda: "sm_90",
        get_current_stream=lambda device: None,
        get_current_target=lambda: triton.backends.compiler.GPUTarget("cuda", 90, 32),
    )

    def compile_kernel(*args, warmup, **kwargs):
        kernel = original_run(*args, warmup=True, **kwargs)
        kernels[kernel.hash] = kernel

    monkeypatch.setattr(triton.runtime.driver, "_active", h100_driver)
    monkeypatch.setattr(triton.JITFunction, "run", compile_kernel)
    monkeypatch.setattr(devices, "TRITON_ENABLED", True)
    monkeypatch.setattr(devices, "_supports_triton", lambda device: True)
    return kernels


def test_kernels_compile_for_sm_90_once_for_all_input_sizes(compiled_kernels):
    for input_count in (2, 16, 4099):
        features = torch.ones(input_count, 64, dtype=torch.bfloat16, requires_grad=True)
        weight = torch.ones(27, 64, 64).requires_grad_()
        kernel_map = KernelMap(torch.zeros(27, input_count).long(), input_count, is_symmetric=True)
        sparse_conv3d(features, weight, kernel_map).sum().backward()
        points = torch.rand(input_count, 3)
        find_keys(torch.arange(input_count), torch.arange(input_count))
        point_ops.ball_query(points, points, 0.1, 4)
        point_ops.knn_query(points, points, 4)
        point_ops.sample_farthest_points(points, input_count)
        box_iou(torch.ones(input_count, 9), torch.ones(1, 9))
    assert len(compiled_kernels) == 10
    assert all(kernel.asm["cubin"] for kernel in compiled_kernels.values())
    assert sum("wgmma" in kernel.asm["ptx"] for kernel in compiled_kernels.values()) == 3
