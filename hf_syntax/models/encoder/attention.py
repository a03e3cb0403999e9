"""An attention implementation for transformers' encoders that keeps the windows of a packed batch apart."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface

from ...tokenization.packing import Packing
from ...utils.cpu_kernels import apply_fast_dropout

PACKED_ATTENTION = "hf_syntax_packed"

_MASK_ALIGNMENT = 16  # CUDA's kernel copies a mask in every layer unless its strides are multiples of this.
# cuDNN's kernel is excluded, because it builds a plan for each shape, and nearly every batch has a new one.
_CUDA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class AttentionGrid(NamedTuple):
    """Maps between the packed sequence and the grid. Each index selects the vector of one token and head.

    Attributes:
        gather_indices: `(row_count * num_heads * width,)`: indices in `(packed_length, num_heads)`.
        scatter_indices: `(packed_length * num_heads,)`: indices in `(row_count, num_heads, width)`.
    """

    gather_indices: Tensor
    scatter_indices: Tensor

    @staticmethod
    def from_packing(packing: Packing, num_heads: int) -> AttentionGrid:
        """Expand the token indices of `packing` to all heads."""
        width = packing.cell_tokens.shape[1]
        heads = torch.arange(num_heads, device=packing.cell_tokens.device)
        rows, columns = packing.cell_indices[:, None] // width, packing.cell_indices[:, None] % width
        return AttentionGrid(
            (packing.cell_tokens[:, None] * num_heads + heads[:, None]).flatten(),
            ((rows * num_heads + heads) * width + columns).flatten(),
        )


def build_window_mask(cell_windows: Tensor, model_dtype: torch.dtype) -> Tensor:
    """Build the additive mask, `(row_count, 1, width, width)`, once for all layers.

    Unused cells attend only to one another. transformers passes a 4D mask on unchanged.
    """
    (row_count, width), device_type = cell_windows.shape, cell_windows.device.type
    dtype = model_dtype
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
    mask = cell_windows.new_zeros(row_count, 1, width, width + -width % _MASK_ALIGNMENT, dtype=dtype)
    is_blocked = cell_windows[:, None, :, None] != cell_windows[:, None, None, :]
    return mask[..., :width].masked_fill_(is_blocked, -torch.inf)


def restrict_attention_backends(states: Tensor) -> AbstractContextManager[object]:
    """Return a context that selects the attention kernels for the device of `states`."""
    return sdpa_kernel(_CUDA_BACKENDS) if states.is_cuda else nullcontext()


def _compute_packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    grid: AttentionGrid | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Attend within windows. The states are `(row_count, num_heads, width, head_dim)`, or one packed row."""
    sliding_window = kwargs.get("sliding_window")  # of ModernBERT's local attention layers
    # The mask is not additive only if the base model was called directly, with a padded batch.
    if sliding_window and attention_mask is not None and attention_mask.is_floating_point():
        columns = torch.arange(attention_mask.shape[-1], device=query.device)
        is_distant = (columns[:, None] - columns).abs() >= sliding_window
        attention_mask = attention_mask.masked_fill(is_distant, -torch.inf)
    if grid is None or attention_mask is None:
        with restrict_attention_backends(query):
            return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **kwargs)

    _, num_heads, packed_length, head_dim = query.shape
    grid_shape = (len(attention_mask), num_heads, -1, head_dim)
    # Half-precision attention on a CPU is several times slower than upcasting.
    grid_states = [
        states.transpose(1, 2)
        .reshape(-1, head_dim)
        .index_select(0, grid.gather_indices)
        .view(grid_shape)
        .float()
        for states in (query, key, value)
    ]
    with torch.autocast("cpu", enabled=False):
        grid_output = _attend_on_cpu(
            grid_states,
            attention_mask.float(),
            kwargs.get("scaling") or head_dim**-0.5,
            kwargs.get("dropout", 0.0),
        )
    output = grid_output.reshape(-1, head_dim).index_select(0, grid.scatter_indices)
    return output.view(1, packed_length, num_heads, head_dim).to(value.dtype), None


def _attend_on_cpu(states: list[Tensor], mask: Tensor, scale: float, dropout_rate: float) -> Tensor:
    query, key, value = states
    if not dropout_rate:
        return functional.scaled_dot_product_attention(query, key, value, mask, scale=scale)
    # PyTorch's fused CPU kernel has no dropout, and its fallback draws a random number for each weight.
    weights = torch.add(mask, query @ key.mT, alpha=scale).softmax(-1)
    return apply_fast_dropout(weights.flatten(2), dropout_rate).view_as(weights) @ value


AttentionInterface.register(PACKED_ATTENTION, _compute_packed_attention)
AttentionMaskInterface.register(PACKED_ATTENTION, AttentionMaskInterface()["sdpa"])
