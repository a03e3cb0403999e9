"""The trained models that the benchmarks use. A missing one is trained from its recipe."""

from argparse import Namespace
from pathlib import Path

from hf_syntax.cli import main

_RECIPE_DIRECTORY = Path(__file__).parents[2] / "trainers"


def resolve_flag(args: Namespace, flag: str) -> str:
    """Return the value of a flag. If that is the directory of a missing trained model, train it first.

    Args:
        args: The arguments of `scripts/benchmark`.
        flag: The flag's name, without dashes.

    Returns:
        The flag's value.
    """
    data_flags = ["--train", args.trees, "--eval", args.trees]
    training_commands = {
        "encoder": ["train-encoder", "--model", args.model, "--train", args.treebank, "--max_steps", "300"],
        "parser": ["train-parser", str(_RECIPE_DIRECTORY / "gum-parser.yaml"), *data_flags],
        "set": ["train-lm", str(_RECIPE_DIRECTORY / "lm" / "laptop.yaml"), *data_flags],
        "backbone_set": ["train-lm", str(_RECIPE_DIRECTORY / "lm" / "distilgpt2.yaml"), *data_flags],
        "fine_tuned_set": ["train-lm", str(_RECIPE_DIRECTORY / "lm" / "smollm2.yaml"), *data_flags],
        "tagger": ["train-keyphrases", "--model", args.model, "--train", args.abstracts],
    }
    value = getattr(args, flag)
    if flag in training_commands and not Path(value, "config.json").exists():
        main([*training_commands[flag], "--output_dir", value])
    return value
