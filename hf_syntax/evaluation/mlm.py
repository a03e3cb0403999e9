"""Masked language modeling perplexity, with masks that depend only on the text and a seed."""

import zlib
from collections.abc import Iterator, Sequence
from random import Random
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..errors import InputError
from ..inference.masked_lm_scorer import compute_target_losses
from ..models.encoder.model import SyntacticModel
from ..tokenization.subwords import encode_texts
from ..utils.batching import IGNORE_INDEX, iter_batch_indices
from ..utils.distributed import distributed_map
from ..utils.model_modes import use_eval_mode
from ..utils.progress import track_progress
from .perplexity import compute_perplexity


def evaluate_mlm(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    sentences: Sequence[str],
    *,
    seed: int = 0,
    progress: bool = False,
) -> dict[str, Any]:
    """Compute the exponential of the mean masked language modeling loss.

    Args:
        model: A model with a masked language modeling head.
        tokenizer: The model's tokenizer.
        sentences: Each is one input sequence.
        seed: Passed to `apply_fixed_masks`.
        progress: Whether to show a progress bar.

    Returns:
        The `perplexity`, and the numbers of `sentences` and of target tokens, `targets`.

    Raises:
        InputError: No token is selected as a target, or a sentence is too long for the model.
    """
    examples = [
        apply_fixed_masks(example["input_ids"], tokenizer, seed)
        for example in encode_texts(tokenizer, sentences)
    ]
    examples = [example for example in examples if max(example["labels"]) != IGNORE_INDEX]
    if not examples:
        raise InputError("too little text to measure perplexity: no token was selected for masking")
    max_length = max(len(example["input_ids"]) for example in examples)
    # A `SyntacticModel` splits long sequences into windows.
    if not isinstance(model, SyntacticModel) and max_length > tokenizer.model_max_length:
        raise InputError(
            f"a sentence has {max_length} tokens, more than `model_max_length` ({tokenizer.model_max_length})"
        )

    def compute_shard_losses(batches: Sequence[list[int]]) -> Iterator[float]:
        for indices in track_progress(batches, len(batches), progress, unit="batches"):
            yield compute_target_losses(model, tokenizer, [examples[index] for index in indices]).sum().item()

    with use_eval_mode(model):
        losses = distributed_map(compute_shard_losses, list(iter_batch_indices(examples, model.device.type)))
    target_count = sum(label != IGNORE_INDEX for example in examples for label in example["labels"])
    return {
        "perplexity": compute_perplexity(sum(losses), target_count),
        "sentences": len(sentences),
        "targets": target_count,
    }


def apply_fixed_masks(
    input_ids: Sequence[int], tokenizer: PreTrainedTokenizerBase, seed: int
) -> dict[str, list[int]]:
    """Apply BERT's masking deterministically.

    15% of the tokens are targets. Of those, 80% are masked, 10% are replaced at random and 10% are unchanged.

    Args:
        input_ids: One sequence. Its first and last tokens are special tokens, and are never targets.
        tokenizer: Provides the mask token and the vocabulary size.
        seed: Determines the masks, together with `input_ids`.

    Returns:
        The masked `input_ids`, and `labels` that are `IGNORE_INDEX` except at the targets.
    """
    # Python guarantees the same sequence from `random()` in every release, but PyTorch does not.
    rng = Random(zlib.crc32(f"{seed} {list(input_ids)}".encode()))
    masked_ids, labels = list(input_ids), [IGNORE_INDEX] * len(input_ids)
    for position in range(1, len(input_ids) - 1):
        if rng.random() < 0.15:
            labels[position] = input_ids[position]
            if (uniform_sample := rng.random()) < 0.8:
                masked_ids[position] = tokenizer.mask_token_id
            elif uniform_sample < 0.9:
                masked_ids[position] = int(rng.random() * tokenizer.vocab_size)
    return {"input_ids": masked_ids, "labels": labels}
