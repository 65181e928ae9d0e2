"""Ranking and answer status on ground-truth boxes, where each noun matches only its label."""

import tracemalloc

import numpy as np
import pytest

from egoground.geometry.boxes import Boxes
from egoground.grounders.answer import Answer
from egoground.grounders.open_vocab.answering import build_answer
from egoground.grounders.open_vocab.resolution import QueryScene
from egoground.language.lexicon import GRAMMAR_WORDS
from egoground.language.parser.grammar import parse_query
from egoground.language.parser.spelling import NounDictionary
from egoground.language.plurals import singularize_noun
from egoground.language.query import Attribute, Distance, Mention, Query, Relation
from egoground.language.spatial.room import AABB, RoomGeometry

GRAY, RED, BLUE = (110, 110, 110), (170, 40, 35), (40, 70, 160)
# 6 m along x and 5 m along y. The piano has its back to the wall at y = 5.
OBJECTS = {
    "piano": ((3, 4.7, 0.6), (1.5, 0.6, 1.2), GRAY),
    "bench": ((3, 2, 0.4), (1.6, 0.6, 0.1), GRAY),
    "stove": ((5.7, 0.9, 0.45), (0.6, 0.6, 0.9), GRAY),
    "fan": ((5.7, 3.2, 0.6), (0.4, 0.4, 1.2), GRAY),
    "stool west": ((1.8, 4.7, 0.25), (0.4, 0.4, 0.5), RED),
    "stool east": ((4.2, 4.7, 0.25), (0.4, 0.4, 0.5), BLUE),
    "stool front": ((3, 3.9, 0.25), (0.4, 0.4, 0.5), GRAY),
    "stool corner": ((0.3, 0.3, 0.45), (0.5, 0.5, 0.9), GRAY),
    "vase piano": ((3.3, 4.7, 1.35), (0.15, 0.15, 0.3), GRAY),
    "vase bench": ((2.6, 2, 0.6), (0.15, 0.15, 0.3), GRAY),
    "vase under": ((3.4, 2, 0.15), (0.15, 0.15, 0.3), GRAY),
    "vase between": ((5.7, 2, 0.15), (0.15, 0.15, 0.3), GRAY),
    "clock piano": ((3, 4.98, 1.9), (0.3, 0.04, 0.3), GRAY),
    "clock stove": ((5.98, 0.9, 1.6), (0.04, 0.3, 0.3), GRAY),
    **{f"locker {n}": ((0.25, 1.5 + 0.5 * n, 0.9), (0.5, 0.45, 1.8), GRAY) for n in range(5)},
}
OBJECT_IDS = list(OBJECTS)
LABELS = np.array([name.split()[0] for name in OBJECT_IDS])


def score_noun(noun, need):
    return np.where(singularize_noun(noun) == LABELS, 1.0, 1e-4) if noun else np.ones(len(LABELS))


def locate_object(text, rot90_count=0, top=3, viewpoint=None, query=None, colorless=()):
    center, size, colors = (
        np.array(column, float) for column in zip(*OBJECTS.values(), strict=True)
    )
    colors[np.isin(OBJECT_IDS, colorless)] = np.nan
    boxes = Boxes.from_nine(np.hstack([center, size, np.zeros_like(size)]))
    T_room_world = np.linalg.matrix_power(
        [[0, -1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1.0]], rot90_count
    )
    room_box = Boxes.from_nine(np.array([3, 2.5, 1.25, 6, 5, 2.5, 0, 0, 0])).transform(T_room_world)
    room = RoomGeometry(
        boxes.transform(T_room_world), colors, Boxes.concatenate([]), AABB.from_boxes(room_box)[0]
    )

    query = query or parse_query(text, NounDictionary(LABELS))
    scene = QueryScene(room, score_noun, viewpoint, ids=OBJECT_IDS)
    return build_answer(text, query, scene, top)


@pytest.mark.parametrize("rot90_count", [0, 1])
@pytest.mark.parametrize(
    ("text", "expected_id"),
    [
        ("the vase on the piano", "vase piano"),
        ("the vase on the bench", "vase bench"),
        ("the vase beneath the bench", "vase under"),
        ("the vase between the stove and the fan", "vase between"),
        ("the vase next to the fan", "vase between"),
        ("the clock above the stove", "clock stove"),
        ("the stool nearest the fan", "stool east"),
        ("the stool second nearest the fan", "stool front"),
        ("the stool farthest from the piano", "stool corner"),
        ("the stool that is not near the piano", "stool corner"),
        ("the stool left of the piano", "stool west"),
        ("the stool to the right of the piano", "stool east"),
        ("the stool in front of the piano", "stool front"),
        ("the stool in the corner", "stool corner"),
        ("the tallest stool", "stool corner"),
        ("the red stool", "stool west"),
        ("the blue stool", "stool east"),
        ("the highest vase", "vase piano"),
        ("the leftmost locker", "locker 0"),
        ("the second locker from the right", "locker 3"),
        ("the middle locker", "locker 2"),
        ("facing the stove, the clock on the left", "clock piano"),
        ("the clock over the piano that has a vase on it", "clock piano"),
        ("the vase closest to the stool that is blue", "vase piano"),
        ("the thing under the bench", "vase under"),
        ("the vase on the floor by the bench", "vase under"),
        ("the stool that is not against the wall", "stool front"),
        ("the vase on the right side of the piano", "vase piano"),
    ],
)
def test_best_box_is_the_described_object(text, expected_id, rot90_count):
    assert locate_object(text, rot90_count).ids[0] == expected_id


def test_viewpoint_determines_left_and_right():
    text = "the leftmost locker"
    assert locate_object(text, viewpoint=np.array([3, 2.5, 1.5])).ids[0] == "locker 0"
    assert locate_object(text, viewpoint=np.array([-3, 2.5, 1.5])).ids[0] == "locker 4"


def test_ordinal_is_counted_within_each_row():
    # Two rows of three against the wall at x = 0, the front row offset along y.
    positions = [(0.3, 1), (0.3, 2), (0.3, 3), (1.5, 1.4), (1.5, 2.4), (1.5, 3.4)]
    boxes = Boxes.from_nine([[x, y, 0.4, 0.5, 0.5, 0.8, 0, 0, 0] for x, y in positions])
    room = RoomGeometry(
        boxes, np.full((6, 3), np.nan), Boxes.concatenate([]), AABB(np.zeros(3), np.ones(3) * 5)
    )
    text = "the second stool from the left"
    query = parse_query(text)
    scene = QueryScene(room, lambda noun, need: np.ones(6), ids=range(6))
    answer = build_answer(text, query, scene, 3)
    assert {1, 4} <= set(answer.ids)


def test_all_excludes_negated_attribute():
    answer = locate_object("all the stools except the red one", top=1)
    assert sorted(answer.ids) == ["stool corner", "stool east", "stool front"]


def test_answer_lists_anchor_ids():
    reading = locate_object("the vase between the stove and the fan").reading
    assert (reading.status, reading.matches) == ("found", 1)
    assert [anchor.id for anchor in reading.anchors] == ["stove", "fan"]


def test_missing_anchor_is_reported_and_other_relations_apply():
    answer = locate_object("the vase on the piano, next to the harp")
    assert answer.ids[0] == "vase piano"
    assert (answer.status, answer.reading.missing) == ("ambiguous", ("harp",))


@pytest.mark.parametrize(
    "text",
    [
        "the fan on the bench",
        "the clock under the bench",
        "the red fan",
        "the grey stove next to the piano",
        "everything on the fan",
        "all the yellow stools",
    ],
)
def test_false_description_is_not_here_and_lists_boxes(text):
    answer = locate_object(text)
    assert (answer.status, answer.matches, len(answer.boxes)) == ("not here", 0, 3)
    assert answer.confidence <= 0.2


def test_clauses_are_scored_separately():
    color_clause, relation_clause = locate_object("the blue stool on the bench").clauses
    assert color_clause.text == "blue" and color_clause.score > 0.9
    assert "bench" in relation_clause.text and relation_clause.score < 0.05


def test_long_description_tolerates_one_false_clause():
    answer = locate_object("This is a red vase. It is on the piano. It is under the clock.")
    assert (answer.ids[0], answer.matches) == ("vase piano", 1)


def test_ambiguous_attachment_is_true_of_either_subject():
    assert locate_object("the clock above the stove on the floor").status != "not here"


def test_object_without_color_affects_only_itself():
    answer = locate_object("all the blue stools", colorless=["stool front", "fan"])
    assert (answer.status, answer.ids[: answer.matches]) == ("found", ("stool east",))
    assert locate_object("the blue fan", colorless=["fan"]).status == "ambiguous"


def test_confidence_decreases_with_ambiguity():
    texts = ["the piano", "the clock", "the locker"]
    unique, one_of_two, one_of_five = (locate_object(text).confidence for text in texts)
    assert unique > 0.9 and 0.6 > one_of_two > one_of_five


@pytest.mark.parametrize(
    ("distance", "negated", "expected_ids"),
    [
        (Distance(max_m=0.1), False, []),
        (Distance(max_m=1), False, ["stool east", "stool front", "stool west"]),
        (Distance(max_m=1), True, ["stool corner"]),
        (Distance(min_m=3), False, ["stool corner"]),
        (Distance(4.5, 4.5), False, ["stool corner"]),
    ],
)
def test_distance_selects_by_gap(distance, negated, expected_ids):
    target = Mention("stool")
    relation = Relation("distance from", target, [Mention("piano")], negated, distance=distance)
    answer = locate_object("", query=Query(target, [relation], selects_all=True))
    assert sorted(answer.ids[: answer.matches]) == expected_ids


@pytest.mark.parametrize(
    ("query", "expected_status", "expected_matches"),
    [
        (Query(Mention("fan"), conjuncts=[Query(Mention("stove"))]), "found", 2),
        (Query(Mention("harp"), conjuncts=[Query(Mention("stove"))]), "ambiguous", 1),
        (Query(Mention("clock"), selects_all=True, match_count=2), "found", 2),
        (Query(Mention("locker"), selects_all=True, match_count=2), "ambiguous", 2),
        (Query(Mention("locker"), selects_any=True, match_count=2), "found", 2),
        (Query(Mention("fan"), selects_any=True, match_count=2), "ambiguous", 1),
        (Query(Mention("stool", excluded_nouns=["stool"]), selects_all=True), "not here", 0),
        (Query(Mention("fan"), destination=Query(Mention("harp"))), "ambiguous", 1),
        (Query(Mention(), is_understood=False), "not understood", 0),
    ],
)
def test_status_of_sets_and_commands(query, expected_status, expected_matches):
    answer = locate_object("", query=query)
    assert (answer.status, answer.matches) == (expected_status, expected_matches)
    assert len(set(answer.ids)) == len(answer.ids)


def test_destination_is_transformed_with_the_answer():
    destination = Query(Mention("stool", attributes=[Attribute("red")]))
    answer = locate_object("", query=Query(Mention("fan"), action="put", destination=destination))
    T_world_room = np.eye(4)
    T_world_room[0, 3] = 10
    record = answer.transform(T_world_room).to_dict()
    assert (record["status"], record["action"]) == ("found", "put")
    assert record["destination"]["id"] == "stool west"
    assert record["destination"]["center"] == pytest.approx([11.8, 4.7, 0.25])


@pytest.mark.parametrize(
    ("scores", "expected_status"),
    [([0.8, 0.1], "found"), ([0.8, 0.7], "ambiguous"), ([0.3], "ambiguous"), ([0.05], "not here")],
)
def test_status_without_a_parse_follows_from_scores(scores, expected_status):
    answer = Answer("the fan", Boxes.from_nine(np.ones((len(scores), 9))), np.array(scores))
    assert answer.to_dict()["status"] == expected_status


@pytest.mark.parametrize(
    ("text", "expected_id"),
    [
        ("the vase on the bench", 3001),
        ("the vase nearest the bench", 3001),
        ("the vase between two benches", None),
        ("the leftmost vase", None),
        ("the middle vase, by itself", None),
    ],
)
def test_large_scene_is_ranked_in_bounded_memory(text, expected_id):
    # Benches at even indices, each with a vase on the floor 1.2 m away, except for one.
    indices = np.arange(4000)
    is_vase = indices % 2 == 1
    center = np.c_[indices % 80 * 1.5, indices // 80 * 3, np.full(4000, 0.2)]
    center[3001] = center[3000] + [0, 0, 0.4]
    boxes = Boxes.from_nine(np.c_[center, np.full((4000, 3), 0.4), np.zeros((4000, 3))])
    bounds = AABB(center.min(axis=0), center.max(axis=0))
    room = RoomGeometry(boxes, np.full((4000, 3), np.nan), boxes[:0], bounds)
    scores = {"vase": 1.0 * is_vase, "bench": 1.0 * ~is_vase}
    scene = QueryScene(
        room, lambda noun, need: scores.get(singularize_noun(noun), 0.0 * indices), ids=range(4000)
    )
    tracemalloc.start()
    answer = build_answer(text, parse_query(text), scene, 1)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 100e6
    assert is_vase[answer.ids[0]] and expected_id in (None, answer.ids[0])


def test_absent_target_is_not_here_and_returns_low_scores():
    answer = locate_object("the harp next to the piano")
    assert (answer.reading.status, answer.reading.matches) == ("not here", 0)
    assert len(answer.boxes) == 3
    assert answer.scores.max() < 0.01


def test_distractors_make_only_definite_target_ambiguous():
    assert locate_object("the locker").reading.status == "ambiguous"
    assert locate_object("a locker").reading.status == "found"


def test_all_returns_each_match_once_regardless_of_top():
    answer = locate_object("all the lockers", top=2)
    assert sorted(answer.ids) == [f"locker {n}" for n in range(5)]
    answer = locate_object("every stool next to the piano", top=1)
    assert sorted(answer.ids) == ["stool east", "stool front", "stool west"]


@pytest.mark.filterwarnings("error")
def test_random_word_sequences_yield_sorted_scores():
    rng = np.random.default_rng(0)
    words = [
        *sorted(GRAMMAR_WORDS),
        *[*LABELS] * 8,
        *"the a it is on in of to . , and not".split() * 30,
    ]
    for _ in range(200):
        answer = locate_object(" ".join(rng.choice(words, rng.integers(1, 40))))
        scores = answer.scores
        assert len(scores) >= 3 or answer.status == "not understood"
        assert (np.diff(scores) <= 0).all()
        assert all(0 <= value <= 1 for value in (*scores, answer.confidence))
        assert all(0 <= clause.score <= 1 for clause in answer.clauses)
