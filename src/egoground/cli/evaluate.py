"""`egoground eval`."""

import json
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import tyro

from egoground.benchmark.submission_metadata import SubmissionMetadata
from egoground.errors import InputError

if TYPE_CHECKING:
    from egoground.benchmark.evaluation_run import EvaluationOutput
    from egoground.benchmark.summary import EvaluationSummary

logger = logging.getLogger("egoground")

_MIN_VALUES = {"scans": 1, "misses": 0, "seed": 0, "batch": 1, "workers": 1, "threads": 1}


@dataclass(frozen=True)
class EvaluateCommand:
    """Score a model or saved predictions on EmbodiedScan, or on any dataset in its format."""

    data_root: tyro.conf.Positional[Path]
    """The directory that contains embodiedscan_infos_val.pkl, scannet/, 3rscan/ and so on."""
    split: str = "val"
    """The split to evaluate. For one without labels, such as test, a submission is written."""
    sentences: str = "full"
    """full, mini, complex, or the path of a sentence file."""
    annotations: Path | None = None
    """The directory of the info and sentence files, if it is not the data root."""
    model: str | None = None
    """A model name or path, as for locate. If omitted, the default grounder."""
    results: Path | None = None
    """Score this result list or submission instead of a model. Needs no images."""
    task: Literal["grounding", "detection"] | None = None
    """If omitted, detection for a detector or its results, and grounding otherwise."""
    json: bool = False
    """Print the metrics as JSON, in fractions."""
    out: Path | None = None
    """The output directory for results, report and progress. If omitted, one in egoground-eval/."""
    views: Literal["official", "own"] = "official"
    """The benchmark's 50 views, for comparable metrics, or the views that the model selects."""
    upright: bool = False
    """Set a detector's pitch and roll to zero, as for the published mAP."""
    scans: int | None = None
    """Evaluate only this many scans, evenly spaced over the split."""
    misses: int = 12
    """The number of misses that the report draws."""
    seed: int = 0
    """The seed for sampling points and views."""
    batch: int | None = None
    """Sentences per forward pass. If omitted, 16, or 4 with the proxy module."""
    workers: int = 1
    """The number of processes. Each loads the model, and GPUs are assigned round-robin."""
    threads: int | None = None
    """Threads per process. If omitted, the cores are divided among the processes."""
    device: str | None = None
    """A PyTorch device, such as cpu, cuda or mps. If omitted, the accelerator if there is one."""
    submission: Annotated[SubmissionMetadata, tyro.conf.arg(name="")] = field(
        default_factory=SubmissionMetadata
    )

    def run(self) -> None:
        from egoground.benchmark.layout import find_infos

        if self.model is not None and self.results is not None:
            raise InputError("--model and --results are mutually exclusive. Choose one.")
        for name, min_value in _MIN_VALUES.items():
            if (value := getattr(self, name)) is not None and value < min_value:
                raise InputError(f"--{name} is {value}; it must be at least {min_value}.")
        find_infos(self.data_root.expanduser(), self.split, self.annotations)
        output = self._run_evaluation()
        if output.summary is None:
            logger.info(f"The {self.split} split has no labels, so nothing is scored.")
            paths = {name: str(path) for name, path in output.paths.items()}
            print(json.dumps(paths) if self.json else "\n".join(paths.values()))

    def _run_evaluation(self) -> "EvaluationOutput":
        from egoground.benchmark.evaluation import EvaluationProtocol
        from egoground.benchmark.evaluation_run import EvaluationRun

        evaluation = EvaluationRun(
            self.data_root,
            self.split,
            self.sentences,
            self.annotations,
            task=self.task,
            max_scans=self.scans,
            output_directory=self.out,
            miss_count=self.misses,
            submission=self.submission,
            on_summary=self._print_summary,
        )
        if self.results:
            return evaluation.evaluate_result_file(self.results)
        return evaluation.evaluate_model(
            self.model,
            EvaluationProtocol(self.views, self.seed, self.batch),
            upright=self.upright,
            device=self.device,
            worker_count=self.workers,
            thread_count=self.threads,
        )

    def _print_summary(self, summary: "EvaluationSummary") -> None:
        print(json.dumps(summary.to_dict()) if self.json else summary.format_text(), flush=True)
