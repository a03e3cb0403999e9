"""Transformer-XL layers, and those of a pretrained backbone. Only their `Attention` depends on the trees."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoConfig, AutoModel
from transformers.modeling_layers import GradientCheckpointingLayer

from .attention import DISTANCE_OFFSET, STACK_ATTENTION, Attention, PositionKeys
from .cache import LayerRows
from .configuration_set import SETConfig

# Multiplies the embeddings of the added tokens, so that they learn fast at the backbone's learning rate.
EMBEDDING_GAIN = 180.0


def compute_sinusoids(count: int, embeddings: Tensor) -> Tensor:
    """Return the `(count, hidden_size)` vectors of the relative position indices, like `embeddings`."""
    size, dtype = embeddings.shape[-1], torch.promote_types(embeddings.dtype, torch.float32)
    distances = torch.arange(count, dtype=dtype, device=embeddings.device) - DISTANCE_OFFSET
    frequencies = 10_000 ** (torch.arange(0, size, 2, dtype=dtype, device=embeddings.device) / -size)
    angles = distances[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=-1).to(embeddings.dtype)


class RelativeAttention(nn.Module):
    """score = ((query + content_bias) . key + (query + position_bias) . position) / sqrt(head_size)"""

    def __init__(self, config: SETConfig, layer_idx: int) -> None:
        super().__init__()
        size = config.hidden_size
        self.layer_idx, self.num_heads = layer_idx, config.num_attention_heads
        self.head_size = size // self.num_heads
        self.scaling = self.head_size**-0.5
        self.query = nn.Linear(size, size, bias=False)
        self.key_value = nn.Linear(size, 2 * size, bias=False)
        self.position = nn.Linear(size, size, bias=False)
        self.output = nn.Linear(size, size)
        self.content_bias = nn.Parameter(torch.empty(self.num_heads, 1, self.head_size))
        self.position_bias = nn.Parameter(torch.empty(self.num_heads, 1, self.head_size))
        self.dropout = nn.Dropout(config.dropout)

    def forward(
        self,
        hidden_states: Tensor,
        memory: Tensor | None,
        attention: Attention,
        position_keys: PositionKeys,
        rows: LayerRows,
    ) -> Tensor:
        """Return `(output_count, hidden_size)`. The arguments are those of `SETLayer`."""
        context = hidden_states if memory is None else torch.cat([hidden_states, memory])
        key_values = self.key_value(context).view(-1, 2 * self.num_heads, self.head_size)
        queries, content_bias = self.query(hidden_states), self.content_bias.flatten()
        if content_bias.dtype != queries.dtype:  # Under autocast, the sum would be promoted to float32.
            content_bias = content_bias.to(queries.dtype)
        queries = (queries + content_bias).view(-1, self.num_heads, self.head_size)
        if rows.inputs is not None:
            queries, key_values = (
                queries.index_select(0, rows.inputs),
                key_values.index_select(0, rows.inputs),
            )
        dropout = self.dropout if self.training and self.dropout.p else None
        output = attention(self.layer_idx, queries, key_values, self.scaling, dropout, position_keys).flatten(
            1
        )
        return self.output(output if rows.outputs is None else output.index_select(0, rows.outputs))

    def project_positions(self, sinusoids: Tensor) -> PositionKeys:
        """Project the result of `compute_sinusoids`, for queries to which `content_bias` has been added."""
        weight = self.position(self.dropout(sinusoids)).T.unflatten(0, (self.num_heads, -1)) * self.scaling
        bias = (self.position_bias - self.content_bias) @ weight
        # With this bias at index 0, looking up the position scores also applies the mask.
        return PositionKeys(weight, functional.pad(bias[..., 1:], (1, 0), value=-torch.inf))


class SETLayer(GradientCheckpointingLayer):
    """A post-norm Transformer-XL layer."""

    def __init__(self, config: SETConfig, layer_idx: int) -> None:
        super().__init__()
        self.attention = RelativeAttention(config, layer_idx)
        self.attention_norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.up = nn.Linear(config.hidden_size, config.intermediate_size)
        self.down = nn.Linear(config.intermediate_size, config.hidden_size)
        self.feed_forward_norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.dropout = nn.Dropout(config.dropout)

    def forward(
        self,
        hidden_states: Tensor,
        memory: Tensor | None,
        attention: Attention,
        sinusoids: Tensor,
        rows: LayerRows,
        position_cache: dict[int, PositionKeys] | None,
    ) -> Tensor:
        """Run the layer.

        Args:
            hidden_states: `(row_count, hidden_size)`.
            memory: `(memory_length, hidden_size)`: this layer's inputs in earlier segments.
            attention: The attention of the pass.
            sinusoids: From `compute_sinusoids`.
            rows: The positions of the input rows and of the output rows.
            position_cache: The projections of the same `sinusoids` by layer, for decoding.

        Returns:
            `(output_count, hidden_size)`.
        """
        position_cache, index = {} if position_cache is None else position_cache, self.attention.layer_idx
        if index not in position_cache or position_cache[index].weight.shape[-1] < sinusoids.shape[0]:
            position_cache[index] = self.attention.project_positions(sinusoids)
        output = self.attention(hidden_states, memory, attention, position_cache[index], rows)
        if rows.outputs is not None:
            hidden_states = hidden_states.index_select(
                0, rows.outputs if rows.inputs is None else rows.inputs[rows.outputs]
            )
        dropout = self.dropout if self.training else _return_unchanged
        hidden_states = self.attention_norm(hidden_states + dropout(output))
        intermediate_states = dropout(functional.gelu(self.up(hidden_states), approximate="tanh"))
        return self.feed_forward_norm(hidden_states + dropout(self.down(intermediate_states)))


class Backbone(nn.Module):
    """The layers of a pretrained causal language model.

    The added tokens have separate embeddings, so LoRA can train those without the pretrained ones.

    Attributes:
        piece_kinds: `(backbone_vocab_size,)`: the result of `generation.classify_tokens`.
    """

    piece_kinds: Tensor

    def __init__(self, config: SETConfig) -> None:
        super().__init__()
        settings = dict(config.backbone or {})
        settings |= {
            name: float(config.dropout) for name in settings if name.endswith(("_pdrop", "_dropout"))
        }
        self.transformer = AutoModel.from_config(
            AutoConfig.for_model(**settings), attn_implementation=STACK_ATTENTION
        )
        self.vocab_size, self.carries_last_piece = config.backbone_vocab_size, config.carries_last_piece
        self.action_embeddings = nn.Embedding(config.vocab_size - self.vocab_size, config.hidden_size)
        self.register_buffer("piece_kinds", torch.zeros(self.vocab_size, dtype=torch.int8))

    def forward(
        self, embeddings: Tensor, position_ids: Tensor, attention: Attention, output_hidden_states: bool
    ) -> list[Tensor]:
        """Return `(position_count, hidden_size)` states: the last layer's, or the input and every layer's."""
        output = self.transformer(
            inputs_embeds=embeddings[None],
            position_ids=position_ids[None],
            use_cache=False,
            output_hidden_states=output_hidden_states,
            attention=attention,
        )
        return [states[0] for states in output.hidden_states or [output.last_hidden_state]]

    def embed_tokens(self, token_ids: Tensor, last_subword_ids: Tensor) -> Tensor:
        """Return `(position_count, hidden_size)`.

        With `carries_last_piece`, an untrained nonterminal predicts what the backbone does after the last
        subword.
        """
        action_ids = token_ids - self.vocab_size
        subwords = self.transformer.get_input_embeddings()(last_subword_ids)
        actions = EMBEDDING_GAIN * self.action_embeddings(action_ids.clamp(min=0))
        return torch.where(
            action_ids[:, None] >= 0, actions + subwords if self.carries_last_piece else actions, subwords
        )


def _return_unchanged(states: Tensor) -> Tensor:
    return states
