"""Splitting of a list of targets, such as "the pen and the stapler", into one part per target."""

from itertools import pairwise

from egoground.language.parser.noun_phrases import Chunk, NounPhrase
from egoground.language.parser.spelling import get_lemmas
from egoground.language.parser.tokenizer import Token

_CONJUNCTIONS = ("and", "plus", "as well as", "together with", "along with")
_SENTENCE_TAGS = ("stop", "is", "there", "select", "it", "of it")
"""Tags that show the text to be more than a list of noun phrases."""


def split_targets(chunks: list[Chunk]) -> list[list[Chunk]]:
    """Return the chunks of each coordinated target, or `[chunks]` if there is one target."""
    start = int(bool(chunks) and chunks[0].tag in ("select", "approach"))
    tags = [chunk.tag for chunk in chunks[start:]]
    while tags[-1:] == ["stop"]:
        tags.pop()
    is_sentence = any(
        tag in _SENTENCE_TAGS and previous_tag != "that" for previous_tag, tag in pairwise(tags)
    )
    if tags[:1] != ["noun"] or is_sentence:
        return [chunks]
    parts = [chunks[: start + 1]]
    for index in range(start + 1, len(chunks)):
        if _starts_target(parts[-1], chunks[index:]):
            parts.append([])
        else:
            parts[-1].append(chunks[index])
    return parts


def _may_be_target(phrase: NounPhrase) -> bool:
    """Rule out a coordinated verb: "the shelf is wide and | takes up the wall"."""
    verb_lemmas = get_lemmas(phrase.text).get("VERB", (phrase.text,))
    return phrase.in_dictionary or phrase.text in verb_lemmas


def _starts_target(previous_chunks: list[Chunk], chunks: list[Chunk]) -> bool:
    """Return whether `chunks` are a separator and another target, rather than another anchor."""
    separator, phrase = chunks[0], chunks[1] if len(chunks) > 1 else None
    if not isinstance(phrase, NounPhrase) or phrase.is_part or phrase.is_position:
        return False
    if any(chunk.tag in ("not", "without", "unknown") for chunk in previous_chunks):
        return False
    relations = [
        chunk.value or "on"
        for chunk in previous_chunks
        if isinstance(chunk, Token) and chunk.tag in ("relation", "from")
    ]
    if separator.tag == "comma":
        has_conjunction = any(chunk.text in _CONJUNCTIONS for chunk in chunks[2:])
        return not relations and has_conjunction and chunks[2].tag in ("comma", "and")
    if separator.text not in _CONJUNCTIONS or not _may_be_target(phrase):
        return False
    if not relations or relations[-1] in ("on", "in"):  # an object has one support
        return True
    # "The jar by the oven and | the pot by the sink" has two targets with a relation each.
    has_relation = len(chunks) > 3 and (chunks[2].tag, chunks[3].tag) == ("relation", "noun")
    is_parallel = has_relation and bool(phrase.determiners) and chunks[2].text != "with"
    return is_parallel and relations[-1] not in ("between", "middle of", "with")
