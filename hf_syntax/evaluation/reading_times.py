"""Measure how much a language model's measures improve a linear regression of reading times."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import stats
lazy from statsmodels.regression.linear_model import OLS

from ..errors import InputError
from ..utils.bootstrap import compute_bootstrap_interval

FOLD_COUNT = 10
type Predictors = Mapping[str, np.ndarray]  # Each is (word_count,).


class ReadingTimes(NamedTuple):
    """The words of a corpus in reading order. Each array is `(word_count,)`.

    Attributes:
        times: The mean reading time, or NaN for a word that is only context.
        sentence_ids: Equal for the words of equal sentences.
        sentence_positions: The index of the word in its sentence.
        document_positions: Its index in its document.
        lengths: Its number of characters.
        frequencies: Its log frequency, or NaN.
    """

    times: np.ndarray
    sentence_ids: np.ndarray
    sentence_positions: np.ndarray
    document_positions: np.ndarray
    lengths: np.ndarray
    frequencies: np.ndarray


class ReadingTimeRegression:
    """Cross-validates regressions on the same words and folds. A fold consists of whole sentences.

    Args:
        data: The corpus.
        spillover: The number of preceding words whose predictors are included. A word with fewer preceding
            words in its document is left out.

    Raises:
        InputError: There are too few sentences for the folds.
    """

    def __init__(self, data: ReadingTimes, spillover: int) -> None:
        self.spillover, lexical_controls = spillover, {"length": data.lengths, "frequency": data.frequencies}
        indices = np.flatnonzero(~np.isnan(data.times) & (data.document_positions >= spillover))
        lagged_frequencies = data.frequencies[indices[:, None] - np.arange(spillover + 1)]
        self.indices = indices[~np.isnan(lagged_frequencies).any(1)]
        self.controls = self._add_spillover(lexical_controls) | {
            "intercept": np.ones(len(self.indices)),
            "sentence_position": data.sentence_positions[self.indices],
            "document_position": data.document_positions[self.indices],
        }
        self.times = data.times[self.indices]
        distinct_ids, self.sentence_indices = np.unique(data.sentence_ids[self.indices], return_inverse=True)
        if len(distinct_ids) < 2:
            raise InputError(
                f"cross-validation needs at least 2 sentences with times after their first {spillover} words,"
                f" but there are {len(distinct_ids)}"
            )
        if not self.times.std():
            raise InputError(f"every reading time is {self.times[0]:g}")
        sentence_folds = np.random.default_rng(0).permutation(len(distinct_ids)) % FOLD_COUNT
        self.folds = sentence_folds[self.sentence_indices]

    def compute_log_likelihoods(self, *predictor_sets: Predictors) -> np.ndarray:
        """Return the held-out log-likelihood of each word's time, given the controls and `predictor_sets`."""
        inputs, _ = self._build_inputs(predictor_sets)
        log_likelihoods = np.empty(len(self.times))
        for fold in np.unique(self.folds):
            is_test = self.folds == fold
            if (row_count := int((~is_test).sum())) <= inputs.shape[1]:
                raise InputError(
                    f"{row_count} words with times are too few to fit {inputs.shape[1]} coefficients"
                )
            fit = OLS(self.times[~is_test], inputs[~is_test]).fit()
            log_likelihoods[is_test] = stats.norm.logpdf(
                self.times[is_test], fit.predict(inputs[is_test]), fit.scale**0.5
            )
        return log_likelihoods

    def compute_coefficients(self, predictors: Predictors) -> dict[str, float]:
        """Fit all words, and return the coefficient of each control and of each of `predictors`."""
        inputs, names = self._build_inputs([predictors])
        return dict(zip(names, OLS(self.times, inputs).fit().params.tolist(), strict=True))

    def summarize_gain(self, log_likelihoods: np.ndarray, reference: np.ndarray) -> dict[str, Any]:
        """Return the mean difference in nats per word, with a bootstrap interval over sentences."""
        sums = np.bincount(self.sentence_indices, log_likelihoods - reference)
        rows = np.column_stack([sums, np.bincount(self.sentence_indices)])
        return {
            "delta_log_likelihood": float(sums.sum() / len(self.times)),
            "interval": compute_bootstrap_interval([rows], lambda means: means[0, 0] / means[0, 1]),
        }

    def _build_inputs(self, predictor_sets: Sequence[Predictors]) -> tuple[np.ndarray, list[str]]:
        columns = [
            item
            for group in (self.controls, *map(self._add_spillover, predictor_sets))
            for item in group.items()
        ]
        return np.column_stack([values for _, values in columns]), [name for name, _ in columns]

    def _add_spillover(self, predictors: Predictors) -> dict[str, np.ndarray]:
        return {
            f"{name}_lag_{lag}" if lag else name: values[self.indices - lag]
            for name, values in predictors.items()
            for lag in range(self.spillover + 1)
        }


def evaluate_reading_times(
    regression: ReadingTimeRegression, predictors: Predictors, baseline: Predictors | None = None
) -> dict[str, Any]:
    """Compute the gain in held-out log-likelihood over a regression on length, frequency and position.

    Args:
        regression: The corpus and its folds.
        predictors: The measures of the model.
        baseline: Those of a second model.

    Returns:
        `delta_log_likelihood` in nats per word and its 95% `interval`, the numbers of `words` and
        `sentences`, the `coefficients`, and for several measures the gain of each alone in `measures`. With a
        baseline, the gain and its interval also for the `baseline`, for the paired `difference`, and for
        `added`: that of the model's measures over the baseline's.
    """
    compute, summarize = regression.compute_log_likelihoods, regression.summarize_gain
    reference, log_likelihoods = compute(), compute(predictors)
    scores = summarize(log_likelihoods, reference) | {
        "words": len(regression.times),
        "sentences": int(regression.sentence_indices.max()) + 1,
        "coefficients": regression.compute_coefficients(predictors),
    }
    if len(predictors) > 1:
        scores["measures"] = {
            name: summarize(compute({name: values}), reference) for name, values in predictors.items()
        }
    if baseline:
        baseline_log_likelihoods = compute(baseline)
        scores |= {
            "baseline": summarize(baseline_log_likelihoods, reference),
            "difference": summarize(log_likelihoods, baseline_log_likelihoods),
            "added": summarize(compute(baseline, predictors), baseline_log_likelihoods),
        }
    return scores
