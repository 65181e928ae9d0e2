"""AdamW with per-module learning rates, and optionally Muon (Jordan et al. 2024) for matrices."""

from collections import defaultdict
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from egoground.training.recipe import OptimizerConfig

_MUON_MOMENTUM = 0.95
_MUON_MIN_DIM = 20
"""Matrices with a smaller dimension are input or output layers, and are not orthogonalized."""
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
"""Five iterations of this quintic map nearly all singular values to approximately 1."""


def get_lr_multipliers(config: OptimizerConfig) -> dict[str, float]:
    """Return the learning rate multiplier by parameter name prefix. The first match applies."""
    return {
        "decoder.head.": 1.0,
        "decoder.": config.decoder_gain,
        "trunk.image_encoder.": config.image_gain,
        "text_encoder.": config.text_gain,
        "proxy.": config.proxy_gain,
        "": 1.0,
    }


def build_optimizer(network: nn.Module, config: OptimizerConfig) -> torch.optim.AdamW:
    """Return an optimizer with one parameter group per distinct `lr_multiplier`."""
    lr_multipliers = get_lr_multipliers(config)
    params_by_multiplier: dict[float, list[Tensor]] = defaultdict(list)
    for name, param in network.named_parameters():
        if param.requires_grad:
            prefix = next(filter(name.startswith, lr_multipliers))
            params_by_multiplier[lr_multipliers[prefix]].append(param)
    param_groups = [
        {"params": params, "lr_multiplier": multiplier}
        for multiplier, params in params_by_multiplier.items()
    ]
    if config.muon:
        return MuonAdamW(param_groups, config.rate, (0.9, 0.99), weight_decay=config.weight_decay)
    return torch.optim.AdamW(
        param_groups, config.rate, weight_decay=config.weight_decay, fused=True
    )


class MuonAdamW(torch.optim.AdamW):
    """Muon for matrices and sparse convolution kernels, AdamW for the other parameters.

    `torch.optim.Muon` rejects convolution kernels and does not batch matrices of equal shape.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            params_by_shape = defaultdict(list)
            for param in group["params"]:
                if param.grad is not None and min(_get_matrix_shape(param)) >= _MUON_MIN_DIM:
                    params_by_shape[param.shape].append(param)
            for params in params_by_shape.values():
                self._apply_muon_update(params, group["lr"], group["weight_decay"])
        return super().step(closure)

    def _apply_muon_update(
        self, params: list[Any], learning_rate: float, weight_decay: float
    ) -> None:
        gradients = [param.grad for param in params]
        for param in params:
            param.grad = None  # so that AdamW skips it
            if not self.state[param]:  # AdamW requires "step" in every state that it loads
                self.state[param] = {"momentum": torch.zeros_like(param), "step": torch.zeros(())}
        momentum_buffers = [self.state[param]["momentum"] for param in params]
        torch._foreach_lerp_(momentum_buffers, gradients, 1 - _MUON_MOMENTUM)
        torch._foreach_lerp_(gradients, momentum_buffers, _MUON_MOMENTUM)
        matrix_shape = _get_matrix_shape(params[0])
        updates = orthogonalize_matrices(torch.stack(gradients).view(-1, *matrix_shape))
        torch._foreach_mul_(params, 1 - learning_rate * weight_decay)
        # Match the RMS of AdamW's update, so that both use the same learning rate.
        update_scale = 0.2 * max(matrix_shape) ** 0.5
        param_updates = updates.reshape(-1, *params[0].shape).unbind()
        torch._foreach_add_(params, param_updates, alpha=-learning_rate * update_scale)


def _get_matrix_shape(param: Tensor) -> tuple[int, int]:
    """Return the 2D shape of `param`, with sparse kernel offsets merged into input channels."""
    return param.shape[:-1].numel(), param.shape[-1:].numel()


def orthogonalize_matrices(matrices: Float[Tensor, "n a b"]) -> Float[Tensor, "n a b"]:
    """Map the singular values of `matrices` to approximately 1 by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    x = x.bfloat16() if x.is_cuda or torch.cpu._is_avx512_bf16_supported() else x
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(5):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x.float()
