from itertools import pairwise

import pandas as pd
import pytest

from hf_syntax import Scorer
from hf_syntax.corpora.benchmarks.minimal_pairs import read_paradigms
from tests.support.causal_lm import TEXTS
from tests.support.downstream import write_json_lines
from tests.support.scoring import NARROW_BEAM_FLAGS, run_evaluation
from tests.support.tiny import get_shared_path


@pytest.fixture
def pairs_file(tmp_path):
    """Paradigm "a" has two correct pairs, one incorrect pair and a tie. Paradigm "b" has one correct pair."""
    likely, unlikely = "It left.", "It left zzzqqq xxxkkk."
    rows = [
        ("a", likely, unlikely),
        ("a", unlikely, likely),
        ("a", likely, likely),
        ("a", likely, unlikely),
        ("b", likely, unlikely),
    ]
    records = [{"UID": paradigm, "sentence_good": good, "sentence_bad": bad} for paradigm, good, bad in rows]
    return write_json_lines(tmp_path / "pairs.jsonl", records)


def test_blimp_command_averages_paradigms_and_counts_tie_as_incorrect(
    run_cli, trained_set_directory, pairs_file
):
    flags = ("--model", trained_set_directory, "--data", pairs_file, *NARROW_BEAM_FLAGS)
    scores = run_evaluation(run_cli, "blimp", *flags)
    assert (scores["accuracy"], scores["paradigms"]) == (75, {"a": 50, "b": 100})


def test_blimp_command_limit_applies_to_each_paradigm(run_cli, trained_set_directory, pairs_file):
    flags = ("--model", trained_set_directory, "--data", pairs_file, *NARROW_BEAM_FLAGS)
    assert run_evaluation(run_cli, "blimp", *flags, "--limit", 2)["pairs"] == 3


def test_blimp_command_missing_sentence_reports_line(run_cli, trained_set_directory, tmp_path):
    (file := tmp_path / "pairs.jsonl").write_text('\n{"sentence_good": "a"}')
    message = run_cli("evaluate", "blimp", "--model", trained_set_directory, "--data", file, fails=True)
    assert "line 2: no text" in message


@pytest.mark.slow
def test_read_paradigms_published_data_has_expected_counts():
    paradigms = read_paradigms(get_shared_path("blimp"))
    assert len(paradigms) == 67
    assert len({pairs[0].phenomenon for pairs in paradigms.values()}) == 12


def test_blimp_command_baseline_gives_paired_difference(
    run_cli, trained_set_directory, tiny_gpt2_directory, tmp_path
):
    records = [{"sentence_good": good, "sentence_bad": bad} for good, bad in pairwise(TEXTS[:20])]
    flags = ("--data", write_json_lines(tmp_path / "pairs.jsonl", records), *NARROW_BEAM_FLAGS)
    expected = run_evaluation(run_cli, "blimp", *flags, "--model", tiny_gpt2_directory)
    scores = run_evaluation(
        run_cli, "blimp", *flags, "--model", trained_set_directory, "--baseline", tiny_gpt2_directory
    )
    assert scores["baseline"].items() <= expected.items()
    assert scores["difference"]["accuracy"] == pytest.approx(scores["accuracy"] - expected["accuracy"])
    assert scores["difference"]["interval"][0] < scores["difference"]["interval"][1]
    same = run_evaluation(
        run_cli, "blimp", *flags, "--model", tiny_gpt2_directory, "--baseline", tiny_gpt2_directory
    )
    assert same["interval"][0] < same["interval"][1]
    assert same["difference"]["interval"] == [0, 0]


@pytest.mark.slow
def test_blimp_output_file_has_scores_of_each_pair(
    tiny_gpt2_directory, tiny_bert_directory, run_cli, tmp_path
):
    pairs = pd.DataFrame({"good": ["Dogs bark.", "-It left."], "bad": ["Dogs barks.", "It leaved."]})
    pairs.to_csv(tmp_path / "pairs.csv", index=False)
    flags = ("blimp", "--data", tmp_path / "pairs.csv", "--model", tiny_gpt2_directory)
    assert "exists" in run_cli("evaluate", *flags, "--output_file", tmp_path / "pairs.csv", fails=True)
    flags += ("--output_file", tmp_path / "scores.tsv")
    run_evaluation(run_cli, *flags)
    assert pd.read_csv(tmp_path / "scores.tsv", sep="\t")["sentence_good"].tolist() == [
        "Dogs bark.",
        "'-It left.",
    ]

    pairs[:1].to_csv(tmp_path / "pairs.csv", index=False)
    scores = run_evaluation(run_cli, *flags, "--baseline", tiny_bert_directory)
    (row,) = pd.read_csv(tmp_path / "scores.tsv", sep="\t").itertuples()
    (causal,) = Scorer.from_pretrained(tiny_gpt2_directory).surprisal("Dogs barks.")
    (masked,) = Scorer.from_pretrained(tiny_bert_directory, measures="pseudo_log_likelihood").surprisal(
        "Dogs bark."
    )
    assert [row.surprisal_bad, row.baseline_surprisal_good] == pytest.approx(
        [causal.total, masked.total], abs=1e-4
    )
    assert [100 * row.correct, 100 * row.baseline_correct] == [
        scores["accuracy"],
        scores["baseline"]["accuracy"],
    ]
