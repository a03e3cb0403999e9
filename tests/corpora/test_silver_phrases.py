from collections import Counter
from random import Random

import pytest

from hf_syntax.corpora.silver_phrases import find_silver_spans, read_stop_words


def test_find_silver_spans_repeated_phrases_returns_maximal_spans():
    shared_text = "networks of 2 layers , x- ray scans , state-of-art nets"
    sentences = [
        f"Deep neural {shared_text}".split(),
        f"neural networks and deep Neural {shared_text}".split(),
    ]
    actual = find_silver_spans(sentences, read_stop_words(None, "en"))
    assert [" ".join(sentences[1][start:stop]) for start, stop in sorted(actual[1])] == [
        "deep Neural networks",
        "ray scans",
        "state-of-art nets",
    ]


@pytest.mark.parametrize("seed", range(20))
def test_find_silver_spans_random_text_matches_brute_force(seed):
    rng = Random(seed)
    sentences = ["".join(rng.choices("abc.s", [6, 5, 1, 1, 1], k=rng.randrange(16))) for _ in range(4)]
    sentence_ngrams = [
        {
            (start, end): words[start:end]
            for start in range(len(words))
            for end in range(start + 2, min(start + 5, len(words)) + 1)
        }
        for words in sentences
    ]
    counts = Counter(phrase for ngrams in sentence_ngrams for phrase in ngrams.values())
    maximal_phrases = []
    for phrase in sorted(counts, key=len, reverse=True):
        is_subphrase = any(phrase in longer_phrase for longer_phrase in maximal_phrases)
        if counts[phrase] > 1 and not set(phrase) & set(".s") and not is_subphrase:
            maximal_phrases.append(phrase)
    assert find_silver_spans(list(map(list, sentences)), {"s"}) == [
        {span for span, phrase in ngrams.items() if phrase in maximal_phrases} for ngrams in sentence_ngrams
    ]
