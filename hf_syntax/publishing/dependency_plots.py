"""Plot dependency trees as labeled arcs above their words."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

lazy from matplotlib import rc_context
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from ..corpora.dependency.sentence import Sentence
from .plots import (
    LITERAL_TEXT_STYLE,
    compute_column_width,
    replace_control_characters,
    save_figure,
    set_panel_title,
)

_LEVEL_HEIGHT = 0.3  # inches
_WORD_LEVELS = 1.6  # the height of a word and its tag, below the arcs
_HEAD_SHIFT = 0.07  # inches between the arcs that leave a word and the one that arrives


def plot_dependencies(sentences: Sequence[Sentence], path: str) -> None:
    """Draw parsed sentences below one another, and save the figure in the format of the suffix of `path`."""
    columns = list(map(_compute_column_boundaries, sentences))
    levels = [compute_arc_levels(sentence.heads) for sentence in sentences]
    heights = [_LEVEL_HEIGHT * (max(arc_levels) + _WORD_LEVELS + 2) for arc_levels in levels]
    width = max(boundaries[-1] for boundaries in columns)
    with rc_context(LITERAL_TEXT_STYLE):
        figure = Figure((width + 0.3, sum(heights)), layout="constrained")
        subplots = figure.subplots(len(sentences), height_ratios=heights, squeeze=False)[:, 0]
        for index, (axes, sentence) in enumerate(zip(subplots, sentences, strict=True)):
            if len(sentences) > 1:
                set_panel_title(axes, f"Sentence {index + 1}")
            centers = [(left + right) / 2 for left, right in pairwise(columns[index])]
            _draw_sentence(axes, sentence, centers, levels[index])
            axes.set(xlim=(0, width), ylim=(-_WORD_LEVELS, max(levels[index]) + 0.5))
            axes.set_axis_off()
        save_figure(figure, path)


def compute_arc_levels(heads: Sequence[int]) -> list[int]:
    """Place each word's arc above the shorter arcs that it overlaps, and the root's above all."""
    gap_levels, levels = [0] * len(heads), [0] * len(heads)  # Gap i follows word i.
    arcs = [(*sorted((index, head - 1)), index) for index, head in enumerate(heads) if head]
    for left, right, index in sorted(arcs, key=lambda arc: arc[1] - arc[0]):
        levels[index] = max(gap_levels[left:right]) + 1
        gap_levels[left:right] = [levels[index]] * (right - left)
    return [level or max(levels) + 1 for level in levels]


def _compute_column_boundaries(sentence: Sentence) -> list[float]:
    labels = zip(sentence.words, sentence.upos, sentence.deprels, strict=True)
    return list(accumulate((max(map(compute_column_width, texts)) for texts in labels), initial=0.0))


def _draw_sentence(axes: Axes, sentence: Sentence, centers: Sequence[float], levels: Sequence[int]) -> None:
    background = {"facecolor": "white", "edgecolor": "none", "pad": 1}
    for row, head, x, level in zip(sentence.word_rows, sentence.heads, centers, levels, strict=True):
        axes.text(x, -0.4, replace_control_characters(row["form"]), ha="center", va="center")
        if row["upos"] != "_":
            axes.text(
                x,
                -1.1,
                replace_control_characters(row["upos"]),
                ha="center",
                va="center",
                color="0.4",
                size=8,
            )
        head_x = centers[head - 1] + (_HEAD_SHIFT if head < row["id"] else -_HEAD_SHIFT) if head else x
        xs, ys = [head_x, head_x, x, x], [0 if head else level, level, level, 0.1]
        axes.plot(xs, ys, color="0.55", linewidth=0.8, marker="v", markersize=4, markevery=[3])
        label = replace_control_characters(row["deprel"])
        axes.text(
            (head_x + x) / 2, level, label, ha="center", va="center", color="C0", size=8, bbox=background
        )
