"""The configuration of SET."""

from typing import Any, Self

from huggingface_hub.dataclasses import strict
from transformers import PreTrainedConfig

ARCHITECTURES = ("set", "txl-trees", "txl-words")
ACTION_ORDERS = ("top-down", "left-corner")
FORMAT_VERSION = 3
UNSEGMENTED = 2**30
_SIZES = (
    *("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"),
    *("segment_length", "num_token_classes"),
)
_COUNTS = ("unrestricted_heads", "max_relative_position", "max_stack_memory", "history_length")


@strict
class SETConfig(PreTrainedConfig):
    """The configuration of `SETModel` and `SETForCausalLM`.

    Create one with `for_tokenizer` or `for_backbone`, which set the arguments from `action_order` on.

    Args:
        architecture: "set" uses stack/compose attention. The baselines are Transformer-XL models over the
            same actions ("txl-trees") or over words only ("txl-words").
        hidden_size: The size of the embeddings and of the hidden states.
        num_hidden_layers: The number of layers.
        num_attention_heads: The number of attention heads in each layer.
        intermediate_size: The inner size of the feed-forward networks.
        unrestricted_heads: The number of heads in each layer of a SET that attend to all earlier positions,
            by linear distance, instead of to the stack.
        dropout: The dropout probability.
        layer_norm_eps: The epsilon of the layer normalizations.
        segment_length: The number of positions after which backpropagation is truncated.
        history_length: The number of positions from earlier segments that unrestricted heads and the
            baselines attend to. Defaults to `segment_length`.
        max_stack_memory: The maximum number of stack entries, from the top, that are carried over to the next
            segment. Defaults to all.
        max_relative_position: The value at which differences in tree depth are clipped.
        trained_on_documents: Whether the model was trained on documents instead of single sentences.
        backbone: The config, as a dict, of the pretrained model whose layers replace the Transformer-XL
            layers. Its token ids come first, and the added tokens start at `pad_token_id`.
        carries_last_piece: Whether a backbone's input for a nonterminal includes the embedding of the last
            subword token before it.
        frozen_backbone: The `name`, `revision` and sizes of the pretrained model on whose states the
            Transformer-XL layers are conditioned. `SETForCausalLM.from_frozen_backbone` sets it.
        num_token_classes: The number of soft classes through which a frozen backbone's distribution is
            reweighted.
        feature_dropout: The dropout probability of each feature of a frozen backbone's states.
        action_order: With "top-down", a nonterminal opens before its first child. With "left-corner", it
            opens after that child, and `</s>` follows each tree.
        continuation_mask: For a backbone's tokens in left-corner order, which ones continue a word: a bit
            mask in Base64.
        vocab_size: The number of tokens, including nonterminals and special tokens.
        first_word_id: The lowest id of a word-initial token. Subword tokens with lower ids continue a word.
        word_marker_id: The id of the word-initial token that has no characters, if there is one.
        first_opening_id: The lowest id of an opening nonterminal. The closing nonterminals follow the opening
            ones, in the same order.
        num_phrase_labels: The number of nonterminal labels.

    Examples:
        >>> from hf_syntax import SETConfig
        >>> config = SETConfig.from_pretrained("runs/set")
        >>> config.architecture
        'set'
    """

    model_type = "set"
    keys_to_ignore_at_inference = ["cache"]  # noqa: RUF012

    architecture: str = "set"
    hidden_size: int = 256
    num_hidden_layers: int = 4
    num_attention_heads: int = 4
    intermediate_size: int = 1024
    unrestricted_heads: int = 0
    dropout: float | int = 0.1
    layer_norm_eps: float = 1e-5
    segment_length: int = 256
    history_length: int | None = None
    max_stack_memory: int | None = None
    max_relative_position: int = 62
    trained_on_documents: bool = False
    backbone: dict[str, Any] | None = None
    carries_last_piece: bool = False
    frozen_backbone: dict[str, Any] | None = None
    num_token_classes: int = 64
    feature_dropout: float | int = 0.2

    action_order: str = "top-down"
    continuation_mask: str | None = None
    vocab_size: int = 4096
    first_word_id: int = 4
    word_marker_id: int | None = None
    first_opening_id: int = 0
    num_phrase_labels: int = 0
    pad_token_id: int = 0
    bos_token_id: int = 1
    eos_token_id: int = 2
    tie_word_embeddings: bool = True
    syntax_format_version: int = FORMAT_VERSION

    @classmethod
    def for_tokenizer(cls, tokenizer: Any, **settings: Any) -> Self:
        """Create the config of a model that is trained from scratch.

        Args:
            tokenizer: The `TreeActionTokenizer` whose ids the model reads.
            **settings: Other arguments of `SETConfig`.

        Returns:
            The config.

        Examples:
            >>> from hf_syntax import SETConfig, TreeActionTokenizer
            >>> tokenizer = TreeActionTokenizer.from_pretrained("runs/set")
            >>> SETConfig.for_tokenizer(tokenizer, hidden_size=64).vocab_size == len(tokenizer)
            True
        """
        return cls(**tokenizer.id_ranges, **settings)

    @classmethod
    def for_backbone(cls, backbone_config: PreTrainedConfig, tokenizer: Any, **settings: Any) -> Self:
        """Create the config of a model that uses the layers of a pretrained causal language model.

        Args:
            backbone_config: The config of the pretrained model.
            tokenizer: The result of `TreeActionTokenizer.from_backbone`.
            **settings: Other arguments of `SETConfig`. Sizes must equal those in `backbone_config`.

        Returns:
            The config.

        Examples:
            >>> from transformers import AutoConfig, AutoTokenizer
            >>> from hf_syntax import SETConfig, TreeActionTokenizer
            >>> name, trees = "distilbert/distilgpt2", ["(S (NP the market) (VP rose))"]
            >>> tokenizer = TreeActionTokenizer.from_backbone(AutoTokenizer.from_pretrained(name), trees)
            >>> SETConfig.for_backbone(AutoConfig.from_pretrained(name), tokenizer).backbone["model_type"]
            'gpt2'
        """
        if tokenizer.has_natural_spacing:
            raise ValueError("a tokenizer with `natural_spacing=True` requires a frozen backbone")
        backbone = {
            name: value
            for name, value in backbone_config.to_dict().items()
            if name not in ("dtype", "_name_or_path")
        }
        backbone["vocab_size"] = tokenizer.pad_token_id  # Rows that only round the size up are left out.
        if backbone.get("activation_function") == "gelu_new":
            backbone["activation_function"] = "gelu_pytorch_tanh"  # the same function, in one kernel
        inherited = {
            "hidden_size": backbone_config.hidden_size,
            "num_hidden_layers": backbone_config.num_hidden_layers,
            "num_attention_heads": backbone_config.num_attention_heads,
            "intermediate_size": backbone.get("intermediate_size")
            or backbone_config.n_inner
            or 4 * backbone_config.hidden_size,
            "tie_word_embeddings": backbone_config.tie_word_embeddings,
        }
        for name, value in inherited.items():
            if settings.get(name, value) != value:
                raise ValueError(f"`{name}` ({settings[name]}) must equal that of the backbone ({value})")
        defaults = {
            "dropout": 0.0,
            "segment_length": UNSEGMENTED,
            "carries_last_piece": settings.get("architecture") != "txl-words",
        }
        return cls.for_tokenizer(tokenizer, backbone=backbone, **defaults | inherited | settings)

    def __post_init__(self, **kwargs: Any) -> None:
        if self.syntax_format_version > FORMAT_VERSION:
            raise ValueError(
                f"saved by a newer hf-syntax (`syntax_format_version` is {self.syntax_format_version}, and"
                f" this release supports up to {FORMAT_VERSION}); upgrade hf-syntax"
            )
        if self.architecture not in ARCHITECTURES:
            raise ValueError(f"`architecture` ({self.architecture!r}) must be one of {ARCHITECTURES}")
        if self.action_order not in ACTION_ORDERS:
            raise ValueError(f"`action_order` ({self.action_order!r}) must be one of {ACTION_ORDERS}")
        if not self.has_trees and (self.is_left_corner or self.frozen_backbone):
            raise ValueError(
                f"the architecture {self.architecture!r} has no trees, which left-corner order and a frozen"
                " backbone require"
            )
        for names, minimum in ((_SIZES, 1), (_COUNTS, 0)):
            for name in names:
                if (value := getattr(self, name)) is not None and value < minimum:
                    raise ValueError(f"`{name}` ({value}) must be at least {minimum}")
        if self.hidden_size % self.num_attention_heads or self.hidden_size % 2:
            raise ValueError(
                f"`hidden_size` ({self.hidden_size}) must be even and a multiple of `num_attention_heads`"
                f" ({self.num_attention_heads})"
            )
        if self.unrestricted_heads >= self.num_attention_heads:
            raise ValueError(
                f"`unrestricted_heads` ({self.unrestricted_heads}) must be less than `num_attention_heads`"
                f" ({self.num_attention_heads}); for no stack heads, use the architecture 'txl-trees'"
            )
        if not self.has_stack and (self.unrestricted_heads or self.max_stack_memory is not None):
            raise ValueError(
                f"`unrestricted_heads` ({self.unrestricted_heads}) and `max_stack_memory`"
                f" ({self.max_stack_memory}) must not be set, because {self.architecture!r} has no stack"
            )
        for name in ("dropout", "feature_dropout"):
            if not 0 <= (value := getattr(self, name)) < 1:
                raise ValueError(f"`{name}` ({value}) must be at least 0 and less than 1")
        if self.frozen_backbone and (self.backbone or self.trained_on_documents):
            raise ValueError(
                "`frozen_backbone` excludes `backbone` and `trained_on_documents`; a frozen backbone reads"
                " the context of a document without being trained on one"
            )
        if self.closing_ids.stop > self.vocab_size:
            raise ValueError(
                f"`first_opening_id` ({self.first_opening_id}) + 2 * `num_phrase_labels`"
                f" ({self.num_phrase_labels}) must not exceed `vocab_size` ({self.vocab_size})"
            )
        memory = (self.segment_length, self.history_length, self.max_stack_memory)
        if self.backbone and memory != (UNSEGMENTED, None, None):
            raise ValueError(
                f"`segment_length` ({self.segment_length}), `history_length` ({self.history_length}) and"
                f" `max_stack_memory` ({self.max_stack_memory}) must not be set, because a backbone does not"
                " split sequences into segments"
            )
        if self.carries_last_piece and not self.backbone:
            raise ValueError("`carries_last_piece=True` requires a pretrained `backbone`")
        super().__post_init__(**kwargs)

    def check_length(self, subword_count: int) -> None:
        """Raise `ValueError` if a backbone cannot read `subword_count` tokens after `<s>`."""
        if (limit := self.max_pieces) is not None and subword_count > limit:
            raise ValueError(
                f"a sequence has {subword_count:,} subword tokens, but the backbone reads at most {limit:,}"
                " (`config.max_pieces`)"
            )

    @property
    def backbone_vocab_size(self) -> int:
        """The number of the backbone's tokens, or 0 if there is no backbone."""
        return (self.backbone or self.frozen_backbone or {}).get("vocab_size", 0)

    @property
    def max_pieces(self) -> int | None:
        """The maximum number of subword tokens after `<s>`, or None if there is no backbone to limit it."""
        if self.frozen_backbone:
            return self.frozen_backbone["max_length"] - 1
        limits = ("n_positions", "max_position_embeddings", "sliding_window")
        return min(filter(None, map(self.backbone.get, limits))) - 1 if self.backbone else None

    @property
    def has_trees(self) -> bool:
        """Whether the model predicts nonterminals."""
        return self.architecture != "txl-words"

    @property
    def is_left_corner(self) -> bool:
        """Whether a nonterminal opens after its first child."""
        return self.action_order == "left-corner"

    @property
    def has_stack(self) -> bool:
        """Whether the model uses stack/compose attention."""
        return self.architecture == "set"

    @property
    def num_linear_heads(self) -> int:
        """The number of heads that use linear distance. They are the last heads of each layer."""
        return self.unrestricted_heads if self.has_stack else self.num_attention_heads

    @property
    def opening_ids(self) -> range:
        """The ids of the opening nonterminals."""
        return range(self.first_opening_id, self.first_opening_id + self.num_phrase_labels)

    @property
    def closing_ids(self) -> range:
        """The ids of the closing nonterminals."""
        return range(self.opening_ids.stop, self.opening_ids.stop + self.num_phrase_labels)
