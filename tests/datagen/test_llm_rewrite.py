"""Reply validation, and `egoground augment` against a fake chat server on the loopback address."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from egoground.benchmark.dataset import open_dataset
from egoground.benchmark.infos import ScanInfo
from egoground.benchmark.sentences import Sentence
from egoground.cli import main
from egoground.datagen.llm_rewrite import chat_client
from egoground.datagen.llm_rewrite.rewriter import (
    RewriteRejectedError,
    SentenceRewriter,
    find_target_predicates,
)
from egoground.geometry.boxes import Boxes
from support.tiny_dataset import write_tiny_dataset

API_KEY = "sk-not-for-the-log"
OBJECTS = [
    ("chair", (0.0, 0, 0.45, 0.5, 0.5, 0.9)),
    ("chair", (4.0, 0, 0.45, 0.5, 0.5, 0.9)),
    ("desk", (0.9, 0, 0.35, 1.0, 0.6, 0.7)),
    ("lamp", (0.9, 0, 0.9, 0.2, 0.2, 0.4)),
    ("door frame", (5.0, 0, 1.0, 0.1, 1.0, 2.0)),
    ("piano", (2.1, 3, 0.5, 1.0, 0.6, 1.0)),
    ("shelf", (0.0, 0, 1.8, 0.6, 0.4, 0.1)),
    ("floor", (2.0, 0, 0.0, 8.0, 8.0, 0.02)),
]
LABELS = [label for label, _ in OBJECTS]
BOX_PARAMS = np.array([(*box, 0, 0, 0) for _, box in OBJECTS])


def list_relations(target):
    predicates = find_target_predicates(target, Boxes.from_nine(BOX_PARAMS), LABELS)
    return [(predicate.name, LABELS[predicate.anchor]) for predicate in predicates]


def test_target_predicates_have_margins_and_unique_anchors_nearest_first():
    # The piano is omitted: it is about equally far from both chairs.
    assert list_relations(0) == [
        ("next to", "desk"),
        ("closest to", "desk"),
        ("closest to", "lamp"),
        ("under", "shelf"),
        ("closest to", "shelf"),
        ("farthest from", "door frame"),
    ]
    assert list_relations(3) == [("on", "desk")]
    assert list_relations(2) == [("supporting", "lamp")]


@pytest.fixture
def rewriter():
    categories = sorted({*LABELS, "door", "sofa"})
    class_ids = np.array([categories.index(label) for label in LABELS])
    scan_info = ScanInfo("test/room", (), (), None, None, None, BOX_PARAMS, class_ids, np.r_[10:18])
    text = "find the chair that is closer to the lamp"
    sentence = Sentence(0, 0, text, (0,), ("chair",), (((9, 14),),), (11,), ("lamp",), (13,))
    return SentenceRewriter(sentence, scan_info, categories)


def test_parse_reply_recomputes_spans_and_anchors(rewriter):
    assert "the chair is under the shelf" in rewriter.build_messages()[-1]["content"]
    text = "Please pick the Chair nearest the lamp and far from the door frame."
    record = rewriter.parse_reply(f'<think>\nHm.</think> "{text}"')
    assert (record["text"], record["target_id"], record["distractor_ids"]) == (text, 10, [11])
    assert record["tokens_positive"] == [[16, 21]]
    assert (record["anchors"], record["anchor_ids"]) == (["lamp", "door frame"], [13, 14])


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [
        ("Sure!\nThe chair near the lamp.", "not one short line"),
        ("Find the chair that is closer to the lamp.", "no anchor added"),
        ("Find the armchair near the lamp.", "target not named"),
        ("Find the lamp near the chair.", "about another object"),
        ("Find the chair next to the desk.", "anchor dropped"),
        ("Find the chair near the lamp and the sofa.", "absent object"),
        ("Find the chair near the lamp, next to a unicorn.", "absent object"),
        ("Find the chair near the lamp and far from the door.", "absent object"),
        ("Find the chair farthest from the lamp.", "relation not among the facts"),
        ("Find the chair near the lamp and on the desk.", "relation not among the facts"),
        ("Find the chair near the lamp, next to the shelf.", "relation not among the facts"),
        ("Find the chair with the lamp, under the shelf.", "relation dropped"),
        ("Find the red chair near the lamp.", "invented trait"),
    ],
)
def test_parse_reply_rejects_invalid_rewrite(rewriter, reply, outcome):
    with pytest.raises(RewriteRejectedError, match=outcome):
        rewriter.parse_reply(reply)


class FakeChatHandler(BaseHTTPRequestHandler):
    """Logs each request in `server.requests` and returns `server.build_response(payload)`."""

    def do_POST(self):
        payload = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, self.headers["Authorization"], payload))
        status_code, body = self.server.build_response(payload)
        self.send_response(status_code)
        self.send_header("Location", "/redirected")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


def build_completion(payload):
    """Append one fact to the prompt's sentence, and an absent object if it has "farthest"."""
    prompt = payload["messages"][-1]["content"]
    fact, sentence = re.search(r"(?s)(\w+ (?:to|from) the \w+).*Sentence: (.*)", prompt).groups()
    text = f"Please {sentence}, and it is {fact}" + " and the sofa" * ("farthest" in sentence)
    return 200, {"choices": [{"message": {"content": text}, "finish_reason": "stop"}]}


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("EGOGROUND_API_KEY", API_KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(chat_client, "RETRY_POLICY", chat_client.RETRY_POLICY.new(backoff_factor=0))
    with ThreadingHTTPServer(("127.0.0.1", 0), FakeChatHandler) as server:
        server.requests, server.build_response = [], build_completion
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    data_root = write_tiny_dataset(tmp_path_factory.mktemp("dataset"), train=3, val=2, test=0)
    return open_dataset(data_root, "train")


@pytest.fixture
def run_augment(dataset, server, tmp_path):
    def run_command(*flags, output_name="augmented.json"):
        endpoint, output_path = f"http://127.0.0.1:{server.server_port}/v1", tmp_path / output_name
        base_flags = ["--endpoint", endpoint, "--model", "m", "--sentences", "full"]
        return main(["augment", str(dataset.root), *base_flags, "--out", str(output_path), *flags])

    return run_command


def test_augment_writes_originals_then_validated_rewrites(
    run_augment, server, dataset, tmp_path, capsys
):
    exit_code = run_augment()
    assert exit_code == 0
    assert {request[:2] for request in server.requests} == {
        ("/v1/chat/completions", f"Bearer {API_KEY}")
    }
    assert "absent object" in capsys.readouterr().out
    augmented_dataset = open_dataset(dataset.root, "train", tmp_path / "augmented.json")
    original_count = len(dataset.sentences)
    assert augmented_dataset.sentences[:original_count] == dataset.sentences[:]
    records = json.loads((tmp_path / "augmented.json").read_text())[original_count:]
    assert len(records) >= 3
    for record, rewrite in zip(records, augmented_dataset.sentences[original_count:], strict=True):
        original = dataset.sentences[record["rewrite_of"]]
        assert rewrite.text.startswith(f"Please {original.text}, ")
        assert record["rewritten_by"] == "m"
        assert len(rewrite.anchor_ids) == len(original.anchor_ids) + 1
        assert rewrite.scan_index == original.scan_index
        assert rewrite.target_rows == original.target_rows
        assert record["tokens_positive"] == [[offset + 7 for offset in original.spans[0][0]]]


def test_augment_resumes_from_truncated_journal(run_augment, server, tmp_path):
    flags = ("--parallel", "1", "--attempts", "1")
    exit_codes = [run_augment(*flags, output_name="expected.json")]
    request_count = len(server.requests)
    server.requests.clear()
    server.build_response = lambda payload: (
        build_completion(payload) if len(server.requests) <= 5 else (400, "Full")
    )
    exit_codes.append(run_augment(*flags))
    with (tmp_path / "augmented.json.journal").open("a") as journal:
        journal.write('{"position": 3, "outc')
    server.build_response, server.requests = build_completion, []
    exit_codes.append(run_augment(*flags))
    assert exit_codes == [0, 2, 0]
    assert len(server.requests) == request_count - 5
    assert (tmp_path / "augmented.json").read_bytes() == (tmp_path / "expected.json").read_bytes()


def test_rerun_keeps_earlier_rewrites_and_edits(run_augment, tmp_path):
    path = tmp_path / "augmented.json"
    exit_codes = [run_augment()]
    content = path.read_bytes()
    exit_codes.append(run_augment("--count", "1"))
    assert path.read_bytes() == content
    path.write_bytes(edited_content := content.replace(b"Please", b"Kindly"))
    exit_codes.append(run_augment())
    assert exit_codes == [0, 0, 2] and path.read_bytes() == edited_content


def test_augment_retries_after_status_429(run_augment, server):
    server.build_response = lambda payload: (
        build_completion(payload) if len(server.requests) > 2 else (429, "Busy")
    )
    exit_code = run_augment("--parallel", "1")
    assert exit_code == 0
    assert server.requests[0] == server.requests[2] != server.requests[-1]


@pytest.mark.parametrize("status_code", [200, 307, 401, 500])
def test_api_key_is_not_printed_stored_or_redirected(
    status_code, run_augment, server, tmp_path, capsys
):
    server.build_response = lambda _: (status_code, {"error": f"Bad key {API_KEY}"})
    exit_code = run_augment()
    assert exit_code == 2
    output = "".join(capsys.readouterr())
    assert f"status {status_code}" in output
    assert API_KEY not in output + "".join(path.read_text() for path in tmp_path.iterdir())
    assert {path for path, *_ in server.requests} == {"/v1/chat/completions"}


def test_augment_rejects_invalid_flags_and_foreign_output(run_augment, server, tmp_path, capsys):
    (tmp_path / "existing.json").write_text("[]")
    exit_codes = [
        run_augment(output_name="existing.json"),
        run_augment("--endpoint", f"http://me:{API_KEY}@127.0.0.1:{server.server_port}/v1"),
        run_augment("--key-variable", API_KEY),
        run_augment("--count", "0"),
    ]
    assert exit_codes == [2] * 4
    assert (tmp_path / "existing.json").read_text() == "[]"
    assert not server.requests
    assert API_KEY not in capsys.readouterr().err


def test_journal_fixes_model_only_after_first_reply(run_augment, server, capsys):
    server.build_response = lambda _: (404, "No such model")
    exit_codes = [run_augment("--model", "misspelled")]
    server.build_response = build_completion
    exit_codes += [run_augment(), run_augment("--model", "other")]
    assert exit_codes == [2, 0, 2]
    stderr = capsys.readouterr().err
    assert "written with model='m'" in stderr
    assert API_KEY not in stderr
