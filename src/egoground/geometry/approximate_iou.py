"""Approximate overlap of oriented boxes, for NumPy arrays and (differentiably) for tensors.

A box is replaced by its bounding box along the axes of a reference box. The result is exact when
the axes of the two are parallel, and needs no compiled kernel. Leading dimensions broadcast.
"""

from array_api_compat import array_namespace, is_torch_array

from egoground.geometry.rotations import Array

BoxComponents = tuple[Array, Array, Array]
"""The (..., 3) centers, (..., 3) sizes and (..., 3, 3) rotations of boxes."""


def compute_intersection_upper_bound(
    boxes: BoxComponents[Array], references: BoxComponents[Array]
) -> Array:
    """Compute an upper bound on the intersection volume of `boxes` and `references`."""
    offset, size = _compute_aligned_bounds(boxes, references)
    return _intersect_aligned_boxes(offset, size, references[1])


def compute_approximate_iou(
    boxes: BoxComponents[Array], references: BoxComponents[Array], padding_m: float = 0.0
) -> Array:
    """Compute the IoU of `references` with the bounds of `boxes` along the references' axes.

    `padding_m` is added to every edge length of both, so that thin boxes can overlap.
    """
    offset, size = _compute_aligned_bounds(boxes, references)
    size, reference_size = size + padding_m, references[1] + padding_m
    intersection = _intersect_aligned_boxes(offset, size, reference_size)
    return intersection / (_compute_volume(size) + _compute_volume(reference_size) - intersection)


def _compute_aligned_bounds(
    boxes: BoxComponents[Array], references: BoxComponents[Array]
) -> tuple[Array, Array]:
    """Return the center and size of the bounding box of `boxes` in the frames of `references`."""
    (center, size, rotation), (reference_center, _, reference_rotation) = boxes, references
    offset = center - reference_center
    if is_torch_array(center):
        # No matmul: autocast and TF32 would lower its precision.
        offset = (offset[..., None] * reference_rotation).sum(dim=-2)
        R_reference_box = (reference_rotation[..., None] * rotation[..., None, :]).sum(dim=-3)
        return offset, (R_reference_box.abs() * size[..., None, :]).sum(dim=-1)
    offset = (offset[..., None, :] @ reference_rotation)[..., 0, :]
    return offset, (abs(reference_rotation.mT @ rotation) @ size[..., None])[..., 0]


def _intersect_aligned_boxes(offset: Array, size_a: Array, size_b: Array) -> Array:
    """Return the intersection volume of axis-aligned boxes whose centers differ by `offset`."""
    xp = array_namespace(offset)
    overlap = ((size_a + size_b) / 2 - abs(offset)).clip(0)
    return _compute_volume(xp.minimum(overlap, xp.minimum(size_a, size_b)))


def _compute_volume(size: Array) -> Array:
    # The backward pass of `prod` synchronizes with the host.
    return size[..., 0] * size[..., 1] * size[..., 2]
