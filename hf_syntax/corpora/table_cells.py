"""Group the words or regions of a table by document and sentence, and put them in reading order."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean
from typing import Any

from ..errors import InputError
from .table_layout import TableLayout
from .tables import Record, is_number

_REGION_TEXT_COLUMNS = ("text", "content", "words", "word", "phrase", "sentence")
# A change in one of these ends a sentence, unless the layout names the columns that do.
_SENTENCE_ID_COLUMNS = (
    *("sentence", "sentence_id", "sent_id", "sentence_number", "sentence_num"),
    *("item", "item_id", "item_number", "text_id", "story"),
)
_CONDITION_COLUMNS = ("condition", "condition_name", "cond")
_POSITION_COLUMNS = (
    "zone",
    "ia_id",
    "word_id",
    "word_number",
    "word_index",
    "word_position",
    "wnum",
    "position",
)
_MIN_ORDER_CHECK_ROWS = 8
_ORDER_REMEDY = (
    "name each row's position with --index_column, and its text with --document_column or --sentence_column"
)


@dataclass(slots=True)
class Cell:
    """A word or a region of a text.

    Attributes:
        text: Its text, which may be empty.
        region: The label of its region.
        index: Its value in the index column, or else its row.
        row_indices: The rows that have it, such as one for each participant.
        number: The line or record of the first of those.
    """

    text: str
    region: str
    index: float
    row_indices: list[int]
    number: int


@dataclass
class CellGroup:
    """The cells of a sentence or, unless `is_sentence` is set, of a passage that may have several.

    Attributes:
        location: The file and the unit of `Cell.number`, as in `words.csv, line`.
        key: The values that identify it in its document.
        passage: Its complete text, if a column has that.
    """

    location: str
    key: tuple[str, ...]
    is_sentence: bool
    passage: str | None
    cells: dict[float, Cell] = field(default_factory=dict)  # By index.

    def make_error(self, cell: Cell, message: str) -> InputError:
        """Build an `InputError` that prefixes `message` with the location of `cell`."""
        return InputError(f"{self.location} {cell.number}: {message}")


class CellReader:
    """Collects the cells of one table.

    Args:
        layout: A layout with words or regions.
        first_record: Its columns determine the defaults.
        is_document_context: Whether the order of a document's sentences matters.

    Attributes:
        text_key: The lowercase name of the column with a row's text. It is empty for regions in columns.
    """

    def __init__(self, layout: TableLayout, first_record: Record, is_document_context: bool) -> None:
        for name in layout.required_columns:
            if name.lower() not in first_record.fields:
                raise first_record.make_error(
                    f"no column {name!r}; the columns are {list(first_record.names)}"
                )

        def find_keys(*names: str | None) -> list[str]:
            return [name.lower() for name in names if name and name.lower() in first_record.fields]

        self.layout, self.is_document_context = layout, is_document_context
        self.has_region_rows = bool(layout.region_column and not layout.word_column)
        text_keys = find_keys(layout.word_column, layout.column, *_REGION_TEXT_COLUMNS)
        if not (text_keys or layout.region_columns):
            raise first_record.make_error("no column 'text'; name the text of the regions with --column")
        self.text_key = "" if layout.region_columns else text_keys[0]
        self.passage_key = layout.column.lower() if layout.column and layout.word_column else None
        self.document_keys = find_keys(*layout.document_columns or ["document"])
        self.sentence_keys = find_keys(*layout.sentence_columns)
        if self.passage_key:
            self.sentence_keys = [self.passage_key]
        elif not self.sentence_keys and (self.has_region_rows or not layout.index_column):
            default_keys = find_keys(*_SENTENCE_ID_COLUMNS, *_CONDITION_COLUMNS * layout.has_regions)
            self.sentence_keys = [key for key in default_keys if key != self.text_key]
        self.position_keys = (
            [] if layout.index_column or self.has_region_rows else find_keys(*_POSITION_COLUMNS)
        )

    def read_documents(self, records: Iterable[tuple[int, Record]]) -> list[list[CellGroup]]:
        """Return the groups of each document in reading order, with their cells sorted.

        Args:
            records: Each row's index and content.

        Raises:
            InputError: The rows are out of order or contradict each other, or a word is missing.
        """
        documents: dict[object, dict[object, CellGroup]] = {}
        is_sentence = not self.passage_key and bool(
            self.layout.sentence_column or not self.layout.word_column
        )
        for row_index, record, document_key, group_key in self._iter_keyed_records(records):
            groups = documents.setdefault(document_key, {})
            if group_key not in groups:
                passage = record.get_text(self.passage_key) if self.passage_key else None
                groups[group_key] = CellGroup(
                    record.location.rpartition(" ")[0], group_key[1:], is_sentence, passage
                )
            self._add_cells(groups[group_key], row_index, record)
        return [self._sort_groups(list(groups.values())) for groups in documents.values()]

    def _iter_keyed_records(
        self, records: Iterable[tuple[int, Record]]
    ) -> Iterator[tuple[int, Record, Any, Any]]:
        """Add the key of each row's document and group. Without an index, only adjacent words share one."""
        is_adjacent = not (self.layout.index_column or self.has_region_rows)
        document_number = group_number = row_count = disordered_count = 0
        previous: Record | None = None
        first_region, first_disordered = None, None
        for row_index, record in records:
            document, group = (_get_values(record, keys) for keys in (self.document_keys, self.sentence_keys))
            region = _get_values(
                record, [self.layout.region_column.lower()] if self.layout.region_column else []
            )
            if previous:
                _check_ids_are_filled(previous, record, [*self.document_keys, *self.sentence_keys])
            if previous and is_adjacent:
                step = self._find_position_step(previous, record)
                is_new_document = document != _get_values(previous, self.document_keys)
                is_new_group = (
                    is_new_document or group != _get_values(previous, self.sentence_keys) or step < 0
                )
                document_number += is_new_document
                group_number += is_new_group or bool(self.layout.region_columns)
                is_repeated = record.fields.get(self.text_key) == previous.fields.get(self.text_key)
                if self.layout.word_column and (is_new_group or is_repeated or step != 1):
                    disordered_count, first_disordered = disordered_count + 1, first_disordered or record
            elif previous and not self.layout.index_column and not self.sentence_keys:
                group_number += region == first_region
            first_region, previous, row_count = first_region or region, record, row_count + 1
            yield row_index, record, (document_number, *document), (group_number, *group)
        if first_disordered and row_count >= _MIN_ORDER_CHECK_ROWS and disordered_count > row_count / 2:
            raise first_disordered.make_error(
                f"most rows do not continue the text of the row above; {_ORDER_REMEDY}"
            )

    def _find_position_step(self, previous: Record, record: Record) -> float:
        """Return the difference in a column that is named like a word's position, or 1 if there is none."""
        first, second = (_get_values(row, self.position_keys[:1]) for row in (previous, record))
        return (
            float(second[0]) - float(first[0])
            if first and is_number(first[0]) and is_number(second[0])
            else 1
        )

    def _add_cells(self, group: CellGroup, row_index: int, record: Record) -> None:
        layout = self.layout
        for index, name in enumerate(layout.region_columns or ()):
            group.cells[index] = Cell(
                self._get_text(record, name.lower()), name, index, [row_index], record.number
            )
        if layout.region_columns:
            return
        text, position = self._get_text(record, self.text_key), float(row_index)
        (region,) = _get_values(record, [layout.region_column.lower()]) if layout.region_column else ("",)
        if layout.index_column:
            (value,) = _get_values(record, [layout.index_column.lower()])
            if not is_number(value):
                raise record.make_error(
                    f"the index {value!r} in the column {layout.index_column!r} is not a number"
                )
            position = float(value)
        elif (
            self.has_region_rows
            and not layout.sentence_column
            and any(cell.region == region for cell in group.cells.values())
        ):
            raise record.make_error(
                f"a second region {region!r} in one sentence; name all columns that identify a sentence, each"
                " with --sentence_column"
            )
        cell = group.cells.setdefault(position, Cell(text, sys.intern(region), position, [], record.number))
        if cell.text != text:
            raise record.make_error(
                f"{text!r} has the same index as {cell.text!r} in {group.location} {cell.number}; name all"
                " columns that distinguish their texts, each with --document_column or --sentence_column"
            )
        cell.row_indices.append(row_index)

    def _get_text(self, record: Record, key: str) -> str:
        value = record.fields.get(key)
        if value is None and not self.layout.word_column:
            return ""
        if value is None:
            raise record.make_error(
                f"no text in the column {key!r}; pandas reads words such as 'null' as missing, unless"
                " `keep_default_na=False`"
            )
        is_integer = isinstance(value, int) and not isinstance(value, bool)
        return sys.intern(str(value) if is_integer else " ".join(record.get_text(key).split()))

    def _sort_groups(self, groups: list[CellGroup]) -> list[CellGroup]:
        if not self.layout.index_column:
            return groups
        for group in groups:
            group.cells = dict(sorted(group.cells.items()))
        ranges = sorted((min(group.cells), max(group.cells)) for group in groups)
        if all(
            end < start for (_, end), (start, _) in pairwise(ranges)
        ):  # The index runs through the document.
            groups.sort(key=lambda group: min(group.cells))
        elif all(is_number(value) for group in groups for value in group.key):
            groups.sort(key=lambda group: list(map(float, group.key)))
        elif self.is_document_context:
            _check_not_interleaved(groups)
        if self.layout.word_column and not self.passage_key:
            _check_no_gaps(groups)
        return groups


def _get_values(record: Record, keys: Sequence[str]) -> tuple[str, ...]:
    return tuple("" if (value := record.fields.get(key)) is None else str(value).strip() for key in keys)


def _check_ids_are_filled(previous: Record, record: Record, keys: Sequence[str]) -> None:
    """An id that only some rows of a sentence have, as in merged cells, would split that sentence."""
    pairs = zip(keys, _get_values(previous, keys), _get_values(record, keys), strict=True)
    changes = [(key, first, second) for key, first, second in pairs if first != second]
    if changes and not any(first and second for _, first, second in changes):
        key, first, _ = changes[0]
        raise (record if first else previous).make_error(
            f"the column {key!r} is empty here, but not in the adjacent row; fill it in every row"
        )


def _check_not_interleaved(groups: Sequence[CellGroup]) -> None:
    """Sentences that are not numbered are in the order of their rows, unless those are shuffled."""
    first_rows = [[cell.row_indices[0] for cell in group.cells.values()] for group in groups]
    for group, (previous_rows, rows) in zip(groups[1:], pairwise(first_rows), strict=True):
        if min(rows) < max(previous_rows):
            message = "the order of the sentences is unknown; number them in --sentence_column"
            raise group.make_error(next(iter(group.cells.values())), message)


def _check_no_gaps(groups: Sequence[CellGroup]) -> None:
    """Raise if indices that count words omit one. Other indices, such as onset times, have no such gaps."""
    steps = [second - first for group in groups for first, second in pairwise(group.cells)]
    if not steps or fmean(step == 1 for step in steps) < 0.5:
        return
    previous = 0.0
    for group in groups:
        for position, cell in enumerate(group.cells.values()):
            # A sentence may follow omitted sentences, but one that starts at 2 lacks its first word.
            if cell.index != previous + 1 and (position or cell.index == 2):
                raise group.make_error(
                    cell,
                    f"{cell.text!r} has the index {cell.index:g}, but no row has the word before it; add the"
                    " missing rows, or name a column with the complete text with --column",
                )
            previous = cell.index
