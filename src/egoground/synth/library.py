"""Reader for Sweet Home 3D libraries: zip archives of OBJ models with names and metric sizes."""

import io
import re
import zipfile
import zlib
from collections import defaultdict
from dataclasses import dataclass
from itertools import compress
from pathlib import Path, PurePosixPath

import numpy as np
import trimesh
from jaxtyping import Float
from trimesh.visual.material import PBRMaterial, SimpleMaterial

from egoground.errors import InputError
from egoground.geometry.transforms import make_transform
from egoground.synth.mesh import Material, Mesh, as_texture
from egoground.synth.shapes import Size

DEBIAN_LIBRARY_DIRECTORY = Path("/usr/share/sweethome3d/furniture")
MAX_MODEL_BYTES = 200_000_000

_CATALOG_MEMBER = "PluginFurnitureCatalog.properties"
_R_MODEL_FILE = np.array([[1, 0, 0], [0, 0, -1], [0, 1, 0]])  # files are y-up and face +z
_MAX_TEXTURE_PX = 512
_MIN_OPACITY = 0.6
_DEFAULT_COLOR = (200, 200, 200)
_LICENSE_PATTERN = re.compile(r"Creative Commons (Zero|Attribution[A-Za-z, -]*? \d\.\d)")
MODEL_READ_ERRORS = (OSError, LookupError, ValueError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True, eq=False)
class LibraryModel:
    """An entry of a library's catalog. `load_mesh` reads its geometry."""

    name: str
    category: str
    creator: str
    license: str
    """License in the catalog. A notice in the model's directory may be stricter."""
    size: Size
    R_upright_file: Float[np.ndarray, "3 3"]
    archive: Path
    member: PurePosixPath

    @property
    def key(self) -> str:
        return f"{self.archive.stem}/{self.member.stem}"

    def load_mesh(self) -> Mesh:
        """Load the mesh at metric size, without glass, which RGB-D cameras do not record."""
        try:
            parts = self._read_parts()
            mesh = Mesh.concatenate([convert_trimesh(part) for part in parts])
        except MODEL_READ_ERRORS as error:
            raise InputError(
                f"{self.archive}: {self.member} cannot be read ({error}). "
                "Install the library again, or choose another model."
            ) from error
        # Resize before removing glass, because the size in the catalog includes it.
        T_model_file = make_transform(_R_MODEL_FILE @ self.R_upright_file, np.zeros(3))
        mesh = mesh.transform(T_model_file).resize(self.size)
        is_opaque = [_get_opacity(part) >= _MIN_OPACITY for part in parts]
        return Mesh(tuple(compress(mesh.surfaces, is_opaque))) if any(is_opaque) else mesh

    def list_members(self) -> list[str]:
        """Return the archive members that this model needs: the catalog and its directory."""
        with zipfile.ZipFile(self.archive) as archive:
            return [
                _CATALOG_MEMBER,
                *(entry.filename for entry in self._list_directory_entries(archive)),
            ]

    def read_license(self) -> str:
        """Return the license in the model's notice file, or the catalog's if there is none."""
        with zipfile.ZipFile(self.archive) as archive:
            notices = [
                entry
                for entry in self._list_directory_entries(archive)
                if "license" in entry.filename.lower()
            ]
            text = " ".join(archive.read(entry).decode("latin-1") for entry in notices)
        match = _LICENSE_PATTERN.search(" ".join(re.sub(r"<[^>]*>", " ", text).split()))
        return match[0] if match else self.license

    def _list_directory_entries(self, archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
        prefix = f"{self.member.parent}/".removeprefix("./")
        entries = [
            entry
            for entry in archive.infolist()
            if entry.filename.startswith(prefix) and "/" not in entry.filename[len(prefix) :]
        ]
        if sum(entry.file_size for entry in entries) > MAX_MODEL_BYTES:
            raise ValueError(f"its directory contains over {MAX_MODEL_BYTES:,} bytes")
        return [entry for entry in entries if not entry.is_dir()]

    def _read_parts(self) -> list[trimesh.Trimesh]:
        with zipfile.ZipFile(self.archive) as archive:
            entries = self._list_directory_entries(archive)
            files = {PurePosixPath(entry.filename).name: archive.read(entry) for entry in entries}
        # Resolve textures only within `files`, regardless of the paths in the material file.
        scene = trimesh.load_scene(
            io.StringIO(files[self.member.name].decode(errors="replace")),
            file_type="obj",
            resolver=trimesh.resolvers.ZipResolver(files),
            process=False,
        )
        parts = [part for part in scene.geometry.values() if isinstance(part, trimesh.Trimesh)]
        if not parts:
            raise ValueError("it has no faces")
        return parts


def open_library(directory: Path = DEBIAN_LIBRARY_DIRECTORY) -> dict[str, LibraryModel]:
    """Index the .sh3f files in `directory`. Keys have the form "BlendSwap-CC-0/couch"."""
    archives = sorted(directory.glob("*.sh3f"))
    if not archives:
        raise InputError(
            f"{directory} has no furniture libraries (.sh3f files). On Debian or Ubuntu, run "
            "`sudo apt install sweethome3d-furniture`. Elsewhere, download them from "
            "https://www.sweethome3d.com/importModels.jsp and pass their directory."
        )
    models: dict[str, LibraryModel] = {}
    for archive in archives:
        try:
            models |= _read_catalog(archive)
        except MODEL_READ_ERRORS as error:
            raise InputError(
                f"{archive} is not a Sweet Home 3D furniture library ({error!r}). "
                "Remove it, or install it again."
            ) from error
    return models


def _read_catalog(path: Path) -> dict[str, LibraryModel]:
    with zipfile.ZipFile(path) as archive:
        if archive.getinfo(_CATALOG_MEMBER).file_size > MAX_MODEL_BYTES:
            raise ValueError(f"its catalog is over {MAX_MODEL_BYTES:,} bytes")
        text = archive.read(_CATALOG_MEMBER).decode("latin-1")
    # Lines are "key#number=value" for a model, and "key=value" for the whole library.
    entries: dict[str, dict[str, str]] = defaultdict(dict)
    for key, entry_id, value in re.findall(r"^(\w+)(#\d+)?=(.*)$", text, re.MULTILINE):
        entries[entry_id][key] = re.sub(
            r"\\u(\w{4})", lambda match: chr(int(match[1], 16)), value
        ).strip()
    library_license = entries.pop("", {}).get("license", "unknown")

    models = {}
    for entry in entries.values():
        member = PurePosixPath(entry["model"].lstrip("/"))
        width, depth, height = (float(entry[key]) / 100 for key in ("width", "depth", "height"))
        rotation = entry.get("modelRotation", "1 0 0 0 1 0 0 0 1")
        models[f"{path.stem}/{member.stem}"] = LibraryModel(
            name=entry["name"],
            category=entry.get("category", ""),
            creator=entry.get("creator", "unknown"),
            license=entry.get("license", library_license),
            size=(width, depth, height),
            R_upright_file=np.array(rotation.split(), dtype=float).reshape(3, 3),
            archive=path,
            member=member,
        )
    return models


def _get_material(part: trimesh.Trimesh) -> SimpleMaterial:
    if part.visual.kind in ("vertex", "face"):
        return SimpleMaterial(diffuse=part.visual.main_color)
    material = getattr(part.visual, "material", None) or SimpleMaterial(diffuse=_DEFAULT_COLOR)
    return material.to_simple() if isinstance(material, PBRMaterial) else material


def _get_opacity(part: trimesh.Trimesh) -> float:
    return float(_get_material(part).kwargs.get("d", [1])[-1])


def convert_trimesh(part: trimesh.Trimesh) -> Mesh:
    """Convert `part` to a `Mesh` with its JPEG or PNG texture, or else its diffuse color."""
    source_material = _get_material(part)
    material: Material = as_texture(source_material.diffuse[:3])
    # Pillow decodes some other formats (EPS) by running an external program.
    if source_material.image is not None and source_material.image.format in ("JPEG", "PNG"):
        image = source_material.image.convert("RGB")
        image.thumbnail((_MAX_TEXTURE_PX, _MAX_TEXTURE_PX))
        material = np.asarray(image)
    return Mesh.from_trimesh(part, material, source_material.name or "")
