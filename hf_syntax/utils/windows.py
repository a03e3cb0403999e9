"""Split a sequence that exceeds a causal language model's context into windows."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

_MAX_WINDOW_SIZE = 2048  # In tokens. The logits of a complete window are held in memory.


class Window(NamedTuple):
    """One input of the model.

    Attributes:
        token_ids: The first token of the sequence, and a run of its other tokens.
        columns: The positions whose predictions are used. Over all windows, they cover the sequence once.
        start: The index in the sequence of the first of those positions.
    """

    token_ids: list[int]
    columns: slice
    start: int


def get_window_size(config: Any, tokenizer_limit: int | None = None) -> int:
    """Return the number of tokens that a model with this `config` reads at once."""
    text_config = config.get_text_config()
    limits = [getattr(text_config, name, None) for name in ("max_position_embeddings", "max_seq_len")]
    return min(limit for limit in (*limits, tokenizer_limit, _MAX_WINDOW_SIZE) if limit and limit > 0)


def iter_windows(token_ids: Sequence[int], window_size: int) -> Iterator[Window]:
    """Yield windows that overlap by half. They are aligned with the start, not the end, of the sequence."""
    length = window_size - 1
    stride = max(length // 2, 1)
    # The last position of a full window is left to the next one, which has the token that it predicts.
    for offset in range(0, max(len(token_ids) - length, 0) + stride, stride):
        first_column = length - stride if offset else 0
        window_ids = [token_ids[0], *token_ids[1 + offset : 1 + offset + length]]
        yield Window(window_ids, slice(first_column, length), offset + first_column)
