"""Draw examples from an indexable or an iterable dataset, and hold some out.

A draw depends only on its index and its size. It is therefore the same for any number of processes, and a
resumed run needs no saved position.
"""

from collections.abc import Iterable, Iterator, Sized
from itertools import islice
from typing import Any, Protocol

import numpy as np
from datasets.fingerprint import Hasher
from torch.utils.data import IterableDataset

from ...errors import InputError
from ..collectives import call_on_main_process

_MIN_EXAMPLES_PER_HELD_OUT = 10


class ExampleSource(Protocol):
    """The examples of a replay set.

    Attributes:
        held_out: The examples that are never drawn.
        size: The number of the others, if it is known.
    """

    held_out: list[Any]
    size: int | None

    def draw_examples(self, draw_index: int, count: int) -> list[Any]:
        """Return at most `count` examples. Every process must call this."""


class IndexedSource:
    """Draws distinct examples at random.

    Args:
        dataset: Has a length, and is indexable.
        held_out_indices: The indices of the examples to hold out.
        seed: Of the draws.
    """

    def __init__(self, dataset: Any, held_out_indices: Iterable[int], seed: int) -> None:
        self._dataset, self._seed = dataset, seed
        indices = sorted(held_out_indices)
        self.held_out = [dataset[index] for index in indices]
        self.size: int | None = len(dataset) - len(indices)
        # For each held-out example, the number of drawable examples before it.
        self._preceding_counts = np.array(indices, dtype=int) - np.arange(len(indices))

    def draw_examples(self, draw_index: int, count: int) -> list[Any]:
        """Return `count` examples, or all if there are fewer."""
        size = self.size or 0
        ranks = np.random.default_rng([self._seed, draw_index]).choice(size, min(count, size), replace=False)
        indices = ranks + np.searchsorted(self._preceding_counts, ranks, side="right")
        return [self._dataset[index] for index in indices.tolist()]


class StreamSource:
    """Draws consecutive examples, and starts again at the end. The first examples are held out.

    Only the main process reads the stream.

    Args:
        dataset: Yields the same examples whenever it is iterated.
        max_held_out: The maximum number of examples to hold out.
        argument_name: Names `dataset` in error messages.
    """

    size: int | None = None

    def __init__(self, dataset: Iterable[Any], max_held_out: int, argument_name: str) -> None:
        self._dataset, self._argument_name = dataset, argument_name
        self._iterator: Iterator[Any] | None = None
        self._position, self._pass_length = 0, 0  # in examples; a length of 0 is unknown
        head_size = max(max_held_out * _MIN_EXAMPLES_PER_HELD_OUT, 1)
        head, is_repeatable = call_on_main_process(lambda: self._read_head(head_size))
        if not head:
            raise InputError(f"`{argument_name}` is empty")
        if not is_repeatable:
            raise InputError(
                f"`{argument_name}` yields other examples each time that it is iterated, so none can be held"
                " out and a run cannot resume; seed its shuffling"
            )
        self.held_out = head[: len(head) // _MIN_EXAMPLES_PER_HELD_OUT]

    def draw_examples(self, draw_index: int, count: int) -> list[Any]:
        """Return the `count` examples that follow those of the previous draws."""
        start = draw_index * count
        return call_on_main_process(lambda: list(map(self._read_example, range(start, start + count))))

    def _read_head(self, size: int) -> tuple[list[Any], bool]:
        head, repeated_head = (list(islice(self._dataset, size)) for _ in range(2))
        return head, Hasher.hash(head) == Hasher.hash(repeated_head)

    def _read_example(self, index: int) -> Any:
        if self._pass_length:
            index %= self._pass_length
        if self._iterator is None or index < self._position:
            self._iterator, self._position = islice(self._dataset, len(self.held_out), None), 0
        for example in self._iterator:
            self._position += 1
            if self._position > index:
                return example
        if not self._position:
            raise InputError(f"`{self._argument_name}` has become empty")
        self._pass_length, self._iterator = self._position, None
        return self._read_example(index)


def is_indexable(dataset: Any) -> bool:
    """Whether `dataset` has a length and examples at integer indices."""
    has_methods = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    return has_methods and not isinstance(dataset, IterableDataset)


def make_source(dataset: Any, max_held_out: int, seed: int, argument_name: str) -> ExampleSource:
    """Make the source that suits `dataset`, or raise `InputError` if it is empty."""
    if not is_indexable(dataset):
        return StreamSource(dataset, max_held_out, argument_name)
    if not (size := len(dataset)):
        raise InputError(f"`{argument_name}` is empty")
    held_out_count = min(max_held_out, size // _MIN_EXAMPLES_PER_HELD_OUT)
    indices = np.random.default_rng(seed).spawn(1)[0].choice(size, held_out_count, replace=False)
    return IndexedSource(dataset, indices.tolist(), seed)
