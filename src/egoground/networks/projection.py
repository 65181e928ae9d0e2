"""Batched projection of room-frame points into views, and the depth-map occlusion test."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from egoground.geometry.transforms import transform_points


def project_to_pixels(
    P: Float[Tensor, "*b views 3 4"], points: Float[Tensor, "*#b n 3"], min_depth_m: float = 1e-3
) -> tuple[Float[Tensor, "*b views n 2"], Float[Tensor, "*b views n"]]:
    """Return (column, row) and depth. The perspective division clamps depth to `min_depth_m`."""
    with torch.autocast(points.device.type, enabled=False):  # half precision errs by pixels
        homogeneous = transform_points(P, points.float())
    return homogeneous[..., :2] / homogeneous[..., 2:].clamp(min=min_depth_m), homogeneous[..., 2]


def pixels_to_uv(
    pixels: Float[Tensor, "*b n 2"], image_size: Float[Tensor, "*b 2"]
) -> Float[Tensor, "*b n 2"]:
    """Normalize pixel coordinates so that the image's edges are at 0 and 1."""
    return (pixels + 0.5) / image_size[..., None, :]


def sample_depth_maps(
    depth_m: Float[Tensor, "views h w"], uv: Float[Tensor, "views n 2"]
) -> Float[Tensor, "views n"]:
    """Return the depth of the pixel nearest to each `uv`, or 0 outside the image."""
    grid = 2 * uv[:, None] - 1
    return F.grid_sample(depth_m[:, None], grid, "nearest", align_corners=False)[:, 0, 0]


def is_occluded(
    depths_m: Tensor, surface_depths_m: Tensor, tolerance_m: Tensor | float
) -> Bool[Tensor, "..."]:
    """Test for points more than `tolerance_m` behind the surface. Surface depth 0 is unknown."""
    return (surface_depths_m != 0) & (depths_m > surface_depths_m + tolerance_m)
