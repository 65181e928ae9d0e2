"""Device, precision and process group setup of a training run."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from torch.nn.attention import SDPBackend, sdpa_kernel

from egoground.errors import InputError
from egoground.training.recipe import RuntimeConfig, TrainConfig
from egoground.utils.devices import select_device
from egoground.utils.logging import logger

_PROCESS_GROUP_TIMEOUT = timedelta(hours=2)
"""Long, because one rank can finish its validation shard much earlier than another."""
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""Excludes cuDNN, which builds a plan per input shape; shapes change on nearly every step."""


@contextmanager
def open_accelerator(recipe: TrainConfig, runtime_config: RuntimeConfig) -> Iterator[Accelerator]:
    """Yield an `Accelerator`, joining the launcher's process group. Other ranks log only errors."""
    device = select_device(runtime_config.device)
    if device.index and "LOCAL_RANK" not in os.environ:
        torch.accelerator.set_device_index(device.index)
    precision = {"auto": "no", "float32": "no"}.get(recipe.precision, recipe.precision)
    if recipe.precision == "auto" and device.type == "cuda":
        precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "no"
    if precision == "fp16" and device.type == "cpu":
        raise InputError("--precision fp16 requires a GPU. On a CPU, pass bf16 or float32.")
    accelerator = Accelerator(
        cpu=device.type == "cpu",
        mixed_precision=precision,
        kwargs_handlers=[
            # For example, a detector's feature level with no assigned object gets no gradient.
            DistributedDataParallelKwargs(
                find_unused_parameters=True, gradient_as_bucket_view=True
            ),
            InitProcessGroupKwargs(backend=None, timeout=_PROCESS_GROUP_TIMEOUT),
        ],
    )
    if recipe.batch < accelerator.num_processes:
        raise InputError(
            f"--batch {recipe.batch} is smaller than the number of processes "
            f"({accelerator.num_processes}). Increase --batch, or start fewer processes."
        )
    log_level, was_deterministic = logger.level, torch.are_deterministic_algorithms_enabled()
    if not accelerator.is_main_process:
        logger.setLevel(logging.ERROR)
    # On a CPU, the backward pass of indexing otherwise accumulates in a nondeterministic order.
    torch.use_deterministic_algorithms(was_deterministic or device.type == "cpu")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        with sdpa_kernel(_ATTENTION_BACKENDS):
            yield accelerator
    finally:
        torch.use_deterministic_algorithms(was_deterministic)
        logger.setLevel(log_level)


def get_worker_count(runtime_config: RuntimeConfig, device: torch.device) -> int:
    """Return the number of data loader workers of this rank."""
    if runtime_config.workers is not None:
        return runtime_config.workers
    local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return 0 if device.type == "cpu" else min(8, (os.cpu_count() or 1) // local_world_size)
