import sys

import numpy as np
import pytest
from scipy import stats

from hf_syntax import InputError
from hf_syntax.evaluation.intervals import compare_outcomes
from hf_syntax.utils.bootstrap import compute_bootstrap_interval
from tests.support.processes import run_python


def compute_mean_score(outcome):
    return {"score": outcome.mean()}


def test_bootstrap_interval_matches_normal_approximation():
    interval = compute_bootstrap_interval([np.arange(400) % 2], np.mean)
    assert interval == pytest.approx([0.5 - 1.96 * 0.025, 0.5 + 1.96 * 0.025], abs=0.005)


def test_compare_outcomes_difference_cancels_item_difficulty():
    rng = np.random.default_rng(0)
    difficulties, gains = rng.normal(0, 10, 400), rng.normal(0.5, 1, 400)
    summary = compare_outcomes(
        compute_mean_score, [difficulties + gains], [difficulties], is_stochastic=False
    )
    for key, values in (("difference", gains), ("baseline", difficulties)):
        margin = 1.96 * stats.sem(values)
        expected = [values.mean() - margin, values.mean() + margin]
        assert summary[key]["interval"] == pytest.approx(expected, abs=margin / 8)


def test_compare_outcomes_only_seed_variance_matches_t_interval():
    gains = [-1.0, 2.0, 5.0]
    summary = compare_outcomes(compute_mean_score, [np.full(50, gain) for gain in gains], [np.zeros(50)] * 3)
    expected_interval = pytest.approx(stats.ttest_1samp(gains, 0).confidence_interval())
    assert summary["difference"] == {"score": 2, "interval": expected_interval, "by_seed": gains}


@pytest.mark.slow
@pytest.mark.parametrize(("seed_count", "seed_deviation"), [(3, 1.0), (3, 3.0), (2, 1.0), (5, 1.0)])
def test_compare_outcomes_equal_models_excludes_zero_in_5_percent_of_trials(
    seed_count, seed_deviation, monkeypatch
):
    """All runs have the same item difficulties, and their accuracies vary by `seed_deviation` points."""
    monkeypatch.setattr("hf_syntax.evaluation.intervals.RESAMPLE_COUNT", 15)
    rng, trial_count, item_count, rejection_count = np.random.default_rng(0), 600, 10_000, 0
    for _ in range(trial_count):
        item_accuracies = rng.uniform(0.6, 0.9, item_count)
        accuracies = item_accuracies + rng.normal(0, seed_deviation / 100, (2, seed_count, 1))
        model_outcomes, baseline_outcomes = map(list, rng.random(accuracies.shape) < accuracies)
        summary = compare_outcomes(compute_mean_score, model_outcomes, baseline_outcomes)
        lower, upper = summary["difference"]["interval"]
        rejection_count += not lower <= 0 <= upper
    assert 0.025 < rejection_count / trial_count < 0.075


def test_compare_outcomes_two_seeds_without_scipy_raises_with_extra_name(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy", None)
    with pytest.raises(InputError, match=r"over 2 seeds requires scipy.*`downstream` extra"):
        compare_outcomes(compute_mean_score, [np.zeros(5), np.ones(5)])


@pytest.mark.slow
def test_compare_outcomes_one_seed_without_scipy_succeeds():
    program = """
import sys
sys.modules["scipy"] = None  # Importing it raises `ModuleNotFoundError`.
import numpy as np
from hf_syntax.evaluation.intervals import compare_outcomes
print(compare_outcomes(lambda outcome: {"score": outcome.mean()}, [np.ones(5)], [np.zeros(5)])["interval"])
"""
    assert run_python("-c", program).stdout.strip() == "[1.0, 1.0]"
