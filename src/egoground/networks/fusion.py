"""Multi-view fusion: image features at 3D points, averaged over the views that observe them."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from egoground.networks.inputs import Cameras
from egoground.networks.projection import is_occluded, pixels_to_uv, project_to_pixels


@dataclass(frozen=True, eq=False)
class PointProjections:
    """One entry per (point, view) pair, sorted by point."""

    point_index: Int[Tensor, "entries"]
    view_index: Int[Tensor, "entries"]
    uv: Float[Tensor, "entries 2"]
    """Normalized image coordinates, from 0 to 1."""
    view_counts: Int[Tensor, "points"]
    """The number of views in which each point is visible."""

    def average_features(
        self,
        features: Float[Tensor, "views h w channels"],
        cells: Int[Tensor, "entries k 2"],
        weights: Float[Tensor, "#entries k"],
    ) -> Float[Tensor, "points channels"]:
        """Sum `features` at each entry's `cells` with `weights`, and average over the views."""
        view_count, height, width, channel_count = features.shape
        indices = (self.view_index[:, None] * height + cells[..., 1]) * width + cells[..., 0]
        view_counts = self.view_counts[self.point_index, None]
        weights = (weights * (view_counts > 0) / view_counts.clamp(min=1)).to(features.dtype)
        point_indices = torch.arange(len(self.view_counts), device=indices.device)
        offsets = torch.searchsorted(self.point_index, point_indices) * indices.shape[1]
        table = features.reshape(view_count * height * width, channel_count)
        return F.embedding_bag(
            indices.flatten(), table, offsets, mode="sum", per_sample_weights=weights.flatten()
        )


def project_to_views(
    cameras: Cameras, points: Float[Tensor, "n 3"], tolerance_m: float | None
) -> PointProjections:
    """Project `points` into the views in which they are at most `tolerance_m` behind the surface.

    `tolerance_m=None` disables the occlusion test.
    """
    pixels, depths_m = project_to_pixels(cameras.P_color, points)
    uv = pixels_to_uv(pixels, cameras.color_size)
    is_visible = _is_in_frustum(uv, depths_m)
    if tolerance_m is not None:
        surface_depths_m = _sample_surface_depths(cameras, points.detach())
        is_visible &= ~is_occluded(depths_m, surface_depths_m, tolerance_m)
    point_index, view_index = is_visible.T.nonzero().T.contiguous()
    view_counts = is_visible.sum(dim=0)
    return PointProjections(point_index, view_index, uv[view_index, point_index], view_counts)


def sample_bilinear(
    features: Float[Tensor, "views h w channels"], projections: PointProjections
) -> Float[Tensor, "points channels"]:
    """Differentiable in `features` and in the points. A point visible in no view gets zeros."""
    map_size = projections.uv.new_tensor(features.shape[2:0:-1])
    coords = (projections.uv * map_size - 0.5)[:, None]
    corners = coords.detach().floor() + coords.new_tensor([[0, 0], [1, 0], [0, 1], [1, 1]])
    weights = 1 - (coords - corners).abs()
    cells = corners.clamp(min=0).minimum(map_size - 1).long()
    return projections.average_features(features, cells, weights[..., 0] * weights[..., 1])


def sample_nearest_official(
    features: Float[Tensor, "views h w channels"], cameras: Cameras, points: Float[Tensor, "n 3"]
) -> Float[Tensor, "n channels"]:
    """Sample as the official code does: the nearest cell, with `align_corners=True`.

    A point up to half a cell outside an image adds that view's feature to the sum, but the view
    does not count in the mean's denominator.
    """
    pixels, depths_m = project_to_pixels(cameras.P_color, points)
    uv = pixels / cameras.color_size[:, None]
    max_cell = uv.new_tensor(features.shape[2:0:-1]) - 1
    cells = (uv * max_cell).round()
    in_bounds = (cells >= 0) & (cells <= max_cell)
    point_index, view_index = (in_bounds[..., 0] & in_bounds[..., 1]).T.nonzero().T.contiguous()
    view_counts = _is_in_frustum(uv, depths_m).sum(dim=0)
    projections = PointProjections(
        point_index, view_index, uv[view_index, point_index], view_counts
    )
    entry_cells = cells[view_index, point_index, None].long()
    return projections.average_features(features, entry_cells, uv.new_ones(1, 1))


def _is_in_frustum(uv: Tensor, depths_m: Tensor) -> Bool[Tensor, "views n"]:
    in_bounds = (uv > 0) & (uv < 1)
    return in_bounds[..., 0] & in_bounds[..., 1] & (depths_m > 0)


def _sample_surface_depths(
    cameras: Cameras, points: Float[Tensor, "n 3"]
) -> Float[Tensor, "views n"]:
    """Return each view's measured depth along the ray to each point; 0 where it is invalid."""
    _, height, width = cameras.depth_m.shape
    columns, rows = project_to_pixels(cameras.P_depth, points)[0].round().unbind(dim=-1)
    indices = rows.clamp(0, height - 1).long() * width + columns.clamp(0, width - 1).long()
    return cameras.depth_m.flatten(1).gather(1, indices)
