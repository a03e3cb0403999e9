"""The columns of a table whose rows are words or regions."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import InputError


@dataclass(frozen=True)
class TableLayout:
    """The names of the columns, in any case. docs/tables.md describes each.

    Attributes:
        column: The text of a row: its sentence or its region, or with `word_column` its complete passage.
        word_column: The word of a row.
        sentence_column: One or more columns that identify a sentence.
        document_column: One or more columns that identify a document.
        index_column: The position of a row in its sentence or document.
        region_column: The label of a row's region.
        region_columns: In a table with one sentence per row, the text of each region.

    Raises:
        InputError: The columns contradict each other.
    """

    column: str | None = None
    word_column: str | None = None
    sentence_column: str | Sequence[str] | None = None
    document_column: str | Sequence[str] | None = None
    index_column: str | None = None
    region_column: str | None = None
    region_columns: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.region_columns and any(
            (self.column, self.word_column, self.sentence_column, self.index_column, self.region_column)
        ):
            raise InputError(
                "--region_columns is for one sentence per row, and combines only with --document_column"
            )
        if self.has_sentence_rows and (
            self.sentence_column or self.index_column or self.document_columns[1:]
        ):
            raise InputError(
                "--sentence_column, --index_column and a repeated --document_column require --word_column or"
                " --region_column"
            )

    @property
    def has_sentence_rows(self) -> bool:
        """Whether each row is a sentence without regions."""
        return not (self.word_column or self.has_regions)

    @property
    def has_regions(self) -> bool:
        """Whether the output has one row for each region."""
        return bool(self.region_column or self.region_columns)

    @property
    def sentence_columns(self) -> list[str]:
        """`sentence_column` as a list."""
        return _convert_to_list(self.sentence_column)

    @property
    def document_columns(self) -> list[str]:
        """`document_column` as a list."""
        return _convert_to_list(self.document_column)

    @property
    def required_columns(self) -> list[str]:
        """All named columns. The header is recognized by the first."""
        names = (self.word_column, self.region_column, *_convert_to_list(self.region_columns), self.column)
        return [*filter(None, (*names, self.index_column)), *self.sentence_columns, *self.document_columns]


def _convert_to_list(names: str | Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())
