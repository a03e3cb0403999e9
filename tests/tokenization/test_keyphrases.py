from hf_syntax.tokenization.keyphrases import CandidateSpans, iter_span_windows

ENCODING = {"input_ids": [2, 10, 11, 12, 13, 14, 3], "word_starts": [1, 2, 4, 5]}


def test_candidate_spans_respect_word_and_token_limits():
    spans = CandidateSpans.from_encoding(ENCODING, 3, 3)
    assert spans.words.tolist() == [[0, 2], [1, 3], [2, 4]]
    assert spans.tokens.tolist() == [[0, 3], [1, 4], [3, 5]]


def test_iter_span_windows_assigns_each_span_to_one_window():
    windows = iter_span_windows([CandidateSpans.from_encoding(ENCODING, 3, 3)], 4, 3)
    actual = [
        (window["input_ids"], window["spans"].tolist(), window["starts"].tolist()) for window in windows
    ]
    assert actual == [([2, 10, 11, 12, 13], [0], [1]), ([2, 11, 12, 13, 14], [1, 2], [1, 3])]
