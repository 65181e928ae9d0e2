"""Named checkpoints: the packaged `small`, and EmbodiedScan's, which are downloaded once."""

import sys
import zipfile
from pathlib import Path

from platformdirs import user_cache_path

from egoground.errors import InputError
from egoground.utils.file_io import write_atomically
from egoground.utils.logging import logger

BASE_URL = "https://download.openmmlab.com/mim-example/embodiedscan/"

OFFICIAL_FILENAMES = {
    "embodiedscan-mini": "mv-grounding.pth",
    "embodiedscan-full": "mv-grounding-full.pth",
    "embodiedscan-complex": "mv-grounding-complex.pth",
    "embodiedscan-detector": "mv-3ddet.pth",
}

SMALL_CHECKPOINT_PATH = Path(__file__).with_name("small.safetensors")
PRETRAINED_NAMES = ("small", *OFFICIAL_FILENAMES)

_TIMEOUT_S = 60
_CHUNK_BYTES = 1 << 20


def fetch_checkpoint(name: str) -> Path:
    """Return the local path of `name`, one of `PRETRAINED_NAMES`, and download it if necessary."""
    if name == "small":
        return SMALL_CHECKPOINT_PATH
    path = user_cache_path("egoground") / "checkpoints" / OFFICIAL_FILENAMES[name]
    if not path.is_file():
        logger.warning(
            f"{name} comes from the authors of EmbodiedScan, whose data and project are for "
            "non-commercial use only (CC BY-NC-SA 4.0)."
        )
        url = BASE_URL + path.name
        try:
            _download_checkpoint(url, path)
        except OSError as error:  # includes all exceptions of `requests`
            raise InputError(
                f"Cannot download {url} to {path.parent} ({error}). Retry, or download the file "
                "manually and pass its path as the model."
            ) from error
    return path


def _download_checkpoint(url: str, path: Path) -> None:
    import pooch  # slow to import

    logger.info(f"Downloading {path.name}")
    shows_progress = sys.stderr.isatty() or "ipykernel" in sys.modules
    downloader = pooch.HTTPDownloader(shows_progress, _CHUNK_BYTES, timeout=_TIMEOUT_S)
    # `pooch.retrieve` validates only by hash, and none is published.
    with write_atomically(path) as temp_path:
        downloader(url, temp_path, None)
        # A zip's index is at its end, so this detects a truncated transfer and a login page.
        if not zipfile.is_zipfile(temp_path):
            raise OSError("the response is truncated or is not a checkpoint")
