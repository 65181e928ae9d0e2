"""Parallel execution of compiled loops on PyTorch's OpenMP thread pool.

Those threads spin-wait for milliseconds after each operation, so a second pool would contend with
them for the cores.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

_OpenMPCallback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_gomp_parallel: Any = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
HAS_OPENMP = _gomp_parallel is not None
"""True for PyTorch's Linux builds. Without GNU OpenMP, jobs run sequentially."""


def run_jobs(function: Callable[..., None], job_count: int, *args: Any) -> None:
    """Call `function(job_index, *args)` for each of `job_count` jobs.

    The calls run in parallel only if `function` releases the GIL.
    """
    job_queue, errors = iter(range(job_count)), []

    def run_worker(_: Any = None) -> None:
        try:
            for job_index in job_queue:
                function(job_index, *args)
        except BaseException as error:  # ctypes would print the error and discard it
            errors.append(error)

    if HAS_OPENMP and min(job_count, torch.get_num_threads()) > 1:
        _gomp_parallel(_OpenMPCallback(run_worker), None, torch.get_num_threads(), 0)
    else:
        run_worker()
    if errors:
        raise errors[0]
