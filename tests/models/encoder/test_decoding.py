from random import Random
from unittest import mock

import networkx
import numpy as np
import pytest

from hf_syntax.corpora.dependency.sentence import find_tree_error
from hf_syntax.models.encoder import decoding
from hf_syntax.models.encoder.decoding import decode_mst, decode_mst_batch
from tests.support.tiny import sample_heads


@pytest.mark.parametrize("seed", range(60))
def test_decode_mst_with_random_scores_matches_networkx(seed):
    rng = np.random.default_rng(seed)
    word_count = int(rng.integers(1, 14))
    # Rounding to one decimal produces ties.
    scores = rng.normal(size=(word_count, word_count + 1)).round(1 if seed % 2 else 6)
    scores[:, 0] += rng.uniform(-2, 2)
    scores[np.arange(word_count), np.arange(word_count) + 1] = -np.inf
    graph = networkx.DiGraph()
    for (word_index, head), score in np.ndenumerate(scores):
        if head != word_index + 1:  # The bonus on non-root arcs makes the best tree have a single root.
            graph.add_edge(head, word_index + 1, weight=score + (100 if head else 0))
    expected_arcs = networkx.maximum_spanning_arborescence(graph).edges
    expected_score = sum(scores[dependent - 1, head] for head, dependent in expected_arcs)

    heads = decode_mst(scores)
    assert find_tree_error(heads) is None
    assert scores[np.arange(word_count), heads].sum() == pytest.approx(expected_score)


@pytest.mark.parametrize("score", [0.0, np.nan])
def test_decode_mst_with_constant_scores_returns_valid_tree(score):
    assert find_tree_error(decode_mst(np.full((1500, 1501), score))) is None


def test_decode_mst_batch_matches_single_sentences_and_contracts_only_non_trees():
    rng, word_counts = np.random.default_rng(0), np.arange(200) % 17 + 1
    scores, sentence_scores = np.full((200, 17, 18), -np.inf), []
    scores[:, :, 0] = 0  # Padding has finite scores too.
    for row, word_count in enumerate(word_counts):
        words = np.arange(word_count)
        sentence_scores.append(row_scores := scores[row, :word_count, : word_count + 1])
        row_scores[:] = rng.normal(size=row_scores.shape)
        # A chain is the deepest tree.
        row_scores[words, words if row % 3 else sample_heads(Random(row), word_count)] += 3.5
        row_scores[words, words + 1] = -np.inf
    with mock.patch.object(decoding, "decode_mst", wraps=decode_mst) as fallback:
        heads = decode_mst_batch(scores, word_counts)
    assert heads.tolist() == [decode_mst(row) + [0] * (17 - len(row)) for row in sentence_scores]
    non_tree_count = sum(find_tree_error(row.argmax(1).tolist()) is not None for row in sentence_scores)
    assert 20 < fallback.call_count == non_tree_count < 180
