"""Layers on sparse tensors. Kernels have MinkowskiEngine's layout: (offsets, in, out)."""

from typing import Literal

import numba
import numpy as np
import torch
from torch import nn

from egoground.ops.convolution import sparse_conv3d
from egoground.ops.voxels import SparseTensor, Voxels

_EPS = 1e-8


def _make_uniform_kernel(shape: tuple[int, int, int], fan: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-(fan**-0.5), fan**-0.5))


class SparseConv(nn.Module):
    """Sparse 3D convolution without bias.

    With `kernel_size=1` and `stride=2` it does not pool: each output reads only the input voxel at
    the same coordinate, if there is one.
    """

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int = 3, stride: Literal[1, 2] = 1
    ) -> None:
        super().__init__()
        if stride not in (1, 2):
            raise ValueError(f"stride must be 1 or 2, got {stride}.")
        self.kernel_size, self.stride = kernel_size, stride
        shape = (kernel_size**3, in_channels, out_channels)
        self.kernel = _make_uniform_kernel(shape, fan=kernel_size**3 * in_channels)

    def forward(self, x: SparseTensor, output_voxels: Voxels | None = None) -> SparseTensor:
        """Evaluate the convolution at `output_voxels`; by default at all voxels of the output."""
        if output_voxels is None:
            output_voxels = x.voxels.downsampled[0] if self.stride == 2 else x.voxels
        kernel_map = x.voxels.get_kernel_map(output_voxels, self.kernel_size)
        return SparseTensor(output_voxels, sparse_conv3d(x.features, self.kernel, kernel_map))


class GenerativeConv(nn.Module):
    """Transposed convolution with kernel size and stride 2 that creates all eight child voxels."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.kernel = _make_uniform_kernel((8, in_channels, out_channels), fan=8 * out_channels)

    def forward(self, x: SparseTensor) -> SparseTensor:
        child_features = torch.bmm(x.features.expand(8, -1, -1), self.kernel).transpose(0, 1)
        return SparseTensor(x.voxels.children, child_features.flatten(0, 1))


class InstanceNorm(nn.Module):
    """Instance normalization over the voxels of each sample, with no running statistics."""

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(num_features))
        self.bias = nn.Parameter(torch.zeros(num_features))

    def forward(self, x: SparseTensor) -> SparseTensor:
        if x.voxels.batch_size > 1 and not x.features.is_cpu:
            return self.forward_padded(x)
        outputs = [
            nn.functional.batch_norm(sample, None, None, self.weight, self.bias, True, eps=_EPS)
            if len(sample) > 1
            else self.bias.expand_as(sample).clone()
            for sample in x.features.to(self.weight.dtype).split(x.voxels.voxel_counts)
        ]
        return x.replace_features(torch.cat(outputs) if len(outputs) > 1 else outputs[0])

    def forward_padded(self, x: SparseTensor) -> SparseTensor:
        """Normalize a zero-padded batch: more arithmetic, but a constant kernel launch count."""
        features, device = x.features.to(self.weight.dtype), x.features.device
        batch_offsets, batch_indices = x.voxels.batch_offsets, x.voxels.coords[:, 0]
        batch_size, max_count = x.voxels.batch_size, max(x.voxels.voxel_counts)
        indices = torch.arange(len(features), device=device) + batch_indices * max_count
        indices = indices - batch_offsets[batch_indices]
        padded = features.new_zeros(batch_size * max_count, features.shape[1])
        padded = padded.index_copy_(0, indices, features).unflatten(0, (batch_size, max_count))
        counts = batch_offsets.diff()[:, None, None]
        valid_mask = torch.arange(max_count, device=device)[:, None] < counts
        counts = counts.clamp(min=1)
        centered = (padded - padded.sum(dim=1, keepdim=True) / counts) * valid_mask
        variance = (centered * centered).sum(dim=1, keepdim=True) / counts
        output = torch.addcmul(self.bias, centered, self.weight * (variance + _EPS).rsqrt())
        return x.replace_features(output.flatten(0, 1).index_select(0, indices))


class BatchNorm(nn.BatchNorm1d):
    """Batch normalization over all voxels of the batch."""

    momentum: float

    def forward(self, x: SparseTensor) -> SparseTensor:  # type: ignore[override]
        use_batch_stats = self.training and len(x.voxels) > 1  # variance needs two voxels
        # Calling the operator directly skips the num_batches_tracked update and cuDNN's setup.
        state = (self.weight, self.bias, self.running_mean, self.running_var)
        return x.replace_features(
            torch.batch_norm(x.features, *state, use_batch_stats, self.momentum, self.eps, False)
        )


def max_pool(x: SparseTensor) -> SparseTensor:
    """Apply max pooling with kernel size and stride 2 over the occupied voxels of `x`."""
    voxels, parent_indices = x.voxels.downsampled
    if x.features.is_cpu and x.features.dtype == torch.float32 and x.features.requires_grad:
        # The backward of `gather` takes one pass over the features; that of "amax" takes six.
        features = x.features.detach().contiguous().numpy()
        indices = _segment_argmax(features, parent_indices.numpy(), len(voxels))
        return SparseTensor(voxels, x.features.gather(0, torch.from_numpy(indices)))
    output = x.features.new_full((len(voxels), x.features.shape[1]), -torch.inf)
    scatter_indices = parent_indices[:, None].expand_as(x.features)
    return SparseTensor(voxels, output.scatter_reduce_(0, scatter_indices, x.features, "amax"))


@numba.njit(cache=True, nogil=True)
def _segment_argmax(features: np.ndarray, segments: np.ndarray, segment_count: int) -> np.ndarray:
    """Return the index of the maximum for each segment and channel. NaN counts as the maximum."""
    maxima = np.full((segment_count, features.shape[1]), -np.inf, np.float32)
    indices = np.empty(maxima.shape, np.int64)
    for index in range(len(features)):
        values, segment = features[index], segments[index]
        max_values, max_indices = maxima[segment], indices[segment]
        for channel in range(len(values)):
            is_max = (values[channel] >= max_values[channel]) | np.isnan(values[channel])
            max_values[channel] = values[channel] if is_max else max_values[channel]
            max_indices[channel] = index if is_max else max_indices[channel]
    return indices
