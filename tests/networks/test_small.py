"""The shipped `small` weights on the demo room, which is not in their training set."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import egoground
from egoground.cli.demo import DEMO_ROOM_PATH
from egoground.geometry.box_iou import compute_iou
from egoground.geometry.boxes import Boxes
from egoground.networks.inputs import ViewDetections
from egoground.networks.lifted.network import LiftedNetwork
from egoground.networks.presets import PRESETS
from egoground.networks.pretrained import SMALL_CHECKPOINT_PATH
from egoground.rgbd.scan import Scan
from support.tiny_networks import make_room_scene, make_tiny_network

OBJECT_RECORDS = json.loads((DEMO_ROOM_PATH / "objects.json").read_bytes())
GT_BOXES = Boxes(
    *(
        np.array([record[key] for record in OBJECT_RECORDS])
        for key in ("center", "size", "rotation")
    )
)


@pytest.fixture(scope="module")
def grounder():
    return egoground.load("small")


@pytest.fixture(scope="module")
def scene(grounder):
    scan = egoground.open_scan(DEMO_ROOM_PATH)
    return grounder.encode(Scan(scan.name, scan.frames[::2]))


def test_checkpoint_matches_preset_and_size_limit(grounder):
    assert isinstance(grounder.network, LiftedNetwork)
    assert grounder.network.config == PRESETS["small"]
    assert SMALL_CHECKPOINT_PATH.stat().st_size < 15e6


@pytest.mark.parametrize(
    ("text", "target_index"),
    [
        ("the sofa", 0),
        ("the lamp on the side table", 8),
        ("the chair nearest the sofa", 4),
        ("the chair farthest from the sofa", 6),
    ],
)
def test_locate_resolves_spatial_relations(grounder, scene, text, target_index):
    assert compute_iou(grounder.locate(scene, text).boxes[:1], GT_BOXES)[0, target_index] > 0.25


@pytest.mark.parametrize(("point_count", "expected_object_count"), [(1500, 32), (3000, 64)])
def test_object_count_scales_with_point_count(point_count, expected_object_count):
    network = make_tiny_network("small").eval()
    input_config = replace(network.config.input, points=point_count)
    scene = make_room_scene(replace(network.config, input=input_config))
    xyxy = torch.tensor([0.2, 0.2, 0.6, 0.6]).expand(4, 8, 4)
    detections = ViewDetections(xyxy, torch.zeros(4, 8, 513))
    [tokens] = network.encode([replace(scene, detections=detections)]).samples.tokens
    assert len(tokens.positions_m) == expected_object_count
