"""Conversion of decoded views to the input tensors of a network."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, UInt8
from torch import Tensor

from egoground.errors import InputError
from egoground.geometry.cameras import compute_pixel_rays, resize_intrinsics
from egoground.geometry.transforms import transform_points
from egoground.networks.config import InputConfig
from egoground.rgbd.scan import View

_DEPTH_SIZE_PX = 160


@dataclass(frozen=True, eq=False)
class Cameras:
    """Each P maps a room-frame point (x, y, z, 1) to (column · depth, row · depth, depth)."""

    P_color: Float[Tensor, "views 3 4"]
    color_size: Float[Tensor, "views 2"]
    """Width and height, in the pixels of `P_color`. Feature maps span that image."""
    P_depth: Float[Tensor, "views 3 4"]
    depth_m: Float[Tensor, "views h w"]
    """Downsampled depth maps for the occlusion test."""


@dataclass(frozen=True, eq=False)
class ViewDetections:
    """A frozen detector's boxes in each view; see `backbones.owlvit.detector.ImageDetections`."""

    xyxy: Float[Tensor, "views k 4"]
    embedding: Float[Tensor, "views k d"]


@dataclass(frozen=True, eq=False)
class SceneInput:
    points_room: Float[Tensor, "n 3"]
    """In random order, which pruning and clustering use to break ties."""
    images: UInt8[Tensor, "views h w 3"]
    cameras: Cameras
    feature_maps: Sequence[Float[Tensor, "views _ _ _"]] | None = None
    """Four precomputed channels-last feature maps. If set, the image encoder does not run."""
    detections: ViewDetections | None = None

    def moved(self, A_new_room: Float[Tensor, "4 4"]) -> Self:
        """Apply the invertible affine augmentation `A_new_room`. Projections do not change."""
        A_room_new = A_new_room.inverse()
        cameras = replace(
            self.cameras,
            P_color=self.cameras.P_color @ A_room_new,
            P_depth=self.cameras.P_depth @ A_room_new,
        )
        points_new = transform_points(A_new_room, self.points_room)
        return replace(self, points_room=points_new, cameras=cameras)

    def to(self, device: torch.device) -> Self:
        def copy_to_device(tensors: Iterable[Tensor]) -> list[Tensor]:
            return [tensor.to(device) for tensor in tensors]

        return type(self)(
            self.points_room.to(device),
            self.images.to(device),
            Cameras(*copy_to_device(vars(self.cameras).values())),
            self.feature_maps and copy_to_device(self.feature_maps),
            self.detections and ViewDetections(*copy_to_device(vars(self.detections).values())),
        )


def scene_input(
    views_room: Sequence[View], config: InputConfig, rng: np.random.Generator
) -> SceneInput:
    """Sample `config.points` points from `views_room`, equally per view, and resize the images."""
    valid_views = [view for view in views_room if view.depth_m.any()]
    if not valid_views:
        raise InputError(
            f"No valid depth: the depth maps of frame {views_room[0].name} and of all other "
            "frames are zero."
        )
    points_per_view = -(-config.points // len(valid_views))
    with ThreadPoolExecutor(torch.get_num_threads()) as executor:
        view_rngs = rng.spawn(len(valid_views))
        clouds = executor.map(_sample_view_points, valid_views, repeat(points_per_view), view_rngs)
        points = np.concatenate(list(clouds))
        rgb_images = [view.rgb for view in views_room]
        images = torch.stack(list(executor.map(resize_image, rgb_images, repeat(config))))
    points = points[rng.permutation(len(points))[: config.points]]
    return SceneInput(torch.from_numpy(points).float(), images, build_cameras(views_room))


def sample_points_from_cameras(
    cameras: Cameras, point_count: int, rng: np.random.Generator
) -> Float[Tensor, "n 3"]:
    """Sample up to `point_count` room-frame points, uniformly over the valid pixels of all views.

    Training uses this on cached `cameras`, for which the full-resolution depth maps are not stored.
    """
    (view_indices, rows, columns), depths_m = _sample_depth_pixels(
        cameras.depth_m.numpy(), point_count, rng
    )
    if not len(depths_m):
        raise InputError("No valid depth: the depth maps of all sampled frames are zero.")
    homogeneous = np.stack([columns, rows, np.ones_like(rows)], axis=1) * depths_m[:, None]
    P = cameras.P_depth.numpy()
    inverses = np.linalg.inv(P[..., :3])[view_indices]
    points = np.einsum("nij,nj->ni", inverses, homogeneous - P[view_indices, :, 3])
    return torch.from_numpy(points).float()


def _sample_view_points(view: View, point_count: int, rng: np.random.Generator) -> np.ndarray:
    (rows, columns), depths_m = _sample_depth_pixels(view.depth_m, point_count, rng)
    rays = compute_pixel_rays(view.K_depth, np.stack([columns, rows], axis=1))
    return transform_points(view.T_world_cam, rays * depths_m[:, None])


def _sample_depth_pixels(
    depth_m: np.ndarray, pixel_count: int, rng: np.random.Generator
) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    """Return the per-axis indices and the depths of up to `pixel_count` distinct valid pixels."""
    valid_indices = np.flatnonzero(depth_m > 0)
    flat_indices = rng.choice(valid_indices, min(pixel_count, len(valid_indices)), replace=False)
    indices = np.unravel_index(flat_indices, depth_m.shape)
    return indices, depth_m[indices]


def resize_image(rgb: UInt8[np.ndarray, "h w 3"], config: InputConfig) -> Tensor:
    """Resize `rgb` to a square of `config.image_px`, without preserving the aspect ratio."""
    image = torch.from_numpy(rgb.copy())[None].permute(0, 3, 1, 2)
    image = F.interpolate(image, config.image_px, mode="bilinear", antialias=config.antialias)
    return image[0].permute(1, 2, 0)


def build_cameras(views_room: Sequence[View]) -> Cameras:
    """Stack the projection matrices of `views_room` and their depth maps, downsampled."""
    view_fields = []
    pixel_centers = (np.arange(_DEPTH_SIZE_PX) + 0.5) / _DEPTH_SIZE_PX
    for view in views_room:
        T_cam_room = np.linalg.inv(view.T_world_cam)[:3]
        height, width = view.depth_m.shape
        K_depth = resize_intrinsics(view.K_depth, (width, height), (_DEPTH_SIZE_PX, _DEPTH_SIZE_PX))
        rows, columns = (pixel_centers * height).astype(int), (pixel_centers * width).astype(int)
        color_size, depth_m = view.rgb.shape[1::-1], view.depth_m[rows][:, columns]
        view_fields.append((view.K_color @ T_cam_room, color_size, K_depth @ T_cam_room, depth_m))
    fields = zip(*view_fields, strict=True)
    return Cameras(*(torch.from_numpy(np.stack(arrays)).float() for arrays in fields))
