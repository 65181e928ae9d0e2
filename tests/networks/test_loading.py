"""Saving, loading and downloading checkpoints through the public API."""

import os
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import egoground
from egoground import InputError
from egoground.geometry.box_iou import compute_iou
from egoground.geometry.rotations import euler_to_matrix
from egoground.geometry.transforms import make_transform
from egoground.grounders.network import DetectorGrounder, NetworkGrounder
from egoground.grounders.view_coverage import complete_coverage
from egoground.networks import pretrained
from egoground.networks.checkpoints import load_network, save_network
from egoground.networks.config import TextConfig
from egoground.networks.official_checkpoints import read_official_checkpoint
from egoground.rgbd.scan import Scan
from egoground.synth.export import write_capture
from egoground.utils.safetensors_io import load_tensors
from support.tiny_networks import (
    make_room_scene,
    make_synthetic_tokens,
    make_tiny_network,
    perturb_weights,
    render_test_room,
)

PARTIAL_DETECTOR_STATE = {
    "bbox_head.conv_center.kernel": torch.ones(128, 1),
    "bbox_head.conv_cls.bias": torch.ones(1, 2),
    "backbone_lidar.norm1.bn.weight": torch.ones(64),
}


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    capture_directory = tmp_path_factory.mktemp("capture")
    write_capture(render_test_room()[0], capture_directory)
    return egoground.open_scan(capture_directory)


@pytest.fixture
def checkpoint_path(tmp_path):
    save_network(perturb_weights(make_tiny_network("baseline")), tmp_path / "tiny.safetensors")
    return tmp_path / "tiny.safetensors"


@pytest.mark.parametrize("preset", ["combined", "baseline-released", "proxy-released"])
@torch.no_grad()
def test_checkpoint_round_trip_preserves_network(tmp_path, preset):
    network = perturb_weights(make_tiny_network(preset)).eval()
    save_network(network, tmp_path / "network.safetensors")
    loaded_network = load_network(tmp_path / "network.safetensors")
    assert loaded_network.config == network.config
    inputs = ([make_room_scene(network.config)], make_synthetic_tokens([4]), [1])
    assert torch.equal(loaded_network(*inputs).logits, network(*inputs).logits)
    expected_flags = [param.requires_grad for param in network.parameters()]
    assert [param.requires_grad for param in loaded_network.parameters()] == expected_flags


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o077, 0o600)])
def test_checkpoint_mode_follows_umask(tmp_path, umask, mode):
    previous_umask = os.umask(umask)
    try:
        save_network(make_tiny_network("baseline"), tmp_path / "network.safetensors")
    finally:
        os.umask(previous_umask)
    assert (tmp_path / "network.safetensors").stat().st_mode & 0o777 == mode


def test_checkpoint_omits_frozen_pretrained_text_encoder(tmp_path, scan):
    network = make_tiny_network("baseline", text=TextConfig("google/owlvit-base-patch32"))
    path = tmp_path / "network"
    save_network(network, path, torch.float16)
    assert path.stat().st_size < 2_000_000
    actual, expected = (
        grounder.locate(grounder.encode(scan), "the chair").scores[0]
        for grounder in (egoground.load(path, "cpu"), NetworkGrounder(network, "cpu"))
    )
    assert actual == pytest.approx(expected, rel=0.05)


def test_locate_is_equivariant_to_rigid_transform(checkpoint_path, scan):
    grounder = egoground.load(str(checkpoint_path), "cpu")
    T_new_world = make_transform(euler_to_matrix(np.array([0.7, 1.5, -0.3])), np.array([40, -7, 3]))
    frames = [replace(frame, T_world_cam=T_new_world @ frame.T_world_cam) for frame in scan.frames]
    answer = grounder.locate(grounder.encode(scan), "the chair", top=5)
    new_answer = grounder.locate(grounder.encode(Scan(scan.name, frames)), "the chair", top=5)
    expected_corners = answer.boxes.transform(T_new_world).compute_corners()
    np.testing.assert_allclose(new_answer.boxes.compute_corners(), expected_corners, atol=1e-2)
    assert answer.scores.tolist() == sorted(answer.scores, reverse=True)
    assert len(answer.to_dict()["boxes"]) == 5


def test_locate_suppresses_overlapping_boxes(checkpoint_path, scan):
    grounder = egoground.load(checkpoint_path, "cpu")
    grounder.network.decoder.head.regress[-1].bias.data[3:6] = 0.5  # boxes large enough to overlap
    boxes = grounder.locate(grounder.encode(scan), "the chair", top=99).boxes
    assert len(boxes) < grounder.network.config.decoder.queries
    assert np.triu(compute_iou(boxes, boxes), 1).max() <= 0.25


def test_detector_grounder_uses_first_mentioned_class(tmp_path, scan):
    network = make_tiny_network("detector")
    network.trunk.neck.classify.bias.data = torch.tensor([-9.0, 0.0, -9.0])
    save_network(network, tmp_path / "detector.safetensors")
    grounder = egoground.load(tmp_path / "detector.safetensors", "cpu")
    assert isinstance(grounder, DetectorGrounder)
    scene = grounder.encode(scan)
    assert len(grounder.locate(scene, "adjustable Chairs by the table", top=3).boxes) == 3
    assert len(grounder.locate(scene, "the table by a chair").boxes) == 0
    with pytest.raises(InputError, match=r"names no class.*table, chair, bin"):
        grounder.locate(scene, "the cabinet")


@pytest.mark.parametrize(
    ("corrupt_checkpoint", "message"),
    [
        (lambda weights, _: weights.pop("decoder.norm.bias"), "decoder.norm.bias is missing"),
        (lambda weights, _: weights.update(extra=torch.zeros(1)), "extra is unexpected"),
        (lambda weights, _: weights.update({"decoder.norm.bias": torch.zeros(3)}), "has shape"),
        (lambda _, metadata: metadata.update(version="2"), "version 2"),
        (lambda _, metadata: metadata.update(config='{"depth": 3}'), "depth"),
        (lambda _, metadata: metadata.update(config='{"heads": 0}'), "heads is 0"),
        (lambda _, metadata: metadata.pop("format"), "no egoground config"),
    ],
)
def test_load_rejects_inconsistent_checkpoint(checkpoint_path, corrupt_checkpoint, message):
    weights, metadata = load_tensors(checkpoint_path)
    corrupt_checkpoint(weights, metadata)
    save_file(weights, checkpoint_path.with_stem("corrupt"), metadata)
    with pytest.raises(InputError, match=f"corrupt.*{message}"):
        egoground.load(checkpoint_path.with_stem("corrupt"))


def test_overwriting_checkpoint_keeps_loaded_weights_and_fails_checksum(checkpoint_path):
    network = load_network(checkpoint_path)
    expected_state = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    half_size = checkpoint_path.stat().st_size // 2
    with checkpoint_path.open("rb+") as file:
        file.seek(half_size)
        file.write(bytes(half_size))
    torch.testing.assert_close(network.state_dict(), expected_state, rtol=0, atol=0)
    with pytest.raises(InputError, match=r"tiny\.safetensors is corrupt"):
        load_network(checkpoint_path)


def test_encode_covers_every_room_of_a_floor_or_rejects_it(checkpoint_path, scan):
    grounder = egoground.load(checkpoint_path, "cpu")
    room_count = grounder.network.config.input.views + 2
    frames = []
    for room_index in range(room_count):
        T_floor_room = make_transform(np.eye(3), np.array([10.0 * room_index, 0, 0]))
        frames += [
            replace(
                frame,
                name=f"{room_index}/{frame.name}",
                T_world_cam=T_floor_room @ frame.T_world_cam,
            )
            for frame in scan.frames[:2]
        ]
    scene = grounder.encode(Scan("floor", frames))
    assert len({view.name.partition("/")[0] for view in scene.views_room}) == room_count

    with pytest.raises(InputError, match=r"too large for this network.*default model"):
        complete_coverage(Scan("floor", frames), [frames[0].decode()], max_count=3)


def test_load_reports_invalid_model_name_or_file(tmp_path, checkpoint_path):
    (tmp_path / "partial.safetensors").write_bytes(checkpoint_path.read_bytes()[:-10])
    torch.save([1, 2], tmp_path / "list.pth")
    (tmp_path / "partial.pth").write_bytes((tmp_path / "list.pth").read_bytes()[:-30])
    torch.save({"state_dict": {"fc.weight": torch.zeros(1)}}, tmp_path / "other.pth")
    for model, message in [
        ("embodiedscan-tiny", "no model or file.*embodiedscan-mini"),
        ("runs/best.safetensors", "does not exist"),
        (tmp_path, "is a directory"),
        (tmp_path / "partial.safetensors", "truncated or is not a checkpoint"),
        (tmp_path / "partial.pth", "truncated or is not a checkpoint"),
        (tmp_path / "list.pth", "no `state_dict`"),
        (tmp_path / "other.pth", "first state-dict key is 'fc.weight'"),
    ]:
        with pytest.raises(InputError, match=message):
            egoground.load(model)


@pytest.mark.parametrize("function", [os.mkdir, os.makedirs])
def test_load_does_not_execute_pickled_calls(tmp_path, function):
    class PickledCall:
        def __reduce__(self):
            return function, (str(tmp_path / "marker"),)

    checkpoint = {"state_dict": PARTIAL_DETECTOR_STATE, "meta": PickledCall()}
    torch.save(checkpoint, tmp_path / "calls.pth")
    with pytest.raises(InputError, match=r"calls\.pth"):
        egoground.load(tmp_path / "calls.pth")
    assert not (tmp_path / "marker").exists()


def test_official_reader_infers_legacy_keys_stem_norm_and_class_names(tmp_path):
    metadata = {"dataset_meta": {"classes": ("cup", "bed"), "ids": np.arange(2)}}
    torch.save({"state_dict": PARTIAL_DETECTOR_STATE, "meta": metadata}, tmp_path / "legacy.pth")
    safe_globals = torch.serialization.get_safe_globals()
    config, weights = read_official_checkpoint(tmp_path / "legacy.pth")
    assert (config.detector.names, config.sparse.stem_norm) == (("cup", "bed"), "batch")
    assert "trunk.point_encoder.stem_norm.weight" in weights
    assert set(torch.serialization.get_safe_globals()) == set(safe_globals)


@pytest.mark.parity
def test_official_reader_unpickles_mmengine_checkpoint(reference_data_directory):
    with pytest.raises(InputError, match="its first state-dict key is"):
        egoground.load(reference_data_directory / "parity" / "tiny_mmengine_checkpoint.pth")


@pytest.fixture
def server_directory(tmp_path, monkeypatch):
    """The document root of a local HTTP server that replaces `pretrained.BASE_URL`."""
    directory = tmp_path / "server"
    directory.mkdir()
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory))
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    monkeypatch.setattr(pretrained, "BASE_URL", f"http://127.0.0.1:{server.server_port}/")
    monkeypatch.setattr(pretrained, "user_cache_path", lambda _: tmp_path / "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield directory
    server.shutdown()
    server.server_close()


def test_official_checkpoint_downloads_once_with_license_warning(server_directory, caplog):
    torch.save({"state_dict": PARTIAL_DETECTOR_STATE}, server_directory / "mv-3ddet.pth")
    for _ in range(2):
        with pytest.raises(InputError, match=r"cache.*mv-3ddet.pth does not match"):
            egoground.load("embodiedscan-detector")
        (server_directory / "mv-3ddet.pth").unlink(missing_ok=True)
    assert caplog.text.count("non-commercial") == 1


def test_download_shows_progress_bar_on_terminal(server_directory, monkeypatch, capsys):
    torch.save({"state_dict": PARTIAL_DETECTOR_STATE}, server_directory / "mv-3ddet.pth")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    path = pretrained.fetch_checkpoint("embodiedscan-detector")
    assert path.read_bytes() == (server_directory / "mv-3ddet.pth").read_bytes()
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize("content", [None, b"<html>Sign in</html>", b"PK\x03\x04 truncated"])
def test_failed_download_leaves_no_file(server_directory, tmp_path, content):
    if content:
        (server_directory / "mv-grounding.pth").write_bytes(content)
    with pytest.raises(InputError, match=r"Cannot download .*mv-grounding\.pth"):
        egoground.load("embodiedscan-mini")
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
