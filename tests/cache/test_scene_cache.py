import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import egoground
from egoground.errors import InputError
from egoground.geometry.box_iou import compute_iou
from egoground.grounders import scene_cache
from egoground.grounders.network import wrap_network
from egoground.grounders.open_vocab import grounder as open_vocab
from egoground.networks.backbones.text import TextEncoder
from egoground.utils.cache.store import NO_CACHE, DiskCache
from support.fakes import make_scan_from_views, render_test_room
from support.tiny_networks import (
    make_synthetic_tokens,
    make_tiny_config,
    make_tiny_network,
    perturb_weights,
)

pytestmark = pytest.mark.usefixtures("cache_directory")


@pytest.fixture
def encode_calls(monkeypatch):
    """One item per scene that is encoded rather than read from the cache."""
    calls, align_views = [], open_vocab.align_views
    monkeypatch.setattr(
        open_vocab, "align_views", lambda views: calls.append(views) or align_views(views)
    )
    return calls


def locate_in_capture(grounder, capture, text="the chair near the cabinet"):
    return grounder.locate(grounder.encode(egoground.open_scan(capture)), text).to_dict()


def test_moved_capture_is_a_cache_hit(grounder, capture, encode_calls, tmp_path):
    expected = locate_in_capture(grounder, capture)
    moved_capture = shutil.move(capture, tmp_path / "moved")
    assert locate_in_capture(grounder, moved_capture) == expected
    assert len(encode_calls) == 1
    assert np.linalg.norm(expected["boxes"][0]["center"] - render_test_room()[1].center[0]) < 0.2


def test_modified_frame_invalidates_scene_and_only_its_detections(
    grounder, capture, encode_calls, detected_images
):
    locate_in_capture(grounder, capture)
    path, image_count = capture / "color/2.jpg", len(detected_images)
    stat = path.stat()
    Image.open(path).point(lambda value: value * 0.9).save(path)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    locate_in_capture(grounder, capture)
    assert (len(encode_calls), len(detected_images)) == (2, image_count + 1)


def test_changed_code_or_settings_reencode_from_cached_detections(
    grounder, encode_calls, detected_images, monkeypatch
):
    scan = make_scan_from_views(render_test_room()[0])
    grounder.encode(scan)
    image_count = len(detected_images)
    monkeypatch.setattr(scene_cache, "compute_code_fingerprint", lambda *_, cache: "edited")
    grounder.encode(scan)
    grounder.max_views = 4
    assert len(grounder.encode(scan).views_room) == 4
    assert (len(encode_calls), len(detected_images)) == (3, image_count)


def test_corrupt_entries_are_recomputed(
    grounder, capture, cache_directory, encode_calls, tiny_detector
):
    expected = locate_in_capture(grounder, capture)
    for path in cache_directory.iterdir():
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)
    for _ in range(2):
        assert locate_in_capture(egoground.load(tiny_detector), capture) == expected
    assert len(encode_calls) == 2


def test_capture_modified_during_encoding_is_not_cached(grounder, capture, cache_directory):
    def encode_and_modify():
        shutil.copy(capture / "color/0.jpg", capture / "color/1.jpg")
        return "scene"

    scan = egoground.open_scan(capture)
    scene = scene_cache.get_or_encode_scene(grounder, scan, "settings", encode_and_modify)
    assert scene == "scene" and not list(cache_directory.glob("scene-*"))


def test_cache_hit_imports_neither_torch_nor_transformers(grounder, capture, tiny_detector):
    text = "the chair near the zebra"  # not in CLASS_NAMES, so the text encoder runs
    expected = locate_in_capture(grounder, capture, text)
    arguments = ["locate", capture, text, "--json", "--model", tiny_detector]
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "egoground", *arguments],
        capture_output=True,
        text=True,
        check=True,
    )
    modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "numpy" in modules and not {"torch", "transformers"} & modules
    np.testing.assert_allclose(
        json.loads(process.stdout)["boxes"][0]["center"],
        expected["boxes"][0]["center"],
        rtol=0,
        atol=1e-6,
    )


def test_extend_runs_detector_only_on_new_frames(tiny_detector, detected_images, cache_directory):
    grounder = egoground.load(tiny_detector, cache=NO_CACHE)
    views, gt_boxes = render_test_room()
    partial_scene = grounder.encode(make_scan_from_views(views[:3]))
    scene = grounder.extend(partial_scene, make_scan_from_views(views[2:]))
    assert (len(partial_scene.views_room), len(scene.views_room), len(detected_images)) == (3, 6, 6)
    assert len({view.name for view in scene.views_room}) == 6
    assert grounder.extend(scene, make_scan_from_views(views)) is scene
    assert len(detected_images) == 6 and not cache_directory.exists()

    box = grounder.locate(scene, "the cabinet").boxes[0]
    reference_scene = grounder.encode(make_scan_from_views(views))
    expected_box = grounder.locate(reference_scene, "the cabinet").boxes[0]
    assert compute_iou(box, expected_box).item() > 0.9
    assert compute_iou(box, gt_boxes[1]).item() > 0.5


def test_extend_respects_max_views(grounder):
    grounder.max_views = 4
    views, _ = render_test_room()
    scene = grounder.encode(make_scan_from_views(views[:3]))
    assert len(grounder.extend(scene, make_scan_from_views(views[3:])).views_room) == 4


@pytest.mark.parametrize("preset", ["baseline", "combined", "detector"])
def test_network_scene_round_trips_through_cache(preset, cache_directory, monkeypatch):
    monkeypatch.setattr(TextEncoder, "tokenize", lambda _self, _texts: make_synthetic_tokens([5]))
    grounder = wrap_network(perturb_weights(make_tiny_network(preset)), "cpu")
    grounder.cache, grounder.checkpoint_fingerprint = DiskCache(cache_directory), preset
    scan = make_scan_from_views(render_test_room()[0])
    scene = grounder.encode(scan)
    monkeypatch.setattr(grounder, "encode_views", lambda *_, cache: pytest.fail("encoded again"))
    cached_scene = grounder.encode(scan)
    expected_scores = grounder.locate(scene, "the chair").scores
    assert grounder.locate(cached_scene, "the chair").scores == pytest.approx(expected_scores, 1e-4)
    with pytest.raises(InputError, match="all frames at once"):
        grounder.extend(scene, scan)


def test_upright_detector_has_separate_cache_entries(cache_directory):
    detector_config = replace(make_tiny_config("detector").detector, candidates=10, min_score=0)
    grounder = wrap_network(make_tiny_network("detector", detector=detector_config), "cpu")
    grounder.cache, grounder.checkpoint_fingerprint = DiskCache(cache_directory), "weights"
    scan, config = make_scan_from_views(render_test_room()[0]), grounder.network.config
    upright_grounder = grounder.with_upright_boxes()
    for detector, expects_upright in ((grounder, False), (upright_grounder, True)):
        rotations = detector.detect_objects(detector.encode(scan)).boxes.rotation
        assert len(rotations) and np.allclose(rotations[:, 2, 2], 1) == expects_upright
    assert upright_grounder.network.config is config
