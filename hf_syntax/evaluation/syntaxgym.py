"""SyntaxGym (Hu et al. 2020), which tests predictions about the surprisals of regions across conditions."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from statistics import fmean
from typing import Any

from ..corpora.benchmarks.syntaxgym import Region, Suite, SuiteItem, join_regions
from ..inference.scorer import Scorer
from ..utils.bootstrap import compute_bootstrap_interval
from .intervals import (
    compute_group_means,
    compute_mean_accuracy,
    summarize_results,
)

# Maps the part of a suite's name before the first underscore to its circuit.
_CIRCUITS = {
    "number": "Agreement",
    "npi": "Licensing",
    "reflexive": "Licensing",
    "npz": "Garden-Path Effects",
    "mvrr": "Garden-Path Effects",
    "subordination": "Gross Syntactic State",
    "center": "Center Embedding",
    "fgd": "Long-Distance Dependencies",
    "cleft": "Long-Distance Dependencies",
}


def evaluate_syntaxgym(
    scorer: Scorer,
    suites: Sequence[Suite],
    *,
    baseline: Scorer | None = None,
    start_token: bool = True,
    progress: bool = False,
) -> dict[str, Any]:
    """Compute the syntactic generalization score. An item is correct if all predictions of its suite hold.

    Args:
        scorer: The language model to evaluate.
        suites: The test suites.
        baseline: A second model to compare with, as in `summarize_results`.
        start_token: Whether every sentence follows a start token. If false, as in the published scores, a
            Hugging Face model gets one only if its tokenizer adds it or the suite scores a first word.
        progress: Whether to show a progress bar.

    Returns:
        `score`, the unweighted mean accuracy over suites from 0 to 100, and its 95% `interval`; the same over
        circuits, as `circuit_mean` and `circuit_interval`; the number of `items`; the scoring `protocol`; and
        the accuracies of the `circuits` and the `suites`.
    """
    suites_with_start = [suite for suite in suites if start_token or suite.scores_first_word]
    suites_without_start = [suite for suite in suites if suite not in suites_with_start]

    def judge_items(scorer: Scorer) -> dict[str, list[bool]]:
        results = _evaluate_suites(scorer.copy_without_start_token(), suites_without_start, progress)
        results |= _evaluate_suites(scorer, suites_with_start, progress)
        return {suite.name: results[suite.name] for suite in suites}

    summary = summarize_results(
        _summarize_suites, judge_items(scorer), judge_items(baseline) if baseline else None
    )
    protocol = {"start_token": "always" if start_token else "published", "spacing": "by region"}
    return summary | {
        "items": sum(len(suite.items) for suite in suites),
        "protocol": scorer.protocol | protocol,
    }


def _summarize_suites(results: Mapping[str, Sequence[float]]) -> dict[str, Any]:
    score, interval, accuracies = compute_mean_accuracy(results)
    circuits = {name: _CIRCUITS.get(name.partition("_")[0], "Other") for name in results}

    def compute_circuit_mean(suite_scores: Iterable[float]) -> float:
        return fmean(compute_group_means(dict(zip(results, suite_scores, strict=True)), circuits).values())

    return {
        "score": score,
        "interval": interval,
        "circuit_mean": compute_circuit_mean(accuracies.values()),
        "circuit_interval": compute_bootstrap_interval(
            list(results.values()), lambda means: compute_circuit_mean(100 * means)
        ),
        "circuits": compute_group_means(accuracies, circuits),
        "suites": accuracies,
    }


def _evaluate_suites(scorer: Scorer, suites: Sequence[Suite], progress: bool) -> dict[str, list[bool]]:
    """Return, for each suite's name, whether each of its items is correct."""
    texts = [join_regions(regions) for suite in suites for item in suite.items for regions in item.values()]
    outputs = scorer.score_sentences(texts, progress=progress)
    surprisals = {text: output.surprisals for text, output in zip(texts, outputs, strict=True)}
    return {suite.name: [_is_correct(suite, item, surprisals) for item in suite.items] for suite in suites}


def _is_correct(suite: Suite, item: SuiteItem, surprisals: Mapping[str, Sequence[float]]) -> bool:
    region_surprisals = {}
    for condition, regions in item.items():
        word_surprisals = surprisals[join_regions(regions)]
        region_surprisals[Region(None, condition)] = sum(word_surprisals)  # `*`, the complete sentence.
        surprisal_iterator = iter(word_surprisals)
        for number, words in regions.items():
            region_surprisals[Region(number, condition)] = sum(islice(surprisal_iterator, len(words)))
    return all(prediction.evaluate(region_surprisals.__getitem__) for prediction in suite.predictions)
