"""Initialization of a network from the checkpoint of a possibly different architecture."""

from pathlib import Path

from torch import Tensor

from egoground.errors import InputError
from egoground.networks.checkpoints import get_checkpoint_state, load_network
from egoground.networks.network import Network
from egoground.networks.pretrained import PRETRAINED_NAMES, fetch_checkpoint
from egoground.utils.logging import logger


def find_checkpoint(name_or_path: str | Path) -> Path:
    if name_or_path in PRETRAINED_NAMES:
        return fetch_checkpoint(str(name_or_path))
    if not (path := Path(name_or_path).expanduser()).is_file():
        raise InputError(
            f"There is no checkpoint {path}. Pass a file, such as a run's best.safetensors, or one "
            f"of {', '.join(PRETRAINED_NAMES)}."
        )
    return path


def load_compatible_modules(
    network: Network, checkpoint_path: Path, load_detector_neck: bool = True
) -> list[str]:
    """Copy the modules of `checkpoint_path` whose shapes match `network`, and return their names.

    A module with any shape mismatch is skipped entirely, because a partially loaded backbone is
    worse than a new one. Tensors missing from the checkpoint keep their initial values.
    """
    source_network = load_network(checkpoint_path)
    source_state, target_state = get_checkpoint_state(source_network), get_checkpoint_state(network)
    state_by_module: dict[str, dict[str, Tensor]] = {}
    for key in target_state:
        module_state = state_by_module.setdefault(_get_module_name(key), {})
        if key in source_state:
            module_state[key] = source_state[key]

    source, target = source_network.config, network.config
    excluded_modules = set()
    if source.detector and not target.detector and not load_detector_neck:
        excluded_modules |= {name for name in state_by_module if name.startswith("trunk.neck")}
    if (target.detector and target.detector.names) != (source.detector and source.detector.names):
        excluded_modules.add("trunk.neck.classify")
    if target.text.name != source.text.name:  # shapes cannot distinguish RoBERTa from CLIP
        excluded_modules |= {"text_encoder", "text_projection"}
    compatible_modules = [
        name
        for name, module_state in state_by_module.items()
        if module_state
        and name not in excluded_modules
        and all(tensor.shape == target_state[key].shape for key, tensor in module_state.items())
    ]
    if not {"trunk.image_encoder", "trunk.point_encoder"} & set(compatible_modules):
        raise InputError(
            f"No backbone in {checkpoint_path} matches the tensor shapes of this network. Use the "
            "preset that the checkpoint was trained with, or pass --same-network."
        )
    for name in compatible_modules:
        network.load_state_dict(state_by_module[name], strict=False)
    skipped_modules = [name for name in state_by_module if name not in compatible_modules]
    logger.info(
        f"Loaded from {checkpoint_path}: {', '.join(compatible_modules)}. "
        f"Not loaded: {', '.join(skipped_modules) or 'none'}."
    )
    return compatible_modules


def _get_module_name(state_key: str) -> str:
    """Return the prefix of `state_key` that names the module loaded or skipped as a unit."""
    depth = 3 if state_key.startswith("trunk.neck.") else 2 if state_key.startswith("trunk.") else 1
    return ".".join(state_key.split(".")[:depth])
