from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModel, ResNetConfig, ResNetForImageClassification

from egoground import InputError
from egoground.geometry.transforms import transform_points
from egoground.networks.backbones.resnet import ImageEncoder, normalize_images
from egoground.networks.backbones.text import TextEncoder
from egoground.networks.config import (
    ImageConfig,
    LossConfig,
    NetworkConfig,
    ProxyConfig,
    SpatioAwareConfig,
    TextConfig,
)
from egoground.networks.detection.losses import (
    DetectionTargets,
    assign_voxels_to_boxes,
    compute_detection_losses,
)
from egoground.networks.fusion import project_to_views, sample_bilinear
from egoground.networks.losses import (
    Target,
    compute_corner_distance,
    grounding_losses,
    split_box_params,
)
from support.tiny_networks import (
    make_room_scene,
    make_synthetic_tokens,
    make_tiny_config,
    make_tiny_network,
    perturb_weights,
    render_test_room,
)


@pytest.mark.parametrize("preset", ["baseline", "spatio-aware", "combined", "proxy-released"])
@torch.no_grad()
def test_batched_prediction_matches_single_sentence_predictions(preset):
    network = perturb_weights(make_tiny_network(preset)).eval()
    scene_a, scene_b = (make_room_scene(network.config, seed) for seed in (0, 1))
    camera_fields = {name: tensor[:3] for name, tensor in vars(scene_b.cameras).items()}
    cameras = replace(scene_b.cameras, **camera_fields)
    scene_b = replace(scene_b, images=scene_b.images[:3], cameras=cameras)
    actual = network([scene_a, scene_b], make_synthetic_tokens([3, 6, 4]), [2, 1])
    for index, (scene, length) in enumerate([(scene_a, 3), (scene_a, 6), (scene_b, 4)]):
        expected = network([scene], make_synthetic_tokens([length]), [1])
        assert_close(actual.scores[index].sort().values, expected.scores[0].sort().values)
        assert_close(actual.boxes[:, index].mean(dim=1), expected.boxes[:, 0].mean(dim=1))


@pytest.mark.parametrize("preset", ["proxy", "proxy-released"])
@torch.no_grad()
def test_prediction_contains_clouds_that_scene_encoder_receives(preset):
    network = perturb_weights(make_tiny_network(preset)).eval()
    encoding = network.encode([make_room_scene(network.config, seed) for seed in (0, 1)])
    tokens, encoder_clouds = make_synthetic_tokens([3, 6, 4]), []
    network.trunk.register_forward_pre_hook(lambda _, inputs: encoder_clouds.extend(inputs[0]))
    prediction = network.ground(encoding, tokens, [2, 1])
    assert prediction.samples.scene_index == [0, 0, 1]
    input_points = encoding.clusters.retained[0].clusters.points
    assert not torch.equal(prediction.moved_points[0], input_points)
    assert_close(prediction.moved_points, encoder_clouds, atol=0, rtol=0)
    assert_close(network.move_points(encoding, tokens, [2, 1]), encoder_clouds, atol=0, rtol=0)


@torch.no_grad()
def test_network_without_proxy_module_has_no_moved_points():
    network, tokens = make_tiny_network("baseline").eval(), make_synthetic_tokens([3])
    encoding = network.encode([make_room_scene(network.config)])
    assert network.ground(encoding, tokens, [1]).moved_points is None
    with pytest.raises(ValueError, match=r"config\.proxy is None"):
        network.move_points(encoding, tokens, [1])


@pytest.mark.parametrize("counts", [[2, 0], [2], [1, 2]])
@torch.no_grad()
def test_forward_rejects_invalid_sentence_counts(counts):
    network = make_tiny_network("baseline").eval()
    with pytest.raises(ValueError, match=r"scene_count=2.*batch size \(2\)"):
        network([make_room_scene(network.config)] * 2, make_synthetic_tokens([3, 4]), counts)


@torch.no_grad()
def test_precomputed_features_match_encoder_outputs():
    network = perturb_weights(make_tiny_network("combined")).eval()
    scene, tokens = make_room_scene(network.config), make_synthetic_tokens([4])
    feature_maps = network.trunk.image_encoder(scene.images)
    cached_scene = replace(scene, images=scene.images[:0], feature_maps=feature_maps)
    expected = network([scene], tokens, [1]).boxes
    assert torch.equal(network([cached_scene], network.text_encoder(tokens), [1]).boxes, expected)


@pytest.mark.parametrize(
    "config_args", [(2, "off", 0), (0, "distance", 0), (0, "direction", 0), (0, "off", 3)]
)
def test_single_spatio_aware_module_has_finite_gradients(config_args):
    network = make_tiny_network("baseline", spatio_aware=SpatioAwareConfig(*config_args))
    assert len(list(network.parameters())) > len(list(make_tiny_network("baseline").parameters()))
    prediction = network([make_room_scene(network.config)], make_synthetic_tokens([3, 4]), [2])
    boxes, token_mask = render_test_room()[1], torch.eye(4).bool()[:3]
    targets = [Target(boxes, token_mask), Target(boxes[:0], token_mask[:0])]  # three boxes; none
    losses = grounding_losses(prediction, targets, [boxes], network.config)
    sum(term.sum() for term in losses.values()).backward()
    assert all(p.grad.isfinite().all() for p in network.parameters() if p.requires_grad)


def test_affine_augmentation_preserves_projections():
    scene, feature_map = make_room_scene(make_tiny_config("baseline")), torch.randn(4, 6, 6, 5)
    A = torch.tensor([[-1.0, 0.2, 0, 0.3], [0.2, 1.0, 0, -1], [0, 0, 1.1, 0.1], [0, 0, 0, 1]])
    augmented_scene = scene.moved(A)
    assert_close(augmented_scene.points_room, transform_points(A, scene.points_room))
    expected, actual = (
        sample_bilinear(feature_map, project_to_views(s.cameras, s.points_room, 0.1))
        for s in (scene, augmented_scene)
    )
    assert ((expected - actual).abs().amax(dim=1) < 1e-3).float().mean() > 0.99


def test_project_to_views_excludes_occluded_point():
    cameras = make_room_scene(make_tiny_config("baseline")).cameras
    points = torch.tensor([[1.9, 1.9, 0.74], [1.5, 1.5, -0.5]])  # on the table; under the floor
    assert project_to_views(cameras, points, None).view_counts.tolist() == [4, 4]
    assert project_to_views(cameras, points, 0.1).view_counts.tolist() == [4, 0]


@pytest.mark.parametrize("bottleneck", [False, True])
def test_image_encoder_matches_transformers_resnet(tmp_path, bottleneck):
    widths, blocks = (16, 32, 48, 64), (2, 1, 2, 1)
    layer_type = "bottleneck" if bottleneck else "basic"
    reference = ResNetForImageClassification(
        ResNetConfig(embedding_size=16, hidden_sizes=widths, depths=blocks, layer_type=layer_type)
    )
    images = torch.randint(256, (3, 64, 64, 3), dtype=torch.uint8)
    pixels = normalize_images(images).movedim(3, 1)
    perturb_weights(reference)(pixels)  # updates the batch norm statistics
    reference.eval().save_pretrained(tmp_path)
    encoder = ImageEncoder(ImageConfig(None, 16, widths, blocks, bottleneck)).eval()
    encoder.load_pretrained(str(tmp_path))
    hidden_states = reference(pixels, output_hidden_states=True).hidden_states[1:]
    expected = [feature_map.movedim(1, 3) for feature_map in hidden_states]
    assert_close(encoder(images), expected, atol=1e-3, rtol=1e-4)
    with torch.no_grad():  # batch norm folded into the convolutions
        assert_close(encoder(images), expected, atol=1e-3, rtol=1e-4)
    with pytest.raises(InputError, match="not a ResNet of the shape"):
        ImageEncoder(ImageConfig()).load_pretrained(str(tmp_path))


def test_clip_text_encoder_loads_by_name_and_pools_last_token(caplog):
    model_name = "google/owlvit-base-patch32"
    encoder = TextEncoder(TextConfig(model_name))
    tokens = encoder.tokenize(["A red chair!", "the chair " * 20])
    assert tokens.mask.sum(dim=1).tolist() == [6, 16]
    assert "first 16 tokens of 'the chair" in caplog.text and "red chair" not in caplog.text
    assert tokens.ids[0, 4] == 256  # CLIP's "!", which is OWL-ViT's padding token
    assert tokens.covering(0, [(2, 11)]).nonzero().flatten().tolist() == [2, 3]
    reference = AutoModel.from_pretrained(model_name).text_model
    expected = reference(tokens.ids, tokens.mask).pooler_output
    assert_close(encoder(tokens).sentence_embedding[:, 0], expected)


def test_corner_distance_of_equivalent_and_collapsed_boxes():
    box = split_box_params(torch.tensor([0, 0, 0, 2, 4, 6, 0, 0, 0.0]))
    equivalent_box = split_box_params(torch.tensor([0, 0, 0, 4, 2, 6, np.pi / 2, 0, 0]))
    collapsed_box = split_box_params(torch.tensor([1, 2, 3, 0, 0, 0, 0, 0, 0.0]))
    assert compute_corner_distance(equivalent_box, box, LossConfig()) < 1e-5
    assert compute_corner_distance(collapsed_box, box, LossConfig(corners="one way")) == 0
    assert compute_corner_distance(collapsed_box, box, LossConfig()) == 3


def test_voxel_assignment_matches_reference():
    torch.manual_seed(0)
    level_index = torch.arange(4).repeat_interleave(torch.tensor([4000, 1000, 200, 30]))
    positions = torch.rand(len(level_index), 3) * 4
    sizes = torch.tensor([0.4, 0.9, 1.5, 1.6, 2.5, 7])[:, None] * (1 + torch.rand(6, 3) / 5)
    boxes = torch.cat([1.7 + torch.rand(6, 3) / 2, sizes, torch.randn(6, 3)], dim=1)
    expected_indices = torch.full_like(level_index, -1)
    expected_centerness, assigned_levels = torch.zeros(len(level_index)), set()
    for box_index in sizes.prod(dim=1).argsort(descending=True):  # smaller boxes overwrite
        center, size, rotation = split_box_params(boxes[box_index])
        positions_box = (rotation.T @ (positions - center).T).T
        face_distances = torch.stack([size / 2 + positions_box, size / 2 - positions_box])
        is_inside = face_distances.amin(dim=(0, 2)) > 0
        sparse_levels = [i for i in range(4) if is_inside[level_index == i].sum() < 27]
        box_level = max(sparse_levels[0] - 1, 0) if sparse_levels else 3
        assigned_levels.add(box_level)
        centerness = (face_distances.amin(dim=0) / face_distances.amax(dim=0)).prod(dim=1).sqrt()
        indices = (is_inside & (level_index == box_level)).nonzero()[:, 0]
        indices = indices[centerness[indices].argsort(descending=True)[:18]]
        expected_indices[indices], expected_centerness[indices] = box_index, centerness[indices]
    box_indices, centerness = assign_voxels_to_boxes(positions, level_index, boxes)
    assert len(assigned_levels) == 4
    assert torch.equal(box_indices, expected_indices)
    assert_close(centerness[box_indices >= 0], expected_centerness[box_indices >= 0])


def test_detection_losses_without_labeled_objects_have_only_class_term():
    network, boxes = make_tiny_network("detector"), render_test_room()[1]
    batch = network([make_room_scene(network.config)] * 2)
    targets = [
        DetectionTargets(boxes[:0], torch.arange(0)),
        DetectionTargets(boxes, torch.full((3,), -1)),
    ]
    losses = compute_detection_losses(batch, targets, network.config.loss)
    assert losses["class"] > 0
    assert losses["box"] == losses["centerness"] == 0


@pytest.mark.parametrize(
    ("config_class", "field", "value"),
    [
        (ProxyConfig, "drop_ratio", 1.0),
        (ProxyConfig, "blocks", 10**9),
        (NetworkConfig, "width", 30),
        (NetworkConfig, "heads", 0),
    ],
)
def test_config_rejects_invalid_value(config_class, field, value):
    with pytest.raises(InputError, match=f"{field} is {value}"):
        config_class(**{field: value})
