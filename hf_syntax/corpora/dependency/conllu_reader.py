"""Read and validate CoNLL-U files."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain

from conllu import Token
from conllu.exceptions import ParseException
from conllu.parser import ANY_ID, DEFAULT_FIELDS, parse_id_value

from ...errors import InputError
from ..text_file import TextFile
from .sentence import Sentence, find_length_error, find_tree_error

CONLLU_SUFFIXES = (".conllu", ".conllup")
_COLUMNS_COMMENT = re.compile(r"#\s*global\.columns\s*=(.*)")  # CoNLL-U Plus declares its columns.
_FIRST_ROW = re.compile(r"\d+([-.]\d+)?((\t| {2,})[^\t ][^\t]*?){6}")


def is_conllu(file: TextFile) -> bool:
    """Return whether the suffix, a column declaration or the first row of `file` indicates CoNLL-U."""
    lines = [line.strip() for line in file.head]
    if file.has_suffix(*CONLLU_SUFFIXES, ".conll") or any(map(_COLUMNS_COMMENT.match, lines)):
        return True
    first_line = next((line for line in lines if line and not line.startswith("#")), "")
    return _FIRST_ROW.match(first_line) is not None


def iter_conllu_sentences(file: TextFile, *, annotated: bool = True) -> Iterator[Sentence]:
    """Stream the sentences of a CoNLL-U or CoNLL-U Plus file.

    Args:
        file: The file to read.
        annotated: Whether every sentence must have a valid dependency tree.

    Yields:
        Each sentence.

    Raises:
        InputError: If a row or a sentence is invalid.
    """
    comments: list[str] = []
    rows: list[Token] = []
    row_line_numbers: list[int] = []
    columns: Sequence[str] = DEFAULT_FIELDS
    for line_number, raw_line in enumerate(chain(file.iter_lines(), [""]), 1):
        line = raw_line.strip(" \t")
        # Comments precede their sentence, so a comment after a row ends the sentence, like a blank line.
        if rows and (not line or line.startswith("#")):
            sentence = Sentence(comments, rows)
            if sentence_error := find_sentence_error(sentence, annotated):
                row_index, message = sentence_error
                raise InputError.from_location(file.name, row_line_numbers[row_index], message)
            yield sentence
            comments, rows, row_line_numbers = [], [], []
        if declaration := _COLUMNS_COMMENT.match(line):
            columns = declaration[1].lower().split()
            if not {"id", "form"} <= set(columns):
                raise InputError.from_location(
                    file.name, line_number, "global.columns must include ID and FORM"
                )
        elif line.startswith("#"):
            comments.append(line)
        elif line:
            try:
                rows.append(_parse_row(line, columns))
            except ParseException as error:
                raise InputError.from_location(file.name, line_number, str(error)) from error
            row_line_numbers.append(line_number)


def _parse_row(line: str, columns: Sequence[str]) -> Token:
    # Values remain strings, because the field parsers of `conllu` would rewrite FEATS and MISC.
    values = [value.strip(" ") for value in (line.split("\t") if "\t" in line else re.split(" {2,}", line))]
    if len(values) != len(columns):
        raise ParseException(f"expected {len(columns)} tab-separated CoNLL-U columns, found {len(values)}")
    fields = dict(zip(columns, values, strict=True))
    if not fields["form"]:
        raise ParseException("the word's form is empty")
    if not ANY_ID.fullmatch(row_id := fields["id"]):
        raise ParseException(
            f"bad id {row_id!r}: expected a number (3), a range (3-4) or an empty node (3.1)"
        )
    return Token({name: fields.get(name) or "_" for name in DEFAULT_FIELDS} | {"id": parse_id_value(row_id)})


def find_sentence_error(sentence: Sentence, annotated: bool) -> tuple[int, str] | None:
    """Validate the ids, the length and optionally the tree of a sentence.

    Args:
        sentence: The sentence to validate.
        annotated: Whether it must have a valid dependency tree.

    Returns:
        The index of the first invalid row and an error message, or `None` if the sentence is valid.
    """
    word_indices: list[int] = []
    for index, row in enumerate(sentence.rows):
        expected_id = len(word_indices) + 1
        match row["id"]:
            case int(word_id) if word_id != expected_id:
                hint = " (is a blank line missing?)" if word_id == 1 else ""
                return index, f"bad id {word_id}: expected {expected_id}{hint}"
            case int():
                word_indices.append(index)
            case (first_id, "-", last_id) if first_id != expected_id or last_id > len(sentence.word_rows):
                return index, f"bad id {first_id}-{last_id}: a range must cover the words that follow it"
            case (word_id, ".", node_id) if word_id != expected_id - 1:
                return (
                    index,
                    f"bad id {word_id}.{node_id}: an empty node here must be {expected_id - 1}.{node_id}",
                )
    if not word_indices:
        return 0, "the sentence has no words"
    if message := find_length_error(sentence.words):
        return 0, message
    if _lacks_forms(sentence):
        return 0, "every FORM is `_`: this treebank is distributed without its text, so restore that first"
    if not annotated:
        return None
    for index, row in zip(word_indices, sentence.word_rows, strict=True):
        if not re.fullmatch(r"-?[0-9]{1,9}", row["head"]):
            return index, f"the head must be a number, not {row['head']!r}"
        if row["deprel"] == "_":
            return index, "the relation (DEPREL) is missing"
    if tree_error := find_tree_error(sentence.heads):
        word_id, message = tree_error
        return word_indices[word_id - 1], message
    return None


def _lacks_forms(sentence: Sentence) -> bool:
    """Return whether the text was removed. A short sentence of underscores tagged as symbols is valid."""
    return all(row["form"] == "_" for row in sentence.word_rows) and (
        len(sentence.word_rows) > 2 or not set(sentence.upos) <= {"PUNCT", "SYM", "X", "_"}
    )
