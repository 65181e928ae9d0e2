"""The flux integral of box_iou_numba.py as a float64 Triton kernel, with one warp per box pair.

A warp cannot grow a vertex list, so a face is a set of directed edges, one per lane. Clipping
shortens each edge and connects its clipped end to a pivot point on the clip line. That doubles the
edge count: the four clips along y and z take it from 4 to 64. The clips along x need no connecting
edges, because they sum a triangle fan around the pivot.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from jaxtyping import Float
from torch import Tensor

from egoground.utils.devices import launch_kernel

_MAX_PAIRS_PER_LAUNCH = 2**30


def compute_iou_triton(a: Any, b: Any, device: torch.device) -> Float[Tensor, "n m"]:
    """Compute the IoU matrix of the (n, 9) boxes `a` and the (m, 9) boxes `b` on `device`."""
    a, b = (
        torch.as_tensor(boxes, dtype=torch.float64, device=device).reshape(-1, 9)
        for boxes in (a, b)
    )
    box_params = torch.cat([a, b])
    # Triton is slow to compile sin and cos in float64.
    inputs = (box_params, box_params.sin(), box_params.cos())
    ious = box_params.new_empty(len(a), len(b))
    for first_pair in range(0, ious.numel(), _MAX_PAIRS_PER_LAUNCH):
        grid = (min(_MAX_PAIRS_PER_LAUNCH, ious.numel() - first_pair),)
        launch_kernel(_box_iou_kernel, grid, *inputs, ious, first_pair, len(a), len(b), num_warps=1)
    return ious


@triton.jit
def _load_vec3(pointer):
    return tl.load(pointer), tl.load(pointer + 1), tl.load(pointer + 2)


@triton.jit
def _dot_vec3(p, q):
    return p[0] * q[0] + p[1] * q[1] + p[2] * q[2]


@triton.jit
def _add_scaled(p, scale, q):
    return p[0] + scale * q[0], p[1] + scale * q[1], p[2] + scale * q[2]


@triton.jit
def _select_vec3(mask, p, q):
    return tl.where(mask, p[0], q[0]), tl.where(mask, p[1], q[1]), tl.where(mask, p[2], q[2])


@triton.jit
def _compute_axes(sines, cosines):
    """Return the columns of Rz(a) Rx(b) Ry(c), from the `sines` and `cosines` of (a, b, c)."""
    sa, sb, sc = _load_vec3(sines)
    ca, cb, cc = _load_vec3(cosines)
    x = (ca * cc - sa * sb * sc, sa * cc + ca * sb * sc, -cb * sc)
    z = (ca * sc + sa * sb * cc, sa * sc - ca * sb * cc, cb * cc)
    return x, (-sa * cb, ca * cb, sb), z


@triton.jit
def _project_onto_axes(x, y, z, p, scale):
    return _dot_vec3(x, p) * scale, _dot_vec3(y, p) * scale, _dot_vec3(z, p) * scale


@triton.jit
def _is_valid_box(box_params):
    """Return whether all nine parameters are below 1e50 in magnitude and the sizes are positive."""
    column = tl.arange(0, 16)
    value = tl.load(box_params + column, column < 9, 1.0)
    is_valid = (tl.abs(value) * 1e-25 < 1e25) & ((value > 0) | (column // 3 != 1))
    return tl.min(is_valid.to(tl.int32)) > 0


@triton.jit
def _clip_edges(p, q, distance_p, distance_q, face_center):
    """Clip the edges from `p` to `q` to the half-space of non-negative signed distance.

    Return both clipped endpoints, each edge's crossing point, and the pivot: the mean crossing
    point, or `face_center` if no edge crosses.
    """
    is_crossing = (distance_p < 0) != (distance_q < 0)
    t = tl.where(is_crossing, distance_p, 0.0) / tl.where(is_crossing, distance_p - distance_q, 1.0)
    crossing = _add_scaled(p, t, _add_scaled(q, -1.0, p))
    weight = is_crossing.to(tl.float64)
    crossing_count = tl.sum(weight)
    weight /= tl.maximum(crossing_count, 1.0)
    pivot = (
        tl.sum(weight * crossing[0]),
        tl.sum(weight * crossing[1]),
        tl.sum(weight * crossing[2]),
    )
    return (
        _select_vec3(distance_p < 0, crossing, p),
        _select_vec3(distance_q < 0, crossing, q),
        crossing,
        _select_vec3(crossing_count > 0, pivot, face_center),
    )


@triton.jit
def _compute_face_flux(face_center, u, v, half_extents):
    """Return the flux through the face with corners `face_center` ± `u` ± `v`."""
    lane = tl.arange(0, 64)
    # Lane i holds the edge from corner i to corner i + 1; these signs select the corners.
    sign_v = (1 - (lane & 2)).to(tl.float64)
    sign_u = (1 - ((lane + 1) & 2)).to(tl.float64)
    p = _add_scaled(_add_scaled(face_center, sign_u, u), sign_v, v)
    q = _add_scaled(_add_scaled(face_center, -sign_v, u), sign_u, v)
    for plane in range(4):
        sign, limit = 1 - 2 * (plane % 2), tl.where(plane < 2, half_extents[1], half_extents[2])
        distance_p = limit - sign * tl.where(plane < 2, p[1], p[2])
        distance_q = limit - sign * tl.where(plane < 2, q[1], q[2])
        p, q, crossing, pivot = _clip_edges(p, q, distance_p, distance_q, face_center)
        is_connector = (lane & (4 << plane)) > 0
        is_entering = (distance_p < 0) & (distance_q >= 0)
        is_exiting = (distance_p >= 0) & (distance_q < 0)
        p = _select_vec3(is_connector, _select_vec3(is_entering, pivot, crossing), p)
        q = _select_vec3(is_connector, _select_vec3(is_exiting, pivot, crossing), q)
    flux = tl.zeros([64], tl.float64)
    for plane in range(2):  # clamp(x + h, 0, 2h) = max(x + h, 0) - max(x - h, 0)
        sign = 1 - 2 * plane
        shift = sign * half_extents[0]
        s, t, _, pivot = _clip_edges(p, q, p[0] + shift, q[0] + shift, face_center)
        twice_area = (s[1] - pivot[1]) * (t[2] - pivot[2]) - (s[2] - pivot[2]) * (t[1] - pivot[1])
        flux += sign * twice_area * (s[0] + t[0] + pivot[0] + 3 * shift)
    return tl.sum(flux) / 6


@triton.jit(do_not_specialize=["first_pair", "count_a", "count_b"])
def _box_iou_kernel(box_params, sines, cosines, ious, first_pair, count_a, count_b):
    pair = tl.program_id(0).to(tl.int64) + first_pair
    offset_a, offset_b = 9 * (pair // count_b), 9 * (count_a + pair % count_b)
    box_a, box_b = box_params + offset_a, box_params + offset_b
    size_a, size_b = _load_vec3(box_a + 3), _load_vec3(box_b + 3)
    half_extents = (size_a[0] / 2, size_a[1] / 2, size_a[2] / 2)
    x, y, z = _compute_axes(sines + offset_a + 6, cosines + offset_a + 6)
    u, v, w = _compute_axes(sines + offset_b + 6, cosines + offset_b + 6)
    u = _project_onto_axes(x, y, z, u, size_b[0] / 2)
    v = _project_onto_axes(x, y, z, v, size_b[1] / 2)
    w = _project_onto_axes(x, y, z, w, size_b[2] / 2)
    translation = _add_scaled(_load_vec3(box_b), -1.0, _load_vec3(box_a))
    center = _project_onto_axes(x, y, z, translation, 1.0)
    may_intersect = _is_valid_box(box_a) & _is_valid_box(box_b)
    for k in tl.static_range(3):
        max_distance = half_extents[k] + tl.abs(u[k]) + tl.abs(v[k]) + tl.abs(w[k])
        may_intersect &= tl.abs(center[k]) < max_distance
    iou = tl.zeros([], tl.float64)
    if may_intersect:
        flux = tl.zeros([], tl.float64)
        for face in range(6):
            sign = 1 - 2 * (face // 3)
            flux += sign * _compute_face_flux(_add_scaled(center, sign, w), u, v, half_extents)
            u, v, w = v, w, u
        volume_sum = size_a[0] * size_a[1] * size_a[2] + size_b[0] * size_b[1] * size_b[2]
        intersection = tl.abs(flux)
        union = volume_sum - intersection
        iou = tl.where(intersection > 0, tl.minimum(intersection / union, 1.0), iou)
    tl.store(ious + pair, iou)
