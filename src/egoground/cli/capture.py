"""The capture flags, shared by every command that opens a capture."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tyro

import egoground
from egoground.io.options import ReadOptions

if TYPE_CHECKING:
    from egoground.io.validation.validated_scan import ValidatedScan
    from egoground.rgbd.object_list import ObjectList


def make_float_tuple_spec(metavar: str) -> Any:
    """Return a tyro spec for a flag with one float per word of `metavar`.

    The fixed `nargs` keeps the flag from consuming the positional arguments that follow it.
    """
    return tyro.constructors.PrimitiveConstructorSpec(
        nargs=len(metavar.split()),
        metavar=metavar,
        instance_from_str=lambda tokens: tuple(map(float, tokens)),
        is_instance=lambda value: value is None or isinstance(value, tuple),
        str_from_instance=lambda value: [str(number) for number in value or [None]],
    )


@dataclass(frozen=True)
class CaptureFlags(ReadOptions):
    """`ReadOptions` as flags. Order and help are inherited; only argument syntax is added here."""

    intrinsics: Annotated[Sequence[float] | None, make_float_tuple_spec("FX FY CX CY")] = None
    depth_scale: Annotated[float | None, tyro.conf.arg(metavar="UNITS")] = None
    pose_scale: Annotated[float | None, tyro.conf.arg(metavar="UNITS")] = None
    up: Annotated[Sequence[float] | None, make_float_tuple_spec("X Y Z")] = None
    focal_scale: Annotated[float | None, tyro.conf.arg(metavar="FACTOR")] = None
    camera_offset: Annotated[Sequence[float] | None, make_float_tuple_spec("X Y Z RX RY RZ")] = None
    pose_time_offset: Annotated[float | None, tyro.conf.arg(metavar="TIME")] = None
    color_intrinsics: Annotated[Sequence[float] | None, make_float_tuple_spec("FX FY CX CY")] = None
    color_frame_offset: Annotated[int | None, tyro.conf.arg(metavar="FRAMES")] = None

    def __post_init__(self) -> None:
        """Defer the value checks to `open_scan`, because tyro would intercept the `InputError`."""

    def open_capture(self, path: Path) -> "ValidatedScan | ObjectList":
        return egoground.open_scan(path, **asdict(self))


CaptureFlagsField = Annotated[CaptureFlags, tyro.conf.arg(name="")]
"""Type of a command's `CaptureFlags` field. The empty name leaves the flags unprefixed."""
