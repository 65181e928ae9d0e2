from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from egoground.benchmark.dataset import open_dataset
from egoground.training.dataset import build_sentences
from egoground.training.sampler import BatchSampler, compute_balanced_probabilities, shard_batch
from support.tiny_training import make_tiny_recipe


def list_sentence_indices(specs):
    return [index for spec in specs for index in spec.sentence_indices]


def test_epoch_contains_every_sentence_once_in_full_batches(dataset):
    sampler = BatchSampler(dataset, make_tiny_recipe(epoch_steps=None, batch=7))
    batches, sentence_count = list(sampler.iterate_batches()), len(dataset.sentences)
    assert len(batches) == 2 * -(-sentence_count // 7)
    assert {len(list_sentence_indices(batch)) for batch in batches} == {7}
    specs = [spec for batch in batches for spec in batch]
    assert max(spec.item_count for spec in specs) == 4
    for spec in specs:
        assert all(
            dataset.sentences[i].scan_index == spec.scan_index for i in spec.sentence_indices
        )
    first_epoch, second_epoch = np.split(np.array(list_sentence_indices(specs)), 2)
    for epoch_indices in (first_epoch, second_epoch):
        assert sorted(epoch_indices[:sentence_count]) == list(range(sentence_count))
    assert (first_epoch != second_epoch).any()
    for start_step in range(len(batches) + 1):
        assert list(sampler.iterate_batches(start_step)) == batches[start_step:]


@pytest.mark.parametrize("world_size", [1, 2, 3, 6])
def test_shard_batch_partitions_into_non_empty_shards(dataset, world_size):
    for batch in BatchSampler(dataset, make_tiny_recipe()).iterate_batches():
        indices_by_rank = [
            list_sentence_indices(shard_batch(batch, rank, world_size))
            for rank in range(world_size)
        ]
        assert all(indices_by_rank)
        assert sorted(np.concatenate(indices_by_rank)) == sorted(list_sentence_indices(batch))


def test_category_sentences_follow_the_ratio_and_target_all_instances(dataset):
    recipe = make_tiny_recipe(epoch_steps=None, epochs=8, category_ratio=0.5)
    specs = [spec for batch in BatchSampler(dataset, recipe).iterate_batches() for spec in batch]
    assert np.mean(np.array(list_sentence_indices(specs)) < 0) == pytest.approx(1 / 3, abs=0.04)
    target_counts = {}
    for spec in specs:
        category_indices = tuple(index for index in spec.sentence_indices if index < 0)
        for sentence in build_sentences(dataset, replace(spec, sentence_indices=category_indices)):
            [(start, end)] = sentence.spans[0]
            target_counts[sentence.text[start:end]] = len(sentence.target_indices)
    assert target_counts == {"chair": 2, "bin": 2, "table": 1, "cabinet": 1}


def test_balanced_sampling_samples_classes_uniformly(data_root, monkeypatch):
    # Class 0 is in all scans and class 1 only in the last, whose probability is 1/2 + 1/2 * 1/3.
    classes_by_scan = [np.array([0]), np.array([0]), np.array([0, 1])]
    assert compute_balanced_probabilities(classes_by_scan) == pytest.approx([1 / 6, 1 / 6, 2 / 3])
    monkeypatch.setattr(
        "egoground.training.sampler._get_detection_classes", lambda _, index: classes_by_scan[index]
    )
    for balance_classes, expected_fraction in ((True, 2 / 3), (False, 1 / 3)):
        recipe = make_tiny_recipe("detector", epoch_steps=300, balance_classes=balance_classes)
        batches = BatchSampler(open_dataset(data_root, "train", None), recipe).iterate_batches()
        scan_counts = Counter(spec.scan_index for batch in batches for spec in batch)
        assert scan_counts[2] / scan_counts.total() == pytest.approx(expected_fraction, abs=0.04)
