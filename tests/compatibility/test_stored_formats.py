"""Files that release 0.1.0 wrote still open, and give the same results."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import egoground
from egoground.cli import main

pytestmark = pytest.mark.usefixtures("release_directory")


def run_command(arguments):
    assert main(arguments.split()) == 0


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def test_checkpoint_with_both_papers_modules_predicts_the_stored_boxes():
    run_command("eval data --model combined.safetensors --views own --misses 0 --out rerun")
    actual, expected = (
        np.array([result["bboxes_3d"] for result in read_json(f"{name}/results.json")])
        for name in ("rerun", "evaluation")
    )
    assert actual.shape == expected.shape == (4, 20, 9)
    # Matched as sets: rounding on another CPU may reorder boxes with nearly equal scores.
    errors = np.abs(expected[:, :, None] - actual[:, None]).max(axis=-1).min(axis=-1)
    assert (errors < 1e-3).mean() >= 0.9


def test_interrupted_run_resumes_with_its_optimizer_state():
    before = load_file("interrupted/last.safetensors")
    before = {name: tensor.clone() for name, tensor in before.items()}
    run_command("train data --preset preset.json --device cpu --out interrupted")
    actual, expected = (
        torch.cat([(after[name] - before[name]).flatten() for name in before if "weight" in name])
        for after in map(load_file, ("interrupted/last.safetensors", "combined.safetensors"))
    )
    assert expected.norm() > 0
    assert (actual - expected).norm() < 0.1 * expected.norm()


def test_dataset_opens_whole():
    for split, sentence_count, object_count in (("train", 6, 21), ("val", 4, 34)):
        dataset = egoground.open_dataset(Path("data"), split).with_images()
        records = read_json(f"data/embodiedscan_{split}_vg.json")
        texts = [dataset.sentences[index].text for index in dataset.sentences_of(0)]
        assert texts == [record["text"] for record in records]
        assert (len(texts), len(dataset.scans[0].boxes)) == (sentence_count, object_count)
        views = [frame.decode() for frame in dataset.scan(0).frames]
        assert [view.rgb.shape for view in views] == [(48, 64, 3)] * 4


def test_rendered_dataset_can_be_extended():
    pytest.importorskip("embreex")
    first_sentences = read_json("data/embodiedscan_train_vg.json")
    sizes = "--views 4 --width 64 --height 48 --sentences 6 --val-sentences 4"
    run_command(f"synth data --rooms 2 --val-rooms 1 --shapes --workers 1 {sizes}")
    assert read_json("data/embodiedscan_train_vg.json")[:6] == first_sentences
    assert len(egoground.open_dataset(Path("data"), "train").scans) == 2


def test_result_file_gives_the_stored_metrics(capsys):
    run_command("eval data --results evaluation/results.json --json")
    actual, expected = json.loads(capsys.readouterr().out), read_json("evaluation/scores.json")
    assert actual.keys() >= expected.keys()
    assert (actual["counts"], actual["intervals"]) == (expected["counts"], expected["intervals"])


def test_evaluation_directory_is_accepted_for_the_same_data():
    stored_settings = read_json("evaluation/run.json")
    run_command("eval data --model combined.safetensors --views own --misses 0 --out rerun")
    settings = read_json("rerun/run.json")
    # The model's fingerprint contains its path, which differs in a copy.
    assert settings | {"model": None} == stored_settings | {"model": None}


def test_ensemble_file_loads_its_members():
    assert len(egoground.load("ensemble.json").members) == 2


def test_answers_file_is_recognized_and_its_keys_are_kept():
    expected = read_json("answers/answers.json")
    run_command("locate objects.json --file sentences.txt --out answers")
    actual = read_json("answers/answers.json")
    assert actual.keys() >= expected.keys()
    actual_answer, expected_answer = actual["answers"][-1], expected["answers"][0]
    assert actual_answer.keys() >= expected_answer.keys()
    assert actual_answer["boxes"][0].keys() >= expected_answer["boxes"][0].keys()
    assert actual_answer["boxes"][0]["id"] == expected_answer["boxes"][0]["id"]
