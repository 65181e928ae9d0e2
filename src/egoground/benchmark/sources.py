"""Image locations and depth units of the source datasets.

Cameras always come from the info file. Images come from the files that it lists or, if those have
not been extracted, from ScanNet's `.sens` or 3RScan's `sequence.zip`.
"""

import posixpath
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
from jaxtyping import Float
from PIL import Image

from egoground.benchmark.infos import ScanInfo
from egoground.errors import InputError
from egoground.io.formats import sens
from egoground.io.parsing.file_store import FileEntry, FileStore
from egoground.io.parsing.images import ColorImage, decode_depth, probe_image_size
from egoground.io.raw_scan import RawFrame
from egoground.rgbd.scan import Frame

_ARCHIVE_PATHS = {"scannet": "scannet/scans/{0}/{0}.sens", "3rscan": "3rscan/{0}/sequence.zip"}

_FrameLoaders = tuple[Callable[[], Image.Image], Callable[[], np.ndarray]]
"""Loaders of one frame's color image and raw depth."""


def get_depth_units_per_m(source: str) -> float:
    """Return the depth scale of `source`, which the info file does not store."""
    return 4000.0 if source == "matterport3d" else 1000.0


def find_missing_file(root: Path, info: ScanInfo) -> str | None:
    """Return the scan's first missing file. A `.sens` is not checked: that needs a full read."""
    if not info.color_paths:
        return f"{info.name} (no frame has a pose)"
    if (archive := _find_archive(root, info)) is None:
        return _find_unextracted_file(root, info)
    if archive.suffix == ".sens":
        return None
    try:
        member_names = {entry.relative_path for entry in FileStore.from_path(archive).entries}
    except (OSError, InputError):
        return f"{archive.relative_to(root)} (corrupt)"
    for filename in map(posixpath.basename, _get_image_paths(info)):
        if filename not in member_names:
            return f"{archive.relative_to(root)}/{filename}"
    return None


def list_image_files(root: Path, info: ScanInfo) -> list[Path]:
    archive = _find_archive(root, info)
    return [archive] if archive else [root / path for path in _get_image_paths(info)]


def open_frames(root: Path, info: ScanInfo) -> list[Frame]:
    archive, units_per_m = _find_archive(root, info), get_depth_units_per_m(info.source)
    paths = zip(info.color_paths, info.depth_paths, strict=True)
    if archive is None:
        loaders = [_make_file_loaders(*(FileEntry(root, path) for path in pair)) for pair in paths]
    elif archive.suffix == ".sens":
        raw_frames = {frame.name: frame for frame in sens.read_sens(archive).raw_frames}
        loaders = [_make_sens_loaders(archive, raw_frames, Path(path).stem) for path, _ in paths]
    else:
        names = (map(posixpath.basename, pair) for pair in paths)
        loaders = [
            _make_file_loaders(*(FileEntry(archive, name, True) for name in pair)) for pair in names
        ]
    return [
        Frame(
            posixpath.basename(info.color_paths[index]),
            load_color,
            partial(_load_depth_m, load_depth, units_per_m),
            info.K_color[index],
            info.K_depth[index],
            info.T_room_cams[index],
        )
        for index, (load_color, load_depth) in enumerate(loaders)
    ]


def _get_image_paths(info: ScanInfo) -> tuple[str, ...]:
    return *info.color_paths, *info.depth_paths


def _find_archive(root: Path, info: ScanInfo) -> Path | None:
    if info.source not in _ARCHIVE_PATHS:
        return None
    archive = root / _ARCHIVE_PATHS[info.source].format(info.name.partition("/")[2])
    return archive if archive.is_file() and _find_unextracted_file(root, info) else None


def _find_unextracted_file(root: Path, info: ScanInfo) -> str | None:
    @cache
    def list_filenames(directory: str) -> set[str]:
        # One listing is much faster than a stat per file, especially on a network file system.
        try:
            return {path.name for path in (root / directory).iterdir()}
        except OSError:
            return set()

    for path in _get_image_paths(info):
        directory, filename = posixpath.split(path)
        if filename not in list_filenames(directory):
            return path
    return None


def _make_file_loaders(color: FileEntry, depth: FileEntry) -> _FrameLoaders:
    return partial(_load_color, color), partial(_load_depth, depth)


def _load_color(entry: FileEntry) -> Image.Image:
    return ColorImage(entry, probe_image_size([entry])).load_pixels()


def _load_depth(entry: FileEntry) -> np.ndarray:
    return decode_depth(entry.read_bytes(), entry)


def _make_sens_loaders(path: Path, raw_frames: dict[str, RawFrame], name: str) -> _FrameLoaders:
    if name not in raw_frames:
        raise InputError(f"{path} is truncated, or has no frame {name}. Download it again.")
    return raw_frames[name].color.load_pixels, raw_frames[name].depth.load_pixels


def _load_depth_m(
    load_raw: Callable[[], np.ndarray], units_per_m: float
) -> Float[np.ndarray, "h w"]:
    """Load depth in meters. Only 0 is invalid: the benchmark has no maximum range."""
    return load_raw().astype(np.float32) / np.float32(units_per_m)
