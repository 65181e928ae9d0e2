"""Latency, point displacement, tables and plots of the networks that ablation.py trains."""

import statistics
import time

import numpy as np
import torch
from matplotlib.figure import Figure

import egoground
from ablation_scores import METRICS
from egoground.cli.demo import DEMO_ROOM_PATH
from egoground.utils.file_io import write_atomically
from egoground.visualization.viewer.proxy_displacement import ProxyDisplacement
from markdown_table import format_markdown_table

SENTENCES = ("the chair nearest the door", "the plant on the table")


def encode_demo_room(checkpoint_path):
    grounder = egoground.load(checkpoint_path, device="cpu")
    return grounder, grounder.encode(egoground.open_scan(DEMO_ROOM_PATH))


def compute_displacements_m(grounder, scene, text):
    """Return the proxy module's (m, 3) displacement of the points that it does not delete."""
    clusters = grounder.get_point_clusters(scene)
    input_points_room = clusters.points_room[clusters.keep_indices]
    return grounder.compute_displaced_points(scene, text) - input_points_room


def profile_checkpoint(checkpoint_path):
    """Return the parameter count, single-thread query latency and proxy displacement statistics."""
    grounder, scene = encode_demo_room(checkpoint_path)
    thread_count, latencies_s = torch.get_num_threads(), []
    torch.set_num_threads(1)
    for text in 8 * SENTENCES:
        start_time_s = time.perf_counter()
        grounder.locate(scene, text)
        latencies_s.append(time.perf_counter() - start_time_s)
    torch.set_num_threads(thread_count)
    profile = {
        "weights": sum(param.numel() for param in grounder.network.parameters()),
        "sentence_ms": 1000 * statistics.median(latencies_s),
    }
    if grounder.network.proxy:
        first_cm, second_cm = (
            100 * compute_displacements_m(grounder, scene, text) for text in SENTENCES
        )
        is_displaced = first_cm.any(axis=1)
        profile["moved_share"] = float(is_displaced.mean())
        vectors_by_key = {"move_cm": first_cm, "between_sentences_cm": first_cm - second_cm}
        for key, vectors_cm in vectors_by_key.items():
            norms_cm = np.linalg.norm(vectors_cm[is_displaced], axis=1)
            profile[key] = float(np.median(norms_cm)) if is_displaced.any() else 0.0
    return profile


def format_tables(summaries_by_group):
    def format_metric(result):
        if "change" not in result:
            return f"{result['mean']:.1f}"
        return f"{result['mean']:.1f} ({result['change']:+.1f} ± {result['margin']:.1f})"

    def format_row(summary):
        cells = [summary["name"], summary["runs"], *(format_metric(summary[m]) for m in METRICS)]
        if "weights" in summary:
            cells += [f"{summary['weights'] / 1e6:.1f}", f"{summary['sentence_ms']:.0f}"]
        return cells

    header = ["Runs", *(metric.replace("top", "Top-") for metric in METRICS), "Weights, M", "ms"]
    return "\n".join(
        format_markdown_table([group, *header], map(format_row, summaries))
        for group, summaries in summaries_by_group.items()
    )


def plot_differences(summaries_by_group, path):
    figure = Figure((9, 4.6), layout="constrained")
    panels = figure.subplots(1, len(METRICS), sharex=True, sharey=True)
    for axes, metric in zip(panels, METRICS, strict=True):
        axes.axvline(0, color="0.6", linewidth=1)
        axes.set_title(metric.replace("top", "Top-"))
        for group, (_, *summaries) in summaries_by_group.items():
            variant_names = [summary["name"] for summary in summaries]
            differences = [summary[metric]["change"] for summary in summaries]
            margins = [summary[metric]["margin"] for summary in summaries]
            axes.errorbar(differences, variant_names, xerr=margins, fmt="o", label=group)
    axes.invert_yaxis()
    handles, labels = axes.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=len(summaries_by_group))
    figure.supxlabel("Percentage points above the baseline, with 95% intervals", fontsize=10)
    _save_figure(figure, path)


def plot_displacements(checkpoint_path, path):
    """Plot a top view of the demo room's points before and after the proxy module."""
    grounder, scene = encode_demo_room(checkpoint_path)
    clusters = grounder.get_point_clusters(scene)
    points_room = clusters.points_room[clusters.keep_indices]
    colors = ProxyDisplacement(clusters).point_colors[clusters.keep_indices]
    height_order = points_room[:, 2].argsort()
    points_room, colors = points_room[height_order], colors[height_order]
    displacements_m = compute_displacements_m(grounder, scene, SENTENCES[0])[height_order]
    displaced_xy = (points_room + displacements_m)[:, :2]
    norms_cm = 100 * np.linalg.norm(displacements_m, axis=1)
    is_displaced = norms_cm > 0

    figure = Figure((9, 5), layout="constrained")
    input_axes, output_axes = figure.subplots(
        1, 2, sharex=True, sharey=True, subplot_kw={"aspect": 1}
    )
    input_axes.scatter(*points_room[:, :2].T, 3, colors / 255, linewidths=0)
    output_axes.scatter(*displaced_xy[~is_displaced].T, 3, "0.8", linewidths=0)
    scatter = output_axes.scatter(
        *displaced_xy[is_displaced].T, 3, norms_cm[is_displaced], linewidths=0
    )
    input_axes.set(title="Before, by cluster (gray: unclustered)", xlabel="m")
    output_axes.set(title=f'After "{SENTENCES[0]}"', xlabel="m")
    figure.suptitle("Top view of the demo room")
    figure.colorbar(scatter, label="Displacement, cm")
    _save_figure(figure, path)


def _save_figure(figure, path):
    with write_atomically(path) as temp_path:
        figure.savefig(temp_path, dpi=100)
