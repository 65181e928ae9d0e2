"""The optimizer step, with data parallelism and gradient accumulation."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor

from egoground.networks.checkpoints import get_checkpoint_state
from egoground.networks.network import Network
from egoground.training.criterion import Criterion
from egoground.training.dataset import TrainingSample
from egoground.training.optimizer import build_optimizer
from egoground.training.recipe import TrainConfig


@dataclass(frozen=True)
class StepResult:
    """The result of `Trainer.train_step`, identical on all ranks."""

    losses: dict[str, float]
    gradient_norm: float = math.nan
    non_finite_samples: list[str] = field(default_factory=list)
    """Names of the samples that caused the step to be skipped. Empty if it was applied."""


class Trainer:
    def __init__(
        self, network: Network, recipe: TrainConfig, accelerator: Accelerator, micro_batch_size: int
    ) -> None:
        self.network, self.recipe, self.accelerator = network, recipe, accelerator
        self.micro_batch_size = micro_batch_size
        self.criterion = accelerator.prepare(Criterion(network).train())
        self.optimizer = accelerator.prepare(build_optimizer(network, recipe.optimiser))

    def train_step(
        self,
        samples: Iterator[TrainingSample],
        sample_count: int,
        global_box_count: int,
        learning_rate: float,
    ) -> StepResult:
        """Run one optimizer step on the next `sample_count` local samples at `learning_rate`.

        `global_box_count`, the number of target boxes over all ranks, normalizes the loss.
        """
        saved_buffers = [buffer.clone() for buffer in self.network.buffers()]
        losses, sample_statuses = self.accumulate_gradients(samples, sample_count, global_box_count)
        gradient_norm = math.nan
        is_finite = math.isfinite(sum(losses.values()))
        if is_finite:
            params, max_grad_norm = self.network.parameters(), self.recipe.optimiser.clip
            gradient_norm = float(self.accelerator.clip_grad_norm_(params, max_grad_norm))
            # On fp16 overflow, the gradient scaler skips the update and lowers the loss scale.
            is_finite = math.isfinite(gradient_norm) or self.accelerator.scaler is not None
        non_finite_samples = []
        if is_finite:
            for group in self.optimizer.param_groups:
                group["lr"] = learning_rate * group["lr_multiplier"]
            self.optimizer.step()
        else:
            non_finite_samples = [name for name, is_valid in sample_statuses if not is_valid]
            non_finite_samples = non_finite_samples or [name for name, _ in sample_statuses]
            for buffer, saved_buffer in zip(self.network.buffers(), saved_buffers, strict=True):
                buffer.copy_(saved_buffer)  # revert the batch norm statistics
        self.optimizer.zero_grad()
        return StepResult(losses, gradient_norm, non_finite_samples)

    def accumulate_gradients(
        self, samples: Iterator[TrainingSample], sample_count: int, global_box_count: int
    ) -> tuple[dict[str, float], list[tuple[str, bool]]]:
        """Accumulate the global batch's gradient in the network, one micro-batch at a time.

        Return the losses summed over all ranks, and `(name, loss is finite)` for every sample.
        """
        accelerator, remaining_count = self.accelerator, sample_count
        micro_batch_results = []
        while remaining_count:
            micro_batch = list(islice(samples, min(remaining_count, self.micro_batch_size)))
            remaining_count -= len(micro_batch)
            with accelerator.no_sync(self.criterion) if remaining_count else nullcontext():
                loss_terms = self.criterion(micro_batch, self.recipe.batch, global_box_count)
                loss = sum(loss_terms.values())
                accelerator.backward(loss * accelerator.num_processes)  # DDP averages over ranks
            loss_values = torch.stack([*loss_terms.values()]).tolist()
            losses = dict(zip(loss_terms, loss_values, strict=True))
            micro_batch_results.append((losses, [sample.name for sample in micro_batch]))
        total_losses: Counter[str] = Counter()
        sample_statuses = []
        for losses, sample_names in gather_object(micro_batch_results):
            total_losses.update(losses)
            is_finite = math.isfinite(sum(losses.values()))
            sample_statuses += [(name, is_finite) for name in sample_names]
        return dict(total_losses), sample_statuses

    def get_state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return the network and optimizer tensors, and the JSON-serializable scaler state."""
        network_state = get_checkpoint_state(self.network)
        tensors = {f"network/{name}": tensor for name, tensor in network_state.items()}
        for index, param_state in self.optimizer.state_dict()["state"].items():
            tensors |= {f"optimiser/{index}/{key}": tensor for key, tensor in param_state.items()}
        scaler = self.accelerator.scaler
        return tensors, scaler.state_dict() if scaler else {}

    def load_state(self, tensors: dict[str, Tensor], scaler_state: dict[str, Any]) -> None:
        for name, tensor in get_checkpoint_state(self.network).items():
            tensor.copy_(tensors[f"network/{name}"])
        optimizer_state: dict[int, dict[str, Tensor]] = {}
        for name, tensor in tensors.items():
            if name.startswith("optimiser/"):
                _, index, key = name.split("/")
                optimizer_state.setdefault(int(index), {})[key] = tensor
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": optimizer_state})
        if self.accelerator.scaler and scaler_state:
            self.accelerator.scaler.load_state_dict(scaler_state)
