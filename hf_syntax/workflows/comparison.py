"""Run a downstream experiment on a model and a baseline over several seeds, and cache the finished runs."""

import sys
from collections.abc import Iterator, Sequence
from itertools import groupby, product
from operator import itemgetter
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from transformers import PreTrainedConfig
from transformers.utils import CONFIG_NAME, cached_file

from .. import __version__
from ..evaluation.intervals import compare_outcomes
from ..models.files import ModelFiles
from ..models.loading import load_config
from ..utils.distributed import distributed_map
from ..utils.extras import require_module
from ..utils.fingerprints import (
    compute_files_fingerprint,
    compute_fingerprint,
    read_json_if_exists,
    write_json_atomically,
)


class Experiment(Protocol):
    """A downstream task with its data and settings. Its `repr` is a cache key, and must include both.

    An outcome is the result of one run: an array with one row per test item.
    """

    @property
    def requires_training(self) -> bool:
        """Whether a run trains. If so, runs are sharded across processes; otherwise, the test items are."""

    def check_config(self, config: PreTrainedConfig, /) -> None:
        """Raise `InputError` if the experiment does not support the model that `config` describes."""

    def run(self, model: str, seeds: Sequence[int], device: str | None, /) -> Iterator[np.ndarray]:
        """Yield the outcome of the directory or Hub id `model` for each of `seeds`."""

    def compute_scores(self, outcome: np.ndarray, /) -> dict[str, float]:
        """Compute the metrics of any subset of an outcome's rows. The primary metric is named `score`."""


def run_experiment(
    experiment: Experiment,
    model: str,
    baseline: str | None = None,
    seed_count: int = 1,
    *,
    device: str | None = None,
    output_dir: str | None = None,
) -> dict[str, Any]:
    """Run `experiment` once per model and seed, and summarize the outcomes.

    Args:
        experiment: The task to run.
        model: A model directory or Hub model id.
        baseline: A second model to compare `model` with.
        seed_count: The number of runs per model, with the seeds `range(seed_count)`.
        device: A PyTorch device. Defaults to an accelerator, if one is available.
        output_dir: A directory that caches outcomes by experiment, model weights and seed.

    Returns:
        The mean scores and a confidence interval. With `baseline`, also its scores and the difference.

    Raises:
        InputError: Before the first run, if a model is unsuitable, or several seeds are requested and scipy
            is not installed.
    """
    if seed_count > 1:
        require_module("scipy", f"a confidence interval over several seeds (--seeds={seed_count})")
    models = [model, baseline] if baseline else [model]
    for name in models:
        experiment.check_config(load_config(name))

    cache_files: dict[tuple[str, int], Path] = {}
    if output_dir:
        Path(output_dir).mkdir(parents=True, exist_ok=True)
        for name in models:
            fingerprint = compute_fingerprint(__version__, repr(experiment), _compute_model_fingerprint(name))
            for seed in range(seed_count):
                cache_files[name, seed] = Path(output_dir, f"{fingerprint}-seed-{seed}.json")

    def iter_outcomes(runs: Sequence[tuple[str, int]]) -> Iterator[np.ndarray]:
        # An experiment receives all seeds of a model at once, so that it prepares their inputs only once.
        for name, model_runs in groupby(runs, itemgetter(0)):
            files_by_seed = {seed: cache_files.get((name, seed)) for _, seed in model_runs}
            yield from _load_or_compute_outcomes(experiment, name, files_by_seed, device)

    runs = list(product(dict.fromkeys(models), range(seed_count)))
    outcomes = distributed_map(iter_outcomes, runs) if experiment.requires_training else iter_outcomes(runs)
    outcomes_by_run = dict(zip(runs, outcomes, strict=True))
    model_outcomes = ([outcomes_by_run[name, seed] for seed in range(seed_count)] for name in models)
    return compare_outcomes(
        experiment.compute_scores, *model_outcomes, is_stochastic=experiment.requires_training
    )


def _compute_model_fingerprint(model: str) -> str:
    """Return a hash of a local model's files, or the commit hash of a model on the Hub."""
    if Path(model).is_dir():
        files = ModelFiles.from_directory(Path(model))
        return compute_files_fingerprint(Path(model, name) for name in files.network | files.processor)
    return Path(cached_file(model, CONFIG_NAME)).parent.name


def _load_or_compute_outcomes(
    experiment: Experiment, model: str, files_by_seed: dict[int, Path | None], device: str | None
) -> list[np.ndarray]:
    """Return the outcome of each seed in `files_by_seed`. A seed whose file is `None` is not cached."""
    outcomes = {
        seed: np.array(record["outcome"])
        for seed, file in files_by_seed.items()
        if file and (record := read_json_if_exists(file))
    }
    if missing_seeds := [seed for seed in files_by_seed if seed not in outcomes]:
        for seed, outcome in zip(missing_seeds, experiment.run(model, missing_seeds, device), strict=True):
            outcomes[seed] = outcome
            scores = experiment.compute_scores(outcome)
            if file := files_by_seed[seed]:
                write_json_atomically(file, {"model": model, "scores": scores, "outcome": outcome.tolist()})
            print(f"{model}, seed {seed}: {scores['score']:.2f}", file=sys.stderr)
    return [outcomes[seed] for seed in files_by_seed]
