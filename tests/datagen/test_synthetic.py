import errno
import json
import shutil
import zipfile

import numpy as np
import pytest
import trimesh
from PIL import Image

from egoground import InputError
from egoground.benchmark.dataset import open_dataset
from egoground.cli import main
from egoground.geometry.boxes import Boxes
from egoground.synth.catalogue import ModelCatalog, used_members
from egoground.synth.credits import format_credits

SIZE_FLAGS = ["--views", "4", "--width", "128", "--height", "96", "--sentences", "8"]
SHAPES_FLAGS = [*SIZE_FLAGS, "--shapes", "--workers", "1"]


def run_synth(root, *flags, room_count=2, val_room_count=1, expected_status=0):
    count_flags = ["--rooms", str(room_count), "--val-rooms", str(val_room_count)]
    exit_status = main(["synth", str(root), *count_flags, *flags])
    assert exit_status == expected_status


def read_files(root):
    paths = [path for path in root.rglob("[!.]*") if path.is_file()]
    return {str(path.relative_to(root)): path.read_bytes() for path in paths}


def write_box_meshes(directory, sizes):
    for index, size in enumerate(sizes):
        path = directory / "Robot_Arm" / f"{index}.{('glb', 'obj', 'ply', 'stl')[index % 4]}"
        path.parent.mkdir(parents=True, exist_ok=True)
        trimesh.creation.box(size).export(path)
    return directory


@pytest.fixture(scope="module")
def dataset_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("rendered")
    run_synth(root, *SHAPES_FLAGS)
    return root


@pytest.fixture
def dataset_copy(dataset_root, tmp_path):
    return shutil.copytree(dataset_root, tmp_path / "copy")


def test_both_splits_open_with_the_same_categories(dataset_root):
    train, val = (open_dataset(dataset_root, split).with_images() for split in ("train", "val"))
    assert (len(train.scan_rows), len(val.scan_rows)) == (2, 1)
    assert train.categories == val.categories
    assert (len(train.sentences), train.unresolved_count, val.unresolved_count) == (16, 0, 0)
    assert train.has_spans.all()
    assert Image.open(dataset_root / "contact_sheet.png").size == (4 * 132, 3 * 100)


def test_unprojected_depth_lies_on_every_annotated_box_and_the_floor(dataset_root):
    dataset = open_dataset(dataset_root, "train")
    for scan_index in dataset.scan_rows:
        views = [frame.decode() for frame in dataset.scan(scan_index).frames]
        points_world = np.concatenate([view.compute_points_world() for view in views])
        boxes = Boxes.from_nine(dataset.scans[scan_index].boxes)
        assert (boxes.compute_point_distances(points_world) < 0.03).sum(axis=1).min() >= 3
        assert abs(np.median(points_world[points_world[:, 2] < 0.05, 2])) < 0.015
        assert all(1.08 < view.T_world_cam[2, 3] < 1.72 for view in views)


def test_extending_with_two_workers_writes_identical_files(dataset_root, tmp_path):
    run_synth(tmp_path, *SHAPES_FLAGS, room_count=1, val_room_count=0)
    image_path = tmp_path / "rendered/train000000/00000.jpg"
    mtime_ns = image_path.stat().st_mtime_ns
    run_synth(tmp_path, *SIZE_FLAGS, "--shapes", "--workers", "2")
    assert read_files(tmp_path) == read_files(dataset_root)
    assert image_path.stat().st_mtime_ns == mtime_ns


def test_incomplete_room_is_rendered_again(dataset_root, dataset_copy):
    for filename in ("room.json", "00003.png"):
        (dataset_copy / "rendered/train000001" / filename).unlink()
    (dataset_copy / "embodiedscan_infos_train.pkl").unlink()
    run_synth(dataset_copy, *SHAPES_FLAGS)
    assert read_files(dataset_copy) == read_files(dataset_root)


@pytest.mark.parametrize("count_flags", [[], ["--rooms", "1", "--val-rooms", "0"]])
def test_rerun_never_shrinks_the_dataset(dataset_root, dataset_copy, count_flags):
    exit_status = main(["synth", str(dataset_copy), *SHAPES_FLAGS, *count_flags])
    assert exit_status == 0
    assert read_files(dataset_copy) == read_files(dataset_root)


def test_shrink_flag_removes_rooms_from_the_annotations(dataset_copy):
    run_synth(dataset_copy, *SHAPES_FLAGS, "--shrink", room_count=1, val_room_count=0)
    dataset = open_dataset(dataset_copy, "train")
    assert (len(dataset.scans), dataset.sentence_table.total_count) == (1, 8)
    assert not list(dataset_copy.glob("*_val*"))


def test_full_disk_keeps_the_annotation_files(dataset_root, dataset_copy, monkeypatch, capsys):
    def raise_no_space(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", raise_no_space)
    run_synth(dataset_copy, *SHAPES_FLAGS, expected_status=2)
    assert "Free disk space" in capsys.readouterr().err
    assert read_files(dataset_copy) == read_files(dataset_root)


def test_seed_changes_the_room(dataset_root, tmp_path):
    run_synth(tmp_path, *SHAPES_FLAGS, "--seed", "1", room_count=1, val_room_count=0)
    image_path = "rendered/train000000/00000.jpg"
    assert read_files(tmp_path)[image_path] != read_files(dataset_root)[image_path]


def test_synth_rejects_changed_settings_without_writing(dataset_root, dataset_copy, capsys):
    run_synth(dataset_copy, *SHAPES_FLAGS, "--seed", "3", expected_status=2)
    assert "was generated with --seed 0" in capsys.readouterr().err
    assert read_files(dataset_copy) == read_files(dataset_root)


@pytest.mark.parametrize(
    ("overrides", "expected_message"), [({"version": 99}, "99"), ({"settings": 1}, "corrupt")]
)
def test_synth_rejects_an_invalid_manifest(dataset_copy, capsys, overrides, expected_message):
    manifest_path = dataset_copy / "synth.json"
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()) | overrides))
    run_synth(dataset_copy, *SHAPES_FLAGS, expected_status=2)
    assert expected_message in capsys.readouterr().err


def test_synth_rejects_a_directory_with_unrelated_files(tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("user file")
    run_synth(tmp_path, *SHAPES_FLAGS, expected_status=2)
    assert "new or empty output directory" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (["--views", "0"], "--views is 0"),
        (["--width", "101"], "multiples of 4"),
        (["--shapes", "--furniture", "."], "not both"),
        (["--furniture", "absent"], "apt install sweethome3d-furniture"),
    ],
)
def test_synth_rejects_invalid_flags_before_writing(tmp_path, capsys, flags, expected_message):
    run_synth(tmp_path / "out", *flags, expected_status=2)
    assert expected_message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_user_meshes_are_converted_to_z_up_and_a_fifth_are_held_out(tmp_path):
    heights_m = np.linspace(0.2, 1.1, 10)
    write_box_meshes(tmp_path, [(0.3, height_m, 0.2) for height_m in heights_m])
    catalog = ModelCatalog.from_directory(tmp_path)
    train_models, val_models = (catalog.models[split]["robot arm"] for split in ("train", "val"))
    assert (len(train_models), len(val_models), len({*train_models, *val_models})) == (8, 2, 10)
    sizes_m = [model.load_mesh().size.tolist() for model in train_models + val_models]
    sizes_m.sort(key=lambda size_m: size_m[2])
    np.testing.assert_allclose(sizes_m, [(0.3, 0.2, height_m) for height_m in heights_m], atol=1e-5)


def test_splits_sample_disjoint_models(tmp_path):
    write_box_meshes(tmp_path, [(0.3, 0.2, 0.3), (0.3, 1.0, 0.3)])
    catalog, rng = ModelCatalog.from_directory(tmp_path), np.random.default_rng(0)
    train_is_tall, val_is_tall = (
        {catalog.sample_mesh("robot arm", split, rng).size[2] > 0.5 for _ in range(10)}
        for split in ("train", "val")
    )
    assert len(train_is_tall) == len(val_is_tall) == 1
    assert train_is_tall != val_is_tall


def test_user_classes_appear_in_rooms_and_credits(tmp_path):
    mesh_directory = write_box_meshes(tmp_path / "meshes", [(0.3, 0.4, 0.2)])
    flags = *SIZE_FLAGS, "--views", "8", "--furniture", str(mesh_directory), "--workers", "1"
    run_synth(tmp_path / "out", *flags, val_room_count=0)
    dataset = open_dataset(tmp_path / "out", "train")
    labels = {label for scan_info in dataset.scans for label in scan_info.labels}
    assert "robot arm" in {dataset.categories.names[label] for label in labels}
    assert "Robot_Arm/0.glb" in (tmp_path / "out/CREDITS.md").read_text()


def test_mesh_in_millimeters_is_rejected(tmp_path):
    (model,) = ModelCatalog.from_directory(write_box_meshes(tmp_path, [(300, 400, 200)])).sources
    with pytest.raises(InputError, match="Scale it to meters"):
        model.load_mesh()


@pytest.mark.parametrize("filename", ["a.glb", "a.gltf", "a.obj", "a.ply", "a.stl"])
def test_corrupt_mesh_error_names_the_file(tmp_path, filename):
    (tmp_path / "box").mkdir()
    (tmp_path / "box" / filename).write_bytes(b"not a mesh")
    with pytest.raises(InputError, match=f"{filename} cannot be read"):
        ModelCatalog.from_directory(tmp_path).sources[0].load_mesh()


def test_library_credits_use_per_model_licenses_and_list_only_used_files(tmp_path):
    entries = [
        f"name#{n}={name}\nmodel#{n}=/m/{name}/{name}.obj\ncreator#{n}=Ada\n"
        f"width#{n}=50\ndepth#{n}=50\nheight#{n}=90\n"
        for n, name in enumerate(["oakChair", "spaceship"], 1)
    ]
    library_path = tmp_path / "BlendSwap-CC-0.sh3f"
    with zipfile.ZipFile(library_path, "w") as archive:
        archive.writestr("PluginFurnitureCatalog.properties", "license=CC0\n" + "".join(entries))
        archive.writestr("m/oakChair/oakChair.obj", trimesh.creation.box().export(file_type="obj"))
        archive.writestr("m/oakChair/LICENSE.html", "<b>Creative Commons\nAttribution 3.0</b>")
    assert used_members(tmp_path) == {
        library_path: [
            "PluginFurnitureCatalog.properties",
            "m/oakChair/LICENSE.html",
            "m/oakChair/oakChair.obj",
        ]
    }
    expected_line = (
        "| chair | BlendSwap-CC-0/oakChair | Ada | Creative Commons Attribution 3.0 | train |"
    )
    assert expected_line in format_credits(ModelCatalog.from_directory(tmp_path))
