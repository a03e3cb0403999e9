"""Attention over packed positions: dense masks on blocks of queries, or FlexAttention.

A stack is short, so a block of neighboring queries attends to few keys in total, however long their tree is.
Both implementations are called in the same way, by Transformer-XL layers and by a backbone's layers.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from transformers import AttentionInterface

from .configuration_set import SETConfig
from .transitions import Keys, Positions

STACK_ATTENTION = "stack"
_MIN_DISTANCE = -1  # A composing position sees its children one level down, and no position sees deeper.
DISTANCE_OFFSET = 1 - _MIN_DISTANCE  # Converts a distance to a relative position index. Index 0 is masked.
_BUCKET_QUANTILES = (0.5, 0.8, 0.95)  # Few blocks have many keys.
# A smaller bucket costs more in calls than it saves in padding.
MIN_BUCKET_QUERIES = {"cpu": 128}
_MIN_ACCELERATOR_BUCKET_QUERIES = 8192
_ALIGNMENT = 8  # Fused kernels copy a bias whose rows are not aligned.
_FLEX_BLOCK_SIZE = 128


class HeadTypes(NamedTuple):
    """The heads of a layer: first those that attend to the stack, then the unrestricted ones."""

    stack_count: int
    linear_count: int
    max_relative_position: int
    is_left_corner: bool = False

    @classmethod
    def from_config(cls, config: SETConfig) -> "HeadTypes":
        """Copy the values that attention depends on."""
        linear_count = config.num_linear_heads
        stack_count = config.num_attention_heads - linear_count
        return cls(stack_count, linear_count, config.max_relative_position, config.is_left_corner)

    def compute_relative_positions(self, queries: Positions, keys: Keys) -> list[Tensor]:
        """Compute the attention mask and the relative positions of broadcastable `queries` and `keys`.

        Returns:
            A tensor for each type of head that there is. A value is the distance plus `DISTANCE_OFFSET`, or 0
            where the key is masked.
        """
        tensors = []
        if self.stack_count:
            is_on_stack = torch.where(
                queries.is_compose, keys.pop_times == queries.times, keys.stack_ends > queries.times
            )
            is_visible = (keys.times < queries.times) & is_on_stack | (keys.times == queries.times)
            distances = (queries.depths - keys.depths).clamp(_MIN_DISTANCE, self.max_relative_position)
            if self.is_left_corner:  # The keys of a query's own item may have the depth that they get later.
                distances = distances * (keys.times < queries.item_starts)
            tensors.append((distances + DISTANCE_OFFSET) * is_visible)
        if self.linear_count:
            is_visible = (keys.times <= queries.times) & (keys.history_ends > queries.times)
            tensors.append((queries.times - keys.times + DISTANCE_OFFSET) * is_visible)
        return tensors

    def count_relative_positions(self, max_depth: int, key_count: int) -> int:
        """Return a bound on the relative position indices of queries with at most `key_count` keys."""
        max_distance = min(max_depth, self.max_relative_position) if self.stack_count else 0
        if self.linear_count:
            max_distance = max(max_distance, key_count - 1)
        return _round_up(max_distance + DISTANCE_OFFSET + 1)

    def repeat_for_heads(self, tensor: Tensor) -> Tensor:
        """Convert dimension 1 of a 4D tensor from types of head to heads."""
        stack = tensor[:, :1].expand(-1, self.stack_count or self.linear_count, -1, -1)
        if tensor.shape[1] == 1:
            return stack
        return torch.cat([stack, tensor[:, 1:].expand(-1, self.linear_count, -1, -1)], dim=1)


class PositionKeys(NamedTuple):
    """A query adds `query @ weight + bias` at the relative position of a key to that key's score."""

    weight: Tensor  # (num_heads, head_size, relative_position_count)
    bias: Tensor  # (num_heads, 1, relative_position_count)


class Attention(Protocol):
    """The attention of all layers in one forward pass."""

    relative_position_count: int

    def __call__(
        self,
        layer_index: int,
        queries: Tensor,
        key_values: Tensor,
        scaling: float,
        dropout: nn.Dropout | None,
        position_keys: PositionKeys | None = None,
    ) -> Tensor:
        """Return the weighted values, in the shape of `queries`.

        Args:
            layer_index: The index of the calling layer.
            queries: `(query_count, num_heads, head_size)`.
            key_values: `(key_count, 2 * num_key_value_heads, head_size)`: the keys, then the values.
            scaling: The factor of the dot products of queries and keys.
            dropout: Applied to the attention weights.
            position_keys: For relative positions, already multiplied by `scaling`.
        """


@dataclass
class BlockLayout:
    """Blocks of consecutive queries with the keys that they attend to, in buckets of similar key counts."""

    query_indices: list[Tensor]  # For each bucket, (block_count, block_size).
    key_indices: list[
        Tensor
    ]  # For each bucket, (block_count, key_count), ascending. Padding repeats the last.
    output_indices: Tensor  # (query_count,): the index of each query in the concatenated `query_indices`.

    @classmethod
    def from_pairs(
        cls, blocks: Tensor, keys: Tensor, query_count: int, block_size: int, device_type: str
    ) -> tuple[Self, Tensor]:
        """Build the layout in which each of `blocks` attends to the corresponding one of `keys`.

        Returns:
            The layout for a `device_type`, and the column of `key_indices` for each pair. Pairs may repeat.
        """
        device, block_count = blocks.device, -(-query_count // block_size)
        pairs, pair_indices = (blocks << 32 | keys).unique(return_inverse=True)
        offsets = torch.searchsorted(pairs, torch.arange(block_count + 1, device=device) << 32)
        distinct_keys, key_counts = pairs & 0xFFFFFFFF, offsets.diff()
        sorted_counts, order = key_counts.sort(stable=True)
        min_size = MIN_BUCKET_QUERIES.get(device_type, _MIN_ACCELERATOR_BUCKET_QUERIES) / block_size
        sizes = [int(block_count * (1 - quantile)) for quantile in _BUCKET_QUANTILES]
        bounds = sorted({0, block_count, *(block_count - size for size in sizes if size >= min_size)})
        widths = sorted_counts.tolist()

        query_indices, key_indices = [], []
        for start, end in pairwise(bounds):
            members = order[start:end, None]
            queries = members * block_size + torch.arange(block_size, device=device)
            query_indices.append(queries.clamp(max=query_count - 1))
            columns = torch.arange(_round_up(widths[end - 1]), device=device)
            key_indices.append(distinct_keys[offsets[members] + columns.minimum(key_counts[members] - 1)])
        outputs = order.argsort()[:, None] * block_size + torch.arange(block_size, device=device)
        return cls(query_indices, key_indices, outputs.flatten()[:query_count]), pair_indices - offsets[
            blocks
        ]


class BlockAttention:
    """Attention with a dense mask for each block of a `BlockLayout`.

    Args:
        head_types: The model's heads.
        layout: The blocks.
        relative_positions: For each bucket, `(block_count, head_type_count, block_size, key_count)`, from
            `HeadTypes.compute_relative_positions`.
        max_depth: The maximum depth of a query.
        update_cache: Stores a layer's new keys and values, and returns those that `layout` indexes.

    Attributes:
        weights: If this is set to a list, each call appends the attention weights of each bucket.
    """

    def __init__(
        self,
        head_types: HeadTypes,
        layout: BlockLayout,
        relative_positions: Sequence[Tensor],
        max_depth: int,
        update_cache: Callable[[int, Tensor], Tensor] | None = None,
    ) -> None:
        self.layout, self.update_cache = layout, update_cache
        self.weights: list[list[Tensor]] | None = None
        self.query_indices = torch.cat([indices.flatten() for indices in layout.query_indices])
        self.key_indices = torch.cat([indices.flatten() for indices in layout.key_indices])
        # Decoding a few rows has no padding or reordering, and its time is that of the calls.
        self.is_one_block = layout.query_indices[0].shape == (1, layout.output_indices.shape[0])
        self.relative_positions = [head_types.repeat_for_heads(tensor) for tensor in relative_positions]
        self.position_counts = [
            head_types.count_relative_positions(max_depth, indices.shape[1]) for indices in layout.key_indices
        ]
        self.relative_position_count = self.position_counts[-1]
        self._masks: list[Tensor] = []

    def __call__(
        self,
        layer_index: int,
        queries: Tensor,
        key_values: Tensor,
        scaling: float,
        dropout: nn.Dropout | None,
        position_keys: PositionKeys | None = None,
    ) -> Tensor:
        """See `Attention`."""
        if self.update_cache is not None:
            key_values = self.update_cache(layer_index, key_values)
        query_blocks = _split_buckets(
            queries if self.is_one_block else queries.index_select(0, self.query_indices),
            self.layout.query_indices,
        )
        buckets = zip(
            query_blocks,
            _split_buckets(key_values.index_select(0, self.key_indices), self.layout.key_indices),
            self._iter_biases(query_blocks, position_keys),
            strict=True,
        )
        outputs, weights = [], []
        with _select_kernels(queries):
            for block_queries, block_key_values, bias in buckets:
                keys, values = block_key_values.chunk(2, dim=1)
                if (group_size := queries.shape[1] // keys.shape[1]) > 1:
                    keys, values = (
                        keys.repeat_interleave(group_size, 1),
                        values.repeat_interleave(group_size, 1),
                    )
                # The fused CPU kernel has no dropout and no gradient for a bias, and its fallback is slow.
                if self.weights is not None or (queries.is_cpu and (dropout or bias.requires_grad)):
                    weights.append(torch.add(bias, block_queries @ keys.mT, alpha=scaling).softmax(-1))
                    output = (dropout(weights[-1]) if dropout else weights[-1]).type_as(values) @ values
                else:
                    output = functional.scaled_dot_product_attention(
                        block_queries, keys, values, bias, dropout.p if dropout else 0.0, scale=scaling
                    )
                outputs.append(output.transpose(1, 2).flatten(0, 1))
        if self.weights is not None:
            self.weights.append(weights)
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        output = output if self.is_one_block else output.index_select(0, self.layout.output_indices)
        return output if output.dtype == queries.dtype else output.type_as(queries)

    def _iter_biases(
        self, query_blocks: Sequence[Tensor], position_keys: PositionKeys | None
    ) -> Iterator[Tensor]:
        """Yield each bucket's mask and position scores, `(block_count, num_heads, block_size, key_count)`."""
        dtype = query_blocks[0].dtype
        if position_keys is None:  # A backbone's layers share their masks.
            self._masks = self._masks or [
                positions.new_zeros(positions.shape, dtype=dtype).masked_fill_(positions == 0, -torch.inf)
                for positions in self.relative_positions
            ]
            yield from self._masks
            return
        if position_keys.bias.dtype != dtype:
            position_keys = PositionKeys(position_keys.weight.to(dtype), position_keys.bias.to(dtype))
        for queries, positions, count in zip(
            query_blocks, self.relative_positions, self.position_counts, strict=True
        ):
            yield _compute_bias(queries, positions, position_keys, count)


class FlexAttention:
    """Attention in one fused kernel that evaluates the mask itself. It does not support dropout.

    Args:
        head_types: The model's heads.
        layout: Determines the tiles that the kernel skips.
        compute_relative_positions: Maps a query index and a key index to the relative position for each type
            of head.
        max_depth: The maximum depth of a query.
        key_count: The number of keys.
    """

    def __init__(
        self,
        head_types: HeadTypes,
        layout: BlockLayout,
        compute_relative_positions: Callable[[Tensor, Tensor], Sequence[Tensor]],
        max_depth: int,
        key_count: int,
    ) -> None:
        stack_head_count = head_types.stack_count

        def get_relative_position(head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            by_type = compute_relative_positions(query, key)
            return by_type[0].where(head < stack_head_count, by_type[1]) if len(by_type) > 1 else by_type[0]

        self.get_relative_position = get_relative_position
        self.relative_position_count = head_types.count_relative_positions(
            max_depth, layout.key_indices[-1].shape[1]
        )
        lengths = (layout.output_indices.shape[0], key_count)
        tiles = layout.output_indices.new_zeros([-(-length // _FLEX_BLOCK_SIZE) for length in lengths])
        for queries, keys in zip(layout.query_indices, layout.key_indices, strict=True):
            indices = queries[:, :1] // _FLEX_BLOCK_SIZE * tiles.shape[1] + keys // _FLEX_BLOCK_SIZE
            tiles.view(-1).index_fill_(0, indices.flatten(), 1)
        self.block_mask = BlockMask.from_kv_blocks(
            tiles.sum(1).int()[None, None],
            tiles.argsort(dim=1, descending=True, stable=True).int()[None, None],
            BLOCK_SIZE=_FLEX_BLOCK_SIZE,
            mask_mod=lambda _, head, query, key: get_relative_position(head, query, key) > 0,
            seq_lengths=lengths,
        )

    def __call__(
        self,
        layer_index: int,
        queries: Tensor,
        key_values: Tensor,
        scaling: float,
        dropout: nn.Dropout | None,
        position_keys: PositionKeys | None = None,
    ) -> Tensor:
        """See `Attention`."""
        queries = queries.type_as(key_values).transpose(0, 1)
        keys, values = key_values.transpose(0, 1)[None].chunk(2, dim=1)
        score_mod = None
        if position_keys is not None:
            # The kernel accumulates this gradient with atomic additions, which need float32.
            position_scores = torch.baddbmm(position_keys.bias, queries, position_keys.weight).float()

            def score_mod(score: Tensor, _: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
                return score + position_scores[head, query, self.get_relative_position(head, query, key)]

        kernel: Any = (
            flex_attention if torch.compiler.is_compiling() or queries.is_cpu else _compile_flex_attention()
        )
        is_grouped = keys.shape[1] != queries.shape[0]
        output = kernel(
            queries[None], keys, values, score_mod, self.block_mask, scaling, enable_gqa=is_grouped
        )
        return output[0].transpose(0, 1)


def stack_attention_forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    attention: Attention,
    scaling: float,
    dropout: float = 0.0,
    **_: Any,
) -> tuple[Tensor, None]:
    """Run `attention` for a backbone's layer. The inputs are `(1, num_heads, position_count, head_size)`."""
    key_values = torch.cat([key[0].transpose(0, 1).type_as(value), value[0].transpose(0, 1)], dim=1)
    queries = query[0].transpose(0, 1).type_as(value)
    output = attention(
        module.layer_idx, queries, key_values, scaling, nn.Dropout(dropout) if dropout else None
    )
    return output[None], None


@cache
def _compile_flex_attention() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=True)


def _round_up(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _split_buckets(states: Tensor, bucket_indices: Sequence[Tensor]) -> list[Tensor]:
    """Convert `(rows, heads, head_size)` to `(block_count, heads, length, head_size)` for each bucket."""
    if states.is_cpu and states.dtype.itemsize < 4:
        states = states.float()  # A CPU would compile a half-precision kernel for each shape.
    shapes = [indices.shape for indices in bucket_indices]
    parts = states.split_with_sizes([count * length for count, length in shapes]) if shapes[1:] else [states]
    return [
        part.view(shape + states.shape[1:]).transpose(1, 2) for part, shape in zip(parts, shapes, strict=True)
    ]


def _select_kernels(queries: Tensor) -> AbstractContextManager[Any]:
    if queries.is_cuda:  # cuDNN builds a plan for each new shape.
        return sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
    return torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else nullcontext()


def _compute_bias(
    queries: Tensor, relative_positions: Tensor, position_keys: PositionKeys, position_count: int
) -> Tensor:
    block_count, head_count, block_size, head_size = queries.shape
    weight, bias = position_keys
    if position_count < weight.shape[-1]:
        weight, bias = weight[..., :position_count], bias[..., :position_count]
    scores = torch.baddbmm(bias, queries.transpose(0, 1).reshape(head_count, -1, head_size), weight)
    scores = scores.view(head_count, block_count, block_size, -1).transpose(0, 1)
    return scores.gather(-1, relative_positions)


AttentionInterface.register(STACK_ATTENTION, stack_attention_forward)
