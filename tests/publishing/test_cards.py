"""A card's metadata and usage example fit its model, and its statements are true of that model."""

import re

import pytest
from huggingface_hub import ModelCard

from hf_syntax.publishing.cards import get_hub_id, get_public_name
from tests.support.tiny import SAMPLE, TREES, format_conllu_rows
from tests.support.training import make_trainer

SHORT_RUN = ("--max_steps", 2, "--bf16", False, "--disable_tqdm", True)
TINY_LM = ("--hidden_size", 8, "--num_hidden_layers", 1, "--train", TREES)


def read_card(directory):
    return ModelCard.load(directory / "README.md")


def run_usage_example(directory, monkeypatch):
    (code,) = re.findall(r"```python\n(.*?)```", read_card(directory).text, re.DOTALL)
    monkeypatch.chdir(directory.parent)  # The example names the directory.
    exec(code, variables := {})
    return variables


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "expected_output"),
    [
        ("encoder", "\tcommittee\t"),
        ("parser", " committee"),
        ("tagger", "["),
        ("set", "("),
        ("backbone_set", "("),
    ],
)
def test_card_of_command_has_language_and_runnable_example(
    kind, expected_output, request, monkeypatch, capsys
):
    directory = request.getfixturevalue(f"trained_{kind}_directory")
    capsys.readouterr()
    run_usage_example(directory, monkeypatch)
    assert expected_output in capsys.readouterr().out
    assert read_card(directory).data.language == "en"


def test_card_of_retention_trainer_loads_saved_model(tmp_path, monkeypatch):
    trainer = make_trainer(tmp_path / 'a "quoted" name', retention="none")
    trainer.save_model()
    assert type(run_usage_example(tmp_path / 'a "quoted" name', monkeypatch)["model"]) is type(trainer.model)


@pytest.mark.parametrize(
    ("file_name", "expected_language"), [("de_x-ud-train.conllu", "de"), ("a.conllu", None)]
)
def test_card_of_german_parser_has_no_english(
    file_name, expected_language, tiny_bert_directory, run_cli, tmp_path
):
    rows = format_conllu_rows((1, "Der", 2, "det"), (2, "Hund", 3, "nsubj"), (3, "bellt", 0, "root"))
    (tmp_path / file_name).write_text(rows)
    flags = ("--model", tiny_bert_directory, "--train", tmp_path / file_name, "--retention", "none")
    run_cli("train-encoder", *flags, *SHORT_RUN, "--output_dir", tmp_path / "run")
    card = read_card(tmp_path / "run")
    assert (card.data.language, card.data.pipeline_tag) == (expected_language, "feature-extraction")
    assert "committee" not in card.text and "single run" not in card.text


@pytest.mark.slow
def test_card_of_lora_checkpoint_describes_adapter(tiny_bert_directory, run_cli, tmp_path):
    flags = ("--model", tiny_bert_directory, "--train", SAMPLE, "--lora_rank", 2)
    run_cli("train-encoder", *flags, *SHORT_RUN, "--output_dir", tmp_path)
    checkpoint_card, final_card = read_card(tmp_path / "checkpoint-2"), read_card(tmp_path)
    assert (checkpoint_card.data.library_name, final_card.data.library_name) == ("peft", "transformers")
    assert "pipeline(" in final_card.text and "pipeline(" not in checkpoint_card.text


def test_card_of_word_model_omits_trees_dropout_and_base_model(run_cli, tmp_path):
    flags = ("--architecture", "txl-words", "--dropout", 0, "--eval", TREES)
    run_cli("train-lm", *TINY_LM, *flags, *SHORT_RUN, "--output_dir", tmp_path)
    text = read_card(tmp_path).text
    assert "decode_words" in text and "### Learning curve" in text and "selected on" in text
    for phrase in ("gold tree", "at most", "with dropout", "unrestricted_heads", "base model"):
        assert phrase not in text
    assert "selected on" not in read_card(tmp_path / "checkpoint-2").text


@pytest.mark.parametrize(
    ("source", "expected_name", "is_hub_id"),
    [
        ("owner/model", "owner/model", True),
        ("/home/someone/deleted-model", "deleted-model", False),
        ("data/*.conllu", "*.conllu", False),
        ("local/model", "model", False),
    ],
)
def test_public_name_hides_directories(source, expected_name, is_hub_id, tmp_path, monkeypatch):
    (tmp_path / "local" / "model").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert get_public_name(source) == expected_name
    assert get_hub_id(source) == (source if is_hub_id else None)
