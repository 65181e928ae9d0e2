"""Loading of pretrained models and tokenizers by Hugging Face name or local directory."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import RemoteEntryNotFoundError

from egoground.errors import InputError
from egoground.utils.logging import logger

_TIMEOUT_S = 10


def find_local_directory(name_or_path: str) -> Path | None:
    """Return the local directory of the model, which may be incomplete, or None if it has none."""
    if Path(name_or_path).is_dir():
        return Path(name_or_path).absolute()
    with wrap_load_errors(name_or_path):
        config_path = huggingface_hub.try_to_load_from_cache(name_or_path, "config.json")
    return Path(config_path).parent if isinstance(config_path, str) else None


def load_from_hub(cls: Any, name_or_path: str, **kwargs: Any) -> Any:
    """Call `cls.from_pretrained` on local files, or else download them. Remote code is not run."""

    def load_component(local_files_only: bool) -> Any:
        with _disable_loading_bar():
            component = cls.from_pretrained(
                name_or_path,
                trust_remote_code=False,
                local_files_only=local_files_only,
                **kwargs,
            )
        # Without its files, a tokenizer is silently built from only its special tokens.
        if hasattr(component, "get_vocab") and len(component) <= len(
            component.added_tokens_decoder
        ):
            raise FileNotFoundError("its tokenizer's files are missing")
        return component

    with wrap_load_errors(name_or_path):
        if find_local_directory(name_or_path):
            try:
                return load_component(local_files_only=True)
            except (OSError, ValueError):
                if Path(name_or_path).is_dir():
                    raise
        _announce_download(name_or_path)
        return load_component(local_files_only=False)


def fetch_model_files(name_or_path: str, candidate_sets: list[list[str]]) -> list[Path]:
    """Return the first of `candidate_sets` that exists locally, or else that can be downloaded."""
    if directory := find_local_directory(name_or_path):
        for names in candidate_sets:
            if all((directory / name).is_file() for name in names):
                return [directory / name for name in names]
    if not Path(name_or_path).is_dir():
        _announce_download(name_or_path, candidate_sets[0][0])
        for names in candidate_sets:
            with suppress(RemoteEntryNotFoundError):
                return [Path(huggingface_hub.hf_hub_download(name_or_path, name)) for name in names]
    raise FileNotFoundError(f"it has no {' or '.join(names[0] for names in candidate_sets)}")


def _announce_download(name: str, description: str = "files") -> None:
    # Downloads retry for minutes, so first check connectivity with a single request.
    url = huggingface_hub.hf_hub_url(name, "config.json")
    huggingface_hub.get_hf_file_metadata(url, timeout=_TIMEOUT_S)
    logger.info(f"Fetching {description} of {name}, which later runs read from the cache.")


@contextmanager
def _disable_loading_bar() -> Iterator[None]:
    """Hide the weight loading bar. Transformers' global switch would also hide download bars."""
    from transformers.utils.logging import set_tqdm_hook

    previous_hook = set_tqdm_hook(
        lambda tqdm, args, kwargs: tqdm(*args, **kwargs | {"disable": True})
    )
    try:
        yield
    finally:
        set_tqdm_hook(previous_hook)


@contextmanager
def wrap_load_errors(name_or_path: str) -> Iterator[None]:
    """Convert any failure to download or read the model into an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # network, disk and parser errors share no base class
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise InputError(
            f"The model {name_or_path} could not be downloaded or loaded ({cause}). "
            "Check the name and the connection, or pass a directory that contains it (for a "
            "detector, with --model)."
        ) from error
