"""Rule-based English noun inflection. Only the last word of a noun (its head) is inflected."""

import re
from functools import lru_cache

_PLURAL_ONLY_NOUNS = ("clothes",)
_SINGULAR_NOUNS_IN_S = "atlas|bus|cactus|canvas|chassis|gas|iris|lens|tennis|thermos|trellis"
_SINGULAR_RULES = (
    (rf"\b({'|'.join(_PLURAL_ONLY_NOUNS)})$", r"\1"),
    (rf"\b({_SINGULAR_NOUNS_IN_S})(?:es)?$", r"\1"),
    (r"(shel|hal|scar|lea)ves$", r"\1f"),
    (r"knives$", "knife"),
    (r"mice$", "mouse"),
    (r"people$", "person"),
    (r"(bean|brown|cook|hood|mov|neckt|smooth)ies$", r"\1ie"),
    (r"(?<=[a-z]{2})ies$", "y"),
    (r"(?<=ch|sh|ss)es$|(?<=x)es$", ""),
    (r"(?<=[a-z][^su ])s$", ""),
)
"""(pattern, replacement) pairs. The first pattern that matches applies."""


@lru_cache(maxsize=50_000)
def singularize_noun(noun: str) -> str:
    """Return the singular of the lowercase `noun`, or `noun` itself if it has no other singular."""
    for pattern, replacement in _SINGULAR_RULES:
        singular, match_count = re.subn(pattern, replacement, noun)
        if match_count:
            return singular
    return noun


def is_plural(noun: str) -> bool:
    """Return whether the lowercase `noun` is plural, including plural-only nouns ("clothes")."""
    return singularize_noun(noun) != noun or noun.endswith(_PLURAL_ONLY_NOUNS)


def get_head_noun(noun: str) -> str:
    """Return the singular of the last word of `noun`: "chair" for "office chairs"."""
    return singularize_noun(noun).split()[-1]


def have_same_head(noun_a: str, noun_b: str) -> bool:
    """Return whether both nouns are non-empty and have the same singular head noun."""
    return bool(noun_a and noun_b) and get_head_noun(noun_a) == get_head_noun(noun_b)


def build_noun_pattern(noun: str, separator: str = " ") -> str:
    """Return a regex without word boundaries that matches `noun` or its -s, -ies or -ves plural.

    `separator` is the regex between the words of a compound noun.
    """
    singular = separator.join(map(re.escape, noun.split()))
    changed_stem_plural = re.sub(r"y$", "ies", re.sub(r"fe?$", "ves", singular))
    return rf"(?:{singular}(?:e?s)?|{changed_stem_plural})"
