"""Reader of the info file, which has the cameras and boxes of each scan."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from egoground.benchmark.safe_pickle import read_pickle
from egoground.benchmark.shared_memory import SharedMemoryList
from egoground.errors import InputError

FORMAT, VERSION = "egoground-infos", 1
"""Stored in the `metainfo` of files that `write_infos` writes. Official files have neither."""
NON_DETECTION_CLASSES = frozenset({"wall", "ceiling", "floor", "object"})

_DEPTH_INTRINSICS_KEYS = ("depth_cam2img", "cam2depth", "depth2img")
_PARSE_ERRORS = (LookupError, TypeError, ValueError, AttributeError, OverflowError)


@dataclass(frozen=True, eq=False)
class ScanInfo:
    """The cameras and objects of one scan, in its axis-aligned frame (the room frame)."""

    name: str
    color_paths: tuple[str, ...]
    depth_paths: tuple[str, ...]
    T_room_cams: Float[np.ndarray, "frames 4 4"]
    K_color: Float[np.ndarray, "frames 3 3"]
    K_depth: Float[np.ndarray, "frames 3 3"]
    boxes: Float[np.ndarray, "objects 9"]
    labels: Int[np.ndarray, "objects"]
    """Indices into `Categories.names`."""
    ids: Int[np.ndarray, "objects"]
    """The `bbox_id` by which sentence files refer to each object. -1 if missing; may repeat."""

    @property
    def source(self) -> str:
        return self.name.partition("/")[0]


@dataclass(frozen=True)
class Categories:
    names: tuple[str, ...]
    """Sorted by category id."""

    @cached_property
    def detection_names(self) -> tuple[str, ...]:
        return tuple(name for name in self.names if name not in NON_DETECTION_CLASSES)

    def get_detection_labels(self, labels: Int[np.ndarray, "n"]) -> Int[np.ndarray, "n"]:
        """Map `labels` to indices into `detection_names`, or to -1 for `NON_DETECTION_CLASSES`."""
        mask = np.array([name not in NON_DETECTION_CLASSES for name in self.names], bool)
        return np.where(mask, mask.cumsum() - 1, -1)[labels]


def read_infos(path: Path) -> tuple[Categories, SharedMemoryList[ScanInfo]]:
    content = read_pickle(path)
    try:
        metainfo, entries = content["metainfo"], list(content["data_list"])
        categories = metainfo["categories"]
        name_id_pairs = (
            categories.items()
            if isinstance(categories, dict)
            else zip(categories, range(len(categories)), strict=True)
        )
        names_by_id = dict(
            sorted((int(category_id), str(name)) for name, category_id in name_id_pairs)
        )
    except _PARSE_ERRORS as error:
        raise InputError(
            f"{path} is not an info file: it needs `metainfo` with `categories`, and `data_list`. "
            "Pass a file such as embodiedscan_infos_val.pkl."
        ) from error
    if metainfo.get("format") == FORMAT and metainfo.get("version") != VERSION:
        raise InputError(
            f"{path} has format version {metainfo.get('version')} and this egoground reads "
            f"{VERSION}. Upgrade egoground."
        )
    del content
    labels_by_id = {category_id: label for label, category_id in enumerate(names_by_id)}

    def consume_entry(index: int) -> ScanInfo:
        entry, entries[index] = entries[index], None  # frees each entry once it is parsed
        try:
            return _parse_scan_info(entry, labels_by_id)
        except _PARSE_ERRORS as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise InputError(
                f"Scan {index} of {path} is invalid: {cause}. Correct it, or copy the file again."
            ) from error

    scans = SharedMemoryList(map(consume_entry, range(len(entries))))
    return Categories(tuple(names_by_id.values())), scans


def _parse_scan_info(entry: Mapping[str, Any], labels_by_id: Mapping[int, int]) -> ScanInfo:
    frames = entry.get("images", [])
    T_world_cams = _stack_arrays([frame["cam2global"] for frame in frames], (4, 4))
    T_room_world = _stack_arrays([entry.get("axis_align_matrix", np.eye(4))], (4, 4))
    _require_finite(T_room_world)
    has_pose = np.isfinite(T_world_cams).all(axis=(1, 2))
    frames = [frames[index] for index in np.flatnonzero(has_pose).tolist()]

    K_color = [entry["cam2img"] if "cam2img" in entry else frame["cam2img"] for frame in frames]
    K_depth_scan = next((entry[key] for key in _DEPTH_INTRINSICS_KEYS if key in entry), None)
    K_depth = [
        frame.get("depth_cam2img", K if K_depth_scan is None else K_depth_scan)
        for frame, K in zip(frames, K_color, strict=True)
    ]

    instances = entry.get("instances") or []
    category_ids = [instance["bbox_label_3d"] for instance in instances]
    if unknown_ids := set(category_ids) - labels_by_id.keys():
        raise ValueError(f"the category id {min(unknown_ids)} is not in `categories`")
    return ScanInfo(
        _require_relative_path(entry["sample_idx"]),
        tuple(_require_relative_path(frame["img_path"]) for frame in frames),
        tuple(_require_relative_path(frame["depth_path"]) for frame in frames),
        T_room_world @ T_world_cams[has_pose],
        _stack_intrinsics(K_color),
        _stack_intrinsics(K_depth),
        _require_finite(_stack_arrays([instance["bbox_3d"] for instance in instances], (9,))),
        np.array([labels_by_id[category_id] for category_id in category_ids], np.int64),
        np.array([instance.get("bbox_id", -1) for instance in instances], np.int64),
    )


def _stack_arrays(values: list[Any], expected_shape: tuple[int, ...]) -> np.ndarray:
    arrays = [np.asarray(value, float) for value in values]
    if invalid_shapes := {array.shape for array in arrays} - {expected_shape}:
        raise ValueError(f"an array has shape {invalid_shapes.pop()}, not {expected_shape}")
    return np.array(arrays).reshape(-1, *expected_shape)


def _stack_intrinsics(matrices: list[Any]) -> Float[np.ndarray, "frames 3 3"]:
    unique_matrices = {id(K): K for K in matrices}  # most scans share one between all frames
    intrinsics = {key: np.asarray(K, float)[:3, :3] for key, K in unique_matrices.items()}
    K = _require_finite(_stack_arrays([intrinsics[id(K)] for K in matrices], (3, 3)))
    if not np.linalg.det(K).all():
        raise ValueError("a camera has a focal length of zero")
    return K


def _require_finite(array: np.ndarray) -> np.ndarray:
    if not np.isfinite(array).all():
        raise ValueError("a box or a matrix is not finite")
    return array


def _require_relative_path(path: str) -> str:
    is_absolute = path.startswith(("/", "\\")) or path[1:2] == ":"
    if is_absolute or "\0" in path or _has_parent_component(path):
        raise ValueError(f"{path!r} is not a path inside the data root")
    return path


def _has_parent_component(path: str) -> bool:
    return ".." in path and ".." in path.replace("\\", "/").split("/")
