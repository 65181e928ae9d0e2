"""Sparse voxel coordinates, kernel maps between them, and sparse tensors.

Voxels are grouped by sample, and within a sample they keep the order of first occurrence. Ties are
broken by index, so sorting by coordinate would bias every tie toward one side of the room.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import pairwise, product

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from egoground.errors import InputError
from egoground.ops.hash_table import HashTable, get_constant_tensor, group_keys

MAX_COORDINATE = 30_000
"""A key has 16 bits per axis. The range beyond this value is reserved for strides and offsets."""


@cache
def get_kernel_offsets(
    kernel_size: int, device: torch.device, stride: int = 1
) -> Int[Tensor, "offsets 4"]:
    """Return offsets (0, x, y, z), x varying fastest: -1 to 1 for `kernel_size` 3, 0 to 1 for 2."""
    steps = [stride * step for step in range(-((kernel_size - 1) // 2), kernel_size // 2 + 1)]
    return get_constant_tensor(tuple((0, x, y, z) for z, y, x in product(steps, repeat=3)), device)


@cache
def _get_offset_keys(kernel_size: int, device: torch.device, stride: int) -> Int[Tensor, "offsets"]:
    return _pack_coords(get_kernel_offsets(kernel_size, device, stride))


def _pack_coords(coords: Int[Tensor, "*n 4"]) -> Int[Tensor, "*n"]:
    """Pack `coords` into int64 keys. The map is linear: key(a + b) = key(a) + key(b)."""
    return (coords * get_constant_tensor((1 << 48, 1 << 32, 1 << 16, 1), coords.device)).sum(dim=-1)


@dataclass(frozen=True, eq=False)
class KernelMap:
    """The input-output voxel correspondences of a convolution, for each kernel offset."""

    input_indices: Int[Tensor, "offsets outputs"]
    """The input voxel that each offset reads for each output voxel, or -1."""
    input_count: int
    is_symmetric: bool
    """Whether `output_indices` equals `input_indices` with the offsets reversed."""

    @cached_property
    def output_indices(self) -> Int[Tensor, "offsets inputs"]:
        """The output voxel that each offset writes for each input voxel, or -1."""
        offset_count, output_count = self.input_indices.shape
        inverse = self.input_indices.new_full((offset_count, 1 + self.input_count), -1)
        indices = torch.arange(output_count, device=inverse.device).expand(offset_count, -1)
        return inverse.scatter_(1, self.input_indices + 1, indices)[:, 1:].contiguous()

    @cached_property
    def index_pairs(self) -> list[tuple[Tensor, Tensor]]:
        """The (input indices, output indices) of each offset. Both are unique within an offset."""
        valid_mask = self.input_indices >= 0
        offsets, output_indices = valid_mask.nonzero().T.contiguous()
        counts = valid_mask.sum(dim=1).tolist()
        input_indices = self.input_indices[offsets, output_indices]
        return list(zip(input_indices.split(counts), output_indices.split(counts), strict=True))


@dataclass(frozen=True, eq=False)
class Voxels:
    """The unique voxel coordinates of a batch. Derived tables and kernel maps are cached."""

    coords: Int[Tensor, "n 4"]
    """(batch index, x, y, z). x, y and z are multiples of `stride`, which is a power of two."""
    stride: int
    batch_size: int
    _kernel_maps: dict[tuple["Voxels | None", int], KernelMap] = field(
        default_factory=dict, repr=False
    )

    def __len__(self) -> int:
        return self.coords.shape[0]

    @cached_property
    def keys(self) -> Int[Tensor, "n"]:
        return _pack_coords(self.coords)

    @cached_property
    def hash_table(self) -> HashTable:
        return HashTable(self.keys)

    @cached_property
    def batch_offsets(self) -> Int[Tensor, "batch+1"]:
        """The index of each sample's first voxel, followed by the total voxel count."""
        batch_indices = get_constant_tensor(tuple(range(self.batch_size + 1)), self.coords.device)
        return torch.searchsorted(self.coords[:, 0].contiguous(), batch_indices)

    @cached_property
    def voxel_counts(self) -> list[int]:
        """The number of voxels in each sample."""
        if self.batch_size == 1:
            return [len(self)]
        return [end - start for start, end in pairwise(self.batch_offsets.tolist())]

    @cached_property
    def downsampled(self) -> tuple["Voxels", Int[Tensor, "n"]]:
        """The parent voxels at twice the stride, and the index of each voxel's parent."""
        stride = 2 * self.stride
        bit_mask = get_constant_tensor((-1, -stride, -stride, -stride), self.coords.device)
        coords = self.coords & bit_mask
        first_indices, parent_indices = group_keys(_pack_coords(coords))
        return Voxels(coords[first_indices], stride, self.batch_size), parent_indices

    @cached_property
    def children(self) -> "Voxels":
        """The eight children of each voxel at half the stride, in kernel offset order."""
        if self.stride % 2:
            raise ValueError(f"stride must be even to subdivide voxels, got {self.stride}.")
        stride = self.stride // 2
        coords = self.coords[:, None] + get_kernel_offsets(2, self.coords.device, stride)
        return Voxels(coords.flatten(0, 1), stride, self.batch_size)

    def get_kernel_map(self, output_voxels: "Voxels", kernel_size: int) -> KernelMap:
        """Return the cached kernel map from these voxels to `output_voxels`."""
        is_submanifold = output_voxels is self
        # None in place of self avoids a reference cycle, which would delay freeing the memory.
        cache_key = (None if is_submanifold else output_voxels, kernel_size)
        if cache_key not in self._kernel_maps:
            offset_keys = _get_offset_keys(kernel_size, self.coords.device, self.stride)
            input_indices = self.hash_table.find_with_offsets(output_voxels.keys, offset_keys)
            is_symmetric = is_submanifold and kernel_size % 2 == 1
            self._kernel_maps[cache_key] = KernelMap(input_indices, len(self), is_symmetric)
        return self._kernel_maps[cache_key]

    def find_indices(self, queries: "Voxels") -> Int[Tensor, "m"]:
        """Return the index of each of `queries` among these voxels, or -1 if it is absent."""
        return self.hash_table.find_indices(queries.keys)

    def masked_select(self, mask: Bool[Tensor, "n"]) -> "Voxels":
        return Voxels(self.coords[mask], self.stride, self.batch_size)

    def compute_union(self, other: "Voxels") -> "Voxels":
        """Return the union with `other`. Within each sample, the voxels of `self` come first."""
        if other.stride != self.stride:
            raise ValueError(f"A union needs equal strides, got {self.stride} and {other.stride}.")
        coords = torch.cat([self.coords, other.coords[self.find_indices(other) < 0]])
        if self.batch_size > 1:
            coords = coords[coords[:, 0].argsort(stable=True)]
        return Voxels(coords, self.stride, self.batch_size)


@dataclass(frozen=True, eq=False)
class SparseTensor:
    """One feature vector for each of `voxels`. Addition takes the union of the voxels."""

    voxels: Voxels
    features: Float[Tensor, "n channels"]

    def replace_features(self, features: Float[Tensor, "n new_channels"]) -> "SparseTensor":
        return SparseTensor(self.voxels, features)

    def gather_at(self, voxels: Voxels) -> "SparseTensor":
        """Return the features at `voxels`, with zeros at unoccupied coordinates."""
        return SparseTensor(voxels, gather_or_zero(self.features, self.voxels.find_indices(voxels)))

    def __add__(self, other: "SparseTensor") -> "SparseTensor":
        if other.voxels is self.voxels:
            return self.replace_features(self.features + other.features)
        voxels = self.voxels.compute_union(other.voxels)
        return self.gather_at(voxels) + other.gather_at(voxels)

    def interpolate_features(self, queries: Float[Tensor, "m 4"]) -> Float[Tensor, "m channels"]:
        """Interpolate trilinearly at `queries` (batch index, x, y, z). Empty voxels count as 0."""
        stride = self.voxels.stride
        grid_positions = queries[:, 1:] / stride
        base_coords = torch.cat([queries[:, :1], grid_positions.floor() * stride], dim=1).long()
        offset_keys = _get_offset_keys(2, queries.device, stride)
        indices = self.voxels.hash_table.find_with_offsets(_pack_coords(base_coords), offset_keys).T
        is_upper = get_kernel_offsets(2, queries.device)[:, 1:] == 1
        fractions = (grid_positions - grid_positions.floor())[:, None]
        weights = torch.where(is_upper, fractions, 1 - fractions).prod(dim=-1, keepdim=True)
        return (weights * gather_or_zero(self.features, indices)).sum(dim=1)


def gather_or_zero(
    features: Float[Tensor, "n c"], indices: Int[Tensor, "*m"]
) -> Float[Tensor, "*m c"]:
    """Return `features[indices]`, with zeros where the index is -1."""
    output = F.pad(features, (0, 0, 1, 0)).index_select(0, indices.flatten() + 1)
    return output.view(*indices.shape, features.shape[1])


def voxelize(clouds: Sequence[Float[Tensor, "_ 3"]], voxel_m: float) -> SparseTensor:
    """Quantize `clouds` to voxels of edge length `voxel_m`, with one sample per cloud.

    The feature of a voxel is the position of its first point.
    """
    points = torch.cat(list(clouds))
    # Divide by a tensor: for a scalar, some devices multiply by the reciprocal, which moves points
    # on a voxel boundary to the adjacent voxel.
    grid_coords = (points.detach() / points.new_full((3,), voxel_m)).floor()
    if not (grid_coords.abs() <= MAX_COORDINATE).all():
        raise InputError(
            f"Some points are not finite or lie over {MAX_COORDINATE * voxel_m:.0f} m from the "
            "scene center. Check the poses, and that poses and depths are in meters."
        )
    point_counts = torch.tensor([len(cloud) for cloud in clouds], device=points.device)
    batch_indices = torch.repeat_interleave(point_counts, output_size=len(points))
    coords = torch.cat([batch_indices[:, None], grid_coords.long()], dim=1)
    first_indices, _ = group_keys(_pack_coords(coords))
    return SparseTensor(Voxels(coords[first_indices], 1, len(clouds)), points[first_indices])
