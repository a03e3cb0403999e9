"""`evaluate reading-times` as a complete job: from a table of words and times to the gain of a regression."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal

lazy import numpy as np
lazy from wordfreq import zipf_frequency

from ..corpora.constituency.given_trees import GivenTrees
from ..corpora.languages import get_model_language
from ..corpora.sources import DataSource, resolve_files
from ..corpora.table_layout import TableLayout
from ..corpora.tables import Record, is_number
from ..corpora.word_tables import WordTable, open_word_tables, read_word_table
from ..errors import InputError
from ..inference.measures import normalize_measure_names
from ..inference.table_scoring import iter_sentence_outputs
from ..utils.extras import require_module
lazy from ..evaluation.reading_times import ReadingTimeRegression, ReadingTimes, evaluate_reading_times
lazy from ..inference.scorer import Scorer, list_supported_measures
lazy from ..models.loading import load_config
lazy from ..utils.progress import track_progress

_MISSING_VALUES = ("", ".", "na", "n/a", "nan", "null")  # EyeLink's Data Viewer writes the period.


def run_reading_times_benchmark(
    *,
    model: str,
    data: str,
    word_column: str,
    time_column: str,
    encoding: str | None = None,
    device: str | None = None,
    dtype: str = "float32",
    language: str | None = None,
    context: Literal["sentence", "document"] = "sentence",
    column: str | None = None,
    sentence_column: Sequence[str] | None = None,
    document_column: Sequence[str] | None = None,
    index_column: str | None = None,
    frequency_column: str | None = None,
    spillover: int = 2,
    measures: Sequence[str] = ("surprisal",),
    trees: str | None = None,
    baseline: str | None = None,
    raw: bool = False,
    **scorer_options: Any,
) -> dict[str, Any]:
    """Evaluate a model's measures as predictors of reading times. See `evaluation` for the common arguments.

    Args:
        word_column: With `column`, `sentence_column`, `document_column` and `index_column`, a `TableLayout`.
        time_column: The reading times. Those of one word, such as each participant's, are averaged.
        context: With `"document"`, each sentence is conditioned on the preceding ones.
        frequency_column: The log frequency of each word. Defaults to that of the wordfreq package.
        spillover: The number of preceding words whose predictors are included.
        measures: The predictors from `model`.
        trees: A treebank that replaces the search of a model that generates trees.
        baseline: A second model. It contributes those of `measures` that it has, or else its surprisal.
        raw: Whether to omit the word-boundary correction.
        **scorer_options: `pretokenized`, and fields of `BeamSettings`.

    Returns:
        The result of `evaluate_reading_times`, and the `protocol`.
    """
    require_module("statsmodels", "evaluate reading-times")
    if not frequency_column:
        require_module("wordfreq", "evaluate reading-times without --frequency_column")
    if spillover < 0:
        raise InputError(f"--spillover must be at least 0, not {spillover}")
    layout = TableLayout(column, word_column, sentence_column, document_column, index_column)
    readers = open_word_tables(resolve_files(DataSource(data, encoding)), layout)
    given_trees = GivenTrees.from_source(DataSource(trees, encoding)) if trees else None
    language = get_model_language(load_config(model), language)
    table = read_word_table(readers, layout, language, context=context, trees=given_trees)
    if not table.sentences:
        raise InputError(f"{data}: no words")
    for name in filter(None, (time_column, frequency_column)):
        if name.lower() not in table.columns:
            raise InputError(f"{data}: no column {name!r}; the columns are {list(table.columns.values())}")
    corpus = _collect_reading_times(table, time_column, frequency_column, language)
    try:
        regression = ReadingTimeRegression(corpus, spillover)
    except InputError as error:
        raise InputError(f"{data}: {error}") from error

    def load_scorer(name: str, measure_names: Iterable[str]) -> Scorer:
        options = {
            "language": language,
            "word_boundaries": not raw,
            "measures": measure_names,
        } | scorer_options
        scorer = Scorer.from_pretrained(name, device, dtype, **options)
        scorer.check_context(context)
        return scorer

    def compute_predictors(scorer: Scorer) -> dict[str, np.ndarray]:
        outputs = iter_sentence_outputs(scorer, table, context, given_trees if scorer.has_trees else None)
        rows = [output.measures for output in track_progress(outputs, len(table.sentences))]
        return {name: np.concatenate([row[name] for row in rows]) for name in scorer.measures.names}

    scorer, baseline_scorer = load_scorer(model, normalize_measure_names(measures)), None
    if trees:
        scorer.check_supports_trees()
    if baseline:
        supported_names = list_supported_measures(load_config(baseline))
        baseline_scorer = load_scorer(
            baseline, [name for name in measures if name in supported_names] or supported_names[:1]
        )
    scores = evaluate_reading_times(
        regression,
        compute_predictors(scorer),
        compute_predictors(baseline_scorer) if baseline_scorer else None,
    )
    protocol = {"context": context, "spillover": spillover, "frequency": frequency_column or "wordfreq"}
    protocol["measures"] = ", ".join(scorer.measures.names)
    if baseline_scorer:
        protocol["baseline_measures"] = ", ".join(baseline_scorer.measures.names)
    return scores | {"protocol": scorer.protocol | protocol}


def _collect_reading_times(
    table: WordTable, time_column: str, frequency_column: str | None, language: str
) -> ReadingTimes:
    words = [word for sentence in table.sentences for word in sentence]
    sizes = np.array(list(map(len, table.sentences)))
    sentence_starts = sizes.cumsum() - sizes
    time_sums, time_counts, frequencies = (
        np.zeros(len(words)),
        np.zeros(len(words)),
        np.full(len(words), np.nan),
    )
    for record, (_, sentence_index, start, end, _) in zip(
        table.iter_output_records(), table.word_ranges, strict=True
    ):
        time = _parse_number(record, time_column)
        if time < 0:
            raise record.make_error(f"the reading time {time:g} is negative")
        if end - start > 1 and not math.isnan(time):
            raise record.make_error("this row has several words, but a reading time must be that of one")
        index = sentence_starts[sentence_index] + start
        if end > start and not math.isnan(time):
            time_sums[index] += time
            time_counts[index] += 1
        if end > start and frequency_column:
            frequencies[index] = _parse_number(record, frequency_column)
    if not frequency_column:
        frequencies = _look_up_frequencies(words, language)

    sentence_ids: dict[tuple[str, ...], int] = {}
    document_starts = [
        sentence_starts[indices.start] for indices in table.documents.values() for _ in indices
    ]
    return ReadingTimes(
        np.where(time_counts > 0, time_sums / time_counts.clip(min=1), np.nan),
        np.repeat(
            [sentence_ids.setdefault(sentence, len(sentence_ids)) for sentence in table.sentences], sizes
        ),
        np.arange(len(words)) - np.repeat(sentence_starts, sizes),
        np.arange(len(words)) - np.repeat(document_starts, sizes),
        np.array(list(map(len, words)), dtype=float),
        frequencies,
    )


def _parse_number(record: Record, column: str) -> float:
    """Return the number in `column`, or NaN for a missing value."""
    text = "" if (value := record.fields.get(column.lower())) is None else str(value).strip()
    if text.lower() in _MISSING_VALUES:
        return math.nan
    if not is_number(text):
        hint = "; write decimals with a point, and no thousands separator" * ("," in text)
        raise record.make_error(f"{text[:40]!r} in the column {column!r} is not a number{hint}")
    return float(text)


def _look_up_frequencies(words: Iterable[str], language: str) -> np.ndarray:
    try:
        return np.array([zipf_frequency(word, language) for word in words])
    except (LookupError, ImportError) as error:  # Chinese, Japanese and Korean need further packages.
        raise InputError(
            f"wordfreq has no frequencies for the language {language!r} ({error}); pass --frequency_column"
        ) from error
