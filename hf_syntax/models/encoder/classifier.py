"""Reduce the cost of fine-tuning a Hugging Face sequence classifier, without changing its updates."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from ...tokenization.packing import add_packing
from ...utils.cpu_kernels import enable_fast_dropout
from ..registry import get_architecture
from .attention import PACKED_ATTENTION
from .packing import build_encoder_inputs
from .selection import enable_last_layer_selection, has_last_layer_selection


class _PackingHooks:
    """Hooks that pack the input of a classifier's encoder, and restore the batch dimension for its head."""

    state_indices: Tensor  # (batch_size, sequence_length), set by `pack_batch` for the current batch

    def pack_batch(
        self, encoder: PreTrainedModel, args: tuple[Tensor, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[()], dict[str, Any]]:
        """Replace the padded arguments of `encoder` with packed ones."""
        input_ids, attention_mask = args[0] if args else kwargs["input_ids"], kwargs["attention_mask"]
        packing = add_packing({"input_ids": input_ids, "attention_mask": attention_mask})["packing"]
        inputs, self.state_indices = build_encoder_inputs(
            encoder, input_ids, kwargs.get("token_type_ids"), packing
        )
        if has_last_layer_selection(encoder):
            first_indices = self.state_indices.gather(1, attention_mask.int().argmax(1, keepdim=True))
            inputs["select_states"] = lambda hidden_states: hidden_states.flatten(0, 1)[first_indices]
        return (), inputs | {"return_dict": True}

    def unpack_output(self, encoder: PreTrainedModel, args: Any, output: BaseModelOutput) -> BaseModelOutput:
        """Convert the last hidden state to `(batch_size, sequence_length, hidden_size)`."""
        return BaseModelOutput(output.last_hidden_state.flatten(0, 1)[self.state_indices])


def enable_packing(classifier: PreTrainedModel) -> None:
    """Make `classifier` skip padding and use `FastDropout`, in place.

    Args:
        classifier: A sequence classifier whose `Architecture` has a `dependency_parser`. Each call must then
            pass an `attention_mask`, and sequences that fit the encoder's position embeddings.
    """
    encoder, hooks = classifier.base_model, _PackingHooks()
    encoder.set_attn_implementation(PACKED_ATTENTION)
    encoder.register_forward_pre_hook(hooks.pack_batch, with_kwargs=True)
    if get_architecture(encoder.config).has_bert_layers:
        enable_last_layer_selection(encoder)
    else:
        encoder.register_forward_hook(hooks.unpack_output)
    enable_fast_dropout(classifier)


def prune_embeddings(classifier: PreTrainedModel, token_ids: Tensor) -> Tensor:
    """Remove the input embeddings of all tokens except `token_ids`, in place.

    Without weight decay, AdamW would process the other rows at every step and leave them unchanged.

    Args:
        classifier: The model to modify.
        token_ids: `(token_count,)`: the ids that occur in the data.

    Returns:
        `(vocab_size,)`: the new id of each original id.
    """
    embeddings = classifier.get_input_embeddings()
    new_ids = torch.zeros(embeddings.num_embeddings, dtype=torch.long)
    # The ids up to `padding_idx` must not change, because some encoders identify padding by that id.
    retained_ids = torch.cat([torch.arange((embeddings.padding_idx or 0) + 1), token_ids]).unique()
    new_ids[retained_ids] = torch.arange(len(retained_ids))
    embeddings.weight = nn.Parameter(embeddings.weight.detach()[retained_ids])
    embeddings.num_embeddings = len(retained_ids)
    return new_ids
