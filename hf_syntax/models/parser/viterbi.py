"""Decode the best constituency tree of each sentence in a batch, with tensor operations on its device.

The derivations are those of `chart`, which decodes several trees of one sentence on the host.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .chart import Derivation


def fill_viterbi_charts(span_scores: Tensor, span_indices: Tensor, shape: Sequence[int]) -> list[Tensor]:
    """Find the best label and the best split of each span.

    Args:
        span_scores: `(span_count, 1 + label_count)`, as `SpanOutput.span_logits`.
        span_indices: `(span_count,)`, as in `Packing`.
        shape: `(batch_size, word_count)` of the padded batch.

    Returns:
        The arguments of `backtrack_best_derivation` for all sentences, with a leading batch dimension.
    """
    if span_scores.is_mps:  # It has no float64.
        span_scores, span_indices = span_scores.cpu(), span_indices.cpu()
    batch_size, word_count = shape
    size = word_count + 1
    starts, last_words = span_indices // word_count % word_count, span_indices % word_count
    cell_indices = (span_indices // word_count**2 * size + starts) * size + last_words + 1 - starts

    def scatter_spans(values: Tensor) -> Tensor:
        """Return `(batch_size, start, width)`. No span of a sentence depends on a cell of its padding."""
        return values.new_zeros(batch_size * size**2).scatter_(0, cell_indices, values).view(-1, size, size)

    best_scores, best_labels = span_scores[:, 1:].max(1)
    label_scores, label_ids = scatter_spans(best_scores.double()), scatter_spans(best_labels.int() + 1)
    optional_scores = label_scores.clamp(min=0)
    first_child, first_widths = optional_scores.clone(), torch.zeros_like(label_ids)
    # Indexed by (end, word_count - width), so that the scores of all splits are the sum of two slices.
    remainder = torch.zeros_like(label_scores)
    remainder[:, 1:, word_count - 1] = optional_scores[:, :-1, 1]
    for width in range(2, size):
        count = size - width
        splits = first_child[:, :count, 1:width] + remainder[:, width:, count:word_count]
        children, first_widths[:, :count, width] = splits.max(2)
        first_child[:, :count, width] = children + label_scores[:, :count, width]
        remainder[:, width:, count - 1] = children + optional_scores[:, :count, width]
    tree_scores = first_child[:, 0]
    tree_scores[:, 1] = label_scores[:, 0, 1]  # The root has a label even if it is a single word.
    return [tree_scores, label_ids, label_scores > 0, first_widths + 1]


def backtrack_best_derivation(
    word_count: int,
    tree_scores: np.ndarray,
    label_ids: np.ndarray,
    prefers_label: np.ndarray,
    first_widths: np.ndarray,
) -> Derivation:
    """Follow the backpointers of one sentence.

    Args:
        word_count: The length of the sentence.
        tree_scores: By width, the score of the best tree that starts at the first word.
        label_ids: By start and width, the best label.
        prefers_label: By start and width, whether that label scores higher than none.
        first_widths: By start and width, the width of the first child in the best split.

    Returns:
        The best tree.
    """
    spans, stack = [], [(0, word_count, True)]
    while stack:
        start, width, requires_label = stack.pop()
        if requires_label or prefers_label[start, width]:
            spans.append([start, start + width, int(label_ids[start, width])])
        if width > 1:
            first_width = int(first_widths[start, width])
            stack += [
                (start + first_width, width - first_width, False),
                (start, first_width, first_width > 1),
            ]
    return Derivation(float(tree_scores[word_count]), spans)
