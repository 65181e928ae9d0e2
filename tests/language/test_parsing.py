"""The parser, checked through the string form of its `Query`."""

import numpy as np
import pytest

from egoground.language.lexicon import GRAMMAR_WORDS
from egoground.language.object_classes import CLASS_NAMES, KNOWN_NOUNS
from egoground.language.parser.grammar import parse_query
from egoground.language.parser.spelling import NounDictionary

ENGLISH_WORDS = {"stole", "cable", "kayak", "soft", "telly", "take"}
DICTIONARY = NounDictionary(KNOWN_NOUNS, ENGLISH_WORDS.__contains__)


def format_query(text):
    return str(parse_query(text, DICTIONARY))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a kayak", "kayak"),
        ("Fetch the kettle that's beside the toaster.", "kettle; kettle next to toaster"),
        ("the vase between the clock and the candle", "vase; vase between clock and candle"),
        ("the stool between the two pianos", "stool; stool between pianos and pianos"),
        ("the nearest bucket to the ladder", "bucket; bucket closest to ladder"),
        ("the second closest jar to the stove", "jar; jar closest to #2 stove"),
        ("the third mug from the left", "mug [left #3]"),
        ("the bigger of the two green vases", "vases [largest, green]"),
        ("the hat that isn't on the bench", "hat; hat not on bench"),
        ("the tray without a bowl on it", "tray; bowl not on tray"),
        ("the crib with a toy on top", "crib; toy on crib"),
        ("the basket with two towels", "basket; basket with 2 x towels"),
        ("a jar on the shelf that is above the oven", "jar; jar on shelf; shelf above oven"),
        ("the fan above and to the right of the piano", "fan; fan above piano; fan right of piano"),
        ("There is a pink vase. It stands under a clock.", "vase [pink]; vase under clock"),
        ("A small cart. To its left is a broom.", "cart [smallest]; broom left of cart [smallest]"),
        ("A cat sleeps under this bench", "bench; cat under bench"),
        ("Under this bench is a ball", "bench; ball under bench"),
        ("On the piano there is a candle", "candle; candle on piano"),
        ("Facing the oven, pick the pot on the right", "pot [right]; facing oven"),
        ("Looking at the vases, the one in the middle", "vases [middle]; facing vases"),
        ("facing the crib, the toy left of it", "toy; toy left of crib; facing crib"),
        ("as you walk in, the leftmost locker", "locker [left]; seen from door"),
        ("a soft and fluffy blanket", "blanket"),
        ("the side table by the light switch", "side table; side table next to light switch"),
        ("the orange on the orange plate", "orange; orange on plate [orange]"),
        ("Can you get the can?", "can"),
        ("the other stool", "stool"),
        ("another stool by the oven", "stool; stool next to oven"),
        ("the stool within 1.5 m of the oven", "stool; stool distance from oven (0 to 1.5 m)"),
        ("I left my hat next to the oven", "hat; hat next to oven"),
        ("take the pot off the stove", "pot; pot on stove"),
        ("the oven-side stool", "stool"),
        ("the telly", "telly"),
        ("the camera", "camera"),
        ("a broom. it is left of the oven", "broom; broom left of oven"),
        ("the mop to the left of the kitchen sink", "mop; mop left of kitchen sink"),
        ("the mop on the left side of the kitchen", "mop [left]"),
        ("the jar on the top shelf", "jar; jar on shelf [highest]"),
        ("the candle on the left end of the piano", "candle; candle left side of piano"),
        ("the second stool from the oven", "stool; stool closest to #2 oven"),
        ("the right of the two kettles", "kettles [right]"),
        ("a stool with three legs, facing left", "stool"),
        ("the stool with its back to the oven", "stool; stool back to oven"),
        ("A jar on a tray. The tray is pink.", "jar; jar on tray [pink]"),
        ("A fan. There is a clock to the left.", "fan; clock left of fan"),
        ("not the red mug, the green one", "mug [green, not red]"),
        ("the hat other than the one on the bench", "hat; hat not on bench"),
        ("a hat not on the bench or by the oven", "hat; hat not on bench; hat not next to oven"),
        ("the tray with a jar and no bowl", "tray; tray with jar; tray not with bowl"),
        ("Go to the piano and pick up the candle", "candle; candle mentioned with piano"),
        ("the piano's left candle", "piano candle [left]; piano candle mentioned with piano"),
        ("what's under the bench?", "all object; object under bench"),
        ("all the candles near the bathtub", "all candles; candles near bathtub"),
    ],
)
def test_parse_query_returns_expected_structure(text, expected):
    assert format_query(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "THE KETTLE, IT'S NEXT TO THE TOASTER!",
        "the kettle , it 's next to the toaster .",
        "the\tkettle,  it\N{RIGHT SINGLE QUOTATION MARK}s\nnext-to the toaster",
        "teh ketle, it's nxet to the toastr",
        "'the kettle. its next to the toaster'",
    ],
)
def test_parse_query_ignores_case_spacing_and_typos(text):
    assert format_query(text) == "kettle; kettle next to toaster"


def test_spelling_correction_skips_english_words():
    assert format_query("the stole") == "stole"  # edit distance 1 from "stove"


def test_parse_query_reports_unparsed_words():
    assert parse_query("the kettle gleaming near the oven", DICTIONARY).unparsed_words == [
        "gleaming"
    ]


def test_parse_query_accepts_random_word_sequences():
    rng = np.random.default_rng(0)
    words = [
        *sorted(GRAMMAR_WORDS),
        *CLASS_NAMES,
        *"the a it is on in of to . , and not this 2 é".split() * 40,
    ]
    for _ in range(300):
        query = parse_query(" ".join(rng.choice(words, rng.integers(1, 25))), DICTIONARY)
        assert all(
            len(relation.anchors) == 1 + (relation.name == "between")
            for relation in query.relations
        )
