"""Validation and conversion of structured queries."""

import json
from functools import reduce

import pytest

from egoground.errors import InputError
from egoground.language.structured_query import get_query_schema, parse_structured_query


def create_relation(name, *nouns, **fields):
    return {"name": name, "anchors": [{"noun": noun} for noun in nouns], **fields}


def create_query(**target_fields):
    return {"targets": [{"noun": "jar", **target_fields}]}


def nest_anchor(anchor, _):
    return {"noun": "box", "relations": [{"name": "in", "anchors": [anchor]}]}


@pytest.mark.parametrize("serialize", [dict, json.dumps])
def test_structured_query_converts_every_field(serialize):
    tray = {"noun": "tray", "relations": [create_relation("between", "oven", "sink")]}
    jar = {
        "noun": " Jar ",
        "count": 2,
        "attributes": [{"name": "red", "negated": True}, {"name": "left", "rank": 2}],
        "relations": [
            {"name": "on", "anchors": [tray]},
            create_relation("distance from", "door", min_distance_m=2),
        ],
    }
    data = {
        "targets": [jar, {"need": "cut bread", "excluded_nouns": ["saw"], "quantifier": "any"}],
        "action": "put",
        "destination": {"noun": "cart"},
    }
    query = parse_structured_query(serialize(data))
    assert str(query).split("; ") == [
        "jar [not red, left #2]",
        "tray between oven and sink",
        "jar on tray",
        "jar distance from door (at least 2 m)",
        "and object [to cut bread, not saw]",
        "destination: cart",
    ]
    assert (query.action, query.match_count, query.conjuncts[0].selects_any) == ("put", 2, True)


def test_viewpoint_applies_to_every_target():
    targets = [{"noun": "jar"}, {"noun": "pot", "quantifier": "all"}]
    data = {"targets": targets, "facing": {"noun": "oven"}, "seen_from": {"noun": "door"}}
    (conjunct,) = parse_structured_query(data).conjuncts
    assert str(conjunct) == "all pot; facing oven; seen from door"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("{", "Invalid JSON"),
        ({}, "targets: Field required"),
        ({"targets": []}, "at least 1 item"),
        ({"targets": [{}]}, "no noun, need"),
        (create_query(colour="red"), "targets.0.colour: Extra inputs"),
        (create_query(noun=" "), "targets.0.noun"),
        (create_query(noun={1}), "not JSON-serializable"),
        (create_query(noun="a" * 30_000), "the limit is 20,000"),
        (create_query(count=0), "targets.0.count"),
        (create_query(attributes=[{"name": "shiny"}]), "'largest'.*got 'shiny'"),
        (create_query(relations=[create_relation("athwart", "oven")]), "'next to'.*'athwart'"),
        (create_query(relations=[create_relation("between", "oven")]), "takes 2 anchors, not 1"),
        (create_query(relations=[create_relation("distance from", "oven")]), "needs min_distance"),
        (
            create_query(
                relations=[create_relation("near", "oven", min_distance_m=2, max_distance_m=1)]
            ),
            "exceeds max_distance_m",
        ),
        (
            create_query(relations=[create_relation("near", "oven", max_distance_m=float("nan"))]),
            "finite",
        ),
        ({"targets": [reduce(nest_anchor, range(5), {"noun": "box"})]}, "more than 4 levels"),
        (
            {"targets": create_query(relations=[create_relation("on", "box")] * 8)["targets"] * 4},
            "names 36 objects",
        ),
    ],
)
def test_invalid_structured_query_raises_input_error(data, message):
    with pytest.raises(InputError, match=message):
        parse_structured_query(data)


def test_query_schema_enumerates_relation_names():
    names = get_query_schema()["$defs"]["RelationSchema"]["properties"]["name"]["enum"]
    assert {"on", "left of", "distance from"} <= set(names)
