"""Split a paragraph into sentences with sentencex's rules."""

import re
from functools import partial
from itertools import accumulate, pairwise

import sentencex

from .normalization import split_as_nfc

# sentencex never splits between paired marks, and it pairs a stray mark with one at any distance.
_MAX_SEGMENT_CHARACTERS = 1_000
# The space after a detached opening mark is included, so that the mark belongs to the next sentence.
_PAIRED_MARK = re.compile(r"""(?<= )(?:``|[«“„(\[]) |["'`“”„‟‘’‚‛«»‹›()\[\]{}<>]""")
_ATTACHED_CLOSING_MARKS = re.compile(r"(?:(?<! )[”’»)\]]+ ?)?")


def split_sentences(line: str, language: str, *, splits_quotations: bool = False) -> list[str]:
    """Split a paragraph into sentences, collapsing whitespace to single spaces.

    Args:
        line: The paragraph.
        language: The language code that selects the rules.
        splits_quotations: Whether a sentence may always end inside quotation marks or brackets, as in
            Universal Dependencies. Otherwise it may only if it would exceed `_MAX_SEGMENT_CHARACTERS`.
    """
    segment_text = partial(_segment_across_marks if splits_quotations else _segment_outside_marks, language)
    sentences: list[str] = []
    for segment in split_as_nfc(" ".join(line.split()), segment_text):
        # ASCII punctuation without a following space is inside a word, as in WikiText's `@.@`.
        if sentences and sentences[-1][-1].isascii() and not sentences[-1].endswith(" "):
            sentences[-1] += segment
        elif segment:
            sentences.append(segment)
    return [sentence.strip() for sentence in sentences if sentence.strip()]


def _segment_outside_marks(language: str, text: str) -> list[str]:
    return [
        part
        for segment in sentencex.segment(language, text)
        for part in (
            _segment_across_marks(language, segment) if len(segment) > _MAX_SEGMENT_CHARACTERS else [segment]
        )
    ]


def _segment_across_marks(language: str, text: str) -> list[str]:
    """Segment `text` without its paired marks, and map the boundaries back to it."""
    removed_indices = {index for match in _PAIRED_MARK.finditer(text) for index in range(*match.span())}
    kept_indices = [index for index in range(len(text)) if index not in removed_indices]
    segments = list(filter(None, sentencex.segment(language, _PAIRED_MARK.sub("", text))))
    boundaries = (
        _ATTACHED_CLOSING_MARKS.match(text, kept_indices[end - 1] + 1).end()  # type: ignore[union-attr]
        for end in accumulate(map(len, segments[:-1]))
    )
    offsets = [0, *(offset for offset in boundaries if not _continues_quotation(text, offset)), len(text)]
    return [text[start:end] for start, end in pairwise(offsets)]


def _continues_quotation(text: str, offset: int) -> bool:
    """Whether a lowercase word follows a closing mark, as in `"Why?" she asked`."""
    return text[offset : offset + 1].islower() and bool(_PAIRED_MARK.match(text, offset - 2))
