import copy

import pytest
import torch
from torch import nn

from egoground.training.optimizer import build_optimizer, get_lr_multipliers, orthogonalize_matrices
from egoground.training.recipe import RECIPES, OptimizerConfig
from support.tiny_networks import make_tiny_network

MUON_CONFIG = OptimizerConfig(rate=1e-2, weight_decay=0.1, muon=True)


def make_linear_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 32), nn.Linear(32, 48), nn.Linear(48, 32), nn.Linear(32, 48))


def step_with_random_gradients(network, optimizers, seed):
    generator = torch.Generator().manual_seed(seed)
    for param in network.parameters():
        param.grad = torch.randn(param.shape, generator=generator)
    for optimizer in optimizers:
        optimizer.step()


@pytest.mark.parametrize("shape", [(24, 60), (60, 24)])
def test_orthogonalize_keeps_singular_vectors_and_normalizes_singular_values(shape):
    matrices = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    u, _, vh = torch.linalg.svd(matrices, full_matrices=False)
    sigma = u.mT @ orthogonalize_matrices(100 * matrices) @ vh.mT
    singular_values = sigma.diagonal(dim1=1, dim2=2)
    assert singular_values.min() > 0.6 and singular_values.max() < 1.25
    assert (sigma - singular_values.diag_embed()).abs().max() < 0.05


def test_muon_adamw_matches_pytorch_muon_and_adamw():
    networks = network, reference_network, _ = [make_linear_network() for _ in range(3)]
    muon_params = [layer.weight for layer in reference_network[1:]]
    adamw_params = [reference_network[0].weight, *(layer.bias for layer in reference_network)]
    optimizer = build_optimizer(network, MUON_CONFIG)
    reference_optimizers = [
        torch.optim.Muon(muon_params, 1e-2, 0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(adamw_params, 1e-2, (0.9, 0.99), weight_decay=0.1),
    ]
    for seed in range(3):
        step_with_random_gradients(network, [optimizer], seed)
        step_with_random_gradients(reference_network, reference_optimizers, seed)
    for param, expected, initial_param in zip(*map(nn.Module.parameters, networks), strict=True):
        # The tolerance allows for torch.optim.Muon's use of bfloat16.
        assert (param - expected).norm() < 0.05 * (expected - initial_param).norm()


def test_muon_adamw_resumes_exactly_from_state_dict():
    network = make_linear_network()
    optimizer = build_optimizer(network, MUON_CONFIG)
    step_with_random_gradients(network, [optimizer], 0)
    resumed_network = copy.deepcopy(network)
    resumed_optimizer = build_optimizer(resumed_network, MUON_CONFIG)
    resumed_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    step_with_random_gradients(network, [optimizer], 1)
    step_with_random_gradients(resumed_network, [resumed_optimizer], 1)
    torch.testing.assert_close(resumed_network.state_dict(), network.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("preset", RECIPES)
def test_each_lr_prefix_matches_parameters_of_the_presets_with_that_module(preset):
    """A prefix that matches nothing would silently leave its module at the base learning rate."""
    network = make_tiny_network(preset)
    expected_prefixes = {""}
    if not network.uses_detections:  # the encoder of 2D detections has only buffers
        expected_prefixes.add("trunk.image_encoder.")
    if not network.config.detector:
        expected_prefixes |= {"decoder.head.", "decoder.", "text_encoder."}
    if network.config.proxy:
        expected_prefixes.add("proxy.")
    prefixes = get_lr_multipliers(OptimizerConfig())
    param_names = dict(network.named_parameters())
    assert {next(filter(name.startswith, prefixes)) for name in param_names} == expected_prefixes


@pytest.mark.parametrize("preset", ["combined", "proxy-released", "small"])
def test_each_lr_multiplier_applies_to_exactly_its_module(preset):
    network = make_tiny_network(preset).requires_grad_()
    config = OptimizerConfig(decoder_gain=0.2, image_gain=0.3, text_gain=0.4, proxy_gain=0.5)
    params_by_multiplier = {
        group["lr_multiplier"]: set(group["params"])
        for group in build_optimizer(network, config).param_groups
    }
    head_params = set(network.decoder.head.parameters())
    assert head_params <= params_by_multiplier[1.0]
    assert params_by_multiplier[0.2] == set(network.decoder.parameters()) - head_params
    assert params_by_multiplier.get(0.3, set()) == set(network.trunk.image_encoder.parameters())
    assert params_by_multiplier[0.4] == set(network.text_encoder.parameters())
    if network.proxy:
        assert params_by_multiplier[0.5] == set(network.proxy.parameters())
