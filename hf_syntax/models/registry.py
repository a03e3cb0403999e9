"""The table of supported architectures, their parser classes, and the Auto classes that select those."""

import os
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn
from transformers import (
    AutoConfig,
    BertConfig,
    DistilBertConfig,
    ModernBertConfig,
    PreTrainedConfig,
    RobertaConfig,
    XLMRobertaConfig,
)
from transformers.models.bert.modeling_bert import BertForMaskedLM, BertPooler
from transformers.models.distilbert.modeling_distilbert import DistilBertForMaskedLM
from transformers.models.modernbert.modeling_modernbert import ModernBertForMaskedLM
from transformers.models.roberta.modeling_roberta import RobertaForMaskedLM, RobertaPooler
from transformers.models.xlm_roberta.modeling_xlm_roberta import XLMRobertaForMaskedLM

from ..errors import InputError
from .encoder.model import SyntacticModel
from .parser.model import SpanParser
from .pretrained import get_hub_options


class _BertMixin:
    pooler_class: type[nn.Module] | None = BertPooler

    def compute_mlm_logits(self: Any, hidden_states: Tensor) -> Tensor:
        """Apply the pretrained masked language modeling head."""
        return self.cls(hidden_states)


class _RobertaMixin:
    pooler_class: type[nn.Module] | None = RobertaPooler

    def compute_mlm_logits(self: Any, hidden_states: Tensor) -> Tensor:
        """Apply the pretrained masked language modeling head."""
        return self.lm_head(hidden_states)


class _DistilBertMixin:
    def compute_mlm_logits(self: Any, hidden_states: Tensor) -> Tensor:
        """Apply the pretrained masked language modeling head."""
        transformed_states = self.activation(self.vocab_transform(hidden_states))
        return self.vocab_projector(self.vocab_layer_norm(transformed_states))


class _ModernBertMixin:
    def compute_mlm_logits(self: Any, hidden_states: Tensor) -> Tensor:
        """Apply the pretrained masked language modeling head."""
        return self.decoder(self.head(hidden_states))


class BertForSyntacticPretraining(_BertMixin, SyntacticModel, BertForMaskedLM):
    """BERT with its masked language modeling head, and heads for dependency arcs and labels.

    `forward` parses if it receives `word_starts`, and predicts masked tokens otherwise. The pretrained
    weights keep their names, so `AutoModel` and `AutoModelForMaskedLM` load a checkpoint without hf-syntax.
    `AutoModelForSyntacticPretraining` selects the equivalent class for other architectures.

    Args:
        config: A `BertConfig`.
        syntax_labels: The labels of each task, as from `label_vocabularies`. Defaults to
            `config.syntax_labels` or, if that is not set, to the 37 universal relations as the task `ud`.

    Examples:
        >>> from hf_syntax import BertForSyntacticPretraining
        >>> model = BertForSyntacticPretraining.from_pretrained("google-bert/bert-base-cased")
        >>> len(model.config.syntax_labels["ud"])
        37
    """

    config: BertConfig


class DistilBertForSyntacticPretraining(_DistilBertMixin, SyntacticModel, DistilBertForMaskedLM):
    """DistilBERT with dependency parsing heads. See `SyntacticModel`."""

    config: DistilBertConfig


class ModernBertForSyntacticPretraining(_ModernBertMixin, SyntacticModel, ModernBertForMaskedLM):
    """ModernBERT with dependency parsing heads. See `SyntacticModel`."""

    config: ModernBertConfig


class RobertaForSyntacticPretraining(_RobertaMixin, SyntacticModel, RobertaForMaskedLM):
    """RoBERTa with dependency parsing heads. See `SyntacticModel`."""

    config: RobertaConfig


class XLMRobertaForSyntacticPretraining(_RobertaMixin, SyntacticModel, XLMRobertaForMaskedLM):
    """XLM-RoBERTa with dependency parsing heads. See `SyntacticModel`."""

    config: XLMRobertaConfig


class BertForConstituencyParsing(_BertMixin, SpanParser, BertForMaskedLM):
    """BERT with a span labeling head. See `SpanParser`."""

    config: BertConfig


class DistilBertForConstituencyParsing(_DistilBertMixin, SpanParser, DistilBertForMaskedLM):
    """DistilBERT with a span labeling head. See `SpanParser`."""

    config: DistilBertConfig


class ModernBertForConstituencyParsing(_ModernBertMixin, SpanParser, ModernBertForMaskedLM):
    """ModernBERT with a span labeling head. See `SpanParser`."""

    config: ModernBertConfig


class RobertaForConstituencyParsing(_RobertaMixin, SpanParser, RobertaForMaskedLM):
    """RoBERTa with a span labeling head. See `SpanParser`."""

    config: RobertaConfig


class XLMRobertaForConstituencyParsing(_RobertaMixin, SpanParser, XLMRobertaForMaskedLM):
    """XLM-RoBERTa with a span labeling head. See `SpanParser`."""

    config: XLMRobertaConfig


@dataclass(frozen=True)
class Architecture:
    """The capabilities of a `model_type`, beyond those that hf-syntax has for every model.

    Attributes:
        dependency_parser: The class with dependency heads. If it is set, the encoder supports packing.
        span_parser: The class with a span head.
        has_bert_layers: Whether the layers have BERT's submodules, and the sequence classifier reads only the
            first token. `enable_last_layer_selection` requires this.
        feed_forward_path: For other encoders, the name of a layer's feed-forward module, with `{}` for the
            layer index. Its output must be added to the residual stream.
        is_set_backbone: Whether the layers use `position_ids` unchanged, and pass keyword arguments on to the
            attention function. `SETForCausalLM.from_backbone` requires this.
        accepts_tree_mask: Whether the model uses `position_ids` and a 4D attention mask unchanged, so that a
            trie of sequences can run as one sequence.
    """

    dependency_parser: type[SyntacticModel] | None = None
    span_parser: type[SpanParser] | None = None
    has_bert_layers: bool = False
    feed_forward_path: str | None = None
    is_set_backbone: bool = False
    accepts_tree_mask: bool = False


ARCHITECTURES = {
    "bert": Architecture(BertForSyntacticPretraining, BertForConstituencyParsing, has_bert_layers=True),
    "distilbert": Architecture(
        DistilBertForSyntacticPretraining,
        DistilBertForConstituencyParsing,
        feed_forward_path="transformer.layer.{}.ffn",
    ),
    "modernbert": Architecture(
        ModernBertForSyntacticPretraining, ModernBertForConstituencyParsing, feed_forward_path="layers.{}.mlp"
    ),
    "roberta": Architecture(
        RobertaForSyntacticPretraining, RobertaForConstituencyParsing, has_bert_layers=True
    ),
    "xlm-roberta": Architecture(
        XLMRobertaForSyntacticPretraining, XLMRobertaForConstituencyParsing, has_bert_layers=True
    ),
    "gpt2": Architecture(is_set_backbone=True, accepts_tree_mask=True),
    "gpt_neox": Architecture(accepts_tree_mask=True),
    "llama": Architecture(is_set_backbone=True, accepts_tree_mask=True),
    "mistral": Architecture(is_set_backbone=True),
    "opt": Architecture(accepts_tree_mask=True),
    "qwen2": Architecture(is_set_backbone=True, accepts_tree_mask=True),
    "qwen3": Architecture(is_set_backbone=True, accepts_tree_mask=True),
}


def get_architecture(config: PreTrainedConfig) -> Architecture:
    """Return the entry for `config.model_type`. An unlisted type has no capabilities."""
    return ARCHITECTURES.get(config.model_type, Architecture())


def list_model_types(capability: str) -> list[str]:
    """Return the model types whose `Architecture` sets the attribute named `capability`."""
    return [name for name, architecture in ARCHITECTURES.items() if getattr(architecture, capability)]


class _BaseAutoParsingModel:
    """Selects the model class in the attribute `capability` of a config's `Architecture`."""

    capability: ClassVar[str]

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str], *args: Any, **kwargs: Any
    ) -> Any:
        """Load a trained parser, or add an untrained head to a pretrained encoder.

        Args:
            pretrained_model_name_or_path: A directory or a Hub id.
            *args: Passed to `from_pretrained` of the model class.
            **kwargs: Passed to `from_pretrained` of the model class. `syntax_labels` or `span_labels` sets
                the labels of a new head.

        Returns:
            The model.

        Raises:
            InputError: The model type is not supported.

        Examples:
            >>> from hf_syntax import AutoModelForSyntacticPretraining
            >>> model = AutoModelForSyntacticPretraining.from_pretrained("runs/encoder")
        """
        config = kwargs.get("config")
        if not isinstance(config, PreTrainedConfig):
            config = AutoConfig.from_pretrained(
                config or pretrained_model_name_or_path, trust_remote_code=False, **get_hub_options(kwargs)
            )
        return cls.get_model_class(config).from_pretrained(pretrained_model_name_or_path, *args, **kwargs)

    @classmethod
    def from_config(cls, config: PreTrainedConfig, **kwargs: Any) -> Any:
        """Build a model with random weights.

        Args:
            config: The config of the encoder.
            **kwargs: Passed to the model class: `syntax_labels` or `span_labels`.

        Returns:
            The model.

        Raises:
            InputError: The model type is not supported.

        Examples:
            >>> from transformers import BertConfig
            >>> from hf_syntax import AutoModelForConstituencyParsing
            >>> config = BertConfig(hidden_size=24, num_hidden_layers=2, intermediate_size=48)
            >>> model = AutoModelForConstituencyParsing.from_config(config, span_labels=["NP", "S", "VP"])
        """
        return cls.get_model_class(config)(config, **kwargs)

    @classmethod
    def get_model_class(cls, config: PreTrainedConfig) -> Any:
        """Return the class for `config.model_type`, or raise `InputError` if there is none."""
        if (model_class := getattr(get_architecture(config), cls.capability)) is None:
            raise InputError(
                f"{config.name_or_path}: a {config.model_type!r} model does not support syntax heads;"
                f" supported model types: {', '.join(list_model_types(cls.capability))}"
            )
        return model_class


class AutoModelForSyntacticPretraining(_BaseAutoParsingModel):
    """Loads a masked language model with heads for dependency arcs and labels.

    It supports BERT, DistilBERT, ModernBERT, RoBERTa and XLM-RoBERTa. All classes that it selects have the
    interface of `BertForSyntacticPretraining`.

    Examples:
        >>> from hf_syntax import AutoModelForSyntacticPretraining, label_vocabularies, load_dependencies
        >>> labels = label_vocabularies(load_dependencies("en_ewt-ud-train.conllu"), ["ud"])
        >>> model = AutoModelForSyntacticPretraining.from_pretrained(
        ...     "google-bert/bert-base-cased", syntax_labels=labels
        ... )
        >>> type(model).__name__
        'BertForSyntacticPretraining'
    """

    capability = "dependency_parser"


class AutoModelForConstituencyParsing(_BaseAutoParsingModel):
    """Loads a masked language model with a head that labels spans. `ChartParser` decodes trees from it.

    It supports BERT, DistilBERT, ModernBERT, RoBERTa and XLM-RoBERTa.

    Examples:
        >>> from hf_syntax import AutoModelForConstituencyParsing
        >>> model = AutoModelForConstituencyParsing.from_pretrained("runs/parser")
        >>> "NP" in model.config.span_labels
        True
    """

    capability = "span_parser"
