"""BLiMP (Warstadt et al. 2020), which tests whether a model prefers the acceptable sentence of a pair."""

import csv
from collections.abc import Mapping, Sequence
from typing import Any, TextIO

from ..corpora.benchmarks.minimal_pairs import MinimalPair
from ..corpora.tables import escape_spreadsheet_formula
from ..inference.scorer import Scorer
from .intervals import compute_group_means, compute_mean_accuracy, summarize_results

_PAIR_COLUMNS = ("paradigm", "phenomenon", "sentence_good", "sentence_bad")
PAIR_HEADER_PREFIX = "\t".join([*_PAIR_COLUMNS, "surprisal_good"])


def evaluate_blimp(
    scorer: Scorer,
    paradigms: Mapping[str, Sequence[MinimalPair]],
    *,
    baseline: Scorer | None = None,
    pair_stream: TextIO | None = None,
    progress: bool = False,
) -> dict[str, Any]:
    """Compute how often the acceptable sentence has the lower total surprisal. A tie is incorrect.

    Args:
        scorer: The language model to evaluate.
        paradigms: The minimal pairs of each paradigm.
        baseline: A second model to compare with, as in `summarize_results`.
        pair_stream: Receives a TSV table with the scores of each pair.
        progress: Whether to show a progress bar.

    Returns:
        `accuracy`, the unweighted mean over paradigms from 0 to 100, and its 95% `interval`; the number of
        `pairs`; the scorer's `protocol`; and the accuracies of the `phenomena` and the `paradigms`.
    """
    phenomena = {name: pairs[0].phenomenon for name, pairs in paradigms.items()}
    texts = [text for pairs in paradigms.values() for pair in pairs for text in (pair.good, pair.bad)]

    def compute_totals(scorer: Scorer) -> dict[str, float]:
        outputs = scorer.score_sentences(texts, progress=progress)
        return {text: output.total for text, output in zip(texts, outputs, strict=True)}

    def judge_pairs(totals: Mapping[str, float]) -> dict[str, list[bool]]:
        return {
            name: [totals[pair.good] < totals[pair.bad] for pair in pairs]
            for name, pairs in paradigms.items()
        }

    def summarize(results: Mapping[str, Sequence[float]]) -> dict[str, Any]:
        accuracy, interval, accuracies = compute_mean_accuracy(results)
        return {
            "accuracy": accuracy,
            "interval": interval,
            "phenomena": compute_group_means(accuracies, phenomena),
            "paradigms": accuracies,
        }

    totals = {"": compute_totals(scorer)} | ({"baseline_": compute_totals(baseline)} if baseline else {})
    if pair_stream:
        _write_pairs(pair_stream, [pair for pairs in paradigms.values() for pair in pairs], totals)
    summary = summarize_results(
        summarize, judge_pairs(totals[""]), judge_pairs(totals["baseline_"]) if baseline else None
    )
    return summary | {"pairs": len(texts) // 2, "protocol": scorer.protocol}


def _write_pairs(
    stream: TextIO, pairs: Sequence[MinimalPair], totals: Mapping[str, Mapping[str, float]]
) -> None:
    """Write one row for each pair. `totals` has each model's surprisals, by the prefix of its columns."""
    writer = csv.writer(stream, delimiter="\t", lineterminator="\n")
    names = [prefix + name for prefix in totals for name in ("surprisal_good", "surprisal_bad", "correct")]
    writer.writerow([*_PAIR_COLUMNS, *names])
    for pair in pairs:
        cells = list(map(escape_spreadsheet_formula, (pair.paradigm, pair.phenomenon, pair.good, pair.bad)))
        for good, bad in (
            (model_totals[pair.good], model_totals[pair.bad]) for model_totals in totals.values()
        ):
            cells += [f"{good:.6f}", f"{bad:.6f}", str(int(good < bad))]
        writer.writerow(cells)
