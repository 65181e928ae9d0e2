"""Object classes, the 3D models of each class, and the train/val split of those models."""

import hashlib
import re
import tomllib
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Literal, Self

import numpy as np
from numpy.random import Generator

from egoground.errors import InputError
from egoground.synth import materials
from egoground.synth.custom_meshes import MeshFile, find_mesh_files
from egoground.synth.library import LibraryModel, open_library
from egoground.synth.mesh import Mesh
from egoground.synth.procedural import BUILDERS

Split = Literal["train", "val"]
ModelSource = LibraryModel | MeshFile

LIBRARY_NAMES = {"0": "BlendSwap-CC-0", "by": "BlendSwap-CC-BY", "k": "KatorLegaz", "s": "Scopia"}
_FAMILIES_PER_VAL_FAMILY = 5
_CUSTOM_MESH_RATIO = 0.85
_PILLOW_SURFACE_PATTERN = re.compile("pillow|cosins|^cushions$|cojoncillos", re.IGNORECASE)


@dataclass(frozen=True)
class ObjectClass:
    """An entry of classes.toml, whose header documents the fields."""

    name: str
    models: str = ""
    procedural_ratio: float = 1.0
    placement: str = ""
    base_height_range_m: tuple[float, float] = (0, 0)
    palette: str = ""
    support_type: str = ""
    companions: tuple[str, ...] = ()
    has_front: bool = True
    tilt_probability: float = 0

    @property
    def label(self) -> str:
        return self.name.partition(".")[0]


@cache
def load_object_classes() -> dict[str, ObjectClass]:
    entries = tomllib.loads((files("egoground.synth") / "classes.toml").read_text("utf-8"))
    return {
        name: ObjectClass(name, companions=tuple(entry.pop("companions", ())), **entry)
        for name, entry in entries.items()
    }


@dataclass(frozen=True, eq=False)
class ModelCatalog:
    classes: dict[str, ObjectClass]
    models: dict[Split, dict[str, list[ModelSource]]]

    @classmethod
    def from_directory(cls, directory: Path | None) -> Self:
        """Index `directory`: .sh3f libraries, or one subdirectory of mesh files per class.

        With `directory=None`, the catalog contains only procedural models. A family is a group of
        near-duplicate models, and is assigned to one split as a whole.
        """
        classes = dict(load_object_classes())
        families: dict[str, list[list[ModelSource]]] = {}
        if (
            directory is not None
            and not any(directory.glob("*.sh3f"))
            and (custom_meshes := find_mesh_files(directory))
        ):
            for name, mesh_files in custom_meshes.items():
                object_class = classes.get(name) or ObjectClass(name, placement="auto")
                classes[name] = replace(
                    object_class, procedural_ratio=1 - _CUSTOM_MESH_RATIO, palette=""
                )
                families[name] = [[mesh_file] for mesh_file in mesh_files]
        elif directory is not None:
            families = _load_library_families(directory)
        models: dict[Split, dict[str, list[ModelSource]]] = {"train": {}, "val": {}}
        for name, class_families in families.items():
            class_families.sort(key=lambda family: hashlib.sha256(family[0].key.encode()).digest())
            val_family_count = (
                max(round(len(class_families) / _FAMILIES_PER_VAL_FAMILY), 1)
                if len(class_families) > 1
                else 0
            )
            models["val"][name] = [
                model for family in class_families[:val_family_count] for model in family
            ]
            models["train"][name] = [
                model for family in class_families[val_family_count:] for model in family
            ]
        return cls(classes, models)

    @property
    def sources(self) -> list[ModelSource]:
        return [
            source
            for class_sources in self.models.values()
            for sources in class_sources.values()
            for source in sources
        ]

    @property
    def labels(self) -> list[str]:
        return sorted(
            {
                object_class.label
                for name, object_class in self.classes.items()
                if self.has_model(name, "train")
            }
        )

    def has_model(self, class_name: str, split: Split) -> bool:
        return class_name in BUILDERS or bool(self.models[split].get(class_name))

    def sample_mesh(self, class_name: str, split: Split, rng: Generator) -> Mesh:
        """Sample a mesh of `class_name` with random scale and material, based at the origin."""
        object_class, models = self.classes[class_name], self.models[split].get(class_name)
        if class_name in BUILDERS and (not models or rng.random() < object_class.procedural_ratio):
            return BUILDERS[class_name](rng).center_base()
        mesh = _load_mesh(materials.sample_choice(rng, models or []), object_class.label)
        scale = rng.uniform(0.93, 1.07) * rng.uniform((0.94, 0.96, 0.97), (1.06, 1.04, 1.03))
        mesh = mesh.transform(np.diag([*scale, 1]))
        if object_class.palette and rng.random() < 0.8:
            return materials.replace_dominant_material(
                mesh, materials.sample_material(rng, object_class.palette)
            )
        return mesh


def used_members(folder: Path) -> dict[Path, list[str]]:
    """Return the archive members that room generation reads, for each library in `folder`.

    Archives that contain only these members generate the same rooms.
    """
    members = defaultdict(set)
    for model in ModelCatalog.from_directory(folder).sources:
        if isinstance(model, LibraryModel):
            members[model.archive].update(model.list_members())
    return {archive: sorted(names) for archive, names in members.items()}


def _load_library_families(directory: Path) -> dict[str, list[list[ModelSource]]]:
    library = open_library(directory)

    def resolve_family(family: str) -> list[ModelSource]:
        parts = (short_key.split("/") for short_key in family.split("+"))
        keys = (f"{LIBRARY_NAMES[prefix]}/{stem}" for prefix, stem in parts)
        return [library[key] for key in keys if key in library]

    families = {
        name: [family for family in map(resolve_family, object_class.models.split()) if family]
        for name, object_class in load_object_classes().items()
    }
    if not any(families.values()):
        raise InputError(
            f"The libraries in {directory} contain none of the models that classes.toml lists. "
            f"Add {', '.join(LIBRARY_NAMES.values())} (.sh3f files, version 1.8 or newer)."
        )
    return families


@cache
def _load_mesh(source: ModelSource, label: str) -> Mesh:
    surfaces = source.load_mesh().surfaces
    if isinstance(source, LibraryModel) and label in ("bed", "sofa"):
        # Pillows are a separate class, so unlabeled ones would make descriptions ambiguous.
        surfaces = tuple(
            surface for surface in surfaces if not _PILLOW_SURFACE_PATTERN.search(surface.name)
        )
    array_fields = "triangles", "normals", "uv"
    return Mesh(
        tuple(
            replace(
                surface,
                **{name: getattr(surface, name).astype(np.float32) for name in array_fields},
            )
            for surface in Mesh(surfaces).center_base().surfaces
        )
    )
