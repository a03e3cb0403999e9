"""`hf-syntax train-parser`, and the commands and pipelines that use a trained parser."""

import json

import pytest
from transformers import AutoModelForMaskedLM, pipeline

from hf_syntax import InputError
from tests.support.commands import assert_mentions, read_card_value
from tests.support.tiny import SAMPLE, TREES

TEXT = "The dog (a collie) didn't bark. It left."


@pytest.fixture
def text_file(tmp_path):
    (file := tmp_path / "in.txt").write_text(TEXT)
    return file


@pytest.fixture(params=["span_parser", "set"])
def constituency_model_directory(request, trained_parser_directory, trained_set_directory):
    return {"span_parser": trained_parser_directory, "set": trained_set_directory}[request.param]


def evaluate_f1(run_cli, model_directory, split):
    flags = ("--model", model_directory, "--data", TREES / split, "--json")
    return json.loads(run_cli("evaluate", "brackets", *flags))["f1"]


def parse_candidates(run_cli, model_directory, file, *flags):
    """Return the scored trees of each sentence in `file`."""
    stdout = run_cli("parse", "--model", model_directory, file, "--json", *flags)
    return [json.loads(line)["trees"] for line in stdout.splitlines()]


def test_train_parser_fits_training_trees(run_cli, trained_parser_directory):
    assert evaluate_f1(run_cli, trained_parser_directory, "train") > 60


def test_parser_card_f1_matches_evaluate_command(run_cli, trained_parser_directory):
    expected = evaluate_f1(run_cli, trained_parser_directory, "dev")
    assert read_card_value(trained_parser_directory, "F1") == f"{expected:.2f}"


def test_train_parser_output_loads_as_masked_lm(trained_parser_directory):
    _, loading_info = AutoModelForMaskedLM.from_pretrained(trained_parser_directory, output_loading_info=True)
    assert not loading_info["missing_keys"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "treebank", "expected_prefix"),
    [("train-parser", TREES, "("), ("train-encoder", SAMPLE, "# newpar")],
    ids=["dependency_to_span", "span_to_dependency"],
)
def test_training_from_other_parser_type_replaces_head(
    run_cli,
    command,
    treebank,
    expected_prefix,
    trained_encoder_directory,
    trained_parser_directory,
    text_file,
    tmp_path,
):
    base_directory = trained_encoder_directory if command == "train-parser" else trained_parser_directory
    flags = ("--max_steps", 3, "--bf16", False, "--retention", "pcgrad", "--lora_rank", 2)
    run_cli(command, "--model", base_directory, "--train", treebank, *flags, "--output_dir", tmp_path / "out")
    assert run_cli("parse", "--model", tmp_path / "out", text_file).startswith(expected_prefix)


@pytest.mark.slow
def test_parse_n_best_returns_distinct_trees_by_descending_score(
    run_cli, constituency_model_directory, text_file
):
    candidates, _ = parse_candidates(run_cli, constituency_model_directory, text_file, "-n", 12, "--beam", 20)
    assert len({candidate["tree"] for candidate in candidates}) == 12
    assert "-LRB-" in candidates[0]["tree"]
    scores = [candidate["score"] for candidate in candidates]
    assert scores == sorted(scores, reverse=True)


def test_parse_sample_is_determined_by_seed(run_cli, trained_parser_directory, text_file):
    def sample_trees(seed):
        return parse_candidates(run_cli, trained_parser_directory, text_file, "-n", 12, "--sample", seed)

    assert sample_trees(1) == sample_trees(1) != sample_trees(2)


def test_parse_sample_with_language_model_raises(run_cli, trained_set_directory, text_file):
    message = run_cli("parse", "--model", trained_set_directory, text_file, "--sample", 1, fails=True)
    assert_mentions(message, "--sample", "span parser")


def test_parse_sentence_over_max_words_raises(run_cli, trained_parser_directory, text_file):
    text_file.write_text("a " * 1001)
    message = run_cli("parse", "--model", trained_parser_directory, text_file, fails=True)
    assert_mentions(message, "1,001", "1,000")


def test_parse_bracketed_input_with_dependency_parser_uses_leaves(
    run_cli, trained_encoder_directory, tmp_path
):
    (file := tmp_path / "in.mrg").write_text("( (S (NP (-NONE- *)) (VP (VB Go) (RB on))))")
    assert "# text = Go on\n" in run_cli("parse", "--model", trained_encoder_directory, file)


@pytest.mark.slow
def test_constituency_pipeline_matches_parse_command(run_cli, constituency_model_directory, text_file):
    expected = run_cli("parse", "--model", constituency_model_directory, text_file, "--beam", 10).rstrip()
    assert len(expected.splitlines()) == 2
    parse_texts = pipeline("constituency-parsing", model=str(constituency_model_directory))
    assert parse_texts([TEXT, ""], beam=10) == [expected, ""]


def test_constituency_pipeline_with_dependency_parser_raises(trained_encoder_directory):
    with pytest.raises(InputError, match="train-parser"):
        pipeline("constituency-parsing", model=str(trained_encoder_directory))


def test_dependency_pipeline_with_span_parser_raises(trained_parser_directory):
    with pytest.raises(InputError, match="train-encoder"):
        pipeline("dependency-parsing", model=str(trained_parser_directory))
