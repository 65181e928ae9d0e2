"""User-supplied models: one directory per class, with y-up meshes in meters."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import trimesh

from egoground.errors import InputError
from egoground.synth.library import MAX_MODEL_BYTES, MODEL_READ_ERRORS, convert_trimesh
from egoground.synth.mesh import Mesh

MESH_SUFFIXES = (".glb", ".gltf", ".obj", ".ply", ".stl")
_MAX_EXTENT_RANGE_M = (0.02, 6)


@dataclass(frozen=True)
class MeshFile:
    path: Path

    @property
    def key(self) -> str:
        return f"{self.path.parent.name}/{self.path.name}"

    def load_mesh(self) -> Mesh:
        try:
            if self.path.stat().st_size > MAX_MODEL_BYTES:
                raise ValueError(f"the file is over {MAX_MODEL_BYTES:,} bytes")
            parts = trimesh.load_scene(self.path, process=False).dump()
            meshes = [convert_trimesh(part) for part in parts if len(getattr(part, "faces", ()))]
            if not meshes:
                raise ValueError("it has no faces")
        except MODEL_READ_ERRORS as error:
            raise InputError(f"{self.path} cannot be read ({error}). Fix or remove it.") from error
        mesh = Mesh.concatenate(meshes).rotate(angle_x=np.pi / 2).center_base()
        min_extent_m, max_extent_m = _MAX_EXTENT_RANGE_M
        if not min_extent_m <= mesh.size.max() <= max_extent_m:
            raise InputError(
                f"{self.path} has a largest extent of {mesh.size.max():.3g}; expected "
                f"{min_extent_m} to {max_extent_m} m. Scale it to meters."
            )
        return mesh


def find_mesh_files(directory: Path) -> dict[str, list[MeshFile]]:
    """Group mesh files by class name: `directory/office_chair/` is the class "office chair"."""
    class_files: dict[str, list[MeshFile]] = {}
    for path in sorted(directory.glob("*/*")):
        if path.suffix.lower() in MESH_SUFFIXES and not path.parent.name.startswith("."):
            words = path.parent.name.lower().replace("_", " ").replace(".", " ").split()
            class_files.setdefault(" ".join(words), []).append(MeshFile(path))
    return class_files
