"""The tokenization conventions of a treebank, which are applied to plain text so that it matches."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

from .segmentation import split_chunk
from .spacing import STRAIGHT_QUOTES

_HYPHENATED_WORD = re.compile(r"([^\W\d_]+)-\w")
_CLITIC = re.compile(r"(n['’]t|['’](s|re|ve|ll|d|m))$", re.IGNORECASE)


@dataclass(frozen=True)
class WordConventions:
    """How a treebank tokenizes hyphens and clitics, and writes quotation marks.

    Attributes:
        splits_hyphens: Whether `well-known` is three words.
        joined_prefixes: Prefixes that keep their hyphen despite `splits_hyphens`, such as `e` in `e-mail`.
        quotes: `"penn"` for the Penn Treebank's notation, `"straight"` if the treebank has no curly quotation
            marks, and `"as written"` otherwise.
        splits_clitics: Whether `don't` and `cannot` are two words. In CoNLL-U, each is one multiword token.
    """

    splits_hyphens: bool = True
    joined_prefixes: Sequence[str] = ()
    quotes: str = "as written"
    splits_clitics: bool = True

    @classmethod
    def from_sentences(cls, sentences: Iterable[Sequence[str]]) -> Self:
        """Infer the conventions from the words of a treebank's `sentences`."""
        word_counts: Counter[str] = Counter()
        split_counts: Counter[str] = Counter()
        for words in sentences:
            word_counts.update(words)
            split_counts.update(word.lower() for word, next_word in pairwise(words) if next_word == "-")
        joined_counts = Counter(
            match[1].lower() for word in word_counts.elements() if (match := _HYPHENATED_WORD.match(word))
        )
        splits_hyphens = split_counts.total() >= joined_counts.total()
        prefixes = sorted(
            prefix
            for prefix, count in joined_counts.items()
            if splits_hyphens and count > split_counts[prefix] + 1
        )
        has_curly_quotes = any(word != word.translate(STRAIGHT_QUOTES) for word in word_counts)
        quotes = "as written" if has_curly_quotes else "straight"
        if word_counts["``"] > word_counts['"'] + word_counts["“"]:
            quotes = "penn"
        is_split_counts = Counter(
            match.start() == 0 for word in word_counts.elements() if (match := _CLITIC.search(word))
        )
        return cls(splits_hyphens, prefixes, quotes, is_split_counts[True] >= is_split_counts[False])

    @classmethod
    def from_config_or_tokenizer(cls, config_or_tokenizer: Any) -> Self:
        """Load the conventions that training saved under the key `word_conventions`.

        Args:
            config_or_tokenizer: A model config, which stores the key as an attribute, or a tokenizer, which
                stores it in `init_kwargs`.

        Returns:
            The saved conventions, or the defaults if the key is absent.
        """
        settings = getattr(config_or_tokenizer, "init_kwargs", None) or vars(config_or_tokenizer)
        return cls(**settings.get("word_conventions", {}))

    def split_chunk(self, chunk: str, language: str = "en") -> list[str]:
        """Split a chunk into words, independently of its context.

        Args:
            chunk: A run of characters between spaces.
            language: The language code that selects the segmentation rules.

        Returns:
            The words, which concatenate to `chunk`.
        """
        tokens = split_chunk(chunk, language)
        words: list[str] = []
        for index, token in enumerate(tokens):
            is_joined = self._is_internal_hyphen(tokens, index) or self._is_internal_hyphen(tokens, index - 1)
            if is_joined or self._is_attached_clitic(tokens, index):
                words[-1] += token
            else:
                words.append(token)
        return words

    def normalize_quotes(self, words: Sequence[str]) -> list[str]:
        """Convert the quotation marks in the `words` of one chunk to the treebank's notation."""
        if self.quotes == "as written":
            return list(words)
        normalized = [word.translate(STRAIGHT_QUOTES) for word in words]
        if self.quotes == "penn":
            first_word_index = next(
                (index for index, word in enumerate(words) if any(map(str.isalnum, word))), 0
            )
            for index, word in enumerate(words):
                is_opening = word in "“‘" or (index < first_word_index and word in "\"'")
                penn_quotes = {'"': "``", "'": "`"} if is_opening else {'"': "''"}
                normalized[index] = penn_quotes.get(normalized[index], normalized[index])
        return normalized

    def _is_attached_clitic(self, tokens: Sequence[str], index: int) -> bool:
        if self.splits_clitics or not index or not tokens[index - 1][-1].isalpha():
            return False
        return tokens[index][0].isalpha() or _CLITIC.match(tokens[index]) is not None

    def _is_internal_hyphen(self, tokens: Sequence[str], index: int) -> bool:
        """Return whether `tokens[index]` is a hyphen that the treebank leaves inside its word."""
        return (
            0 < index < len(tokens) - 1
            and tokens[index] == "-"
            and (not self.splits_hyphens or tokens[index - 1].lower() in self.joined_prefixes)
        )
