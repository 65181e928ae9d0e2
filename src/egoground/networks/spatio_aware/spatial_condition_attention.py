"""Spatial Condition Self-Attention (section 2.3.1), as a bias of the decoder's self-attention."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from egoground.networks.config import NetworkConfig
from egoground.networks.layers import TokenFeatures


def compute_pairwise_spatial_features(
    reference_points_m: Float[Tensor, "s q 3"], mode: str
) -> Float[Tensor, "s f q q"] | None:
    """Eq. 1 for each pair of queries. `mode` is `SpatioAwareConfig.spatial_attention`."""
    if mode == "off":
        return None
    dx, dy, dz = (reference_points_m[:, :, None] - reference_points_m[:, None]).unbind(dim=-1)
    distance_xy = (dx**2 + dy**2 + 1e-10).sqrt()
    distance = (dx**2 + dy**2 + dz**2 + 1e-10).sqrt()
    normalized_distance = distance / distance.amax(dim=(1, 2), keepdim=True)
    if mode == "distance":
        return torch.stack([distance, normalized_distance], dim=1)
    directions = [dz / distance, distance_xy / distance, dy / distance_xy, dx / distance_xy]
    return torch.stack([normalized_distance, *directions], dim=1)


class SpatialConditionAttentionBias(nn.Module):
    """Eqs. 2 to 4. Adding this log-sigmoid to the logits makes the softmax a sigsoftmax."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        assert config.spatio_aware
        self.num_heads = config.heads
        feature_count = 2 if config.spatio_aware.spatial_attention == "distance" else 5
        self.weigh = nn.Linear(config.width, config.heads * feature_count)

    def forward(
        self,
        x: TokenFeatures,
        sentence_embedding: Float[Tensor, "s 1 embed_dim"],
        pair_features: Float[Tensor, "s f q q"],
    ) -> Float[Tensor, "s heads q q"]:
        weights = self.weigh(sentence_embedding + x).mT.unflatten(1, (self.num_heads, -1))
        terms = (
            g[..., :, None] * feature[:, None] * g[..., None, :]
            for g, feature in zip(weights.unbind(dim=2), pair_features.unbind(dim=1), strict=True)
        )
        return F.logsigmoid(sum(terms, next(terms)))
