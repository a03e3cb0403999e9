"""Tokenize text as it is written with a pretrained tokenizer, and locate its words among the tokens."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ..corpora.spacing import is_unspaced_text, join_sentences
from ..errors import InputError


class AlignedEncoding(NamedTuple):
    """A tokenized document without special tokens, aligned with its words.

    Attributes:
        input_ids: The tokens.
        boundary_offsets: `(word_count + 1,)`: the number of tokens before each word, and after the last word.
            A token that spans two words is divided in proportion to its characters, so this can be
            fractional.
        is_boundary_marked: `(word_count + 1,)`: whether the script marks that boundary with white space.
        pretoken_ids: For each token, the index of its word as the tokenizer splits words.
    """

    input_ids: list[int]
    boundary_offsets: np.ndarray
    is_boundary_marked: np.ndarray
    pretoken_ids: list[int]

    def sum_by_word(self, token_values: np.ndarray) -> np.ndarray:
        """Convert `(token_count,)` values to their `(word_count,)` sums."""
        sums = np.concatenate([[0.0], token_values.cumsum()])
        return np.diff(np.interp(self.boundary_offsets, np.arange(len(sums)), sums))


def encode_aligned_document(
    tokenizer: Any, document: Sequence[Sequence[str]], vocab_size: int, model_name: str
) -> AlignedEncoding:
    """Tokenize the sentences of a document as one text.

    Args:
        tokenizer: A tokenizer that returns offsets.
        document: The segments of each sentence.
        vocab_size: The number of tokens that the model has.
        model_name: For error messages.

    Returns:
        The encoding.

    Raises:
        InputError: A word has no token, or an unknown one, whose probability is not that of the word.
    """
    is_unspaced = [is_unspaced_text("".join(sentence)) for sentence in document]
    segments = list(chain.from_iterable(join_sentences(document)))
    text = "".join(segments)
    encoding = tokenizer(
        text,
        add_special_tokens=False,
        split_special_tokens=True,  # A literal "<|endoftext|>" in the input is ordinary text.
        return_offsets_mapping=True,
        verbose=False,
    )
    input_ids, token_spans = encoding["input_ids"], np.array(encoding["offset_mapping"]).reshape(-1, 2)
    unk_token_id = tokenizer.unk_token_id
    for token_id, (start, end) in zip(input_ids, encoding["offset_mapping"], strict=True):
        if token_id == unk_token_id or token_id >= vocab_size:
            raise InputError(
                f"{model_name}: the vocabulary cannot represent {text[start:end]!r} in {text[:60]!r}"
            )

    # A token belongs to the word in which it ends, and a space belongs to the following word.
    word_ends = np.cumsum(list(map(len, segments)))
    offsets = np.concatenate([[0.0], np.searchsorted(token_spans[:, 1], word_ends, "right")])
    has_spaces = [segment.startswith(" ") for segment in segments[1:]]
    for index, has_space in enumerate(has_spaces, 1):
        if input_ids and not has_space:
            start, end = token_spans[min(int(offsets[index]), len(token_spans) - 1)]
            if start < word_ends[index - 1] < end:
                offsets[index] += (word_ends[index - 1] - start) / (end - start)
    if (empty_indices := np.flatnonzero(np.diff(offsets) == 0)).size:
        word = segments[empty_indices[0]].strip()
        raise InputError(f"{model_name}: the tokenizer returns no token for the word {word[:40]!r}")
    is_boundary_marked = np.array([not is_unspaced[0], *has_spaces, not is_unspaced[-1]])
    return AlignedEncoding(input_ids, offsets, is_boundary_marked, encoding.word_ids())
