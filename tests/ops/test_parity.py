"""Parity with recorded outputs of MinkowskiEngine."""

import numpy as np
import pytest
import torch

from egoground.ops.layers import GenerativeConv, InstanceNorm, SparseConv, max_pool
from egoground.ops.voxels import SparseTensor, Voxels, get_kernel_offsets, voxelize
from support.recordings import Recording, argsort_voxels

pytestmark = pytest.mark.parity

TOLERANCE = 2e-5

LAYER_FACTORIES = {
    "conv_k3s1": lambda: SparseConv(5, 4),
    "conv_k3s2": lambda: SparseConv(5, 4, stride=2),
    "conv_k1s2": lambda: SparseConv(5, 4, 1, stride=2),
    "conv_k1s1": lambda: SparseConv(5, 4, 1),
    "maxpool_k2s2": lambda: max_pool,
    "instance_norm": lambda: InstanceNorm(5),
    "generative_k2s2": lambda: GenerativeConv(5, 4),
}
LAYER_CASES = [(stride, name) for stride in (1, 4) for name in LAYER_FACTORIES]
LAYER_CASES.remove((1, "generative_k2s2"))


@pytest.fixture(scope="module")
def recording(reference_data_directory):
    return Recording(dict(np.load(reference_data_directory / "parity" / "sparse_ops.npz")))


def load_sparse_tensor(recording, stride, prefix="input."):
    coords, features = (
        torch.tensor(recording[f"stride{stride}.{prefix}{key}"]) for key in ("coords", "feats")
    )
    return SparseTensor(Voxels(coords.long(), stride, 2), features.requires_grad_())


def assert_matches_recording(recording, actual):
    order = argsort_voxels(actual.voxels)
    recording.assert_close("coords", actual.voxels.coords[order])
    recording.assert_close("feats", actual.features[order], TOLERANCE)


@pytest.mark.parametrize(("stride", "name"), LAYER_CASES)
@pytest.mark.parametrize("im2col_max_macs", [0, torch.inf])
def test_layer_and_gradients_match_recording(recording, stride, name, im2col_max_macs, monkeypatch):
    monkeypatch.setattr("egoground.ops.convolution.IM2COL_MAX_MACS", im2col_max_macs)
    x, layer = load_sparse_tensor(recording, stride), LAYER_FACTORIES[name]()
    expected = recording.with_prefix(f"stride{stride}.{name}")
    params = dict(layer.named_parameters()) if isinstance(layer, torch.nn.Module) else {}
    for key, param in params.items():
        param.data = torch.tensor(expected[key]).view(param.shape)
    output = layer(x)
    if name == "conv_k1s1":
        params["bias"] = torch.tensor(expected["bias"], requires_grad=True)
        output = output.replace_features(output.features + params["bias"])
    assert_matches_recording(expected, output)
    output.features[argsort_voxels(output.voxels)].backward(torch.tensor(expected["grad_output"]))
    expected.assert_close("grad_input", x.features.grad, TOLERANCE)
    for key, param in params.items():
        expected.assert_close(f"grad_{key}", param.grad.view(expected[key].shape), TOLERANCE)


@pytest.mark.parametrize("stride", [1, 4])
def test_union_pruning_and_interpolation_match_recording(recording, stride):
    x, expected = load_sparse_tensor(recording, stride), recording.with_prefix(f"stride{stride}")
    union = x + load_sparse_tensor(recording, stride, "union.other_")
    assert_matches_recording(expected.with_prefix("union"), union)
    pruned_voxels = x.voxels.masked_select(torch.tensor(expected["prune.mask"]))
    assert_matches_recording(expected.with_prefix("prune"), x.gather_at(pruned_voxels))
    features = x.interpolate_features(torch.tensor(expected["interpolate.queries"]))
    expected.assert_close("interpolate.feats", features, TOLERANCE)


def test_voxelize_and_kernel_offsets_match_recording(recording):
    cloud = voxelize([torch.tensor(recording["voxelize.points"])], 0.01)
    assert_matches_recording(recording.with_prefix("voxelize"), cloud)
    for kernel_size in (2, 3):
        offsets = get_kernel_offsets(kernel_size, "cpu")[:, 1:]
        recording.assert_close(f"offsets.k{kernel_size}", offsets)
