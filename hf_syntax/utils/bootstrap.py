"""Percentile bootstrap intervals, at 95%."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

RESAMPLE_COUNT = 2_000


def compute_bootstrap_interval(
    strata: Sequence[ArrayLike], statistic: Callable[[np.ndarray], float]
) -> list[float]:
    """Compute a stratified percentile bootstrap interval, with a fixed seed.

    Args:
        strata: Arrays of shape `(item_count,)` or `(item_count, column_count)`, each resampled separately.
        statistic: A function of the stacked means of the resampled strata.

    Returns:
        The lower and the upper bound of `statistic`.
    """
    rng = np.random.default_rng(0)
    arrays = [np.asarray(stratum, dtype=np.float64) for stratum in strata]
    values = []
    for _ in range(RESAMPLE_COUNT):
        means = [array[rng.integers(len(array), size=len(array))].mean(axis=0) for array in arrays]
        values.append(statistic(np.array(means)))
    return compute_percentile_interval(values)


def compute_percentile_interval(resampled_values: ArrayLike) -> list[float]:
    """Return the bounds of the central 95% of `resampled_values`."""
    return np.percentile(np.asarray(resampled_values), [2.5, 97.5]).tolist()
