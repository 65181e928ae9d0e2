"""End-to-end tests of the commands, with the pretrained detector."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from PIL import Image

import egoground
from egoground.cli import main
from egoground.cli.demo import DEMO_ROOM_PATH, DEMO_SENTENCES
from egoground.geometry.box_iou import compute_iou
from egoground.geometry.boxes import Boxes


def parse_boxes(records):
    return Boxes(
        *(np.array([record[key] for record in records]) for key in ("center", "size", "rotation"))
    )


def load_gt_box(object_id):
    records = json.loads((DEMO_ROOM_PATH / "objects.json").read_text())
    return parse_boxes([record for record in records if record["id"] == object_id])


def test_demo_locates_and_renders_its_targets(tmp_path, capsys):
    exit_status = main(["demo", "--out", str(tmp_path)])
    assert exit_status == 0
    output = capsys.readouterr()
    assert all(sentence in output.out for sentence in DEMO_SENTENCES)
    assert str(tmp_path) in output.err
    answers = json.loads((tmp_path / "answers.json").read_text(encoding="utf-8"))["answers"]
    for answer, target_id in zip(answers, (19, 6, 15, 12), strict=True):
        assert answer["status"] == "found"
        assert compute_iou(parse_boxes(answer["boxes"][:1]), load_gt_box(target_id)).item() > 0.25
        assert Image.open(tmp_path / answer["picture"]).width > 1000


def test_locate_json_prints_one_answer_per_line(capsys):
    sentences = ["all the teddy bears", "the toilet"]
    exit_status = main(["locate", str(DEMO_ROOM_PATH), *sentences, "--json", "--top", "1"])
    assert exit_status == 0
    bears, toilet = map(json.loads, capsys.readouterr().out.splitlines())
    assert bears["matches"] == len(bears["boxes"]) == 2
    assert all(
        compute_iou(load_gt_box(object_id), parse_boxes(bears["boxes"])).max() > 0.25
        for object_id in (15, 16)
    )
    assert (toilet["status"], len(toilet["boxes"])) == ("not here", 1)


def test_locate_returns_upright_boxes_for_real_y_up_capture(
    reference_data_directory, default_grounder
):
    scan = egoground.open_scan(reference_data_directory / "captures/armchair")
    answer = default_grounder.locate(default_grounder.encode(scan), "the armchair")
    up = json.loads((reference_data_directory / "truth/armchair.json").read_text())["up"]
    assert answer.status == "found"
    assert answer.boxes.rotation[0, :, 2] @ up > 0.995
    assert 0.6 < answer.boxes.size[0, 2] < 1.5


def run_failing_locate(capsys, *arguments):
    """Run `locate`, check that it fails with one message, and return its stderr."""
    exit_status = main(["locate", *map(str, arguments)])
    assert exit_status == 2
    output = capsys.readouterr()
    assert not output.out
    assert output.err.count("egoground: ") == 1
    return output.err


def test_locate_rejects_missing_directory_and_unknown_layout(tmp_path, capsys):
    assert "absent does not exist" in run_failing_locate(capsys, tmp_path / "absent", "a lamp")
    (tmp_path / "notes.txt").write_text("not a capture")
    assert "known layout" in run_failing_locate(capsys, tmp_path, "a lamp")


@pytest.mark.parametrize(
    ("text", "message"), [("", "empty"), (" ? ", "empty"), ("lamp " * 500, "limit")]
)
def test_locate_rejects_empty_and_overlong_sentences(capsys, text, message):
    assert message in run_failing_locate(capsys, DEMO_ROOM_PATH, text)


def test_version_flag_prints_version(capsys):
    exit_status = main(["--version"])
    assert exit_status == 0
    assert re.fullmatch(r"egoground \d+\.\d+\S*\n", capsys.readouterr().out)


def test_locate_rejects_unquoted_sentence(capsys):
    assert "'the red lamp'" in run_failing_locate(capsys, DEMO_ROOM_PATH, "the", "red", "lamp")


def test_locate_rejects_directory_of_several_captures(tmp_path, capsys):
    shutil.copytree(DEMO_ROOM_PATH, tmp_path / "first")
    shutil.copytree(DEMO_ROOM_PATH, tmp_path / "second")
    assert re.search("first.*second", run_failing_locate(capsys, tmp_path, "a lamp"))


def test_locate_accepts_tuple_flag_before_positional_arguments(capsys):
    objects_path = str(DEMO_ROOM_PATH / "objects.json")
    exit_status = main(
        ["locate", "--viewpoint", "3", "-1", "1", objects_path, "the lamp", "--json"]
    )
    assert exit_status == 0
    assert json.loads(capsys.readouterr().out)["boxes"][0]["id"] == 8


def test_locate_rejects_capture_without_valid_depth(tmp_path, capsys):
    capture = shutil.copytree(DEMO_ROOM_PATH, tmp_path / "room")
    for path in (capture / "depth").iterdir():
        Image.fromarray(np.zeros((240, 320), np.uint16)).save(path)
    assert "no valid depth" in run_failing_locate(capsys, capture, "a lamp").lower()


def test_demo_reports_failed_download_without_traceback(tmp_path):
    class ForbiddenHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(403)

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), ForbiddenHandler) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HUB_CACHE": str(tmp_path),
        }
        command = [sys.executable, "-m", "egoground", "demo", "--out", str(tmp_path / "out")]
        result = subprocess.run(
            command, env=os.environ | environment, capture_output=True, text=True
        )
        hub.shutdown()
    assert result.returncode == 2
    assert "Traceback" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith("egoground: The model google/owlvit")
