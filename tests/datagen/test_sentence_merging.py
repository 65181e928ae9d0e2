import json

import pytest

from egoground.datagen.sentence_merging import compute_scan_checksums, merge_sentences


@pytest.fixture
def path(tmp_path):
    merge_texts(tmp_path / "vg.json", [], a=["a1", "a2"], b=["b1"])
    return tmp_path / "vg.json"


def merge_texts(path, listed_scans, **texts_by_scan):
    """Merge records with `texts_by_scan` into `path`, and return the texts in the file."""
    records = {
        scan: [{"scan_id": scan, "text": text} for text in texts]
        for scan, texts in texts_by_scan.items()
    }
    checksums = {scan: compute_scan_checksums(records[scan])[0][scan] for scan in records}
    sentence_count = merge_sentences(path, listed_scans, checksums, records.get)
    texts = [sentence["text"] for sentence in json.loads(path.read_text())]
    assert len(texts) == sentence_count
    return texts


def write_texts(path, *texts):
    path.write_text(json.dumps([{"scan_id": text[0], "text": text} for text in texts]))


@pytest.mark.parametrize("has_base", [True, False])
def test_edits_deletions_and_additions_survive_a_new_scan(path, has_base):
    write_texts(path, "a edited", "x external", "a2")
    if not has_base:  # as in a dataset of release 0.1.0
        path.with_name(".vg.json.checksums").unlink()
    texts = merge_texts(path, ["a", "b"], a=["a1", "a2"], b=["b1"], c=["c1"])
    assert texts == ["a edited", "x external", "a2", "c1"]
    assert not list(path.parent.glob("*.bak"))


def test_changed_record_replaces_unedited_sentences(path):
    assert merge_texts(path, ["a", "b"], a=["a1", "a2"], b=["b new"]) == ["a1", "a2", "b new"]
    assert not list(path.parent.glob("*.bak"))


@pytest.mark.parametrize("records", [{"b": ["b new"]}, {}])
def test_edits_of_changed_or_removed_scan_are_backed_up(path, records):
    write_texts(path, "a1", "a2", "b edited")
    edited_content = path.read_bytes()
    assert "b edited" not in merge_texts(path, ["a", "b"], a=["a1", "a2"], **records)
    assert path.with_name("vg.json.1.bak").read_bytes() == edited_content


def test_deleted_file_is_generated_again(path):
    path.unlink()
    assert merge_texts(path, ["a", "b"], a=["a1", "a2"], b=["b1"]) == ["a1", "a2", "b1"]
