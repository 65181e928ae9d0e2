"""Render the living room in `egoground/demo_room`: `python -m egoground.synth.demo_room OUT`."""

import sys
from pathlib import Path

import numpy as np
import tyro

from egoground.errors import InputError
from egoground.synth import textures, wall_fixtures
from egoground.synth.camera import Camera, look_at
from egoground.synth.export import write_capture, write_objects
from egoground.synth.library import DEBIAN_LIBRARY_DIRECTORY, LibraryModel, open_library
from egoground.synth.mesh import Mesh
from egoground.synth.render import Renderer, RenderQuality
from egoground.synth.room import Light, Room, place, shell
from egoground.synth.shapes import build_block
from egoground.utils.file_io import write_atomically

ROOM_WIDTH_M, ROOM_DEPTH_M, ROOM_HEIGHT_M = 5.4, 4.4, 2.6
CAMERA = Camera(color_size=(640, 480), depth_size=(320, 240), fov_deg=68)

LIBRARY_NAME = "BlendSwap-CC-0"
MODEL_NAMES = [
    "armchair2", "basketball", "bedsideTable2", "chairWithCushion", "couch",
    "decorativePlant", "desklamp", "electricGuitar", "led_tv", "littlePlant", "oakTable", "plant",
    "radiator", "table", "teddyBear",
]  # fmt: skip
"""Each of these models has its author's CC0 notice. Not every model in the library does."""

TRAJECTORY = [
    ((3.3, 0.9), (1.4, 3.8, 0.8)),
    ((2.7, 1.1), (1.3, 3.8, 0.7)),
    ((1.9, 1.0), (2.0, 4.0, 0.7)),
    ((1.4, 1.2), (3.0, 4.0, 0.85)),
    ((2.0, 1.6), (4.3, 3.3, 0.8)),
    ((3.1, 1.2), (4.5, 3.4, 0.85)),
    ((4.4, 0.9), (4.1, 3.8, 0.85)),
    ((2.6, 2.3), (5.4, 2.3, 0.95)),
    ((2.5, 2.0), (5.2, 0.8, 1.0)),
    ((3.0, 3.2), (4.5, 0.2, 1.0)),
    ((3.6, 2.7), (3.5, 0.0, 0.95)),
    ((2.9, 2.9), (2.0, 0.1, 0.85)),
    ((1.6, 3.2), (2.2, 0.1, 0.8)),
    ((2.8, 3.1), (0.6, 0.8, 0.75)),
    ((3.4, 1.9), (0.2, 1.5, 0.95)),
    ((3.3, 2.2), (0.0, 2.9, 1.05)),
    ((2.5, 1.0), (0.4, 3.4, 0.9)),
    ((2.9, 2.2), (1.2, 3.8, 0.8)),
    ((1.2, 2.4), (4.6, 1.5, 0.8)),
    ((4.6, 1.5), (1.0, 2.2, 0.75)),
]
"""The camera's (x, y) position and look-at target for each view."""


def build_demo_room(meshes: dict[str, Mesh], rng: np.random.Generator) -> Room:
    sofa = (
        meshes["couch"]
        .replace_material((84, 118, 140), "Material")
        .replace_material((226, 180, 88), "Pillow")
    )
    sofa = sofa.replace_material((58, 60, 66), "Chrome")
    armchair = meshes["armchair2"].replace_material((178, 92, 62))
    oak_texture = meshes["oakTable"].surfaces[0].texture
    coffee_table = meshes["table"].resize((1.1, 0.58, 0.42)).replace_material(oak_texture)
    nightstand = meshes["bedsideTable2"].replace_material((140, 98, 64), "venge")
    lamp = meshes["desklamp"].resize((0.33, 0.33, 0.52))
    chair = (
        meshes["chairWithCushion"]
        .replace_material((120, 76, 46), "Wood")
        .replace_material((96, 122, 96), "Cloth")
    )
    teddy_bear = meshes["teddyBear"].resize((0.4, 0.27, 0.39))
    dusk_texture = textures.make_landscape_texture(
        rng, (226, 120, 90), (250, 214, 160), (70, 48, 84)
    )
    alps_texture = textures.make_landscape_texture(
        rng, (70, 130, 190), (205, 226, 235), (28, 66, 100)
    )
    dunes_texture = textures.make_landscape_texture(
        rng, (90, 160, 165), (245, 225, 170), (170, 84, 40)
    )
    outdoor_texture = textures.make_landscape_texture(
        rng, (170, 208, 250), (242, 248, 252), (132, 176, 118)
    )
    rug = build_block(
        (2.3, 1.6, 0.012), textures.make_rug_texture(rng, (222, 212, 192), (160, 92, 72))
    )
    items = [
        place("sofa", sofa, (1.85, 3.92, 0)),
        place("armchair", armchair, (0.8, 1.35, 0), 115),
        place("coffee table", coffee_table, (1.85, 2.7, 0.012)),
        place("dining table", meshes["oakTable"].resize((1.1, 1.1, 0.74)), (4.35, 3.3, 0)),
        place("chair", chair, (3.6, 3.05, 0), 105),
        place("chair", chair, (4.75, 2.55, 0), 205),
        place("chair", chair, (3.45, 0.32, 0), 180),
        place("side table", nightstand, (0.42, 4.08, 0)),
        place("lamp", lamp, (0.42, 4.1, nightstand.size[2])),
        place("cabinet", nightstand.resize((1.3, 0.42, 0.5)), (1.95, 0.24, 0), 180),
        place("tv", meshes["led_tv"].resize((1.05, 0.19, 0.68)), (1.95, 0.22, 0.5), 180),
        place(
            "bookshelf",
            wall_fixtures.build_bookshelf((0.9, 0.3, 1.8), rng),
            (ROOM_WIDTH_M - 0.02, 1.3, 0),
            270,
        ),
        place("plant", meshes["littlePlant"].resize((0.38, 0.38, 0.34)), (4.35, 3.3, 0.74)),
        place("plant", meshes["plant"], (3.35, 4.0, 0)),
        place("plant", meshes["decorativePlant"].resize((0.64, 0.68, 1.2)), (0.45, 0.42, 0)),
        place("teddy bear", teddy_bear, (1.95, 3.84, 0.43), -10),
        place("teddy bear", teddy_bear, (3.45, 0.36, 0.46), 180),
        place("basketball", meshes["basketball"], (4.85, 1.95, 0)),
        place("guitar", meshes["electricGuitar"], (2.87, 0.25, 0), 180),
        place(
            "picture",
            wall_fixtures.build_picture(1.1, 0.72, dusk_texture),
            (1.85, ROOM_DEPTH_M, 1.15),
        ),
        place(
            "picture",
            wall_fixtures.build_picture(0.8, 0.6, alps_texture),
            (ROOM_WIDTH_M, 3.2, 1.2),
            270,
        ),
        place("picture", wall_fixtures.build_picture(0.6, 0.5, dunes_texture), (0, 0.95, 1.3), 90),
        place("window", wall_fixtures.build_window(1.4, 1.25, outdoor_texture), (0, 2.7, 0.9), 90),
        place("radiator", meshes["radiator"].resize((1.1, 0.14, 0.6)), (0.1, 2.7, 0.1), 90),
        place("door", wall_fixtures.build_door(), (4.5, 0, 0), 180),
        place("clock", wall_fixtures.build_clock(), (3.0, 0, 1.5), 180),
        place("rug", rug, (1.85, 2.65, 0)),
    ]
    wall_texture = textures.make_mottled_texture(rng, (228, 222, 208))
    lights = [
        Light((-20, 9, 13), (0.6, 0.6, 0.6), (950, 800, 560)),  # the sun, through the window
        Light((0.2, 2.7, 1.55), (0, 1.2, 1.0), (0.8, 0.84, 0.9)),
        Light((3.2, 2.0, 2.2), (1.2, 1.0, 0), (1.7, 1.55, 1.3)),
    ]
    structure = shell(
        (ROOM_WIDTH_M, ROOM_DEPTH_M, ROOM_HEIGHT_M),
        textures.make_floorboard_texture(rng),
        wall_texture,
    )
    return Room(items, structure, lights, ambient_rgb=(0.56, 0.56, 0.6))


def sample_handheld_poses(rng: np.random.Generator) -> list[np.ndarray]:
    return [
        look_at((*position_xy, rng.uniform(1.4, 1.55)), target, roll_deg=rng.normal(0, 1))
        for position_xy, target in TRAJECTORY
    ]


def format_demo_credits(models: list[LibraryModel]) -> str:
    table_rows = "".join(
        f"| {model.name} | `{model.member.name}` | {model.creator} | CC0 1.0 |\n"
        for model in models
    )
    return (
        "# Credits\n\n"
        "This room was rendered by `python -m egoground.synth.demo_room`. The models below are "
        f"from Blend Swap, as converted by Emmanuel Puybaret for Sweet Home 3D's `{LIBRARY_NAME}` "
        "library (Debian package `sweethome3d-furniture`). Some were resized or recoloured. "
        "Everything else in the room is drawn by egoground.\n\n"
        f"| Model | File | Creator | Licence |\n|---|---|---|---|\n{table_rows}"
    )


def render_demo_room(
    out: Path, /, furniture: Path = DEBIAN_LIBRARY_DIRECTORY, seed: int = 0
) -> None:
    """Render the demo room as a capture, with its ground-truth boxes and credits.

    Args:
        out: Output directory. It must be new or empty.
        furniture: Directory that contains BlendSwap-CC-0.sh3f.
        seed: Random seed for textures, camera jitter and light sampling.
    """
    library = open_library(furniture)
    if missing_names := [name for name in MODEL_NAMES if f"{LIBRARY_NAME}/{name}" not in library]:
        raise InputError(
            f"{furniture} does not contain the model {missing_names[0]}. "
            f"Add{LIBRARY_NAME}.sh3f, version 1.8 or newer."
        )
    models = {name: library[f"{LIBRARY_NAME}/{name}"] for name in MODEL_NAMES}
    rng = np.random.default_rng(seed)
    room = build_demo_room({name: model.load_mesh() for name, model in models.items()}, rng)
    renderer = Renderer(room, CAMERA, RenderQuality(supersampling=2, light_ray_count=4))
    write_capture(renderer.views(sample_handheld_poses(rng), seed), out, jpeg_quality=91)
    write_objects(room, out / "objects.json")
    with write_atomically(out / "CREDITS.md") as temp_path:
        temp_path.write_text(format_demo_credits(list(models.values())), encoding="utf-8")


if __name__ == "__main__":
    try:
        tyro.cli(render_demo_room)
    except InputError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
