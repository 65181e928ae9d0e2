"""The timed parts of gpu.py. Each `time_<part>` yields lines of median times in milliseconds."""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

import egoground
from egoground.align import align_views
from egoground.networks.backbones.sparse_resnet import SparseResNet
from egoground.networks.backbones.text import Tokens
from egoground.networks.config import InputConfig, SparseConfig
from egoground.networks.inputs import scene_input
from egoground.networks.network import build_model
from egoground.networks.official_checkpoints import EMBEDDED_ROBERTA_CONFIG
from egoground.networks.presets import PRESETS
from egoground.ops import points as ops
from egoground.ops.convolution import sparse_conv3d
from egoground.ops.triton import implicit_gemm
from egoground.ops.triton.implicit_gemm import TileConfig
from egoground.ops.voxels import KernelMap, voxelize
from egoground.utils import devices

GPU = torch.device("cuda")
Workload = Callable[[], object]
devices.TRITON_ENABLED = True
torch.set_num_threads(min(8, os.cpu_count() or 1))


@dataclass(frozen=True)
class Timer:
    repeat_count: int

    def measure_wall_ms(self, workload: Workload) -> float:
        """Time `workload` until the GPU is idle, including the host overhead."""
        times_ms = []
        for _ in range(1 + self.repeat_count):
            torch.cuda.synchronize()
            start_time = time.perf_counter()
            workload()
            torch.cuda.synchronize()
            times_ms.append(1000 * (time.perf_counter() - start_time))
        return statistics.median(times_ms[1:] or times_ms)

    def measure_device_ms(self, workload: Workload) -> float:
        """Time `workload` on the GPU only: its launches are queued behind a sleep kernel."""
        workload()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(2 + self.repeat_count)]
        torch.cuda._sleep(3_000_000)
        for event in events:
            workload()
            event.record()
        torch.cuda.synchronize()
        return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))

    def compare_with_reference(self, workload: Workload) -> str:
        triton_ms = self.measure_wall_ms(workload)
        with patch.object(devices, "FORCE_REFERENCE_OPS", True):
            reference_ms = self.measure_wall_ms(workload)
        return f"{triton_ms:.2f} vs {reference_ms:.2f} ({reference_ms / triton_ms:.1f}x)"

    def profile_workload(self, workload: Workload, top_k: int = 6) -> Iterator[str]:
        if not self.repeat_count:
            return
        with torch.profiler.profile() as profiler:
            workload()
            torch.cuda.synchronize()
        events = profiler.key_averages()
        kernel_events = [event for event in events if event.device_type.name == "CUDA"]
        sync_count = sum(event.count for event in events if event.key == "cudaStreamSynchronize")
        busy_ms = sum(event.self_device_time_total for event in kernel_events) / 1000
        launch_count = sum(event.count for event in kernel_events)
        yield f"  {launch_count} launches, {sync_count} synchronizations, GPU busy {busy_ms:.1f}"
        for processor, processor_events in (("device", kernel_events), ("cpu", events)):
            records = [
                (getattr(event, f"self_{processor}_time_total") / 1000, event.count, event.key)
                for event in processor_events
            ]
            yield f"  {processor}: " + "; ".join(
                f"{key.replace('void at::native::', '')[:32]} x{call_count} {time_ms:.1f}"
                for time_ms, call_count, key in sorted(records, reverse=True)[:top_k]
            )


@cache
def load_room_views():
    """Return the demo room's views in the room frame, repeated to a count of 50."""
    scan = egoground.open_scan(Path(egoground.__file__).with_name("demo_room"))
    views = [frame.decode() for frame in scan.frames]
    T_room_world = align_views(views)
    return [views[i % len(views)].transform(T_room_world) for i in range(50)]


@cache
def load_point_cloud() -> torch.Tensor:
    scene = scene_input(load_room_views(), InputConfig(image_px=32), np.random.default_rng(0))
    return scene.points_room.to(GPU)


def make_cloud_batch(batch_size: int) -> list[torch.Tensor]:
    """Return one cloud of 100,000 points if `batch_size` is 1, else clouds of 20,000 points."""
    points = load_point_cloud()
    if batch_size == 1:
        return [points]
    return [points[i * 2000 :][:20_000] + i / 7 for i in range(batch_size)]


CONV_SHAPES = [
    (1, 1, 3, 64), (1, 8, 64, 64), (1, 16, 128, 128), (1, 32, 256, 256), (1, 64, 512, 512),
    (1, 8, 128, 256), (16, 1, 3, 32), (16, 8, 32, 32), (16, 16, 96, 96), (16, 8, 128, 128),
]  # fmt: skip
"""(batch size, tensor stride, c_in, c_out). Tensor stride 1 is the stem, which downsamples by 2."""


def iter_conv_inputs(
    dtype: torch.dtype,
) -> Iterator[tuple[str, torch.Tensor, torch.Tensor, KernelMap]]:
    torch.manual_seed(0)
    for batch_size, stride, c_in, c_out in CONV_SHAPES:
        voxels = voxelize(make_cloud_batch(batch_size), 0.01).voxels
        while voxels.stride < stride:
            voxels = voxels.downsampled[0]
        output_voxels = voxels if stride > 1 else voxels.downsampled[0]
        features = torch.randn(len(voxels), c_in, dtype=dtype, device=GPU)
        kernel = torch.randn(27, c_in, c_out, dtype=dtype, device=GPU)
        name = f"{len(output_voxels)} voxels {c_in}>{c_out}"
        yield name, features, kernel, voxels.get_kernel_map(output_voxels, 3)


def time_convolution(timer: Timer) -> Iterator[str]:
    def run_forward_backward(features, kernel, kernel_map):
        output = sparse_conv3d(features, kernel, kernel_map)
        torch.autograd.grad(output, [features, kernel], output.detach())

    yield "Triton vs reference, with a cached kernel map: forward | forward and backward"
    for dtype in (torch.float32, torch.bfloat16):
        for name, features, kernel, kernel_map in iter_conv_inputs(dtype):
            inputs = (features, kernel, kernel_map)
            forward_times = timer.compare_with_reference(partial(sparse_conv3d, *inputs))
            inputs = (features.requires_grad_(), kernel.requires_grad_(), kernel_map)
            training_times = timer.compare_with_reference(partial(run_forward_backward, *inputs))
            yield f"{str(dtype)[6:]} {name}: {forward_times} | {training_times}"


def time_searches(timer: Timer) -> Iterator[str]:
    torch.manual_seed(0)
    for point_count, center_count in ((100_000, 1728), (20_000, 216)):
        points = load_point_cloud()[:point_count]
        centers = points[:center_count] + 0.2 * torch.randn(center_count, 3, device=GPU)
        workloads = {
            "ball query": partial(ops.ball_query, points, centers, 0.5, 64),
            "kNN": partial(ops.knn_query, points, centers, 64),
            "FPS": partial(ops.sample_farthest_points, centers, int(0.4 * center_count)),
        }
        yield f"{center_count} centers, {point_count} points: " + ", ".join(
            f"{name} {timer.compare_with_reference(workload)}"
            for name, workload in workloads.items()
        )
    for n, m, center_std_m in ((1536, 1, 2.0), (1536, 64, 2.0), (512, 512, 0.2)):
        components = [
            center_std_m * torch.randn(n, 3),
            0.5 + torch.rand(n, 3),
            6 * torch.rand(n, 3),
        ]
        boxes = torch.cat(components, dim=1).to(GPU)
        times = timer.compare_with_reference(partial(egoground.box_iou, boxes, boxes[:m]))
        yield f"IoU of {n} x {m} boxes, center std {center_std_m} m, vs the CPU fallback: {times}"


def time_resnet(timer: Timer) -> Iterator[str]:
    """Time the sparse ResNet, including voxelization and kernel maps."""

    def run_forward(network, clouds):
        with torch.no_grad():
            network(voxelize(clouds, 0.01))

    def run_training_step(network, clouds):
        with torch.autocast(GPU.type, torch.bfloat16):
            levels = network(voxelize(clouds, 0.01))
        network.zero_grad()
        sum(level.features.float().square().mean() for level in levels).backward()

    torch.manual_seed(0)
    resnet10 = SparseConfig(widths=(32, 64, 96, 128), blocks=(1, 1, 1, 1))
    for name, config, batch_size in (("ResNet-34", SparseConfig(), 1), ("ResNet-10", resnet10, 16)):
        network, clouds = SparseResNet(config).to(GPU), make_cloud_batch(batch_size)
        times = timer.compare_with_reference(partial(run_forward, network.eval(), clouds))
        yield f"{name}, {batch_size} x {len(clouds[0])} points: float32 forward {times}"
        training_step = partial(run_training_step, network.train(), clouds)
        yield f"  bfloat16 forward and backward {timer.compare_with_reference(training_step)}"
    yield from timer.profile_workload(training_step, top_k=10)


@cache
def build_baseline():
    torch.manual_seed(0)
    return build_model(replace(PRESETS["baseline"], text=EMBEDDED_ROBERTA_CONFIG)).to(GPU).eval()


@torch.no_grad()
def time_scene(timer: Timer) -> Iterator[str]:
    network, views = build_baseline(), load_room_views()

    def prepare_input():
        return scene_input(views, network.config.input, np.random.default_rng(0))

    def ground_sentences(batch_size):
        ids = torch.randint(3, 50_000, (batch_size, 16))
        tokens = Tokens(ids, ids > 0, torch.zeros(batch_size, 16, 2))
        prediction = network.ground(encoded_scenes, tokens, [batch_size])
        return prediction.scores.cpu(), prediction.boxes[-1].cpu()

    host_input = prepare_input()
    gpu_input = host_input.to(GPU)
    encode_scene = partial(network.encode, [gpu_input])
    yield f"Baseline, {len(views)} views, {len(host_input.points_room)} points, float32"
    total_ms = timer.measure_wall_ms(lambda: network.encode([prepare_input().to(GPU)]))
    yield f"Decoded frames to encoded scene {total_ms:.1f}"
    yield f"  sampling and resizing on the CPU {timer.measure_wall_ms(prepare_input):.1f}"
    yield f"  upload {timer.measure_wall_ms(partial(host_input.to, GPU)):.1f}"
    yield f"  network, Triton vs reference {timer.compare_with_reference(encode_scene)}"
    image_ms = timer.measure_wall_ms(partial(network.trunk.encode_views, gpu_input))
    yield f"  of which the image encoder {image_ms:.1f}"
    yield from timer.profile_workload(encode_scene)
    encoded_scenes = encode_scene()
    for batch_size in (1, 16, 64):
        batch_ms = timer.measure_wall_ms(partial(ground_sentences, batch_size))
        throughput = 1000 * batch_size / batch_ms
        yield f"16-token queries after encoding, batch size {batch_size}: {throughput:.0f}/s"
    yield f"Peak GPU memory {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB"


def time_tiles(timer: Timer) -> Iterator[str]:
    """Time the default tile shape, then the alternatives, in microseconds of GPU time."""
    bf16, f32 = torch.bfloat16, torch.float32
    trials = [
        ("select_output_tile", bf16, [(64, 32, 32), (64, 64, 64, 4, 5), (128, 32, 64, 4, 5),
                                      (128, 64, 128, 8, 5), (64, 64, 128), (128, 16, 32)]),
        ("select_output_tile", f32, [(64, 32, 64, 4, 5), (128, 32, 64, 8), (64, 16, 64),
                                     (64, 32, 128)]),
        ("select_gradient_tile", bf16, [(64, 64, 64, 4, 5), (128, 64, 64), (128, 32, 32),
                                        (128, 16, 32), (64, 128, 128, 8, 5)]),
        ("select_gradient_tile", f32, [(32, 64, 64, 4, 5), (64, 32, 32)]),
    ]  # fmt: skip
    for selector_name, dtype, shapes in trials:
        yield f"{selector_name} {dtype}: default, {shapes}"
        selectors = [getattr(implicit_gemm, selector_name)]
        selectors += [lambda *_, shape=shape: TileConfig(*shape) for shape in shapes]
        for name, features, kernel, kernel_map in iter_conv_inputs(dtype):
            indices = kernel_map.input_indices
            workload = partial(implicit_gemm.compute_output, features, kernel, indices)
            if selector_name == "select_gradient_tile":
                inputs = (features, workload(), indices)
                workload = partial(implicit_gemm.compute_kernel_gradient, *inputs)
            times_us = []
            for selector in selectors:
                with patch.object(implicit_gemm, selector_name, selector):
                    times_us.append(f"{1000 * timer.measure_device_ms(workload):.0f}")
            yield f"  {name}: {' '.join(times_us)}"
