"""Write the report of a sweep: all scores as CSV, a Markdown page of tables, and a figure."""

import csv
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

lazy from matplotlib import rc_context
lazy from matplotlib.figure import Figure
lazy from matplotlib.ticker import LogFormatter

from ...corpora.tables import escape_spreadsheet_formula
from ...errors import InputError
from ...publishing.markdown import format_code, format_table
from ...publishing.plots import LITERAL_TEXT_STYLE
from ...utils.extras import require_module
from .paper_tables import format_label, iter_paper_tables
from .results import BestCheckpoint, CheckpointResult, group_by, select_best_checkpoints

_CSV_FILE, _MARKDOWN_FILE, _FIGURE_FILE = "results.csv", "results.md", "figure-2.png"
# The first of these that an evaluation returns is its primary metric.
_PRIMARY_METRICS = ("score", "perplexity", "accuracy", "f1", "uas", "loss", "silver_accuracy")
_MARKERS = "osD^vP*X"
_SELECTION_NOTE = (
    "As in the paper, each row reports the best learning rate, training length and checkpoint, selected on"
    " the data that it is evaluated on. This selection bias grows with *Best of*, the number of candidates,"
    " and the intervals do not account for it. A gain is the difference from the baseline, the model before"
    " syntactic training, and is listed for each training seed. It has a paired 95% confidence interval if"
    " the evaluation has several `--seeds`."
)


def write_report(
    results: Sequence[CheckpointResult], unfinished_trials: Mapping[str, str], output_directory: Path
) -> Path:
    """Write `results.csv`, `results.md` and, if there are syntax scores and matplotlib, `figure-2.png`.

    Args:
        results: The results of all checkpoints.
        unfinished_trials: A message for each unfinished trial, by trial name.
        output_directory: The directory to write to. It is created if necessary.

    Returns:
        The path of `results.md`.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    _write_csv(results, output_directory / _CSV_FILE)

    blocks = ["# Results", f"[`{_CSV_FILE}`]({_CSV_FILE}) contains all scores of all checkpoints."]
    if unfinished_trials:
        rows = ([format_code(name), format_code(message)] for name, message in unfinished_trials.items())
        blocks += [
            "## Unfinished trials",
            "Some or all scores of these trials are missing from the tables.",
            format_table(("Trial", "Error"), rows),
        ]
    if final_results := [result for result in results if result.is_final]:
        blocks += [
            "## Final models",
            "Mean and standard deviation over seeds.",
            _format_final_models_table(final_results),
        ]
    if tables := [f"### {title}\n\n{table}" for title, table in iter_paper_tables(results)]:
        blocks += ["## The paper's tables", _SELECTION_NOTE, *tables]
    if best_checkpoints := select_best_checkpoints(results, lambda result: result.syntax_f1):
        blocks += ["### Figure 2", _write_figure(results, best_checkpoints, output_directory)]

    report_file = output_directory / _MARKDOWN_FILE
    report_file.write_text("\n\n".join(blocks) + "\n", encoding="utf-8")
    return report_file


def _write_csv(results: Sequence[CheckpointResult], file: Path) -> None:
    rows = [
        {**result.labels, "step": result.step, "epoch": result.epoch, "final": result.is_final}
        | dict(_flatten_scores(result.training_scores, "training."))
        | dict(_flatten_scores(result.evaluation_scores))
        for result in results
    ]
    header = list(dict.fromkeys(name for row in rows for name in row))
    with file.open("w", encoding="utf-8", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(map(escape_spreadsheet_formula, header))
        writer.writerows(
            [escape_spreadsheet_formula(str(row.get(name, ""))) for name in header] for row in rows
        )


def _flatten_scores(scores: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield scalars under dotted names. An interval becomes `low` and `high`, and other lists are omitted."""
    for name, value in scores.items():
        if name == "interval":
            yield from zip((f"{prefix}low", f"{prefix}high"), value or ("", ""), strict=True)
        elif isinstance(value, Mapping):
            yield from _flatten_scores(value, f"{prefix}{name}.")
        elif not isinstance(value, list):
            yield prefix + name, value


def _format_final_models_table(results: Sequence[CheckpointResult]) -> str:
    metric_names = list(dict.fromkeys(name for result in results for name in _get_primary_scores(result)))
    rows = []
    for configuration, seed_results in group_by(results, lambda result: result.configuration).items():
        seed_scores = [_get_primary_scores(result) for result in seed_results]
        cells = [
            _format_mean_and_stdev([scores[name] for scores in seed_scores if name in scores])
            for name in metric_names
        ]
        rows.append([*map(format_label, configuration), len(seed_results), *cells])
    axes = [axis for axis in results[0].labels if axis != "seed"]
    return format_table([*map(format_code, axes), "Seeds", *map(format_code, metric_names)], rows)


def _get_primary_scores(result: CheckpointResult) -> dict[str, float]:
    """Return every primary metric that the trainer logged, and the first one of each evaluation."""
    training_scores = result.training_scores
    primary_scores = {
        f"dev {name}": training_scores[name] for name in _PRIMARY_METRICS if name in training_scores
    }
    for evaluation_name, scores in result.evaluation_scores.items():
        primary_scores[evaluation_name] = next(scores[name] for name in _PRIMARY_METRICS if name in scores)
    return primary_scores


def _format_mean_and_stdev(values: Sequence[float]) -> str:
    if len(values) > 1:
        return f"{fmean(values):.2f} ± {stdev(values):.2f}"
    return f"{values[0]:.2f}" if values else ""


def _write_figure(
    results: Sequence[CheckpointResult], best_checkpoints: Sequence[BestCheckpoint], output_directory: Path
) -> str:
    """Write the figure and return its Markdown. A missing matplotlib is a warning, not an error."""
    try:
        require_module("matplotlib", "Figure 2")
    except InputError as error:
        message = f"{error}, and then run the sweep with `--report_only`."
        print(f"warning: {message}", file=sys.stderr)
        return message
    _plot_forgetting_curves(results, best_checkpoints, output_directory / _FIGURE_FILE)
    caption = "The training runs of Table 3. A filled marker is the last checkpoint."
    return f"{caption}\n\n![Syntax F1 against perplexity]({_FIGURE_FILE})"


def _plot_forgetting_curves(
    results: Sequence[CheckpointResult], best_checkpoints: Sequence[BestCheckpoint], file: Path
) -> None:
    """Plot perplexity against syntax F1 along each selected training run, with one subplot per label set."""
    selected_results = [best.first_result for best in best_checkpoints]
    selected_by_task = group_by(selected_results, lambda result: result.task)
    methods = list(dict.fromkeys(result.method for result in selected_results))
    results_by_configuration = group_by(
        (result for result in results if result.syntax_f1 is not None), lambda result: result.configuration
    )
    with rc_context(LITERAL_TEXT_STYLE):
        figure = Figure((1.6 + 3.2 * len(selected_by_task), 3.8), layout="constrained")
        subplots = figure.subplots(1, len(selected_by_task), sharey=True, squeeze=False)[0]
        lines_by_method = {}
        for axes, (task, task_results) in zip(subplots, selected_by_task.items(), strict=True):
            for selected in task_results:
                f1, perplexity = _compute_curve(results_by_configuration[selected.configuration])
                method_index = methods.index(selected.method)
                style = {"color": f"C{method_index}", "marker": _MARKERS[method_index % len(_MARKERS)]}
                (line,) = axes.plot(f1, perplexity, **style, fillstyle="none", linewidth=1)
                lines_by_method[selected.method or "trained"] = line
                axes.plot(f1[-1], perplexity[-1], **style)
                baseline_perplexity = selected.training_scores["perplexity_before"]
                baseline_line = axes.axhline(baseline_perplexity, color="0.4", linestyle=":")
            axes.set(title=task, xlabel="Syntax F1, reconstructed", yscale="log")
            axes.yaxis.set_major_formatter(LogFormatter())
            axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.5)))
            axes.spines[["top", "right"]].set_visible(False)
        subplots[0].set_ylabel("MLM perplexity")
        figure.legend(
            [*lines_by_method.values(), baseline_line],
            [*lines_by_method, "baseline"],
            loc="outside right upper",
            frameon=False,
        )
        figure.savefig(file, dpi=150)


def _compute_curve(results: Sequence[CheckpointResult]) -> tuple[list[float], list[float]]:
    """Return the syntax F1 and the perplexity at each step of one configuration, averaged over seeds."""
    groups = group_by(results, lambda result: result.step).values()
    return (
        [fmean(result.syntax_f1 or 0 for result in group) for group in groups],
        [fmean(result.training_scores["perplexity"] for result in group) for group in groups],
    )
