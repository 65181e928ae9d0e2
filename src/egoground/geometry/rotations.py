"""EmbodiedScan's Z-X-Y Euler angles, for NumPy arrays and (differentiably) for tensors."""

from typing import Any, TypeVar

from array_api_compat import array_namespace

Array = TypeVar("Array", bound=Any)
"""A NumPy array or a tensor. A function returns the array type of its arguments."""


def euler_to_matrix(euler_zxy: Array) -> Array:
    """Convert (..., 3) angles (a, b, c) to the (..., 3, 3) matrices Rz(a) Rx(b) Ry(c)."""
    xp = array_namespace(euler_zxy)
    sa, sb, sc = (xp.sin(euler_zxy[..., i]) for i in range(3))
    ca, cb, cc = (xp.cos(euler_zxy[..., i]) for i in range(3))
    matrix_rows = [
        [ca * cc - sa * sb * sc, -sa * cb, ca * sc + sa * sb * cc],
        [sa * cc + ca * sb * sc, ca * cb, sa * sc - ca * sb * cc],
        [-cb * sc, sb, cb * cc],
    ]
    return xp.stack([xp.stack(row, axis=-1) for row in matrix_rows], axis=-2)


def matrix_to_euler(R: Array) -> Array:
    """Convert (..., 3, 3) matrices to (..., 3) angles (a, b, c). Valid at b = ±90° too."""
    xp = array_namespace(R)
    a = xp.atan2(-R[..., 0, 1], R[..., 1, 1])
    sa, ca = xp.sin(a), xp.cos(a)
    # At b = ±90° `a` is rounding noise. Computing b and c from Rz(-a) R compensates for any `a`.
    b = xp.atan2(R[..., 2, 1], ca * R[..., 1, 1] - sa * R[..., 0, 1])
    c = xp.atan2(ca * R[..., 0, 2] + sa * R[..., 1, 2], ca * R[..., 0, 0] + sa * R[..., 1, 0])
    return xp.stack([a, b, c], axis=-1)


def yaw_to_matrix(yaw: Array) -> Array:
    """Convert (...) angles about z to (..., 3, 3) rotation matrices."""
    xp = array_namespace(yaw)
    zeros = xp.zeros_like(yaw)
    return euler_to_matrix(xp.stack([yaw, zeros, zeros], axis=-1))
