"""Recipes that train in seconds, and comparison of their checkpoints."""

import json
from dataclasses import asdict, replace

import torch
from safetensors.torch import load_file

from egoground.training.recipe import RECIPES, ValidationConfig
from support.tiny_networks import make_tiny_config


def make_tiny_recipe(preset="baseline", **overrides):
    batch_fields = {"batch": 2, "passes": 1} if "detector" in preset else {"batch": 6}
    recipe = replace(
        RECIPES[preset],
        network=make_tiny_config(preset),
        sentences="full",
        sentences_per_scene=4,
        views=3,
        epochs=2,
        epoch_steps=2,
        validation=ValidationConfig(views="own", scans=1),
        **batch_fields,
    )
    return replace(recipe, **overrides)


def write_preset(path, recipe):
    """Write `recipe` as a run.json, and return the value for `--preset`."""
    path.write_text(json.dumps({"format": "egoground-run", "version": 1, "recipe": asdict(recipe)}))
    return str(path)


def have_equal_tensors(path_a, path_b):
    tensors_a, tensors_b = load_file(path_a), load_file(path_b)
    return tensors_a.keys() == tensors_b.keys() and all(
        torch.equal(tensors_a[key], tensors_b[key]) for key in tensors_a
    )
