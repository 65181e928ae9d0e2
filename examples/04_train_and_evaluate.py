"""Fine-tune `small` for a few steps and score it: 04_train_and_evaluate.py DATA_ROOT

DATA_ROOT is in EmbodiedScan's format, for example from `egoground synth DATA_ROOT --shapes`.
"""

import sys
from dataclasses import replace
from pathlib import Path

import egoground
from egoground.benchmark.evaluation import EvaluationProtocol
from egoground.training.recipe import RECIPES

data_root, output_directory = Path(sys.argv[1]), Path("runs/example")

recipe = replace(RECIPES["small"], epochs=1, epoch_steps=2, batch=4)
egoground.train(data_root, output_directory, recipe, start="small")

grounder = egoground.load(output_directory / "last.safetensors")
protocol = EvaluationProtocol(views="own")  # the default is the benchmark's 50 views per scan
metrics = egoground.evaluate(egoground.open_dataset(data_root, "val"), grounder, protocol)
print(f"top-10 at IoU 0.25: {metrics['Overall@0.25']:.1%}")
