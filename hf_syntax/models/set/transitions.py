"""The transition system, as tensor operations: which actions are legal, and what each position attends to.

The *level* of a position is the number of constituents that are open after it. A closing nonterminal pops the
keys of the level that it closes, and a key is visible from its push until its pop. The collator, `generate`
and beam search all read actions with a `TransitionSystem`, any number at a time.
"""

from base64 import b64decode, b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from .configuration_set import SETConfig

NEVER = 2**30  # A time after every position.


class TensorRows:
    """The base of dataclasses whose fields have the same first dimension. Zeros are their padding."""

    def __getitem__(self, index: Any) -> Self:
        return type(self)(*[field[index] for field in self.__dict__.values()])

    def concatenate(self, other: Self) -> Self:
        """Append the rows of `other`. The narrower of two fields is padded on the right."""
        fields = self.__dict__.copy()
        for name, first in fields.items():
            second = other.__dict__[name]
            if type(first) is not Tensor:
                fields[name] = first.concatenate(second)
                continue
            if first.shape[1:] < second.shape[1:]:
                first = pad_columns(first, second.shape[1])
            elif second.shape[1:] < first.shape[1:]:
                second = pad_columns(second, first.shape[1])
            fields[name] = torch.cat([first, second])
        return type(self)(**fields)


@dataclass
class ParserState(TensorRows):
    """The part of each action sequence that determines the legal actions."""

    levels: Tensor  # (batch_size,)
    opening_ids: Tensor  # (batch_size, max_level + 1): the open nonterminal at each level from 1
    last_ids: Tensor  # (batch_size,)


class LegalActions(NamedTuple):
    """The types of action that may follow a `ParserState`. All shapes are `(batch_size,)`."""

    can_open: Tensor
    can_close: Tensor
    can_shift: Tensor  # The first token of a word. Its other tokens are always legal.
    can_end: Tensor  # `</s>`
    closing_ids: Tensor  # The only closing nonterminal that `can_close` allows.
    min_remaining_lengths: Tensor  # The minimum number of actions that completes the tree.


@dataclass
class Positions(TensorRows):
    """The inputs of the network. With a stack, a closing nonterminal has two positions."""

    token_ids: Tensor
    input_indices: Tensor  # The column of `input_ids`.
    is_valid: Tensor  # False for padding.
    is_compose: Tensor  # The first copy of a closing nonterminal, which predicts nothing.
    times: Tensor
    segment_starts: Tensor  # The time at which the segment begins.
    depths: Tensor
    item_starts: Tensor  # In left-corner order, the time at which the word or the action begins.
    subword_positions: Tensor  # A backbone's `position_ids`, which count only its own tokens.
    last_subword_ids: Tensor


@dataclass
class Keys(TensorRows):
    """For each earlier position, the times at which it is visible."""

    slots: Tensor  # The row that stores its key and value. The caller assigns it.
    times: Tensor
    depths: Tensor
    levels: Tensor
    pop_times: Tensor  # The time of the position that composes it, or 0.
    stack_ends: Tensor  # The first time at which it is not on the stack.
    history_ends: Tensor  # The first time at which unrestricted heads do not attend to it.


@dataclass
class StackState(TensorRows):
    """The part of each action sequence that determines the later `Positions` and their attention."""

    keys: Keys  # (batch_size, key_count). The other fields are (batch_size, 1).
    next_times: Tensor
    start_times: Tensor  # The time of the last `<s>`.
    levels: Tensor
    subword_counts: Tensor
    last_subword_ids: Tensor
    item_starts: Tensor  # These two are updated only in left-corner order.
    last_ids: Tensor

    @classmethod
    def from_start_times(cls, start_times: Tensor) -> Self:
        """Create the states of empty sequences. `start_times` is `(batch_size,)`."""
        times = start_times[:, None]
        return cls(Keys(*[times[:, :0]] * 7), times, times, *[torch.zeros_like(times)] * 5)

    def remove_expired_keys(self) -> None:
        """Remove the keys that no later position attends to."""
        keys = self.keys
        is_live = (keys.stack_ends > self.next_times) | (keys.history_ends > self.next_times)
        keys.slots, keys.times = keys.slots * is_live, keys.times * is_live  # Some remain as padding.
        columns = (~is_live).byte().argsort(dim=1, stable=True)[:, : int(is_live.sum(1).max())]
        self.keys = keys[torch.arange(columns.shape[0], device=columns.device)[:, None], columns]


@dataclass(frozen=True)
class TransitionSystem:
    """Top-down traversal, which `LeftCornerSystem` overrides.

    In every method, `input_ids` is `(batch_size, sequence_length)` with each closing nonterminal once. The id
    `pad_id` is skipped wherever it is, and `start_id` begins an independent sequence.
    """

    has_end_token: ClassVar[bool] = (
        False  # Whether `</s>` ends a tree, instead of its last closing nonterminal.
    )
    min_opening_length: ClassVar[int] = 3  # An opening nonterminal, and the actions that it makes necessary.

    pad_id: int
    start_id: int
    end_id: int
    first_opening_id: int
    label_count: int
    subword_count: int  # The size of a backbone's vocabulary.
    has_stack: bool
    has_history: bool
    segment_length: int
    history_length: int
    max_stack_memory: int | None
    first_word_id: int
    continuation_mask: str | None

    @staticmethod
    def from_config(config: SETConfig) -> "TransitionSystem":
        """Create the system of `config.action_order`, with the values that its transitions depend on."""
        return (LeftCornerSystem if config.is_left_corner else TransitionSystem)(
            config.pad_token_id,
            config.bos_token_id,
            config.eos_token_id,
            config.first_opening_id,
            config.num_phrase_labels if config.has_trees else 0,
            config.backbone_vocab_size,
            config.has_stack,
            config.num_linear_heads > 0,
            config.segment_length,
            config.segment_length if config.history_length is None else config.history_length,
            config.max_stack_memory,
            config.first_word_id,
            config.continuation_mask,
        )

    def get_legal_actions(self, state: ParserState, root_level: int = 0) -> LegalActions:
        """Return the actions that continue or begin a tree inside `root_level` enclosing constituents."""
        levels = state.levels - root_level
        is_empty = self.is_opening(state.last_ids)
        return LegalActions(
            can_open=torch.ones_like(is_empty),
            can_close=(levels > 0) & ~is_empty,
            can_shift=levels > 0,
            can_end=torch.zeros_like(is_empty),
            closing_ids=self._get_closing_ids(state),
            min_remaining_lengths=levels + is_empty,
        )

    def is_opening(self, token_ids: Tensor) -> Tensor:
        """Return a mask of the opening nonterminals."""
        return (token_ids >= self.first_opening_id) & (token_ids < self.first_opening_id + self.label_count)

    def is_closing(self, token_ids: Tensor) -> Tensor:
        """Return a mask of the closing nonterminals."""
        return self.is_opening(token_ids - self.label_count)

    def count_positions(self, input_ids: Tensor) -> Tensor:
        """Return the number of positions of each token."""
        counts = (input_ids != self.pad_id).long()
        return counts + self.is_closing(input_ids) if self.has_stack else counts

    def compute_levels(self, input_ids: Tensor, initial: Tensor | int = 0) -> Tensor:
        """Return the level after each token."""
        is_start = input_ids == self.start_id
        return _accumulate_levels(initial, self.is_opening(input_ids), self.is_closing(input_ids), is_start)

    def apply_actions(self, input_ids: Tensor, state: ParserState | None = None) -> ParserState:
        """Return the state after `input_ids`, which continue `state` or an empty sequence."""
        if state is None:
            zeros = input_ids.new_zeros(len(input_ids))
            state = ParserState(zeros, zeros[:, None], zeros + self.pad_id)
        levels = self.compute_levels(input_ids, state.levels[:, None])
        is_open = self.is_opening(input_ids) & (levels <= levels.flip(1).cummin(1).values.flip(1))
        width = int(levels[:, -1].max()) + 1 if levels.shape[0] else 1
        opening_ids = pad_columns(state.opening_ids[:, :width], width).scatter(1, levels * is_open, input_ids)
        last_ids = _fill_forward(input_ids, input_ids != self.pad_id, state.last_ids[:, None])
        return ParserState(levels[:, -1], opening_ids, last_ids[:, -1])

    def check_brackets(self, input_ids: Tensor) -> None:
        """Raise `ValueError` unless each row consists of trees, of which the last may be incomplete."""
        is_closing, length = self.is_closing(input_ids), input_ids.shape[1]
        levels = self.compute_levels(input_ids)
        times = torch.arange(length, device=input_ids.device).expand_as(input_ids)
        pop_times, sequence_ends = self._find_pop_times(times, levels, times, levels, input_ids, is_closing)
        columns = pop_times.where(self.is_opening(input_ids) & (pop_times < sequence_ends), length)
        expected_ids = input_ids.new_zeros(len(input_ids), length + 1)
        expected_ids.scatter_(1, columns, input_ids + self.label_count)
        last_ids = _fill_forward(input_ids, input_ids != self.pad_id, self.pad_id)
        previous_ids = torch.constant_pad_nd(last_ids, (1, -1), self.pad_id)
        is_mismatched = is_closing & (input_ids != expected_ids[:, :-1])
        for is_error, message in (
            (is_mismatched, "the closing nonterminal at index {} does not match the open one"),
            self._find_empty_constituents(input_ids, previous_ids),
        ):
            for row, index in is_error.nonzero()[:1].tolist():
                raise ValueError(f"row {row} of `input_ids` is not a tree: {message.format(index)}")

    def advance(self, state: StackState, input_ids: Tensor) -> tuple[Positions, StackState]:
        """Read `input_ids` after `state`.

        Returns:
            The positions, `(batch_size, position_count)`, padded on the right. And the next state, whose keys
            are the previous ones followed by one for each position.
        """
        ends = self.count_positions(input_ids).cumsum(1)
        columns = torch.arange(max(int(ends[:, -1].max()), 1), device=ends.device).repeat(ends.shape[0], 1)
        input_indices = torch.searchsorted(ends, columns, right=True).clamp(max=ends.shape[1] - 1)
        is_valid = columns < ends[:, -1:]
        token_ids = input_ids.gather(1, input_indices).where(is_valid, self.pad_id)
        is_compose = columns == ends.gather(1, input_indices) - 2
        is_start = token_ids == self.start_id

        times = state.next_times + columns
        start_times = _fill_forward(times, is_start, state.start_times)
        is_opening = self.is_opening(token_ids)
        levels = _accumulate_levels(state.levels, is_opening, is_compose, is_start)
        depths = levels + ~(is_start | is_opening)
        subword_counts, last_subword_ids = self._count_subwords(state, token_ids, is_start)
        segment_starts = times - (times - start_times) % self.segment_length
        item_starts, last_ids = self._find_item_starts(state, token_ids, times, is_compose)
        positions = Positions(
            *(token_ids, input_indices, is_valid, is_compose, times, segment_starts, depths, item_starts),
            *((subword_counts - 1).clamp(min=0), last_subword_ids),
        )

        zeros = torch.zeros_like(times)
        stack_ends = history_ends = zeros
        if self.has_stack:  # The second copy of a closing nonterminal is not pushed.
            stack_ends = NEVER * (is_compose | is_valid & ~self.is_closing(token_ids))
        if self.has_history:
            segment_counts = (times - start_times + self.history_length) // self.segment_length + 1
            history_ends = is_valid * (start_times + segment_counts * self.segment_length).clamp(max=NEVER)
        new_fields = (zeros, times, depths, levels, zeros, stack_ends, history_ends)
        keys = Keys(
            *[torch.cat(pair, 1) for pair in zip(state.keys.__dict__.values(), new_fields, strict=True)]
        )
        self._attach_first_children(keys, positions, state)
        keys = self._pop_keys(keys, positions, levels)
        carried = (start_times, levels, subword_counts, last_subword_ids, item_starts, last_ids)
        last_values = [values[:, -1:] for values in carried]
        return positions, StackState(keys, state.next_times + ends[:, -1:], *last_values)

    def _get_closing_ids(self, state: ParserState) -> Tensor:
        return state.opening_ids.gather(1, state.levels[:, None])[:, 0] + self.label_count

    def _find_empty_constituents(self, input_ids: Tensor, previous_ids: Tensor) -> tuple[Tensor, str]:
        """Return a mask of the actions that leave a constituent without children, and a message."""
        is_error = self.is_closing(input_ids) & self.is_opening(previous_ids)
        return is_error, "the closing nonterminal at index {} closes an empty constituent"

    def _find_item_starts(
        self, state: StackState, token_ids: Tensor, times: Tensor, is_compose: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return `Positions.item_starts`, and the last id up to each position."""
        return times, state.last_ids

    def _attach_first_children(self, keys: Keys, positions: Positions, state: StackState) -> None:
        """Move keys into the constituents that `positions` open. `state` is the one before `positions`."""

    def _count_subwords(
        self, state: StackState, token_ids: Tensor, is_start: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the number of a backbone's tokens since `<s>`, inclusive, and the last of them."""
        if not self.subword_count:
            return state.subword_counts.expand_as(token_ids), state.last_subword_ids.expand_as(token_ids)
        is_subword = token_ids < self.subword_count
        totals = state.subword_counts + is_subword.cumsum(1)
        counts = totals - _fill_forward(totals - 1, is_start, 0)
        return counts, _fill_forward(token_ids, is_subword, state.last_subword_ids)

    def _find_pop_times(
        self,
        key_times: Tensor,
        key_levels: Tensor,
        times: Tensor,
        levels: Tensor,
        token_ids: Tensor,
        is_closing: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """For each key, return the first later time that closes its level, and the first with `<s>`."""
        # Adding the level to the times restricts the search to one level.
        offsets = key_levels * NEVER
        pop_times = _find_next(is_closing, (levels + 1) * NEVER + times, offsets + key_times) - offsets
        sequence_ends = _find_next(token_ids == self.start_id, times, key_times)
        return pop_times.clamp(max=NEVER), sequence_ends.clamp(max=NEVER)

    def _pop_keys(self, keys: Keys, positions: Positions, levels: Tensor) -> Keys:
        pop_times, sequence_ends = self._find_pop_times(
            keys.times, keys.levels, positions.times, levels, positions.token_ids, positions.is_compose
        )
        keys.history_ends = keys.history_ends.minimum(sequence_ends)
        stack_ends = keys.stack_ends.minimum(sequence_ends)
        keys.pop_times, keys.stack_ends = pop_times * (pop_times < stack_ends), stack_ends.minimum(pop_times)
        if self.max_stack_memory is not None:
            self._evict_keys(keys, positions, self.max_stack_memory)
        return keys

    def _evict_keys(self, keys: Keys, positions: Positions, max_count: int) -> None:
        """At the end of each segment, retain only the top `max_count` keys of the stack."""
        is_last = positions.is_valid & (positions.times + 1 == positions.segment_starts + self.segment_length)
        for column in is_last.any(0).nonzero()[:, 0].tolist():
            end = positions.times[:, column, None] + 1
            is_on_stack = (keys.times < end) & (keys.stack_ends >= end) & is_last[:, column, None]
            is_evicted = is_on_stack & (is_on_stack.flip(1).cumsum(1).flip(1) > max_count)
            keys.pop_times, keys.stack_ends = (
                keys.pop_times * ~is_evicted,
                end.where(is_evicted, keys.stack_ends),
            )


class LeftCornerSystem(TransitionSystem):
    """A nonterminal opens after its first child, as in `the (NP dog NP) (S barked (VP VP) S) </s>`.

    An *item* is a word or a closed constituent. An opening nonterminal takes the item just before it.
    """

    has_end_token = True
    min_opening_length = 2

    def get_legal_actions(self, state: ParserState, root_level: int = 0) -> LegalActions:
        """Return the actions that continue, end or begin a tree. No constituent encloses a tree."""
        is_nested, has_item = state.levels > 0, self._ends_item(state.last_ids)
        can_end = ~is_nested & self.is_closing(state.last_ids)
        return LegalActions(
            can_open=has_item,
            can_close=is_nested,
            can_shift=is_nested | ~has_item,
            can_end=can_end,
            closing_ids=self._get_closing_ids(state),
            min_remaining_lengths=state.levels
            + ~(is_nested | can_end) * (self.min_opening_length + ~has_item),
        )

    def _ends_item(self, token_ids: Tensor) -> Tensor:
        is_special = (token_ids == self.start_id) | (token_ids == self.end_id) | (token_ids == self.pad_id)
        return ~(is_special | self.is_opening(token_ids))

    def _find_empty_constituents(self, input_ids: Tensor, previous_ids: Tensor) -> tuple[Tensor, str]:
        is_error = self.is_opening(input_ids) & ~self._ends_item(previous_ids)
        return (
            is_error,
            "in left-corner order, the opening nonterminal at index {} must follow its first child",
        )

    def _find_item_starts(
        self, state: StackState, token_ids: Tensor, times: Tensor, is_compose: Tensor
    ) -> tuple[Tensor, Tensor]:
        is_valid = token_ids != self.pad_id
        previous_ids = torch.cat([state.last_ids, token_ids[:, :-1]], 1)
        if self.continuation_mask is None:
            is_continuation = token_ids < self.first_word_id
        else:
            is_continuation = _decode_mask(self.continuation_mask, token_ids.device)[token_ids]
        is_continuation &= self._ends_item(token_ids) & self._ends_item(previous_ids)
        is_continuation &= ~self.is_closing(previous_ids)
        is_second_copy = self.is_closing(token_ids) & ~is_compose
        is_first = is_valid & ~(is_continuation | is_second_copy)
        return (
            _fill_forward(times, is_first, state.item_starts),
            _fill_forward(token_ids, is_valid, state.last_ids),
        )

    def _attach_first_children(self, keys: Keys, positions: Positions, state: StackState) -> None:
        child_starts = torch.cat([state.item_starts, positions.item_starts[:, :-1]], 1)
        # For each key, the first child of the next opening nonterminal. It is the remainder of a sort key.
        next_openings = _find_next(
            self.is_opening(positions.token_ids),
            positions.times * NEVER + child_starts,
            (keys.times + 1) * NEVER - 1,
        )
        is_first_child = (next_openings < NEVER**2) & (next_openings % NEVER <= keys.times)
        keys.levels, keys.depths = keys.levels + is_first_child, keys.depths + is_first_child


def encode_mask(mask: Sequence[bool]) -> str:
    """Pack `mask` into a string for `SETConfig.continuation_mask`."""
    return b64encode(np.packbits(mask).tobytes()).decode()


@lru_cache(maxsize=8)
def _decode_mask(text: str, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # The result is cached for use in any mode.
        return torch.tensor(
            np.unpackbits(np.frombuffer(b64decode(text), np.uint8)), dtype=torch.bool, device=device
        )


def pad_columns(tensor: Tensor, min_width: int) -> Tensor:
    """Append columns of zeros, if `tensor` has fewer than `min_width`."""
    return torch.constant_pad_nd(tensor, (0, max(min_width - tensor.shape[-1], 0)))


def _accumulate_levels(
    initial: Tensor | int, is_opening: Tensor, is_closing: Tensor, is_start: Tensor
) -> Tensor:
    # Reflecting the sum at 0 resets it at each `<s>`, and ignores a closing nonterminal without a match.
    sums = initial + (is_opening.long() - is_closing.long() - NEVER * is_start).cumsum(1)
    return sums - sums.cummin(1).values.clamp(max=0)


def _fill_forward(values: Tensor, mask: Tensor, initial: Tensor | int) -> Tensor:
    """In each row, repeat the last of the `values` that `mask` selects, or `initial` before the first."""
    columns = torch.arange(mask.shape[1], device=mask.device).where(mask, -1).cummax(1).values
    return values.gather(1, columns.clamp(min=0)).where(columns >= 0, initial)


def _find_next(mask: Tensor, values: Tensor, thresholds: Tensor) -> Tensor:
    """For each threshold, return the least greater value that `mask` selects in its row, or `NEVER**2`."""
    candidates = torch.constant_pad_nd(values.where(mask, NEVER**2).sort(1).values, (0, 1), NEVER**2)
    return candidates.gather(1, torch.searchsorted(candidates, thresholds.contiguous(), right=True))
