"""Match given trees with the sentences of a text, whose words may be split differently."""

import logging
import operator
import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate, repeat
from typing import Self

from ...errors import InputError
from ..normalization import normalize_nfc
from ..sources import Source
from .brackets import Action, ActionType, get_words, parse_tree, remove_words
from .treebank import iter_trees

# Treebanks rewrite quotation marks, so those are not compared.
_QUOTE = re.compile("``|''|[`'\"“”„‘’‚«»]")
_REWRITTEN = str.maketrans({"—": "--", "–": "-", "…": "..."})
_MIN_MISSPELLED_LENGTH = 40  # In a shorter sentence, one other letter is as likely to be another stimulus.


class GivenTrees:
    """Gold or n-best trees, by the spelling of their sentences.

    Args:
        name: The source of `trees`, for messages.
        trees: Bracketed trees without part-of-speech tags, in any order.
    """

    def __init__(self, name: str, trees: Iterable[str]) -> None:
        self.name = name
        self._trees: dict[str, list[str]] = {}
        for tree in trees:
            self._trees.setdefault(_normalize_spelling("".join(get_words(parse_tree(tree)))), []).append(tree)
        self._spellings_by_length: dict[int, list[str]] = {}
        for spelling in self._trees:
            self._spellings_by_length.setdefault(len(spelling), []).append(spelling)

    @classmethod
    def from_source(cls, source: Source) -> Self:
        """Read a constituency or dependency treebank, or the output of `hf-syntax parse`."""
        return cls(str(source), (tree.tree for tree in iter_trees(source)))

    def find_trees(self, words: Sequence[str]) -> list[str]:
        """Return the trees of the sentence `words`, or raise `InputError` if it has none."""
        spelling = _normalize_spelling("".join(words))
        if not (trees := self._trees.get(spelling) or self._look_up_misspelled(spelling)):
            raise self._make_error(words)
        return trees

    def count_sentence_words(self, words: Sequence[str]) -> int:
        """Return the length of the longest prefix of `words` that has a tree, or raise `InputError`."""
        spellings = list(accumulate(map(_normalize_spelling, words[: self.max_length])))
        for look_up in (self._trees.get, self._look_up_misspelled):
            for count in range(len(spellings), 0, -1):
                if look_up(spellings[count - 1]):
                    return count
        raise self._make_error(words[:20])

    @property
    def max_length(self) -> int:
        """A bound on the number of words in a sentence that has a tree."""
        return 2 * max(self._spellings_by_length) + 1

    def project_trees(self, words: Sequence[str]) -> list[list[Action]]:
        """Return the actions of the trees of `words`, with those words as their leaves.

        A word replaces the leaf in which it starts, and a constituent that is left without words is removed.
        """
        word_starts, projections = _locate_words(words), []
        for actions in map(parse_tree, self.find_trees(words)):
            leaf_starts = _locate_words(get_words(actions))
            leaf_words: list[list[Action]] = [[] for _ in leaf_starts]
            for word, start in zip(words, word_starts, strict=True):
                leaf_words[max(bisect_right(leaf_starts, start) - 1, 0)].append(Action(ActionType.WORD, word))
            replacements, projected = iter(leaf_words), list[Action]()
            for action in actions:
                projected += next(replacements) if action.type is ActionType.WORD else [action]
            projections.append(remove_words(projected, repeat(True)))
        return projections

    def _look_up_misspelled(self, spelling: str) -> list[str] | None:
        """Accept a tree that differs in one character, since treebanks correct typing errors."""
        candidates = (
            self._spellings_by_length.get(len(spelling), ())
            if len(spelling) >= _MIN_MISSPELLED_LENGTH
            else ()
        )
        matches = [
            candidate
            for candidate in candidates
            if sum(map(operator.ne, candidate, spelling, strict=True)) == 1
        ]
        if len(matches) != 1:
            return None
        index = list(map(operator.eq, matches[0], spelling, strict=True)).index(False)
        excerpts = (text[max(index - 10, 0) : index + 10] for text in (matches[0], spelling))
        logging.getLogger(__name__).warning("%s: a tree has %r where the text has %r", self.name, *excerpts)
        self._trees[spelling] = self._trees[matches[0]]
        return self._trees[spelling]

    def _make_error(self, words: Sequence[str]) -> InputError:
        return InputError(f"{self.name}: no tree has the words {' '.join(words)[:200]!r}")


def _normalize_spelling(text: str) -> str:
    text = normalize_nfc(text).replace("-LRB-", "(").replace("-RRB-", ")").translate(_REWRITTEN)
    return _QUOTE.sub("", "".join(text.split()))


def _locate_words(words: Sequence[str]) -> list[tuple[int, float]]:
    """Return each word's offset in the spelling, and its index among the quotation marks at that offset."""
    positions, offset, quote_count = [], 0, 0
    for word in words:
        length = len(_normalize_spelling(word))
        positions.append((offset, float("inf") if length else quote_count))
        quote_count = (
            len(_QUOTE.findall(word)) + quote_count if not length else int(bool(_QUOTE.match(word[-1])))
        )
        offset += length
    return positions
