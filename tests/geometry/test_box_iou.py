import numpy as np
import pytest
import torch
from scipy import sparse
from scipy.optimize import linprog
from scipy.spatial import ConvexHull, HalfspaceIntersection
from scipy.spatial.transform import Rotation

from egoground import InputError, box_iou
from egoground.geometry.box_iou import compute_iou, compute_paired_iou
from egoground.geometry.boxes import Boxes
from egoground.geometry.nms import cluster_boxes_by_iou, nms_3d, suppress_duplicates
from egoground.geometry.transforms import make_transform


def make_random_boxes(rng, box_count):
    center, size = rng.normal(0, 0.4, (box_count, 3)), rng.uniform(0.2, 2, (box_count, 3))
    return np.hstack([center, size, rng.uniform(-np.pi, np.pi, (box_count, 3))])


def compute_halfspace_iou(a, b):
    """Reference IoU: intersect twelve half-spaces and measure the volume of the convex hull."""
    planes = []
    for box in (a, b):
        axes = Rotation.from_euler("ZXY", box[6:]).as_matrix().T
        normals = np.vstack([axes, -axes])
        planes.append(np.c_[normals, -normals @ box[:3] - np.tile(box[3:6], 2) / 2])
    planes = np.vstack(planes)
    inscribed_ball = linprog(
        [0, 0, 0, -1], np.c_[planes[:, :3], np.ones(12)], -planes[:, 3], bounds=(None, None)
    ).x
    if inscribed_ball[3] < 1e-7:
        return 0.0
    vertices = HalfspaceIntersection(planes, inscribed_ball[:3]).intersections
    intersection = ConvexHull(vertices).volume
    return intersection / (a[3:6].prod() + b[3:6].prod() - intersection)


def make_cube(x=0.0, yaw=0.0):
    return np.array([[x, 0, 0, 1, 1, 1, yaw, 0, 0]])


@pytest.mark.parametrize("case", ["random", "near identical", "upright", "thin"])
def test_box_iou_matches_halfspace_reference(case):
    rng = np.random.default_rng(0)
    a, b = make_random_boxes(rng, 40), make_random_boxes(rng, 40)
    if case == "near identical":
        b = a + rng.normal(0, 1e-3, a.shape)
    elif case == "upright":  # coplanar top and bottom faces
        a[:, 7:], b[:, 7:], b[:, [2, 5]] = 0, 0, a[:, [2, 5]]
    elif case == "thin":
        a[:, 3], b[:, 4] = 1e-3, 1e-3
    expected = [compute_halfspace_iou(*pair) for pair in zip(a, b, strict=True)]
    assert np.count_nonzero(expected) > 15
    np.testing.assert_allclose(box_iou(a, b).diagonal(), expected, atol=1e-9)


def test_box_iou_matches_analytic_values():
    cube = make_cube()
    assert box_iou(cube, make_cube(x=0.5)).item() == pytest.approx(1 / 3)
    assert box_iou(cube, make_cube(x=1)).item() == 0
    assert box_iou(cube, make_cube(yaw=np.pi / 4)).item() == pytest.approx(2**-0.5)  # an octagon


@pytest.mark.parametrize("thickness", [1, 1e-4, 1e-8])
@pytest.mark.parametrize("distance_m", [0, 40_000])
def test_box_iou_of_identical_and_coplanar_boxes(thickness, distance_m):
    box_params = make_random_boxes(np.random.default_rng(1), 100)
    box_params[:, 5] *= thickness
    box_params[:, :3] += distance_m
    np.testing.assert_allclose(box_iou(box_params, box_params).diagonal(), 1, atol=1e-6)
    boxes = Boxes.from_nine(box_params)
    half_edge = boxes.rotation[..., 0] * boxes.size[:, :1] / 2
    shifted_boxes = Boxes(boxes.center + half_edge, boxes.size, boxes.rotation)
    # At 40 km from the origin, a float64 center has a resolution of 1e-11 m.
    tolerance = 1e-6 + 1e-10 / thickness * (distance_m > 0)
    np.testing.assert_allclose(compute_iou(boxes, shifted_boxes).diagonal(), 1 / 3, atol=tolerance)


def test_box_iou_is_symmetric_and_invariant_to_rigid_transform():
    rng = np.random.default_rng(2)
    a, b = Boxes.from_nine(make_random_boxes(rng, 30)), Boxes.from_nine(make_random_boxes(rng, 20))
    translation = np.array([40_000.0, -30_000, 500])
    T_new_old = make_transform(Rotation.random(rng=rng).as_matrix(), translation)
    expected = compute_iou(a, b)
    np.testing.assert_allclose(compute_iou(b, a).T, expected, atol=1e-12)
    actual = compute_iou(a.transform(T_new_old), b.transform(T_new_old))
    np.testing.assert_allclose(actual, expected, atol=1e-9)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("column", "value"), [(3, 0), (5, -1), (0, np.nan), (4, np.inf), (7, np.inf), (3, 1e300)]
)
def test_box_iou_is_zero_for_empty_and_non_finite_boxes(column, value):
    boxes = np.vstack([make_cube(), make_cube()])
    boxes[0, column] = value
    assert box_iou(boxes, boxes).tolist() == [[0, 0], [0, 1]]


def test_box_iou_accepts_tensors_and_empty_inputs_and_rejects_bad_shapes():
    cube = torch.tensor(make_cube(), dtype=torch.float32, requires_grad=True)
    torch.testing.assert_close(box_iou(cube, make_cube(x=0.5)), torch.tensor([[1 / 3]]))
    assert box_iou(np.empty((0, 9)), make_cube()).shape == (0, 1)
    with pytest.raises(InputError, match=r"\(9, 7\)"):
        box_iou(np.ones((9, 7)), make_cube())


def test_nms_3d_keeps_the_first_of_overlapping_boxes():
    boxes = Boxes.from_nine(np.vstack([make_cube(x) for x in (0, 0.1, 3, 6)]))
    assert nms_3d(boxes, 0.5) == [0, 2, 3]
    assert nms_3d(boxes, 0.5, max_count=2) == [0, 2]


def test_suppress_duplicates_matches_nms_3d():
    rng = np.random.default_rng(3)
    boxes, scores = Boxes.from_nine(make_random_boxes(rng, 60)), rng.integers(1, 9, 60) / 8
    order = np.argsort(-scores, kind="stable")
    is_kept = np.isin(np.arange(60), order[nms_3d(boxes[order], 0.2)])
    assert 5 < is_kept.sum() < 55
    actual = suppress_duplicates(scores, sparse.csr_array(compute_iou(boxes, boxes) > 0.2))
    np.testing.assert_array_equal(actual, scores * is_kept)


def test_paired_iou_and_clustering_match_the_iou_matrix():
    rng = np.random.default_rng(0)
    boxes = Boxes.from_nine(np.c_[rng.normal(0, 0.3, (90, 3)), rng.uniform(-0.05, 2, (90, 6))])
    ious, group_ids = compute_iou(boxes, boxes), np.arange(90) // 40
    assert np.array_equal(compute_paired_iou(boxes[:45], boxes[45:]), ious.diagonal(45))
    expected = []
    for index in range(90):
        keep_indices = [i for i in sorted(set(expected)) if group_ids[i] == group_ids[index]]
        expected.append(next((i for i in keep_indices if ious[i, index] > 0.2), index))
    assert 9 < len(set(expected)) < 70
    assert cluster_boxes_by_iou(boxes, group_ids, 0.2).tolist() == expected
    assert not len(compute_paired_iou(boxes[:0], boxes[:0])) and nms_3d(boxes[:0], 0.5) == []


@pytest.mark.parity
def test_box_iou_and_corners_match_recorded_values(reference_data_directory):
    recording = np.load(reference_data_directory / "parity/box_iou.npz")
    ious = box_iou(recording["a"], recording["b"]).diagonal()
    np.testing.assert_allclose(ious, recording["iou_exact"], atol=1e-6, rtol=0)
    corners = Boxes.from_nine(recording["corner_boxes"]).compute_corners()
    np.testing.assert_allclose(corners, recording["corners"], atol=2e-5)


def test_from_nine_rejects_seven_parameter_boxes():
    with pytest.raises(InputError, match=r"\(9, 7\)"):
        Boxes.from_nine(np.ones((9, 7)))


def test_box_iou_accepts_boxes_objects():
    boxes = Boxes.from_nine([[0, 0, 0, 1, 1, 1, 0, 0, 0], [0.5, 0, 0, 1, 1, 1, 0, 0, 0]])
    np.testing.assert_allclose(box_iou(boxes, boxes), [[1, 1 / 3], [1 / 3, 1]])
