"""The Python examples, names and flags in the docs of release 0.1.0 keep working."""

import json
import os
import pkgutil
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import egoground
from egoground.cli import main
from egoground.networks.checkpoints import load_network
from egoground.networks.presets import PRESETS

RELEASE = Path(__file__).with_name("v0_1_0")
DEMO_ROOM = Path(egoground.__file__).with_name("demo_room")
DOCUMENTED_NAMES = """
    Answer InputError box_iou load open_scan scan_from_arrays
    benchmark.dataset:Dataset.with_images benchmark.dataset:Dataset.sentences_of
    ensemble.grounder:EnsembleGrounder networks.config:NetworkConfig
    networks.inputs:SceneInput.moved networks.inputs:SceneInput.feature_maps
    networks.backbones.text:Words networks.backbones.owlvit.detector:Detector.detect
    ops.voxels:voxelize ops.voxels:Voxels ops.voxels:SparseTensor ops.convolution: ops.layers:
    ops.points: synth.catalogue:used_members synth.demo_room: synth.render:Renderer.item_map
    training.recipe:RECIPES training.run:train
""".split()


def run_example(name, **variables):
    """Execute a verbatim example with the `variables` that its text assumes; return its globals."""
    path = RELEASE / "documented_examples" / f"{name}.txt"
    namespace = {"egoground": egoground, **variables}
    exec(compile(path.read_text(encoding="utf-8"), path, "exec"), namespace)
    return namespace


@pytest.fixture
def kitchen_views(release_directory):
    """Writes the capture `kitchen/`, which is the demo room, and returns its views."""
    shutil.copytree(DEMO_ROOM, "kitchen")
    return [frame.decode() for frame in egoground.open_scan("kitchen").frames]


@pytest.mark.parametrize("name", DOCUMENTED_NAMES)
def test_documented_name_resolves(name):
    pkgutil.resolve_name(f"egoground.{name}")  # raises ImportError or AttributeError


@pytest.mark.parametrize("command", json.loads((RELEASE / "flags.json").read_bytes()))
def test_command_keeps_its_flags(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    flags = set(re.findall(r"--[a-z][\w.-]*\w", capsys.readouterr().out))
    assert set(json.loads((RELEASE / "flags.json").read_bytes())[command]) <= flags


def test_readme_and_subprocess_examples_agree(kitchen_views, monkeypatch):
    answer = run_example("readme_0")["answer"]
    assert answer["status"] == "found"
    Path("kitchen").rename("room")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    assert run_example("results_0")["best"]["center"] == pytest.approx(answer["boxes"][0]["center"])


def test_array_and_extend_examples_encode_all_views(kitchen_views, default_grounder):
    def get_arrays(views):
        return {
            "colors": [view.rgb for view in views],
            "depths": [view.depth_m for view in views],
            "camera_poses": [view.T_world_cam for view in views],
            "intrinsics": views[0].K_color,
        }

    first_scan = run_example("captures_0", **get_arrays(kitchen_views[:3]))["scan"]
    later_scan = egoground.scan_from_arrays(**get_arrays(kitchen_views[3:6]))
    scans = {"first_scan": first_scan, "later_scan": later_scan}
    scene = run_example("cache_0", grounder=default_grounder, **scans)["scene"]
    assert len(scene.views_room) > len(first_scan)
    assert scene.T_room_world.shape == (4, 4)


def test_box_iou_example_gives_one_third():
    namespace = run_example("conventions_0")
    iou = egoground.box_iou([namespace["unit_cube"]], [namespace["shifted"]])
    np.testing.assert_allclose(iou, [[1 / 3]])


def test_dataset_reading_and_evaluation_examples(release_directory, capsys):
    shutil.copy("data/embodiedscan_val_vg.json", "data/embodiedscan_val_mini_vg.json")
    shutil.copy("combined.safetensors", "best.safetensors")
    dataset = run_example("datasets_0")["dataset"]
    assert dataset.sentences[3].text in capsys.readouterr().out
    assert not dataset.missing()
    assert "Overall@0.25" in run_example("evaluation_0", dataset=dataset)["figures"]


def test_dataset_writing_example_output_opens(kitchen_views):
    shutil.rmtree("data")
    run_example("datasets_1")
    assert egoground.open_dataset(Path("data"), "train").sentences[0].text == "the mug by the sink"


def test_network_example_computes_gradients_and_saves(kitchen_views, monkeypatch):
    monkeypatch.setitem(PRESETS, "spatio-aware", load_network(Path("combined.safetensors")).config)
    boxes = torch.tensor([[1, 1, 0.4, 0.5, 0.5, 0.8, 0, 0, 0], [2, 1, 0.8, 0.3, 0.3, 1.6, 0, 0, 0]])
    network = run_example("networks_0", views_room=kitchen_views[:4], boxes=boxes)["network"]
    assert any(param.grad is not None and param.grad.any() for param in network.parameters())
    assert load_network(Path("network.safetensors")).config == network.config


def test_rendering_example_output_opens(release_directory):
    run_example("synth_0")
    assert len(egoground.open_scan("room").frames) == 3
    assert egoground.open_scan("room/objects.json").labels[:2] == ("table", "chair")
