"""SpatioAwareGrounding3D's modules, compared with per-query reference implementations."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from egoground.geometry.rotations import euler_to_matrix
from egoground.networks.config import FusionConfig, SpatioAwareConfig
from egoground.networks.layers import MultiheadAttention
from egoground.networks.scene_encoder import EncodedViews
from egoground.networks.spatio_aware.enhancer import VisualLanguageEnhancerLayer
from egoground.networks.spatio_aware.spatial_condition_attention import (
    SpatialConditionAttentionBias,
    compute_pairwise_spatial_features,
)
from egoground.networks.spatio_aware.vision2d_cross_attention import Vision2DCrossAttention
from support.tiny_networks import (
    make_room_scene,
    make_tiny_config,
    perturb_weights,
    render_test_room,
)


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def test_enhancer_applies_softmax_to_shared_logits_in_both_directions():
    layer = perturb_weights(VisualLanguageEnhancerLayer(8), 2.0).eval()
    scene, text = torch.randn(1, 7, 8), torch.randn(2, 4, 8)
    new_scene, new_text = layer(scene, text, torch.arange(4) < torch.tensor([[4], [2]]))
    for index, length in enumerate((4, 2)):
        x_scene, x_text = layer.scene.norm(scene[0]), layer.text.norm(text[index, :length])
        scene_qk, text_qk = layer.scene.match(x_scene), layer.text.match(x_text)
        scene_heads, text_heads = [], []
        for channels in torch.arange(32).chunk(4):
            logits = scene_qk[:, channels] @ text_qk[:, channels].T / 8**0.5
            scene_heads.append(logits.softmax(dim=1) @ layer.text.value(x_text)[:, channels])
            text_heads.append(logits.softmax(dim=0).T @ layer.scene.value(x_scene)[:, channels])
        for branch, x, head_outputs, actual in (
            (layer.scene, x_scene, scene_heads, new_scene[index]),
            (layer.text, x_text, text_heads, new_text[index, :length]),
        ):
            x = x + branch.gain * branch.out(torch.cat(head_outputs, dim=1))
            assert_close(actual, branch.final_norm(x + branch.feed_forward(x)), atol=1e-4, rtol=0)


def test_spatial_condition_attention_matches_equations_1_to_4():
    bias = SpatialConditionAttentionBias(make_tiny_config("spatio-aware"))
    attention = MultiheadAttention(32, 2)
    x, sentence_embedding, points = (
        torch.randn(2, 5, 32),
        torch.randn(2, 1, 32),
        torch.randn(2, 5, 3),
    )
    pair_features = compute_pairwise_spatial_features(points, "distance")
    actual = attention(x, x, x, bias(x, sentence_embedding, pair_features))
    for s in range(2):
        d = torch.cdist(points[s], points[s])
        g = bias.weigh(sentence_embedding[s] + x[s]).view(5, 2, 2)  # Eq. 2
        projections = (attention.query, attention.key, attention.value)
        Q, K, V = (projection(x[s]).view(5, 2, 16) for projection in projections)
        head_outputs = torch.zeros(5, 2, 16)
        for i in range(5):
            f = torch.stack([d[i], d[i] / d.max()], dim=1)  # Eq. 1
            for h in range(2):
                relevance = (g[i, h] * f * g[:, h]).sum(dim=1)  # Eq. 3
                weights = relevance.sigmoid() * (K[:, h] @ Q[i, h] / 4).exp()
                head_outputs[i, h] = weights / weights.sum() @ V[:, h]  # Eq. 4
        assert_close(actual[s], attention.out(head_outputs.flatten(1)), atol=1e-4, rtol=0)


def test_direction_features_match_known_values():
    points = torch.tensor([[[3.0, 4, 12], [0, 0, 0]]])
    features = compute_pairwise_spatial_features(points, "direction")[0]
    assert_close(features[:, 0, 1], torch.tensor([1, 12 / 13, 5 / 13, 4 / 5, 3 / 5]))
    assert_close(features[:, 1, 0], torch.tensor([1, -12 / 13, 5 / 13, -4 / 5, -3 / 5]))


def sample_reference_features(feature_map, point):
    """Return the mean feature over the views that contain `point`, or None if there is none."""
    samples = []
    for view, features in zip(render_test_room()[0], feature_map, strict=True):
        T_cam_world = torch.tensor(view.T_world_cam).float().inverse()
        x, y, z, _ = T_cam_world @ F.pad(point, (0, 1), value=1)
        (fx, _, cx), (_, fy, cy), _ = view.K_color.tolist()
        uv = torch.stack([(fx * x / z + cx + 0.5) / 96, (fy * y / z + cy + 0.5) / 72])
        if z > 0 and uv.min() > 0 and uv.max() < 1:
            image, grid = features.movedim(2, 0)[None], (2 * uv - 1).view(1, 1, 1, 2)
            samples.append(F.grid_sample(image, grid, "bilinear", "border", False).flatten())
    return torch.stack(samples).mean(dim=0) if samples else None


@pytest.mark.parametrize("offset_mode", ["metres", "box"])
def test_vision2d_cross_attention_samples_points_of_equation_5(offset_mode):
    config = make_tiny_config(
        "spatio-aware",
        spatio_aware=SpatioAwareConfig(image_offsets=offset_mode),
        fusion=FusionConfig(occlusion_m=None),
    )
    layer = perturb_weights(Vision2DCrossAttention(config), 0.5)
    feature_maps = [torch.randn(4, height, height + 1, 16) for height in (8, 4, 2, 1)]
    x, query_pos = torch.randn(1, 12, 32), torch.randn(1, 12, 32)
    reference_points = torch.rand(1, 12, 3) * 3
    reference_points[0, :2] = torch.tensor([[0, 0, 50], [1.5, 1.5, 0.4]])  # in no view; in all
    boxes = torch.cat([reference_points + 0.1, torch.rand(1, 12, 6)], dim=2)
    views = EncodedViews(feature_maps, make_room_scene(config).cameras)
    actual = layer(x, query_pos, reference_points, boxes, [views], [1])[0]

    expected, visible_counts = [], set()
    query_inputs = zip(x[0], query_pos[0], reference_points[0], boxes[0], strict=True)
    for query, position, reference_point, box in query_inputs:
        samples = []
        level_weights = layer.level_logits(query).view(3, 4).softmax(dim=1)
        for offset, weights in zip(layer.offsets(query).view(3, 3), level_weights, strict=True):
            point = reference_point + offset
            if offset_mode == "box":
                point = box[:3] + euler_to_matrix(box[6:]) @ (offset * box[3:6])
            features = [sample_reference_features(level, point) for level in feature_maps]
            if features[0] is not None:
                samples.append(sum(weights[i] * layer.levels[i](features[i]) for i in range(4)))
        visible_counts.add(len(samples))
        if samples:
            keys = torch.stack(samples)[None]
            query = query + layer.attention((query + position)[None, None], keys, keys)[0, 0]
        expected.append(layer.norm(query))
    assert {0, 3} < visible_counts
    outputs, grad_output = (actual, torch.stack(expected)), torch.randn(12, 32)
    assert_close(*outputs, atol=1e-4, rtol=0)
    grads = (torch.autograd.grad(output, layer.offsets.weight, grad_output) for output in outputs)
    assert_close(*grads, atol=1e-3, rtol=1e-3)
