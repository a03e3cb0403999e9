"""Read records from CSV, TSV, spreadsheets, JSON, JSON Lines or a Hub split."""

import csv
import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

lazy from python_calamine import CalamineError, CalamineWorkbook

from ..errors import InputError
from ..utils.extras import require_module
from .hub import HubSplit
from .text_file import TextFile

DELIMITERS = ("\t", ",", ";", "|")
SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_MAX_PREAMBLE_LINES = 30
_MAX_PREAMBLE_LINE_CHARACTERS = 100_000  # Below the field size limit of the `csv` module.
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:|\s*\[\s*(\[\s*)?"[^"]*"\s*(,\s*"|\])')
_SURROGATE_ESCAPE = re.compile(r"\\u[dD]")
_MARKDOWN_LINE = re.compile(r"```\w*|\|[-:| ]+\|")  # A code fence, or the rule below a table header.
# Text that a spreadsheet would evaluate as a formula. Signed numbers and isolated signs are excluded.
_FORMULA = re.compile(r"(?![-+][\d.,]+(?:[eE][-+]?\d+)?%?$)\s*[-+=@].*\w", re.DOTALL)
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*"')
_SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|REF!|VALUE!|DIV/0!|NULL!|NUM!|ERROR!)")


class Row(NamedTuple):
    """The cells of a table row, and the line on which the row starts."""

    line_number: int
    cells: list[str]


class Record(NamedTuple):
    """One data row of a table.

    Attributes:
        location: The file name and the line or row, for error messages.
        number: The 1-based number of that line or row.
        fields: The values, by lowercase column name.
        names: The column names of `fields` in their original case.
        is_delimited: Whether the record was read from delimited text.
    """

    location: str
    number: int
    fields: dict[str, Any]
    names: Sequence[str]
    is_delimited: bool = False

    @classmethod
    def from_mapping(cls, name: str, unit: str, number: int, row: Mapping[str, Any]) -> Record:
        """Create a record from a JSON object or a dataset row.

        Args:
            name: The name of the file or Hub split.
            unit: What `number` counts: `"line"`, `"record"` or `"row"`.
            number: The 1-based position of `row`.
            row: The values, by column name.

        Returns:
            The record, whose keys are stripped and lowercased.
        """
        fields = {key.strip().lower(): value for key, value in row.items()}
        if len(fields) < len(row):
            raise InputError(f"{name}, {unit} {number}: two columns have the same name")
        return cls(f"{name}, {unit} {number}", number, fields, list(row))

    def make_error(self, message: str) -> InputError:
        """Build an `InputError` that prefixes `message` with the record's location."""
        return InputError(f"{self.location}: {message}")

    def get_text(self, column: str) -> str:
        """Return the string in `column`. Any other value, or a spreadsheet error, raises `InputError`."""
        if not isinstance(text := self.fields.get(column), str):
            raise self.make_error(f"no text in the column {column!r}")
        if _SPREADSHEET_ERROR.fullmatch(text.strip()):
            raise self.make_error(f"the column {column!r} has the spreadsheet error {text.strip()}")
        return text


type RecordReader = Callable[[], Iterator[Record]]
type _RowReader = Callable[[], Iterator[Row]]  # The header, and then the data rows.


def read_table(
    part: TextFile | HubSplit, columns: Collection[str], *, remedy: str = "", has_literal_quotes: bool = False
) -> list[Record]:
    """Read the records of a table that must have a header.

    Args:
        part: The file or Hub split.
        columns: As for `find_table`.
        remedy: Advice that is appended to the error message.
        has_literal_quotes: As for `find_table`.

    Returns:
        One record for each data row.

    Raises:
        InputError: If no header names any of `columns`, or the table is malformed.
    """
    if (records := find_table(part, columns, has_literal_quotes=has_literal_quotes)) is None:
        raise make_header_error(part, columns, remedy)
    return records


def make_header_error(part: TextFile | HubSplit, columns: Collection[str], remedy: str = "") -> InputError:
    """Build the error for a table whose header names none of `columns`."""
    expected = " or ".join(map(repr, columns))
    return InputError.from_location(
        part.name, 1, f"the header has no column {expected}{remedy and '; '}{remedy}"
    )


def find_table(
    part: TextFile | HubSplit, columns: Collection[str], *, has_literal_quotes: bool = False
) -> list[Record] | None:
    """Read the records of a table, if it has the expected header.

    Args:
        part: The file or Hub split.
        columns: The header is the row that names one of these, in any case. Title rows above it are skipped.
            JSON and Hub splits have no header, so their records are returned whatever their keys.
        has_literal_quotes: Whether quotation marks in a TSV file are text, unless the header contains some.

    Returns:
        One record for each data row, or `None` if there is no such header.
    """
    read_records = open_table(part, columns, has_literal_quotes=has_literal_quotes)
    return list(read_records()) if read_records else None


def open_table(
    part: TextFile | HubSplit,
    columns: Collection[str],
    *,
    has_literal_quotes: bool = False,
    has_words: bool = False,
) -> RecordReader | None:
    """Return a function that streams the records of `find_table`, any number of times.

    With `has_words`, a cell of a table with one column may equal its header, as the word "word" does.
    """
    if isinstance(part, HubSplit):
        return lambda: (Record.from_mapping(part.name, "row", *entry) for entry in enumerate(part.rows, 1))
    names = {column.lower() for column in columns}
    if is_spreadsheet(part):
        rows = _find_sheet_rows(part, names)
        read_rows = (lambda: iter(rows)) if rows else None
    elif is_json(part):
        return lambda: _iter_json_records(part)
    else:
        read_rows = _find_delimited_rows(part, names, has_literal_quotes)
    return (lambda: _iter_records(part, read_rows, has_words)) if read_rows else None


def is_spreadsheet(file: TextFile) -> bool:
    """Return whether `file` has the suffix of a spreadsheet."""
    return file.has_suffix(*SPREADSHEET_SUFFIXES)


def is_json(file: TextFile) -> bool:
    """Return whether the suffix or the first lines of `file` indicate JSON or JSON Lines."""
    return file.has_suffix(".json", ".jsonl", ".ndjson") or bool(_JSON_START.match("\n".join(file.head)))


def is_number(text: str) -> bool:
    """Return whether `text` is a finite floating-point literal."""
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False


def escape_spreadsheet_formula(cell: str) -> str:
    """Prefix an output `cell` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def parse_json(name: str, text: str, first_line_number: int = 1) -> Any:
    """Parse a JSON document.

    Args:
        name: The file name, for error messages.
        text: The document.
        first_line_number: The line of the file on which `text` starts.

    Returns:
        The parsed value.

    Raises:
        InputError: If `text` is not valid JSON, or contains an unpaired surrogate.
    """
    try:
        value = json.loads(text)
        if _SURROGATE_ESCAPE.search(text):
            json.dumps(value, ensure_ascii=False).encode()  # Encoding fails on an unpaired surrogate.
    except json.JSONDecodeError as error:
        raise InputError.from_location(
            name, first_line_number + error.lineno - 1, f"not JSON: {error.msg}"
        ) from error
    except UnicodeEncodeError as error:
        surrogate = ascii(error.object[error.start])
        raise InputError.from_location(
            name, first_line_number, f"{surrogate} is an unpaired surrogate; the text may be truncated"
        ) from error
    except RecursionError, ValueError:
        raise InputError.from_location(
            name, first_line_number, "the JSON is nested too deeply, or has an integer with too many digits"
        ) from None
    return value


def split_cells(line: str, delimiter: str) -> list[str]:
    """Split one line into cells, tolerating unbalanced quotation marks."""
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def iter_delimited_rows(
    name: str, lines: Iterable[str], delimiter: str, *, is_quoted: bool, first_line_number: int = 1
) -> Iterator[Row]:
    """Parse delimited text.

    Args:
        name: The file name, for error messages.
        lines: The lines, without terminators.
        delimiter: The character between cells.
        is_quoted: Whether quotation marks enclose cells. Otherwise they are part of the text.
        first_line_number: The line of the file on which `lines` start.

    Yields:
        Each non-blank row.
    """
    reader = csv.reader(
        (f"{line}\n" for line in lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        skipinitialspace=is_quoted,
        strict=True,
    )
    line_number = first_line_number
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield Row(line_number, cells)
            line_number = first_line_number + reader.line_num
    except csv.Error as error:
        raise InputError.from_location(
            name, line_number, f"check this row's quotation marks and length: {error}"
        ) from error


def _iter_json_records(file: TextFile) -> Iterator[Record]:
    rows: Iterable[tuple[int, Any]]
    if "".join(file.head).lstrip().startswith("["):
        unit, rows = "record", enumerate(parse_json(file.name, file.read_text()), 1)
    else:
        lines = ((number, line) for number, line in enumerate(file.iter_lines(), 1) if line.strip())
        unit, rows = "line", ((number, parse_json(file.name, line, number)) for number, line in lines)
    for number, row in rows:
        if not isinstance(row, dict):
            raise InputError(f"{file.name}, {unit} {number}: each {unit} must be one JSON object")
        yield Record.from_mapping(file.name, unit, number, row)


def _read_sheets(file: TextFile) -> dict[str, list[Row]]:
    """Return the non-blank rows of each worksheet, by sheet name."""
    require_module("python_calamine", f"{file.name}: reading a spreadsheet")
    try:
        with file.open_bytes() as stream, CalamineWorkbook.from_filelike(stream) as workbook:
            sheets = {
                name: workbook.get_sheet_by_name(name).to_python(skip_empty_area=False)
                for name in workbook.sheet_names
            }
    except CalamineError as error:
        raise InputError(f"{file.name}: not a spreadsheet that can be read: {error}") from error
    rows = {
        name: [
            Row(line_number, list(map(_format_cell, values))) for line_number, values in enumerate(sheet, 1)
        ]
        for name, sheet in sheets.items()
    }
    return {name: [row for row in sheet if "".join(row.cells).strip()] for name, sheet in rows.items()}


def _format_cell(value: Any) -> str:
    """Convert a cell to text. Spreadsheets store integers as floats, so a zero fraction is dropped."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _find_sheet_rows(file: TextFile, names: set[str]) -> list[Row]:
    """Return the header and the data rows of the only worksheet whose header has one of `names`."""
    tables = {
        sheet: rows[index:]
        for sheet, rows in _read_sheets(file).items()
        if (index := _find_header_index(rows[:_MAX_PREAMBLE_LINES], names)) is not None
    }
    if len(tables) > 1:
        raise InputError(f"{file.name}: the sheets {list(tables)} all match; save one as a separate file")
    return next(iter(tables.values()), [])


def _find_delimited_rows(file: TextFile, names: set[str], has_literal_quotes: bool) -> _RowReader | None:
    """Find the header, at the delimiter that gives it the most columns."""

    def iter_lines(first_line_number: int) -> Iterator[str]:
        lines = islice(file.iter_lines(), first_line_number - 1, None)
        return ("" if _MARKDOWN_LINE.fullmatch(line.strip()) else line for line in lines)

    lines = list(islice(iter_lines(1), _MAX_PREAMBLE_LINES))
    # A header with one column is the same for every delimiter, so the file's default is sorted first.
    delimiters = sorted(
        DELIMITERS, key=lambda delimiter: delimiter != ("," if file.has_suffix(".csv") else "\t")
    )
    if lines and (declaration := re.fullmatch(r'"?sep=(.)"?', lines[0].strip(" "), re.IGNORECASE)):
        delimiters, lines[0] = [declaration[1]], ""
    headers = {}
    for delimiter in delimiters:
        preamble = [
            Row(line_number, cells)
            for line_number, line in enumerate(lines, 1)
            if "".join(cells := split_cells(line[:_MAX_PREAMBLE_LINE_CHARACTERS], delimiter))
        ]
        if (index := _find_header_index(preamble, names)) is not None:
            headers[delimiter] = preamble[index]
    if not headers:
        return None
    delimiter = max(headers, key=lambda delimiter: len(headers[delimiter].cells))
    first_line_number = headers[delimiter].line_number
    is_quoted = delimiter != "\t" or _is_quoted_tsv(
        file.name, iter_lines(first_line_number), first_line_number, has_literal_quotes=has_literal_quotes
    )
    return lambda: iter_delimited_rows(
        file.name,
        iter_lines(first_line_number),
        delimiter,
        is_quoted=is_quoted,
        first_line_number=first_line_number,
    )


def _is_quoted_tsv(
    name: str, lines: Iterator[str], first_line_number: int, *, has_literal_quotes: bool
) -> bool:
    """Return whether quotation marks in tab-separated `lines` enclose cells, or are part of the text."""
    if '"' in next(lines):  # R quotes the header too.
        return True
    if has_literal_quotes:
        return False
    cells_with_quotes = [
        (number, cell)
        for number, line in enumerate(lines, first_line_number + 1)
        if '"' in line
        for cell in line.split("\t")
        if '"' in cell
    ]
    if not all(_QUOTED_CELL.fullmatch(cell) for _, cell in cells_with_quotes):
        return False
    if any('"' in cell[1:-1] for _, cell in cells_with_quotes):
        return True
    # Excel quotes cells that contain a comma.
    if cells_with_quotes and all("," in cell for _, cell in cells_with_quotes):
        message = (
            "these quotation marks may be part of the text or added by a spreadsheet; save the file as CSV"
        )
        raise InputError.from_location(name, cells_with_quotes[0][0], message)
    return False


def _find_header_index(rows: Sequence[Row], names: set[str]) -> int | None:
    """Return the index of the header, which must have one of `names`.

    The header must be wider than all rows above it, or follow a blank row. Otherwise, a data row that
    contains one of `names` would match.
    """
    cell_counts = [sum(bool(cell.strip()) for cell in row.cells) for row in rows]
    header_index = None
    for index, row in enumerate(rows):
        is_widest = cell_counts[index] > max(cell_counts[:index], default=0)
        follows_blank_row = index > 0 and row.line_number > rows[index - 1].line_number + 1
        has_name = not names.isdisjoint(cell.strip().lower() for cell in row.cells)
        if has_name and (is_widest or (follows_blank_row and header_index is None)):
            # A title or a row of group names may also contain the name, but has fewer cells than later rows.
            is_full = cell_counts[index] + 1 >= max(cell_counts[index:]) and cell_counts[index] > 1
            header_index = index
            if is_full:
                break
    return header_index


def _iter_records(file: TextFile, read_rows: _RowReader, has_words: bool) -> Iterator[Record]:
    header = next(read_rows())
    may_repeat_header = not has_words or len(header.cells) > 1  # Concatenated files repeat their header.

    def iter_body() -> Iterator[Row]:
        for row in islice(read_rows(), 1, None):
            if len(row.cells) != len(header.cells):
                message = f"{len(row.cells)} columns, but the header has {len(header.cells)}"
                raise InputError.from_location(file.name, row.line_number, message)
            if row.cells != header.cells or not may_repeat_header:
                yield row

    # Spreadsheets add empty columns, and pandas an index column without a name.
    empty_indices = {index for index, name in enumerate(header.cells) if not name.strip()}
    for row in iter_body():
        if not (empty_indices := {index for index in empty_indices if not row.cells[index].strip()}):
            break
    names = {
        index: name.strip() or f"column_{index + 1}"
        for index, name in enumerate(header.cells)
        if index not in empty_indices
    }
    keys = {name.lower(): index for index, name in names.items()}
    if len(keys) < len(names):
        raise InputError.from_location(file.name, header.line_number, "two columns have the same name")
    original_names, is_delimited = list(names.values()), not is_spreadsheet(file)
    for line_number, cells in iter_body():
        fields = {key: cells[index] for key, index in keys.items()}
        yield Record(f"{file.name}, line {line_number}", line_number, fields, original_names, is_delimited)
