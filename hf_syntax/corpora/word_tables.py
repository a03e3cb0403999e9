"""Rebuild the sentences of a table of words or regions, and map each output row to its words."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain, groupby, pairwise
from operator import attrgetter
from typing import Any, NamedTuple

from ..errors import InputError
from .constituency.given_trees import GivenTrees
from .dependency.sentence import find_length_error
from .normalization import compute_comparison_key
from .sentence_splitting import split_sentences
from .spacing import is_unspaced_text, join_words, segment_words
from .table_cells import Cell, CellGroup, CellReader
from .table_layout import TableLayout
from .tables import Record, RecordReader, make_header_error, open_table
from .text_file import TextFile


class WordRange(NamedTuple):
    """The words of one output row. An empty cell has none.

    Attributes:
        row_index: The input row whose columns it repeats.
        sentence_index: An index into `WordTable.sentences`.
        start: The index of its first word in that sentence.
        end: The index after its last word.
        region: The label of its region, if the layout has regions.
    """

    row_index: int
    sentence_index: int
    start: int
    end: int
    region: str = ""


@dataclass
class WordTable:
    """The text of one or more tables, which is all that is held in memory.

    Attributes:
        layout: Their columns.
        readers: Stream the records of each table.
        sentences: The words of each sentence.
        documents: The range of `sentences` in each document. Equal documents are listed once.
        word_ranges: The output rows, in the order of their input rows.
        columns: The input columns that the output has, by their lowercase names.
    """

    layout: TableLayout
    readers: Sequence[RecordReader]
    sentences: list[tuple[str, ...]] = field(default_factory=list)
    documents: dict[tuple[tuple[str, ...], ...], range] = field(default_factory=dict)
    word_ranges: list[WordRange] = field(default_factory=list)
    columns: dict[str, str] = field(default_factory=dict)

    def iter_records(self) -> Iterator[Record]:
        """Read the input rows again."""
        return chain.from_iterable(read_records() for read_records in self.readers)

    def iter_output_records(self) -> Iterator[Record]:
        """Yield the input row of each of `word_ranges`."""
        records = enumerate(self.iter_records())
        for row_index, word_ranges in groupby(self.word_ranges, attrgetter("row_index")):
            record = next(record for index, record in records if index == row_index)
            yield from (record for _ in word_ranges)

    def get_text(self, word_range: WordRange) -> str:
        """Return the words of `word_range`, with their spacing."""
        if word_range.start == word_range.end:
            return ""
        segments = join_words(self.sentences[word_range.sentence_index])
        return "".join(segments[word_range.start : word_range.end]).strip()


def open_word_tables(files: Iterable[TextFile], layout: TableLayout) -> list[RecordReader]:
    """Return the reader of each of `files`, or raise `InputError` if its header does not match `layout`."""
    readers = []
    for file in files:
        if not (reader := open_table(file, layout.required_columns[:1], has_words=True)):
            raise make_header_error(file, layout.required_columns[:1])
        readers.append(reader)
    return readers


def read_word_table(
    readers: Sequence[RecordReader],
    layout: TableLayout,
    language: str,
    *,
    context: str = "sentence",
    trees: GivenTrees | None = None,
) -> WordTable:
    """Read and validate tables of words or regions.

    Args:
        readers: One for each table. No document spans two tables.
        layout: Their columns.
        language: Its rules split passages into sentences.
        context: With `"document"`, the order of the sentences must be known.
        trees: If set, these determine the sentences instead of the rules, and each sentence must have one.

    Returns:
        The sentences and the output rows.

    Raises:
        InputError: The rows do not determine a text, or a sentence is too long.
    """
    table, row_count = WordTable(layout, readers), 0
    region_indices: dict[int, int] = {}  # For each row that is summed, the first row of its region.
    for read_records in readers:
        if (first_record := next(read_records(), None)) is None:
            continue
        reader = CellReader(layout, first_record, context == "document")
        for groups in reader.read_documents(enumerate(_collect_columns(read_records(), table), row_count)):
            sentences = [
                sentence for group in groups for sentence in _split_group(group, layout, language, trees)
            ]
            row_count += len({row for cells in sentences for cell, _ in cells for row in cell.row_indices})
            _add_document(table, sentences, region_indices)
    table.word_ranges.sort(key=attrgetter("row_index"))
    for name in layout.region_columns or ():
        table.columns.pop(name.lower(), None)
    if region_indices:
        for key in _find_varying_columns(table, region_indices) - {str(layout.word_column).lower()}:
            del table.columns[key]
    return table


type _Sentence = list[tuple[Cell, list[str]]]  # Each cell with its words.


def _collect_columns(records: Iterable[Record], table: WordTable) -> Iterator[Record]:
    for record in records:
        if not record.fields.keys() <= table.columns.keys():  # The objects of JSON may have different keys.
            table.columns |= {
                key: name
                for key, name in zip(record.fields, record.names, strict=True)
                if key not in table.columns
            }
        yield record


def _split_group(
    group: CellGroup, layout: TableLayout, language: str, trees: GivenTrees | None
) -> list[_Sentence]:
    """Split a group into sentences. No sentence ends inside a cell."""
    # A word is never split further, but a region in a script without spaces is.
    is_unspaced = is_unspaced_text("".join(cell.text for cell in group.cells.values()))
    split_cell = _split_text if is_unspaced and not layout.word_column else str.split
    cells = _align_passage(group, group.passage) if group.passage is not None else list(group.cells.values())
    entries = [(cell, split_cell(cell.text) if cell.text else []) for cell in cells]
    words = [word for _, cell_words in entries for word in cell_words]
    offsets = list(accumulate((len(cell_words) for _, cell_words in entries), initial=0))
    starts = [] if group.is_sentence else _find_sentence_starts(group, cells, offsets, words, language, trees)
    boundaries = sorted({0, len(entries), *(bisect_left(offsets, start) for start in starts)})
    for start, end in pairwise(boundaries):
        if message := find_length_error(words[offsets[start] : offsets[end]]):
            raise group.make_error(
                cells[start], f"{message}; name the column of sentence ids with --sentence_column"
            )
        if trees and offsets[start] < offsets[end]:
            try:
                trees.find_trees(words[offsets[start] : offsets[end]])
            except InputError as error:
                raise group.make_error(cells[start], str(error)) from error
    return [entries[start:end] for start, end in pairwise(boundaries)]


def _split_text(text: str) -> list[str]:
    return [segment.removeprefix(" ") for segment in segment_words(text)]


def _find_sentence_starts(
    group: CellGroup,
    cells: Sequence[Cell],
    offsets: Sequence[int],
    words: Sequence[str],
    language: str,
    trees: GivenTrees | None,
) -> Iterator[int]:
    """Yield the index of the first word of each sentence but the first."""
    if trees:
        start = 0
        while start < len(words):
            try:
                start += trees.count_sentence_words(words[start : start + trees.max_length])
            except InputError as error:
                raise group.make_error(cells[bisect_left(offsets, start)], str(error)) from error
            yield from [start] if start < len(words) else []
    elif words:
        segments = join_words(words)
        word_starts = list(accumulate((len(segment.lstrip(" ")) for segment in segments), initial=0))
        lengths = (len(text.replace(" ", "")) for text in split_sentences("".join(segments), language))
        yield from filter(len(words).__gt__, (bisect_left(word_starts, end) for end in accumulate(lengths)))


def _align_passage(group: CellGroup, passage: str) -> list[Cell]:
    """Return a cell for each word of `passage`. Those that no row has are only context."""
    first_cell = next(iter(group.cells.values()))
    words = _split_text(passage) if passage.strip() else []
    aligned = [Cell(word, "", 0, [], first_cell.number) for word in words]
    positions: dict[str, list[int]] = {}
    for position, word in enumerate(words):
        positions.setdefault(compute_comparison_key(word), []).append(position)
    previous_position, previous_index = -1, min(first_cell.index - 1, 0)
    for cell in group.cells.values():
        candidates = positions.get(compute_comparison_key(cell.text), [])
        if not (candidates := candidates[bisect_left(candidates, previous_position + 1) :]):
            raise group.make_error(cell, f"the word {cell.text!r} is not in the rest of its text")
        expected_position = previous_position + cell.index - previous_index
        position = min(candidates, key=lambda candidate: abs(candidate - expected_position))
        aligned[position] = Cell(words[position], cell.region, cell.index, cell.row_indices, cell.number)
        previous_position, previous_index = position, cell.index
    return aligned


def _add_document(table: WordTable, sentences: Sequence[_Sentence], region_indices: dict[int, int]) -> None:
    all_words = [tuple(word for _, words in cells for word in words) for cells in sentences]
    document = tuple(filter(None, all_words))
    if document and document not in table.documents:
        table.documents[document] = range(len(table.sentences), len(table.sentences) + len(document))
        table.sentences += document
    is_summed = bool(table.layout.word_column and table.layout.region_column)
    sentence_indices = iter(table.documents.get(document, ()))
    for cells, words in zip(sentences, all_words, strict=True):
        sentence_index, start = next(sentence_indices) if words else 0, 0
        for _, group in groupby(cells, lambda entry: entry[0].region if is_summed else object()):
            entries = list(group)
            end, region = start + sum(len(cell_words) for _, cell_words in entries), entries[0][0].region
            row_indices = [row_index for cell, _ in entries for row_index in cell.row_indices]
            if is_summed and row_indices:
                region_indices |= dict.fromkeys(row_indices, min(row_indices))
                row_indices = [min(row_indices)]
            table.word_ranges += (
                WordRange(row_index, sentence_index, start, end, region) for row_index in row_indices
            )
            start = end


def _find_varying_columns(table: WordTable, region_indices: Mapping[int, int]) -> set[str]:
    """Return the columns that have several values within one region."""
    first_rows: dict[int, dict[str, Any]] = {}
    varying_keys = set[str]()
    for row_index, record in enumerate(table.iter_records()):
        first_row = first_rows.setdefault(region_indices[row_index], record.fields)
        varying_keys.update(
            key for key in table.columns if str(first_row.get(key)) != str(record.fields.get(key))
        )
    return varying_keys
