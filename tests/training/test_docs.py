"""The commands of docs/reproducing.md, after shell expansion."""

import re
import subprocess
from pathlib import Path

import tyro

from egoground.cli import COMMANDS
from egoground.cli.train import Train
from egoground.training.overrides import apply_overrides
from egoground.training.recipe import RECIPES

PAGE_PATH = Path(__file__).parents[2] / "docs/reproducing.md"


def test_documented_commands_parse_and_each_run_has_a_distinct_recipe():
    page_text = PAGE_PATH.read_text(encoding="utf-8")
    script = ['egoground() { echo "$@"; }', "python() { :; }", "DATA=data ENDPOINT=url LLM=name"]
    script += re.findall(r"(?s)```sh\n(.*?)```", page_text)
    script += re.findall(r"\| `((?:egoground|row|proxy|spatio) [^`]*)` \|\n", page_text)
    stdout = subprocess.check_output(["bash", "-ec", "\n".join(script)], text=True)
    runs = set()
    for command_line in set(stdout.splitlines()):
        name, *arguments = command_line.split()
        command = tyro.cli(COMMANDS[name], args=arguments, config=(tyro.conf.FlagCreatePairsOff,))
        if isinstance(command, Train):
            runs.add((command.out, apply_overrides(RECIPES[command.preset], command.recipe)))
    output_directories, recipes = map(set, zip(*runs, strict=True))
    assert len(runs) == len(output_directories) == len(recipes) == 23
