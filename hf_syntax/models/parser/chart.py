"""Decode the k best constituency trees from span scores, or sample k trees without replacement.

A tree's score is the sum of the scores of its constituents. Each tree has exactly one derivation: a
constituent splits into its first child and the remainder, and only a remainder or a single word may be
unlabeled. Distinct derivations are therefore distinct trees.

A beam of k derivations is expanded top-down. The inside scores of the chart give the exact score of each
derivation's best completion, so none of the k best is pruned. With Gumbel noise, the same procedure is
stochastic beam search (Kool et al. 2019).
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Derivation(NamedTuple):
    """A tree and its score.

    Attributes:
        score: The sum of the scores of `spans`.
        spans: `[start, end, label_id]` of each constituent, in preorder. `end` is exclusive.
    """

    score: float
    spans: list[list[int]]


class Chart:
    """The inside scores of one sentence.

    Args:
        scores: `(span_count, 1 + label_count)`, ordered by first word and then by last word. Label 0 means
            that the span is not a constituent, and has the score 0.
        word_count: The length of the sentence.
        rng: If passed, the chart sums over subtrees and samples. Otherwise it maximizes.
    """

    def __init__(self, scores: np.ndarray, word_count: int, rng: np.random.Generator | None = None) -> None:
        self._scores, self._word_count, self._rng = scores, word_count, rng
        combine = np.logaddexp if rng else np.maximum
        # All tables are indexed by (start, width), except `_remainder`.
        shape = (word_count + 1, word_count + 1)
        first_words, last_words = np.triu_indices(word_count)
        self._span_indices = np.zeros(shape, np.int64)
        self._span_indices[first_words, last_words + 1 - first_words] = np.arange(len(scores))
        self._label = np.take(combine.reduce(scores[:, 1:], axis=1, dtype=np.float64), self._span_indices)
        self._optional_label = combine(self._label, 0.0)

        self._children, self._first_child = np.zeros(shape), np.zeros(shape)
        # Indexed by (end, width), so that the scores of all splits of a span are the sum of two slices.
        self._remainder = np.zeros(shape)
        self._first_child[:, 1] = self._optional_label[:, 1]
        self._remainder[1:, 1] = self._optional_label[:-1, 1]
        for width in range(2, word_count + 1):
            span_count = word_count + 1 - width
            splits = self._first_child[:span_count, 1:width] + self._remainder[width:, width - 1 : 0 : -1]
            self._children[:span_count, width] = children = combine.reduce(splits, axis=1)
            self._first_child[:span_count, width] = children + self._label[:span_count, width]
            self._remainder[width:, width] = children + self._optional_label[:span_count, width]

    def decode_derivations(self, count: int) -> list[Derivation]:
        """Decode or sample distinct trees.

        Args:
            count: The number of trees. Fewer are returned only if the sentence has no more.

        Returns:
            The trees by descending score, or in the order in which they were sampled.
        """
        beam = _Beam(count, self._rng)
        # The state of each derivation: its next word, a stack with the ends of its open spans, the index of
        # the top of that stack, and whether the top span must be labeled.
        starts, top_indices = np.zeros(1, np.int64), np.zeros(1, np.int64)
        end_stacks, requires_label = np.full((1, self._word_count + 1), self._word_count), np.ones(1, bool)
        steps = []
        for _ in range(2 * self._word_count - 1):
            widths = end_stacks[np.arange(len(top_indices)), top_indices] - starts
            label_parents, label_ids = beam.expand_derivations(
                self._score_labels(starts, widths, requires_label)
            )
            split_parents, first_widths = beam.expand_derivations(
                self._score_splits(starts[label_parents], widths[label_parents])
            )
            parents = label_parents[split_parents]
            starts, widths = starts[parents], widths[parents]
            top_indices, end_stacks = top_indices[parents], end_stacks[parents]
            steps.append((parents, starts, starts + widths, label_ids[split_parents]))
            is_word = widths == 1
            end_stacks[np.arange(len(top_indices)), top_indices + 1] = starts + first_widths
            starts, requires_label = starts + is_word, first_widths > 1
            top_indices = np.where(is_word, top_indices - 1, top_indices + 1)
        return self._backtrack_derivations(steps)

    def _backtrack_derivations(self, steps: Sequence[tuple[np.ndarray, ...]]) -> list[Derivation]:
        """Follow the backpointers. Each step has the parents, starts, ends and label ids of the beam."""
        beam_indices, reversed_spans = np.arange(len(steps[-1][0])), []
        for parents, *span_fields in reversed(steps):
            reversed_spans.append([values[beam_indices] for values in span_fields])
            beam_indices = parents[beam_indices]
        trees = np.array(reversed_spans[::-1]).transpose(2, 0, 1)  # (derivation_count, step_count, 3)
        starts, ends, label_ids = trees.transpose(2, 0, 1)
        span_scores = self._scores[self._span_indices[starts, ends - starts], label_ids]
        return [
            Derivation(score, spans[spans[:, 2] > 0].tolist())
            for score, spans in zip(span_scores.sum(axis=1, dtype=np.float64).tolist(), trees, strict=True)
        ]

    def _score_labels(self, starts: np.ndarray, widths: np.ndarray, requires_label: np.ndarray) -> np.ndarray:
        """Return each label's score relative to the inside score, `(beam_size, 1 + label_count)`."""
        inside = np.where(requires_label, self._label[starts, widths], self._optional_label[starts, widths])
        scores = self._scores[self._span_indices[starts, widths]] - inside[:, None]
        scores[requires_label, 0] = -np.inf
        return scores

    def _score_splits(self, starts: np.ndarray, widths: np.ndarray) -> np.ndarray:
        """Return the relative score of each width of the first child. A single word has only the width 0."""
        starts, widths, first_widths = starts[:, None], widths[:, None], np.arange(widths.max())
        splits = (
            self._first_child[starts, first_widths] + self._remainder[starts + widths, widths - first_widths]
        )
        is_valid = (first_widths > 0) & (first_widths < widths)
        scores = np.where(is_valid, splits - self._children[starts, widths], -np.inf)
        scores[widths[:, 0] == 1, 0] = 0.0
        return scores


class _Beam:
    """The `size` partial derivations with the best completions, perturbed if there is an `rng`."""

    def __init__(self, size: int, rng: np.random.Generator | None) -> None:
        self._size, self._rng = size, rng
        self._scores, self._priorities = np.zeros(1), np.zeros(1)

    def expand_derivations(self, choice_scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Extend each derivation by each choice, and prune the results to the beam size.

        Args:
            choice_scores: `(beam_size, choice_count)`: the score that each choice adds.

        Returns:
            The parent index and the choice index of each derivation in the new beam.
        """
        scores = priorities = self._scores[:, None] + choice_scores
        if self._rng:
            # Gumbel noise, conditioned on the maximum over the children being the parent's priority.
            perturbed_scores = scores + self._rng.gumbel(size=scores.shape)
            max_scores = perturbed_scores.max(axis=1, keepdims=True)
            with np.errstate(divide="ignore"):
                log_gaps = np.log(-np.expm1(perturbed_scores - max_scores)) - perturbed_scores
            priorities = -np.logaddexp(-self._priorities[:, None], log_gaps)
        priorities = priorities.ravel()
        top_indices = np.argpartition(-priorities, min(self._size, priorities.size) - 1)[: self._size]
        top_indices = top_indices[np.argsort(-priorities[top_indices], kind="stable")]
        top_indices = top_indices[priorities[top_indices] > -np.inf]
        self._scores, self._priorities = scores.ravel()[top_indices], priorities[top_indices]
        return np.divmod(top_indices, choice_scores.shape[1])
