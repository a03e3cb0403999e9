"""Decoding on one pool of keys and values, which all hypotheses share.

A key never changes once it is computed, so a prefix is a row of indices into the pool. Reordering beams
copies no key, equal prefixes are computed once, and the slots that no prefix refers to are used again.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .attention import BlockAttention, BlockLayout, HeadTypes, PositionKeys
from .configuration_set import SETConfig
from .frozen import BackboneCache
from .transitions import Positions, StackState, TensorRows, TransitionSystem

MAX_CHUNK_LENGTH = 256  # The mask of one extension is quadratic in its number of tokens.
_BLOCK_SIZES = {"cpu": 16}
_ACCELERATOR_BLOCK_SIZE = 32
# The constants of SplitMix64, as signed integers.
_HASH_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_HASH_MULTIPLIERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)


@dataclass
class Prefixes(TensorRows):
    """Action sequences whose keys and values are in a `KeyValuePool`."""

    stacks: StackState
    hashes: Tensor  # (batch_size, 1): equal for equal sequences


class LayerRows(NamedTuple):
    """The positions that a layer computes. `None` means all of them, in order."""

    inputs: Tensor | None = None  # (position_count,): the row of the layer's input for each position
    outputs: Tensor | None = None  # the position for each row of the layer's output


class Extension(NamedTuple):
    """The inputs of the layers for new tokens after some `Prefixes`."""

    positions: Positions  # (position_count,): the distinct new positions, or their distinct tokens
    attention: BlockAttention
    layer_rows: Sequence[LayerRows]
    output_rows: Tensor  # (batch_size, sequence_length): the row of the last layer's output for each token
    prefixes: Prefixes
    context_rows: Tensor | None  # (position_count,): the frozen backbone's state for each of `positions`


class KeyValuePool:
    """Stores the keys and values of any number of `Prefixes`.

    Args:
        config: The model's config.
        device: The model's device.
        capacity: The number of positions to allocate. The pool grows only if more are in use at once.
        shares_states: Whether to compute the equal states of different prefixes once, for each layer. It
            requires Transformer-XL layers whose heads all attend to the stack, and no dropout.

    Attributes:
        position_keys: The projected relative positions of each layer, which the layers store here.
    """

    def __init__(
        self, config: SETConfig, device: torch.device, capacity: int = 1, shares_states: bool = False
    ) -> None:
        self.device, self.capacity, self.shares_states = device, capacity, shares_states
        self.system, self.head_types = TransitionSystem.from_config(config), HeadTypes.from_config(config)
        self.layer_count = config.num_hidden_layers
        self.position_keys: dict[int, PositionKeys] = {}
        self._free_slots = torch.arange(1, capacity, device=device)  # Slot 0 is padding.
        self._new_slots = self._free_slots[:0]
        self._key_values: dict[int, Tensor] = {}  # By layer: (capacity, 2 * num_key_value_heads, head_size)
        self._fingerprints: dict[int, Tensor] = {}  # By layer: (capacity,)

    def make_empty_prefixes(self, batch_size: int) -> Prefixes:
        """Return `batch_size` empty sequences."""
        ones = torch.ones(batch_size, dtype=torch.long, device=self.device)  # Time 0 is padding.
        return Prefixes(StackState.from_start_times(ones), ones[:, None])

    def extend(
        self,
        prefixes: Prefixes,
        input_ids: Tensor,
        retained: Sequence[Prefixes] = (),
        context_rows: Tensor | None = None,
    ) -> Extension:
        """Assign slots to new tokens. The layers then write them through `Extension.attention`.

        Args:
            prefixes: The sequences to extend.
            input_ids: `(batch_size, sequence_length)`, with at least one token that is not padding.
            retained: All other prefixes that will be extended later. Any others become invalid.
            context_rows: For a frozen backbone, the index of the state that each token is conditioned on.
        """
        positions, stacks = self.system.advance(prefixes.stacks, input_ids)
        inputs = positions.token_ids  # Equal for the positions whose first layer has the same input.
        if context_rows is not None:
            context_rows = context_rows.gather(1, positions.input_indices)
            inputs = _mix_bits(context_rows << 32 | inputs)
        terms = _mix_bits(positions.times << 32 ^ inputs) * positions.is_valid
        hashes = prefixes.hashes + terms.cumsum(1)
        rows, columns = positions.is_valid.nonzero(as_tuple=True)
        distinct_indices, inverse = _find_distinct(hashes[rows, columns])
        position_indices = torch.zeros_like(hashes).index_put_((rows, columns), inverse)
        rows, columns = rows[distinct_indices], columns[distinct_indices]

        self._allocate_slots(rows.shape[0], [prefixes, *retained])
        stacks.keys.slots[:, -hashes.shape[1] :] = self._new_slots[position_indices] * positions.is_valid
        queries = positions[rows, columns]
        # (head_type_count, query_count, key_count)
        relative_positions = torch.stack(
            self.head_types.compute_relative_positions(queries[:, None], stacks.keys[rows])
        )
        pair_queries, pair_columns = relative_positions.any(0).nonzero(as_tuple=True)
        pairs = _AttentionPairs(
            pair_queries,
            stacks.keys.slots[rows[pair_queries], pair_columns],
            relative_positions[:, pair_queries, pair_columns],
        )

        is_output = ~queries.is_compose
        output_indices, output_ranks = is_output.nonzero()[:, 0], (is_output.cumsum(0) - 1).clamp(min=0)
        last_columns = (self.system.count_positions(input_ids).cumsum(1) - 1).clamp(min=0)
        output_rows = output_ranks[position_indices.gather(1, last_columns)]
        attention = self._build_attention(pairs, queries)
        if context_rows is not None:
            context_rows = context_rows[rows, columns]
        if self.shares_states:
            equal_states = self._find_equal_states(inputs[rows, columns], pairs, output_indices)
            *layer_inputs, (last_indices, last_rows) = equal_states
            outputs = [indices for indices, _ in layer_inputs[1:]] + [output_indices[last_indices]]
            layer_rows = [
                LayerRows(rows, indices) for (_, rows), indices in zip(layer_inputs, outputs, strict=True)
            ]
            first_indices, output_rows = layer_inputs[0][0], last_rows[output_rows]
            queries = queries[first_indices]
            context_rows = None if context_rows is None else context_rows[first_indices]
        else:
            layer_rows = [*[LayerRows()] * (self.layer_count - 1), LayerRows(outputs=output_indices)]
        stacks.remove_expired_keys()
        prefixes = Prefixes(stacks, hashes[:, -1:])
        return Extension(queries, attention, layer_rows, output_rows, prefixes, context_rows)

    def _allocate_slots(self, count: int, live_prefixes: Sequence[Prefixes]) -> None:
        if self._free_slots.shape[0] < count:
            live_slots = [prefixes.stacks.keys.slots.flatten() for prefixes in live_prefixes]
            is_used = torch.zeros(self.capacity, dtype=torch.bool, device=self.device)
            is_used.index_fill_(0, torch.cat([*live_slots, self._free_slots.new_zeros(1)]), True)
            if (required := int(is_used.sum()) + count) > self.capacity:
                is_used = torch.cat([is_used, is_used.new_zeros(2 * required - self.capacity)])
                self.capacity = len(is_used)
            self._free_slots = (~is_used).nonzero()[:, 0]
        self._new_slots, self._free_slots = self._free_slots[:count], self._free_slots[count:]

    def _write_slots(self, storage: dict[int, Tensor], layer_index: int, values: Tensor) -> Tensor:
        """Store one row of `values` in each new slot, and return all slots."""
        stored = storage[layer_index] if layer_index in storage else values[:0]
        if stored.shape[0] < self.capacity:
            storage[layer_index] = values.new_empty(self.capacity, *values.shape[1:])
            storage[layer_index][: stored.shape[0]] = stored
        return storage[layer_index].index_copy_(0, self._new_slots, values)

    def _build_attention(self, pairs: "_AttentionPairs", queries: Positions) -> BlockAttention:
        query_count = queries.times.shape[0]
        block_size = min(_BLOCK_SIZES.get(self.device.type, _ACCELERATOR_BLOCK_SIZE), query_count)
        layout, columns = BlockLayout.from_pairs(
            pairs.queries // block_size, pairs.slots, query_count, block_size, self.device.type
        )
        shape = (pairs.relative_positions.shape[0], query_count, layout.key_indices[-1].shape[1])
        table = columns.new_zeros(shape, dtype=torch.int32)
        table[:, pairs.queries, columns] = pairs.relative_positions.int()
        relative_positions = [
            table[:, query_indices, : key_indices.shape[1]].transpose(0, 1).long()
            for query_indices, key_indices in zip(layout.query_indices, layout.key_indices, strict=True)
        ]
        return BlockAttention(
            self.head_types,
            layout,
            relative_positions,
            int(queries.depths.max()),
            lambda layer_index, key_values: self._write_slots(self._key_values, layer_index, key_values),
        )

    def _find_equal_states(
        self, inputs: Tensor, pairs: "_AttentionPairs", output_indices: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield `_find_distinct` of each layer's inputs, and then of the outputs at `output_indices`.

        After one layer, a closed constituent shows later positions only its label; after two, also the labels
        of its children; and so on. Trees that differ deep inside a constituent thus agree in the lower
        layers. A state is a function of the states that it attends to and of their relative positions, so a
        64-bit fingerprint of those identifies equal states before any is computed.
        """
        fingerprints = _mix_bits(inputs + _HASH_INCREMENT)
        offsets = pairs.relative_positions[0] * _HASH_INCREMENT
        for layer_index in range(self.layer_count):
            yield _find_distinct(fingerprints)
            attended = self._write_slots(self._fingerprints, layer_index, fingerprints)[pairs.slots]
            # Attention does not depend on the order of its keys, and neither does a sum.
            sums = (fingerprints * _HASH_INCREMENT).index_add_(
                0, pairs.queries, _mix_bits(attended + offsets)
            )
            fingerprints = _mix_bits(sums)
        yield _find_distinct(fingerprints[output_indices])


class _AttentionPairs(NamedTuple):
    """One entry for each query and each key that it attends to, sorted by query."""

    queries: Tensor
    slots: Tensor
    relative_positions: Tensor  # (head_type_count, pair_count)


class StackCache:
    """The cache of `forward` and `generate`: a `KeyValuePool`, and one prefix for each row of the batch.

    Attributes:
        input_ids: `(batch_size, sequence_length)`: all tokens so far, including padding.
        backbone_cache: Used only by a model with a frozen backbone.
        recent_states: For such a model, `(batch_size, length, hidden_size)`: the last outputs, for its head.
    """

    is_compileable = False
    is_croppable = False  # A stack cannot be rewound, so `generate` rejects assisted decoding.

    def __init__(self, config: SETConfig, batch_size: int, device: torch.device) -> None:
        self.pool = KeyValuePool(config, device)
        self.prefixes = self.pool.make_empty_prefixes(batch_size)
        self.input_ids = self.prefixes.hashes[:, :0]
        self.backbone_cache = BackboneCache()
        self.recent_states: Tensor | None = None

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Select the rows `beam_idx`, which may repeat."""
        self.prefixes, self.input_ids = self.prefixes[beam_idx], self.input_ids[beam_idx]
        if self.recent_states is not None:
            self.recent_states = self.recent_states[beam_idx]

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """Return the number of tokens in a row, including padding."""
        return self.input_ids.shape[1]


def _find_distinct(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the index of each first occurrence, ascending, and the index into those for each value."""
    sorted_values, order = values.sort(stable=True)
    first_indices = order[torch.searchsorted(sorted_values, values)]
    is_first = first_indices == torch.arange(values.shape[0], device=values.device)
    return is_first.nonzero()[:, 0], (is_first.cumsum(0) - 1)[first_indices]


def _mix_bits(values: Tensor) -> Tensor:
    """Hash int64 `values`. The multiplications wrap around."""
    for multiplier in _HASH_MULTIPLIERS:
        values = (values ^ (values >> 30)) * multiplier
    return values ^ (values >> 31)
