"""Longest-match tokenization of a sentence into lexicon phrases and open-class words."""

import re
import unicodedata
from dataclasses import dataclass, replace
from functools import lru_cache

from egoground.language.lexicon import (
    CLAUSE_INITIAL_ENTRIES,
    ENTRIES,
    ORTHOGRAPHY_RULES,
    PARAPHRASE_RULES,
)
from egoground.language.parser.distances import DISTANCE_PATTERN
from egoground.language.parser.spelling import NounDictionary

VIEWPOINT_TAGS = ("facing", "standing", "entering", "centered")
_MAX_PHRASE_WORDS = 12
_MAX_NOUN_WORDS = 4
_RELATION_BY_PREPOSITION = {"on": "on", "at": "at", "in": "in", "near": "near", "along": "next to"}
_ENTRIES = [*CLAUSE_INITIAL_ENTRIES, *ENTRIES, ("distance", "", DISTANCE_PATTERN)]


@dataclass(frozen=True)
class Token:
    tag: str
    """The lexicon entry's tag, or "word" for an open-class word."""
    value: str
    text: str

    @property
    def is_comparative(self) -> bool:
        return re.search(r"(?:er|est|most|far|all the way)\b", self.text) is not None


def split_words(text: str) -> list[str]:
    """Return the lowercase words, numbers and punctuation of `text`, with contractions expanded."""
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    for pattern, replacement in ORTHOGRAPHY_RULES:
        text = re.sub(pattern, replacement, text)
    return re.findall(r"\d+\.\d+|[^\W_]+|[.,;!?:()]", text)


def get_word_tag(word: str) -> str:
    """Return the lexicon's tag for `word` in isolation, or "word" if it has none."""
    return (_match_entry(word, False) or ("word",))[0]


def join_tokens(tokens: list[Token]) -> str:
    return " ".join(token.text for token in tokens)


def tokenize_text(text: str, dictionary: NounDictionary) -> list[Token]:
    """Split `text`, the output of `split_words` joined by spaces, into tokens."""
    for pattern, replacement in PARAPHRASE_RULES:
        text = re.sub(pattern, replacement, text)
    words = text.split()
    tokens: list[Token] = []
    start = 0
    while start < len(words):
        is_clause_start = _is_clause_start(tokens)
        window = words[start : start + _MAX_PHRASE_WORDS]
        length = next((i for i, word in enumerate(window) if word in ".,;!?:"), len(window))
        for end in range(start + max(1, length), start, -1):
            phrase = " ".join(words[start:end])
            entry = _match_entry(phrase, is_clause_start)
            # A dictionary noun takes precedence over a filler: "side table" is one noun.
            may_be_noun = entry is None or (entry[0] == "filler" and not phrase.endswith("s"))
            if may_be_noun and end - start <= _MAX_NOUN_WORDS and dictionary.is_noun(phrase):
                entry = ("word", phrase)
            elif entry and entry[0] == "position" and _starts_noun(words, end - 1, dictionary):
                entry = None  # "on the end | table"
            if entry:
                break
        tokens.append(Token(*(entry or ("word", phrase)), phrase))
        start = end
    return _split_prepositions(tokens)


def _split_prepositions(tokens: list[Token]) -> list[Token]:
    """Split the preposition off each position token that modifies a noun: "on | the left desk"."""
    split_tokens = []
    for index, token in enumerate(tokens):
        first_word, _, remainder = token.text.partition(" ")
        next_tags = (next_token.tag for next_token in tokens[index + 1 : index + 4])
        head_tag = next((tag for tag in next_tags if tag not in ("appearance", "position")), "")
        starts_noun_phrase = (
            token.tag == "position" and remainder.startswith("the ") and " of " not in remainder
        )
        if starts_noun_phrase and first_word in _RELATION_BY_PREPOSITION and head_tag == "word":
            preposition = Token("relation", _RELATION_BY_PREPOSITION[first_word], first_word)
            split_tokens += [preposition, replace(token, text=remainder)]
        else:
            split_tokens.append(token)
    return split_tokens


def _starts_noun(words: list[str], index: int, dictionary: NounDictionary) -> bool:
    return index + 1 < len(words) and dictionary.is_noun(" ".join(words[index : index + 2]))


def _is_clause_start(tokens: list[Token]) -> bool:
    """Return whether `tokens` end at a sentence boundary or after a viewpoint phrase.

    Example of the latter: "standing at the door | facing the bed".
    """
    previous_tags = [token.tag for token in tokens[-8:] if token.text != "please"]
    if not previous_tags or previous_tags[-1] == "stop":
        return True
    for tag in reversed(previous_tags):
        if tag in ("standing", "entering", "centered"):
            return True
        if tag in ("stop", "is", "select", "facing"):
            break
    return False


@lru_cache(maxsize=50_000)
def _match_entry(phrase: str, is_clause_start: bool) -> tuple[str, str] | None:
    """Return the (tag, value) of the first lexicon entry that matches all of `phrase`."""
    match = _compile_entries(is_clause_start).fullmatch(phrase)
    return _ENTRIES[int(match.lastgroup[1:])][:2] if match and match.lastgroup else None


@lru_cache
def _compile_entries(is_clause_start: bool) -> re.Pattern[str]:
    """Return an alternation of the entries, each followed by an empty group named by its index."""
    start = 0 if is_clause_start else len(CLAUSE_INITIAL_ENTRIES)
    alternatives = [f"(?:{entry[2]})$(?P<e{index}>)" for index, entry in enumerate(_ENTRIES)]
    return re.compile("|".join(alternatives[start:]))
