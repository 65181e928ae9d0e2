"""Procedural objects that are mounted on a wall or set into it, and rugs."""

from functools import partial

import numpy as np
from numpy.random import Generator

from egoground.synth import materials, wall_fixtures
from egoground.synth.materials import (
    BLACK,
    STEEL,
    WHITE,
    make_artwork_texture,
    make_print_texture,
    sample_choice,
    sample_color,
    sample_material,
)
from egoground.synth.mesh import Material, Mesh
from egoground.synth.procedural.components import (
    BuilderRegistry,
    build_board,
    build_disk,
    build_drape,
    build_pad,
    build_panel,
    concatenate_meshes,
)
from egoground.synth.shapes import build_cushion, build_cylinder
from egoground.synth.textures import blend_colors, sample_noise, scale_brightness
from egoground.synth.wall_fixtures import build_frame, build_slab


def build_door(rng: Generator, has_casing: bool = True) -> Mesh:
    width, height = rng.uniform((0.72, 1.98), (0.98, 2.12))
    leaf_material, handle_color = (
        sample_material(rng, "wood"),
        sample_choice(rng, [STEEL, STEEL, (180, 150, 84), BLACK]),
    )
    parts = [build_board((width, 0.04, height - 0.012), leaf_material, y=-0.02, z=0.012)]
    style_sample = rng.random()
    if style_sample < 0.4:
        molding_material = (np.asarray(leaf_material) * 0.85).astype(np.uint8)
        for z, panel_height in ((0.2, 0.6), (1.0, 0.85)):
            for x in (-0.21 * width, 0.21 * width):
                parts.append(
                    build_frame(0.3 * width, panel_height, 0.02, 0.052, molding_material).translate(
                        (x, 0.006, z)
                    )
                )
    elif style_sample < 0.55:
        parts.append(build_board((0.14, 0.046, 0.7), (70, 80, 86), 0.22 * width, -0.02, 1.1))
    parts.append(build_board((0.05, 0.05, 0.14), handle_color, width / 2 - 0.07, -0.02, 0.93))
    parts.append(build_board((0.12, 0.02, 0.022), handle_color, width / 2 - 0.11, -0.075, 1.0))
    if not has_casing:  # an open door, perpendicular to its wall
        return concatenate_meshes(*parts).rotate(rng.choice([-1, 1]) * np.pi / 2)
    casing_material = sample_choice(rng, [leaf_material, WHITE, sample_color(rng, "metal")])
    parts += [
        build_slab((0.06, 0.055, height), casing_material, sign * (width / 2 + 0.035))
        for sign in (-1, 1)
    ]
    parts.append(build_slab((width + 0.13, 0.055, 0.06), casing_material, z=height))
    return concatenate_meshes(*parts).transform(np.diag([rng.choice([-1, 1]), 1, 1, 1]))


def build_window(rng: Generator) -> Mesh:
    width, height = rng.uniform((0.7, 0.9), (2.4, 1.55))
    frame_color, bar_width = (
        sample_choice(rng, [WHITE, WHITE, sample_color(rng, "metal"), sample_color(rng, "wood")]),
        rng.uniform(0.04, 0.08),
    )
    horizon_weights = (
        np.linspace(-3, 3, 96)[:, None] + sample_noise(rng, (96, 96), (7, 4)) + rng.normal()
    )
    land_color = sample_choice(rng, [(96, 128, 84), (150, 140, 130), (190, 196, 200)])
    outdoor_colors = blend_colors(
        (228, 238, 252), land_color, horizon_weights.clip(0, 1) * rng.uniform(0.2, 1)
    )
    brightness = 0.18 if rng.random() < 0.1 else 1
    outdoor_texture = scale_brightness(
        outdoor_colors, brightness * (1 + 0.06 * sample_noise(rng, (96, 96), 1.5))
    )
    parts = [
        build_slab((width - 0.02, 0.012, height - 0.02), outdoor_texture, z=0.01, emissive=True),
        build_frame(width, height, bar_width, 0.07, frame_color),
        build_slab((width + 0.06, rng.uniform(0.08, 0.2), 0.03), frame_color),
    ]
    for x in np.linspace(-width / 2, width / 2, round(width / rng.uniform(0.5, 1.1)) + 1)[1:-1]:
        parts.append(build_slab((bar_width * 0.8, 0.05, height), frame_color, x))
    if rng.random() < 0.5:
        parts.append(
            build_slab(
                (width, 0.045, bar_width * 0.7), frame_color, z=height * rng.uniform(0.4, 0.75)
            )
        )
    if rng.random() < 0.3:
        blind_height = height * rng.uniform(0.2, 0.7)
        parts.append(
            build_slab(
                (width - bar_width, 0.06, blind_height),
                _make_slat_texture(rng, blind_height),
                z=height - blind_height - 0.01,
            )
        )
    return concatenate_meshes(*parts)


def build_blinds(rng: Generator) -> Mesh:
    width, height = rng.uniform((0.8, 1.0), (2.0, 1.5))
    slats = build_slab((width, 0.04, height), _make_slat_texture(rng, height))
    return concatenate_meshes(slats, build_slab((width, 0.07, 0.05), WHITE, z=height))


def _make_slat_texture(rng: Generator, height: float) -> Material:
    brightness = np.tile([1, 0.95, 0.85, 0.6], round(height / 0.045))[:, None]
    return scale_brightness(sample_color(rng, "ceramic"), brightness)


def build_curtain(rng: Generator) -> Mesh:
    width, _, _ = size = rng.uniform((0.5, 0.08, 1.75), (1.7, 0.16, 2.1))
    return build_drape(
        rng, size, sample_material(rng, "cloth"), fold_count=width / rng.uniform(0.11, 0.2)
    )


def build_radiator(rng: Generator) -> Mesh:
    width, depth, height = rng.uniform((0.6, 0.09, 0.35), (1.7, 0.2, 0.7))
    body_color = sample_color(rng, "ceramic")
    fin_positions = np.linspace(-width / 2, width / 2, round(width / 0.06))
    core = build_board((width, depth * 0.5, height * 0.85), body_color, z=height * 0.07)
    return concatenate_meshes(
        core, *(build_board((0.035, depth, height), body_color, x) for x in fin_positions)
    )


def build_framed_panel(
    rng: Generator, size: np.ndarray, panel_material: Material, frame_material: Material
) -> Mesh:
    width, height = size
    panel = build_slab((width - 0.004, 0.018, height - 0.004), panel_material, z=0.002)
    return concatenate_meshes(
        panel, build_frame(width, height, rng.uniform(0.012, 0.04), 0.032, frame_material)
    )


def build_picture(rng: Generator) -> Mesh:
    artwork = make_artwork_texture(rng)
    if rng.random() < 0.45:
        artwork = np.pad(artwork, ((18, 18), (18, 18), (0, 0)), constant_values=228)
    size = rng.uniform(0.28, 0.85) * np.array([rng.uniform(0.7, 1.5), 1])
    return build_framed_panel(rng, size, artwork, sample_color(rng, "wood"))


def build_poster(rng: Generator) -> Mesh:
    width, height = rng.uniform((0.35, 0.45), (0.9, 0.95))
    return build_slab(
        (width, 0.012, height), make_print_texture(rng, sample_color(rng, "plastic"), block_count=9)
    )


def build_mirror(rng: Generator) -> Mesh:
    """Build a mirror with a fake reflection, because the renderer has only diffuse surfaces."""
    reflection_noise = (
        sample_noise(rng, (64, 64), (14, 4)).round()
        + 0.5 * sample_noise(rng, (64, 64), (3, 9)).round()
    )
    reflection_texture = scale_brightness(sample_color(rng, "wall"), 0.75 + 0.12 * reflection_noise)
    return build_framed_panel(
        rng, rng.uniform((0.45, 0.6), (1.2, 1.0)), reflection_texture, sample_color(rng, "metal")
    )


def build_writing_board(rng: Generator, is_blackboard: bool = False) -> Mesh:
    size = rng.uniform((0.9, 0.8), (2.8, 1.25))
    background_color = (
        sample_choice(rng, [(40, 44, 44), (44, 72, 58)]) if is_blackboard else (238, 240, 240)
    )
    stroke_colors = (
        [(190, 190, 184)] if is_blackboard else [(70, 70, 76), (70, 90, 170), (190, 80, 80)]
    )
    board = build_framed_panel(
        rng, size, materials.make_handwriting_texture(rng, background_color, stroke_colors), STEEL
    )
    return concatenate_meshes(board, build_slab((size[0] * rng.uniform(0.4, 1), 0.07, 0.02), STEEL))


def build_bulletin_board(rng: Generator) -> Mesh:
    cork_texture = scale_brightness(
        sample_choice(rng, [(176, 134, 88), (110, 116, 130)]),
        1 + 0.04 * sample_noise(rng, (96, 128), 1),
    )
    for top, left in rng.integers((4, 4), (68, 104), (rng.integers(2, 12), 2)):
        cork_texture[top : top + 22, left : left + 16] = make_print_texture(
            rng, sample_color(rng, "ceramic")
        )[:110:5, :112:7]
    return build_framed_panel(
        rng, rng.uniform((0.7, 0.6), (1.6, 1.05)), cork_texture, sample_color(rng, "wood")
    )


def build_towel(rng: Generator) -> Mesh:
    width, _, height = size = rng.uniform((0.25, 0.05, 0.4), (0.6, 0.1, 0.8))
    cloth = build_drape(
        rng, size, WHITE if rng.random() < 0.4 else sample_material(rng, "cloth"), rng.uniform(1, 3)
    )
    return concatenate_meshes(
        cloth, build_board((width + 0.06, 0.02, 0.02), STEEL, z=height - 0.02)
    )


def build_jacket(rng: Generator) -> Mesh:
    material, length = sample_material(rng, "dark cloth"), rng.uniform(0.65, 0.9)
    sleeve = build_cushion((0.12, 0.11, 0.62), material, 0.7)
    sleeves = [
        sleeve.rotate(angle_y=-0.12 * sign).translate((0.25 * sign, -0.02, length - 0.7))
        for sign in (-1, 1)
    ]
    collar = build_cushion((0.2, 0.14, 0.16), material, 0.8).translate((0, 0, length - 0.09))
    return concatenate_meshes(build_cushion((0.42, 0.15, length), material, 0.5), collar, *sleeves)


def build_toilet_paper(rng: Generator) -> Mesh:
    diameter = rng.uniform(0.1, 0.13)
    roll = concatenate_meshes(
        build_cylinder(diameter, 0.105, WHITE),
        build_cylinder(0.035, 0.12, STEEL).translate((0, 0, -0.008)),
    )
    return concatenate_meshes(
        roll.rotate(angle_y=np.pi / 2),
        build_board((0.1, 0.003, 0.1), WHITE, 0.052, -diameter / 2, -0.1),
    )


def build_dispenser(rng: Generator, scale: float) -> Mesh:
    width, depth, _ = size = rng.uniform((0.1, 0.09, 0.17), (0.13, 0.11, 0.25)) * (
        scale,
        scale**0.6,
        scale**0.5,
    )
    outlet = build_board(
        (width * 0.7, depth * 0.3, 0.06), WHITE if scale > 1 else BLACK, y=-depth / 4
    )
    return concatenate_meshes(build_pad(size, sample_color(rng, "metal"), z=0.04), outlet)


def build_rug(rng: Generator) -> Mesh:
    width = rng.uniform(0.8, 2.6)
    background_color = sample_color(rng, "cloth")
    texture = np.tile(materials.make_pattern_texture(rng, background_color), (2, 2, 1))
    if rng.random() < 0.5:
        texture = scale_brightness(background_color, 1 + 0.06 * sample_noise(rng, (256, 256), 0.8))
    texture[8:16], texture[-16:-8], texture[:, 8:16], texture[:, -16:-8] = [
        sample_choice(rng, [background_color, sample_color(rng, "cloth")])
    ] * 4
    return build_panel((width, width * rng.uniform(0.6, 0.8), 0.012), texture)


def build_clock(rng: Generator) -> Mesh:
    diameter = rng.uniform(0.25, 0.4)
    rim = build_disk(diameter * 1.06, 0.041, sample_color(rng, "plastic")).translate(
        (0, 0, diameter / 2)
    )
    return concatenate_meshes(wall_fixtures.build_clock(diameter), rim)


BUILDERS: BuilderRegistry = {
    "door": build_door,
    "door.open": partial(build_door, has_casing=False),
    "window": build_window,
    "blinds": build_blinds,
    "curtain": build_curtain,
    "shower curtain": build_curtain,
    "radiator": build_radiator,
    "picture": build_picture,
    "poster": build_poster,
    "mirror": build_mirror,
    "clock": build_clock,
    "whiteboard": build_writing_board,
    "blackboard": partial(build_writing_board, is_blackboard=True),
    "bulletin board": build_bulletin_board,
    "towel": build_towel,
    "jacket": build_jacket,
    "toilet paper": build_toilet_paper,
    "soap dispenser": partial(build_dispenser, scale=1),
    "towel dispenser": partial(build_dispenser, scale=2.5),
    "rug": build_rug,
}
