"""The arguments of `train-keyphrases`."""

from dataclasses import dataclass
from typing import get_args

from ..corpora.benchmarks.keyphrases import KeyphraseLevel
from ..corpora.documents import DocumentUnit
from ..errors import InputError
from ..trainers.retention_arguments import make_option, override_default
from .arguments import CommandArguments

_DEFAULT_STEP_COUNT = 1000


@dataclass
class KeyphraseArguments(CommandArguments):
    """Arguments of `train-keyphrases`."""

    model: str = make_option("google-bert/bert-base-cased", "The encoder, which stays frozen.")
    train: str | None = make_option(None, "Unlabeled documents.")
    eval: str | None = make_option(
        None, "Gold phrases to score the final model on. Their text is excluded from training."
    )
    level: str | None = make_option(
        None, "How --eval is scored. Defaults to sentence if it has spans.", choices=get_args(KeyphraseLevel)
    )
    documents: str | None = make_option(
        None,
        "What a document is in plain text. Defaults to lines, or to files if there are several.",
        choices=get_args(DocumentUnit),
    )
    stop_words: str | None = make_option(
        None, "A file with one stop word per line. Defaults to spaCy's list."
    )
    layers: int = make_option(3, "The number of the encoder's lowest layers whose attention is used.")
    max_spans: int = make_option(
        1_000_000, "Train on a sample of about this many spans at most. Each takes about 3 kB."
    )
    dropout: float = make_option(0.2, "The dropout rate before the classifier's last layer.")

    retention: str = override_default("retention", "none")
    bf16: bool | None = override_default("bf16", False)
    per_device_train_batch_size: int = override_default("per_device_train_batch_size", 2048)
    # The crops are already on the device.
    dataloader_pin_memory: bool = override_default("dataloader_pin_memory", False)
    adam_beta2: float = override_default("adam_beta2", 0.999)
    # UCPhrase uses 1e-3 and stops when accuracy first falls. On a small corpus, noise stops that too early.
    learning_rate: float = override_default("learning_rate", 1e-2)
    max_steps: int = make_option(0, f"Defaults to {_DEFAULT_STEP_COUNT}, unless --num_train_epochs is set.")
    num_train_epochs: float = make_option(0.0, "An alternative to --max_steps.")
    save_steps: float = override_default("save_steps", 200)

    def __post_init__(self) -> None:
        if self.retention != "none" or self.lora_rank:
            raise InputError("the encoder is frozen, so --retention and --lora_rank do not apply")
        if min(self.layers, self.max_spans) < 1:
            raise InputError(f"--layers ({self.layers}) and --max_spans ({self.max_spans}) must be above 0")
        self.max_steps = self.max_steps or (-1 if self.num_train_epochs else _DEFAULT_STEP_COUNT)
        if self.save_strategy != "no":
            self.enable_evaluation_at_saves()
            self.load_best_model_at_end, self.metric_for_best_model = True, "silver_loss"
        super().__post_init__()
