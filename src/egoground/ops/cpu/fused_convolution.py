"""Sparse float32 convolution for x86 CPUs, with gather, matmul and scatter fused in one pass.

BLAS needs contiguous operands, and the gather and scatter copies cost half as much as the matmul.
The microkernel here takes the address of each row instead.
"""

import numpy as np
import torch
from jaxtyping import Float, Int
from numba import njit
from torch import Tensor

from egoground.ops.cpu.simd import LANES, TILE_ROWS, accumulate_tile, copy_lanes, prefetch_floats
from egoground.ops.cpu.threads import run_jobs

_L2_CACHE_FLOATS = 1 << 16
"""The size of a weight block that stays in one core's L2 cache."""
_OUTPUTS_PER_JOB = 2048
_PAIRS_PER_BLOCK = 128


def compute_output(
    features: Float[Tensor, "inputs c_in"],
    kernel: Float[Tensor, "offsets c_in c_out"],
    input_indices: Int[Tensor, "offsets outputs"],
    reverse_offsets: bool = False,
) -> Float[Tensor, "outputs c_out"]:
    """Sum `features[input_indices[k]] @ kernel[k]` over the offsets k, skipping indices of -1.

    With `reverse_offsets`, `kernel` is flipped along its first axis.
    """
    (_, c_in, c_out), output_count = kernel.shape, input_indices.shape[1]
    output = np.empty((output_count, _round_up_to_lanes(c_out)), np.float32)
    block_width = _round_up_to_lanes(min(c_out, max(1, _L2_CACHE_FLOATS // c_in)))
    column_blocks, thread_count = -(-c_out // block_width), torch.get_num_threads()
    job_count = -(-output_count // _OUTPUTS_PER_JOB) * column_blocks
    row_blocks = -(-(job_count + -job_count % thread_count) // column_blocks)
    is_transposed = not kernel.is_contiguous()
    weights = (kernel.mT if is_transposed else kernel).detach().contiguous().numpy()
    arrays = (features.detach().numpy(), weights, input_indices.numpy(), output)
    options = (is_transposed, reverse_offsets, block_width, row_blocks)
    run_jobs(_compute_output_block, row_blocks * column_blocks, *arrays, *options)
    return _remove_padding(output, c_out)


def compute_kernel_gradient(
    features: Float[Tensor, "inputs c_in"],
    grad_output: Float[Tensor, "outputs c_out"],
    input_indices: Int[Tensor, "offsets outputs"],
) -> Float[Tensor, "offsets c_in c_out"]:
    """Compute `features[input_indices[k]].T @ grad_output` for each offset k."""
    offset_count, c_in, c_out = len(input_indices), features.shape[1], grad_output.shape[1]
    grad_kernel = np.empty((offset_count, c_in, _round_up_to_lanes(c_out)), np.float32)
    arrays = (features.detach().numpy(), grad_output.detach().numpy(), input_indices.numpy())
    run_jobs(_compute_offset_gradient, offset_count, *arrays, grad_kernel)
    return _remove_padding(grad_kernel, c_out)


def _remove_padding(array: np.ndarray, channel_count: int) -> Tensor:
    """Slice `array` in NumPy: autograd would copy a tensor view before storing it as a gradient."""
    return torch.from_numpy(np.ascontiguousarray(array[..., :channel_count]))


def _round_up_to_lanes(count: int) -> int:
    return count + -count % LANES


@njit(cache=True, nogil=True)
def _collect_pairs(
    input_indices: np.ndarray, start: int, end: int, sources: np.ndarray, targets: np.ndarray
) -> int:
    """Write the valid pairs of outputs [start, end) to `sources` and `targets`, and count them."""
    pair_count = 0
    for target in range(start, end):
        sources[pair_count], targets[pair_count] = input_indices[target], target
        pair_count += input_indices[target] >= 0
    return pair_count


@njit(cache=True, nogil=True, inline="always")
def _pack_row(address: int, float_count: int, panels: np.ndarray, row_index: int) -> None:
    """Copy `float_count` floats at `address` to `panels[:, row_index]`, LANES floats per panel."""
    for panel in range(-(-float_count // LANES)):
        destination = panels.ctypes.data + 4 * LANES * (panel * panels.shape[1] + row_index)
        copy_lanes(address + 4 * LANES * panel, np.int64(destination), float_count - LANES * panel)


@njit(cache=True, nogil=True)
def _compute_output_block(
    job_index: int, features: np.ndarray, kernel: np.ndarray, input_indices: np.ndarray,
    output: np.ndarray, is_transposed: bool, reverse_offsets: bool, block_width: int,
    row_blocks: int,
) -> None:  # fmt: skip
    """Compute block `job_index` of `output`, in column-major block order."""
    offset_count, c_in = len(kernel), features.shape[1]
    c_out = kernel.shape[1 if is_transposed else 2]
    start = job_index % row_blocks * len(output) // row_blocks
    end = (job_index % row_blocks + 1) * len(output) // row_blocks
    first_column = job_index // row_blocks * block_width
    block_width = min(block_width, c_out - first_column)
    panels = np.zeros((-(-block_width // LANES), c_in + 1, LANES), np.float32)
    dummy_output = np.zeros(len(panels) * LANES, np.float32)  # for the padding of the last tile
    sources, targets = np.empty(end - start, np.int64), np.empty(end - start, np.int64)
    lhs_addresses, out_addresses = np.empty(TILE_ROWS, np.int64), np.empty(TILE_ROWS, np.int64)
    features_address = np.int64(features.ctypes.data)
    output_address = np.int64(output.ctypes.data) + 4 * first_column
    output[start:end, first_column : first_column + len(dummy_output)] = 0
    for offset in range(offset_count):
        pair_count = _collect_pairs(input_indices[offset], start, end, sources, targets)
        weight = kernel[offset_count - 1 - offset if reverse_offsets else offset]
        if pair_count and is_transposed:
            for column in range(block_width):
                for channel in range(c_in):
                    value = weight[first_column + column, channel]
                    panels[column // LANES, channel, column % LANES] = value
        elif pair_count:
            for channel in range(c_in):
                address = np.int64(weight.ctypes.data) + 4 * (channel * c_out + first_column)
                prefetch_floats(address + 16 * c_out, block_width)
                _pack_row(address, block_width, panels, channel)
        for tile_start in range(0, pair_count, TILE_ROWS):
            for i in range(TILE_ROWS):
                pair = min(tile_start + i, pair_count - 1)
                prefetch_pair = min(tile_start + i + TILE_ROWS, pair_count - 1)
                lhs_addresses[i] = features_address + 4 * c_in * sources[pair]
                out_addresses[i] = output_address + 4 * output.shape[1] * targets[pair]
                if tile_start + i >= pair_count:
                    out_addresses[i] = dummy_output.ctypes.data
                prefetch_floats(features_address + 4 * c_in * sources[prefetch_pair], min(c_in, 64))
            accumulate_tile(lhs_addresses, 1, panels, c_in, out_addresses)


@njit(cache=True, nogil=True)
def _compute_offset_gradient(
    offset: int, features: np.ndarray, grad_output: np.ndarray, input_indices: np.ndarray,
    grad_kernel: np.ndarray,
) -> None:  # fmt: skip
    """Compute `grad_kernel[offset]`."""
    c_in, c_out, output_count = features.shape[1], grad_output.shape[1], input_indices.shape[1]
    padded_c_out = grad_kernel.shape[2]
    sources, targets = np.empty(output_count, np.int64), np.empty(output_count, np.int64)
    pair_count = _collect_pairs(input_indices[offset], 0, output_count, sources, targets)
    input_panels = np.zeros((-(-c_in // LANES), _PAIRS_PER_BLOCK + 1, LANES), np.float32)
    grad_panels = np.zeros((padded_c_out // LANES, _PAIRS_PER_BLOCK + 1, LANES), np.float32)
    dummy_output = np.zeros(padded_c_out, np.float32)
    lhs_addresses, out_addresses = np.empty(TILE_ROWS, np.int64), np.empty(TILE_ROWS, np.int64)
    features_address = np.int64(features.ctypes.data)
    grad_address = np.int64(grad_output.ctypes.data)
    output_address = np.int64(grad_kernel.ctypes.data)
    grad_kernel[offset] = 0
    for start in range(0, pair_count, _PAIRS_PER_BLOCK):
        block_size = min(_PAIRS_PER_BLOCK, pair_count - start)
        for pair in range(start, start + block_size):
            prefetch_pair = min(pair + 4, pair_count - 1)
            prefetch_floats(features_address + 4 * c_in * sources[prefetch_pair], min(c_in, 64))
            prefetch_floats(grad_address + 4 * c_out * targets[prefetch_pair], min(c_out, 64))
            _pack_row(features_address + 4 * c_in * sources[pair], c_in, input_panels, pair - start)
            _pack_row(grad_address + 4 * c_out * targets[pair], c_out, grad_panels, pair - start)
        for tile_start in range(0, c_in, TILE_ROWS):
            for i in range(TILE_ROWS):
                channel = min(tile_start + i, c_in - 1)
                flat_index = channel // LANES * input_panels.shape[1] * LANES + channel % LANES
                lhs_addresses[i] = np.int64(input_panels.ctypes.data) + 4 * flat_index
                out_addresses[i] = output_address + 4 * padded_c_out * (offset * c_in + channel)
                if tile_start + i >= c_in:
                    out_addresses[i] = dummy_output.ctypes.data
            accumulate_tile(lhs_addresses, LANES, grad_panels, block_size, out_addresses)
