"""Unicode normalization. An accented letter is one code point in NFC, and several in NFD."""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Callable, Iterable
from itertools import accumulate, pairwise

lazy import regex

_NON_WORD = re.compile(r"[\W_]+")


def normalize_nfc(text: str) -> str:
    """Convert `text` to NFC, the normalization form of all model input."""
    return unicodedata.normalize("NFC", text)


def fold_case(text: str) -> str:
    """Convert `text` to lowercase NFC, for case-insensitive comparison."""
    return normalize_nfc(text).lower()


def count_nfd_characters(text: str) -> int:
    """Return the NFD length of `text`, which is additive and independent of its normalization form."""
    return len(unicodedata.normalize("NFD", text))


def split_as_nfc(text: str, split_text: Callable[[str], list[str]]) -> list[str]:
    """Split text at the boundaries of its NFC form, preserving the original characters.

    Args:
        text: The text, in any normalization form.
        split_text: Splits NFC text into substrings that concatenate to it.

    Returns:
        The corresponding substrings of `text`.
    """
    if unicodedata.is_normalized("NFC", text):
        return split_text(text)
    nfd_offsets = list(accumulate(map(count_nfd_characters, text), initial=0))
    boundaries = [
        bisect_left(nfd_offsets, end)
        for end in accumulate(map(count_nfd_characters, split_text(normalize_nfc(text))), initial=0)
    ]
    return [text[start:end] for start, end in pairwise(boundaries) if start < end]


def split_at_offsets(text: str, offsets: Iterable[int]) -> list[str]:
    """Split `text` at `offsets`, which are ascending and exclude its two ends."""
    return [text[start:end] for start, end in pairwise([0, *offsets, len(text)])]


def split_between_graphemes(text: str, offsets: Iterable[int]) -> list[str]:
    """Split `text` at `offsets`, except inside a grapheme cluster, such as a composed emoji."""
    if not text.isascii():
        offsets = {match.end() for match in regex.finditer(r"\X", text)}.intersection(offsets)
    return split_at_offsets(text, sorted(set(offsets) - {0, len(text)})) if text else []


def compute_comparison_key(text: str) -> str:
    """Compute a key that is independent of the tokenization, case and punctuation of `text`."""
    return _NON_WORD.sub("", fold_case(text))
