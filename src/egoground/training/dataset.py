"""Loading and augmentation of training samples. Runs in the data loader's workers."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from egoground.benchmark.dataset import Dataset
from egoground.benchmark.spans import Span
from egoground.benchmark.view_sampling import sample_random_indices
from egoground.errors import InputError
from egoground.io.frame_sampling import decode_views
from egoground.networks.inputs import SceneInput, scene_input
from egoground.training.data_loader import prefetch_items
from egoground.training.features import FeatureCache
from egoground.training.recipe import TrainConfig
from egoground.training.sampler import SampleSpec
from egoground.training.transforms import sample_random_transform, transform_box_params

_CATEGORY_PREFIXES = ("", "every ", "each ", "find every ", "select each ")


class TrainingSentence(NamedTuple):
    name: str
    """Identifier in log messages: the index in the sentence file, or the quoted text."""
    text: str
    target_indices: tuple[int, ...]
    spans: tuple[tuple[Span, ...], ...]
    """Character spans of `text` that refer to each target."""
    anchors: tuple[tuple[str, int], ...] = ()
    """Class name and object ID of each anchor."""


@dataclass(frozen=True, eq=False)
class TrainingSample:
    scan_name: str
    scene: SceneInput
    boxes: Float[Tensor, "objects 9"]
    """Ground-truth boxes, in the augmented frame of `scene`."""
    labels: Int[Tensor, "objects"]
    """Detection labels; -1 for classes excluded from detection, such as walls."""
    sentences: list[TrainingSentence]
    object_ids: Sequence[int] = ()
    """The ID of each box, as used in `TrainingSentence.anchors`."""

    @property
    def name(self) -> str:
        sentence_names = ", ".join(sentence.name for sentence in self.sentences)
        return self.scan_name + (f" (sentences {sentence_names})" if sentence_names else "")


def build_sentences(dataset: Dataset, spec: SampleSpec) -> list[TrainingSentence]:
    """Resolve `spec.sentence_indices` to annotated sentences and generated category sentences."""
    return [
        _build_annotated_sentence(dataset, index)
        if index >= 0
        else _build_category_sentence(dataset, spec, ~index)
        for index in spec.sentence_indices
    ]


def _build_annotated_sentence(dataset: Dataset, sentence_index: int) -> TrainingSentence:
    sentence = dataset.sentences[sentence_index]
    anchors = tuple(zip(sentence.anchor_names, sentence.anchor_ids, strict=False))
    return TrainingSentence(
        str(sentence.file_index), sentence.text, sentence.target_rows, sentence.spans, anchors
    )


def _build_category_sentence(dataset: Dataset, spec: SampleSpec, label: int) -> TrainingSentence:
    """Return a sentence such as "every chair", whose targets are all instances of `label`."""
    prefix = _CATEGORY_PREFIXES[(spec.seed + label) % len(_CATEGORY_PREFIXES)]
    text = prefix + dataset.categories.names[label]
    target_indices = tuple(np.flatnonzero(dataset.scans[spec.scan_index].labels == label).tolist())
    spans = (((len(prefix), len(text)),),) * len(target_indices)
    return TrainingSentence(repr(text), text, target_indices, spans)


@dataclass(frozen=True, eq=False)
class TrainingDataset:
    """Maps a `SampleSpec` to an augmented `TrainingSample`, deterministically."""

    dataset: Dataset
    recipe: TrainConfig
    feature_cache: FeatureCache | None = None

    def __getitem__(self, spec: SampleSpec) -> TrainingSample:
        try:
            return self.load_sample(spec)
        except InputError as error:
            raise InputError(f"{self.dataset.scan_names[spec.scan_index]}: {error}") from error

    def load_sample(self, spec: SampleSpec) -> TrainingSample:
        rng = np.random.default_rng(spec.seed)
        scan_info = self.dataset.scans[spec.scan_index]
        scene = self.load_scene(spec.scan_index, rng)
        A_new_room = sample_random_transform(self.recipe.augmentation, rng)
        return TrainingSample(
            scan_info.name,
            scene.moved(torch.from_numpy(A_new_room).float()),
            torch.from_numpy(transform_box_params(scan_info.boxes, A_new_room)).float(),
            torch.from_numpy(self.dataset.categories.get_detection_labels(scan_info.labels)),
            build_sentences(self.dataset, spec),
            scan_info.ids.tolist(),
        )

    def load_scene(self, scan_index: int, rng: np.random.Generator) -> SceneInput:
        if self.feature_cache:
            return self.feature_cache.load_scene(scan_index, self.recipe.views, rng)
        scan = self.dataset.scan(scan_index)
        frame_indices = sample_random_indices(len(scan), self.recipe.views, rng)
        views = decode_views(scan, frame_indices, torch.get_num_threads())
        return scene_input(views, self.recipe.network.input, rng)

    def prefetch_samples(
        self, specs: Iterable[SampleSpec], worker_count: int
    ) -> Iterator[TrainingSample]:
        return prefetch_items(self.__getitem__, specs, worker_count)
