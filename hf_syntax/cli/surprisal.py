"""Print the surprisal of each word, in bits, or other measures.

The input is text with one sentence per line, or a table of sentences, words or regions.
"""

import csv
import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, get_args

lazy import pandas

from ..corpora.constituency.given_trees import GivenTrees
from ..corpora.sources import DataSource, resolve_files
from ..corpora.stimuli import (
    WORD_ID_COLUMNS,
    StimulusFormat,
    group_documents,
    name_input_columns,
    read_stimuli,
)
from ..corpora.table_layout import TableLayout
from ..corpora.tables import escape_spreadsheet_formula
from ..corpora.text_file import TextFile
from ..corpora.word_tables import WordTable, open_word_tables, read_word_table
from ..errors import InputError
from ..inference.measures import MEASURES, SCALAR_MEASURES, normalize_measure_names
from ..inference.table_scoring import (
    iter_added_cells,
    iter_sentence_outputs,
    iter_word_rows,
    name_added_columns,
)
from .options import (
    SOURCE_HELP,
    add_context_option,
    add_encoding_option,
    add_language_option,
    add_measure_options,
    add_model_options,
    add_search_options,
    add_word_table_options,
    get_search_options,
    parse_positive_integer,
)
lazy from ..corpora.languages import get_model_language
lazy from ..inference.input_words import SurprisalOutput
lazy from ..inference.scorer import Scorer
lazy from ..models.loading import load_config
lazy from ..publishing.plots import SentencePlot, check_plot_path, check_plot_request, plot_sentences
lazy from ..publishing.region_plots import plot_regions
lazy from ..utils.progress import track_progress

_MAX_TITLE_COLUMNS = 3


def run_command(argv: list[str]) -> None:
    """Run `hf-syntax surprisal` with the arguments in `argv`."""
    args = _build_parser().parse_args(argv)
    args.measures = list(normalize_measure_names(args.measures))
    layout = TableLayout(
        *(args.column, args.word_column, args.sentence_column, args.document_column),
        *(args.index_column, args.region_column, args.region_columns),
    )
    if (args.condition_column or args.panel_column) and not (args.plot and layout.has_regions):
        raise InputError("--condition_column and --panel_column require --plot, and a table with regions")
    files = resolve_files(DataSource(args.file, args.encoding))
    trees = GivenTrees.from_source(DataSource(args.trees, args.encoding)) if args.trees else None
    (_score_sentences if layout.has_sentence_rows else _score_table)(args, files, layout, trees)


def _build_parser() -> ArgumentParser:
    parser = ArgumentParser("hf-syntax surprisal", description=__doc__)
    parser.add_argument("file", help=f"input text or table: {SOURCE_HELP}")
    add_model_options(parser)
    add_context_option(parser)
    add_language_option(parser)
    add_encoding_option(parser)
    parser.add_argument(
        "--input_format",
        default="auto",
        choices=get_args(StimulusFormat),
        help="format of the input (default: %(default)s)",
    )
    parser.add_argument(
        "--json",
        action="store_true",
        help="print one JSON object per sentence, with its total surprisal and best tree; for a table of"
        " words or regions, one per row",
    )

    group = add_measure_options(parser, MEASURES)
    group.add_argument("--layer", type=int, default=-1, help="layer of hidden_state (default: the last)")
    group.add_argument(
        "--nbest",
        type=parse_positive_integer,
        default=3,
        help="trees per word in parses (default: %(default)s)",
    )

    group = add_word_table_options(parser)
    group.add_argument("--region_column", help="column of the region labels; the output has sums by region")
    group.add_argument(
        "--region_columns",
        nargs="+",
        metavar="COLUMN",
        help="columns with the regions of one sentence per row",
    )

    group = parser.add_argument_group("plots")
    group.add_argument(
        "--plot",
        metavar="FILE",
        help="plot surprisals and trees, or means by region, to an .svg, .png or .pdf file",
    )
    group.add_argument("--condition_column", help="column whose values are compared (default: condition)")
    group.add_argument("--panel_column", help="column whose values each get a panel")
    add_search_options(parser)
    return parser


def _load_scorer(args: Namespace) -> Scorer:
    scorer = Scorer.from_pretrained(
        *(args.model, args.device, args.dtype),
        word_boundaries=not args.raw,
        pretokenized=args.pretokenized,
        language=args.language,
        measures=args.measures,
        layer=args.layer,
        nbest=args.nbest,
        **get_search_options(args),
    )
    scorer.check_context(args.context)
    if args.trees:
        scorer.check_supports_trees()
    print(
        "Protocol:", ", ".join(f"{name}={value}" for name, value in scorer.protocol.items()), file=sys.stderr
    )
    if scorer.has_trees and not args.trees:
        print(f"Search: {scorer.beam_settings}", file=sys.stderr)
    return scorer


def _score_sentences(
    args: Namespace, files: Sequence[TextFile], layout: TableLayout, trees: GivenTrees | None
) -> None:
    stimuli = read_stimuli(files, args.input_format, layout.column, next(iter(layout.document_columns), None))
    if not stimuli:
        raise InputError(f"{args.file}: no sentences")
    if args.plot:
        check_plot_request(args.plot, [stimulus.text.split() for stimulus in stimuli])
    if trees:  # A missing tree must raise before any output.
        for stimulus in stimuli:
            trees.find_trees(stimulus.text.split())

    scorer, plots = _load_scorer(args), []
    outputs = track_progress(scorer.stream(group_documents(stimuli, args.context), trees), len(stimuli))
    input_columns = name_input_columns(stimuli, [*WORD_ID_COLUMNS, *args.measures])
    if not args.json:
        _print_rows([[*WORD_ID_COLUMNS, *args.measures, *input_columns.values()]])
    for sentence_id, (stimulus, output) in enumerate(zip(stimuli, outputs, strict=True), 1):
        if args.json:
            record = {"sentence_id": sentence_id, "words": output.words, "surprisals": output.surprisals}
            record |= {"total": output.total, "tree": _get_best_tree(output)}
            record |= {name: values for name, values in output.measures.items() if name != "surprisal"}
            print(_format_json(record | {"columns": stimulus.columns, "protocol": scorer.protocol}))
        else:
            measure_indices = range(len(WORD_ID_COLUMNS), len(WORD_ID_COLUMNS) + len(args.measures))
            _print_rows(iter_word_rows(sentence_id, stimulus, output, input_columns), measure_indices)
        sys.stdout.flush()
        if args.plot:
            plots.append(_make_plot(sentence_id, output, stimulus.columns))
    if args.plot:
        plot_sentences(plots, args.plot)


def _score_table(
    args: Namespace, files: Sequence[TextFile], layout: TableLayout, trees: GivenTrees | None
) -> None:
    readers = open_word_tables(files, layout)
    language = get_model_language(load_config(args.model), args.language)
    table = read_word_table(readers, layout, language, context=args.context, trees=trees)
    if not table.sentences:
        raise InputError(f"{args.file}: no words")
    added_columns = name_added_columns(table, args.measures)
    plot_columns = (
        _check_region_plot(args, table, added_columns) if args.plot and layout.has_regions else None
    )
    if args.plot and not plot_columns:
        check_plot_request(args.plot, table.sentences)

    outputs: Iterable[SurprisalOutput] = iter_sentence_outputs(_load_scorer(args), table, args.context, trees)
    outputs = track_progress(outputs, len(table.sentences))
    if args.plot and not plot_columns:
        outputs = list(outputs)
        plot_sentences(
            [_make_plot(number, output, {}) for number, output in enumerate(outputs, 1)], args.plot
        )
    header, plotted_rows = [*table.columns.values(), *added_columns.values()], []
    if not args.json:
        _print_rows([header])
    for row in _iter_table_rows(table, outputs, added_columns, args.measures):
        if args.json:
            print(_format_json(dict(zip(header, row, strict=True))))
        else:
            _print_rows([row], range(len(table.columns), len(header)))
        if plot_columns:
            plotted_rows.append(row)
    if plot_columns:
        plot_regions(pandas.DataFrame(plotted_rows, columns=header), args.plot, **plot_columns)


def _iter_table_rows(
    table: WordTable,
    outputs: Iterable[SurprisalOutput],
    added_columns: Iterable[str],
    measure_names: Sequence[str],
) -> Iterator[list[Any]]:
    layout = table.layout
    for record, cells in zip(
        table.iter_output_records(), iter_added_cells(table, outputs, measure_names), strict=True
    ):
        fields = record.fields
        if layout.word_column and layout.region_column:
            fields = fields | {layout.word_column.lower(): cells["text"]}
        yield [*map(fields.get, table.columns), *map(cells.get, added_columns)]


def _check_region_plot(args: Namespace, table: WordTable, added_columns: Mapping[str, str]) -> dict[str, Any]:
    """Return the arguments of `plot_regions` that name columns of the output."""
    check_plot_path(args.plot)
    if not (measures := [added_columns[name] for name in args.measures if name in SCALAR_MEASURES]):
        raise InputError(f"--plot requires a measure that is a number, not {args.measures}")
    for name in (args.condition_column, args.panel_column):
        if name and name.lower() not in table.columns:
            raise InputError(f"{args.file}: no column {name!r} has one value for each region")
    return {
        "measures": measures,
        "region_column": table.columns[args.region_column.lower()]
        if args.region_column
        else added_columns["region"],
        "condition_column": table.columns.get((args.condition_column or "condition").lower()),
        "panel_column": args.panel_column and table.columns[args.panel_column.lower()],
    }


def _get_best_tree(output: SurprisalOutput) -> str | None:
    return output.trees[0].tree if output.trees else None


def _make_plot(sentence_id: int, output: SurprisalOutput, columns: Mapping[str, Any]) -> SentencePlot:
    labels = [f"{name}: {value!s:.20}" for name, value in columns.items()][:_MAX_TITLE_COLUMNS]
    return SentencePlot(
        output.words,
        output.surprisals,
        _get_best_tree(output),
        ", ".join([f"Sentence {sentence_id}", *labels]),
    )


def _print_rows(rows: Iterable[Sequence[Any]], measure_indices: range = range(0)) -> None:
    """Print TSV. The numbers at `measure_indices` are rounded, and other cells are unchanged."""
    csv.writer(sys.stdout, delimiter="\t", lineterminator="\n").writerows(
        [
            f"{value:.6f}" if index in measure_indices and isinstance(value, float) else _format_cell(value)
            for index, value in enumerate(row)
        ]
        for row in rows
    )


def _format_cell(value: object) -> str:
    """Format a value for TSV. Values from JSON input may have any JSON type."""
    if value is None:
        return ""
    return escape_spreadsheet_formula(value if isinstance(value, str) else _format_json(value))


def _format_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=lambda array: array.tolist())
