import json
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import egoground
from egoground.geometry.boxes import Boxes
from egoground.synth import demo_room, shapes
from egoground.synth.export import make_object_records
from egoground.synth.library import DEBIAN_LIBRARY_DIRECTORY, open_library
from egoground.synth.render import Renderer

DEMO_DIRECTORY = Path(egoground.__file__).parent / "demo_room"
OBJECT_RECORDS = json.loads((DEMO_DIRECTORY / "objects.json").read_text())
BOXES = Boxes(
    *(
        np.array([record[key] for record in OBJECT_RECORDS])
        for key in ("center", "size", "rotation")
    )
)


@pytest.fixture(scope="module")
def views():
    return [frame.decode() for frame in egoground.open_scan(DEMO_DIRECTORY).frames]


@pytest.fixture(scope="module")
def models():
    if not DEBIAN_LIBRARY_DIRECTORY.is_dir():
        pytest.skip("needs sweethome3d-furniture")
    library = open_library()
    return {name: library[f"{demo_room.LIBRARY_NAME}/{name}"] for name in demo_room.MODEL_NAMES}


def get_object_ids(label):
    return [record["id"] for record in OBJECT_RECORDS if record["label"] == label]


def test_demo_room_is_under_two_megabytes():
    assert (
        sum(path.stat().st_size for path in DEMO_DIRECTORY.rglob("*") if path.is_file()) < 2_000_000
    )


def test_demo_objects_are_visible_in_at_least_three_views(views):
    def count_points_in_boxes(view):
        points = view.compute_points_world(step=2)
        is_inside_room = (points > 0.004) & (
            points < (demo_room.ROOM_WIDTH_M - 0.004, demo_room.ROOM_DEPTH_M - 0.004, 9)
        )
        return (BOXES.compute_point_distances(points[is_inside_room.all(axis=1)]) < 0.002).sum(
            axis=1
        )

    assert (np.array([count_points_in_boxes(view) for view in views]) > 30).sum(axis=0).min() >= 3


@pytest.mark.parametrize(
    ("label", "anchor_label", "target_id"),
    [
        ("picture", "sofa", 19),
        ("chair", "door", 6),
        ("teddy bear", "sofa", 15),
        ("plant", "dining table", 12),
    ],
)
def test_documented_target_is_closer_to_anchor_than_distractors(label, anchor_label, target_id):
    distances_m = BOXES[get_object_ids(anchor_label)].compute_point_distances(
        BOXES.center[get_object_ids(label)]
    )[0]
    assert get_object_ids(label)[distances_m.argmin()] == target_id
    assert np.diff(np.sort(distances_m))[0] > 0.3


def test_demo_credits_list_every_model():
    credited_names = re.findall(r"`(\w+)\.obj`", (DEMO_DIRECTORY / "CREDITS.md").read_text())
    assert credited_names == demo_room.MODEL_NAMES


def test_build_demo_room_with_placeholder_meshes_matches_stored_labels():
    meshes = dict.fromkeys(demo_room.MODEL_NAMES, shapes.chair())
    room = demo_room.build_demo_room(meshes, np.random.default_rng(0))
    assert [item.label for item in room.items] == [record["label"] for record in OBJECT_RECORDS]
    (window_id,) = get_object_ids("window")
    np.testing.assert_allclose(room.boxes.center[window_id], BOXES.center[window_id], atol=1e-6)


def test_demo_models_each_have_a_cc0_notice(models):
    for name, model in models.items():
        with zipfile.ZipFile(model.archive) as archive:
            (notice,) = (
                member
                for member in archive.namelist()
                if f"/{name}/" in member and "LICENSE" in member.upper()
            )
            assert b"Creative Commons Zero" in archive.read(notice), name


def test_build_demo_room_reproduces_stored_boxes_and_depth(models, views):
    rng = np.random.default_rng(0)
    room = demo_room.build_demo_room(
        {name: model.load_mesh() for name, model in models.items()}, rng
    )
    assert make_object_records(room) == OBJECT_RECORDS
    renderer = Renderer(room, demo_room.CAMERA)
    for pose, view in zip(demo_room.sample_handheld_poses(rng), views, strict=True):
        assert (np.abs(renderer.render_depth(pose) - view.depth_m) < 0.001).mean() > 0.999


def test_demo_room_command_reports_missing_library_without_traceback(tmp_path):
    command = [sys.executable, "-m", demo_room.__name__, tmp_path / "out", "--furniture", tmp_path]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 2
    assert "sweethome3d-furniture" in process.stderr and "Traceback" not in process.stderr
