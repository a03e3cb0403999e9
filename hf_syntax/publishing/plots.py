"""Plot sentences, each as a constituency tree above a bar chart of its word surprisals."""

import re
from collections.abc import Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

lazy from matplotlib import rc_context
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from ..corpora.constituency.brackets import ActionType, escape_brackets, get_words, parse_tree
from ..corpora.normalization import count_nfd_characters
from ..errors import InputError
from ..utils.extras import require_module

PLOT_SUFFIXES = (".svg", ".png", ".pdf")
MAX_SENTENCE_COUNT, MAX_WORD_COUNT = 20, 400
# Disables math and TeX markup in words, and keeps them as text elements in SVG.
LITERAL_TEXT_STYLE: Any = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}

# Sizes are in inches.
_CHARACTER_WIDTH, _WORD_PADDING, _BAR_WIDTH = 0.085, 0.25, 0.32
_TREE_LEVEL_HEIGHT, _BAR_CHART_HEIGHT, _SUBPLOT_PADDING = 0.34, 1.4, 0.4
_MIN_COLUMN_CHARACTERS, _MAX_COLUMN_CHARACTERS = 2, 40
_MAX_DPI, _MAX_SIDE_PIXELS = 120, 16_000
_CONTROL_CHARACTER = re.compile("[\0-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")  # XML forbids most of these.


class SentencePlot(NamedTuple):
    """The content to plot for one sentence: surprisals, a tree, or both.

    Attributes:
        words: The words that `surprisals` refers to. The tree may split a word into several leaves.
        surprisals: The surprisal of each word, in bits.
        tree: A bracketed tree.
        title: The label of its panel. Defaults to its number. A figure of one sentence has no label.
    """

    words: Sequence[str] = ()
    surprisals: Sequence[float] = ()
    tree: str | None = None
    title: str = ""


class _Node(NamedTuple):
    label: str
    x: float
    height: int  # the length of the longest path to a leaf
    children: Sequence[_Node] = ()


class _SentenceLayout(NamedTuple):
    leaves: Sequence[str]
    boundaries: list[float]  # the x coordinates of the leaves' column boundaries, starting at 0
    nodes: list[_Node]  # in postorder, so the root is last; empty without a tree


def check_plot_path(path: str) -> None:
    """Raise `InputError` if matplotlib is not installed, or a figure cannot be saved to `path`."""
    require_module("matplotlib", "--plot")
    if Path(path).suffix.lower() not in PLOT_SUFFIXES:
        raise InputError(f"--plot={path}: the suffix must be one of {', '.join(PLOT_SUFFIXES)}")
    if not Path(path).parent.is_dir():
        raise InputError(f"--plot={path}: the directory {Path(path).parent} does not exist")


def check_plot_request(path: str, sentences: Sequence[Sequence[str]]) -> None:
    """Validate a plot before its content is computed.

    Args:
        path: The output file.
        sentences: The words of each sentence.

    Raises:
        InputError: If matplotlib is not installed, `path` is unusable, or the input is too large.
    """
    check_plot_path(path)
    if not 0 < len(sentences) <= MAX_SENTENCE_COUNT:
        raise InputError(f"--plot supports 1 to {MAX_SENTENCE_COUNT} sentences, got {len(sentences)}")
    if (word_count := max(map(len, sentences))) > MAX_WORD_COUNT:
        raise InputError(f"--plot supports at most {MAX_WORD_COUNT} words per sentence, got {word_count}")


def plot_sentences(plots: Sequence[SentencePlot], path: str) -> None:
    """Draw sentences below one another, on common scales, and save the figure.

    Args:
        plots: The content of each sentence.
        path: The output file. Its suffix selects the format.
    """
    layouts = [_compute_layout(plot) for plot in plots]
    subplot_heights = []
    for plot, layout in zip(plots, layouts, strict=True):
        if layout.nodes:
            subplot_heights.append(_TREE_LEVEL_HEIGHT * (layout.nodes[-1].height + 1))
        if plot.surprisals:
            subplot_heights.append(_BAR_CHART_HEIGHT)
    width = max(layout.boundaries[-1] for layout in layouts)
    figure_size = (width + 1, sum(subplot_heights) + _SUBPLOT_PADDING * len(subplot_heights))
    max_surprisal = max(max(plot.surprisals, default=1.0) for plot in plots)

    with rc_context(LITERAL_TEXT_STYLE):
        figure = Figure(figure_size, layout="constrained")
        subplots = iter(
            figure.subplots(len(subplot_heights), height_ratios=subplot_heights, squeeze=False)[:, 0]
        )
        for number, (plot, layout) in enumerate(zip(plots, layouts, strict=True), 1):
            axes = next(subplots)
            if len(plots) > 1:
                set_panel_title(axes, plot.title or f"Sentence {number}")
            if layout.nodes:
                _draw_tree(axes, layout.nodes)
            if plot.surprisals:
                _draw_surprisals(next(subplots) if layout.nodes else axes, plot, layout, max_surprisal)
        for axes in figure.axes:
            axes.set_xlim(0, width)
        save_figure(figure, path)


def set_panel_title(axes: Axes, title: str) -> None:
    """Label one sentence of several."""
    axes.set_title(replace_control_characters(title), loc="left", fontsize=10, fontweight="bold")


def save_figure(figure: Figure, path: str) -> None:
    """Save `figure`, at a lower resolution if it is very large."""
    figure.savefig(path, dpi=min(_MAX_DPI, _MAX_SIDE_PIXELS / max(figure.get_size_inches())))


def _compute_layout(plot: SentencePlot) -> _SentenceLayout:
    leaves = get_words(parse_tree(plot.tree)) if plot.tree else plot.words
    boundaries = list(accumulate(map(compute_column_width, leaves), initial=0.0))
    return _SentenceLayout(leaves, boundaries, _position_nodes(plot.tree, boundaries) if plot.tree else [])


def compute_column_width(word: str) -> float:
    """Return the inches that `word` needs, with its padding."""
    character_count = min(max(len(word), _MIN_COLUMN_CHARACTERS), _MAX_COLUMN_CHARACTERS)
    return _WORD_PADDING + _CHARACTER_WIDTH * character_count


def _position_nodes(tree: str, boundaries: Sequence[float]) -> list[_Node]:
    """Center each leaf in its column and each nonterminal above its children. Returns nodes in postorder."""
    nodes = []
    leaf_centers = ((left + right) / 2 for left, right in pairwise(boundaries))
    children_stack: list[list[_Node]] = [[]]
    for action_type, label in parse_tree(tree):
        if action_type is ActionType.OPEN:
            children_stack.append([])
            continue
        if action_type is ActionType.WORD:
            node = _Node(label, next(leaf_centers), 0)
        else:
            children = children_stack.pop()
            height = 1 + max(child.height for child in children)
            node = _Node(label, (children[0].x + children[-1].x) / 2, height, children)
        nodes.append(node)
        children_stack[-1].append(node)
    return nodes


def _draw_tree(axes: Axes, nodes: Sequence[_Node]) -> None:
    for node in nodes:
        label, color = replace_control_characters(node.label), "C0" if node.children else "k"
        axes.text(node.x, node.height, label, ha="center", va="center", color=color)
        for child in node.children:
            # An edge runs diagonally into the child's column, and then straight down.
            xs, ys = [node.x, child.x, child.x], [node.height - 0.25, node.height - 0.7, child.height + 0.28]
            axes.plot(xs, ys, color="0.55", linewidth=0.8)
    axes.set_ylim(-0.4, nodes[-1].height + 0.4)
    axes.set_axis_off()


def _draw_surprisals(axes: Axes, plot: SentencePlot, layout: _SentenceLayout, max_surprisal: float) -> None:
    """Draw one bar per word, centered below all leaves that the word was split into."""
    boundary_by_offset = dict(zip(_compute_offsets(layout.leaves), layout.boundaries, strict=True))
    word_extents = list(pairwise(boundary_by_offset[offset] for offset in _compute_offsets(plot.words)))
    centers = [(left + right) / 2 for left, right in word_extents]
    bars = axes.bar(centers, plot.surprisals, _BAR_WIDTH)
    axes.bar_label(bars, fmt="%.1f", fontsize=8)
    axes.set_xticks(centers, list(map(replace_control_characters, plot.words)))
    axes.set(ylabel="bits", ylim=(0, 1.15 * max_surprisal))
    axes.spines[["top", "right"]].set_visible(False)


def _compute_offsets(words: Sequence[str]) -> list[int]:
    """Return the character offsets of the word boundaries, invariant to bracket escapes and normalization."""
    return list(accumulate((count_nfd_characters(escape_brackets(word)) for word in words), initial=0))


def replace_control_characters(text: str) -> str:
    """Replace the characters that a figure cannot contain with U+FFFD."""
    return _CONTROL_CHARACTER.sub("\N{REPLACEMENT CHARACTER}", text)
