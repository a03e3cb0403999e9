import math

import pytest

from hf_syntax import Scorer
from tests.support.causal_lm import BYTE_TOKENIZER, make_tiny_causal_lm
from tests.support.scoring import NARROW_BEAM, NARROW_BEAM_FLAGS, compute_total_bits, run_evaluation
from tests.support.tiny import TREES, format_conllu_rows

TOKENS = ['"', "I", "do", "n't", "re", "-", "do", ".", '"']
TREEBANK_FILES = {
    "a.mrg": "(S (`` ``) (PRP I) (VBP do) (RB n't) (VB re) (HYPH -) (VB do) (. .) ('' ''))",
    "a.conllu": format_conllu_rows(*((index + 1, token, index, "dep") for index, token in enumerate(TOKENS))),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_fixture", "context", "expected_method"),
    [
        ("tiny_gpt2_directory", "sentence", "exact"),
        ("tiny_gpt2_directory", "document", "exact"),
        ("trained_set_directory", "sentence", "upper bound, from a beam of 10/3/1"),
    ],
)
def test_perplexity_command_matches_scorer_totals(
    run_cli, model_fixture, context, expected_method, request, tmp_path
):
    model_directory = request.getfixturevalue(model_fixture)
    sentences = ["The dog didn't bark.", "It left."]
    (file := tmp_path / "text").write_text(" ".join(sentences) + "\n")
    outputs = Scorer.from_pretrained(model_directory, **NARROW_BEAM).surprisal(sentences, context)
    flags = ("--model", model_directory, "--data", file, "--context", context, *NARROW_BEAM_FLAGS)
    scores = run_evaluation(run_cli, "perplexity", *flags)
    assert math.log2(scores["perplexity"]) == pytest.approx(sum(output.total for output in outputs) / 6)
    assert scores["method"] == expected_method


@pytest.mark.parametrize("file_name", TREEBANK_FILES)
def test_perplexity_command_causal_lm_on_treebank_scores_detokenized_text(
    run_cli, tiny_gpt2_directory, file_name, tmp_path
):
    (file := tmp_path / file_name).write_text(TREEBANK_FILES[file_name])
    input_ids = [BYTE_TOKENIZER.bos_token_id, *BYTE_TOKENIZER.encode('"I don\'t re-do."')]
    expected = compute_total_bits(make_tiny_causal_lm(), input_ids) / len(TOKENS)
    scores = run_evaluation(run_cli, "perplexity", "--model", tiny_gpt2_directory, "--data", file)
    assert math.log2(scores["perplexity"]) == pytest.approx(expected)


def test_perplexity_command_gold_proposals_matches_model_card(run_cli, trained_set_directory):
    flags = ("--model", trained_set_directory, "--data", TREES / "dev", "--proposals", TREES)
    perplexity = run_evaluation(run_cli, "perplexity", *flags)["perplexity"]
    card = (trained_set_directory / "README.md").read_text("utf-8")
    assert f"| Word perplexity, at most | {perplexity:.1f} |" in card


@pytest.mark.slow
def test_perplexity_command_closed_vocabulary_is_named_in_method(run_cli, tmp_path):
    flags = ("--architecture", "txl-words", "--closed_vocabulary", "--hidden_size", 8, "--max_steps", 1)
    run_cli("train-lm", "--train", TREES, *flags, "--output_dir", tmp_path)
    method = run_evaluation(run_cli, "perplexity", "--model", tmp_path, "--data", TREES / "dev")["method"]
    assert "closed vocabulary" in method
    assert "not comparable" in method
    assert "exact" not in method


@pytest.mark.slow
def test_perplexity_command_baseline_omits_end_for_both_models(
    run_cli, trained_frozen_set_directory, tiny_gpt2_directory, tmp_path
):
    sentences = ["The dog didn't bark.", "It left."]
    (file := tmp_path / "text").write_text("\n".join(sentences))
    flags = ("perplexity", "--data", file, *NARROW_BEAM_FLAGS)
    alone, baseline = (
        run_evaluation(run_cli, *flags, "--model", model)["perplexity"]
        for model in (trained_frozen_set_directory, tiny_gpt2_directory)
    )
    scores = run_evaluation(
        run_cli, *flags, "--model", trained_frozen_set_directory, "--baseline", tiny_gpt2_directory
    )
    outputs = Scorer.from_pretrained(
        trained_frozen_set_directory, word_boundaries=False, **NARROW_BEAM
    ).surprisal(sentences)
    assert math.log2(scores["perplexity"]) == pytest.approx(
        sum(sum(output.surprisals) for output in outputs) / 6
    )
    assert scores["perplexity"] < scores["perplexity_with_end"] == pytest.approx(alone)
    assert scores["baseline"]["perplexity"] == pytest.approx(baseline)
    assert scores["ratio"]["perplexity"] == pytest.approx(scores["perplexity"] / baseline)
    assert scores["protocol"]["end_of_sentence"] == "not scored"
