"""Selection of the training and validation splits of a recipe."""

from dataclasses import replace
from pathlib import Path

from egoground.benchmark.dataset import Dataset, open_dataset
from egoground.benchmark.layout import find_infos, find_sentences
from egoground.errors import InputError
from egoground.io.frame_sampling import sample_uniform_indices
from egoground.training.recipe import TrainConfig
from egoground.utils.logging import logger


def get_default_sentence_set(root: Path, split: str, annotations: Path | None) -> str:
    """Return "mini", the set that both papers use, or "full" if `split` has no mini set."""
    annotations_directory = find_infos(root.expanduser(), split, annotations).parent
    try:
        find_sentences(annotations_directory, split, "mini")
    except InputError:
        return "full"
    return "mini"


def open_splits(
    root: Path, recipe: TrainConfig, annotations: Path | None = None
) -> tuple[Dataset, Dataset | None]:
    """Return the train split and the optional val split, restricted to scans with images."""

    def open_split(split: str, sentence_set: str | None) -> Dataset:
        sentence_set = sentence_set or get_default_sentence_set(root, split, annotations)
        sentence_set = None if recipe.network.detector else sentence_set
        return open_dataset(root, split, sentence_set, annotations).with_images()

    train_split = open_split("train", recipe.sentences)
    if not recipe.validation.every:
        return train_split, None
    try:
        find_infos(train_split.root, "val", annotations)
    except InputError:
        logger.warning(f"{root} has no val split. The run writes no best.safetensors.")
        return train_split, None
    val_split = open_split("val", recipe.validation.sentences)
    scan_count = len(val_split.scan_rows)
    indices = sample_uniform_indices(scan_count, recipe.validation.scans or scan_count)
    return train_split, val_split.select_scans(val_split.scan_rows[index] for index in indices)


def set_detector_classes(recipe: TrainConfig, dataset: Dataset) -> TrainConfig:
    """Return `recipe` with the detection classes of `dataset`, or unchanged for a grounder."""
    if not recipe.network.detector:
        return recipe
    class_names = dataset.categories.detection_names
    detector_config = replace(recipe.network.detector, classes=len(class_names), names=class_names)
    return replace(recipe, network=replace(recipe.network, detector=detector_config))
