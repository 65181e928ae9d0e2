"""Streaming reader of the sentence file, which resolves target ids against the scans' objects."""

from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple, Required

import numpy as np
from jaxtyping import Bool, Int
from pydantic import (
    AfterValidator,
    Field,
    GetPydanticSchema,
    OnErrorOmit,
    StrictFloat,
    StrictInt,
    StrictStr,
    TypeAdapter,
    ValidationError,
)
from typing_extensions import TypedDict  # pydantic rejects typing's before Python 3.12

from egoground.benchmark.infos import Categories, ScanInfo
from egoground.benchmark.json_stream import format_validation_error, iterate_json_list
from egoground.benchmark.shared_memory import SharedMemoryList
from egoground.benchmark.spans import Span, find_target_spans
from egoground.errors import InputError


class Sentence(NamedTuple):
    file_index: int
    """Index in the sentence file, which is a sentence's only identifier."""
    scan_index: int
    """Index into `Dataset.scans`."""
    text: str
    target_rows: tuple[int, ...]
    """Indices into the scan's `boxes`, not ids. Empty in an unlabeled split."""
    target_names: tuple[str, ...]
    spans: tuple[tuple[Span, ...], ...]
    """For each target, the character spans of its name; empty if the name was not found."""
    distractor_ids: tuple[int, ...]
    anchor_names: tuple[str, ...]
    anchor_ids: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class SentenceTable:
    """The sentences whose target ids resolve, in file order, with per-sentence columns."""

    records: SharedMemoryList[Sentence]
    scan_indices: Int[np.ndarray, "sentences"]
    file_indices: Int[np.ndarray, "sentences"]
    has_spans: Bool[np.ndarray, "sentences"]
    total_count: int
    """Number of sentences in the file, including unresolved ones."""
    labeled_count: int
    """Number of `records` that have a target."""


_FIRST_MATCH = Field(union_mode="left_to_right")  # faster than pydantic's default, "smart"
_CoercedInteger = Annotated[
    StrictFloat | StrictStr, AfterValidator(TypeAdapter(int).validate_python)
]
_IntegerInput = Annotated[StrictInt | _CoercedInteger, _FIRST_MATCH]
_Integer = Annotated[int, GetPydanticSchema(lambda _, handler: handler(_IntegerInput))]
"""Accepts 3, 3.0 and "3" but, unlike pydantic's lax `int`, not `true`."""
_RawSpans = list[tuple[_Integer, _Integer]]


class _RawSentence(TypedDict, total=False):
    """A record of the file. Malformed fields that the official loader never reads are omitted."""

    scan_id: Required[str]
    text: Required[str]
    target_id: Annotated[_Integer | list[_Integer] | None, _FIRST_MATCH]
    distractor_ids: list[_Integer] | None
    target: OnErrorOmit[Annotated[str | list[str], _FIRST_MATCH]]
    anchors: OnErrorOmit[list[str]]
    anchor_ids: OnErrorOmit[list[_Integer]]
    tokens_positive: OnErrorOmit[Annotated[_RawSpans | dict[int, _RawSpans], _FIRST_MATCH]]


_SENTENCE_VALIDATOR = TypeAdapter(_RawSentence).validator


def read_sentences(
    path: Path | None, scans: Sequence[ScanInfo], categories: Categories
) -> SentenceTable:
    """Read `path`, skipping sentences with a target id that matches no object or several."""
    objects_by_scan = {
        info.name: (scan_index, _index_objects_by_id(info, categories))
        for scan_index, info in enumerate(scans)
    }
    has_labels = any(len(info.ids) for info in scans)
    scan_indices, file_indices, has_spans = array("i"), array("i"), array("b")
    total_count = labeled_count = 0

    def resolve_sentences() -> Iterator[Sentence]:
        nonlocal total_count, labeled_count
        for file_index, item in enumerate(iterate_json_list(path) if path else ()):
            total_count += 1
            try:
                record: _RawSentence = _SENTENCE_VALIDATOR.validate_python(item)
            except ValidationError as error:
                raise InputError(
                    f"Sentence {file_index} of {path} is invalid "
                    f"({format_validation_error(error)}). Correct or remove it."
                ) from error
            if record["scan_id"] not in objects_by_scan:
                raise InputError(
                    f"Sentence {file_index} of {path} has scan_id={record['scan_id']!r}, which the "
                    "info file does not list. Use files of the same split and release."
                )
            if not has_labels:
                record["target_id"] = None
            scan_index, objects_by_id = objects_by_scan[record["scan_id"]]
            if sentence := _resolve_sentence(file_index, record, scan_index, objects_by_id):
                labeled_count += bool(sentence.target_rows)
                scan_indices.append(scan_index)
                file_indices.append(file_index)
                has_spans.append(bool(sentence.spans) and all(sentence.spans))
                yield sentence

    records = SharedMemoryList(resolve_sentences())
    columns = np.array(scan_indices), np.array(file_indices), np.array(has_spans, bool)
    return SentenceTable(records, *columns, total_count, labeled_count)


def _index_objects_by_id(info: ScanInfo, categories: Categories) -> dict[int, tuple[int, str]]:
    """Map each id that is unique within the scan to its object's index and category name."""
    object_ids = info.ids.tolist()
    id_counts = Counter(object_ids)
    return {
        object_id: (index, categories.names[info.labels[index]])
        for index, object_id in enumerate(object_ids)
        if id_counts[object_id] == 1 and object_id != -1
    }


def _resolve_sentence(
    file_index: int,
    record: _RawSentence,
    scan_index: int,
    objects_by_id: dict[int, tuple[int, str]],
) -> Sentence | None:
    """Return None if `target_id` is an empty list, or has an id that is not in `objects_by_id`."""
    target_id, target = record.get("target_id"), record.get("target")
    target_ids = [target_id] if isinstance(target_id, int) else target_id or []
    if target_id == [] or not all(map(objects_by_id.__contains__, target_ids)):
        return None
    names = [target] * len(target_ids) if isinstance(target, str) else target
    if names is None or len(names) != len(target_ids):
        names = [objects_by_id[object_id][1] for object_id in target_ids]
    text, anchor_names = record["text"], tuple(record.get("anchors", ()))
    tokens_positive = record.get("tokens_positive", [])
    target_indices, spans = [], []
    for index, object_id in enumerate(target_ids):
        if isinstance(tokens_positive, dict):
            annotated_spans = tokens_positive.get(object_id, [])
        elif len(target_ids) == 1:
            annotated_spans = tokens_positive
        else:
            annotated_spans = tokens_positive[index : index + 1]
        target_indices.append(objects_by_id[object_id][0])
        spans.append(find_target_spans(text, names[index], anchor_names, annotated_spans))
    return Sentence(
        file_index,
        scan_index,
        text,
        tuple(target_indices),
        tuple(names),
        tuple(spans),
        tuple(record.get("distractor_ids") or ()),
        anchor_names,
        tuple(record.get("anchor_ids", ())),
    )
