import shutil
from pathlib import Path

import pytest


@pytest.fixture
def release_directory(tmp_path, monkeypatch):
    """The working directory: a copy of the files that release 0.1.0 wrote (write_fixtures.py)."""
    directory = shutil.copytree(Path(__file__).with_name("v0_1_0"), tmp_path / "release")
    monkeypatch.chdir(directory)
    return directory
