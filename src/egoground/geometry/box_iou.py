"""Exact intersection over union (IoU) of oriented boxes. box_iou_numba.py derives the method."""

from typing import Any

import numpy as np
from array_api_compat import is_torch_array
from jaxtyping import Float

from egoground.errors import InputError
from egoground.geometry.box_iou_numba import (
    intersect_aligned_pairs,
    intersect_all_pairs,
    pack_boxes,
)
from egoground.geometry.boxes import Boxes


def box_iou(a: Any, b: Any) -> Any:
    """Compute the (n, m) IoU matrix of the (n, 9) boxes `a` and the (m, 9) boxes `b`.

    Each box is its center, size and Z-X-Y Euler angles. If either input is a tensor, the result is
    a tensor on the same device, without gradient. An empty or non-finite box has an IoU of 0.
    """
    a, b = _validate_box_params(a), _validate_box_params(b)
    tensor = next(filter(is_torch_array, (a, b)), None)
    if tensor is not None:
        from egoground.utils.devices import uses_triton  # deferred, because it imports PyTorch

        tensor = tensor if tensor.is_floating_point() else tensor.float()
        if uses_triton(tensor):
            from egoground.geometry.box_iou_triton import compute_iou_triton

            return compute_iou_triton(a, b, tensor.device).to(tensor.dtype)
    with np.errstate(invalid="ignore"):
        ious = compute_iou(_convert_to_boxes(a), _convert_to_boxes(b))
    return ious if tensor is None else tensor.new_tensor(ious)


def _validate_box_params(boxes: Any) -> Any:
    if isinstance(boxes, Boxes):
        return boxes.to_9dof()
    box_params = boxes.detach() if is_torch_array(boxes) else np.asarray(boxes, float)
    shape = tuple(box_params.shape)
    if all(shape) and (len(shape) > 2 or shape[-1:] != (9,)):
        raise InputError(f"Boxes must have shape (n, 9): center, size, angles. Got {shape}.")
    return box_params


def _convert_to_boxes(box_params: Any) -> Boxes:
    if is_torch_array(box_params):
        box_params = box_params.cpu().double().numpy()
    return Boxes.from_nine(box_params)


def compute_iou(a: Boxes, b: Boxes) -> Float[np.ndarray, "n m"]:
    """Compute the IoU of every box of `a` with every box of `b`."""
    return _divide_by_union(compute_intersection_volume(a, b), a.volume[:, None], b.volume)


def compute_paired_iou(a: Boxes, b: Boxes) -> Float[np.ndarray, "n"]:
    """Compute the IoU of `a[i]` and `b[i]` for each i: the diagonal of `compute_iou`."""
    if len(a) != len(b):
        raise ValueError(f"a and b must have equal lengths, got {len(a)} and {len(b)} boxes.")
    intersection = intersect_aligned_pairs(pack_boxes(a), pack_boxes(b))
    return _divide_by_union(intersection, a.volume, b.volume)


def compute_intersection_volume(a: Boxes, b: Boxes) -> Float[np.ndarray, "n m"]:
    """Compute the intersection volume of every box of `a` with every box of `b`, in m³."""
    return intersect_all_pairs(pack_boxes(a), pack_boxes(b))


def _divide_by_union(
    intersection: np.ndarray, volume_a: np.ndarray, volume_b: np.ndarray
) -> np.ndarray:
    with np.errstate(all="ignore"):
        union = volume_a + volume_b - intersection
        ious = np.divide(intersection, union, out=np.zeros_like(union), where=intersection > 0)
        return ious.clip(0, 1)
