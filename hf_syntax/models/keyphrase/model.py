"""A span classifier on the attention maps of a frozen encoder's lowest layers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoConfig, AutoModel, PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from ...utils.cpu_kernels import FastDropout
from ..pretrained import PreTrainedModelWithCard, check_format_version

FORMAT_VERSION = 1
_MAX_WINDOW = 64
_FEATURE_SIZE = 16
_CONVOLUTION_MARGIN = 2  # Two unpadded 2 x 2 convolutions shorten each side of their input by this much.


class SpanClassifier(nn.Module):
    """A small CNN that classifies a span by its crop: the attention among the span's tokens.

    Args:
        channels: The number of attention maps.
        max_width: The maximum number of tokens in a span.
    """

    def __init__(self, channels: int, max_width: int) -> None:
        super().__init__()
        self.channels, self.max_width = channels, max_width
        self.convolutions = nn.Sequential(
            nn.Conv2d(channels, _FEATURE_SIZE, 2),
            nn.ReLU(),
            nn.Conv2d(_FEATURE_SIZE, _FEATURE_SIZE, 2),
            nn.ReLU(),
        )
        self.dropout = FastDropout(0.2)
        self.output = nn.Linear(_FEATURE_SIZE * (max_width - _CONVOLUTION_MARGIN) ** 2, 1)

    def reset_parameters(self) -> None:
        """Reinitialize all layers."""
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                layer.reset_parameters()

    def forward(self, crops: Sequence[Tensor]) -> Tensor:
        """Classify spans as if their crops were zero-padded to `max_width`.

        All cells that cover only padding have the same features, which are therefore computed once.

        Args:
            crops: For each span width, `(span_count, width, width, channels)`.

        Returns:
            The concatenated logits, `(total_span_count,)`.
        """
        output_width = self.max_width - _CONVOLUTION_MARGIN
        padding_features = self._compute_features(crops[0].new_zeros(1, 1, 1, self.channels))
        logits = []
        for group in crops:
            group_features = self._compute_features(group)
            features = padding_features.repeat(len(group), output_width, output_width, 1)
            features[:, : group_features.shape[1], : group_features.shape[2]] = group_features
            logits.append(self.output(self.dropout(features.flatten(1)))[:, 0])
        return torch.cat(logits)

    def _compute_features(self, crops: Tensor) -> Tensor:
        margin = min(_CONVOLUTION_MARGIN, self.max_width - crops.shape[1])
        padded_crops = functional.pad(crops, (0, 0, 0, margin, 0, margin))
        return self.convolutions(padded_crops.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class KeyphraseConfig(PreTrainedConfig):
    """The configuration of a `KeyphraseTagger`.

    Args:
        encoder_config: The config of the encoder as a dict, reduced to the layers that the tagger reads.
        max_words: The maximum number of words in a phrase. The minimum is 2.
        max_pieces: The maximum number of subword tokens in a phrase.
        window: The maximum number of a sentence's tokens that the encoder reads in one sequence.
        threshold: The probability that a span must exceed to be a phrase.

    Examples:
        >>> from hf_syntax import KeyphraseConfig
        >>> config = KeyphraseConfig.from_pretrained("runs/keyphrases", threshold=0.5)
        >>> config.max_words, config.threshold
        (5, 0.5)
    """

    model_type = "ucphrase"

    encoder_config: dict[str, Any] = field(default_factory=lambda: {"model_type": "bert"})
    max_words: int = 5
    max_pieces: int = 10
    window: int = _MAX_WINDOW
    threshold: float = 0.9
    syntax_format_version: int = FORMAT_VERSION


@dataclass
class KeyphraseOutput(ModelOutput):
    """The output of `KeyphraseTagger`.

    Attributes:
        loss: The mean binary cross-entropy, if `labels` were passed.
        logits: `(span_count,)`: the logit that each span is a phrase.
    """

    loss: Tensor | None = None
    logits: Tensor | None = None


class KeyphraseTagger(PreTrainedModelWithCard):
    """A frozen encoder, and a classifier that recognizes phrases in its attention maps (UCPhrase).

    `forward` runs only the classifier. To tag text, use the `keyphrase-extraction` pipeline.

    Args:
        config: The configuration.

    Examples:
        >>> from transformers import AutoTokenizer, pipeline
        >>> from hf_syntax import KeyphraseTagger
        >>> model = KeyphraseTagger.from_pretrained("runs/keyphrases")
        >>> tokenizer = AutoTokenizer.from_pretrained("runs/keyphrases")
        >>> extract = pipeline("keyphrase-extraction", model=model, tokenizer=tokenizer)
        >>> phrases = extract("Every laser diode emits coherent light.")
    """

    config: KeyphraseConfig
    accepts_loss_kwargs = False  # The loss is a mean, so Trainer must scale it for gradient accumulation.

    def __init__(self, config: KeyphraseConfig) -> None:
        super().__init__(config)
        check_format_version(config, FORMAT_VERSION)
        encoder_config = AutoConfig.for_model(**config.encoder_config)
        # Only eager attention returns attention maps.
        self.encoder = AutoModel.from_config(encoder_config, attn_implementation="eager")
        self.encoder.requires_grad_(False).eval()
        map_count = encoder_config.num_hidden_layers * encoder_config.num_attention_heads
        self.classifier = SpanClassifier(map_count, config.max_pieces)
        self.post_init()

    @classmethod
    def from_encoder(cls, encoder: PreTrainedModel) -> Self:
        """Build an untrained tagger on a copy of `encoder`.

        Args:
            encoder: A base model. The tagger reads all of its layers.

        Returns:
            The tagger, on the CPU.

        Examples:
            >>> from transformers import AutoModel
            >>> from hf_syntax import KeyphraseTagger
            >>> encoder = AutoModel.from_pretrained("google-bert/bert-base-cased", num_hidden_layers=3)
            >>> tagger = KeyphraseTagger.from_encoder(encoder)
        """
        # The tagger's config records the dtype and the version, and `_name_or_path` may be a private path.
        excluded_keys = ("dtype", "transformers_version", "_name_or_path")
        encoder_config = {
            key: value for key, value in encoder.config.to_dict().items() if key not in excluded_keys
        }
        # [CLS] takes one position, and RoBERTa does not use its first two.
        window = min(_MAX_WINDOW, encoder_config.get("max_position_embeddings", 512) - 3)
        token_ids = {key: encoder_config.get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
        tagger = cls(KeyphraseConfig(encoder_config=encoder_config, window=window, **token_ids))
        tagger.encoder.load_state_dict(encoder.state_dict())
        return tagger

    def forward(self, crops: Sequence[Tensor], labels: Tensor | None = None) -> KeyphraseOutput:
        """Classify spans by their attention crops.

        Args:
            crops: For each span width, `(span_count, width, width, num_hidden_layers * num_attention_heads)`.
            labels: `(total_span_count,)`, with 1 for a phrase and 0 for any other span.

        Returns:
            A `KeyphraseOutput`, with the spans in the order of `crops`.

        Examples:
            >>> import torch
            >>> from hf_syntax import KeyphraseTagger
            >>> model = KeyphraseTagger.from_pretrained("runs/keyphrases")
            >>> model([torch.rand(4, 2, 2, model.classifier.channels)]).logits.shape
            torch.Size([4])
        """
        logits = self.classifier(crops).float()
        if labels is None:
            return KeyphraseOutput(logits=logits)
        return KeyphraseOutput(functional.binary_cross_entropy_with_logits(logits, labels.float()), logits)

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Conv2d | nn.Linear):
            module.reset_parameters()
