"""Surface realization: from predicates to a sentence."""

import re
from collections.abc import Sequence
from random import Random
from typing import NamedTuple

from egoground.benchmark.grounding_metric import VIEW_DEPENDENT_WORDS
from egoground.benchmark.spans import Span, find_mentions
from egoground.language.generation.nouns import INTRINSIC_FRAME_NOUNS, MASS_NOUNS, get_synonyms
from egoground.language.generation.predicates import Predicate
from egoground.language.generation.scene import SceneObjects
from egoground.language.generation.templates import (
    COMMANDS,
    PHRASES,
    SENTENCE_TEMPLATES,
    VIEW_DEPENDENT_PREDICATES,
)
from egoground.language.plurals import get_head_noun, is_plural
from egoground.language.spatial.attributes import COLOR_PROTOTYPES

_TARGET_PLACEHOLDER = "\0"
"""Substitutes for the target's noun during formatting, so that its span can be located."""
_INDEFINITE_ADJECTIVES = {
    *COLOR_PROTOTYPES, "gray", "tan", "large", "big", "small", "little", "tall",
}  # fmt: skip
"""Adjectives that can follow an indefinite article."""


class Clause(NamedTuple):
    """The semantic content of one sentence."""

    target: int
    predicates: tuple[Predicate, ...]
    anchor_predicate: Predicate | None = None
    """Identifies an anchor that has distractors."""


class RealizedSentence(NamedTuple):
    text: str
    span: Span
    anchors: dict[int, str]
    """Maps each anchor's index to its noun in `text`."""
    predicates: tuple[Predicate, ...]


class _Phrase(NamedTuple):
    prefix: str
    """A viewpoint clause that precedes the sentence, or empty."""
    attributive: str
    """The form after a noun: "on the desk"."""
    predicative: str
    """The form after "it" or "that": "is on the desk"."""


class SentenceRealizer:
    """Fills the templates of `split` with nouns and phrases sampled by `rng`."""

    def __init__(self, objects: SceneObjects, split: str, rng: Random) -> None:
        self.objects, self.split, self.rng = objects, split, rng

    def realize_clause(self, clause: Clause) -> RealizedSentence | None:
        """Return a sentence, or None if the sampled words are incompatible. A retry may succeed."""
        anchor_nouns: dict[int, str] = {}
        adjectives, phrases = [], []
        for predicate in sorted(clause.predicates, key=_is_color):
            template = self._sample_phrase(predicate)
            if template.startswith("~"):
                adjectives.append(template[1:])
            else:
                anchor_phrases = [
                    self._realize_anchor(anchor, clause.anchor_predicate, anchor_nouns)
                    for anchor in predicate.anchors
                ]
                self.rng.shuffle(anchor_phrases)
                phrases.append(_format_phrase(template, anchor_phrases))
        noun = self._sample_noun(clause.target)
        text = self._fill_template(noun, adjectives, phrases)
        if text is None:
            return None
        start = text.index(_TARGET_PLACEHOLDER)
        text = text.replace(_TARGET_PLACEHOLDER, noun)
        predicates = tuple(filter(None, (*clause.predicates, clause.anchor_predicate)))
        is_view_dependent = any(
            predicate.name in VIEW_DEPENDENT_PREDICATES for predicate in predicates
        )
        if VIEW_DEPENDENT_WORDS.isdisjoint(text.split()) == is_view_dependent:
            return None
        if any(len(find_mentions(text, name)) != 1 for name in anchor_nouns.values()):
            return None
        return RealizedSentence(text, (start, start + len(noun)), anchor_nouns, predicates)

    def _sample_phrase(self, predicate: Predicate) -> str:
        templates = PHRASES[self.split][predicate.name]
        if predicate.name in ("left of", "right of") and (
            self.objects.head_nouns[predicate.anchors[0]] in INTRINSIC_FRAME_NOUNS
        ):
            templates = [template for template in templates if re.search("fac|look", template)]
        return self.rng.choice(templates)

    def _sample_noun(self, object_index: int) -> str:
        synonyms = get_synonyms(self.objects.class_names[object_index])
        return synonyms[0] if self.rng.random() < 0.55 else self.rng.choice(synonyms)

    def _realize_anchor(
        self, anchor: int, predicate: Predicate | None, anchor_nouns: dict[int, str]
    ) -> str:
        """Return a definite noun phrase for `anchor` and record its noun in `anchor_nouns`."""
        noun = anchor_nouns[anchor] = self._sample_noun(anchor)
        if predicate is None or predicate.subject != anchor:
            return f"the {noun}"
        template = self._sample_phrase(predicate)
        if template.startswith("~"):
            return f"the {template[1:]} {noun}"
        anchor_phrases = [
            self._realize_anchor(nested_anchor, None, anchor_nouns)
            for nested_anchor in predicate.anchors
        ]
        phrase = _format_phrase(template, anchor_phrases)
        # Without "that", the phrase could attach to the target.
        return f"the {_add_partitive(noun, noun)} that {phrase.predicative}"

    def _fill_template(
        self, noun: str, adjectives: Sequence[str], phrases: Sequence[_Phrase]
    ) -> str | None:
        """Return a sentence with `_TARGET_PLACEHOLDER` for `noun`, or None if ungrammatical."""
        prefix = "".join(f"{phrase.prefix}, " for phrase in phrases if phrase.prefix)
        if len(phrases) > 1 and prefix:
            return None
        form = ("no phrase", "one phrase", "two phrases")[len(phrases)]
        if form == "one phrase" and not prefix and self.rng.random() < 0.35:
            form = "declarative"
        template = self.rng.choice(SENTENCE_TEMPLATES[self.split][form])
        allows_indefinite = (
            _INDEFINITE_ADJECTIVES.issuperset(adjectives) and get_head_noun(noun) not in MASS_NOUNS
        )
        if "{a}" in template and not allows_indefinite:
            return None
        nominal = " ".join([*adjectives, _add_partitive(noun, _TARGET_PLACEHOLDER)])
        has_vowel_onset = re.match("[aeio]|u(?!ni|s|t)", nominal.replace(_TARGET_PLACEHOLDER, noun))
        phrases = phrases or [_Phrase("", "", "")]
        text = prefix + template.format(
            the=f"the {nominal}",
            a=f"{'an' if has_vowel_onset else 'a'} {nominal}",
            bare=nominal,
            do=self.rng.choice(COMMANDS[self.split]),
            at=phrases[0].attributive,
            is_at=phrases[0].predicative,
            is_also=phrases[-1].predicative,
        )
        add_period = self.rng.random() < (0.9 if ". " in text else 0.25)
        return text + "." * (add_period and not text.endswith("?"))


def _is_color(predicate: Predicate) -> bool:
    return predicate.name in COLOR_PROTOTYPES


def _add_partitive(noun: str, text: str) -> str:
    """Prefix `text` with "set of" if `noun` is plural ("blinds"), to agree with "is" and "it"."""
    return f"set of {text}" if is_plural(noun) and " of " not in noun else text


def _format_phrase(template: str, anchor_phrases: Sequence[str]) -> _Phrase:
    prefix, _, body = template.rpartition(" > ")
    attributive, _, predicative = body.partition(" / ")
    parts = (prefix, attributive, predicative or f"is {attributive}")
    return _Phrase(*(part.format(*anchor_phrases) for part in parts))
