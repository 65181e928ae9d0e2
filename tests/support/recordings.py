"""Readers for the parity data: seeded weights, the input room, and recorded arrays."""

import json
import runpy

import numpy as np
import torch

from egoground.networks.inputs import Cameras, SceneInput

FEATURE_ATOL, BOX_ATOL, SCORE_ATOL = 5e-4, 1e-4, 5e-5


def write_checkpoint(parity_directory, model, path):
    """Write the seeded weights of `model` to `path` in the official checkpoint format."""
    build_state_dict = runpy.run_path(parity_directory / "seeded.py")["state_dict"]
    arrays = build_state_dict(parity_directory / f"manifest_{model}.json")
    weights = {name: torch.from_numpy(np.asarray(array)) for name, array in arrays.items()}
    torch.save({"state_dict": weights, "meta": {"seed": np.int64(1)}}, path)
    return path


def load_room_input(parity_directory):
    arrays = np.load(parity_directory / "room_input.npz")
    P = torch.from_numpy((arrays["intrinsic"] @ arrays["extrinsic"])[:, :3])
    color_size = torch.tensor(480 / arrays["scale_factor"]).float().expand(len(P), 2)
    images = torch.from_numpy(arrays["images_bgr"]).flip(1).permute(0, 2, 3, 1).contiguous()
    cameras = Cameras(P, color_size, P, torch.zeros(len(P), 1, 1))
    return SceneInput(torch.from_numpy(arrays["points"]), images, cameras)


def load_prompts(parity_directory):
    return json.loads((parity_directory / "room" / "scene.json").read_text())["prompts"]


class Recording:
    """The recorded arrays whose names start with `prefix`. Voxels are sorted by coordinate."""

    def __init__(self, arrays, prefix=""):
        self.arrays, self.prefix = arrays, prefix

    def __getitem__(self, name):
        return self.arrays[self.prefix + name]

    def __contains__(self, name):
        return self.prefix + name in self.arrays

    def with_prefix(self, name):
        return Recording(self.arrays, f"{self.prefix}{name}.")

    def assert_close(self, name, actual, atol=0.0):
        actual = actual.detach().numpy() if torch.is_tensor(actual) else np.asarray(actual)
        expected, key = self[name], self.prefix + name
        assert actual.shape == expected.shape, key
        np.testing.assert_allclose(actual, expected, rtol=0, atol=atol, err_msg=key)

    def assert_features_close(self, name, actual):
        """Compare the recorded subset of channels, and the mean over all channels."""
        stage = self.with_prefix(name)
        stage.assert_close("feats", actual[..., stage["channels"].astype(int)], FEATURE_ATOL)
        stage.assert_close("mean", actual.mean(dim=-1), FEATURE_ATOL)

    def assert_voxels_equal(self, name, voxels):
        """Return the permutation that puts `voxels` in the recording's order."""
        order = argsort_voxels(voxels)
        self.assert_close(f"{name}.coords", voxels.coords[order, 1:])
        return order

    def assert_sparse_close(self, name, actual):
        order = self.assert_voxels_equal(name, actual.voxels)
        self.assert_features_close(name, actual.features[order])


def argsort_voxels(voxels):
    return torch.from_numpy(np.lexsort(voxels.coords.numpy().T[::-1]))
