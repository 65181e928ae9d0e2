"""Lookup of int64 keys: a hash table on the CPU and with Triton, binary search elsewhere."""

from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from egoground.ops.cpu.threads import run_jobs
from egoground.utils.devices import uses_triton

_QUERIES_PER_JOB = 4096


class HashTable:
    """An immutable map from each of `keys` to the index of its first occurrence."""

    def __init__(self, keys: Int[Tensor, "n"]) -> None:
        self.keys, self.is_triton = keys.contiguous(), uses_triton(keys)
        if self.is_triton:
            from egoground.ops.triton import hashing

            self.slots = hashing.build_table(self.keys)
        elif keys.is_cpu:
            self.slots = torch.from_numpy(_build_table(self.keys.numpy()))

    def find_indices(self, queries: Int[Tensor, "m"]) -> Int[Tensor, "m"]:
        """Return the first index in `keys` of each of `queries`, or -1 if it is absent."""
        return self.find_with_offsets(queries, get_constant_tensor((0,), queries.device))[0]

    def find_with_offsets(
        self, queries: Int[Tensor, "m"], offsets: Int[Tensor, "s"]
    ) -> Int[Tensor, "s m"]:
        """Return `find_indices(queries + offset)` for each of `offsets`."""
        queries = queries.contiguous()
        if self.is_triton:
            from egoground.ops.triton import hashing

            return hashing.query_table(self.slots, self.keys, queries, offsets)
        if not queries.is_cpu:
            return find_keys_by_sorting(self.keys, queries + offsets[:, None])
        arrays = (tensor.numpy() for tensor in (self.slots, self.keys, queries, offsets))
        indices = np.empty((len(offsets), len(queries)), np.int64)
        run_jobs(_query_table, -(-len(queries) // _QUERIES_PER_JOB), *arrays, indices)
        return torch.from_numpy(indices)


@cache
def get_constant_tensor(values: tuple[Any, ...], device: torch.device) -> Tensor:
    """Return a cached, read-only tensor of `values`. Each host-to-GPU copy would synchronize."""
    with torch.inference_mode(False):
        return torch.tensor(values, device=device)


def find_keys(keys: Int[Tensor, "n"], queries: Int[Tensor, "*m"]) -> Int[Tensor, "*m"]:
    """Return the first index in `keys` of each of `queries`, or -1 if it is absent."""
    return HashTable(keys).find_indices(queries.flatten()).view(queries.shape)


def group_keys(keys: Int[Tensor, "n"]) -> tuple[Int[Tensor, "groups"], Int[Tensor, "n"]]:
    """Return the first index of each unique key, ascending, and the group index of each key."""
    first_indices = find_keys(keys, keys)
    is_first = first_indices == torch.arange(len(keys), device=keys.device)
    return is_first.nonzero()[:, 0], (is_first.cumsum(0) - 1)[first_indices]


def find_keys_by_sorting(keys: Int[Tensor, "n"], queries: Int[Tensor, "*m"]) -> Int[Tensor, "*m"]:
    """Reference implementation of `find_keys`, by binary search."""
    if not len(keys):
        return torch.full_like(queries, -1)
    sorted_keys, order = keys.sort(stable=True)
    positions = torch.searchsorted(sorted_keys, queries.contiguous()).clamp(max=len(keys) - 1)
    return torch.where(sorted_keys[positions] == queries, order[positions], -1)


@numba.njit(cache=True, nogil=True)
def _build_table(keys: np.ndarray) -> np.ndarray:
    # Most lookups miss, and at a load factor below 1/8 a miss usually takes one probe.
    bit_count = int(np.log2(len(keys) + 1)) + 4
    slots = np.full(1 << bit_count, -1, np.int32)
    for index in range(len(keys)):
        slot = _find_slot(slots, bit_count, keys, keys[index])
        if slots[slot] < 0:
            slots[slot] = index
    return slots


@numba.njit(cache=True, nogil=True)
def _query_table(
    job_index: int,
    slots: np.ndarray,
    keys: np.ndarray,
    queries: np.ndarray,
    offsets: np.ndarray,
    indices: np.ndarray,
) -> None:
    bit_count, start = int(np.log2(len(slots)) + 0.5), job_index * _QUERIES_PER_JOB
    for j in range(len(offsets)):
        for i in range(start, min(start + _QUERIES_PER_JOB, len(queries))):
            indices[j, i] = slots[_find_slot(slots, bit_count, keys, queries[i] + offsets[j])]


@numba.njit(cache=True, inline="always")
def _find_slot(slots: np.ndarray, bit_count: int, keys: np.ndarray, key: int) -> np.int64:
    """Return the slot that holds `key`, or the first empty slot of its linear probe sequence."""
    key_hash = np.uint64(key) * np.uint64(0x9E3779B97F4A7C15)
    key_hash = (key_hash ^ (key_hash >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    slot = np.int64(key_hash >> np.uint64(64 - bit_count))
    while slots[slot] >= 0 and keys[slots[slot]] != key:
        slot = (slot + 1) & (len(slots) - 1)
    return slot
