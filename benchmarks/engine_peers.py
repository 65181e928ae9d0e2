"""Timings of other libraries for engine.py. This runs in their environment, without egoground."""

import json
import sys
import time
import timeit
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
from torch import nn

BALL_QUERY_CASES = {"ball query, 0.5 m, 64": (0.5, 64), "ball query, 3 m, 30": (3.0, 30)}
"""The (radius_m, k) of the presets `proxy` and `proxy-released`."""
FPS_CASES = {
    "farthest 691 of the centers": (True, 691),
    "farthest 1024 of the points": (False, 1024),
}
"""The (use_centers, sample_count) of each farthest point sampling case."""
RESNET34_STAGES = ((64, 3), (128, 4), (256, 6), (512, 3))


def measure_min_seconds(function):
    """Time `function`. With one thread, use CPU time, which is less sensitive to system load."""
    timer = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    function()
    times = []
    while len(times) < 3 or sum(times) < 0.5:
        times.append(timeit.timeit(function, timer=timer, number=1))
    return min(times)


def time_resnet(network, run_forward, include_backward=True):
    def run_training_step():
        network.zero_grad()
        sum(features.square().mean() for features in run_forward()).backward()

    network.eval()
    timings = {"forward": measure_min_seconds(torch.no_grad()(run_forward))}
    if include_backward:
        network.train()
        timings["forward and backward"] = measure_min_seconds(run_training_step)
    return timings


class ResidualBlock(nn.Module):
    def __init__(self, make_conv, make_shortcut, replace_features, c_in, c_out, stride):
        super().__init__()
        self.conv1, self.conv2 = make_conv(c_in, c_out, stride), make_conv(c_out, c_out, 1)
        self.shortcut = make_shortcut(c_in, c_out) if stride > 1 else None
        self.replace_features = replace_features
        self.norms = nn.ModuleList(nn.BatchNorm1d(c_out) for _ in range(3 if stride > 1 else 2))

    def forward(self, x):
        y = self.conv1(x)
        y = self.conv2(self.replace_features(y, self.norms[0](y.features).relu_()))
        residual = self.norms[2](self.shortcut(x).features) if self.shortcut else x.features
        return self.replace_features(y, (self.norms[1](y.features) + residual).relu_())


class ResNet(nn.Module):
    def __init__(self, make_conv, make_shortcut, replace_features, pool):
        """`make_conv(tensor_stride, c_in, c_out, stride)` gets its output's tensor stride first."""
        super().__init__()
        self.stem, self.pool = make_conv(2, 3, 64, 2), pool
        self.replace_features = replace_features
        self.norm = nn.BatchNorm1d(64, track_running_stats=False)  # instance norm, for one cloud
        self.stages, c_in = nn.ModuleList(), 64
        for level, (c_out, block_count) in enumerate(RESNET34_STAGES):
            layer_functions = (partial(make_conv, 8 << level), make_shortcut, replace_features)
            make_block = partial(ResidualBlock, *layer_functions)
            blocks = [make_block(c_in, c_out, 2)]
            blocks += [make_block(c_out, c_out, 1) for _ in range(block_count - 1)]
            self.stages.append(nn.Sequential(*blocks))
            c_in = c_out

    def forward(self, x):
        x = self.stem(x)
        x, levels = self.pool(self.replace_features(x, self.norm(x.features).relu_())), []
        for stage in self.stages:
            x = stage(x)
            levels.append(x.features)
        return levels


def time_minkowski(points, centers):
    import MinkowskiEngine as ME

    def make_conv(_tensor_stride, c_in, c_out, stride):
        return ME.MinkowskiConvolution(c_in, c_out, 3, stride, dimension=3)

    def make_shortcut(c_in, c_out):
        return ME.MinkowskiConvolution(c_in, c_out, 1, 2, dimension=3)

    def replace_features(x, features):
        key, manager = x.coordinate_map_key, x.coordinate_manager
        return ME.SparseTensor(features, coordinate_map_key=key, coordinate_manager=manager)

    def run_forward():
        return network(ME.SparseTensor(points, ME.utils.batched_coordinates([points / 0.01])))

    pool = ME.MinkowskiMaxPooling(2, 2, dimension=3)
    network = ResNet(make_conv, make_shortcut, replace_features, pool)
    return time_resnet(network, run_forward)


def time_spconv(points, centers):
    """Time the forward pass only, because spconv has no backward pass on the CPU.

    It does less work than the other libraries: voxelization is excluded, and strided convolutions
    have kernel size 2, because size 3 would dilate its voxel set.
    """
    import spconv.pytorch as sp

    def make_conv(tensor_stride, c_in, c_out, stride):
        if stride > 1:
            return sp.SparseConv3d(c_in, c_out, 2, 2, bias=False)
        return sp.SubMConv3d(c_in, c_out, 3, bias=False, indice_key=str(tensor_stride))

    def make_shortcut(c_in, c_out):
        return sp.SparseSequential(sp.SparseMaxPool3d(2, 2), nn.Linear(c_in, c_out, bias=False))

    coords, indices = np.unique((points / 0.01).floor().int().numpy(), axis=0, return_index=True)
    coords -= coords.min(axis=0) // 64 * 64
    shape = (coords.max(axis=0) // 64 * 64 + 64).tolist()
    cloud = (points[indices], nn.functional.pad(torch.from_numpy(coords), (1, 0)), shape, 1)
    pool = sp.SparseMaxPool3d(2, 2)
    network = ResNet(make_conv, make_shortcut, sp.SparseConvTensor.replace_feature, pool)
    return time_resnet(
        network, lambda: network(sp.SparseConvTensor(*cloud)), include_backward=False
    )


def time_pytorch3d(points, centers):
    from pytorch3d.ops import ball_query, sample_farthest_points

    points, centers, timings = points[None], centers[None], {}
    for name, (radius_m, k) in BALL_QUERY_CASES.items():
        run_query = partial(ball_query, centers, points, K=k, radius=radius_m, return_nn=False)
        timings[name] = measure_min_seconds(run_query)
    for name, (use_centers, sample_count) in FPS_CASES.items():
        cloud = centers if use_centers else points
        timings[name] = measure_min_seconds(partial(sample_farthest_points, cloud, K=sample_count))
    return timings


if __name__ == "__main__":
    inputs = [torch.from_numpy(array) for array in np.load(sys.argv[1]).values()]
    torch.set_num_threads(int(sys.argv[2]))
    peers = {"MinkowskiEngine": time_minkowski, "spconv": time_spconv, "pytorch3d": time_pytorch3d}
    print(json.dumps({name: run(*inputs) for name, run in peers.items() if find_spec(name)}))
