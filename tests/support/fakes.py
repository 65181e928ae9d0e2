"""Tiny seeded detectors, and a rendered room whose two objects a fake detector finds by color."""

from functools import cache

import numpy as np
from PIL import Image

from egoground.geometry.rotations import euler_to_matrix
from egoground.geometry.transforms import make_transform
from egoground.networks.backbones.owlvit.detector import Detector, ImageDetections
from egoground.networks.backbones.owlvit.prompts import OBJECT_PROMPT_TEMPLATES, PromptEmbedder
from egoground.rgbd.scan import Frame, Scan
from egoground.synth import shapes
from egoground.synth.camera import Camera, look_at
from egoground.synth.render import Renderer
from egoground.synth.room import Light, Room, place, shell

T_WORLD_ROOM = make_transform(
    euler_to_matrix(np.array([0.5, -np.pi / 2, 0])), np.array([4e4, -3, 7])
)
"""The world frame has y up and a distant origin, so that confusing the frames fails a test."""
COLOR_CHANNEL_BY_LABEL = {"chair": 0, "cabinet": 2}
"""Each object is the only surface in which its RGB channel dominates."""


def save_tiny_detector(directory, family="owlvit", seed=0):
    import torch
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    letters = sorted(ByteLevel.alphabet())
    merges = [("c", "h"), ("a", "i"), ("ch", "ai"), ("chai", "r</w>")]
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), *map("".join, merges)]
    tokens += ["<|startoftext|>", "<|endoftext|>"]
    vocab = {token: index for index, token in enumerate(tokens)}
    transformers.CLIPTokenizer(vocab, merges, pad_token="!").save_pretrained(directory)

    encoder_config = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    encoder_config["num_attention_heads"] = 4
    config = transformers.AutoConfig.for_model(
        family,
        text_config=encoder_config | {"vocab_size": len(vocab), "max_position_embeddings": 32},
        vision_config=encoder_config | {"image_size": 64, "patch_size": 16},
        projection_dim=32,
    )
    torch.manual_seed(seed)
    model = transformers.AutoModelForZeroShotObjectDetection.from_config(config)
    with torch.no_grad():  # the default zero biases and unit norm weights would hide errors
        for name, parameter in model.named_parameters():
            is_norm_weight = "norm" in name and name.endswith("weight")
            parameter.normal_(float(is_norm_weight), 0.25 if parameter.ndim > 1 else 0.05)
    model.save_pretrained(directory)
    return directory


@cache
def render_test_room():
    """Return the views and the ground-truth boxes of the chair and cabinet, in the world frame."""
    items = [
        place("chair", shapes.build_cylinder(0.5, 0.8, (220, 15, 15)), (1.0, 1.4, 0)),
        place("cabinet", shapes.build_cylinder(0.7, 0.9, (15, 15, 220)), (2.3, 1.9, 0)),
    ]
    room = Room(items, shell((3.4, 3.2, 2.4)), [Light((1.7, 1.2, 2.2), (0.5, 0.5, 0), (1, 1, 1))])
    camera_positions = [(0.2, 0.2), (1.7, 0.1), (3.2, 0.2), (3.2, 3.0), (1.6, 3.1), (0.2, 3.0)]
    poses = [look_at((x, y, 1.6), (1.7, 1.6, 0.5)) for x, y in camera_positions]
    views = Renderer(room, Camera(color_size=(160, 120), depth_size=(160, 120))).views(poses)
    return [view.transform(T_WORLD_ROOM) for view in views], room.boxes.transform(T_WORLD_ROOM)


def make_scan_from_views(views):
    """Name the frames from 0, so that the names of successive scans collide."""
    frames = [
        Frame(
            str(index),
            lambda view=view: Image.fromarray(view.rgb),
            lambda view=view: view.depth_m,
            view.K_color,
            view.K_depth,
            view.T_world_cam,
        )
        for index, view in enumerate(views)
    ]
    return Scan("room", frames)


def install_color_detector(monkeypatch):
    """Replace the vision encoder with a color threshold. Return a list that records its inputs."""
    images, get_embedder = [], cache(PromptEmbedder)

    def detect_by_color(detector, rgb):
        images.append(rgb)
        embedder = get_embedder(detector, OBJECT_PROMPT_TEMPLATES)
        label_embeddings = embedder.embed_nouns(list(COLOR_CHANNEL_BY_LABEL))
        xyxy = np.tile([0, 0, 0.01, 0.01], (8, 1))
        embedding = np.tile(-20 * label_embeddings[0], (8, 1))
        for index, channel in enumerate(COLOR_CHANNEL_BY_LABEL.values()):
            pixel_y, pixel_x = np.nonzero(rgb[..., channel] > 2.0 * rgb[..., 1] + 10)
            if len(pixel_y) > 30:
                corners = [pixel_x.min(), pixel_y.min(), pixel_x.max() + 1, pixel_y.max() + 1]
                xyxy[index] = corners / np.tile(rgb.shape[1::-1], 2)
                embedding[index] = 100 * np.r_[label_embeddings[index, :-1], -0.99]
        return ImageDetections(xyxy, embedding)

    def detect_uncached(detector, batch, _query_embeddings):
        return (detect_by_color(detector, rgb) for rgb in batch)

    monkeypatch.setattr(Detector, "_detect_uncached", detect_uncached)
    return images
