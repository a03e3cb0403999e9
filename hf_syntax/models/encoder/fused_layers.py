"""Run BERT's layers with few kernel launches, which limit the speed of a training step on a GPU.

Autocast casts each weight and bias with its own kernel, forward and backward. Here the parameters of all
layers are concatenated and cast together, and the query, key and value projections are one matrix product.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...utils.cpu_kernels import FastDropout, FastLinear, apply_fast_dropout
from .attention import restrict_attention_backends
from .selection import SelectingAttention

_KNOWN_MODULE_TYPES = (
    nn.ModuleList,
    nn.Linear,
    nn.Embedding,
    nn.LayerNorm,
    nn.Tanh,
    FastDropout,
    FastLinear,
    SelectingAttention,
)
_KNOWN_PYTHON_MODULES = (
    "transformers.models.",
    "transformers.activations",
    "transformers.utils.output_capturing",
)


def can_fuse_layers(encoder: Any) -> bool:
    """Whether `run_fused_layers`, which calls no submodule, has the same effect as calling `encoder`.

    Adapters, hooks, sharding and activation checkpointing all need the calls. A compiler fuses by itself.
    """
    layers = encoder.encoder.layer
    if torch.compiler.is_compiling() or any(layer.gradient_checkpointing for layer in layers):
        return False
    # A concatenation with trainable weights would also compute the gradients of frozen layers.
    if len({layer.output.dense.weight.requires_grad for layer in layers}) > 1:
        return False
    for module in encoder.modules():
        if type(module) not in _KNOWN_MODULE_TYPES and not _is_from_transformers(type(module)):
            return False
        has_other_hooks = module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
        if has_other_hooks or "forward" in vars(module):
            return False
        if module._forward_hooks and not all(map(_is_from_transformers, module._forward_hooks.values())):
            return False
    return True


def run_fused_layers(
    layers: Sequence[Any],
    embeddings: Tensor,
    attention_mask: Tensor,
    select_states: Callable[[Tensor], Tensor] | None = None,
) -> list[Tensor]:
    """Compute what calling each layer in turn does.

    Args:
        layers: Those of a model whose `Architecture` has `has_bert_layers`.
        embeddings: `(row_count, width, hidden_size)`.
        attention_mask: From `build_window_mask`. The linear layers run in its dtype.
        select_states: For the last layer, as in `enable_last_layer_selection`.

    Returns:
        The embeddings and the output of each layer, each `(state_count, hidden_size)`.
    """
    row_count, width, _ = embeddings.shape
    all_hidden_states = [hidden_states := embeddings.flatten(0, 1)]
    with restrict_attention_backends(embeddings):
        for layer, linears in zip(layers, _fuse_parameters(layers, attention_mask.dtype), strict=True):
            projection, attention_output, intermediate, output = linears
            attention = layer.attention.self
            states = functional.linear(hidden_states, *projection)
            states = states.view(row_count, width, 3, attention.num_attention_heads, -1)
            query, key, value = (part.transpose(1, 2) for part in states.unbind(2))
            states = functional.scaled_dot_product_attention(
                query, key, value, attention_mask, attention.dropout.p if attention.training else 0.0
            )
            states = states.transpose(1, 2).reshape(hidden_states.shape)
            if select_states is not None and len(all_hidden_states) == len(layers):
                states, hidden_states = (
                    select_states(item[None]).flatten(0, 1) for item in (states, hidden_states)
                )
            hidden_states = _add_and_normalize(
                layer.attention.output, functional.linear(states, *attention_output), hidden_states
            )
            states = layer.intermediate.intermediate_act_fn(functional.linear(hidden_states, *intermediate))
            hidden_states = _add_and_normalize(
                layer.output, functional.linear(states, *output), hidden_states
            )
            all_hidden_states.append(hidden_states)
    return all_hidden_states


def _is_from_transformers(definition: object) -> bool:
    return getattr(definition, "__module__", "").startswith(_KNOWN_PYTHON_MODULES)


def _fuse_parameters(layers: Sequence[Any], dtype: torch.dtype) -> list[list[tuple[Tensor, Tensor]]]:
    """Return, for each layer, the weight and bias of its four matrix products, in `dtype`."""
    products = (
        [
            (layer.attention.self.query, layer.attention.self.key, layer.attention.self.value)
            for layer in layers
        ],
        [(layer.attention.output.dense,) for layer in layers],
        [(layer.intermediate.dense,) for layer in layers],
        [(layer.output.dense,) for layer in layers],
    )

    def concatenate(groups: Sequence[Sequence[nn.Linear]], name: str) -> Sequence[Tensor]:
        parameters = [getattr(linear, name) for linears in groups for linear in linears]
        if len(parameters) == len(groups) and parameters[0].dtype == dtype:
            return parameters
        return torch.cat(parameters).to(dtype).chunk(len(groups))

    columns = [
        zip(concatenate(groups, "weight"), concatenate(groups, "bias"), strict=True) for groups in products
    ]
    return list(map(list, zip(*columns, strict=True)))


def _add_and_normalize(block: Any, states: Tensor, residual: Tensor) -> Tensor:
    dropout, norm = block.dropout, block.LayerNorm
    states = apply_fast_dropout(states, dropout.p if dropout.training else 0.0) + residual
    return functional.layer_norm(states, norm.normalized_shape, norm.weight, norm.bias, norm.eps)
