"""The per-rank script of test_distributed.py: `distributed_worker.py DATA_ROOT OUTPUT`."""

import sys
from dataclasses import replace
from pathlib import Path

import torch

from egoground.cli import main
from egoground.networks.network import new_network
from egoground.training.dataset import TrainingDataset, build_sentences
from egoground.training.recipe import RuntimeConfig
from egoground.training.runtime import open_accelerator
from egoground.training.sampler import BatchSampler, shard_batch
from egoground.training.splits import open_splits, set_detector_classes
from egoground.training.trainer import Trainer
from support.tiny_networks import perturb_weights
from support.tiny_training import make_tiny_recipe, write_preset

RECIPES = {
    "several scenes": make_tiny_recipe(batch=11, category_ratio=0.5),
    "one scene": make_tiny_recipe(batch=3, sentences_per_scene=20),
    "proxy": make_tiny_recipe("combined", batch=5),
    "detector": make_tiny_recipe("detector", batch=3),
}


def prepare_first_step(data_root, recipe, accelerator, micro_batch_size):
    """Return a trainer in eval mode, this rank's samples, and the global target box count."""
    dataset, _ = open_splits(data_root, recipe)
    recipe = set_detector_classes(recipe, dataset)
    torch.manual_seed(0)
    network = perturb_weights(new_network(recipe.network))
    trainer = Trainer(network, recipe, accelerator, micro_batch_size)
    network.eval()
    if not recipe.network.detector:  # gradient checkpointing must not change the gradient either
        network.decoder.gradient_checkpointing = accelerator.num_processes > 1
    batch = next(BatchSampler(dataset, recipe).iterate_batches())
    sentences = [sentence for spec in batch for sentence in build_sentences(dataset, spec)]
    box_count = sum(len(sentence.target_indices) for sentence in sentences)
    specs = shard_batch(batch, accelerator.process_index, accelerator.num_processes)
    return trainer, list(map(TrainingDataset(dataset, recipe).load_sample, specs)), box_count


def compute_gradients(data_root, recipe, micro_batch_size):
    with open_accelerator(recipe, RuntimeConfig("cpu")) as accelerator:
        trainer, samples, box_count = prepare_first_step(
            data_root, recipe, accelerator, micro_batch_size
        )
        losses, _ = trainer.accumulate_gradients(iter(samples), len(samples), box_count)
    named_params = trainer.network.named_parameters()
    return losses, {name: param.grad for name, param in named_params if param.grad is not None}


def run_step_with_nan_on_rank_1(data_root):
    """Return the reported non-finite samples, and whether the parameters are unchanged."""
    recipe = RECIPES["several scenes"]
    with open_accelerator(recipe, RuntimeConfig("cpu")) as accelerator:
        trainer, samples, box_count = prepare_first_step(data_root, recipe, accelerator, 1)
        if accelerator.process_index == 1:
            nan_boxes = samples[0].boxes * torch.nan
            samples[0] = replace(samples[0], scan_name="nan_scan", boxes=nan_boxes)
        initial_params = [param.clone() for param in trainer.network.parameters()]
        result = trainer.train_step(iter(samples), len(samples), box_count, learning_rate=0.1)
    is_unchanged = all(map(torch.equal, initial_params, trainer.network.parameters()))
    return result.non_finite_samples, is_unchanged


if __name__ == "__main__":
    data_root, output_directory = map(Path, sys.argv[1:])
    results = {
        name: compute_gradients(data_root, recipe, micro_batch_size=1)
        for name, recipe in RECIPES.items()
    }
    results["nan_step"] = run_step_with_nan_on_rank_1(data_root)
    rank = torch.distributed.get_rank()
    torch.save(results, output_directory / f"{rank}.pt")
    preset = write_preset(output_directory / f"{rank}.json", make_tiny_recipe())
    flags = ["--preset", preset, "--validation.scans", "2", "--device", "cpu"]
    sys.exit(main(["train", str(data_root), "--out", str(output_directory / "run"), *flags]))
