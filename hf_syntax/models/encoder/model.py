"""A masked language model with dependency parsing heads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedConfig
from transformers.utils import ModelOutput, can_return_tuple

from ...corpora.dependency.labels import SYNTAX_TASKS, UNIVERSAL_RELATIONS
from ...corpora.dependency.word_labels import WORD_COLUMNS
from ...errors import InputError
from ...tokenization.packing import Packing
from ...utils.batching import IGNORE_INDEX
from .heads import SyntaxHead, SyntaxScores
from .masked_lm import TAGGER_FORMAT_VERSION, MaskedLMWithHead, compute_mean_loss


@dataclass
class SyntacticOutput(ModelOutput):
    """The output of `SyntacticModel`.

    Attributes:
        loss: The mean loss over the targets, if `labels` were passed.
        logits: The masked language modeling logits, `(batch_size, sequence_length, vocab_size)`. With
            `labels`, only those of the targets, `(target_count, vocab_size)`.
        arc_logits: `(batch_size, word_count, 1 + word_count)`: the logit of each head. Head 0 is the root.
        heads: `(batch_size, word_count)`: the best single-root trees, if no `labels` were passed.
        label_logits: For each task in alphabetical order, `(batch_size, word_count, label_count)`: the logits
            of the arcs in `heads`.
        word_logits: Likewise for each column in `config.word_labels`.
    """

    loss: Tensor | None = None
    logits: Tensor | None = None
    arc_logits: Tensor | None = None
    heads: Tensor | None = None
    label_logits: tuple[Tensor, ...] | None = None
    word_logits: tuple[Tensor, ...] | None = None


class SyntacticModel(MaskedLMWithHead):
    """A masked language model with heads for dependency arcs and their labels.

    Args:
        config: The config of the encoder.
        syntax_labels: The labels of each task. Defaults to `config.syntax_labels` or, if that is not set, to
            the 37 universal relations as the task `ud`.
        word_labels: The labels of `upos`, `feats` and `lemma`, for those of them that the model predicts.
            Defaults to `config.word_labels`, or to none.
    """

    def __init__(
        self,
        config: PreTrainedConfig,
        syntax_labels: Mapping[str, Sequence[str]] | None = None,
        word_labels: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        super().__init__(config)
        task_labels = syntax_labels or getattr(config, "syntax_labels", None) or {"ud": UNIVERSAL_RELATIONS}
        if unknown_tasks := task_labels.keys() - set(SYNTAX_TASKS):
            raise InputError(
                f"`syntax_labels` has the unknown tasks {sorted(unknown_tasks)};"
                f" supported tasks: {', '.join(SYNTAX_TASKS)}"
            )
        # config.json is written with sorted keys, so no other order of tasks would survive saving.
        config.syntax_labels = {task: list(task_labels[task]) for task in sorted(task_labels)}
        vars(config).pop("span_labels", None)  # The checkpoint may be a span parser, whose head is dropped.
        saved_word_labels = vars(config).pop("word_labels", {})
        if column_labels := saved_word_labels if word_labels is None else word_labels:
            if unknown_columns := column_labels.keys() - WORD_COLUMNS:
                raise InputError(
                    f"`word_labels` has the unknown columns {sorted(unknown_columns)};"
                    f" supported columns: {', '.join(WORD_COLUMNS)}"
                )
            config.word_labels = {column: list(column_labels[column]) for column in sorted(column_labels)}
            config.syntax_format_version = TAGGER_FORMAT_VERSION
        self.add_head(SyntaxHead(config))

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        word_starts: Tensor | None = None,
        labels: Tensor | None = None,
        packing: Packing | None = None,
    ) -> SyntacticOutput:
        """Parse if `word_starts` is passed, and predict masked tokens otherwise.

        Args:
            input_ids: `(batch_size, sequence_length)`. A sequence that exceeds the encoder's maximum length
                is encoded in overlapping windows.
            attention_mask: `(batch_size, sequence_length)`, with 0 for padding.
            token_type_ids: `(batch_size, sequence_length)`.
            word_starts: `(batch_size, word_count)`: the index of each word's first token, or 0 for padding.
            labels: For parsing, `(batch_size, word_count, 1 + task_count)`: each word's head, then its label
                id in each task, and optionally in each column of `config.word_labels`. For masked language
                modeling, `(batch_size, sequence_length)`. The value -100 is ignored.
            packing: From `DependencyCollator` or `pack_batch`. By default it is derived on the host.

        Returns:
            A `SyntacticOutput`.

        Examples:
            >>> from transformers import AutoTokenizer
            >>> from hf_syntax import BertForSyntacticPretraining, DependencyCollator, encode_dependencies
            >>> model = BertForSyntacticPretraining.from_pretrained("runs/encoder")
            >>> tokenizer = AutoTokenizer.from_pretrained("runs/encoder")
            >>> row = {"words": ["Dogs", "bark"], "heads": [2, 0], "deprels": ["nsubj", "root"]}
            >>> examples = encode_dependencies([row], tokenizer, model.config.syntax_labels)
            >>> output = model(**DependencyCollator(tokenizer)(examples))
            >>> output.arc_logits.shape
            torch.Size([1, 2, 3])
        """
        if word_starts is None:
            return SyntacticOutput(
                **self.compute_mlm_outputs(input_ids, attention_mask, token_type_ids, labels, packing)
            )
        scores = self.compute_head_scores(input_ids, attention_mask, word_starts, token_type_ids, packing)
        if labels is not None:
            return SyntacticOutput(loss=compute_syntax_loss(scores, labels), arc_logits=scores.arcs)
        heads = scores.decode_heads()
        return SyntacticOutput(
            arc_logits=scores.arcs,
            heads=heads,
            label_logits=scores.compute_label_logits(heads),
            word_logits=tuple(map(scores.pad_words, scores.word_logits)) or None,
        )


def compute_syntax_loss(scores: SyntaxScores, labels: Tensor) -> Tensor:
    """Compute the sum of the arc loss, the label loss at the gold heads, and each loss of the tagger.

    Args:
        scores: The output of `SyntaxHead`.
        labels: `(batch_size, word_count, 1 + task_count)`, as in `SyntacticModel.forward`.

    Returns:
        A scalar. The label loss is averaged over tasks, so its weight does not depend on their number.
    """
    gold_heads, *gold_labels = labels[..., : 1 + len(scores.label_scorers)].unbind(-1)
    label_logits = scores.compute_label_logits(gold_heads.clamp(min=0))
    arc_loss = compute_mean_loss(scores.arcs, gold_heads)
    label_losses = list(map(compute_mean_loss, label_logits, gold_labels, strict=True))
    loss = arc_loss + torch.stack(label_losses).mean()
    if (word_labels := labels[..., 1 + len(gold_labels) :]).shape[-1]:
        node_labels = functional.pad(word_labels, (0, 0, 1, 0), value=IGNORE_INDEX).flatten(0, 1)[
            scores.node_indices
        ]
        loss = loss + sum(map(compute_mean_loss, scores.word_logits, node_labels.unbind(-1), strict=True))
    return loss
