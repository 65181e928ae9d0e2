import re

import pytest

from egoground.grounders.open_vocab.grounder import OpenVocabGrounder
from egoground.utils.cache import code_fingerprint
from egoground.utils.cache.code_fingerprint import SNAPSHOT, PackageSnapshot
from egoground.utils.cache.store import DiskCache

MODEL_SOURCE = '''"""Module docstring."""
import numpy
from typing import TYPE_CHECKING
from toy.layers import linear
if TYPE_CHECKING:
    from toy.viewer import Viewer
SCALE = 2
"""Attribute docstring."""
def predict(x):
    """Function docstring."""
    from toy.lazy import normalize
    return normalize(x) * SCALE  # comment
'''
PACKAGE_FILES = {
    "__init__.py": "",
    "model.py": MODEL_SOURCE,
    "lazy.py": "TABLES = 'classes.csv', 'tables/sizes.csv'\n",
    "viewer.py": "TEMPLATE = 'page.html'\n",
    "layers/__init__.py": "",
    "layers/linear.py": "import toy.layers.activation\n",
    "layers/activation.py": "SLOPE = 2\n",
    "layers/unused.py": "SLOPE = 2\n",
    "classes.csv": "chair,2\n",
    "tables/sizes.csv": "chair,2\n",
    "page.html": "2\n",
}


@pytest.fixture
def package(tmp_path):
    for name, content in PACKAGE_FILES.items():
        (tmp_path / "toy" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "toy" / name).write_text(content)
    return tmp_path / "toy"


@pytest.mark.parametrize(
    ("name", "old_text", "new_text", "expects_change"),
    [
        ("model.py", "docstring", "text", False),
        ("model.py", '    """Function docstring."""\n', "", False),
        ("model.py", "  # comment", "\n\n# other comment", False),
        ("model.py", "SCALE = 2", "SCALE = (2)", False),
        ("viewer.py", "page", "index", False),
        ("layers/unused.py", "2", "3", False),
        ("page.html", "2", "3", False),
        ("model.py", "2", "3", True),
        ("lazy.py", "TABLES", "FILES", True),
        ("layers/__init__.py", "", "SLOPE = 3", True),
        ("layers/activation.py", "2", "3", True),
        ("classes.csv", "2", "3", True),
        ("tables/sizes.csv", "2", "3", True),
    ],
)
def test_fingerprint_changes_only_with_reachable_code_and_data(
    package, tmp_path, name, old_text, new_text, expects_change
):
    cache, snapshot = DiskCache(tmp_path / "cache"), PackageSnapshot(package)
    old_fingerprint = snapshot.compute_fingerprint(["toy.model"], cache)
    assert old_text in PACKAGE_FILES[name]
    (package / name).write_text(PACKAGE_FILES[name].replace(old_text, new_text))
    new_fingerprint = PackageSnapshot(package).compute_fingerprint(["toy.model"], cache)
    assert (new_fingerprint != old_fingerprint) == expects_change
    assert snapshot.compute_fingerprint(["toy.model"]) == old_fingerprint


def test_fingerprint_changes_with_library_version(package, tmp_path, monkeypatch):
    cache, snapshot = DiskCache(tmp_path / "cache"), PackageSnapshot(package)
    assert snapshot.find_dependencies(["toy.model"])[2] == ["numpy"]
    assert any(name.startswith("numpy-") for name in code_fingerprint._describe_environment())
    old_fingerprint = snapshot.compute_fingerprint(["toy.model"], cache)
    monkeypatch.setattr(code_fingerprint, "_describe_environment", lambda: ["numpy-99.dist-info"])
    assert snapshot.compute_fingerprint(["toy.model"], cache) == old_fingerprint
    monkeypatch.setattr(code_fingerprint, "_get_library_versions", lambda _: ["99"])
    assert snapshot.compute_fingerprint(["toy.model"]) != old_fingerprint


def test_cached_fingerprint_parses_no_source(package, tmp_path, monkeypatch):
    cache = DiskCache(tmp_path / "cache")
    expected = PackageSnapshot(package).compute_fingerprint(["toy.model"], cache)
    monkeypatch.setattr(code_fingerprint, "_summarize_module", lambda _: pytest.fail("parsed"))
    assert PackageSnapshot(package).compute_fingerprint(["toy.model"], cache) == expected


def test_package_root_covers_its_modules_and_unknown_root_raises(package):
    snapshot = PackageSnapshot(package)
    assert "toy.layers.unused" in snapshot.find_dependencies(["toy.layers"])[0]
    with pytest.raises(ValueError, match=r"toy\.renamed"):
        snapshot.compute_fingerprint(["toy.renamed"])


def test_default_grounder_dependencies_exclude_downstream_packages():
    modules, data_paths, libraries = SNAPSHOT.find_dependencies([OpenVocabGrounder.__module__])
    assert "egoground.grounders.open_vocab.lifting" in modules
    assert [path.name for path in data_paths] == ["object_classes.csv"]
    assert {"numpy", "PIL", "scipy", "torch"} <= set(libraries)
    packages = {module.split(".")[1] for module in modules if "." in module}
    assert not packages & {"benchmark", "cli", "ensemble", "synth", "training", "visualization"}


def test_every_data_file_is_named_by_a_literal():
    """A file that code opens by a computed name would be missing from the fingerprints."""
    _, data_paths, _ = SNAPSHOT.find_dependencies(["egoground"])
    assert {path.name for path in SNAPSHOT.data_digests.keys() - data_paths} <= {"py.typed"}


def test_model_code_has_no_dynamic_imports():
    """Fingerprints follow only import statements. `Answer` uses a lazy export only for drawing."""
    roots = ["egoground.grounders", "egoground.io", "egoground.benchmark.runner"]
    pattern = rb"import_module|__import__|^\s*(import egoground$|from egoground import|from \.)"
    dynamic_importers = {
        module
        for module in SNAPSHOT.find_dependencies(roots)[0]
        if re.search(pattern, SNAPSHOT.sources[module], re.MULTILINE)
    }
    assert dynamic_importers <= {"egoground", "egoground.grounders.answer"}
