"""Scaled-down presets that train in seconds, and a small rendered room as their input."""

from dataclasses import replace
from functools import cache

import numpy as np
import torch

from egoground.networks.backbones.text import Tokens, Words
from egoground.networks.config import DecoderConfig, InputConfig, TextConfig, TextTransformerConfig
from egoground.networks.inputs import scene_input
from egoground.networks.network import new_network
from egoground.networks.presets import PRESETS
from egoground.synth import shapes
from egoground.synth.camera import Camera, look_at
from egoground.synth.render import Renderer
from egoground.synth.room import Light, Room, place, shell

CLASS_NAMES = ("table", "chair", "bin")


def make_tiny_config(preset, **overrides):
    config = PRESETS[preset]
    uses_clip = "clip" in config.text.name
    text_shape = TextTransformerConfig(
        "clip" if uses_clip else "roberta", 50265, positions=20, width=16, layers=1, heads=2
    )
    tokenizer_name = "google/owlvit-base-patch32" if uses_clip else config.text.name
    stage_sizes = {"widths": (16, 16, 16, 16), "blocks": (1, 1, 1, 1)}
    # Without a selection loss, every scene token must be a query.
    keep_count, query_count = (100, 24) if config.loss.selection else (40, 200)
    tiny_config = replace(
        config,
        width=32,
        heads=2,
        input=InputConfig(views=4, points=1500, image_px=32),
        image=replace(config.image, pretrained=None, stem=8, **stage_sizes),
        sparse=replace(config.sparse, voxel_m=0.03, **stage_sizes),
        neck=config.neck if config.detector else replace(config.neck, keep=keep_count),
        text=TextConfig(tokenizer_name, shape=text_shape),
        decoder=DecoderConfig(queries=query_count, layers=2, feed_forward=64),
        proxy=config.proxy
        and replace(config.proxy, grid=4, cluster_points=12, blocks=2, dropout=0.0, drop_path=0.0),
        # The one-way distance is zero for a box that collapses onto one face of the target, and
        # training on one room often converges to that. The parity tests cover this setting.
        loss=replace(config.loss, corners="both ways"),
        detector=config.detector and replace(config.detector, classes=3, names=CLASS_NAMES),
    )
    if config.lifted:
        lifted = replace(config.lifted, detections=8, objects=32, text_layers=1)
        decoder = replace(tiny_config.decoder, queries=12)
        tiny_config = replace(tiny_config, lifted=lifted, decoder=decoder)
    return replace(tiny_config, **overrides)


def make_tiny_network(preset, seed=0, **overrides):
    torch.manual_seed(seed)
    return new_network(make_tiny_config(preset, **overrides))


@cache
def render_test_room():
    """Return four views of the room, and the 9-DoF boxes of `CLASS_NAMES`."""
    items = [
        place("table", shapes.table((0.7, 0.6, 0.6)), (1.9, 1.9, 0), yaw_deg=20),
        place("chair", shapes.chair(), (0.8, 1.6, 0), yaw_deg=10),
        place("bin", shapes.build_cylinder(0.5, 0.6, (200, 30, 30)), (2.2, 0.8, 0)),
    ]
    room = Room(items, shell((3, 3, 2.4)), [Light((1.5, 1.5, 2.2), (0.5, 0.5, 0), (1, 1, 1))])
    poses = [look_at((x, y, 1.7), (1.5, 1.5, 0.4)) for x in (0.2, 2.8) for y in (0.2, 2.8)]
    views = list(Renderer(room, Camera(color_size=(96, 72), depth_size=(80, 60))).views(poses))
    return views, torch.from_numpy(room.boxes.to_9dof()).float()


def make_room_scene(config, seed=0):
    return scene_input(render_test_room()[0], config.input, np.random.default_rng(seed))


def make_synthetic_tokens(lengths):
    """Return tokens without a tokenizer. Sentences of different `lengths` differ in token 1."""
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    ids = torch.stack([torch.arange(max(lengths)) * (7 + length) + 3 for length in lengths])
    return Tokens(ids.masked_fill(~mask, 1), mask, torch.zeros(*mask.shape, 2))


def make_random_words(lengths, embed_dim):
    mask = make_synthetic_tokens(lengths).mask
    features = torch.randn(*mask.shape, embed_dim)
    return Words(features, mask, torch.zeros(len(lengths), dtype=torch.long))


def perturb_weights(module, scale=0.2):
    """Add noise to the parameters of `module` in place, because some are initialized to zero."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += (
                scale * torch.randn_like(parameter) / max((*parameter.shape[-1:], 1)) ** 0.5
            )
    return module
