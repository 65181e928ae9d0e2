"""Word look-ups: known nouns, word classes, spelling correction and language identification."""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache

from rapidfuzz import process
from rapidfuzz.distance import OSA

from egoground.language.lexicon import GRAMMAR_WORDS
from egoground.language.parser.distances import DISTANCE_PATTERN
from egoground.language.plurals import singularize_noun

_FOREIGN_FUNCTION_WORDS = frozenset(
    """
der die das dem ein eine einen und ist wo mir auf neben unter bitte nicht le la les un une du des de
et est sur dans sous moi près où el los las una del en con que está por dónde il lo gli della sul
sulla di dov è da na um uma em onde het een naast waar op och är på ve bir yang di
""".split()
)


@lru_cache(maxsize=50_000)
def get_lemmas(word: str) -> dict[str, tuple[str, ...]]:
    """Return the lemmas of `word` per class that it can have: "NOUN", "VERB", "ADJ" or "ADV"."""
    from lemminflect import getAllLemmas  # loads its table on first use

    lemmas: dict[str, tuple[str, ...]] = getAllLemmas(word)
    return lemmas


class NounDictionary:
    """The singular forms of `nouns`. The parser also accepts out-of-vocabulary nouns."""

    def __init__(self, nouns: Iterable[str] = (), is_english: Callable[[str], bool] = bool) -> None:
        self._nouns = {singularize_noun(noun) for noun in nouns}
        self._head_nouns = {noun.rpartition(" ")[2] for noun in self._nouns}
        words = sorted({word for noun in self._nouns for word in noun.split()})
        grammar_words = sorted({*GRAMMAR_WORDS, *re.findall(r"[a-z]{4,}", DISTANCE_PATTERN)})
        self._vocabulary = words + [f"{word}s" for word in words] + grammar_words
        self._is_english = is_english

    def is_noun(self, phrase: str) -> bool:
        return singularize_noun(phrase) in self._nouns

    def is_head_noun(self, word: str) -> bool:
        return singularize_noun(word) in self._head_nouns

    def is_word(self, word: str) -> bool:
        """Return whether `word` is English or part of a dictionary noun."""
        return (
            self._is_english(word)
            or self._is_english(singularize_noun(word))
            or word in self._vocabulary
            or bool(get_lemmas(word))
        )

    def is_foreign_text(self, words: list[str], english_count: int) -> bool:
        """Return whether the open-class `words` are more likely another language than English.

        `english_count` is the number of the sentence's other words, which are in the lexicon.
        """
        foreign_score = 0
        for word in filter(str.isalpha, words):
            is_latin = max(word) < "\N{LATIN SMALL LETTER TURNED A}"
            if (word in _FOREIGN_FUNCTION_WORDS or not is_latin) and word not in self._vocabulary:
                foreign_score += 2
            elif self.is_word(word):
                english_count += 1
            else:
                foreign_score += self.correct_spelling(word) == word
        return foreign_score > max(1, english_count)

    def correct_spelling(self, word: str) -> str:
        """Replace a non-English `word` with a noun or grammar word at edit distance 1, if any.

        Words of 10 or more letters allow distance 2. Words under 4 letters are not corrected.
        """
        if len(word) < 4 or self.is_word(word):
            return word
        max_edits = 1 if len(word) < 10 else 2
        match = process.extractOne(
            word, self._vocabulary, scorer=OSA.distance, score_cutoff=max_edits
        )
        return match[0] if match else word


@lru_cache(maxsize=8)
def get_noun_dictionary(
    nouns: tuple[str, ...], is_english: Callable[[str], bool]
) -> NounDictionary:
    return NounDictionary(nouns, is_english)
