"""Scene description for the renderer: labeled items, room structure and lights, with z up."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from egoground.geometry.boxes import Boxes
from egoground.geometry.rotations import yaw_to_matrix
from egoground.geometry.transforms import make_transform
from egoground.synth.mesh import Material, Mesh
from egoground.synth.shapes import Size, build_block

Vector = tuple[float, float, float]


@dataclass(frozen=True, eq=False)
class Item:
    """A labeled object instance that a description can refer to."""

    label: str
    mesh: Mesh
    T_world_item: Float[np.ndarray, "4 4"]

    @property
    def box(self) -> Boxes:
        """The tight bounding box along the item's local axes, in the world frame."""
        min_corner, max_corner = self.mesh.bounds[:, None]
        return Boxes(
            (min_corner + max_corner) / 2, max_corner - min_corner, np.eye(3)[None]
        ).transform(self.T_world_item)


@dataclass(frozen=True)
class Light:
    center: Vector
    size: Vector
    """Extent of the axis-aligned emitting volume. A larger size gives softer shadows."""
    rgb_at_1m: Vector
    """Linear RGB of a white surface that faces the light at 1 m; 1 is full white."""


@dataclass(frozen=True, eq=False)
class Room:
    items: Sequence[Item]
    structure: Mesh
    """Floor, walls and other unlabeled geometry, in the world frame."""
    lights: Sequence[Light] = ()
    ambient_rgb: Vector = (0.6, 0.6, 0.6)

    @property
    def boxes(self) -> Boxes:
        """The ground-truth boxes, in the order of `items`."""
        return Boxes.concatenate([item.box for item in self.items])


def place(label: str, mesh: Mesh, position: ArrayLike, yaw_deg: float = 0) -> Item:
    """Return `mesh` as an item based at `position`. It faces -y at `yaw_deg` 0 and +x at 90."""
    return Item(
        label, mesh, make_transform(yaw_to_matrix(np.radians([yaw_deg]))[0], np.asarray(position))
    )


def shell(
    size: Size,
    floor_material: Material = (170, 135, 95),
    wall_material: Material = (225, 220, 210),
    tile_size_m: float = 2.0,
    baseboard_material: Material = (244, 243, 238),
) -> Mesh:
    """Build the floor, ceiling, walls and baseboards around the box from the origin to `size`."""
    width, depth, height = size
    thickness = 0.1
    parts = [
        build_block((width, depth, thickness), material, tile_size_m).translate(
            (width / 2, depth / 2, z)
        )
        for material, z in ((floor_material, -thickness), ((245, 245, 242), height))
    ]
    for material, panel_height, protrusion in (
        (wall_material, height, 0),
        (baseboard_material, 0.09, 0.024),
    ):
        x_panel = build_block((width, thickness + protrusion, panel_height), material, tile_size_m)
        y_panel = build_block((thickness + protrusion, depth, panel_height), material, tile_size_m)
        parts += [
            x_panel.translate((width / 2, y, 0)) for y in (-thickness / 2, depth + thickness / 2)
        ]
        parts += [
            y_panel.translate((x, depth / 2, 0)) for x in (-thickness / 2, width + thickness / 2)
        ]
    return Mesh.concatenate(parts)
