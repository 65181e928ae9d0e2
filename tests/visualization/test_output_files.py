import gc
import json
import weakref
from dataclasses import replace

import numpy as np
import pytest
import trimesh
from PIL import Image

from egoground.errors import InputError
from egoground.geometry.boxes import Boxes
from egoground.geometry.cameras import make_intrinsics
from egoground.geometry.transforms import transform_points
from egoground.grounders.answer import Anchor, Answer, Clause
from egoground.rgbd.scan import View
from egoground.visualization import answer_image, fonts
from egoground.visualization.answer_image import render_answer_png
from egoground.visualization.drawing import ROLE_COLORS, BoxAnnotation, select_annotations
from egoground.visualization.export import EDGE_THICKNESS_M
from egoground.visualization.floor_plan import FloorPlan
from egoground.visualization.output_files import AnswerWriter, acquire_answers_directory
from egoground.visualization.overlay import draw_view, project_box_edges
from egoground.visualization.point_cloud import fuse_scene_cloud
from egoground.visualization.tables import format_table
from egoground.visualization.text import format_answer
from support.fakes import render_test_room
from support.known_scene import (
    INJECTION_TEXT,
    make_reference_answer,
    make_reference_scene,
    match_color,
    match_dominant_channel,
)


def write_output_files(path, capture, scene, answers, ply=False):
    with acquire_answers_directory(path) as directory:
        writer = AnswerWriter(directory, capture, scene, ply)
        for answer in answers:
            writer.write_answer(answer)
        writer.write_scene_files()


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("[!.]*")}


def compute_mask_bounds(mask):
    pixels = np.argwhere(mask)
    return np.r_[pixels.min(axis=0), pixels.max(axis=0)]


def test_project_box_edges_matches_known_values_and_clips_at_near_plane():
    K = make_intrinsics(100, 100, 99.5, 49.5)
    view = View("v", np.zeros((100, 200, 3), np.uint8), np.ones((100, 200)), K, K, np.eye(4))
    endpoints = project_box_edges(view, Boxes.from_nine([0, 0, 2.5, 1, 1, 1, 0, 0, 0])).reshape(
        -1, 2
    )
    np.testing.assert_allclose(
        [endpoints.min(axis=0), endpoints.max(axis=0)], [[0.375, 0.25], [0.625, 0.75]]
    )
    clipped_edges = project_box_edges(view, Boxes.from_nine([2, 0, 0, 1, 1, 1, 0, 0, 0]))
    assert len(clipped_edges) == 8 and (clipped_edges[..., 0] > 0.5).all()  # no edge wraps around
    assert not len(project_box_edges(view, Boxes.from_nine([0, 0, -2, 1, 1, 1, 0, 0, 0])))


def test_wireframe_encloses_object_in_view_and_floor_plan():
    scene, chair = make_reference_scene(), render_test_room()[1][0]
    annotations = [BoxAnnotation(chair.transform(scene.T_room_world), "", "target")]
    floor_plan = FloorPlan(scene, fuse_scene_cloud(scene), 600).draw_annotations(annotations)
    for image in map(
        np.asarray, (draw_view(scene.views_room[1], annotations, (640, 480)), floor_plan)
    ):
        chair_bounds = compute_mask_bounds(match_dominant_channel(image, 0))
        margins = chair_bounds - compute_mask_bounds(match_color(image, ROLE_COLORS["target"]))
        assert (margins * [1, 1, -1, -1] > -8).all() and np.abs(margins).max() < 60


@pytest.mark.parametrize(
    ("status", "matches", "roles"),
    [
        ("found", 1, ["runner-up", "anchor", "target"]),
        ("found", 2, ["anchor", "target", "target"]),
        ("not here", 0, ["runner-up", "anchor", "doubted"]),
    ],
)
def test_select_annotations_assigns_roles_by_match_count(status, matches, roles):
    annotations = select_annotations(make_reference_answer(status=status, matches=matches))
    assert [annotation.role for annotation in annotations] == roles


def test_write_output_files_preserves_text_and_sanitizes_filenames(tmp_path):
    texts = [INJECTION_TEXT, "Das Stühlchen, 椅子 🪑", "chair " * 300]
    answers = list(map(make_reference_answer, texts))
    write_output_files(tmp_path / "a/out", "salle \udce0", make_reference_scene(), answers)
    content = (tmp_path / "a/out/answers.json").read_text(encoding="utf-8")
    document = json.loads(content)
    assert texts[1] in content and [record["text"] for record in document["answers"]] == texts
    assert (document["format"], document["version"]) == ("egoground-answers", 1)
    image_names = [record["picture"] for record in document["answers"]]
    assert image_names[1] == "02-das-stuhlchen-yizi-chair.png" and max(map(len, image_names)) < 70
    written_paths = {
        str(path.relative_to(tmp_path / "a")) for path in (tmp_path / "a").rglob("[!.]*.*")
    }
    assert written_paths == {
        f"out/{name}" for name in (*image_names, "answers.json", "scene.html", "scene.glb")
    }
    image = Image.open(tmp_path / "a/out" / image_names[0])
    assert match_color(image, ROLE_COLORS["target"]).sum() > 500


def test_render_answer_png_matches_output_file_and_fuses_cloud_once(tmp_path, monkeypatch):
    scene, answers = make_reference_scene(), [make_reference_answer(text) for text in "ab"]
    write_output_files(tmp_path, "room", scene, answers)
    first_png = render_answer_png(scene, answers[0])
    monkeypatch.setattr(answer_image, "fuse_scene_cloud", lambda _: pytest.fail("fused again"))
    assert first_png == (tmp_path / "01-a.png").read_bytes()
    assert render_answer_png(scene, answers[1]) == (tmp_path / "02-b.png").read_bytes()

    scene_reference = weakref.ref(scene)
    del scene
    gc.collect()
    assert scene_reference() is None


@pytest.mark.parametrize("terminal", ["dumb", "xterm-256color"])
def test_format_table_is_plain_and_independent_of_terminal(terminal, monkeypatch):
    for name, value in {"TERM": terminal, "COLUMNS": "10", "FORCE_COLOR": "1"}.items():
        monkeypatch.setenv(name, value)
    long_cell = "[bold] :smile: " + "x" * 300
    table = format_table([["", "n"], [long_cell, "1,000"]], ("left", "right"))
    assert table == f"{'':{len(long_cell)}}      n\n{long_cell}  1,000"


def test_select_font_transliterates_missing_glyphs(monkeypatch):
    monkeypatch.setattr(fonts, "SYSTEM_FONTS", ("no such font.ttf",))
    assert fonts.select_font("café\nстул 椅子", 20)[0] == "cafe stul YiZi"  # noqa: RUF001
    text, font = fonts.truncate_text("W" * 2000, 20, 300)
    assert text.endswith("...") and 250 < font.getlength(text) <= 300


def test_select_font_falls_back_to_system_font(monkeypatch):
    monkeypatch.setattr(fonts, "SYSTEM_FONTS", ("DejaVuSans.ttf",))
    if fonts._load_probe_font("DejaVuSans.ttf") is None:
        pytest.skip("needs DejaVu Sans")
    assert fonts.select_font("cafe\u0301 стул", 20)[0] == "café стул"
    assert fonts.select_font("椅子", 20)[0] == "YiZi"


def test_format_answer_removes_escape_sequences():
    text = format_answer(make_reference_answer("the \x1b[2Jchair\nété"))
    assert "\x1b" not in text and text.splitlines()[0].endswith("chair été")


def test_command_shows_its_confidence_clauses_action_and_destination():
    answer = make_reference_answer()
    destination = Anchor("bed", "on", Boxes.from_nine([1, 2, 3, 1, 1, 1, 0, 0, 0]))
    fields = {"confidence": 0.75, "clauses": (Clause("red", 0.5),), "action": "put"}
    answer = replace(answer, reading=replace(answer.reading, destination=destination, **fields))
    assert format_answer(answer).splitlines()[1:5] == [
        f"  found, confidence 0.75; read as: {answer.text}",
        "  clauses: red 0.50",
        "  action: put",
        "  destination: bed at 1.00, 2.00, 3.00 m",
    ]
    assert "to bed" in [annotation.label for annotation in select_annotations(answer)]


def test_glb_is_y_up_and_stores_transform_to_world(tmp_path):
    write_output_files(
        tmp_path, "room", make_reference_scene(), [make_reference_answer(INJECTION_TEXT)]
    )
    gltf_scene = trimesh.load(tmp_path / "scene.glb")
    assert set(gltf_scene.geometry) == {"room", "01-1-target", "01-2-anchor"}
    assert gltf_scene.metadata["sentences"] == [INJECTION_TEXT]
    target, chair = gltf_scene.geometry["01-1-target"], render_test_room()[1][0]
    np.testing.assert_allclose(
        target.bounds[:, 1], [-EDGE_THICKNESS_M / 2, 0.8 + EDGE_THICKNESS_M / 2], atol=1e-4
    )
    T_world_gltf = np.array(gltf_scene.metadata["T_world_gltf"])
    vertices_world = transform_points(T_world_gltf, target.vertices)
    assert chair.compute_point_distances(vertices_world).max() < EDGE_THICKNESS_M
    cloud = gltf_scene.geometry["room"]
    red_points = cloud.vertices[match_dominant_channel(cloud.colors[:, :3], 0)]
    distances_m = chair.compute_point_distances(transform_points(T_world_gltf, red_points))
    assert np.quantile(distances_m, 0.95) < 0.03


def test_ply_contains_target_surface_in_world_frame(tmp_path):
    empty_answer = Answer("a unicorn", Boxes.concatenate([]), np.empty(0))
    answers = [*(make_reference_answer(matches=count) for count in (1, 2, 0)), empty_answer]
    write_output_files(tmp_path, "room", make_reference_scene(), answers, ply=True)
    records = json.loads((tmp_path / "answers.json").read_bytes())["answers"]
    chair_cloud, combined_cloud = (
        trimesh.load(tmp_path / record["points"]) for record in records[:2]
    )
    assert render_test_room()[1][0].compute_point_distances(chair_cloud.vertices).max() < 1e-4
    assert (
        len(chair_cloud.vertices) > 1000
        and match_dominant_channel(chair_cloud.colors[:, :3], 0).mean() > 0.95
    )
    assert match_dominant_channel(combined_cloud.colors[:, :3], 2).sum() > 1000
    assert [record["points"] for record in records[2:]] == [None, None]


def test_later_run_adds_to_earlier_results_and_repeated_run_changes_nothing(tmp_path):
    scene, first_answers = make_reference_scene(), [make_reference_answer("first")]
    write_output_files(tmp_path, "room", scene, first_answers, ply=True)
    first_files = read_files(tmp_path)
    write_output_files(tmp_path, "hall", scene, [replace(make_reference_answer("b"), frames=())])
    files = read_files(tmp_path)
    assert files.keys() - first_files.keys() == {"02-b.png", "scene-2.html", "scene-2.glb"}
    assert [name for name in first_files if files[name] != first_files[name]] == ["answers.json"]
    records = json.loads(files["answers.json"])["answers"]
    assert records[0] == json.loads(first_files["answers.json"])["answers"][0]
    assert [record["capture"] for record in records] == ["room", "hall"]
    write_output_files(tmp_path, "room", scene, first_answers)
    assert read_files(tmp_path) == files


def test_foreign_and_edited_files_are_kept(tmp_path):
    scene, answers = make_reference_scene(), [replace(make_reference_answer("a"), frames=())]
    user_files = dict.fromkeys(("01-a.png", "scene.glb"), b"user data")
    for name, content in user_files.items():
        (tmp_path / name).write_bytes(content)
    write_output_files(tmp_path, "room", scene, answers)
    (tmp_path / "02-a.png").write_bytes(b"edited")
    write_output_files(tmp_path, "room", scene, answers)
    files = read_files(tmp_path)
    assert files.items() >= (user_files | {"02-a.png": b"edited"}).items()
    assert json.loads(files["answers.json"])["answers"][-1]["picture"] == "03-a.png"


@pytest.mark.parametrize(
    "content", ["[]", "{}", "", '{"format": "egoground-answers", "version": 1}']
)
def test_foreign_answers_file_is_rejected(content, tmp_path):
    (tmp_path / "answers.json").write_text(content)
    with pytest.raises(InputError, match=r"answers\.json"), acquire_answers_directory(tmp_path):
        pass
    assert (tmp_path / "answers.json").read_text() == content
