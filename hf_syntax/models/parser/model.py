"""A masked language model with a head that labels every span of a sentence (Gaddy et al. 2018)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig
from transformers.utils import ModelOutput, can_return_tuple

from ...errors import InputError
from ...tokenization.packing import Packing
from ...utils.batching import IGNORE_INDEX
from ..encoder.heads import WordPooler, ZeroInitLinear, build_node_mask, compute_boundary_indices
from ..encoder.masked_lm import MaskedLMWithHead

# Saved checkpoints depend on these two constants.
SPAN_SIZE = 256
_LABEL_LOGIT_OFFSET = 6.0  # Few spans are constituents. The offset saves the steps that would learn this.

_SPAN_CHUNK_SIZE = 2**14  # A sentence of 1,000 words has 500,500 spans, each with 8 kB of activations.


@dataclass
class SpanOutput(ModelOutput):
    """The output of `SpanParser`.

    Attributes:
        loss: The loss, if `labels` were passed. For parsing, it is the summed cross-entropy of all spans,
            divided by the number of words.
        logits: The masked language modeling logits, as in `SyntacticOutput`.
        span_logits: `(span_count, 1 + label_count)`, ordered by sentence, first word and last word. Label 0
            means that the span is not a constituent.
    """

    loss: Tensor | None = None
    logits: Tensor | None = None
    span_logits: Tensor | None = None


class SpanHead(nn.Module):
    """Scores the labels in `config.span_labels` for each span, from the fenceposts at its two ends."""

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.words = WordPooler(config.num_hidden_layers)
        self.edges = nn.Linear(2 * config.hidden_size, 4 * SPAN_SIZE)
        self.norm = nn.LayerNorm(SPAN_SIZE)
        self.spans = ZeroInitLinear(SPAN_SIZE, len(config.span_labels))

    @property
    def is_trained(self) -> bool:
        """Whether the output layer differs from its zero initialization."""
        return bool(self.spans.weight.any())

    def forward(
        self,
        state_indices: Tensor,
        attention_mask: Tensor,
        word_starts: Tensor,
        all_hidden_states: Sequence[Tensor],
        packing: Packing,
    ) -> Tensor:
        """Return `span_logits` as in `SpanOutput`. The arguments are those of `SyntaxHead.forward`."""
        node_indices, node_mask = cast("Tensor", packing.node_indices), build_node_mask(word_starts)
        boundary_indices = compute_boundary_indices(state_indices, attention_mask, word_starts, node_indices)
        node_states = self.words(all_hidden_states, boundary_indices)
        # Fencepost i lies between node i and the next node. After the last word, the next node is the root.
        node_counts = node_mask.sum(1)
        root_indices = node_counts.cumsum(0) - node_counts
        next_indices = torch.arange(1, len(node_states) + 1, device=node_states.device)
        next_indices[root_indices + node_counts - 1] = root_indices
        fencepost_states = self.edges(torch.cat([node_states, node_states.index_select(0, next_indices)], 1))
        start_states, end_states = fencepost_states.chunk(2, dim=1)

        span_indices, word_count = cast("Tensor", packing.span_indices), word_starts.shape[1]
        row_indices = span_indices // word_count**2
        first_words, last_words = span_indices // word_count % word_count, span_indices % word_count
        start_indices = root_indices[row_indices] + first_words
        end_indices = root_indices[row_indices] + last_words + 1
        span_count = len(row_indices)
        if span_count <= _SPAN_CHUNK_SIZE:
            return self._score_spans(start_states, end_states, start_indices, end_indices)
        logits = node_states.new_empty(span_count, 1 + self.spans.out_features, dtype=torch.float32)
        for offset in range(0, span_count, _SPAN_CHUNK_SIZE):
            chunk = slice(offset, offset + _SPAN_CHUNK_SIZE)
            inputs = (start_states, end_states, start_indices[chunk], end_indices[chunk])
            logits[chunk] = checkpoint(self._score_spans, *inputs, use_reentrant=False)
        return logits

    def _score_spans(
        self, start_states: Tensor, end_states: Tensor, start_indices: Tensor, end_indices: Tensor
    ) -> Tensor:
        """Score spans. The states are `(fencepost_count, 2 * SPAN_SIZE)`, and the indices `(span_count,)`."""
        start_term, start_factor = start_states.index_select(0, start_indices).chunk(2, dim=1)
        end_term, end_factor = end_states.index_select(0, end_indices).chunk(2, dim=1)
        # The product models the interaction of the two fenceposts, which their sum cannot.
        features = functional.gelu(self.norm(torch.addcmul(start_term + end_term, start_factor, end_factor)))
        return functional.pad(self.spans(features).float() - _LABEL_LOGIT_OFFSET, (1, 0))


class SpanParser(MaskedLMWithHead):
    """A masked language model with a head that labels spans.

    Args:
        config: The config of the encoder.
        span_labels: The constituent labels. A unary chain is one label, such as "S VP". Defaults to
            `config.span_labels`.
    """

    scores_spans = True

    def __init__(self, config: PreTrainedConfig, span_labels: Sequence[str] | None = None) -> None:
        super().__init__(config)
        config.span_labels = list(span_labels or getattr(config, "span_labels", ()))
        if not config.span_labels:
            raise InputError(
                f"{config.name_or_path}: not a span parser, because its config has no `span_labels`;"
                " train one with `hf-syntax train-parser`"
            )
        # The checkpoint may be a dependency parser, whose head is dropped.
        for name in ("syntax_labels", "word_labels", "token_rules"):
            vars(config).pop(name, None)
        self.add_head(SpanHead(config))

    def count_targets(self, batch: Mapping[str, Tensor]) -> int:
        """Return the denominator of the loss of `batch`: the number of words, or of masked tokens."""
        name, padding_value = ("word_starts", 0) if "word_starts" in batch else ("labels", IGNORE_INDEX)
        return int((batch[name].numpy(force=True) != padding_value).sum())

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        word_starts: Tensor | None = None,
        labels: Tensor | None = None,
        packing: Packing | None = None,
    ) -> SpanOutput:
        """Label spans if `word_starts` is passed, and predict masked tokens otherwise.

        Args:
            input_ids: `(batch_size, sequence_length)`.
            attention_mask: `(batch_size, sequence_length)`, with 0 for padding.
            token_type_ids: `(batch_size, sequence_length)`.
            word_starts: `(batch_size, word_count)`: the index of each word's first token, or 0 for padding.
            labels: For parsing, `(batch_size, constituent_count, 3)`: the first word, last word and label id
                of each constituent. For masked language modeling, `(batch_size, sequence_length)`. Both are
                padded with -100.
            packing: From `DependencyCollator` or `pack_batch`. By default it is derived on the host.

        Returns:
            A `SpanOutput`.
        """
        if word_starts is None:
            return SpanOutput(
                **self.compute_mlm_outputs(input_ids, attention_mask, token_type_ids, labels, packing)
            )
        packing = self._prepare_packing(
            packing, input_ids=input_ids, attention_mask=attention_mask, word_starts=word_starts
        )
        logits = self.compute_head_scores(input_ids, attention_mask, word_starts, token_type_ids, packing)
        if labels is None:
            return SpanOutput(span_logits=logits)
        gold_label_ids = _build_gold_chart(labels, word_starts.shape[1]).flatten()[packing.span_indices]
        loss = functional.cross_entropy(logits, gold_label_ids, reduction="sum") / (word_starts > 0).sum()
        return SpanOutput(loss=loss, span_logits=logits)


def _build_gold_chart(labels: Tensor, word_count: int) -> Tensor:
    """Return the label id of each first and last word, `(batch_size, word_count * word_count)`."""
    first_words, last_words, label_ids = labels.unbind(2)
    cell_count = word_count**2  # Padding is written to one further column.
    cell_indices = torch.where(first_words != IGNORE_INDEX, first_words * word_count + last_words, cell_count)
    return labels.new_zeros(len(labels), cell_count + 1).scatter(1, cell_indices, label_ids)[:, :-1]
