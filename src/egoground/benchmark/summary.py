"""The outcome of an evaluation, as a text table and as JSON."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from egoground.benchmark.dataset import Dataset
from egoground.benchmark.detection_metric import DetectionScores
from egoground.benchmark.grounding_metric import IOU_THRESHOLDS, GroundingScores
from egoground.benchmark.results import Results
from egoground.errors import InputError
from egoground.visualization.tables import format_table

FORMAT, VERSION = "egoground-scores", 1

_NOT_COMPARABLE = "Not comparable with published results:"


def score_results(dataset: Dataset, results: Results) -> GroundingScores | DetectionScores:
    """Score `results` for grounding or, if `dataset` has no sentence file, for detection."""
    scores_class = GroundingScores if dataset.sentences_path else DetectionScores
    return scores_class.from_results(dataset, results)


@dataclass(frozen=True, eq=False)
class EvaluationSummary:
    dataset: Dataset
    scores: GroundingScores | DetectionScores
    scored_scan_indices: Sequence[int]
    """Indices of the scans that have predictions."""
    views: str | None = None
    """The view sampling protocol, "official" or "own". None for a result file."""
    failed_scans: Sequence[str] = ()

    @classmethod
    def from_results(
        cls,
        dataset: Dataset,
        results: Results,
        views: str | None = None,
        failed_scans: Sequence[str] = (),
    ) -> Self:
        scores = score_results(dataset, results)
        if isinstance(scores, GroundingScores):
            scan_indices = sorted(set(scores.scan_indices.tolist()))
        else:
            scan_indices = [index for index in dataset.scan_rows if results[index] is not None]
        if not scan_indices:
            raise InputError("The results have no prediction for these scans. Check --split.")
        return cls(dataset, scores, scan_indices, views, failed_scans)

    @property
    def sample_counts(self) -> tuple[int, int]:
        """The scored and the total number of sentences or, for detection, of scans."""
        if isinstance(self.scores, GroundingScores):
            return len(self.scores.sentence_indices), self.dataset.sentence_table.labeled_count
        return len(self.scored_scan_indices), len(self.dataset.scans)

    def count_scans_by_source(self) -> dict[str, int]:
        scan_names = self.dataset.scan_names
        return Counter(scan_names[index].partition("/")[0] for index in self.scored_scan_indices)

    def to_dict(self) -> dict[str, Any]:
        scored_count, total_count = self.sample_counts
        return self.scores.to_dict() | {
            "format": FORMAT,
            "version": VERSION,
            "scored": scored_count,
            "left_out": total_count - scored_count,
            "unresolved": self.dataset.unresolved_count,
            "scans": dict(self.count_scans_by_source()),
            "failed_scans": list(self.failed_scans),
            "views": self.views,
        }

    def build_table(self) -> list[list[str]]:
        """Return a header row followed by one row per subset."""
        if isinstance(self.scores, DetectionScores):
            return _build_detection_table(self.scores)
        return _build_grounding_table(self.scores)

    def format_notes(self) -> list[str]:
        """Return the table's legend, and any deviations from the official protocol."""
        if isinstance(self.scores, GroundingScores):
            unit, legend = "sentences", 'with 95% intervals. Top-10 is what papers call "AP"'
        else:
            unit, legend = "scans", "as means over the classes that occur"
        scan_counts = self.count_scans_by_source()
        sources = ", ".join(f"{count:,} from {source}" for source, count in scan_counts.items())
        notes = [f"Percent, {legend}.", f"Scans: {sources}."]
        if count := self.dataset.unresolved_count:
            notes.append(f"Sentences skipped because their target does not resolve: {count:,}.")
        if count := len(self.failed_scans):
            notes.append(f"Scans that the model failed on, counted as missed: {count}.")
        scored_count, total_count = self.sample_counts
        if scored_count < total_count:
            notes.append(
                f"{_NOT_COMPARABLE} only {scored_count:,} of the {total_count:,} {unit} were run."
            )
        if self.views == "own":
            notes.append(f"{_NOT_COMPARABLE} the model selected the views (--views own).")
        return notes

    def format_text(self) -> str:
        rows = self.build_table()
        table = format_table(rows, ["right" if title else "left" for title in rows[0]])
        # Escape sequences in a scan name must not reach the terminal.
        notes = ["".join(filter(str.isprintable, note)) for note in self.format_notes()]
        return "\n".join([table, "", *notes])


def _build_grounding_table(scores: GroundingScores) -> list[list[str]]:
    metrics = scores.to_dict()
    key_suffixes = {
        f"{title} @{threshold}": f"{suffix}@{threshold}"
        for title, suffix in (("Top-10", ""), ("Top-1", "-top1"))
        for threshold in IOU_THRESHOLDS
    }

    def format_cell(key: str) -> str:
        lower_bound, upper_bound = metrics["intervals"][key]
        return f"{100 * metrics[key]:.2f} [{100 * lower_bound:4.1f}, {100 * upper_bound:4.1f}]"

    rows = [["", "Sentences", *key_suffixes]]
    for subset, count in metrics["counts"].items():
        cells = (format_cell(subset + suffix) if count else "-" for suffix in key_suffixes.values())
        rows.append([subset, f"{count:,}", *cells])
    return rows


def _build_detection_table(scores: DetectionScores) -> list[list[str]]:
    metrics = scores.compute_metrics()
    keys = [f"{name}_{threshold:.2f}" for threshold in IOU_THRESHOLDS for name in ("mAP", "mAR")]
    rows = [["", "Classes", *(key.replace("_", " @") for key in keys)]]
    for subset, mask in scores.get_subset_masks().items():
        values = (metrics[f"{subset}_{key}".removeprefix("Overall_")] for key in keys)
        rows.append([subset, str(mask.sum()), *(f"{100 * value:.2f}" for value in values)])
    return rows
