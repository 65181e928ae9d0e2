"""The image ResNet, which computes four feature maps for each view.

It is not Transformers' `ResNetModel`, whose state-dict keys and parameter order differ from those
in stored checkpoints and optimizer states, and whose import takes seconds.
"""

import copy
import re

import torch
from jaxtyping import Float, UInt8
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from egoground.errors import InputError
from egoground.networks.config import ImageConfig
from egoground.networks.cpu_inference import allocate_huge_page_tensor, can_use_onednn
from egoground.utils.hub import load_from_hub

FeatureMaps = list[Float[Tensor, "views h w channels"]]
"""Channels-last feature maps, from fine to coarse."""

_PIXEL_MEAN, _PIXEL_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


class _ConvNorm(nn.Module):
    def __init__(
        self, c_in: int, c_out: int, kernel_size: int, stride: int, apply_relu: bool = True
    ) -> None:
        super().__init__()
        self.apply_relu, self.use_fused_op = apply_relu, False
        self.convolution = nn.Conv2d(c_in, c_out, kernel_size, stride, kernel_size // 2, bias=False)
        self.normalization: nn.Module = nn.BatchNorm2d(c_out)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """`residual` is added before the ReLU, and may be overwritten."""
        conv = self.convolution
        if self.use_fused_op:
            conv_args = (conv.weight, conv.bias, conv.padding, conv.stride, conv.dilation, 1)
            post_op: tuple[str, list[float], str] = ("relu" if self.apply_relu else "none", [], "")
            if residual is None:
                return torch.ops.mkldnn._convolution_pointwise(x, *conv_args, *post_op)
            return torch.ops.mkldnn._convolution_pointwise_(
                residual, x, *conv_args, "add", None, *post_op
            )
        y = self.normalization(conv(x))
        y = y if residual is None else y.add_(residual)
        return y.relu_() if self.apply_relu else y

    def fold_batch_norm(self, use_fused_op: bool) -> None:
        """Fold the batch norm into the convolution, for inference.

        With `use_fused_op`, oneDNN also fuses the residual and the ReLU, as under torch.compile.
        """
        self.convolution = fuse_conv_bn_eval(self.convolution, self.normalization)  # type: ignore[arg-type]
        self.normalization, self.use_fused_op = nn.Identity(), use_fused_op


class _ResidualBlock(nn.Module):
    def __init__(self, c_in: int, c_out: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        c_mid = c_out // 4
        conv_specs = [(c_in, c_out, 3, stride), (c_out, c_out, 3, 1)]
        if bottleneck:
            conv_specs = [(c_in, c_mid, 1, 1), (c_mid, c_mid, 3, stride), (c_mid, c_out, 1, 1)]
        self.layer = nn.ModuleList(_ConvNorm(*spec) for spec in conv_specs)
        needs_projection = stride > 1 or c_in != c_out
        self.shortcut = (
            _ConvNorm(c_in, c_out, 1, stride, apply_relu=False)
            if needs_projection
            else nn.Identity()
        )

    def forward(self, x: Tensor) -> Tensor:
        *hidden_layers, output_layer = self.layer
        y = x
        for layer in hidden_layers:
            y = layer(y)
        return output_layer(y, residual=self.shortcut(x))


class ImageEncoder(nn.Module):
    def __init__(self, config: ImageConfig) -> None:
        super().__init__()
        self.config = config
        self.stem = _ConvNorm(3, config.stem, 7, 2)
        self.stages = nn.ModuleList()
        c_in = config.stem
        for level, (c_out, depth) in enumerate(zip(config.widths, config.blocks, strict=True)):
            blocks = [_ResidualBlock(c_in, c_out, 2 if level else 1, config.bottleneck)]
            blocks += [_ResidualBlock(c_out, c_out, 1, config.bottleneck) for _ in range(depth - 1)]
            self.stages.append(nn.Sequential(*blocks))
            c_in = c_out
        for module in self._get_frozen_modules():
            module.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> "ImageEncoder":
        super().train(mode)
        for module in self._get_frozen_modules():
            module.eval()
        return self

    def forward(self, images: UInt8[Tensor, "views h w 3"]) -> FeatureMaps:
        needs_grad = torch.is_grad_enabled() and any(p.requires_grad for p in self.parameters())
        if needs_grad or self.training:
            return self._compute_feature_maps(images)
        fused_encoder = copy.deepcopy(self).requires_grad_(False)
        for module in list(fused_encoder.modules()):
            if isinstance(module, _ConvNorm):
                module.fold_batch_norm(use_fused_op=can_use_onednn(images))
        fused_encoder.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        # Small chunks fit in the CPU cache, and reuse memory pages that are already mapped.
        chunk_size = 2 if images.is_cpu else 16
        feature_maps: FeatureMaps = []
        for start in range(0, len(images), chunk_size):
            chunk_maps = fused_encoder._compute_feature_maps(images[start : start + chunk_size])
            if not feature_maps:
                feature_maps = [allocate_huge_page_tensor(x, len(images)) for x in chunk_maps]
            for feature_map, chunk_map in zip(feature_maps, chunk_maps, strict=True):
                feature_map[start : start + chunk_size] = chunk_map
        return feature_maps

    def load_pretrained(self, name: str) -> None:
        """Load the weights of the Transformers ResNet `name`: a Hub model ID or a directory."""
        from transformers import AutoModelForImageClassification

        state_dict = {}
        source_model = load_from_hub(AutoModelForImageClassification, name).base_model
        for source_key, tensor in source_model.state_dict().items():
            key = re.sub(r"^encoder\.|(?<=\.)layers\.", "", source_key)
            state_dict[key.replace("embedder.embedder", "stem")] = tensor
        try:
            self.load_state_dict(state_dict)
        except RuntimeError as error:
            raise InputError(
                f"{name} is not a ResNet of the shape {self.config}. Set stem, widths, blocks and "
                "bottleneck to those of that model."
            ) from error

    def _compute_feature_maps(self, images: UInt8[Tensor, "views h w 3"]) -> FeatureMaps:
        x = self.stem(normalize_images(images).permute(0, 3, 1, 2))
        x = nn.functional.max_pool2d(x, 3, 2, 1)
        feature_maps = []
        for stage in self.stages:
            x = stage(x)
            feature_maps.append(x.permute(0, 2, 3, 1).contiguous())
        return feature_maps

    def _get_frozen_modules(self) -> list[nn.Module]:
        modules = [self.stem, *self.stages][: self.config.frozen_stages]
        if self.config.frozen_norm:
            modules += [module for module in self.modules() if isinstance(module, nn.BatchNorm2d)]
        return modules


def normalize_images(images: UInt8[Tensor, "views h w 3"]) -> Float[Tensor, "views h w 3"]:
    """Normalize `images` with the ImageNet mean and standard deviation."""
    # Tiled to the image width, because broadcasting over a last dimension of 3 is slow.
    mean, std = torch.tensor([_PIXEL_MEAN, _PIXEL_STD], device=images.device).repeat(
        1, images.shape[2]
    )
    return images.flatten(2).float().sub_(mean).div_(std).view(images.shape)
