"""Generated descriptions, checked against an independent geometric reference."""

import colorsys
import re
from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from egoground.benchmark.grounding_metric import VIEW_DEPENDENT_WORDS
from egoground.benchmark.spans import find_target_spans
from egoground.geometry.boxes import Boxes
from egoground.language.generation import SceneObjects, generate_descriptions
from egoground.language.generation.generator import FAMILY_WEIGHTS
from egoground.language.spatial.room import AABB

SCENE_COUNT = 12
COLORS = [(25, 25, 25), (225, 225, 220), (115, 115, 115), (110, 70, 40), (190, 35, 35),
          (45, 140, 55), (40, 70, 180), (220, 195, 50), (np.nan,) * 3]  # fmt: skip
CONFUSABLE_LABELS = [{"chair", "office chair", "armchair"}, {"table", "desk"}, {"tv", "monitor"}]
FURNITURE_SIZES_M = {
    "chair": (0.5, 0.5, 0.9), "office chair": (0.6, 0.6, 1.0), "armchair": (0.8, 0.8, 0.9),
    "table": (0.8, 1.2, 0.75), "desk": (0.7, 1.3, 0.75), "sofa": (0.9, 1.8, 0.8),
    "cabinet": (0.5, 0.8, 0.9), "trash can": (0.3, 0.3, 0.45), "piano": (0.6, 1.4, 1.2),
    "refrigerator": (0.7, 0.7, 1.7), "plant": (0.4, 0.4, 1.1), "suitcase": (0.3, 0.5, 0.6),
}  # fmt: skip


@cache
def make_random_scene(seed):
    """Return non-intersecting furniture with random yaws, and objects on and above it."""
    rng = np.random.default_rng(seed)
    labels, box_params, fronts = [], [], []

    def add_object(label, xy, bottom_m, size, yaw=0.0, has_front=False):
        labels.append(label)
        box_params.append([*xy, bottom_m + size[2] / 2, *size, yaw, 0, 0])
        fronts.append([np.cos(yaw), np.sin(yaw)] if has_front else [np.nan] * 2)

    for x in rng.permutation([-2.4, -1.2, 0, 1.2, 2.4])[: rng.integers(2, 6)]:
        add_object("picture", (x, 2.98), 1.5, (0.04, 0.5, 0.4), -np.pi / 2, True)
    footprints = []
    for label in [*FURNITURE_SIZES_M, "chair", "chair", "cabinet", "trash can", "suitcase"] * 2:
        size = np.array(FURNITURE_SIZES_M[label]) * rng.uniform(0.8, 1.25)
        radius_m = np.hypot(*size[:2]) / 2
        xy = (rng.uniform(-1.2, 1.2, 2).clip(-1, 1)) * (np.array([3.5, 3]) - radius_m)
        if any(
            np.linalg.norm(xy - footprint_xy) < radius_m + footprint_radius_m
            for footprint_xy, footprint_radius_m in footprints
        ):
            continue
        footprints.append((xy, radius_m))
        yaw = rng.integers(4) * np.pi / 2 + (rng.random() < 0.3) * rng.uniform(0, 1.5)
        add_object(label, xy, 0, size, yaw, label not in ("table", "plant", "trash can"))
        if label in ("table", "desk", "cabinet"):
            add_object(str(rng.choice(["cup", "cup", "laptop", "vase"])), xy, size[2], (0.15,) * 3)
        if rng.random() < 0.2:
            add_object(str(rng.choice(["lamp", "fan"])), xy, 2.1, (0.4, 0.4, 0.3))
    return SceneObjects(
        Boxes.from_nine(box_params),
        labels,
        np.array(COLORS)[rng.integers(len(COLORS), size=len(labels))],
        rng.random(len(labels)) > 0.1,
        np.array(fronts),
        AABB(np.array([-3.5, -3, 0]), np.array([3.5, 3, 2.6])),
    )


@cache
def generate_corpus(split):
    """Return (scene seed, description) pairs for `split`, up to 100 per scene."""
    return [
        (seed, description)
        for seed in range(SCENE_COUNT)
        for description in generate_descriptions(
            make_random_scene(seed), 100, np.random.default_rng(seed), split
        )
    ]


def classify_color(rgb):
    hue, saturation, value = colorsys.rgb_to_hsv(*rgb / 255)
    if saturation < 0.15:
        return "black" if value < 0.2 else "white" if value > 0.7 else "grey"
    names = {0: "red", 25: "brown", 50: "yellow", 125: "green", 225: "blue"}
    return names[min(names, key=lambda degrees: abs(degrees - 360 * hue))]


class ReferenceEvaluator:
    """Evaluates predicates on sampled box points, without any code from `egoground.language`."""

    def __init__(self, objects):
        self.objects, boxes = objects, objects.boxes
        grid = np.array(list(product(np.linspace(-0.5, 0.5, 5), repeat=3)))
        self.points = boxes.center[:, None] + (grid * boxes.size[:, None]) @ boxes.rotation.mT
        self.min_corner, self.max_corner = self.points.min(1), self.points.max(1)

    def find_confusable(self, index):
        labels, label = self.objects.labels, self.objects.labels[index]
        group = next((group for group in CONFUSABLE_LABELS if label in group), {label})
        return [i for i in range(len(labels)) if labels[i] in group]

    def compute_gap_m(self, a, b):
        return cdist(self.points[a], self.points[b]).min()

    def overlaps_in_xy(self, a, b):
        min_xy, max_xy = self.min_corner[:, :2], self.max_corner[:, :2]
        return np.all((min_xy[a] < max_xy[b] + 0.1) & (max_xy[a] > min_xy[b] - 0.1))

    def evaluate_predicate(self, name, a, anchors):
        """Return whether the predicate `name` is true of object `a` and `anchors`."""
        b = anchors[0] if anchors else None
        center, size = self.objects.boxes.center, self.objects.boxes.size
        min_corner, max_corner, bounds = self.min_corner, self.max_corner, self.objects.bounds
        fronts, color = self.objects.front_directions, self.objects.colors[a]

        def count_predecessors(key):
            return sum(key(i) > key(a) for i in self.find_confusable(a))

        def compute_lateral_m(index, view_target):
            return center[index, :2] @ [-fronts[view_target, 1], fronts[view_target, 0]]

        def compute_anchor_distance_m(index):
            return np.linalg.norm(center[index] - center[b])

        wall_gaps_m = np.minimum(
            min_corner[a] - bounds.min_corner, bounds.max_corner - max_corner[a]
        )
        match name:
            case "next to" | "near":
                return self.compute_gap_m(a, b) < (0.55 if name == "next to" else 1.0)
            case "far from":
                return self.compute_gap_m(a, b) > 2
            case "closest to" | "second closest to":
                nearer_count = count_predecessors(lambda i: -compute_anchor_distance_m(i))
                return nearer_count == name.startswith("second")
            case "farthest from":
                return count_predecessors(compute_anchor_distance_m) == 0
            case "on":
                return self.overlaps_in_xy(a, b) and abs(min_corner[a, 2] - max_corner[b, 2]) < 0.05
            case "above":
                return self.overlaps_in_xy(a, b) and min_corner[a, 2] > max_corner[b, 2]
            case "supporting" | "under":
                return self.evaluate_predicate({"supporting": "on", "under": "above"}[name], b, [a])
            case "between":
                to_b, to_c = (center[anchor, :2] - center[a, :2] for anchor in anchors)
                detour_m = np.linalg.norm(to_b) + np.linalg.norm(to_c) - np.linalg.norm(to_b - to_c)
                return to_b @ to_c < 0 and detour_m < 0.45
            case "left of" | "right of":
                return (compute_lateral_m(a, b) > compute_lateral_m(b, b)) == (name == "right of")
            case "in front of" | "behind":
                axial_m = (center[a] - center[b])[:2] @ fronts[b] * (-1 if name == "behind" else 1)
                lateral_m = abs(compute_lateral_m(a, b) - compute_lateral_m(b, b)) - size[b, 1] / 2
                return axial_m > 0 and lateral_m < 0.3 + size[a, :2].max() / 2
            case "middle":
                right_count = count_predecessors(lambda i: compute_lateral_m(i, a))
                return 2 * right_count + 1 == len(self.find_confusable(a))
            case _ if "left" in name or "right" in name:
                sign = 1 if "right" in name else -1
                expected_count = ("second" in name) + 2 * ("third" in name)
                return (
                    count_predecessors(lambda i: sign * compute_lateral_m(i, a)) == expected_count
                )
            case "corner":
                return wall_gaps_m[:2].max() < 0.55
            case "at wall":
                return wall_gaps_m[:2].min() < 0.3
            case "room center":
                return np.all(np.abs(center[a, :2]) < 1.5)
        sort_keys = {
            ("largest", "smallest"): lambda i: size[i].prod(),
            ("tallest", "shortest"): lambda i: size[i, 2],
            ("longest", ""): lambda i: size[i, :2].max(),
            ("highest", "lowest"): lambda i: center[i, 2],
            ("lightest", "darkest"): lambda i: self.objects.colors[i] @ [0.3, 0.6, 0.1],
        }
        for (max_name, min_name), key in sort_keys.items():
            if name in (max_name, min_name):
                values = sorted(map(key, self.find_confusable(a)))
                return key(a) == values[-1 if name == max_name else 0]
        return np.isnan(color).any() or classify_color(color) == name

    def find_referents(self, subject, predicates):
        """Return the objects confusable with `subject` that satisfy all of its `predicates`."""
        return [
            index
            for index in self.find_confusable(subject)
            if all(
                self.evaluate_predicate(predicate.name, index, predicate.anchors)
                for predicate in predicates
                if predicate.subject == subject
            )
        ]


@pytest.mark.parametrize("split", ["train", "val"])
def test_descriptions_identify_target_and_anchors_uniquely(split):
    evaluators = [ReferenceEvaluator(make_random_scene(seed)) for seed in range(SCENE_COUNT)]
    for seed, description in generate_corpus(split):
        for index in (description.target_id, *description.anchor_ids):
            assert make_random_scene(seed).visible[index], description
            referents = evaluators[seed].find_referents(index, description.predicates)
            assert referents == [index], (seed, description)


def test_text_contains_keyword_of_each_predicate():
    patterns = {
        "closest to": "close[rs]|neare[rs]", "farthest from": "f[au]rthe", "left of": "left",
        "right of": "right", "in front of": "front", "behind": "behind|back of",
        "above": "above|over", "under": "under|below|beneath", "on": r"\bon\b", "red": "red",
        "leftmost": "left", "rightmost": "right", "largest": "larg|big", "smallest": "small|little",
        "second from left": "second from the left", "corner": "corner",
    }  # fmt: skip
    checked_names = set()
    for _, description in generate_corpus("train") + generate_corpus("val"):
        for name in {predicate.name for predicate in description.predicates} & patterns.keys():
            assert re.search(patterns[name], description.text), description
            checked_names.add(name)
    assert checked_names == patterns.keys()


def test_records_have_consistent_spans_distractors_and_anchors():
    for seed, description in generate_corpus("train"):
        record, labels = description.to_record("test/room"), make_random_scene(seed).labels
        ((start, end),) = record["tokens_positive"]
        text, target = record["text"], record["target"]
        assert target == labels[record["target_id"]]
        assert find_target_spans(text, target, record["anchors"], [(start, end)])[0][1] <= end
        assert text[start:end] == target or target not in ("chair", "desk", "vase")
        same_class_ids = {index for index, label in enumerate(labels) if label == target}
        assert {record["target_id"], *record["distractor_ids"]} == same_class_ids
        for name, index in zip(record["anchors"], record["anchor_ids"], strict=True):
            assert len(re.findall(rf"\b{name}\b", text)) == 1
            assert name == labels[index] or labels[index] not in ("piano", "desk", "vase")
        is_view_dependent = not VIEW_DEPENDENT_WORDS.isdisjoint(text.split())
        assert is_view_dependent == any(
            re.search("left|right|front|behind", predicate.name)
            for predicate in description.predicates
        )


def test_family_and_distractor_frequencies_follow_weights():
    corpus = generate_corpus("train")
    family_counts = Counter(description.family for _, description in corpus)
    assert family_counts.keys() == FAMILY_WEIGHTS.keys()
    assert {name for name, _ in family_counts.most_common(2)} == {"nearest", "near"}
    assert family_counts["class"] < 0.06 * len(corpus)
    assert 0.72 < np.mean([bool(description.distractor_ids) for _, description in corpus]) < 0.88
    assert len({(seed, description.text) for seed, description in corpus}) == len(corpus)


def test_val_split_has_new_sentences_with_training_vocabulary():
    train_texts, val_texts = (
        {description.text for _, description in generate_corpus(split)}
        for split in ("train", "val")
    )
    assert not train_texts & val_texts
    vocabulary = set(re.findall(r"\w+", " ".join(train_texts)))
    assert np.mean([word in vocabulary for word in re.findall(r"\w+", " ".join(val_texts))]) > 0.9


def test_generation_is_deterministic_for_a_seed():
    first_run, second_run = (
        generate_descriptions(make_random_scene(0), 30, np.random.default_rng(5)) for _ in range(2)
    )
    assert first_run == second_run and len(first_run) == 30


def test_generation_stops_early_with_few_visible_objects():
    objects = make_random_scene(0)
    invisible_objects = replace(objects, visible=np.zeros(len(objects.labels), bool))
    assert generate_descriptions(invisible_objects, 30, np.random.default_rng(0)) == []
    for count in (0, 1):
        subset = SceneObjects(
            objects.boxes[:count], ["piano"][:count], objects.colors[:count], np.ones(count, bool),
            objects.front_directions[:count], objects.bounds,
        )  # fmt: skip
        descriptions = generate_descriptions(subset, 100, np.random.default_rng(0))
        assert count <= len(descriptions) <= 20 * count
