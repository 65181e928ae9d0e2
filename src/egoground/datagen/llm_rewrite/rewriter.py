"""The prompt for rewriting one sentence with more anchors, and validation of the model's reply."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np

from egoground.benchmark.dataset import Dataset
from egoground.benchmark.infos import ScanInfo
from egoground.benchmark.sentences import Sentence
from egoground.benchmark.spans import find_mentions, find_target_spans
from egoground.benchmark.writing import sentence_record
from egoground.geometry.boxes import Boxes
from egoground.language.generation.nouns import get_confusion_keys
from egoground.language.generation.predicates import (
    find_distance_predicates,
    find_pairwise_predicates,
)
from egoground.language.generation.scene import SceneObjects
from egoground.language.parser.grammar import parse_query
from egoground.language.plurals import have_same_head
from egoground.language.query import Query
from egoground.language.spatial.clause_weights import SUPERLATIVE_RELATIONS
from egoground.language.spatial.room import AABB, compute_gap_m

MAX_CHARACTERS = 300
"""Approximately CLIP's context length of 77 tokens."""
MAX_PROMPT_FACTS = 3

_SYSTEM_PROMPT = (
    "You rewrite a sentence that picks out one object in a room. Keep the object's name and all "
    "that the sentence says of it, and work in one or two of the facts. Name no other object and "
    "invent nothing. Answer with the one new sentence only."
)
_FEW_SHOT_EXAMPLES = (
    (
        "find the lamp that is far away from the piano",
        ("the lamp is on the nightstand",),
        "Find the lamp on the nightstand that is far away from the piano.",
    ),
    (
        "facing the front of the stove, choose the stool that is to the left of it",
        ("the stool is next to the counter", "it is the stool closest to the sink"),
        "Facing the front of the stove, pick the stool to the left of it, next to the counter.",
    ),
)
_PROMPT_RELATIONS = ("next to", "on", "supporting", "above", "under", *SUPERLATIVE_RELATIONS)
"""Excludes left and right, because a dataset's box does not identify the object's front."""
_PROXIMITY_RELATIONS = ("near", "next to", "at")
_IMPLIED_RELATIONS = {"closest to": "near", "next to": "near", "on": "above", "supporting": "under"}
_UNSPECIFIC_RELATIONS = ("mentioned with", "with", "facing")

_NamedRelation = tuple[str, str]
"""A relation's name and its anchor's noun."""


class TargetPredicate(NamedTuple):
    """The relation `name` from the target to the object at index `anchor`."""

    name: str
    anchor: int


class RewriteRejectedError(Exception):
    """A reply failed validation. The message is the `outcome` that the journal stores."""


def find_target_predicates(
    target: int, boxes: Boxes, labels: Sequence[str]
) -> list[TargetPredicate]:
    """Return the `_PROMPT_RELATIONS` that are true of box `target`, nearest anchor first.

    As in the benchmark, an anchor must be the only object of its class.
    """
    aabbs, label_counts = AABB.from_boxes(boxes), Counter(labels)
    gaps_m = compute_gap_m(aabbs[target], aabbs)
    is_unique = np.array([label_counts[label] == 1 for label in labels])
    target_keys = get_confusion_keys(labels[target])
    is_confusable = np.array([bool(target_keys & get_confusion_keys(label)) for label in labels])
    # The finders are quadratic in the object count. The target's predicates depend only on its
    # anchors, its distractors, and adjacent objects that could be competing support surfaces.
    indices = np.flatnonzero(is_unique | is_confusable | (gaps_m < 0.15)).tolist()
    objects = SceneObjects(
        boxes[indices],
        [labels[index] for index in indices],
        colors=np.full((len(indices), 3), np.nan),
        visible=np.ones(len(indices), bool),
        front_directions=np.full((len(indices), 2), np.nan),
        bounds=AABB(aabbs.min_corner.min(axis=0), aabbs.max_corner.max(axis=0)),
    )
    predicates = [
        TargetPredicate(name, indices[anchor])
        for name, subject, (anchor,), _ in chain(
            find_pairwise_predicates(objects), find_distance_predicates(objects)
        )
        if indices[subject] == target and name in _PROMPT_RELATIONS and is_unique[indices[anchor]]
    ]
    return sorted(predicates, key=lambda predicate: gaps_m[predicate.anchor])


@dataclass(frozen=True, eq=False)
class SentenceRewriter:
    """Builds the prompt and validates the replies for a `sentence` that has one target."""

    sentence: Sentence
    scan_info: ScanInfo
    categories: Sequence[str]

    @classmethod
    def from_dataset(cls, dataset: Dataset, sentence_index: int) -> Self:
        sentence = dataset.sentences[sentence_index]
        return cls(sentence, dataset.scans[sentence.scan_index], dataset.categories.names)

    @cached_property
    def class_names(self) -> list[str]:
        """The class name of each object in the scan."""
        return [self.categories[label] for label in self.scan_info.labels]

    @cached_property
    def predicates(self) -> list[TargetPredicate]:
        boxes = Boxes.from_nine(self.scan_info.boxes)
        return find_target_predicates(self.sentence.target_rows[0], boxes, self.class_names)

    @cached_property
    def new_predicates(self) -> list[TargetPredicate]:
        """The `predicates` whose anchor the original sentence does not mention."""
        return [
            predicate
            for predicate in self.predicates
            if not self._mentions_class(self.sentence.text, self._get_anchor_name(predicate))
        ]

    def build_messages(self) -> list[dict[str, str]]:
        """Return the system prompt, the few-shot examples and the request for this sentence."""
        target_name = self.sentence.target_names[0]
        facts = [
            f"it is the {target_name} {predicate.name} the {self._get_anchor_name(predicate)}"
            if predicate.name in SUPERLATIVE_RELATIONS
            else f"the {target_name} is {predicate.name} the {self._get_anchor_name(predicate)}"
            for predicate in self.new_predicates[:MAX_PROMPT_FACTS]
        ]
        messages = [("system", _SYSTEM_PROMPT)]
        for example_text, example_facts, reply in _FEW_SHOT_EXAMPLES:
            messages += [
                ("user", _format_prompt(example_text, example_facts)),
                ("assistant", reply),
            ]
        messages.append(("user", _format_prompt(self.sentence.text, facts)))
        return [{"role": role, "content": content} for role, content in messages]

    def parse_reply(self, reply: str) -> dict[str, Any]:
        """Return `reply` as a sentence file entry with recomputed anchors and spans.

        Raise `RewriteRejectedError` if it fails validation.
        """
        sentence, object_ids = self.sentence, self.scan_info.ids
        text = re.sub(r"(?s)^.*</think>", "", reply).strip().strip('"“”')
        if not text or len(text) > MAX_CHARACTERS or not text.isprintable():
            raise RewriteRejectedError("not one short line")
        new_anchors = {
            int(object_ids[predicate.anchor]): self._get_anchor_name(predicate)
            for predicate in self.new_predicates
            if self._mentions_class(text, self._get_anchor_name(predicate))
        }
        anchors = dict(zip(sentence.anchor_ids, sentence.anchor_names, strict=False)) | new_anchors
        self._check_names(text, list(anchors.values()))
        self._check_relations(text)
        if not new_anchors:
            raise RewriteRejectedError("no anchor added")
        return sentence_record(
            self.scan_info.name,
            text,
            int(object_ids[sentence.target_rows[0]]),
            sentence.target_names[0],
            sentence.distractor_ids,
            list(anchors.values()),
            list(anchors),
        )

    def _get_anchor_name(self, predicate: TargetPredicate) -> str:
        return self.class_names[predicate.anchor]

    def _mentions_class(self, text: str, class_name: str) -> bool:
        """Return whether `text` has `class_name` outside a longer class name ("door frame")."""
        longer_names = [
            name for name in self.categories if name != class_name and class_name in name
        ]
        return any(
            not any(
                outer_start <= start and end <= outer_end
                for name in longer_names
                for outer_start, outer_end in find_mentions(text, name)
            )
            for start, end in find_mentions(text, class_name)
        )

    def _check_names(self, text: str, anchor_names: list[str]) -> None:
        """Require that `text` keeps the target and the anchors, and adds no absent object."""
        original_text, target_name = self.sentence.text, self.sentence.target_names[0]
        if not (
            self._mentions_class(text, target_name)
            and find_target_spans(text, target_name, anchor_names)
        ):
            raise RewriteRejectedError("target not named")
        query = parse_query(text)
        expected_nouns = (target_name, parse_query(original_text).target.noun)
        if not any(have_same_head(query.target.noun, noun) for noun in expected_nouns):
            raise RewriteRejectedError("about another object")
        # Without all of its anchors, the sentence may match several objects.
        if any(
            find_mentions(original_text, name) and not find_mentions(text, name)
            for name in self.sentence.anchor_names
        ):
            raise RewriteRejectedError("anchor dropped")
        absent_nouns = [
            name
            for name in self.categories
            if name not in self.class_names
            and name != "object"
            and self._mentions_class(text, name)
        ]
        absent_nouns += [
            noun
            for noun in query.get_nouns()
            if not any(have_same_head(noun, name) for name in self.class_names)
        ]
        if any(not find_mentions(original_text, noun) for noun in absent_nouns):
            raise RewriteRejectedError("absent object")

    def _check_relations(self, text: str) -> None:
        """Require that `text` keeps the original's relations and adds only true `predicates`."""
        original_query, query = parse_query(self.sentence.text), parse_query(text)
        original_relations, relations = _list_relations(original_query), _list_relations(query)
        # The benchmark uses "near" and "next to" for the closest instance.
        required_relations = _merge_proximity_relations(original_relations)
        true_relations = original_relations + required_relations
        true_relations += [
            (predicate.name, self._get_anchor_name(predicate)) for predicate in self.predicates
        ]
        true_relations += [
            (_IMPLIED_RELATIONS[name], noun)
            for name, noun in true_relations
            if name in _IMPLIED_RELATIONS
        ]
        if not _is_relation_subset(relations, true_relations):
            raise RewriteRejectedError("relation not among the facts")
        if not _is_relation_subset(required_relations, _merge_proximity_relations(relations)):
            raise RewriteRejectedError("relation dropped")
        original_attributes = {attribute.name for attribute in original_query.target.attributes}
        if any(attribute.name not in original_attributes for attribute in query.target.attributes):
            raise RewriteRejectedError("invented trait")


def _format_prompt(text: str, facts: Sequence[str]) -> str:
    return f"Facts: {'; '.join(facts)}.\nSentence: {text}"


def _list_relations(query: Query) -> list[_NamedRelation]:
    """Return the relations of every subject, since attachment is often ambiguous."""
    return [
        ("not " * relation.negated + relation.name, anchor.noun)
        for relation in query.relations
        for anchor in relation.anchors
        if relation.name not in _UNSPECIFIC_RELATIONS and anchor.noun
    ]


def _is_relation_subset(subset: list[_NamedRelation], superset: list[_NamedRelation]) -> bool:
    """Return whether `superset` has each relation of `subset`, comparing anchors by head noun."""
    return all(
        any(name_a == name_b and have_same_head(noun_a, noun_b) for name_b, noun_b in superset)
        for name_a, noun_a in subset
    )


def _merge_proximity_relations(relations: list[_NamedRelation]) -> list[_NamedRelation]:
    return [
        ("closest to" if name in _PROXIMITY_RELATIONS else name, noun) for name, noun in relations
    ]
