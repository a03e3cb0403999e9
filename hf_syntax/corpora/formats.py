"""Detect the format of a file, so that annotation is never scored or parsed as if it were plain text."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from enum import Enum

from ..errors import InputError
from .constituency.brackets import is_comment_line
from .dependency.conllu_reader import is_conllu
from .spacing import has_unspaced_script
from .tables import DELIMITERS, is_json, is_spreadsheet, split_cells
from .text_file import TextFile

_MAX_LINE_CHARACTERS = 2_000  # Detection ignores the rest of a line.
_TREE_START = re.compile(r"\(\s*([^\s()]*\s*\(|[A-Z][-=$A-Z0-9]*\s)")
_PARENTHESIZED_NODE = re.compile(r"\([^\s()]+ +(?=\()|\([A-Z][-=$A-Z0-9]* [^\s()]+\)")
_SQUARE_BRACKET_NODE = re.compile(r"\[\.?[A-Z][-'$\w]* ")
_MARKUP_START = re.compile(
    r"<\?xml|<!DOCTYPE|<!--|<(?!unk>)[a-zA-Z][^<>]*>$|```|\\documentclass|\\begin\{|\{\\rtf|WEBVTT"
    r"|File type = |@(UTF8|Begin)$|#(BOS|FORMAT) |%% ?word\b"
)
_MARKUP_LINE = re.compile(
    r"</[a-zA-Z][\w:.-]*>|<[a-zA-Z][^<>]*(/|=\S[^<>]*)>|\(<[TL] |^(:\S+ )?\([a-z]\d* / \w| --> \d"
)
_TAG = re.compile(r"[A-Z][A-Z$]+[-\w.]*|[BIES]-\w+|O")
_TAGGED_WORD = re.compile(r"\S+[/_|]([A-Z][-$A-Z0-9]*|[.,:])|\S+/[a-z]{2,3}")
_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_COLUMN_NAME = re.compile(r"(?!\d)[\w.#-]*( [\w.#-]+){0,2}(?<!\.)", re.ASCII)
_MIN_WORD_LIST_LENGTH = 4


class FileFormat(Enum):
    """A detectable file format. Each value is the description that error messages show."""

    CONLLU = "CoNLL-U"
    TREES = "bracketed trees"
    JSON = "JSON"
    TABLE = "a table"
    WORD_LIST = "one word on each line"
    NUMBERED = "numbered lines"
    TAGGED = "words with tags or labeled brackets"
    MARKUP = "markup"
    TEXT = "plain text"


def detect_format(file: TextFile) -> FileFormat:
    """Detect the format of `file` from its suffix and its first lines. The fallback is plain text."""
    if is_spreadsheet(file):
        return FileFormat.TABLE
    if is_conllu(file):
        return FileFormat.CONLLU
    if is_json(file):
        return FileFormat.JSON
    lines = [line.strip() for line in file.head if line.strip()]
    content_lines = [line for line in lines if not is_comment_line(line)]
    if _is_markup(file, [line[:_MAX_LINE_CHARACTERS] for line in lines]):
        return FileFormat.MARKUP
    if file.has_suffix(".csv", ".tsv"):
        return FileFormat.TABLE
    if _is_treebank(content_lines):
        return FileFormat.TREES
    content_lines = [line[:_MAX_LINE_CHARACTERS] for line in content_lines]
    for file_format, has_format in _DETECTORS.items():
        if content_lines and has_format(content_lines):
            return file_format
    return FileFormat.TEXT


def check_format(file: TextFile, *accepted: FileFormat, remedy: str = "") -> FileFormat:
    """Detect the format of a file, and require that it is an accepted one.

    Args:
        file: The file to examine.
        *accepted: The formats that the caller can read.
        remedy: Advice that is appended to the error message.

    Returns:
        The detected format.

    Raises:
        InputError: If the format is not in `accepted`.
    """
    if (file_format := detect_format(file)) not in accepted:
        raise make_format_error(file, file_format, *accepted, remedy=remedy)
    return file_format


def make_format_error(
    file: TextFile, actual: FileFormat, *accepted: FileFormat, remedy: str = ""
) -> InputError:
    """Build the error for a file whose `actual` format is not among the `accepted` ones."""
    choices = " or ".join(choice.value for choice in accepted)
    message = f"this looks like {actual.value}; provide {choices}{remedy and ', '}{remedy}"
    return InputError.from_location(file.name, 1, message)


def is_single_word(text: str) -> bool:
    """Return whether `text` is one word. In a script without spaces, that is at most four characters."""
    return len(text.split()) == 1 and not (has_unspaced_script(text) and len(text.strip()) > 4)


def is_word_list(texts: Sequence[str]) -> bool:
    """Return whether `texts` are the words of a text, as opposed to one-word sentences such as `Go!`."""
    return (
        len(texts) >= _MIN_WORD_LIST_LENGTH
        and _compute_fraction(is_single_word, texts) >= 0.9
        and _compute_fraction(lambda text: text.rstrip()[-1:] in ".!?。！？", texts) < 0.5
    )


def _compute_fraction(predicate: Callable[[str], object], texts: Sequence[str]) -> float:
    return sum(bool(predicate(text)) for text in texts) / max(len(texts), 1)


def _is_treebank(lines: Sequence[str]) -> bool:
    """Return whether `lines` are bracketed trees. Prose may also start with a bracket: `(1) First`."""

    def is_tree_line(line: str) -> bool:
        return line.endswith(")") or line.count("(") > line.count(")")

    text = " ".join(lines)
    if _TREE_START.match(text) and is_tree_line(lines[0]) and _compute_fraction(is_tree_line, lines) > 0.5:
        return True
    return len(_PARENTHESIZED_NODE.findall(text)) > max(
        2, 0.25 * len(text.split())
    )  # Trees after a header or an id.


def _is_markup(file: TextFile, lines: Sequence[str]) -> bool:
    if file.has_suffix(".xml", ".html", ".htm", ".xhtml", ".tei", ".vrt", ".srt", ".tex", ".rtf"):
        return True
    if not lines or file.has_suffix(".csv", ".tsv"):
        return False
    return bool(_MARKUP_START.match(lines[0])) or _compute_fraction(_MARKUP_LINE.search, lines) > 0.5


def _has_columns(lines: Sequence[str]) -> bool:
    if _compute_fraction(lambda line: "\t" in line, lines) > 0.6:
        return True
    return any(_has_delimited_columns(lines, delimiter) for delimiter in (*DELIMITERS, " "))


def _has_delimited_columns(lines: Sequence[str], delimiter: str) -> bool:
    """Return whether `lines` are a table with this `delimiter`.

    Prose also contains commas and spaces, so a constant column count is not sufficient: the table must have a
    header, or a column of numbers or tags.
    """
    all_rows = [split_cells(line, delimiter) for line in lines]
    ((column_count, row_count),) = Counter(map(len, all_rows)).most_common(1)
    if column_count < 2 or row_count < max(2, 0.6 * len(lines)):
        return False
    first_row, *rows = (row for row in all_rows if len(row) == column_count)
    columns = list(zip(*rows, strict=True))
    if delimiter == " ":
        return len(rows) > 1 and (
            _is_annotation(columns[0])
            or _is_annotation(columns[-1])
            or all(map(_NUMBER.fullmatch, columns[-1]))
        )
    is_header = (
        all(map(_COLUMN_NAME.fullmatch, first_row))
        and any(" " not in name for name in first_row)
        and any(delimiter.join(first_row) in line.replace('"', "") for line in lines)
    )
    if any(f"{delimiter} " in line for line in lines):  # Prose may have a year between two commas.
        columns = columns[:1]
    has_numbers = any(all(map(_NUMBER.fullmatch, column)) for column in columns)
    # In `1,500 came`, the comma is a thousands separator.
    is_inside_numbers = all(re.search(r"\d,\d+ ", f"{line} ") for line in lines if delimiter in line)
    return delimiter == "|" or is_header or (has_numbers and not (is_inside_numbers and column_count == 2))


def _is_annotation(column: Sequence[str]) -> bool:
    """Return whether `column` holds numbers or tags. A constant column is more likely a repeated word."""
    fraction = _compute_fraction(lambda cell: _NUMBER.fullmatch(cell) or _TAG.fullmatch(cell), column)
    return fraction >= 0.8 and len(set(column)) > 1


def _is_numbered(lines: Sequence[str]) -> bool:
    matches = [re.match(r"\(?(\d{1,9})[a-z]?[.):]?\s", line) for line in lines]
    numbers = [int(match[1]) for match in matches if match]
    return len(numbers) >= max(2, 0.8 * len(lines)) and numbers[0] <= 1 and numbers[0] + 1 in numbers[:9]


def _is_tagged(lines: Sequence[str]) -> bool:
    text = " ".join(lines)
    tokens = text.split()
    has_tags = len(tokens) > 1 and _compute_fraction(_TAGGED_WORD.fullmatch, tokens) >= 0.6
    return has_tags or len(_SQUARE_BRACKET_NODE.findall(text)) > max(1, 0.2 * len(tokens))


_DETECTORS: dict[FileFormat, Callable[[Sequence[str]], bool]] = {
    FileFormat.TABLE: _has_columns,
    FileFormat.NUMBERED: _is_numbered,
    FileFormat.TAGGED: _is_tagged,
    FileFormat.WORD_LIST: is_word_list,
}
