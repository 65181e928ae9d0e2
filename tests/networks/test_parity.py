"""Each stage compared with recordings of the official code, loaded as an official checkpoint."""

import json
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial import KDTree
from torch.testing import assert_close

import egoground
from egoground.geometry.boxes import Boxes
from egoground.networks.backbones.resnet import normalize_images
from egoground.networks.inputs import scene_input
from egoground.networks.losses import (
    Target,
    compute_matching_costs,
    grounding_losses,
    match_queries,
)
from egoground.networks.official_checkpoints import convert_official_tensor
from egoground.networks.proxy_transformation.transformation import compute_displacements
from egoground.ops.voxels import SparseTensor
from egoground.rgbd.scan import View
from support.recordings import (
    BOX_ATOL,
    FEATURE_ATOL,
    SCORE_ATOL,
    Recording,
    argsort_voxels,
    load_prompts,
    load_room_input,
    write_checkpoint,
)

pytestmark = pytest.mark.parity


@pytest.fixture(scope="module")
def parity_directory(reference_data_directory):
    return reference_data_directory / "parity"


@pytest.fixture(scope="module")
def scene(parity_directory):
    return load_room_input(parity_directory)


@pytest.fixture(scope="module")
def prompts(parity_directory):
    return load_prompts(parity_directory)


@pytest.fixture(scope="module")
def load_model(parity_directory, tmp_path_factory):
    checkpoint_directory = tmp_path_factory.mktemp("checkpoints")

    def load_seeded_model(model):
        path = checkpoint_directory / f"{model}.pth"
        if not path.exists():
            write_checkpoint(parity_directory, model, path)
        return egoground.load(path, "cpu").network

    yield load_seeded_model
    for path in checkpoint_directory.iterdir():  # 1 GB each
        path.unlink()


def load_recording(parity_directory, name):
    return Recording(dict(np.load(parity_directory / f"{name}.npz")))


@contextmanager
def record_calls(network):
    """Yield a dict from module name to the (inputs, output) of each of its forward calls."""
    calls = defaultdict(list)

    def make_hook(name):
        def record_call(_, inputs, output):
            if name.endswith("stem_norm"):  # the following ReLU is in-place
                output = output.replace_features(output.features.clone())
            calls[name].append((inputs, output))

        return record_call

    handles = [
        module.register_forward_hook(make_hook(name))
        for name, module in network.named_modules()
        if "image_encoder" not in name
    ]
    yield calls
    for handle in handles:
        handle.remove()


def check_backbone(recording, calls):
    [((cloud,), levels)] = calls["trunk.point_encoder"]
    order = recording.assert_voxels_equal("voxels", cloud.voxels)
    recording.assert_close("voxels.feats", cloud.features[order], BOX_ATOL)
    recording.assert_sparse_close("stem_conv", calls["trunk.point_encoder.stem"][0][1])
    recording.assert_sparse_close("stem_norm", calls["trunk.point_encoder.stem_norm"][0][1])
    recording.assert_sparse_close("stem_pool", calls["trunk.point_encoder.stages.0"][0][0][0])
    fused_levels = calls["trunk.neck"][0][0][0]
    for i, (level, fused_level) in enumerate(zip(levels, fused_levels, strict=True)):
        recording.assert_sparse_close(f"sparse{i}", level)
        recording.assert_sparse_close(f"fused{i}", fused_level)


def check_pruning(recording, calls, neck):
    pruner_calls = zip((2, 1, 0), calls["trunk.neck.prune"], strict=True)
    for i, ((coarse_level, candidates, *_), keep_mask) in pruner_calls:
        order = recording.assert_voxels_equal(f"prune{i}", candidates)
        scores = neck.prune.score_candidates(coarse_level, candidates)
        recording.assert_close(f"prune{i}.score", scores[order], FEATURE_ATOL)
        recording.assert_close(f"prune{i}.keep", keep_mask[order])
        coarse, fine, _ = calls[f"trunk.neck.merges.{i}"][0][0]
        unpruned_features = neck.merges[i](coarse, fine, candidates).features
        recording.assert_close(f"prune{i}.mean", unpruned_features[order].mean(1), FEATURE_ATOL)


def check_neck(recording, levels):
    for i, level in enumerate(levels):
        recording.assert_sparse_close(f"neck{i}", SparseTensor(level.voxels, level.features))
        scores = level.logits[argsort_voxels(level.voxels), 0]
        recording.assert_close(f"neck{i}.score", scores, FEATURE_ATOL)


def check_text(recording, calls):
    [((tokens,), words)] = calls["text_encoder"]
    recording.assert_close("token_ids", tokens.ids[0])
    recording.assert_close("text_hidden", words.features[0], FEATURE_ATOL)
    recording.assert_close("text_feats", calls["text_projection"][0][1][0], FEATURE_ATOL)


def check_queries(recording, prediction, network, sample_index=0):
    """Return the permutation that puts the queries in the recording's order."""
    level_orders, level_offset, queries = [], 0, prediction.queries
    for level in prediction.samples.levels[::-1]:
        voxels = level.voxels.masked_select(level.voxels.coords[:, 0] == sample_index)
        level_orders.append(level_offset + argsort_voxels(voxels))
        level_offset += len(voxels)
    token_order = torch.cat(level_orders)
    scores = queries.token_logits[sample_index][0].amax(dim=1)
    recording.assert_close("select.score", scores[token_order], FEATURE_ATOL)
    top_indices = scores.argsort(descending=True, stable=True)[:256]
    token_indices, order = token_order.argsort()[top_indices].sort()
    recording.assert_close("query.rows", token_indices)
    recording.assert_close("query.xyz", queries.reference_points_m[sample_index, order], BOX_ATOL)
    initial_boxes = network.decoder.regress_boxes(queries.features, queries)
    recording.assert_close("query.boxes", initial_boxes[sample_index, order], BOX_ATOL)
    if "boxes" in recording:
        recording.assert_close("boxes", prediction.boxes[-1, sample_index, order], BOX_ATOL)
        recording.assert_close("scores", prediction.scores[sample_index, order], SCORE_ATOL)
    return order


def check_grounding(recording, calls, prediction, network):
    check_text(recording, calls)
    order = check_queries(recording, prediction, network)
    hidden_states = torch.cat([output for _, output in calls["decoder.norm"]])
    recording.assert_features_close("decoder", hidden_states[:, order])
    recording.assert_close("decoder.boxes", prediction.boxes[:, 0, order], BOX_ATOL)
    recording.assert_close("decoder.logits", prediction.logits[:, 0, order], FEATURE_ATOL)
    return order


def check_clusters(recording, calls, network, encoding):
    recording, clustering = recording.with_prefix("preshape"), network.proxy.clustering
    [(([grid_clusters],), raw_offsets)] = calls["proxy.clustering.offset_net"]
    recording.assert_close("grid", grid_clusters.centers, BOX_ATOL)
    recording.assert_close("grid_neighbours", grid_clusters.members)
    recording.assert_close("raw_offsets", raw_offsets[0], FEATURE_ATOL)
    clusters = clustering.apply_offsets(grid_clusters, 4 * raw_offsets[0].tanh())
    recording.assert_close("centres", clusters.centers, FEATURE_ATOL)
    recording.assert_close("neighbours", clusters.members)
    drop_indices = clustering._sample_centers(clusters.centers[:1210], 519)
    recording.assert_close("farthest", drop_indices.sort().values)
    [retained] = encoding.clusters.retained
    recording.assert_close("kept_centres", retained.clusters.centers, FEATURE_ATOL)
    recording.assert_close("kept_neighbours", retained.clusters.members)
    recording.assert_close("deleted", retained.deleted_indices)
    recording.assert_close("written", retained.clusters.members.unique())
    recording.assert_features_close("cluster_tokens", encoding.clusters.features[0])
    recording.assert_close("view_tokens", calls["proxy.view_pool"][0][1], FEATURE_ATOL)
    recording.assert_features_close("image_branch", calls["proxy.image_stack"][0][1][0])
    recording.assert_close("matrix", encoding.clusters.matrices[0], FEATURE_ATOL)


def check_transformation(recording, calls, network, encoding):
    recording, scenes = recording.with_prefix("preshape"), encoding.clusters
    [((_, words, _), [cloud])] = calls["proxy"]
    translations = calls["proxy.translation_head"][0][1][0]
    recording.assert_features_close("text_branch", calls["proxy.text_stack"][0][1][0])
    recording.assert_close("translation", translations, FEATURE_ATOL)
    [retained] = scenes.retained
    if "clusters" in recording:
        displacements = compute_displacements(retained, scenes.matrices[0], translations)
        member_points = retained.clusters.member_points + displacements
        recording.assert_close("clusters", member_points, FEATURE_ATOL)
        recording.assert_close("points", cloud, FEATURE_ATOL)
    without_deletion = replace(retained, deleted_indices=retained.deleted_indices[:0])
    [full_cloud] = network.proxy(replace(scenes, retained=[without_deletion]), words, [0])
    member_indices = retained.clusters.members.unique()
    recording.assert_close("written_xyz", full_cloud[member_indices], FEATURE_ATOL)


def test_scene_input_matches_official_pipeline(parity_directory, load_model, scene):
    room_directory = parity_directory / "room"
    metadata = json.loads((room_directory / "scene.json").read_text())
    views = [
        View(
            view["color"],
            np.asarray(Image.open(room_directory / view["color"])),
            np.asarray(Image.open(room_directory / view["depth"])).astype(np.float32) / 1000,
            np.array(metadata["color_intrinsic"])[:3, :3],
            np.array(metadata["depth_intrinsic"])[:3, :3],
            np.array(metadata["axis_align_matrix"]) @ view["cam2global"],
        )
        for view in metadata["views"]
    ]
    dense_config = replace(load_model("detector").config.input, points=4 * 320 * 240)
    actual = scene_input(views, dense_config, np.random.default_rng(0))
    assert (actual.images.int() - scene.images.int()).abs().max() <= 1  # OpenCV's rounding
    assert_close(actual.cameras.P_color, scene.cameras.P_color, atol=1e-3, rtol=0)
    assert_close(actual.cameras.color_size, scene.cameras.color_size)

    expected_points = np.load(parity_directory / "room_input.npz")["pipeline_points"]
    assert KDTree(actual.points_room).query(expected_points)[0].max() < 2e-5


@torch.no_grad()
def test_baseline_inference_matches_recording(parity_directory, load_model, scene, prompts):
    network, recording = load_model("baseline"), load_recording(parity_directory, "baseline_eval")
    pixels = normalize_images(scene.images)[:, ::16, ::16]
    recording.assert_close("image_input.feats", pixels, FEATURE_ATOL)
    feature_maps = network.trunk.image_encoder(scene.images)
    for i, stride in enumerate((4, 2, 1, 1)):
        recording.assert_features_close(f"image{i}", feature_maps[i][:, ::stride, ::stride])
    with record_calls(network) as calls:
        encoding = network.encode([scene])
    check_backbone(recording, calls)
    check_pruning(recording, calls, network.trunk.neck)
    check_neck(recording, encoding.samples.levels)
    for i, prompt in enumerate(prompts):
        tokens = network.text_encoder.tokenize([prompt["text"]])
        with record_calls(network) as calls:
            prediction = network.ground(encoding, tokens, [1])
        check_grounding(recording.with_prefix(f"prompt{i}"), calls, prediction, network)


@torch.no_grad()
def test_baseline_batch_matches_recording(parity_directory, load_model, scene, prompts):
    network = load_model("baseline")
    recording = load_recording(parity_directory, "baseline_eval").with_prefix("batch")
    tokens = network.text_encoder.tokenize([prompt["text"] for prompt in prompts[:2]])
    recording.assert_close("token_ids", tokens.ids)
    recording.assert_close("token_mask", tokens.mask)
    cropped_scene = replace(scene, points_room=scene.points_room[scene.points_room[:, 0] < -1])
    prediction = network([scene, cropped_scene], tokens, [1, 1])
    for index in range(2):
        check_queries(recording.with_prefix(f"sample{index}"), prediction, network, index)


@torch.no_grad()
def test_baseline_tied_pruning_matches_recording(parity_directory, load_model, scene, prompts):
    network = load_model("baseline")
    recording = load_recording(parity_directory, "baseline_tied_pruning")
    neck = network.trunk.neck
    neck.classify.bias.fill_(-4.595)
    neck.classify.weight.mul_(0.16)
    stage_names, selected_xy_m = iter(["prune2", "prune1", "prune0"]), []

    def substitute_recorded_mask(pruner, inputs, keep_mask):
        name, (coarse_level, candidates, *_) = next(stage_names), inputs
        order = recording.assert_voxels_equal(name, candidates)
        scores = pruner.score_candidates(coarse_level, candidates)
        recording.assert_close(f"{name}.score", scores[order], FEATURE_ATOL)
        selected_xy_m.append(candidates.coords[keep_mask, 1:3] * 0.01)
        return torch.from_numpy(recording[f"{name}.keep"])[order.argsort()]

    neck.prune.register_forward_hook(substitute_recorded_mask)
    prediction = network([scene], network.text_encoder.tokenize([prompts[0]["text"]]), [1])
    check_neck(recording, prediction.samples.levels)
    check_queries(recording, prediction, network)
    # The pruner's tie-breaking must cover the whole room, not one contiguous region.
    std_ratio = selected_xy_m[-1].std(dim=0) / scene.points_room[:, :2].std(dim=0)
    assert (std_ratio > 0.7).all()


@torch.no_grad()
def test_proxy_inference_matches_recording(parity_directory, load_model, scene, prompts):
    network, recording = load_model("proxy"), load_recording(parity_directory, "proxy_eval")
    with record_calls(network) as calls:
        encoding = network.encode([scene])
    check_clusters(recording, calls, network, encoding)
    for i, prompt in enumerate(prompts):
        tokens = network.text_encoder.tokenize([prompt["text"]])
        with record_calls(network) as calls:
            prediction = network.ground(encoding, tokens, [1])
        prompt_recording = recording.with_prefix(f"prompt{i}")
        check_transformation(prompt_recording, calls, network, encoding)
        if i == 0:
            check_backbone(prompt_recording, calls)
            check_pruning(prompt_recording, calls, network.trunk.neck)
        check_neck(prompt_recording, prediction.samples.levels)
        check_grounding(prompt_recording, calls, prediction, network)


@torch.no_grad()
def test_detector_inference_matches_recording(parity_directory, load_model, scene):
    [predictions] = load_model("detector")([scene])
    candidates = predictions.select_top_k(1000)
    for i in range(4):
        recording = load_recording(parity_directory, "detector_eval").with_prefix(f"level{i}")
        recording.assert_close("voxel_count", (predictions.level_index == i).sum())
        actual = candidates[candidates.level_index == i]
        coords = (actual.positions_m * 100).round().long().tolist()
        index_by_coord = {tuple(coord): index for index, coord in enumerate(coords)}
        indices = np.array([index_by_coord.get(tuple(c), -1) for c in recording["coords"].tolist()])
        assert len(coords) == len(indices)
        assert (indices < 0).sum() <= 3  # the top-k threshold has a margin of only 1e-5
        actual = actual[torch.from_numpy(indices[indices >= 0])]
        arrays = {
            name.removeprefix(recording.prefix): array[indices >= 0]
            if array.shape[:1] == indices.shape
            else array
            for name, array in recording.arrays.items()
        }
        recording = Recording(arrays)
        recording.assert_close("centerness", actual.centerness_logits, FEATURE_ATOL)
        regression = torch.cat([actual.face_distances_m, actual.axes], dim=1)
        recording.assert_close("regression", regression, FEATURE_ATOL)
        recording.assert_features_close("class_logits", actual.class_logits)
        recording.assert_close("scores", actual.compute_scores().amax(dim=1), SCORE_ATOL)
        recording.assert_close("labels", actual.compute_scores().argmax(dim=1))
        boxes = Boxes(*(tensor.numpy() for tensor in actual.decode_boxes()))
        recording.assert_close("boxes", boxes.to_9dof(), 1e-3)


@pytest.fixture
def single_thread():
    """Batch statistics round differently on more threads, which changes a tied cluster."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


@pytest.mark.usefixtures("single_thread")
@pytest.mark.parametrize("model", ["baseline", "proxy"])
def test_training_step_matches_recording(parity_directory, load_model, scene, prompts, model):
    network, recording = load_model(model), load_recording(parity_directory, f"{model}_train")
    # The official code freezes the text encoder with a zero learning rate, so it has gradients.
    network.text_encoder.config = replace(network.config.text, frozen=False)
    network.text_encoder.requires_grad_(True)
    network.train()
    network.text_encoder.tower.eval()
    for module in network.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0

    prompt = prompts[2]
    tokens = network.text_encoder.tokenize([prompt["text"]])
    positive_map = torch.stack([tokens.covering(0, [span]) for span in prompt["tokens_positive"]])
    recording.assert_close("positive_map", positive_map)
    target = Target(torch.from_numpy(recording["gt_boxes"]), positive_map)
    with record_calls(network) as calls:
        encoding = network.encode([scene])
        prediction = network.ground(encoding, tokens, [1])
    losses = grounding_losses(prediction, [target], [target.boxes], network.config)
    sum(term.sum() for term in losses.values()).backward()

    for name in (name for name in recording.arrays if name.startswith("after.")):
        [buffer_name] = convert_official_tensor(name.removeprefix("after."), torch.zeros(1))
        recording.assert_close(name, network.get_buffer(buffer_name), FEATURE_ATOL)
    with torch.no_grad():
        if model == "proxy":
            check_clusters(recording, calls, network, encoding)
            check_transformation(recording, calls, network, encoding)
        check_neck(recording, prediction.samples.levels)
        order = check_grounding(recording, calls, prediction, network)
    config = network.config.loss
    costs = compute_matching_costs(prediction.boxes[:, 0], prediction.logits[:, 0], target, config)
    recording.assert_close("costs", costs[:, :, order], FEATURE_ATOL)
    layer_index, _, query_index, gt_index = match_queries(prediction, [target], config)
    assignment = order.argsort()[query_index][(3 * layer_index + gt_index).argsort()]
    recording.assert_close("assignment", assignment.view(6, 3))
    assert losses.keys() == {"class", "box"}
    recording.assert_close("loss_cls", losses["class"], 1e-3)
    recording.assert_close("loss_bbox", losses["box"], 1e-4)
    check_gradients(recording, network)


def check_gradients(recording, network):
    parameters = dict(network.named_parameters())
    names, expected_norms = recording["grad_names"].tolist(), recording["grad_norms"]
    for name, expected_norm in zip(names, expected_norms, strict=True):
        placeholder = torch.zeros(3, 1) if name.endswith("conv_cls.kernel") else torch.zeros(3)
        grads = [parameters.pop(key).grad for key in convert_official_tensor(name, placeholder)]
        if np.isnan(expected_norm):
            assert all(grad is None for grad in grads), name
        else:
            norm = sum(float(grad.double().square().sum()) for grad in grads) ** 0.5
            is_negligible = max(norm, expected_norm) < 1e-3
            assert norm == pytest.approx(expected_norm, rel=0.02) or is_negligible, name
    assert not [name for name, parameter in parameters.items() if parameter.requires_grad]
