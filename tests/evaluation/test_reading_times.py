import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.linear_model import LinearRegression

from hf_syntax import Scorer
from hf_syntax.evaluation.reading_times import ReadingTimeRegression, ReadingTimes, evaluate_reading_times
from tests.support.causal_lm import TEXTS
from tests.support.scoring import NARROW_BEAM_FLAGS, run_evaluation

WORD_COUNT, SENTENCE_LENGTH, DOCUMENT_LENGTH = 3000, 10, 500


def simulate_corpus(seed):
    """Return a corpus with unit noise, and a predictor that has a weight of 1 now and 0.5 one word later."""
    rng, indices = np.random.default_rng(seed), np.arange(WORD_COUNT)
    predictor, lengths, frequencies, noise = rng.normal(size=(4, WORD_COUNT))
    times = 300 + predictor + 0.5 * np.roll(predictor, 1) + 3 * lengths + noise
    positions = (indices // SENTENCE_LENGTH, indices % SENTENCE_LENGTH, indices % DOCUMENT_LENGTH)
    return ReadingTimes(times, *positions, lengths, frequencies), predictor


def test_gain_on_simulated_times_matches_theory():
    corpus, predictor = simulate_corpus(0)
    noise = np.random.default_rng(1).normal(size=WORD_COUNT)
    scores = evaluate_reading_times(
        ReadingTimeRegression(corpus, 1), {"x": predictor, "noise": noise}, {"y": predictor}
    )
    lower, upper = scores["interval"]
    assert lower < 0.5 * np.log(2.25) < upper < lower + 0.08
    assert scores["words"] == WORD_COUNT - WORD_COUNT // DOCUMENT_LENGTH
    assert [scores["coefficients"][name] for name in ("x", "x_lag_1", "length")] == pytest.approx(
        [1, 0.5, 3], abs=0.06
    )
    for gain in (scores["measures"]["noise"], scores["added"], scores["difference"]):
        assert -0.005 < gain["delta_log_likelihood"] < 0.002


def test_log_likelihoods_match_scikit_learn_on_held_out_sentences():
    corpus, predictor = simulate_corpus(2)
    regression = ReadingTimeRegression(corpus, 0)
    assert set(pd.Series(regression.folds).groupby(corpus.sentence_ids).nunique()) == {1}
    inputs, is_test = np.column_stack([*corpus[2:], predictor]), regression.folds == 3
    model = LinearRegression().fit(inputs[~is_test], corpus.times[~is_test])
    residuals = corpus.times - model.predict(inputs)
    scale = np.sqrt((residuals[~is_test] ** 2).sum() / ((~is_test).sum() - 6))
    expected = stats.norm.logpdf(residuals[is_test], scale=scale)
    assert regression.compute_log_likelihoods({"x": predictor})[is_test] == pytest.approx(expected)


@pytest.fixture(scope="module")
def times_table(tiny_gpt2_directory):
    """Shuffled rows of two readers, whose mean time is linear in the tiny GPT-2's surprisal."""
    rows = [(item, *entry) for item, text in enumerate(TEXTS[:40]) for entry in enumerate(text.split(), 1)]
    table = pd.DataFrame(rows, columns=["item", "zone", "word"])
    table = Scorer.from_pretrained(tiny_gpt2_directory).score_table(
        table, word_column="word", sentence_column="item"
    )
    rng = np.random.default_rng(0)
    times, offsets = (
        200 + 4 * table.pop("surprisal") + rng.normal(size=len(table)),
        rng.normal(0, 40, len(table)),
    )
    readers = [
        table.assign(time=times + offsets),
        table.assign(time=times - offsets),
        table.assign(time="NA"),
    ]
    return pd.concat(readers).sample(frac=1, random_state=0)


def get_flags(table, directory):
    table.to_csv(directory / "times.csv", index=False)
    flags = (
        "reading-times",
        "--data",
        directory / "times.csv",
        "--word_column",
        "word",
        "--time_column",
        "time",
    )
    return (*flags, "--sentence_column", "item", "--index_column", "zone")


@pytest.mark.slow
def test_reading_times_command_recovers_effect(
    times_table, tiny_gpt2_directory, trained_set_directory, run_cli, tmp_path
):
    flags = get_flags(times_table, tmp_path)
    scores = run_evaluation(run_cli, *flags, "--model", tiny_gpt2_directory)
    assert scores["coefficients"]["surprisal"] == pytest.approx(4, abs=0.1)
    assert scores["interval"][0] > 1
    assert scores["words"] == len(times_table) // 3 - 2

    flags += ("--model", trained_set_directory, "--baseline", tiny_gpt2_directory, *NARROW_BEAM_FLAGS)
    comparison = run_evaluation(run_cli, *flags, "--measures", "action_count", "parse_entropy")
    assert comparison["baseline"]["delta_log_likelihood"] == pytest.approx(scores["delta_log_likelihood"])
    assert comparison["difference"]["interval"][1] < -1
    assert abs(comparison["added"]["delta_log_likelihood"]) < 0.1
    assert comparison["protocol"]["baseline_measures"] == "surprisal"
    assert "[action_count alone]" in run_cli("evaluate", *flags, "--measures", "action_count", "surprisal")


@pytest.mark.parametrize(
    ("time", "flags", "message"),
    [
        ("312,5", (), "times.csv, line 2: '312,5' in the column 'time' is not a number; write decimals"),
        (-1, (), "line 2: the reading time -1 is negative"),
        ("NA", (), "times.csv: cross-validation needs at least 2 sentences"),
        (300, (), "every reading time is 300"),
        (300, ("--time_column", "rt"), "no column 'rt'"),
        (300, ("--language", "xx"), "pass --frequency_column"),
    ],
)
def test_reading_times_command_with_invalid_data_raises(
    time, flags, message, times_table, tiny_gpt2_directory, run_cli, tmp_path
):
    arguments = (*get_flags(times_table.assign(time=time), tmp_path), "--model", tiny_gpt2_directory, *flags)
    assert message in run_cli("evaluate", *arguments, fails=True)
