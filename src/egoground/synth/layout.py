"""Sequential, collision-free placement of objects in a room by rejection sampling."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from jaxtyping import Float
from numpy.random import Generator

from egoground.geometry.rotations import euler_to_matrix
from egoground.geometry.transforms import make_transform
from egoground.synth.catalogue import ObjectClass
from egoground.synth.collision import (
    UprightBox,
    UprightBoxSet,
    compute_support_heights,
    intersects_mesh,
)
from egoground.synth.mesh import Mesh
from egoground.synth.pose_sampling import (
    POSE_SAMPLERS,
    SUPPORTED_POSE_SAMPLERS,
    sample_pose_by_wall,
)
from egoground.synth.room import Item
from egoground.synth.shapes import build_block

_MAX_ATTEMPTS = 25
_CLEARANCE_M = 0.55
"""Depth of the furniture-free region in front of objects against or mounted on a wall."""
_SOFT_PENETRATION_M = 0.04
_FAUCET_HEIGHT_M = 0.11
_MAX_FLAT_HEIGHT_M = 0.02


@dataclass(frozen=True, eq=False)
class PlacedObject:
    object_class: ObjectClass
    item: Item
    box: UprightBox

    @cached_property
    def mesh_room(self) -> Mesh:
        return self.item.mesh.transform(self.item.T_world_item)


@dataclass(eq=False)
class RoomLayout:
    room_box: UprightBox
    rng: Generator
    objects: list[PlacedObject] = field(default_factory=list)
    object_boxes: UprightBoxSet = field(default_factory=UprightBoxSet)
    """The box of each of `objects`, in the same order."""
    clearance_boxes: UprightBoxSet = field(default_factory=UprightBoxSet)
    partition_boxes: UprightBoxSet = field(default_factory=UprightBoxSet)
    """Interior walls and pillars, which are unlabeled."""

    def add_object(
        self, object_class: ObjectClass, mesh: Mesh, placement: str, parent_index: int | None = None
    ) -> int | None:
        """Place `mesh` and return its index in `objects`, or None after `_MAX_ATTEMPTS` failures.

        With a `parent_index` into `objects`, `placement` is relative to that object.
        """
        T_upright_item, size = self._sample_tilt(object_class, mesh)
        for _ in range(_MAX_ATTEMPTS):
            relation, anchor_index = placement, parent_index
            if parent_index is None:
                relation, anchor_index = self._resolve_placement(placement, size)
            box = self._propose_box(object_class, size, relation, anchor_index)
            if box is None or not self._is_collision_free(
                object_class, box, relation, anchor_index
            ):
                continue
            if anchor_index is not None:
                if relation == "inset":
                    self._cut_basin_hole(anchor_index, box)
                elif _intersects_parent(mesh, box, relation, self.objects[anchor_index]):
                    continue
            item = Item(object_class.label, mesh, box.T_room_box @ T_upright_item)
            self.objects.append(PlacedObject(object_class, item, box))
            self.object_boxes.add_box(box)
            if clearance_box := _make_clearance_box(object_class, box, relation):
                self.clearance_boxes.add_box(clearance_box)
            return len(self.objects) - 1
        return None

    def _sample_tilt(
        self, object_class: ObjectClass, mesh: Mesh
    ) -> tuple[Float[np.ndarray, "4 4"], np.ndarray]:
        """Return a random T_upright_item and the size of the tilted mesh's upright bounding box."""
        if self.rng.random() >= object_class.tilt_probability:
            return np.eye(4), mesh.size
        if object_class.placement == "wall_mounted":
            angles = [0, 0, self.rng.normal(0, 0.06)]
        elif object_class.placement == "soft":
            angles = [0, self.rng.uniform(0.4, 1.2) if object_class.label == "pillow" else -0.3, 0]
        else:
            is_leaning = object_class.label in ("backpack", "bag") and self.rng.random() < 0.6
            angles = [0, -self.rng.uniform(0.15, 0.5) if is_leaning else -np.pi / 2, 0]
        R_upright_item = euler_to_matrix(np.array(angles, float))
        min_corner, max_corner = mesh.transform(make_transform(R_upright_item, np.zeros(3))).bounds
        base_center = np.append((min_corner + max_corner)[:2] / 2, min_corner[2])
        return make_transform(R_upright_item, -base_center), max_corner - min_corner

    def _resolve_placement(self, placement: str, size: np.ndarray) -> tuple[str, int | None]:
        """Return the placement for one attempt and, for small objects, a sampled support index."""
        rng = self.rng
        if placement == "auto":
            placement = "top" if size.max() < 0.5 else "wall"
        support_types = {"top": ("top", "shelves"), "soft": ("soft",)}.get(placement, ())
        if placement == "floor_or_top" and rng.random() < 0.35:
            support_types = ("top", "shelves", "soft")
        support_indices = [
            index
            for index, placed_object in enumerate(self.objects)
            if placed_object.object_class.support_type in support_types
        ]
        if support_indices:
            areas = np.array([self.objects[index].box.size[:2].prod() for index in support_indices])
            weights = areas.clip(0, 1.5)
            return "on", int(rng.choice(support_indices, p=weights / weights.sum()))
        return ("floor" if placement in ("top", "soft", "floor_or_top") else placement), None

    def _propose_box(
        self, object_class: ObjectClass, size: np.ndarray, placement: str, parent_index: int | None
    ) -> UprightBox | None:
        rng, room_box = self.rng, self.room_box
        parent_box = room_box if parent_index is None else self.objects[parent_index].box
        if placement in POSE_SAMPLERS:
            return POSE_SAMPLERS[placement](rng, parent_box, size)
        if placement in SUPPORTED_POSE_SAMPLERS and parent_index is not None:
            box = SUPPORTED_POSE_SAMPLERS[placement](rng, parent_box, size)
            return self._lower_onto_support(box, self.objects[parent_index])
        if placement == "inset":
            x = rng.uniform(-0.5, 0.5) * (parent_box.size[0] - size[0] - 0.08)
            z = parent_box.size[2] + _FAUCET_HEIGHT_M + 0.012 - size[2]
            box = parent_box.make_relative_box((x, 0, z), size)
            return box if parent_box.size[0] > size[0] + 0.08 else None
        z = min(rng.uniform(*object_class.base_height_range_m), room_box.size[2] - size[2] - 0.02)
        gap_m = 0.0 if object_class.base_height_range_m[0] == 0 or z > 0.12 else 0.014
        if placement == "wall_mounted":
            return sample_pose_by_wall(rng, room_box, size, gap_m, z)
        # The remaining placements mount the object on the wall behind its parent.
        x = rng.normal(0, 0.06)
        if placement == "wall_beside":
            x = rng.choice([-1, 1]) * ((parent_box.size[0] + size[0]) / 2 + rng.uniform(0.01, 0.2))
        wall_yaw = round(parent_box.yaw / (np.pi / 2)) * np.pi / 2
        wall_frame = UprightBox(room_box.base_center, size, wall_yaw)
        parent_x, parent_y, _ = parent_box.base_center @ wall_frame.R_room_box
        wall_y = abs(room_box.size @ wall_frame.R_room_box[:, 1]) / 2
        if wall_y - parent_y > parent_box.size[1] / 2 + 0.3:
            return None
        return wall_frame.make_relative_box((parent_x + x, wall_y - size[1] / 2 - gap_m, z), size)

    def _lower_onto_support(self, box: UprightBox, parent: PlacedObject) -> UprightBox | None:
        """Lower `box` onto the mesh of `parent`. Return None if there is no level surface below."""
        support_type = parent.object_class.support_type
        points = box.compute_footprint(0.75)
        if support_type == "shelves":
            points[:, 2] = self.rng.uniform(0.1, points[0, 2] + 0.2)
        heights = compute_support_heights(parent.mesh_room.triangles, points)
        is_soft = support_type == "soft"
        min_z = parent.box.base_center[2] + (support_type == "top") * parent.box.size[2] / 2 + 0.01
        if not min_z < heights.min() < 1.9 or np.ptp(heights) > (0.08 if is_soft else 0.015):
            return None
        z = heights.max() - is_soft * min(_SOFT_PENETRATION_M / 2, box.size[2] / 4)
        return replace(box, base_center=np.append(box.base_center[:2], z))

    def _is_collision_free(
        self, object_class: ObjectClass, box: UprightBox, placement: str, parent_index: int | None
    ) -> bool:
        room_size, box_params = self.room_box.size, self.object_boxes.box_params
        is_inside = np.abs(box.compute_footprint()[:, :2]) <= room_size[:2] / 2 + 1e-6
        if not is_inside.all() or not 0 <= box.base_center[2] <= room_size[2] - box.size[2]:
            return False
        clearance_box = _make_clearance_box(object_class, box, placement)
        query_boxes = box, clearance_box or box
        if any(self.partition_boxes.compute_overlap_mask(query).any() for query in query_boxes):
            return False
        is_flat = box_params[:, 2] + box_params[:, 5] < _MAX_FLAT_HEIGHT_M
        collision_mask = self.object_boxes.compute_overlap_mask(box)
        collision_mask &= ~is_flat | (box.size[2] < _MAX_FLAT_HEIGHT_M)
        if parent_index is not None:
            collision_mask[parent_index] = False
            if placement == "inset":  # a basin extends into the cabinet below its counter
                collision_mask &= box_params[:, 2] > 0
        if collision_mask.any():
            return False
        is_obstacle = placement in ("wall", "center", "floor", "beside") and box.size[2] > 0.1
        if is_obstacle and self.clearance_boxes.compute_overlap_mask(box).any():
            return False
        if clearance_box is None:
            return True
        return not (self.object_boxes.compute_overlap_mask(clearance_box) & ~is_flat).any()

    def _cut_basin_hole(self, parent_index: int, basin_box: UprightBox) -> None:
        """Replace the parent's last surface, its countertop, by four strips around `basin_box`."""
        parent = self.objects[parent_index]
        *surfaces, countertop = parent.item.mesh.surfaces
        (min_x, min_y, min_z), (max_x, max_y, max_z) = Mesh((countertop,)).bounds
        hole_center = (basin_box.base_center - parent.box.base_center) @ parent.box.R_room_box
        left, front, _ = hole_center - basin_box.size * 0.43
        right, back, _ = hole_center + basin_box.size * 0.43
        for x0, x1, y0, y1 in (
            (min_x, left, min_y, max_y),
            (right, max_x, min_y, max_y),
            (left, right, min_y, front),
            (left, right, back, max_y),
        ):
            strip_size = x1 - x0, y1 - y0, max_z - min_z
            strip = build_block(strip_size, countertop.texture, tile_size_m=0.6)
            surfaces += strip.translate(((x0 + x1) / 2, (y0 + y1) / 2, min_z)).surfaces
        item = replace(parent.item, mesh=Mesh(tuple(surfaces)))
        self.objects[parent_index] = replace(parent, item=item)


def _make_clearance_box(
    object_class: ObjectClass, box: UprightBox, placement: str
) -> UprightBox | None:
    """Return the region in front of `box` that must stay empty, or None if it needs none.

    For wall-mounted objects other than doors, the region covers only the upper 65% of `box`.
    """
    wall_placements = "wall", "wall_mounted"
    if object_class.placement not in wall_placements or placement not in (
        *wall_placements,
        "beside",
    ):
        return None
    width, depth, height = box.size
    is_mounted = object_class.placement == "wall_mounted" and object_class.label != "door"
    z = height * 0.35 if is_mounted else 0
    offset = 0, -(depth + _CLEARANCE_M) / 2, z
    return box.make_relative_box(offset, (width * 0.8, _CLEARANCE_M, height - z))


def _intersects_parent(mesh: Mesh, box: UprightBox, placement: str, parent: PlacedObject) -> bool:
    width, depth, height = box.size
    if placement in ("facing", "around"):  # a seat may extend under a table; its backrest may not
        front_triangles = mesh.triangles[(mesh.triangles[..., 1] < 0).any(axis=1)]
        proxy_boxes = [
            box.make_relative_box((0, 0, 0), (width, depth, front_triangles[..., 2].max())),
            box.make_relative_box((0, depth / 4, 0), (width, depth / 2, height)),
        ]
    elif parent.object_class.support_type == "soft" and placement in SUPPORTED_POSE_SAMPLERS:
        proxy_size = box.size * (0.85, 0.85, 0.8)
        proxy_boxes = [box.make_relative_box((0, 0, _SOFT_PENETRATION_M), proxy_size)]
    else:
        proxy_boxes = [box]
    return any(intersects_mesh(parent.mesh_room, proxy_box) for proxy_box in proxy_boxes)
