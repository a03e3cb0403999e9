"""The dot products and weighted sums of the gradients of several losses.

A parameter is shared if at least two of the losses use it. A head that only one uses cannot be in conflict.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, combinations_with_replacement

import torch
from torch import Tensor

from .gradients import Gradients


def compute_gramian(gradients: Sequence[Gradients], device: torch.device) -> Tensor:
    """Compute the dot products over the shared parameters, in float32.

    Args:
        gradients: Those of each loss. Of sharded gradients, only the local shards are included.
        device: Of the result.

    Returns:
        `(loss_count, loss_count)`.
    """
    products: dict[tuple[int, int], list[Tensor]] = defaultdict(lambda: [torch.zeros((), device=device)])
    for indices, parameters in _group_by_losses(gradients).items():
        if len(indices) > 1:
            for segments in _iter_segments(gradients, indices, parameters):
                vectors = {index: segment.float() for index, segment in zip(indices, segments, strict=True)}
                for row, column in combinations_with_replacement(indices, 2):
                    products[row, column].append((vectors[row] @ vectors[column]).to(device))
    size = len(gradients)
    sums = {pair: torch.stack(products[pair]).sum() for pair in combinations_with_replacement(range(size), 2)}
    entries = [sums[min(row, column), max(row, column)] for row in range(size) for column in range(size)]
    return torch.stack(entries).view(size, size)


def combine_gradients(
    gradients: Sequence[Gradients], shared_weights: Tensor, loss_weights: Tensor
) -> dict[Tensor, Tensor]:
    """Compute a weighted sum of gradients in place.

    Args:
        gradients: Those of each loss.
        shared_weights: `(loss_count,)`: their weights on the shared parameters.
        loss_weights: `(loss_count,)`: their weights on the other parameters.

    Returns:
        The sum, for the parameters that any loss uses.
    """
    total: dict[Tensor, Tensor] = {}
    for indices, parameters in _group_by_losses(gradients).items():
        weights = shared_weights if len(indices) > 1 else loss_weights
        for first, *others in _iter_segments(gradients, indices, parameters):
            first.mul_(weights[indices[0]].to(first.device))
            for index, segment in zip(indices[1:], others, strict=True):
                first.addcmul_(segment, weights[index].to(first.device))
        total |= {parameter: gradients[indices[0]][parameter] for parameter in parameters}
    return total


def _group_by_losses(gradients: Sequence[Gradients]) -> dict[tuple[int, ...], set[Tensor]]:
    """Group the parameters by the indices of the losses that use them."""
    groups = defaultdict(set)
    for parameter in dict.fromkeys(chain(*gradients)):
        groups[tuple(index for index, item in enumerate(gradients) if parameter in item)].add(parameter)
    return groups


def _iter_segments(
    gradients: Sequence[Gradients], indices: Sequence[int], parameters: set[Tensor]
) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(gradients[index].list_segments(parameters) for index in indices), strict=True)
