"""Extract the attention maps of an encoder."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...errors import InputError
from ..encoder.selection import enable_last_layer_selection
from ..registry import get_architecture


def compute_attention_maps(encoder: PreTrainedModel, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
    """Compute the attention probabilities of all layers and heads.

    Args:
        encoder: A base model with eager attention, in evaluation mode.
        input_ids: `(batch_size, sequence_length)`.
        attention_mask: `(batch_size, sequence_length)`, with 0 for padding.

    Returns:
        `(batch_size, sequence_length, sequence_length, num_hidden_layers * num_attention_heads)`.

    Raises:
        InputError: The encoder does not return one dense map for each head.
    """
    config = encoder.config
    with _skip_last_feed_forward(encoder) as kwargs:
        attentions = encoder(
            input_ids, attention_mask=attention_mask, output_attentions=True, **kwargs
        ).attentions
    batch_size, sequence_length = input_ids.shape
    expected_shape = (batch_size, config.num_attention_heads, sequence_length, sequence_length)
    if {attention.shape for attention in attentions} != {expected_shape}:
        raise InputError(
            f"a {config.model_type} model does not return dense attention maps, which the key-phrase tagger"
            " requires"
        )
    return torch.cat([attention.permute(0, 2, 3, 1) for attention in attentions], -1).contiguous()


@contextmanager
def _skip_last_feed_forward(encoder: PreTrainedModel) -> Iterator[dict[str, Any]]:
    """Yield arguments that skip the work after the last attention. The hidden states become invalid."""
    architecture = get_architecture(encoder.config)
    if architecture.has_bert_layers:
        enable_last_layer_selection(encoder)
        yield {"select_states": lambda hidden_states: hidden_states[:0]}
    elif architecture.feed_forward_path:
        name = architecture.feed_forward_path.format(encoder.config.num_hidden_layers - 1)
        # The output for one token broadcasts in the residual connection.
        with encoder.get_submodule(name).register_forward_pre_hook(lambda _, inputs: inputs[0][:1, :1]):
            yield {}
    else:
        yield {}
