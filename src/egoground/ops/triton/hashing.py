"""An open-addressing hash table from int64 keys to their indices, with linear probing."""

import torch
import triton
import triton.language as tl
from jaxtyping import Int
from torch import Tensor

from egoground.utils.devices import launch_kernel

_EMPTY_SLOT = tl.constexpr(2**31 - 1)
_BLOCK_SIZE = tl.constexpr(128)


def build_table(keys: Int[Tensor, "n"]) -> Int[Tensor, "slots"]:
    key_count = keys.shape[0]
    capacity = 4 << key_count.bit_length()
    slots = torch.full((capacity,), _EMPTY_SLOT.value, dtype=torch.int32, device=keys.device)
    grid = (-(-key_count // _BLOCK_SIZE.value),)
    launch_kernel(_insert_kernel, grid, slots, keys, key_count, capacity - 1)
    return slots


def query_table(
    slots: Tensor, keys: Tensor, queries: Int[Tensor, "m"], offsets: Int[Tensor, "s"]
) -> Int[Tensor, "s m"]:
    """Return the first index in `keys` of each query plus each offset, or -1 if it is absent."""
    query_count, slot_mask = queries.shape[0], slots.shape[0] - 1
    output = queries.new_empty(offsets.shape[0], query_count)
    grid = (-(-query_count // _BLOCK_SIZE.value), offsets.shape[0])
    tensors = (slots, keys, queries, offsets, output)
    launch_kernel(_query_kernel, grid, *tensors, query_count, slot_mask)
    return output


@triton.jit
def _hash_key(key, slot_mask):
    key_hash = key * 0x2545F4914F6CDD1D
    key_hash = (key_hash ^ ((key_hash >> 32) & 0xFFFFFFFF)) * 0x2545F4914F6CDD1D
    return (key_hash >> 32).to(tl.int32) & slot_mask


@triton.jit(do_not_specialize=["key_count", "slot_mask"])
def _insert_kernel(slots, keys, key_count, slot_mask):
    """Insert `keys`. On a collision the lower index keeps the slot and the other probes on.

    A lookup therefore reaches the first occurrence of a duplicated key first.
    """
    index = tl.program_id(0) * _BLOCK_SIZE + tl.arange(0, _BLOCK_SIZE)
    is_probing = index < key_count
    slot = _hash_key(tl.load(keys + index, is_probing, 0), slot_mask)
    while tl.max(is_probing.to(tl.int32)) > 0:
        stored_index = tl.atomic_min(slots + slot, index, is_probing, sem="relaxed")
        is_probing &= stored_index != _EMPTY_SLOT
        stored_key = tl.load(keys + stored_index, is_probing, 0)
        is_probing &= stored_key != tl.load(keys + index, is_probing, 0)
        index = tl.maximum(index, stored_index)
        slot = (slot + 1) & slot_mask


@triton.jit(do_not_specialize=["query_count", "slot_mask"])
def _query_kernel(slots, keys, queries, offsets, output, query_count, slot_mask):
    query_index = tl.program_id(0) * _BLOCK_SIZE + tl.arange(0, _BLOCK_SIZE)
    offset_index = tl.program_id(1)
    is_probing = query_index < query_count
    key = tl.load(queries + query_index, is_probing, 0) + tl.load(offsets + offset_index)
    slot = _hash_key(key, slot_mask)
    result = tl.full([_BLOCK_SIZE], -1, tl.int32)
    while tl.max(is_probing.to(tl.int32)) > 0:
        stored_index = tl.load(slots + slot, is_probing, _EMPTY_SLOT)
        is_probing = stored_index != _EMPTY_SLOT
        is_match = is_probing & (tl.load(keys + stored_index, is_probing, 0) == key)
        result = tl.where(is_match, stored_index, result)
        is_probing &= ~is_match
        slot = (slot + 1) & slot_mask
    pointers = output + offset_index.to(tl.int64) * query_count + query_index
    tl.store(pointers, result, query_index < query_count)
