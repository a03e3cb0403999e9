"""Compute the measures of a tree model from the beam after each word."""

import math
from collections.abc import Collection

import numpy as np

from ...models.set.configuration_set import SETConfig
from .beams import SentenceBeams


def compute_beam_measures(
    beams: SentenceBeams, names: Collection[str], config: SETConfig
) -> dict[str, np.ndarray]:
    """Return the measures in `names` that depend only on `beams`, with one row for each word."""
    measures = {
        name: values if name == "hidden_state" else values[:, 0]
        for name, values in beams.state_measures.items()
    }
    nonterminal_ids = beams.nonterminal_ids
    if "action_count" in names:
        measures["action_count"] = beams.compute_expected_sums(np.count_nonzero(nonterminal_ids, 2))
    if "open_nonterminals" in names:
        level_changes = np.where(nonterminal_ids < config.closing_ids.start, nonterminal_ids > 0, -1).sum(2)
        measures["open_nonterminals"] = beams.compute_expected_sums(level_changes, is_cumulative=True)
    if "parse_entropy" in names:
        probs = beams.compute_posteriors()
        measures["parse_entropy"] = (probs * np.log2(1 / np.where(probs > 1e-300, probs, 1))).sum(1)
    if has_surprisal_parts(names):
        prefix_log_probs = np.logaddexp.reduce(beams.scores[beams.word_ends], axis=1)
        pruned_log_ratios = np.add.reduceat(beams.pruned_log_ratios, beams.first_rows)[:-1]
        raw_log_probs = np.diff(prefix_log_probs, prepend=0.0) + pruned_log_ratios
        syntactic = beams.compute_expected_sums(beams.lexical_log_probs) - raw_log_probs
        measures["syntactic_surprisal"] = syntactic / math.log(2)
        # The word-boundary correction is lexical.
        measures["lexical_surprisal"] = -(beams.compute_word_log_probs() + syntactic) / math.log(2)
    return {name: values for name, values in measures.items() if name in names}


def has_surprisal_parts(names: Collection[str]) -> bool:
    """Return whether a measure in `names` requires `SentenceBeams.lexical_log_probs`."""
    return "syntactic_surprisal" in names or "lexical_surprisal" in names
