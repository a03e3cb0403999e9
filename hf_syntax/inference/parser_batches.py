"""Run a parser's encoder and head on batches of sentences of similar length."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from ..models.encoder.masked_lm import MaskedLMWithHead
from ..tokenization.parsing import DependencyCollator
from ..tokenization.subwords import encode_words
from ..utils.batching import iter_batch_indices
from ..utils.progress import track_progress
from ..utils.transfers import move_to_device


class ScoredBatch(NamedTuple):
    """A batch whose forward pass is queued on the model's device.

    Attributes:
        indices: The index of each row's sentence.
        inputs: The packed batch, on the device.
        scores: The output of the model's `syntax_head`.
    """

    indices: list[int]
    inputs: dict[str, Any]
    scores: Any


def iter_scored_batches(
    model: MaskedLMWithHead,
    tokenizer: PreTrainedTokenizerBase,
    sentences: Sequence[Sequence[str]],
    *,
    progress: bool = False,
) -> Iterator[ScoredBatch]:
    """Score the words of `sentences`, longest first. This never waits for the device."""
    examples, collator, device = (
        encode_words(tokenizer, sentences),
        DependencyCollator(tokenizer),
        model.device,
    )
    batches = list(iter_batch_indices(examples, device.type))
    for indices in track_progress(batches, len(batches), progress, unit="batches"):
        batch = model.pack_batch(collator.pad_examples([examples[index] for index in indices]))
        inputs = move_to_device(batch, device)
        yield ScoredBatch(indices, inputs, model.compute_head_scores(**inputs))
