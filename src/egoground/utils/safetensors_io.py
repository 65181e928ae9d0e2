"""Whole-file reading and atomic writing of safetensors files, with a checksum."""

import errno
import json
import os
import re
import zlib
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from egoground.utils.file_io import write_atomically

CHECKSUM_KEY = "crc32"


class ChecksumError(ValueError):
    """The content of a file differs from what was written."""


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors and the metadata of `path`, and verify its checksum if it has one.

    The tensors are copies: memory-mapped ones would change when the file is overwritten. Raises
    `OSError`, `SafetensorError` or `ChecksumError`.
    """
    with safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        metadata = file.metadata() or {}
    checksum = metadata.pop(CHECKSUM_KEY, None)
    if checksum is not None and checksum != _compute_checksum(tensors, metadata):
        raise ChecksumError(f"its content does not match its {CHECKSUM_KEY} checksum")
    return tensors, metadata


def save_tensors(
    tensors: dict[str, Tensor], path: Path, metadata: dict[str, str], owner_only: bool = False
) -> None:
    """Write `tensors`, `metadata` and their checksum atomically. Raises `OSError`."""
    cpu_tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    metadata = metadata | {CHECKSUM_KEY: _compute_checksum(cpu_tensors, metadata)}
    with write_atomically(path, owner_only) as temp_path:
        try:
            save_file(cpu_tensors, temp_path, metadata)
        except SafetensorError as error:  # Rust reports the errno only in the message
            if match := re.search(r"os error (\d+)", str(error)):
                raise OSError(int(match[1]), os.strerror(int(match[1]))) from error
            raise OSError(errno.EIO, str(error)) from error


def _compute_checksum(tensors: dict[str, Tensor], metadata: dict[str, str]) -> str:
    checksum = zlib.crc32(json.dumps(metadata, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name}{tensor.dtype}{list(tensor.shape)}".encode(), checksum)
        if tensor.numel():
            content = tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)
            checksum = zlib.crc32(content.numpy().data, checksum)
    return f"{checksum:08x}"
