import numpy as np
import pytest

from egoground.benchmark.dataset import open_dataset
from egoground.benchmark.detection_metric import DetectionScores
from egoground.benchmark.grounding_metric import (
    GroundingScores,
    classify_sentence,
    compute_best_ious,
    compute_confidence_interval,
)
from egoground.benchmark.results import BenchmarkPrediction
from egoground.benchmark.sentences import Sentence
from egoground.geometry.box_iou import box_iou


def make_cubes(*x_positions, size=(1, 1, 1)):
    return np.array([[x, 0, 0, *size, 0, 0, 0] for x in x_positions], float)


@pytest.mark.parity
def test_grounding_metrics_match_official_scorer(reference_data_directory):
    reference = dict(np.load(reference_data_directory / "parity/metric.npz"))
    predictions = list(map(BenchmarkPrediction, reference["pred_boxes"], reference["pred_scores"]))
    targets = [np.flatnonzero(reference["gt_sample"] == index) for index in range(400)]
    ious = compute_best_ious(predictions, reference["gt_boxes"], targets)
    subset_flags = np.stack(
        [reference[f"is_{subset}"] for subset in ("hard", "view_dep", "unique")], axis=1
    )
    metrics = GroundingScores(np.arange(400), np.arange(400), ious, subset_flags).compute_metrics()
    assert list(metrics)[:14] == reference["table_names"].tolist()
    assert list(metrics.values())[:14] == pytest.approx(reference["table_values"], abs=1e-9)
    assert ious[:, 0] == pytest.approx(reference["best_iou_top10"], abs=1e-5)


def test_compute_best_ious_uses_top_10_by_score_and_any_target():
    boxes, targets = make_cubes(*range(0, 33, 3)), make_cubes(0.5, 100)
    scores = [np.arange(11.0), np.arange(10.0), -np.arange(11.0), np.empty(0), -np.arange(11.0)]
    predictions = [
        BenchmarkPrediction(boxes[: len(box_scores)], box_scores) for box_scores in scores
    ]
    ious = compute_best_ious(predictions, targets, [(0, 1), (1, 0), (0, 1), (0, 1), (1,)])
    assert 3 * ious == pytest.approx(np.array([[0, 0], [1, 0], [1, 1], [0, 0], [0, 0]]))


def test_grounding_metrics_use_strict_threshold_and_zero_for_empty_subset():
    ious = np.array([[0.25, 0.25], [0.5, 0], [0.6, 0.3], [0, 0]])
    indices = np.arange(4)
    metrics = GroundingScores(indices, indices, ious, np.zeros((4, 3), bool)).compute_metrics()
    keys = ("Overall@0.25", "Overall@0.5", "Overall-top1@0.25", "Hard@0.25")
    assert [metrics[key] for key in keys] == [0.5, 0.25, 0.25, 0]


@pytest.mark.parametrize(
    ("text", "distractor_count", "subset_flags"),
    [
        ("the chair on the left", 4, (True, True, False)),
        ("Facing it, on the left, the backpack", 3, (False, False, False)),
        ("the chair across the room", 0, (False, True, True)),
    ],
)
def test_classify_sentence_follows_official_rules(text, distractor_count, subset_flags):
    assert (
        classify_sentence(Sentence(0, 0, text, (), (), (), (1,) * distractor_count, (), ()))
        == subset_flags
    )


def test_confidence_interval_equals_wilson_for_independent_sentences():
    lower_bound, upper_bound = compute_confidence_interval(np.arange(100) < 30, np.zeros(100, int))
    assert (lower_bound, upper_bound) == pytest.approx((0.2189, 0.3958), abs=1e-4)


def test_confidence_interval_has_nominal_coverage_with_correlated_scans():
    rng, scan_indices = np.random.default_rng(0), np.repeat(np.arange(60), 40)
    trials = (rng.random(len(scan_indices)) < rng.beta(2, 3, 60)[scan_indices] for _ in range(500))
    is_covered = [
        lower_bound < 0.4 < upper_bound
        for lower_bound, upper_bound in (
            compute_confidence_interval(hits, scan_indices) for hits in trials
        )
    ]
    assert 0.92 < np.mean(is_covered) < 0.98


def compute_reference_ap(ground_truth, scan_detections, label, threshold):
    """Return the AP and recall of class `label`, matching one detection at a time."""
    ranked_detections = sorted(
        (-score, scan_index, tuple(box))
        for scan_index, detections in enumerate(scan_detections)
        for box, score, predicted_label in zip(
            detections.boxes, detections.scores, detections.labels, strict=True
        )
        if predicted_label == label
    )
    matched_objects, pr_curve = set(), []
    for _, scan_index, box in ranked_detections:
        boxes, labels = ground_truth[scan_index]
        ious = box_iou([box], boxes[labels == label])[0]
        if ious.max() > threshold:
            matched_objects.add((scan_index, ious.argmax()))
        pr_curve.append((len(matched_objects), len(matched_objects) / (len(pr_curve) + 1)))
    gt_count = sum((labels == label).sum() for _, labels in ground_truth)
    interpolated_precision = [
        max(precision for hit_count, precision in pr_curve if hit_count >= rank)
        for rank in range(1, len(matched_objects) + 1)
    ]
    return sum(interpolated_precision) / gt_count, len(matched_objects) / gt_count


@pytest.mark.parametrize("seed", range(3))
def test_detection_metrics_match_reference_implementation(tiny_root, seed):
    dataset, rng = open_dataset(tiny_root, "val", None), np.random.default_rng(seed)
    ground_truth = [
        (info.boxes, dataset.categories.get_detection_labels(info.labels)) for info in dataset.scans
    ]
    scan_detections = []
    for boxes, labels in ground_truth:
        gt_indices = rng.integers(6, size=30)
        is_mislabeled = rng.random(30) < 0.2
        predicted_labels = np.where(is_mislabeled, rng.integers(4, size=30), labels[gt_indices])
        box_params = boxes[gt_indices] + rng.normal(0, 0.08, (30, 9))
        scan_detections.append(BenchmarkPrediction(box_params, rng.random(30), predicted_labels))
    metrics = DetectionScores.from_results(dataset, scan_detections).to_dict()
    for threshold in (0.25, 0.5):
        expected_metrics = [
            compute_reference_ap(ground_truth, scan_detections, label, threshold)
            for label in range(4)
        ]
        means = metrics[f"mAP_{threshold:.2f}"], metrics[f"mAR_{threshold:.2f}"]
        assert means == pytest.approx(np.mean(expected_metrics, axis=0)) and 0 < means[0] < 1
        assert metrics[f"chair_AP_{threshold:.2f}"] == pytest.approx(expected_metrics[2][0])


def test_average_precision_matches_known_value(tiny_root):
    dataset = open_dataset(tiny_root, "val", None).select_scans([0])
    chairs = dataset.scans[0].boxes[[2, 2, 3]]
    detections = BenchmarkPrediction(chairs, np.array([0.9, 0.8, 0.7]), np.array([2, 2, 2]))
    metrics = DetectionScores.from_results(dataset, [detections]).to_dict()
    assert metrics["chair_AP_0.50"] == pytest.approx((1 + 2 / 3) / 2)
    assert metrics["mAP_0.50"] == pytest.approx(metrics["chair_AP_0.50"] / 4)


def test_detection_subsets_partition_official_classes():
    scores = DetectionScores(["a"] * 284, np.ones(284, int), np.ones((284, 2)), np.ones((284, 2)))
    assert [mask.sum() for mask in scores.get_subset_masks().values()] == [90, 94, 100, 284]
