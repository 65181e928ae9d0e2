"""Noun inflection rules."""

import re

import pytest

from egoground.language.plurals import build_noun_pattern, is_plural, singularize_noun


@pytest.mark.parametrize(
    ("plural", "singular"),
    [
        ("office chairs", "office chair"),
        ("bookshelves", "bookshelf"),
        ("knives", "knife"),
        ("boxes", "box"),
        ("glasses", "glass"),
        ("batteries", "battery"),
        ("cookies", "cookie"),
        ("lenses", "lens"),
        ("canvases", "canvas"),
    ],
)
def test_inflection_is_consistent_in_both_directions(plural, singular):
    assert singularize_noun(plural) == singularize_noun(singular) == singular
    assert is_plural(plural) and not is_plural(singular)
    pattern = build_noun_pattern(singular)
    assert re.fullmatch(pattern, plural) and re.fullmatch(pattern, singular)


def test_plural_only_noun_is_not_singularized():
    assert singularize_noun("clothes") == "clothes" and is_plural("clothes")


def test_noun_pattern_uses_separator_between_words():
    assert re.fullmatch(build_noun_pattern("trash can", "[ _]"), "trash_cans")
    assert not re.fullmatch(build_noun_pattern("trash can"), "trash_cans")
