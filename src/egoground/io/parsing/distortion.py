"""Lens models: the names that calibration tools give them, and the order of their coefficients."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from egoground.errors import InputError

# librealsense projects points with the forward polynomial in its "inverse" model too.
_RADIAL_TANGENTIAL_NAMES = re.compile(
    r"|none|(simple)?(pinhole|radial)|perspective|rectified|(full)?opencv|plumbbob|radtan8?|"
    r"radialtangential|rational(polynomial)?|(modified|inverse)?brown(conrady)?"
)
_FISHEYE_NAMES = re.compile(
    r"(opencv|(simple)?radial)?fisheye|equi(distant)?|kannalabrandt[48]?|kb4"
)
_RADIAL_TANGENTIAL_KEYS = ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6", "s1", "s2", "s3", "s4")
_FISHEYE_KEYS = ("k1", "k2", "k3", "k4")


class UnsupportedLensError(InputError):
    """A valid calibration declares a lens model that cannot be undistorted."""


@dataclass(frozen=True)
class Distortion:
    """Lens distortion in normalized image coordinates. The `repr` is part of an image's digest."""

    is_fisheye: bool
    coefficients: tuple[float, ...]
    """In OpenCV's order: 4 for a fisheye lens, otherwise 14 (`k1 k2 p1 p2 k3 k4 k5 k6 ...`)."""


def parse_distortion(
    model: str | None, coefficients: Sequence[float], source: str
) -> Distortion | None:
    """Parse the name `model` and its `coefficients`, in OpenCV's order. A pinhole gives None."""
    name = _normalize_model_name(model)
    is_fisheye = bool(_FISHEYE_NAMES.fullmatch(name))
    if not (is_fisheye or _RADIAL_TANGENTIAL_NAMES.fullmatch(name)):
        raise UnsupportedLensError(
            f"{source} has the lens model {model!r}. Only OpenCV's radial-tangential, rational and "
            "fisheye (equidistant) models are supported. Undistort the color and depth images, "
            "and pass their --intrinsics FX FY CX CY."
        )
    values = [float(value) + 0.0 for value in coefficients]
    max_count = 4 if is_fisheye else 14
    if any(values[max_count:]) or not all(map(math.isfinite, values)):
        raise UnsupportedLensError(
            f"{source} has the distortion coefficients {values[:16]}, but its lens model takes at "
            f"most {max_count} finite numbers. Correct the model's name or the coefficients."
        )
    if not (is_fisheye or any(values)):
        return None
    padded_values = (*values, *[0.0] * max_count)[:max_count]
    return Distortion(is_fisheye, padded_values)


def parse_named_distortion(
    model: str | None, coefficients: Mapping[str, float | None], source: str
) -> Distortion | None:
    """Like `parse_distortion`, for `coefficients` by name. Other keys are ignored."""
    keys: Sequence[str] = _RADIAL_TANGENTIAL_KEYS
    if _FISHEYE_NAMES.fullmatch(_normalize_model_name(model)):
        keys = [*_FISHEYE_KEYS, *(key for key in keys if key not in _FISHEYE_KEYS)]
    return parse_distortion(model, [coefficients.get(key) or 0 for key in keys], source)


def _normalize_model_name(model: str | None) -> str:
    return re.sub(r"[^a-z\d]|rs2|distortion", "", (model or "").lower())
