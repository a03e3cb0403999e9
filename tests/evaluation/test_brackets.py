import pytest

from hf_syntax.corpora.constituency.treebank import read_trees
from hf_syntax.evaluation.brackets import compute_bracket_scores
from tests.support.scoring import NARROW_BEAM_FLAGS, run_evaluation
from tests.support.tiny import TREES


def test_bracket_scores_different_word_counts_raises():
    gold = {"tree": "(S It rose)", "words": ["It", "rose"], "tags": ["PRP", "VBD"]}
    with pytest.raises(ValueError, match="a tree has 3 words, but its gold tree has 2"):
        compute_bracket_scores(["(S It rose again)"], [gold])


@pytest.mark.slow
@pytest.mark.parametrize("model_fixture", ["trained_set_directory", "trained_parser_directory"])
def test_brackets_command_matches_scores_of_parse_output(run_cli, model_fixture, request):
    flags = ("--model", request.getfixturevalue(model_fixture), *NARROW_BEAM_FLAGS)
    gold = [tree._asdict() for tree in read_trees(TREES / "dev")]
    expected = compute_bracket_scores(run_cli("parse", *flags, TREES / "dev").splitlines(), gold)
    assert run_evaluation(run_cli, "brackets", *flags, "--data", TREES / "dev")["f1"] == expected["f1"]
    assert 10 < expected["f1"] < 100


def test_brackets_command_gold_proposals_scores_100(run_cli, trained_set_directory):
    flags = ("--model", trained_set_directory, "--data", TREES / "dev", "--proposals", TREES)
    assert run_evaluation(run_cli, "brackets", *flags)["f1"] == 100
