"""Interpretation of calibration files: camera matrix, image size, lens model and depth scale."""

import re
from dataclasses import replace

import numpy as np

from egoground.errors import InputError
from egoground.io.parsing.cells import is_number, parse_number, split_words
from egoground.io.parsing.distortion import (
    Distortion,
    UnsupportedLensError,
    parse_distortion,
    parse_named_distortion,
)
from egoground.io.parsing.file_store import FileEntry
from egoground.io.parsing.intrinsics import Calibration, parse_calibration
from egoground.io.parsing.poses import convert_pose_matrices
from egoground.io.parsing.settings import KeyValuePairs, convert_table_to_settings, read_settings
from egoground.io.parsing.tables import read_table

_TABLE_SUFFIXES = (".txt", ".csv", ".tsv", ".npy", ".pincam")
_CAMERA_BY_WORD = dict.fromkeys(("color", "colour", "rgb"), "color")
_CAMERA_BY_WORD |= dict.fromkeys(("depth", "ir", "infrared"), "depth")
_QUALIFIERS = re.compile(r"^m_|camera|^cam|image|colou?r|rgb|depth|^ir_|_ir$|_")
# Names without `_QUALIFIERS`, in order of precedence.
_FOCAL_X = "fx flx focalx focallengthx"
_MATRIX = "intrinsicmatrix intrinsicsmatrix calibrationintrinsic k intrinsics intrinsic matrix mtx"
_COEFFICIENTS = (
    "distortioncoefficients distortioncoeffs distortionparameters distortionparams distcoeffs "
    "distcoeff distcoefs distcoef distortion coeffs dist d"
)
_NAMED_COEFFICIENTS = "k1 k2 k3 k4 k5 k6 p1 p2 s1 s2 s3 s4"
_LENS_MODEL = re.compile(
    r"(?i)fish|equi|kannala|kb4|omni|sphere|ucm|theta|brown|prism|division|scaramuzza|cylind|"
    r"panoram|radial|^(mei|ds|fov)$"
)
"""Values of a `model` or `type` key that name a lens model, and not a device."""
# ScanNet's `colorToDepthExtrinsics` does not apply to its frames, which are registered.
_EXTRINSICS_NAME = re.compile(
    r"(?i)(depth|ir).?(to|2).?(colou?r|rgb)|(colou?r|rgb).?(to|2).?depth(?!.?extrinsics$)"
    r"|\b[rt]_(colou?r_depth|rgb_depth|depth_colou?r|depth_rgb)|depth\.extrinsics?\b|\.extrinsics\b"
)
_REALSENSE_MODELS = ("none", "modified brown", "inverse brown", "ftheta", "brown", "kb4")


def read_calibration(entry: FileEntry, camera: str = "color") -> Calibration | None:
    """Read the calibration of `camera` ("color" or "depth"), or None if `entry` has none."""
    return read_calibrations(entry, [camera])[0]


def read_calibrations(entry: FileEntry, cameras: list[str]) -> list[Calibration | None]:
    """Like `read_calibration` for each of `cameras`, parsing `entry` once."""
    settings, source = read_settings(entry), str(entry)
    if entry.suffix in _TABLE_SUFFIXES and not _has_intrinsics(settings):
        table = read_table(entry)
        named_cells = convert_table_to_settings(table)
        if not _has_intrinsics(named_cells):
            # Text above the matrix may still declare the lens or the image size.
            settings = [*_name_values(table.values.ravel(), source), *settings]
        else:
            table.get_columns(table.errors.keys() - table.labels.keys())
            settings = [*named_cells, *settings]
    return [_CameraSettings(settings, camera, source).parse_calibration() for camera in cameras]


def read_distortion(entry: FileEntry, camera: str) -> Distortion | None:
    """Read a file that has only distortion coefficients, by name or in OpenCV's order."""
    settings = read_settings(entry)
    if entry.suffix in _TABLE_SUFFIXES and not settings:
        table = read_table(entry)
        settings = convert_table_to_settings(table) if "k1" in table.preamble.lower() else []
        settings = settings or [("matrix", [*map(str, table.values.ravel())])]
    settings = [("distortion" if name == "matrix" else name, cells) for name, cells in settings]
    return _CameraSettings(settings, camera, str(entry)).parse_lens()


def get_camera_name(name: str) -> str | None:
    """Return "color" or "depth" if the last such word in a key or file `name` denotes it."""
    words = split_words(re.sub(r"(?i)(depth|colou?r|rgb(?!-?d\b))", r" \1 ", name))
    return next((_CAMERA_BY_WORD[word] for word in words[::-1] if word in _CAMERA_BY_WORD), None)


class _CameraSettings:
    """The settings of a file that apply to one camera."""

    def __init__(self, settings: KeyValuePairs, camera: str, source: str) -> None:
        self.settings, self.camera, self.source = settings, camera, source
        self.scope = ""
        """The name of the intrinsics. Of equal keys, the one that is closest to it applies."""
        self.settings_by_key: dict[str, KeyValuePairs] = {}
        for name, cells in settings:
            key = _normalize_name(name)
            if get_camera_name(name) in (camera, None) or re.search("scale|factor|shift|unit", key):
                self.settings_by_key.setdefault(key, []).append((name, cells))

    def parse_calibration(self) -> Calibration | None:
        if not (intrinsics := self._find(f"{_FOCAL_X} {_MATRIX} focallength")):
            return None
        self.scope = intrinsics[0]
        if get_camera_name(self.scope) == "depth":
            self._reject_extrinsics()
        distortion, values = self.parse_lens(), self._parse_intrinsics()
        T_body_cam = None
        if transform := self._get_numbers("localtransform", 12):
            T_body_cam = convert_pose_matrices(np.reshape(transform, (1, 3, 4)))[0]
            if np.isnan(T_body_cam).any():
                raise InputError(f"{self.source}: local_transform is not rigid. Export it again.")
            # RTAB-Map stores rectified images, which the projection matrix describes.
            projection = np.reshape(self._get_numbers("projectionmatrix", 12), (-1, 4))[:, :3]
            if projection.any() and projection.ravel().tolist() != values:
                values, distortion = projection.ravel().tolist(), None
        size = [*self._get_numbers("width w", 1), *self._get_numbers("height h", 1)]
        size = size or self._get_numbers("resolution size", 2, is_optional=True)
        image_size = (int(size[0]), int(size[1])) if len(size) == 2 else None
        calibration = parse_calibration(values, self.source, image_size)
        # A ROS camera's region of interest crops the calibrated image.
        offset = [*self._get_numbers("xoffset", 1), *self._get_numbers("yoffset", 1)]
        if len(offset) == 2 and any(offset):
            raise UnsupportedLensError(
                f"{self.source} has a region of interest at {offset}. Pass --intrinsics FX FY "
                "CX CY with that offset subtracted from CX and CY."
            )
        scales = self._get_numbers(
            "pngscale mapfactor shift scale factor units", 1, is_optional=True
        )
        scale = next((scale for scale in scales if scale > 1e-9), None)
        # RealSense stores meters per unit; the other formats store units per meter.
        depth_scale = scale and (round(1 / scale, 1) if scale < 1 else scale)
        return replace(
            calibration, depth_scale=depth_scale, distortion=distortion, T_body_cam=T_body_cam
        )

    def parse_lens(self) -> Distortion | None:
        model = self._find_lens_model()
        named = {
            key: value[0]
            for key in _NAMED_COEFFICIENTS.split()
            if (value := self._get_numbers(key, 1))
        }
        # MATLAB's names
        named |= zip(("k1", "k2", "k3"), self._get_numbers("radialdistortion"), strict=False)
        named |= zip(("p1", "p2"), self._get_numbers("tangentialdistortion"), strict=False)
        coefficients = [value for index in range(8) for value in self._get_numbers(f"d{index}", 1)]
        setting = self._find(_COEFFICIENTS)
        if setting and (len(setting[1]) > 1 or re.search(r"\d", setting[1][0])):
            coefficients = self._get_numbers(_COEFFICIENTS)
        if coefficients:
            return parse_distortion(model, coefficients, self.source)
        for key in sorted(self.settings_by_key.keys() - {"rows", "cols", "distortionmodel"}):
            for name, cells in self.settings_by_key[key]:
                is_nonzero = any(abs(parse_number(cell) or 0) > 0 for cell in cells)
                if not named and is_nonzero and re.search(r"(?i)(?<!un)distort|dist_?coef", name):
                    raise UnsupportedLensError(
                        f"{self.source} declares distortion as {name.strip('.')}, in an unknown "
                        "order. Name it distortion_coefficients, with k1 k2 p1 p2 k3."
                    )
        return parse_named_distortion(model, named, self.source)

    def _reject_extrinsics(self) -> None:
        """Reject a transform between the cameras, whose direction and unit differ between tools."""
        for name, cells in self.settings:
            values = {round(value, 4) for cell in cells if (value := parse_number(cell))}
            if _EXTRINSICS_NAME.search(name) and values - {0, 1}:
                raise UnsupportedLensError(
                    f"{self.source} declares the transform {name.strip('. ')}. If depth is aligned "
                    "to color, remove the depth camera from this file. Otherwise, move the 4x4 "
                    "depth-to-color matrix, in meters, to extrinsic_depth.txt."
                )

    def _find_lens_model(self) -> str | None:
        models = []
        for key in (
            "distortionmodel",
            "distortiontype",
            "lensmodel",
            "model",
            "modeltype",
            "type",
            "distortion",
        ):
            name, (value, *_) = self._find(key) or ("", [""])
            if value in tuple("012345") and key.endswith("model") and self._find("coeffs"):
                models.append(_REALSENSE_MODELS[int(value)])
            elif _LENS_MODEL.search(value) or (
                re.search("(?i)distortion.?(model|type)|lens", name) and value
            ):
                models.append(value)
        if (flag := self._find("fisheye fisheyemodel isfisheye")) and flag[1][0].lower() in (
            "1",
            "true",
        ):
            models.insert(0, "fisheye")
        for model in models:  # Kalibr names a projection model and a distortion model.
            parse_distortion(model, [], self.source)
        return models[0] if models else None

    def _parse_intrinsics(self) -> list[float]:
        """Return `fx fy cx cy`, or the elements of a matrix."""
        focal_lengths = self._get_numbers(_FOCAL_X, 1) + self._get_numbers(
            "fy fly focaly focallengthy", 1
        )
        center = self._get_numbers("cx ppx mx u0 principalpointx", 1)
        center += self._get_numbers("cy ppy my v0 principalpointy", 1)
        matrix = self._find(_MATRIX)
        if not (focal_lengths and center) and matrix and any(matrix[1]):
            return self._get_numbers(_MATRIX)
        focal_lengths = focal_lengths or self._get_numbers("focallength")
        center = center or self._get_numbers("principalpoint", 2)
        if len(center) != 2 or len(focal_lengths) not in (1, 2):
            raise InputError(
                f"{self.source} has a focal length, but not both cx and cy. Add them, or pass "
                "--intrinsics FX FY CX CY."
            )
        return [focal_lengths[0], focal_lengths[-1], *center]

    def _find(self, keys: str, is_optional: bool = False) -> tuple[str, list[str]] | None:
        """Return the name and cells of the first of the space-separated `keys` in the file."""

        def compute_priority(name: str) -> tuple[bool, int, int]:
            parents = zip(name.split(".")[:-1], self.scope.split("."), strict=False)
            shared_depth = sum(parent == scope_parent for parent, scope_parent in parents)
            depth = len([*filter(None, name.split("."))])
            return get_camera_name(name) == self.camera, shared_depth, -depth

        for key in keys.split():
            if settings := self.settings_by_key.get(key):
                name, cells = max(settings, key=lambda setting: compute_priority(setting[0]))
                for other_name, other_cells in settings:
                    if other_cells != cells and compute_priority(other_name) == compute_priority(
                        name
                    ):
                        if is_optional:
                            return None
                        raise InputError(
                            f"{self.source} has different values for {name.strip('. ')} and "
                            f"{other_name.strip('. ')}. Keep one camera, name the cameras color "
                            "and depth, or write one file per frame."
                        )
                return name, cells
        return None

    def _get_numbers(
        self, keys: str, count: int | None = None, is_optional: bool = False
    ) -> list[float]:
        """Return the numbers of `_find(keys)`. Invalid ones raise, unless `is_optional`."""
        if not (setting := self._find(keys, is_optional)):
            return []
        name, cells = setting
        values = np.array([parse_number(cell) for cell in cells], float)
        if np.isfinite(values).all() and count in (None, len(values)):
            return values.tolist()
        if is_optional:
            return []
        expected = {None: "finite numbers", 1: "one finite number"}.get(count, f"{count} numbers")
        raise InputError(
            f"{self.source}: {name.strip('. ')} is {' '.join(cells)[:60]!r}. Expected {expected}."
        )


def _normalize_name(name: str) -> str:
    """Return the last component of a dotted `name`, without qualifiers such as `camera`."""
    last_component = name.removesuffix(".data").rpartition(".")[2]
    return _QUALIFIERS.sub("", "_".join(split_words(last_component)))


def _has_intrinsics(settings: KeyValuePairs) -> bool:
    return any(
        (key := _normalize_name(name)) in f"{_FOCAL_X} focallength".split()
        or (key in _MATRIX.split() and len(cells) in (4, 9, 12, 16) and is_number(cells[0]))
        for name, cells in settings
    )


def _name_values(values: np.ndarray, source: str) -> KeyValuePairs:
    """Name the numbers of a file that has no names: a matrix, or `fx fy cx cy` and a size."""
    cells = [*map(str, values)]
    if len(values) != 6:
        return [("intrinsicmatrix", cells)]
    for size, intrinsics in [(slice(2), slice(2, 6)), (slice(4, 6), slice(4))]:
        width_height, center = values[size], values[intrinsics][2:]
        is_central = (width_height / 4 < center) & (center < 0.75 * width_height)
        if (is_central & (np.floor(width_height) == width_height)).all():
            return [("intrinsicmatrix", cells[intrinsics]), ("resolution", cells[size])]
    raise InputError(
        f"{source} has six numbers, but not 'width height fx fy cx cy'. Add a header line."
    )
