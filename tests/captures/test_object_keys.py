"""Every key of an object list that describes geometry or color is used or rejected."""

import json

import numpy as np
import pytest

from egoground import InputError, open_scan, scan_from_objects

BOX = {"id": 1, "label": "table", "center": [1, 2, 3], "size": [1, 0.5, 2]}
R_Z_90 = [[0, -1, 0], [1, 0, 0], [0, 0, 1]]
SIN_45 = 0.5**0.5


@pytest.mark.parametrize(
    "keys",
    [
        {"yaw": np.pi / 2},
        {"yawDeg": 90},
        {"euler_zxy": [np.pi / 2, 0, 0]},
        {"quaternion_xyzw": [0, 0, SIN_45, SIN_45]},
        {"quaternion_wxyz": [SIN_45, 0, 0, SIN_45]},
        {"orientation": {"w": SIN_45, "x": 0, "y": 0, "z": SIN_45}},
        {"rotation": R_Z_90, "euler_zxy": [np.pi / 2, 0, 0], "score": 0.5, "last_seen": 3.5},
        {"Rotation": R_Z_90, "location": "kitchen", "bbox_2d": [1] * 4, "metadata": {"yaw": 2}},
    ],
)
def test_rotation_keys_are_used(keys):
    np.testing.assert_allclose(scan_from_objects([BOX | keys]).boxes.rotation, [R_Z_90], atol=1e-9)


@pytest.mark.parametrize(
    "keys", [{"colour": [255, 0, 16]}, {"RGB": "#ff0010"}, {"color": {"r": 255, "g": 0, "b": 16}}]
)
def test_color_keys_are_used(keys):
    assert scan_from_objects([BOX | keys]).colors.tolist() == [[255, 0, 16]]


def test_file_declares_units_and_up_for_all_objects(tmp_path):
    record = BOX | {"size": [1000, 500, 2000], "yaw_deg": 90}
    path = tmp_path / "objects.json"
    path.write_text(json.dumps({"units": "mm", "up": "y", "objects": [record]}))
    objects = open_scan(path)
    np.testing.assert_allclose(objects.boxes.center, [[0.001, 0.002, 0.003]])
    np.testing.assert_allclose(objects.boxes.size, [BOX["size"]])
    np.testing.assert_allclose(
        objects.boxes.rotation, [[[0, 0, 1], [0, 1, 0], [-1, 0, 0]]], atol=1e-9
    )
    assert objects.up.tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"quaternion": [0, 0, 0, 1]}, "quaternion_xyzw or quaternion_wxyz"),
        ({"quaternion_xyzw": [0, 0, 0, 0]}, "unit norm"),
        ({"yaw": 90}, "yaw_deg"),
        ({"yaw": 1, "rotation": R_Z_90}, "two different rotations"),
        ({"centre": [0, 0, 0]}, "'centre' contradicts"),
        ({"extent": [1, 1, 1]}, "'extent' describes geometry"),
        ({"heading": 0.5}, "'heading' describes geometry"),
        ({"attributes": {"colorName": "red"}}, "'colorName' describes geometry or color"),
        ({"color": "red"}, "'red' is not"),
        ({"color": [0.8, 0.1, 0.1]}, "Multiply the colors by 255"),
        ({"units": "yards"}, "'yards'"),
        ({"up": [0, 0, 0]}, "nonzero vector"),
    ],
)
def test_ambiguous_keys_are_rejected_by_name(keys, message):
    with pytest.raises(InputError, match=message):
        scan_from_objects([BOX | keys])
