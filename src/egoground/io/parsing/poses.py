"""Parsing of stored poses into (4, 4) matrices. `io.conventions` converts them to `T_world_cam`."""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from egoground.errors import InputError
from egoground.geometry.transforms import make_transform
from egoground.io.parsing.file_store import FileEntry
from egoground.io.parsing.pose_columns import (
    KeyColumn,
    PoseColumns,
    has_numbered_labels,
    parse_key_column,
)
from egoground.io.parsing.tables import Table, read_rows, read_table

Poses = Float[np.ndarray, "n 4 4"]
"""Rigid transforms. A lost or invalid pose is all NaN, which preserves the others' indices."""

LOST_POSE = np.full((4, 4), np.nan)
_VECTOR_LAYOUTS = {
    7: [(0, 3), (4, 0)],
    8: [(1, 4), (5, 1), (0, 3), (4, 0)],
    9: [(2, 5), (1, 4), (6, 2), (5, 1), (0, 3)],
}
"""Start indices of the position and the quaternion by column count, most common first."""


@dataclass(frozen=True, eq=False)
class PoseList:
    source: str
    poses: Poses
    frame_keys: Float[np.ndarray, "n"] | None = None
    """The timestamp or frame number of each pose, if the file has such a column."""
    quaternion_order: str | None = None
    alternative_keys: Float[np.ndarray, "n"] | None = None
    """A second key column, if the file has both timestamps and frame numbers."""


def read_poses(entry: FileEntry) -> PoseList:
    """Read a pose file, inferring its layout from the header or the number of columns."""
    if entry.suffix == ".log":
        return _read_redwood_log(entry)
    table = read_table(entry)
    columns = PoseColumns(table)
    is_stacked_matrix = table.numbers.shape[1] == 4 and len(table.numbers) > 2
    if columns.has_pose_names() and not is_stacked_matrix:
        pose_list, keys = _parse_named_columns(columns), columns.parse_keys()
    else:
        pose_list, keys = _parse_unnamed_columns(table)
    frame_keys, alternative_keys, *_ = *keys, None, None
    return replace(pose_list, frame_keys=frame_keys, alternative_keys=alternative_keys)


def convert_pose_matrices(matrices: ArrayLike) -> Poses:
    """Convert (n, 3, 4) or (n, 4, 4) `matrices`. The latter may be row-major or column-major."""
    T = np.array(matrices, float)
    T[~np.isfinite(T).all(axis=(1, 2))] = 0
    if T.shape[1] == 4:
        if np.abs(T[:, 3, :3]).max() > 1e-4 > np.abs(T[:, :3, 3]).max():
            T = T.mT
        T[np.abs(T[:, 3] - [0, 0, 0, 1]).max(axis=1) > 1e-3] = 0
    R = T[:, :3, :3].clip(-2, 2)
    is_valid = (np.abs(R.mT @ R - np.eye(3)).max(axis=(1, 2)) < 0.05) & (np.linalg.det(R) > 0)
    is_valid &= np.abs(T[:, :3, 3]).max(axis=1) < 1e11
    poses = np.full((len(T), 4, 4), np.nan)
    if is_valid.any():
        # Orthonormalize, because rounding error in the file would otherwise skew the boxes.
        rotations = Rotation.from_matrix(R[is_valid]).as_matrix()
        poses[is_valid] = make_transform(rotations, T[is_valid, :3, 3])
    return poses


def convert_quaternion_poses(
    positions: Float[np.ndarray, "n 3"], xyzw: Float[np.ndarray, "n 4"]
) -> Poses:
    rotations = np.full((len(xyzw), 3, 3), np.nan)
    is_unit = _compute_norm_error(xyzw) < 0.05
    if is_unit.any():
        rotations[is_unit] = Rotation.from_quat(xyzw[is_unit]).as_matrix()
    return convert_pose_matrices(make_transform(rotations, positions))


def convert_pose_vectors(
    vectors: Float[np.ndarray, "n 7"], source: str, frame_keys: Float[np.ndarray, "n"] | None = None
) -> PoseList:
    """Convert position-quaternion `vectors`. The quaternion is whichever end has unit norm."""
    position_start, quaternion_start = _select_vector_layout(vectors)
    positions, quaternions = (
        vectors[:, position_start:][:, :3],
        vectors[:, quaternion_start:][:, :4],
    )
    return PoseList(source, convert_quaternion_poses(positions, quaternions), frame_keys, "xyzw")


def _select_vector_layout(values: Float[np.ndarray, "n columns"]) -> tuple[int, int]:
    """Return the entry of `_VECTOR_LAYOUTS` whose quaternions are closest to unit norm."""

    def compute_cost(layout: tuple[int, int]) -> float:
        errors = _compute_norm_error(values[:, layout[1] :][:, :4])
        return np.fmin(errors, 0.1).clip(2e-4).sum()

    return min(_VECTOR_LAYOUTS[values.shape[1]], key=compute_cost)


def _compute_norm_error(quaternions: Float[np.ndarray, "n 4"]) -> Float[np.ndarray, "n"]:
    return np.abs(np.linalg.norm(quaternions.clip(-2, 2), axis=1) - 1)


def _has_unit_norm(quaternions: Float[np.ndarray, "n 4"], tolerance: float) -> bool:
    """Return whether most `quaternions` have unit norm. Lost poses (NaN or zero) do not count."""
    errors = _compute_norm_error(quaternions[quaternions.any(axis=1)])
    return bool((errors > tolerance).sum() <= (errors <= tolerance).sum())


def _parse_named_columns(columns: PoseColumns) -> PoseList:
    source = columns.table.source
    columns.check_single_trajectory()
    positions = columns.parse_positions()
    rotations, quaternion_order = columns.parse_rotations()
    if quaternion_order is None:
        return PoseList(source, convert_pose_matrices(make_transform(rotations, positions)))
    if not _has_unit_norm(rotations, 0.05):
        raise InputError(f"{source} has quaternions whose norm is not 1. Check the column names.")
    return PoseList(source, convert_quaternion_poses(positions, rotations), None, quaternion_order)


def _parse_unnamed_columns(table: Table) -> tuple[PoseList, list[KeyColumn]]:
    """Return the poses, and the other columns that can be timestamps or frame numbers."""
    indices = [index for index in range(table.numbers.shape[1]) if index not in table.labels]
    values = table.get_columns(indices)
    row_count, column_count = values.shape
    pose_list, start, end = None, 0, column_count
    if column_count == 4 and (heights := [height for height in (4, 3) if row_count % height == 0]):
        stacks = [convert_pose_matrices(values.reshape(-1, height, 4)) for height in heights]
        return PoseList(table.source, max(stacks, key=lambda T: np.isfinite(T).mean())), []
    if column_count in (12, 13, 14, 16, 17, 18):
        key_count = column_count % 4
        poses_by_start = {
            start: convert_pose_matrices(
                values[:, start:][:, : column_count - key_count].reshape(row_count, -1, 4)
            )
            for start in range(key_count, -1, -1)
        }
        start = max(poses_by_start, key=lambda start: np.isfinite(poses_by_start[start]).sum())
        pose_list = PoseList(table.source, poses_by_start[start])
        end = start + column_count - key_count
    elif column_count in _VECTOR_LAYOUTS:
        layout = _select_vector_layout(values)
        start, end = min(layout), min(layout) + 7
        if _has_unit_norm(values[:, layout[1] :][:, :4], 0.01):
            pose_list = convert_pose_vectors(values[:, start:end], table.source)
    if pose_list is None:
        cause = "no unit quaternion" if column_count in _VECTOR_LAYOUTS else "no known pose layout"
        raise InputError(
            f"{table.source} has {row_count} lines of {column_count} numbers with {cause}. "
            "Expected 4x4 matrices, 12 or 16 numbers per line, or '[timestamp] x y z qx qy qz qw'. "
            "Euler angles need a header such as 'timestamp x y z roll_deg pitch_deg yaw_deg'."
        )
    table.get_columns(range(indices[start], indices[end - 1]))  # Reject text within the pose.
    keys = [*values[:, :start].T]
    if start == 2 and (np.floor(keys) == keys).all() and 1e6 < keys[1].max() < 1e9:
        keys = [keys[0] + keys[1] * 1e-9]  # ROS 2 writes seconds and nanoseconds.
    # A trailing column is often a score or a tracking state, which does not increase.
    keys += [
        column for column in values[:, end:].T if np.mean([1, *(column[1:] > column[:-1])]) > 0.7
    ]
    names = [parse_key_column(table, i) for i in table.labels if has_numbered_labels(table, i)]
    return pose_list, [*names[:1], *keys]


def _read_redwood_log(entry: FileEntry) -> PoseList:
    """Read a Redwood or Open3D trajectory: a line of three integers above each 4x4 matrix."""
    rows = list(read_rows(entry)[0].values())
    if [len(row) for row in rows] != [3, 4, 4, 4, 4] * (len(rows) // 5):
        raise InputError(
            f"{entry} is not a valid trajectory log. Expected five lines per pose: three "
            "integers, then a 4x4 matrix."
        )
    matrices = [rows[start + 1 : start + 5] for start in range(0, len(rows), 5)]
    return PoseList(str(entry), convert_pose_matrices(matrices))
