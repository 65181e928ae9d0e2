"""Device selection, and dispatch to the Triton kernels."""

import os
import shutil
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch

from egoground.errors import InputError

FORCE_REFERENCE_OPS = os.environ.get("EGOGROUND_PLAIN") == "1"
"""Use the PyTorch reference ops instead of the Triton kernels and the fused CPU convolution."""
TRITON_ENABLED = os.environ.get("EGOGROUND_TRITON") == "1"
"""Opt-in until the kernels are shown to be correct and faster on a GPU; see docs/networks.md."""


def select_device(name: str | None = None) -> torch.device:
    """Return the device `name`; by default the available accelerator, or else the CPU."""
    if name is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"Device {name!r} cannot be used ({cause}). Try --device cpu.") from error


def uses_triton(tensor: torch.Tensor) -> bool:
    return TRITON_ENABLED and not FORCE_REFERENCE_OPS and _supports_triton(tensor.device)


@cache
def _supports_triton(device: torch.device) -> bool:
    """Triton needs an NVIDIA GPU from Ampere on, and a C compiler to build its launchers."""
    return (
        device.type == "cuda"
        and torch.version.cuda is not None
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and find_spec("triton") is not None
        and any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
    )


def launch_kernel(kernel: Any, grid: tuple[int, ...], *args: Any, **kwargs: Any) -> None:
    """Run a Triton kernel on the device of its first argument."""
    if all(grid):
        with torch.cuda.device_of(args[0]):
            kernel.run(*args, grid=grid, warmup=False, **kwargs)
