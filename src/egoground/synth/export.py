"""Export of rendered views as a capture, and of ground-truth boxes as an object list."""

import json
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.linalg import block_diag

from egoground.errors import InputError
from egoground.rgbd.scan import View
from egoground.synth.room import Room
from egoground.utils.file_io import write_atomically


def write_capture(views: Iterable[View], output_directory: Path, jpeg_quality: int = 90) -> None:
    """Write one camera's `views` to a new or empty directory, in ScanNet's export layout."""
    if output_directory.exists() and (
        not output_directory.is_dir() or any(output_directory.iterdir())
    ):
        raise InputError(
            f"{output_directory} exists and is not an empty directory. "
            "Remove it, or pass a new or empty directory."
        )
    output_directory = output_directory.resolve()
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    # A partial capture would open without error, so the directory is renamed into place atomically.
    with tempfile.TemporaryDirectory(prefix=".", dir=output_directory.parent) as temp_directory:
        staging_directory = Path(temp_directory) / "capture"
        for name in ("color", "depth", "pose", "intrinsic"):
            (staging_directory / name).mkdir(parents=True)
        for view_index, view in enumerate(views):
            _write_view(view, view_index, staging_directory, jpeg_quality)
        staging_directory.replace(output_directory)


def _write_view(view: View, view_index: int, directory: Path, jpeg_quality: int) -> None:
    color_image = Image.fromarray(view.rgb)
    color_image.save(directory / f"color/{view_index}.jpg", quality=jpeg_quality, optimize=True)
    depth_mm = np.rint(view.depth_m * 1000)
    in_uint16_range = (depth_mm > 0) & (depth_mm < 65535)
    depth_image = Image.fromarray(np.where(in_uint16_range, depth_mm, 0).astype(np.uint16))
    depth_image.save(directory / f"depth/{view_index}.png")
    np.savetxt(directory / f"pose/{view_index}.txt", view.T_world_cam, fmt="%.6f")
    if view_index == 0:
        for name, K in (("color", view.K_color), ("depth", view.K_depth)):
            np.savetxt(directory / f"intrinsic/intrinsic_{name}.txt", block_diag(K, 1), fmt="%.6f")


def make_object_records(room: Room) -> list[dict]:
    """Return the id (index in `room.items`), label and ground-truth box of each item."""
    boxes = room.boxes
    return [
        {"id": index, "label": item.label}
        | {
            field: (getattr(boxes, field)[index].round(6) + 0.0).tolist()  # + 0.0: no "-0.0"
            for field in ("center", "size", "rotation")
        }
        for index, item in enumerate(room.items)
    ]


def write_objects(room: Room, path: Path) -> None:
    """Write the ground-truth boxes of `room` to `path` as a JSON object list."""
    lines = ",\n".join(json.dumps(record) for record in make_object_records(room))
    with write_atomically(path) as temp_path:
        temp_path.write_text(f"[\n{lines}\n]\n", encoding="utf-8")
