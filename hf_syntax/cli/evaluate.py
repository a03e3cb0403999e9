"""`hf-syntax evaluate`: one subcommand per benchmark function of `workflows`.

The destination of each option is the name of a keyword argument of that function.
"""

import os
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, get_args

from ..corpora.benchmarks.classification import GLUE_DATASET_ID, GLUE_TASKS
from ..corpora.benchmarks.keyphrases import KeyphraseLevel
from ..inference.measures import SCALAR_MEASURES
from ..workflows import evaluation
from ..workflows.reading_times import run_reading_times_benchmark
from .options import (
    SOURCE_HELP,
    add_context_option,
    add_document_options,
    add_encoding_option,
    add_input_options,
    add_language_option,
    add_measure_options,
    add_model_options,
    add_search_options,
    add_word_table_options,
    parse_boolean,
    parse_positive_float,
    parse_positive_integer,
)
from .process import limit_kernel_cache
from .reports import print_scores
lazy from ..utils.distributed import enable_distributed_map

_CLI_ONLY_DESTINATIONS = ("benchmark", "function", "json", "ignored_split")
_SPLIT_HELP = "split to evaluate on, if --data contains several (default: test)"


def run_command(argv: list[str]) -> None:
    """Run the benchmark that `argv` names, and print its scores on rank 0."""
    args = build_parser().parse_args(argv)
    if args.benchmark == "glue":
        limit_kernel_cache()
    with _join_process_group() as rank:
        scores = bind_benchmark(args)()
    if rank == 0:
        print_scores(scores, as_json=args.json, precision=4 if args.benchmark == "reading-times" else 2)


def build_parser(**parser_options: Any) -> ArgumentParser:
    """Build the parser of `hf-syntax evaluate`.

    Args:
        **parser_options: Arguments of `ArgumentParser`, such as `exit_on_error`. They also apply to the
            subparser of each benchmark.

    Returns:
        A parser whose namespace `bind_benchmark` accepts.
    """
    parser = ArgumentParser(
        "hf-syntax evaluate", description="Evaluate a model on a benchmark.", **parser_options
    )
    subparsers = parser.add_subparsers(dest="benchmark", required=True, metavar="BENCHMARK")

    def add_benchmark(name: str, function: Callable[..., Any], summary: str) -> ArgumentParser:
        subparser = subparsers.add_parser(name, help=summary, description=summary, **parser_options)
        subparser.set_defaults(function=function)
        subparser.add_argument("--json", action="store_true", help="print the scores as one JSON object")
        return subparser

    _add_attachment_options(
        add_benchmark("attachment", evaluation.run_attachment_benchmark, "UAS, LAS and per-label scores")
    )
    _add_mlm_options(add_benchmark("mlm", evaluation.run_mlm_benchmark, "masked language model perplexity"))
    _add_perplexity_options(
        add_benchmark("perplexity", evaluation.run_perplexity_benchmark, "per-word perplexity of a causal LM")
    )
    _add_brackets_options(
        add_benchmark("brackets", evaluation.run_brackets_benchmark, "labeled bracket F1 of predicted trees")
    )
    _add_syntaxgym_options(
        add_benchmark("syntaxgym", evaluation.run_syntaxgym_benchmark, "accuracy on SyntaxGym test suites")
    )
    _add_blimp_options(add_benchmark("blimp", evaluation.run_blimp_benchmark, "accuracy on minimal pairs"))
    _add_reading_times_options(
        add_benchmark("reading-times", run_reading_times_benchmark, "gain in predicting reading times")
    )
    _add_glue_options(
        add_benchmark("glue", evaluation.run_glue_benchmark, "fine-tuning on a GLUE task or a custom dataset")
    )
    _add_keyphrases_options(
        add_benchmark("keyphrases", evaluation.run_keyphrases_benchmark, "key-phrase extraction scores")
    )
    return parser


def bind_benchmark(args: Namespace) -> Callable[..., dict[str, Any]]:
    """Bind parsed options to the function of their benchmark.

    Args:
        args: The result of a parser from `build_parser`.

    Returns:
        A picklable callable that returns the scores. Keyword arguments override the bound ones.
    """
    options = {name: value for name, value in vars(args).items() if name not in _CLI_ONLY_DESTINATIONS}
    return partial(args.function, **options)


def _join_process_group() -> AbstractContextManager[int]:
    """Enable `distributed_map` if a launcher started several processes. The context yields the rank."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "LOCAL_RANK" not in os.environ:
        return nullcontext(0)
    return enable_distributed_map(int(os.environ["LOCAL_RANK"]))


def _add_data_options(
    parser: ArgumentParser, limit_unit: str, *, has_splits: bool = True, has_default_model: bool = True
) -> None:
    """Add the options of every benchmark that evaluates a model without training it."""
    add_model_options(parser, has_default=has_default_model)
    parser.add_argument("--data", required=True, help=f"evaluation data: a Hub dataset id, {SOURCE_HELP}")
    add_encoding_option(parser)
    if has_splits:
        parser.add_argument("--split", help=_SPLIT_HELP)
    else:
        parser.add_argument(
            "--split", dest="ignored_split", metavar="SPLIT", help="ignored by this benchmark"
        )
    _add_limit_option(parser, limit_unit)


def _add_limit_option(parser: ArgumentParser, unit: str) -> None:
    parser.add_argument(
        "--limit",
        type=parse_positive_integer,
        metavar="N",
        help=f"use a deterministic random sample of N {unit} (default: all)",
    )


def _add_baseline_option(parser: ArgumentParser) -> None:
    parser.add_argument("--baseline", help="second model to evaluate; the paired difference is reported")


def _add_proposal_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("reranking (syntactic language models)")
    group.add_argument(
        "--proposals", help="span parser or tree file whose candidate trees replace the beam search"
    )
    group.add_argument(
        "--num_proposals",
        dest="proposal_count",
        type=parse_positive_integer,
        default=evaluation.DEFAULT_PROPOSAL_COUNT,
        metavar="N",
        help="number of candidate trees per sentence (default: %(default)s)",
    )
    group.add_argument(
        "--sample",
        dest="sample_seed",
        type=int,
        metavar="SEED",
        help="sample the candidate trees with this seed (default: take the N best)",
    )


def _add_comparison_options(parser: ArgumentParser) -> None:
    """Add the options of every benchmark that compares a model with a baseline over several seeds."""
    add_model_options(parser, with_dtype=False, has_default=False)
    add_encoding_option(parser)
    _add_baseline_option(parser)
    parser.add_argument(
        "--seeds",
        dest="seed_count",
        type=parse_positive_integer,
        metavar="N",
        help=f"number of runs per model (default: 1, or {evaluation.COMPARISON_SEED_COUNT} with --baseline)",
    )
    parser.add_argument("--output_dir", help="directory that caches finished runs (default: no caching)")


def _add_attachment_options(parser: ArgumentParser) -> None:
    _add_data_options(parser, "sentences", has_default_model=False)
    parser.add_argument(
        "--paper_filter",
        action="store_true",
        help="filter the sentences as `train-encoder --paper_filter` does",
    )


def _add_mlm_options(parser: ArgumentParser) -> None:
    _add_data_options(parser, "sentences", has_default_model=False)
    add_language_option(parser)
    parser.add_argument("--seed", type=int, default=0, help="random seed for masking (default: %(default)s)")


def _add_perplexity_options(parser: ArgumentParser) -> None:
    _add_data_options(parser, "sentences")
    _add_baseline_option(parser)
    add_context_option(parser)
    add_input_options(parser)
    add_search_options(parser)
    _add_proposal_options(parser)


def _add_brackets_options(parser: ArgumentParser) -> None:
    _add_data_options(parser, "sentences")
    parser.add_argument(
        "--has_tags",
        type=parse_boolean,
        metavar="{true,false}",
        help="whether the gold trees contain part-of-speech tags (default: detected)",
    )
    add_search_options(parser)
    _add_proposal_options(parser)


def _add_syntaxgym_options(parser: ArgumentParser) -> None:
    _add_data_options(parser, "items per suite", has_splits=False)
    _add_baseline_option(parser)
    parser.add_argument(
        "--start_token",
        nargs="?",
        const="always",
        default="always",
        choices=("always", "published"),
        help="`published` omits the start token for GPT-2, as in Hu et al. (default: %(default)s)",
    )
    add_search_options(parser)


def _add_blimp_options(parser: ArgumentParser) -> None:
    _add_data_options(parser, "pairs per paradigm", has_splits=False)
    _add_baseline_option(parser)
    parser.add_argument(
        "--good_column", help="column of the acceptable sentences (default: detected, such as sentence_good)"
    )
    parser.add_argument(
        "--bad_column", help="column of the unacceptable sentences (default: detected, such as sentence_bad)"
    )
    parser.add_argument("--output_file", metavar="FILE", help="write each pair's scores to this TSV file")
    add_search_options(parser)


def _add_reading_times_options(parser: ArgumentParser) -> None:
    add_model_options(parser)
    parser.add_argument("--data", required=True, help=f"table with one word per row: {SOURCE_HELP}")
    add_encoding_option(parser)
    _add_baseline_option(parser)
    add_context_option(parser)
    add_language_option(parser)
    parser.add_argument(
        "--spillover",
        type=int,
        default=2,
        metavar="N",
        help="number of preceding words whose predictors are included (default: %(default)s)",
    )
    group = add_word_table_options(parser, is_required=True)
    group.add_argument("--time_column", required=True, help="column of the reading times")
    group.add_argument("--frequency_column", help="column of the log frequencies (default: from wordfreq)")
    add_measure_options(parser, SCALAR_MEASURES)
    add_search_options(parser)


def _add_glue_options(parser: ArgumentParser) -> None:
    _add_comparison_options(parser)
    parser.add_argument("--task", help=f"GLUE task: {', '.join(GLUE_TASKS)}; omit it for a custom dataset")
    parser.add_argument(
        "--data", help=f"dataset directory, archive or Hub id (default with --task: {GLUE_DATASET_ID})"
    )
    parser.add_argument(
        "--train", help="training file; --data may then be the evaluation file (default: from --data)"
    )
    parser.add_argument("--split", default="dev", help="split to evaluate on (default: %(default)s)")
    _add_limit_option(parser, "examples per split")

    dataset_group = parser.add_argument_group("custom dataset")
    dataset_group.add_argument(
        "--text_columns",
        nargs="+",
        default=[],
        metavar="COLUMN",
        help="one or two columns with the input texts (default: detected)",
    )
    dataset_group.add_argument("--label_column", help="column of the labels (default: label)")
    label_type_group = dataset_group.add_mutually_exclusive_group()
    label_type_group.add_argument(
        "--regression",
        action="store_true",
        default=None,
        help="treat the labels as real values, even if all are integers",
    )
    label_type_group.add_argument(
        "--classification",
        dest="regression",
        action="store_false",
        default=None,
        help="treat the labels as classes, even if some are numeric",
    )

    # Omitted options are absent from the namespace, so that the defaults of `FineTuningConfig` apply.
    tuning_group = parser.add_argument_group("fine-tuning", argument_default=SUPPRESS)
    tuning_group.add_argument(
        "--num_train_epochs",
        "--epochs",
        dest="epochs",
        type=parse_positive_integer,
        help="number of training epochs (default: 3)",
    )
    tuning_group.add_argument(
        "--learning_rate", type=parse_positive_float, help="peak learning rate (default: 2e-5)"
    )
    tuning_group.add_argument(
        "--batch_size", type=parse_positive_integer, help="examples per optimizer step (default: 32)"
    )
    tuning_group.add_argument(
        "--max_length", type=parse_positive_integer, help="maximum tokens per example (default: 128)"
    )
    tuning_group.add_argument(
        "--bf16",
        nargs="?",
        const=True,
        type=parse_boolean,
        metavar="{true,false}",
        help="use bfloat16 mixed precision (default: true if the hardware supports it)",
    )


def _add_keyphrases_options(parser: ArgumentParser) -> None:
    _add_comparison_options(parser)
    parser.add_argument(
        "--data", required=True, help="gold key phrases: JSON Lines, or a directory in UCPhrase's format"
    )
    parser.add_argument("--split", help=_SPLIT_HELP)
    _add_limit_option(parser, "gold documents")
    parser.add_argument(
        "--level",
        choices=get_args(KeyphraseLevel),
        help="evaluation level (default: sentence if the gold data has spans, else document)",
    )
    parser.add_argument(
        "--candidates",
        dest="candidates_per_document",
        type=parse_positive_float,
        metavar="MEAN",
        help="mean number of candidate phrases per document, with --level document (default: 18.3)",
    )
    parser.add_argument(
        "--train", help="unlabeled documents; --model is then an encoder, and each seed trains a tagger on it"
    )
    parser.add_argument("--stop_words", help="file with one stop word per line; requires --train")
    add_document_options(parser)
