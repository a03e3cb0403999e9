"""`hf-syntax train-keyphrases`, and the commands and the pipeline that use its output."""

import json
from functools import partialmethod
from pathlib import Path
from typing import NamedTuple

import pytest
from torch.testing import assert_close
from transformers import AutoModel, pipeline

from hf_syntax import InputError, KeyphraseTagger
from hf_syntax.workflows.keyphrase_arguments import KeyphraseArguments
from tests.support.commands import (
    assert_identical_weights,
    assert_mentions,
    load_saved_weights,
    parse_scores,
    read_card,
    read_card_rows,
    read_card_value,
    run_command,
)
from tests.support.downstream import make_abstracts, write_json_lines
from tests.support.hub import get_hub_environment, serve_mock_hub
from tests.support.processes import launch_two_ranks, run_python
from tests.support.tiny import ROOT, TOKENIZER, make_tiny_config
from tests.support.training import truncate_run

GOLD_DOCUMENTS = make_abstracts(6, seed=1)
TRAINING_DOCUMENTS = make_abstracts(30, seed=0) + GOLD_DOCUMENTS[:2]
SCHEDULE_FLAGS = ("--max_steps", 80, "--per_device_train_batch_size", 64, "--save_steps", 40)
INPUT_TEXTS = ["The  laser\n diode was in the ionic flask of a.", "", "Café"]

PUSH_SCRIPT = """
import sys
from huggingface_hub import constants
from transformers import AutoModel, AutoTokenizer, pipeline
from hf_syntax.cli import main

assert constants.ENDPOINT.startswith("http://127.0.0.1:")
assert main(["push", sys.argv[1], "me/command"]) == 0
for auto_class in (AutoModel, AutoTokenizer):
    auto_class.from_pretrained("me/command").push_to_hub("me/model")
local, remote = (pipeline("keyphrase-extraction", model=name) for name in (sys.argv[1], "me/model"))
assert local("a stone wall", threshold=0) == remote("a stone wall", threshold=0) != []
"""


class TrainingRun(NamedTuple):
    directory: Path
    scores: dict[str, float]


@pytest.fixture(scope="module")
def gold_file(tmp_path_factory):
    return write_json_lines(tmp_path_factory.mktemp("data") / "gold.jsonl", GOLD_DOCUMENTS)


@pytest.fixture(scope="module")
def input_flags(tiny_bert_directory, tmp_path_factory):
    train_file = write_json_lines(tmp_path_factory.mktemp("data") / "docs.jsonl", TRAINING_DOCUMENTS)
    return "--model", tiny_bert_directory, "--train", train_file


@pytest.fixture(scope="module")
def evaluated_run(input_flags, gold_file, tmp_path_factory):
    """A finished run with `--eval`, and the scores that it printed."""
    directory = tmp_path_factory.mktemp("runs") / "tagger"
    flags = (*input_flags, "--eval", gold_file, *SCHEDULE_FLAGS, "--output_dir", directory)
    return TrainingRun(directory, parse_scores(run_command("train-keyphrases", *flags)))


@pytest.fixture
def train_keyphrases(run_cli, input_flags, tmp_path):
    """A function that trains into `tmp_path / "out"`. Its flags override the defaults here."""
    default_flags = (*input_flags, "--output_dir", tmp_path / "out")
    return lambda *flags, fails=False: run_cli("train-keyphrases", *default_flags, *flags, fails=fails)


@pytest.fixture
def keyphrase_pipeline(trained_tagger_directory):
    return pipeline("keyphrase-extraction", model=str(trained_tagger_directory))


@pytest.mark.slow
class TestEvaluatedRun:
    def test_train_keyphrases_learns_silver_and_gold_phrases(self, evaluated_run, run_cli, gold_file):
        assert evaluated_run.scores["silver_accuracy"] > 75
        flags = ("--model", evaluated_run.directory, "--data", gold_file, "--level", "document", "--json")
        assert json.loads(run_cli("evaluate", "keyphrases", *flags))["macro_recall"] > 50

    def test_train_keyphrases_printed_f1_matches_evaluate_command(self, evaluated_run, run_cli, gold_file):
        flags = ("--model", evaluated_run.directory, "--data", gold_file, "--json")
        assert evaluated_run.scores["f1"] == round(
            json.loads(run_cli("evaluate", "keyphrases", *flags))["f1"], 2
        )

    def test_train_keyphrases_leaves_encoder_weights_unchanged(self, evaluated_run, tiny_bert_directory):
        actual = {
            name.replace("encoder", "bert", 1): weight
            for name, weight in load_saved_weights(evaluated_run.directory).items()
            if not name.startswith("classifier")
        }
        base_weights = load_saved_weights(tiny_bert_directory)
        assert "bert.embeddings.word_embeddings.weight" in actual
        assert_identical_weights(actual, {name: base_weights[name] for name in actual})

    def test_train_keyphrases_saves_no_local_path(self, evaluated_run, tmp_path_factory):
        for name in ("README.md", "config.json"):
            assert str(tmp_path_factory.getbasetemp()) not in (evaluated_run.directory / name).read_text()

    def test_train_keyphrases_finished_model_without_overwrite_raises(self, evaluated_run, train_keyphrases):
        message = train_keyphrases("--output_dir", evaluated_run.directory, fails=True)
        assert_mentions(message, evaluated_run.directory, "--overwrite")

    def test_keyphrase_card_has_gold_f1_only_for_final_model(self, evaluated_run):
        assert float(read_card_value(evaluated_run.directory, "F1")) == evaluated_run.scores["f1"]
        assert "F1" not in read_card(evaluated_run.directory / "checkpoint-80")

    def test_keyphrase_card_counts_documents_that_overlap_gold(self, evaluated_run):
        rows = read_card_rows(evaluated_run.directory)
        used_count, excluded_count = (int(row[1]) for row in rows if "documents" in row[0].lower())
        assert excluded_count >= 2
        assert used_count + excluded_count == len(TRAINING_DOCUMENTS)


@pytest.mark.slow
def test_train_keyphrases_on_distilbert_keeps_lowest_three_layers(train_keyphrases, tmp_path):
    """The config of DistilBERT has its own names for the sizes, such as `n_layers`."""
    base_directory = tmp_path / "base"
    AutoModel.from_config(make_tiny_config("distilbert", num_hidden_layers=4)).save_pretrained(base_directory)
    TOKENIZER.save_pretrained(base_directory)
    train_keyphrases("--model", base_directory, "--max_steps", 1)
    model = AutoModel.from_pretrained(tmp_path / "out")
    assert len(model.encoder.transformer.layer) == 3
    assert_mentions(model.model_card, "3 layers")


@pytest.mark.slow
def test_train_keyphrases_resume_matches_uninterrupted_run(train_keyphrases, tmp_path):
    directory = tmp_path / "out"
    train_keyphrases(*SCHEDULE_FLAGS)
    expected = load_saved_weights(directory)
    truncate_run(directory, 79)
    train_keyphrases(*SCHEDULE_FLAGS)
    assert_close(load_saved_weights(directory), expected)
    assert_close(load_saved_weights(directory / "checkpoint-80"), expected)


@pytest.mark.slow
def test_train_keyphrases_on_two_ranks_doubles_batch_size(input_flags, tmp_path):
    flags = ("--max_steps", 4, "--save_steps", 2, "--per_device_train_batch_size", 16)
    launch_two_ranks(
        ROOT / "trainers" / "train_keyphrases.py", *input_flags, *flags, "--output_dir", tmp_path
    )
    assert read_card_value(tmp_path, "(?i)examples") == "32"


def test_train_keyphrases_causal_lm_raises(train_keyphrases, tiny_gpt2_directory):
    assert_mentions(train_keyphrases("--model", tiny_gpt2_directory, fails=True), "gpt2", "encoder")


def test_train_keyphrases_retention_raises(train_keyphrases):
    assert_mentions(train_keyphrases("--retention", "ewc", fails=True), "--retention", "frozen")


def test_train_keyphrases_only_gold_documents_raises(train_keyphrases, gold_file):
    message = train_keyphrases("--train", gold_file, "--eval", gold_file, fails=True)
    assert_mentions(message, gold_file, "0 documents")


def test_keyphrase_pipeline_returns_character_spans_above_threshold(keyphrase_pipeline):
    text = INPUT_TEXTS[0]
    phrases, *other_outputs = keyphrase_pipeline(INPUT_TEXTS, threshold=0.1)
    assert min(phrase["score"] for phrase in phrases) > 0.1
    assert [text[phrase["start"] : phrase["end"]] for phrase in phrases] == [
        phrase["text"] for phrase in phrases
    ]
    assert other_outputs == [[], []]
    assert keyphrase_pipeline(text, threshold=1) == []


def test_keyphrase_pipeline_threshold_above_one_raises(keyphrase_pipeline):
    with pytest.raises(InputError, match=r"threshold.*\b90\b"):
        keyphrase_pipeline("a b", threshold=90)


def test_keyphrase_pipeline_untrained_encoder_raises(tiny_bert_directory):
    with pytest.raises(InputError, match="train-keyphrases"):
        pipeline("keyphrase-extraction", model=str(tiny_bert_directory))


def test_keyphrases_command_matches_pipeline(run_cli, keyphrase_pipeline, trained_tagger_directory, tmp_path):
    file = write_json_lines(tmp_path / "in.jsonl", [{"text": text} for text in INPUT_TEXTS])
    stdout = run_cli("keyphrases", "--model", trained_tagger_directory, file, "--threshold", 0.1)
    expected = [
        {"id": str(number), "keyphrases": phrases}
        for number, phrases in enumerate(keyphrase_pipeline(INPUT_TEXTS, threshold=0.1), 1)
    ]
    assert list(map(json.loads, stdout.splitlines())) == expected


def test_keyphrases_command_untrained_encoder_raises(run_cli, tiny_bert_directory, gold_file):
    message = run_cli("keyphrases", "--model", tiny_bert_directory, gold_file, fails=True)
    assert_mentions(message, tiny_bert_directory, "train-keyphrases")


@pytest.mark.slow
def test_keyphrase_config_imports_before_transformers():
    script = "from hf_syntax import KeyphraseConfig; print(KeyphraseConfig().window)"
    assert run_python("-c", script).stdout == "64\n"


def test_tagger_save_pretrained_preserves_weights_and_card(trained_tagger_directory, tmp_path):
    model = AutoModel.from_pretrained(trained_tagger_directory)
    assert isinstance(model, KeyphraseTagger)
    assert model.config.syntax_format_version == 1
    model.save_pretrained(tmp_path)
    assert_identical_weights(load_saved_weights(tmp_path), load_saved_weights(trained_tagger_directory))
    assert read_card(tmp_path) == read_card(trained_tagger_directory)


def test_tagger_from_pretrained_newer_format_version_raises(trained_tagger_directory):
    with pytest.raises(InputError, match="newer"):
        AutoModel.from_pretrained(trained_tagger_directory, syntax_format_version=2)


@pytest.mark.slow
def test_tagger_push_to_hub_preserves_predictions_and_card(trained_tagger_directory, tmp_path):
    with serve_mock_hub() as hub:
        run_python("-c", PUSH_SCRIPT, trained_tagger_directory, **get_hub_environment(hub, tmp_path))
    assert hub.repos["me/model"]["README.md"] == (trained_tagger_directory / "README.md").read_bytes()


@pytest.fixture(scope="module")
def evaluate_encoder(input_flags, gold_file):
    """A function that runs `evaluate keyphrases --train` and returns its scores."""
    default_flags = (*input_flags, "--data", gold_file, "--level", "document", "--candidates", 4, "--json")
    # The command has no flag that shortens the training.
    initialize_with_few_steps = partialmethod(KeyphraseArguments.__init__, max_steps=60)

    def run_evaluation(*flags):
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(KeyphraseArguments, "__init__", initialize_with_few_steps)
            return json.loads(run_command("evaluate", "keyphrases", *default_flags, *flags))

    return run_evaluation


@pytest.fixture(scope="module")
def self_comparison_scores(evaluate_encoder, tiny_bert_directory):
    return evaluate_encoder("--baseline", tiny_bert_directory, "--seeds", 2)


@pytest.mark.slow
def test_evaluate_keyphrases_same_encoder_as_baseline_has_zero_difference(self_comparison_scores):
    assert self_comparison_scores["score"] > 20  # Two scores of 0 would be equal too.
    assert self_comparison_scores["difference"]["by_seed"] == [0, 0]


@pytest.mark.slow
def test_evaluate_keyphrases_seed_score_does_not_depend_on_earlier_seeds(
    evaluate_encoder, self_comparison_scores, tmp_path
):
    evaluate_encoder("--output_dir", tmp_path)
    scores = evaluate_encoder("--output_dir", tmp_path, "--seeds", 2)  # It trains only the second seed.
    assert scores["by_seed"] == self_comparison_scores["by_seed"]


def test_evaluate_keyphrases_seeds_without_train_raises(run_cli, trained_tagger_directory, gold_file):
    flags = ("--model", trained_tagger_directory, "--data", gold_file, "--seeds", 2)
    assert_mentions(run_cli("evaluate", "keyphrases", *flags, fails=True), "--seeds", "--train")
