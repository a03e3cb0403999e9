"""The baseline for SET: the method of the Transformer Grammars authors, in PyTorch on the same weights.

Each tree is padded to a multiple of the segment length. A segment attends densely to itself and to a memory
of equal length, and every position gets logits. The baseline calls the linear layers of `SETForCausalLM`,
so both sides use the same matrix kernels.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hf_syntax import SETConfig, SETForCausalLM
from hf_syntax.models.set.attention import DISTANCE_OFFSET, HeadTypes
from hf_syntax.models.set.packing import pack_batch
from hf_syntax.models.set.transitions import TransitionSystem


class DenseSegment(NamedTuple):
    """The tensors of one segment of a tree. In a batch, each has a leading batch dimension.

    Attributes:
        input_ids: `(segment_length,)`.
        labels: `(segment_length,)`: the next token, or 0 at a position without a prediction.
        attention_mask: `(segment_length, memory_length + segment_length)`.
        relative_positions: `(segment_length, memory_length + segment_length)`: rows of the sinusoid table.
        next_memory_indices: `(memory_length,)`: the keys that become the memory of the next segment.
    """

    input_ids: Tensor
    labels: Tensor
    attention_mask: Tensor
    relative_positions: Tensor
    next_memory_indices: Tensor


def build_dense_segments(config: SETConfig, token_ids: Sequence[int]) -> list[DenseSegment]:
    """Split a tree into segments with dense masks.

    Args:
        config: Its `max_stack_memory` must not exceed its `segment_length`, as in the authors' code.
        token_ids: The tree's actions, with each closing nonterminal once.

    Returns:
        The segments in order. The last one is padded.
    """
    length, system = config.segment_length, TransitionSystem.from_config(config)
    (packed_pass,) = pack_batch(system, torch.tensor([token_ids]), None, "cpu", single_pass=True).passes
    positions = packed_pass.positions
    keys = packed_pass.keys[: len(positions.times)]
    labels = functional.pad(positions.token_ids[1:], (0, 1)) * ~positions.is_compose
    dense_segments, key_times = [], keys.times[:0]
    for start in range(0, len(labels), length):
        segment, memory_padding = slice(start, end := start + length), length - len(key_times)
        queries = positions[segment]
        key_times, query_padding = torch.cat([key_times, queries.times]), length - len(queries.times)
        (relative_positions,) = HeadTypes.from_config(config).compute_relative_positions(
            queries[:, None], keys[key_times]
        )
        # The memory is padded on the left, and the segment on the right.
        relative_positions = functional.pad(
            relative_positions, (memory_padding, query_padding, 0, query_padding)
        )
        memory_indices = ((keys.stack_ends > end) | (keys.pop_times == end))[key_times].nonzero()[:, 0]
        key_times = key_times[memory_indices]
        dense_segments.append(
            DenseSegment(
                input_ids=functional.pad(queries.token_ids, (0, query_padding)),
                labels=functional.pad(labels[segment], (0, query_padding)),
                attention_mask=relative_positions > 0,
                relative_positions=(relative_positions - DISTANCE_OFFSET + 1).clamp(min=0),
                next_memory_indices=functional.pad(
                    memory_indices + memory_padding, (length - len(key_times), 0)
                ),
            )
        )
    return dense_segments


def collate_segments(segments: Iterable[DenseSegment], device: torch.device) -> DenseSegment:
    """Stack `segments` into one batch on `device`."""
    return DenseSegment(*(torch.stack(tensors).to(device) for tensors in zip(*segments, strict=True)))


def iter_segment_batches(
    trees: Sequence[Sequence[DenseSegment]], batch_size: int, device: torch.device
) -> Iterator[DenseSegment]:
    """Batch the segments so that each tree continues in the same row of the next batch.

    Args:
        trees: The segments of each tree. A tree goes to the row that is free first.
        batch_size: The number of rows.
        device: The device of the batches.

    Yields:
        Batches. In the last ones, rows without a tree contain zeros.
    """
    rows: list[list[DenseSegment]] = [[] for _ in range(batch_size)]
    for segments in trees:
        min(rows, key=len).extend(segments)
    for batch in zip_longest(*rows, fillvalue=DenseSegment(*map(torch.zeros_like, trees[0][0]))):
        yield collate_segments(batch, device)


def build_sinusoid_table(config: SETConfig) -> Tensor:
    """Return the embeddings of relative positions from -1 on: `(max_relative_position + 2, hidden_size)`."""
    positions, hidden_size = torch.arange(-1.0, config.max_relative_position + 1), config.hidden_size
    angles = torch.outer(positions, 10_000 ** -(torch.arange(0, hidden_size, 2) / hidden_size))
    return torch.cat([angles.sin(), angles.cos()], dim=1)


class SegmentedBaseline:
    """Runs the weights of a SET on batches of dense segments, and carries the memory between batches.

    Args:
        model: Provides the weights, the config and the training mode.
        batch_size: The number of rows in every batch.
        dropout: A function with the signature of `torch.nn.functional.dropout`.
    """

    def __init__(
        self,
        model: SETForCausalLM,
        batch_size: int,
        dropout: Callable[[Tensor, float], Tensor] = functional.dropout,
    ) -> None:
        config = model.config
        self.model: Any = model
        self._dropout = dropout
        memory_shape = (batch_size, config.segment_length, config.hidden_size)
        self.layer_memories = [torch.zeros(memory_shape, device=model.device) for _ in model.model.layers]
        self.sinusoids = build_sinusoid_table(config).to(model.device)

    def compute_summed_loss(self, batch: DenseSegment) -> Tensor:
        """Return the cross-entropy summed over all labels of `batch`, and update the memory."""
        logits = self.compute_logits(batch).flatten(0, 1).float()
        return functional.cross_entropy(logits, batch.labels.flatten(), ignore_index=0, reduction="sum")

    def compute_logits(self, batch: DenseSegment, *, update_memory: bool = True) -> Tensor:
        """Return the logits of `batch`, with shape `(batch_size, segment_length, vocab_size)`."""
        dropout = self._apply_dropout
        hidden_states = dropout(dropout(self.model.model.embed_tokens(batch.input_ids)))
        attention_bias = torch.where(batch.attention_mask, 0.0, -1e30)[:, None]
        for index, layer in enumerate(self.model.model.layers):
            context_states = torch.cat([self.layer_memories[index], hidden_states], dim=1)
            if update_memory:
                memory_indices = batch.next_memory_indices[..., None]
                self.layer_memories[index] = context_states.detach().take_along_dim(memory_indices, dim=1)
            attention_output = self._compute_attention(
                layer.attention,
                hidden_states,
                context_states,
                attention_bias,
                batch.relative_positions[:, None],
            )
            hidden_states = layer.attention_norm(hidden_states + dropout(attention_output))
            intermediate_states = dropout(functional.gelu(layer.up(hidden_states), approximate="tanh"))
            hidden_states = layer.feed_forward_norm(hidden_states + dropout(layer.down(intermediate_states)))
        return self.model.lm_head(dropout(hidden_states))

    def _compute_attention(
        self,
        attention: Any,
        hidden_states: Tensor,
        context_states: Tensor,
        attention_bias: Tensor,
        relative_positions: Tensor,
    ) -> Tensor:
        def split_heads(states: Tensor) -> Tensor:
            return states.unflatten(-1, (attention.num_heads, -1)).transpose(1, 2)

        queries = split_heads(attention.query(hidden_states))
        keys, values = map(split_heads, attention.key_value(context_states).chunk(2, dim=-1))
        # In training, each row has a separate dropout mask for the position embeddings.
        sinusoids = self.sinusoids.expand(len(hidden_states) if self.model.training else 1, -1, -1)
        position_keys = split_heads(attention.position(self._apply_dropout(sinusoids)))
        position_scores = (queries + attention.position_bias) @ position_keys.mT
        scores = (queries + attention.content_bias) @ keys.mT
        scores = scores + position_scores.gather(
            -1, relative_positions.expand(-1, attention.num_heads, -1, -1)
        )
        scale = queries.shape[-1] ** -0.5
        weights = self._apply_dropout(torch.add(attention_bias, scores, alpha=scale).softmax(dim=-1))
        return attention.output((weights @ values).transpose(1, 2).flatten(2))

    def _apply_dropout(self, states: Tensor) -> Tensor:
        return self._dropout(states, self.model.config.dropout) if self.model.training else states
