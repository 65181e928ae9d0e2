"""End-to-end tests of `egoground eval` and of its Python interface."""

import json
import pickle
import shutil
import subprocess
import sys
import time
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import egoground
from egoground.benchmark import runner
from egoground.benchmark.dataset import open_dataset
from egoground.benchmark.evaluation import EvaluationProtocol, evaluate, predict_dataset
from egoground.benchmark.evaluation_run import EvaluationRun
from egoground.benchmark.results import read_results
from egoground.benchmark.writing import sentence_record, write_infos, write_scan, write_sentences
from egoground.errors import InputError
from egoground.grounders.network import NetworkGrounder
from egoground.utils import locks
from egoground.utils.cache import code_fingerprint
from support import fakes
from support.tiny_dataset import CAMERA

DISTANT_BOX = [9, 9, 0, 1, 1, 1, 0, 0, 0]


def write_result_file(path, dataset, is_top1_hit):
    """List the target box last. It has the top score only if `is_top1_hit(sentence)`."""

    def get_target_box(sentence):
        return dataset.scans[sentence.scan_index].boxes[sentence.target_rows[-1]]

    entries = [
        {
            "bboxes_3d": [DISTANT_BOX, get_target_box(sentence).tolist()],
            "scores_3d": [0.5, 0.9 if is_top1_hit(sentence) else 0.1],
        }
        for sentence in dataset.sentences
    ]
    Path(path).write_text(json.dumps(entries))
    return entries


@pytest.fixture
def data_root(tiny_root, tmp_path):
    return shutil.copytree(tiny_root, tmp_path / "data")


def record_predicted_scans(monkeypatch):
    """Return a list that receives the index of each scan that the runner predicts."""
    scan_indices, predict_scan = [], runner.predict_scan

    def record_and_predict(dataset, scan_index, *args):
        scan_indices.append(scan_index)
        return predict_scan(dataset, scan_index, *args)

    monkeypatch.setattr(runner, "predict_scan", record_and_predict)
    return scan_indices


def edit_sentences(data_root, edit_records):
    records = json.loads((data_root / "embodiedscan_val_vg.json").read_text())
    edit_records(records)
    write_sentences(data_root / "embodiedscan_val_vg.json", records)


def test_result_file_is_scored_without_images(data_root, run_cli):
    shutil.rmtree(data_root / "rendered")
    dataset = open_dataset(data_root, "val")
    write_result_file("r.json", dataset, lambda sentence: not sentence.distractor_ids)
    metrics, _ = run_cli("eval", data_root, "--split", "val", "--results", "r.json", "--json")
    assert metrics["Overall@0.5"] == metrics["Unique-top1@0.5"] == 1
    assert metrics["Multi-top1@0.25"] == 0
    assert metrics["Overall-top1@0.25"] == 9 / len(dataset.sentences)
    lower_bound, upper_bound = metrics["intervals"]["Overall-top1@0.25"]
    assert lower_bound < metrics["Overall-top1@0.25"] < upper_bound
    assert not Path("egoground-eval").exists()

    text, _ = run_cli("eval", data_root, "--results", "r.json", "--out", "out", "--misses", 1)
    assert "Top-10 @0.25" in text and "Top-1 @0.5" in text and "Not comparable" not in text
    assert Path("out/report.html").read_text().count("<img") == 1  # the floor plan


def test_result_file_aligns_with_or_without_unresolved_sentences(data_root, run_cli):
    entries = write_result_file("short.json", open_dataset(data_root, "val"), bool)
    edit_sentences(data_root, lambda records: records.insert(1, records[0] | {"target_id": 99}))
    Path("full.json").write_text(json.dumps([entries[0], entries[5], *entries[1:]]))
    for name in ("short.json", "full.json"):
        metrics, _ = run_cli("eval", data_root, "--results", name, "--json")
        assert (metrics["Overall-top1@0.5"], metrics["unresolved"]) == (1, 1)
    _, stderr = run_cli(
        "eval", data_root, "--results", "full.json", "--sentences", "mini", status=2
    )
    assert f"has {len(entries) + 1} entries" in stderr


def test_report_draws_worst_misses_and_escapes_sentences(data_root, run_cli):
    text = "the <script>alert(1)</script> <b>table</b> {{ 7 * 7 }} &amp;"
    edit_sentences(data_root, lambda records: records[0].update(text=text))
    entries = write_result_file(
        "r.json", open_dataset(data_root, "val"), lambda sentence: sentence.file_index != 1
    )
    entries[0] = {"bboxes_3d": [DISTANT_BOX], "scores_3d": [1]}
    Path("r.json").write_text(json.dumps(entries))
    run_cli("eval", data_root, "--results", "r.json", "--out", "out")

    parser, tags, texts = HTMLParser(), [], []
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(Path("out/report.html").read_text())
    assert texts.index(text) < texts.index("find the cabinet")
    assert not {"script", "b"} & set(tags)
    assert tags.index("table") < tags.index("img")
    assert (tags.count("figure"), tags.count("img")) == (2, 4)


def test_model_matches_its_result_file_and_encodes_each_scan_once(
    data_root, checkpoints, run_cli, monkeypatch
):
    shutil.rmtree(data_root / "rendered/room1")
    view_counts, encode_views = [], NetworkGrounder.encode_views
    monkeypatch.setattr(
        NetworkGrounder,
        "encode_views",
        lambda self, views, *args: (
            view_counts.append(len(views)) or encode_views(self, views, *args)
        ),
    )
    arguments = "eval", data_root, "--model", checkpoints["baseline"], "--misses", 0
    model_metrics, stderr = run_cli(*arguments, "--out", "out", "--json")
    assert view_counts == [50, 50]
    assert stderr.index("1 of 3 scans lack images") < stderr.index("Evaluating")
    assert model_metrics["left_out"] > 0 and model_metrics["scans"] == {"rendered": 2}
    file_metrics, _ = run_cli("eval", data_root, "--results", "out/results.json", "--json")
    assert file_metrics == model_metrics | {"views": None}

    text, _ = run_cli(*arguments, "--views", "own", "--scans", 1)
    assert view_counts[2:] == [4] and text.count("Not comparable") == 2


@pytest.mark.parametrize("preset", ["baseline", "proxy"])
def test_predictions_depend_on_seed_but_not_on_batch_size_or_other_scans(
    tiny_root, checkpoints, preset
):
    dataset, grounder = open_dataset(tiny_root, "val"), egoground.load(checkpoints[preset], "cpu")

    def predict_top_boxes(scan_indices, **protocol):
        predictions = predict_dataset(
            dataset.select_scans(scan_indices), grounder, EvaluationProtocol("own", **protocol)
        )
        return np.stack([prediction.boxes[0] for prediction in predictions[1]])

    expected_boxes = predict_top_boxes([0, 1])
    assert np.allclose(expected_boxes, predict_top_boxes([1], batch_size=1), atol=1e-3)
    assert not np.allclose(expected_boxes, predict_top_boxes([1], seed=1), atol=1e-3)


def test_killed_multiprocess_run_resumes_and_matches_single_process(
    tiny_root, checkpoints, run_cli
):
    arguments = ["eval", tiny_root, "--model", checkpoints["baseline"], "--misses", 0, "--json"]
    expected_metrics, _ = run_cli(*arguments, "--out", "serial")

    command = [sys.executable, "-m", "egoground", *map(str, arguments), "--out", "parallel"]
    process = subprocess.Popen([*command, "--workers", "2"], stdout=subprocess.PIPE)
    while process.poll() is None and not list(Path("parallel").glob("scans/[0-9]*.npz")):
        time.sleep(0.01)
    process.kill()
    process.communicate(timeout=60)  # returns only once the workers have exited too
    resumed_metrics, stderr = run_cli(*arguments, "--out", "parallel")
    assert "Resuming" in stderr and resumed_metrics == expected_metrics
    serial_results, parallel_results = (
        read_results(Path(name, "results.json")) for name in ("serial", "parallel")
    )
    for expected, actual in zip(serial_results, parallel_results, strict=True):
        assert np.allclose(actual.scores, expected.scores, atol=1e-5)
        assert np.allclose(actual.boxes[0], expected.boxes[0], atol=1e-3)


def test_resume_recomputes_only_modified_or_corrupt_scans(
    data_root, checkpoints, run_cli, monkeypatch
):
    arguments = (
        "eval",
        data_root,
        "--model",
        checkpoints["baseline"],
        "--views",
        "own",
        "--misses",
        0,
    )
    run_cli(*arguments, "--out", "out")
    expected_bytes = Path("out/results.json").read_bytes()
    scan_indices = record_predicted_scans(monkeypatch)
    (data_root / "rendered/room0/00001.jpg").touch()
    next(Path("out/scans").glob("2-*")).write_bytes(b"PK\x03\x04")
    run_cli(*arguments, "--out", "out")
    assert scan_indices == [0, 2] and Path("out/results.json").read_bytes() == expected_bytes

    assert "differs in its seed" in run_cli(*arguments, "--out", "out", "--seed", 1, status=2)[1]
    assert "contains other files" in run_cli(*arguments, "--out", data_root, status=2)[1]


@pytest.mark.parametrize(
    ("module", "suffix", "expected_indices"),
    [
        ("networks.decoder", b"# A comment.\n'A docstring.'\n", []),
        ("benchmark.report", b"CONSTANT = 1\n", []),
        ("networks.decoder", b"CONSTANT = 1\n", [0]),
        ("benchmark.sources", b"CONSTANT = 1\n", [0]),
    ],
)
def test_resume_restarts_only_if_prediction_code_changes(
    tiny_root, checkpoints, tmp_path, monkeypatch, module, suffix, expected_indices
):
    evaluation = EvaluationRun(tiny_root, max_scans=1, output_directory=tmp_path, miss_count=0)
    arguments = checkpoints["baseline"], EvaluationProtocol("own")
    expected_scores = evaluation.evaluate_model(*arguments).summary.to_dict()

    sources, name = code_fingerprint.SNAPSHOT.sources, f"egoground.{module}"
    monkeypatch.setitem(sources, name, sources[name] + suffix)
    scan_indices = record_predicted_scans(monkeypatch)
    output = evaluation.evaluate_model(*arguments)
    assert scan_indices == expected_indices
    assert json.loads(output.paths["scores"].read_text()) == json.loads(json.dumps(expected_scores))


def test_locked_output_directory_is_rejected(
    tiny_root, checkpoints, run_cli, tmp_path, monkeypatch
):
    monkeypatch.setattr(locks, "LOCK_TIMEOUT_S", 0)
    with locks.lock_output(tmp_path / ".lock", tmp_path):
        arguments = "eval", tiny_root, "--model", checkpoints["baseline"], "--out", tmp_path
        assert "Another process" in run_cli(*arguments, status=2)[1]


def test_single_model_evaluation_does_not_depend_on_ensemble(checkpoints):
    modules = (runner.__name__, *egoground.load(checkpoints["baseline"]).get_source_modules())
    dependencies, _, _ = code_fingerprint.SNAPSHOT.find_dependencies(modules)
    assert not [module for module in dependencies if module.startswith("egoground.ensemble")]


def test_model_failure_counts_as_miss_and_corrupt_frame_aborts(data_root, checkpoints, run_cli):
    from PIL import Image

    for path in data_root.glob("rendered/room1/*.png"):
        Image.fromarray(np.zeros(CAMERA.depth_size[::-1], np.uint16)).save(path)
    arguments = (
        "eval",
        data_root,
        "--model",
        checkpoints["baseline"],
        "--views",
        "own",
        "--misses",
        0,
    )
    metrics, _ = run_cli(*arguments, "--json")
    assert (metrics["failed_scans"], metrics["left_out"]) == (["rendered/room1"], 0)
    (data_root / "rendered/room2/00003.png").write_bytes(b"not an image")
    assert "00003.png" in run_cli(*arguments, status=2)[1]


def test_unlabeled_split_writes_valid_submission(tiny_root, checkpoints, run_cli):
    arguments = "eval", tiny_root, "--split", "test", "--json", "--email", "a@example.org"
    paths, _ = run_cli(*arguments, "--model", checkpoints["baseline"], "--views", "own")
    entries = json.loads(Path(paths["results"]).read_text())
    content = Path(paths["submission"]).read_bytes()
    assert Path(paths["results"]).name == "test_results.json" and content[:2] == b"\x80\x02"
    assert b"numpy" not in content
    assert pickle.loads(content) == {
        "method": "egoground",
        "e-mail": "a@example.org",
        "results": entries,
    } | dict.fromkeys(("team", "authors", "institution", "country"), "")
    assert len(entries) == len(open_dataset(tiny_root, "test").sentences)

    entries[0] = {"bboxes_3d": [[0, 0, 0, 1, 0, 1, 0, 0, 0], DISTANT_BOX], "scores_3d": [0.1, 0.2]}
    entries[1] = {"bboxes_3d": [], "scores_3d": [], "not_run": True}
    Path("edited.json").write_text(json.dumps(entries))
    paths, stderr = run_cli(*arguments, "--results", "edited.json")
    assert "placeholder" in stderr
    submitted_results = read_results(Path(paths["submission"]))
    assert submitted_results[0].boxes[0].tolist() == DISTANT_BOX
    for prediction in submitted_results:
        assert prediction.boxes.shape == (20, 9) and prediction.boxes[:, 3:6].min() >= 0.02
        assert (np.diff(prediction.scores) <= 0).all()


def test_rerun_keeps_submission_metadata_and_edited_outputs(tiny_root, run_cli):
    entries = [{"bboxes_3d": [DISTANT_BOX], "scores_3d": [1]}]
    Path("r.json").write_text(json.dumps(entries * len(open_dataset(tiny_root, "test").sentences)))
    arguments = "eval", tiny_root, "--split", "test", "--results", "r.json", "--out", "out"
    run_cli(*arguments, "--team", "Lab")
    run_cli(*arguments, "--country", "NL")
    submission = pickle.loads(Path("out/submission.pkl").read_bytes())
    assert (submission["team"], submission["country"]) == ("Lab", "NL")
    Path("out/test_results.json").write_text("edited")
    assert "was edited" in run_cli(*arguments, status=2)[1]
    assert Path("out/test_results.json").read_text() == "edited"


def test_detections_for_unlabeled_split_are_written_to_the_printed_path(tiny_root, run_cli):
    entries = [{"bboxes_3d": [DISTANT_BOX], "scores_3d": [1], "labels_3d": [0]}]
    entries *= len(open_dataset(tiny_root, "test", None).scans)
    Path("r.json").write_text(json.dumps(entries))
    paths, _ = run_cli("eval", tiny_root, "--split", "test", "--results", "r.json", "--json")
    assert json.loads(Path(paths["results"]).read_text()) == entries


def test_rerun_without_a_scans_images_keeps_its_results(data_root, checkpoints, run_cli):
    arguments = "eval", data_root, "--model", checkpoints["baseline"], "--views", "own"
    run_cli(*arguments, "--misses", 0, "--out", "out")
    content = Path("out/results.json").read_bytes()
    shutil.rmtree(data_root / "rendered/room1")
    assert "rendered/room1" in run_cli(*arguments, "--out", "out", status=2)[1]
    assert Path("out/results.json").read_bytes() == content


def test_detector_map_uses_dataset_labels(tiny_root, checkpoints, run_cli, monkeypatch):
    from egoground.geometry.boxes import Boxes
    from egoground.grounders import network as network_grounders
    from egoground.networks.detection.network import Detections3D
    from support.tiny_networks import CLASS_NAMES

    def decode_fixed_detections(proposals, config):
        """Return the first room's table, chairs and bins, with the detector's labels."""
        assert config.upright
        boxes = Boxes.from_nine(
            open_dataset(tiny_root, "val", None).scans[0].boxes[[0, 2, 3, 4, 5]]
        )
        return Detections3D(boxes, np.full(5, 0.5), np.array([0, 1, 1, 2, 2]))

    assert CLASS_NAMES == ("table", "chair", "bin")
    flags = "--model", checkpoints["detector"], "--views", "own", "--scans", 1, "--json"
    assert "mAR_0.25" in run_cli("eval", tiny_root, *flags)[0]
    monkeypatch.setattr(network_grounders, "decode_detections", decode_fixed_detections)
    metrics, _ = run_cli("eval", tiny_root, *flags, "--upright", "--out", "out")
    assert (metrics["mAP_0.50"], metrics["bin_AP_0.50"], metrics["cabinet_AP_0.25"]) == (0.75, 1, 0)
    file_metrics, _ = run_cli("eval", tiny_root, "--results", "out/results.json", "--json")
    assert file_metrics["mAP_0.50"] == 0.75
    with pytest.raises(InputError, match="not a detector"):
        evaluate(open_dataset(tiny_root, "val", None), egoground.load(checkpoints["baseline"]))


def test_default_grounder_hits_targets_and_bypasses_cache(tmp_path, run_cli, monkeypatch):
    views, boxes = fakes.render_test_room()
    labels, T_room_world = (
        list(fakes.COLOR_CHANNEL_BY_LABEL),
        np.linalg.inv(fakes.T_WORLD_ROOM),
    )
    entry = write_scan(tmp_path, "custom/room", views, boxes, labels, [1, 0], T_room_world, 98)
    write_infos(tmp_path, "val", [entry])
    records = [
        sentence_record(
            "custom/room", f"the {labels[1 - target_id]}", target_id, labels[1 - target_id]
        )
        for target_id in (0, 1)
    ]
    write_sentences(tmp_path / "embodiedscan_val_vg.json", records)
    fakes.install_color_detector(monkeypatch)
    monkeypatch.setenv("EGOGROUND_CACHE", str(tmp_path / "cache"))
    detector = fakes.save_tiny_detector(tmp_path / "detector")
    metrics, _ = run_cli("eval", tmp_path, "--model", detector, "--json")
    assert metrics["Overall-top1@0.25"] == 1
    assert not list(tmp_path.glob("cache/*"))

    metrics = evaluate(open_dataset(tmp_path, "val"), egoground.load(detector))
    assert metrics["Overall-top1@0.25"] == 1
    namespaces = {path.name.partition("-")[0] for path in tmp_path.glob("cache/*")}
    assert not namespaces & {"scene", "detections", "cloud"}


@pytest.mark.parametrize(
    ("entry", "flags", "message"),
    [
        ({"bboxes_3d": [[0] * 7], "scores_3d": [1]}, [], "Entry 0 of r.json"),
        ({"bboxes_3d": [DISTANT_BOX], "scores_3d": [None]}, [], "not finite"),
        ({"scores_3d": []}, [], "bboxes_3d"),
        ({"bboxes_3d": [DISTANT_BOX], "scores_3d": [float("nan")]}, [], "r.json"),
        ({}, ["--model", "default"], "Choose one"),
        ({}, ["--workers", "0"], "--workers is 0"),
        ({}, ["--split", "train"], "only embodiedscan_infos_test.pkl"),
    ],
)
def test_invalid_input_exits_with_message(tiny_root, run_cli, entry, flags, message):
    Path("r.json").write_text(json.dumps([entry]))
    assert message in run_cli("eval", tiny_root, "--results", "r.json", *flags, status=2)[1]
