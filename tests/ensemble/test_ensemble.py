import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import egoground
from egoground.benchmark.dataset import open_dataset
from egoground.benchmark.evaluation import EvaluationProtocol, ScanEvaluationError, predict_scan
from egoground.benchmark.results import read_results
from egoground.ensemble.grounder import EnsembleGrounder
from egoground.errors import InputError
from egoground.geometry.boxes import Boxes
from egoground.geometry.rotations import yaw_to_matrix
from egoground.geometry.transforms import make_transform
from egoground.grounders.answer import Answer
from egoground.grounders.base import Grounder, Scene, UnsupportedQueryError
from support.fakes import make_scan_from_views, render_test_room

UNIT_CUBE = [0, 0, 0, 1, 1, 1, 0, 0, 0]


class FixedGrounder(Grounder):
    """Returns unit cubes at fixed world x coordinates for "chair", and raises for other text."""

    def __init__(self, yaw, scores_by_x, error_type=UnsupportedQueryError):
        self.T_room_world = make_transform(yaw_to_matrix(np.array(yaw)), np.array([yaw, 2, 0]))
        self.scores_by_x, self.error_type = scores_by_x, error_type

    def encode(self, scan):
        return Scene(self.T_room_world, [])

    def locate_in_room(self, scene, text, top):
        if text != "chair":
            raise self.error_type("member error")
        boxes_world = Boxes.from_nine([[x, *UNIT_CUBE[1:]] for x in self.scores_by_x])
        scores = np.array(list(self.scores_by_x.values()))
        return Answer(text, boxes_world.transform(scene.T_room_world), scores)


def test_members_with_different_room_frames_are_fused_in_world_frame():
    members = [FixedGrounder(0.5, {7: 0.9, 3: 0.6}), FixedGrounder(2.0, {-4: 0.8, 3.2: 0.7})]
    ensemble = EnsembleGrounder(members)
    scene = ensemble.encode(None)
    answer = ensemble.locate(scene, "chair", top=2)
    assert np.allclose(answer.boxes.center, [[3.1, 0, 0], [7, 0, 0]])
    assert answer.scores == pytest.approx([0.65, 0.45])
    boxes_room = ensemble.locate_in_room(scene, "chair", 2).boxes
    assert np.allclose(boxes_room.center, answer.boxes.transform(scene.T_room_world).center)
    with pytest.raises(InputError, match="No model of the ensemble"):
        ensemble.locate(scene, "sofa")


@pytest.mark.parametrize("error_type", [InputError, RuntimeError])
def test_member_error_propagates_unless_query_is_unsupported(error_type):
    ensemble = EnsembleGrounder([FixedGrounder(0, {1: 0.9}), FixedGrounder(0, {1: 1}, error_type)])
    with pytest.raises(error_type, match="member error"):
        ensemble.locate(ensemble.encode(None), "sofa")


def test_evaluation_distinguishes_unsupported_query_from_model_failure(tiny_root):
    dataset, protocol = open_dataset(tiny_root, "val"), EvaluationProtocol()
    predictions = predict_scan(dataset, 0, FixedGrounder(0, {1: 1}), protocol)
    assert predictions and not any(len(prediction.boxes) for prediction in predictions)
    with pytest.raises(ScanEvaluationError, match="member error"):
        predict_scan(dataset, 0, FixedGrounder(0, {1: 1}, InputError), protocol)


def test_live_ensemble_matches_fused_result_files(tiny_root, checkpoints, run_cli):
    eval_arguments = "eval", tiny_root, "--views", "own", "--scans", 1, "--misses", 0
    Path("models").mkdir()
    models = [shutil.copy(checkpoints[name], "models") for name in ("baseline", "proxy")]
    for name, model in zip("ab", models, strict=True):
        run_cli(*eval_arguments, "--model", model, "--out", name)
    settings = "--weights", 2, 1, "--iou", 0.3
    run_cli("ensemble", "a/results.json", "b/results.json", "--out", "fused.json", *settings)
    run_cli("ensemble", "--models", *models, "--out", "models/ensemble.json", *settings)
    Path("models").rename("moved")
    run_cli(*eval_arguments, "--model", "moved/ensemble.json", "--out", "live")

    live_results = read_results(Path("live/results.json"))
    assert any(live_results)
    for actual, expected in zip(live_results, read_results(Path("fused.json")), strict=True):
        assert (actual is None) == (expected is None)
        if actual is not None:
            assert np.allclose(actual.scores, expected.scores)
            assert np.allclose(actual.boxes, expected.boxes, atol=0.01)


def test_model_list_loads_as_ensemble(tiny_root, checkpoints):
    scan = open_dataset(tiny_root, "val").scan(0)
    ensemble = egoground.load([checkpoints["baseline"], checkpoints["detector"]], "cpu")
    answer = ensemble.locate(ensemble.encode(scan), "the lamp", top=3)  # no class of the detector
    assert len(answer.to_dict()["boxes"]) == 3 and 0 < answer.scores[0] <= 0.5


def test_repr_of_grounders_and_scenes_is_one_short_line(
    checkpoints, tiny_detector, detected_images
):
    ensemble = egoground.load([tiny_detector, checkpoints["proxy"], checkpoints["detector"]], "cpu")
    scene = ensemble.encode(make_scan_from_views(render_test_room()[0]))
    for value in (ensemble, *ensemble.members, scene, *scene.members):
        assert repr(value).startswith(f"{type(value).__name__}(")
        assert len(repr(value)) < 80 and "\n" not in repr(value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("one.json two.json --out new.json", "two.json has 2 entries"),
        ("one.json logits.json --out new.json", "negative scores"),
        ("one.json absent.json --out new.json", "absent.json"),
        ("one.json one.json --out two.json", "--overwrite"),
        ("one.json one.json --weights 1 --out new.json", "one positive number for each"),
        ("--out new.json", "either result files or --models"),
        ("--models default absent.pth --out new.json", "absent.pth does not exist"),
        ("--models default one.json --out new.json", "Name single models"),
    ],
)
def test_invalid_input_exits_with_message(run_cli, arguments, message):
    for name, scores in {"one": [1], "two": [1, 1], "logits": [-1]}.items():
        entries = [{"bboxes_3d": [UNIT_CUBE], "scores_3d": [score]} for score in scores]
        Path(f"{name}.json").write_text(json.dumps(entries))
    _, stderr = run_cli("ensemble", *arguments.split(), status=2)
    assert message in stderr and not Path("new.json").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"version": 2}, "version"),
        ({"members": [{"path": "ensemble.json"}]}, "another ensemble"),
        ({"members": [{"name": "default", "weight": "2"}]}, "members.0.weight"),
        ({"members": [{"name": "default", "wieght": 2}]}, "wieght"),
        ({"members": [{}]}, "either a `name` or a `path`"),
    ],
)
def test_invalid_ensemble_file_is_rejected(tmp_path, override, message):
    config = {"format": "egoground-ensemble", "version": 1, "members": [{"name": "default"}]}
    (tmp_path / "ensemble.json").write_text(json.dumps(config | override))
    with pytest.raises(InputError, match=message):
        egoground.load(tmp_path / "ensemble.json")


def test_ensemble_does_not_answer_sentence_that_member_rejects(default_grounder):
    objects = [{"id": 0, "label": "sofa", "center": [0, 0, 0.4], "size": [2, 0.9, 0.8]}]
    ensemble = EnsembleGrounder([default_grounder, default_grounder])
    scene = ensemble.encode(egoground.scan_from_objects(objects))
    answer = ensemble.locate(scene, "never touch the sofa")
    assert (answer.status, len(answer.boxes)) == ("not understood", 0)
