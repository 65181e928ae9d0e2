"""Random colors and textures from indoor palettes, and material replacement on meshes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw

from egoground.synth import textures
from egoground.synth.mesh import Color, Material, Mesh, as_texture
from egoground.synth.shapes import project_box_uv
from egoground.synth.textures import Texture, sample_noise, scale_brightness

BLACK, WHITE, GRAY, STEEL = (30, 30, 33), (232, 231, 226), (128, 129, 131), (168, 170, 173)
_BEIGE, _BROWN, _CHARCOAL, _NAVY = (196, 180, 152), (98, 68, 48), (66, 67, 71), (44, 58, 100)
_WOOD_COLORS = [
    (205, 170, 120), (186, 140, 88), (160, 108, 62), (126, 78, 46), (88, 56, 38), (56, 40, 32),
    (140, 70, 44), (216, 192, 152),
]  # fmt: skip
_SATURATED_COLORS = [
    (170, 40, 40), (48, 88, 168), (56, 122, 72), (222, 190, 60), (220, 120, 42), (112, 66, 142),
    (222, 140, 164), (110, 156, 200), (170, 40, 40), (48, 88, 168),
]  # fmt: skip
_MUTED_COLORS = [BLACK, _CHARCOAL, GRAY, _BEIGE, _BROWN, _NAVY, WHITE]
PALETTES: dict[str, list[Color]] = {
    "wood": [*_WOOD_COLORS, WHITE, WHITE, BLACK, (186, 186, 182)],
    "cloth": [*_MUTED_COLORS, *_MUTED_COLORS, *_SATURATED_COLORS, (112, 40, 46), (104, 116, 78)],
    "dark cloth": [*[BLACK, _CHARCOAL] * 5, GRAY, _NAVY, _NAVY, _BROWN, *_SATURATED_COLORS[:3]],
    "seat": [*_WOOD_COLORS[:5], *_MUTED_COLORS, BLACK, BLACK, *_SATURATED_COLORS[:5]],
    "plastic": [*[BLACK, WHITE, GRAY] * 3, _BEIGE, *_SATURATED_COLORS],
    "saturated": [*_SATURATED_COLORS, BLACK, WHITE],
    "metal": [BLACK, _CHARCOAL, GRAY, STEEL, STEEL, _BEIGE, WHITE],
    "appliance": [WHITE, WHITE, WHITE, STEEL, STEEL, BLACK, (222, 214, 192)],
    "electronics": [BLACK, BLACK, BLACK, BLACK, _CHARCOAL, STEEL, WHITE],
    "ceramic": [WHITE, (240, 240, 238), (228, 222, 206)],
    "cardboard": [(178, 140, 96), (160, 122, 82), (192, 160, 118), WHITE],
    "stone": [WHITE, _BEIGE, _CHARCOAL, GRAY, BLACK, (160, 134, 110), (206, 202, 192)],
    "tile": [WHITE, WHITE, _BEIGE, _BEIGE, GRAY, _CHARCOAL, (160, 134, 110), (206, 202, 192)],
    "carpet": [
        GRAY, GRAY, _CHARCOAL, _BEIGE, (92, 98, 116), (128, 112, 94), (110, 76, 70), (98, 106, 96),
    ],
    "wall": [
        *[WHITE, (226, 220, 204), (216, 214, 208)] * 6, (214, 198, 164), (176, 194, 206),
        (186, 200, 176), (172, 172, 170), (226, 210, 150), (170, 104, 84), (112, 134, 160),
    ],
}  # fmt: skip

_TEXTURE_SIZE_PX = 128

OptionT = TypeVar("OptionT")


def sample_choice(rng: Generator, options: Sequence[OptionT]) -> OptionT:
    return options[int(rng.integers(len(options)))]


def sample_color(rng: Generator, palette: str) -> Color:
    return _jitter_color(rng, sample_choice(rng, PALETTES[palette]))


def sample_material(rng: Generator, palette: str) -> Material:
    """Sample a color from `palette`, or a tileable texture that spans about 0.5 m."""
    base_color = sample_choice(rng, PALETTES[palette])
    color, texture_shape = _jitter_color(rng, base_color), (_TEXTURE_SIZE_PX, _TEXTURE_SIZE_PX)
    if base_color in _WOOD_COLORS:
        wood_grain = sample_noise(rng, texture_shape, (14, 0.7)) + sample_noise(
            rng, texture_shape, (30, 4)
        )
        return scale_brightness(color, 1 + rng.uniform(0.02, 0.06) * wood_grain)
    if palette == "cloth" and rng.random() < 0.15:
        return make_pattern_texture(rng, color)
    if palette in ("cloth", "dark cloth", "carpet", "stone"):
        fabric_noise = sample_noise(rng, texture_shape, rng.uniform(0.6, 1.6)) + 0.5 * sample_noise(
            rng, texture_shape, 9
        )
        return scale_brightness(color, 1 + rng.uniform(0.015, 0.075) * fabric_noise)
    return color


def make_pattern_texture(rng: Generator, background_color: Color) -> Texture:
    """Return random stripes, checks or blobs on `background_color`."""
    y, x = np.mgrid[:_TEXTURE_SIZE_PX, :_TEXTURE_SIZE_PX] * rng.integers(
        2, 8
    ) / _TEXTURE_SIZE_PX % 1 < rng.uniform(0.12, 0.3)
    blob_mask = sample_noise(rng, (_TEXTURE_SIZE_PX, _TEXTURE_SIZE_PX), rng.uniform(2, 7)) > 0.7
    blend_weights = sample_choice(
        rng, [x * 0.8, x * 0.4 + y * 0.4, blob_mask * 0.7, blob_mask * 0.4]
    )
    return textures.blend_colors(
        background_color, sample_color(rng, "cloth"), blend_weights
    ).astype(np.uint8)


def make_tile_texture(
    rng: Generator, tile_color: Color, row_count: int, column_count: int, grout_brightness: float
) -> Texture:
    """Return a tileable square texture. `grout_brightness` is relative to `tile_color`."""
    size_px = 384
    y, x = np.mgrid[:size_px, :size_px]
    row, tile_y = np.divmod(y * row_count, size_px)
    column, tile_x = np.divmod(
        x * column_count + rng.integers(2) * (row % 2) * size_px // 2, size_px
    )
    brightness = rng.normal(1, rng.uniform(0.005, 0.05), (row_count, column_count))[
        row, column % column_count
    ]
    brightness += 0.015 * sample_noise(rng, (size_px, size_px), 3)
    return scale_brightness(
        tile_color,
        np.where(
            (tile_y < 2 * row_count) | (tile_x < 2 * column_count), grout_brightness, brightness
        ),
    )


def make_plank_texture(rng: Generator) -> Texture:
    plank_count = sample_choice(rng, [12, 16, 24])
    planks = make_tile_texture(
        rng, _jitter_color(rng, sample_choice(rng, _WOOD_COLORS)), plank_count, 2, 0.8
    )
    return scale_brightness(planks, 1 + 0.05 * sample_noise(rng, planks.shape[:2], (0.8, 20)))


def make_artwork_texture(rng: Generator) -> Texture:
    """Return a landscape, or random ellipses and rectangles that simulate a print or photograph."""
    if rng.random() < 0.35:
        sky_color, horizon_color, land_color = (sample_color(rng, "cloth") for _ in range(3))
        return textures.make_landscape_texture(
            rng, sky_color, horizon_color, land_color, height_px=96
        )
    image = Image.new("RGB", (_TEXTURE_SIZE_PX, _TEXTURE_SIZE_PX), sample_color(rng, "cloth"))
    draw = ImageDraw.Draw(image)
    for _ in range(rng.integers(4, 25)):
        center, half_size = rng.uniform(10, _TEXTURE_SIZE_PX - 10, 2), rng.uniform(3, 30, 2)
        draw_shape = sample_choice(rng, [draw.ellipse, draw.rectangle])
        draw_shape([*(center - half_size), *(center + half_size)], sample_color(rng, "cloth"))
    return scale_brightness(
        np.asarray(image),
        1 + 0.12 * sample_noise(rng, (_TEXTURE_SIZE_PX, _TEXTURE_SIZE_PX), rng.uniform(1, 6)),
    )


def make_print_texture(
    rng: Generator, background_color: Color, text_color: Color = _CHARCOAL, block_count: int = 3
) -> Texture:
    """Return a page of `block_count` rectangles of simulated text or solid color."""
    page = np.tile(np.array(background_color, np.uint8), (_TEXTURE_SIZE_PX, _TEXTURE_SIZE_PX, 1))
    for _ in range(block_count):
        top, left = rng.integers(8, 80, 2)
        patch = page[top : top + rng.integers(12, 44), left : left + rng.integers(20, 44)]
        if rng.random() < 0.3:
            patch[:] = sample_color(rng, "saturated")
        else:
            patch[::4][rng.random(patch[::4].shape[:2]) < 0.7] = text_color
    return page


def make_handwriting_texture(
    rng: Generator, background_color: Color, stroke_colors: list[Color]
) -> Texture:
    image = Image.new("RGB", (384, 256), background_color)
    draw = ImageDraw.Draw(image)
    for _ in range(rng.integers(45)):
        steps = rng.normal((1.2, 0), 2.6, (rng.integers(8, 45), 2))
        stroke = rng.uniform((15, 20), (320, 220)) + steps.cumsum(axis=0)
        draw.line(stroke.ravel().tolist(), sample_choice(rng, stroke_colors))
    return np.asarray(image)


def make_grid_texture(
    background_color: Color, cell_color: Color, row_count: int, column_count: int
) -> Texture:
    """Return a `row_count` by `column_count` grid of square cells, for keys or buttons."""
    cell = np.pad(np.ones((4, 4)), 1)
    cell_mask = np.pad(np.tile(cell, (row_count, column_count)), 2)
    return textures.blend_colors(background_color, cell_color, cell_mask).astype(np.uint8)


def replace_dominant_material(mesh: Mesh, material: Material) -> Mesh:
    """Apply `material` to the largest surface of `mesh` and to surfaces of similar mean color."""
    normals = [
        np.cross(*(surface.triangles[:, 1:] - surface.triangles[:, :1]).swapaxes(0, 1))
        for surface in mesh.surfaces
    ]
    areas = [np.linalg.norm(normal, axis=1).sum() for normal in normals]
    mean_colors = np.array(
        [surface.texture[::8, ::8].mean(axis=(0, 1)) for surface in mesh.surfaces]
    )
    similar_mask = np.abs(mean_colors - mean_colors[np.argmax(areas)]).max(axis=1) < 25
    texture = as_texture(material)
    return Mesh(
        tuple(
            replace(surface, texture=texture, uv=project_box_uv(surface.triangles, normal) / 0.5)
            if is_similar
            else surface
            for surface, normal, is_similar in zip(
                mesh.surfaces, normals, similar_mask, strict=True
            )
        )
    )


def _jitter_color(rng: Generator, base_color: Color) -> Color:
    scaled_color = np.multiply(base_color, rng.normal(1, 0.06) * rng.normal(1, 0.015, 3))
    red, green, blue = scaled_color.clip(12, 245).astype(int).tolist()
    return red, green, blue
