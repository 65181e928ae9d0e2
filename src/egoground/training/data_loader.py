"""Prefetching in `DataLoader` worker processes."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from egoground.errors import InputError

KeyT = TypeVar("KeyT")
ItemT = TypeVar("ItemT")


def prefetch_items(
    load_item: Callable[[KeyT], ItemT], keys: Iterable[KeyT], worker_count: int
) -> Iterator[ItemT]:
    """Yield `load_item(key)` in order, from `worker_count` workers, or from this process if 0."""
    if not worker_count:
        yield from map(load_item, keys)
        return
    data_loader = DataLoader(
        _PicklingDataset(load_item),
        batch_size=None,
        sampler=keys,
        num_workers=worker_count,
        generator=torch.Generator(),  # otherwise it advances the global RNG, which dropout uses
    )
    for pickled_item in data_loader:
        item = pickle.loads(pickled_item)
        if isinstance(item, InputError | OSError):
            raise item
        yield item


@dataclass(frozen=True)
class _PicklingDataset(Dataset[bytes]):
    """Returns items as bytes: receiving a shared-memory tensor blocks on its busy worker."""

    load_item: Callable[[Any], Any]

    def __getitem__(self, key: Any) -> bytes:
        try:
            return pickle.dumps(self.load_item(key))
        except (InputError, OSError) as error:  # DataLoader would add a traceback to the message
            return pickle.dumps(error)
