"""Reader for OWL-ViT and OWLv2 model files. It avoids Transformers, whose import takes seconds."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from egoground.errors import InputError
from egoground.utils.hub import fetch_model_files, wrap_load_errors

_CONFIG_FILES = [["config.json"]]
_TOKENIZER_FILES = [["vocab.json", "merges.txt"], ["tokenizer.json"]]
_WEIGHT_FILES = [["model.safetensors"], ["pytorch_model.bin"]]

_START_TOKEN, _END_TOKEN = "<|startoftext|>", "<|endoftext|>"
_WORD_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+"
_HEAD_MODULES = ["layer_norm", *(f"box_head.dense{index}" for index in range(3))]
_HEAD_MODULES += [f"class_head.{name}" for name in ("dense0", "logit_shift", "logit_scale")]
_LAYER_MODULES = ["layer_norm1", "layer_norm2", "mlp.fc1", "mlp.fc2"]
_LAYER_MODULES += [f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")]


@dataclass(frozen=True)
class OwlVitEncoderConfig:
    num_layers: int
    num_heads: int
    norm_eps: float


class ModelFiles:
    """The config, tokenizer and weights of the model `name_or_path`.

    The constructor downloads missing files and validates the model type and the weight names. It
    reads no safetensors data.
    """

    def __init__(self, name_or_path: str) -> None:
        self.name = name_or_path
        with wrap_load_errors(self.name):
            [config_file] = fetch_model_files(self.name, _CONFIG_FILES)
            config = json.loads(config_file.read_bytes())
            self.model_type = config.get("model_type")
            if self.model_type not in ("owlvit", "owlv2"):
                raise InputError(
                    f"{self.name} is a {self.model_type} model. Pass an OWL-ViT or OWLv2 detector, "
                    "or omit the model to use the default."
                )
            self.text_config = self._parse_encoder_config(config["text_config"], 8)
            self.vision_config = self._parse_encoder_config(config["vision_config"], 12)
            tokenizer_files = fetch_model_files(self.name, _TOKENIZER_FILES)
            self.tokenizer = _build_tokenizer(tokenizer_files)
            max_length = config["text_config"].get("max_position_embeddings", 16)
            self.tokenizer.enable_truncation(max_length)
            [weights_file] = fetch_model_files(self.name, _WEIGHT_FILES)
            stored_keys, self._read_tensor = _open_weights(weights_file)
        self.files = [config_file, *tokenizer_files, weights_file]
        required_keys = {*self._get_text_keys().values(), *self._get_vision_keys().values()}
        if missing_keys := required_keys - {*stored_keys}:
            raise InputError(
                f"{self.name} lacks weights, such as {min(missing_keys)}. Download it again."
            )

    def read_text_weights(self) -> dict[str, np.ndarray]:
        """Return the state dict of Transformers' text model, plus `projection.weight`."""
        return {name: self._read_tensor(key) for name, key in self._get_text_keys().items()}

    def read_vision_weights(self) -> dict[str, np.ndarray]:
        """Return the state dict of Transformers' vision model, plus the box and class heads."""
        return {name: self._read_tensor(key) for name, key in self._get_vision_keys().items()}

    def _get_text_keys(self) -> dict[str, str]:
        names = _list_encoder_keys(self.text_config, "final_layer_norm")
        names += ["embeddings.token_embedding.weight"]
        projection_keys = {"projection.weight": f"{self.model_type}.text_projection.weight"}
        return {name: f"{self.model_type}.text_model.{name}" for name in names} | projection_keys

    def _get_vision_keys(self) -> dict[str, str]:
        names = _list_encoder_keys(self.vision_config, "pre_layernorm", "post_layernorm")
        names += ["embeddings.patch_embedding.weight", "embeddings.class_embedding"]
        head_keys = {name: name for name in _list_parameter_keys(_HEAD_MODULES)}
        return {name: f"{self.model_type}.vision_model.{name}" for name in names} | head_keys

    def _parse_encoder_config(
        self, config: dict[str, Any], default_num_heads: int
    ) -> OwlVitEncoderConfig:
        if config.get("hidden_act", "quick_gelu") != "quick_gelu":
            raise InputError(
                f"{self.name} has hidden_act={config['hidden_act']!r}, but only CLIP's quick_gelu "
                "is supported. Pass another detector, or omit the model to use the default."
            )
        return OwlVitEncoderConfig(
            config.get("num_hidden_layers", 12),
            config.get("num_attention_heads", default_num_heads),
            config.get("layer_norm_eps", 1e-5),
        )


def _list_encoder_keys(config: OwlVitEncoderConfig, *norm_names: str) -> list[str]:
    layers = [f"encoder.layers.{index}" for index in range(config.num_layers)]
    modules = [f"{layer}.{module}" for layer in layers for module in _LAYER_MODULES]
    return [*_list_parameter_keys([*modules, *norm_names]), "embeddings.position_embedding.weight"]


def _list_parameter_keys(modules: list[str]) -> list[str]:
    return [f"{module}.{parameter}" for module in modules for parameter in ("weight", "bias")]


def _open_weights(path: Path) -> tuple[Collection[str], Callable[[str], np.ndarray]]:
    """Return the tensor keys in `path`, and a function that reads one tensor as float32."""
    if path.suffix == ".safetensors":
        reader = safe_open(path, "numpy")
        keys = reader.keys()
        if all(reader.get_slice(key).get_dtype() != "BF16" for key in keys):
            return keys, lambda key: reader.get_tensor(key).astype(np.float32, copy=False)
    import torch  # NumPy reads neither bfloat16 nor PyTorch's pickle format

    state_dict = torch.load(str(path), map_location="cpu", weights_only=True)
    return state_dict.keys(), lambda key: state_dict[key].float().numpy()


def _build_tokenizer(files: list[Path]) -> Tokenizer:
    """Build CLIP's tokenizer. Start and end tokens that occur in the input are treated as text."""
    if len(files) == 1:
        bpe_model = Tokenizer.from_file(str(files[0])).model
    else:
        bpe_model = models.BPE.from_file(*map(str, files), end_of_word_suffix="</w>")
    tokenizer = Tokenizer(bpe_model)
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORD_PATTERN), "removed", invert=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False),
        ]
    )
    special_tokens = [(token, tokenizer.token_to_id(token)) for token in (_START_TOKEN, _END_TOKEN)]
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{_START_TOKEN} $A {_END_TOKEN}", special_tokens=special_tokens
    )
    return tokenizer
