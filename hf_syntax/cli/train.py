"""The training subcommands: `train-encoder`, `train-lm`, `train-parser` and `train-keyphrases`."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any, NamedTuple

from .recipes import build_training_arguments, parse_training_arguments
from .reports import print_scores
lazy from ..workflows.encoder import train_encoder, train_parser
lazy from ..workflows.encoder_arguments import EncoderArguments, ParserArguments
lazy from ..workflows.keyphrase_arguments import KeyphraseArguments
lazy from ..workflows.keyphrases import train_keyphrases
lazy from ..workflows.language_model import train_language_model
lazy from ..workflows.language_model_arguments import LanguageModelArguments


class TrainingWorkflow(NamedTuple):
    """A training function, and the `TrainingArguments` subclass that it takes."""

    function: Callable[[Any], dict[str, Any]]
    arguments_class: Any

    def run_with_arguments(self, args: Any) -> None:
        """Train with an instance of `arguments_class`, and print the final scores."""
        with redirect_stdout(sys.stderr):  # `Trainer` prints its logs to stdout.
            scores = self.function(args)
        print_scores(scores, by_label=False)

    def run_with_settings(self, /, **settings: Any) -> None:
        """Train with the fields of `arguments_class`. The process that trains must construct that class."""
        self.run_with_arguments(build_training_arguments(self.arguments_class, settings))


# The lambdas defer the lazy imports, so that a subcommand imports only its workflow.
WORKFLOW_LOADERS: dict[str, Callable[[], TrainingWorkflow]] = {
    "train-encoder": lambda: TrainingWorkflow(train_encoder, EncoderArguments),
    "train-lm": lambda: TrainingWorkflow(train_language_model, LanguageModelArguments),
    "train-parser": lambda: TrainingWorkflow(train_parser, ParserArguments),
    "train-keyphrases": lambda: TrainingWorkflow(train_keyphrases, KeyphraseArguments),
}


def run_command(command: str, argv: list[str]) -> None:
    """Run the training subcommand `command` with the arguments in `argv`."""
    workflow = WORKFLOW_LOADERS[command]()
    workflow.run_with_arguments(parse_training_arguments(command, workflow.arguments_class, argv))
