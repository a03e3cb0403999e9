"""Measure time, matrix multiplication throughput and tensor memory."""

import weakref
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hf_syntax.utils.transfers import get_default_device

type Metrics = dict[str, float]

# A linear layer needs 2 floating-point operations per weight and token forward, and 4 backward.
TRAINING_FLOPS_PER_WEIGHT = 6


def get_device_name() -> str:
    """Return the model name of the default device, and for a CPU also the number of threads."""
    if (device := get_default_device()).type == "cpu":
        return f"{torch.cpu.get_capabilities().get('cpu_name', 'CPU')}, threads: {torch.get_num_threads()}"
    return torch.cuda.get_device_name() if device.type == "cuda" else device.type


def time_call[T](function: Callable[..., T], *arguments: Any) -> tuple[T, float]:
    """Return `function(*arguments)` and its wall time in seconds, including queued accelerator work."""
    synchronize = torch.accelerator.synchronize if torch.accelerator.is_available() else lambda: None
    synchronize()
    start_time = perf_counter()
    result = function(*arguments)
    synchronize()
    return result, perf_counter() - start_time


def measure_seconds(function: Callable[..., object], *arguments: Any) -> float:
    """Return the wall time of `function(*arguments)` in seconds, including the time to free its result."""

    def call_and_discard() -> None:
        function(*arguments)

    return time_call(call_and_discard)[1]


def measure_peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Measure the throughput of a large linear layer.

    Args:
        device: The device of the operands.
        dtype: The type of the operands.

    Returns:
        Floating-point operations per second.
    """
    sizes = (2048, 3072, 768) if device.type == "cpu" else (8192, 8192, 8192)
    inputs, weight = (torch.randn(size, sizes[2], device=device, dtype=dtype) for size in sizes[:2])
    min_seconds = min(measure_seconds(torch.nn.functional.linear, inputs, weight) for _ in range(10))
    return 2 * len(inputs) * weight.numel() / min_seconds


class TensorMemoryTracker(TorchDispatchMode):
    """A context manager that tracks the memory of the tensors that are created inside it.

    The resident memory of the process would mostly reflect the allocator's cache.

    Attributes:
        peak: The maximum number of bytes that those tensors occupied at the same time.
    """

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._allocated_bytes = 0
        self._storage_ids: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        # An output that is a view of an input allocates no memory.
        argument_ids = {id(value.untyped_storage()) for value in args if isinstance(value, torch.Tensor)}
        for output in result if isinstance(result, tuple | list) else [result]:
            if isinstance(output, torch.Tensor) and id(output.untyped_storage()) not in argument_ids:
                self._record_allocation(output.untyped_storage(), output.untyped_storage().nbytes())
        return result

    def _record_allocation(self, storage: object, byte_count: int) -> None:
        if id(storage) not in self._storage_ids:
            self._storage_ids.add(id(storage))
            self._allocated_bytes += byte_count
            self.peak = max(self.peak, self._allocated_bytes)
            weakref.finalize(storage, self._record_release, id(storage), byte_count)

    def _record_release(self, storage_id: int, byte_count: int) -> None:
        self._storage_ids.remove(storage_id)
        self._allocated_bytes -= byte_count
