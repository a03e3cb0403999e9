import pytest
import torch

from hf_syntax.models.parser.chart import Chart
from hf_syntax.models.parser.viterbi import backtrack_best_derivation, fill_viterbi_charts
from tests.support.tiny import DEVICES


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mean_score", [-6.0, -1.0, 2.0])
@pytest.mark.parametrize("word_counts", [[1], [1, 2], [7, 1, 19, 2, 3, 12, 19]])
def test_viterbi_batch_matches_chart_of_each_sentence(word_counts, mean_score, device):
    torch.manual_seed(0)
    word_mask = torch.arange(max(word_counts)) < torch.tensor(word_counts)[:, None]
    span_indices = (word_mask[:, :, None] & word_mask[:, None]).triu().flatten().nonzero()[:, 0]
    scores = torch.randn(len(span_indices), 4) + mean_score
    scores[:, 0] = 0
    charts = fill_viterbi_charts(scores.to(device), span_indices.to(device), word_mask.shape)
    sentence_scores = scores.split([count * (count + 1) // 2 for count in word_counts])
    for row, word_count in enumerate(word_counts):
        actual = backtrack_best_derivation(word_count, *(chart[row].numpy(force=True) for chart in charts))
        (expected,) = Chart(sentence_scores[row].numpy(), word_count).decode_derivations(1)
        assert (actual.spans, actual.score) == (expected.spans, pytest.approx(expected.score))
