"""The interface of the word scorers, and the parts that those of SET and its baselines share.

A token such as " cat" also signals that the previous word has ended. With `word_boundaries`, the probability
of that boundary counts toward the previous word (Pimentel and Meister 2024; Oh and Schuler 2024). The
correction does not change the log-probability of a sentence.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ..models.language_model import SETForCausalLM
from ..tokenization.tree_actions import TreeActionTokenizer
from .measures import MeasureSettings
from .search.probe import STATE_MEASURES, StateProbe
from .search.settings import BeamSettings
from .span_parser import ScoredTree

# These bound the memory. The common prefixes within a batch are computed once.
DOCUMENT_BATCH_SIZE = 256
MAX_BATCH_WORDS = 16_384
_ACCELERATOR_BATCH_FACTOR = 64

WordDocument = Sequence[Sequence[str]]  # The words of each sentence.


class WordScores(NamedTuple):
    """The log-probabilities of one sentence, in nats.

    Attributes:
        word_log_probs: The log-probability of each word, conditioned on the preceding words.
        sentence_log_prob: That of the sentence. It includes the final closing nonterminals or `</s>`,
            if the model generates them.
        trees: The trees in the final beam, best first, if the model generates trees.
        measures: For each requested measure but surprisal, its value at each word.
    """

    word_log_probs: list[float]
    sentence_log_prob: float
    trees: Sequence[ScoredTree] = ()
    measures: Mapping[str, Sequence[Any]] = frozendict()


class WordScorer(Protocol):
    """The interface through which `Scorer` and the benchmarks use a language model."""

    def score_documents(self, documents: Iterable[WordDocument]) -> Iterator[WordScores]:
        """Score each sentence, conditioned on the preceding sentences of its document.

        Args:
            documents: For each document, the words of each sentence, as from `Scorer.get_model_input`.

        Yields:
            The scores of each sentence, in the order of the input.
        """


def convert_to_list(values: np.ndarray) -> list[Any]:
    """Convert `(word_count,)` values to floats, and `(word_count, size)` values to arrays."""
    return values.tolist() if values.ndim == 1 else list(values)


def make_probe(model: SETForCausalLM, measures: MeasureSettings) -> StateProbe | None:
    """Return the probe that `measures` need, if they need one."""
    return None if set(measures.names).isdisjoint(STATE_MEASURES) else StateProbe(model, measures)


def iter_batches(
    documents: Iterable[WordDocument], model: SETForCausalLM, measures: MeasureSettings, word_beam: int = 1
) -> Iterator[Sequence[WordDocument]]:
    """Group `documents`. A batch ends when it reaches the limit on documents or that on words."""
    # An accelerator takes larger batches, unless each word needs much memory for its results.
    is_small = model.device.type == "cpu" or "hidden_state" in measures.names
    factor = 1 if is_small else max(_ACCELERATOR_BATCH_FACTOR // -(-word_beam // BeamSettings.word_beam), 1)
    batch: list[WordDocument] = []
    word_count = 0
    for document in documents:
        batch.append(document)
        word_count += sum(map(len, document))
        if len(batch) == factor * DOCUMENT_BATCH_SIZE or word_count >= factor * MAX_BATCH_WORDS:
            yield batch
            batch, word_count = [], 0
    if batch:
        yield batch


def make_word_end_mask(model: SETForCausalLM, tokenizer: TreeActionTokenizer) -> Tensor:
    """Return `(vocab_size,)`: 1 for the tokens that signal the end of the previous word, and 0 otherwise."""
    mask = torch.zeros(model.config.vocab_size, dtype=torch.float32)
    mask[tokenizer.word_end_ids] = 1.0
    return mask.to(model.device)
