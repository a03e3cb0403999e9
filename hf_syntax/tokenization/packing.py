"""Compute the indices with which an encoder skips the padding of a batch.

Their shapes depend on the batch's values. A collator computes them on the host, so that the forward pass
neither waits for the device nor breaks a compiled graph.

All sequences are concatenated into one packed sequence, in overlapping windows if they are too long. Only
attention must separate the windows. For that step they are arranged in a grid, with several short windows in
one row, so that its cost depends on the longest window and not on the size of the batch.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
lazy from accelerate.utils import send_to_device

from ..utils.batching import IGNORE_INDEX

IndexArray = NDArray[np.int64]


@dataclass(frozen=True)
class Packing:
    """The indices that `add_packing` adds to a batch. A flat index counts the elements of a padded tensor.

    It is one object, because code that splits the tensors of a batch by rows must not split these.

    Attributes:
        masks: The masks of tokens, words and targets that the indices were computed from.
        source_indices: `(packed_length,)`: the flat index in `input_ids` of each packed token.
        window_positions: `(packed_length,)`: the position of each packed token in its window.
        unpack_indices: `(batch_size, sequence_length)`: the index of each input token in the packed
            sequence, or 0 for padding.
        cell_indices: `(packed_length,)`: the flat index in the grid of each packed token.
        cell_tokens: `(row_count, width)`: the packed token in each cell of the grid, or 0 if it is unused.
        cell_windows: `(row_count, width)`: the window in each cell of the grid, or -1 if it is unused.
        node_indices: For parsing, `(node_count,)`: the flat index in `(batch_size, 1 + word_count)` of each
            sentence's root, at column 0, and of its words.
        span_indices: For a span parser, `(span_count,)`: the flat index of each span in
            `(batch_size, first_word, last_word)`.
        target_indices: For masked language modeling, `(target_count,)`: the flat index of each label that is
            not ignored.
    """

    masks: list[Tensor]
    source_indices: Tensor
    window_positions: Tensor
    unpack_indices: Tensor
    cell_indices: Tensor
    cell_tokens: Tensor
    cell_windows: Tensor
    node_indices: Tensor | None = None
    span_indices: Tensor | None = None
    target_indices: Tensor | None = None

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Self:
        """Copy all tensors to `device`. accelerate's data loaders call this."""
        if self.source_indices.device == device:
            return self
        return type(self)(**send_to_device(vars(self), device, non_blocking))

    def matches(self, masks: list[Tensor]) -> bool:
        """Whether the indices are valid for a batch with these `masks`."""
        if [mask.shape for mask in masks] != [mask.shape for mask in self.masks]:
            return False
        pairs = zip(masks, self.masks, strict=True)
        is_unchanged = torch.cat([(first == second).flatten() for first, second in pairs]).all()
        if is_unchanged.is_cpu and not torch.compiler.is_compiling():
            return bool(is_unchanged.numpy())
        # Reading the result would synchronize with the device, or break the graph.
        torch._assert_async(is_unchanged, "the batch was changed after collation; remove its `packing`")
        return True


@dataclass(frozen=True)
class Windows:
    """The non-padding tokens of a batch, as concatenated windows. A sequence that fits is one window.

    Attributes:
        lengths: `(window_count,)`: the number of tokens in each window.
        source_indices: `(packed_length,)`: the index of each packed token in the flattened batch.
        positions: `(packed_length,)`: the position of each packed token in its window.
        unpack_indices: `(batch_size, sequence_length)`: the index of each input token in the packed
            sequence, or 0 for padding.
    """

    lengths: IndexArray
    source_indices: IndexArray
    positions: IndexArray
    unpack_indices: IndexArray


def add_packing(
    batch: Mapping[str, Any], max_length: int | None = None, *, with_spans: bool = False
) -> dict[str, Any]:
    """Add a `Packing` to a padded batch. If it has a valid one, no value is copied to the host.

    Args:
        batch: `input_ids`, and optionally `attention_mask`, `word_starts`, `labels` and `packing`.
        max_length: The maximum number of tokens in a window. A batch with longer windows is packed again.
        with_spans: Whether to add `span_indices` if there are `word_starts`.

    Returns:
        A copy of `batch` with `packing`, on the device of `input_ids`.
    """
    input_ids, word_starts, labels = batch["input_ids"], batch.get("word_starts"), batch.get("labels")
    max_length, device = max_length or input_ids.shape[1], input_ids.device
    attention_mask = batch.get("attention_mask")
    masks = [(torch.ones_like(input_ids) if attention_mask is None else attention_mask) != 0]
    if word_starts is not None:
        masks.append(word_starts > 0)
    elif labels is not None:
        masks.append(labels != IGNORE_INDEX)

    packing = batch.get("packing")
    packing = None if packing is None else packing.to(device)
    if packing is None or packing.cell_windows.shape[1] > max_length or not packing.matches(masks):
        arrays = _arrange_windows(split_into_windows(masks[0].numpy(force=True), max_length))
        if word_starts is not None:
            arrays["node_indices"] = np.flatnonzero(np.insert(masks[1].numpy(force=True), 0, True, axis=1))
        elif labels is not None:
            arrays["target_indices"] = np.flatnonzero(masks[1].numpy(force=True))
        packing = Packing(
            masks, **{name: torch.as_tensor(array, device=device) for name, array in arrays.items()}
        )
    if with_spans and word_starts is not None and packing.span_indices is None:
        is_span = (masks[1][:, :, None] & masks[1][:, None]).triu()
        packing = replace(packing, span_indices=is_span.flatten().nonzero()[:, 0])
    return {**batch, "packing": packing}


def split_into_windows(attention_mask: NDArray[np.bool_], max_length: int) -> Windows:
    """Split each sequence of a batch into overlapping windows.

    Args:
        attention_mask: `(batch_size, sequence_length)`, with False for padding.
        max_length: The maximum number of tokens in a window.

    Returns:
        Windows that start and end with the first and last token of their sequence, such as [CLS] and [SEP].
    """
    token_indices, sequence_lengths = np.flatnonzero(attention_mask), attention_mask.sum(1)
    window_sources, lengths = [], list[int]()
    unpack_indices = np.zeros(attention_mask.size, dtype=np.int64)
    offset = 0
    for end, length in zip(sequence_lengths.cumsum().tolist(), sequence_lengths.tolist(), strict=True):
        source_indices = token_indices[end - length : end]
        window_tokens, row_unpack_indices = _split_sequence(length, max_length)
        unpack_indices[source_indices] = offset + row_unpack_indices
        window_sources.append(source_indices[window_tokens].ravel())
        lengths += [window_tokens.shape[1]] * len(window_tokens)
        offset += window_tokens.size
    return Windows(
        lengths=np.array(lengths),
        source_indices=np.concatenate(window_sources),
        positions=np.arange(offset) - np.repeat(np.cumsum(lengths) - lengths, lengths),
        unpack_indices=unpack_indices.reshape(attention_mask.shape),
    )


def _arrange_windows(windows: Windows) -> dict[str, IndexArray]:
    """Return the fields of `Packing` that depend only on the attention mask."""
    width = int(windows.lengths.max())
    cell_indices = np.repeat(_assign_start_cells(windows.lengths, width), windows.lengths) + windows.positions
    cell_count = (cell_indices.max() // width + 1) * width
    cell_tokens, cell_windows = np.zeros(cell_count, np.int64), np.full(cell_count, -1)
    cell_tokens[cell_indices] = np.arange(len(cell_indices))
    cell_windows[cell_indices] = np.repeat(np.arange(len(windows.lengths)), windows.lengths)
    return {
        "source_indices": windows.source_indices,
        "window_positions": windows.positions,
        "unpack_indices": windows.unpack_indices,
        "cell_indices": cell_indices,
        "cell_tokens": cell_tokens.reshape(-1, width),
        "cell_windows": cell_windows.reshape(-1, width),
    }


def _split_sequence(length: int, max_length: int) -> tuple[IndexArray, IndexArray]:
    """Return the windows' token indices, `(window_count, width)`, and each token's flat index in those."""
    token_indices = np.arange(length)
    if length <= max_length:
        return token_indices[None], token_indices
    last_start = length - max_length
    starts = np.array([*range(0, last_start, max((max_length - 2) // 2, 1)), last_start])
    windows = starts[:, None] + np.arange(max_length)
    windows[:, 0], windows[:, -1] = 0, length - 1
    # A token's output comes from the window with the nearest center, which has most context on both sides.
    centers = starts + (max_length - 1) / 2
    nearest_windows = np.searchsorted((centers[:-1] + centers[1:]) / 2, token_indices)
    return windows, nearest_windows * max_length + token_indices - starts[nearest_windows]


def _assign_start_cells(lengths: IndexArray, width: int) -> IndexArray:
    """Return the first grid cell of each window, by first-fit decreasing bin packing."""
    row_lengths, start_cells = np.zeros_like(lengths), np.zeros_like(lengths)
    for window_index in np.argsort(-lengths, kind="stable"):
        row_index = np.argmax(row_lengths + lengths[window_index] <= width)
        start_cells[window_index] = row_index * width + row_lengths[row_index]
        row_lengths[row_index] += lengths[window_index]
    return start_cells
