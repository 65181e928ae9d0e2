"""Noun phrase chunking of a token sequence."""

from dataclasses import dataclass, field

from egoground.language.lexicon import PART_NOUNS, VISUAL_MODIFIERS
from egoground.language.parser.spelling import NounDictionary, get_lemmas
from egoground.language.parser.tokenizer import Token, join_tokens
from egoground.language.plurals import is_plural, singularize_noun
from egoground.language.query import Attribute, Mention

_DETERMINER_TAGS = {"the", "a", "this", "another", "all", "no"}
_MODIFIER_TAGS = {"appearance", "position", "number", "ordinal", "group", "filler", "non"}
_INFIX_TAGS = {"appearance", "number", "group", "filler", "and", "comma"}
"""Tags that may occur between the open-class words of one noun phrase."""
_IGNORED_TAGS = {"filler", "the", "a", "group", "word"}
_VERB_LIKE_NOUNS = (
    "shed", "sled", "ceiling", "painting", "railing", "clothing", "drawing", "ring", "swing",
    "shelving", "seating", "bedding", "awning", "dolly",
)  # fmt: skip
_END_TOKEN = Token("stop", "", "")


@dataclass(eq=False)
class NounPhrase:
    mention: Mention = field(default_factory=Mention)
    determiners: set[str] = field(default_factory=set)
    pending_rank: int = 0
    """An ordinal whose direction follows the phrase: "the second chair | from the left"."""
    in_dictionary: bool = False
    """Whether the head noun is in the dictionary. If not, it may be a verb or an adjective."""
    is_position: bool = False
    """Whether the phrase names a region of the room, as in "the far corner"."""
    is_part: bool = False
    """Whether the phrase names a part of an object, as in "four legs"."""
    is_generic: bool = False
    """Whether the head is "thing" or a synonym, which, unlike "one", refers to no earlier noun."""
    is_partitive: bool = False
    """Whether the phrase selects from a set: "the larger of the two desks"."""
    pending_negation: str = ""
    """The word, such as "non", that negates the next modifier."""
    tag = "noun"

    @property
    def text(self) -> str:
        return self.mention.text

    @property
    def is_plural(self) -> bool:
        return self.mention.count > 1 or is_plural(self.mention.noun)

    def add_modifier(self, token: Token) -> None:
        if token.tag == "number":
            self.mention.count = int(token.value)
        elif token.tag == "ordinal":
            self.pending_rank = int(token.value)
        elif token.tag in ("non", "not"):
            self.pending_negation = token.text
        elif token.tag in ("appearance", "position"):
            takes_rank = token.tag == "position" or token.text.endswith("est")
            rank = max(1, self.pending_rank * takes_rank)
            negation, self.pending_negation = self.pending_negation, ""
            text = f"{negation} {token.text}".strip()
            attribute = Attribute(token.value, bool(negation), rank, token.is_comparative, text)
            self.mention.attributes.append(attribute)
            self.pending_rank *= not takes_rank


Chunk = Token | NounPhrase


class NounPhraseChunker:
    def __init__(self, tokens: list[Token], dictionary: NounDictionary) -> None:
        self.tokens, self.dictionary = tokens, dictionary
        self.unparsed_words: list[str] = []

    def chunk_tokens(self) -> list[Chunk]:
        """Merge the tokens of each noun phrase into one chunk and drop other `_IGNORED_TAGS`.

        A word outside a noun phrase that the lexicon does not explain gets the tag "unknown".
        """
        chunks: list[Chunk] = []
        start = 0
        while start < len(self.tokens):
            token = self.tokens[start]
            phrase, end = self._read_phrase(start)
            if phrase is not None:
                phrase.mention.text = join_tokens(self.tokens[start:end])
                chunks.append(phrase)
            elif token.tag == "this":
                chunks.append(Token("it", "", token.text))
            elif token.tag == "word" and token.text.endswith("ly") and not self._has_object(start):
                self.unparsed_words.append(token.text)  # an adverb does not interrupt its clause
            elif token.tag == "word" or token.value == "unparsed" or self._is_preposition(start):
                chunks.append(Token("unknown", "", token.text))
            elif token.tag not in _IGNORED_TAGS:
                chunks.append(token)
            start = end if phrase else start + 1
        return chunks

    def _get_token(self, index: int) -> Token:
        return self.tokens[index] if index < len(self.tokens) else _END_TOKEN

    def _has_object(self, index: int) -> bool:
        return self._get_token(index + 1).text in ("from", "to")

    def _is_preposition(self, index: int) -> bool:
        """Return whether the token at `index` is a preposition without a spatial meaning."""
        return (
            self.tokens[index].text in ("to", "for", "as")
            and self._get_token(index + 1).tag in ("the", "a", "another")
            and self.tokens[max(0, index - 1)].tag != "relation"
        )

    def _read_phrase(self, start: int) -> tuple[NounPhrase | None, int]:
        """Return the noun phrase at token index `start` and its end index, or (None, `start`)."""
        phrase, first_token = NounPhrase(), self._get_token(start)
        if first_token.tag == "position" and first_token.text.startswith("the "):
            phrase.determiners.add("the")
        end = self._read_modifiers(phrase, start)
        words, end = self._read_words(end, follows_determiner=bool(phrase.determiners))
        # The head follows more modifiers: "a wall | mounted shelf", "a soft | and roomy chair".
        unparsed_words = []
        while words and (continuation := self._find_continuation(end, words[-1])):
            if phrase.pending_negation:
                unparsed_words.append(phrase.pending_negation)
            elif self._has_known_head(words[-1]):
                phrase.mention.aliases.append(" ".join(words))
                words = []
            unparsed_words, phrase.pending_negation = unparsed_words + words, ""
            for modifier in self.tokens[end:continuation]:
                phrase.add_modifier(modifier)
            words, end = self._read_words(continuation, follows_determiner=True)
        has_pronoun_head = self._get_token(end).tag == "one"
        if phrase.pending_negation and len(words) + has_pronoun_head > 1:  # "a non | stick pan"
            unparsed_words += [phrase.pending_negation, words.pop(0)]
        elif phrase.pending_negation and words:  # "a non | chair"
            phrase.mention.excluded_nouns.append(words.pop())
        is_head = len(words) == 1 and end == start + 2 and phrase.determiners
        while words and (has_pronoun_head or not is_head) and self._is_unknown_modifier(words):
            unparsed_words.append(words.pop(0))
        unparsed_words += [t.text for t in self.tokens[start:end] if t.value == "unparsed"]
        if not self._set_head(phrase, words, start, end):
            return None, start
        self.unparsed_words += unparsed_words
        return phrase, end + has_pronoun_head

    def _set_head(self, phrase: NounPhrase, words: list[str], start: int, end: int) -> bool:
        """Set the noun of `phrase` to `words`; return False if the tokens name no object."""
        mention = phrase.mention
        mention.noun = " ".join(words)
        if words:
            phrase.in_dictionary = self._has_known_head(words[-1])
            phrase.is_part = not phrase.in_dictionary and singularize_noun(words[-1]) in PART_NOUNS
        if self._get_token(end).tag == "one":
            phrase.is_generic = not self._get_token(end).text.startswith("one")
            return True
        last_token = self._get_token(end - 1) if end > start else _END_TOKEN
        phrase.is_position = not words and last_token.tag == "position"
        ends_with_adjective = not words and last_token.tag == "appearance"
        if ends_with_adjective and self._has_known_head(last_token.text) and phrase.determiners:
            mention.noun = mention.attributes.pop().name  # "an orange"
        has_modifiers = mention.attributes or phrase.pending_rank or mention.count > 1
        return bool(
            mention.noun
            or mention.excluded_nouns
            or "another" in phrase.determiners
            or (phrase.determiners & {"the", "a"} and has_modifiers)  # "the larger"
        )

    def _read_modifiers(self, phrase: NounPhrase, start: int) -> int:
        """Add the determiners and modifiers from index `start` to `phrase`; return their end."""
        end = start
        while True:
            token, next_tag = self._get_token(end), self._get_token(end + 1).tag
            previous_tag = self._get_token(end - 1).tag if end > start else ""
            allows_determiner = previous_tag in {"", "group", "of", *_DETERMINER_TAGS}
            if token.tag in _DETERMINER_TAGS and allows_determiner:
                phrase.determiners.add(token.tag)
                phrase.is_partitive |= previous_tag == "of"
            elif token.tag in _MODIFIER_TAGS or (
                token.tag == "not" and phrase.determiners and next_tag in _MODIFIER_TAGS
            ):
                # "To the left" ends a clause, so it must not modify the next clause's first noun.
                ends_clause = token.text.startswith(("to ", "from "))
                if (token.tag == "filler" and not previous_tag) or ends_clause:
                    return end
                phrase.add_modifier(token)
            elif token.text == "light" and next_tag == "appearance":
                phrase.mention.attributes.append(Attribute("light"))
            elif token.value == "closest to" and previous_tag == "the" and " " not in token.text:
                phrase.mention.attributes.append(Attribute("front"))
            elif not (
                (
                    token.tag == "of"
                    and previous_tag in ("appearance", "position", "ordinal")
                    and phrase.determiners
                )
                or (token.tag in ("and", "comma") and previous_tag == next_tag == "appearance")
                or (token.tag == "one" and next_tag in ("word", "appearance"))
                or (token.tag == "word" and token.text.endswith("ly") and next_tag == "appearance")
            ):
                return end
            end += 1

    def _read_words(self, start: int, follows_determiner: bool) -> tuple[list[str], int]:
        """Return the open-class words from index `start` that can form a noun, and their end."""
        if start and self.tokens[start - 1].text in ("i", "we") and not follows_determiner:
            return [], start  # a verb
        words: list[str] = []
        while (token := self._get_token(start + len(words))).tag == "word":
            if words and self._ends_noun(words[-1], start + len(words)):
                break
            words.append(token.text)
        return words, start + len(words)

    def _ends_noun(self, last_word: str, index: int) -> bool:
        """Return whether the word at `index` is outside the noun that ends in `last_word`."""
        word, next_token = self.tokens[index].text, self._get_token(index + 1)
        if self._has_known_head(word) or word in VISUAL_MODIFIERS:
            return False
        follows_head = self._has_known_head(last_word) and last_word not in VISUAL_MODIFIERS
        word_classes = get_lemmas(word).keys()
        is_finite_verb = word.endswith("s") and "VERB" in word_classes
        if next_token.tag == "word":  # "a shelf | storing books", but "a wall writing board"
            is_participle = word.endswith("ing") and word_classes == {"VERB"}
            has_object = is_finite_verb or (is_participle and is_plural(next_token.text))
            return follows_head and has_object
        takes_object = next_token.tag in ("the", "a", "it") or next_token.text == "to"
        is_verb = takes_object or (is_finite_verb and "NOUN" not in word_classes)
        if follows_head and (is_verb or not self.dictionary.is_word(word)):
            return True  # "the rug | hides the hatch"
        return self._is_modifier(word) and (follows_head or not self._is_modifier(last_word))

    def _is_unknown_modifier(self, words: list[str]) -> bool:
        """Return whether the first of `words` is neither a noun nor part of a compound noun."""
        word = words[0]
        if len(words) == 1:
            return self._is_modifier(word)
        if " " in word or word in VISUAL_MODIFIERS or self._has_known_head(word):
            return False
        if not self.dictionary.is_word(word):
            return self._has_known_head(words[-1])
        is_compound = len(words) == 2 and not self._has_known_head(words[-1])  # "a solar panel"
        return self._is_modifier(word) and not (is_compound or word.endswith("ing"))

    def _find_continuation(self, start: int, last_word: str) -> int | None:
        """Return the index of the phrase's next open-class word, past up to 4 `_INFIX_TAGS`."""
        is_complete = self._has_known_head(last_word) or (
            self._get_token(start).tag in ("and", "comma")
            and self._get_token(start + 1).tag == "word"
            and last_word not in VISUAL_MODIFIERS
            and get_lemmas(last_word).keys() - {"VERB"} == {"NOUN"}
        )
        for end in range(start, start + 5):
            token = self._get_token(end)
            if token.tag == "word":
                return end if end > start and not self._ends_noun(last_word, end) else None
            is_adjectival = token.tag == "appearance" or token.text.endswith(
                ("ed", "shape", "size", "side", "type")
            )
            if token.tag not in _INFIX_TAGS or (
                is_complete and not is_adjectival and token.text != "or"
            ):
                break
        return None

    def _has_known_head(self, word: str) -> bool:
        return self.dictionary.is_head_noun(word.rpartition(" ")[2])

    def _is_modifier(self, word: str) -> bool:
        """Return whether `word` is an adjective, an adverb or a participle, and so not a head."""
        if self._has_known_head(word) or word in _VERB_LIKE_NOUNS:
            return False
        if lemmas := get_lemmas(word):
            # An uninflected or -s verb form may be a noun that the table lacks.
            is_participle = word not in lemmas.get("VERB", (word,)) and not word.endswith("s")
            if "NOUN" in lemmas:
                return is_participle and word.endswith("ing")
            return is_participle or "ADJ" in lemmas or "VERB" not in lemmas
        return word.endswith(("ed", "ing", "ably", "ally", "less")) and not word.endswith("bed")
