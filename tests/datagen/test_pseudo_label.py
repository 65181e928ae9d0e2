"""`egoground label`, with a fake detector of a red chair and a blue cabinet."""

import json

import numpy as np
import pytest
from PIL import Image

from egoground.benchmark.dataset import open_dataset
from egoground.cli import main
from egoground.cli.demo import DEMO_ROOM_PATH
from egoground.geometry.box_iou import compute_iou
from egoground.geometry.boxes import Boxes
from egoground.grounders.open_vocab import grounder as grounder_module
from egoground.synth.export import write_capture
from support.fakes import render_test_room
from support.tiny_training import make_tiny_recipe, write_preset

pytestmark = pytest.mark.usefixtures("cache_directory")


@pytest.fixture
def run_label(tmp_path, monkeypatch, tiny_detector, detected_images):
    """Run `egoground label` beside captures "a" to "c": one room with different frame subsets."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(grounder_module, "DEFAULT_DETECTOR", str(tiny_detector))
    for first_frame_index, name in enumerate("abc"):
        write_capture(render_test_room()[0][first_frame_index:], tmp_path / name)

    def run_command(arguments, expected_status=0):
        exit_status = main(["label", *arguments.split(), "--out", "data", "--device", "cpu"])
        assert exit_status == expected_status

    return run_command


def list_captures(root, split):
    sentences = json.loads((root / f"embodiedscan_{split}_vg.json").read_text())
    return sorted({record["scan_id"].split("/")[1][0] for record in sentences})


def test_labels_match_the_objects_and_load_in_train_and_eval(run_label, tmp_path, capsys):
    run_label("a b --confidence 0.1")  # JPEG compression blurs the colors that the fake detects
    root = tmp_path / "data"
    assert (list_captures(root, "train"), list_captures(root, "val")) == (["a"], ["b"])
    (scan_directory,) = root.glob("model-labelled/a-*")
    record = json.loads((scan_directory / "room.json").read_text())
    entry = record["entry"]
    instances = {instance["label"]: instance for instance in entry["instances"]}
    assert instances.keys() == {"chair", "cabinet"}
    boxes_room = Boxes.from_nine([instances[label]["bbox_3d"] for label in ("chair", "cabinet")])
    boxes_world = boxes_room.transform(np.linalg.inv(entry["axis_align_matrix"]))
    assert (np.diag(compute_iou(boxes_world, render_test_room()[1])) > 0.4).all()
    for sentence in record["sentences"]:
        assert sentence["target_id"] == instances[sentence["target"]]["bbox_id"]
        assert sentence["labels"] == entry["labels"] == "model-labelled"
    assert len(open_dataset(root, "train", "full").sentences) == len(record["sentences"]) > 5
    assert "No person checked" in (root / "README.md").read_text()
    assert (np.array(Image.open(scan_directory / "labels.jpg"))[..., 1] > 200).any()

    preset = write_preset(tmp_path / "tiny.json", make_tiny_recipe(epochs=1, epoch_steps=1))
    capsys.readouterr()
    train_status = main(["train", "data", "--preset", preset, "--out", "run", "--device", "cpu"])
    assert train_status == 0
    checkpoint = capsys.readouterr().out.strip()
    eval_status = main(["eval", "data", "--model", checkpoint, "--views", "own", "--json"])
    assert eval_status == 0
    assert "Overall@0.25" in json.loads(capsys.readouterr().out)


def test_rerun_labels_only_new_captures(run_label, tmp_path, detected_images, monkeypatch):
    monkeypatch.setenv("EGOGROUND_CACHE_GB", "0")
    root = tmp_path / "data"
    run_label("b")
    assert not list(root.glob("*val*"))
    (tmp_path / "b").rename(tmp_path / "moved")
    detected_images.clear()
    run_label("moved")
    assert not detected_images
    run_label("c a")
    assert (list_captures(root, "train"), list_captures(root, "val")) == (["a", "b"], ["c"])

    (record_path,) = root.glob("model-labelled/a-*/room.json")
    expected_record = record_path.read_bytes()
    record_path.unlink()  # simulates an interruption before the record is written
    run_label("c a")
    assert record_path.read_bytes() == expected_record


def test_second_room_at_the_same_path_keeps_the_first_and_its_edits(run_label, tmp_path):
    run_label("b")
    sentences_path = tmp_path / "data/embodiedscan_train_vg.json"
    sentences = json.loads(sentences_path.read_text())[1:]
    sentences[0]["text"] += ", please"
    sentences_path.write_text(json.dumps(sentences))
    first_files = {path: path.read_bytes() for path in tmp_path.glob("data/model-labelled/*/*")}
    (tmp_path / "b").rename(tmp_path / "old")
    (tmp_path / "c").rename(tmp_path / "b")
    run_label("b")
    assert {path: path.read_bytes() for path in first_files} == first_files
    merged_sentences = json.loads(sentences_path.read_text())
    assert merged_sentences[: len(sentences)] == sentences != merged_sentences
    assert len(open_dataset(tmp_path / "data", "train").scans) == 2


def test_label_rejects_unrelated_files_and_changed_settings(run_label, tmp_path, capsys):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/README.md").write_text("user file")
    run_label("a", expected_status=2)
    assert (tmp_path / "data/README.md").read_text() == "user file"
    (tmp_path / "data/README.md").unlink()
    # A run that labels nothing stores no settings.
    run_label(f"{DEMO_ROOM_PATH / 'objects.json'} --seed 1", expected_status=2)
    run_label("c --sentences 3")
    run_label("c", expected_status=2)
    assert "was generated with --sentences 3" in capsys.readouterr().err


def test_label_continues_after_an_invalid_capture(run_label, tmp_path, capsys):
    (tmp_path / "empty").mkdir()
    run_label(f"empty {DEMO_ROOM_PATH / 'objects.json'} c", expected_status=2)
    stderr = capsys.readouterr().err
    assert "is an object list" in stderr
    assert "2 of 3 captures" in stderr
    assert list_captures(tmp_path / "data", "train") == ["c"]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [("missing", "does not exist"), (".", "is inside"), ("a --confidence 2", "--confidence is 2")],
)
def test_label_rejects_invalid_arguments_before_writing(
    run_label, tmp_path, capsys, arguments, expected_message
):
    run_label(arguments, expected_status=2)
    assert expected_message in capsys.readouterr().err
    assert not (tmp_path / "data").exists()
