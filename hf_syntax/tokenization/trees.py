"""Encode and collate constituency treebanks for SET and its baselines."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import torch

from ..corpora.constituency.brackets import get_words, parse_tree
from ..errors import InputError
from ..models.set.configuration_set import UNSEGMENTED, SETConfig
from ..models.set.frozen import BackboneStates
from ..models.set.packing import pack_batch, shift_labels
from ..models.set.transitions import TransitionSystem
from ..utils.batching import IGNORE_INDEX
from ..utils.transfers import get_default_device
from .tree_actions import DOCUMENT_LABEL, TreeActionTokenizer


def encode_trees(
    trees: Iterable[Mapping[str, Any]],
    tokenizer: TreeActionTokenizer,
    architecture: str = "set",
    *,
    documents: bool = False,
    max_pieces: int | None = None,
) -> list[dict[str, Any]]:
    """Encode a constituency treebank as examples for `TreeCollator`.

    Args:
        trees: Rows with `tree` and, for `documents`, with `document`, as from `load_trees`. With natural
            spacing, a row's `text` is used if it has one.
        tokenizer: The model's tokenizer.
        architecture: The model's `config.architecture`. For "txl-words", only the words are encoded.
        documents: Whether consecutive rows of one document form one example: a `(DOC ...)` tree or, for
            "txl-words" and in left-corner order, the sentences with `</s>` after each.
        max_pieces: The maximum number of subword tokens in an example, such as `model.config.max_pieces`. A
            longer document is split between sentences.

    Returns:
        The examples, each with `input_ids`.

    Raises:
        InputError: A tree is malformed, or a sentence has more than `max_pieces` subword tokens.

    Examples:
        >>> from hf_syntax import TreeActionTokenizer, encode_trees
        >>> tokenizer = TreeActionTokenizer.from_pretrained("runs/set")
        >>> (example,) = encode_trees([{"tree": "(S (NP the market) (VP rose))"}], tokenizer)
        >>> tokenizer.decode(example["input_ids"])
        '<s> (S (NP the market NP) (VP rose VP) S)'
    """
    return list(iter_examples(trees, tokenizer, architecture, documents=documents, max_pieces=max_pieces))


def iter_examples(
    trees: Iterable[Mapping[str, Any]],
    tokenizer: TreeActionTokenizer,
    architecture: str,
    *,
    documents: bool,
    max_pieces: int | None,
) -> Iterator[dict[str, Any]]:
    """Yield the examples of `encode_trees` one at a time. The arguments are the same."""
    for _, rows in groupby(trees, lambda row: row["document"] if documents else object()):
        sentences = (_encode_sentence(row, tokenizer, architecture, max_pieces) for row in rows)
        for chunk in _split_document(sentences, max_pieces):
            input_ids = [tokenizer.bos_token_id, *chunk]
            if documents and architecture != "txl-words" and not tokenizer.is_left_corner:
                _, opening_id, *_, closing_id = tokenizer.encode_tree(f"({DOCUMENT_LABEL} a)")
                input_ids = [input_ids[0], opening_id, *chunk, closing_id]
            yield {"input_ids": np.array(input_ids, dtype=np.int32)}


def _encode_sentence(
    row: Mapping[str, Any], tokenizer: TreeActionTokenizer, architecture: str, max_pieces: int | None
) -> tuple[list[int], int]:
    """Return the ids after `<s>`, and the number of subword tokens among them."""
    if architecture == "txl-words":
        _, *input_ids = tokenizer.encode_words(get_words(parse_tree(row["tree"])))
    else:
        _, *input_ids = tokenizer.encode_tree(row["tree"], row.get("text"))
    added_ids = {*tokenizer.brackets, tokenizer.eos_token_id}
    token_count = sum(token_id not in added_ids for token_id in input_ids)
    if max_pieces and token_count > max_pieces:
        start = " ".join(get_words(parse_tree(row["tree"])))[:40]
        raise InputError(
            f"the sentence that starts with {start!r} has {token_count:,} subword tokens,"
            f" but the backbone reads at most {max_pieces:,} (`max_pieces`)"
        )
    return input_ids, token_count


def _split_document(
    sentences: Iterable[tuple[list[int], int]], max_pieces: int | None
) -> Iterator[list[int]]:
    """Concatenate runs of consecutive `sentences` with at most `max_pieces` subword tokens in total."""
    chunk: list[int] = []
    chunk_length = 0
    for input_ids, token_count in sentences:
        if max_pieces and chunk_length + token_count > max_pieces:
            yield chunk
            chunk, chunk_length = [], 0
        chunk += input_ids
        chunk_length += token_count
    yield chunk


@dataclass
class TreeCollator:
    """Pads `input_ids` to a batch, uses them as the `labels`, and runs the transition system on them.

    Args:
        tokenizer: The model's tokenizer.
        loss_only: Passed to the model, which then returns no logits. Set it to False if `compute_metrics`
            needs them.
        config: The model's config. By default, a SET with the default segment length is assumed. Another
            model gives the same results, but has to run the transition system again.
        device_type: The type of the model's device. Defaults to the accelerator, if there is one.

    Examples:
        >>> from hf_syntax import TreeActionTokenizer, TreeCollator
        >>> collator = TreeCollator(TreeActionTokenizer.from_pretrained("runs/set"))
        >>> collator([{"input_ids": [1, 5]}, {"input_ids": [1, 6, 7]}])["labels"].tolist()
        [[1, 5, -100], [1, 6, 7]]
    """

    tokenizer: TreeActionTokenizer
    loss_only: bool = True
    config: SETConfig | None = None
    device_type: str = field(default_factory=lambda: get_default_device().type)

    @cached_property
    def system(self) -> TransitionSystem:
        """The transition system of `config`, or the default one for `tokenizer`."""
        system = TransitionSystem.from_config(self.config or SETConfig.for_tokenizer(self.tokenizer))
        if self.config or not self.tokenizer.has_backbone_vocabulary:
            return system
        system = replace(system, subword_count=system.pad_id)
        if self.tokenizer.has_natural_spacing:
            return system
        lengths: dict[str, Any] = {"segment_length": UNSEGMENTED, "history_length": UNSEGMENTED}
        return replace(system, has_history=True, **lengths)

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Return right-padded `input_ids`, `attention_mask` and `labels`, `packed_batch` and `loss_only`.

        If the examples have the cached `backbone_states` of a frozen backbone, so does the batch.
        """
        lengths = np.array([len(example["input_ids"]) for example in examples])
        attention_mask = np.arange(lengths.max()) < lengths[:, None]
        padded_ids = np.full(attention_mask.shape, self.system.pad_id, dtype=np.int64)
        padded_ids[attention_mask] = np.concatenate([example["input_ids"] for example in examples])
        input_ids = torch.tensor(padded_ids)
        targets = shift_labels(self.system, input_ids, input_ids)
        batch = {
            "input_ids": torch.from_numpy(padded_ids),
            "attention_mask": torch.from_numpy(attention_mask),
            "labels": torch.from_numpy(np.where(attention_mask, padded_ids, IGNORE_INDEX)),
            "packed_batch": pack_batch(self.system, input_ids, targets, self.device_type),
            "loss_only": self.loss_only,
        }
        if "backbone_states" in examples[0]:
            batch["backbone_states"] = BackboneStates.concatenate(
                [example["backbone_states"] for example in examples]
            )
        return batch
