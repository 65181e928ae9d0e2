"""The probability that an answer's first box is right, as a logistic model of the ranking.

`experiments/calibration.py` fits the coefficients.
"""

import numpy as np
from jaxtyping import Bool
from scipy.special import expit, logit

from egoground.language.query import Query
from egoground.language.spatial.candidates import Candidates

RANKING_COEFFICIENTS = {
    "bias": 0.13,
    "log_odds": 0.5,
    "log_probability": 0.7,
    "log_distractor_count": -0.47,
    "has_no_distractor": -1.09,
    "presence": 0.78,
    "min_truth": 0.62,
    "context_noun_count": -0.32,
    "has_unparsed_words": -0.43,
}
"""For objects whose labels and boxes are right."""
DETECTION_COEFFICIENTS = {"bias": 0.67, "ranking_logit": 0.73, "log_distractor_count": -0.41}
"""For detected objects, which may be mislabeled, missed or spurious.

The detector's scores enter through `presence` and through the candidates' probabilities.
"""


def compute_features(
    query: Query,
    candidates: Candidates,
    best: int,
    is_acceptable: Bool[np.ndarray, "n"],
    max_confidence: float,
) -> dict[str, float]:
    """Describe the evidence for candidate `best` against those that are not `is_acceptable`."""
    probability, clauses = candidates.probability, candidates.clauses
    acceptable_probability = probability[is_acceptable].sum()
    second_probability = probability[~is_acceptable].max(initial=0)
    distractor_count = candidates.instance_probability[~is_acceptable].sum()
    truths = [clause.truth[best] for clause in clauses if clause.truth is not None]
    context_noun_count = sum(clause.predicate.name == "mentioned with" for clause in clauses)
    # The fitted sentences all single out one object, so the model alone would not detect a tie.
    pairwise_probability = 1 / (1 + second_probability / acceptable_probability)
    features = {
        "bias": 1.0,
        "log_odds": logit(np.clip(acceptable_probability, 0.001, 0.999)),
        "log_probability": np.log(acceptable_probability),
        "log_distractor_count": np.log1p(distractor_count),
        "has_no_distractor": np.exp(-3 * distractor_count),
        "presence": candidates.presence,
        "min_truth": min(truths, default=1.0),
        "context_noun_count": min(context_noun_count, 2),
        "has_unparsed_words": bool(query.unparsed_words),
        "max_confidence": min(max_confidence, pairwise_probability, candidates.presence),
    }
    return features | {"ranking_logit": _compute_logit(features, RANKING_COEFFICIENTS)}


def predict_confidence(features: dict[str, float], coefficients: dict[str, float]) -> float:
    return float(min(expit(_compute_logit(features, coefficients)), features["max_confidence"]))


def _compute_logit(features: dict[str, float], coefficients: dict[str, float]) -> float:
    return sum(value * features[name] for name, value in coefficients.items())
