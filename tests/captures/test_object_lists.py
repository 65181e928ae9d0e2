"""Object lists from JSON files and from records in memory."""

import json

import numpy as np
import pytest

from egoground import InputError, open_scan, scan_from_objects

TABLE = {"id": 3, "label": " café table", "center": [1, 2, 3], "size": [1, 0.5, 2]}
R_Z_90 = [[0, -1, 0], [1, 0, 0], [0, 0, 1]]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_open_scan_reads_object_list_with_byte_order_mark(tmp_path, encoding):
    path = tmp_path / "objects.JSON"
    path.write_text(json.dumps([TABLE], ensure_ascii=False), encoding)
    assert open_scan(path).labels == ("café table",)


def test_scan_from_objects_converts_and_copies_numpy_values():
    record = {
        "id": np.int64(3),
        "label": np.str_("table"),
        "center": np.array([1, 2, 3], np.float32),
        "size": [np.float32(1), np.float64(0.5), np.int32(2)],
        "rotation": np.array(R_Z_90),
        "color": np.array([200, 20, 0], np.uint8),
        "score": 0.9,
    }
    objects = scan_from_objects((record, TABLE | {"id": "b", "rotation": list(np.eye(3))}))
    record["center"][:] = 0
    assert json.dumps([objects.ids, objects.labels[0]]) == '[[3, "b"], "table"]'
    np.testing.assert_array_equal(objects.boxes.center, [[1, 2, 3]] * 2)
    np.testing.assert_array_equal(objects.boxes.size, [[1, 0.5, 2]] * 2)
    np.testing.assert_allclose(objects.boxes.rotation, [R_Z_90, np.eye(3)], atol=1e-12)
    np.testing.assert_array_equal(objects.colors, [[200, 20, 0], [np.nan] * 3])


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([], ": List should have at least 1 item"),
        (TABLE, ": Input should be a valid list"),
        ([{"id": 3}], r"\[0\]\['label'\]"),
        ([TABLE | {"size": [1, -1, 1]}], r"\[0\]\['size'\]"),
        ([TABLE | {"center": [1, np.nan, 1]}], r"\[0\]\['center'\]"),
        ([TABLE | {"center": [[1, 2, 3]]}], r"\[0\]\['center'\]"),
        ([TABLE, TABLE], ": 2 objects have the id 3"),
        ([TABLE | {"rotation": [[1, 1, 1]] * 3}], ": the rotation of object 3"),
    ],
)
def test_invalid_objects_are_rejected_in_file_and_in_memory(tmp_path, records, message):
    path = tmp_path / "objects.json"
    path.write_text(json.dumps(records))
    with pytest.raises(InputError, match=f"objects.json{message}"):
        open_scan(path)
    with pytest.raises(InputError, match=f"^kitchen{message}"):
        scan_from_objects(records, name="kitchen")


def test_object_list_repr_omits_arrays():
    assert repr(scan_from_objects([TABLE])) == "ObjectList(name='objects', object_count=1)"
