"""Sparse convolution as an implicit GEMM, whose left operand is gathered as it is loaded.

No reduction uses atomics, so results are deterministic.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from jaxtyping import Float, Int
from torch import Tensor

from egoground.utils.devices import launch_kernel

TARGET_PROGRAM_COUNT = 256
"""Approximate program count that saturates a GPU. Smaller launches split their reduction."""
MIN_ROWS_PER_SPLIT = 2048


class TileConfig(NamedTuple):
    row_count: int
    c_in: int
    c_out: int
    num_warps: int = 4
    num_stages: int = 3


def select_output_tile(c_in: int, c_out: int, dtype: torch.dtype) -> TileConfig:
    """Select one of only two tile shapes, because each shape is compiled on first use."""
    use_wide_tile = c_in % 64 == 0 and dtype != torch.float32
    return TileConfig(64, 64 if use_wide_tile else 32, 64)


def select_gradient_tile(c_in: int, c_out: int, dtype: torch.dtype) -> TileConfig:
    return TileConfig(32 if dtype == torch.float32 else 64, 64, 64)


def get_input_precision(dtype: torch.dtype) -> str:
    """Return "tf32x3", which has float32 accuracy, for float32 with TF32 disabled; else "tf32"."""
    needs_float32 = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    return "tf32x3" if needs_float32 else "tf32"


def compute_output(
    features: Float[Tensor, "inputs c_in"],
    kernel: Float[Tensor, "offsets c_in c_out"],
    input_indices: Int[Tensor, "offsets outputs"],
    reverse_offsets: bool = False,
) -> Float[Tensor, "outputs c_out"]:
    """Sum `features[input_indices[k]] @ kernel[k]` over the offsets k, skipping indices of -1.

    With `reverse_offsets`, `kernel` is flipped along its first axis.
    """
    (offset_count, c_in, c_out), output_count = kernel.shape, input_indices.shape[1]
    tile = select_output_tile(c_in, c_out, features.dtype)
    tile_count = -(-output_count // tile.row_count) * -(-c_out // tile.c_out)
    split_k = 1
    if c_in * features.itemsize >= 512:  # for a shorter reduction, summing the splits costs more
        while offset_count % (3 * split_k) == 0 and 2 * tile_count * split_k < TARGET_PROGRAM_COUNT:
            split_k *= 3
    shape = (output_count, c_out)
    output = features.new_empty((split_k, *shape) if split_k > 1 else shape)
    launch_kernel(
        _output_kernel, (tile_count, split_k), features, kernel, input_indices, output,
        output_count, offset_count // split_k, offset_count - 1 if reverse_offsets else 0,
        c_in, c_out, *kernel.stride()[1:],
        tile.row_count, tile.c_in, tile.c_out, get_input_precision(features.dtype),
        num_warps=tile.num_warps, num_stages=tile.num_stages,
    )  # fmt: skip
    return output.sum(dim=0, dtype=output.dtype) if split_k > 1 else output


def compute_kernel_gradient(
    features: Float[Tensor, "inputs c_in"],
    grad_output: Float[Tensor, "outputs c_out"],
    input_indices: Int[Tensor, "offsets outputs"],
) -> Float[Tensor, "offsets c_in c_out"]:
    """Compute `features[input_indices[k]].T @ grad_output` for each offset k, in float32."""
    offset_count, output_count = input_indices.shape
    c_in, c_out = features.shape[1], grad_output.shape[1]
    tile = select_gradient_tile(c_in, c_out, features.dtype)
    tile_count = -(-c_in // tile.c_in) * -(-c_out // tile.c_out)
    max_split_k = 4 * TARGET_PROGRAM_COUNT // (offset_count * tile_count)
    split_k = max(1, min(max_split_k, output_count // MIN_ROWS_PER_SPLIT))
    shape = (split_k, offset_count, c_in, c_out) if split_k > 1 else (offset_count, c_in, c_out)
    grad_kernel = features.new_empty(shape, dtype=torch.float32)
    launch_kernel(
        _gradient_kernel, (tile_count, offset_count, split_k),
        features, grad_output, input_indices, grad_kernel,
        output_count, -(-output_count // (split_k * tile.row_count)), c_in, c_out,
        tile.row_count, tile.c_in, tile.c_out, get_input_precision(features.dtype),
        num_warps=tile.num_warps, num_stages=tile.num_stages,
    )  # fmt: skip
    return grad_kernel.sum(dim=0) if split_k > 1 else grad_kernel


@triton.jit(do_not_specialize=["output_count", "offsets_per_split", "first_weight_index"])
def _output_kernel(
    features, kernel, input_indices, output, output_count, offsets_per_split, first_weight_index,
    c_in, c_out, in_stride, out_stride,
    BLOCK_ROWS: tl.constexpr, BLOCK_IN: tl.constexpr, BLOCK_OUT: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    out_blocks, split = tl.cdiv(c_out, BLOCK_OUT), tl.program_id(1)
    target = tl.program_id(0) // out_blocks * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    out_channel = tl.program_id(0) % out_blocks * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    in_blocks = tl.cdiv(c_in, BLOCK_IN)
    accumulator = tl.zeros([BLOCK_ROWS, BLOCK_OUT], tl.float32)
    for step in range(offsets_per_split * in_blocks):  # one loop, to pipeline loads across offsets
        offset = split * offsets_per_split + step // in_blocks
        in_channel = step % in_blocks * BLOCK_IN + tl.arange(0, BLOCK_IN)
        index_pointers = input_indices + offset.to(tl.int64) * output_count + target
        source = tl.load(index_pointers, target < output_count, -1)
        lhs_mask = (source >= 0)[:, None] & (in_channel < c_in)[None, :]
        lhs = tl.load(features + source[:, None] * c_in + in_channel[None, :], lhs_mask, 0.0)
        weight = kernel + tl.abs(first_weight_index - offset) * c_in * c_out
        rhs_pointers = weight + in_channel[:, None] * in_stride + out_channel[None, :] * out_stride
        rhs_mask = (in_channel < c_in)[:, None] & (out_channel < c_out)[None, :]
        rhs = tl.load(rhs_pointers, rhs_mask, 0.0)
        accumulator = tl.dot(lhs, rhs, accumulator, input_precision=PRECISION)
    row_pointers = output + (split.to(tl.int64) * output_count + target[:, None]) * c_out
    output_mask = (target < output_count)[:, None] & (out_channel < c_out)[None, :]
    tl.store(row_pointers + out_channel[None, :], accumulator, output_mask)


@triton.jit(do_not_specialize=["output_count", "steps_per_split"])
def _gradient_kernel(
    features, grad_output, input_indices, grad_kernel, output_count, steps_per_split, c_in, c_out,
    BLOCK_ROWS: tl.constexpr, BLOCK_IN: tl.constexpr, BLOCK_OUT: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    out_blocks = tl.cdiv(c_out, BLOCK_OUT)
    offset, split = tl.program_id(1).to(tl.int64), tl.program_id(2)
    in_channel = tl.program_id(0) // out_blocks * BLOCK_IN + tl.arange(0, BLOCK_IN)
    out_channel = tl.program_id(0) % out_blocks * BLOCK_OUT + tl.arange(0, BLOCK_OUT)
    accumulator = tl.zeros([BLOCK_IN, BLOCK_OUT], tl.float32)
    for step in range(steps_per_split):
        target = (split * steps_per_split + step) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
        source = tl.load(input_indices + offset * output_count + target, target < output_count, -1)
        lhs_mask = (source >= 0)[:, None] & (in_channel < c_in)[None, :]
        lhs = tl.load(features + source[:, None] * c_in + in_channel[None, :], lhs_mask, 0.0)
        rhs_pointers = grad_output + target.to(tl.int64)[:, None] * c_out + out_channel[None, :]
        rhs_mask = (target < output_count)[:, None] & (out_channel < c_out)[None, :]
        rhs = tl.load(rhs_pointers, rhs_mask, 0.0)
        accumulator = tl.dot(tl.trans(lhs), rhs, accumulator, input_precision=PRECISION)
    weight_index = split * tl.num_programs(1) + offset
    row_pointers = grad_kernel + (weight_index * c_in + in_channel[:, None]) * c_out
    output_mask = (in_channel < c_in)[:, None] & (out_channel < c_out)[None, :]
    tl.store(row_pointers + out_channel[None, :], accumulator, output_mask)
