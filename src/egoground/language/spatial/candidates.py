"""The objects that a mention may refer to, with the evidence of each clause about them."""

from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Bool, Float

from egoground.language.query import Attribute, Mention, Relation
from egoground.language.spatial.clause_weights import LIKELIHOOD_FLOOR
from egoground.language.spatial.viewpoint import Indices


@dataclass(frozen=True, eq=False)
class ClauseScores:
    """One clause's evidence per candidate."""

    predicate: Attribute | Relation
    likelihood: Float[np.ndarray, "n"]
    """For the ranking: relative to the candidate that fits best, and above 0."""
    weight: float
    """The exponent of `likelihood`."""
    truth: Float[np.ndarray, "n"] | None
    """The probability that the clause is true. None if it is only a hint for the ranking."""
    is_absolute: bool = False
    """Whether `truth` is independent of the viewpoint and of the other candidates."""


@dataclass(eq=False)
class Candidates:
    indices: Indices
    class_score: Float[np.ndarray, "n"]
    """Each candidate's score for the mention's noun, normalized to a maximum of 1."""
    instance_probability: Float[np.ndarray, "n"]
    """The probability that each candidate belongs to the category, if the room contains it."""
    presence: float
    """The probability that the room contains an instance of the noun."""
    likelihood: Float[np.ndarray, "n"]
    """The product of the clauses' weighted likelihoods, scaled to at most 1."""
    clauses: list[ClauseScores] = field(default_factory=list)
    anchors: list[tuple[str, Mention, Indices]] = field(default_factory=list)
    """Per anchor: the relation name, the mention, and each candidate's best anchor object."""

    @property
    def is_instance(self) -> Bool[np.ndarray, "n"]:
        return self.instance_probability > 0.5

    @property
    def probability(self) -> Float[np.ndarray, "n"]:
        return self.class_score * self.likelihood / (self.class_score @ self.likelihood)

    @property
    def relative_probability(self) -> Float[np.ndarray, "n"]:
        return self.probability / self.probability.max()

    @property
    def distractor_weights(self) -> Float[np.ndarray, "n"]:
        """Each candidate's weight in the comparison set of a superlative such as "leftmost"."""
        weights = self.class_score * self.likelihood**0.7
        return weights / weights.max()

    @property
    def absolute_truths(self) -> Float[np.ndarray, "clauses n"]:
        truths = [clause.truth for clause in self.clauses if clause.is_absolute]
        return np.array(truths).reshape(-1, len(self.indices))

    def apply_clause(
        self,
        predicate: Attribute | Relation,
        likelihood: Float[np.ndarray, "n"],
        weight: float,
        truth: Float[np.ndarray, "n"] | None = None,
        is_absolute: bool = False,
    ) -> None:
        """Multiply in `likelihood` to the power `weight`. Pass it and `truth` before negation."""
        # Speakers choose the clause that fits the target best, so normalize by the best candidate.
        likelihood = likelihood / ((likelihood * self.class_score).max() + 0.02)
        if predicate.negated:
            likelihood, truth = 1 - likelihood.clip(0, 1), None if truth is None else 1 - truth
        likelihood = LIKELIHOOD_FLOOR + likelihood
        is_absolute &= truth is not None
        self.clauses.append(ClauseScores(predicate, likelihood, weight, truth, is_absolute))
        self.likelihood = self.likelihood * likelihood**weight
        self.likelihood = (self.likelihood / self.likelihood.max()).clip(1e-100)
