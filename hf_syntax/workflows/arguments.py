"""The arguments that all training commands share."""

import os
from dataclasses import dataclass
from typing import Any

import torch
from transformers.trainer_utils import HubStrategy

from ..corpora.languages import get_model_language, infer_treebank_language
from ..corpora.segmentation import load_language_class
from ..corpora.sources import ENCODING_HELP, DataSource
from ..errors import InputError
from ..trainers.retention_arguments import RetentionArguments, make_option, override_default
from ..utils.model_modes import has_fast_bfloat16

HAS_TAGS_HELP = "Whether the words have part-of-speech tags. Detected by default."


def make_optional_flag(help: str) -> Any:
    """Make a boolean field that is None unless it is set, because its default depends on other arguments."""
    return make_option(None, help, nargs="?", const=True)


@dataclass
class CommandArguments(RetentionArguments):
    """`RetentionArguments`, plus the data sources of a training command."""

    train: str | None = make_option(None, "The training treebank.")
    eval: str | None = make_option(None, "The evaluation treebank.")
    encoding: str | None = make_option(None, ENCODING_HELP)
    language: str | None = make_option(
        None,
        "The language code whose rules split plain text. It is saved with the model. Defaults to that of a"
        " Universal Dependencies file name or of the initial model, or else en.",
    )
    lora_rank: int = make_option(0, "Train a LoRA adapter of this rank, and freeze the model's weights.")
    dropout: float | None = make_option(None, "The dropout rate. Defaults to the model's.")
    overwrite: bool = make_option(False, "Replace the model and the checkpoints in --output_dir.")

    adam_beta2: float = override_default("adam_beta2", 0.98)
    logging_steps: float = override_default("logging_steps", 50)
    save_total_limit: int | None = override_default("save_total_limit", 2)
    hub_strategy: HubStrategy | str = override_default("hub_strategy", "end")
    bf16: bool | None = make_optional_flag("Mixed precision. On by default if the hardware has bfloat16.")

    def __post_init__(self) -> None:
        self.check_data_arguments()
        if not self.output_dir:
            raise InputError("--output_dir is required")
        if not 0 <= (self.dropout or 0) < 1:
            raise InputError(f"--dropout must be at least 0 and below 1, not {self.dropout}")
        if self.label_smoothing_factor:
            raise InputError(
                f"--label_smoothing_factor ({self.label_smoothing_factor}) does not apply to this loss"
            )
        if not torch.accelerator.is_available():
            self.use_cpu = True  # Without this, transformers rejects bf16 and creates no process group.
        if self.bf16 is None:
            has_precision = self.fp16 or "ACCELERATE_MIXED_PRECISION" in os.environ
            self.bf16 = not has_precision and has_fast_bfloat16(self.use_cpu)
        super().__post_init__()

    @property
    def evaluation_locations(self) -> tuple[str | None, ...]:
        """The sources that are evaluated on."""
        return (self.eval,)

    @property
    def shows_progress(self) -> bool:
        """Whether this process shows progress bars."""
        return self.local_process_index == 0 and not self.disable_tqdm

    def check_data_arguments(self) -> None:
        """Raise `InputError` if there is no training data."""
        if not self.train:
            raise InputError("--train is required")

    def get_source(self, location: str | None) -> DataSource:
        """Return `location` with the `--encoding`."""
        return DataSource(str(location), self.encoding)

    def get_training_source(self, location: str | None) -> DataSource:
        """Return `location` with the `--encoding`, and without the files that are evaluated on."""
        return DataSource(str(location), self.encoding, self.evaluation_locations)

    def resolve_language(self, config: Any) -> str:
        """Return `--language`, or else the language of a UD treebank's name, or else that of `config`."""
        if self.language:
            load_language_class(self.language)  # An unknown code raises here, before any training.
        return get_model_language(
            config, self.language or (self.train and infer_treebank_language(self.train))
        )

    def enable_evaluation_at_saves(self) -> None:
        """Evaluate at each checkpoint, unless `--eval_strategy` is set. Its card needs the scores anyway."""
        if self.eval_strategy != "no":
            return
        if self.eval_steps or self.save_strategy == "steps":
            self.eval_strategy, self.eval_steps = "steps", self.eval_steps or self.save_steps
        elif self.save_strategy != "no":
            self.eval_strategy = "epoch"
