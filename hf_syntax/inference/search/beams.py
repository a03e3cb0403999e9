"""The results of beam search: the beam after each word, with back-pointers."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class ScoredActions(NamedTuple):
    """The token ids of a tree or of its prefix, without `<s>` and `</s>`, and their log-probability."""

    actions: list[int]
    log_prob: float


@dataclass
class SentenceBeams:
    """The beams of one sentence. Row `i` is the beam after token `i`, and the last row has the complete
    trees.

    A beam is sorted by descending score. Scores are conditioned on the preceding sentences of the document.

    Attributes:
        token_ids: The subword tokens of the sentence.
        word_ends: For each word, the row of its last token.
        scores: `(token_count + 1, word_beam)`: the log-probability of each hypothesis, or -inf for none.
        boundary_scores: The same shape: the scores in the previous row, plus the log-probability of a word
            boundary if that correction is applied.
        parent_ranks: The same shape: the index of each hypothesis's prefix in the previous row.
        nonterminal_ids: `(token_count + 1, word_beam, max_count)`: the actions between that prefix and the
            token, padded with 0.
        lexical_log_probs: `(token_count + 1, word_beam)`: the log-probability of the token given the actions
            before it and, for a word's first token, given that a token follows. It is 0 unless requested.
        pruned_log_ratios: `(token_count + 1,)`: the log of each row's probability before pruning, minus that
            after it. Only a search with a frozen backbone knows it, and it is 0 for the others.
        state_measures: `(word_count, size)`: the results of a `StateProbe` for the beam after each word.
    """

    token_ids: list[int]
    word_ends: list[int]
    scores: np.ndarray
    boundary_scores: np.ndarray
    parent_ranks: np.ndarray
    nonterminal_ids: np.ndarray
    lexical_log_probs: np.ndarray
    pruned_log_ratios: np.ndarray
    state_measures: dict[str, np.ndarray]

    @property
    def first_rows(self) -> list[int]:
        """The row of each word's first token, and then the last row."""
        return [0, *(end + 1 for end in self.word_ends)]

    def compute_word_log_probs(self) -> list[float]:
        """Return the log-probability of each word, conditioned on the preceding words."""
        differences = np.diff(np.logaddexp.reduce(self.boundary_scores[self.first_rows], axis=1))
        return (differences + np.add.reduceat(self.pruned_log_ratios, self.first_rows)[:-1]).tolist()

    def compute_log_prob(self) -> float:
        """Return the log of the summed probability of the complete trees, and of those known to be pruned."""
        return float(np.logaddexp.reduce(self.scores[-1]) + self.pruned_log_ratios.sum())

    def compute_posteriors(self) -> np.ndarray:
        """Return `(word_count, word_beam)`: the probability of each hypothesis, given the words so far."""
        scores = self.scores[self.word_ends]
        return np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))

    def compute_expected_sums(self, values: np.ndarray, *, is_cumulative: bool = False) -> np.ndarray:
        """Sum `values`, shaped as `scores`, along each hypothesis, and average over the beam after each word.

        The sum covers the rows of that word or, if `is_cumulative`, all rows up to it.
        """
        sums, first_rows = values.astype(np.float64), set(self.first_rows)
        for row in range(1, len(self.token_ids)):
            if is_cumulative or row not in first_rows:
                sums[row] += sums[row - 1, self.parent_ranks[row]]
        return (self.compute_posteriors() * sums[self.word_ends]).sum(1)

    def get_hypotheses(self, word_index: int | None = None) -> list[ScoredActions]:
        """Return the beam after the word at `word_index`, or by default the complete trees, best first."""
        last_row = len(self.token_ids) if word_index is None else self.word_ends[word_index]
        scores, nonterminal_ids = self.trace_back(last_row)
        # (hypothesis_count, row_count, max_count + 1): the nonterminals and the token of each row, or -1
        actions = np.full((len(scores), last_row + 1, nonterminal_ids.shape[2] + 1), -1)
        actions[..., :-1] = np.where(nonterminal_ids > 0, nonterminal_ids, -1)
        actions[..., -1] = [*self.token_ids, -1][: last_row + 1]
        return [
            ScoredActions(ids[ids >= 0].tolist(), score)
            for ids, score in zip(actions, scores.tolist(), strict=True)
        ]

    def trace_back(self, last_row: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the scores in `last_row`, and the `nonterminal_ids` of each hypothesis up to that row."""
        scores = self.scores[last_row, self.scores[last_row] > -np.inf]
        ranks = np.empty((len(scores), last_row + 1), dtype=np.int64)
        ranks[:, last_row] = np.arange(len(scores))
        for row in range(last_row, 0, -1):
            ranks[:, row - 1] = self.parent_ranks[row, ranks[:, row]]
        return scores, self.nonterminal_ids[np.arange(last_row + 1), ranks]
