"""The base class of the parsers: a masked language model with a syntax head, run on packed batches."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig, initialization

from ...tokenization.packing import Packing, add_packing
from ...utils.batching import IGNORE_INDEX
from ...utils.cpu_kernels import enable_fast_dropout, enable_fast_linear
from ..pretrained import PreTrainedModelWithCard, check_format_version
from .attention import PACKED_ATTENTION
from .heads import WordPooler, ZeroInitLinear
from .packing import (
    encode_selected_tokens,
    get_attention_implementation,
    get_position_range,
    run_encoder,
)
from .selection import enable_last_layer_selection

FORMAT_VERSION = 1
TAGGER_FORMAT_VERSION = 2  # of a dependency parser that has `word_labels`


class MaskedLMWithHead(PreTrainedModelWithCard):
    """Adds a `syntax_head` to the `...ForMaskedLM` class that follows it in a model's base classes.

    The pretrained weights keep their names, so the classes of transformers load a checkpoint unchanged.

    Attributes:
        scores_spans: Whether `syntax_head` needs `span_indices`.
        pooler_class: The architecture's pooler, if its sequence classifier uses one.
        compute_mlm_logits: The pretrained head, from `(..., hidden_size)` to `(..., vocab_size)`.
    """

    accepts_loss_kwargs = False  # The loss is a mean, so Trainer must scale it for gradient accumulation.
    scores_spans = False
    pooler_class: type[nn.Module] | None = None
    compute_mlm_logits: Callable[[Tensor], Tensor]

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        check_format_version(config, TAGGER_FORMAT_VERSION)
        config.syntax_format_version = FORMAT_VERSION

    def add_head(self, head: nn.Module) -> None:
        """Set `syntax_head` and initialize the weights. A subclass calls this at the end of `__init__`."""
        self.syntax_head = head
        if self.pooler_class:
            # Masked language models omit the pooler, but sequence classifiers need its pretrained weights.
            self.base_model.pooler = self.pooler_class(self.config)
        if get_attention_implementation(self) == "sdpa":
            self.base_model.set_attn_implementation(PACKED_ATTENTION)
        if hasattr(self.base_model, "encoder"):  # Of the supported models, those with BERT's layers
            enable_last_layer_selection(self.base_model)
        enable_fast_dropout(self)
        enable_fast_linear(self)
        self.post_init()

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """Save the model, with the current weight names by default.

        Trainer does not restore weights with legacy names, such as `LayerNorm.gamma`, when it resumes.
        """
        super().save_pretrained(save_directory, *args, **{"save_original_format": False, **kwargs})

    def pack_batch(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Add the index tensors that `forward` would otherwise derive by copying the batch to the host.

        `RetentionTrainer` calls this before it moves a batch to the device.

        Args:
            batch: The arguments of `forward`, from any collator.

        Returns:
            A copy of `batch` with a valid `packing`.

        Examples:
            >>> from transformers import AutoTokenizer, DataCollatorForLanguageModeling
            >>> from hf_syntax import AutoModelForSyntacticPretraining
            >>> model = AutoModelForSyntacticPretraining.from_pretrained("runs/encoder")
            >>> tokenizer = AutoTokenizer.from_pretrained("runs/encoder")
            >>> batch = DataCollatorForLanguageModeling(tokenizer)([tokenizer("Dogs bark.")])
            >>> loss = model(**model.pack_batch(batch)).loss
        """
        return add_packing(batch, len(get_position_range(self.base_model)), with_spans=self.scores_spans)

    def compute_head_scores(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        word_starts: Tensor,
        token_type_ids: Tensor | None = None,
        packing: Packing | None = None,
    ) -> Any:
        """Run the encoder and `syntax_head`.

        Args:
            input_ids: `(batch_size, sequence_length)`.
            attention_mask: `(batch_size, sequence_length)`, or None if there is no padding.
            word_starts: `(batch_size, word_count)`: the index of each word's first token, or 0 for padding.
            token_type_ids: `(batch_size, sequence_length)`.
            packing: From `pack_batch`. By default it is derived.

        Returns:
            The output of `syntax_head`.
        """
        packing = self._prepare_packing(
            packing, input_ids=input_ids, attention_mask=attention_mask, word_starts=word_starts
        )
        all_hidden_states, state_indices = run_encoder(self.base_model, input_ids, token_type_ids, packing)
        attention_mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        return self.syntax_head(state_indices, attention_mask, word_starts, all_hidden_states, packing)

    def compute_mlm_outputs(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        token_type_ids: Tensor | None,
        labels: Tensor | None,
        packing: Packing | None = None,
    ) -> dict[str, Any]:
        """Run the encoder and the masked language modeling head.

        Args:
            input_ids: `(batch_size, sequence_length)`.
            attention_mask: `(batch_size, sequence_length)`, or None if there is no padding.
            token_type_ids: `(batch_size, sequence_length)`, or None.
            labels: `(batch_size, sequence_length)`, with -100 for tokens that are not targets, or None.
            packing: From `pack_batch`. By default it is derived.

        Returns:
            `logits` for all tokens or, with `labels`, the `loss` and the `logits` of the targets only.
        """
        packing = self._prepare_packing(
            packing, input_ids=input_ids, attention_mask=attention_mask, labels=labels
        )
        if labels is None or (target_indices := packing.target_indices) is None:
            all_hidden_states, state_indices = run_encoder(
                self.base_model, input_ids, token_type_ids, packing
            )
            return {"logits": self.compute_mlm_logits(all_hidden_states[-1][state_indices])}
        target_states = encode_selected_tokens(
            self.base_model, input_ids, token_type_ids, packing, target_indices
        )
        logits = self.compute_mlm_logits(target_states)
        return {"loss": compute_mean_loss(logits, labels.flatten()[target_indices]), "logits": logits}

    def _prepare_packing(self, packing: Packing | None, **inputs: Tensor | None) -> Packing:
        return self.pack_batch({**inputs, "packing": packing})["packing"]

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, ZeroInitLinear | WordPooler):
            for weight in module.parameters():
                initialization.zeros_(weight)


def compute_mean_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the mean cross-entropy, which is 0 instead of NaN if all `targets` are `IGNORE_INDEX`."""
    total_loss = functional.cross_entropy(logits.flatten(0, -2).float(), targets.flatten(), reduction="sum")
    return total_loss / (targets != IGNORE_INDEX).sum().clamp(min=1)
