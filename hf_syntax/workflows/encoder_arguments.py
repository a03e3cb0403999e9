"""The arguments of `train-encoder` and `train-parser`."""

from dataclasses import dataclass, field
from typing import ClassVar

from ..corpora.dependency.labels import SYNTAX_TASKS
from ..errors import InputError
from ..trainers.retention_arguments import ReplayTargets, make_option, override_default
from .arguments import HAS_TAGS_HELP, CommandArguments, make_optional_flag


@dataclass
class SyntaxHeadArguments(CommandArguments):
    """The arguments for training a masked language model with a new head."""

    main_metric: ClassVar[str]

    model: str = make_option("google-bert/bert-base-cased", "The initial masked language model.")
    replay: str | None = make_option(None, "Text to replay. Defaults to the text of --train.")
    mlm_eval: str | None = make_option(None, "Text to measure perplexity on. Defaults to the text of --eval.")
    replay_mask_rate: float = make_option(0.3, "The fraction of replayed tokens that are masked.")
    learning_rate: float | None = make_option(
        None, "Of the encoder. Defaults to 1.5e-4, or 1e-3 with LoRA, or 0.1 with SGD."
    )
    head_learning_rate: float | None = make_option(
        None, "Of the syntax heads. Defaults to 2e-3, or 1.5 with SGD."
    )
    train_embeddings: bool = make_option(
        False, "Also train the token embeddings, and the output layer that is tied to them."
    )
    dropout: float | None = make_option(
        None, "The dropout rate. Defaults to 0 for up to one epoch, and to the model's for more."
    )

    replay_targets: ReplayTargets = override_default("replay_targets", "original")
    per_device_train_batch_size: int = override_default("per_device_train_batch_size", 16)
    warmup_steps: float = override_default("warmup_steps", 0.1)

    def __post_init__(self) -> None:
        if not 0 < self.replay_mask_rate <= 1:
            raise InputError(f"--replay_mask_rate must be above 0 and at most 1, not {self.replay_mask_rate}")
        self._set_learning_rates()
        self._set_evaluation()
        super().__post_init__()

    @property
    def evaluation_locations(self) -> tuple[str | None, ...]:
        return self.eval, self.mlm_eval

    def _set_learning_rates(self) -> None:
        if self.optim == "sgd":
            encoder_rate, head_rate = 0.1, 1.5
        else:
            encoder_rate, head_rate = 1e-3 if self.lora_rank else 1.5e-4, 2e-3
        if self.learning_rate is None:
            self.learning_rate = encoder_rate
        if self.head_learning_rate is None:
            self.head_learning_rate = head_rate

    def _set_evaluation(self) -> None:
        if self.load_best_model_at_end and not self.metric_for_best_model:
            self.metric_for_best_model = self.main_metric
        is_perplexity = "perplexity" in (self.metric_for_best_model or "")
        if is_perplexity and self.greater_is_better is None:
            self.greater_is_better = False
        if self.metric_for_best_model and not (self.eval or (is_perplexity and self.mlm_eval)):
            raise InputError(f"selecting the best model by {self.metric_for_best_model} requires --eval")
        if self.eval or self.mlm_eval:
            self.enable_evaluation_at_saves()
        elif self.eval_strategy != "no":
            raise InputError("--eval_strategy requires --eval or --mlm_eval")


@dataclass
class EncoderArguments(SyntaxHeadArguments):
    """Arguments of `train-encoder`. Data is a file, directory, glob, archive or Hub data set id.

    Each flag of the command is a field with the same name and default.

    Examples:
        >>> from hf_syntax.workflows.encoder import EncoderArguments
        >>> args = EncoderArguments("runs/coord", train="en_ewt-ud-train.conllu", task=["ud", "coord"])
        >>> args.retention, args.head_learning_rate
        ('pcgrad', 0.002)
    """

    main_metric = "las"

    task: list[str] = field(
        default_factory=lambda: ["ud"], metadata={"help": "The label sets to train.", "choices": SYNTAX_TASKS}
    )
    tagging: bool = make_option(
        True, "With the task ud, also learn the UPOS, features and lemmas that --train has."
    )
    paper_filter: bool = make_option(
        False, "Drop sentences with fewer than five tokens, an X tag or a dep relation, as in the paper."
    )


@dataclass
class ParserArguments(SyntaxHeadArguments):
    """Arguments of `train-parser`. Data is a file, directory, glob, archive or Hub data set id."""

    main_metric = "f1"

    has_tags: bool | None = make_optional_flag(HAS_TAGS_HELP)
    retention: str = override_default("retention", "none")
