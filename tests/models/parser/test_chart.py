from collections import Counter
from functools import cache
from itertools import pairwise, product

import numpy as np
import pytest

from hf_syntax.corpora.constituency.brackets import build_tree, collapse_unary_chains, extract_spans
from hf_syntax.corpora.constituency.treebank import read_trees
from hf_syntax.models.parser.chart import Chart
from tests.support.tiny import TREES


@cache
def enumerate_trees(start, end, label_count):
    """Return all trees whose root spans `start` to `end`, each as a tuple of labeled spans in preorder."""
    descendants = [()] if end - start == 1 else list(iter_descendants(start, end, label_count))
    return [((start, end, label), *spans) for label in range(1, label_count + 1) for spans in descendants]


def iter_descendants(start, end, label_count):
    """Yield the spans below the root, for each way to split it into at least two children."""
    for split_mask in product((False, True), repeat=end - start - 1):
        splits = [index for index, is_split in enumerate(split_mask, start + 1) if is_split]
        if splits:
            subtrees = (
                enumerate_trees(left, right, label_count) + [()] * (right - left == 1)
                for left, right in pairwise([start, *splits, end])
            )
            yield from (sum(children, ()) for children in product(*subtrees))


def sample_scores(word_count, label_count, seed):
    """Return random span scores, and the score of every tree."""
    spans = [(start, end) for start in range(word_count) for end in range(start + 1, word_count + 1)]
    scores = np.random.default_rng(seed).normal(size=(len(spans), 1 + label_count)).astype("float32")
    scores[:, 0] = 0
    span_scores = dict(zip(spans, scores.tolist(), strict=True))
    return scores, {
        tree: sum(span_scores[start, end][label] for start, end, label in tree)
        for tree in enumerate_trees(0, word_count, label_count)
    }


def convert_to_trees(derivations):
    return [tuple(map(tuple, derivation.spans)) for derivation in derivations]


@pytest.mark.parametrize(("word_count", "label_count"), [(1, 3), (2, 2), (3, 3), (4, 2), (5, 1)])
@pytest.mark.parametrize("tree_count", [1, 7, 300])
def test_chart_k_best_matches_enumeration(word_count, label_count, tree_count):
    scores, tree_scores = sample_scores(word_count, label_count, seed=tree_count)
    derivations = Chart(scores, word_count).decode_derivations(tree_count)
    expected_trees = sorted(tree_scores, key=tree_scores.get, reverse=True)[:tree_count]
    assert convert_to_trees(derivations) == expected_trees
    expected_scores = [tree_scores[tree] for tree in expected_trees]
    assert [derivation.score for derivation in derivations] == pytest.approx(expected_scores)


def test_chart_sampling_with_large_count_returns_each_tree_once():
    scores, tree_scores = sample_scores(3, 2, seed=0)
    derivations = Chart(scores, 3, np.random.default_rng(0)).decode_derivations(10_000)
    assert sorted(convert_to_trees(derivations)) == sorted(tree_scores)


@pytest.mark.slow
def test_chart_sampling_matches_distribution_without_replacement():
    scores, tree_scores = sample_scores(3, 1, seed=1)
    first_probabilities = np.exp(list(tree_scores.values()))
    first_probabilities /= first_probabilities.sum()
    odds = first_probabilities / (1 - first_probabilities)
    second_probabilities = first_probabilities * (odds.sum() - odds)
    chart, sample_count = Chart(scores, 3, np.random.default_rng(0)), 1500
    pairs = [convert_to_trees(chart.decode_derivations(2)) for _ in range(sample_count)]
    for index, probabilities in enumerate((first_probabilities, second_probabilities)):
        counts, expected_counts = Counter(pair[index] for pair in pairs), sample_count * probabilities
        residuals = np.array([counts[tree] for tree in tree_scores]) - expected_counts
        chi_squared = (residuals**2 / expected_counts).sum()
        assert chi_squared < 2 * len(tree_scores)


def test_build_tree_from_spans_restores_tree():
    unary_tree = "(S (VP (VP a (NP (X -LRB-)) c)))"
    assert collapse_unary_chains(unary_tree) == [(0, 3, "S VP VP"), (1, 2, "NP X")]
    for tree, words in [*((row.tree, row.words) for row in read_trees(TREES)), (unary_tree, ["a", "(", "c"])]:
        assert build_tree(collapse_unary_chains(tree), words) == tree
        assert build_tree(extract_spans(tree), words) == tree
