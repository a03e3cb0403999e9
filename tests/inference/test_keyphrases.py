from random import Random

import numpy as np
import pytest
import torch

from hf_syntax import InputError
from hf_syntax.corpora.documents import Document
from hf_syntax.inference.keyphrases import select_spans
from hf_syntax.tokenization.keyphrases import CandidateSpans, iter_span_windows
from scripts.benchmarks.baseline_tagger import BaselineTagger
from tests.support.causal_lm import TEXTS
from tests.support.downstream import make_random_extractor
from tests.support.tiny import MODEL_TYPES

DOCUMENTS = [Document.from_text("", text) for text in (" ".join(TEXTS[:4]), "", "One", "a \u200b b " * 40)]


def compute_span_probabilities(extractor):
    return np.concatenate(
        [scores for _, sentences in extractor.score_documents(DOCUMENTS) for _, scores in sentences]
    )


@pytest.mark.parametrize("model_type", [*MODEL_TYPES, "electra", "mpnet", "deberta-v2", "albert"])
def test_extractor_matches_reference_with_all_layers_and_padded_crops(model_type, tmp_path):
    extractor = make_random_extractor(tmp_path, model_type)
    sentences = [words for document in DOCUMENTS for words in document.get_words()]
    expected = np.concatenate(
        [scores for _, scores in BaselineTagger(extractor, str(tmp_path)).score_sentences(sentences)]
    )
    np.testing.assert_allclose(compute_span_probabilities(extractor), expected, atol=1e-5)
    assert expected.std() > 0.02
    assert extractor.model.classifier.channels == 6


@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires CUDA")
def test_extractor_cuda_matches_cpu(tmp_path):
    extractor = make_random_extractor(tmp_path, device="cpu")
    expected = compute_span_probabilities(extractor)
    extractor.model.cuda()
    np.testing.assert_allclose(compute_span_probabilities(extractor), expected, atol=2e-3)


def test_extractor_threshold_above_one_raises(tmp_path):
    with pytest.raises(InputError, match=r"`threshold` \(90\) must be a probability"):
        next(make_random_extractor(tmp_path).extract(DOCUMENTS, threshold=90))


@pytest.mark.parametrize("seed", range(20))
def test_span_windows_contain_every_candidate_exactly_once(seed):
    rng = Random(seed)
    offsets = np.cumsum([1, *rng.choices([1, 1, 2, 4, 12], k=rng.randrange(70))]).tolist()
    encoding = {"input_ids": list(range(offsets[-1] + 1)), "word_starts": offsets[:-1]}
    spans = CandidateSpans.from_encoding(encoding, 5, 10)
    assert spans.words.tolist() == [
        [start, end]
        for start in range(len(offsets))
        for end in range(start + 2, min(start + 6, len(offsets)))
        if offsets[end] - offsets[start] <= 10
    ]
    span_indices = []
    for window in iter_span_windows([spans], 64, 10):
        assert window["input_ids"][0] == 0
        assert len(window["input_ids"]) <= 65
        for span_index, start in zip(window["spans"], window["starts"], strict=True):
            start_word, end_word = spans.words[span_index]
            span_ids = window["input_ids"][start : start + spans.widths[span_index]]
            assert span_ids == list(range(offsets[start_word], offsets[end_word]))
            span_indices.append(span_index)
    assert sorted(span_indices) == list(range(len(spans.words)))


def test_select_spans_overlap_prefers_width_then_probability():
    word_spans = np.array([[0, 2], [1, 3], [3, 5], [4, 6], [6, 8]])
    token_spans = np.array([[0, 2], [1, 4], [4, 6], [5, 7], [7, 9]])
    scores = np.array([0.99, 0.91, 0.92, 0.93, 0.9])
    assert select_spans(CandidateSpans([], word_spans, token_spans), scores, 0.9) == [1, 3]
