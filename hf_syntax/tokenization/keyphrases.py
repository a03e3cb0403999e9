"""Enumerate the candidate spans of a sentence, and split sentences into encoder windows."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class CandidateSpans(NamedTuple):
    """The spans of one sentence that may be phrases. Each is a start index and an exclusive end index.

    Attributes:
        input_ids: The sentence's ids, with [CLS] and without [SEP].
        words: `(span_count, 2)`: the spans as word indices.
        tokens: `(span_count, 2)`: the spans as token indices, where 0 is the token after [CLS].
    """

    input_ids: Sequence[int]
    words: NDArray[np.int64]
    tokens: NDArray[np.int64]

    @classmethod
    def from_encoding(
        cls, encoding: Mapping[str, Sequence[int]], max_words: int, max_pieces: int
    ) -> CandidateSpans:
        """Enumerate the spans of at least two words.

        Args:
            encoding: One result of `encode_words`.
            max_words: The maximum number of words in a span.
            max_pieces: The maximum number of tokens in a span.

        Returns:
            The spans, ordered by start and then by end.
        """
        input_ids = encoding["input_ids"][:-1]
        word_boundaries = np.array([*encoding["word_starts"], len(input_ids)]) - 1
        ends = np.arange(len(word_boundaries))[:, None] + np.arange(2, max_words + 1)  # (start, length)
        is_in_sentence = ends < len(word_boundaries)
        word_spans = np.column_stack([is_in_sentence.nonzero()[0], ends[is_in_sentence]])
        spans = cls(input_ids, word_spans, word_boundaries[word_spans])
        return spans.select(spans.widths <= max_pieces)

    @property
    def widths(self) -> NDArray[np.int64]:
        """The number of tokens in each span."""
        return self.tokens[:, 1] - self.tokens[:, 0]

    def select(self, indices: NDArray[Any]) -> CandidateSpans:
        """Return the spans at `indices`, an integer array or a boolean mask."""
        return CandidateSpans(self.input_ids, self.words[indices], self.tokens[indices])


def iter_span_windows(
    sentences: Sequence[CandidateSpans], window_size: int, overlap: int
) -> Iterator[dict[str, Any]]:
    """Split sentences into overlapping windows, and assign each span to one window that contains it.

    Args:
        sentences: The spans of each sentence.
        window_size: The maximum number of tokens in a window, without [CLS].
        overlap: The number of tokens that adjacent windows share. No span may be wider.

    Yields:
        For each window with a span, its `input_ids`, the indices of its `spans` among those of all sentences,
        and their `starts` in `input_ids`.
    """
    stride, span_offset = window_size - overlap, 0
    for (cls_token_id, *token_ids), _, spans in sentences:
        last_window_index = max(-((window_size - len(token_ids)) // stride), 0)
        window_indices = np.minimum(spans[:, 0] // stride, last_window_index)
        for window_index in sorted(set(window_indices.tolist())):
            span_indices, start = np.flatnonzero(window_indices == window_index), window_index * stride
            yield {
                "input_ids": [cls_token_id, *token_ids[start : start + window_size]],
                "spans": span_offset + span_indices,
                "starts": spans[span_indices, 0] - start + 1,
            }
        span_offset += len(spans)
