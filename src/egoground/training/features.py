"""On-disk cache of the frozen 2D detector's outputs, with one file per scan.

A file contains every input of a `LiftedNetwork`, so a training step decodes no images.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor

from egoground.benchmark.dataset import Dataset
from egoground.benchmark.sources import list_image_files
from egoground.benchmark.view_sampling import sample_random_indices
from egoground.errors import InputError
from egoground.io.frame_sampling import decode_views, rotate_scan_upright, sample_uniform_indices
from egoground.networks.config import LiftedConfig, NetworkConfig
from egoground.networks.inputs import (
    Cameras,
    SceneInput,
    ViewDetections,
    build_cameras,
    resize_image,
    sample_points_from_cameras,
)
from egoground.networks.lifted.frozen_detector import detect_objects
from egoground.training.data_loader import prefetch_items
from egoground.utils.cache.keys import compute_digest
from egoground.utils.logging import format_count, logger, track_progress
from egoground.utils.safetensors_io import ChecksumError, load_tensors, save_tensors

FORMAT, VERSION = "egoground-features", 1
MAX_FRAME_COUNT = 100
"""Frames cached per scan. Further frames mostly repeat the same surfaces."""


@dataclass(frozen=True, eq=False)
class FeatureCache:
    dataset: Dataset
    config: NetworkConfig
    """The config of a `LiftedNetwork`."""
    directory: Path

    @property
    def _lifted_config(self) -> LiftedConfig:
        assert self.config.lifted is not None
        return self.config.lifted

    def get_path(self, scan_index: int) -> Path:
        """Return the cache file, keyed by the scan's cameras and file sizes and the detector."""
        config, info = self._lifted_config, self.dataset.scans[scan_index]
        file_sizes = [path.stat().st_size for path in list_image_files(self.dataset.root, info)]
        settings = VERSION, config.detector, config.detections, self.config.input.image_px
        key = compute_digest(
            settings, info.name, info.T_room_cams, info.K_color, info.K_depth, file_sizes
        )
        return self.directory / f"{key[:32]}.safetensors"

    def compute_missing(self, device: torch.device, worker_count: int) -> None:
        """Run the detector on the uncached scans. Concurrent processes divide the work."""
        scan_indices = [i for i in self.dataset.scan_rows if not self.get_path(i).is_file()]
        if not scan_indices:
            return
        logger.info(
            f"Detecting objects in {format_count(len(scan_indices), 'scan')}. The results are "
            f"cached in {self.directory}."
        )
        random.SystemRandom().shuffle(scan_indices)  # a different order in each process
        decoded_scans = prefetch_items(self._decode_scan, scan_indices, worker_count)
        decoded_scans = track_progress(decoded_scans, "Detecting", len(scan_indices))
        for scan_index, decoded_scan in zip(scan_indices, decoded_scans, strict=True):
            if decoded_scan and not self.get_path(scan_index).is_file():
                images, tensors = decoded_scan
                detections = detect_objects(images, self._lifted_config, device)
                self._write_features(scan_index, tensors | vars(detections))

    def load_scene(self, scan_index: int, view_count: int, rng: np.random.Generator) -> SceneInput:
        """Return the network input for up to `view_count` randomly sampled cached frames."""
        path = self.get_path(scan_index)
        try:
            scan_tensors, _ = load_tensors(path)
        except (OSError, SafetensorError, ChecksumError) as error:
            raise InputError(
                f"Cannot read {path} ({error}). Delete the file and rerun the command."
            ) from error
        frame_count = len(scan_tensors["images"])
        view_count = min(view_count, frame_count)
        frame_indices = torch.from_numpy(sample_random_indices(frame_count, view_count, rng))
        tensors = {name: tensor[frame_indices] for name, tensor in scan_tensors.items()}
        depth_m = tensors["depth_m"].float()
        cameras = Cameras(tensors["P_color"], tensors["color_size"], tensors["P_depth"], depth_m)
        points_room = sample_points_from_cameras(cameras, self.config.input.points, rng)
        detections = ViewDetections(tensors["xyxy"], tensors["embedding"])
        return SceneInput(points_room, tensors["images"], cameras, detections=detections)

    def _decode_scan(
        self, scan_index: int
    ) -> tuple[Sequence[np.ndarray], dict[str, Tensor]] | None:
        """Return the full-size images and the tensors to cache, or None if already cached."""
        if self.get_path(scan_index).is_file():
            return None
        scan = rotate_scan_upright(self.dataset.scan(scan_index))
        views = decode_views(scan, sample_uniform_indices(len(scan), MAX_FRAME_COUNT))
        cameras = build_cameras(views)
        resized_images = torch.stack([resize_image(view.rgb, self.config.input) for view in views])
        tensors = vars(cameras) | {"depth_m": cameras.depth_m.half(), "images": resized_images}
        return [view.rgb for view in views], tensors

    def _write_features(self, scan_index: int, tensors: dict[str, Tensor]) -> None:
        metadata = {"format": FORMAT, "version": str(VERSION)}
        # The file contains images. Inside the dataset, it is shared with whoever can read those.
        owner_only = not self.directory.resolve().is_relative_to(self.dataset.root.resolve())
        try:
            save_tensors(tensors, self.get_path(scan_index), metadata, owner_only)
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.directory} ({error}). Pass another directory as --features."
            ) from error
