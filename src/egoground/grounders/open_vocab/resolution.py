"""The matches, status and confidence of one target, from its ranked candidates."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Bool, Float

from egoground.grounders.answer import PRESENCE_THRESHOLD, Anchor, Clause, ObjectId, Status
from egoground.grounders.open_vocab.confidence import (
    DETECTION_COEFFICIENTS,
    RANKING_COEFFICIENTS,
    compute_features,
    predict_confidence,
)
from egoground.language.plurals import have_same_head
from egoground.language.query import Attribute, Mention, Query, Relation
from egoground.language.spatial.candidates import Candidates, ClauseScores
from egoground.language.spatial.clause_truth import UNKNOWN_TRUTH
from egoground.language.spatial.ranking import RankingScene, rank_candidates
from egoground.language.spatial.viewpoint import Indices

MIN_CANDIDATES = 40
FOUND_CONFIDENCE, DETECTED_FOUND_CONFIDENCE = 0.62, 0.7
"""The least confidence of `found`. It is stricter for detections, which are calibrated on less."""
MAX_DOUBTFUL_CONFIDENCE, MAX_REFUSED_CONFIDENCE = FOUND_CONFIDENCE - 0.01, 0.2
FALSE_TRUTH, DOUBTFUL_TRUTH = 0.05, 0.25
"""Below these probabilities, a clause is false and doubtful."""
MAX_STRICT_CLAUSES = 3
"""In a sentence with at most this many clauses, each one must hold."""
MATCH_LIKELIHOOD = 0.2
"""The least likelihood of a set's member under a comparison, relative to the best candidate."""


@dataclass(frozen=True, eq=False, kw_only=True)
class QueryScene(RankingScene):
    ids: Sequence[ObjectId]
    is_detected: bool = False
    """Whether the objects come from a detector, and so are less reliable than labels."""

    def create_anchor(self, noun: str, relation: str, index: int) -> Anchor:
        return Anchor(noun, relation, self.room.boxes[index], self.ids[index])

    def is_missing(self, mention: Mention) -> bool:
        return bool(self.score_noun(mention.noun, mention.need).max() < PRESENCE_THRESHOLD)


@dataclass(frozen=True, eq=False)
class Resolution:
    indices: Indices
    """The candidate objects, best first. The first `match_count` answer the query."""
    scores: Float[np.ndarray, "n"]
    match_count: int
    status: Status
    confidence: float
    features: dict[str, float]
    """The input of the confidence model."""
    clauses: tuple[Clause, ...]
    anchors: tuple[Anchor, ...]


def resolve_target(
    query: Query,
    scene: QueryScene,
    top: int,
    excluded_indices: Sequence[int] = (),
    is_narrative: bool = False,
) -> Resolution:
    """Rank at least `top` objects as the target of `query`, and check the best one.

    `is_narrative` means that the description has several sentences.
    """
    candidates = rank_candidates(query, scene, max(MIN_CANDIDATES, top), excluded_indices)
    probability, is_match = candidates.probability, _find_matches(candidates)
    claims = [clause for clause in candidates.clauses if clause.truth is not None]
    is_detailed = (is_narrative and len(claims) > 1) or len(claims) > MAX_STRICT_CLAUSES
    is_set = query.selects_all or query.match_count is not None
    # "A black chair. It is by the door." introduces one chair, while "a black chair" accepts any.
    accepts_any = query.selects_any and (not is_detailed or query.action is not None)
    is_acceptable = is_match & (is_set or accepts_any)
    order = np.lexsort((-probability, ~is_acceptable))
    best, acceptable_count = order[0], int(is_acceptable.sum())
    is_acceptable[best] = True
    if acceptable_count and (is_set or not query.target.noun):
        is_acceptable |= candidates.is_instance  # the clauses have decided, so none is a distractor

    check = _check_clauses(claims, best, scene, is_set or candidates.is_instance.sum() == 1)
    # Long descriptions often contain a slip or a misparsed clause, so their majority decides.
    tolerated_count = len(claims) // 2 if is_detailed else 0
    match_count = (
        max(1, min(acceptable_count, query.match_count or acceptable_count)) if is_set else 1
    )
    has_wrong_count = query.match_count is not None and (
        acceptable_count < query.match_count or (acceptable_count > match_count and not accepts_any)
    )
    is_empty_set = (
        is_set and not acceptable_count and not (query.target.noun or check.missing_count)
    )
    is_absent = candidates.presence < PRESENCE_THRESHOLD or is_empty_set
    max_confidence = 1.0
    # An unparsed word may have changed the meaning of a clause.
    if is_absent or (check.false_count > tolerated_count and not query.unparsed_words):
        match_count, max_confidence = 0, MAX_REFUSED_CONFIDENCE
    elif check.doubtful_count > tolerated_count or has_wrong_count:
        max_confidence = MAX_DOUBTFUL_CONFIDENCE

    features = compute_features(query, candidates, best, is_acceptable, max_confidence)
    coefficients = DETECTION_COEFFICIENTS if scene.is_detected else RANKING_COEFFICIENTS
    confidence = predict_confidence(features, coefficients)
    threshold = DETECTED_FOUND_CONFIDENCE if scene.is_detected else FOUND_CONFIDENCE
    status: Status = "found" if confidence >= threshold else "ambiguous"
    status = status if match_count else "not here"

    # Acceptable candidates do not compete, so they are not normalized against each other.
    scores = probability[order]
    if acceptable_count > 1:
        scores = np.r_[scores[:acceptable_count] / scores[0], scores[acceptable_count:]]
    scores = np.minimum.accumulate(scores) * candidates.presence
    anchors = tuple(
        scene.create_anchor(mention.noun, relation_name, anchor_indices[best])
        for relation_name, mention, anchor_indices in candidates.anchors
        if mention.noun and not scene.is_missing(mention)
    )
    indices = candidates.indices[order]
    return Resolution(
        indices, scores, match_count, status, confidence, features, tuple(check.clauses), anchors
    )


@dataclass
class _ClauseCheck:
    clauses: list[Clause] = field(default_factory=list)
    false_count: int = 0
    missing_count: int = 0
    doubtful_count: int = 0
    """Includes the false clauses and those with a missing anchor."""


def _check_clauses(
    claims: Sequence[ClauseScores], best: int, scene: QueryScene, is_near_literal: bool
) -> _ClauseCheck:
    """Count the `claims` that candidate `best` does not satisfy."""
    check = _ClauseCheck()
    for claim in claims:
        assert claim.truth is not None
        truth, is_missing = float(claim.truth[best]), _has_missing_anchor(claim.predicate, scene)
        check.clauses.append(Clause(_format_clause(claim.predicate), truth))
        is_doubtful = truth < (DOUBTFUL_TRUTH if claim.is_absolute else FALSE_TRUTH)
        is_doubtful |= claim.is_absolute and truth == UNKNOWN_TRUTH
        is_false = claim.is_absolute and truth < FALSE_TRUTH
        check.false_count += is_false and _is_literal(claim.predicate, is_near_literal)
        check.missing_count += is_missing
        check.doubtful_count += is_doubtful or is_missing
    return check


def _find_matches(candidates: Candidates) -> Bool[np.ndarray, "n"]:
    """Return which candidates are instances that satisfy every clause."""
    is_match = candidates.is_instance & (candidates.absolute_truths > UNKNOWN_TRUTH).all(axis=0)
    likelihood = is_match.astype(float)
    for clause in candidates.clauses:
        if clause.truth is not None and not clause.is_absolute:
            is_match &= clause.truth > FALSE_TRUTH
            likelihood *= clause.likelihood**clause.weight
    return is_match & (likelihood > MATCH_LIKELIHOOD * likelihood.max())


def _is_literal(predicate: Attribute | Relation, is_near_literal: bool) -> bool:
    """Return whether `predicate` has one reading, so that its falsity refutes the description."""
    if isinstance(predicate, Attribute):
        return True
    if predicate.name == "near":  # among several instances, it can mean "nearer"
        return is_near_literal
    is_reflexive = have_same_head(predicate.subject.noun, predicate.anchors[0].noun)
    return not (predicate.name == "with" or predicate.alternative_subject or is_reflexive)


def _has_missing_anchor(predicate: Attribute | Relation, scene: QueryScene) -> bool:
    """An absent anchor satisfies a negation, and the room's bounds replace a wall or floor."""
    if isinstance(predicate, Attribute) or predicate.negated:
        return False
    return any(
        scene.is_missing(mention) and mention.noun.removesuffix("s") not in ("wall", "floor")
        for mention in predicate.arguments
    )


def _format_clause(predicate: Attribute | Relation) -> str:
    if isinstance(predicate, Relation):
        return predicate.text or str(predicate)
    return predicate.text or "not " * predicate.negated + predicate.name
