from itertools import permutations

import numpy as np
import pytest

from egoground.geometry.box_iou import compute_iou
from egoground.geometry.boxes import Boxes
from egoground.synth import shapes
from egoground.synth.catalogue import ModelCatalog, load_object_classes
from egoground.synth.collision import (
    UprightBox,
    UprightBoxSet,
    compute_support_heights,
    intersects_mesh,
)
from egoground.synth.furnishing import load_room_types, sample_room
from egoground.synth.mesh import Mesh
from egoground.synth.procedural import BUILDERS
from egoground.synth.room import Room, place
from egoground.synth.tracer import RayTracer

GRAY = (128, 128, 128)


@pytest.fixture(scope="module")
def rooms():
    catalog = ModelCatalog.from_directory(None)
    return [sample_room(catalog, "train", np.random.default_rng(seed)) for seed in range(10)]


def find_intersecting_pairs(room):
    """Yield the labels of item pairs where an edge of one penetrates the other, beyond contact."""
    meshes = [item.mesh.transform(item.T_world_item) for item in room.items]
    for a, b in permutations(range(len(meshes)), 2):
        (min_a, max_a), (min_b, max_b) = meshes[a].bounds, meshes[b].bounds
        if (np.minimum(max_a, max_b) - np.maximum(min_a, min_b)).min() < 0.002 or a < b:
            continue
        triangles = meshes[a].translate((0, 0, 0.0005)).triangles
        edges = np.roll(triangles, 1, axis=1) - triangles
        hits = RayTracer(Room([], meshes[b])).cast_rays(
            triangles.reshape(-1, 3), edges.reshape(-1, 3)
        )
        if ((hits.distances > 0) & (hits.distances < 1)).any():
            yield room.items[a].label, room.items[b].label


def test_configs_define_a_model_for_every_referenced_class():
    classes = load_object_classes()
    assert all(name in BUILDERS or object_class.models for name, object_class in classes.items())
    object_specs = [
        companion.partition(": ")[2]
        for object_class in classes.values()
        for companion in object_class.companions
    ]
    object_specs += [
        object_spec
        for room_config in load_room_types().values()
        for object_spec in room_config["object_specs"]
    ]
    names = {
        name for object_spec in object_specs for name in object_spec.rpartition(" ")[0].split("|")
    }
    for room_config in load_room_types().values():
        names |= {" ".join(name.split()) for name in room_config["clutter"].split(",")}
    assert names - {"seat"} <= classes.keys()


@pytest.mark.parametrize("name", BUILDERS)
def test_procedural_model_has_plausible_metric_size(name):
    size = BUILDERS[name](np.random.default_rng(0)).size
    assert size.min() > 0.005
    assert 0.08 < size.max() < 3


def test_sample_room_gives_varied_rooms_with_repeated_classes(rooms):
    labels_by_room = [
        [item.label for item in furnished_room.room.items] for furnished_room in rooms
    ]
    assert all(15 <= len(labels) <= 45 for labels in labels_by_room)
    assert np.mean([labels.count(label) > 1 for labels in labels_by_room for label in labels]) > 0.5
    assert len({furnished_room.room_type for furnished_room in rooms}) >= 4
    assert any(
        item.T_world_item[2, 2] < 0.9
        for furnished_room in rooms
        for item in furnished_room.room.items
    )


def test_sample_room_keeps_meshes_within_room_bounds(rooms):
    for furnished_room in rooms:
        points = np.concatenate(
            [item.mesh.transform(item.T_world_item).triangles for item in furnished_room.room.items]
        )
        assert (
            np.abs(points - (0, 0, furnished_room.size[2] / 2)) <= furnished_room.size / 2 + 1e-4
        ).all()


def test_sample_room_meshes_intersect_only_soft_supports(rooms):
    soft_labels = {
        object_class.label
        for object_class in load_object_classes().values()
        if object_class.support_type == "soft"
    }
    pairs = [
        pair for furnished_room in rooms for pair in find_intersecting_pairs(furnished_room.room)
    ]
    assert {parent_label for _, parent_label in pairs} <= soft_labels | {
        "rug"
    }  # soft supports allow slight penetration


def test_find_intersecting_pairs_detects_chair_inside_table():
    items = [place("table", shapes.table(), (0, 0, 0)), place("chair", shapes.chair(), (0, 0, 0))]
    assert list(find_intersecting_pairs(Room(items, Mesh(())))) == [("chair", "table")]


def test_sample_room_puts_small_objects_on_a_support_surface(rooms):
    gaps_m = []
    for furnished_room in rooms:
        for index, item in enumerate(furnished_room.room.items):
            if item.label in ("cup", "monitor", "keyboard", "bottle"):
                other_items = (
                    furnished_room.room.items[:index] + furnished_room.room.items[index + 1 :]
                )
                ray_origin = furnished_room.obstacles.box_params[index, None, :3] + (0, 0, 0.001)
                tracer = RayTracer(Room(other_items, furnished_room.room.structure))
                gaps_m.append(tracer.cast_rays(ray_origin, np.array([[0, 0, -1.0]])).distances[0])
    assert len(gaps_m) > 5
    assert 0 < min(gaps_m) <= max(gaps_m) < 0.02


def test_sample_room_orients_wall_mounted_objects_inward(rooms):
    center_offsets_m = [
        front_direction @ -item.box.center[0, :2]
        for furnished_room in rooms
        for item, front_direction in zip(
            furnished_room.room.items, furnished_room.front_directions, strict=True
        )
        if item.label in ("picture", "window", "whiteboard", "mirror")
    ]
    assert len(center_offsets_m) > 10
    assert min(center_offsets_m) > 0.9


def test_compute_overlap_mask_matches_box_iou():
    rng = np.random.default_rng(0)
    box_params = rng.uniform((-1, -1, 0, 0.1, 0.1, 0.1, -4), (1, 1, 1, 1.5, 1.5, 1, 4), (60, 7))
    centers = box_params[:, :3] + box_params[:, 3:6] * (0, 0, 0.5)
    boxes = Boxes.from_nine(np.hstack([centers, box_params[:, 3:], np.zeros((60, 2))]))
    ious = compute_iou(boxes, boxes)
    overlap_mask = np.array(
        [
            UprightBoxSet(box_params).compute_overlap_mask(
                UprightBox(params[:3], params[3:6], params[6])
            )
            for params in box_params
        ]
    )
    assert overlap_mask[ious > 1e-3].all()
    assert not overlap_mask[ious == 0].any()
    assert 0.1 < overlap_mask.mean() < 0.9


def test_intersects_mesh_distinguishes_penetration_from_contact():
    table = shapes.table((1.2, 0.7, 0.74), GRAY)

    def make_box(x, z, height):
        return UprightBox(np.array([x, 0, z]), np.array([0.3, 0.68, height]), 0)

    assert not intersects_mesh(table, make_box(0, 0, 0.6))
    assert not intersects_mesh(table, make_box(0, 0.74, 0.3))
    assert intersects_mesh(table, make_box(0, 0, 0.8))
    assert intersects_mesh(table, make_box(0.5, 0, 0.6))


def test_compute_support_heights_matches_ray_casting():
    mesh = BUILDERS["sofa"](np.random.default_rng(0))
    points = np.random.default_rng(1).uniform((-1, -0.6, 0.2), (1, 0.6, 1.2), (200, 3))
    hits = RayTracer(Room([], mesh)).cast_rays(points, np.tile([0, 0, -1.0], (200, 1)))
    expected = np.where(hits.triangle_indices < 0, -1, points[:, 2] - hits.distances)
    np.testing.assert_allclose(compute_support_heights(mesh.triangles, points), expected, atol=1e-4)
