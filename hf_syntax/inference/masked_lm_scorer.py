"""Compute the pseudo-log-likelihood of each word with a masked language model."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, batched, islice, pairwise
from math import ceil

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..models.encoder.model import SyntacticModel
from ..tokenization.parsing import DependencyCollator
from ..tokenization.word_offsets import AlignedEncoding, encode_aligned_document
from ..utils.batching import IGNORE_INDEX, iter_batch_indices
from ..utils.model_modes import check_finite, use_eval_mode
from ..utils.windows import get_window_size
from .measures import PSEUDO_LOG_LIKELIHOOD
from .word_scorers import DOCUMENT_BATCH_SIZE, WordDocument, WordScores

_EXAMPLE_BATCH_SIZE = 4096  # The masked copies that exist at a time, and are sorted by length.
_SPECIAL_TOKEN_COUNT = 2


class MaskedLMWordScorer:
    """A `WordScorer` that masks each token with the later tokens of its word (Kauf and Ivanova 2023).

    Its input words are segments, as for `CausalLMWordScorer`. A sentence sees the preceding sentences of its
    document, but not the later ones.

    Args:
        model: A masked language model.
        tokenizer: The model's tokenizer, which must return offsets.
    """

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self.model, self.tokenizer = model, tokenizer
        # RoBERTa's config counts position ids that it does not use.
        padding_id = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", None)
        unused_count = 0 if padding_id is None else padding_id + 1
        max_length = min(get_window_size(model.config) - unused_count, tokenizer.model_max_length)
        self.window_size = max_length - _SPECIAL_TOKEN_COUNT

    def score_documents(self, documents: Iterable[WordDocument]) -> Iterator[WordScores]:
        """Yield the scores of each sentence of `documents`. See `WordScorer`."""
        vocab_size = len(self.model.get_input_embeddings().weight)
        for batch in batched(documents, DOCUMENT_BATCH_SIZE, strict=False):
            encodings = [
                encode_aligned_document(self.tokenizer, document, vocab_size, self.model.name_or_path)
                for document in batch
            ]
            boundaries = [list(accumulate(map(len, document), initial=0)) for document in batch]
            token_log_probs = self._iter_log_probs(
                example
                for encoding, word_indices in zip(encodings, boundaries, strict=True)
                for example in self._iter_examples(encoding, word_indices)
            )
            for encoding, word_indices in zip(encodings, boundaries, strict=True):
                values = np.fromiter(islice(token_log_probs, len(encoding.input_ids)), float)
                word_log_probs = encoding.sum_by_word(values).tolist()
                for start, end in pairwise(word_indices):
                    log_probs = word_log_probs[start:end]
                    yield WordScores(log_probs, sum(log_probs), (), {PSEUDO_LOG_LIKELIHOOD: log_probs})

    def _iter_examples(
        self, encoding: AlignedEncoding, word_indices: Sequence[int]
    ) -> Iterator[dict[str, list[int]]]:
        """Yield a masked copy for each token. Beyond `window_size`, it has the tokens around that one."""
        tokenizer, size = self.tokenizer, self.window_size
        mask_id, cls_id, sep_id = tokenizer.mask_token_id, tokenizer.cls_token_id, tokenizer.sep_token_id
        for first, sentence_end in pairwise(map(ceil, encoding.boundary_offsets[word_indices])):
            for target in range(first, sentence_end):
                end = min(max(target + size // 2 + 1, size), sentence_end)
                start = max(end - size, 0)
                input_ids = [cls_id, *encoding.input_ids[start:end], sep_id]
                labels = [IGNORE_INDEX] * len(input_ids)
                labels[1 + target - start], index = encoding.input_ids[target], target
                while index < end and encoding.pretoken_ids[index] == encoding.pretoken_ids[target]:
                    input_ids[1 + index - start] = mask_id
                    index += 1
                yield {"input_ids": input_ids, "labels": labels}

    def _iter_log_probs(self, examples: Iterable[dict[str, list[int]]]) -> Iterator[float]:
        for chunk in batched(examples, _EXAMPLE_BATCH_SIZE, strict=False):
            losses = torch.zeros(len(chunk), device=self.model.device)
            with use_eval_mode(self.model):
                for indices in iter_batch_indices(chunk, self.model.device.type):
                    batch = [chunk[index] for index in indices]
                    losses[indices] = compute_target_losses(self.model, self.tokenizer, batch)
            yield from check_finite(-losses).tolist()


def compute_target_losses(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, examples: Sequence[dict[str, list[int]]]
) -> Tensor:
    """Return the `(target_count,)` cross-entropy of the `labels` of one batch that are not ignored."""
    collator = DependencyCollator(tokenizer)
    batch = collator(examples) if isinstance(model, SyntacticModel) else collator.pad_examples(examples)
    batch = {name: tensor.to(model.device) for name, tensor in batch.items()}
    logits, is_target = model(**batch).logits, batch["labels"] != IGNORE_INDEX
    if logits.ndim == 3:  # A `SyntacticModel` returns only the targets' logits, and other models return all.
        logits = logits[is_target]
    return functional.cross_entropy(logits.float(), batch["labels"][is_target], reduction="none")
