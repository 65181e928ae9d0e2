"""A tiny rendered dataset whose sentences are geometrically true.

    dataset = open_dataset(write_tiny_dataset(tmp_path), "train")

Each room has a table, a cabinet, two chairs, two bins and a floor. Object ids differ from their
indices, and the raw world frame differs from the aligned frame.
"""

from itertools import permutations

import numpy as np

from egoground.benchmark.layout import sentences_name
from egoground.benchmark.writing import sentence_record, write_infos, write_scan, write_sentences
from egoground.geometry.boxes import Boxes
from egoground.geometry.rotations import yaw_to_matrix
from egoground.geometry.transforms import make_transform
from egoground.language.spatial.relations import compute_distance_m
from egoground.language.spatial.room import AABB
from egoground.synth import shapes
from egoground.synth.camera import Camera, look_at
from egoground.synth.render import Renderer, RenderQuality
from egoground.synth.room import Light, Room, place, shell

CATEGORIES = ("bin", "cabinet", "chair", "floor", "table")
LABELS = ("table", "cabinet", "chair", "chair", "bin", "bin", "floor")
IDS = (4, 3, 1, 0, 9, 2, 7)
CAMERA = Camera(color_size=(96, 72), depth_size=(80, 60), fov_deg=80)

_ROOM_SIZE_M = 4.0
_DISTANCE_MARGIN_M = 0.15


def make_tiny_room(seed):
    rng = np.random.default_rng(seed)
    meshes = [
        shapes.table((0.8, 0.6, 0.7)),
        shapes.build_block((0.6, 0.4, 1.1), (230, 200, 60)),
        *[shapes.chair()] * 2,
        *[shapes.build_cylinder(0.4, 0.5, (200, 30, 30))] * 2,
    ]
    cells = rng.permutation([(x, y) for x in (1, 2, 3) for y in (1, 2, 3)])
    items = [
        place(label, mesh, (*cell + rng.uniform(-0.1, 0.1, 2), 0), rng.uniform(-20, 20))
        for label, mesh, cell in zip(LABELS, meshes, cells, strict=False)
    ]
    light = Light((2, 2, 2.3), (0.5, 0.5, 0), (1, 1, 1))
    return Room(items, shell((_ROOM_SIZE_M, _ROOM_SIZE_M, 2.5)), [light])


def render_tiny_scan(seed, frame_count=4, camera=CAMERA):
    """Return the views and boxes in the raw world frame, and the aligning `T_room_world`."""
    room, center_m = make_tiny_room(seed), _ROOM_SIZE_M / 2
    azimuths = np.pi / 4 + np.linspace(0, 2 * np.pi, frame_count, endpoint=False)
    camera_positions = [
        (center_m + 1.9 * np.cos(azimuth), center_m + 1.9 * np.sin(azimuth), 2.0)
        for azimuth in azimuths
    ]
    poses = [look_at(position, (center_m, center_m, 0.2)) for position in camera_positions]
    views = Renderer(room, camera, RenderQuality(denoise_passes=1)).views(poses, seed)
    floor = Boxes.from_nine([center_m, center_m, -0.02, _ROOM_SIZE_M, _ROOM_SIZE_M, 0.04, 0, 0, 0])
    T_world_synth = make_transform(yaw_to_matrix(np.array(0.7)), np.array([3.0, -1.0, 0.5]))
    T_room_synth = make_transform(np.eye(3), np.array([-center_m, -center_m, 0]))
    return (
        [view.transform(T_world_synth) for view in views],
        Boxes.concatenate([room.boxes, floor]).transform(T_world_synth),
        T_room_synth @ np.linalg.inv(T_world_synth),
    )


def make_sentence_records(name, boxes_room):
    aabbs = AABB.from_boxes(boxes_room)
    records = [
        sentence_record(name, f"find the {LABELS[index]}", IDS[index], LABELS[index])
        for index in (0, 1)
    ]
    for same_class_indices in ((2, 3), (4, 5)):
        for anchor in (0, 1):
            for target, distractor in permutations(same_class_indices):
                target_distance_m, distractor_distance_m = compute_distance_m(
                    aabbs[[target, distractor]], aabbs[anchor]
                )
                if abs(target_distance_m - distractor_distance_m) > _DISTANCE_MARGIN_M:
                    relation = (
                        "closer to"
                        if target_distance_m < distractor_distance_m
                        else "farthest from"
                    )
                    text = f"select the {LABELS[target]} that is {relation} the {LABELS[anchor]}"
                    target_fields = IDS[target], LABELS[target], [IDS[distractor]]
                    anchor_fields = [LABELS[anchor]], [IDS[anchor]]
                    records.append(sentence_record(name, text, *target_fields, *anchor_fields))
    return [*records, sentence_record(name, "all the chairs", IDS[2:4], LABELS[2:4])]


def write_tiny_dataset(root, train=2, val=2, test=1, frame_count=4, camera=CAMERA):
    """Write `train`, `val` and `test` rooms. The mini files have every second sentence."""
    seed = 0
    for split, room_count in {"train": train, "val": val, "test": test}.items():
        entries, records = [], []
        for _ in range(room_count):
            name = f"rendered/room{seed}"
            views, boxes, T_room_world = render_tiny_scan(seed, frame_count, camera)
            annotations = () if split == "test" else (boxes, LABELS, IDS)
            entries.append(write_scan(root, name, views, *annotations, T_room_world=T_room_world))
            records += make_sentence_records(name, boxes.transform(T_room_world))
            seed += 1
        if split == "test":
            records = [{key: record[key] for key in ("scan_id", "text")} for record in records]
        if entries:
            write_infos(root, split, entries, CATEGORIES)
            write_sentences(root / sentences_name(split), records)
            write_sentences(root / sentences_name(split, "mini"), records[::2])
    return root
