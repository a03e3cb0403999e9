"""Turn the examples of one task to retain into this process's micro-batches, and run the model on them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np
from torch import Tensor, nn

from ...utils.model_modes import disable_dropout_and_autocast, use_seed
from ..losses import Batch
from ..sharding import is_sharded_model, reshard_model
from .sources import ExampleSource
lazy from ..retention_mixin import RetentionMixin

type Collator = Callable[[list[Any]], Batch]
type ReplayLoss = Callable[[Any, Batch], Any]


@dataclass
class ReplaySet:
    """One task to retain.

    Attributes:
        trainer: Provides the model, the seed and the batch sizes.
        name: The key in `replay_dataset`, or empty if that is a single dataset.
        source: The examples.
        collator: Collates them.
        loss: The user's function for the loss, if there is one.
    """

    trainer: RetentionMixin
    name: str
    source: ExampleSource
    collator: Collator
    loss: ReplayLoss | None

    def format_metric_name(self, prefix: str, suffix: str) -> str:
        """Return a key for the log, such as `replay_loss` or `replay_news_loss`."""
        return "_".join(filter(None, (prefix, self.name, suffix)))

    def sample_micro_batches(self, step: int) -> list[Batch]:
        """Return the micro-batches of all processes for one optimizer step."""
        return self.collate_micro_batches(
            self.source.draw_examples(step, self.trainer.replay_batch_size), step
        )

    def collate_micro_batches(self, examples: list[Any], draw_index: int) -> list[Batch]:
        """Collate `examples` into the micro-batches of all processes, with masks seeded by `draw_index`."""
        max_size, process_count = self.trainer.replay_micro_batch_size, self.trainer.args.world_size
        count = min(len(examples), ceil(len(examples) / max_size / process_count) * process_count)
        return collate_and_split(self.collator, examples, count, (self.trainer.args.seed, draw_index))

    def select_local_batches(self, batches: Sequence[Batch]) -> list[tuple[Batch, float]]:
        """Return this process's micro-batches, each with its fraction of the targets of all `batches`."""
        args, counts = self.trainer.args, list(map(self.trainer.count_targets, batches))
        weighted = [
            (batch, count / sum(counts)) for batch, count in zip(batches, counts, strict=True) if count
        ]
        local_batches = weighted[args.process_index :: args.world_size]
        if is_sharded_model(self.trainer.model) and len(local_batches) * args.world_size < len(weighted):
            local_batches.append((weighted[0][0], 0.0))  # The other processes need this one's shards.
        return local_batches

    def prepare_batch(self, batch: Batch) -> Batch:
        """Move a batch to the training device. For the default loss, the model may first pack it."""
        # A `replay_loss` may pass the batch to a function that does not accept additional tensors.
        return self.trainer.move_batch(batch, pack=self.loss is None)

    def run_model(self, model: nn.Module, batch: Batch) -> Any:
        """Return the mean loss of a prepared batch, or a model output that contains it."""
        return self.loss(model, batch) if self.loss else model(**batch)


@contextmanager
def use_replay_model(model: nn.Module, *, keep_checkpointing: bool = False) -> Iterator[nn.Module]:
    """As `disable_dropout_and_autocast`, but a sharded model keeps no gathered weights afterward."""
    try:
        with disable_dropout_and_autocast(model, keep_checkpointing=keep_checkpointing) as replay_model:
            yield replay_model
    finally:
        reshard_model(model)


def collate_and_split(
    collator: Collator, examples: list[Any], split_count: int, seeds: tuple[int, ...]
) -> list[Batch]:
    """Collate `examples` into `split_count` batches, under a generator that is seeded from `seeds`."""
    # Collating before splitting keeps a collator's random masks independent of the split.
    with use_seed(*seeds):
        batch = collator(examples)
    if split_count == 1:
        return [batch]
    # A flag such as `loss_only` applies to every micro-batch. Other values need one row per example.
    flags = {name: value for name, value in batch.items() if isinstance(value, bool | str | None)}
    tensors = {name: value for name, value in batch.items() if name not in flags}
    if all(isinstance(value, Tensor) and value.shape[:1] == (len(examples),) for value in tensors.values()):
        return [
            {name: value.tensor_split(split_count)[index] for name, value in tensors.items()} | flags
            for index in range(split_count)
        ]
    with use_seed(*seeds):  # The collator packs its examples, so it must collate each part.
        parts = np.array_split(np.arange(len(examples)), split_count)
        return [collator([examples[index] for index in part]) for part in parts]
