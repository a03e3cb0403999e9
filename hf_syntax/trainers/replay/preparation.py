"""Validate a trainer's replay arguments, and prepare the data as the trainer prepares its training data."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from datasets import Dataset, DatasetDict, IterableDataset, IterableDatasetDict

from ...errors import InputError
from ..losses import Batch
from .replay_set import Collator, ReplayLoss, ReplaySet
from .self_replay import SampledSource
from .sources import ExampleSource, is_indexable, make_source
lazy from ..retention_mixin import RetentionMixin


def build_replay_sets(trainer: RetentionMixin, datasets: Any, collators: Any, losses: Any) -> list[ReplaySet]:
    """Build the replay sets.

    Args:
        trainer: An initialized trainer.
        datasets: Its `replay_dataset`.
        collators: Its `replay_collator`.
        losses: Its `replay_loss`.

    Returns:
        One set for each dataset.

    Raises:
        InputError: An argument is invalid.
    """
    if isinstance(datasets, DatasetDict | IterableDatasetDict) and "train" in datasets and len(datasets) > 1:
        raise InputError(
            f"`replay_dataset` has the splits {list(datasets)}, and all would be trained on; pass one of them"
        )
    if not isinstance(datasets, Mapping):
        datasets = {} if datasets is None else {"": datasets}
    collators = _map_names(collators, datasets, "replay_collator")
    losses = _map_names(losses, datasets, "replay_loss")
    return [
        _build_replay_set(trainer, name, dataset, collators.get(name), losses.get(name))
        for name, dataset in datasets.items()
    ]


def prepare_for_sft(trainer: Any, dataset: Any, argument_name: str) -> Any:
    """Format, tokenize and pack `dataset` as trl's `SFTTrainer` does. trl has no public method for this."""
    if trainer._skip_prepare_dataset:
        return dataset
    if not isinstance(dataset, Dataset | IterableDataset):
        if not is_indexable(dataset):
            raise InputError(
                f"`{argument_name}` must be a datasets.IterableDataset, not {type(dataset).__name__}"
            )
        dataset = Dataset.from_list([_wrap_text(dataset[index]) for index in range(len(dataset))])
    if (example := next(iter(dataset), None)) is None:
        return dataset
    args, formatting_func = trainer.args, trainer._formatting_func
    try:
        if formatting_func:
            formatting_func(example)
    except KeyError:  # It is written for the columns of the training data.
        formatting_func = None
    if not formatting_func and args.dataset_text_field not in example:
        if "text" in example:
            dataset = dataset.rename_column("text", args.dataset_text_field)
        elif example.keys().isdisjoint(("input_ids", "messages", "conversations", "prompt")):
            raise InputError(
                f"`{argument_name}` needs the column {args.dataset_text_field!r}, 'messages', 'prompt' or"
                f" 'input_ids', but has {list(example)}"
            )
    return trainer._prepare_dataset(
        dataset, trainer.processing_class, args, args.packing, formatting_func, "replay"
    )


def _map_names(value: Any, datasets: Mapping[str, Any], argument_name: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        return dict.fromkeys(datasets, value)
    if unknown_names := [name for name in value if name not in datasets]:
        raise InputError(f"`{argument_name}` has the keys {unknown_names}, which `replay_dataset` lacks")
    return value


def _build_replay_set(
    trainer: RetentionMixin, name: str, dataset: Any, collator: Collator | None, loss: ReplayLoss | None
) -> ReplaySet:
    argument_name = f"replay_dataset[{name!r}]" if name else "replay_dataset"
    source: ExampleSource
    if not isinstance(name, str):
        raise InputError(f"the keys of `replay_dataset` must be strings, not {name!r}")
    if isinstance(dataset, str) and dataset == "self":
        source = SampledSource(trainer)
    else:
        _check_dataset(dataset, argument_name)
        dataset = trainer.prepare_replay_dataset(dataset, argument_name)
        source = make_source(
            dataset, trainer.retention_config.replay_eval_samples, trainer.args.seed, argument_name
        )
    if collator is None and loss is None:
        collator = trainer._get_collator_with_removed_columns(trainer.data_collator, "replay")
        collator = partial(_collate_with_error_note, collator, argument_name)
    elif trainer.args.remove_unused_columns:  # The model's signature does not say which columns these need.
        collator = partial(_collate_without_text, collator or trainer.data_collator)
    return ReplaySet(trainer, name, source, collator or trainer.data_collator, loss)


def _check_dataset(dataset: Any, argument_name: str) -> None:
    if isinstance(dataset, Iterator):
        raise InputError(
            f"`{argument_name}` is an iterator, which can be read only once; pass a dataset, such as"
            " datasets.IterableDataset.from_generator(function)"
        )
    if isinstance(dataset, str | Mapping) or not (is_indexable(dataset) or isinstance(dataset, Iterable)):
        raise InputError(f"`{argument_name}` must be a dataset or 'self', not {dataset!r:.80}")


def _wrap_text(example: Any) -> Any:
    return {"text": example} if isinstance(example, str) else example


def _collate_with_error_note(collator: Collator, argument_name: str, examples: list[Any]) -> Batch:
    """Name the argument if the collator fails. Its own message would point to the training data."""
    try:
        return collator(examples)
    except Exception as error:
        error.add_note(
            f"`data_collator` failed on `{argument_name}`, which has the example {examples[0]!r:.200}"
        )
        raise


def _collate_without_text(collator: Collator, examples: list[Any]) -> Batch:
    """`Dataset.map` keeps the text next to its ids, and transformers' collators fail on strings."""
    return collator(
        [
            {name: value for name, value in example.items() if not isinstance(value, str)}
            if isinstance(example, Mapping) and "input_ids" in example
            else example
            for example in examples
        ]
    )
