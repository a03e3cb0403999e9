import pytest

from hf_syntax.corpora.benchmarks.keyphrases import GoldKeyphrases
from hf_syntax.corpora.documents import Document
from hf_syntax.evaluation.keyphrases import compute_keyphrase_outcome, compute_keyphrase_scores
from hf_syntax.inference.keyphrases import KeyphraseExtractor
from tests.support.downstream import make_random_extractor


class LookupExtractor(KeyphraseExtractor):
    """Looks up the probability of each span by its text. The default is 0."""

    def __init__(self, directory, probabilities):
        extractor = make_random_extractor(directory)
        super().__init__(extractor.model, extractor.tokenizer)
        self.probabilities = probabilities

    def score_documents(self, documents):
        for document, scored_spans in super().score_documents(documents):
            for words, (spans, scores) in zip(document.get_words(), scored_spans, strict=True):
                scores[:] = [
                    self.probabilities.get(" ".join(words[start:end]), 0) for start, end in spans.words
                ]
            yield document, scored_spans


def test_keyphrase_outcome_sentence_level_sums_counts_over_annotators(tmp_path):
    annotations = [[(0, 3), (6, 9)], [(0, 5)], [(0, 3), (4, 7)]]
    gold = GoldKeyphrases("sentence", [Document.from_text("", "a b c d e")], [annotations])
    outcome = compute_keyphrase_outcome(LookupExtractor(tmp_path, {"a b": 1, "d e": 1}), gold)
    assert outcome.tolist() == [[3, 6, 5]]
    expected = {"score": 600 / 11, "precision": 50, "recall": 60, "f1": 600 / 11}
    assert compute_keyphrase_scores(outcome, "sentence") == expected


def test_keyphrase_outcome_document_level_uses_one_threshold_for_candidate_count(tmp_path):
    probabilities = {"x nets": 0.2, "x net": 0.9, "x nets y": 0.8, "net z": 0.7, "p q": 0.6, "q r": 0.5}
    documents = [Document.from_text("", text) for text in ("x net z x nets y", "p q r")]
    gold = GoldKeyphrases("document", documents, [[["x net", "x", "u v", "v w"]], [["p q", "q r"]]])
    outcome = compute_keyphrase_outcome(LookupExtractor(tmp_path, probabilities), gold, 2)
    assert outcome.tolist() == [[1, 3, 3], [1, 1, 2]]
    scores = compute_keyphrase_scores(outcome, "document")
    assert (scores["macro_recall"], scores["recall"], scores["candidates"]) == pytest.approx((250 / 6, 40, 2))
