"""Pack a batch of complete sequences into passes without padding.

All shapes that depend on the data are fixed here, normally in the collator, so the forward pass reads no
value back from the device. Gradients do not cross segments: a key that a later segment attends to has a
second copy, the *memory*, which each layer projects from its detached input. All segments of a pass thus run
in parallel.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, is_dataclass, replace
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from .attention import BlockAttention, BlockLayout, FlexAttention, HeadTypes
from .transitions import NEVER, Keys, Positions, StackState, TransitionSystem

IGNORE_INDEX = -100
BLOCK_SIZE = 32
# Training holds the activations of one pass at a time, so this bounds its memory.
MAX_PASS_LENGTHS = {"cpu": 8192}
_MAX_ACCELERATOR_PASS_LENGTH = 32_768


@dataclass
class PackedPass:
    """Consecutive segments that run through the layers together."""

    positions: Positions  # (position_count,). `input_indices` index the flattened batch.
    keys: Keys  # (position_count + memory_length,)
    layout: BlockLayout
    max_depth: int
    output_indices: Tensor  # The positions that predict: one for each token.
    subword_output_indices: Tensor  # The outputs whose target is a backbone's token.
    # These two index the memory that the previous pass carried over, followed by the positions.
    memory_indices: Tensor
    carry_indices: Tensor

    def compute_relative_positions(self, head_types: HeadTypes, query: Tensor, key: Tensor) -> list[Tensor]:
        """Apply `HeadTypes.compute_relative_positions` to broadcastable indices."""
        queries, keys = self.positions[query], self.keys[key]
        is_memory = keys.slots > 0
        is_selected_copy = is_memory == (keys.times < queries.segment_starts)
        return [tensor * is_selected_copy for tensor in head_types.compute_relative_positions(queries, keys)]

    def build_block_attention(self, head_types: HeadTypes) -> BlockAttention:
        """Compute the dense mask of each block."""
        relative_positions = []
        for queries, keys in zip(self.layout.query_indices, self.layout.key_indices, strict=True):
            by_type = self.compute_relative_positions(head_types, queries[:, :, None], keys[:, None])
            is_distinct = functional.pad(keys[:, 1:] != keys[:, :-1], (1, 0), value=True)
            relative_positions.append(torch.stack(by_type, dim=1) * is_distinct[:, None, None])
        return BlockAttention(head_types, self.layout, relative_positions, self.max_depth)

    def build_flex_attention(self, head_types: HeadTypes) -> FlexAttention:
        """Compute the tiles in which FlexAttention evaluates the mask."""
        return FlexAttention(
            head_types,
            self.layout,
            lambda query, key: self.compute_relative_positions(head_types, query, key),
            self.max_depth,
            self.keys.times.shape[0],
        )

    def unpack_attention_weights(self, weights: Sequence[Tensor], batch_size: int, length: int) -> Tensor:
        """Convert the weights of each bucket to `(batch_size, num_heads, length, length)`, for a sole pass.

        The row of a closing nonterminal is that of its second copy, and its column is the sum of both copies.
        """
        indices = self.positions.input_indices
        key_columns = torch.cat([indices, indices[self.memory_indices]]) % length
        rows = torch.cat(
            [
                bucket.new_zeros(*bucket.shape[:-1], length)
                .scatter_add(-1, key_columns[keys][:, None, None].expand_as(bucket), bucket)
                .transpose(1, 2)
                .flatten(0, 1)
                for bucket, keys in zip(weights, self.layout.key_indices, strict=True)
            ]
        )[self.layout.output_indices[self.output_indices]]
        unpacked = rows.new_zeros(batch_size * length, *rows.shape[1:])
        unpacked = unpacked.index_copy(0, indices[self.output_indices], rows)
        return unpacked.unflatten(0, (batch_size, length)).transpose(1, 2)


@dataclass
class PackedBatch:
    """The result of `pack_batch`, with the arguments that it was computed from."""

    system: TransitionSystem
    input_ids: Tensor
    targets: Tensor
    passes: list[PackedPass]
    max_subword_position: int

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Self:
        """Copy all tensors to `device`. accelerate's data loaders call this."""
        if self.input_ids.device == device:
            return self
        return _move_to_device(self, device, non_blocking)

    def matches(self, system: TransitionSystem, input_ids: Tensor, targets: Tensor | None) -> bool:
        """Whether the passes are valid for these arguments of `pack_batch`. Targets may have been masked."""
        # The keys of a history that `system` does not use are masked.
        is_same_system = self.system == system or self.system == replace(system, has_history=True)
        if not is_same_system or self.input_ids.shape != input_ids.shape:
            return False
        is_equal = input_ids == self.input_ids
        if targets is not None:
            is_equal &= (targets == self.targets) | (targets == IGNORE_INDEX)
        if is_equal.is_cpu and not torch.compiler.is_compiling():
            return bool(is_equal.all())
        # Reading the result would synchronize with the device, or break the graph.
        torch._assert_async(
            is_equal.all(), "the batch was changed after collation; remove its `packed_batch`"
        )
        return True


def shift_labels(system: TransitionSystem, input_ids: Tensor, labels: Tensor) -> Tensor:
    """Return the target of each token, or `IGNORE_INDEX`. `input_ids` are padded with `system.pad_id`."""
    is_token = input_ids != system.pad_id
    targets = labels[:, 1:]
    is_target = is_token[:, :-1] & is_token[:, 1:] & (targets != system.pad_id) & (targets != system.start_id)
    return functional.pad(targets.where(is_target, IGNORE_INDEX), (0, 1), value=IGNORE_INDEX)


@torch.compiler.disable
def pack_batch(
    system: TransitionSystem,
    input_ids: Tensor,
    targets: Tensor | None,
    device_type: str,
    single_pass: bool = False,
) -> PackedBatch:
    """Run the transition system on a batch.

    Args:
        system: The model's transition system.
        input_ids: `(batch_size, sequence_length)`, padded with `system.pad_id`.
        targets: The result of `shift_labels`, if a loss is needed.
        device_type: The type of the model's device, which determines the sizes of passes and buckets.
        single_pass: Whether to build one pass regardless of its length.

    Returns:
        The packed batch, on the device of `input_ids`.

    Raises:
        ValueError: There are `targets`, and a row has a mismatched nonterminal or an empty constituent.
    """
    if targets is not None:
        system.check_brackets(input_ids)
    targets = torch.full_like(input_ids, IGNORE_INDEX) if targets is None else targets
    # A batch of only padding gets one position without a target, so that every parameter has a gradient.
    token_ids = input_ids.clone()
    token_ids[0, 0] = token_ids[0, 0].where((input_ids != system.pad_id).any(), system.start_id)

    lengths = system.count_positions(token_ids).sum(1)
    positions, state = system.advance(StackState.from_start_times(lengths.cumsum(0) - lengths), token_ids)
    positions.input_indices += torch.arange(0, input_ids.numel(), input_ids.shape[1], device=lengths.device)[
        :, None
    ]
    keys = state.keys
    keys.stack_ends = keys.stack_ends.minimum(state.next_times)
    keys.history_ends = keys.history_ends.minimum(state.next_times)
    valid_indices = positions.is_valid.nonzero(as_tuple=True)
    positions, keys = positions[valid_indices], keys[valid_indices]  # A position's time is now its index.

    max_length = NEVER if single_pass else MAX_PASS_LENGTHS.get(device_type, _MAX_ACCELERATOR_PASS_LENGTH)
    is_subword_target = ((targets >= 0) & (targets < system.subword_count)).flatten()[positions.input_indices]
    passes = [
        _build_pass(system, positions, keys, is_subword_target, start, end, device_type)
        for start, end in pairwise(_iter_pass_bounds(positions, max_length))
    ]
    return PackedBatch(system, input_ids, targets, passes, int(positions.subword_positions.max()))


def _iter_pass_bounds(positions: Positions, max_length: int) -> Iterator[int]:
    """Yield the start of each pass, and the end of the last. Only a single segment exceeds `max_length`."""
    pass_start, length = 0, len(positions.times)
    yield pass_start
    if length > max_length:
        for start, end in pairwise([*positions.segment_starts.unique_consecutive().tolist(), length]):
            if end - pass_start > max_length and start > pass_start:
                yield (pass_start := start)
    yield length


def _build_pass(
    system: TransitionSystem,
    positions: Positions,
    keys: Keys,
    is_subword_target: Tensor,
    start: int,
    end: int,
    device_type: str,
) -> PackedPass:
    times = keys.times
    segment_ends = positions.segment_starts + system.segment_length
    key_ends = torch.stack([times + 1, keys.pop_times + 1, keys.stack_ends, keys.history_ends]).amax(0)
    memory_times = times[(segment_ends < end) & (key_ends > segment_ends.clamp(min=start))]
    source_times = torch.cat([memory_times[memory_times < start], times[start:end]])
    carried_times = times[(times < end) & (key_ends > end)]

    # The first and the last query that may attend to each key.
    first = torch.cat([times[start:end], segment_ends[memory_times].clamp(min=start)])
    last = torch.cat([key_ends.minimum(segment_ends)[start:end], key_ends[memory_times]]).clamp(max=end) - 1
    first_blocks = (first - start) // BLOCK_SIZE
    block_counts = (last - start) // BLOCK_SIZE - first_blocks + 1
    pair_keys = torch.repeat_interleave(block_counts)
    pair_offsets = first_blocks + block_counts - block_counts.cumsum(0)
    pair_blocks = torch.arange(len(pair_keys), device=times.device) + pair_offsets[pair_keys]
    layout, _ = BlockLayout.from_pairs(pair_blocks, pair_keys, end - start, BLOCK_SIZE, device_type)

    pass_positions, pass_keys = positions[start:end], keys[torch.cat([times[start:end], memory_times])]
    pass_keys.slots[end - start :] = 1  # Marks the memory.
    output_indices = (~pass_positions.is_compose).nonzero()[:, 0]
    return PackedPass(
        pass_positions,
        pass_keys,
        layout,
        int(pass_positions.depths.max()),
        output_indices,
        is_subword_target[start:end][output_indices].nonzero()[:, 0],
        torch.searchsorted(source_times, memory_times),
        torch.searchsorted(source_times, carried_times),
    )


def _move_to_device(value: Any, device: torch.device | str, non_blocking: bool) -> Any:
    if isinstance(value, Tensor):
        return value.to(device, non_blocking=non_blocking)
    if isinstance(value, list):
        return [_move_to_device(item, device, non_blocking) for item in value]
    if is_dataclass(value) and not isinstance(value, type):
        return type(value)(*[_move_to_device(item, device, non_blocking) for item in vars(value).values()])
    return value
