"""Run the training commands, and inspect their output, error messages and saved files."""

import io
import json
import re
from contextlib import redirect_stdout

from safetensors.torch import load_file
from torch.testing import assert_close

from hf_syntax.cli import main

from .causal_lm import BYTE_TOKENIZER
from .tiny import SAMPLE, TREES

TRAINING_COMMANDS = ("train-encoder", "train-parser", "train-lm", "train-keyphrases")


def get_training_flags(command, bert_directory, abstracts_file):
    """Return the flags with which `command` trains a tiny model on the CPU."""
    command_flags = {
        "train-encoder": ["--model", bert_directory, "--train", SAMPLE, "--eval", SAMPLE, "--task", "coord"],
        "train-parser": ["--model", bert_directory, "--train", TREES, "--eval", TREES, "--retention", "ewc"],
        "train-lm": ["--train", TREES, "--eval", TREES, "--hidden_size", 8, "--num_hidden_layers", 1],
        "train-keyphrases": ["--model", bert_directory, "--train", abstracts_file],
    }[command]
    return [*command_flags, "--fisher_samples", 4, "--bf16", False, "--use_cpu", "--disable_tqdm", True]


def run_command(*arguments):
    """Run `hf-syntax` in this process and return its stdout. Unlike `run_cli`, it works in any scope."""
    with redirect_stdout(io.StringIO()) as stdout:
        status = main(list(map(str, arguments)))
    assert status == 0, f"{arguments[0]} exited with status {status}"
    return stdout.getvalue()


def save_causal_lm(model, directory):
    """Save `model` with `BYTE_TOKENIZER`, and return `directory`."""
    model.save_pretrained(directory)
    BYTE_TOKENIZER.save_pretrained(directory)
    return directory


def parse_scores(stdout):
    """Return the numeric scores that a command printed before its first blank line, by name."""
    scores = re.findall(r"^(\w+) +(-?[\d.]+)$", stdout.partition("\n\n")[0], re.MULTILINE)
    return {name: float(value) for name, value in scores}


def load_saved_weights(directory):
    """Return copies of the weights in `directory`, which stay valid if the file is overwritten."""
    return {name: weight.clone() for name, weight in load_file(directory / "model.safetensors").items()}


def load_trainer_state(checkpoint):
    return json.loads((checkpoint / "trainer_state.json").read_text("utf-8"))


def read_card(directory):
    return (directory / "README.md").read_text("utf-8")


def read_card_rows(directory):
    """Return the rows of all tables in the model card, as tuples of cells without backticks."""
    lines = [line for line in read_card(directory).splitlines() if line.startswith("|")]
    return [tuple(cell.strip() for cell in line.replace("`", "").split("|")[1:-1]) for line in lines]


def read_card_value(directory, label_pattern):
    """Return the value in the card's only table row whose first cell matches `label_pattern`."""
    (value,) = (row[1] for row in read_card_rows(directory) if re.search(label_pattern, row[0]))
    return value


def assert_identical_weights(actual, expected):
    assert_close(actual, expected, atol=0, rtol=0)


def assert_mentions(text, *terms):
    """Assert that each term occurs in `text`, and not merely inside a word, a number or a directory name."""
    missing = [term for term in terms if not re.search(rf"(?<!\w)(?<!\w-){re.escape(str(term))}(?!\w)", text)]
    assert not missing, f"{missing} not in {text!r}"
