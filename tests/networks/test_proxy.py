"""ProxyTransformation's paper form, compared with a per-cluster reference implementation."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from egoground import open_scan
from egoground.align import align_views
from egoground.networks.config import ProxyConfig
from egoground.networks.grounding import PROXY_CLASSES
from egoground.networks.inputs import scene_input
from egoground.networks.presets import PRESETS
from egoground.networks.proxy_transformation.attention import ProxyAttention
from egoground.networks.proxy_transformation.clustering import DeformablePointClustering
from egoground.networks.proxy_transformation.transformation import ProxyTransformation
from support.tiny_networks import (
    make_random_words,
    make_room_scene,
    make_tiny_config,
    perturb_weights,
)

CONFIG = make_tiny_config("proxy")
NUM_HEADS = CONFIG.heads


def make_module_and_inputs(**overrides):
    torch.manual_seed(0)
    config = replace(CONFIG, proxy=replace(CONFIG.proxy, **overrides))
    module = PROXY_CLASSES[config.proxy.form](config).eval()
    points = make_room_scene(CONFIG).points_room
    return module, points, torch.randn(4, 1, 1, 16), make_random_words([3, 5], 32)


def transform_cloud(module, points, feature_maps, words):
    return module(module.encode([points], [feature_maps]), words, [0] * len(words.mask))


def run_reference_attention(layer, x, proxies):
    def compute_weights(queries, keys):
        return (queries @ keys.T / queries.shape[1] ** 0.5).softmax(dim=1)

    def split_heads(*tensors):
        return zip(*(tensor.chunk(NUM_HEADS, dim=1) for tensor in tensors), strict=True)

    context = proxies if layer.mode == "cross" else x
    qkv = (layer.query(x), layer.key(context), layer.value(context))
    if layer.mode == "proxy":
        heads = split_heads(*qkv, layer.proxy(proxies))
        outputs = [compute_weights(Q, P) @ compute_weights(P, K) @ V for Q, K, V, P in heads]
    else:
        outputs = [compute_weights(Q, K) @ V for Q, K, V in split_heads(*qkv)]
    return layer.out(torch.cat(outputs, dim=1))


def run_reference_stack(stack, x, cell_indices, proxies):
    for block in stack.blocks:
        table = F.interpolate(block.bias.table[None], (6, 6), mode="bilinear")[0]
        x = x + (table + block.bias.column + block.bias.row).flatten(1)[cell_indices, :32]  # Eq. 5
        x = x + run_reference_attention(block.attention, block.norm1(x), proxies)  # Eqs. 2, 6, 7
        x = x + block.feed_forward(block.norm2(x))  # Eq. 8
    return stack.norm(x)


def run_reference_transformation(module, points, feature_maps, text):
    config, offset_net = module.clustering.config, module.clustering.offset_net

    def find_members(center):
        distances = (points - center).norm(dim=1)
        indices = distances.argsort()[: config.cluster_points]
        return indices[distances[indices] < config.radius_m]

    def encode_members(point_net, center):
        member_points = points[find_members(center)]
        return point_net.linear(torch.cat([member_points - center, member_points], dim=1)).relu()

    min_corner, max_corner = points.aminmax(dim=0)
    centers = []
    for cell in np.ndindex(4, 4, 4):  # Eq. 3: in a room this small, the margin is half a cell
        center = min_corner + (torch.tensor(cell) + 0.5) * (max_corner - min_corner) / 4
        mean_feature = encode_members(offset_net[0], center).mean(dim=0).nan_to_num()
        offset = config.max_offset_m * offset_net[1](mean_feature).tanh()
        centers.append((center + offset).clamp(min_corner, max_corner))  # Eq. 4
    centers = torch.stack(centers)
    nonempty_cells = [cell for cell in range(64) if len(find_members(centers[cell]))]
    cells = nonempty_cells[:1]
    while len(cells) < int(64 * 0.4):  # farthest point sampling
        distances = torch.cdist(centers[nonempty_cells], centers[cells]).amin(dim=1)
        cells.append(nonempty_cells[distances.argmax()])

    features = torch.stack([encode_members(module.point_net, c).amax(0) for c in centers[cells]])
    image_proxies = module.view_pool(feature_maps) if module.view_pool else None
    text_features = run_reference_stack(module.text_stack, features, cells, text)
    image_features = run_reference_stack(module.image_stack, features, cells, image_proxies)
    translations = 0.1 * module.translation_head.linear(text_features)
    matrices = torch.eye(3) + 0.1 * module.matrix_head.linear(image_features).view(-1, 3, 3)
    destinations = {}
    for center, translation, matrix in zip(centers[cells], translations, matrices, strict=True):
        for index in find_members(center).tolist():
            destination = matrix @ (points[index] - center) + center + translation  # Eq. 15
            destinations.setdefault(index, []).append(destination)
    assert any(len(positions) > 1 for positions in destinations.values())
    return torch.stack(
        [torch.stack(destinations.get(i, [point])).mean(dim=0) for i, point in enumerate(points)]
    )


@pytest.mark.parametrize("attention", ["proxy", "self", "cross"])
@torch.no_grad()
def test_transformation_matches_reference(attention):
    module, points, feature_maps, words = make_module_and_inputs(
        attention=attention, cluster_points=40
    )
    # The room is symmetric, so add noise to break ties between a cluster's k-th neighbors.
    points = points + 0.01 * torch.randn_like(points)
    clouds = transform_cloud(perturb_weights(module, 1.0), points, feature_maps, words)
    for cloud, text, mask in zip(clouds, words.features, words.mask, strict=True):
        assert (cloud - points).norm(dim=1).max() > 0.05
        expected = run_reference_transformation(module, points, feature_maps, text[mask])
        assert_close(cloud, expected, atol=1e-5, rtol=0)


def test_transformation_is_identity_at_initialization():
    module, points, feature_maps, words = make_module_and_inputs()
    assert torch.equal(transform_cloud(module, points, feature_maps, words)[0], points)


@pytest.mark.parametrize("form", ["paper", "released"])
@pytest.mark.parametrize(
    "config_override",
    [
        {"grid_prior": False},
        {"offsets": False},
        {"attention": "self"},
        {"attention": "cross"},
        {"grid": 5},
        {"drop_ratio": 0.1},
        {"drop_ratio": 0.9},
        {"max_offset_m": 0.1},
        {"drop": "random"},
        {"gather": "knn"},
        {"bias": False},
    ],
)
def test_ablation_option_changes_output_and_has_finite_gradients(form, config_override):
    default_module, *inputs = make_module_and_inputs(form=form)
    module = make_module_and_inputs(form=form, **config_override)[0]
    shapes = {name: tensor.shape for name, tensor in module.state_dict().items()}
    compatible_state = {
        name: tensor
        for name, tensor in perturb_weights(default_module).state_dict().items()
        if shapes.get(name) == tensor.shape
    }
    module.load_state_dict(compatible_state, strict=False)
    cloud = transform_cloud(module, *inputs)[0]
    assert not torch.equal(cloud, transform_cloud(default_module, *inputs)[0])
    assert torch.equal(cloud, transform_cloud(module, *inputs)[0])
    cloud.square().sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in module.parameters())


@pytest.mark.parametrize("extent_m", [0.3, 3, 30])
def test_grid_prior_lies_inside_cloud_bounds(extent_m):
    points = torch.rand(500, 3) * extent_m
    centers = DeformablePointClustering(ProxyConfig(), 8).build_grid_prior(points)
    assert ((centers > points.amin(dim=0)) & (centers < points.amax(dim=0))).all()
    assert (centers[-1] - centers[0] > 0.85 * extent_m).all()


def test_proxy_attention_flops_are_linear_unlike_self_attention():
    def count_flops(mode, cluster_count):
        layer = ProxyAttention(ProxyConfig(attention=mode), 32, NUM_HEADS)
        x, proxies = torch.zeros(1, cluster_count, 32), torch.zeros(1, 12, 32)
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            layer(x, proxies, torch.ones(1, 12).bool())
        return counter.get_total_flops()

    assert np.diff([count_flops("proxy", count) for count in (100, 200, 300)], 2) == 0
    assert np.diff([count_flops("self", count) for count in (100, 200, 300)], 2) > 0


@torch.no_grad()
def test_local_clusters_displace_over_ten_percent_of_real_scan(reference_data_directory):
    scan, config = open_scan(reference_data_directory / "captures" / "office"), PRESETS["proxy"]
    views = [frame.decode() for frame in scan.frames[::5]]
    T_room_world = align_views(views)
    views_room = [view.transform(T_room_world) for view in views]
    points = scene_input(views_room, config.input, np.random.default_rng(0)).points_room
    torch.manual_seed(0)
    module = perturb_weights(ProxyTransformation(config)).eval()
    scenes = module.encode([points], [torch.randn(4, 15, 15, 512)])
    [cloud] = module(scenes, make_random_words([9], 256), [0])
    displaced_fraction = ((cloud - points).norm(dim=1) > 0.005).float().mean()
    assert len(cloud) == 100_000
    assert displaced_fraction > 0.1
    clusters = scenes.retained[0].clusters
    radii_m = (clusters.member_points - clusters.centers[:, None]).norm(dim=-1)
    assert radii_m[clusters.members >= 0].max() < 0.5
