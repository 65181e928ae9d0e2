"""Each preset on a GPU, compared with the same weights on the CPU."""

import copy

import pytest
import torch

from egoground.networks.presets import PRESETS
from egoground.utils import devices
from support.tiny_networks import make_room_scene, make_synthetic_tokens, make_tiny_network

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]
OFFLINE_PRESETS = [name for name, config in PRESETS.items() if not config.lifted]


def compute_outputs_and_gradient(network, device):
    """Return sorted outputs, since rounding may swap queries of equal score, and the gradient."""
    network = copy.deepcopy(network).to(device)
    scenes = [make_room_scene(network.config, seed).to(device) for seed in range(2)]
    if network.config.detector:
        outputs = [
            output
            for predictions in network(scenes)
            for output in (predictions.face_distances_m, predictions.compute_scores())
        ]
    else:
        prediction = network(scenes, make_synthetic_tokens([3, 5, 4]), [2, 1])
        outputs = [prediction.boxes, prediction.scores]
    sum(output.float().square().mean() for output in outputs).backward()
    gradients = [param.grad.flatten() for param in network.parameters() if param.grad is not None]
    sorted_outputs = [output.detach().flatten().sort().values for output in outputs]
    return [tensor.cpu() for tensor in (*sorted_outputs, torch.cat(gradients))]


@pytest.mark.parametrize("use_triton", [False, True])
@pytest.mark.parametrize("preset", OFFLINE_PRESETS)
def test_preset_on_gpu_matches_cpu(preset, use_triton, monkeypatch):
    monkeypatch.setattr(devices, "TRITON_ENABLED", use_triton)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    network = make_tiny_network(preset)
    for is_training in (False, True):
        gpu_results = compute_outputs_and_gradient(network.train(is_training), "cuda")
        cpu_results = compute_outputs_and_gradient(network, "cpu")
        *output_errors, gradient_error = (
            float((actual - expected).norm() / expected.norm())
            for actual, expected in zip(gpu_results, cpu_results, strict=True)
        )
        assert all(error < 1e-3 for error in output_errors), (is_training, output_errors)
        assert gradient_error < 2e-2, is_training
    with torch.autocast("cuda", torch.bfloat16):
        results = compute_outputs_and_gradient(network, "cuda")
    assert all(tensor.isfinite().all() for tensor in results)
