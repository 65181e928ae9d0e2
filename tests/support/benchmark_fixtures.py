"""Fixtures of the evaluation, ensemble and training tests."""

import json

import pytest

from egoground.cli import main
from support.tiny_dataset import write_tiny_dataset


@pytest.fixture(scope="session")
def tiny_root(tmp_path_factory):
    """A dataset root that all tests share. Copy it before modifying it."""
    return write_tiny_dataset(tmp_path_factory.mktemp("data"), train=0, val=3)


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    from egoground.networks.checkpoints import save_network
    from support.tiny_networks import make_tiny_network

    directory = tmp_path_factory.mktemp("checkpoints")
    paths = {
        preset: directory / f"{preset}.safetensors" for preset in ("baseline", "proxy", "detector")
    }
    for preset, path in paths.items():
        save_network(make_tiny_network(preset), path)
    return paths


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    """Run egoground in an empty directory. Return its stdout, parsed with --json, and stderr."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, status=0):
        assert main(list(map(str, arguments))) == status, capsys.readouterr().err
        stdout, stderr = capsys.readouterr()
        return json.loads(stdout) if "--json" in arguments and not status else stdout, stderr

    return run_command
