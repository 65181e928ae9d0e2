"""Sparse 3D convolution: gather, matrix multiplication and scatter-add for each kernel offset."""

from typing import Any

import numba
import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from egoground.ops.cpu import fused_convolution, simd, threads
from egoground.ops.voxels import KernelMap, gather_or_zero
from egoground.utils import devices

IM2COL_MAX_MACS = 20_000_000
"""Below this multiply-add count, one zero-padded matmul is faster than a loop over the offsets."""
_HAS_FUSED_CPU_KERNEL = simd.HAS_AVX2 and threads.HAS_OPENMP


def sparse_conv3d(
    features: Float[Tensor, "inputs c_in"],
    kernel: Float[Tensor, "offsets c_in c_out"],
    kernel_map: KernelMap,
) -> Float[Tensor, "outputs c_out"]:
    """Convolve `features` with `kernel` over `kernel_map`, with the fastest available backend."""
    device_type = features.device.type
    is_autocast = torch.is_autocast_enabled(device_type)
    dtype = torch.get_autocast_dtype(device_type) if is_autocast else features.dtype
    if devices.uses_triton(features) and dtype != torch.float64:
        from egoground.ops.triton import implicit_gemm

        return _FusedConvFunction.apply(features.to(dtype), kernel, kernel_map, implicit_gemm)
    if kernel.numel() * kernel_map.input_indices.shape[1] < IM2COL_MAX_MACS:
        windows = gather_or_zero(features, kernel_map.input_indices.T)
        return windows.flatten(1) @ kernel.flatten(0, 1)
    use_fused_kernel = _HAS_FUSED_CPU_KERNEL and not devices.FORCE_REFERENCE_OPS
    if use_fused_kernel and features.is_cpu and dtype != torch.float64:
        # float32 even under autocast: gathering in half precision takes twice as long.
        output = _FusedConvFunction.apply(features.float(), kernel, kernel_map, fused_convolution)
        return output.to(dtype)
    return _ReferenceConvFunction.apply(features.to(dtype), kernel.to(dtype), kernel_map)


class _FusedConvFunction(torch.autograd.Function):
    """Convolution by `backend`, which is the module `implicit_gemm` or `fused_convolution`.

    The kernel gradient is accumulated in float32.
    """

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, kernel: Tensor, kernel_map: KernelMap, backend: Any
    ) -> Tensor:
        expected_shape = (kernel_map.input_count, kernel.shape[1])
        if features.shape != expected_shape:
            raise ValueError(
                f"features must have shape {expected_shape} to match kernel_map and kernel, "
                f"got {tuple(features.shape)}."
            )
        features, kernel = features.contiguous(), kernel.to(features.dtype).contiguous()
        ctx.save_for_backward(features, kernel)
        ctx.kernel_map, ctx.backend = kernel_map, backend
        return backend.compute_output(features, kernel, kernel_map.input_indices)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        (features, kernel), kernel_map, backend = ctx.saved_tensors, ctx.kernel_map, ctx.backend
        grad_output = grad_output.contiguous()
        grad_features = grad_kernel = None
        if ctx.needs_input_grad[0]:
            is_symmetric = kernel_map.is_symmetric
            indices = kernel_map.input_indices if is_symmetric else kernel_map.output_indices
            grad_features = backend.compute_output(grad_output, kernel.mT, indices, is_symmetric)
        if ctx.needs_input_grad[1]:
            indices = kernel_map.input_indices
            grad_kernel = backend.compute_kernel_gradient(features, grad_output, indices)
        return grad_features, grad_kernel, None, None


class _ReferenceConvFunction(torch.autograd.Function):
    """Convolution in PyTorch operations, with the gather recomputed in the backward pass.

    Autograd would save the gathered features of every offset, which takes 10 times the memory.
    """

    @staticmethod
    def forward(ctx: Any, features: Tensor, kernel: Tensor, kernel_map: KernelMap) -> Tensor:
        ctx.save_for_backward(features, kernel)
        ctx.index_pairs = index_pairs = kernel_map.index_pairs
        output = features.new_zeros(kernel_map.input_indices.shape[1], kernel.shape[2])
        for weight, (in_indices, out_indices) in zip(kernel.detach(), index_pairs, strict=True):
            inputs = features.detach().index_select(0, in_indices)
            if len(out_indices) == len(output):
                output.addmm_(inputs, weight)
            else:
                _scatter_add(output, out_indices, inputs @ weight)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        features, kernel = ctx.saved_tensors
        grad_features = features.new_zeros(features.shape) if ctx.needs_input_grad[0] else None
        grad_kernel = kernel.new_empty(kernel.shape) if ctx.needs_input_grad[1] else None
        for offset, (in_indices, out_indices) in enumerate(ctx.index_pairs):
            grads = grad_output.index_select(0, out_indices)
            if grad_features is not None:
                _scatter_add(grad_features, in_indices, grads @ kernel[offset].T)
            if grad_kernel is not None:
                torch.mm(features.index_select(0, in_indices).T, grads, out=grad_kernel[offset])
        return grad_features, grad_kernel, None


def _scatter_add(output: Tensor, indices: Int[Tensor, "n"], values: Float[Tensor, "n c"]) -> None:
    if output.is_cpu and output.dtype == values.dtype == torch.float32:
        _scatter_add_cpu(output.numpy(), indices.numpy(), values.numpy())
    else:
        output.index_add_(0, indices, values.to(output.dtype))


@numba.njit(cache=True, nogil=True)
def _scatter_add_cpu(output: np.ndarray, indices: np.ndarray, values: np.ndarray) -> None:
    for i in range(len(indices)):
        destination, source = output[indices[i]], values[i]
        for channel in range(len(source)):
            destination[channel] += source[channel]
