"""The two benchmarks of UCPhrase (Gu et al.): sentence-level tagging and document-level key phrases."""

from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from ..corpora.benchmarks.keyphrases import GoldKeyphrases, KeyphraseLevel, stem_phrase
from ..corpora.documents import Document
from ..inference.keyphrases import KeyphraseExtractor, ScoredSpans
from ..utils.distributed import distributed_map
from ..utils.progress import track_progress

CANDIDATES_PER_DOCUMENT = 18.3  # Gu et al. compare systems on KP20k at this mean number of predictions.


def compute_keyphrase_outcome(
    extractor: KeyphraseExtractor,
    gold: GoldKeyphrases,
    candidates_per_document: float = CANDIDATES_PER_DOCUMENT,
    *,
    progress: bool = False,
) -> np.ndarray:
    """Tag the texts of a benchmark, and count the correct phrases.

    At the sentence level, phrases are compared by their character offsets. At the document level, they are
    compared by their stems.

    Args:
        extractor: The tagger to evaluate.
        gold: The texts, and each annotator's phrases.
        candidates_per_document: At the document level, the threshold is set to give this mean number of
            predicted phrases.
        progress: Whether to show a progress bar.

    Returns:
        `(text_count, 3)`: the numbers of matched, predicted and gold phrases. They are summed over the
        annotators, so a prediction is counted once for each annotator.
    """
    if gold.level == "sentence":
        predictions = _predict_spans(extractor, gold.documents, progress)
        references = gold.phrases
    else:
        predictions = _predict_stems(extractor, gold.documents, candidates_per_document, progress)
        # Gold phrases of one word are excluded, because every candidate span has at least two words.
        references = [[[phrase for phrase in phrases if " " in phrase]] for (phrases,) in gold.phrases]
    rows = []
    for predicted, annotations in zip(predictions, references, strict=True):
        counts = [
            (len(predicted.intersection(phrases)), len(predicted), len(phrases)) for phrases in annotations
        ]
        rows.append(np.sum(counts, axis=0))
    return np.array(rows)


def compute_keyphrase_scores(outcome: np.ndarray, level: KeyphraseLevel) -> dict[str, float]:
    """Compute the metrics of a benchmark, from 0 to 100.

    Args:
        outcome: The result of `compute_keyphrase_outcome`, or a resample of its rows.
        level: The level of the benchmark.

    Returns:
        `precision`, `recall`, `f1` and the main `score`, which is `f1` for sentences. For documents it is
        `macro_recall`, because authors list only a few of their phrases, and `candidates` is the mean number
        of predicted phrases.
    """
    matched_count, predicted_count, gold_count = outcome.sum(0).tolist()
    scores = {
        "precision": 100 * matched_count / max(predicted_count, 1),
        "recall": 100 * matched_count / max(gold_count, 1),
        "f1": 200 * matched_count / max(predicted_count + gold_count, 1),
    }
    if level == "sentence":
        return {"score": scores["f1"]} | scores
    matched_counts, _, gold_counts = outcome[outcome[:, 2] > 0].T
    macro_recall = 100 * float(np.sum(matched_counts / gold_counts)) / max(len(gold_counts), 1)
    return {
        "score": macro_recall,
        "macro_recall": macro_recall,
        **scores,
        "candidates": predicted_count / len(outcome),
    }


def _predict_spans(
    extractor: KeyphraseExtractor, documents: Sequence[Document], progress: bool
) -> list[set[Any]]:
    """Return the `(start, end)` character offsets of the extracted phrases of each document."""

    def extract_shard(shard: Sequence[Document]) -> Iterable[set[Any]]:
        results = extractor.extract(track_progress(shard, len(shard), progress, unit="texts"))
        return ({(phrase.start, phrase.end) for phrase in phrases} for phrases in results)

    return distributed_map(extract_shard, documents)


def _predict_stems(
    extractor: KeyphraseExtractor,
    documents: Sequence[Document],
    candidates_per_document: float,
    progress: bool,
) -> list[set[Any]]:
    """Return the stemmed phrases of each document that exceed one threshold for all documents."""

    def score_shard(shard: Sequence[Document]) -> Iterable[dict[str, float]]:
        results = extractor.score_documents(track_progress(shard, len(shard), progress, unit="texts"))
        return (
            _compute_stem_scores(document.get_words(), scored_spans) for document, scored_spans in results
        )

    document_scores = distributed_map(score_shard, documents)
    sorted_scores = np.sort([score for scores in document_scores for score in scores.values()])[::-1]
    candidate_count = round(candidates_per_document * len(documents))
    threshold = sorted_scores[candidate_count] if candidate_count < len(sorted_scores) else -1
    return [{stem for stem, score in scores.items() if score > threshold} for scores in document_scores]


def _compute_stem_scores(sentences: list[list[str]], scored_spans: Iterable[ScoredSpans]) -> dict[str, float]:
    """Map each stemmed phrase to the maximum probability of its occurrences."""
    occurrences = [
        (stem_phrase(words[start:end]), score)
        for words, (spans, scores) in zip(sentences, scored_spans, strict=True)
        for (start, end), score in zip(spans.words.tolist(), scores.tolist(), strict=True)
    ]
    return dict(sorted(occurrences, key=itemgetter(1)))  # The last value of a repeated key is its maximum.
