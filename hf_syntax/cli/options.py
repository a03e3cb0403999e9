"""Options and argument types that several subcommands share."""

import math
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace, _ArgumentGroup
from collections.abc import Sequence
from typing import Any, get_args

from ..corpora.documents import DocumentUnit
from ..corpora.parser_input import InputFormat
from ..corpora.sources import ENCODING_HELP
from ..packaged import PACKAGED_MODEL

SOURCE_HELP = "a file, directory, glob or archive, or - for standard input"


def parse_positive_integer(text: str) -> int:
    """Convert an option's value to an integer of at least 1."""
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def parse_positive_float(text: str) -> float:
    """Convert an option's value to a finite number greater than 0."""
    try:
        value = float(text)
    except ValueError:
        raise ArgumentTypeError(f"expected a number, got {text!r}") from None
    if not 0 < value < math.inf:
        raise ArgumentTypeError(f"expected a finite positive number, got {text!r}")
    return value


def parse_boolean(text: str) -> bool:
    """Convert `true` or `false`, in any letter case, to a boolean."""
    if text.lower() not in ("true", "false"):
        raise ArgumentTypeError(f"expected true or false, got {text!r}")
    return text.lower() == "true"


def add_model_options(parser: ArgumentParser, *, with_dtype: bool = True, has_default: bool = True) -> None:
    """Add `--model`, `--device` and, if `with_dtype` is set, `--dtype`. The default is the packaged SET."""
    parser.add_argument(
        "--model",
        required=not has_default,
        default=PACKAGED_MODEL if has_default else None,
        help="model directory or Hub model id" + " (default: the packaged English SET)" * has_default,
    )
    parser.add_argument(
        "--device", help="PyTorch device, such as cuda:1 (default: an accelerator if available, else cpu)"
    )
    if with_dtype:
        parser.add_argument(
            "--dtype",
            default="float32",
            choices=("float32", "bfloat16", "float16"),
            help="data type of the weights (default: %(default)s)",
        )


def add_language_option(parser: ArgumentParser) -> None:
    """Add `--language`."""
    parser.add_argument(
        "--language",
        help="language code for sentence and word segmentation (default: the model's language, else en)",
    )


def add_encoding_option(parser: ArgumentParser) -> None:
    """Add `--encoding`."""
    parser.add_argument("--encoding", help=ENCODING_HELP)


def add_context_option(parser: ArgumentParser) -> None:
    """Add `--context`."""
    parser.add_argument(
        "--context",
        default="sentence",
        choices=("sentence", "document"),
        help="`document` conditions each sentence on the preceding ones (default: %(default)s)",
    )


def add_input_options(parser: ArgumentParser) -> None:
    """Add the options that control how input is segmented into sentences and words."""
    add_language_option(parser)
    parser.add_argument(
        "--input_format",
        default="auto",
        choices=get_args(InputFormat),
        help="format of the input (default: %(default)s)",
    )
    parser.add_argument(
        "--pretokenized",
        dest="input_format",
        action="store_const",
        const="pretokenized",
        help="same as --input_format pretokenized: one sentence per line, with space-separated words",
    )


def add_document_options(parser: ArgumentParser) -> None:
    """Add the options that control how input is segmented into documents."""
    add_language_option(parser)
    parser.add_argument(
        "--documents",
        dest="document_unit",
        choices=get_args(DocumentUnit),
        help="unit of plain text that forms a document (default: lines for one file, files for several)",
    )


def add_measure_options(parser: ArgumentParser, choices: Sequence[str]) -> _ArgumentGroup:
    """Add the options that select a scorer's measures among `choices`, and return their group."""
    group = parser.add_argument_group("measures")
    group.add_argument(
        "--measures",
        nargs="+",
        default=["surprisal"],
        choices=choices,
        metavar="NAME",
        help="one or more of %(choices)s (default: surprisal)",
    )
    group.add_argument("--trees", metavar="FILE", help="gold or n-best trees that replace the beam search")
    group.add_argument("--raw", action="store_true", help="disable the word-boundary correction")
    group.add_argument(
        "--pretokenized", action="store_true", help="the input is already tokenized into treebank words"
    )
    return group


def add_word_table_options(parser: ArgumentParser, *, is_required: bool = False) -> _ArgumentGroup:
    """Add the options for the fields of `TableLayout` that a table of words has, and return their group."""
    group = parser.add_argument_group("tables")
    group.add_argument(
        "--word_column", required=is_required, help="column of the words, in a table with one word per row"
    )
    group.add_argument(
        "--column",
        help="column of the sentences or regions (default: sentence or text); with --word_column, of"
        " each word's complete text",
    )
    group.add_argument(
        "--sentence_column",
        action="append",
        help="column that identifies a sentence; may be repeated (default: split by rules)",
    )
    group.add_argument(
        "--document_column",
        action="append",
        help="column that identifies a document; may be repeated (default: document)",
    )
    group.add_argument("--index_column", help="column of each row's position, for rows in any order")
    return group


def add_search_options(parser: ArgumentParser) -> None:
    """Add an option for each field of `BeamSettings`. Omitted options are absent from the namespace."""
    group = parser.add_argument_group(
        "beam search (syntactic language models)",
        "For word measures without a frozen backbone, --word_beam and --fast_track default to --beam.",
        argument_default=SUPPRESS,
    )
    group.add_argument(
        "--beam",
        type=parse_positive_integer,
        help="beam size after each action (default: 100)",
    )
    group.add_argument(
        "--word_beam", type=parse_positive_integer, help="beam size after each word (default: 10)"
    )
    group.add_argument(
        "--fast_track",
        type=int,
        help="number of word-generating candidates that bypass pruning (default: 5)",
    )
    group.add_argument(
        "--max_openings",
        type=parse_positive_integer,
        help="maximum number of consecutive opening nonterminals (default: 8)",
    )


def get_search_options(args: Namespace) -> dict[str, Any]:
    """Return the beam search options that are set in `args`, as keyword arguments of `BeamSettings`."""
    names = ("beam", "word_beam", "fast_track", "max_openings")
    return {name: getattr(args, name) for name in names if name in args}
