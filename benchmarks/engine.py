"""Time the sparse ResNet-34 and the point searches on the CPU, and compare with other libraries.

    python benchmarks/engine.py [--capture CAPTURE] [--peer-python PYTHON]

PYTHON is the interpreter of an environment with any of MinkowskiEngine, spconv and PyTorch3D. Each
time is the minimum of at least three runs. ResNet times include voxelization and kernel maps.
"""

import json
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
import tyro

import egoground
from egoground.align import align_views
from egoground.networks.backbones.sparse_resnet import SparseResNet
from egoground.networks.config import InputConfig, SparseConfig
from egoground.networks.inputs import scene_input
from egoground.ops.layers import SparseConv
from egoground.ops.points import ball_query, sample_farthest_points
from egoground.ops.voxels import voxelize
from engine_peers import BALL_QUERY_CASES, FPS_CASES, measure_min_seconds, time_resnet

DEMO_ROOM = Path(egoground.__file__).with_name("demo_room")


def load_point_cloud(capture: Path) -> torch.Tensor:
    scan = egoground.open_scan(capture)
    frame_indices = np.linspace(0, len(scan) - 1, min(50, len(scan))).round().astype(int)
    views = [scan.frames[index].decode() for index in frame_indices]
    T_room_world = align_views(views)
    views = [view.transform(T_room_world) for view in views]
    return scene_input(views, InputConfig(image_px=32), np.random.default_rng(0)).points_room


def count_convolution_flops(network: SparseResNet, points: torch.Tensor) -> int:
    """Count the FLOPs of one forward pass of `network`, for occupied neighbors only."""
    layer_flops = []

    def record_flops(conv, inputs, output):
        kernel_map = inputs[0].voxels.get_kernel_map(output.voxels, conv.kernel_size)
        layer_flops.append(2 * int((kernel_map.input_indices >= 0).sum()) * conv.kernel[0].numel())

    convs = [module for module in network.modules() if isinstance(module, SparseConv)]
    hooks = [conv.register_forward_hook(record_flops) for conv in convs]
    network(voxelize([points], 0.01))
    for hook in hooks:
        hook.remove()
    return sum(layer_flops)


def main(capture: Path = DEMO_ROOM, peer_python: Path | None = None) -> None:
    torch.manual_seed(0)
    points, network = load_point_cloud(capture), SparseResNet(SparseConfig())
    grid_axes = [torch.linspace(axis.min(), axis.max(), 12) for axis in points.T]
    centers = torch.cartesian_prod(*grid_axes)
    timings = time_resnet(network, lambda: [x.features for x in network(voxelize([points], 0.01))])
    matrix = torch.randn(2048, 2048)
    matmul_seconds = measure_min_seconds(partial(torch.mm, matrix, matrix, out=matrix.clone()))
    flops_per_s = count_convolution_flops(network, points) / timings["forward"]
    efficiency = flops_per_s / (2 * 2048**3 / matmul_seconds)
    print(f"{len(points)} points, {torch.get_num_threads()} threads")
    print(f"Forward at {flops_per_s / 1e9:.0f} GFLOP/s: {efficiency:.0%} of a dense matmul's rate")
    for name, (radius_m, k) in BALL_QUERY_CASES.items():
        timings[name] = measure_min_seconds(partial(ball_query, points, centers, radius_m, k))
    for name, (use_centers, sample_count) in FPS_CASES.items():
        cloud = centers if use_centers else points
        timings[name] = measure_min_seconds(partial(sample_farthest_points, cloud, sample_count))
    peer_timings = {}
    if peer_python:
        with tempfile.TemporaryDirectory() as directory:
            input_path = Path(directory, "in.npz")
            np.savez(input_path, points=points.numpy(), centers=centers.numpy())
            script = Path(__file__).with_name("engine_peers.py")
            command = [peer_python, script, input_path, str(torch.get_num_threads())]
            peer_timings = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
    for name, seconds in timings.items():
        comparisons = [
            f"; {peer} {1000 * times[name]:.2f} ms, {times[name] / seconds:.1f} times"
            for peer, times in peer_timings.items()
            if name in times
        ]
        print(f"{name}: {1000 * seconds:.2f} ms{''.join(comparisons)}")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
