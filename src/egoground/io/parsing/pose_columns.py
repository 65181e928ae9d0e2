"""Interpretation of a pose table's column names: positions, rotations, units and frame keys."""

import posixpath
import re

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from egoground.errors import InputError
from egoground.io.parsing.cells import METERS_PER_UNIT, RADIANS_PER_UNIT, split_unit, split_words
from egoground.io.parsing.tables import NUMBER_IN_NAME, Table

KeyColumn = Float[np.ndarray, "n"]
"""A timestamp or a frame number for each row."""

# The last matching group of each pattern is the component. `rs_r` and `rs` are EuRoC's frames.
_POSITION = re.compile(
    r"(?:(?:.*_)?(?:t|p|pos|position|trans|translation|loc|location)_?(?:rs_r_)?"
    r"|(?:(?:cam|camera|pose|world|field)_)*)([xyz])|([xyz])_(?:pos|position)"
)
_QUATERNION = re.compile(
    r"(?!.*rs_r_)(?:.*_)?(?:q|quat|quaternion|r|rot|rotation|o|ori|orientation)_?(?:rs_)?([wxyz])"
    r"|(w)"
)
_ROLL_PITCH_YAW = re.compile(r"(?:.*_)?(roll|pitch|yaw)(?:_angle)?")
_EULER_ANGLE = re.compile(r"(?:.*_)?(?:euler|angle|r|rot|rotation|orientation)_?([xyz])")
_ROTATION_VECTOR = re.compile(r"(?:.*_)?(?:rvec|rot_?vec|rotation_vector|axis_angle)_?([xyz])")
_MATRIX_ELEMENT = re.compile(r"(?:r|m|rot)_?(\d_?\d)")
_NUMBERED_QUATERNION = re.compile(r"(?:q|quat|quaternion)_?(\d)")
_UNRELATED_NAME = re.compile(r"std|sigma|cov|var_|err|twist|vel(?!o[^c])|acc|gyr|delta|rate")
_TIME_NAMES = [r".*header_stamp(_secs?)?", r".*stamp.*", r"(.*_)?time(_.*)?|ts?|secs?|seconds"]
_NUMBER_NAMES = [
    r".*(file|path).*|(image|img|rgb|color)?_?(name)?",
    r"(key)?frame_?(id|idx|index|number|num|no)?",
    r"((image|img|node|pose)_?)?(id|idx|index|number)",
]
_EULER_SEQUENCE = re.compile(r"\b(in|ex)trinsic\W{1,3}([xyz]{3})\b")


class PoseColumns:
    """The columns of a `table` that has a header."""

    def __init__(self, table: Table) -> None:
        self.table = table
        pairs = [split_unit(name[:200]) for name in table.header]
        self.names, self.units = [name for name, _ in pairs], [unit for _, unit in pairs]

    def has_pose_names(self) -> bool:
        """Return whether the header defines the layout. `x y z x y z w` does not."""
        patterns = (_POSITION, _QUATERNION, _ROLL_PITCH_YAW)
        return self.names.count("x") < 2 and any(map(self._find_components, patterns))

    def parse_positions(self) -> Float[np.ndarray, "n 3"]:
        """Return the positions, in meters if the header gives their unit."""
        indices = self._select_components(self._find_components(_POSITION), "xyz", "position")
        units = [self.units[index] for index in indices]
        units = [unit or max(units) or "m" for unit in units]
        if unknown_units := {*units} - METERS_PER_UNIT.keys():
            raise self._make_error(f"has the position unit {min(unknown_units)!r}. Use m, cm or mm")
        return self.table.get_columns(indices) * [METERS_PER_UNIT[unit] for unit in units]

    def parse_rotations(self) -> tuple[np.ndarray, str | None]:
        """Return (n, 4) quaternions and their component order, or (n, 3, 3) matrices and None."""
        columns = self._find_components(_QUATERNION)
        if "w" in columns or any(self.names[index][0] == "q" for index in columns.values()):
            order = "wxyz" if "".join(columns) == "wxyz" else "xyzw"
            indices = self._select_components(columns, order, "quaternion")
            return self.table.get_columns(indices), order
        if len(columns := self._find_components(_NUMBERED_QUATERNION)) == 4:
            order = "wxyz" if "0" in columns else "xyzw"  # Validation tests the other order too.
            return self.table.get_columns(columns[key] for key in sorted(columns)), order
        if len(columns := self._find_components(_MATRIX_ELEMENT)) == 9:
            elements = self.table.get_columns(columns[key] for key in sorted(columns))
            return elements.reshape(-1, 3, 3), None
        sequence = None
        if not (columns := self._find_components(_ROTATION_VECTOR)):
            columns, sequence = self._find_euler_columns()
        indices = self._select_components(columns, (sequence or "xyz").lower(), "rotation")
        angles = self.table.get_columns(indices)
        angles *= [self._get_radians_per_unit(index, bool(sequence)) for index in indices]
        is_valid = (np.abs(angles) < 1e6).all(axis=1)
        angles[~is_valid] = 0
        rotations = (
            Rotation.from_euler(sequence, angles) if sequence else Rotation.from_rotvec(angles)
        )
        return np.where(is_valid[:, None, None], rotations.as_matrix(), np.nan), None

    def parse_keys(self) -> list[KeyColumn]:
        """Return the frame numbers and the timestamps, where the table has them."""
        keys = []
        if (index := self._find_first(_NUMBER_NAMES, is_label_allowed=True)) is not None:
            keys.append(parse_key_column(self.table, index))
        if (index := self._find_first(_TIME_NAMES)) is not None and not (
            keys and index in self.table.errors
        ):
            times = self.table.get_columns([index])[:, 0]
            fraction_name = re.sub(r"sec(ond)?s?$", "n(ano)?sec(ond)?s?", self.names[index])
            if (fraction_index := self._find_first([fraction_name])) not in (None, index):
                times = times + self.table.get_columns([fraction_index or 0])[:, 0] * 1e-9
            keys.append(times)
        if not keys and 0 not in self.table.errors:
            first_column = self.table.numbers[:, 0]
            # An unnamed or unknown first column is a key only if it increases.
            is_component = self.names[0][-1:] in tuple("xyzw0123456789")
            is_component |= bool(_ROLL_PITCH_YAW.fullmatch(self.names[0]))
            keys += [first_column] if (np.diff(first_column) > 0).all() and not is_component else []
        return keys

    def check_single_trajectory(self) -> None:
        """Reject a ROS table that interleaves the transforms of several coordinate frames."""
        for index, cells in self.table.labels.items():
            is_ros_frame = re.search(r"(child|header|parent)_frame(_id)?$", self.names[index])
            if is_ros_frame and len(names := sorted({*cells} - {""})) > 1:
                raise self._make_error(
                    f"mixes the transforms of {names[0]!r} and {names[1]!r}. Export only the "
                    "camera's pose in the world frame"
                )

    def _find_euler_columns(self) -> tuple[dict[str, int], str]:
        """Return the angle columns by axis, and their sequence in SciPy's notation."""
        axes = {"roll": "x", "pitch": "y", "yaw": "z"}
        named = {axes[name]: i for name, i in self._find_components(_ROLL_PITCH_YAW).items()}
        columns = named or self._find_components(_EULER_ANGLE)
        if not columns:
            raise self._make_error(
                "has no rotation columns. Name them qx qy qz qw, or roll_deg pitch_deg yaw_deg"
            )
        preamble = self.table.preamble.lower()
        if (match := _EULER_SEQUENCE.search(preamble)) and len({*match[2]}) == 3:
            return columns, match[2].upper() if match[1] == "in" else match[2]
        if named and not re.search(r"\b(?!xyz|zyx)[xyz]{3}\b|\b(in|ex)trinsic\b", preamble):
            return columns, "ZYX"  # The definition of roll, pitch and yaw in ROS (REP 103).
        raise self._make_error(
            "has three rotation columns of unknown convention. For Euler angles, add a first line "
            "such as '# intrinsic ZYX, degrees'. For a rotation vector, name them rotvec_x, "
            "rotvec_y and rotvec_z"
        )

    def _get_radians_per_unit(self, index: int, is_unit_required: bool) -> float:
        words = [self.units[index]] if self.units[index] else split_words(self.table.preamble)
        factors = {RADIANS_PER_UNIT[word] for word in words if word in RADIANS_PER_UNIT}
        if len(factors) > 1 or (not factors and (is_unit_required or self.units[index])):
            name = self.names[index]
            raise self._make_error(
                f"does not give the unit of its Euler angles or rotation vectors. Name the columns "
                f"like {name}_deg or {name}_rad, or add the first line '# degrees' or '# radians'"
            )
        return max(factors, default=1.0)

    def _find_components(self, pattern: re.Pattern[str]) -> dict[str, int]:
        """Return the indices of the columns that match `pattern`, by component."""
        columns: dict[str, int] = {}
        for index, name in enumerate(self.names):
            if (match := pattern.fullmatch(name)) and not _UNRELATED_NAME.search(name):
                first_index = columns.setdefault(match[match.lastindex or 0], index)
                if first_index != index:
                    raise self._make_error(
                        f"has both {self.names[first_index]} and {name}. Keep one pose per line"
                    )
        return columns

    def _select_components(self, columns: dict[str, int], order: str, kind: str) -> list[int]:
        for component in order:
            if (
                component not in columns
                or np.isnan(self.table.get_columns([columns[component]])).all()
            ):
                raise self._make_error(f"has no values for the {kind}'s {component}. Add them")
        return [columns[component] for component in order]

    def _find_first(self, patterns: list[str], is_label_allowed: bool = False) -> int | None:
        for pattern in patterns:
            for index, name in enumerate(self.names):
                is_usable = index not in self.table.labels or (
                    is_label_allowed and has_numbered_labels(self.table, index)
                )
                if name and is_usable and re.fullmatch(pattern, name):
                    return index
        return None

    def _make_error(self, message: str) -> InputError:
        return InputError(f"{self.table.source} (columns: {' '.join(self.names)[:120]}) {message}.")


def has_numbered_labels(table: Table, index: int) -> bool:
    """Return whether the label column `index` has file names, unlike a constant such as `cam0`."""
    cells = table.labels[index]
    return bool(NUMBER_IN_NAME.search(cells[0])) and (len(cells) == 1 or len({*cells}) > 1)


def parse_key_column(table: Table, index: int) -> KeyColumn:
    """Return the numbers of column `index`, or the last varying number of each file name in it."""
    if index not in table.labels:
        return table.get_columns([index])[:, 0]
    names = (posixpath.basename(cell.replace("\\", "/")) for cell in table.labels[index])
    numbers = [NUMBER_IN_NAME.findall(name)[::-1] or ["nan"] for name in names]
    columns = [*zip(*numbers, strict=False)]
    keys = next((column for column in columns if len({*column}) > 1), columns[0])
    return np.array([float(key) for key in keys])
