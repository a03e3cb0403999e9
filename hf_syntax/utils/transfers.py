"""Move tensors between the host and a GPU without waiting for the work that is queued on it."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
lazy from accelerate.utils import send_to_device


def get_default_device() -> torch.device:
    """Return the accelerator if one is available, and the CPU otherwise."""
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def move_to_device(data: Any, device: torch.device) -> Any:
    """Move a tensor, or a nested collection of tensors. A blocking copy would wait for the GPU's queue."""
    return send_to_device(data, device, non_blocking=device.type == "cuda")


class HostCopy:
    """Starts to copy tensors of one device to the host. Work that is queued later does not delay the copy."""

    def __init__(self, *tensors: Tensor) -> None:
        device = tensors[0].device
        is_cuda = device.type == "cuda"
        self._tensors = [tensor.detach().to("cpu", non_blocking=is_cuda) for tensor in tensors]
        self._event = torch.cuda.current_stream(device).record_event() if is_cuda else None

    def wait_for_arrays(self) -> list[np.ndarray]:
        """Return the values, when the copy is complete."""
        if self._event is not None:
            self._event.synchronize()
        return [tensor.numpy() for tensor in self._tensors]


def iter_prefetched[Item](items: Iterable[Item]) -> Iterator[Item]:
    """Yield each item after the next one has been produced, so that a GPU works while the caller does."""
    pending: list[Item] = []
    for item in items:
        pending.append(item)
        if len(pending) > 1:
            yield pending.pop(0)
    yield from pending
