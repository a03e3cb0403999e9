"""Read minimal pairs from a table with one pair per row, or from CLAMS's lines of judgment and sentence."""

import logging
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...errors import InputError
from ..dependency.sentence import find_text_error
from ..hub import is_hub_id, list_config_ids
from ..sources import DataSource, Source, SourcePart, resolve_files, resolve_source
from ..splits import get_stem
from ..tables import SPREADSHEET_SUFFIXES, Record, find_table
from ..text_file import TextFile

_NAME_PAIRS = (
    *(("good", "bad"), ("grammatical", "ungrammatical"), ("acceptable", "unacceptable")),
    *(("correct", "incorrect"), ("correct", "wrong")),
)
_COLUMN_PAIRS = [
    *(
        (pattern.format(good), pattern.format(bad))
        for good, bad in _NAME_PAIRS
        for pattern in ("sentence_{}", "{}_sentence", "{}")
    ),
    ("sen", "wrong_sen"),  # MultiBLiMP
]
_FILE_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".txt", *SPREADSHEET_SUFFIXES)
_CLAMS_LINE = re.compile(r"(true|false)\t([^\t]*)\t*", re.IGNORECASE)
_PHENOMENON_ALIASES = {"s-selection": "argument_structure"}  # BLiMP's authors report these together.
_REMEDY = "name the two columns with --good_column and --bad_column"


class MinimalPair(NamedTuple):
    """An acceptable and an unacceptable sentence, with their paradigm and its linguistic phenomenon."""

    good: str
    bad: str
    paradigm: str
    phenomenon: str


def read_paradigms(
    source: Source, good_column: str | None = None, bad_column: str | None = None
) -> dict[str, list[MinimalPair]]:
    """Read minimal pairs, grouped by paradigm.

    Args:
        source: A file, directory, glob, archive or Hub dataset id. If it has several parts, those without
            pair columns are skipped with a warning.
        good_column: The column of acceptable sentences. By default, common names are recognized.
        bad_column: The column of unacceptable sentences. It must be set together with `good_column`.

    Returns:
        The pairs of each paradigm, by paradigm name.

    Raises:
        InputError: If the source has no pairs, or a pair is invalid.
    """
    if bool(good_column) != bool(bad_column) or (
        good_column and good_column.lower() == str(bad_column).lower()
    ):
        raise InputError("--good_column and --bad_column must name two different columns")
    column_pairs = (
        [(good_column.lower(), bad_column.lower())] if good_column and bad_column else _COLUMN_PAIRS
    )
    named_parts = _list_named_parts(source)
    paradigms: dict[str, list[MinimalPair]] = {}
    for name, part in named_parts:
        if isinstance(part, TextFile) and _is_clams_file(part):
            pairs = _iter_clams_pairs(part, name)
        else:
            pairs = _iter_table_pairs(part, name, column_pairs, is_only_part=len(named_parts) == 1)
        for pair in pairs:
            paradigms.setdefault(pair.paradigm, []).append(pair)
    if not paradigms:
        raise InputError(f"{source}: no minimal pairs; {_REMEDY}")
    return paradigms


def _list_named_parts(source: Source) -> Sequence[tuple[str, SourcePart]]:
    """List each file or Hub config with the default paradigm name of its pairs."""
    if is_hub_id(DataSource.from_source(source).location):
        return [
            (config_id.partition(":")[2], part)
            for config_id in list_config_ids(str(source))
            for part in resolve_source(config_id, default_split="test")
        ]
    files = resolve_files(source, suffixes=_FILE_SUFFIXES, open_archives=True)
    stems = [file.path.name.partition(".")[0] or "pairs" for file in files]
    if len(set(stems)) < len(stems):  # as in `de/subj_rel.txt` and `fr/subj_rel.txt`
        stems = [(file.path.parent / get_stem(file.path)).as_posix() for file in files]
    return list(zip(stems, files, strict=True))


def _iter_table_pairs(
    part: SourcePart, name: str, column_pairs: Sequence[tuple[str, str]], *, is_only_part: bool
) -> Iterator[MinimalPair]:
    """Yield the pairs of a table. A part without pair columns is skipped, unless it is the only one."""
    records = find_table(part, [good for good, _ in column_pairs])
    if records == []:
        return
    if not records or not (columns := _find_columns(records[0], column_pairs)):
        if is_only_part:
            location = records[0].location if records else f"{part.name}, line 1"
            raise InputError(f"{location}: no column {column_pairs[0][0]!r}; {_REMEDY}")
        logging.getLogger(__name__).warning("%s: skipped, as it has no columns of pairs", part.name)
        return
    for record in records:
        good, bad = map(record.get_text, columns)
        if message := find_text_error(good) or find_text_error(bad):
            raise record.make_error(message)
        phenomenon = _get_first_value(record, "linguistics_term", "phenomenon")
        default_paradigm = (phenomenon if is_only_part else f"{name}/{phenomenon}") if phenomenon else name
        paradigm = _get_first_value(record, "uid", "paradigm") or default_paradigm
        yield MinimalPair(good, bad, paradigm, _PHENOMENON_ALIASES.get(phenomenon, phenomenon or paradigm))


def _find_columns(record: Record, column_pairs: Sequence[tuple[str, str]]) -> tuple[str, str] | None:
    """Return the first column pair in `record`, or one that lacks a column, which `get_text` reports."""
    for has_columns in (all, any):
        for columns in column_pairs:
            if has_columns(column in record.fields for column in columns):
                return columns
    return None


def _get_first_value(record: Record, *columns: str) -> str:
    values = (record.fields.get(column) for column in columns)
    return next((str(value).strip() for value in values if value not in (None, "")), "")


def _is_clams_file(file: TextFile) -> bool:
    if file.has_suffix(*SPREADSHEET_SUFFIXES):
        return False
    return bool(_CLAMS_LINE.fullmatch(next((line.strip() for line in file.head if line.strip()), "")))


def _iter_clams_pairs(file: TextFile, name: str) -> Iterator[MinimalPair]:
    """Pair each `True` sentence with every `False` sentence that directly follows it."""
    good, unpaired_line_number = None, None
    for line_number, line in enumerate(file.iter_lines(), 1):
        if not line.strip():
            continue
        if not (match := _CLAMS_LINE.fullmatch(line.strip())):
            raise InputError.from_location(
                file.name, line_number, "expected True or False, a tab and a sentence"
            )
        if message := find_text_error(match[2]):
            raise InputError.from_location(file.name, line_number, message)
        if match[1].lower() == "true":
            if unpaired_line_number:
                break
            good, unpaired_line_number = match[2], line_number
        elif good is None:
            raise InputError.from_location(
                file.name, line_number, "a False sentence must follow its True sentence"
            )
        else:
            unpaired_line_number = None
            yield MinimalPair(good, match[2], name, name)
    if unpaired_line_number:
        raise InputError.from_location(
            file.name, unpaired_line_number, "no False sentence follows this True sentence"
        )
