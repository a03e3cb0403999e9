"""Print scores as aligned text or as JSON."""

import json
from collections.abc import Mapping
from typing import Any

_SECTIONS = (
    *("protocol", "circuits", "suites", "phenomena", "paradigms", "coefficients"),
    *("baseline", "difference", "ratio", "added"),
)
_LABEL_METRICS = ("precision", "recall", "f1", "support")
_MIN_NAME_WIDTH, _VALUE_WIDTH = 24, 10


def print_scores(
    scores: Mapping[str, Any], *, as_json: bool = False, by_label: bool = True, precision: int = 2
) -> None:
    """Print the result of a benchmark or a training run to stdout.

    Args:
        scores: Scalar scores, and nested mappings that are printed as sections.
        as_json: Whether to print one JSON object instead of aligned text.
        by_label: Whether the text includes the per-label table of each syntactic task.
        precision: The number of decimal places in the text.
    """
    if as_json:
        print(json.dumps(scores))
        return
    _print_values(scores, precision)
    for section in _SECTIONS:
        if section in scores:
            print(f"\n[{section}]")
            _print_values(scores[section], precision)
    for name, measure_scores in scores.get("measures", {}).items():
        print(f"\n[{name} alone]")
        _print_values(measure_scores, precision)
    for task, task_scores in scores.get("tasks", {}).items():
        print(f"\n[{task}]")
        _print_values(task_scores, precision)
        if by_label:
            _print_label_table(task_scores["labels"])


def _print_values(scores: Mapping[str, Any], precision: int) -> None:
    """Print one line per scalar, interval or list of per-seed scores. Nested mappings are skipped."""
    name_width = max([_MIN_NAME_WIDTH, *(len(name) + 1 for name in scores)])
    for name, value in scores.items():
        if isinstance(value, int | float | str):
            print(f"{name:{name_width}}{_format_value(value, precision)}")
        elif name == "interval" and value is None:
            print(f"{'95% interval':{name_width}}none: it needs at least 2 --seeds")
        elif name.endswith("interval"):
            lower, upper = (_format_value(bound, precision) for bound in value)
            print(f"{'95% interval':{name_width}}{lower} to {upper.strip()}")
        elif name == "by_seed" and len(value) > 1:
            print(f"{name:{name_width}}{''.join(map(_format_value, value))}")


def _print_label_table(scores_by_label: Mapping[str, Mapping[str, float]]) -> None:
    print(f"\n{'label':{_MIN_NAME_WIDTH}}{''.join(map(_format_value, _LABEL_METRICS))}")
    for label, label_scores in scores_by_label.items():
        print(f"{label:{_MIN_NAME_WIDTH}}{''.join(map(_format_value, label_scores.values()))}")


def _format_value(value: float | str, precision: int = 2) -> str:
    return f"{value:{_VALUE_WIDTH}.{precision}f}" if isinstance(value, float) else f"{value:>{_VALUE_WIDTH}}"
