"""The loader for datasets in EmbodiedScan's format, official or custom.

    dataset = open_dataset(root, "train", sentences="mini").with_images()
    for scan_index in dataset.scan_rows:    # the scans whose images exist
        info = dataset.scans[scan_index]    # `ScanInfo`: boxes (k, 9), labels, ids
        scan = dataset.scan(scan_index)     # a `Scan`, posed in the frame of the boxes
        labels = dataset.categories.get_detection_labels(info.labels)
        for sentence_index in dataset.sentences_of(scan_index):
            sentence = dataset.sentences[sentence_index]
            gt_boxes = info.boxes[list(sentence.target_rows)]

`view_sampling` selects and decodes a scan's frames, and `writing` creates datasets. Scans and
sentences are in shared memory, so `DataLoader` workers do not copy them, and `pickle.dumps` cannot
serialize a `Dataset`.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from jaxtyping import Bool, Int

from egoground.benchmark.infos import Categories, ScanInfo, read_infos
from egoground.benchmark.layout import find_infos, find_sentences
from egoground.benchmark.sentences import Sentence, SentenceTable, read_sentences
from egoground.benchmark.shared_memory import SharedMemoryList
from egoground.benchmark.sources import find_missing_file, open_frames
from egoground.errors import InputError
from egoground.rgbd.scan import Scan
from egoground.utils.logging import logger

_MAX_LOGGED_PATHS = 5


@dataclass(frozen=True, eq=False)
class Dataset:
    """The annotations of one split. Create it with `open_dataset`."""

    root: Path
    infos_path: Path
    sentences_path: Path | None
    categories: Categories
    scans: SharedMemoryList[ScanInfo]
    scan_names: Sequence[str]
    sentence_table: SentenceTable
    scan_rows: tuple[int, ...]
    """Indices of the selected `scans`. A selection reindexes neither `scans` nor `sentences`."""

    @property
    def sentences(self) -> Sequence[Sentence]:
        return self.sentence_table.records

    @property
    def has_spans(self) -> Bool[np.ndarray, "sentences"]:
        """Mask of the sentences that have a span for every target, which training requires."""
        return self.sentence_table.has_spans

    @property
    def has_labels(self) -> bool:
        if self.sentences_path:
            return self.sentence_table.labeled_count > 0
        return any(len(info.ids) for info in self.scans)

    @property
    def unresolved_count(self) -> int:
        """Number of sentences skipped because a target id matches no object or several."""
        return self.sentence_table.total_count - len(self.sentences)

    def sentences_of(self, scan_index: int) -> Int[np.ndarray, "n"]:
        """Return the indices into `sentences` that belong to `scans[scan_index]`, in file order."""
        sentence_indices, offsets = self._sentence_index
        return sentence_indices[offsets[scan_index] : offsets[scan_index + 1]]

    def scan(self, scan_index: int) -> Scan:
        """Return `scans[scan_index]` as a `Scan` in the aligned frame, decoding no image."""
        info = self.scans[scan_index]
        if not info.color_paths:
            raise InputError(f"{info.name} has no frame with a pose in {self.infos_path}.")
        return Scan(info.name, open_frames(self.root, info))

    def select_scans(self, scan_indices: Iterable[int]) -> Self:
        return replace(self, scan_rows=tuple(map(int, scan_indices)))

    def missing(self) -> dict[int, str]:
        """Map the index of each selected scan with missing images to its first missing file."""
        paths = {index: find_missing_file(self.root, self.scans[index]) for index in self.scan_rows}
        return {index: path for index, path in paths.items() if path is not None}

    def with_images(self) -> Self:
        """Deselect the scans with missing images, and log a warning per affected source."""
        missing_paths = self.missing()
        sources = {index: self.scan_names[index].partition("/")[0] for index in self.scan_rows}
        for source, scan_count in Counter(sources.values()).items():
            if paths := [path for index, path in missing_paths.items() if sources[index] == source]:
                ellipsis = ", ..." if len(paths) > _MAX_LOGGED_PATHS else ""
                logger.warning(
                    f"{source}: {len(paths):,} of {scan_count:,} scans lack images and are "
                    f"skipped. Missing under {self.root}: "
                    f"{', '.join(paths[:_MAX_LOGGED_PATHS])}{ellipsis}"
                )
        if len(missing_paths) == len(self.scan_rows):
            raise InputError(
                f"No scan of {self.infos_path} has its images under {self.root}. Pass the "
                "directory that contains scannet/, 3rscan/ or matterport3d/ as the data root."
            )
        return self.select_scans(index for index in self.scan_rows if index not in missing_paths)

    def compute_fingerprint(self) -> str:
        """Return a SHA-256 of the categories, cameras, boxes and sentences.

        Resumable runs store it. It hashes a repr and pickles, so it changes if `Categories`,
        `ScanInfo` or `Sentence` is renamed or moved, or a field of the first two is renamed.
        """
        digest = hashlib.sha256(repr(self.categories).encode())
        digest.update(self.scans.buffer)
        digest.update(self.sentence_table.records.buffer)
        return digest.hexdigest()

    @cached_property
    def _sentence_index(self) -> tuple[Int[np.ndarray, "sentences"], Int[np.ndarray, "scans+1"]]:
        """Sentence indices sorted by scan, and the offset of each scan in them (CSR layout)."""
        scan_indices = self.sentence_table.scan_indices
        sentence_indices = np.argsort(scan_indices, kind="stable").astype(np.int32)
        offsets = np.searchsorted(scan_indices[sentence_indices], np.arange(len(self.scans) + 1))
        return sentence_indices, offsets


def open_dataset(
    root: str | Path,
    split: str,
    sentences: str | Path | None = "full",
    annotations: Path | None = None,
) -> Dataset:
    """Read the annotations of `split` under `root`. No image is read.

    `sentences` is "full", "mini", "complex", a file, or None for detection. `annotations` is the
    directory of the info and sentence files, if that is not `root`. Unless `sentences` is None,
    `scan_rows` contains only the scans that have sentences.
    """
    root = Path(root).expanduser()
    infos_path = find_infos(root, split, annotations)
    sentences_path = (
        None if sentences is None else find_sentences(infos_path.parent, split, sentences)
    )
    categories, scans = read_infos(infos_path)
    scan_names = tuple(info.name for info in scans)
    if not scan_names or len(set(scan_names)) < len(scan_names):
        cause = f"{Counter(scan_names).most_common(1)[0][0]} twice" if scan_names else "no scan"
        raise InputError(f"{infos_path} lists {cause}. Correct it, or copy the file again.")
    table = read_sentences(sentences_path, scans, categories)
    scan_indices = np.unique(table.scan_indices).tolist() if sentences_path else range(len(scans))
    if not scan_indices:
        raise InputError(
            f"{sentences_path} has no sentence whose target is among the objects of {infos_path}. "
            "Use files of the same split and release."
        )
    dataset = Dataset(
        root, infos_path, sentences_path, categories, scans, scan_names, table, tuple(scan_indices)
    )
    if dataset.unresolved_count:
        logger.warning(
            f"Skipped {dataset.unresolved_count:,} of the {table.total_count:,} sentences in "
            f"{sentences_path}: their target_id matches no object of the scan, or several."
        )
    if split == "train" and (no_span_count := table.labeled_count - int(table.has_spans.sum())):
        logger.info(
            f"{no_span_count:,} sentences do not name their target, and are excluded from training."
        )
    return dataset
