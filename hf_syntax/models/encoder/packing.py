"""Run a pretrained encoder on a packed batch, as `tokenization.packing` describes it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils.output_capturing import maybe_install_capturing_hooks

from ...tokenization.packing import Packing
from .attention import PACKED_ATTENTION, AttentionGrid, build_window_mask
from .fused_layers import can_fuse_layers, run_fused_layers
from .selection import has_last_layer_selection

# An accelerator runs all layers on the grid: its few unused cells cost less than the kernel launches that
# would gather the grid in each layer.
_GATHERING_DEVICE_TYPES = ("cpu",)


def run_encoder(
    encoder: PreTrainedModel, input_ids: Tensor, token_type_ids: Tensor | None, packing: Packing
) -> tuple[list[Tensor], Tensor]:
    """Encode a batch of sequences of any length.

    Args:
        encoder: A base model. Unless it uses `PACKED_ATTENTION`, the windows run as a padded batch.
        input_ids: `(batch_size, sequence_length)`.
        token_type_ids: `(batch_size, sequence_length)`, or None.
        packing: The indices of the batch.

    Returns:
        The output of the embeddings and of each layer, each `(state_count, hidden_size)`, and
        `state_indices`. `hidden_states[state_indices]` is `(batch_size, sequence_length, hidden_size)`.
    """
    inputs, state_indices = build_encoder_inputs(encoder, input_ids, token_type_ids, packing)
    if (all_hidden_states := _try_fused_layers(encoder, inputs)) is not None:
        return all_hidden_states, state_indices
    _install_capturing_hooks(encoder)
    output = encoder(**inputs, output_hidden_states=True, return_dict=True)
    return [hidden_states.flatten(0, 1) for hidden_states in output.hidden_states], state_indices


def encode_selected_tokens(
    encoder: PreTrainedModel,
    input_ids: Tensor,
    token_type_ids: Tensor | None,
    packing: Packing,
    token_indices: Tensor,
) -> Tensor:
    """Return the last layer's output, `(token_count, hidden_size)`, at flat indices in `input_ids`.

    The other arguments are those of `run_encoder`.
    """
    inputs, state_indices = build_encoder_inputs(encoder, input_ids, token_type_ids, packing)
    selected_indices = state_indices.flatten()[token_indices]

    def select_states(hidden_states: Tensor) -> Tensor:
        return hidden_states.flatten(0, 1).index_select(0, selected_indices)[:, None]

    if (all_hidden_states := _try_fused_layers(encoder, inputs, select_states)) is not None:
        return all_hidden_states[-1]
    if has_last_layer_selection(encoder):
        return encoder(**inputs, select_states=select_states, return_dict=True).last_hidden_state.squeeze(1)
    return select_states(encoder(**inputs, return_dict=True).last_hidden_state).squeeze(1)


def build_encoder_inputs(
    encoder: PreTrainedModel, input_ids: Tensor, token_type_ids: Tensor | None, packing: Packing
) -> tuple[dict[str, Any], Tensor]:
    """Return the keyword arguments for `encoder`, and `state_indices`, both as in `run_encoder`."""
    inputs: dict[str, Any] = {}
    # `token_indices`, `(row_count, width)`, is the packed token at each position of the encoder's input.
    if get_attention_implementation(encoder) != PACKED_ATTENTION:
        token_indices, state_indices, inputs["attention_mask"] = _pad_windows(packing)
    else:
        inputs["attention_mask"] = build_window_mask(packing.cell_windows, encoder.dtype)
        if input_ids.device.type in _GATHERING_DEVICE_TYPES:
            inputs["grid"] = AttentionGrid.from_packing(packing, encoder.config.num_attention_heads)
            token_indices = torch.arange(len(packing.source_indices), device=input_ids.device)[None]
            state_indices = packing.unpack_indices
        else:
            token_indices, state_indices = packing.cell_tokens, packing.cell_indices[packing.unpack_indices]
    source_indices = packing.source_indices[token_indices]
    inputs["input_ids"] = input_ids.flatten()[source_indices]
    inputs["position_ids"] = packing.window_positions[token_indices] + get_position_range(encoder).start
    if token_type_ids is not None:
        inputs["token_type_ids"] = token_type_ids.flatten()[source_indices]
    return inputs, state_indices


@torch.compiler.assume_constant_result
def _install_capturing_hooks(encoder: PreTrainedModel) -> None:
    """transformers installs these under a lock, which `torch.compile` can run but cannot trace."""
    maybe_install_capturing_hooks(encoder)


def _try_fused_layers(
    encoder: PreTrainedModel, inputs: dict[str, Any], select_states: Callable[[Tensor], Tensor] | None = None
) -> list[Tensor] | None:
    """Return the result of `run_fused_layers` if the encoder runs on the grid and can use it."""
    runs_on_grid = get_attention_implementation(encoder) == PACKED_ATTENTION and "grid" not in inputs
    if not (runs_on_grid and has_last_layer_selection(encoder) and can_fuse_layers(encoder)):
        return None
    embeddings = encoder.embeddings(**{name: ids for name, ids in inputs.items() if name != "attention_mask"})
    return run_fused_layers(encoder.encoder.layer, embeddings, inputs["attention_mask"], select_states)


def _pad_windows(packing: Packing) -> tuple[Tensor, Tensor, Tensor]:
    """Return `token_indices`, `state_indices` and the attention mask for one window in each row."""
    window_indices, width = (
        packing.cell_windows.flatten()[packing.cell_indices],
        packing.cell_windows.shape[1],
    )
    window_mask = torch.arange(width, device=window_indices.device) < window_indices.bincount()[:, None]
    token_indices = window_mask.flatten().cumsum(0).view_as(window_mask) - 1
    state_indices = (window_indices * width + packing.window_positions)[packing.unpack_indices]
    return token_indices, state_indices, window_mask


def get_position_range(encoder: PreTrainedModel) -> range:
    """Return the valid position ids of `encoder`. RoBERTa's start after its padding id."""
    padding_id = getattr(encoder.embeddings, "padding_idx", None)
    return range(0 if padding_id is None else padding_id + 1, encoder.config.max_position_embeddings)


def get_attention_implementation(model: PreTrainedModel) -> str:
    """Return the name that `set_attn_implementation` sets. transformers has no public getter for it."""
    return model.config._attn_implementation
