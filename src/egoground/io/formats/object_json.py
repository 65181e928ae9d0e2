"""Object lists: labeled boxes from a JSON file, or from the same records in memory."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from PIL import ImageColor
from pydantic import (
    BaseModel,
    Field,
    StringConstraints,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)
from scipy.spatial.transform import Rotation

from egoground.errors import InputError
from egoground.geometry.boxes import Boxes
from egoground.geometry.rotations import euler_to_matrix
from egoground.io.parsing.cells import METERS_PER_UNIT, split_words
from egoground.io.parsing.file_store import FileEntry
from egoground.io.parsing.json_files import format_validation_error, read_json
from egoground.rgbd.object_list import ObjectList

MAX_OBJECTS = 10_000
MAX_JSON_BYTES = 32 * 2**20
MAX_SIZE_M = 200

_Coordinate = Annotated[float, Field(gt=-1e8, lt=1e8)]
_Length = Annotated[float, Field(ge=0, lt=1e8)]
_Channel = Annotated[float, Field(ge=0, le=255)]
_Vector = tuple[_Coordinate, _Coordinate, _Coordinate]
_Quaternion = tuple[_Coordinate, _Coordinate, _Coordinate, _Coordinate]

_KEY_BY_ALIAS = {
    alias: key
    for key, aliases in {
        "center": "centre",
        "rotation": "rotation_matrix orientation quaternion quat",
        "quaternion_xyzw": "quat_xyzw xyzw",
        "quaternion_wxyz": "quat_wxyz wxyz",
        "yaw": "yaw_rad",
        "color": "colour rgb color_rgb colour_rgb",
        "units": "unit",
        "up": "up_axis",
    }.items()
    for alias in aliases.split()
}
_GEOMETRY_KEY = re.compile(
    r"(^|_)(rot|rotation|rotvec|quat|quaternion|orientation|euler|angle|heading|theta|yaw|pitch"
    r"|roll|rpy|pose|transform|transformation|matrix|axis|axes|normal|scale|size|extent|dimension"
    r"|dim|width|height|length|depth|radius|pos|position|translation|location|center|centre"
    r"|centroid|origin|offset|corner|bound|b?box|[ao]a?bb|xyz|[lw]{2}h|hwl|gravity|up|[qr]?[xyz]|qw)s?"
    r"(3d)?(_|$)|^(r|min|max|[whl])$"
)
_TEXT_GEOMETRY_KEY = re.compile(
    r"colou?r|rgb|bgr|hsv|(^|_)(units?|up|axis|axes|origin|handed)(_|$)"
)
"""Keys whose value describes a box even if it is a word."""
_UNRELATED_KEY = re.compile(
    r"(^|_)(metadata|score|confidence|count|num|id|image|mask|voxel)(_|$)|2d"
)


class _ObjectRecord(BaseModel):
    id: int | str
    label: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]
    center: _Vector
    size: tuple[_Length, _Length, _Length]
    rotation: tuple[_Vector, _Vector, _Vector] | None = None
    euler_zxy: _Vector | None = None
    quaternion_xyzw: _Quaternion | None = None
    quaternion_wxyz: _Quaternion | None = None
    yaw: _Coordinate | None = None
    yaw_deg: _Coordinate | None = None
    color: tuple[_Channel, _Channel, _Channel] | None = None
    units: str = "m"
    up: _Vector | None = None

    @model_validator(mode="before")
    @classmethod
    def normalize_keys(cls, record: Any) -> Any:
        """Resolve other spellings of the keys, and reject geometry or color under unknown keys."""
        if not isinstance(record, Mapping):
            return record
        fields: dict[str, Any] = {}
        for name, value in record.items():
            key = "_".join(split_words(str(name)))
            key = _KEY_BY_ALIAS.get(key, key)
            value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
            if key == "rotation" and isinstance(value, Mapping) and {*value} == {*"xyzw"}:
                key, value = "quaternion_xyzw", [value[axis] for axis in "xyzw"]
            elif key == "rotation" and isinstance(value, list | tuple) and len(value) == 4:
                raise ValueError(
                    f"{name!r} has no component order. Name it quaternion_xyzw or quaternion_wxyz"
                )
            elif isinstance(value, Mapping) and {*value} == {
                *(axes := "rgb" if key == "color" else "xyz")
            }:
                value = [value[axis] for axis in axes]
            if key not in cls.model_fields:
                _reject_geometry(str(name), value)
            elif value is not None and str(fields.setdefault(key, value)) != str(value):
                raise ValueError(f"{name!r} contradicts another key for the {key}. Keep one")
        return fields

    @field_validator("color", mode="before")
    @classmethod
    def parse_hex_color(cls, value: Any) -> Any:
        if isinstance(value, str) and not re.fullmatch(r"#([0-9a-fA-F]{3}){1,2}", value):
            raise ValueError(f"{value[:40]!r} is not [r, g, b] or '#rrggbb'")
        return ImageColor.getrgb(value) if isinstance(value, str) else value

    @field_validator("up", mode="before")
    @classmethod
    def parse_axis_name(cls, value: Any) -> Any:
        if isinstance(value, str) and (match := re.fullmatch(r"([-+]?)([xyz])", value.lower())):
            return [int(f"{match[1]}1") * (axis == match[2]) for axis in "xyz"]
        return value

    @model_validator(mode="after")
    def check_units(self) -> Self:
        if self.units.lower() not in METERS_PER_UNIT:
            raise ValueError(f"units is {self.units[:40]!r}, not m, cm, mm, in or ft")
        if max(self.size) * METERS_PER_UNIT[self.units.lower()] > MAX_SIZE_M:
            raise ValueError(f'size exceeds {MAX_SIZE_M} m. If it is not in meters, add "units"')
        if max(map(abs, [self.yaw or 0, *(self.euler_zxy or [])])) > 2 * np.pi + 0.01:
            raise ValueError("an angle exceeds 2 pi. yaw and euler_zxy are in radians; use yaw_deg")
        for quaternion in filter(None, (self.quaternion_xyzw, self.quaternion_wxyz)):
            if abs(np.linalg.norm(quaternion) - 1) > 0.05:
                raise ValueError(f"the quaternion {quaternion} does not have unit norm")
        return self

    def list_rotations(self, up: Float[np.ndarray, "3"]) -> list[np.ndarray]:
        """Return the rotation matrix of each key that gives one. Yaw is about `up`."""
        matrices = [np.array(self.rotation)] if self.rotation else []
        matrices += [euler_to_matrix(np.array(self.euler_zxy))] if self.euler_zxy else []
        rotations = [
            Rotation.from_quat(quaternion, scalar_first=is_scalar_first)
            for quaternion, is_scalar_first in [
                (self.quaternion_xyzw, False),
                (self.quaternion_wxyz, True),
            ]
            if quaternion
        ]
        rotations += [
            Rotation.from_rotvec(angle * up, degrees=is_degrees)
            for angle, is_degrees in [(self.yaw, False), (self.yaw_deg, True)]
            if angle is not None
        ]
        return matrices + [rotation.as_matrix() for rotation in rotations]


_OBJECT_LIST_ADAPTER = TypeAdapter(
    Annotated[list[_ObjectRecord], Field(min_length=1, max_length=MAX_OBJECTS)]
)


def read_object_list(path: Path, up: ArrayLike | None = None) -> ObjectList:
    """Read a list of objects, or a mapping with `objects` and their common `units` and `up`."""
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_JSON_BYTES >> 20} MB. Split it.")
    try:
        objects = read_json(FileEntry(path.parent, path.name), has_unique_keys=True)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error}. Check or copy it again.") from error
    if isinstance(objects, dict) and isinstance(records := objects.pop("objects", None), list):
        try:
            defaults = _ObjectRecord.normalize_keys(objects)  # type: ignore[operator]
        except ValueError as error:
            raise InputError(f"{path}: {error}.") from error
        if other_keys := defaults.keys() - {"id", "label", "units", "up"}:
            raise InputError(
                f"{path}: {min(other_keys)!r} applies to no object. Move it into each."
            )
        defaults = {key: defaults[key] for key in ("units", "up") if key in defaults}
        objects = [defaults | record if isinstance(record, dict) else record for record in records]
    return scan_from_objects(objects, name=str(path), up=up)


def scan_from_objects(
    objects: Sequence[Mapping[str, Any]], name: str = "objects", up: ArrayLike | None = None
) -> ObjectList:
    """Build an object list, which the default grounder accepts in place of an RGB-D scan.

    Args:
        objects: 1 to 10,000 dicts with the keys of a JSON object list: a unique `id` (int or str),
            `label`, `center` and `size` (full edge lengths) in meters, and optionally `rotation`
            (3x3, with the box axes as columns; or `euler_zxy`, `quaternion_xyzw`,
            `quaternion_wxyz`, `yaw`, `yaw_deg`), `color` (RGB in [0, 255]), `units` and `up`.
            Values may be NumPy arrays or scalars, and are copied. Other keys are ignored unless
            they describe geometry or color.
        name: Identifies the list in error messages.
        up: The direction opposite to gravity. It overrides the objects' `up`.

    Raises:
        InputError: A key is missing or unsupported, a value is invalid, or an `id` is repeated.
    """
    try:
        records = _OBJECT_LIST_ADAPTER.validate_python(objects)
    except ValidationError as error:
        raise InputError(
            f"{name}{format_validation_error(error)}. Expected a list of objects with id, label, "
            "center and size in meters, and optionally rotation (3x3) and color (0 to 255)."
        ) from error

    ids = tuple(record.id for record in records)
    most_common_id, count = Counter(ids).most_common(1)[0]
    if count > 1:
        raise InputError(f"{name}: {count} objects have the id {most_common_id!r}. Use unique ids.")
    up_vector = _find_up_vector(records, up, name)
    yaw_axis = np.array([0.0, 0, 1]) if up_vector is None else up_vector
    rotations = np.array([_select_rotation(record, yaw_axis, name) for record in records])
    # A reflection describes the same box but has no Euler angles, so flip its first axis.
    rotations[..., 0] *= np.sign(np.linalg.det(rotations))[:, None]
    scales = np.array([[METERS_PER_UNIT[record.units.lower()]] for record in records])
    centers = scales * [record.center for record in records]
    sizes = scales * [record.size for record in records]
    colors = np.array([record.color or [np.nan] * 3 for record in records])
    brightness = colors.max(axis=1)
    is_normalized = (brightness > 0) & (brightness <= 1)
    if is_normalized.any() and ((colors[is_normalized] % 1).any() or np.nanmax(brightness) <= 1):
        raise InputError(
            f"{name}: the color of object {ids[is_normalized.argmax()]!r} is in the range 0 to 1. "
            "Multiply the colors by 255."
        )
    labels = tuple(
        unicodedata.normalize("NFC", " ".join(record.label.split())) for record in records
    )
    return ObjectList(name, ids, labels, Boxes(centers, sizes, rotations), colors, up_vector)


def _find_up_vector(
    records: list[_ObjectRecord], override: ArrayLike | None, name: str
) -> Float[np.ndarray, "3"] | None:
    declared = [record.up for record in records if record.up] if override is None else [override]
    if not declared:
        return None
    vectors = np.array(declared, float)
    norm = np.linalg.norm(vectors[0])
    if vectors.shape[1:] != (3,) or not 1e-9 < norm < np.inf or np.ptp(vectors, axis=0).any():
        raise InputError(f"{name}: up must be one nonzero vector (x, y, z) for all objects.")
    return vectors[0] / norm


def _select_rotation(record: _ObjectRecord, up: Float[np.ndarray, "3"], name: str) -> np.ndarray:
    rotation, *others = record.list_rotations(up) or [np.eye(3)]
    if np.abs(rotation.T @ rotation - np.eye(3)).max() > 0.05:
        raise InputError(
            f"{name}: the rotation of object {record.id!r} is not a rotation matrix. Its columns "
            "must be the box's three orthonormal axes."
        )
    if any(np.abs(np.abs(rotation.T @ other) - np.eye(3)).max() > 0.05 for other in others):
        raise InputError(f"{name}: object {record.id!r} has two different rotations. Keep one.")
    return rotation


def _reject_geometry(name: str, value: Any, max_depth: int = 3) -> None:
    """Raise `ValueError` if the unused key `name`, or a key within it, has geometry or color."""
    key = "_".join(split_words(name))
    if value is None or isinstance(value, bool) or _UNRELATED_KEY.search(key):
        return
    is_numeric = not isinstance(value, str) or bool(re.match(r"\W*\d", value))
    if _TEXT_GEOMETRY_KEY.search(key) or (is_numeric and _GEOMETRY_KEY.search(key)):
        raise ValueError(
            f"the key {name[:60]!r} describes geometry or color in an unknown convention. Convert "
            'it, or move it under "metadata" to ignore it'
        )
    if isinstance(value, Mapping) and max_depth:
        for child_name, child in value.items():
            _reject_geometry(str(child_name), child, max_depth - 1)
