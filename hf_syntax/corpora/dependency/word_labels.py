"""The CoNLL-U columns that a parser predicts for each word alone: UPOS, FEATS and LEMMA."""

from collections.abc import Iterable, Mapping
from typing import Any

from .lemmas import apply_edit_script, compute_edit_script

# In alphabetical order, as in config.json. Each value is the column's name in a row of a dataset.
WORD_COLUMNS = {"feats": "feats", "lemma": "lemmas", "upos": "upos"}


def get_word_labels(row: Mapping[str, Any], column: str) -> list[str | None]:
    """Return the label of each word of `row` for a key of `WORD_COLUMNS`, or None where it is unannotated."""
    values = row.get(WORD_COLUMNS[column]) or [None] * len(row["words"])
    if column == "feats":  # Here `_` means that the word has no features.
        return list(values)
    if column == "upos":
        return [None if value == "_" else value for value in values]
    return [
        None if lemma is None or lemma == "_" != form else compute_edit_script(form, lemma)
        for form, lemma in zip(row["words"], values, strict=True)
    ]


def collect_word_labels(rows: Iterable[Mapping[str, Any]]) -> dict[str, list[str]]:
    """Return the sorted labels of each column that `rows` annotate."""
    labels: dict[str, set[str | None]] = {column: set() for column in WORD_COLUMNS}
    annotated_columns = set()
    for row in rows:
        for column, name in WORD_COLUMNS.items():
            labels[column].update(get_word_labels(row, column))
            if any(value != "_" for value in row.get(name) or ()):
                annotated_columns.add(column)
    return {column: sorted(filter(None, labels[column])) for column in labels if column in annotated_columns}


def decode_word_label(form: str, column: str, ranked_labels: Iterable[str]) -> str:
    """Return the value of `column` for the first label that applies. If none does, the lemma is `form`."""
    if column != "lemma":
        return next(iter(ranked_labels))
    return next(filter(None, (apply_edit_script(form, script) for script in ranked_labels)), form)
