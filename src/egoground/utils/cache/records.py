"""Serialization of cache records as a zip of one JSON tree and the raw bytes of its arrays.

A record is a dataclass of this package, an array, a sparse matrix, a tensor, a JSON scalar, or a
list, tuple, frozenset or dict of records. Reading imports nothing, and calls no constructor other
than those of such dataclasses. The zip's checksums cover every byte that is used.
"""

import json
import sys
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np
from array_api_compat import is_torch_array
from scipy import sparse

FORMAT, VERSION = "egoground-cache", 1
_TREE_FILENAME = "record.json"
_COLLECTION_TYPES: dict[str, Any] = {"list": list, "tuple": tuple, "frozenset": frozenset}


def write_record(path: Path, key: str, record: object) -> None:
    """Write `record` to `path`. Raises `TypeError` if it contains an unsupported type."""
    with ZipFile(path, "w") as archive:
        tree = _serialize_value(record, archive)
        archive.writestr(_TREE_FILENAME, json.dumps([FORMAT, VERSION, key, tree]))


def read_record(path: Path, key: str) -> Any:
    """Read the record at `path`. Raises if it is corrupt, or has another `key` or version."""
    with ZipFile(path) as archive:
        *header, tree = json.loads(archive.read(_TREE_FILENAME))
        if header != [FORMAT, VERSION, key]:
            raise ValueError(f"unexpected header {header}")
        return _deserialize_value(tree, archive)


def _serialize_value(value: Any, archive: ZipFile) -> Any:
    """Return a JSON scalar unchanged, and any other value as a list that starts with a type tag."""
    if isinstance(value, np.generic):
        return ["scalar", _serialize_value(np.asarray(value), archive)]
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufU":
        filename = str(len(archive.filelist))
        archive.writestr(filename, value.tobytes())
        return ["array", filename, value.dtype.str, value.shape]
    if is_torch_array(value):
        return ["tensor", _serialize_value(value.numpy(force=True), archive), str(value.device)]
    if sparse.issparse(value):
        csr = value.tocsr()
        csr_arrays = _serialize_value((csr.data, csr.indices, csr.indptr), archive)
        return ["sparse", csr_arrays, value.shape, value.format]
    cls = type(value)
    if cls in _COLLECTION_TYPES.values():
        return [cls.__name__, [_serialize_value(item, archive) for item in value]]
    if cls is dict:
        return ["dict", _serialize_value(list(value.items()), archive)]
    if _is_package_dataclass(cls):
        # Private fields hold memoized values, which the class recomputes.
        names = [field.name for field in fields(value) if field.init and field.name[0] != "_"]
        kwargs = _serialize_value({name: getattr(value, name) for name in names}, archive)
        return ["dataclass", cls.__module__, cls.__name__, kwargs]
    raise TypeError(f"a {cls.__name__} cannot be stored")


def _deserialize_value(tree: Any, archive: ZipFile) -> Any:
    if not isinstance(tree, list):
        return tree
    match tree:
        case ["scalar", array]:
            return _deserialize_value(array, archive)[()]
        case ["array", filename, dtype, shape]:
            return np.frombuffer(archive.read(filename), dtype).reshape(shape).copy()
        case ["tensor", array, device]:
            return sys.modules["torch"].from_numpy(_deserialize_value(array, archive)).to(device)
        case ["sparse", csr_arrays, shape, sparse_format]:
            csr = sparse.csr_array(_deserialize_value(csr_arrays, archive), tuple(shape))
            return csr.asformat(sparse_format)
        case ["dict", items]:
            return dict(_deserialize_value(items, archive))
        case ["dataclass", module, name, kwargs]:
            if _is_package_dataclass(cls := vars(sys.modules[module])[name]):
                return cls(**_deserialize_value(kwargs, archive))
        case [type_tag, items]:
            return _COLLECTION_TYPES[type_tag](_deserialize_value(item, archive) for item in items)
    raise ValueError(f"unsupported {tree[0]} node")


def _is_package_dataclass(cls: Any) -> bool:
    return isinstance(cls, type) and is_dataclass(cls) and cls.__module__.startswith("egoground.")
