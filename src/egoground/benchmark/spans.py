"""The character spans at which a sentence names its target."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from egoground.language.plurals import build_noun_pattern

Span = tuple[int, int]
"""A half-open range of character indices."""


def find_target_spans(
    text: str, name: str, anchors: Sequence[str] = (), annotated_spans: Sequence[Span] = ()
) -> tuple[Span, ...]:
    """Return the whole-word spans of the target `name` in `text`, outside the `anchors`' names.

    `annotated_spans` (`tokens_positive`) are sometimes wrong. They disambiguate several mentions,
    and are returned only if they cover whole words and `name` does not occur, as with a synonym.
    The result is empty if nothing matches.
    """
    anchor_spans = [span for anchor in anchors for span in find_mentions(text, anchor)]
    annotated_spans = [span for span in annotated_spans if _covers_whole_words(text, span)]
    # Only a longer anchor name excludes a mention: "door frame" excludes "door".
    mentions = [
        span
        for span in find_mentions(text, name)
        if not _is_within_any(span, filter(span.__ne__, anchor_spans))
    ]
    confirmed_mentions = [
        span
        for span in mentions
        if _is_within_any(span, annotated_spans)
        or any(_is_within_any(other, [span]) for other in annotated_spans)
    ]
    if confirmed_mentions:
        return tuple(confirmed_mentions)
    annotated_spans = [span for span in annotated_spans if not _is_within_any(span, anchor_spans)]
    if mentions and not (annotated_spans and mentions[0] in anchor_spans):
        return (mentions[0],)
    if annotated_spans:
        return tuple(annotated_spans)
    head_spans = find_mentions(text, name.rpartition(" ")[2])
    return tuple([span for span in head_spans if not _is_within_any(span, anchor_spans)][:1])


def find_mentions(text: str, name: str) -> list[Span]:
    """Return the spans of all case-insensitive, whole-word matches of `name` or its plural."""
    if not name.strip():
        return []
    return list(map(re.Match.span, _compile_name_pattern(name).finditer(text)))


@lru_cache(maxsize=4096)
def _compile_name_pattern(name: str) -> re.Pattern[str]:
    pattern = build_noun_pattern(name, separator=r"[\s_-]+")
    return re.compile(rf"(?<!\w){pattern}(?!\w)", re.IGNORECASE)


def _is_within_any(span: Span, outer_spans: Iterable[Span]) -> bool:
    for start, end in outer_spans:  # noqa: SIM110 (`any` is slower, and this runs per sentence)
        if start <= span[0] and span[1] <= end:
            return True
    return False


def _covers_whole_words(text: str, span: Span) -> bool:
    start, end = span
    return (
        0 <= start < end <= len(text)
        and text[start].isalnum()
        and text[end - 1].isalnum()
        and not text[start - 1 : start].isalnum()
        and not text[end : end + 1].isalnum()
    )
