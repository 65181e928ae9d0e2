"""From a sentence to an `Answer`: parse it, score its nouns, and resolve each of its targets."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np
from jaxtyping import Float

from egoground.grounders.answer import Answer, ParseResult, Status
from egoground.grounders.open_vocab.detected_objects import DetectedObjects
from egoground.grounders.open_vocab.labeled_objects import LabeledObjects
from egoground.grounders.open_vocab.needs import match_need
from egoground.grounders.open_vocab.resolution import (
    QueryScene,
    Resolution,
    resolve_target,
)
from egoground.grounders.query_validation import is_structured_query
from egoground.language.object_classes import CLASS_NAMES, KNOWN_NOUNS
from egoground.language.parser.grammar import parse_query
from egoground.language.parser.spelling import get_noun_dictionary
from egoground.language.query import Query
from egoground.language.structured_query import parse_structured_query
from egoground.networks.backbones.owlvit.prompts import PromptEmbedder

Objects = DetectedObjects | LabeledObjects


def parse_sentence(text: str, embedder: PromptEmbedder, labels: Sequence[str] = ()) -> Query:
    """Parse `text` with the scene's `labels` in the vocabulary."""
    dictionary = get_noun_dictionary((*labels, *KNOWN_NOUNS), embedder.is_vocabulary_word)
    return parse_query(text, dictionary)


def create_query_scene(
    objects: Objects, embedder: PromptEmbedder, viewpoint_room: Float[np.ndarray, "3"] | None = None
) -> QueryScene:
    """Return a view of `objects` that memoizes their noun scores."""

    @cache
    def score_noun(noun: str, need: str) -> Float[np.ndarray, "objects"]:
        if not need or noun in KNOWN_NOUNS or noun in objects.nouns:
            return objects.score_noun(noun, embedder)
        suitability = match_need(need, tuple(objects.nouns or CLASS_NAMES))
        return np.max([value * score_noun(name, "") for name, value in suitability.items()], axis=0)

    is_detected = isinstance(objects, DetectedObjects)
    return QueryScene(
        objects.room, score_noun, viewpoint_room, ids=objects.ids, is_detected=is_detected
    )


def answer_sentence(
    text: str,
    objects: Objects,
    embedder: PromptEmbedder,
    top: int,
    viewpoint_room: Float[np.ndarray, "3"] | None = None,
    excluded_indices: Sequence[int] = (),
) -> Answer:
    """Return the `top` best of `objects` for `text`, with boxes in the room frame."""
    if is_structured_query(text):
        query = parse_structured_query(text)
        text = str(query)
    else:
        query = parse_sentence(text, embedder, objects.nouns)
    if query.is_understood and (nouns := query.get_nouns()):
        embedder.embed_nouns(nouns)  # memoized; one batch costs little more than one noun
    scene = create_query_scene(objects, embedder, viewpoint_room)
    return build_answer(text, query, scene, top, excluded_indices)


def build_answer(
    text: str, query: Query, scene: QueryScene, top: int, excluded_indices: Sequence[int] = ()
) -> Answer:
    """Resolve the targets and the destination of `query`. Each takes different objects."""
    used_indices, is_narrative = set(excluded_indices), is_multi_sentence(text)

    def resolve_next(subquery: Query) -> Resolution | None:
        if not query.is_understood or len(used_indices) == len(scene.ids):
            return None
        resolution = resolve_target(subquery, scene, top, list(used_indices), is_narrative)
        used_indices.update(resolution.indices[: resolution.match_count].tolist())
        return resolution

    status: Status = "not here" if query.is_understood else "not understood"
    reading = ParseResult(
        status, str(query), 0, unread=tuple(query.unparsed_words), action=query.action
    )
    targets = [resolve_next(subquery) for subquery in (query, *query.conjuncts)]
    if not (resolutions := list(filter(None, targets))):
        return Answer(text, scene.room.boxes[:0], np.empty(0), (), reading=reading)
    destination = None
    if query.destination:
        # In "put this in the bin", the bin is both the target and the destination.
        is_target = str(query.destination) == str(replace(query, destination=None))
        targets.append(goal := resolutions[0] if is_target else resolve_next(query.destination))
        if goal and goal.match_count:
            noun = query.destination.target.noun
            destination = scene.create_anchor(noun, "destination", goal.indices[0])

    first = next((target for target in resolutions if target.match_count), resolutions[0])
    indices, scores = _merge_rankings(resolutions, first)
    if match_count := sum(resolution.match_count for resolution in resolutions):
        is_complete = all(target and target.status == "found" for target in targets)
        status = "found" if is_complete else "ambiguous"
    missing_nouns = [
        mention.noun
        for subquery in filter(None, (query, *query.conjuncts, query.destination))
        for mention in subquery.mentions
        if mention.noun and scene.is_missing(mention)
    ]
    reading = replace(
        reading,
        status=status,
        matches=match_count,
        anchors=first.anchors,
        missing=tuple(dict.fromkeys(missing_nouns)),
        confidence=first.confidence,
        clauses=first.clauses,
        destination=destination,
    )
    count = max(top, match_count)
    ids = tuple(scene.ids[index] for index in indices[:count])
    return Answer(text, scene.room.boxes[indices[:count]], scores[:count], ids, reading=reading)


def is_multi_sentence(text: str) -> bool:
    return re.search(r"[.!?]\s+\w", text) is not None


def _merge_rankings(
    resolutions: Sequence[Resolution], first: Resolution
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and scores of all targets' matches, then of the runners-up of `first`."""
    indices = np.concatenate([target.indices[: target.match_count] for target in resolutions])
    scores = np.concatenate([target.scores[: target.match_count] for target in resolutions])
    is_runner_up = ~np.isin(first.indices, indices)
    scores = np.minimum.accumulate(np.r_[scores, first.scores[is_runner_up]])
    return np.r_[indices, first.indices[is_runner_up]], scores
