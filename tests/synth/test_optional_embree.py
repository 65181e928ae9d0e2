import subprocess
import sys

import pytest

from egoground import InputError
from egoground.synth.camera import look_at
from egoground.synth.render import Renderer
from egoground.synth.room import Room, shell

IMPORT_ALL_MODULES = """
import importlib, pkgutil, sys
sys.modules["embreex"] = None
import egoground.synth
for module in pkgutil.walk_packages(egoground.synth.__path__, "egoground.synth."):
    importlib.import_module(module.name)
"""


def test_synth_modules_import_without_embreex():
    subprocess.run([sys.executable, "-c", IMPORT_ALL_MODULES], check=True)


def test_renderer_without_embreex_raises_error_naming_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "embreex", None)
    renderer = Renderer(Room([], shell((4, 4, 2.5))))
    with pytest.raises(InputError, match=r"needs embreex.*egoground\[synth\]"):
        renderer.item_map(look_at((1, 1, 1), (2, 2, 0)))
