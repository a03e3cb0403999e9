"""Plot the mean of a measure in each region and condition, with 95% intervals."""

import os
from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any

lazy import pandas
lazy from matplotlib import rc_context
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from ..errors import InputError
from ..utils.bootstrap import compute_bootstrap_interval
from .plots import LITERAL_TEXT_STYLE, check_plot_path, replace_control_characters

# Sizes are in inches, except that of a group of bars, which is a fraction of the distance between regions.
_BAR_WIDTH, _CHARACTER_WIDTH, _MIN_PANEL_WIDTH, _PANEL_HEIGHT, _GROUP_WIDTH = 0.22, 0.09, 2.6, 2.8, 0.8
_MAX_LABEL_CHARACTERS = 24
_MAX_COUNTS = {"region_column": 40, "condition_column": 10, "panel_column": 8}


def plot_regions(
    table: pandas.DataFrame,
    path: str | os.PathLike[str],
    *,
    measures: str | Sequence[str] = "surprisal",
    region_column: str = "region",
    condition_column: str | None = None,
    panel_column: str | None = None,
) -> pandas.DataFrame:
    """Draw a bar for each region and condition: the mean over the rows, with its 95% bootstrap interval.

    Args:
        table: One row for each item, condition and region, as from `Scorer.score_table`.
        path: The output file: `.svg`, `.png` or `.pdf`.
        measures: The columns to plot. Each gets a row of panels.
        region_column: The regions. Numbers are sorted, and labels are in the order of the rows.
        condition_column: The conditions, which are side by side within a region.
        panel_column: Each of its values gets a column of panels.

    Returns:
        One row for each bar, with its `measure`, `mean`, the bounds `lower` and `upper`, and its `count`.

    Raises:
        InputError: matplotlib is not installed, `path` is unusable, or a column is missing or has too many
            distinct values.

    Examples:
        >>> import pandas as pd
        >>> from hf_syntax import plot_regions
        >>> table = pd.DataFrame({"region": ["subject", "verb"] * 2, "surprisal": [9.0, 4.0, 7.0, 6.0]})
        >>> plot_regions(table, "regions.svg")["mean"].tolist()
        [8.0, 5.0]
    """
    check_plot_path(os.fspath(path))
    measures = [measures] if isinstance(measures, str) else list(measures)
    key_columns = [name for name in (panel_column, condition_column, region_column) if name]
    if missing_names := [name for name in (*measures, *key_columns) if name not in table.columns]:
        raise InputError(f"`table` has no column {missing_names[0]!r}")
    for (argument, limit), name in zip(
        _MAX_COUNTS.items(), (region_column, condition_column, panel_column), strict=True
    ):
        if name and (count := table[name].nunique()) > limit:
            raise InputError(f"`{argument}` ({name!r}) has {count} values, but a plot has room for {limit}")
    table = table.fillna(
        {name: "" for name in key_columns if not pandas.api.types.is_numeric_dtype(table[name])}
    )
    bars = pandas.DataFrame(
        [
            *keys,
            measure,
            values.mean(),
            *compute_bootstrap_interval([values], lambda means: means[0]),
            len(values),
        ]
        for measure in measures
        for keys, rows in table.groupby(key_columns, sort=False)
        if len(values := rows[measure].dropna().astype(float))
    )
    if bars.empty:
        raise InputError("`table` has no values to plot")
    bars.columns = [*key_columns, "measure", "mean", "lower", "upper", "count"]

    regions = _order_regions(table[region_column].dropna())
    conditions, panels = (
        list(bars[name].unique()) if name else [None] for name in (condition_column, panel_column)
    )
    label_width = _CHARACTER_WIDTH * max(len(_format_label(region)) for region in regions)
    region_width = max(_BAR_WIDTH * len(conditions) / _GROUP_WIDTH, label_width)
    size = (
        1 + len(panels) * max(region_width * len(regions), _MIN_PANEL_WIDTH),
        0.5 + _PANEL_HEIGHT * len(measures),
    )
    with rc_context(LITERAL_TEXT_STYLE):
        figure, handles = Figure(size, layout="constrained"), {}
        subplots = figure.subplots(len(measures), len(panels), sharey="row", squeeze=False)
        for axes, (measure, panel) in zip(subplots.flat, product(measures, panels), strict=True):
            rows = bars[
                (bars["measure"] == measure) & (bars[panel_column] == panel if panel_column else True)
            ]
            for index, condition in enumerate(conditions):
                condition_rows = rows[rows[condition_column] == condition] if condition_column else rows
                positions = [regions.index(region) for region in condition_rows[region_column]]
                if positions:
                    handles[condition] = _draw_bars(axes, condition_rows, positions, index, len(conditions))
            axes.set_xticks(range(len(regions)), list(map(_format_label, regions)))
            axes.set(xlim=(-0.5, len(regions) - 0.5), xlabel=_format_label(region_column))
            axes.set_ylabel(_format_label(measure) if panel == panels[0] else "")
            axes.set_title(_format_label(panel if panel_column else measure), loc="left")
            axes.spines[["top", "right"]].set_visible(False)
        if condition_column:
            labels = list(map(_format_label, handles))
            figure.legend(
                handles.values(), labels, loc="outside upper right", ncols=min(len(labels), 4), frameon=False
            )
        figure.savefig(path, dpi=120)
    return bars


def _order_regions(regions: pandas.Series) -> list[Any]:
    """Sort numbers. Insert a label after the one in the row above, since a condition may lack a region."""
    if pandas.to_numeric(regions, errors="coerce").notna().all():
        return sorted(regions.unique(), key=float)
    ordered, previous = list[Any](), None
    for region in regions:
        if region not in ordered:
            ordered.insert(0 if previous is None else ordered.index(previous) + 1, region)
        previous = region
    return ordered


def _draw_bars(axes: Axes, rows: pandas.DataFrame, positions: Iterable[int], index: int, count: int) -> Any:
    """Draw the bars of the condition at `index`, among `count` conditions."""
    width = _GROUP_WIDTH / count
    centers = [position + (index - (count - 1) / 2) * width for position in positions]
    errors = [(rows["mean"] - rows["lower"]).abs(), (rows["upper"] - rows["mean"]).abs()]
    return axes.bar(centers, rows["mean"], width, yerr=errors, color=f"C{index}", error_kw={"linewidth": 1})


def _format_label(value: object) -> str:
    return replace_control_characters(str(value))[:_MAX_LABEL_CHARACTERS]
