"""Procedural textures: floorboards, plaster, rugs and landscapes."""

import numpy as np
from jaxtyping import Float, UInt8
from numpy.typing import ArrayLike
from scipy.fft import irfftn, rfftn
from scipy.ndimage import fourier_gaussian, gaussian_filter

from egoground.synth.mesh import Color

Texture = UInt8[np.ndarray, "h w 3"]


def make_floorboard_texture(rng: np.random.Generator, color: Color = (186, 146, 104)) -> Texture:
    """Return a tileable square texture of 16 floorboards in `color`."""
    size_px, board_count = 1024, 16
    board_strips = []
    for _ in range(board_count):
        shape = (size_px // board_count, size_px)
        brightness = (
            1
            + 0.025 * sample_noise(rng, shape, (0.8, 30))
            + 0.02 * sample_noise(rng, shape, (5, 70))
        )
        brightness *= np.repeat(rng.normal(1, 0.045, 2), size_px // 2)
        brightness[:2] *= 0.75
        brightness[:, :: size_px // 2] *= 0.65
        board_strips.append(np.roll(brightness, rng.integers(size_px), axis=1))
    return scale_brightness(color, np.vstack(board_strips))


def make_mottled_texture(
    rng: np.random.Generator, color: Color, contrast: float = 0.008
) -> Texture:
    """Return `color` with fine noise: plaster, or carpet at a higher `contrast`."""
    return scale_brightness(color, 1 + contrast * sample_noise(rng, (512, 512), 1.2))


def make_rug_texture(
    rng: np.random.Generator, background_color: Color, pattern_color: Color
) -> Texture:
    """Return a diamond lattice with a striped border, in `pattern_color` on `background_color`."""
    y, x = np.mgrid[-192:192, -256:256]
    edge_distance = np.minimum(192 - np.abs(y), 256 - np.abs(x))
    l1_distance = np.abs(x % 72 - 36) + np.abs(y % 72 - 36)
    lattice_mask = (np.abs(l1_distance - 36) < 3) | (l1_distance < 8)
    pattern_mask = np.where(
        edge_distance < 40, np.isin(edge_distance // 8, (1, 2, 4)), lattice_mask
    )
    colors = gaussian_filter(
        np.where(pattern_mask[..., None], pattern_color, background_color), (1, 1, 0)
    )
    return scale_brightness(colors, 1 + 0.025 * sample_noise(rng, x.shape, 0.9))


def make_landscape_texture(
    rng: np.random.Generator,
    sky_color: Color,
    horizon_color: Color,
    land_color: Color,
    height_px: int = 384,
) -> Texture:
    """Return a 4:3 image of a sun and four ridges that fade toward `horizon_color`."""
    width_px = height_px * 4 // 3
    y, x = np.mgrid[0 : 1 : height_px * 1j, 0 : 1 : width_px * 1j]
    colors = blend_colors(sky_color, horizon_color, (y / 0.55).clip(0, 1))
    sun_distance = np.hypot((x - rng.uniform(0.25, 0.75)) * 4 / 3, y - 0.28)
    colors = blend_colors(colors, (255, 250, 230), (8 - sun_distance / 0.01).clip(0, 1))
    for proximity in np.linspace(0.25, 1, 4):
        ridge_offsets = 0.05 * sample_noise(rng, (width_px,), 35 * height_px / 384)
        ridge_offsets += 0.008 * sample_noise(rng, (width_px,), 5 * height_px / 384)
        colors[y > 0.35 + 0.5 * proximity + ridge_offsets] = blend_colors(
            horizon_color, land_color, np.array(proximity)
        )
    return scale_brightness(colors, 1 + 0.012 * sample_noise(rng, x.shape, (1, 4)))


def sample_noise(
    rng: np.random.Generator, shape: tuple[int, ...], blur_px: float | tuple[float, float]
) -> np.ndarray:
    """Sample tileable noise with zero mean, unit variance and a Gaussian blur of `blur_px`."""
    spectrum = fourier_gaussian(rfftn(rng.standard_normal(shape)), blur_px, n=shape[-1])
    noise = irfftn(spectrum, shape)
    return (noise - noise.mean()) / noise.std()


def blend_colors(start_color: ArrayLike, end_color: ArrayLike, weights: np.ndarray) -> np.ndarray:
    return np.asarray(start_color) + np.subtract(end_color, start_color) * weights[..., None]


def scale_brightness(colors: ArrayLike, brightness: Float[np.ndarray, "h w"]) -> Texture:
    return (np.asarray(colors) * brightness[..., None]).clip(0, 255).astype(np.uint8)
