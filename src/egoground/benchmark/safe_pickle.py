"""A restricted unpickler for builtins and NumPy arrays, which never calls a pickled global.

NumPy's constructors are replaced too, because they can be made to interpret bytes as pointers.
"""

import pickle
import pickletools
import re
from pathlib import Path
from typing import Any

import numpy as np

from egoground.errors import InputError

_MAX_CHECKED_BYTES = 2**21
"""Scanning the opcodes in Python is slower than unpickling, so larger files are not scanned."""


class _PickledDtype:
    def __init__(self, type_code: str, *_: object) -> None:
        self.type_code, self.byte_order = type_code, "="

    def __setstate__(self, state: tuple) -> None:
        self.byte_order = state[1]

    def decode_buffer(self, buffer: bytes | str) -> np.ndarray:
        dtype = self.byte_order + self.type_code
        if not re.fullmatch(r"[<>=|]([biuf]|U)\d+", dtype):
            raise ValueError(f"an array has dtype {dtype!r}, which is not numeric")
        return np.frombuffer(_convert_to_bytes(buffer), dtype)


class _PickledArray:
    """The pickled state of an array, which `np.asarray` decodes."""

    __slots__ = ("buffer", "dtype", "is_fortran", "shape")
    dtype: _PickledDtype

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: tuple) -> None:
        self.shape, self.dtype, self.is_fortran, self.buffer = state[-4:]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        values = self.dtype.decode_buffer(self.buffer)
        return np.array(values.reshape(self.shape, order="F" if self.is_fortran else "C"), dtype)


def _convert_to_bytes(buffer: bytes | str = b"", _encoding: str = "") -> bytes:
    """Return `buffer` as bytes. Pickle protocol 2 stores bytes as a Latin-1 string."""
    return buffer.encode("latin1") if isinstance(buffer, str) else bytes(memoryview(buffer))


def _make_array_from_buffer(
    buffer: bytes, dtype: _PickledDtype, shape: tuple, order: str
) -> _PickledArray:
    array = _PickledArray()
    array.__setstate__((shape, dtype, order == "F", buffer))
    return array


_SAFE_GLOBALS: dict[str, Any] = {
    "numpy.dtype": _PickledDtype,
    "numpy.ndarray": _PickledArray,
    "numpy.core.multiarray._reconstruct": _PickledArray,
    "numpy.core.multiarray.scalar": lambda dtype, buffer: dtype.decode_buffer(buffer).item(),
    "numpy.core.numeric._frombuffer": _make_array_from_buffer,
    "_codecs.encode": _convert_to_bytes,
    "builtins.bytes": _convert_to_bytes,
    "builtins.set": set,
    "collections.OrderedDict": dict,
}


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module_name = module.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        if (constructor := _SAFE_GLOBALS.get(f"{module_name}.{name}")) is None:
            raise pickle.UnpicklingError(f"it references {module}.{name}, which is not plain data")
        # A new wrapper per lookup prevents a pickle from setting attributes on `constructor`.
        return lambda *arguments: constructor(*arguments)


def _check_memo_indices(path: Path) -> None:
    """Reject a corrupt length or memo index, for which the unpickler would allocate gigabytes."""
    if (byte_count := path.stat().st_size) <= _MAX_CHECKED_BYTES:
        for opcode, argument, _ in pickletools.genops(path.read_bytes()):
            if opcode.name in ("PUT", "LONG_BINPUT", "FRAME") and (argument or 0) > byte_count:
                raise pickle.UnpicklingError(f"{opcode.name} {argument} exceeds the file size")


def read_pickle(path: Path) -> Any:
    """Unpickle `path`. Arrays in the result must be converted with `np.asarray`."""
    try:
        _check_memo_indices(path)
        with path.open("rb") as file:
            return _RestrictedUnpickler(file, encoding="latin1").load()
    except Exception as error:  # unpickling corrupt data can raise almost any exception
        raise InputError(
            f"{path} cannot be read ({error}). Expected a pickle of lists, dicts and NumPy "
            "arrays. Download or copy it again."
        ) from error
