"""Fit the default grounder's confidence model, and measure it on held-out rooms.

    python experiments/calibration.py DATA --features features.json --plot docs/reliability.png

DATA has `layouts/ROOM/{objects,sentences}.json`, and optionally `captures/ROOM/` with
`truth/ROOM.json`. The features are read from `--features` if it exists, and else written there.
The printed coefficients belong in `grounders/open_vocab/confidence.py`.
"""

import json
from pathlib import Path

import numpy as np
import tyro
from matplotlib.figure import Figure
from scipy.optimize import minimize
from scipy.special import expit, log_expit

import egoground
from egoground.geometry.box_iou import compute_iou
from egoground.grounders.open_vocab.answering import (
    create_query_scene,
    is_multi_sentence,
    parse_sentence,
)
from egoground.grounders.open_vocab.confidence import DETECTION_COEFFICIENTS, RANKING_COEFFICIENTS
from egoground.grounders.open_vocab.resolution import (
    DETECTED_FOUND_CONFIDENCE,
    FOUND_CONFIDENCE,
    resolve_target,
)
from presence import build_boxes

FOLD_COUNT = 4
BIN_COUNT = 10
MIN_BIN_SIZE = 15
MIN_IOU = 0.25


def resolve_sentences(objects, embedder, sentences):
    """Yield each understood sentence with its features and the index of its first box."""
    scene = create_query_scene(objects, embedder)
    for sentence in sentences:
        query = parse_sentence(sentence["text"], embedder, objects.nouns)
        if query.is_understood:
            resolution = resolve_target(query, scene, 1, (), is_multi_sentence(sentence["text"]))
            features = {name: float(value) for name, value in resolution.features.items()}
            yield sentence, features, resolution.indices[0]


def iterate_layout_samples(grounder, data_root):
    for path in sorted(data_root.glob("layouts/*/objects.json")):
        objects = grounder.encode(egoground.open_scan(path)).objects
        sentences = json.loads(path.with_name("sentences.json").read_text(encoding="utf-8"))
        results = resolve_sentences(objects, grounder.label_embedder, sentences)
        for sentence, features, index in results:
            is_hit = objects.ids[index] == sentence["target_id"]
            yield features | {"room": path.parent.name, "is_hit": is_hit}


def iterate_capture_samples(grounder, data_root):
    """Use the sentences with reliable boxes, and "the LABEL" for each label that occurs once."""
    for path in sorted(data_root.glob("truth/*.json")):
        truth = json.loads(path.read_text(encoding="utf-8"))
        records = {record["id"]: record for record in truth["objects"]}
        if not records:
            continue
        labels = [record["label"] for record in records.values()]
        sentences = [item for item in truth["sentences"] if item["source"] != "arkitscenerefer"]
        sentences += [
            {"text": f"the {record['label']}", "target_id": object_id}
            for object_id, record in records.items()
            if record["source"] in ("scannet", "3dod") and labels.count(record["label"]) == 1
        ]
        scene = grounder.encode(egoground.open_scan(data_root / "captures" / path.stem))
        boxes_world = scene.objects.room.boxes.transform(np.linalg.inv(scene.T_room_world))
        results = resolve_sentences(scene.objects, grounder.prompt_embedder, sentences)
        for sentence, features, index in results:
            iou = compute_iou(boxes_world[index], build_boxes([records[sentence["target_id"]]]))
            yield features | {"room": path.stem, "is_hit": bool(iou.max() > MIN_IOU)}


def fit_logistic_model(features, is_hit):
    """Return the coefficients that maximize the likelihood under a unit Gaussian prior."""
    signed_features = features * np.where(is_hit, 1, -1)[:, None]

    def compute_loss(weights):
        margins = signed_features @ weights
        loss = weights @ weights / 2 - log_expit(margins).sum()
        return loss, weights - expit(-margins) @ signed_features

    return minimize(compute_loss, np.zeros(features.shape[1]), jac=True).x


def cross_validate(samples, names):
    """Return the coefficients for all `samples`, and each one's held-out confidence and outcome."""
    features = np.array([[sample[name] for name in names] for sample in samples])
    is_hit = np.array([sample["is_hit"] for sample in samples])
    # Scans of one room, such as scene0019_00 and scene0019_01, are in the same fold.
    rooms = [sample["room"].partition("_")[0] for sample in samples]
    folds = np.unique(rooms, return_inverse=True)[1] % FOLD_COUNT
    confidence = np.array([sample["max_confidence"] for sample in samples])
    for is_held_out in folds == np.arange(FOLD_COUNT)[:, None]:
        weights = fit_logistic_model(features[~is_held_out], is_hit[~is_held_out])
        probability = expit(features[is_held_out] @ weights)
        confidence[is_held_out] = np.minimum(confidence[is_held_out], probability)
    weights = fit_logistic_model(features, is_hit).round(2).tolist()
    return dict(zip(names, weights, strict=True)), confidence, is_hit


def report_reliability(name, confidence, is_hit, axes):
    bins = np.minimum(confidence * BIN_COUNT, BIN_COUNT - 1).astype(int)
    counts, confidence_sums, hit_counts = (
        np.bincount(bins, weights, BIN_COUNT) for weights in (None, confidence, is_hit)
    )
    calibration_error = np.abs(confidence_sums - hit_counts).sum() / len(bins)
    is_found = confidence >= (DETECTED_FOUND_CONFIDENCE if name == "Captures" else FOUND_CONFIDENCE)
    print(
        f"{name}, held out: {len(bins)} sentences, expected calibration error "
        f"{calibration_error:.1%}, found precision {is_hit[is_found].mean():.1%} "
        f"at coverage {is_found.mean():.1%}"
    )
    is_shown = counts >= MIN_BIN_SIZE
    counts = counts[is_shown]
    accuracy = hit_counts[is_shown] / counts
    errors = np.sqrt(accuracy * (1 - accuracy) / counts)
    label = f"{name} ({len(bins):,} sentences)"
    axes.errorbar(confidence_sums[is_shown] / counts, accuracy, errors, marker="o", label=label)


def main(data_root: Path, /, features: Path, plot: Path | None = None):
    if not features.exists():
        grounder = egoground.load()
        collected_samples = {
            "Object lists": list(iterate_layout_samples(grounder, data_root)),
            "Captures": list(iterate_capture_samples(grounder, data_root)),
        }
        features.write_text(json.dumps(collected_samples), encoding="utf-8")
    figure = Figure((5, 5), layout="constrained")
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], ":", color="gray")
    ranking_coefficients = RANKING_COEFFICIENTS
    for name, samples in json.loads(features.read_text(encoding="utf-8")).items():
        if not samples:
            continue
        for sample in samples:
            terms = (value * sample[key] for key, value in ranking_coefficients.items())
            sample["ranking_logit"] = sum(terms)
        names = list(DETECTION_COEFFICIENTS if name == "Captures" else RANKING_COEFFICIENTS)
        coefficients, confidence, is_hit = cross_validate(samples, names)
        ranking_coefficients = coefficients  # the captures' model builds on the lists' model
        print(f"{name}: {json.dumps(coefficients)}")
        report_reliability(name, confidence, is_hit, axes)
    axes.set(
        xlabel="Confidence", ylabel="Top-1 accuracy on held-out rooms", xlim=(0, 1), ylim=(0, 1)
    )
    axes.legend(loc="lower right")
    if plot:
        figure.savefig(plot, dpi=110)


if __name__ == "__main__":
    tyro.cli(main)
