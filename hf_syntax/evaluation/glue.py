"""Fine-tune an encoder on a classification or regression task, and score it with GLUE's metrics."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch
from transformers import PreTrainedConfig, set_seed

from ..corpora.benchmarks.classification import ClassificationTask
from ..models.loading import ModelKind, check_model_kind, load_model
from ..trainers.fine_tuning import FineTuner, FineTuningConfig
from ..utils.batching import iter_batch_indices


def _compute_accuracy(predictions: np.ndarray, labels: np.ndarray) -> float:
    return 100 * float(np.sum(predictions == labels)) / max(len(labels), 1)


def _compute_f1(predictions: np.ndarray, labels: np.ndarray, positive_label: float = 1) -> float:
    is_predicted, is_gold = predictions == positive_label, labels == positive_label
    return 200 * float(np.sum(is_predicted & is_gold)) / max(int(is_predicted.sum() + is_gold.sum()), 1)


def _compute_macro_f1(predictions: np.ndarray, labels: np.ndarray) -> float:
    return float(
        np.mean([_compute_f1(predictions, labels, label) for label in np.union1d(predictions, labels)])
    )


def _compute_pearson(predictions: np.ndarray, labels: np.ndarray) -> float:
    if np.ptp(predictions) == 0 or np.ptp(labels) == 0:  # The correlation with a constant is undefined.
        return 0.0
    return 100 * float(np.corrcoef(predictions, labels)[0, 1])


def _compute_spearman(predictions: np.ndarray, labels: np.ndarray) -> float:
    return _compute_pearson(_compute_ranks(predictions), _compute_ranks(labels))


def _compute_ranks(values: np.ndarray) -> np.ndarray:
    """Rank `values` from 1. Tied values get their mean rank."""
    _, unique_indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[unique_indices]


# Each metric takes the predictions and the labels, and has a maximum of 100.
METRICS: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
    "accuracy": _compute_accuracy,
    "f1": _compute_f1,
    "macro_f1": _compute_macro_f1,
    "matthews_correlation": _compute_pearson,  # The two are equal for binary labels.
    "pearson": _compute_pearson,
    "spearmanr": _compute_spearman,
}


@dataclass(frozen=True)
class ClassificationExperiment:
    """Fine-tunes an encoder on one task, for `run_experiment`.

    The outcome of a run has shape `(example_count, 3)`. Its columns are the index of the evaluation set, the
    gold label and the prediction.

    Args:
        task: The training examples, the evaluation sets and the names of the metrics.
        settings: The hyperparameters.
    """

    task: ClassificationTask
    settings: FineTuningConfig
    requires_training = True

    def check_config(self, config: PreTrainedConfig) -> None:
        """Raise `InputError` unless `config` is that of an encoder."""
        check_model_kind(config, ModelKind.SEQUENCE_CLASSIFIER)

    def run(self, model: str, seeds: Sequence[int], device: str | None = None) -> Iterator[np.ndarray]:
        """Fine-tune a new copy of the encoder for each seed.

        Args:
            model: The directory or Hub id of the encoder.
            seeds: Each determines the initial head, the dropout masks and the order of the examples.
            device: Defaults to an accelerator, if one is available.

        Yields:
            The outcome for each seed.
        """
        task = self.task
        eval_examples = [example for examples in task.eval_sets.values() for example in examples]
        set_indices = [index for index, examples in enumerate(task.eval_sets.values()) for _ in examples]
        eval_labels = [example.label for example in eval_examples]
        train_labels = torch.tensor([example.label for example in task.train])
        texts = [example.texts for example in (*task.train, *eval_examples)]
        for seed in seeds:
            set_seed(seed)  # `load_model` initializes the classification head randomly.
            classifier, tokenizer = load_model(
                model, ModelKind.SEQUENCE_CLASSIFIER, device, num_labels=len(task.classes) or 1
            )
            tuner = FineTuner(classifier, tokenizer, texts, self.settings)
            tuner.train(train_labels, seed, progress=True)
            logits = _predict_logits(tuner, start_index=len(train_labels))
            predictions = logits.argmax(1) if task.classes else logits[:, 0]
            yield np.column_stack([set_indices, eval_labels, predictions])

    def compute_scores(self, outcome: np.ndarray) -> dict[str, float]:
        """Compute the task's metrics on each evaluation set.

        Args:
            outcome: The outcome of a run, or a resample of its rows.

        Returns:
            Each metric, with the suffix of its evaluation set, and their mean as `score`, as in GLUE.
        """
        scores: dict[str, float] = {}
        for set_index, suffix in enumerate(self.task.eval_sets):
            _, labels, predictions = outcome[outcome[:, 0] == set_index].T
            scores |= {name + suffix: METRICS[name](predictions, labels) for name in self.task.metrics}
        return {"score": fmean(scores.values())} | scores


@torch.no_grad()
def _predict_logits(tuner: FineTuner, start_index: int) -> np.ndarray:
    """Return `(example_count, num_labels)`: the logits of the tuner's examples from `start_index` on."""
    examples = [{"input_ids": input_ids} for input_ids in tuner.inputs["input_ids"][start_index:]]
    logits = np.empty((len(examples), tuner.model.config.num_labels))
    for indices in iter_batch_indices(examples, tuner.model.device.type):
        logits[indices] = tuner.compute_logits([start_index + index for index in indices]).cpu().numpy()
    return logits
