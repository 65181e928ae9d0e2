"""The programs in examples/ run, and the public API passes a type checker."""

import gc
import io
import pickle
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import egoground

ROOT = Path(__file__).parents[1]
EXPECTED_OUTPUTS = {
    "01_locate.py": r"found\ncenter \(m\): \[",
    "02_frames_from_arrays.py": r"Answer\(text='the sofa', status='found'",
    "03_object_list.py": r"found \['chair-2'\]\n.*found \['chair-1', 'chair-2'\]\n.*not here \[\]",
    "04_train_and_evaluate.py": r"top-10 at IoU 0.25: \d",
}


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_example_prints_expected_output(path, tmp_path, monkeypatch, capsys):
    arguments = [str(ROOT / "tests/compatibility/v0_1_0/data")] if "train" in path.name else []
    if arguments:  # training writes its features beside the data
        arguments = [str(shutil.copytree(arguments[0], tmp_path / "data"))]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(path), *arguments])
    runpy.run_path(str(path), run_name="__main__")
    assert re.search(EXPECTED_OUTPUTS[path.name], capsys.readouterr().out)


def test_mypy_accepts_readme_and_examples_and_rejects_misspelled_export(tmp_path):
    [readme_example] = re.findall(
        r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8")
    )
    (tmp_path / "readme.py").write_text(readme_example)
    (tmp_path / "misspelled.py").write_text("import egoground\n\negoground.laod()\n")
    paths = [*tmp_path.glob("*.py"), *ROOT.glob("examples/*.py")]
    command = [sys.executable, "-m", "mypy", *paths]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    [error] = [line for line in output.splitlines() if ": error:" in line]
    assert "misspelled.py:3" in error


def test_exports_are_listed_importable_and_documented():
    assert dir(egoground) == sorted(egoground.__all__)
    reference = (ROOT / "docs/api.md").read_text("utf-8")
    for name in egoground.__all__:
        assert getattr(egoground, name)
        assert f"`{name}" in reference


def test_answer_renders_in_notebook_without_retaining_scene(default_grounder):
    scan = egoground.open_scan(Path(egoground.__file__).with_name("demo_room"))
    scene = default_grounder.encode(scan)
    answer = default_grounder.locate(scene, "the sofa")
    assert Image.open(io.BytesIO(answer._repr_png_())).format == "PNG"
    assert max(len(repr(value)) for value in (default_grounder, scan, scene, answer)) < 200
    assert len(pickle.dumps(answer)) < 10_000
    del scene
    gc.collect()
    assert answer._repr_png_() is None
