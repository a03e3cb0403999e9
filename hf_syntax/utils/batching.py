"""Group examples into batches with a bounded number of tokens."""

import heapq
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np
from torch.utils.data import Sampler

IGNORE_INDEX = -100  # The label that the loss ignores, as in `torch.nn.CrossEntropyLoss`.

# Large enough for efficient matrix products, and small enough for a layer's states to fit in the CPU cache.
_MAX_CPU_BATCH_TOKENS = 1024
_MAX_ACCELERATOR_BATCH_TOKENS = 16_384


def iter_batch_indices(
    examples: Sequence[Mapping[str, Sequence[int]]], device_type: str
) -> Iterator[list[int]]:
    """Group examples of similar length into batches for inference, longest first.

    Args:
        examples: Each has `input_ids`.
        device_type: The `torch.device.type` that sets the maximum number of tokens, padding included.

    Yields:
        The indices of the examples in one batch. An example above the maximum is a batch by itself.
    """
    max_tokens = _MAX_CPU_BATCH_TOKENS if device_type == "cpu" else _MAX_ACCELERATOR_BATCH_TOKENS
    lengths = [len(example["input_ids"]) for example in examples]
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if batch and (len(batch) + 1) * lengths[batch[0]] > max_tokens:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


class TokenBudgetSampler(Sampler[list[int]]):
    """A batch sampler that assigns each shuffled example to the batch with the fewest tokens.

    Every epoch has the same number of batches, which the learning rate schedule and the resume logic of
    `Trainer` assume. The token counts of two batches differ by at most the length of one example.

    Args:
        lengths: The number of tokens in each example.
        budget: The maximum of the mean number of tokens in a batch.
        seed: Determines the order of the examples, together with the epoch.
        multiple_of: The number of batches is a multiple of this. Pass the number of batches in one optimizer
            step over all processes, so that every process gets a batch.
    """

    def __init__(
        self, lengths: Sequence[int] | np.ndarray, budget: int, seed: int, multiple_of: int = 1
    ) -> None:
        self.lengths = np.asarray(lengths)
        self.seed = seed
        self.epoch = 0
        step_count = min(math.ceil(self.lengths.sum() / (budget * multiple_of)), len(lengths) // multiple_of)
        self._batch_count = step_count * multiple_of or len(lengths)

    def set_epoch(self, epoch: int) -> None:
        """Select the shuffle of `epoch` for the next iteration."""
        self.epoch = epoch

    def __len__(self) -> int:
        return self._batch_count

    def __iter__(self) -> Iterator[list[int]]:
        # Per-example data is stored in arrays, because lists would take too much memory for a large corpus.
        order = np.random.default_rng([self.seed, self.epoch]).permutation(len(self.lengths))
        batch_indices = np.empty(len(order), np.int32)
        heap = [(0, batch_index) for batch_index in range(self._batch_count)]
        for position, length in enumerate(map(int, self.lengths[order])):
            token_count, batch_index = heap[0]
            batch_indices[position] = batch_index
            heapq.heapreplace(heap, (token_count + length, batch_index))
        example_indices = order[batch_indices.argsort(kind="stable")]
        batch_ends = np.bincount(batch_indices).cumsum()
        return (example_indices[start:end].tolist() for start, end in pairwise([0, *batch_ends]))
