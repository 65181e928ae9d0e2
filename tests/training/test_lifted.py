"""Training of `LiftedNetwork`, with ground-truth 2D detections and real text embeddings."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from egoground import box_iou
from egoground.errors import InputError
from egoground.geometry.boxes import Boxes
from egoground.geometry.cameras import project_points
from egoground.geometry.transforms import transform_points
from egoground.io.frame_sampling import decode_views
from egoground.networks.checkpoints import load_network, save_network
from egoground.networks.config import ProxyConfig, SpatioAwareConfig
from egoground.networks.inputs import ViewDetections
from egoground.networks.lifted.frozen_detector import get_prompt_embedder
from egoground.networks.lifted.layout_attention import compute_pair_features
from egoground.networks.lifted.word_encoder import MAX_WORDS
from egoground.networks.network import new_network
from egoground.training.criterion import Criterion
from egoground.training.dataset import TrainingDataset
from egoground.training.features import FeatureCache
from egoground.training.recipe import AugmentationConfig
from egoground.training.sampler import SampleSpec
from support.tiny_dataset import CATEGORIES
from support.tiny_networks import make_tiny_config
from support.tiny_training import make_tiny_recipe

CONFIG = make_tiny_config("small")
CPU = torch.device("cpu")


def make_gt_detections(views, scan_info):
    """Return each object's projected 2D box, with an embedding that scores 0.5 for its class."""
    class_names = [CATEGORIES[label] for label in scan_info.labels]
    text_embeddings = get_prompt_embedder(CONFIG.lifted.detector).embed_nouns(class_names)
    embeddings = np.c_[60 * text_embeddings[:, :-1], np.full(len(text_embeddings), -60)]
    corners_world, boxes_xyxy = Boxes.from_nine(scan_info.boxes).compute_corners(), []
    for view in views:
        corners_cam = transform_points(np.linalg.inv(view.T_world_cam), corners_world)
        pixels = project_points(view.K_color, corners_cam)
        uv = ((pixels + 0.5) / view.rgb.shape[1::-1]).clip(0, 1)
        boxes_xyxy.append(np.c_[uv.min(axis=1), uv.max(axis=1)])
    embeddings = torch.tensor(embeddings).half().expand(len(views), -1, -1)
    return ViewDetections(torch.tensor(np.stack(boxes_xyxy)).float(), embeddings)


@pytest.fixture(scope="module")
def feature_cache(dataset, tmp_path_factory):
    detections_by_first_image = {}
    for scan_index in dataset.scan_rows:
        views = decode_views(dataset.scan(scan_index), range(4))
        detections = make_gt_detections(views, dataset.scans[scan_index])
        detections_by_first_image[views[0].rgb.tobytes()] = detections
    cache = FeatureCache(dataset, CONFIG, tmp_path_factory.mktemp("features"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "egoground.training.features.detect_objects",
            lambda images, *_: detections_by_first_image[images[0].tobytes()],
        )
        cache.compute_missing(CPU, worker_count=0)
    return cache


def load_sample(feature_cache, scan_index=0, seed=0, **augmentation):
    recipe = make_tiny_recipe("small", views=4, augmentation=AugmentationConfig(**augmentation))
    dataset = feature_cache.dataset
    spec = SampleSpec(scan_index, seed, tuple(dataset.sentences_of(scan_index).tolist()))
    return TrainingDataset(dataset, recipe, feature_cache).load_sample(spec)


def make_network(config=CONFIG):
    torch.manual_seed(0)
    return new_network(config)


def test_feature_cache_does_not_recompute_cached_scans(feature_cache, monkeypatch):
    monkeypatch.setattr("egoground.training.features.detect_objects", None)
    feature_cache.compute_missing(CPU, worker_count=0)
    assert len(set(map(feature_cache.get_path, feature_cache.dataset.scan_rows))) == 3


def test_feature_cache_error_names_the_corrupt_file(feature_cache, tmp_path):
    corrupt_cache = replace(feature_cache, directory=tmp_path)
    corrupt_path = corrupt_cache.get_path(0)
    corrupt_path.write_bytes(feature_cache.get_path(0).read_bytes()[:999])
    with pytest.raises(InputError, match=f"{corrupt_path.name}.*Delete the file"):
        corrupt_cache.load_scene(0, 4, np.random.default_rng(0))


def test_feature_cache_points_lie_on_rendered_surfaces(feature_cache):
    points_room = feature_cache.load_scene(0, 4, np.random.default_rng(0)).points_room.numpy()
    gt_boxes = Boxes.from_nine(feature_cache.dataset.scans[0].boxes)
    object_distances_m = gt_boxes.compute_point_distances(points_room).min(axis=0)
    wall_distances_m = np.abs(np.abs(points_room[:, :2]).max(axis=1) - 2)
    assert np.quantile(np.minimum(object_distances_m, wall_distances_m), 0.99) < 0.05


@pytest.mark.parametrize("seed", range(3))
def test_lifted_detections_lie_in_their_boxes_under_augmentation(feature_cache, seed):
    sample = load_sample(feature_cache, seed, seed, quarter_turns=True, scale=0.2, shift_m=1.0)
    detections = make_network().trunk.encode_views(sample.scene).detections
    gt_boxes = Boxes.from_nine(sample.boxes.numpy())
    distances_m = [
        gt_boxes.compute_point_distances(centroids_m).diagonal()
        for centroids_m in detections.centroid_m.numpy()
    ]
    assert np.median(distances_m, axis=0)[:6].max() < 0.15  # a chair's 2D box includes floor


def test_lateral_pair_feature_is_signed_and_rotation_invariant():
    def compute_lateral_feature(centers_xy, front_direction):
        boxes = torch.tensor([[[*center, 0, 1, 1, 1, 0, 0, 0.0] for center in centers_xy]])
        directions = torch.tensor(front_direction).repeat(1, 3, 2)
        return compute_pair_features(boxes, directions)[0, 1:, 0, 15]

    feature = compute_lateral_feature([(0, 0), (2, 0), (-2, 0)], [0.0, -1.0])
    assert feature[0] > 0.9 and feature[1] < -0.9
    rotated_feature = compute_lateral_feature([(0, 0), (0, 2), (0, -2)], [1.0, 0.0])
    torch.testing.assert_close(rotated_feature, feature)


def test_word_tokenizer_returns_spans_and_truncates_long_sentences(caplog):
    encoder, text = make_network().text_encoder, "The Coffee tables, near a café!"
    tokens = encoder.tokenize([text, "?", "the " * 200])
    words = [text[start:end] for start, end in tokens.spans[0][tokens.mask[0]].tolist()]
    assert words == ["", "The", "Coffee tables", ",", "near", "a", "café"]
    assert tokens.mask.sum(dim=1).tolist() == [7, 1, MAX_WORDS + 1]
    assert tokens.ids[0, 1] == tokens.ids[2, 1]
    assert f"first {MAX_WORDS} words of 'the the " in caplog.text


@pytest.mark.parametrize("with_paper_modules", [False, True])
def test_batched_losses_equal_the_sum_of_per_scene_losses(feature_cache, with_paper_modules):
    modules = {"proxy": ProxyConfig(grid=4, blocks=1), "spatio_aware": SpatioAwareConfig(1)}
    config = replace(CONFIG, **modules) if with_paper_modules else CONFIG
    criterion = Criterion(make_network(config)).eval()
    for param in criterion.parameters():  # zero-initialized heads would make all scores tie
        param.data += 0.02 * torch.randn_like(param)
    samples = [load_sample(feature_cache, scan_index) for scan_index in range(2)]
    samples = [
        replace(sample, sentences=sample.sentences[2 : 4 + index])
        for index, sample in enumerate(samples)
    ]
    samples[1] = replace(samples[1], scene=feature_cache.load_scene(1, 3, np.random.default_rng(0)))
    batched_losses = criterion(samples, 5, 5)
    scene_losses = [criterion([sample], 5, 5) for sample in samples]
    for name, loss in batched_losses.items():
        expected_loss = scene_losses[0][name] + scene_losses[1][name]
        torch.testing.assert_close(loss, expected_loss, rtol=2e-3, atol=1e-4)


def test_lifted_network_overfits_one_room_and_round_trips_a_checkpoint(feature_cache, tmp_path):
    sample, network = load_sample(feature_cache), make_network()
    sample = replace(sample, sentences=sample.sentences[:-1])
    sentence_count, criterion = len(sample.sentences), Criterion(network)
    optimizer = torch.optim.Adam(network.parameters(), 3e-3, betas=(0.9, 0.95), fused=True)
    tokens = network.text_encoder.tokenize([sentence.text for sentence in sample.sentences])
    gt_boxes = sample.boxes[[sentence.target_indices[0] for sentence in sample.sentences]]

    @torch.no_grad()
    def compute_top1_ious(network):
        prediction = network.eval()([sample.scene], tokens, [sentence_count])
        top1_indices = prediction.scores.argmax(dim=1)
        top1_boxes = prediction.boxes[-1, torch.arange(sentence_count), top1_indices]
        return box_iou(top1_boxes, gt_boxes).diagonal()

    for step in range(300):
        optimizer.zero_grad()
        sum(criterion.train()([sample], sentence_count, sentence_count).values()).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimizer.step()
        if step % 10 == 9 and compute_top1_ious(network).min() > 0.25:
            break
    ious = compute_top1_ious(network)
    assert ious.min() > 0.25
    save_network(network, checkpoint_path := tmp_path / "small.safetensors")
    torch.testing.assert_close(compute_top1_ious(load_network(checkpoint_path)), ious)
