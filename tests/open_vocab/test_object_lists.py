"""The default grounder on lists of labeled boxes, with the pretrained text encoder."""

import json

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import egoground

OBJECTS = [
    ("f", "floor", (2, 2, 0), (5, 5, 0.05)),
    ("sofa", "Sofa.001", (2, 0.5, 0.4), (2, 0.9, 0.8)),
    ("fridge", "refrigerator", (4, 4, 0.9), (0.7, 0.7, 1.8)),
    ("swivel", "office_chair", (3, 4, 0.5), (0.6, 0.6, 1)),
    ("plain", "chair", (0, 4, 0.45), (0.5, 0.5, 0.9)),
    ("high", "cushion", (2.5, 0.5, 0.6), (0.4, 0.2, 0.3)),
    ("ball", "basketball", (1, 3, 0.12), (0.24, 0.24, 0.24)),
    ("low", "cushion", (0, 2, 0.1), (0.4, 0.4, 0.15)),
]


def encode_object_list(grounder, directory, R_world_room=None):
    R = np.eye(3) if R_world_room is None else R_world_room
    objects = [
        {
            "id": object_id,
            "label": label,
            "center": list(R @ center),
            "size": size,
            "rotation": R.tolist(),
        }
        for object_id, label, center, size in OBJECTS
    ]
    (directory / "objects.json").write_text(json.dumps(objects))
    return grounder.encode(egoground.open_scan(directory / "objects.json"))


@pytest.mark.parametrize(
    ("text", "expected_id"),
    [
        ("the couch", "sofa"),
        ("the frdge", "fridge"),
        ("the ball", "ball"),
        ("the chair", "plain"),
        ("the chair beside the fridge", "swivel"),
        ("the pillow on the couch", "high"),
    ],
)
def test_locate_matches_nouns_to_labels(default_grounder, tmp_path, text, expected_id):
    answer = default_grounder.locate(encode_object_list(default_grounder, tmp_path), text).to_dict()
    assert (answer["boxes"][0]["id"], answer["status"]) == (expected_id, "found")


def test_all_includes_subclasses_and_absent_class_is_not_here(default_grounder, tmp_path):
    scene = encode_object_list(default_grounder, tmp_path)
    for text in ("all the chairs", "every chair"):
        assert sorted(default_grounder.locate(scene, text, top=1).ids) == ["plain", "swivel"]
    assert default_grounder.locate(scene, "the walrus").reading.status == "not here"


def test_exclude_returns_the_next_instance_and_keeps_anchors(default_grounder, tmp_path):
    scene = encode_object_list(default_grounder, tmp_path)
    answer = default_grounder.locate(scene, "the cushion near the sofa", exclude=["high", "sofa"])
    assert (answer.ids[0], answer.reading.anchors[0].id) == ("low", "sofa")
    assert default_grounder.locate(scene, "the cushion", exclude=["low"]).status == "found"
    for excluded_ids in (["high", "low"], [row[0] for row in OBJECTS]):
        answer = default_grounder.locate(scene, "the cushion", exclude=excluded_ids)
        assert answer.status == "not here" and not set(answer.ids) & set(excluded_ids)
    with pytest.raises(egoground.InputError, match="'walrus'"):
        default_grounder.locate(scene, "the cushion", exclude=["walrus"])


def test_need_in_structured_query_matches_by_meaning(default_grounder, tmp_path):
    scene = encode_object_list(default_grounder, tmp_path)
    for need, expected_id in [("keep my lunch cold", "fridge"), ("have a nap on", "sofa")]:
        answer = default_grounder.locate(scene, {"targets": [{"need": need}]})
        assert (answer.ids[0], answer.matches) == (expected_id, 1)
    assert default_grounder.locate(scene, {"targets": [{"need": "shave"}]}).matches == 0


@pytest.mark.parametrize("angles", [(0.4, 0, 0), (0, -np.pi / 2, 0), (1, np.pi, 0)])
def test_locate_returns_input_boxes_for_any_up_axis(default_grounder, tmp_path, angles):
    R_world_room = Rotation.from_euler("ZXY", angles).as_matrix()
    scene = encode_object_list(default_grounder, tmp_path, R_world_room)
    best_box = default_grounder.locate(scene, "the highest cushion").to_dict()["boxes"][0]
    assert best_box["id"] == "high"
    np.testing.assert_allclose(best_box["center"], R_world_room @ OBJECTS[5][2], atol=1e-9)
    np.testing.assert_allclose(best_box["rotation"], R_world_room, atol=1e-9)
    np.testing.assert_allclose(
        Rotation.from_euler("ZXY", best_box["euler_zxy"]).as_matrix(), R_world_room, atol=1e-9
    )
