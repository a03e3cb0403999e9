"""Read sentences to score, from one sentence per line or from a table whose other columns are preserved."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from ..errors import InputError
from .dependency.sentence import find_text_error
from .formats import FileFormat, detect_format, is_single_word, is_word_list, make_format_error
from .tables import Record, is_number, read_table
from .text_file import TextFile
from .wrapping import find_wrap_width

StimulusFormat = Literal["auto", "lines", "table"]
_TEXT_COLUMNS = ("sentence", "text")
_WORD_COLUMNS = ("word", "token", "form")
_LINES_REMEDY = "or pass --input_format lines if each line is a sentence"
_COLUMN_REMEDY = (
    f"name the column of sentences with --column or that of words with --word_column, {_LINES_REMEDY}"
)
WORD_ID_COLUMNS = ("sentence_id", "word_id", "word")  # The first columns of the output.


class Stimulus(NamedTuple):
    """A sentence to score.

    Attributes:
        text: The sentence.
        columns: The other columns of its table row, by their original names.
        document: A key that is equal for consecutive stimuli of the same document.
    """

    text: str
    columns: dict[str, Any]
    document: tuple[str, object]


def read_stimuli(
    files: Iterable[TextFile],
    input_format: StimulusFormat = "auto",
    column: str | None = None,
    document_column: str | None = None,
) -> list[Stimulus]:
    """Read the stimuli of several files.

    A document ends at the end of a file, at a blank line of plain text, or where the document column changes.

    Args:
        files: The files to read.
        input_format: `"lines"`, `"table"`, or `"auto"` to detect the format of each file.
        column: The column that holds the sentences. The default is `sentence` or `text`.
        document_column: The column that identifies documents. The default is `document`, if it exists.

    Returns:
        The stimuli, in input order.

    Raises:
        InputError: If a file is in another format or is hard-wrapped, or a sentence is empty or too long.
    """
    stimuli: list[Stimulus] = []
    for file in files:
        file_format = input_format
        if input_format == "auto":
            file_format = "table" if column or document_column else _detect_stimulus_format(file)
        stimuli += (
            _iter_line_stimuli(file)
            if file_format == "lines"
            else _iter_table_stimuli(file, column, document_column)
        )
    return stimuli


def _detect_stimulus_format(file: TextFile) -> StimulusFormat:
    file_format = detect_format(file)
    if file_format in (FileFormat.TABLE, FileFormat.JSON):
        return "table"
    first_line = next((line.strip(' "').lower() for line in file.head if line.strip()), "")
    if first_line in _TEXT_COLUMNS:  # A table with one column has no delimiter to detect.
        return "table"
    if file_format is not FileFormat.TEXT:
        raise make_format_error(file, file_format, FileFormat.TEXT, FileFormat.TABLE, remedy=_LINES_REMEDY)
    if find_wrap_width(file):
        message = f"sentences seem to be hard-wrapped; put one on each line, {_LINES_REMEDY}"
        raise InputError.from_location(file.name, 1, message)
    return "lines"


def _iter_line_stimuli(file: TextFile) -> Iterator[Stimulus]:
    last_blank_line_number = 0
    for line_number, line in enumerate(file.iter_lines(), 1):
        if not line.strip():
            last_blank_line_number = line_number
        elif message := find_text_error(line):
            raise InputError.from_location(file.name, line_number, message)
        else:
            yield Stimulus(line, {}, (file.name, last_blank_line_number))


def _iter_table_stimuli(
    file: TextFile, column: str | None, document_column: str | None
) -> Iterator[Stimulus]:
    candidates = [column.lower()] if column else _TEXT_COLUMNS
    return iter_record_stimuli(
        file.name, read_table(file, candidates, remedy=_COLUMN_REMEDY), column, document_column
    )


def iter_record_stimuli(
    name: str, records: Sequence[Record], column: str | None, document_column: str | None
) -> Iterator[Stimulus]:
    """Yield the stimulus of each of `records`, the rows of the table `name`. See `read_stimuli`."""
    if not records:
        return
    candidates = [column.lower()] if column else _TEXT_COLUMNS
    if not (text_columns := [candidate for candidate in candidates if candidate in records[0].fields]):
        raise records[0].make_error(f"no column {candidates[0]!r}; {_COLUMN_REMEDY}")
    if len(text_columns) > 1:
        raise InputError.from_location(
            name, 1, "'sentence' or 'text' may hold the sentences; choose with --column"
        )
    if document_column and document_column.lower() not in records[0].fields:
        raise InputError.from_location(name, 1, f"the header has no column {document_column!r}")
    _check_sentence_column(records, text_columns[0])
    for record in records:
        if message := find_text_error(text := record.get_text(text_columns[0])):
            raise record.make_error(message)
        named_fields = zip(record.names, record.fields.items(), strict=True)
        columns = {original: value for original, (key, value) in named_fields if key != text_columns[0]}
        document = record.fields.get((document_column or "document").lower())
        yield Stimulus(text, columns, (name, document))


def group_documents(stimuli: Iterable[Stimulus], context: str) -> Iterator[list[str]]:
    """Yield the sentences that share a context: consecutive ones of a document, or each one alone."""
    if context == "sentence":
        return ([stimulus.text] for stimulus in stimuli)
    return ([stimulus.text for stimulus in group] for _, group in groupby(stimuli, attrgetter("document")))


def name_input_columns(stimuli: Iterable[Stimulus], reserved_names: Collection[str]) -> dict[str, str]:
    """Map each input column to its name in the output. `input_` is prefixed until the name is unique."""
    output_names = {name: name for stimulus in stimuli for name in stimulus.columns}
    for name in output_names.keys() & set(reserved_names):
        while (
            output_names[name] in reserved_names or list(output_names.values()).count(output_names[name]) > 1
        ):
            output_names[name] = f"input_{output_names[name]}"
    return output_names


def _check_sentence_column(records: Sequence[Record], column: str) -> None:
    """Reject a table with one word per row, in which `sentence` often holds sentence numbers."""
    texts = [str(record.fields.get(column)) for record in records]
    if all(map(is_number, texts)):
        raise records[0].make_error(
            f"the column {column!r} has numbers, not sentences; name the column of sentences with"
            " --column, or that of words with --word_column"
        )
    if is_word_list(texts) or (column in _WORD_COLUMNS and all(map(is_single_word, texts))):
        raise records[0].make_error(
            f"the column {column!r} has one word a row, so each would be scored without its context;"
            " name it with --word_column instead"
        )
