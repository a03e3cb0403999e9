import pytest

from hf_syntax import InputError
from hf_syntax.inference.search.proposals import resolve_proposals
from tests.support.scoring import run_evaluation
from tests.support.tiny import TREES


@pytest.fixture
def file_proposals(tmp_path):
    trees = ["(S (NP It) rose)", "(S (VP Go) on)", "(S (NP It) rose)", "(S It (VP rose))", "(NP It rose)"]
    (file := tmp_path / "proposals.mrg").write_text("\n".join(trees))
    return resolve_proposals(str(file), 2, "cpu", "float32")


def test_file_proposals_returns_first_distinct_trees_with_same_words(file_proposals):
    assert list(file_proposals.propose_trees([["It", "rose"]])) == [["(S (NP It) rose)", "(S It (VP rose))"]]


def test_file_proposals_missing_sentence_raises_before_iteration(file_proposals):
    with pytest.raises(InputError, match="no tree has the words 'It fell'"):
        file_proposals.propose_trees([["It", "rose"], ["It", "fell"]])


@pytest.mark.slow
def test_proposals_from_parser_match_proposals_from_its_output(
    run_cli, trained_set_directory, trained_parser_directory, tmp_path
):
    file = tmp_path / "proposals"
    file.write_text(run_cli("parse", "--model", trained_parser_directory, TREES / "dev", "-n", 20))
    flags = ("--model", trained_set_directory, "--data", TREES, "--split", "dev", "--limit", 4, "--proposals")
    for benchmark, metric in (("brackets", "f1"), ("perplexity", "perplexity")):
        expected = run_evaluation(run_cli, benchmark, *flags, trained_parser_directory, "--num_proposals", 20)
        assert run_evaluation(run_cli, benchmark, *flags, file)[metric] == pytest.approx(expected[metric])
    assert "upper bound" in expected["method"]
    assert "20 best" in expected["method"]
    looser_bound = run_evaluation(run_cli, "perplexity", *flags, file, "--num_proposals", 2)["perplexity"]
    assert looser_bound > expected["perplexity"]
    assert "no tree has the words" in run_cli("evaluate", "brackets", *flags, TREES / "train", fails=True)
