"""End-to-end test of the CLI, from rendered rooms to a benchmark submission."""

import json
import pickle

import numpy as np

from egoground.cli import main
from support.tiny_dataset import write_tiny_dataset
from support.tiny_training import make_tiny_recipe, write_preset

OVERFIT_FLAGS = (
    "--optimiser.rate 3e-3 --optimiser.decoder-gain 1 --optimiser.clip 1 --views 4 --epochs 1 "
    "--augmentation.turn-deg 0 --augmentation.scale 0 --augmentation.shift-m 0"
)


def test_train_eval_and_ensemble_produce_a_valid_submission(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tiny_dataset(tmp_path / "data", train=1, val=1, test=1)

    def run_command(command):
        exit_status = main(command.split())
        assert exit_status == 0
        return capsys.readouterr().out.strip()

    def run_train(preset, flags):
        write_preset(tmp_path / f"{preset}.json", make_tiny_recipe(preset))
        return run_command(
            f"train data --preset {preset}.json --out {preset} --device cpu {OVERFIT_FLAGS} {flags}"
        )

    def run_eval(flags):
        stdout = run_command(f"eval data --views own --misses 1 --device cpu --json {flags}")
        return json.loads(stdout)

    # A network can only overfit one room in seconds, so accuracy is measured on the train split.
    detector = run_train("detector", "--epoch-steps 60 --batch 1 --augmentation.flip False")
    assert run_eval(f"--model {detector} --split train")["mAP_0.25"] > 0.25

    flags = f"--start {detector} --batch 8 --sentences-per-scene 20 --category-ratio 0.25"
    trained_model = run_train("baseline", f"{flags} --epoch-steps 80 --optimiser.schedule cosine")
    one_step_model = run_train("spatio-aware", f"{flags} --epoch-steps 1")
    trained_metrics = run_eval(f"--model {trained_model} --split train")
    one_step_metrics = run_eval(f"--model {one_step_model} --split train")
    assert trained_metrics["Overall@0.25"] >= 0.5 > one_step_metrics["Overall@0.25"]

    for split, filename in (("train", "results.json"), ("test", "test_results.json")):
        for name, model in (("a", trained_model), ("b", one_step_model)):
            run_eval(f"--model {model} --split {split} --out {split}-{name}")
        result_paths = f"{split}-a/{filename} {split}-b/{filename}"
        run_command(f"ensemble {result_paths} --weights 3 1 --out {split}.json")
    assert run_eval("--results train.json --split train")["Overall@0.25"] >= 0.5

    output_paths = run_eval("--results test.json --split test --out submitted --team ours")
    submission = pickle.loads((tmp_path / output_paths["submission"]).read_bytes())
    results = submission.pop("results")
    assert set(submission) == {"method", "team", "authors", "e-mail", "institution", "country"}
    assert submission["team"] == "ours"
    sentence_count = len(json.loads((tmp_path / "data/embodiedscan_test_vg.json").read_text()))
    boxes = np.array([result["bboxes_3d"] for result in results])
    scores = np.array([result["scores_3d"] for result in results])
    assert (boxes.shape, scores.shape) == ((sentence_count, 20, 9), (sentence_count, 20))
    assert np.isfinite(boxes).all()
    assert (boxes[..., 3:6] >= 0.02).all()
    assert (np.diff(scores) <= 0).all()
    assert (scores[:, 0] > 0).all()
