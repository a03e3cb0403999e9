"""PCGrad (Yu et al. 2020): replay, with conflicting gradients projected onto each other's normal plane."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from .replay import ReplayMethod

_MIN_RELATIVE_NORM = 1e-4  # of a replay gradient, as a fraction of the task gradient's


class PCGradMethod(ReplayMethod):
    """`retention="pcgrad"`. The sum of the projected gradients is a weighted sum of the original ones."""

    def compute_shared_weights(self, gramian: Tensor, loss_weights: Tensor) -> Tensor:
        generator = np.random.default_rng([self.args.seed, self.trainer.state.global_step])
        return compute_pcgrad_weights(gramian, loss_weights, generator.permutation(len(gramian)).tolist())


def compute_pcgrad_weights(gramian: Tensor, loss_weights: Tensor, order: Iterable[int]) -> Tensor:
    """Compute the weight of each gradient in the sum of the projected gradients.

    Args:
        gramian: `(loss_count, loss_count)`, of the unweighted gradients. The first is the task's.
        loss_weights: `(loss_count,)`: multiply the gradients before they are projected.
        order: The gradients to project onto, in turn. It matters only if there are more than two.

    Returns:
        `(loss_count,)`.
    """
    squared_norms = gramian.diagonal()
    # While the model equals the reference model, a replay gradient is only rounding error.
    min_squared_norm = _MIN_RELATIVE_NORM**2 * squared_norms[0]
    has_direction = (squared_norms > min_squared_norm) & (min_squared_norm > 0) & (loss_weights > 0)
    is_other = ~torch.eye(len(gramian), dtype=torch.bool, device=gramian.device)
    coefficients = loss_weights.diag()  # Row i is projected gradient i, in terms of the original gradients.
    for index in order:
        products = (coefficients * gramian[index]).sum(1)  # A matrix product might run in TF32.
        is_conflict = (products < 0) & has_direction & has_direction[index] & is_other[index]
        coefficients[:, index] -= (products / squared_norms[index]).where(is_conflict, 0)
    return coefficients.sum(0)
