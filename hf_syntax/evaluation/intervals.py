"""95% confidence intervals over test items and training seeds."""

from collections.abc import Callable, Mapping, Sequence
from statistics import NormalDist, fmean
from typing import Any

import numpy as np
lazy from scipy import stats

from ..utils.bootstrap import RESAMPLE_COUNT, compute_bootstrap_interval, compute_percentile_interval
from ..utils.extras import require_module

_UPPER_QUANTILE = 0.975


def compute_mean_accuracy(
    results: Mapping[str, Sequence[float]],
) -> tuple[float, list[float], dict[str, float]]:
    """Compute the unweighted mean accuracy of several test sets, from 0 to 100.

    Args:
        results: For each test set, whether each item is correct.

    Returns:
        The mean accuracy, its interval, and the accuracy of each test set.
    """
    accuracies = {name: 100 * fmean(is_correct) for name, is_correct in results.items()}
    interval = compute_bootstrap_interval(list(results.values()), lambda means: 100 * means.mean())
    return fmean(accuracies.values()), interval, accuracies


def compute_group_means(accuracies: Mapping[str, float], groups: Mapping[str, str]) -> dict[str, float]:
    """Average the accuracies of the test sets in each group.

    Args:
        accuracies: The accuracy of each test set.
        groups: The group of each test set.

    Returns:
        The unweighted mean of each group, sorted by name.
    """
    return {
        group: fmean(accuracy for name, accuracy in accuracies.items() if groups[name] == group)
        for group in sorted(set(groups.values()))
    }


def summarize_results(
    summarize: Callable[[Mapping[str, Sequence[float]]], dict[str, Any]],
    results: Mapping[str, Sequence[bool]],
    baseline_results: Mapping[str, Sequence[bool]] | None,
) -> dict[str, Any]:
    """Summarize the results of a model, and compare them item by item with those of a baseline.

    Args:
        summarize: Computes means of its argument, and their intervals.
        results: For each test set, whether each item is correct.
        baseline_results: The same for the baseline, if there is one.

    Returns:
        The summary. With a baseline, `baseline` and `difference` hold the same keys, and the intervals of
        the latter are paired.
    """
    if baseline_results is None:
        return summarize(results)
    differences = {
        name: np.subtract(results[name], baseline_results[name], dtype=float).tolist() for name in results
    }
    return summarize(results) | {
        "baseline": summarize(baseline_results),
        "difference": summarize(differences),
    }


def compare_outcomes(
    compute_scores: Callable[[np.ndarray], dict[str, float]],
    model_outcomes: Sequence[np.ndarray],
    baseline_outcomes: Sequence[np.ndarray] | None = None,
    *,
    is_stochastic: bool = True,
) -> dict[str, Any]:
    """Summarize the runs of a model and compare them with a baseline, with a paired bootstrap.

    Each resample selects the same items for every run, so that item difficulty cancels in the difference.

    Args:
        compute_scores: Computes the metrics from any rows of an outcome. The main metric is `"score"`.
        model_outcomes: For each seed, an array with one row for each test item.
        baseline_outcomes: The same for the baseline.
        is_stochastic: Whether a run depends on its seed. If so, one seed gives the difference no interval.

    Returns:
        The mean of each metric over the seeds; the `interval` of `score`, and its values `by_seed`; and the
        numbers of `seeds` and `items`. With a baseline, `baseline` and `difference` hold the same summary.

    Raises:
        InputError: There are several seeds, and scipy is not installed.
    """
    systems = [model_outcomes, baseline_outcomes] if baseline_outcomes else [model_outcomes]
    seed_count, item_count = len(model_outcomes), len(model_outcomes[0])
    rng = np.random.default_rng(0)
    resampled_scores = np.empty((len(systems), RESAMPLE_COUNT, seed_count))
    for resample_index in range(RESAMPLE_COUNT):
        rows = rng.integers(item_count, size=item_count)
        resampled_scores[:, resample_index] = [
            [compute_scores(outcome[rows])["score"] for outcome in outcomes] for outcomes in systems
        ]

    model_scores = list(map(compute_scores, model_outcomes))
    summary = _summarize_seeds(model_scores, resampled_scores[0])
    summary |= {"seeds": seed_count, "items": item_count}
    if baseline_outcomes:
        baseline_scores = list(map(compute_scores, baseline_outcomes))
        differences = [
            {name: model[name] - baseline[name] for name in model}
            for model, baseline in zip(model_scores, baseline_scores, strict=True)
        ]
        summary["baseline"] = _summarize_seeds(baseline_scores, resampled_scores[1])
        summary["difference"] = _summarize_seeds(differences, resampled_scores[0] - resampled_scores[1])
        if is_stochastic and seed_count == 1:
            summary["difference"]["interval"] = None
    return summary


def _summarize_seeds(
    seed_metrics: Sequence[dict[str, float]], resampled_scores: np.ndarray
) -> dict[str, Any]:
    means = {name: fmean(metrics[name] for metrics in seed_metrics) for name in seed_metrics[0]}
    seed_scores = [metrics["score"] for metrics in seed_metrics]
    if len(seed_scores) > 1:
        interval = _compute_seed_interval(np.array(seed_scores), resampled_scores)
    else:
        interval = compute_percentile_interval(resampled_scores)
    return {"score": means["score"], "interval": interval, "by_seed": seed_scores} | means


def _compute_seed_interval(seed_scores: np.ndarray, resampled_scores: np.ndarray) -> list[float]:
    """Compute the interval of the mean score of two or more seeds.

    A bootstrap over few seeds would be far too narrow, so the seed term uses Student's t distribution. It is
    combined with the item term as in Banerjee's solution of the Behrens-Fisher problem.

    Args:
        seed_scores: `(seed_count,)`: the score of each seed.
        resampled_scores: `(resample_count, seed_count)`: the score of each seed on resampled items.
    """
    seed_count = len(seed_scores)
    require_module("scipy", f"a confidence interval over {seed_count} seeds")
    z, t = NormalDist().inv_cdf(_UPPER_QUANTILE), stats.t.ppf(_UPPER_QUANTILE, seed_count - 1)
    means = resampled_scores.mean(axis=1, keepdims=True)
    # Item noise that differs between seeds is part of the variance between seeds, and must not count twice.
    residual_variance = (resampled_scores - means).var(axis=0).mean() / (seed_count - 1)
    shared_variance = max(means.var() - residual_variance, 0.0)
    seed_term = t**2 * seed_scores.var(ddof=1) / seed_count
    margin = np.sqrt(max(seed_term, z**2 * residual_variance) + z**2 * shared_variance)
    return [float(seed_scores.mean() - margin), float(seed_scores.mean() + margin)]
