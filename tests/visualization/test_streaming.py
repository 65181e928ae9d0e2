import json
import signal
import subprocess
import sys

import pytest

import egoground
from egoground.cli import main
from egoground.cli.queries import LocateRequest, read_requests
from egoground.errors import InputError

pytestmark = pytest.mark.usefixtures("cache_directory")

OBJECTS = [
    {"id": 1, "label": "chair", "center": [0, 0, 0.5], "size": [0.5, 0.5, 1]},
    {"id": "t", "label": "table", "center": [2, 0, 0.4], "size": [1, 1, 0.8]},
]


@pytest.fixture
def locate_arguments(tmp_path, tiny_detector):
    (tmp_path / "objects.json").write_text(json.dumps(OBJECTS))
    return ["locate", str(tmp_path / "objects.json"), "--model", str(tiny_detector), "--json"]


def write_and_read_requests(path, content):
    path.write_bytes(content)
    return list(read_requests(path, LocateRequest("", 10, None)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_read_requests_handles_encodings_and_newlines(encoding, newline, tmp_path):
    text = newline.join(
        ["the café chair ", "", "# a comment", '{"text": "a table", "top": 2}', "椅子"]
    )
    requests = write_and_read_requests(tmp_path / "s.txt", text.encode(encoding))
    assert [(request.text, request.top) for request in requests] == [
        ("the café chair", 10),
        ("a table", 2),
        ("椅子", 10),
    ]
    assert requests[1].source_location.endswith("s.txt, line 4")


def test_read_requests_parses_json_list_of_strings_and_records(tmp_path):
    items = ["a chair", {"text": "a table", "id": 7, "viewpoint": [1, 2, 3], "source": "me"}]
    requests = write_and_read_requests(
        tmp_path / "s.JSON", json.dumps(items, indent=1).encode("utf-8-sig")
    )
    assert [(request.text, request.id, request.viewpoint) for request in requests] == [
        ("a chair", None, None),
        ("a table", 7, (1, 2, 3)),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"caf\xe9", "not UTF-8"),
        (b'{"text": "a \\ud800"}', "not UTF-8"),
        (b'{"text": "a chair"', "not valid JSON"),
        (b'{"a":' * 5000, "not valid JSON"),
        (b'{"sentence": "a chair"}', "no sentence"),
        (b'{"text": "a chair", "top": "2"}', "must be an integer"),
        (b'{"text": "a chair", "top": 0}', "at least 1"),
        (b'{"text": "a chair", "viewpoint": [1, NaN, 3]}', "viewpoint"),
        (b'{"text": "a chair", "viewpoint": [1, 2]}', "viewpoint"),
        (b'{"text": "a chair", "exclude": "12"}', "list of object ids"),
        (b'{"text": "a chair", "query": {}}', "replaces"),
        (b"chair " * 1000, "limit"),
        (b"chair " * 50_000, "one sentence per line"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_read_requests_continues_after_invalid_line(line, message, tmp_path):
    invalid_request, valid_request = write_and_read_requests(
        tmp_path / "s.txt", line + b"\na table\n"
    )
    with pytest.raises(InputError, match=message):
        invalid_request.validate_fields()
    valid_request.validate_fields()
    assert valid_request.source_location.endswith("line 2")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "No sentence"),
        (["--file", "missing.txt"], "missing.txt"),
        (["--file", "broken.json"], "not valid JSON"),
        (["a chair", "--ply"], "--out"),
        (["a chair", "--ply", "--out", "out"], "no points"),
    ],
)
def test_locate_rejects_invalid_arguments_before_loading_model(
    arguments, message, locate_arguments, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.json").write_text('["a chair",')
    monkeypatch.setattr(egoground, "load", lambda *_, **__: pytest.fail("loaded"))
    exit_status = main([*locate_arguments[:2], *arguments])
    assert exit_status == 2
    assert message in capsys.readouterr().err


def test_locate_prints_one_reply_per_request(locate_arguments, tmp_path, capsys):
    (tmp_path / "s.txt").write_text('???\n{"id": "q", "text": "the chair", "top": 1}\n')
    exit_status = main(
        [
            *locate_arguments[:2],
            "the table",
            *locate_arguments[2:],
            "--file",
            str(tmp_path / "s.txt"),
        ]
    )
    assert exit_status == 2
    stdout, stderr = capsys.readouterr()
    table, error_reply, chair = map(json.loads, stdout.splitlines())
    assert table["boxes"][0]["id"] == "t" and "has no words" in error_reply["error"]
    assert chair["id"] == "q" and [box["id"] for box in chair["boxes"]] == [1]
    assert "s.txt, line 1" in stderr and "1 of 3" in stderr


def test_repeating_locate_from_the_cache_adds_no_output(capture, tiny_detector, detected_images):
    output_directory, contents = capture.with_name("out"), []
    arguments = [
        "locate",
        capture,
        "the chair",
        "--model",
        tiny_detector,
        "--out",
        output_directory,
    ]
    for _ in range(2):
        exit_status = main(list(map(str, arguments)))
        assert exit_status == 0
        contents.append({path: path.read_bytes() for path in output_directory.iterdir()})
    assert contents[0] == contents[1]


def test_locate_excludes_objects_by_flag_or_request(locate_arguments, tmp_path, capsys):
    chairs = [OBJECTS[0] | {"id": index, "center": [index, 0, 0.5]} for index in range(4)]
    (tmp_path / "objects.json").write_text(json.dumps(chairs))
    (tmp_path / "s.txt").write_text('a chair\n{"text": "a chair", "exclude": [1, 2, 3]}')
    flags = ["--exclude", "0", "1", "--exclude", "3", "--file", str(tmp_path / "s.txt")]
    exit_status = main([*locate_arguments, *flags])
    assert exit_status == 0
    answers = map(json.loads, capsys.readouterr().out.splitlines())
    assert [answer["boxes"][0]["id"] for answer in answers] == [2, 0]


@pytest.mark.parametrize(
    ("termination", "expected_status"), [(None, 0), (signal.SIGINT, 130), (signal.SIGTERM, 143)]
)
def test_locate_serves_standard_input_until_terminated(
    termination, expected_status, locate_arguments, tmp_path
):
    exit_status = main([*locate_arguments[:2], "warm the cache", *locate_arguments[2:]])
    assert exit_status == 0
    command = [sys.executable, "-m", "egoground", *locate_arguments[:2], "-", *locate_arguments[2:]]
    with subprocess.Popen(
        [*command, "--out", tmp_path / "out"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
        preexec_fn=lambda: signal.signal(
            signal.SIGINT, signal.SIG_DFL
        ),  # ignored in the background
    ) as process:
        for text, expected_id in (("the chair", 1), ("the café table", "t")):
            process.stdin.write(f"{text}\n".encode())
            answer = json.loads(process.stdout.readline())
            assert (answer["text"], answer["boxes"][0]["id"]) == (text, expected_id)
            records = json.loads((tmp_path / "out/answers.json").read_bytes())["answers"]
            assert (
                records[-1]["text"] == text and (tmp_path / "out" / records[-1]["picture"]).exists()
            )
        if termination is None:
            process.stdin.close()
        else:
            process.send_signal(termination)
        process.wait(60)
    assert process.returncode == expected_status
    assert len(json.loads((tmp_path / "out/answers.json").read_bytes())["answers"]) == 2
    assert "the chair" in (tmp_path / "out/scene.html").read_text(encoding="utf-8")
