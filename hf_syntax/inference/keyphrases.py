"""Extract key phrases from documents, by classifying the attention map of each candidate span."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, islice, tee
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

from ..corpora.documents import Document
from ..errors import InputError
from ..models.keyphrase.attention import compute_attention_maps
from ..models.keyphrase.model import KeyphraseTagger
from ..tokenization.keyphrases import CandidateSpans, iter_span_windows
from ..tokenization.subwords import encode_words
from ..utils.batching import iter_batch_indices
from ..utils.model_modes import check_finite, use_eval_mode
from ..utils.progress import track_progress

_SPAN_BATCH_SIZE = 2048
# Enough sentences to sort into batches of similar length. Their crops take about 200 MB.
_SENTENCE_CHUNK_SIZE = 512

ScoredSpans = tuple[CandidateSpans, np.ndarray]  # The spans of a sentence, and their probabilities.


class Keyphrase(NamedTuple):
    """One occurrence of a key phrase.

    Attributes:
        start: The offset of its first character in the document.
        end: The offset after its last character.
        text: The document's text from `start` to `end`.
        score: The probability that the span is a key phrase.
    """

    start: int
    end: int
    text: str
    score: float


class SpanCrops:
    """The classifier's input for each candidate span: the square of the attention maps over its tokens.

    Spans are indexed consecutively over all sentences. Crops are stored by width, so they need no padding.

    Args:
        model: The tagger whose encoder computes the attention maps.
        sentences: The candidate spans of each sentence.
        progress: Whether to show a progress bar.
    """

    def __init__(
        self, model: KeyphraseTagger, sentences: Sequence[CandidateSpans], progress: bool = False
    ) -> None:
        config, device = model.config, model.device
        self._widths = np.concatenate([spans.widths for spans in sentences])
        self._rows = np.zeros_like(self._widths)  # The row of each span in the tensor for its width.
        self._crops_by_width: dict[int, Tensor] = {}
        for width, span_count in sorted(Counter(self._widths.tolist()).items()):
            self._rows[self._widths == width] = np.arange(span_count)
            self._crops_by_width[width] = torch.empty(
                span_count, width, width, model.classifier.channels, dtype=model.dtype, device=device
            )

        windows = list(iter_span_windows(sentences, config.window, config.max_pieces))
        batches = [[windows[index] for index in batch] for batch in iter_batch_indices(windows, device.type)]
        with use_eval_mode(model.encoder):
            for batch in track_progress(batches, len(batches), progress, unit="batches"):
                sequences = [torch.tensor(window["input_ids"]) for window in batch]
                input_ids = pad_sequence(sequences, batch_first=True, padding_value=-1).to(device)
                attention_mask = (input_ids >= 0).long()
                self._store_crops(
                    compute_attention_maps(model.encoder, input_ids.clamp(min=0), attention_mask),
                    span_indices=np.concatenate([window["spans"] for window in batch]),
                    window_indices=np.repeat(
                        np.arange(len(batch)), [len(window["spans"]) for window in batch]
                    ),
                    starts=np.concatenate([window["starts"] for window in batch]),
                )

    def get_crops(self, span_indices: ArrayLike) -> tuple[list[Tensor], np.ndarray]:
        """Gather the model's input for some spans.

        Args:
            span_indices: The spans to gather.

        Returns:
            One tensor `(span_count, width, width, channel_count)` for each width that occurs, and
            `span_indices` in the order of these crops, which is the order of the model's logits.
        """
        indices = np.asarray(span_indices)
        groups = {width: indices[self._widths[indices] == width] for width in self._crops_by_width}
        crops = [
            self._crops_by_width[width][self._rows[group]] for width, group in groups.items() if len(group)
        ]
        return crops, np.concatenate(list(groups.values()))

    def predict_probabilities(self, model: KeyphraseTagger, span_indices: np.ndarray) -> np.ndarray:
        """Classify some spans.

        Args:
            model: The tagger whose classifier is applied.
            span_indices: `(span_count,)`: the spans to classify.

        Returns:
            `(span_count,)`: the probability that each span is a key phrase.
        """
        probabilities = np.zeros(len(self._widths))
        sorted_indices = span_indices[np.argsort(self._widths[span_indices], kind="stable")]
        with use_eval_mode(model):
            for start in range(0, len(sorted_indices), _SPAN_BATCH_SIZE):
                crops, indices = self.get_crops(sorted_indices[start : start + _SPAN_BATCH_SIZE])
                logits = model([tensor.to(model.device) for tensor in crops]).logits
                probabilities[indices] = logits.cpu().double().sigmoid().numpy()
        return probabilities[span_indices]

    def _store_crops(
        self, attention_maps: Tensor, span_indices: np.ndarray, window_indices: np.ndarray, starts: np.ndarray
    ) -> None:
        """Copy each span's crop from the map of its window, in which it begins at its entry of `starts`."""
        for width, crops in self._crops_by_width.items():
            if (has_width := self._widths[span_indices] == width).any():
                # (batch_size, start, width, width, channel_count): a view of every square on the diagonal.
                squares = attention_maps.unfold(1, width, 1).unfold(2, width, 1)
                squares = squares.diagonal(0, 1, 2).permute(0, 4, 2, 3, 1)
                rows = self._rows[span_indices[has_width]]
                crops[rows] = squares[window_indices[has_width], starts[has_width]].to(crops.dtype)


class KeyphraseExtractor:
    """Applies a `KeyphraseTagger` to documents.

    Args:
        model: The tagger.
        tokenizer: The tokenizer of its encoder.
    """

    def __init__(self, model: KeyphraseTagger, tokenizer: PreTrainedTokenizerBase) -> None:
        self.model = model
        self.tokenizer = tokenizer

    def extract(
        self, documents: Iterable[Document], threshold: float | None = None
    ) -> Iterator[list[Keyphrase]]:
        """Extract key phrases lazily.

        Args:
            documents: The documents to tag.
            threshold: The probability that a phrase must exceed. Defaults to `model.config.threshold`.

        Yields:
            The phrases of each document, which do not overlap, in the order of the text.

        Raises:
            InputError: `threshold` is not between 0 and 1.
        """
        threshold = self.model.config.threshold if threshold is None else threshold
        if not 0 <= threshold <= 1:
            raise InputError(f"`threshold` ({threshold}) must be a probability, from 0 to 1")
        for document, sentences in self.score_documents(documents):
            phrases = []
            for word_offsets, (spans, scores) in zip(document.sentences, sentences, strict=True):
                for span_index in select_spans(spans, scores, threshold):
                    start_word, end_word = spans.words[span_index]
                    start, end = word_offsets[start_word][0], word_offsets[end_word - 1][1]
                    phrases.append(Keyphrase(start, end, document.text[start:end], float(scores[span_index])))
            yield phrases

    def score_documents(self, documents: Iterable[Document]) -> Iterator[tuple[Document, list[ScoredSpans]]]:
        """Compute the probability of every candidate span lazily.

        Args:
            documents: The documents to score.

        Yields:
            Each document, with the scored spans of each of its sentences.
        """
        input_documents, output_documents = tee(documents)
        scored_spans = self._score_sentences(
            words for document in input_documents for words in document.get_words()
        )
        for document in output_documents:
            yield document, list(islice(scored_spans, len(document.sentences)))

    def find_candidates(self, sentences: Sequence[Sequence[str]]) -> list[CandidateSpans]:
        """List the spans that are within the model's limits on the number of words and tokens.

        Args:
            sentences: The words of each sentence.

        Returns:
            The candidate spans of each sentence.
        """
        config = self.model.config
        return [
            CandidateSpans.from_encoding(encoding, config.max_words, config.max_pieces)
            for encoding in encode_words(self.tokenizer, sentences)
        ]

    def _score_sentences(self, sentences: Iterable[Sequence[str]]) -> Iterator[ScoredSpans]:
        for chunk in batched(sentences, _SENTENCE_CHUNK_SIZE, strict=False):
            candidates = self.find_candidates(chunk)
            ends = np.cumsum([len(spans.words) for spans in candidates])
            scores = SpanCrops(self.model, candidates).predict_probabilities(self.model, np.arange(ends[-1]))
            yield from zip(candidates, np.split(check_finite(scores), ends[:-1]), strict=True)


def select_spans(spans: CandidateSpans, scores: np.ndarray, threshold: float) -> list[int]:
    """Greedily select spans that do not overlap, preferring more tokens and then a higher probability.

    Args:
        spans: The candidate spans of one sentence.
        scores: `(span_count,)`: their probabilities.
        threshold: The probability that a span must exceed.

    Returns:
        The indices of the selected spans, in ascending order.
    """
    indices = np.flatnonzero(scores > threshold)
    selected_indices = []
    covered_words: set[int] = set()
    for index in indices[np.lexsort((-scores[indices], -spans.widths[indices]))].tolist():
        if covered_words.isdisjoint(word_indices := range(*spans.words[index])):
            covered_words.update(word_indices)
            selected_indices.append(index)
    return sorted(selected_indices)
