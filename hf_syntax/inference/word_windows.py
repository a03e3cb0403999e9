"""Score text that exceeds the context of a fine-tuned backbone, in windows of whole sentences or words."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, islice, tee
from typing import NamedTuple

from .word_scorers import WordDocument, WordScorer, WordScores


class _Window(NamedTuple):
    sentences: WordDocument
    context_count: int  # The leading sentences that an earlier window has scored.
    # If the window is a part of one sentence: its leading words that are only context, and whether more
    # follow.
    context_word_count: int = 0
    is_continued: bool = False


def score_in_windows(
    scorer: WordScorer, documents: Iterable[WordDocument], count_tokens: Callable[[str], int], max_tokens: int
) -> Iterator[WordScores]:
    """Yield what `scorer.score_documents` does, but give it at most `max_tokens` tokens at a time.

    A window repeats up to half of the previous one as its context. A sentence that needs several windows has
    no trees, and no context from other sentences.
    """
    input_windows, windows = tee(
        window for document in documents for window in _iter_windows(document, count_tokens, max_tokens)
    )
    outputs = scorer.score_documents(window.sentences for window in input_windows)
    parts: list[tuple[int, WordScores]] = []
    for window in windows:
        for scores in islice(outputs, window.context_count, len(window.sentences)):
            parts.append((window.context_word_count, scores))
            if not window.is_continued:
                yield _join_parts(parts) if parts[1:] else scores
                parts = []


def _iter_windows(
    document: WordDocument, count_tokens: Callable[[str], int], max_tokens: int
) -> Iterator[_Window]:
    word_sizes = [list(map(count_tokens, words)) for words in document]
    for context_start, start, end in _iter_ranges(list(map(sum, word_sizes)), max_tokens):
        has_trees = getattr(document[start], "trees", None)  # They cannot be split, so the scorer raises.
        if sum(word_sizes[start]) <= max_tokens or has_trees:
            yield _Window(document[context_start:end], start - context_start)
            continue
        words = document[start]
        for first_word, word_start, word_end in _iter_ranges(word_sizes[start], max_tokens):
            yield _Window([words[first_word:word_end]], 0, word_start - first_word, word_end < len(words))


def _iter_ranges(sizes: Sequence[int], max_size: int) -> Iterator[tuple[int, int, int]]:
    """Yield the start of a window's context, and the range of its new items. An oversized item is alone."""
    offsets, start = list(accumulate(sizes, initial=0)), 0
    while start < len(sizes):
        min_offset = max(offsets[start] - max_size // 2, offsets[start + 1] - max_size)
        context_start = min(bisect_left(offsets, min_offset), start)
        end = max(bisect_right(offsets, offsets[context_start] + max_size) - 1, start + 1)
        yield context_start, start, end
        start = end


def _join_parts(parts: Sequence[tuple[int, WordScores]]) -> WordScores:
    word_log_probs = [log_prob for start, scores in parts for log_prob in scores.word_log_probs[start:]]
    _, last = parts[-1]
    end_log_prob = last.sentence_log_prob - sum(last.word_log_probs)
    measures = {
        name: [value for start, scores in parts for value in scores.measures[name][start:]]
        for name in last.measures
    }
    return WordScores(word_log_probs, sum(word_log_probs) + end_log_prob, (), measures)
