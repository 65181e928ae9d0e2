"""Ablation of the papers' modules, from one initial checkpoint and with equal step counts.

    python experiments/ablation.py DATA --out runs/ablation --jobs 2

Trains every variant on a dataset from `egoground synth`, evaluates it on the val split, and writes
table.md, scores.json and two plots. Rerun the command to resume. See docs/reproducing.md.
"""

import json
import os
import signal
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import torch
import tyro

from ablation_report import format_tables, plot_differences, plot_displacements, profile_checkpoint
from ablation_scores import summarize_group
from egoground.benchmark.dataset import open_dataset
from egoground.benchmark.evaluation import collect_results
from egoground.benchmark.grounding_metric import GroundingScores
from egoground.benchmark.result_fusion import merge_results
from egoground.benchmark.results import read_results, write_results
from egoground.ensemble.box_fusion import WeightedBoxFusion
from egoground.errors import InputError
from egoground.grounders.network import load_network_grounder
from egoground.networks.checkpoints import load_network, save_network
from egoground.networks.config import ProxyConfig, SpatioAwareConfig
from egoground.networks.network import new_network
from egoground.networks.presets import PRESETS
from egoground.training.features import FeatureCache
from egoground.training.initialization import find_checkpoint
from egoground.training.recipe import RECIPES, RuntimeConfig, ValidationConfig
from egoground.training.run import train
from egoground.training.validation import predict_from_features
from egoground.utils.file_io import write_atomically

SMALL = PRESETS["small"]
BASELINE = replace(
    SMALL,
    input=replace(SMALL.input, points=12_000),
    neck=replace(SMALL.neck, keep=600),
    decoder=replace(SMALL.decoder, queries=32),
    lifted=replace(SMALL.lifted, objects=96, training_queries=24, layout_attention=False),
)
EMPTY_SPATIO_AWARE = SpatioAwareConfig(enhancer_layers=0, spatial_attention="off", image_points=0)
PROXY = ProxyConfig(grid=8, cluster_points=32)
"""Scaled to the smaller point cloud, so that the clustered fraction matches the preset's."""


class Schedule(NamedTuple):
    step_count: int
    batch_size: int
    """Sentences per step, all from one room."""
    language_lr_multiplier: float = 1
    """Applies to the decoder and the text encoder. The base learning rate is 1e-3."""


class Variant(NamedTuple):
    seed_count: int
    config_overrides: dict
    """Fields that replace those of `BASELINE`."""
    proxy_lr_multiplier: float = 1


def make_spatio_aware_override(**fields):
    return {"spatio_aware": replace(EMPTY_SPATIO_AWARE, **fields)}


def make_proxy_override(**fields):
    return {"proxy": replace(PROXY, **fields)}


PRETRAIN_SCHEDULE = Schedule(300, 48)
# The proxy module runs the backbone once per sentence, so its group uses a smaller batch.
GROUP_SCHEDULES = {"SpatioAware": Schedule(250, 48), "ProxyTransformation": Schedule(400, 6, 0.2)}
# The first variant of each group is its control.
VARIANTS = {
    "SpatioAware": {
        "baseline": Variant(3, {}),
        "enhancer": Variant(1, make_spatio_aware_override(enhancer_layers=2)),
        "spatial attention": Variant(1, make_spatio_aware_override(spatial_attention="distance")),
        "2D cross-attention": Variant(1, make_spatio_aware_override(image_points=3)),
        "all three": Variant(3, {"spatio_aware": SpatioAwareConfig()}),
        "layout attention": Variant(1, {"lifted": replace(BASELINE.lifted, layout_attention=True)}),
    },
    "ProxyTransformation": {
        "baseline": Variant(3, {}),
        "proxy": Variant(3, make_proxy_override()),
        "proxy without offsets": Variant(1, make_proxy_override(offsets=False)),
        "proxy without the grid": Variant(1, make_proxy_override(grid_prior=False)),
        "proxy with self-attention": Variant(1, make_proxy_override(attention="self")),
        "proxy with cross-attention": Variant(1, make_proxy_override(attention="cross")),
        "proxy at a tenth of the rate": Variant(1, make_proxy_override(), proxy_lr_multiplier=0.1),
        "proxy-released": Variant(1, {"proxy": replace(PRESETS["proxy-released"].proxy, grid=8)}),
        "both papers": Variant(2, make_proxy_override() | {"spatio_aware": SpatioAwareConfig()}),
    },
}
ENSEMBLE_VARIANT = ("SpatioAware", "all three")


@dataclass(frozen=True)
class AblationStudy:
    data_root: tyro.conf.Positional[Path]
    """Root directory of a dataset with train and val splits."""
    out: Path
    """Output directory."""
    start: str = "small"
    """Initial weights of the baseline, which is then trained and initializes every variant."""
    longer: float = 1
    """Multiplier of every run's step count."""
    jobs: int = 1
    """Number of concurrent runs."""

    def run(self):
        if self.jobs < 1 or not self.longer > 0:
            raise InputError(f"--jobs ({self.jobs}) and --longer ({self.longer}) must be positive.")
        if not self.data_root.is_dir():
            raise InputError(f"{self.data_root} is not a directory. Run `egoground synth` first.")
        val_split = open_dataset(self.data_root, "val")
        print("Pretraining the baseline", flush=True)
        self.pretrain_baseline()
        run_keys = [
            (group, name, seed)
            for group, variants in VARIANTS.items()
            for name, variant in variants.items()
            for seed in range(variant.seed_count)
        ]
        os.environ["OMP_NUM_THREADS"] = str(max(1, os.cpu_count() // self.jobs))
        # With Python's SIGINT handler, a worker would continue with its next run after Ctrl-C.
        initializer = signal.signal, (signal.SIGINT, signal.SIG_DFL)
        result_paths = defaultdict(list)
        with ProcessPoolExecutor(self.jobs, get_context("spawn"), *initializer) as executor:
            for index, path in enumerate(executor.map(self.train_and_predict, run_keys)):
                result_paths[run_keys[index][:2]].append(path)
                print(f"{index + 1} of {len(run_keys)}: {path.parent.name}", flush=True)
        self.write_report(val_split, result_paths)

    def pretrain_baseline(self):
        torch.manual_seed(0)
        network, source_network = new_network(BASELINE), load_network(find_checkpoint(self.start))
        network.load_state_dict(source_network.state_dict(), strict=False)
        init_checkpoint = self.out / "first.safetensors"
        if not init_checkpoint.is_file():
            save_network(network, init_checkpoint)
        stored_state = load_network(init_checkpoint).state_dict()
        if not all(tensor.equal(stored_state[key]) for key, tensor in network.state_dict().items()):
            raise InputError(f"{self.out} used another --start. Pass a new directory as --out.")
        self.train_variant("start", Variant(1, {}), PRETRAIN_SCHEDULE, init_checkpoint, seed=1000)

    def train_variant(self, run_name, variant, schedule, init_checkpoint, seed):
        """Train in `out / run_name`, and return the path of the last checkpoint."""
        recipe = replace(
            RECIPES["small"],
            network=replace(BASELINE, **variant.config_overrides),
            epochs=1,
            epoch_steps=max(1, round(self.longer * schedule.step_count)),
            batch=schedule.batch_size,
            sentences_per_scene=schedule.batch_size,
            seed=seed,
            optimiser=replace(
                RECIPES["small"].optimiser,
                rate=1e-3,
                warmup_steps=10,
                decoder_gain=schedule.language_lr_multiplier,
                text_gain=schedule.language_lr_multiplier,
                proxy_gain=variant.proxy_lr_multiplier,
            ),
            validation=ValidationConfig(every=0),
        )
        run_directory, runtime_config = self.out / run_name, RuntimeConfig(workers=0)
        train(self.data_root, run_directory, recipe, init_checkpoint, machine=runtime_config)
        return run_directory / "last.safetensors"

    def train_and_predict(self, run_key):
        """Return the result file, named by the fingerprint of the val split, which may grow."""
        group, name, seed = run_key
        run_name = f"{group}-{name}-{seed}".lower().replace(" ", "-")
        init_checkpoint = self.out / "start" / "last.safetensors"
        checkpoint = self.train_variant(
            run_name, VARIANTS[group][name], GROUP_SCHEDULES[group], init_checkpoint, seed
        )
        val_split = open_dataset(self.data_root, "val")
        result_path = checkpoint.with_name(f"val-{val_split.compute_fingerprint()[:8]}.json")
        if not result_path.is_file():
            feature_cache = FeatureCache(val_split, BASELINE, self.data_root / "features")
            predictions = predict_from_features(load_network_grounder(checkpoint), feature_cache)
            write_results(result_path, collect_results(val_split, predictions))
        return result_path

    def write_report(self, val_split, result_paths):
        def score_group(results_by_variant):
            return summarize_group(
                {
                    name: [GroundingScores.from_results(val_split, results) for results in runs]
                    for name, runs in results_by_variant.items()
                }
            )

        def get_first_checkpoint(group, name):
            return result_paths[group, name][0].with_name("last.safetensors")

        summaries_by_group = {}
        for group, variants in VARIANTS.items():
            summaries_by_group[group] = score_group(
                {name: map(read_results, result_paths[group, name]) for name in variants}
            )
            for summary in summaries_by_group[group]:
                summary |= profile_checkpoint(get_first_checkpoint(group, summary["name"]))
        # Box fusion also removes one model's duplicates, so the control is each member fused alone.
        member_paths = result_paths[ENSEMBLE_VARIANT]
        member_results = [
            merge_results([path], WeightedBoxFusion.from_model_count(1)) for path in member_paths
        ]
        fusion = WeightedBoxFusion.from_model_count(len(member_paths))
        summaries_by_group["Ensemble"] = score_group(
            {"each merged alone": member_results, "ensemble": [merge_results(member_paths, fusion)]}
        )

        tables = format_tables(summaries_by_group)
        scores_json = json.dumps(summaries_by_group, indent=1)
        for filename, text in (("scores.json", scores_json), ("table.md", tables)):
            with write_atomically(self.out / filename) as temp_path:
                temp_path.write_text(text, encoding="utf-8")
        plot_differences(summaries_by_group, self.out / "ablation.png")
        proxy_checkpoint = get_first_checkpoint("ProxyTransformation", "proxy")
        plot_displacements(proxy_checkpoint, self.out / "reshaped.png")
        print(tables)


if __name__ == "__main__":
    try:
        tyro.cli(AblationStudy, description=__doc__).run()
    except InputError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Interrupted. Rerun the command to resume.")
