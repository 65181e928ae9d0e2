"""Registration of color against depth, by correlating their oriented edges."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from jaxtyping import Complex, Float
from PIL import Image
from scipy import fft, ndimage, optimize

from egoground.errors import InputError
from egoground.geometry.cameras import make_intrinsics, resize_intrinsics
from egoground.io.conventions import Conventions
from egoground.io.raw_scan import RawFrame, RawScan
from egoground.io.validation.corrections import scale_focal_length
from egoground.io.validation.depth_consistency import SAMPLE_SIZE, DepthSample

_MAX_VIEW_COUNT = 10
_MIN_VIEW_COUNT = 4
_MIN_EDGE_PIXELS = 100
_MAX_SHIFT = 60
"""In pixels of `SAMPLE_SIZE`, like every distance in this module."""
_MAX_NOISE_PEAK = 3.7
"""The highest correlation peak, in standard deviations, of a color image without structure."""
_IMAGE_CENTER = (np.array(SAMPLE_SIZE) - 1) / 2
_IDENTITY_WARP = np.zeros(4)


@dataclass(frozen=True, eq=False)
class _EdgeView:
    """Edges have twice their gradient's angle as phase, so the sign of the contrast is ignored."""

    frame_index: int
    color_edges: Complex[np.ndarray, "h w"]
    depth_edges: Complex[np.ndarray, "n"]
    pixels: Float[np.ndarray, "n 2"]
    """Where the stored intrinsics project each depth edge into the color image."""


def fit_color_registration(
    raw_scan: RawScan, sample: DepthSample, conventions: Conventions
) -> Conventions:
    """Return `conventions` with the color intrinsics or frame offset that aligns the edges.

    Raises `InputError` if color is misaligned with depth and neither explains it.
    """
    frames = raw_scan.raw_frames
    views: list[_EdgeView] = []
    stride = -(-len(sample.depths) // _MAX_VIEW_COUNT)
    for view_index in sorted(range(len(sample.depths)), key=lambda index: index % stride):
        if len(views) < _MAX_VIEW_COUNT and (view := _build_view(frames, sample, view_index)):
            views.append(view)
    if len(views) < _MIN_VIEW_COUNT:
        return conventions
    peak_height, aligned_ratio = _find_correlation_peaks(views, _IDENTITY_WARP, radius=2)
    if aligned_ratio >= 0.7 or not peak_height:
        return conventions

    warp = _fit_warp(views)
    K_color = _warp_intrinsics(scale_focal_length(frames[0].K_color, conventions), frames[0], warp)
    color_intrinsics = tuple(K_color[[0, 1, 0, 1], [0, 1, 2, 2]].round(1).tolist())
    hypotheses = [(replace(conventions, color_intrinsics=color_intrinsics), views, warp)]
    for offset in (-1, 1, -2, 2, -3, 3):
        offset_views = [
            replace(view, color_edges=edges)
            for view in views
            if (edges := _read_color_edges(frames, view.frame_index + offset)) is not None
        ]
        if len(offset_views) >= _MIN_VIEW_COUNT:
            candidate = replace(conventions, color_frame_offset=offset)
            hypotheses.append((candidate, offset_views, _IDENTITY_WARP))
    best, best_views, best_warp = max(hypotheses, key=lambda item: _correlate_edges(*item[1:]))
    is_better = _correlate_edges(best_views, best_warp) > 1.5 * _correlate_edges(
        views, _IDENTITY_WARP
    )
    if is_better and _find_correlation_peaks(best_views, best_warp, radius=3)[1] >= 0.6:
        return best
    _, aligned_ratio = _find_correlation_peaks(views, _IDENTITY_WARP, radius=5)
    if aligned_ratio <= 0.3 and peak_height > _MAX_NOISE_PEAK:
        raise InputError(
            f"{raw_scan.name}: the color images are not aligned with the depth images, and neither "
            "another color focal length nor a whole-frame offset aligns their edges. Color was "
            "probably recorded at other times than depth. Export synchronized pairs, with depth "
            "registered to color."
        )
    return conventions


def _build_view(frames: Sequence[RawFrame], sample: DepthSample, index: int) -> _EdgeView | None:
    """Return the edges of view `index` of `sample`, or None if it has too few or is corrupt."""
    depth, frame_index = sample.depths[index], int(sample.frame_indices[index])
    hole_distances, nearest = ndimage.distance_transform_edt(depth <= 0, return_indices=True)
    gradients = _compute_gradients(np.log(depth[tuple(nearest)]), 1.0)
    magnitudes = np.abs(gradients)
    # A slanted plane has a high gradient too, but not above its local mean.
    is_edge = (magnitudes > 0.012) & (magnitudes > ndimage.uniform_filter(magnitudes, 9) + 0.004)
    y, x = np.add(np.nonzero((is_edge & (hole_distances < 3))[4:-4, 4:-4]), 4)
    if len(x) < _MIN_EDGE_PIXELS or (color_edges := _read_color_edges(frames, frame_index)) is None:
        return None
    depth_edges = gradients[y, x] ** 2 / (magnitudes[y, x] ** 2 + 0.02**2)
    frame = frames[frame_index]
    K_color = resize_intrinsics(frame.K_color, frame.color.size, SAMPLE_SIZE)
    pixels = np.c_[x, y, np.ones_like(x)] @ (K_color @ np.linalg.inv(sample.K[index]))[:2].T
    return _EdgeView(frame_index, color_edges, depth_edges / np.linalg.norm(depth_edges), pixels)


def _read_color_edges(frames: Sequence[RawFrame], index: int) -> np.ndarray | None:
    """Return the contrast-normalized edge map, or None if the frame is absent or corrupt."""
    if 0 <= index < len(frames):
        with suppress(OSError, SyntaxError), frames[index].color.load_pixels() as image:
            image.draft("L", SAMPLE_SIZE)
            gray = image.convert("L").resize(SAMPLE_SIZE, Image.Resampling.BILINEAR)
            gradients = _compute_gradients(np.asarray(gray, np.float32), 0.8)
            magnitudes = np.abs(gradients)
            local_means = ndimage.uniform_filter(magnitudes, 15)
            return gradients**2 / (magnitudes**2 + 2 * local_means**2 + 1)
    return None


def _compute_gradients(image: Float[np.ndarray, "h w"], sigma: float) -> Complex[np.ndarray, "h w"]:
    y_gradients, x_gradients = np.gradient(ndimage.gaussian_filter(image, sigma))
    return x_gradients + 1j * y_gradients


def _warp_pixels(pixels: np.ndarray, warps: np.ndarray) -> np.ndarray:
    """A warp is a log zoom in x and y about the image center, then a shift in units of 100."""
    zooms, shifts = np.exp(warps[..., None, :2]), 100 * warps[..., None, 2:]
    return (pixels - _IMAGE_CENTER) * zooms + _IMAGE_CENTER + shifts


def _warp_intrinsics(K: np.ndarray, frame: RawFrame, warp: np.ndarray) -> np.ndarray:
    origin = _warp_pixels(np.zeros((1, 2)), warp)[0]
    K = make_intrinsics(*np.exp(warp[:2]), *origin) @ resize_intrinsics(
        K, frame.color.size, SAMPLE_SIZE
    )
    return resize_intrinsics(K, SAMPLE_SIZE, frame.color.size)


def _correlate_edges(views: Sequence[_EdgeView], warps: np.ndarray, stride: int = 1) -> np.ndarray:
    """Return the mean edge correlation under each of the (..., 4) `warps`."""
    total = np.zeros(warps.shape[:-1])
    for view in views:
        pixels = _warp_pixels(view.pixels[::stride], warps)
        coordinates = pixels[..., 1], pixels[..., 0]
        color_edges = ndimage.map_coordinates(view.color_edges, coordinates, order=int(stride == 1))
        total += (color_edges @ view.depth_edges[::stride].conj()).real
    return total / len(views)


def _fit_warp(views: Sequence[_EdgeView]) -> Float[np.ndarray, "4"]:
    """Search a grid of zooms and shifts on blurred edges, then refine all four parameters."""
    shifts = np.linspace(-0.18, 0.18, 7)
    grid = np.array(list(product(np.linspace(-0.72, 0.72, 37), shifts, shifts)))[:, [0, 0, 1, 2]]
    blurred_views = [
        replace(view, color_edges=ndimage.gaussian_filter(view.color_edges, 2)) for view in views
    ]
    stride = max(2, sum(len(view.pixels) for view in views) // 1500)
    warp = grid[_correlate_edges(blurred_views, grid, stride).argmax()]
    options = {"initial_simplex": warp + 0.025 * np.eye(5, 4), "xatol": 1e-3, "fatol": 0.01}
    return optimize.minimize(
        lambda warp: -_correlate_edges(views, warp), warp, method="Nelder-Mead", options=options
    ).x


def _find_correlation_peaks(
    views: Sequence[_EdgeView], warp: np.ndarray, radius: int
) -> tuple[float, float]:
    """Correlate each view's edges over all shifts.

    Returns the median peak in standard deviations, and the fraction of views that nearly reach
    their peak within `radius` of no shift.
    """
    windows = [np.ix_(*[np.arange(-limit, limit + 1)] * 2) for limit in (_MAX_SHIFT, radius)]
    maxima = []
    for view in views:
        pixels = _warp_pixels(view.pixels, warp).round().astype(int)
        in_image = ((pixels >= 0) & (pixels < SAMPLE_SIZE)).all(axis=1)
        depth_edges = np.zeros_like(view.color_edges)
        depth_edges[pixels[in_image, 1], pixels[in_image, 0]] = view.depth_edges[in_image]
        correlation = fft.ifft2(fft.fft2(view.color_edges) * fft.fft2(depth_edges).conj()).real
        correlation /= correlation.std() + 1e-9
        maxima.append([correlation[window].max() for window in windows])
    peaks, local_peaks = np.transpose(maxima)
    return float(np.median(peaks)), float(np.mean(local_peaks >= 0.85 * peaks))
