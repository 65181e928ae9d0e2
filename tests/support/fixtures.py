"""Fixtures of the cache, visualization and viewer tests."""

import pytest

import egoground
from egoground.synth.export import write_capture
from support.fakes import install_color_detector, render_test_room, save_tiny_detector


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """An empty cache directory per test. Grounders use it if they are loaded after this fixture."""
    monkeypatch.setenv("EGOGROUND_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("EGOGROUND_CACHE_GB", raising=False)
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def tiny_detector(tmp_path_factory):
    return save_tiny_detector(tmp_path_factory.mktemp("detector"))


@pytest.fixture
def detected_images(monkeypatch):
    """The images that the fake detector has processed so far."""
    return install_color_detector(monkeypatch)


@pytest.fixture
def grounder(tiny_detector, detected_images):
    return egoground.load(tiny_detector)


@pytest.fixture
def capture(tmp_path):
    write_capture(render_test_room()[0], tmp_path / "room")
    return tmp_path / "room"
