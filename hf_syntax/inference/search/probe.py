"""Measure the state of a SET after a token: its next-token entropy, attention entropy and hidden state."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...models.language_model import SETForCausalLM
from ...models.set.cache import Extension
from ..measures import MeasureSettings

STATE_MEASURES = ("entropy", "attention_entropy", "hidden_state")
_GROUP_BATCH_SIZE = 16  # This bounds the memory of the distributions over the vocabulary.


class StateProbe:
    """Retains the last step of a `PrefixDecoder`, and measures it.

    Args:
        model: The language model.
        settings: Those of its measures that are in `STATE_MEASURES` are computed.
    """

    def __init__(self, model: SETForCausalLM, settings: MeasureSettings) -> None:
        self.model, self.settings = model, settings
        self.names = [name for name in settings.names if name in STATE_MEASURES]
        self.needs_all_layers = "hidden_state" in self.names and settings.layer != -1
        self.extension: Any = None
        self.layer_states: Sequence[Tensor] = ()

    def attach(self, extension: Extension) -> None:
        """Prepare the step `extension`. The caller runs it, and then sets `layer_states`."""
        self.extension = extension
        if "attention_entropy" in self.names:
            extension.attention.weights = []

    def measure_groups(
        self, rows: Tensor, groups: Tensor, weights: Tensor, class_weights: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Average over hypotheses that have read the same words.

        Args:
            rows: `(hypothesis_count,)`: members of `Extension.output_rows`.
            groups: `(hypothesis_count,)`: the index of each hypothesis's group, from 0 and without gaps.
            weights: `(hypothesis_count,)`: the probability of each hypothesis within its group.
            class_weights: For a frozen backbone, `(hypothesis_count, class_count)`.

        Returns:
            `(group_count, size)` for each measure. `entropy` is that of the mean distribution. For a frozen
            backbone it is instead the mean of `class_weights`, for `BackboneReader`.
        """
        measures, weights = {}, weights.float()
        if "hidden_state" in self.names:
            measures["hidden_state"] = _sum_groups(
                self.settings.select_layer(self.layer_states)[rows], groups, weights
            )
        if "attention_entropy" in self.names:
            measures["attention_entropy"] = _sum_groups(
                self._compute_attention_entropies(rows)[:, None], groups, weights
            )
        if "entropy" in self.names and class_weights is not None:
            measures["entropy"] = _sum_groups(class_weights, groups, weights)
        elif "entropy" in self.names:
            entropies = []
            for start in range(0, int(groups.max()) + 1, _GROUP_BATCH_SIZE):
                indices = ((groups >= start) & (groups < start + _GROUP_BATCH_SIZE)).nonzero()[:, 0]
                probs = self.model.lm_head(self.layer_states[-1][rows[indices]]).float().softmax(1)
                entropies.append(
                    compute_entropy(_sum_groups(probs, groups[indices] - start, weights[indices]))
                )
            measures["entropy"] = torch.cat(entropies)[:, None]
        return measures

    def _compute_attention_entropies(self, rows: Tensor) -> Tensor:
        """Return the entropy of the last layer's attention, averaged over its heads."""
        attention = self.extension.attention
        # A bucket is (block_count, num_heads, block_size, key_count).
        entropies = torch.cat([compute_entropy(bucket).mean(1).flatten() for bucket in attention.weights[-1]])
        return entropies[attention.layout.output_indices[self.extension.layer_rows[-1].outputs[rows]]]


def _sum_groups(values: Tensor, groups: Tensor, weights: Tensor) -> Tensor:
    """Return `(group_count, size)`: the weighted sum of the rows of `values` in each group."""
    sums = weights.new_zeros(int(groups.max()) + 1, values.shape[1])
    return sums.index_add_(0, groups, values.float() * weights[:, None])


def compute_entropy(probs: Tensor) -> Tensor:
    """Return the entropy of each distribution in the last dimension, in bits."""
    probs = probs.float()
    return -torch.linalg.vecdot(probs, probs.clamp(min=torch.finfo(probs.dtype).tiny).log_()) / math.log(2)
