"""Load dependency treebanks from files or from the Hub."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

lazy from datasets import Dataset

from ...errors import InputError
from ..hub import HubSplit
from ..memory_mapping import write_dataset
from ..sources import DataSource, Source, SourcePart, resolve_source
from .conllu_reader import CONLLU_SUFFIXES, find_sentence_error, is_conllu, iter_conllu_sentences
from .labels import get_universal_relation
from .sentence import Sentence, SurfaceToken, make_row

# For each CoNLL-U field: its column in Universal Dependencies on the Hub, then in `load_dependencies`.
_HUB_COLUMNS = {
    "form": ("tokens", "words"),
    "upos": ("upos",),
    "head": ("head", "heads"),
    "deprel": ("deprel", "deprels"),
}
_DICT_ITEM = re.compile(r"""['"]([^'"]+)['"]: ['"]([^'"]+)['"]""")
_OPTIONAL_HUB_COLUMNS = {"lemma": "lemmas", "feats": "feats"}


def load_dependencies(source: Source, split: str | None = None, *, encoding: str | None = None) -> Dataset:
    """Load a dependency treebank.

    Args:
        source: A file, directory, glob, archive or Hub dataset id. Files must be in CoNLL-U format.
        split: The split to read, such as `"train"` or `"dev"`. By default, all splits are read.
        encoding: The encoding of the files. The default is UTF-8, or UTF-16 with a byte-order mark.

    Returns:
        A memory-mapped dataset with the columns `words`, `upos`, `heads` and `deprels`. Heads are 1-based,
        and the head of the root is 0. Multiword ranges and empty nodes are omitted.

    Raises:
        InputError: If the source or the split is missing, or a sentence is invalid.

    Examples:
        >>> from hf_syntax import load_dependencies
        >>> treebank = load_dependencies("hf_syntax/corpora/sample", split="dev")
        >>> treebank.column_names
        ['words', 'upos', 'heads', 'deprels']
    """
    return write_dataset(map(convert_to_row, iter_treebank(DataSource.from_source(source, encoding), split)))


def convert_to_row(sentence: Sentence) -> dict[str, Any]:
    """Convert `sentence` to a row with the columns of `load_dependencies`."""
    return {name: getattr(sentence, name) for name in ("words", "upos", "heads", "deprels")}


def convert_to_training_row(sentence: Sentence) -> dict[str, Any]:
    """Extend the row of `convert_to_row` with all that `train-encoder` learns from."""
    # Strings give every batch of rows the same Arrow schema, whether or not it has a multiword token.
    tokens = ["\t".join([form, *words]) if len(words) > 1 else form for form, words in sentence.tokens]
    columns = {"lemmas": sentence.lemmas, "feats": sentence.feats, "tokens": tokens, "text": sentence.text}
    return convert_to_row(sentence) | columns


def get_tokens(row: Mapping[str, Any]) -> list[SurfaceToken]:
    """Return the tokens of a row from `convert_to_training_row`."""
    fields = (token.split("\t") for token in row["tokens"])
    return [SurfaceToken(form, tuple(words) or (form,)) for form, *words in fields]


def read_treebank(
    source: Source, split: str | None = None, *, default_split: str | None = None, paper_filter: bool = False
) -> list[Sentence]:
    """Return the sentences of `iter_treebank` as a list."""
    return list(iter_treebank(source, split, default_split=default_split, paper_filter=paper_filter))


def iter_treebank(
    source: Source, split: str | None = None, *, default_split: str | None = None, paper_filter: bool = False
) -> Iterator[Sentence]:
    """Stream the validated sentences of a dependency treebank.

    Args:
        source: A file, directory, glob, archive or Hub dataset id.
        split: A split that the source must contain.
        default_split: The split to read if `split` is `None` and the source contains several.
        paper_filter: Whether to skip, like Iwamoto et al. (2023), sentences that have fewer than five tokens,
            the tag `X` or the relation `dep`.

    Yields:
        Each sentence.
    """
    is_empty = True
    for part in resolve_source(source, split, default_split=default_split, suffixes=CONLLU_SUFFIXES):
        for sentence in iter_part_dependencies(part):
            if not paper_filter or _passes_paper_filter(sentence):
                is_empty = False
                yield sentence
    if is_empty:
        raise InputError(f"{source}: no sentences" + (" pass the paper's filter" if paper_filter else ""))


def has_dependencies(part: SourcePart) -> bool:
    """Return whether a file is CoNLL-U, or a Hub split has a column of heads and none of trees."""
    if isinstance(part, HubSplit):
        names = set(part.rows.column_names)
        return "tree" not in names and not names.isdisjoint(_HUB_COLUMNS["head"])
    return is_conllu(part)


def iter_part_dependencies(part: SourcePart) -> Iterator[Sentence]:
    """Stream the validated sentences of one file or Hub split."""
    return _iter_hub_sentences(part) if isinstance(part, HubSplit) else iter_conllu_sentences(part)


def _passes_paper_filter(sentence: Sentence) -> bool:
    """Apply the filter of Iwamoto et al. (2023), whose sentence counts treat multiword ranges as tokens."""
    return (
        len(sentence.word_rows) + len(sentence.multiword_rows) >= 5
        and "X" not in sentence.upos
        and "dep" not in map(get_universal_relation, sentence.deprels)
    )


def _format_hub_field(name: str, value: Any) -> tuple[str, str]:
    """Some revisions write features as a Python dict, and missing ones as `None`."""
    text = "_" if value is None or value == "" else str(value)
    if name == "feats" and text.startswith(("{", "None")):
        text = "|".join(f"{key}={item}" for key, item in _DICT_ITEM.findall(text)) or "_"
    return name, text


def _iter_hub_sentences(part: HubSplit) -> Iterator[Sentence]:
    field_columns = {name: part.find_column(*candidates) for name, candidates in _HUB_COLUMNS.items()}
    field_columns |= {
        name: column for name, column in _OPTIONAL_HUB_COLUMNS.items() if column in part.rows.column_names
    }
    columns = list(field_columns.values())
    features = [getattr(part.rows.features[column], "feature", None) for column in columns]
    decoders = [getattr(feature, "int2str", list) for feature in features]  # `ClassLabel` stores indices.
    for row_number, row in enumerate(part.rows, 1):
        location = f"{part.name}, row {row_number}"
        column_values = [decode(row[column]) for decode, column in zip(decoders, columns, strict=True)]
        if len(set(map(len, column_values))) > 1:
            raise InputError(f"{location}: the columns {columns} have different lengths")
        tokens = (
            dict(map(_format_hub_field, field_columns, values, strict=True))
            for values in zip(*column_values, strict=True)
        )
        # Some revisions list multiword ranges and empty nodes among the tokens, with no head.
        words = (token for token in tokens if token["head"] not in ("None", "_"))
        word_rows = [make_row(id=word_id, **word) for word_id, word in enumerate(words, 1)]
        sentence = Sentence([], word_rows, row.get("text"))
        if sentence_error := find_sentence_error(sentence, annotated=True):
            raise InputError(f"{location}: {sentence_error[1]}")
        yield sentence
