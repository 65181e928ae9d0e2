"""A read-only list of pickled records in one shared-memory buffer.

A list of Python objects is copied into every worker: entirely if workers are spawned, and page by
page if they are forked, because reading an object writes its reference count.
"""

import pickle
import tempfile
from collections.abc import Iterable, Sequence
from multiprocessing.sharedctypes import RawArray
from typing import Any, TypeVar

import numpy as np

RecordT = TypeVar("RecordT")


class SharedMemoryList(Sequence[RecordT]):
    """Unpickles a record on each access. It can be passed to a worker only at process start."""

    def __init__(self, records: Iterable[RecordT]) -> None:
        # The total size is known only at the end, and growing a buffer would double peak memory.
        with tempfile.TemporaryFile() as file:
            sizes = (file.write(pickle.dumps(record)) for record in records)
            offsets = np.r_[0, np.fromiter(sizes, np.int64).cumsum()]
            self._buffer, self._offsets = RawArray("B", file.tell()), RawArray("q", len(offsets))
            file.seek(0)
            file.readinto(self._buffer)
        np.frombuffer(self._offsets, np.int64)[:] = offsets

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, key: Any) -> Any:
        index = range(len(self))[key]
        if isinstance(index, range):
            return list(map(self.__getitem__, index))
        return pickle.loads(self.buffer[self._offsets[index] : self._offsets[index + 1]])

    @property
    def buffer(self) -> memoryview:
        return memoryview(self._buffer).cast("B")
