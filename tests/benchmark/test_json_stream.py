import json

import pytest

from egoground.benchmark import json_stream
from egoground.benchmark.json_stream import iterate_json_list
from egoground.errors import InputError

ITEMS = 3 * [
    {"text": 'a separator }, { and a quote "}, {" in a string \\', "id": 1},
    {"nested": [{"a": 1}, {"b": [{}, {}]}], "text": "椅子"},
    {},
    [{"a": 1.5}, {"b": None}],
    "}, {",
]


@pytest.mark.parametrize("indent", [None, 1])
def test_iterate_json_list_is_independent_of_chunk_size(indent, tmp_path, monkeypatch):
    path = tmp_path / "items.json"
    path.write_text(json.dumps(ITEMS, indent=indent, ensure_ascii=False), encoding="utf-8-sig")
    for chunk_bytes in range(1, 300):
        monkeypatch.setattr(json_stream, "CHUNK_BYTES", chunk_bytes)
        assert list(iterate_json_list(path)) == ITEMS


def test_iterate_json_list_rejects_every_truncation(tmp_path, monkeypatch):
    monkeypatch.setattr(json_stream, "CHUNK_BYTES", 16)
    path, content = tmp_path / "items.json", json.dumps(ITEMS).encode()
    for length in range(len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match=r"items\.json cannot be read as a JSON list"):
            list(iterate_json_list(path))


@pytest.mark.parametrize(
    "content", ['{"a": [{}, {}]}', "[{}, {}] [{}, {}]", "[{}], {}, {}]", "[{}, {},]", "[NaN]"]
)
def test_iterate_json_list_rejects_anything_but_one_list(content, tmp_path, monkeypatch):
    monkeypatch.setattr(json_stream, "CHUNK_BYTES", 4)
    (tmp_path / "items.json").write_text(content)
    with pytest.raises(InputError, match="JSON list"):
        list(iterate_json_list(tmp_path / "items.json"))


def test_iterate_json_list_yields_items_before_reading_whole_file(tmp_path):
    (tmp_path / "items.json").write_text("[" + '{"id": 1}, ' * json_stream.CHUNK_BYTES + "?")
    items = iterate_json_list(tmp_path / "items.json")
    first_item = next(items)
    assert first_item == {"id": 1}
    with pytest.raises(InputError, match="counted from item"):
        list(items)
