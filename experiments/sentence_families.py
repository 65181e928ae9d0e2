"""Accuracy of a model on rendered rooms, by sentence family and for class-name-only queries.

    python experiments/sentence_families.py DATA --model small

DATA is written by `egoground synth`. The class-name queries give the chance-level baseline.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import tyro

import egoground
from egoground.benchmark.dataset import open_dataset
from egoground.benchmark.evaluation import EvaluationProtocol, collect_results, predict_dataset
from egoground.benchmark.grounding_metric import GroundingScores, compute_confidence_interval
from markdown_table import format_markdown_table

CLASS_NAME_FAMILY = "class name alone"


def make_class_name_record(record):
    text = f"the {record['target']}"
    fields = {"text": text, "tokens_positive": [[4, len(text)]], "anchors": [], "anchor_ids": []}
    return record | fields | {"family": CLASS_NAME_FAMILY}


def main(data_root: Path, /, model: str = "small") -> None:
    records = json.loads((data_root / "embodiedscan_val_vg.json").read_bytes())
    records += map(make_class_name_record, records.copy())
    with tempfile.TemporaryDirectory() as temp_directory:
        sentences_path = Path(temp_directory, "sentences.json")
        sentences_path.write_text(json.dumps(records))
        val_split = open_dataset(data_root, "val", sentences_path)
    protocol = EvaluationProtocol("own", batch_size=40)
    predictions = predict_dataset(val_split, egoground.load(model), protocol)
    scores = GroundingScores.from_results(val_split, collect_results(val_split, predictions))
    record_indices = val_split.sentence_table.file_indices[scores.sentence_indices]
    families = np.array([records[index]["family"] for index in record_indices])
    family_masks = {"all sentences": families != CLASS_NAME_FAMILY}
    family_masks |= {family: families == family for family in sorted(set(families))}

    table_rows = []
    for family, mask in family_masks.items():
        top10_ious, top1_ious = scores.ious[mask].T
        bounds = compute_confidence_interval(top1_ious > 0.25, scores.scan_indices[mask])
        interval = " to ".join(f"{100 * bound:.0f}" for bound in bounds)
        hits = top10_ious > 0.25, top1_ious > 0.25, top1_ious > 0.5
        top10_25, top1_25, top1_50 = (f"{percent:.1f}" for percent in 100 * np.mean(hits, axis=1))
        table_rows.append([family, f"{mask.sum():,}", top10_25, top1_25, interval, top1_50])
    header = ["Sentences", "Count", "Top-10@0.25", "Top-1@0.25", "95% interval", "Top-1@0.5"]
    print(format_markdown_table(header, table_rows), end="")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
