import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from egoground.errors import InputError
from egoground.networks.backbones.owlvit import int8, vision_encoder
from egoground.networks.backbones.owlvit.detector import (
    DETECTIONS_PER_IMAGE,
    Detector,
    ImageDetections,
)
from egoground.networks.backbones.owlvit.prompts import PROMPT_TEMPLATES, PromptEmbedder
from egoground.networks.backbones.owlvit.text_encoder import NumpyTextEncoder
from egoground.utils.cache.store import DiskCache
from egoground.utils.hub import load_from_hub
from support.fakes import save_tiny_detector

TEXTS = ["chair", "a chair", "a chair", "a Café  table", "x" * 100]
IMAGE = np.random.default_rng(0).integers(0, 256, (48, 80, 3), np.uint8)

pytestmark = pytest.mark.usefixtures("cache_directory")
requires_int8 = pytest.mark.skipif(not int8.IS_SUPPORTED, reason="requires an x86 CPU")


@pytest.fixture
def cache(tmp_path):
    return DiskCache(tmp_path / "cache")


def fail_on_cache_miss(*_args, **_kwargs):
    raise AssertionError("Expected a cache hit, but the encoder was called.")


@pytest.mark.parametrize("model_type", ["owlvit", "owlv2"])
def test_logits_and_boxes_match_transformers(model_type, cache, tmp_path):
    directory = str(save_tiny_detector(tmp_path / model_type, model_type))
    canvas = IMAGE if model_type == "owlvit" else np.pad(IMAGE, ((0, 32), (0, 0), (0, 0)))
    planes = [Image.fromarray(plane).convert("F").resize((64, 64)) for plane in canvas.T.mT]
    pixels = np.dstack(planes).clip(0, 255) / 255
    constants = transformers.utils.constants
    pixels = (pixels - constants.OPENAI_CLIP_MEAN) / constants.OPENAI_CLIP_STD
    tokens = transformers.AutoTokenizer.from_pretrained(directory)(
        TEXTS, padding="max_length", truncation=True, max_length=32, return_tensors="pt"
    )
    model = transformers.AutoModelForZeroShotObjectDetection.from_pretrained(directory)
    with torch.no_grad():
        expected = model(pixel_values=torch.tensor(pixels).float().permute(2, 0, 1)[None], **tokens)
    center, size = np.hsplit(expected.pred_boxes[0].numpy(), 2)
    xyxy_px = np.hstack([center - size / 2, center + size / 2]) * np.tile(canvas.shape[1::-1], 2)
    expected_xyxy = (xyxy_px / [80, 48, 80, 48]).clip(0, 1)

    for _ in ("cache miss", "cache hit"):
        detector = Detector.load(directory)
        [detections] = detector.detect_batch([IMAGE], cache=cache)
        logits = detections.embedding @ detector.embed_texts(TEXTS).T
        np.testing.assert_allclose(logits, expected.logits[0], atol=1e-4)
        np.testing.assert_allclose(detections.xyxy, expected_xyxy, atol=1e-5)
    assert expected.logits[0].std(dim=1).min() > 1e-3


def test_detect_batch_with_mixed_sizes_matches_single_images(tiny_detector, cache):
    detector = Detector.load(str(tiny_detector))
    images = [IMAGE[:30], IMAGE[::-1, :40], IMAGE[:30]]
    expected_detections = [detector.detect(image) for image in images]
    detector.detect_batch(images[1:2], cache=cache)
    for batch in (
        detector.detect_batch(images, cache=cache),
        map(ImageDetections, *detector.get_vision_encoder(approximate=False)(images)),
    ):
        for actual, expected in zip(batch, expected_detections, strict=True):
            np.testing.assert_allclose(actual.xyxy, expected.xyxy, atol=1e-5)
            np.testing.assert_allclose(actual.embedding, expected.embedding, atol=1e-4)


@pytest.mark.parametrize("storage", ["pytorch_model.bin", "bfloat16"])
def test_logits_are_independent_of_the_weight_format(storage, tiny_detector, tmp_path):
    directory = shutil.copytree(tiny_detector, tmp_path / "model")
    weights_path = directory / "model.safetensors"
    weights = {name: tensor.bfloat16() for name, tensor in load_file(weights_path).items()}
    save_file({name: tensor.float() for name, tensor in weights.items()}, weights_path)
    reference = Detector.load(str(directory))
    expected = reference.detect(IMAGE).embedding @ reference.embed_texts(TEXTS).T

    weights_path.unlink()
    if storage == "bfloat16":
        save_file(weights, weights_path)
    else:
        torch.save(weights, directory / storage)
        reference.tokenizer.model.save(str(directory))
        (directory / "tokenizer.json").unlink()
    detector = Detector.load(str(directory))
    actual = detector.detect(IMAGE).embedding @ detector.embed_texts(TEXTS).T
    np.testing.assert_array_equal(actual, expected)


@requires_int8
@pytest.mark.parametrize("zero_point", [128, 16])
def test_int8_linear_is_accurate_for_every_token_despite_outliers(zero_point):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(1, 20, 256), torch.randn(40, 256), torch.randn(40)
    x = x if zero_point == 128 else torch.nn.functional.silu(2 * x)
    x[0, 3] *= 1000
    x[..., 7], weight[:, 7] = x[..., 7] / 30, weight[:, 7] * 30
    # Maximal products, whose int16 sums would overflow with 8-bit weights.
    x[0, 4], weight[5] = 3, 1
    expected = x @ weight.T + bias
    error = int8.Int8Linear(weight, bias, zero_point)(x) - expected
    assert (error.norm(dim=-1) / expected.norm(dim=-1)).max() < 0.06


@pytest.fixture(scope="module")
def full_grid_detector(tiny_detector, tmp_path_factory):
    """The path of a tiny detector with the default model's 24 x 24 grid, so that pruning occurs."""
    directory = shutil.copytree(tiny_detector, tmp_path_factory.mktemp("full_grid") / "model")
    weights = load_file(directory / "model.safetensors")
    # As in a trained model, the last layer only refines the features of the previous layers.
    weights = {key: x / 3 if "layers.1." in key else x.clone() for key, x in weights.items()}
    positions = torch.randn(1 + 24 * 24, 32, generator=torch.Generator().manual_seed(0))
    weights["owlvit.vision_model.embeddings.position_embedding.weight"] = 0.25 * positions
    save_file(weights, directory / "model.safetensors")
    return str(directory)


def compute_noise_variance(x, weight, zero_point=None):
    """Predict the variance that quantization adds to each element of `x @ weight.T`.

    Rounding to a step s adds uniform noise of variance s² / 12. Weights have 63 steps per sign and
    output channel. With `zero_point`, each token of `x` is quantized to uint8; else it is exact.
    """
    input_variance = 0
    if zero_point is not None:
        smoothing_scale = weight.square().mean(dim=0) ** 0.25
        x, weight = x * smoothing_scale, weight / smoothing_scale
        step = torch.maximum(x / (255 - zero_point), x / -zero_point).amax(dim=-1, keepdim=True)
        input_variance = step**2 / 12 * weight.square().sum(dim=1)
    weight_step = weight.abs().amax(dim=1) / 63
    return input_variance + weight_step**2 / 12 * x.square().sum(dim=-1, keepdim=True)


def compute_rms(values):
    return float(torch.as_tensor(values).square().mean().sqrt())


@requires_int8
def test_int8_encoder_error_matches_quantization_noise(full_grid_detector, monkeypatch):
    """Compare with the float32 encoder, with and without simulated noise, at default settings."""
    detector = Detector.load(full_grid_detector)
    queries, encoder = detector.embed_texts(TEXTS), detector.get_vision_encoder(approximate=True)
    monkeypatch.setattr(int8, "IS_SUPPORTED", False)
    reference = Detector.load(full_grid_detector).get_vision_encoder(approximate=True)
    assert encoder.use_int8 and not reference.use_int8
    # An image of the network's input size is not resampled, so both encoders get equal pixels.
    assert encoder.get_grid_shape(IMAGE) == (16, 27)
    image = np.random.default_rng(0).integers(0, 256, (16 * 16, 27 * 16, 3), np.uint8)
    [expected_xyxy], [expected_embeddings] = reference([image])
    generator, layer_error_ratios = torch.Generator().manual_seed(0), []

    def add_noise(float_layer, int8_layer, zero_point):
        def apply_noisy_layer(x):
            expected = float_layer(x)
            std = compute_noise_variance(x, float_layer.keywords["weight"], zero_point).sqrt()
            actual = int8_layer(x if zero_point else (x + 128).round().to(torch.uint8))
            layer_error_ratios.append(compute_rms((actual - expected) / std))
            return expected + std * torch.randn(std.shape, generator=generator)

        return apply_noisy_layer

    reference.embed_patches = add_noise(reference.embed_patches, encoder.embed_patches, None)
    for float_layers, int8_layers in zip(reference.layers, encoder.layers, strict=True):
        for name, zero_point in {"qkv": 128, "out": 128, "fc1": 128, "fc2": 16}.items():
            float_layers[name] = add_noise(float_layers[name], int8_layers[name], zero_point)
    [noisy_xyxy], [noisy_embeddings] = reference([image])
    # Each layer's error in units of the predicted noise has an expected RMS of 1.
    assert len(layer_error_ratios) == 9 and max(layer_error_ratios) < 1.2

    [actual] = detector.detect_batch([image], queries)
    indices = np.linalg.norm(actual.embedding[:, None] - expected_embeddings, axis=-1).argmin(1)
    assert len(set(indices)) == DETECTIONS_PER_IMAGE
    for values, expected, noisy in (
        (actual.xyxy, expected_xyxy, noisy_xyxy),
        (actual.embedding, expected_embeddings, noisy_embeddings),
    ):
        noise_rms = compute_rms((noisy - expected)[indices])
        assert compute_rms(values - expected[indices]) < 1.5 * noise_rms


@pytest.mark.parametrize("use_int8", [False, pytest.param(True, marks=requires_int8)])
def test_token_pruning_keeps_the_top_scoring_boxes(use_int8, full_grid_detector, monkeypatch):
    monkeypatch.setattr(int8, "IS_SUPPORTED", use_int8)
    detector = Detector.load(full_grid_detector)
    queries = detector.embed_texts(TEXTS)
    [all_xyxy], [all_embeddings] = detector.get_vision_encoder(approximate=True)([IMAGE])
    [actual] = detector.detect_batch([IMAGE], queries)
    indices = np.linalg.norm(actual.embedding[:, None] - all_embeddings, axis=-1).argmin(axis=1)
    np.testing.assert_allclose(actual.xyxy, all_xyxy[indices], atol=1e-5)
    np.testing.assert_allclose(actual.embedding, all_embeddings[indices], atol=1e-4)
    assert len(set(indices)) == DETECTIONS_PER_IMAGE < len(all_xyxy) / 4
    assert (np.diff((actual.embedding @ queries.T).max(axis=1)) <= 1e-6).all()
    ranking = np.argsort(-(all_embeddings @ queries.T).max(axis=1))
    assert {*ranking[: 2 * DETECTIONS_PER_IMAGE // 3]} <= {*indices}


def test_approximate_encoder_matches_exact_encoder_on_the_full_grid(tiny_detector, monkeypatch):
    monkeypatch.setattr(int8, "IS_SUPPORTED", False)
    monkeypatch.setattr(vision_encoder, "PATCH_COUNT_RATIO", 1)
    detector, image = Detector.load(str(tiny_detector)), IMAGE[:, :48]
    [xyxy], [embeddings] = detector.get_vision_encoder(approximate=True)([image])
    expected = detector.detect(image)
    np.testing.assert_allclose(xyxy, expected.xyxy, atol=1e-5)
    np.testing.assert_allclose(embeddings, expected.embedding, atol=1e-4)


def test_float16_embeddings_are_close_to_float32(tiny_detector, monkeypatch):
    expected = Detector.load(str(tiny_detector)).detect(IMAGE)
    monkeypatch.setitem(vision_encoder.DTYPE_BY_DEVICE, "cpu", torch.float16)
    actual = Detector.load(str(tiny_detector)).detect(IMAGE)
    assert 0 < np.abs(actual.embedding - expected.embedding).max() < 0.05


def test_parallel_detection_preserves_boxes_and_thread_count(tiny_detector):
    detector, thread_count = Detector.load(str(tiny_detector)), torch.get_num_threads()
    images, queries = [IMAGE, IMAGE[::-1], IMAGE.swapaxes(0, 1)], detector.embed_texts(TEXTS)
    expected = [detector.detect_batch([image], queries)[0].xyxy for image in images]
    torch.set_num_threads(2)
    try:
        actual = [detections.xyxy for detections in detector.detect_batch(images, queries)]
        with ThreadPoolExecutor(1) as executor:
            new_thread_count = executor.submit(torch.get_num_threads).result()
        assert torch.get_num_threads() == new_thread_count == 2
    finally:
        torch.set_num_threads(thread_count)
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_text_embedding_is_independent_of_the_batch(tiny_detector):
    detector = Detector.load(str(tiny_detector))
    expected = np.vstack([detector.embed_texts([text]) for text in TEXTS])
    np.testing.assert_allclose(detector.embed_texts(TEXTS), expected, atol=1e-5)


def test_tokenizer_treats_special_tokens_in_the_input_as_text(tiny_detector):
    tokenizer = Detector.load(str(tiny_detector)).tokenizer
    ids = tokenizer.encode("a<|endoftext|>b").ids
    assert ids.count(tokenizer.token_to_id("<|endoftext|>")) == 1


def test_detection_cache_is_keyed_by_image_and_weights(cache, tmp_path, monkeypatch):
    directory = str(save_tiny_detector(tmp_path / "model"))

    def detect_boxes(image):
        return Detector.load(directory).detect_batch([image], cache=cache)[0].xyxy

    expected = detect_boxes(IMAGE)
    with monkeypatch.context() as patch:
        patch.setattr(Detector, "get_vision_encoder", fail_on_cache_miss)
        np.testing.assert_array_equal(detect_boxes(IMAGE), expected)
    assert not np.array_equal(detect_boxes(IMAGE[::-1]), expected)
    save_tiny_detector(directory, seed=1)
    assert not np.array_equal(detect_boxes(IMAGE), expected)


def test_cache_hit_does_not_import_torch(tiny_detector, cache):
    Detector.load(str(tiny_detector)).detect_batch([np.zeros((8, 8, 3), np.uint8)], cache=cache)
    script = """
import pathlib, sys, numpy as np
from egoground.networks.backbones.owlvit.detector import Detector
from egoground.utils.cache.store import DiskCache
detector, cache = Detector.load(sys.argv[1]), DiskCache(pathlib.Path(sys.argv[2]))
detector.detect_batch([np.zeros((8, 8, 3), np.uint8)], cache=cache)
detector.embed_texts(["chair"])
print("torch" in sys.modules)
"""
    command = [sys.executable, "-c", script, tiny_detector, cache.directory]
    assert subprocess.check_output(command, text=True).strip() == "False"


def test_user_cache_is_not_written_by_default(tiny_detector, cache_directory):
    detector = Detector.load(str(tiny_detector))
    detector.detect_batch([IMAGE], PromptEmbedder(detector).class_embeddings)
    assert not list(cache_directory.glob("*"))


def test_class_embeddings_are_cached(tiny_detector, cache, monkeypatch):
    embedder = PromptEmbedder(Detector.load(str(tiny_detector)), cache=cache)
    prompts = [template.format("chair") for template in PROMPT_TEMPLATES]
    mean = embedder.detector.embed_texts(prompts).mean(axis=0)[:-1]
    expected = embedder.class_embeddings
    monkeypatch.setattr(NumpyTextEncoder, "__call__", fail_on_cache_miss)
    embedder = PromptEmbedder(Detector.load(str(tiny_detector)), cache=cache)
    np.testing.assert_array_equal(embedder.class_embeddings, expected)
    np.testing.assert_allclose(
        embedder.embed_nouns(["chair"]), [[*mean / np.linalg.norm(mean), 1]], atol=1e-5
    )
    assert embedder.is_vocabulary_word("chair") and not embedder.is_vocabulary_word("chiar")


def test_load_from_hub_hides_only_the_weight_loading_progress_bar(tiny_detector, capfd):
    from huggingface_hub.utils import are_progress_bars_disabled

    was_disabled = are_progress_bars_disabled()
    load_from_hub(transformers.AutoModelForZeroShotObjectDetection, str(tiny_detector))
    assert "Loading weights" not in capfd.readouterr().err
    assert are_progress_bars_disabled() == was_disabled


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "config.json"])
@pytest.mark.parametrize("corruption", ["missing", "truncated"])
def test_load_rejects_a_model_corrupted_after_first_use(name, corruption, tiny_detector, tmp_path):
    directory = shutil.copytree(tiny_detector, tmp_path / "model")
    Detector.load(str(directory))
    if corruption == "missing":
        (directory / name).unlink()
    else:
        os.truncate(directory / name, 100)
    with pytest.raises(InputError, match="could not be downloaded or loaded"):
        Detector.load(str(directory))


@pytest.mark.parametrize("status", [404, 503, None])
def test_failed_download_exits_after_one_request_with_one_message(status, tmp_path):
    requests = []

    class FailingHubHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append(self.path)
            if status:  # None closes the connection without a response
                self.send_error(status)

    objects_path = tmp_path / "objects.json"
    objects_path.write_text('[{"id": 1, "label": "chair", "center": [0, 0, 0], "size": [1, 1, 1]}]')
    with HTTPServer(("127.0.0.1", 0), FailingHubHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        env = {name: value for name, value in os.environ.items() if name[:3] != "HF_"}
        env |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hub"),
            "NO_PROXY": "127.0.0.1",
        }
        command = [sys.executable, "-m", "egoground", "locate", objects_path, "a chair"]
        result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
        server.shutdown()
    [message] = result.stderr.splitlines()
    assert (result.returncode, result.stdout, len(requests)) == (2, "", 1)
    assert "owlvit-base-patch32 could not be downloaded" in message and "--model" in message
