"""Vision2D Cross Attention (section 2.3.2)."""

from collections.abc import Sequence

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from egoground.geometry.rotations import euler_to_matrix
from egoground.networks.config import NetworkConfig
from egoground.networks.fusion import project_to_views, sample_bilinear
from egoground.networks.layers import MultiheadAttention, TokenFeatures, build_zero_linear
from egoground.networks.scene_encoder import EncodedViews

_OCCLUSION_TOLERANCE_M = 0.5
"""A sampling point this far behind a surface may still be inside the visible object."""


class Vision2DCrossAttention(nn.Module):
    """Each query predicts 3D sampling points and attends to their image features."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        assert config.spatio_aware
        self.point_count = config.spatio_aware.image_points
        self.uses_box_frame = config.spatio_aware.image_offsets == "box"
        self.tolerance_m = None if config.fusion.occlusion_m is None else _OCCLUSION_TOLERANCE_M
        self.offsets = build_zero_linear(config.width, 3 * self.point_count)
        nn.init.uniform_(self.offsets.bias, -0.5, 0.5)
        self.level_logits = build_zero_linear(config.width, 4 * self.point_count)
        # Sampling is linear, so projecting the samples equals projecting the much larger maps.
        self.levels = nn.ModuleList(nn.Linear(c, config.width) for c in config.image.widths)
        self.attention = MultiheadAttention(config.width, config.heads)
        self.norm = nn.LayerNorm(config.width)

    def forward(
        self,
        x: TokenFeatures,
        query_pos: TokenFeatures,
        reference_points_m: Float[Tensor, "s q 3"],
        boxes: Float[Tensor, "s q 9"],
        views: Sequence[EncodedViews],
        sentence_counts: list[int],
    ) -> TokenFeatures:
        """`sentence_counts[i]` consecutive sentences sample `views[i]`."""
        points = self._compute_sampling_points(x, reference_points_m, boxes).split(sentence_counts)
        level_features, masks = zip(*map(self._sample_features, points, views), strict=True)
        level_weights = self.level_logits(x).view(-1, 4, 1).softmax(dim=1)
        features = (level_weights * torch.cat(level_features)).sum(dim=1)
        features = features.view(-1, self.point_count, x.shape[2])
        is_visible = torch.cat(masks).view(-1, self.point_count)
        any_visible = is_visible.any(dim=1, keepdim=True)
        queries = (x + query_pos).flatten(0, 1)[:, None]
        residual = self.attention(queries, features, features, is_visible | ~any_visible)[:, 0]
        return self.norm(x + (residual * any_visible).view(x.shape))

    def _compute_sampling_points(
        self, x: TokenFeatures, reference_points_m: Tensor, boxes: Tensor
    ) -> Float[Tensor, "s q points 3"]:
        """Eq. 5."""
        offsets = self.offsets(x).float().unflatten(2, (self.point_count, 3))
        if not self.uses_box_frame:
            return reference_points_m[:, :, None] + offsets
        center, size, angles = boxes.split(3, dim=-1)
        return center[:, :, None] + (offsets * size[:, :, None]) @ euler_to_matrix(angles).mT

    def _sample_features(
        self, points: Tensor, views: EncodedViews
    ) -> tuple[Float[Tensor, "n 4 embed_dim"], Bool[Tensor, "n"]]:
        """Return the features of `points` on each level, and whether any view observes them."""
        projections = project_to_views(views.cameras, points.flatten(0, 2), self.tolerance_m)
        features = [
            linear(sample_bilinear(feature_map, projections))
            for linear, feature_map in zip(self.levels, views.feature_maps, strict=True)
        ]
        return torch.stack(features, dim=1), projections.view_counts > 0
