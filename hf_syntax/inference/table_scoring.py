"""Score the rows of a table of sentences, words or regions."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

lazy import pandas

from ..corpora.constituency.given_trees import GivenTrees
from ..corpora.stimuli import (
    WORD_ID_COLUMNS,
    Stimulus,
    group_documents,
    iter_record_stimuli,
    name_input_columns,
)
from ..corpora.table_layout import TableLayout
from ..corpora.tables import Record
from ..corpora.word_tables import WordRange, WordTable, read_word_table
from ..errors import InputError
from .measures import MeasureSettings, aggregate_measure

_DATAFRAME_NAME = "dataframe"


class _SentenceScorer(Protocol):
    """The part of `Scorer` that tables need."""

    language: str
    measures: MeasureSettings

    def stream(
        self, documents: Iterable[Sequence[Any]], trees: GivenTrees | None = None
    ) -> Iterator[Any]: ...


def iter_sentence_outputs(
    scorer: _SentenceScorer, table: WordTable, context: str, trees: GivenTrees | None
) -> Iterator[Any]:
    """Yield the `SurprisalOutput` of each of `table.sentences`. A repeated sentence is scored once."""
    if context == "document":
        yield from scorer.stream(table.documents, trees)
        return
    remaining_counts = Counter(table.sentences)
    new_outputs, outputs = scorer.stream(([words] for words in list(remaining_counts)), trees), {}
    for words in table.sentences:
        if words not in outputs:
            outputs[words] = next(new_outputs)
        remaining_counts[words] -= 1
        yield outputs[words] if remaining_counts[words] else outputs.pop(words)


def name_added_columns(table: WordTable, measure_names: Sequence[str]) -> dict[str, str]:
    """Map each column that the output adds to its name, which gets a number if the input has that name."""
    id_names = ["sentence_id"] if table.layout.has_regions else ["sentence_id", "word_id"]
    names = [name for name in id_names if name not in table.columns]
    names += [*["region", "text"] * bool(table.layout.region_columns), *measure_names]
    candidates = {
        name: (name, *(f"{name}_{number}" for number in range(2, len(table.columns) + 2))) for name in names
    }
    return {
        name: next(option for option in candidates[name] if option not in table.columns) for name in names
    }


def iter_added_cells(
    table: WordTable, outputs: Iterable[Any], measure_names: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """For each of `table.word_ranges`, yield the values that `name_added_columns` may select.

    The `outputs` of `iter_sentence_outputs` are consumed on demand, and discarded after their last row.
    """
    remaining_counts = Counter(
        word_range.sentence_index for word_range in table.word_ranges if _has_words(word_range)
    )
    pending, measures = enumerate(outputs), dict[int, Any]()
    for word_range in table.word_ranges:
        _, sentence_index, start, end, region = word_range
        cells: dict[str, Any] = dict.fromkeys(("sentence_id", "word_id", *measure_names))
        if table.layout.has_regions:
            cells |= {"sentence_id": sentence_index + 1, "region": region, "text": table.get_text(word_range)}
        if _has_words(word_range):
            while sentence_index not in measures:
                index, output = next(pending)
                measures[index] = output.measures
            cells |= {"sentence_id": sentence_index + 1, "word_id": start + 1}
            cells |= {
                name: aggregate_measure(name, measures[sentence_index][name][start:end])
                for name in measure_names
            }
            remaining_counts[sentence_index] -= 1
            if not remaining_counts[sentence_index]:
                del measures[sentence_index]
        yield cells


def iter_word_rows(
    sentence_id: int, stimulus: Stimulus, output: Any, input_names: Iterable[str]
) -> Iterator[list[Any]]:
    """For a table of sentences, yield each word's `WORD_ID_COLUMNS`, measures and input cells."""
    input_cells = list(map(stimulus.columns.get, input_names))
    for word_id, values in enumerate(zip(output.words, *output.measures.values(), strict=True), 1):
        yield [sentence_id, word_id, *values, *input_cells]


def score_dataframe(
    scorer: _SentenceScorer,
    dataframe: pandas.DataFrame,
    layout: TableLayout,
    context: str,
    trees: GivenTrees | None,
) -> pandas.DataFrame:
    """Implement `Scorer.score_table`."""
    if not isinstance(dataframe, pandas.DataFrame):
        raise TypeError(f"`dataframe` must be a pandas DataFrame, not {type(dataframe).__name__}")
    names, measure_names = list(map(str, dataframe.columns)), scorer.measures.names
    if len({name.strip().lower() for name in names}) < len(names):
        raise InputError(f"{_DATAFRAME_NAME}: two columns have the same name")

    def read_records() -> Iterator[Record]:
        rows = zip(dataframe.itertuples(index=False, name=None), dataframe.isna().to_numpy(), strict=True)
        for number, (values, is_missing) in enumerate(rows, 1):
            cells = {
                name: None if missing else value
                for name, value, missing in zip(names, values, is_missing, strict=True)
            }
            yield Record.from_mapping(_DATAFRAME_NAME, "row", number, cells)

    if layout.has_sentence_rows:
        document_column = next(iter(layout.document_columns), None)
        stimuli = list(
            iter_record_stimuli(_DATAFRAME_NAME, list(read_records()), layout.column, document_column)
        )
        return _score_sentence_rows(scorer, dataframe.set_axis(names, axis=1), stimuli, context, trees)

    table = read_word_table([read_records], layout, scorer.language, context=context, trees=trees)
    outputs = iter_sentence_outputs(scorer, table, context, trees)
    added = pandas.DataFrame(
        iter_added_cells(table, outputs, measure_names),
        columns=["sentence_id", "word_id", "region", "text", *measure_names],
    )
    is_retained = [name.strip().lower() in table.columns or not len(dataframe) for name in names]
    result = dataframe.iloc[[word_range.row_index for word_range in table.word_ranges], is_retained].copy()
    if layout.word_column and layout.region_column:
        word_name = next(
            name for name in result.columns if str(name).strip().lower() == layout.word_column.lower()
        )
        result[word_name] = added["text"].array
    for name, output_name in name_added_columns(table, measure_names).items():
        result[output_name] = added[name].array
    return result.reset_index(drop=True) if layout.region_columns else result


def _score_sentence_rows(
    scorer: _SentenceScorer,
    dataframe: pandas.DataFrame,
    stimuli: Sequence[Stimulus],
    context: str,
    trees: GivenTrees | None,
) -> pandas.DataFrame:
    columns = [*WORD_ID_COLUMNS, *scorer.measures.names]
    outputs = zip(stimuli, scorer.stream(group_documents(stimuli, context), trees), strict=True)
    rows = (row for number, entry in enumerate(outputs, 1) for row in iter_word_rows(number, *entry, ()))
    result, input_names = pandas.DataFrame(rows, columns=columns), name_input_columns(stimuli, columns)
    inputs = (
        dataframe[list(input_names)].iloc[result["sentence_id"].to_numpy(int) - 1].rename(columns=input_names)
    )
    return result.join(inputs.reset_index(drop=True))


def _has_words(word_range: WordRange) -> bool:
    return word_range.start < word_range.end
