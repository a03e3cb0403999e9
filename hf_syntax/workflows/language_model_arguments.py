"""The arguments of `train-lm`."""

from dataclasses import dataclass
from typing import Any

from transformers import SchedulerType
from transformers.trainer_utils import SaveStrategy

from ..errors import InputError
from ..models.loading import load_config
from ..models.set.configuration_set import ACTION_ORDERS, ARCHITECTURES, SETConfig
from ..trainers.retention_arguments import RETENTION_CHOICES, ReplayTargets, make_option, override_default
from .arguments import HAS_TAGS_HELP, CommandArguments, make_optional_flag

_DEFAULTS = {"learning_rate": 2.5e-3, "num_train_epochs": 16, "batch_tokens": 2048}
# A pretrained backbone needs little training, and forgets at higher learning rates.
_BACKBONE_DEFAULTS = {"learning_rate": 3e-4, "num_train_epochs": 1, "batch_tokens": 1024}
_BACKBONE_LORA_DEFAULTS = _BACKBONE_DEFAULTS | {"learning_rate": 5e-4}
_FROZEN_DEFAULTS = {"learning_rate": 1.5e-3, "num_train_epochs": 3, "batch_tokens": 2048}
_WARMUP_FRACTION = 0.05
_MIN_WARMUP_STEPS = 250  # After a much shorter warmup, post-norm layers can stall at the unigram loss.
_TOKENS_PER_SENTENCE = 32  # an estimate for plain text

# The arguments of `SETConfig` that a trained model cannot change, and those that it can.
_FIXED_CONFIG_NAMES = (
    *("architecture", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"),
    *("unrestricted_heads", "carries_last_piece", "num_token_classes", "action_order"),
)
_ADJUSTABLE_CONFIG_NAMES = (
    *("dropout", "feature_dropout"),
    *("segment_length", "history_length", "max_stack_memory"),
)
_FROZEN_ONLY_NAMES = ("num_token_classes", "feature_dropout", "backbone_cache")


@dataclass
class LanguageModelArguments(CommandArguments):
    """Arguments of `train-lm`. Trees are a file, directory, glob, archive or Hub data set id."""

    architecture: str | None = make_option(None, "Defaults to set.", choices=ARCHITECTURES)
    from_pretrained: str | None = make_option(
        None, "A pretrained causal language model to use as a backbone, or a model from train-lm."
    )
    freeze_backbone: bool = make_option(
        False, "Train a small SET on the states of --from_pretrained, which may be any causal language model."
    )
    backbone_cache: str | None = make_option(
        None, "The directory for a frozen backbone's states. Defaults to one in the Hugging Face cache."
    )
    action_order: str | None = make_option(
        None, "Defaults to top-down, or to left-corner for a frozen backbone.", choices=ACTION_ORDERS
    )
    replay: str | None = make_option(
        None, "Text on which a backbone is retained. Defaults to the training text."
    )
    text: str | None = make_option(None, "Plain text to train on, with or without --train.")
    parser: str | None = make_option(
        None, "The span parser, from train-parser, that parses --text. txl-words needs none."
    )
    tree_cache: str | None = make_option(
        None, "The directory for the trees of --text. Defaults to one in the Hugging Face cache."
    )
    parse_workers: int | None = make_option(None, "Processes that parse on a CPU. Defaults to one per core.")
    documents: bool = make_option(False, "Train on documents, one per file, instead of sentences.")
    has_tags: bool | None = make_optional_flag(HAS_TAGS_HELP)
    vocab_size: int | None = make_option(
        None, "The maximum vocabulary size, including nonterminals. Defaults to 4096."
    )
    closed_vocabulary: bool = make_option(False, "Use words and unknown-word classes instead of subwords.")

    hidden_size: int | None = make_option(None, "Defaults to 256.")
    num_hidden_layers: int | None = make_option(None, "Defaults to 4.")
    num_attention_heads: int | None = make_option(None, "Defaults to 4.")
    intermediate_size: int | None = make_option(None, "Defaults to 4 times --hidden_size.")
    unrestricted_heads: int | None = make_option(
        None, "Heads of a SET that use ordinary causal attention. Defaults to 0, or to half of a backbone's."
    )
    carries_last_piece: bool | None = make_optional_flag(
        "Add the last token's embedding to that of each nonterminal. On by default for a backbone."
    )
    train_embeddings: bool = make_option(False, "Also train the token embeddings of a backbone.")
    dropout: float | None = make_option(None, "The dropout rate. Defaults to 0.1, or 0 for a backbone.")
    num_token_classes: int | None = make_option(
        None, "Soft classes that reweight a frozen backbone's distribution. Defaults to 64."
    )
    feature_dropout: float | None = make_option(
        None, "The dropout rate of each feature of a frozen backbone's states. Defaults to 0.2."
    )
    segment_length: int | None = make_option(
        None, "Positions in each segment of truncated backpropagation. Defaults to 256."
    )
    history_length: int | None = make_option(
        None, "Positions of earlier segments that causal attention sees. Defaults to --segment_length."
    )
    max_stack_memory: int | None = make_option(
        None, "Stack entries that are kept across segments. Defaults to all."
    )

    batch_tokens: int | None = make_option(
        None, "The mean number of tokens in a batch. Defaults to 2048, or 1024 for a backbone."
    )
    per_device_train_batch_size: int | None = make_option(
        None, "Examples in a batch, as an alternative to --batch_tokens."
    )
    card_samples: int = make_option(0, "Samples to show in the model card. They may quote the training text.")
    retention: str | None = make_option(  # type: ignore[assignment]
        None, "Defaults to replay for a backbone, and otherwise to none.", choices=RETENTION_CHOICES
    )
    replay_targets: ReplayTargets = override_default("replay_targets", "original")
    replay_batch_size: int = override_default("replay_batch_size", 6)
    num_train_epochs: float | None = make_option(
        None, "Defaults to 16, 1 for a backbone, or 3 for a frozen one."
    )
    learning_rate: float | None = make_option(
        None, "Defaults to 2.5e-3. For a backbone it is 3e-4, 5e-4 with LoRA, or 1.5e-3 if it is frozen."
    )
    lr_scheduler_type: SchedulerType | str = override_default("lr_scheduler_type", "linear")
    warmup_steps: float | None = make_option(None, "Steps of warmup, or their fraction. Defaults to 0.05.")
    min_warmup_steps: int | None = make_option(
        None,
        "Capped at a third of the run. Defaults to 250 from scratch, unless --warmup_steps is set.",
    )
    weight_decay: float = override_default("weight_decay", 0.1)
    save_strategy: SaveStrategy | str | None = make_option(
        None, "Defaults to epoch, or to steps for a backbone or with --text."
    )
    save_steps: float | None = make_option(None, "Steps between checkpoints. Defaults to 500.")
    load_best_model_at_end: bool | None = make_optional_flag(
        "On by default if every checkpoint is evaluated."
    )

    def __post_init__(self) -> None:
        config = load_config(self.from_pretrained) if self.from_pretrained else None
        if isinstance(config, SETConfig):
            if self.freeze_backbone and not config.frozen_backbone:
                raise InputError(
                    "--freeze_backbone requires a pretrained causal language model, but"
                    f" {self.from_pretrained} is a SET without a frozen backbone"
                )
            self.freeze_backbone, has_backbone = bool(config.frozen_backbone), bool(config.backbone)
        else:
            has_backbone = config is not None and not self.freeze_backbone
        self.retention = self.retention or ("replay" if has_backbone else "none")
        self._check_frozen_backbone()
        self._check_combinations(has_backbone)
        defaults = _FROZEN_DEFAULTS if self.freeze_backbone else _DEFAULTS
        if has_backbone:
            defaults = _BACKBONE_LORA_DEFAULTS if self.lora_rank else _BACKBONE_DEFAULTS
        self._set_batch_size(int(defaults["batch_tokens"]))
        for name in ("learning_rate", "num_train_epochs"):
            if getattr(self, name) is None:
                setattr(self, name, defaults[name])
        if self.min_warmup_steps is None:
            is_default = self.warmup_steps is None and not self.from_pretrained
            self.min_warmup_steps = _MIN_WARMUP_STEPS if is_default else 0
        if self.warmup_steps is None:
            self.warmup_steps = _WARMUP_FRACTION
        self._set_checkpointing(has_long_epochs=has_backbone or bool(self.text))
        super().__post_init__()

    @property
    def has_trees(self) -> bool:
        """Whether the model generates trees, and so has to be trained on some."""
        architecture = self.architecture
        if architecture is None and self.from_pretrained:
            architecture = getattr(load_config(self.from_pretrained), "architecture", None)
        return architecture != "txl-words"

    @property
    def fixed_config_kwargs(self) -> dict[str, Any]:
        """The arguments of `SETConfig` that are set, and that a trained model cannot change."""
        return self._get_explicit_values(_FIXED_CONFIG_NAMES)

    @property
    def adjustable_config_kwargs(self) -> dict[str, Any]:
        """The arguments of `SETConfig` that are set, and that a trained model can change."""
        return self._get_explicit_values(_ADJUSTABLE_CONFIG_NAMES) | {"trained_on_documents": self.documents}

    @property
    def replay_micro_batch_size(self) -> int:
        if self.batch_tokens is None:
            return super().replay_micro_batch_size
        return max(self.batch_tokens // _TOKENS_PER_SENTENCE, 1)

    def get_warmup_steps(self, num_training_steps: int) -> int:
        """Apply `min_warmup_steps` to the warmup of `TrainingArguments`."""
        minimum = min(self.min_warmup_steps or 0, num_training_steps // 3)
        return max(super().get_warmup_steps(num_training_steps), minimum)

    def check_data_arguments(self) -> None:
        if self.parser and not self.text:
            raise InputError("--parser requires --text")
        if self.text and not self.parser and self.has_trees:
            raise InputError("--text requires --parser, unless --architecture is txl-words")
        if not (self.train or self.text):
            raise InputError("--train is required, or --text with --parser")
        if self.parse_workers is not None and self.parse_workers < 1:
            raise InputError(f"--parse_workers must be at least 1, not {self.parse_workers}")

    def _check_frozen_backbone(self) -> None:
        if not self.freeze_backbone:
            if names := self._get_explicit_values(_FROZEN_ONLY_NAMES):
                raise InputError(f"--{min(names)} requires --freeze_backbone")
            return
        if not self.from_pretrained:
            raise InputError("--freeze_backbone requires --from_pretrained")
        if self.documents:
            raise InputError(
                "--documents does not apply: a frozen backbone reads a document without being trained on one"
            )
        if self.lora_rank or self.train_embeddings or self.replay or self.retention != "none":
            raise InputError(
                "--lora_rank, --train_embeddings, --replay and --retention do not apply: a frozen backbone is"
                " not trained"
            )

    def _check_combinations(self, has_backbone: bool) -> None:
        if self.retention != "none" and not has_backbone:
            raise InputError(f"--retention={self.retention} requires a backbone in --from_pretrained")
        if self.replay and self.retention == "none":
            raise InputError(
                "--replay requires a backbone in --from_pretrained, and a --retention other than none"
            )
        if self.card_samples < 0:
            raise InputError(f"--card_samples must be at least 0, not {self.card_samples}")
        if self.from_pretrained and (self.vocab_size or self.closed_vocabulary):
            raise InputError(
                "--vocab_size and --closed_vocabulary do not apply: --from_pretrained has its own vocabulary"
            )
        if self.lora_rank and not self.from_pretrained:
            raise InputError(f"--lora_rank={self.lora_rank} requires --from_pretrained")
        if self.train_embeddings and (self.lora_rank or not has_backbone):
            raise InputError("--train_embeddings requires a backbone that is trained without LoRA")

    def _get_explicit_values(self, names: tuple[str, ...]) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def _set_batch_size(self, default_token_count: int) -> None:
        sizes = self._get_explicit_values(("batch_tokens", "per_device_train_batch_size"))
        if len(sizes) > 1 or min(sizes.values(), default=1) < 1:
            raise InputError(
                f"set either --batch_tokens or --per_device_train_batch_size, above 0; got {sizes}"
            )
        if self.per_device_train_batch_size is None:
            self.batch_tokens = self.batch_tokens or default_token_count
            self.per_device_train_batch_size = 1  # Trainer requires a number, but the sampler ignores it.

    def _set_checkpointing(self, has_long_epochs: bool) -> None:
        if self.save_strategy is None:
            uses_steps = self.save_steps or self.eval_steps or self.eval_strategy == "steps"
            self.save_strategy = "steps" if uses_steps or has_long_epochs else "epoch"
        self.save_steps = self.save_steps or self.eval_steps or 500
        if self.eval:
            self.enable_evaluation_at_saves()
        elif self.eval_strategy != "no" or self.load_best_model_at_end or self.metric_for_best_model:
            raise InputError(
                "--eval_strategy, --load_best_model_at_end and --metric_for_best_model require --eval"
            )
        if self.load_best_model_at_end is None:
            eval_interval = self.eval_steps or self.logging_steps
            is_aligned = self.save_strategy == "epoch" or self.save_steps % eval_interval == 0
            self.load_best_model_at_end = (
                bool(self.eval) and self.eval_strategy == self.save_strategy != "no" and is_aligned
            )
        if self.metric_for_best_model and self.greater_is_better is None:
            self.greater_is_better = False  # Every metric of a language model is a loss.
