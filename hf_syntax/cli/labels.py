"""Print each word of a treebank with its head and label, tab-separated. A blank line ends a sentence."""

from argparse import ArgumentParser

from ..corpora.dependency.labels import SYNTAX_TASKS, syntax_labels
from ..corpora.dependency.treebank import read_treebank
from ..corpora.sources import DataSource
from .options import SOURCE_HELP, add_encoding_option


def run_command(argv: list[str]) -> None:
    """Run `hf-syntax labels` with the arguments in `argv`."""
    parser = ArgumentParser("hf-syntax labels", description=__doc__)
    parser.add_argument("file", help=f"CoNLL-U treebank: a Hub dataset id, {SOURCE_HELP}")
    parser.add_argument("--task", default="ud", choices=SYNTAX_TASKS, help="label set (default: %(default)s)")
    parser.add_argument("--split", help="train, dev or test, if the treebank contains several splits")
    add_encoding_option(parser)
    args = parser.parse_args(argv)

    for sentence in read_treebank(DataSource(args.file, args.encoding), args.split):
        heads = sentence.heads
        rows = zip(sentence.words, heads, syntax_labels(heads, sentence.deprels, args.task), strict=True)
        print("".join(f"{word}\t{head}\t{label}\n" for word, head, label in rows))
