import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from safetensors import safe_open

from egoground.benchmark.dataset import open_dataset
from egoground.benchmark.evaluation import EvaluationProtocol, evaluate
from egoground.grounders.network import load_network_grounder
from support import distributed_worker


class DistributedRun(NamedTuple):
    run_directory: Path
    results_by_rank: list[dict]
    stdout: str


@pytest.fixture(scope="module")
def distributed_run(data_root, tmp_path_factory):
    """The outputs of distributed_worker.py in two torchrun processes, connected over loopback."""
    output_directory = tmp_path_factory.mktemp("distributed")
    with socket.create_server(("127.0.0.1", 0)) as server_socket:
        port = server_socket.getsockname()[1]
    launcher_arguments = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    ).split()
    script_path = Path(distributed_worker.__file__)
    python_path = filter(None, [str(script_path.parents[1]), os.environ.get("PYTHONPATH")])
    environment = {
        "PYTHONPATH": os.pathsep.join(python_path),
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
    }
    stdout = subprocess.check_output(
        [sys.executable, *launcher_arguments, script_path, data_root, output_directory],
        env=os.environ | environment,
        text=True,
        timeout=400,
    )
    results_by_rank = [torch.load(output_directory / f"{rank}.pt") for rank in range(2)]
    return DistributedRun(output_directory / "run", results_by_rank, stdout)


@pytest.mark.parametrize("case", distributed_worker.RECIPES)
def test_accumulated_distributed_gradients_match_full_batch(case, data_root, distributed_run):
    expected_losses, expected_gradients = distributed_worker.compute_gradients(
        data_root, distributed_worker.RECIPES[case], micro_batch_size=100
    )
    assert len(expected_gradients) > 40
    max_norm = max(gradient.norm() for gradient in expected_gradients.values())
    for results in distributed_run.results_by_rank:
        losses, gradients = results[case]
        assert losses == pytest.approx(expected_losses, rel=1e-4)
        assert gradients.keys() == expected_gradients.keys()
        for name, expected_gradient in expected_gradients.items():
            tolerance = 1e-3 * expected_gradient.norm() + 1e-7 * max_norm
            assert (gradients[name] - expected_gradient).norm() <= tolerance, name


def test_nan_on_one_rank_skips_the_step_on_all_ranks(distributed_run):
    for results in distributed_run.results_by_rank:
        [sample_name], is_unchanged = results["nan_step"]
        assert sample_name.startswith("nan_scan (sentences ")
        assert is_unchanged


def test_distributed_validation_matches_single_process_evaluation(data_root, distributed_run):
    run_directory = distributed_run.run_directory
    assert distributed_run.stdout.count(str(run_directory / "best.safetensors")) == 1
    with safe_open(run_directory / "state.safetensors", "pt") as file:
        progress = json.loads(file.metadata()["numbers"])["progress"]
    grounder = load_network_grounder(run_directory / "last.safetensors", "cpu")
    val_split = open_dataset(data_root, "val", "mini")
    expected_metrics = evaluate(val_split, grounder, EvaluationProtocol("own"))
    assert (progress["step"], progress["validations"][-1]["figures"]) == (4, expected_metrics)
