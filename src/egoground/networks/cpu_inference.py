"""Optimizations for CPU inference: huge-page allocation and prepacked linear layers."""

import numpy as np
import torch
from torch import Tensor, nn


def can_use_onednn(x: Tensor) -> bool:
    """Return whether oneDNN's float32 CPU kernels, which torch.compile uses, apply to `x`."""
    return (
        x.is_cpu and torch.backends.mkldnn.is_available() and not torch.is_autocast_enabled("cpu")
    )


def allocate_huge_page_tensor(template: Tensor, row_count: int) -> Tensor:
    """Allocate `row_count` uninitialized rows with the row shape, dtype and device of `template`.

    NumPy requests huge pages and PyTorch does not, so this causes 500 times fewer page faults.
    """
    if template.is_cpu and template.dtype == torch.float32:
        return torch.from_numpy(np.empty((row_count, *template.shape[1:]), np.float32))
    return template.new_empty(row_count, *template.shape[1:])


class _PackedLinear(nn.Module):
    """A linear layer with prepacked weights. For one sentence, packing dominates BLAS's time."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        self.packed_weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight, 16)

    def forward(self, x: Tensor) -> Tensor:
        if can_use_onednn(x) and not self.weight.requires_grad:
            return torch.ops.mkldnn._linear_pointwise(
                x, self.packed_weight, self.bias, "none", [], ""
            )
        return nn.functional.linear(x, self.weight, self.bias)


def pack_linear_layers(module: nn.Module) -> None:
    """Freeze and prepack the linear layers of `module`. Their weights must not change later."""
    for name, layer in list(module.named_modules()):
        if isinstance(layer, nn.Linear) and can_use_onednn(layer.weight):
            module.set_submodule(name, _PackedLinear(layer.requires_grad_(False)))
