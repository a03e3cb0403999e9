"""Accumulate gradients outside `.grad`, so that those of two losses stay separate."""

from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate, batched, compress, groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor, distributed, nn

from .collectives import is_distributed, sum_across_processes
from .sharding import get_local_shard, is_sharded_model

# On an accelerator, a hook and a kernel launch take longer than copying a smaller gradient.
_MIN_HOOKED_ELEMENTS = 2**22
_MAX_BUFFER_ELEMENTS = 2**24  # Bounds the temporary tensors and the rounding error of one operation.
_MIN_BUFFER_COUNT = 16  # A buffer is allocated only if a loss uses one of its parameters.
_ALIGNMENT_ELEMENTS = 16  # Vectorized kernels require aligned addresses.


def list_trainable_parameters(model: nn.Module) -> list[Tensor]:
    """The parameters that require gradients."""
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


@contextmanager
def capture_gradients(
    parameters: Iterable[Tensor], on_gradient: Callable[[Tensor, Tensor], None]
) -> Iterator[None]:
    """Pass each gradient to a function as soon as it is complete, and then free it.

    A backward pass therefore never holds all gradients at once, and reuses memory that is still cached.

    Args:
        parameters: Their `.grad` stays None.
        on_gradient: Called with a parameter and its dense gradient.
    """

    def move_gradient(parameter: Tensor) -> None:
        if (gradient := parameter.grad) is not None:
            parameter.grad = None
            on_gradient(parameter, gradient.to_dense())

    with _add_gradient_hooks(parameters, move_gradient):
        yield


class _BufferSlice(NamedTuple):
    buffer: Tensor
    start: int
    stop: int


class Gradients(dict[Tensor, Tensor]):
    """The gradient of each parameter. They are views of flat buffers, so one kernel can process many."""

    def __init__(self, gradients: dict[Tensor, Tensor], slices: dict[Tensor, _BufferSlice]) -> None:
        super().__init__(gradients)
        self._slices = slices

    def list_segments(self, parameters: Container[Tensor]) -> list[Tensor]:
        """Return a few 1D views that together cover the gradients of `parameters`.

        The segments of two accumulators of the same model correspond element by element.
        """
        segments: list[_BufferSlice] = []
        for parameter, (buffer, start, stop) in self._slices.items():
            if parameter in parameters:
                if segments and segments[-1].buffer is buffer and segments[-1].stop == start:
                    start = segments.pop().start
                segments.append(_BufferSlice(buffer, start, stop))
        return [buffer[start:stop] for buffer, start, stop in segments]


class GradientAccumulator:
    """Sums the gradient of one loss over micro-batches, in buffers that are reused across steps.

    Args:
        parameters: Those to accumulate gradients for.
        dtype: Of the buffers. By default that of each parameter.
    """

    loss_factor = 1  # A loss that is summed over processes is multiplied by this before its backward pass.

    def __init__(self, parameters: Sequence[Tensor], dtype: torch.dtype | None = None) -> None:
        self._parameters = parameters
        self._hooked_parameters = set(filter(_needs_hook, parameters))
        self._dtype = dtype
        self._groups = {
            parameter: group for group in _group_parameters(parameters, dtype) for parameter in group
        }
        self._slices: dict[Tensor, _BufferSlice] = {}
        self._views: dict[Tensor, Tensor] = {}
        self._used_parameters: set[Tensor] = set()
        # The parameters that the previous step used, by buffer, in the order of a backward pass.
        self._buckets: list[list[Tensor]] = []
        self._sent_parameters: set[Tensor] = set()
        self._late_gradients: dict[Tensor, Tensor] = {}  # These arrived after their bucket had been sent.
        self._handles: list[distributed.Work] = []

    @contextmanager
    def capture(self, is_last: bool = False) -> Iterator[None]:
        """Add the gradients of the backward passes in this context to the sums, and leave `.grad` None.

        Args:
            is_last: Whether this is the process's last context before `reduce`. Each buffer is then sent as
                soon as it is complete, so that communication overlaps with the backward pass.
        """
        buckets, arrived = deque(self._buckets if is_last else ()), set()

        def on_gradient(parameter: Tensor) -> None:
            if parameter in self._hooked_parameters:
                self._move_gradients([parameter])
            arrived.add(parameter)
            while buckets and arrived.issuperset(buckets[0]):  # Every process must send in the same order.
                self._send_bucket(buckets.popleft())

        with _add_gradient_hooks(self._parameters if buckets else self._hooked_parameters, on_gradient):
            yield
        self._move_gradients(self._parameters)

    def add(self, parameter: Tensor, gradient: Tensor) -> None:
        """Add `gradient` to the sum for `parameter`."""
        self._add_gradients({parameter: gradient})

    def reduce(self) -> Gradients:
        """Sum over all processes, and start a new sum in the same buffers.

        Returns:
            The gradients. Parameters that received none are omitted, so the optimizer does not decay them.
        """
        for bucket in self._buckets:
            if bucket[0] not in self._sent_parameters:
                self._send_bucket(bucket)
        # A process may have used other parameters than the rest, or none.
        used, late = self._compute_global_unions(self._used_parameters, self._late_gradients)
        self._send_bucket([parameter for parameter in used if parameter not in self._sent_parameters])
        for handle in self._handles:
            handle.wait()
        for parameter in late:
            view = self._views[parameter]
            gradient = self._late_gradients.get(parameter, torch.zeros_like(view))
            distributed.all_reduce(gradient)
            view.add_(gradient)
        for collection in (self._used_parameters, self._sent_parameters, self._late_gradients, self._handles):
            collection.clear()
        if is_distributed():
            runs = groupby(reversed(used), lambda parameter: id(self._groups[parameter]))
            self._buckets = [list(run)[::-1] for _, run in runs]
        return self._get_gradients(used)

    def _compute_global_unions(self, *subsets: Container[Tensor]) -> list[list[Tensor]]:
        """For each subset of the parameters, list those that it contains in any process."""
        flags = [parameter in subset for subset in subsets for parameter in self._parameters]
        rows = batched(sum_across_processes(flags), len(self._parameters), strict=True)
        return [list(compress(self._parameters, row)) for row in rows]

    def _move_gradients(self, parameters: Iterable[Tensor]) -> None:
        gradients = {}
        for parameter in parameters:
            if (gradient := parameter.grad) is not None:
                gradients[parameter], parameter.grad = gradient.to_dense(), None
        self._add_gradients(gradients)

    def _add_gradients(self, gradients: dict[Tensor, Tensor]) -> None:
        used, first_use = list[Tensor](), list[Tensor]()
        for parameter, gradient in gradients.items():
            if parameter in self._sent_parameters:  # A reentrant checkpoint visits a shared layer again.
                if parameter not in self._late_gradients:
                    self._late_gradients[parameter] = torch.zeros_like(self._views[parameter])
                self._late_gradients[parameter] += gradient
            else:
                (used if parameter in self._used_parameters else first_use).append(parameter)
        for operation, keys in ((torch._foreach_add_, used), (torch._foreach_copy_, first_use)):
            if keys:
                operation(list(map(self._get_view, keys)), [gradients[key] for key in keys])
        self._used_parameters.update(gradients)

    def _send_bucket(self, parameters: Sequence[Tensor]) -> None:
        """Start to sum the gradients of `parameters` over all processes."""
        if not is_distributed():
            return
        self._move_gradients(parameters)
        for parameter in parameters:
            if parameter not in self._used_parameters:
                self._get_view(parameter).zero_()
        self._sent_parameters.update(parameters)
        segments = self._get_gradients(parameters).list_segments(self._sent_parameters)
        self._handles += [distributed.all_reduce(segment, async_op=True) for segment in segments]

    def _get_gradients(self, parameters: Sequence[Tensor]) -> Gradients:
        return Gradients(
            {key: self._views[key] for key in parameters}, {key: self._slices[key] for key in parameters}
        )

    def _get_view(self, parameter: Tensor) -> Tensor:
        """Return the sum for `parameter`. The first call for a group allocates its buffer."""
        if parameter not in self._views:
            group = self._groups[parameter]
            offsets = list(accumulate((member.numel() for member in group), initial=0))
            buffer = torch.empty(offsets[-1], device=parameter.device, dtype=self._dtype or parameter.dtype)
            for member, (start, stop) in zip(group, pairwise(offsets), strict=True):
                self._slices[member] = _BufferSlice(buffer, start, stop)
                # An optimizer's fused kernel requires a gradient to have the strides of its parameter.
                strides = torch.empty_like(member, device="meta").stride()
                self._views[member] = buffer.as_strided(member.shape, strides, start)
        return self._views[parameter]


class ShardAccumulator:
    """The equivalent of `GradientAccumulator` for FSDP2, which reduces and accumulates each shard itself."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.loss_factor = distributed.get_world_size()  # FSDP averages over processes.
        self._parameters = parameters
        self._sums: dict[Tensor, Tensor] = {}

    @contextmanager
    def capture(self, is_last: bool = False) -> Iterator[None]:
        """Add the gradients of the backward passes in this context to the sums, and leave `.grad` None."""
        for parameter, gradient in self._sums.items():
            parameter.grad = gradient
        yield
        self._sums = {key: key.grad for key in self._parameters if key.grad is not None}
        for parameter in self._sums:
            parameter.grad = None

    def reduce(self) -> Gradients:
        """Return the sums as `DTensor`s, whose segments are the local shards, and start a new sum."""
        sums, self._sums = self._sums, {}
        shards = {parameter: get_local_shard(gradient).view(-1) for parameter, gradient in sums.items()}
        return Gradients(sums, {key: _BufferSlice(shard, 0, len(shard)) for key, shard in shards.items()})


type Accumulator = GradientAccumulator | ShardAccumulator


def make_accumulator(model: nn.Module) -> Accumulator:
    """Make the accumulator for the trainable parameters of `model`."""
    accumulator_class = ShardAccumulator if is_sharded_model(model) else GradientAccumulator
    return accumulator_class(list_trainable_parameters(model))


@contextmanager
def _add_gradient_hooks(parameters: Iterable[Tensor], hook: Callable[[Tensor], None]) -> Iterator[None]:
    with ExitStack() as stack:
        for parameter in parameters:
            stack.enter_context(parameter.register_post_accumulate_grad_hook(hook))
        yield


def _needs_hook(parameter: Tensor) -> bool:
    """Whether the gradient is moved during the backward pass. The others are moved together after it."""
    return parameter.is_cpu or parameter.numel() >= _MIN_HOOKED_ELEMENTS


def _group_parameters(parameters: Sequence[Tensor], dtype: torch.dtype | None) -> list[list[Tensor]]:
    """Divide `parameters` into runs of one device and dtype, each of which shares a buffer."""
    total_size = sum(parameter.numel() for parameter in parameters)
    max_size = min(total_size // _MIN_BUFFER_COUNT, _MAX_BUFFER_ELEMENTS)
    groups: list[list[Tensor]] = []
    for _, run in groupby(parameters, lambda parameter: (parameter.device, dtype or parameter.dtype)):
        size = None
        for parameter in run:
            if size is None or size + parameter.numel() > max_size or size % _ALIGNMENT_ELEMENTS:
                groups.append([])
                size = 0
            groups[-1].append(parameter)
            size += parameter.numel()
    return groups
