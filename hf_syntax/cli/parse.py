"""Parse plain text or the words of a treebank. Prints CoNLL-U or bracketed trees, depending on the model."""

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

from ..corpora.dependency.conllu_reader import CONLLU_SUFFIXES
from ..corpora.dependency.documents import DocumentReader
from ..corpora.dependency.layout import iter_json_records
from ..corpora.languages import get_model_language
from ..corpora.parser_input import iter_sentence_words
from ..corpora.sources import DataSource, resolve_files
from ..corpora.text_file import TextFile
from ..corpora.token_rules import TokenRules
from ..errors import InputError
from .options import (
    SOURCE_HELP,
    add_encoding_option,
    add_input_options,
    add_model_options,
    add_search_options,
    get_search_options,
    parse_positive_integer,
)
lazy from ..inference.dependency_parser import DependencyParser
lazy from ..inference.search.settings import BeamSettings
lazy from ..inference.span_parser import restore_word_forms
lazy from ..inference.tree_scorer import build_constituency_parser
lazy from ..models.loading import ModelKind, load_config, load_model
lazy from ..publishing.dependency_plots import plot_dependencies
lazy from ..publishing.plots import SentencePlot, check_plot_request, plot_sentences
lazy from ..utils.progress import track_progress


def run_command(argv: list[str]) -> None:
    """Run `hf-syntax parse` with the arguments in `argv`."""
    args = _build_parser().parse_args(argv)
    files = resolve_files(DataSource(args.file, args.encoding), suffixes=CONLLU_SUFFIXES)
    config = load_config(args.model)
    language = get_model_language(config, args.language)
    if config.model_type == "set" or hasattr(config, "span_labels"):
        _print_constituency_parses(args, files, language)
    else:
        _print_dependency_parses(args, files, language, TokenRules.from_config(config))


def _build_parser() -> ArgumentParser:
    parser = ArgumentParser("hf-syntax parse", description=__doc__)
    parser.add_argument("file", help=f"input text or treebank: {SOURCE_HELP}")
    add_model_options(parser)
    add_input_options(parser)
    add_encoding_option(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object per sentence")
    parser.add_argument("--plot", metavar="FILE", help="plot the best trees to an .svg, .png or .pdf file")
    group = parser.add_argument_group("dependency parsing")
    group.add_argument("--text_column", help="in a table or JSON Lines, the documents (default: text)")
    group.add_argument("--id_column", help="their ids (default: id, or else the line number)")
    group.add_argument(
        "--keep_tags", action="store_true", help="keep the UPOS, FEATS and LEMMA of CoNLL-U input"
    )
    group = parser.add_argument_group("constituency parsing")
    group.add_argument(
        "-n",
        "--nbest",
        type=parse_positive_integer,
        default=1,
        help="number of trees per sentence (default: %(default)s)",
    )
    group.add_argument(
        "--sample",
        type=int,
        metavar="SEED",
        help="sample trees without replacement; requires a span parser (default: take the best trees)",
    )
    add_search_options(parser)
    return parser


def _print_dependency_parses(
    args: Namespace, files: Sequence[TextFile], language: str, rules: TokenRules | None
) -> None:
    # A model that was saved without rules keeps the CoNLL-U output of its release.
    reader = DocumentReader(rules, language, args.input_format, has_layout=rules is not None or args.json)
    # Read all input first, so that an input error leaves no partial output.
    sentences = list(reader.iter_files(files, args.text_column, args.id_column))
    if args.plot:
        check_plot_request(args.plot, [sentence.words for sentence in sentences])
    parser = DependencyParser(*load_model(args.model, ModelKind.DEPENDENCY_PARSER, args.device, args.dtype))
    if args.nbest > 1 or args.sample is not None:
        raise InputError(
            f"--nbest and --sample require a constituency parser, but --model={args.model} is a"
            " dependency parser"
        )
    parses = track_progress(parser.annotate(sentences, keep_tags=args.keep_tags), len(sentences))
    if args.plot:
        plot_dependencies(parses := list(parses), args.plot)
    if args.json:
        for record in iter_json_records(parses):
            print(json.dumps(record, ensure_ascii=False))
    else:
        sys.stdout.writelines(sentence.to_conllu() for sentence in parses)


def _print_constituency_parses(args: Namespace, files: Sequence[TextFile], language: str) -> None:
    if args.text_column or args.id_column or args.keep_tags:
        raise InputError(
            "--text_column, --id_column and --keep_tags require a dependency parser, but"
            f" --model={args.model} is a constituency parser"
        )
    beam_settings = BeamSettings(**get_search_options(args)).widen_for_nbest(args.nbest)
    model, tokenizer = load_model(args.model, ModelKind.CONSTITUENCY_PARSER, args.device, args.dtype)
    parser = build_constituency_parser(model, tokenizer, beam_settings, args.sample)
    sentences = [
        sentence
        for file in files
        for sentence in iter_sentence_words(file, parser.conventions, args.input_format, language)
    ]
    if args.plot:
        check_plot_request(args.plot, [sentence.forms for sentence in sentences])

    plots = []
    predictions = parser.parse(list(map(parser.get_model_input, sentences)), args.nbest)
    for sentence, normalized_trees in zip(
        sentences, track_progress(predictions, len(sentences)), strict=True
    ):
        scored_trees = restore_word_forms(normalized_trees, sentence)
        if args.json:
            record = {"words": sentence.forms, "trees": [tree._asdict() for tree in scored_trees]}
            print(json.dumps(record, ensure_ascii=False), flush=True)
        else:
            # A blank line separates the n-best lists of consecutive sentences.
            terminator = "\n\n" if args.nbest > 1 else "\n"
            print("\n".join(tree for tree, _ in scored_trees), end=terminator, flush=True)
        if args.plot:
            plots.append(SentencePlot(tree=scored_trees[0].tree))
    if args.plot:
        plot_sentences(plots, args.plot)
