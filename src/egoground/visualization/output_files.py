"""The files that `locate --out` writes. A run adds to earlier results, and replaces no file."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from anyascii import anyascii

from egoground.errors import InputError
from egoground.grounders.answer import Answer
from egoground.grounders.base import Scene
from egoground.utils.cache.store import NO_CACHE, DiskCache
from egoground.utils.file_io import write_file
from egoground.utils.output_directory import (
    Manifest,
    OutputDirectory,
    acquire_output_directory,
    read_manifest,
)
from egoground.visualization.answer_image import AnswerRenderer
from egoground.visualization.export import export_cloud_ply, export_scene_glb
from egoground.visualization.page import render_scene_page
from egoground.visualization.point_cloud import fuse_object_cloud, fuse_scene_cloud

FORMAT, VERSION = "egoground-answers", 1
ANSWERS_FILENAME = "answers.json"
_PICTURE_PATTERN = re.compile(r"(\d+)-[a-z0-9-]*\.png")


@contextmanager
def acquire_answers_directory(path: Path) -> Iterator[OutputDirectory]:
    """Lock answers.json in `path`, which may contain other files, and check that it is ours."""
    with acquire_output_directory(path / ANSWERS_FILENAME, exclusive=False) as directory:
        _read_answers_file(directory.manifest_path)
        yield directory


class AnswerWriter:
    """Writes the answers of one `scene` to `directory`. `cache` stores the scene's cloud.

    With `ply`, the points of each answer's targets are also written.
    """

    _header: Manifest
    """The keys of answers.json other than "answers"."""
    _records: list[dict[str, Any]]
    _record_texts: list[str]
    _file_state: tuple[int, int] | None
    """The mtime and size of answers.json when it was last read or written."""

    def __init__(
        self,
        directory: OutputDirectory,
        capture: str,
        scene: Scene,
        ply: bool = False,
        cache: DiskCache = NO_CACHE,
    ) -> None:
        self.directory, self.capture, self.scene, self.ply = directory, capture, scene, ply
        self.cloud = fuse_scene_cloud(scene, cache)
        self.renderer = AnswerRenderer(scene, self.cloud)
        self.answers: list[Answer] = []
        self._reused_pictures: set[str] = set()
        self._load_document()

    def write_answer(self, answer: Answer) -> None:
        """Write the image and the points of `answer`, then list it in answers.json.

        An identical answer of an earlier run is not listed again, so a command is repeatable.
        """
        if self._get_file_state() != self._file_state:  # edited while sentences are streamed
            self._load_document()
        record = json.loads(json.dumps(answer.to_dict())) | {"capture": self.capture}
        contents = {".png": self.renderer.render_png(answer)}
        if self.ply and (points := self._export_points(answer)):
            contents[".ply"] = points
        index, stem = self._create_answer_files(record, contents)
        record["picture"] = f"{stem}.png"
        if self.ply:
            record["points"] = f"{stem}.ply" if ".ply" in contents else None
        self._reused_pictures.add(record["picture"])
        self.answers.append(answer)

        stored_record = self._records[index] if index < len(self._records) else {}
        self._records[index : index + 1] = [stored_record | record]
        self._record_texts[index : index + 1] = [_format_json(self._records[index])]
        # Only the new record is serialized, because a stream may have thousands of answers.
        header_text = _format_json(self._header).removesuffix("\n}")
        records_text = ",\n".join(self._record_texts)
        write_file(
            self.directory.manifest_path, f'{header_text},\n "answers": [\n{records_text}]}}\n'
        )
        self._file_state = self._get_file_state()

    def write_scene_files(self) -> Path:
        """Write this run's answers as scene.html and scene.glb, or else as scene-2.html and so on.

        Return the path of the page.
        """
        # The page is meant to be shared, so it omits the capture's parent directories.
        title = Path(self.capture).resolve().name
        page = render_scene_page(title, self.scene, self.cloud, self.answers).encode()
        glb = export_scene_glb(self.scene, self.cloud, self.answers)
        stems = (f"scene-{number}" if number > 1 else "scene" for number in count(1))
        stem = next(
            stem for stem in stems if self._create_files(stem, {".html": page, ".glb": glb})
        )
        return self.directory.path / f"{stem}.html"

    def _create_answer_files(
        self, record: dict[str, Any], contents: dict[str, bytes]
    ) -> tuple[int, str]:
        """Return the index in answers.json and the filename stem, of an equal or a new answer."""
        last_number = len(self._records)
        for index, stored_record in enumerate(self._records):
            if not (match := _PICTURE_PATTERN.fullmatch(str(stored_record.get("picture")))):
                continue
            last_number, stem = max(last_number, int(match[1])), match[0].removesuffix(".png")
            is_equal = (
                match[0] not in self._reused_pictures and record.items() <= stored_record.items()
            )
            if is_equal and self._create_files(stem, contents):
                return index, stem
        slug = "-".join(re.findall("[a-z0-9]+", anyascii(record["text"]).lower()))[:60].rstrip("-")
        stems = (f"{number:02}-{slug}" for number in count(last_number + 1))
        return len(self._records), next(
            stem for stem in stems if self._create_files(stem, contents)
        )

    def _create_files(self, stem: str, content_by_suffix: dict[str, bytes]) -> bool:
        return self.directory.create_files(
            {stem + suffix: content for suffix, content in content_by_suffix.items()}
        )

    def _export_points(self, answer: Answer) -> bytes | None:
        targets_room = answer.boxes[: answer.matches].transform(self.scene.T_room_world)
        cloud = fuse_object_cloud(self.scene, targets_room)
        T_world_room = np.linalg.inv(self.scene.T_room_world)
        return export_cloud_ply(cloud, T_world_room) if len(cloud.points) else None

    def _load_document(self) -> None:
        self._file_state = self._get_file_state()
        document = _read_answers_file(self.directory.manifest_path)
        self._records = document.pop("answers", [])
        self._header = {"format": FORMAT, "version": VERSION, "capture": self.capture} | document
        self._record_texts = list(map(_format_json, self._records))

    def _get_file_state(self) -> tuple[int, int] | None:
        path = self.directory.manifest_path
        return (path.stat().st_mtime_ns, path.stat().st_size) if path.exists() else None


def _read_answers_file(path: Path) -> Manifest:
    """Return the document at `path`, which is empty if there is no such file."""
    document = read_manifest(path)
    if document is None:
        return {}
    records = document.get("answers")
    has_records = isinstance(records, list) and all(isinstance(item, dict) for item in records)
    if (document.get("format"), document.get("version")) != (FORMAT, VERSION) or not has_records:
        raise InputError(
            f"{path} was not written by this version of egoground, and would be overwritten. "
            "Move it, or choose another --out."
        )
    return document


def _format_json(value: object) -> str:
    return json.dumps(value, indent=1, ensure_ascii=False)
