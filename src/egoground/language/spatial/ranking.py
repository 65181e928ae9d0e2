"""Ranking of a room's objects for a query, by message passing over the query's relations.

Mentions and relations form a tree rooted at the target. Each relation passes up the likelihood of
every candidate given the candidates of the child mention. Likelihoods have a floor, so an
undetected anchor or a misparsed clause lowers a candidate's probability but never to 0.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float

from egoground.language.object_classes import STRUCTURE_NAMES
from egoground.language.plurals import singularize_noun
from egoground.language.query import Mention, Query, Relation
from egoground.language.spatial.attributes import (
    COLOR_PROTOTYPES,
    POSITIONAL_ATTRIBUTES,
    compute_corner_gap_m,
    score_attribute,
)
from egoground.language.spatial.candidates import Candidates
from egoground.language.spatial.clause_truth import (
    UNKNOWN_TRUTH,
    compute_attribute_truth,
    is_absolute_relation,
    sharpen_scores,
)
from egoground.language.spatial.clause_weights import (
    SUPERLATIVE_RELATIONS,
    get_attribute_weight,
    get_relation_weight,
)
from egoground.language.spatial.relation_pairs import (
    MAX_PARTNERS,
    score_pairs,
    score_triples,
    select_partners,
)
from egoground.language.spatial.relations import cauchy_kernel
from egoground.language.spatial.room import RoomGeometry
from egoground.language.spatial.viewpoint import Viewpoint

MAX_DEPTH = 4
PARTIAL_MATCH_EXPONENT = 1.8
"""If an object matches the noun exactly, as a label does, a partial match is rarely the target."""
CORNER_PENALTY = 0.25
"""An object in a corner is usually described by that, and so less often in any other way."""
MIN_ANCHOR_TRUTH = 0.2
"""A false clause about an anchor makes its relation doubtful, not false."""
_CONTACT_RELATIONS = ("on", "at", "in", "next to", "near", "in front of", "closest to", "back to")


@dataclass(frozen=True, eq=False)
class RankingScene:
    room: RoomGeometry
    score_noun: Callable[[str, str], Float[np.ndarray, "objects"]]
    """From a noun and a need, either of which may be empty, to each object's probability."""
    viewpoint_room: Float[np.ndarray, "3"] | None = None


def rank_candidates(
    query: Query, scene: RankingScene, min_count: int, excluded_indices: Sequence[int] = ()
) -> Candidates:
    """Score all instances of the target, and other objects up to `min_count`, in no order.

    The objects at `excluded_indices` can only be anchors. At least one object must remain.
    """
    ranker, room = _Ranker(query, scene), scene.room
    view_origin, view_target = query.view_origin, query.view_target
    has_position = scene.viewpoint_room is not None
    if not has_position and view_origin and (origins := ranker.score_anchor(view_origin)):
        origin_index = origins.indices[origins.probability.argmax()]
        ranker.viewpoint = Viewpoint(room, room.aabbs.center[origin_index])
    if (
        view_target
        and singularize_noun(view_target.noun) != singularize_noun(query.target.noun)
        and (anchors := ranker.score_anchor(view_target))
    ):
        anchor_headings = ranker.viewpoint.estimate_object_headings(anchors.indices)
        heading = anchors.probability @ anchor_headings**2
        ranker.viewpoint = replace(ranker.viewpoint, explicit_heading=heading / heading.sum())
    candidates = ranker.score_mention(query.target, min_count, 0, excluded_indices)
    corner_scores = np.exp(-compute_corner_gap_m(room)[candidates.indices] / 0.6)
    candidates.likelihood = candidates.likelihood * np.exp(-CORNER_PENALTY * corner_scores)
    return candidates


class _Ranker:
    """A depth-first traversal of the query tree that applies each relation at most once."""

    def __init__(self, query: Query, scene: RankingScene) -> None:
        self.room, self.score_noun = scene.room, scene.score_noun
        self.viewpoint = Viewpoint(scene.room, scene.viewpoint_room)
        structure_scores = np.max([self.score_noun(noun, "") for noun in STRUCTURE_NAMES], axis=0)
        self.is_room_structure = structure_scores > 0.9
        # A relation with an ambiguous attachment is applied to both subjects, and is true if it is
        # true of either.
        self.original_relations = {
            replace(
                relation,
                subject=relation.alternative_subject,
                anchors=[replace(anchor) for anchor in relation.anchors],
                alternative_subject=None,
            ): relation
            for relation in query.relations
            if relation.alternative_subject
        }
        self.alternative_truths: dict[Relation, Float[np.ndarray, "objects"]] = {}
        self.pending_relations = [*query.relations, *self.original_relations]
        self.visited_mentions = {query.target}

    def score_anchor(self, mention: Mention, depth: int = 1) -> Candidates | None:
        """Return the candidates of the anchor `mention`, or None if no object matches its noun."""
        if self.score_noun(mention.noun, mention.need).max() < 0.01:
            return None
        return self.score_mention(mention, MAX_PARTNERS, depth)

    def score_mention(
        self, mention: Mention, min_count: int, depth: int, excluded_indices: Sequence[int] = ()
    ) -> Candidates:
        """Select candidates by noun score, then apply the attributes and relations of `mention`."""
        self.visited_mentions.add(mention)
        candidates = self._select_candidates(mention, min_count, depth == 0, excluded_indices)
        relations = [
            relation
            for relation in self.pending_relations
            if depth < MAX_DEPTH and self._is_child_relation(relation, mention)
        ]
        self.pending_relations = [
            relation for relation in self.pending_relations if relation not in relations
        ]
        # Comparisons come last: "the left one" is the leftmost of those that fit the other clauses.
        self._apply_attributes(mention, candidates, positional=False)
        relations.sort(key=lambda relation: relation.name in SUPERLATIVE_RELATIONS)
        for relation in relations:
            self._apply_relation(relation, mention, candidates, depth)
        self._apply_attributes(mention, candidates, positional=True)
        return candidates

    def _select_candidates(
        self, mention: Mention, min_count: int, is_target: bool, excluded_indices: Sequence[int]
    ) -> Candidates:
        scores = self.score_noun(mention.noun, mention.need)
        exponent = PARTIAL_MATCH_EXPONENT if is_target and scores.max() >= 1 else 1
        for alias in dict.fromkeys(mention.aliases):
            scores = scores + self.score_noun(alias, "") * (0.3 + 0.5 * scores)
        # Walls and floors are adjacent to most objects, so a weak noun match must not select them.
        scores = np.where(self.is_room_structure & (scores < 0.9), 0.01 * scores, scores)
        scores = scores.clip(1e-30)
        presence = min(1.0, scores.max())
        instance_probability = self._compute_instance_probability(scores)
        for noun in mention.excluded_nouns:
            if (excluded_scores := self.score_noun(noun, "")).max() > 0.5:
                keep_probability = 1 - self._compute_instance_probability(excluded_scores) + 1e-9
                scores, instance_probability = keep_probability * [scores, instance_probability]

        indices = np.argsort(-scores, kind="stable")
        indices = indices[~np.isin(indices, excluded_indices)]
        indices = indices[: max(min_count, (instance_probability[indices] > 0.5).sum())]
        relative_scores = scores[indices] / scores[indices[0]]
        count = (relative_scores > (1e-25 if is_target else 1e-3)).sum()
        indices, class_score = indices[:count], relative_scores[:count] ** exponent
        instance_probability = instance_probability[indices]
        presence *= instance_probability.max()
        return Candidates(indices, class_score, instance_probability, presence, np.ones(count))

    def _compute_instance_probability(self, scores: np.ndarray) -> np.ndarray:
        return sharpen_scores(scores / scores.max(), self.room.instance_threshold)

    def _is_child_relation(self, relation: Relation, mention: Mention) -> bool:
        """Return whether `mention` is one argument of `relation` and the others are unvisited."""
        children = [argument for argument in relation.arguments if argument is not mention]
        is_argument = len(children) == len(relation.arguments) - 1
        return is_argument and self.visited_mentions.isdisjoint(children)

    def _apply_attributes(self, mention: Mention, candidates: Candidates, positional: bool) -> None:
        for attribute in dict.fromkeys(mention.attributes):
            if (attribute.name in POSITIONAL_ATTRIBUTES) != positional:
                continue
            weights = candidates.distractor_weights if positional else candidates.class_score
            scores = score_attribute(attribute, self.viewpoint, candidates.indices, weights)
            truth = compute_attribute_truth(attribute, self.room, candidates.indices, scores)
            weight, is_color = get_attribute_weight(attribute), attribute.name in COLOR_PROTOTYPES
            candidates.apply_clause(attribute, scores, weight, truth, is_color)

    def _apply_relation(
        self, relation: Relation, mention: Mention, candidates: Candidates, depth: int
    ) -> None:
        """Score the other arguments of `relation` recursively and marginalize them out."""
        is_subject = relation.subject is mention
        child_mentions = relation.anchors if is_subject else [relation.subject]
        children = {
            child_mention: child
            for child_mention in child_mentions
            if (child := self.score_anchor(child_mention, depth + 1))
        }
        likelihood, truth = np.ones((2, len(candidates.indices)))
        presence = min((child.presence for child in children.values()), default=0.0)
        if children:
            likelihood, truth = self._marginalize_children(
                relation, is_subject, candidates, children
            )
        # Downweight the relation if its anchor is probably absent or undetected.
        weight = get_relation_weight(relation, is_subject) * min(1.0, presence / 0.1)
        presence *= len(children) == len(relation.anchors)
        truth = presence * truth + (1 - presence) * (0 if relation.negated else UNKNOWN_TRUTH)

        is_absolute = is_absolute_relation(relation)
        if is_subject and (scores := self._apply_room_structure(relation, candidates)) is not None:
            truth = np.maximum(scores, truth * presence)
            is_absolute &= singularize_noun(relation.anchors[0].noun) == "floor"
        if relation in self.alternative_truths:
            for _, anchor_mention, anchor_indices in candidates.anchors:
                if anchor_mention is relation.alternative_subject:
                    select_truth = np.minimum if relation.negated else np.maximum
                    truth = select_truth(truth, self.alternative_truths[relation][anchor_indices])
        if original := self.original_relations.get(relation):
            self.alternative_truths[original] = np.zeros(len(self.room.boxes))
            self.alternative_truths[original][candidates.indices] = truth
        is_hint = original is not None or relation.name == "mentioned with"
        candidates.apply_clause(
            relation, likelihood, weight, None if is_hint else truth, is_absolute
        )

    def _marginalize_children(
        self,
        relation: Relation,
        is_subject: bool,
        candidates: Candidates,
        children: dict[Mention, Candidates],
    ) -> tuple[Float[np.ndarray, "n"], Float[np.ndarray, "n"]]:
        """Return the likelihood and the truth of `relation`, and record the best anchors."""
        indices, partners = candidates.indices[:, None], []
        for child in children.values():
            positions, probability = select_partners(relation, candidates, child, self.room)
            truth = child.instance_probability * child.absolute_truths.min(axis=0, initial=1).clip(
                MIN_ANCHOR_TRUTH
            )
            columns = (child.indices, child.relative_probability, truth, child.distractor_weights)
            partners.append([probability, *(column[positions] for column in columns)])
        probability, child_indices, child_weights, child_truth, distractor_weights = partners[0]

        if len(partners) == 2:
            _, other_indices, other_weights, other_truth, _ = partners[1]
            scores, truth = score_triples(
                self.room, indices[..., None], child_indices[..., None], other_indices[:, None]
            )
            scores = scores * child_weights[..., None] * other_weights[:, None]
            truth = (truth * child_truth[..., None] * other_truth[:, None]).max(axis=(1, 2))
            pair_scores = [scores.max(axis=2), scores.max(axis=1)]
            likelihood = pair_scores[0].max(axis=1)
        else:
            if is_subject:
                arguments = (indices, child_indices, candidates.distractor_weights)
                scores, truth = score_pairs(relation, self.viewpoint, *arguments)
            else:
                arguments = (child_indices.T, indices.T, distractor_weights[0])
                scores, truth = map(np.transpose, score_pairs(relation, self.viewpoint, *arguments))
            truth, pair_scores = (truth * child_truth).max(axis=1), [scores * child_weights]
            likelihood = (scores * probability).sum(axis=1)
            if not (is_subject and relation.name in SUPERLATIVE_RELATIONS):
                # The best `count` anchors suffice: one by default, two in "with two lamps".
                top_scores = np.sort(pair_scores[0], axis=1)[:, -next(iter(children)).count :]
                likelihood = (likelihood + top_scores.mean(axis=1)) / 2
        if not relation.negated:
            for mention, partner, scores in zip(children, partners, pair_scores, strict=True):
                best_indices = np.take_along_axis(partner[1], scores.argmax(axis=1)[:, None], 1)
                candidates.anchors.append((relation.name, mention, best_indices[:, 0]))
        return likelihood, truth

    def _apply_room_structure(
        self, relation: Relation, candidates: Candidates
    ) -> Float[np.ndarray, "n"] | None:
        """Score a wall or floor anchor from the room's geometry, with or without such an object."""
        noun = singularize_noun(relation.anchors[0].noun)
        if noun == "wall" and relation.name in _CONTACT_RELATIONS:
            gap_m = self.room.wall_gaps_m[candidates.indices].min(axis=1)
            scores, weight = cauchy_kernel(gap_m, 0.3), 0.5
        elif noun == "floor" and relation.name == "on":
            bottom_m = self.room.aabbs.min_corner[:, 2]
            elevation_m = (bottom_m[candidates.indices] - np.quantile(bottom_m, 0.05)).clip(0)
            scores, weight = cauchy_kernel(elevation_m, 0.25), 3.0
        else:
            return None
        candidates.apply_clause(relation, scores, weight)
        return scores**2
