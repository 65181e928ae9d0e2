"""Resolution of a model name or path to a grounder."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from egoground.errors import InputError
from egoground.grounders.base import Grounder, Scene
from egoground.networks.pretrained import PRETRAINED_NAMES, fetch_checkpoint
from egoground.utils.cache.keys import compute_digest, compute_file_fingerprint
from egoground.utils.cache.store import DiskCache, get_user_cache

if TYPE_CHECKING:
    from egoground.ensemble.box_fusion import WeightedBoxFusion

_HUB_NAME_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_CHECKPOINT_SUFFIXES = (".pth", ".pt", ".ckpt", ".safetensors")


def load(
    model: str | Path | Sequence[str | Path] | None = None,
    device: str | None = None,
    *,
    cache: DiskCache | None = None,
) -> Grounder[Scene]:
    """Load a grounder, downloading its weights on first use.

    `model` is one of:

    - None or "default": the open-vocabulary grounder, which needs no training.
    - The Hugging Face name or directory of an OWL-ViT or OWLv2 detector for that grounder.
    - "small", or "embodiedscan-" followed by "mini", "full", "complex" or "detector".
    - The path of a checkpoint file.
    - A list of the above, or a .json file from `egoground ensemble`: their ensemble.

    `device` is a PyTorch device name; the default is the accelerator if there is one, else "cpu".
    `cache` stores encoded scenes; the default is set by EGOGROUND_CACHE at the time of this call.
    Raises `InputError` if the model or the device cannot be used.
    """
    cache = cache or get_user_cache()
    grounder: Grounder[Any]
    if not isinstance(model, str | Path | None) or _is_ensemble_file(model):
        from egoground.ensemble.grounder import EnsembleGrounder

        members, box_fusion = _resolve_ensemble(model or [])
        grounders = [load(member, device, cache=cache) for member in members]
        grounder = EnsembleGrounder(grounders, box_fusion.weights, box_fusion.min_iou)
    elif model is not None and model != "default" and (checkpoint := _resolve_checkpoint(model)):
        from egoground.grounders.network import load_network_grounder

        grounder = load_network_grounder(checkpoint, device, cache)
    else:
        from egoground.grounders.open_vocab.grounder import OpenVocabGrounder

        grounder = OpenVocabGrounder.load(model, device, cache)
    return cast("Grounder[Scene]", grounder)


def resolve_ensemble_member(model: str) -> str | Path:
    """Validate `model` without a download. Return a `Path` if it is a file or directory."""
    if _is_ensemble_file(model):
        raise InputError(f"{model} is an ensemble or a result list. Name single models.")
    if model == "default" or model in PRETRAINED_NAMES:
        return model
    _resolve_checkpoint(model)
    return Path(model) if Path(model).exists() else model


def compute_model_fingerprint(model: str | Path | None) -> str:
    """Return a string that changes with the weights of `model`, which must have been loaded."""
    if model is None or model == "default":
        return "default"
    if _is_ensemble_file(model):
        members, box_fusion = _resolve_ensemble(model)
        settings = [box_fusion.weights, box_fusion.min_iou]
        return compute_digest(settings, *map(compute_model_fingerprint, members))
    if checkpoint := _resolve_checkpoint(model):
        return compute_file_fingerprint([checkpoint])
    model_files = filter(Path.is_file, Path(model).glob("*"))
    return compute_digest(str(model), compute_file_fingerprint(model_files))


def _is_ensemble_file(model: str | Path | None) -> bool:
    return str(model).lower().endswith(".json")


def _resolve_ensemble(
    ensemble: str | Path | Sequence[str | Path],
) -> tuple[Sequence[str | Path], "WeightedBoxFusion"]:
    """Return the members and the fusion settings of an ensemble file or a list of models."""
    from egoground.ensemble.box_fusion import WeightedBoxFusion
    from egoground.ensemble.config_file import read_ensemble_config

    if not isinstance(ensemble, str | Path):
        return ensemble, WeightedBoxFusion.from_model_count(len(ensemble))
    members, box_fusion = read_ensemble_config(Path(ensemble))
    if any(map(_is_ensemble_file, members)):
        raise InputError(f"{ensemble} names another ensemble. Name single models.")
    return members, box_fusion


def _resolve_checkpoint(model: str | Path) -> Path | None:
    """Return the checkpoint file that `model` names, or None if it names a 2D detector."""
    if isinstance(model, str) and model in PRETRAINED_NAMES:
        return fetch_checkpoint(model)
    path = Path(model)
    if path.is_file():
        return path
    if (path / "config.json").is_file():
        return None
    if path.is_dir():
        raise InputError(
            f"{model} is a directory with no detector (config.json) in it. Pass a checkpoint file."
        )
    if isinstance(model, Path) or path.suffix in _CHECKPOINT_SUFFIXES:
        raise InputError(f"The checkpoint {model} does not exist. Check the path.")
    if _HUB_NAME_PATTERN.fullmatch(model):
        return None
    raise InputError(
        f"There is no model or file called {model!r}. Choose default, "
        f"{', '.join(PRETRAINED_NAMES)}, the hub name or directory of an OWL-ViT or OWLv2 "
        "detector, or a checkpoint file."
    )
