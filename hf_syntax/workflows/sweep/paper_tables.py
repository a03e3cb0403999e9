"""Tables 3 to 7, 9 and 10 of Iwamoto et al. (2023), limited to the part of their grid that a sweep ran."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any, Literal, NamedTuple

from ...corpora.benchmarks.classification import GLUE_TASKS
from ...publishing.markdown import format_code, format_table
from .results import BestCheckpoint, CheckpointResult, group_by, select_best_checkpoints


class _Column(NamedTuple):
    title: str
    benchmark: str  # a GLUE task, or a key-phrase level
    metrics: tuple[str, ...]  # shown in one cell, separated by slashes


type _ScoresByBenchmark = dict[str, dict[str, Any]]

_KEYPHRASE_COLUMNS = [
    _Column(name.capitalize(), "sentence", (name,)) for name in ("precision", "recall", "f1")
]
_AXIS_TITLES = {"task": "Label set", "method": "Method"}
_SELECTION_TITLES = ("Learning rate", "Epoch", "Best of")
_BASELINE_CELLS = ("none", "")  # the label set and method of the model before syntactic training


def iter_paper_tables(results: Sequence[CheckpointResult]) -> Iterator[tuple[str, str]]:
    """Yield the title and the Markdown of each table for which `results` contains scores."""
    if best := select_best_checkpoints(results, lambda result: result.syntax_f1):
        yield "Table 3: syntax F1 and MLM perplexity", _format_syntax_table(best)
    if columns := _filter_columns(results, _build_glue_columns("cola", "rte", "mrpc")):
        best = _select_by_downstream_score(results, columns)
        yield "Table 4: CoLA, RTE and MRPC", _format_downstream_table(best, columns)
        yield "Table 5: means for each method", _format_means_table(best, columns, "method")
        yield "Table 6: means for each label set", _format_means_table(best, columns, "task")
    if columns := _filter_columns(results, _KEYPHRASE_COLUMNS):
        best = _select_by_downstream_score(results, columns)
        yield "Table 7: key phrases", _format_downstream_table(best, columns)
        yield "Table 9: key phrases, means for each label set", _format_means_table(best, columns, "task")
    if columns := _filter_columns(results, _build_glue_columns("sst2", "qqp", "stsb", "mnli", "qnli")):
        best = _select_by_downstream_score(results, columns)
        yield "Table 10: the other GLUE tasks", _format_downstream_table(best, columns)


def format_label(label: str) -> str:
    """Format an axis label as inline code. An empty label stays empty."""
    return label and format_code(label)


def _build_glue_columns(*task_names: str) -> list[_Column]:
    columns = []
    for name in task_names:
        task = GLUE_TASKS[name]
        metrics = tuple(metric + suffix for suffix in task.dev_suffixes for metric in task.metrics)
        columns.append(_Column(task.title, name, metrics))
    return columns


def _get_benchmarks(columns: Sequence[_Column]) -> list[str]:
    return list(dict.fromkeys(column.benchmark for column in columns))


def _get_scores(result: CheckpointResult, columns: Sequence[_Column]) -> _ScoresByBenchmark:
    return {benchmark: result.get_downstream_scores(benchmark) for benchmark in _get_benchmarks(columns)}


def _filter_columns(results: Sequence[CheckpointResult], columns: Sequence[_Column]) -> list[_Column]:
    """Keep the columns on whose benchmark at least one checkpoint was compared with a baseline."""
    return [
        column
        for column in columns
        if any("baseline" in result.get_downstream_scores(column.benchmark) for result in results)
    ]


def _select_by_downstream_score(
    results: Sequence[CheckpointResult], columns: Sequence[_Column]
) -> list[BestCheckpoint]:
    """Select by the mean score over the benchmarks, among the checkpoints that have all of them."""

    def compute_mean_score(result: CheckpointResult) -> float | None:
        benchmark_scores = _get_scores(result, columns).values()
        if not all("baseline" in scores for scores in benchmark_scores):
            return None
        return fmean(scores["score"] for scores in benchmark_scores)

    return select_best_checkpoints(results, compute_mean_score)


def _format_syntax_table(best_checkpoints: Sequence[BestCheckpoint]) -> str:
    baseline_rows, rows = [], []
    for best in best_checkpoints:
        f1 = fmean(result.syntax_f1 or 0 for result in best.seed_results)
        perplexity, baseline_perplexity = (
            fmean(result.training_scores[name] for result in best.seed_results)
            for name in ("perplexity", "perplexity_before")
        )
        rows.append((*_format_axis_cells(best), f"{f1:.2f}", f"{perplexity:.2f}", *_format_selection(best)))
        baseline_rows.append((*_BASELINE_CELLS, "", f"{baseline_perplexity:.2f}"))
    header = (*_AXIS_TITLES.values(), "F1, reconstructed", "Perplexity", *_SELECTION_TITLES)
    return _format_sparse_table(header, [*dict.fromkeys(baseline_rows), *rows])


def _format_downstream_table(best_checkpoints: Sequence[BestCheckpoint], columns: Sequence[_Column]) -> str:
    benchmarks = _get_benchmarks(columns)
    has_average = len(benchmarks) > 1

    def format_scores(runs: Sequence[_ScoresByBenchmark]) -> list[str]:
        cells = _format_metric_means(runs, columns)
        if has_average:
            cells.append(f"{fmean(scores['score'] for run in runs for scores in run.values()):.2f}")
        return cells

    baseline_rows, rows = [], []
    for best in best_checkpoints:
        runs = [_get_scores(result, columns) for result in best.seed_results]
        gains = ["<br>".join(_format_gain(run[name]["difference"]) for run in runs) for name in benchmarks]
        rows.append((*_format_axis_cells(best), *format_scores(runs), *gains, *_format_selection(best)))
        baseline_run = {name: scores["baseline"] for name, scores in runs[0].items()}
        baseline_rows.append((*_BASELINE_CELLS, *format_scores([baseline_run])))
    header = (
        *_AXIS_TITLES.values(),
        *(column.title for column in columns),
        *(["Average"] if has_average else []),
        *(f"{GLUE_TASKS[name].title} gain" if name in GLUE_TASKS else "F1 gain" for name in benchmarks),
        *_SELECTION_TITLES,
    )
    return _format_sparse_table(header, [*dict.fromkeys(baseline_rows), *rows])


def _format_means_table(
    best_checkpoints: Sequence[BestCheckpoint], columns: Sequence[_Column], axis: Literal["task", "method"]
) -> str:
    """Format one row per label of `axis`, averaged over the other axis and the seeds."""
    results = [result for best in best_checkpoints for result in best.seed_results]
    rows = []
    for label, group in group_by(results, lambda result: getattr(result, axis)).items():
        runs = [_get_scores(result, columns) for result in group]
        rows.append((format_label(label), *_format_metric_means(runs, columns)))
    return _format_sparse_table((_AXIS_TITLES[axis], *(column.title for column in columns)), rows)


def _format_sparse_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Pad short rows, and omit the columns that are empty because the grid lacks their axis."""
    rows = [[*row, *[""] * (len(header) - len(row))] for row in rows]
    column_indices = [index for index in range(len(header)) if any(row[index] for row in rows)]
    return format_table(
        [header[index] for index in column_indices],
        ([row[index] for index in column_indices] for row in rows),
    )


def _format_metric_means(runs: Sequence[_ScoresByBenchmark], columns: Sequence[_Column]) -> list[str]:
    return [
        " / ".join(f"{fmean(run[column.benchmark][metric] for run in runs):.2f}" for metric in column.metrics)
        for column in columns
    ]


def _format_gain(difference: dict[str, Any]) -> str:
    if difference["interval"] is None:
        return f"{difference['score']:+.2f}"
    low, high = difference["interval"]
    return f"{difference['score']:+.2f} [{low:+.2f}, {high:+.2f}]"


def _format_axis_cells(best: BestCheckpoint) -> tuple[str, str]:
    return format_label(best.first_result.task), format_label(best.first_result.method)


def _format_selection(best: BestCheckpoint) -> tuple[str, str, str]:
    """Format the cells under `_SELECTION_TITLES`."""
    labels, epoch = best.first_result.labels, f"{best.first_result.epoch:.3g}"
    if "num_train_epochs" in labels:
        epoch += f" of {format_label(labels['num_train_epochs'])}"
    return format_label(labels.get("learning_rate", "")), epoch, str(best.candidate_count)
