import os
from importlib.util import find_spec
from pathlib import Path

import pytest

import egoground

pytest_plugins = ["support.fixtures", "support.benchmark_fixtures"]


@pytest.fixture(scope="session")
def reference_data_directory():
    """The real captures and recordings in ../shared. Tests that use it skip when it is absent."""
    directory = Path(__file__).resolve().parents[2] / "shared"
    if not directory.is_dir():
        pytest.skip("needs ../shared")
    return directory


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache(tmp_path_factory):
    """No test uses the user's cache. xdist workers share one, so each image is detected once."""
    directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        directory = directory.parent
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EGOGROUND_CACHE", str(directory / "scene-cache"))
        yield


@pytest.fixture(scope="session", autouse=True)
def _skip_rendering_without_embree():
    """Where embreex is not installed (Linux on ARM), a test skips when it starts to render."""
    with pytest.MonkeyPatch.context() as patch:
        if find_spec("embreex") is None:
            patch.setattr(
                "egoground.synth.tracer.require_embree", lambda: pytest.skip("needs embreex")
            )
        yield


@pytest.fixture(scope="session")
def default_grounder(_isolate_cache):
    """The default grounder with the real detector, which the first run downloads."""
    return egoground.load()
