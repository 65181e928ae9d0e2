"""Saving and loading networks. The native format is safetensors with the config as metadata."""

import zipfile
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError
from torch import Tensor
from torch.overrides import TorchFunctionMode

from egoground.errors import InputError
from egoground.networks.backbones.text import TextEncoder
from egoground.networks.config import NetworkConfig
from egoground.networks.network import Network, build_model
from egoground.networks.official_checkpoints import read_official_checkpoint
from egoground.utils.safetensors_io import ChecksumError, load_tensors, save_tensors

FORMAT = "egoground-network"
VERSION = "1"

CONFIG_ADAPTER = TypeAdapter(NetworkConfig)
"""Serializes a config with `dump_json` and parses one with `validate_json`."""


def save_network(network: Network, path: Path, dtype: torch.dtype = torch.float32) -> None:
    """Write `network` to `path` in `dtype`. A frozen pretrained text encoder is not stored."""
    weights = {
        name: tensor.to(dtype) if tensor.is_floating_point() else tensor
        for name, tensor in get_checkpoint_state(network).items()
    }
    config_json = CONFIG_ADAPTER.dump_json(network.config).decode()
    save_tensors(weights, path, {"format": FORMAT, "version": VERSION, "config": config_json})


def load_network(path: Path) -> Network:
    """Load a native or official checkpoint on the CPU, in eval mode. All tensors must match."""
    try:
        if zipfile.is_zipfile(path):
            config, weights = read_official_checkpoint(path)
            # Memory-mapped tensors would change if the file were overwritten.
            weights = {name: tensor.clone() for name, tensor in weights.items()}
        else:
            config, weights = _read_native_checkpoint(path)
    except OSError as error:
        raise InputError(f"Cannot read the checkpoint {path} ({error}).") from error
    # Random initialization would take seconds, and double the peak memory.
    with torch.device("meta"), _SkipNormalInit():
        network = build_model(config)
    state = _conform_weights(path, weights, get_checkpoint_state(network))
    network.load_state_dict(state, strict=False, assign=True)
    return network.eval()


class _SkipNormalInit(TorchFunctionMode):
    """Skip `normal_`: on the meta device it imports PyTorch's compiler, which takes a second."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.init.normal_:
            return kwargs["tensor"]
        return func(*args, **kwargs or {})


def get_checkpoint_state(network: Network) -> dict[str, Tensor]:
    """Return the state dict, without a frozen text encoder that loads from `config.text.name`."""
    text = network.config.text
    has_text_encoder = isinstance(getattr(network, "text_encoder", None), TextEncoder)
    omits_text_encoder = has_text_encoder and text.frozen and text.shape is None
    return {
        name: tensor
        for name, tensor in network.state_dict().items()
        if not (omits_text_encoder and name.startswith("text_encoder."))
    }


def _read_native_checkpoint(path: Path) -> tuple[NetworkConfig, dict[str, Tensor]]:
    try:
        weights, metadata = load_tensors(path)
    except SafetensorError as error:
        raise InputError(
            f"{path} is truncated or is not a checkpoint ({error}). Copy it again, or pass a "
            ".safetensors file written by egoground or an official .pth file."
        ) from error
    except ChecksumError as error:
        raise InputError(
            f"{path} is corrupt: {error}. Copy it again. If you edited it deliberately, remove "
            "that key from its metadata."
        ) from error
    if metadata.get("format") != FORMAT:
        raise InputError(
            f"{path} has no egoground config in its metadata. Pass a file written by egoground."
        )
    if metadata.get("version") != VERSION:
        raise InputError(
            f"{path} has format version {metadata.get('version')}, but this egoground supports "
            f"version {VERSION}. Upgrade egoground."
        )
    try:
        return CONFIG_ADAPTER.validate_json(metadata.get("config", "")), weights
    except ValidationError as error:
        first_error = error.errors()[0]
        field_path = ".".join(map(str, first_error["loc"]))
        raise InputError(
            f"{path} has an invalid config ({field_path}: {first_error['msg']}). If a newer "
            "egoground wrote it, upgrade."
        ) from error


def _conform_weights(
    path: Path, weights: dict[str, Tensor], expected_state: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Validate `weights` against `expected_state`, and convert them to its shapes and dtypes.

    Dimensions of size 1 may differ: official checkpoints store linear layers as 1x1 convolutions.
    """
    errors = [f"{name} is missing" for name in expected_state if name not in weights]
    errors += [f"{name} is unexpected" for name in weights if name not in expected_state]
    errors += [
        f"{name} has shape {tuple(weights[name].shape)}, not {tuple(expected.shape)}"
        for name, expected in expected_state.items()
        if name in weights and weights[name].squeeze().shape != expected.squeeze().shape
    ]
    if errors:
        raise InputError(
            f"{path} does not match its network's state dict: {'; '.join(errors[:3])} "
            f"({len(errors)} in total). Pass a checkpoint of an unmodified architecture."
        )
    return {
        name: weights[name].reshape(expected.shape).to(expected.dtype)
        for name, expected in expected_state.items()
    }
