"""Batch sampling. Batches depend only on the seed, so a run can resume at any step."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from jaxtyping import Float, Int

from egoground.benchmark.dataset import Dataset
from egoground.errors import InputError
from egoground.training.recipe import TrainConfig

_SentenceGroup = tuple[int, tuple[int, ...]]
"""The `scan_index` and `sentence_indices` of a `SampleSpec`."""


@dataclass(frozen=True)
class SampleSpec:
    """Specification of a training sample: one scene encoding and the sentences that share it."""

    scan_index: int
    seed: int
    """Seed of the view sampling, point sampling and augmentation."""
    sentence_indices: tuple[int, ...] = ()
    """Indices into `Dataset.sentences`, or `~label` for a category. Empty for detection."""

    @property
    def item_count(self) -> int:
        """The contribution to the batch size: the number of sentences, or 1 for detection."""
        return len(self.sentence_indices) or 1

    def split_at(self, index: int) -> tuple[Self, Self]:
        """Split the sentences at `index`. Both specs keep `seed`, so the gradient is unchanged."""
        return (
            replace(self, sentence_indices=self.sentence_indices[:index]),
            replace(self, sentence_indices=self.sentence_indices[index:]),
        )


class BatchSampler:
    def __init__(self, dataset: Dataset, recipe: TrainConfig) -> None:
        self.dataset, self.recipe = dataset, recipe
        self._classes_by_scan = {i: _get_detection_classes(dataset, i) for i in dataset.scan_rows}
        if recipe.network.detector:
            self._scan_indices = [i for i in dataset.scan_rows if len(self._classes_by_scan[i])]
            self.item_count = len(self._scan_indices)
        else:
            sentence_counts = {i: len(self._get_sentence_indices(i)) for i in dataset.scan_rows}
            self._scan_indices = [i for i in dataset.scan_rows if sentence_counts[i]]
            self.item_count = sum(sentence_counts.values())
        if not self.item_count:
            raise InputError(
                f"{dataset.sentences_path or dataset.infos_path} has no labeled target in any scan "
                "whose images exist. Train on a split with labels."
            )
        items_per_epoch = self.item_count * recipe.passes * (1 + recipe.category_ratio)
        self.epoch_steps = recipe.epoch_steps or math.ceil(items_per_epoch / recipe.batch)
        self.total_steps = recipe.epochs * self.epoch_steps

    def iterate_batches(self, start_step: int = 0) -> Iterator[list[SampleSpec]]:
        """Yield one batch of exactly `recipe.batch` items per step, from `start_step` on."""
        for epoch in range(start_step // self.epoch_steps, self.recipe.epochs):
            batches = _pack_batches(self._iterate_specs(epoch), self.recipe.batch)
            for step in range(epoch * self.epoch_steps, (epoch + 1) * self.epoch_steps):
                batch = next(batches)
                if step >= start_step:
                    yield batch

    def _iterate_specs(self, epoch: int) -> Iterator[SampleSpec]:
        """Yield an infinite sequence of shuffled passes over the dataset, seeded by `epoch`."""
        rng = np.random.default_rng([self.recipe.seed, epoch])
        while True:
            if self.recipe.network.detector:
                groups = self._sample_detection_pass(rng)
            else:
                groups = self._sample_grounding_pass(rng)
            for group_index in rng.permutation(len(groups)):
                scan_index, sentence_indices = groups[group_index]
                yield SampleSpec(int(scan_index), int(rng.integers(2**63)), sentence_indices)

    def _sample_detection_pass(self, rng: np.random.Generator) -> list[_SentenceGroup]:
        scan_indices = self._scan_indices
        if self.recipe.balance_classes:
            classes_by_scan = [self._classes_by_scan[index] for index in scan_indices]
            probabilities = compute_balanced_probabilities(classes_by_scan)
            scan_indices = rng.choice(scan_indices, len(scan_indices), p=probabilities).tolist()
        return [(scan_index, ()) for scan_index in scan_indices]

    def _sample_grounding_pass(self, rng: np.random.Generator) -> list[_SentenceGroup]:
        groups = []
        for scan_index in self._scan_indices:
            sentence_indices = self._get_sentence_indices(scan_index)
            if len(classes := self._classes_by_scan[scan_index]):
                expected_count = len(sentence_indices) * self.recipe.category_ratio
                category_count = int(expected_count + rng.random())  # stochastic rounding
                category_labels = np.resize(rng.permutation(classes), category_count)
                sentence_indices = np.append(sentence_indices, ~category_labels)
            chunk_count = math.ceil(len(sentence_indices) / self.recipe.sentences_per_scene)
            chunks = np.array_split(rng.permutation(sentence_indices), chunk_count)
            groups += [(scan_index, tuple(chunk.tolist())) for chunk in chunks]
        return groups

    def _get_sentence_indices(self, scan_index: int) -> Int[np.ndarray, "n"]:
        sentence_indices = self.dataset.sentences_of(scan_index)
        return sentence_indices[self.dataset.has_spans[sentence_indices]]


def compute_balanced_probabilities(
    classes_by_scan: Sequence[Int[np.ndarray, "_"]],
) -> Float[np.ndarray, "scans"]:
    """Return each scan's CBGS probability: sample a class uniformly, then a scan that has it."""
    scan_count_by_class = np.bincount(np.concatenate(classes_by_scan))
    weights = np.array([(1 / scan_count_by_class[classes]).sum() for classes in classes_by_scan])
    return weights / weights.sum()


def shard_batch(batch: Sequence[SampleSpec], rank: int, world_size: int) -> list[SampleSpec]:
    """Return the specs of `batch` for `rank`, halving the largest until every rank has one."""
    specs = sorted(batch, key=lambda spec: -spec.item_count)
    while len(specs) < world_size:
        halves = specs[0].split_at(specs[0].item_count // 2)
        specs = sorted([*specs[1:], *halves], key=lambda spec: -spec.item_count)
    return specs[rank::world_size]


def _pack_batches(specs: Iterator[SampleSpec], batch_size: int) -> Iterator[list[SampleSpec]]:
    """Group `specs` into batches of exactly `batch_size` items, splitting those that overflow."""
    batch: list[SampleSpec] = []
    remaining_capacity = batch_size
    for spec in specs:
        while spec.item_count > remaining_capacity:
            head, spec = spec.split_at(remaining_capacity)
            yield [*batch, head]
            batch, remaining_capacity = [], batch_size
        batch.append(spec)
        remaining_capacity -= spec.item_count
        if not remaining_capacity:
            yield batch
            batch, remaining_capacity = [], batch_size


def _get_detection_classes(dataset: Dataset, scan_index: int) -> Int[np.ndarray, "n"]:
    labels = np.unique(dataset.scans[scan_index].labels)
    return labels[dataset.categories.get_detection_labels(labels) >= 0]
