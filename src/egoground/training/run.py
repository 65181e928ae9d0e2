"""Setup and main loop of a training run."""

import hashlib
import time
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator

from egoground.benchmark.dataset import Dataset
from egoground.errors import InputError
from egoground.networks.grounding import GroundingNetwork
from egoground.networks.network import Network, new_network
from egoground.training.dataset import TrainingDataset, build_sentences
from egoground.training.features import FeatureCache
from egoground.training.initialization import find_checkpoint, load_compatible_modules
from egoground.training.monitor import TrainingMonitor
from egoground.training.recipe import RuntimeConfig, TrainConfig
from egoground.training.run_directory import RunDirectory, TrainingProgress
from egoground.training.runtime import get_worker_count, open_accelerator
from egoground.training.sampler import BatchSampler, SampleSpec, shard_batch
from egoground.training.splits import open_splits, set_detector_classes
from egoground.training.trainer import Trainer
from egoground.training.validation import get_selection_metric, validate_network
from egoground.utils.logging import format_count, logger

MAX_CONSECUTIVE_SKIPS = 10


def train(
    root: str | Path,
    out: str | Path,
    recipe: TrainConfig,
    start: str | Path | None = None,
    annotations: str | Path | None = None,
    machine: RuntimeConfig | None = None,
) -> TrainingProgress:
    """Train a grounder or a detector, or resume the same run. Equivalent to `egoground train`.

        from egoground.training.recipe import RECIPES

        progress = train("rooms/", "runs/small", RECIPES["small"])

    Under `torchrun`, call it in every process with the same arguments. Only rank 0 writes to `out`.

    Args:
        root: Root directory of a dataset in EmbodiedScan's format. The train split is required;
            without a val split there is no validation and no best checkpoint.
        out: A new or empty run directory, or that of a run with the same `recipe`, data and
            `start`, which then resumes. Receives run.json, last.safetensors, best.safetensors,
            state.safetensors and tensorboard/. `egoground.load` opens the first two checkpoints.
        recipe: The network and its hyperparameters: an entry of `RECIPES`, optionally modified
            with `dataclasses.replace`.
        start: Initial weights: a checkpoint path, or a pretrained name such as "small" or
            "embodiedscan-detector". Each module whose tensor shapes match is loaded.
        annotations: Directory of the info and sentence files, if it is not `root`.
        machine: Device, micro-batch size and other settings that may change on resuming.

    Returns:
        The numbers of completed and skipped steps, and the metrics of each validation.

    Raises:
        InputError: The dataset or `start` is invalid, `out` is locked or contains another run, or
            the loss or gradient was non-finite in 10 consecutive steps.
    """
    runtime_config, run_directory = machine or RuntimeConfig(), RunDirectory(Path(out).expanduser())
    with open_accelerator(recipe, runtime_config) as accelerator, ExitStack() as exit_stack:
        device = accelerator.device
        init_checkpoint = find_checkpoint(start) if start else None
        annotations_directory = None if annotations is None else Path(annotations)
        train_split, val_split = open_splits(Path(root), recipe, annotations_directory)
        recipe = set_detector_classes(recipe, train_split)
        sampler = BatchSampler(train_split, recipe)

        network = _build_network(recipe, runtime_config, device)
        if init_checkpoint and not run_directory.state_path.is_file():
            load_compatible_modules(network, init_checkpoint, recipe.detector_neck)
        if accelerator.is_main_process:
            fingerprints = _fingerprint_inputs(train_split, val_split, init_checkpoint)
            exit_stack.enter_context(run_directory.acquire_run(recipe, fingerprints))
        accelerator.wait_for_everyone()

        worker_count, feature_cache = get_worker_count(runtime_config, device), None
        if network.uses_detections:
            cache_directory = Path(runtime_config.features or train_split.root / "features")
            feature_cache = FeatureCache(train_split, recipe.network, cache_directory.expanduser())
            feature_cache.compute_missing(device, worker_count)

        micro_batch_size = runtime_config.scenes_at_once
        micro_batch_size = micro_batch_size or network.get_default_micro_batch_size(device)
        trainer = Trainer(network, recipe, accelerator, micro_batch_size)
        is_resuming = run_directory.state_path.is_file()
        progress = run_directory.load_state(trainer) if is_resuming else TrainingProgress()
        accelerator.wait_for_everyone()
        logger.info(_format_start_message(sampler, progress, accelerator))
        monitor = None
        if accelerator.is_main_process:
            if not is_resuming:  # a state file now exists before any checkpoint; see `acquire_run`
                run_directory.save_state(trainer, progress)
            monitor = TrainingMonitor(run_directory.log_directory, sampler, progress.step)
            exit_stack.enter_context(monitor.show_progress())
        train_dataset = TrainingDataset(train_split, recipe, feature_cache)
        loop = _TrainingLoop(
            sampler, train_dataset, val_split, trainer, run_directory, progress, monitor
        )
        loop.run_steps(worker_count, save_interval_s=60 * runtime_config.save_minutes)
    return progress


def _build_network(
    recipe: TrainConfig, runtime_config: RuntimeConfig, device: torch.device
) -> Network:
    torch.manual_seed(recipe.seed)
    network = new_network(recipe.network)
    if isinstance(network, GroundingNetwork):
        network.text_encoder.tokenize(["room"])  # a missing tokenizer fails before `out` is created
        network.decoder.gradient_checkpointing = (
            network.get_default_gradient_checkpointing(device)
            if runtime_config.recompute is None
            else runtime_config.recompute
        )
    return network


@dataclass
class _TrainingLoop:
    sampler: BatchSampler
    train_dataset: TrainingDataset
    val_split: Dataset | None
    trainer: Trainer
    run_directory: RunDirectory
    progress: TrainingProgress
    monitor: TrainingMonitor | None
    """None except on rank 0, the only rank that writes to `run_directory`."""

    def run_steps(self, worker_count: int, save_interval_s: float) -> None:
        """Train from `progress.step` to the last step."""
        sampler, progress, accelerator = self.sampler, self.progress, self.trainer.accelerator
        rank, world_size = accelerator.process_index, accelerator.num_processes
        local_specs = (
            spec
            for batch in sampler.iterate_batches(progress.step)
            for spec in shard_batch(batch, rank, world_size)
        )
        samples = self.train_dataset.prefetch_samples(local_specs, worker_count)
        last_save_time_s = time.monotonic()
        for batch in sampler.iterate_batches(progress.step):
            dropout_seeds = np.random.SeedSequence([sampler.recipe.seed, progress.step, rank])
            torch.manual_seed(int(dropout_seeds.generate_state(1)[0]))
            learning_rate = sampler.recipe.compute_learning_rate(progress.step, sampler.epoch_steps)
            sample_count = len(shard_batch(batch, rank, world_size))
            global_box_count = self._count_target_boxes(batch)
            result = self.trainer.train_step(samples, sample_count, global_box_count, learning_rate)
            progress.step += 1
            self._track_skipped_steps(result.non_finite_samples)
            if self.monitor:
                self.monitor.log_step(progress.step, learning_rate, result)
            is_epoch_end = progress.step % sampler.epoch_steps == 0
            if is_epoch_end:
                self._run_validation(epoch=progress.step // sampler.epoch_steps)
            if is_epoch_end or time.monotonic() - last_save_time_s >= save_interval_s:
                self._save_checkpoint()
                last_save_time_s = time.monotonic()
        accelerator.wait_for_everyone()

    def _pause_progress(self) -> AbstractContextManager[None]:
        return self.monitor.pause_progress() if self.monitor else nullcontext()

    def _count_target_boxes(self, batch: list[SampleSpec]) -> int:
        return sum(
            len(sentence.target_indices)
            for spec in batch
            for sentence in build_sentences(self.sampler.dataset, spec)
        )

    def _track_skipped_steps(self, non_finite_samples: list[str]) -> None:
        progress = self.progress
        progress.skipped_in_a_row = progress.skipped_in_a_row + 1 if non_finite_samples else 0
        if not non_finite_samples:
            return
        progress.skipped += 1
        sample_names = "; ".join(non_finite_samples)
        with self._pause_progress():
            logger.warning(
                f"Skipped step {progress.step}: non-finite loss or gradient for {sample_names}"
            )
        max_skip_count = min(MAX_CONSECUTIVE_SKIPS, max(2, self.sampler.total_steps))
        if progress.skipped_in_a_row >= max_skip_count:
            raise InputError(
                f"The run in {self.run_directory.path} stopped: {progress.skipped_in_a_row} "
                f"consecutive steps had a non-finite loss or gradient, the last for {sample_names}."
                " Check those samples, or start a new run with a lower --optimiser.rate or "
                "--precision float32."
            )

    def _run_validation(self, epoch: int) -> None:
        recipe, progress, trainer = self.sampler.recipe, self.progress, self.trainer
        if self.val_split is None or (epoch % recipe.validation.every and epoch < recipe.epochs):
            return
        feature_cache = self.train_dataset.feature_cache
        with self._pause_progress():
            metrics = validate_network(
                trainer.network, self.val_split, recipe, trainer.accelerator, feature_cache
            )
        metrics = {name: value for name, value in metrics.items() if _is_summary_metric(name)}
        metric_name = get_selection_metric(recipe)
        score = metrics[metric_name]
        progress.validations.append({"step": progress.step, "score": score, "figures": metrics})
        is_best = progress.best is progress.validations[-1]
        with self._pause_progress():
            logger.info(
                f"Epoch {epoch}: {metric_name} is {score:.2%}{', the best so far' * is_best}."
            )
        if self.monitor:
            self.monitor.log_validation(progress.step, metrics)
            if is_best:
                self.run_directory.save_network(trainer, self.run_directory.best_checkpoint_path)

    def _save_checkpoint(self) -> None:
        """Write the state file last, so that a run interrupted here rewrites the other files."""
        if self.monitor:
            self.run_directory.save_network(self.trainer, self.run_directory.last_checkpoint_path)
            self.run_directory.save_state(self.trainer, self.progress)


def _is_summary_metric(metric_name: str) -> bool:
    """Return False for a detector's per-class metrics, four for each of hundreds of classes."""
    return "_AP_" not in metric_name and "_rec_" not in metric_name


def _fingerprint_inputs(
    train_split: Dataset, val_split: Dataset | None, init_checkpoint: Path | None
) -> dict[str, str | None]:
    """Hash the inputs by content instead of by path, so that a run resumes after they move."""

    def fingerprint_split(split: Dataset) -> str:
        content = f"{split.compute_fingerprint()}{split.scan_rows}".encode()
        return f"{len(split.scan_rows)} scans, {hashlib.sha256(content).hexdigest()[:16]}"

    fingerprints = {
        "train": fingerprint_split(train_split),
        "val": fingerprint_split(val_split) if val_split else None,
        "start": None,
    }
    if init_checkpoint:
        with init_checkpoint.open("rb") as file:
            fingerprints["start"] = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return fingerprints


def _format_start_message(
    sampler: BatchSampler, progress: TrainingProgress, accelerator: Accelerator
) -> str:
    if progress.step >= sampler.total_steps:
        return "This run is already finished."
    action = f"Resuming after step {progress.step:,}" if progress.step else "Training"
    if sentences_path := sampler.dataset.sentences_path:
        data_description = f"{format_count(sampler.item_count, 'sentence')} of {sentences_path}"
    else:
        data_description = format_count(sampler.item_count, "scan")
    return (
        f"{action} on {data_description}: {format_count(sampler.recipe.epochs, 'epoch')} of "
        f"{format_count(sampler.epoch_steps, 'step')}, in {accelerator.num_processes} process(es) "
        f"on {accelerator.device.type}."
    )
