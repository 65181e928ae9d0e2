"""The result of `Grounder.locate`."""

import weakref
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from jaxtyping import Float

import egoground
from egoground.geometry.boxes import Boxes
from egoground.geometry.rotations import matrix_to_euler

Status = Literal["found", "ambiguous", "not here", "not understood"]
ObjectId = int | str

PRESENCE_THRESHOLD = 0.5
"""A category is in the scene if its probability is at least this."""
MIN_SCORE, FOUND_SCORE = 0.1, 0.5
"""Without a parse: the least best score of the statuses `ambiguous` and `found`."""
AMBIGUITY_RATIO = 0.5
"""Without a parse, an answer is ambiguous if its second score exceeds this fraction of the best."""


@dataclass(frozen=True, eq=False)
class Anchor:
    """A reference object: "the door" in "the chair near the door"."""

    noun: str
    relation: str
    box: Boxes
    id: ObjectId | None = None


@dataclass(frozen=True)
class Clause:
    text: str
    score: float
    """The probability that the clause is true of the first box."""


@dataclass(frozen=True, eq=False)
class ParseResult:
    """The parse of a sentence and its outcome, from a grounder that has a parser."""

    status: Status
    summary: str
    """The parsed query as text."""
    matches: int
    anchors: tuple[Anchor, ...] = ()
    """The anchors assigned to the top-ranked box."""
    missing: tuple[str, ...] = ()
    """Nouns that match no object in the scene."""
    unread: tuple[str, ...] = ()
    """Words that the parser ignored."""
    confidence: float = 0.0
    clauses: tuple[Clause, ...] = ()
    action: str | None = None
    destination: Anchor | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Answer:
    """Candidate boxes for `text`, in descending order of score."""

    text: str
    boxes: Boxes
    scores: Float[np.ndarray, "n"]
    """In [0, 1]; comparable only within one answer."""
    ids: tuple[ObjectId, ...] | None = None
    """The id of each box, from the default grounder."""
    frames: tuple[str, ...] = ()
    """Names of the frames that show the first box, best view first."""
    reading: ParseResult | None = None
    presence: float = 1.0
    """Without a `reading`: the probability that the scene contains the target's category."""

    @property
    def status(self) -> Status:
        """Whether to act on the answer. Without a `reading`, it follows from the scores."""
        if self.reading:
            return self.reading.status
        best_score, second_score = np.r_[self.scores, 0, 0][:2]
        if self.presence < PRESENCE_THRESHOLD or best_score < MIN_SCORE:
            return "not here"
        is_clear = best_score >= FOUND_SCORE and second_score <= AMBIGUITY_RATIO * best_score
        return "found" if is_clear else "ambiguous"

    @property
    def matches(self) -> int:
        """The number of leading boxes that satisfy the sentence, such as "all the chairs"."""
        return self.reading.matches if self.reading else int(self.status != "not here")

    @property
    def confidence(self) -> float | None:
        """The probability that the first box is right. None for networks and ensembles."""
        return self.reading.confidence if self.reading else None

    @property
    def clauses(self) -> tuple[Clause, ...]:
        return self.reading.clauses if self.reading else ()

    @property
    def action(self) -> str | None:
        """A command's verb, such as "switch off"."""
        return self.reading.action if self.reading else None

    @property
    def destination(self) -> Anchor | None:
        """The goal of a command: the bed in "put the shoes on the bed"."""
        return self.reading.destination if self.reading else None

    def transform(self, T_new_old: Float[np.ndarray, "4 4"]) -> Self:
        """Return the answer with its boxes, anchors and destination in the `new` frame."""

        def transform_anchor(anchor: Anchor) -> Anchor:
            return replace(anchor, box=anchor.box.transform(T_new_old))

        if (reading := self.reading) is not None:
            anchors = tuple(map(transform_anchor, reading.anchors))
            destination = reading.destination and transform_anchor(reading.destination)
            reading = replace(reading, anchors=anchors, destination=destination)
        return replace(self, boxes=self.boxes.transform(T_new_old), reading=reading)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object that `egoground locate --json` prints; see docs/results.md."""
        records = _serialize_boxes(self.boxes, self.ids or [None] * len(self.boxes))
        boxes = [
            {"score": float(score), **record}
            for score, record in zip(self.scores, records, strict=True)
        ]
        result: dict[str, Any] = {"text": self.text, "boxes": boxes, "frames": list(self.frames)}
        result |= {"status": self.status, "matches": self.matches}
        if (reading := self.reading) is None:
            return result
        return result | {
            "confidence": reading.confidence,
            "clauses": [asdict(clause) for clause in reading.clauses],
            "action": reading.action,
            "destination": reading.destination and _serialize_anchor(reading.destination),
            "reading": reading.summary,
            "anchors": [_serialize_anchor(anchor) for anchor in reading.anchors],
            "missing": list(reading.missing),
            "unread": list(reading.unread),
        }

    def attach_scene(self, scene: "egoground.Scene") -> Self:
        """Let a notebook draw this answer for as long as the caller keeps `scene`."""
        _SCENE_REFERENCES[self] = weakref.ref(scene)
        return self

    def _repr_png_(self) -> bytes | None:
        reference = _SCENE_REFERENCES.get(self)
        scene = reference and reference()
        return egoground.render_answer_png(scene, self) if scene else None

    def __repr__(self) -> str:
        fields = [f"text={self.text!r}", f"status={self.status!r}", f"box_count={len(self.boxes)}"]
        if len(self.boxes):
            center = self.boxes.center[0].astype(float).round(2).tolist()
            fields += [f"top_score={self.scores[0]:.2f}", f"top_center={center}"]
        return f"Answer({', '.join(fields)})"


# Not a field: a stored or pickled answer must not retain its scene, which takes about 100 MB.
_SCENE_REFERENCES: weakref.WeakKeyDictionary[Answer, "weakref.ref[egoground.Scene]"] = (
    weakref.WeakKeyDictionary()
)


def _serialize_anchor(anchor: Anchor) -> dict[str, Any]:
    [record] = _serialize_boxes(anchor.box, [anchor.id])
    return {"noun": anchor.noun, "relation": anchor.relation, **record}


def _serialize_boxes(boxes: Boxes, ids: Sequence[ObjectId | None]) -> list[dict[str, Any]]:
    euler_zxy = matrix_to_euler(boxes.rotation)
    return [
        ({} if object_id is None else {"id": object_id})
        | {
            "center": boxes.center[index].tolist(),
            "size": boxes.size[index].tolist(),
            "rotation": boxes.rotation[index].tolist(),
            "euler_zxy": euler_zxy[index].tolist(),
        }
        for index, object_id in enumerate(ids)
    ]
