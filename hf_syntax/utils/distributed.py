"""Shard the items of a benchmark across the processes of `accelerate launch`."""

import atexit
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from ..errors import InputError

# Items are assigned in chunks, because adjacent items often have a common prefix that is computed once.
_MAX_CHUNK_SIZE = 32
_MIN_CHUNKS_PER_RANK = 8
# The shards of two ranks can differ by a complete fine-tuning run.
_PROCESS_GROUP_TIMEOUT = timedelta(days=7)
# An initialized process group does not imply sharding: during training, the main process evaluates alone.
_world_size = ContextVar("world_size", default=1)


@contextmanager
def enable_distributed_map(local_rank: int) -> Iterator[int]:
    """Join the process group, and make `distributed_map` shard its items inside this context.

    Args:
        local_rank: The index of this process on its node, which selects its accelerator.

    Yields:
        The global rank of this process.
    """
    if torch.accelerator.is_available():
        torch.accelerator.set_device_index(local_rank % torch.accelerator.device_count())
    # The group lives until exit: a second group would read the first one's addresses from the store and hang.
    if not distributed.is_initialized():
        # Gloo is sufficient on any device, because only Python objects are exchanged.
        distributed.init_process_group("gloo", timeout=_PROCESS_GROUP_TIMEOUT)
        atexit.register(distributed.destroy_process_group)
    with _world_size.set(distributed.get_world_size()):
        yield distributed.get_rank()


def is_distributed_map_enabled() -> bool:
    """Return whether `distributed_map` shards its items across several processes."""
    return _world_size.get() > 1


def distributed_map[Item, Result](
    function: Callable[[Sequence[Item]], Iterable[Result]], items: Sequence[Item]
) -> list[Result]:
    """Apply a batched function to `items`. Inside `enable_distributed_map`, each rank processes one shard.

    Args:
        function: Takes a shard of the items, and returns one result for each.
        items: The same sequence on every rank.

    Returns:
        The results for all `items`, in order, on every rank.

    Raises:
        InputError: On every rank, if `function` raises it on any rank.
    """
    if not is_distributed_map_enabled():
        return list(function(items))
    world_size, rank = _world_size.get(), distributed.get_rank()
    chunk_size = min(1 + len(items) // (_MIN_CHUNKS_PER_RANK * world_size), _MAX_CHUNK_SIZE)
    item_ranks = [index // chunk_size % world_size for index in range(len(items))]
    shard = [item for item, item_rank in zip(items, item_ranks, strict=True) if item_rank == rank]

    output: list[Result] | InputError
    try:
        output = list(function(shard)) if shard else []
    except InputError as error:  # Sent to the other ranks, which would otherwise report a lost connection.
        output = error
    rank_outputs: list[Any] = [None] * world_size
    distributed.all_gather_object(rank_outputs, output)
    for rank_output in rank_outputs:
        if isinstance(rank_output, InputError):
            raise rank_output
    rank_iterators = list(map(iter, rank_outputs))
    return [next(rank_iterators[item_rank]) for item_rank in item_ranks]
