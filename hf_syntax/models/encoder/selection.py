"""Compute a BERT encoder's last layer only for the tokens whose output is used."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel


class SelectingAttention(nn.Module):
    """BERT's attention block, with the same weight names, and the additional argument `select_states`."""

    def __init__(self, attention: Any) -> None:
        super().__init__()
        self.self, self.output, self.training = attention.self, attention.output, attention.training

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        select_states: Callable[[Tensor], Tensor] | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        attended_states, weights = self.self(hidden_states, attention_mask=attention_mask, **kwargs)
        if select_states is not None:
            attended_states, hidden_states = select_states(attended_states), select_states(hidden_states)
        return self.output(attended_states, hidden_states), weights


def enable_last_layer_selection(encoder: PreTrainedModel) -> None:
    """Let a call restrict the computation after the last self-attention to the tokens whose output it uses.

    The encoder then accepts `select_states`, a function that selects from `(row_count, width, hidden_size)`
    and keeps three dimensions. The remaining computation is position-wise, so the selected outputs are exact.

    Args:
        encoder: A base model whose `Architecture` has `has_bert_layers`. It is modified in place.
    """
    if not has_last_layer_selection(encoder):
        last_layer = encoder.encoder.layer[-1]
        last_layer.attention = SelectingAttention(last_layer.attention)


def has_last_layer_selection(encoder: PreTrainedModel) -> bool:
    """Return whether `enable_last_layer_selection` was applied to `encoder`."""
    return hasattr(encoder, "encoder") and isinstance(encoder.encoder.layer[-1].attention, SelectingAttention)
