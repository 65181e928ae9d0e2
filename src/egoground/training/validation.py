"""Validation during training, with the scans sharded over the ranks."""

from dataclasses import replace

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import broadcast, gather_object

from egoground.benchmark.dataset import Dataset
from egoground.benchmark.evaluation import (
    EvaluationProtocol,
    PredictionsByScan,
    collect_results,
    predict_dataset,
    score_results,
)
from egoground.grounders.network import NetworkGrounder, NetworkScene, wrap_network
from egoground.networks.grounding import EncodedScenes
from egoground.networks.network import Network
from egoground.training.features import FeatureCache
from egoground.training.recipe import TrainConfig


def validate_network(
    network: Network,
    dataset: Dataset,
    recipe: TrainConfig,
    accelerator: Accelerator,
    feature_cache: FeatureCache | None = None,
) -> dict[str, float]:
    """Return the metrics of `egoground eval` for `network` on `dataset`."""
    broadcast(list(network.buffers()))  # use the batch norm statistics that rank 0 saves
    grounder = wrap_network(network, str(accelerator.device))
    rank, world_size = accelerator.process_index, accelerator.num_processes
    shard = dataset.select_scans(dataset.scan_rows[rank::world_size])
    view_mode = recipe.validation.views
    if feature_cache and isinstance(grounder, NetworkGrounder) and view_mode == "own":
        local_predictions = predict_from_features(grounder, replace(feature_cache, dataset=shard))
    else:
        local_predictions = predict_dataset(shard, grounder, EvaluationProtocol(view_mode))
    network.train()
    predictions = dict(gather_object(list(local_predictions.items())))
    return score_results(dataset, collect_results(dataset, predictions)).compute_metrics()


def predict_from_features(
    grounder: NetworkGrounder, feature_cache: FeatureCache
) -> PredictionsByScan:
    """Predict on `feature_cache.dataset`, running the frozen detector only on uncached scans."""

    @torch.no_grad()
    def encode_scan(scan_index: int, rng: np.random.Generator) -> NetworkScene[EncodedScenes]:
        scene = feature_cache.load_scene(scan_index, feature_cache.config.input.views, rng)
        return NetworkScene(np.eye(4), [], grounder.network.encode([scene.to(grounder.device)]))

    feature_cache.compute_missing(grounder.device, worker_count=0)
    return predict_dataset(feature_cache.dataset, grounder, EvaluationProtocol("own"), encode_scan)


def get_selection_metric(recipe: TrainConfig) -> str:
    """Return the name of the validation metric that selects the best checkpoint."""
    if recipe.network.detector:
        return "mAP_0.25"
    return {"top10": "Overall@0.25", "top1": "Overall-top1@0.25"}[recipe.validation.best_by]
