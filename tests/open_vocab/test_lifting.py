"""Lifting on a rendered room, with oracle 2D detections."""

from types import SimpleNamespace

import numpy as np
import pytest

from egoground.geometry.box_iou import compute_iou
from egoground.grounders.open_vocab.detected_objects import DetectedObjects
from egoground.grounders.open_vocab.observations import SceneGeometry
from egoground.language.object_classes import CLASS_NAMES, STRUCTURE_NAMES
from egoground.networks.backbones.owlvit.detector import ImageDetections
from egoground.synth import shapes
from egoground.synth.camera import Camera, look_at
from egoground.synth.render import Renderer
from egoground.synth.room import Light, Room, place, shell

NOUNS = CLASS_NAMES + STRUCTURE_NAMES
CLASS_EMBEDDINGS = np.c_[np.eye(len(NOUNS)), np.ones(len(NOUNS))].astype(np.float32)
FAKE_EMBEDDER = SimpleNamespace(
    class_embeddings=CLASS_EMBEDDINGS,
    embed_nouns=lambda nouns: CLASS_EMBEDDINGS[[NOUNS.index(noun) for noun in nouns]],
)


def make_oracle_detections(instance_map, labels):
    xyxy = np.tile([0, 0, 0.01, 0.01], (len(labels), 1))
    embedding = np.zeros((len(labels), len(NOUNS) + 1), np.float32)
    embedding[:, 0], embedding[:, -1] = 0.01, -9
    for index, label in enumerate(labels):
        rows, columns = np.nonzero(instance_map == index)
        if len(rows) > 20:
            corners = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
            xyxy[index] = corners / np.tile(instance_map.shape[::-1], 2)
            embedding[index, NOUNS.index(label)] = 9
    return ImageDetections(xyxy, embedding)


@pytest.fixture(scope="module")
def detected_scene():
    """Return the detected objects, the ground-truth boxes and their labels."""
    items = [
        place("table", shapes.table(), (2.5, 2, 0), yaw_deg=30),
        place("box", shapes.build_block((0.3, 0.25, 0.2), (200, 60, 50)), (2.5, 2, 0.74)),
        place("chair", shapes.chair(), (0.8, 1.2, 0)),
        place("chair", shapes.chair(), (0.8, 1.75, 0)),
        place("picture", shapes.build_block((0.9, 0.03, 0.6), (30, 110, 60)), (1.2, 3.985, 1.1)),
        place("sofa", shapes.build_block((0.8, 3.2, 0.8), (90, 60, 120)), (4.6, 2, 0)),
        place("rug", shapes.build_block((1.4, 0.9, 0.012), (20, 30, 120)), (2.2, 0.6, 0)),
    ]
    room = Room(items, shell((5, 4, 2.5)), [Light((2.5, 2, 2.3), (1, 1, 0), (2, 2, 2))])
    renderer = Renderer(room, Camera(color_size=(160, 120), depth_size=(160, 120)))
    eye_target_pairs = [
        ((0.4, 3.3), (2.5, 2, 0.4)), ((3.8, 0.3), (2.5, 2, 0.4)), ((3.6, 3.7), (2.5, 2, 0.4)),
        ((2.4, 0.3), (0.8, 1.5, 0.4)), ((2, 3.2), (0.8, 1.5, 0.4)), ((2.6, 1.4), (0.8, 1.5, 0.4)),
        ((1, 2.2), (1.2, 4, 1.2)), ((2.6, 2.6), (1.2, 4, 1.2)), ((0.3, 0.3), (2.2, 0.7, 0)),
        ((3.9, 1.4), (2.2, 0.6, 0)),
        # Each of these views contains only part of the sofa.
        ((3.1, 0.8), (4.6, 1, 0.4)), ((3.2, 1.6), (4.6, 1.7, 0.4)), ((3.2, 2.4), (4.6, 2.4, 0.4)),
        ((3.1, 3.2), (4.6, 3, 0.4)),
    ]  # fmt: skip
    poses = [look_at((*eye, 1.5), target) for eye, target in eye_target_pairs]
    labels = [item.label for item in items]
    detections = [make_oracle_detections(renderer.item_map(pose), labels) for pose in poses]
    return (
        DetectedObjects.from_detections(
            SceneGeometry.from_views(list(renderer.views(poses))), detections, FAKE_EMBEDDER
        ),
        room.boxes,
        labels,
    )


def find_instances(objects, noun):
    return objects.room.boxes[objects.score_noun(noun, FAKE_EMBEDDER) > 0.5]


@pytest.mark.parametrize(
    ("noun", "min_iou"),
    [("table", 0.6), ("box", 0.55), ("chair", 0.6), ("picture", 0.4), ("sofa", 0.7)],
)
def test_lifting_yields_one_accurate_box_per_instance(detected_scene, noun, min_iou):
    objects, gt_boxes, labels = detected_scene
    predictions, expected = find_instances(objects, noun), gt_boxes[np.equal(labels, noun)]
    assert len(predictions) == len(expected)
    assert compute_iou(expected, predictions).max(axis=1).min() > min_iou


def test_lifting_separates_rug_from_floor(detected_scene):
    objects, gt_boxes, _ = detected_scene
    rug = find_instances(objects, "rug")
    assert rug.size[0, 2] < 0.05
    rug.size[0, 2], rug.center[0, 2] = gt_boxes.size[-1, 2], gt_boxes.center[-1, 2]
    assert compute_iou(rug, gt_boxes[-1]).item() > 0.6


def test_room_structure_is_extracted_without_detections(detected_scene):
    objects = detected_scene[0]
    assert find_instances(objects, "floor").size[0, 2] < 0.05
    walls = find_instances(objects, "wall")
    assert len(walls) >= 3
    assert np.minimum(walls.center[:, :2], [5, 4] - walls.center[:, :2]).min(axis=1).max() < 0.1


def test_absent_class_has_no_instances(detected_scene):
    assert len(find_instances(detected_scene[0], "toilet")) == 0
