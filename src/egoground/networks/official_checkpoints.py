"""Official checkpoints: safe unpickling, config inference and state-dict key conversion."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from egoground.errors import InputError
from egoground.networks.config import (
    DetectorConfig,
    NetworkConfig,
    TextConfig,
    TextTransformerConfig,
)
from egoground.networks.presets import PRESETS

# An official checkpoint contains its text encoder, so only the tokenizer is downloaded. OWL-ViT
# uses CLIP's tokenizer, and the default grounder has usually cached it already.
EMBEDDED_ROBERTA_CONFIG = TextConfig(
    shape=TextTransformerConfig("roberta", vocabulary=50265, positions=514)
)
EMBEDDED_CLIP_CONFIG = TextConfig(
    "google/owlvit-base-patch32", shape=TextTransformerConfig("clip", 49408, positions=77)
)

_UNUSED_KEYS = re.compile(
    r"decoder\.layers\.\d\.self_posembed\."
    r"|text_encoder\.(pooler\.|.*position_ids$)"
    r"|bbox_head\.(cls|reg)_branches\.[1-6]\."  # copies of branch 0
    r"|preshape\.((text|img)former|(text|img)_norm)\.[01]\."
    r"|preshape\.attn_pool2d\.k_proj\.bias"
)


def _decrement_index(match: re.Match[str]) -> str:
    """Convert the official code's 1-based stage or layer index to a 0-based one."""
    return str(int(match[0]) - 1)


_KEY_REWRITE_RULES: list[tuple[str, Any]] = [
    (r"^backbone_lidar\.", "backbone_3d."),
    (r"\.bn\.", "."),
    (r"(?<=\.layer)\d(?=\.)|(?<=up_block_)\d", _decrement_index),
    # Images
    (r"^backbone\.conv1", "backbone.stem.convolution"),
    (r"^backbone\.bn1", "backbone.stem.normalization"),
    (r"^(backbone\..*)conv(\d)", lambda m: f"{m[1]}layer.{int(m[2]) - 1}.convolution"),
    (r"^(backbone\..*)bn(\d)", lambda m: f"{m[1]}layer.{int(m[2]) - 1}.normalization"),
    (r"^(backbone\..*)downsample\.0", r"\1shortcut.convolution"),
    (r"^(backbone\..*)downsample\.1", r"\1shortcut.normalization"),
    (r"\.layer(\d)\.", r".stages.\1."),
    (r"^backbone\.", "trunk.image_encoder."),
    # Points
    (r"^backbone_3d\.conv1", "backbone_3d.stem"),
    (r"^backbone_3d\.norm1", "backbone_3d.stem_norm"),
    (r"^(backbone_3d\..*)downsample", r"\1shortcut"),
    (r"^backbone_3d\.", "trunk.point_encoder."),
    # Neck, and the detector's head
    (r"^\w+\.up_block_(\d)\.[01]", r"trunk.neck.merges.\1.grow"),
    (r"^\w+\.up_block_(\d)\.[34]", r"trunk.neck.merges.\1.smooth"),
    (r"^\w+\.out_block_(\d)\.[01]", r"trunk.neck.outputs.\1"),
    (
        r"^(trunk\.neck\..*)\.(\w+)$",
        lambda m: f"{m[1]}.{'conv' if m[2] == 'kernel' else 'norm'}.{m[2]}",
    ),
    (r"^\w+\.conv_cls", "trunk.neck.classify"),
    (r"^bbox_head\.conv_center", "centerness"),
    (r"^bbox_head\.conv_reg", "regress"),
    (r"^bbox_head\.(scales\.\d)\.scale", r"\1"),
    # Text
    (r"^text_encoder\.(text_model\.)?", "text_encoder.tower."),
    (r"^text_feat_map", "text_projection"),
    # Decoder
    (r"\.self_attn\.attn\.", ".self_attention."),
    (r"\.cross_attn_text\.attn\.", ".text_attention."),
    (r"\.cross_attn\.attn\.", ".scene_attention."),
    (r"_attention\.out_proj", "_attention.out"),
    (r"\.ffn\.layers\.0\.0", ".feed_forward.0"),
    (r"\.ffn\.layers\.1", ".feed_forward.2"),
    (r"self_posembed\.position_embedding_head", "box_position"),
    (r"cross_posembed\.position_embedding_head", "token_position"),
    (r"^bbox_head\.cls_branches\.0\.bias", "decoder.head.logit_bias"),
    (r"^bbox_head\.reg_branches\.0", "decoder.head.regress"),
    # ProxyTransformation
    (r"^(preshape\..*)mlp\.0", r"\1linear"),
    (r"^(preshape\..*)mlp\.1", r"\1norm"),
    (r"get_deformable_cluster\.get_offsets\.channel_mapper", "clustering.offset_net.1"),
    (r"get_deformable_cluster\.get_offsets", "clustering.offset_net.0"),
    (r"simple_encoder", "point_net"),
    (r"channel_mapper", "view_pool.project"),
    (r"attn_pool2d\.positional_embedding", "view_pool.positions"),
    (r"attn_pool2d\.q_proj", "view_pool.attention.query"),
    (r"attn_pool2d\.k_proj", "view_pool.attention.key"),
    (r"attn_pool2d\.v_proj", "view_pool.attention.value"),
    (r"attn_pool2d\.c_proj", "view_pool.attention.out"),
    (r"norm_img", "view_pool.norm"),
    (r"^preshape\.img(?=former|_norm)", "preshape.image"),
    (r"former\.2", "_stack.blocks.0"),
    (r"^(preshape\.(text|image))_norm\.2", r"\1_stack.norm"),
    (r"attn\.pb_bias", "bias.table"),
    (r"attn\.pc_bias", "bias.column"),
    (r"attn\.pr_bias", "bias.row"),
    (r"\.attn\.proxy_proj", ".attention.proxy"),
    (r"\.attn\.proj", ".attention.out"),
    (r"\.attn\.qkv\.", ".attention.in_proj_"),
    (r"^(preshape\..*)mlp\.fc1", r"\1feed_forward.0"),
    (r"^(preshape\..*)mlp\.fc2", r"\1feed_forward.3"),
    (r"text_trans_norm", "translation_head.norm"),
    (r"text_trans", "translation_head.linear"),
    (r"img_trans_norm", "matrix_head.norm"),
    (r"img_trans", "matrix_head.linear"),
    (r"^preshape\.", "proxy."),
]


class _PickleStub:
    """Substitutes for every class and function in a pickle, except those of PyTorch."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def read_official_checkpoint(path: Path) -> tuple[NetworkConfig, dict[str, Tensor]]:
    """Return the config inferred from `path`, and its weights with native state-dict keys."""
    try:
        unsafe_globals = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(_PickleStub, name) for name in unsafe_globals]):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # unpickling corrupt bytes can raise almost any exception
        raise InputError(
            f"{path} is corrupt, or contains objects that cannot be loaded safely. Download or "
            "copy it again."
        ) from error
    weights = checkpoint.get("state_dict", checkpoint) if isinstance(checkpoint, dict) else None
    if not isinstance(weights, dict) or not all(
        isinstance(key, str) and isinstance(value, Tensor) for key, value in weights.items()
    ):
        raise InputError(f"{path} has no `state_dict` of tensors. Pass a model checkpoint.")
    weights = {key.removeprefix("module."): tensor for key, tensor in weights.items()}
    config = _infer_config(path, weights, checkpoint.get("meta"))
    native_weights: dict[str, Tensor] = {}
    for key, tensor in weights.items():
        native_weights |= convert_official_tensor(key, tensor)
    return config, native_weights


def convert_official_tensor(key: str, tensor: Tensor) -> dict[str, Tensor]:
    """Convert one official state-dict entry to native ones: none, one, or query, key and value."""
    if _UNUSED_KEYS.match(key):
        return {}
    for pattern, replacement in _KEY_REWRITE_RULES:
        key = re.sub(pattern, replacement, key)
    if key.endswith(".kernel") and tensor.ndim == 2:
        return {key.removesuffix("kernel") + "weight": tensor.T.contiguous()}
    prefix, separator, param_name = key.partition("in_proj_")
    if not separator or not tensor.ndim:
        return {key: tensor}
    projections = zip(("query", "key", "value"), tensor.tensor_split(3), strict=True)
    # The key bias adds a constant to all logits of a query, so the softmax cancels it.
    return {
        f"{prefix}{projection}.{param_name}": chunk
        for projection, chunk in projections
        if (projection, param_name) != ("key", "bias")
    }


def _infer_config(path: Path, weights: dict[str, Tensor], metadata: Any) -> NetworkConfig:
    def has_prefix(prefix: str) -> bool:
        return any(key.startswith(prefix) for key in weights)

    if has_prefix("bbox_head.conv_center.") and "bbox_head.conv_cls.bias" in weights:
        class_count = weights["bbox_head.conv_cls.bias"].numel()
        detector = DetectorConfig(class_count, _read_class_names(metadata, class_count))
        config = replace(PRESETS["detector-released"], detector=detector)
    elif has_prefix("neck_3d.") and has_prefix("text_encoder."):
        preset = PRESETS["proxy-released" if has_prefix("preshape.") else "baseline-released"]
        uses_clip = has_prefix("text_encoder.text_model.")
        text_config = EMBEDDED_CLIP_CONFIG if uses_clip else EMBEDDED_ROBERTA_CONFIG
        config = replace(preset, text=text_config)
    else:
        raise InputError(
            f"{path} is not a checkpoint of EmbodiedScan's multi-view grounder or detector, nor of "
            f"ProxyTransformation: its first state-dict key is {next(iter(weights), None)!r}."
        )
    if has_prefix("backbone_3d.norm1.bn.") or has_prefix("backbone_lidar.norm1.bn."):
        config = replace(config, sparse=replace(config.sparse, stem_norm="batch"))
    return config


def _read_class_names(metadata: Any, class_count: int) -> tuple[str, ...]:
    """Return the `class_count` names in MMEngine's `metadata`, or () if they are not there."""
    dataset_metadata = metadata.get("dataset_meta") if isinstance(metadata, dict) else None
    names = dataset_metadata.get("classes") if isinstance(dataset_metadata, dict) else None
    if isinstance(names, list | tuple) and [type(name) for name in names] == [str] * class_count:
        return tuple(names)
    return ()
