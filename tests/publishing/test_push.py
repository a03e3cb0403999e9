"""An encoder's model card describes the weights next to it, and every way of pushing preserves it."""

import json
import shutil

import pytest
from huggingface_hub import ModelCard

from hf_syntax import AutoModelForSyntacticPretraining
from hf_syntax.publishing.markdown import format_code
from tests.support.commands import read_card, read_card_rows
from tests.support.hub import get_hub_environment, serve_mock_hub
from tests.support.processes import run_python
from tests.support.tiny import SAMPLE
from tests.support.training import make_trainer

MODEL_FILES = {"README.md", "config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}

PUSH_SCRIPT = """
import sys
from huggingface_hub import constants
from transformers import AutoModel, AutoTokenizer, pipeline
from hf_syntax import AutoModelForSyntacticPretraining
from hf_syntax.cli import main

assert constants.ENDPOINT.startswith("http://127.0.0.1:")
model_directory, bert_directory, treebank, output_directory = sys.argv[1:]
assert main(["push", model_directory, "me/command"]) == 0

model = AutoModelForSyntacticPretraining.from_pretrained("me/command")
model.push_to_hub("me/model")
AutoTokenizer.from_pretrained(model_directory).push_to_hub("me/model")
model.save_pretrained(f"{output_directory}/saved", push_to_hub=True, repo_id="me/saved")

flags = ["--model", bert_directory, "--train", treebank, "--eval", treebank]
flags += ["--max_steps", "2", "--save_steps", "1", "--output_dir", f"{output_directory}/run"]
flags += ["--push_to_hub", "--hub_model_id", "me/trainer", "--hub_token", "hf_secret"]
assert main(["train-encoder", *flags]) == 0

names = (model_directory, "me/command", "me/model")
parses = {pipeline("dependency-parsing", model=name)("The dog slept.") for name in names}
assert len(parses) == 1
assert type(AutoModel.from_pretrained("me/trainer")).__name__ == "BertModel"
"""


@pytest.fixture(scope="module")
def pushed_repos(trained_encoder_directory, tiny_bert_directory, tmp_path_factory):
    """The mock Hub's repositories after `PUSH_SCRIPT`, which also checks that the pushed models load."""
    root = tmp_path_factory.mktemp("push")
    model_directory = shutil.copytree(trained_encoder_directory, root / "model")
    (model_directory / "private-notes.txt").write_text("not for the Hub")
    with serve_mock_hub() as hub:
        arguments = (model_directory, tiny_bert_directory, SAMPLE, root)
        run_python("-c", PUSH_SCRIPT, *arguments, **get_hub_environment(hub, root))
    return hub.repos


@pytest.fixture(params=["", "checkpoint-30"], ids=["final_model", "checkpoint"])
def saved_encoder_directory(request, trained_encoder_directory):
    return trained_encoder_directory / request.param


@pytest.mark.slow
@pytest.mark.parametrize("repo_id", ["me/command", "me/model", "me/saved"])
def test_push_of_saved_model_preserves_card(pushed_repos, repo_id, trained_encoder_directory):
    assert pushed_repos[repo_id]["README.md"] == (trained_encoder_directory / "README.md").read_bytes()


@pytest.mark.slow
def test_push_from_training_command_uploads_card_with_scores(pushed_repos):
    card = ModelCard(pushed_repos["me/trainer"]["README.md"].decode())
    assert {result.metric_type for result in card.data.eval_results} == {"uas", "las", "upos"}


@pytest.mark.slow
@pytest.mark.parametrize("repo_id", ["me/command", "me/trainer"])
def test_push_uploads_no_user_file_token_or_local_path(pushed_repos, repo_id, tmp_path_factory):
    assert pushed_repos[repo_id].keys() == MODEL_FILES
    uploaded_bytes = b"".join(pushed_repos[repo_id].values())
    assert b"hf_secret" not in uploaded_bytes
    assert bytes(tmp_path_factory.getbasetemp()) not in uploaded_bytes


def test_encoder_card_scores_match_saved_weights(run_cli, saved_encoder_directory):
    flags = ("--model", saved_encoder_directory, "--data", SAMPLE, "--split", "dev", "--json")
    attachment_scores = json.loads(run_cli("evaluate", "attachment", *flags))
    eval_results = ModelCard.load(saved_encoder_directory / "README.md").data.eval_results
    actual = {result.metric_type: result.metric_value for result in eval_results}
    assert actual == {name: round(attachment_scores[name], 2) for name in ("uas", "las", "upos")}

    rows = read_card_rows(saved_encoder_directory)
    assert f"{attachment_scores['las']:.2f}" in [row[1] for row in rows if "LAS" in row[0]]
    perplexity = json.loads(run_cli("evaluate", "mlm", *flags))["perplexity"]
    assert f"{perplexity:.2f}" in [row[1] for row in rows if "perplexity" in row[0].lower()]


def test_encoder_card_lists_data_settings_and_limitations(saved_encoder_directory):
    rows = read_card_rows(saved_encoder_directory)
    assert (SAMPLE.name, "80") in [row[1:3] for row in rows]
    assert ("retention", "pcgrad") in rows
    assert "## Limit" in read_card(saved_encoder_directory)


def test_model_card_attribute_is_cleared_by_further_training(trained_encoder_directory, tmp_path):
    model = AutoModelForSyntacticPretraining.from_pretrained(trained_encoder_directory)
    assert model.model_card == read_card(trained_encoder_directory)
    make_trainer(tmp_path, model, max_steps=1).train()
    assert model.model_card is None


def test_format_code_escapes_pipes_newlines_and_backticks():
    assert format_code("a|b\n`<i>`") == r"`` a\|b `<i>` ``"
