"""Sampling of descriptions, with family frequencies close to those of human-written sentences."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from random import Random
from typing import Any, Literal

import numpy as np

from egoground.benchmark.spans import Span
from egoground.benchmark.writing import sentence_record
from egoground.language.generation.predicates import Predicate, find_predicates
from egoground.language.generation.realizer import Clause, SentenceRealizer
from egoground.language.generation.scene import SceneObjects
from egoground.language.generation.templates import FAMILY_BY_PREDICATE
from egoground.language.spatial.attributes import COLOR_PROTOTYPES

FAMILY_WEIGHTS = {
    "nearest": 27, "near": 19, "support": 8, "vertical": 6, "between": 4, "allocentric": 8,
    "ordinal": 4, "color": 5, "size": 4, "room": 4, "chained": 5, "combined": 5, "class": 7,
}  # fmt: skip
"""Sampling weight of each family, renormalized over the families that have clauses left."""
DISTRACTOR_FRACTION = 0.8
"""Probability of sampling a target that has a distractor of the same class."""
MAX_CLAUSE_USES = 3
_MAX_REALIZATION_ATTEMPTS = 6
_REDUNDANT_PREDICATES = {
    "next to", "near", "on", "supporting", "above", "under", "corner", "at wall",
}  # fmt: skip
_CHAINABLE_PREDICATES = {"next to", "near", "on", "supporting", "above", "under", "closest to"}
"""Excludes "farthest from": "farthest from the one that is farthest from" is unnatural."""


@dataclass(frozen=True)
class Description:
    """A generated sentence and its annotations. IDs are indices into the `SceneObjects`."""

    text: str
    target_id: int
    target: str
    """The target's label. `text` may use a synonym."""
    span: Span
    distractor_ids: tuple[int, ...]
    anchors: tuple[str, ...]
    """The anchors' nouns as written. Each occurs once in `text`."""
    anchor_ids: tuple[int, ...]
    family: str
    predicates: tuple[Predicate, ...]
    """The target's predicates, followed by the anchor's predicate if there is one."""

    def to_record(self, scan_name: str) -> dict[str, Any]:
        """Return an entry of an EmbodiedScan sentence file for the scan `scan_name`."""
        context = self.distractor_ids, self.anchors, self.anchor_ids
        record = sentence_record(scan_name, self.text, self.target_id, self.target, *context)
        return record | {"tokens_positive": [list(self.span)], "family": self.family}


def generate_descriptions(
    objects: SceneObjects,
    count: int,
    rng: np.random.Generator,
    split: Literal["train", "val"] = "train",
) -> list[Description]:
    """Return up to `count` unique sentences, each true of one visible object and of no other.

    `split` selects the templates.
    """
    if not len(objects.boxes):
        return []
    scalar_rng = Random(int(rng.integers(2**63)))  # faster than NumPy for scalar samples
    sampler = _ClauseSampler(objects, scalar_rng)
    realizer = SentenceRealizer(objects, split, scalar_rng)
    descriptions: dict[str, Description] = {}
    while len(descriptions) < count and (sample := sampler.sample_clause()):
        family, clause = sample
        for _ in range(_MAX_REALIZATION_ATTEMPTS):
            sentence = realizer.realize_clause(sampler.add_redundant_predicates(clause, family))
            if sentence and sentence.text not in descriptions:
                descriptions[sentence.text] = Description(
                    sentence.text,
                    clause.target,
                    objects.labels[clause.target],
                    sentence.span,
                    tuple(objects.same_class_mask[clause.target].nonzero()[0].tolist()),
                    tuple(sentence.anchors.values()),
                    tuple(sentence.anchors),
                    family,
                    sentence.predicates,
                )
                break
    return list(descriptions.values())


class _ClauseSampler:
    """Samples the clauses that identify one object, stratified by family and by target."""

    def __init__(self, objects: SceneObjects, rng: Random) -> None:
        self.objects, self.rng = objects, rng
        self.has_distractors: list[bool] = objects.has_distractors.tolist()
        self.direct_predicates: dict[int, list[Predicate]] = defaultdict(list)
        """Per subject, the predicates whose anchors have no distractors."""
        self.use_counts: Counter[Clause] = Counter()
        self.pools: dict[bool, dict[str, dict[int, list[Clause]]]] = {True: {}, False: {}}
        """Clauses keyed by whether the target has a same-class distractor, family, and target."""
        has_same_class = [bool(mask.any()) for mask in objects.same_class_mask]
        for family, clause in self._enumerate_clauses(find_predicates(objects)):
            pool = self.pools[has_same_class[clause.target]].setdefault(family, {})
            pool.setdefault(clause.target, []).append(clause)

    def _enumerate_clauses(self, predicates: list[Predicate]) -> Iterator[tuple[str, Clause]]:
        """Fill `direct_predicates`, then yield each (family, clause) that identifies its target."""
        chainable_predicates = []
        for predicate in predicates:
            if not any(self.has_distractors[anchor] for anchor in predicate.anchors):
                self.direct_predicates[predicate.subject].append(predicate)
            elif not predicate.remaining_distractors and predicate.name in _CHAINABLE_PREDICATES:
                chainable_predicates.append(predicate)
        identifying_predicates = defaultdict(list)
        for target in self.objects.is_referable.nonzero()[0].tolist():
            if not self.has_distractors[target]:
                yield "class", Clause(target, ())
            partial_predicates = []
            for predicate in self.direct_predicates[target]:
                if predicate.remaining_distractors:
                    partial_predicates.append(predicate)
                    continue
                family = FAMILY_BY_PREDICATE[predicate.name]
                yield family, Clause(target, (predicate,))
                if family not in ("allocentric", "ordinal", "between"):
                    identifying_predicates[target].append(predicate)
            for a, b in combinations(partial_predicates, 2):
                is_unique = a.remaining_distractors.isdisjoint(b.remaining_distractors)
                if is_unique and _are_compatible(a, b):
                    yield "combined", Clause(target, (a, b))
        for predicate in chainable_predicates:
            if anchor_predicates := identifying_predicates[predicate.anchors[0]]:
                anchor_predicate = self._sample_predicate(anchor_predicates)
                if predicate.subject not in anchor_predicate.anchors:
                    yield "chained", Clause(predicate.subject, (predicate,), anchor_predicate)

    def _sample_predicate(self, predicates: list[Predicate]) -> Predicate:
        """Sample a name uniformly, regardless of its anchor count, then one of its predicates."""
        name = self.rng.choice(list(dict.fromkeys(predicate.name for predicate in predicates)))
        return self.rng.choice([predicate for predicate in predicates if predicate.name == name])

    def sample_clause(self) -> tuple[str, Clause] | None:
        """Return a (family, clause), or None once each clause has had `MAX_CLAUSE_USES` uses."""
        with_distractors = self.rng.random() < DISTRACTOR_FRACTION
        pool = self.pools[with_distractors] or self.pools[not with_distractors]
        if not pool:
            return None
        (family,) = self.rng.choices(list(pool), [FAMILY_WEIGHTS[name] for name in pool])
        clauses_by_target = pool[family]
        target = self.rng.choice(list(clauses_by_target))
        clauses = clauses_by_target[target]
        (clause,) = self.rng.choices(clauses, list(map(self._compute_weight, clauses)))
        self.use_counts[clause] += 1
        if self.use_counts[clause] == MAX_CLAUSE_USES:
            clauses.remove(clause)
            if not clauses:
                del clauses_by_target[target]
            if not clauses_by_target:
                del pool[family]
        return family, clause

    def _compute_weight(self, clause: Clause) -> float:
        """Return a sampling weight that favors unused clauses and large, nearby anchors."""
        centers, sizes_m = self.objects.boxes.center, self.objects.boxes.size
        weight = 0.1 ** self.use_counts[clause]
        for predicate in clause.predicates:
            for anchor in predicate.anchors:
                distance_m = math.dist(centers[anchor], centers[clause.target])
                weight *= min(math.hypot(*sizes_m[anchor]), 1.5) / (1 + distance_m)
        return weight

    def add_redundant_predicates(self, clause: Clause, family: str) -> Clause:
        """Randomly add a redundant relation or color to `clause`, as human speakers do."""
        if family in ("class", "ordinal", "combined"):
            return clause
        predicates = clause.predicates
        # An added predicate only shrinks a superlative's comparison set, so the clause stays true.
        candidates = [
            predicate
            for predicate in self.direct_predicates[clause.target]
            if _are_compatible(predicates[0], predicate)
        ]
        colors = [predicate for predicate in candidates if predicate.name in COLOR_PROTOTYPES]
        relations = [
            predicate for predicate in candidates if predicate.name in _REDUNDANT_PREDICATES
        ]
        if relations and family != "chained" and self.rng.random() < 0.15:
            predicates = (*predicates, self._sample_predicate(relations))
        if colors and self.rng.random() < 0.3:
            predicates = (*predicates, colors[0])
        return clause._replace(predicates=predicates)


def _are_compatible(a: Predicate, b: Predicate) -> bool:
    """Return whether `a` and `b` differ in name and anchors, and are not two colors or regions."""
    family_a, family_b = FAMILY_BY_PREDICATE[a.name], FAMILY_BY_PREDICATE[b.name]
    is_duplicate = a.name == b.name or family_a == family_b in ("color", "room")
    return not is_duplicate and set(a.anchors).isdisjoint(b.anchors)
