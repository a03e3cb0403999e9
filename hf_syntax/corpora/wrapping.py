"""Detect and unwrap hard-wrapped text, as opposed to text with one sentence or paragraph per line."""

import re
from collections.abc import Iterator
from itertools import pairwise
from statistics import fmean

from .spacing import needs_space
from .text_file import TextFile

_SENTENCE_END = re.compile(r"[.!?…。！？।؟][\"'”’»«)\]」』*_]*$")
_MAX_WRAP_WIDTH = 200
_MIN_UNTERMINATED_FRACTION = 0.15  # Relative to the number of non-blank lines.
_MIN_FULL_LINE_FRACTION = 0.75  # Relative to the wrap width, including the next word.
_MAX_PARAGRAPH_CHARACTERS = 2**16


def find_wrap_width(file: TextFile) -> int | None:
    """Return the width at which `file` is hard-wrapped, or `None` if it is not hard-wrapped."""
    lines = [line.strip() for line in file.head]
    lengths = sorted(len(line) for line in lines if line)
    mid_sentence_breaks = [
        (line, next_line) for line, next_line in pairwise(lines) if next_line and _is_unterminated(line)
    ]
    if not mid_sentence_breaks or len(mid_sentence_breaks) < _MIN_UNTERMINATED_FRACTION * len(lengths):
        return None
    width = lengths[len(lengths) * 19 // 20]  # 95th percentile
    sentence_starts = [
        line for previous_line, line in pairwise(["", *lines]) if line and not _is_unterminated(previous_line)
    ]
    lowercase_start_fraction = fmean(line[0].islower() for line in sentence_starts)
    # In lowercase or unpunctuated text, every line looks like a continuation.
    is_punctuated = any(line and not _is_unterminated(line) for line in lines)
    if width > _MAX_WRAP_WIDTH or lowercase_start_fraction >= 0.5 or not is_punctuated:
        return None
    full_fraction = fmean(_is_full_line(line, next_line, width) for line, next_line in mid_sentence_breaks)
    # Automatic wrapping fills each line. The lowercase threshold is low because German capitalizes nouns.
    is_auto_wrapped = (
        full_fraction >= 0.7 and fmean(_is_uncapitalized(line) for _, line in mid_sentence_breaks) >= 0.2
    )
    # Manual wrapping gives lines of any length, so only the case of the continuations indicates it.
    is_manually_wrapped = (
        not lowercase_start_fraction and fmean(line[0].islower() for _, line in mid_sentence_breaks) >= 0.75
    )
    return width if is_auto_wrapped or is_manually_wrapped else None


def iter_paragraphs(file: TextFile, *, unwrap: bool = True) -> Iterator[tuple[int, str]]:
    """Stream the paragraphs of a plain-text file.

    Args:
        file: The file to read.
        unwrap: Whether to join the lines of a hard-wrapped file. Otherwise each line is a paragraph.

    Yields:
        The number of each paragraph's first line, and its text.
    """
    width = find_wrap_width(file) if unwrap else None
    if width is None:
        yield from (
            (line_number, line) for line_number, line in enumerate(file.iter_lines(), 1) if line.strip()
        )
        return
    paragraph, previous_line, first_line_number = "", "", 0
    for line_number, line in enumerate(map(str.strip, file.iter_lines()), 1):
        is_oversized = len(paragraph) > _MAX_PARAGRAPH_CHARACTERS and not _is_unterminated(previous_line)
        # A short line before an uppercase letter is a heading, or the end of a paragraph.
        if (
            previous_line
            and line
            and not is_oversized
            and (line[0].islower() or _is_full_line(previous_line, line, width))
        ):
            is_hyphenated = previous_line[-1] == "-" and previous_line[-2:-1].isalpha()
            paragraph += " " * (needs_space(previous_line, line) and not is_hyphenated) + line
        else:
            if paragraph:
                yield first_line_number, paragraph
            paragraph, first_line_number = line, line_number
        previous_line = line
    if paragraph:
        yield first_line_number, paragraph


def _is_unterminated(line: str) -> bool:
    return bool(line) and not _SENTENCE_END.search(line[-8:])


def _is_uncapitalized(line: str) -> bool:
    return line[0].isalpha() and not line[0].isupper()


def _is_full_line(line: str, next_line: str, width: int) -> bool:
    next_word_length = len(next_line.split()[0]) if needs_space(line, next_line) else 0
    return len(line) + next_word_length >= _MIN_FULL_LINE_FRACTION * width
