"""The detector's vision transformer and its box and class heads, in functional PyTorch."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, UInt8
from torch import Tensor

from egoground.networks.backbones.owlvit import int8
from egoground.networks.backbones.owlvit.model_files import ModelFiles

PATCH_COUNT_RATIO = 0.75
"""The approximate encoder's patch count, relative to the patch count in pretraining."""
TOKEN_KEEP_RATIO = 4 / 3
"""The number of patch tokens that enter the last layer, relative to `top_k`."""
DTYPE_BY_DEVICE = {"cuda": torch.float16}
# OWL-ViT and OWLv2 both use CLIP's pixel normalization.
_PIXEL_MEAN = (0.48145466, 0.4578275, 0.40821073)
_PIXEL_STD = (0.26862954, 0.26130258, 0.27577711)
_QUICK_GELU_SCALE = 1.702
"""QuickGELU is silu(scale * x) / scale, so the scale is folded into the adjacent weights."""

TensorFunction = Callable[[Tensor], Tensor]


class VisionEncoder:
    """Runs the transformer in float16 on CUDA, and with `approximate` in int8 on an x86 CPU."""

    def __init__(self, model_files: ModelFiles, device: torch.device, approximate: bool) -> None:
        config = model_files.vision_config
        self.device, self.approximate = device, approximate
        self.pads_to_square = model_files.model_type == "owlv2"
        self.use_int8 = approximate and device.type == "cpu" and int8.IS_SUPPORTED
        self.dtype = DTYPE_BY_DEVICE.get(device.type, torch.float32)
        self.num_heads, self.norm_eps = config.num_heads, config.norm_eps
        self.weights = {
            name: torch.from_numpy(array).to(device)
            for name, array in model_files.read_vision_weights().items()
        }
        # Pixel normalization is affine, so it is folded into the patch embedding.
        kernel = self.weights.pop("embeddings.patch_embedding.weight")
        mean, std = kernel.new_tensor([_PIXEL_MEAN, _PIXEL_STD])[..., None, None]
        self.patch_size_px = kernel.shape[-1]
        weight = (kernel / std / 255).permute(0, 2, 3, 1).flatten(1)
        self.embed_patches: TensorFunction = partial(F.linear, weight=weight)
        if self.use_int8:
            self.embed_patches = int8.Int8Matmul(weight, 128)
        self.patch_bias = (kernel * (128 / 255 - mean) / std).sum(dim=(1, 2, 3))
        patch_count = len(self.weights["embeddings.position_embedding.weight"]) - 1
        self.grid_size = round(patch_count**0.5)
        self.layers = [self._build_layer(f"encoder.layers.{i}") for i in range(config.num_layers)]

    def _build_layer(self, prefix: str) -> dict[str, TensorFunction]:
        """Build the four linear maps of layer `prefix`, with the layer norm parameters folded."""

        def pop_parameters(module: str) -> tuple[Tensor, Tensor]:
            key = f"{prefix}.{module}"
            return self.weights.pop(f"{key}.weight"), self.weights.pop(f"{key}.bias")

        def build_linear(
            weight: Tensor, bias: Tensor, input_norm: str = "", zero_point: int = 128
        ) -> TensorFunction:
            if input_norm:
                norm_weight, norm_bias = pop_parameters(input_norm)
                weight, bias = weight * norm_weight, bias + (weight * norm_bias).sum(dim=1)
            if self.use_int8:
                return int8.Int8Linear(weight, bias, zero_point)
            return partial(F.linear, weight=weight.to(self.dtype), bias=bias.to(self.dtype))

        projections = (pop_parameters(f"self_attn.{letter}_proj") for letter in "qkv")
        qkv_weight, qkv_bias = map(torch.cat, zip(*projections, strict=True))
        fc1_weight, fc1_bias = (tensor * _QUICK_GELU_SCALE for tensor in pop_parameters("mlp.fc1"))
        fc2_weight, fc2_bias = pop_parameters("mlp.fc2")
        return {
            "qkv": build_linear(qkv_weight, qkv_bias, "layer_norm1"),
            "out": build_linear(*pop_parameters("self_attn.out_proj")),
            "fc1": build_linear(fc1_weight, fc1_bias, "layer_norm2"),
            "fc2": build_linear(fc2_weight / _QUICK_GELU_SCALE, fc2_bias, zero_point=16),
        }

    def get_grid_shape(self, rgb: UInt8[np.ndarray, "h w 3"]) -> tuple[int, int]:
        """Return the (height, width) of the patch grid for `rgb`."""
        if not self.approximate or self.pads_to_square:
            return self.grid_size, self.grid_size
        sqrt_aspect_ratio = np.clip(rgb.shape[1] / rgb.shape[0], 0.5, 2) ** 0.5
        grid_size = self.grid_size * PATCH_COUNT_RATIO**0.5
        return round(grid_size / sqrt_aspect_ratio), round(grid_size * sqrt_aspect_ratio)

    @torch.inference_mode()
    def __call__(
        self,
        images: Sequence[UInt8[np.ndarray, "h w 3"]],
        query_embeddings: Float[np.ndarray, "queries d"] | None = None,
        top_k: int = 0,
    ) -> tuple[Float[np.ndarray, "images n 4"], Float[np.ndarray, "images n d"]]:
        """Return the xyxy boxes and class embeddings of `images`, which share one grid shape.

        With `query_embeddings`, only the `top_k` patches by maximum logit are returned.
        """
        grid_shape = self.get_grid_shape(images[0])
        with torch.autocast(self.device.type, enabled=False):
            queries = None
            if query_embeddings is not None:
                queries = torch.tensor(query_embeddings, device=self.device).float()
            x = self._embed_images(images, grid_shape)
            box_bias = self._compute_box_bias(grid_shape).expand(len(x), -1, -1)
            for layer in self.layers:
                qkv = layer["qkv"](self._standardize_tokens(x))
                q, k, v = qkv.unflatten(-1, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
                if queries is not None and layer is self.layers[-1]:
                    # Prune tokens by the class head's early scores. All tokens remain as keys.
                    keep_count = round(TOKEN_KEEP_RATIO * top_k)
                    indices = _select_top_k(self._apply_class_head(x)[1], queries, keep_count)
                    box_bias = box_bias.take_along_dim(indices, 1)
                    indices = F.pad(indices + 1, (0, 0, 1, 0))  # prepend the class token
                    x, q = x.take_along_dim(indices, 1), q.take_along_dim(indices[:, None], 2)
                attention_output = F.scaled_dot_product_attention(q, k, v)
                x += layer["out"](attention_output.transpose(1, 2).flatten(2))
                x += layer["fc2"](F.silu(layer["fc1"](self._standardize_tokens(x)), inplace=True))

            features, embeddings = self._apply_class_head(x)
            if queries is not None:
                indices = _select_top_k(embeddings, queries, top_k)
                features, embeddings, box_bias = (
                    tensor.take_along_dim(indices, 1) for tensor in (features, embeddings, box_bias)
                )
            for name in ("box_head.dense0", "box_head.dense1"):
                features = F.gelu(self._apply_linear(name, features))
            box_logits = self._apply_linear("box_head.dense2", features) + box_bias
            center, size = box_logits.sigmoid().split(2, -1)
            xyxy = torch.cat([center - size / 2, center + size / 2], dim=-1).numpy(force=True)
        if self.pads_to_square:
            image_sizes = np.array([rgb.shape[1::-1] * 2 for rgb in images])[:, None]
            xyxy *= image_sizes.max(axis=-1, keepdims=True) / image_sizes
        return xyxy.clip(0, 1), embeddings.numpy(force=True)

    def _embed_images(self, images: Sequence[np.ndarray], grid_shape: tuple[int, int]) -> Tensor:
        """Return the class token followed by the patch tokens, for each of `images`."""
        pixels = torch.cat([self._resize_image(rgb, grid_shape) for rgb in images])
        patches = pixels.unflatten(3, (grid_shape[1], -1)).unflatten(2, (grid_shape[0], -1))
        patches = patches.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2)
        patches = patches if self.use_int8 else patches.float() - 128
        x = self.embed_patches(patches) + self.patch_bias
        position_embeddings = self.weights["embeddings.position_embedding.weight"]
        position_grid = position_embeddings[1:].T.unflatten(1, (self.grid_size, self.grid_size))
        x += F.interpolate(position_grid[None], grid_shape, mode="bicubic")[0].flatten(1).T
        class_token = self.weights["embeddings.class_embedding"] + position_embeddings[0]
        tokens = torch.cat([class_token.expand(len(x), 1, -1), x], dim=1)
        return self._apply_layer_norm("pre_layernorm", tokens)

    def _resize_image(self, rgb: np.ndarray, grid_shape: tuple[int, int]) -> Tensor:
        image = torch.tensor(np.ascontiguousarray(rgb), device=self.device)
        image = image[None].permute(0, 3, 1, 2)
        if self.pads_to_square:  # OWLv2 was trained on padded images, not stretched ones
            height, width = rgb.shape[:2]
            image = F.pad(image, (0, max(height - width, 0), 0, max(width - height, 0)))
        size_px = [patch_count * self.patch_size_px for patch_count in grid_shape]
        image = image if self.use_int8 else image.float()
        return F.interpolate(image, size_px, mode="bicubic", antialias=True).clamp(0, 255)

    def _compute_box_bias(self, grid_shape: tuple[int, int]) -> Float[Tensor, "patches 4"]:
        """Return the logits of a patch-sized box centered on each patch's lower right corner."""
        y, x = np.indices(grid_shape).reshape(2, -1) + 1
        cxcywh = np.c_[x, y, np.ones((len(y), 2))] / (grid_shape[::-1] * 2)
        logits = np.log((cxcywh + 1e-4) / (1 - cxcywh + 1e-4))
        return torch.tensor(logits, dtype=torch.float32, device=self.device)

    def _apply_class_head(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features and the class embedding of each patch token of `x`."""
        x = self._apply_layer_norm("post_layernorm", x)
        features = self._apply_layer_norm("layer_norm", x[:, 1:] * x[:, :1])
        # The head's logit is (cosine + shift) * scale, which is affine in the text embedding.
        direction = F.normalize(self._apply_linear("class_head.dense0", features), dim=-1)
        shift = self._apply_linear("class_head.logit_shift", features)
        scale = F.elu(self._apply_linear("class_head.logit_scale", features)) + 1
        return features, torch.cat([direction, shift], dim=-1) * scale

    def _standardize_tokens(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], eps=self.norm_eps).to(self.dtype)

    def _apply_layer_norm(self, name: str, x: Tensor) -> Tensor:
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return F.layer_norm(x, x.shape[-1:], weight, bias, self.norm_eps)

    def _apply_linear(self, name: str, x: Tensor) -> Tensor:
        return F.linear(x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])


def _select_top_k(embeddings: Float[Tensor, "images n d"], queries: Tensor, k: int) -> Tensor:
    """Return the (images, k, 1) indices of the `embeddings` with the highest maximum logit."""
    max_logits = (embeddings @ queries.T).amax(dim=-1, keepdim=True)
    return max_logits.topk(min(k, max_logits.shape[1]), dim=1).indices
