"""UCPhrase's silver labels: the maximal sequences of content words that repeat within a document."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache

from .normalization import fold_case
from .segmentation import load_language_class
from .sources import Source, resolve_files

Phrase = tuple[str, ...]


def read_stop_words(source: Source | None, language: str) -> set[str]:
    """Read a stop word list.

    Args:
        source: Files with one word per line, or `None` for spaCy's list.
        language: The language code that selects spaCy's list.

    Returns:
        The stop words. Those from files are lowercased.
    """
    if source is None:
        return set(load_language_class(language).Defaults.stop_words)
    return {fold_case(line.strip()) for file in resolve_files(source) for line in file.iter_lines()}


def find_silver_spans(
    sentences: Sequence[Sequence[str]], stop_words: Collection[str], max_words: int = 5
) -> list[set[tuple[int, int]]]:
    """Find the silver phrases of one document.

    Args:
        sentences: The words of each sentence.
        stop_words: Lowercase words that cannot be part of a phrase.
        max_words: The maximum phrase length. The minimum is 2.

    Returns:
        For each sentence, the start index and exclusive end index of each phrase.
    """
    sentence_candidates = [
        list(_iter_candidates(list(map(fold_case, words)), stop_words, max_words)) for words in sentences
    ]
    phrase_counts = Counter(phrase for candidates in sentence_candidates for _, phrase in candidates)
    repeated_phrases = {phrase for phrase, count in phrase_counts.items() if count > 1}
    # Every subphrase of a repeated phrase also repeats, so removing one word at either end covers them all.
    maximal_phrases = repeated_phrases - {
        subphrase for phrase in repeated_phrases for subphrase in (phrase[1:], phrase[:-1])
    }
    return [
        {(start, start + len(phrase)) for start, phrase in candidates if phrase in maximal_phrases}
        for candidates in sentence_candidates
    ]


def _iter_candidates(
    words: Sequence[str], stop_words: Collection[str], max_words: int
) -> Iterator[tuple[int, Phrase]]:
    """Yield the start index and the words of each n-gram of 2 to `max_words` content words."""
    run_start = 0  # The index at which the current run of content words starts.
    for last_index, word in enumerate(words):
        if word in stop_words or not _is_phrase_word(word):
            run_start = last_index + 1
        for start in range(max(run_start, last_index + 1 - max_words), last_index):
            yield start, tuple(words[start : last_index + 1])


@lru_cache(maxsize=100_000)
def _is_phrase_word(word: str) -> bool:
    """Return whether `word` is not a number and has no punctuation except internal hyphens."""
    has_word_characters = all(
        character == "-" or unicodedata.category(character)[0] in "LMN" for character in word
    )
    return has_word_characters and word == word.strip("-") and not word.isdigit()
