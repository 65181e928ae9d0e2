"""Generation of a dataset of rendered rooms. Requires the `synth` extra; see docs/synth.md."""

import hashlib
import json
import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
from PIL import Image

from egoground.benchmark.writing import write_scan
from egoground.datagen.dataset_directory import (
    RECORD_FILENAME,
    SplitCounts,
    acquire_dataset_directory,
    list_split_scans,
    read_record,
    write_notice,
    write_split,
)
from egoground.errors import InputError
from egoground.io.frame_sampling import sample_uniform_indices
from egoground.language.generation import SceneObjects, generate_descriptions
from egoground.language.spatial.room import AABB
from egoground.synth.catalogue import ModelCatalog, Split
from egoground.synth.credits import format_credits
from egoground.synth.furnishing import sample_room
from egoground.synth.scanning import simulate_scan
from egoground.utils.file_io import write_file, write_image
from egoground.utils.logging import format_count, logger, track_progress
from egoground.utils.output_directory import Manifest, read_manifest, write_manifest
from egoground.utils.workers import exit_with_parent

FORMAT, VERSION = "egoground-synth", 1
MANIFEST_FILENAME = "synth.json"
CONTACT_SHEET_FILENAME = "contact_sheet.png"
CREDITS_FILENAME = "CREDITS.md"
DEFAULT_ROOM_COUNTS: dict[Split, int] = {"train": 200, "val": 40}
_SHEET_ROOM_COUNT, _SHEET_VIEW_COUNT, _SHEET_WIDTH_PX = 8, 6, 256

_RoomKey = tuple[Split, int]
"""A room's split, and its index in that split."""


@dataclass(frozen=True)
class SynthSettings:
    """With the split, room index and model catalog, determines a room. Stored in synth.json."""

    seed: int = 0
    views: int = 18
    width: int = 512
    height: int = 384
    sentences: int = 150
    val_sentences: int = 20


def render_dataset(
    root: Path,
    requested_counts: dict[Split, int | None],
    settings: SynthSettings,
    furniture_directory: Path | None,
    worker_count: int,
    shrink: bool = False,
) -> dict[Split, SplitCounts]:
    """Render the rooms missing from `root`. `furniture_directory=None` uses built-in models.

    A requested count of None keeps the dataset's count. A split loses rooms only if `shrink`.
    """
    catalog = _load_catalog(furniture_directory)
    model_keys = sorted(source.key for source in catalog.sources)
    catalog_hash = hashlib.sha256("\n".join(model_keys).encode()).hexdigest()[:16]
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "settings": asdict(settings),
        "models": catalog_hash,
    }

    def compare_catalogs(stored_manifest: Manifest) -> list[str]:
        is_same_catalog = stored_manifest["models"] == catalog_hash
        return [] if is_same_catalog else ["other models (--furniture, --shapes)"]

    manifest_path = root / MANIFEST_FILENAME
    with acquire_dataset_directory(manifest_path, manifest, compare_catalogs) as directory:
        stored_manifest = read_manifest(manifest_path) or manifest
        room_counts = _resolve_room_counts(root, requested_counts, stored_manifest, shrink)
        write_manifest(manifest_path, stored_manifest | {"rooms": room_counts})
        write_notice(root / CREDITS_FILENAME, format_credits(catalog))
        room_keys = [(split, i) for split, count in room_counts.items() for i in range(count)]
        missing_keys = [key for key in room_keys if not _get_record_path(root, *key).is_file()]
        render_room = partial(_render_room, root, settings, furniture_directory)
        _render_rooms(render_room, missing_keys, worker_count)
        counts_by_split = {}
        for split, room_count in room_counts.items():
            # Rooms with an index of `room_count` or more stay on disk but are not listed.
            record_paths = [_get_record_path(root, split, index) for index in range(room_count)]
            counts_by_split[split] = write_split(directory, split, record_paths, catalog.labels)
        with directory.replace_file(CONTACT_SHEET_FILENAME) as sheet_path:
            write_image(sheet_path, _draw_contact_sheet(root, room_keys[:_SHEET_ROOM_COUNT]), "PNG")
        return counts_by_split


def _resolve_room_counts(
    root: Path, requested_counts: dict[Split, int | None], manifest: Manifest, shrink: bool
) -> dict[Split, int]:
    listed_counts = {split: len(list_split_scans(root, split)) for split in requested_counts}
    # Release 0.1.0 stored no counts in the manifest.
    default_counts = manifest.get("rooms") or (
        listed_counts if any(listed_counts.values()) else DEFAULT_ROOM_COUNTS
    )
    room_counts = {}
    for split, requested_count in requested_counts.items():
        room_counts[split] = default_counts[split] if requested_count is None else requested_count
        if room_counts[split] < listed_counts[split] and not shrink:
            logger.warning(
                f"The {split} split keeps its {format_count(listed_counts[split], 'room')}. "
                f"Add --shrink to reduce it to {room_counts[split]:,}."
            )
            room_counts[split] = listed_counts[split]
    if not any(room_counts.values()):
        raise InputError("--rooms and --val-rooms are both 0. Set at least one to 1 or more.")
    return room_counts


def _render_rooms(render_room: partial[None], room_keys: list[_RoomKey], worker_count: int) -> None:
    worker_count = min(worker_count, len(room_keys))
    description = f"Rendering {format_count(len(room_keys), 'room')}"
    if worker_count <= 1:
        for room_key in track_progress(room_keys, description) if room_keys else ():
            render_room(room_key)
        return
    # Workers read these variables at startup. Each has one core, so more threads only contend.
    for library in ("OMP", "OPENBLAS", "MKL"):
        os.environ.setdefault(f"{library}_NUM_THREADS", "1")
    spawn_context = multiprocessing.get_context("spawn")
    executor = ProcessPoolExecutor(worker_count, spawn_context, _initialize_worker)
    try:
        for _ in track_progress(executor.map(render_room, room_keys), description, len(room_keys)):
            pass
    except BrokenProcessPool as error:
        raise InputError(
            "A worker was killed, most likely for lack of memory. Run again with fewer --workers; "
            "the finished rooms are kept."
        ) from error
    finally:
        executor.shutdown(cancel_futures=True)


def _initialize_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    exit_with_parent()


@cache
def _load_catalog(furniture_directory: Path | None) -> ModelCatalog:
    return ModelCatalog.from_directory(furniture_directory)


def _make_scan_name(split: Split, room_index: int) -> str:
    return f"rendered/{split}{room_index:06}"


def _get_record_path(root: Path, split: Split, room_index: int) -> Path:
    return root / _make_scan_name(split, room_index) / RECORD_FILENAME


def _render_room(
    root: Path, settings: SynthSettings, furniture_directory: Path | None, room_key: _RoomKey
) -> None:
    split, room_index = room_key
    rng = np.random.default_rng([settings.seed, split == "val", room_index])
    layout = sample_room(_load_catalog(furniture_directory), split, rng)
    scan = simulate_scan(layout, settings.views, (settings.width, settings.height), rng)
    boxes, labels = layout.room.boxes, [item.label for item in layout.room.items]
    bounds = AABB(layout.size * (-0.5, -0.5, 0), layout.size * (0.5, 0.5, 1))
    objects = SceneObjects(
        boxes, labels, scan.mean_colors, scan.visible, layout.front_directions, bounds
    )
    sentence_count = settings.sentences if split == "train" else settings.val_sentences
    scan_name = _make_scan_name(split, room_index)
    descriptions = generate_descriptions(objects, sentence_count, rng, split)
    sentences = [description.to_record(scan_name) for description in descriptions]

    # Objects visible in no view are not annotated, because they cannot be detected.
    visible_ids = np.flatnonzero(scan.visible).tolist()
    for sentence in sentences:
        sentence["distractor_ids"] = [i for i in sentence["distractor_ids"] if i in visible_ids]
    visible_labels = [labels[index] for index in visible_ids]
    entry = write_scan(root, scan_name, scan.views, boxes[visible_ids], visible_labels, visible_ids)
    record = {"kind": layout.room_type, "entry": entry, "sentences": sentences}
    write_file(_get_record_path(root, split, room_index), json.dumps(record))


def _draw_contact_sheet(root: Path, room_keys: list[_RoomKey]) -> Image.Image:
    """Draw a grid of view thumbnails, with one row per room of `room_keys`."""
    grid_rows = []
    for room_key in room_keys:
        image_entries = read_record(_get_record_path(root, *room_key))["entry"]["images"]
        thumbnails = []
        for index in sample_uniform_indices(len(image_entries), _SHEET_VIEW_COUNT):
            with Image.open(root / image_entries[index]["img_path"]) as image:
                image.thumbnail((_SHEET_WIDTH_PX, _SHEET_WIDTH_PX))
                padding_px = ((2, 2), (2, 2), (0, 0))
                thumbnails.append(np.pad(np.asarray(image), padding_px, constant_values=255))
        grid_rows.append(np.hstack(thumbnails))
    return Image.fromarray(np.vstack(grid_rows))
