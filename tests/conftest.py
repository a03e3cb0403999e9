"""Tiny pretrained and trained models, which all tests of a session share, and `run_cli`."""

import os
from functools import cache
from tempfile import TemporaryDirectory

# Set before the libraries read them on import, so that no test uses the network or the user's cache.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_DATASETS_CACHE"] = (_datasets_cache := TemporaryDirectory(prefix="hf-syntax-")).name
os.environ["HF_ASSETS_CACHE"] = os.environ["HF_DATASETS_CACHE"]
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import pytest
import torch
from transformers import BertForPreTraining

from hf_syntax import SETConfig
from hf_syntax.cli import main
from hf_syntax.models.frozen_backbone import SafeFrozenBackbone
from hf_syntax.packaged import PACKAGED_MODEL
from tests.support.causal_lm import make_tiny_causal_lm
from tests.support.commands import run_command, save_causal_lm
from tests.support.downstream import make_abstracts, write_json_lines
from tests.support.tiny import SAMPLE, TOKENIZER, TREES, make_tiny_config

torch.set_num_threads(1)  # More threads do not speed up operations on tiny tensors.


@pytest.fixture(scope="session")
def tiny_bert_directory(tmp_path_factory):
    """A BERT with random weights and its tokenizer, saved as a pretrained checkpoint is."""
    directory = tmp_path_factory.mktemp("tiny-bert")
    torch.manual_seed(0)
    BertForPreTraining(make_tiny_config(hidden_size=32, initializer_range=0.05)).save_pretrained(directory)
    TOKENIZER.save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def tiny_gpt2_directory(tmp_path_factory):
    """A GPT-2 with random weights and its tokenizer, saved as a pretrained checkpoint is."""
    return save_causal_lm(make_tiny_causal_lm(), tmp_path_factory.mktemp("tiny-gpt2"))


@pytest.fixture(scope="session")
def abstracts_file(tmp_path_factory):
    """A JSON Lines file of 20 documents with gold keyphrases."""
    file = tmp_path_factory.mktemp("documents") / "abstracts.jsonl"
    return write_json_lines(file, make_abstracts(20, seed=0))


@pytest.fixture(scope="session")
def trained_encoder_directory(tiny_bert_directory, tmp_path_factory):
    """The output of `train-encoder`, with checkpoints of steps 30 and 60."""
    directory = tmp_path_factory.mktemp("runs") / "tiny parser"
    flags = ("--model", tiny_bert_directory, "--train", SAMPLE, "--eval", SAMPLE)
    flags += ("--task", "ud", "phrase", "main_sub", "--max_steps", 60, "--save_steps", 30)
    flags += ("--learning_rate", 3e-3, "--head_learning_rate", 3e-3, "--bf16", False)
    run_command("train-encoder", *flags, "--output_dir", directory)
    return directory


@pytest.fixture(scope="session")
def trained_set_directory(tmp_path_factory):
    """The output of `train-lm`, with checkpoints of steps 30 and 60."""
    directory = tmp_path_factory.mktemp("runs") / "tiny set"
    flags = ("--train", TREES, "--eval", TREES, "--hidden_size", 32, "--num_hidden_layers", 2)
    flags += ("--batch_tokens", 400, "--max_steps", 60, "--save_steps", 30, "--learning_rate", 1e-2)
    run_command("train-lm", *flags, "--bf16", False, "--output_dir", directory)
    return directory


@pytest.fixture(scope="session")
def trained_backbone_set_directory(tiny_gpt2_directory, tmp_path_factory):
    """The output of `train-lm --from_pretrained` on `tiny_gpt2_directory`."""
    directory = tmp_path_factory.mktemp("runs") / "tiny pretrained set"
    flags = ("--from_pretrained", tiny_gpt2_directory, "--train", TREES, "--eval", TREES)
    flags += ("--batch_tokens", 400, "--max_steps", 60, "--save_steps", 60, "--learning_rate", 1e-2)
    run_command("train-lm", *flags, "--bf16", False, "--output_dir", directory)
    return directory


@pytest.fixture(scope="session")
def trained_frozen_set_directory(tiny_gpt2_directory, tmp_path_factory):
    """The output of `train-lm --freeze_backbone` on `tiny_gpt2_directory`."""
    directory = tmp_path_factory.mktemp("runs") / "tiny frozen set"
    flags = ("--from_pretrained", tiny_gpt2_directory, "--freeze_backbone", "--train", TREES, "--eval", TREES)
    flags += (
        "--hidden_size",
        32,
        "--num_hidden_layers",
        2,
        "--backbone_cache",
        directory.with_name("states"),
    )
    flags += ("--batch_tokens", 400, "--max_steps", 60, "--save_steps", 30, "--learning_rate", 1e-2)
    run_command("train-lm", *flags, "--bf16", False, "--output_dir", directory)
    return directory


@pytest.fixture(scope="session")
def trained_parser_directory(tiny_bert_directory, tmp_path_factory):
    """The output of `train-parser`."""
    directory = tmp_path_factory.mktemp("runs") / "tiny span parser"
    flags = ("--model", tiny_bert_directory, "--train", TREES, "--eval", TREES, "--max_steps", 80)
    flags += ("--learning_rate", 3e-3, "--head_learning_rate", 5e-3, "--bf16", False)
    run_command("train-parser", *flags, "--output_dir", directory)
    return directory


@pytest.fixture(scope="session")
def trained_tagger_directory(tiny_bert_directory, abstracts_file, tmp_path_factory):
    """The output of `train-keyphrases`."""
    directory = tmp_path_factory.mktemp("runs") / "tiny tagger"
    flags = ("--model", tiny_bert_directory, "--train", abstracts_file, "--max_steps", 100)
    run_command("train-keyphrases", *flags, "--output_dir", directory)
    return directory


@pytest.fixture
def packaged_backbone_stand_in(monkeypatch):
    """In this process, the packaged SET gets a random backbone of the right sizes instead of a download."""
    settings, load_model = (
        SETConfig.from_pretrained(PACKAGED_MODEL).frozen_backbone,
        SafeFrozenBackbone.load_model,
    )

    def load_stand_in(backbone, dtype):
        if backbone.revision != settings["revision"]:
            return load_model(backbone, dtype)
        return _make_backbone_stand_in(settings["vocab_size"], settings["embedding_size"])

    monkeypatch.setattr(SafeFrozenBackbone, "load_model", load_stand_in)


@cache
def _make_backbone_stand_in(vocab_size, hidden_size):
    sizes = {"vocab_size": vocab_size, "hidden_size": hidden_size, "tie_word_embeddings": True}
    return make_tiny_causal_lm("llama", **sizes).requires_grad_(False)


@pytest.fixture
def run_cli(capsys):
    """A function that runs `hf-syntax` in this process and checks its exit status."""

    def run_and_check_status(*arguments, fails=False):
        """Run `hf-syntax` with `arguments`, each converted to a string.

        Args:
            *arguments: The command and its flags.
            fails: Whether the command is expected to reject its input. If true, it must exit with status 1
                and print nothing to stdout. If false, it must exit with status 0.

        Returns:
            The error message, which is the last line of stderr, if `fails` is true, and stdout otherwise.
        """
        capsys.readouterr()  # Discard earlier output.
        status = main(list(map(str, arguments)))
        stdout, stderr = capsys.readouterr()
        assert status == int(fails), stderr
        if not fails:
            return stdout
        assert stdout == ""
        return stderr.splitlines()[-1]

    return run_and_check_status
