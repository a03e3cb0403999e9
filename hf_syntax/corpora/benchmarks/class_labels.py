"""Parse the labels of a table, and decide whether they are classes or regression targets."""

import math
import re
import unicodedata
from collections.abc import Sequence

from ..normalization import normalize_nfc
from ..tables import Record, is_number

_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")
_THOUSANDS_COMMA = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_MIN_EXAMPLES_FOR_CLASS_CHECK = 20
_TOTAL_ROW_NAMES = ("total", "grand total", "sum")


def get_label(record: Record, column: str) -> str:
    """Return the normalized label in `column` of `record`. A missing label raises `InputError`."""
    value = record.fields.get(column)
    if not isinstance(value, str | int | float) or not (label := str(value).strip()) or value != value:
        raise record.make_error(f"no label in the column {column!r}")
    # pandas writes 1 as 1.0, and a spreadsheet as 1,0 or 1.00E+00.
    is_formatted = not label.lstrip("-").isalnum() or (label.isdecimal() and not label.isascii())
    if is_formatted and (number := parse_number(label)) is not None and not _THOUSANDS_COMMA.fullmatch(label):
        return str(int(number)) if number.is_integer() else normalize_nfc(label)
    return normalize_nfc(label)


def parse_number(label: str) -> float | None:
    """Return the value of `label`, which may have a decimal comma, or `None` if it is not a number."""
    text = unicodedata.normalize("NFKC", label).replace("−", "-")
    if _DECIMAL_COMMA.fullmatch(text):
        text = text.replace(",", ".")
    return float(text) if is_number(text) else None


def find_classes(records: Sequence[Record], column: str, is_regression: bool | None) -> tuple[str, ...]:
    """Determine the classes of a label column.

    Args:
        records: The training records.
        column: The lowercase name of the label column.
        is_regression: Whether the labels are regression targets. By default they are if all of them are
            numbers and at least one is not an integer.

    Returns:
        The sorted classes, or an empty tuple for regression.

    Raises:
        InputError: If the labels are constant, inconsistent or ambiguous.
    """
    labels = [get_label(record, column) for record in records]
    if len(set(labels)) < 2:
        raise records[0].make_error(f"every example has the label {labels[0]!r}")
    _check_total_row(records[-1], labels)
    if is_regression is None:
        is_regression = _detect_regression(records, labels)
    if is_regression:
        _check_decimal_commas(records, labels)
        return ()
    spellings: dict[str, str] = {}
    for record, label in zip(records, labels, strict=True):
        first_spelling = spellings.setdefault(
            unicodedata.normalize("NFKC", label).casefold().rstrip("."), label
        )
        if first_spelling != label:
            raise record.make_error(
                f"is the label {label!r} meant to be {first_spelling!r}? Use one spelling, or"
                " clearly distinct labels"
            )
    return tuple(sorted(spellings.values()))


def _check_total_row(last_record: Record, labels: Sequence[str]) -> None:
    if any(str(value).strip(" :").lower() in _TOTAL_ROW_NAMES for value in last_record.fields.values()):
        *numbers, last_number = (parse_number(label) or 0 for label in labels)
        if last_number and math.isclose(last_number, sum(numbers), rel_tol=1e-3):
            raise last_record.make_error("this row is the total of the labels above it; remove it")


def _detect_regression(records: Sequence[Record], labels: Sequence[str]) -> bool:
    numbers = list(map(parse_number, labels))
    has_fractions = any(number is not None and not number.is_integer() for number in numbers)
    if None not in numbers:
        return has_fractions
    index = numbers.index(None)
    if has_fractions or 2 * numbers.count(None) <= len(numbers):
        raise records[index].make_error(
            f"the label {labels[index]!r} is not a number, but others are; correct or remove this row, or"
            " pass --classification if the labels are classes"
        )
    if len(labels) >= _MIN_EXAMPLES_FOR_CLASS_CHECK and 2 * len(set(labels)) > len(labels):
        raise records[index].make_error(
            f"{len(labels)} examples have {len(set(labels))} different labels, such as {labels[index]!r};"
            " write ratings as plain numbers, or pass --classification"
        )
    return False


def _check_decimal_commas(records: Sequence[Record], labels: Sequence[str]) -> None:
    """Reject ambiguous commas: `1,250` is a decimal only if another label uses a decimal comma."""
    indices = [index for index, label in enumerate(labels) if _DECIMAL_COMMA.fullmatch(label)]
    has_decimal_points = any("." in label for label in labels)
    if indices and (
        has_decimal_points or all(_THOUSANDS_COMMA.fullmatch(labels[index]) for index in indices)
    ):
        raise records[indices[0]].make_error(
            f"the comma in the label {labels[indices[0]]!r} may separate decimals or thousands; write"
            " numbers with a decimal point and no other separator"
        )
