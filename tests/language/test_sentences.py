"""Commands, questions, needs, sets, negation and distances, from a sentence to its `Query`."""

from pathlib import Path

import numpy as np
import pytest

from egoground.language.object_classes import KNOWN_NOUNS
from egoground.language.parser.grammar import parse_query
from egoground.language.parser.spelling import NounDictionary

DICTIONARY = NounDictionary(KNOWN_NOUNS, is_english=lambda word: False)
LINES = Path(__file__).with_name("sentences.txt").read_text(encoding="utf-8").splitlines()
CASES = [line.split(" | ") for line in LINES if not line.startswith("#")]


def parse_sentence(text):
    return parse_query(text, DICTIONARY)


def test_sentences_have_expected_action_and_reading():
    queries = [parse_sentence(text) for text, _, _ in CASES]
    results = [
        [text, query.action or "-", str(query) if query.is_understood else "!"]
        for (text, _, _), query in zip(CASES, queries, strict=True)
    ]
    assert results == CASES


@pytest.mark.parametrize("verb", ["recalibrate", "declutter", "frobnicate", "switch", "water"])
@pytest.mark.parametrize("frame", ["{}", "hi, could you {} for me?", "do not wipe the pot, {}"])
def test_any_verb_is_recognized_by_position(verb, frame):
    query = parse_sentence(frame.format(f"{verb} the fan on the piano"))
    assert (query.action, str(query), query.unparsed_words) == (verb, "fan; fan on piano", [])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("the wobbly stool", ["wobbly"]),
        ("the zorbly stool", ["zorbly"]),
        ("the empty stool", ["empty"]),
        ("the non-stackable stool", ["non", "stackable"]),
        ("the stool yonder", ["yonder"]),
        ("the stool athwart the oven", ["athwart", "oven"]),
        ("the stool overlooking the oven", ["overlooking", "oven"]),
        ("the stool parallel to the oven", ["parallel", "oven"]),
        ("the stool not aligned with the oven", ["not", "aligned", "with", "oven"]),
        ("the stool 2 m from me", ["2", "m", "from"]),
        ("wipe the stool with a sponge", ["with", "sponge"]),
        ("move the stool away from the oven", ["away", "from", "oven"]),
        ("lift the stool and open the oven", ["open", "oven"]),
    ],
)
def test_unparsed_words_are_listed_and_do_not_constrain_the_target(text, expected):
    query = parse_sentence(text)
    assert (str(query), query.unparsed_words) == ("stool", expected)


@pytest.mark.parametrize(
    ("text", "match_count", "selects_any", "selects_all", "asks_count"),
    [
        ("the stool", None, False, False, False),
        ("is there a stool?", None, True, False, False),
        ("something to eat", None, True, False, False),
        ("both stools", 2, False, True, False),
        ("the two stools by the oven", 2, False, False, False),
        ("bring three cups", 3, True, False, False),
        ("the taller of the two stools", None, False, False, False),
        ("there are two stools. the left one", None, False, False, False),
        ("how many stools are there?", None, False, True, True),
        ("count the stools", None, False, True, True),
    ],
)
def test_quantifiers(text, match_count, selects_any, selects_all, asks_count):
    query = parse_sentence(text)
    assert (query.match_count, query.asks_count) == (match_count, asks_count)
    assert (query.selects_any, query.selects_all) == (selects_any, selects_all)


def test_clauses_keep_their_source_text():
    query = parse_sentence("the non-black jar within 2 ft of the oven that isn't on the top shelf")
    assert [attribute.text for attribute in query.target.attributes] == ["non black"]
    assert [relation.text for relation in query.relations] == [
        "within 2 ft of the oven",
        "not on the top shelf",
    ]


@pytest.mark.parametrize(("words", "expected"), [("far from", False), ("farthest from", True)])
def test_far_is_absolute_and_farthest_is_comparative(words, expected):
    (relation,) = parse_sentence(f"the jar {words} the oven").relations
    assert relation.is_comparative == expected


def test_spliced_sentences_never_raise():
    rng = np.random.default_rng(0)
    sentences = [text.split() for text, _, _ in CASES]
    for indices in rng.integers(len(sentences), size=(150, 3)):
        fragments = [sentences[index][rng.integers(3) : rng.integers(1, 9)] for index in indices]
        query = parse_sentence(" ".join(word for fragment in fragments for word in fragment))
        assert not any(relation.subject in relation.anchors for relation in query.relations)
