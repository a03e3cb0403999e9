"""Exchange small values between processes on the host, so that no process waits for its device."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cache
from typing import Any

import torch
from torch import distributed

_HOST_GROUP_TIMEOUT = timedelta(days=7)  # The other processes wait while the main one evaluates.


def is_distributed() -> bool:
    """Whether there is a process group."""
    return distributed.is_available() and distributed.is_initialized()


def sum_across_processes(counts: Sequence[int]) -> list[int]:
    """Sum each count over all processes."""
    if not is_distributed():
        return list(counts)
    totals = torch.tensor(counts, dtype=torch.long)
    distributed.all_reduce(totals, group=_get_host_group(distributed.group.WORLD))
    return totals.tolist()


def call_on_main_process[Result](function: Callable[[], Result]) -> Result:
    """Call `function` in the main process, and return its result in every process."""
    if not is_distributed():
        return function()
    group = _get_host_group(distributed.group.WORLD)
    results: list[Any] = [function() if distributed.get_rank() == 0 else None]
    distributed.broadcast_object_list(results, group=group, group_src=0)
    return results[0]


@cache
def _get_host_group(default_group: object) -> Any:
    """Create a group for CPU tensors, once for each default group."""
    return distributed.new_group(backend="gloo", timeout=_HOST_GROUP_TIMEOUT)
