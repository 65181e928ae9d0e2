import os

import pytest
import torch

from egoground.utils import devices


@pytest.fixture
def device(monkeypatch):
    """The device for Triton kernels: a GPU, or the CPU under Triton's interpreter."""
    monkeypatch.setattr(devices, "TRITON_ENABLED", True)
    if os.environ.get("TRITON_INTERPRET") == "1":
        monkeypatch.setattr(devices, "_supports_triton", lambda device: True)
        _patch_interpreter_loop_bounds(monkeypatch)
        return "cpu"
    if not torch.cuda.is_available():
        pytest.skip("requires a GPU")
    assert devices.uses_triton(torch.empty(0, device="cuda"))
    return "cuda"


def _patch_interpreter_loop_bounds(monkeypatch):
    """Triton 3.6's interpreter calls int() on a one-element array, which NumPy 2.4 rejects."""
    from triton.runtime import interpreter

    original_patch = interpreter._patch_lang_tensor

    def patch_tensor(tensor, scope):
        original_patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)
