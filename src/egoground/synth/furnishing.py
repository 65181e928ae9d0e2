"""Sampling of a furnished room: type, size, objects, surface materials and lights."""

import tomllib
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from itertools import compress
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.random import Generator

from egoground.synth.catalogue import ModelCatalog, Split
from egoground.synth.collision import UprightBox, UprightBoxSet
from egoground.synth.interior import sample_lighting, sample_structure
from egoground.synth.layout import RoomLayout
from egoground.synth.materials import sample_choice
from egoground.synth.mesh import Mesh
from egoground.synth.pose_sampling import sample_pose_by_wall
from egoground.synth.room import Room

MIN_OBJECT_COUNT, MAX_OBJECT_COUNT = 15, 45
_REUSE_PROBABILITIES = {
    "chair": 0.85, "office chair": 0.7, "armchair": 0.75, "window": 0.8, "door": 0.7,
}  # fmt: skip
"""Probability that an object reuses the mesh of the previous object of its class, by label."""
_DEFAULT_REUSE_PROBABILITY = 0.45


@dataclass(frozen=True, eq=False)
class FurnishedRoom:
    """A sampled room in the room frame: origin at the floor center, z up, walls along x and y."""

    room_type: str
    room: Room
    size: Float[np.ndarray, "3"]
    front_directions: Float[np.ndarray, "items 2"]
    """Horizontal unit vector that each item faces, or NaN if it has no front or is tilted."""
    obstacles: UprightBoxSet


@cache
def load_room_types() -> dict[str, dict[str, Any]]:
    return tomllib.loads((files("egoground.synth") / "rooms.toml").read_text("utf-8"))


def sample_room(catalog: ModelCatalog, split: Split, rng: Generator) -> FurnishedRoom:
    """Sample a room of a type in rooms.toml, furnished with the `split` models of `catalog`."""
    room_types = load_room_types()
    room_type = _sample_weighted(rng, {name: entry["weight"] for name, entry in room_types.items()})
    room_config = room_types[room_type]
    min_length_m, max_length_m = room_config["wall_length_range_m"]
    size = np.append(rng.uniform(min_length_m, max_length_m, 2), rng.uniform(2.35, 3.0))
    layout = RoomLayout(UprightBox(np.zeros(3), size, 0), rng)
    partitions = _sample_partitions(rng, layout.room_box)
    for partition in partitions:
        layout.partition_boxes.add_box(partition)
    _ObjectSampler(catalog, split, layout, room_config).populate_layout()

    items = [placed_object.item for placed_object in layout.objects]
    front_directions = np.full((len(items), 2), np.nan)
    window_boxes = []
    for index, placed_object in enumerate(layout.objects):
        if placed_object.object_class.has_front and placed_object.item.T_world_item[2, 2] > 0.8:
            front_directions[index] = -placed_object.box.R_room_box[:2, 1]
        if placed_object.object_class.label == "window":
            window_boxes.append(placed_object.box)
    floor_type = sample_choice(rng, room_config["floor_types"])
    structure = sample_structure(rng, size, partitions, floor_type, room_type == "bathroom")
    room = Room(items, structure, *sample_lighting(rng, size, window_boxes))
    box_params = np.vstack([layout.object_boxes.box_params, layout.partition_boxes.box_params])
    return FurnishedRoom(room_type, room, size, front_directions, UprightBoxSet(box_params))


def _sample_weighted(rng: Generator, weights: dict[str, float]) -> str:
    values = np.array(list(weights.values()))
    return list(weights)[rng.choice(len(values), p=values / values.sum())]


def _sample_partitions(rng: Generator, room_box: UprightBox) -> list[UprightBox]:
    """Sample an optional pillar, closet block and interior wall: few real rooms are cuboids."""
    min_length_m, height = room_box.size[:2].min(), room_box.size[2]
    sizes = [
        (rng.uniform(0.25, 0.6), rng.uniform(0.12, 0.45), height),
        (rng.uniform(0.2, 0.35) * min_length_m, rng.uniform(0.12, 0.25) * min_length_m, height),
        (0.12, rng.uniform(0.15, 0.28) * min_length_m, height),
    ]
    probabilities = np.array([0.35, 0.3, 0.25]) * (min_length_m > 2.8)
    selected_sizes = compress(sizes, rng.random(3) < probabilities)
    return [sample_pose_by_wall(rng, room_box, np.array(size), gap_m=0) for size in selected_sizes]


@dataclass(eq=False)
class _ObjectSampler:
    catalog: ModelCatalog
    split: Split
    layout: RoomLayout
    room_config: dict[str, Any]
    previous_meshes: dict[str, tuple[int, Mesh]] = field(default_factory=dict)
    """Seed and mesh of the most recent object of each class."""
    deferred_specs: list[tuple[str, str, int]] = field(default_factory=list)
    """(object spec, placement, parent index) of small companions. They are added after the
    furniture, so that they do not exhaust `MAX_OBJECT_COUNT` first."""

    def populate_layout(self) -> None:
        """Add the room type's `object_specs`, then clutter up to an area-dependent count."""
        rng, objects = self.layout.rng, self.layout.objects
        area_m2 = self.layout.room_box.size[:2].prod()
        count_scale = np.sqrt(area_m2) / np.mean(self.room_config["wall_length_range_m"])
        for object_spec in self.room_config["object_specs"]:
            self._add_objects(object_spec, count_scale=count_scale)
        self._add_deferred_objects()
        target_count = max(rng.normal(17 + 0.6 * area_m2, 4), len(objects) + 4, MIN_OBJECT_COUNT)
        clutter_names = (" ".join(name.split()) for name in self.room_config["clutter"].split(","))
        clutter_weights = {name: 1 / (4 + rank) for rank, name in enumerate(clutter_names)}
        custom_class_names = [
            name
            for name, object_class in self.catalog.classes.items()
            if object_class.placement == "auto"
        ]
        for _ in range(3 * MAX_OBJECT_COUNT):
            if len(objects) < min(target_count, MAX_OBJECT_COUNT):
                if custom_class_names and rng.random() < 0.4:
                    class_name = sample_choice(rng, custom_class_names)
                else:
                    class_name = _sample_weighted(rng, clutter_weights)
                self._add_objects(f"{class_name} {rng.choice([1, 1, 1, 2, 2, 3])}")
                self._add_deferred_objects()

    def _add_objects(
        self,
        object_spec: str,
        placement: str = "",
        parent_index: int | None = None,
        count_scale: float = 1,
    ) -> None:
        """Add the objects of a spec such as "chair|stool 2-4". `count_scale` scales a range."""
        rng = self.layout.rng
        class_spec, _, count_spec = object_spec.rpartition(" ")
        min_count, _, max_count = count_spec.partition("-")
        if max_count:
            count = int(rng.uniform(int(min_count), int(max_count) + 1) * count_scale)
            count = max(count, min(int(min_count), 1))
        else:
            count = int(float(min_count) + rng.random())
        if class_spec == "seat" and parent_index is not None:
            class_spec = self.room_config.get("seat_classes", "chair")
            count = round(count * max(self.layout.objects[parent_index].box.size[0] / 1.2, 1))
        candidates = [
            name for name in class_spec.split("|") if self.catalog.has_model(name, self.split)
        ]
        class_name = sample_choice(rng, candidates) if candidates else ""
        for index in range(count if class_name else 0):
            prefer_reuse = placement == "around" and index > 0
            self._add_object(class_name, placement, parent_index, prefer_reuse)

    def _add_deferred_objects(self) -> None:
        while self.deferred_specs:
            index = self.layout.rng.integers(len(self.deferred_specs))
            self._add_objects(*self.deferred_specs.pop(index))

    def _add_object(
        self, class_name: str, placement: str, parent_index: int | None, prefer_reuse: bool
    ) -> None:
        layout, rng, object_class = self.layout, self.layout.rng, self.catalog.classes[class_name]
        if len(layout.objects) >= MAX_OBJECT_COUNT:
            return
        label, placement = object_class.label, placement or object_class.placement
        if label in ("sofa", "armchair", "desk") and placement == "wall" and rng.random() < 0.2:
            placement = "center"
        if label == "table" and placement == "center" and rng.random() < 0.2:
            placement = "wall"
        mesh = self._sample_mesh(class_name, placement, parent_index, prefer_reuse)
        object_index = layout.add_object(object_class, mesh, placement, parent_index)
        if object_index is None and parent_index is None:  # retry: another mesh may be smaller
            self.previous_meshes.pop(class_name, None)
            mesh = self._sample_mesh(class_name, placement, parent_index, prefer_reuse=False)
            object_index = layout.add_object(object_class, mesh, placement)
        if object_index is None:
            return
        for companion in object_class.companions:
            companion_placement, _, object_spec = companion.partition(": ")
            if companion_placement in ("on", "on_front", "under", "wall_beside"):
                self.deferred_specs.append((object_spec, companion_placement, object_index))
            else:
                self._add_objects(object_spec, companion_placement, object_index)

    def _sample_mesh(
        self, class_name: str, placement: str, parent_index: int | None, prefer_reuse: bool
    ) -> Mesh:
        rng, label = self.layout.rng, self.catalog.classes[class_name].label
        seed = int(rng.integers(2**63))
        reuse_probability = (
            0.94 if prefer_reuse else _REUSE_PROBABILITIES.get(label, _DEFAULT_REUSE_PROBABILITY)
        )
        is_kitchen_unit = label in ("kitchen cabinet", "counter")
        if (
            class_name in self.previous_meshes
            and rng.random() < reuse_probability
            and not is_kitchen_unit
        ):
            return self.previous_meshes[class_name][1]
        if is_kitchen_unit and label in self.previous_meshes:  # one seed gives matching units
            seed = self.previous_meshes[label][0]
        mesh = self.catalog.sample_mesh(class_name, self.split, np.random.default_rng(seed))
        self.previous_meshes[class_name] = seed, mesh
        if is_kitchen_unit and placement in ("stacked", "wall_above") and parent_index is not None:
            return mesh.resize((self.layout.objects[parent_index].box.size[0], *mesh.size[1:]))
        if class_name == "kitchen cabinet":
            return mesh.resize((mesh.size[0] * rng.uniform(0.7, 1.3), 0.62, mesh.size[2]))
        return mesh
