"""The results of a sweep, and the selection of the best checkpoints for its tables."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

# The tables report the maximum over these axes and over checkpoints, as Iwamoto et al. (2023) do. They
# average over `seed`, and have one row for each combination of the remaining axes.
TUNED_AXES = ("learning_rate", "head_learning_rate", "num_train_epochs", "max_steps")


class CheckpointResult(NamedTuple):
    """The scores of one checkpoint of one trial.

    Attributes:
        labels: The trial's label on each axis of the grid.
        step: The optimizer step of the checkpoint.
        epoch: The epoch of the checkpoint, which may be fractional.
        is_final: Whether the trial's final model has the weights of this checkpoint.
        training_scores: The metrics that the trainer logged at this step, without their `eval_` prefix.
        evaluation_scores: The scores of each finished evaluation, by its name in the recipe.
    """

    labels: dict[str, str]
    step: int
    epoch: float
    is_final: bool
    training_scores: dict[str, float]
    evaluation_scores: dict[str, dict[str, Any]]

    @property
    def task(self) -> str:
        """The syntactic label set, or an empty string if the grid has no `task` axis."""
        return self.labels.get("task", "")

    @property
    def method(self) -> str:
        """The joined labels of all axes other than `task`, `seed` and `TUNED_AXES`."""
        excluded_axes = ("task", "seed", *TUNED_AXES)
        return " ".join(label for axis, label in self.labels.items() if axis not in excluded_axes)

    @property
    def configuration(self) -> tuple[str, ...]:
        """The labels of all axes other than `seed`."""
        return tuple(label for axis, label in self.labels.items() if axis != "seed")

    @property
    def syntax_f1(self) -> float | None:
        """The reconstructed F1 averaged over the label sets, or `None` if the trainer logged none."""
        values = [
            value for name, value in self.training_scores.items() if name.endswith("reconstructed_paper_f1")
        ]
        return fmean(values) if values else None

    def get_downstream_scores(self, benchmark: str) -> dict[str, Any]:
        """Return the scores of the first evaluation on `benchmark`.

        Args:
            benchmark: The name of a GLUE task, or a key-phrase level such as `sentence`.

        Returns:
            The scores, or an empty dictionary if there is no such evaluation.
        """
        for scores in self.evaluation_scores.values():
            if benchmark in (scores.get("task"), scores.get("level")):
                return scores
        return {}


class BestCheckpoint(NamedTuple):
    """The configuration and step with the best mean score, for one label set and method.

    Attributes:
        seed_results: The result of each seed at that configuration and step.
        candidate_count: The number of (configuration, step) pairs that it was selected from.
    """

    seed_results: list[CheckpointResult]
    candidate_count: int

    @property
    def first_result(self) -> CheckpointResult:
        """The result of the first seed. Its step and its labels other than `seed` are common to all."""
        return self.seed_results[0]


def group_by[Item, Key: Hashable](items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Group `items` by `key`, in order of first occurrence. The items need not be sorted."""
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def select_best_checkpoints(
    results: Sequence[CheckpointResult], get_score: Callable[[CheckpointResult], float | None]
) -> list[BestCheckpoint]:
    """Select the checkpoint with the highest mean score over seeds, for each label set and method.

    Args:
        results: The results of all trials.
        get_score: Returns the score to maximize, or `None` to exclude a result.

    Returns:
        One selection per label set and method, in order of first occurrence.
    """
    best_checkpoints = []
    scored_results = [result for result in results if get_score(result) is not None]
    for row_results in group_by(scored_results, lambda result: (result.task, result.method)).values():
        groups = group_by(row_results, lambda result: (result.configuration, result.step)).values()
        # A mean over fewer seeds has a higher variance, so partly finished configurations are excluded.
        seed_count = max(map(len, groups))
        candidates = [group for group in groups if len(group) == seed_count]
        best_group = max(candidates, key=lambda group: fmean(get_score(result) or 0 for result in group))
        best_checkpoints.append(BestCheckpoint(best_group, len(candidates)))
    return best_checkpoints
