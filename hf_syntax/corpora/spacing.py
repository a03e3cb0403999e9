"""Determine where a sentence has spaces.

A chunk is a run of characters between spaces. A segment is a word with its preceding space, if it has one.
"""

import re
import unicodedata
from collections.abc import Sequence
from itertools import chain, groupby, pairwise

lazy from icu4py.breakers import WordBreaker

from ..utils.extras import require_module
from .normalization import split_as_nfc

_HAN_AND_KANA = (
    "\u3005-\u3007\u3040-\u30ff\u31f0-\u31ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff"
)
_SOUTHEAST_ASIAN = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Myanmar and Khmer
_UNSPACED_LETTER = re.compile(f"[{_HAN_AND_KANA}{_SOUTHEAST_ASIAN}]")
_UNSPACED_CHARACTER = re.compile(f"[{_HAN_AND_KANA}{_SOUTHEAST_ASIAN}\u3001-\u303f\uff01-\uff65]")
_HAN_WORD_DELIMITER = re.compile(rf"[{_HAN_AND_KANA}]\s+[{_HAN_AND_KANA}]")
# Southeast Asian scripts have spaces between clauses. Up to this mean chunk length, spaces delimit words.
_MAX_WORDS_PER_CHUNK = 1.5

_PENN_QUOTES = {"``": '"', "''": '"', "`": "'"}
STRAIGHT_QUOTES = str.maketrans("“”‘’", "\"\"''")
_ATTACHES_LEFT = re.compile(r"[.,;:!?%)\]}”’…]+|''|n['’]?t|['’](s|re|ve|ll|d|m)", re.IGNORECASE)
_ATTACHES_RIGHT = re.compile(r"[(\[{“‘¿¡$£#]|``?")
_SPLIT_MARK = re.compile(r"[.,]|n['’]t|['’]s")
_SPLIT_WORDS = {("gon", "na"), ("wan", "na"), ("got", "ta")}
_INFIXES, _INFIX_TAGS = ("-", "–", "/"), ("", "HYPH", "SYM")


def segment_words(text: str) -> list[str]:
    """Split a sentence into segments, one for each whitespace-separated word.

    In a script that is written without spaces, any spaces are word delimiters, and the segments omit them.
    If such text has no delimiters, ICU's dictionaries find the words.

    Args:
        text: One sentence.

    Returns:
        The segments, which concatenate to the sentence with natural spacing.

    Raises:
        InputError: If the text needs ICU and `icu4py` is not installed.
    """
    chunks = text.split()
    if not is_unspaced_text(text):
        return _make_segments(chunks, [True] * (len(chunks) - 1))
    if not _HAN_WORD_DELIMITER.search(text):
        require_module("icu4py", "segmenting text that is written without spaces")
        chunk_words = [split_as_nfc(chunk, _split_unspaced_chunk) for chunk in chunks]
        words = list(chain.from_iterable(chunk_words))
        if (
            len(chunks) == 1
            or len(words) > _MAX_WORDS_PER_CHUNK * len(chunks)
            or re.search(f"[{_HAN_AND_KANA}]", text)
        ):
            starts_chunk = [index == 0 for chunk in chunk_words for index in range(len(chunk))]
            return _make_segments(words, starts_chunk[1:])
    return _make_segments(chunks, [needs_space(left, right) for left, right in pairwise(chunks)])


def detokenize_words(words: Sequence[str], tags: Sequence[str] = ()) -> list[str]:
    """Restore the natural spacing of treebank words, so that `do n't go .` becomes `don't go.`.

    Args:
        words: The words of one sentence.
        tags: Their Penn part-of-speech tags, if available. They disambiguate quotation marks and hyphens.

    Returns:
        One segment for each word.
    """
    is_unspaced = is_unspaced_text("".join(words))
    has_space, open_quotes = [True] * (len(words) + 1), set[str]()
    for index, (word, tag) in enumerate(zip(words, tags or [""] * len(words), strict=True)):
        previous_word = words[index - 1] if index else ""
        if word == "`":
            open_quotes.add("'")
        if word in ('"', "'"):
            is_possessive = word == "'" and word not in open_quotes and previous_word.endswith("s")
            is_last = index == len(words) - 1
            is_opening = tag == "``" if tag else not (word in open_quotes or is_possessive or is_last)
            open_quotes = open_quotes | {word} if is_opening else open_quotes - {word}
            has_space[index + is_opening] = False
        elif _ATTACHES_RIGHT.fullmatch(word):
            has_space[index + 1] = False
        elif word in _INFIXES and tag in _INFIX_TAGS and previous_word[-1:].isalnum():
            has_space[index] = has_space[index + 1] = False
        elif _ATTACHES_LEFT.fullmatch(word) or (previous_word.lower(), word) in _SPLIT_WORDS:
            has_space[index] = False
        if is_unspaced and not needs_space(previous_word, word):
            has_space[index] = False
    return _make_segments([_PENN_QUOTES.get(word, word) for word in words], has_space[1:-1])


def join_words(words: Sequence[str]) -> list[str]:
    """Return a segment for each of `words`, which are detokenized if a comma, period or clitic is one."""
    if any(map(_SPLIT_MARK.fullmatch, words)):
        return detokenize_words(words)
    is_unspaced = is_unspaced_text("".join(words))
    return _make_segments(words, [not is_unspaced or needs_space(*pair) for pair in pairwise(words)])


def align_words(words: Sequence[str], text: str | None) -> list[str]:
    """Split `text` into one segment for each of `words`, which may differ from it in their quotation marks.

    If there is no `text`, or `words` do not spell it, this returns the result of `detokenize_words`.
    """
    straight_text, segments, end = (text or "").translate(STRAIGHT_QUOTES), [], 0
    for word in words:
        start = end
        while straight_text.startswith(" ", end):
            end += 1
        spellings = (word.translate(STRAIGHT_QUOTES), _PENN_QUOTES.get(word, word))
        spelling = next((spelling for spelling in spellings if straight_text.startswith(spelling, end)), None)
        if text is None or spelling is None:
            return detokenize_words(words)
        segments.append(text[start : (end := end + len(spelling))])
    return segments if not straight_text[end:].strip() else detokenize_words(words)


def join_sentences(sentences: Sequence[Sequence[str]]) -> list[list[str]]:
    """Prepend a space to the first segment of each sentence but the first, unless its script has none."""
    joined = [list(sentences[0])]
    for previous, (first_segment, *other_segments) in pairwise(sentences):
        has_space = not is_unspaced_text("".join(previous)) or needs_space(previous[-1], first_segment)
        joined.append([" " * has_space + first_segment, *other_segments])
    return joined


def needs_space(left: str, right: str) -> bool:
    """Return whether the scripts of the words `left` and `right` require a space between them."""
    return not _UNSPACED_CHARACTER.search(left[-1:] + right[:1])


def has_unspaced_script(text: str) -> bool:
    """Return whether `text` contains a letter of a script that is written without spaces."""
    return not text.isascii() and _UNSPACED_LETTER.search(text) is not None


def split_punctuation(word: str) -> list[str]:
    """Split `word` into single punctuation marks and the runs of other characters between them."""
    runs = groupby(word, lambda character: unicodedata.category(character)[0] == "P")
    return [
        token for is_punctuation, run in runs for token in (list(run) if is_punctuation else ["".join(run)])
    ]


def is_unspaced_text(text: str) -> bool:
    """Return whether over a third of the letters in `text` are in scripts written without spaces."""
    if not has_unspaced_script(text):
        return False
    other_letter_count = sum(map(str.isalpha, _UNSPACED_LETTER.sub("", text)))
    return 2 * len(_UNSPACED_LETTER.findall(text)) > other_letter_count


def _split_unspaced_chunk(chunk: str) -> list[str]:
    """Split `chunk` with ICU. Punctuation stays attached to its word, as in whitespace tokenization."""
    words: list[str] = []
    for token in WordBreaker(chunk, "und"):
        starts_word = any(map(str.isalnum, token)) or _is_opening_mark(token[0])
        if not words or (
            starts_word and not _is_opening_mark(words[-1][-1]) and not _is_same_word(words[-1], token)
        ):
            words.append(token)
        else:
            words[-1] += token
    return words


def _is_same_word(left: str, right: str) -> bool:
    return needs_space(left, right) and not has_unspaced_script(left)  # as in `well-known`


def _is_opening_mark(character: str) -> bool:
    return unicodedata.category(character) in ("Ps", "Pi")


def _make_segments(words: Sequence[str], has_space: Sequence[bool]) -> list[str]:
    return [*words[:1], *(" " * space + word for word, space in zip(words[1:], has_space, strict=True))]
