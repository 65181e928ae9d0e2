"""Find the object that a sentence describes in posed RGB-D frames, as a 9-DoF box."""

from importlib import import_module
from typing import TYPE_CHECKING

# Exports are imported on first use, so that `egoground --help` loads neither NumPy nor PyTorch.
_EXPORT_MODULES = {
    "Answer": "grounders.answer",
    "Boxes": "geometry.boxes",
    "Grounder": "grounders.base",
    "InputError": "errors",
    "ObjectList": "rgbd.object_list",
    "Scan": "rgbd.scan",
    "Scene": "grounders.base",
    "Status": "grounders.answer",
    "box_iou": "geometry.box_iou",
    "evaluate": "benchmark.evaluation",
    "load": "grounders.registry",
    "open_dataset": "benchmark.dataset",
    "open_scan": "io.open_scan",
    "render_answer_png": "visualization.answer_image",
    "scan_from_arrays": "io.arrays",
    "scan_from_objects": "io.formats.object_json",
    "train": "training.run",
}

__version__ = "0.1.0"
__all__ = [
    "Answer",
    "Boxes",
    "Grounder",
    "InputError",
    "ObjectList",
    "Scan",
    "Scene",
    "Status",
    "__version__",
    "box_iou",
    "evaluate",
    "load",
    "open_dataset",
    "open_scan",
    "render_answer_png",
    "scan_from_arrays",
    "scan_from_objects",
    "train",
]

if TYPE_CHECKING:
    from egoground.benchmark.dataset import open_dataset
    from egoground.benchmark.evaluation import evaluate
    from egoground.errors import InputError
    from egoground.geometry.box_iou import box_iou
    from egoground.geometry.boxes import Boxes
    from egoground.grounders.answer import Answer, Status
    from egoground.grounders.base import Grounder, Scene
    from egoground.grounders.registry import load
    from egoground.io.arrays import scan_from_arrays
    from egoground.io.formats.object_json import scan_from_objects
    from egoground.io.open_scan import open_scan
    from egoground.rgbd.object_list import ObjectList
    from egoground.rgbd.scan import Scan
    from egoground.training.run import train
    from egoground.visualization.answer_image import render_answer_png
else:  # a type checker that sees `__getattr__` accepts any misspelled name

    def __getattr__(name: str) -> object:
        if name not in _EXPORT_MODULES:
            raise AttributeError(f"module 'egoground' has no attribute {name!r}")
        return getattr(import_module(f"egoground.{_EXPORT_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
