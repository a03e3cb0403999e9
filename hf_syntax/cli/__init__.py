"""The `hf-syntax` command. A subcommand's module is imported only when that subcommand runs."""

import argparse
import atexit
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from .. import __version__
from ..errors import InputError
from . import process

_COMMAND_SUMMARIES = {
    "labels": "print the head and the syntactic label of each word in a treebank",
    "train-encoder": "train a masked language model on a dependency treebank",
    "train-lm": "train SET or one of its baselines on constituency trees",
    "train-parser": "train a span-based constituency parser",
    "train-keyphrases": "train a key-phrase tagger on unlabeled documents",
    "generate": "generate sentences with their constituency trees",
    "surprisal": "print the surprisal of each word in a text",
    "parse": "parse text into dependency or constituency trees",
    "keyphrases": "extract the key phrases of each document",
    "evaluate": "evaluate a model on a benchmark",
    "sweep": "train and evaluate a grid of settings, and write a report",
    "push": "upload a model and its model card to the Hugging Face Hub",
}
# Shells report 128 plus the signal number for a process that a signal terminated.
_SIGINT_STATUS, _SIGPIPE_STATUS = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand in this process. An input or I/O error is printed as one line on stderr.

    Args:
        argv: The subcommand and its arguments. Defaults to `sys.argv[1:]`.

    Returns:
        The exit status.
    """
    command_list = "\n".join(f"  {name:18}{summary}" for name, summary in _COMMAND_SUMMARIES.items())
    parser = argparse.ArgumentParser(
        prog="hf-syntax",
        description="Syntax for Hugging Face models.",
        epilog=f"commands:\n{command_list}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument(
        "command", choices=_COMMAND_SUMMARIES, metavar="COMMAND", help="one of the commands below"
    )
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="see `hf-syntax COMMAND --help`")
    args = parser.parse_args(argv)

    prepare_process()
    try:
        _dispatch_command(args.command, args.arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has exited. Redirect stdout so that the flush at exit does not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _SIGPIPE_STATUS
    except KeyboardInterrupt:
        return _SIGINT_STATUS
    except (InputError, OSError) as error:
        print("hf-syntax: error:", *str(error).splitlines(), file=sys.stderr)
        return 1
    return 0


def run_program() -> None:
    """Run `main` as the console script. On success, skip interpreter finalization, which takes a second."""
    # Exit handlers run in reverse order of registration, so those of the libraries run before this one.
    atexit.register(process.skip_finalization)
    try:
        if status := main():
            sys.exit(status)
    except BaseException:
        atexit.unregister(process.skip_finalization)
        raise


def prepare_process() -> None:
    """Apply the process-wide settings for stdout, memory allocation, garbage collection and progress bars."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # CoNLL-U requires UTF-8 and LF line endings on every platform.
        sys.stdout.reconfigure(encoding="utf-8", newline="\n")
    process.reduce_page_faults()
    process.defer_garbage_collection()
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def _dispatch_command(command: str, argv: list[str]) -> None:
    if command.startswith("train-"):
        import_module(f"{__name__}.train").run_command(command, argv)
    else:
        import_module(f"{__name__}.{command}").run_command(argv)
