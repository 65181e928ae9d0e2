"""Write the stored-format fixtures with the installed egoground: write_fixtures.py DIRECTORY

Run it once per release, on the released commit. Existing fixtures are never regenerated.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path

from safetensors import safe_open
from tokenizers.pre_tokenizers import ByteLevel
from transformers import CLIPTokenizer

from egoground.cli import COMMANDS
from egoground.training.recipe import RECIPES

COMMAND = [sys.executable, "-m", "egoground"]
TRAIN = "train data --preset preset.json --device cpu --save-minutes 0 --out"


def run_command(arguments):
    subprocess.run([*COMMAND, *arguments.split()], check=True)


def write_tokenizer():
    letters = sorted(ByteLevel.alphabet())
    tokens = [*letters, *(f"{letter}</w>" for letter in letters)]
    tokens += ["<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    CLIPTokenizer(vocabulary, [], pad_token="!").save_pretrained("tokenizer")
    Path("tokenizer/config.json").write_text('{"model_type": "clip"}\n')
    return len(tokens)


def write_preset(vocabulary_size):
    """A tiny `combined` network, which has both papers' modules."""
    recipe = asdict(replace(RECIPES["combined"], sentences="full", views=3, batch=2))
    recipe |= {"epochs": 2, "epoch_steps": 2, "sentences_per_scene": 2}
    recipe["validation"] |= {"views": "own"}
    network, sizes = recipe["network"], {"widths": [4] * 4, "blocks": [1] * 4}
    network |= {"width": 8, "heads": 2, "decoder": {"queries": 24, "layers": 1, "feed_forward": 8}}
    network["input"] |= {"views": 4, "points": 1000, "image_px": 32}
    network["image"] |= {"pretrained": None, "stem": 8, **sizes, "widths": [8] * 4}
    network["sparse"] |= {"voxel_m": 0.04, **sizes}
    network["neck"] |= {"keep": 60}
    network["proxy"] |= {"grid": 4, "cluster_points": 8, "blocks": 1}
    network["spatio_aware"] |= {"enhancer_layers": 1}
    shape = {"family": "clip", "vocabulary": vocabulary_size, "positions": 128}
    shape |= {"width": 8, "layers": 1, "heads": 2}
    network["text"] |= {"name": "tokenizer", "shape": shape}
    preset = {"format": "egoground-run", "version": 1, "recipe": recipe}
    Path("preset.json").write_text(json.dumps(preset, indent=1) + "\n")


def read_step(path):
    if not path.is_file():
        return 0
    with safe_open(path, "np") as file:
        return json.loads(file.metadata()["numbers"])["progress"]["step"]


def write_runs():
    """`interrupted/` is killed one step before the end; `combined.safetensors` is its end state."""
    with subprocess.Popen([*COMMAND, *TRAIN.split(), "interrupted"]) as process:
        while process.poll() is None and read_step(Path("interrupted/state.safetensors")) < 3:
            time.sleep(0.001)
        process.send_signal(signal.SIGKILL)
    assert read_step(Path("interrupted/state.safetensors")) == 3
    shutil.rmtree("interrupted/tensorboard")  # its file names contain the host name
    shutil.copytree("interrupted", "finished")
    run_command(f"{TRAIN} finished")
    shutil.copy("finished/last.safetensors", "combined.safetensors")
    shutil.rmtree("finished")


def write_flags():
    """The flags of each command, from its `--help`."""
    flags = {}
    for command in COMMANDS:
        text = subprocess.check_output([*COMMAND, command, "--help"], text=True)
        flags[command] = sorted(set(re.findall(r"--[a-z][\w.-]*\w", text)))
    Path("flags.json").write_text(json.dumps(flags, indent=1) + "\n")


def main():
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    sizes = "--views 4 --width 64 --height 48 --sentences 6 --val-sentences 4"
    run_command(f"synth data --rooms 1 --val-rooms 1 --shapes --workers 1 {sizes}")
    write_preset(write_tokenizer())
    write_runs()
    run_command("eval data --model combined.safetensors --views own --misses 0 --out evaluation")
    run_command("ensemble --models combined.safetensors small --weights 2 1 --out ensemble.json")
    objects = [
        {"id": index, "label": label, "center": [x, 0, 0.4], "size": [0.6, 0.6, 0.8]}
        for index, (label, x) in enumerate([("table", 0), ("chair", 1), ("chair", 3)])
    ]
    Path("objects.json").write_text(json.dumps(objects) + "\n")
    Path("sentences.txt").write_text("the chair nearest the table\n")
    run_command("locate objects.json --file sentences.txt --out answers")
    write_flags()
    shutil.rmtree("evaluation/scans")  # keyed by modification times
    for path in [*Path("answers").glob("scene.*"), *Path().rglob(".lock")]:
        path.unlink()


if __name__ == "__main__":
    main()
