"""Linear layers with int8 matrix multiplication, which x86 CPUs run at twice the float32 rate."""

import torch
from jaxtyping import Float, UInt8
from torch import Tensor

IS_SUPPORTED = (
    torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()
)

_WEIGHT_QMAX = 63
"""Without VNNI, pairs of products are summed in int16, which 7-bit weights cannot overflow."""


class Int8Matmul:
    """Computes `(x - zero_point) @ weight.T` for uint8 `x`, with per-channel quantized `weight`."""

    def __init__(self, weight: Float[Tensor, "out in"], zero_point: int) -> None:
        self.zero_point = zero_point
        self.weight_scale = weight.abs().amax(dim=1).clamp(min=1e-12) / _WEIGHT_QMAX
        quantized_weight = (weight / self.weight_scale[:, None]).round_().to(torch.int8)
        self.packed_weight = torch.ops.onednn.qlinear_prepack(quantized_weight, None)
        self.weight_zero_point = torch.zeros(len(weight), dtype=torch.long)

    def __call__(self, x: UInt8[Tensor, "*n in"]) -> Float[Tensor, "*n out"]:
        return torch.ops.onednn.qlinear_pointwise(
            *(x, 1.0, self.zero_point),
            *(self.packed_weight, self.weight_scale, self.weight_zero_point, None),
            *(1.0, 0, torch.float32, "none", [], ""),
        )


class Int8Linear:
    """A linear layer with dynamic per-token quantization, so outlier tokens affect no others.

    `zero_point` is the uint8 value that represents 0. A low one suits mostly positive inputs.
    """

    def __init__(
        self, weight: Float[Tensor, "out in"], bias: Float[Tensor, "out"], zero_point: int = 128
    ) -> None:
        # Small inputs with large weights would round to zero, so each input channel takes over
        # the square root of its weights' RMS.
        self.smoothing_scale = weight.square().mean(dim=0).clamp(min=1e-12) ** 0.25
        self.matmul, self.bias = Int8Matmul(weight / self.smoothing_scale, zero_point), bias

    def __call__(self, x: Float[Tensor, "*n in"]) -> Float[Tensor, "*n out"]:
        zero_point = self.matmul.zero_point
        x = x * self.smoothing_scale
        max_values, min_values = x.amax(-1, True), x.amin(-1, True)
        scale = torch.maximum(max_values / (255 - zero_point), min_values / -zero_point) + 1e-20
        torch.addcmul(x.new_tensor(zero_point + 0.5), x, 1 / scale, out=x)
        y = self.matmul(x.to(torch.uint8))
        return torch.addcmul(self.bias, y, scale, out=y)
