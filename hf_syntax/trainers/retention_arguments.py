"""The settings of retention, alone and as part of `TrainingArguments`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args

from accelerate.utils import parse_flag_from_env
from transformers import TrainingArguments

from ..errors import InputError
from .methods import RETENTION_METHODS

RETENTION_CHOICES = (*RETENTION_METHODS, "none")
ReplayTargets = Literal["labels", "original"]
FisherLabels = Literal["sampled", "empirical"]

_CHOICES = {
    "retention": RETENTION_CHOICES,
    "replay_targets": get_args(ReplayTargets),
    "fisher_labels": get_args(FisherLabels),
}
_POSITIVE_FIELDS = (
    "replay_batch_size",
    "replay_ratio",
    "fisher_samples",
    "self_replay_samples",
    "self_replay_length",
)
_NON_NEGATIVE_FIELDS = ("replay_weight", "replay_eval_samples", "ewc_lambda", "fisher_refresh_steps")


def make_option(default: Any, help: str, **argparse_kwargs: Any) -> Any:
    """Make a dataclass field that `HfArgumentParser` turns into a flag."""
    return field(default=default, metadata={"help": help, **argparse_kwargs})


@dataclass
class RetentionConfig:
    """The retention method of a `RetentionMixin`, and its hyperparameters.

    Args:
        retention: `"pcgrad"`, `"replay"`, `"ewc"`, or `"none"` for `Trainer`'s own training step.
        replay_batch_size: Examples of each replay set per optimizer step, over all processes. By default
            the sets together have a quarter as many as the step has training examples.
        replay_ratio: Each replay gradient is scaled down to this fraction of the task gradient's norm.
        replay_weight: A fixed weight for each replay loss. It overrides `replay_ratio`.
        replay_targets: `"labels"`, or `"original"` to distill from the initial weights.
        replay_eval_samples: The maximum number of examples of each replay set that are held out to measure
            forgetting. A set gives at most a tenth of its examples.
        self_replay_samples: The maximum number of sequences that `replay_dataset="self"` samples to train on.
        self_replay_length: Their number of tokens. By default that of the average training example.
        ewc_lambda: The EWC penalty is `ewc_lambda / 2 * sum(fisher * (weight - anchor) ** 2)`.
        fisher_samples: Examples of each replay set in an estimate of the Fisher information.
        fisher_labels: `"sampled"` from the model, or `"empirical"` for the labels of the data.
        fisher_refresh_steps: Steps between estimates of the Fisher information. With 0 it is estimated once.
        merge_lora: Whether the final model is saved and pushed with its LoRA adapter merged.

    Examples:
        >>> from hf_syntax import RetentionConfig
        >>> RetentionConfig(retention="ewc", ewc_lambda=1000.0).fisher_samples
        256
    """

    retention: str = make_option("replay", "The method against forgetting.", choices=RETENTION_CHOICES)
    replay_batch_size: int | None = make_option(
        None, "Replay examples per optimizer step, over all processes."
    )
    replay_ratio: float = make_option(
        0.75, "The replay gradient is scaled down to this fraction of the task gradient's norm."
    )
    replay_weight: float | None = make_option(
        None, "A fixed weight for the replay loss. Overrides --replay_ratio."
    )
    replay_targets: ReplayTargets = make_option(
        "original", "Train on the replay data's labels, or on the initial model's predictions (original)."
    )
    replay_eval_samples: int = make_option(32, "Replay examples that are held out to measure forgetting.")
    self_replay_samples: int = make_option(1024, "The maximum number of sequences that self-replay samples.")
    self_replay_length: int | None = make_option(None, "The number of tokens in each of those sequences.")
    ewc_lambda: float = make_option(3000.0, "The penalty is lambda / 2 * sum(fisher * weight_change ** 2).")
    fisher_samples: int = make_option(256, "Replay examples in each estimate of the Fisher information.")
    fisher_labels: FisherLabels = make_option(
        "sampled", "Estimate the Fisher information with labels sampled from the model, or with the data's."
    )
    fisher_refresh_steps: int = make_option(
        0, "Steps between estimates of the Fisher information. With 0 it is estimated once."
    )
    merge_lora: bool = make_option(False, "Save and push the final model with its LoRA adapter merged.")

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise InputError(f"`{name}` must be one of {choices}, not {getattr(self, name)!r}")
        for name in _POSITIVE_FIELDS:
            if (value := getattr(self, name)) is not None and not value > 0:
                raise InputError(f"`{name}` must be above 0, not {value}")
        for name in _NON_NEGATIVE_FIELDS:
            if (value := getattr(self, name)) is not None and not value >= 0:
                raise InputError(f"`{name}` must not be negative, but is {value}")
        if initialize_base := getattr(super(), "__post_init__", None):  # of a `TrainingArguments`
            initialize_base()


def override_default(name: str, value: Any) -> Any:
    """Redeclare the field `name` of `RetentionConfig` or `TrainingArguments` with the default `value`."""
    inherited = next(
        item for item in (*fields(RetentionConfig), *fields(TrainingArguments)) if item.name == name
    )
    return field(default=value, metadata=inherited.metadata)


def check_supports_sharding(retention: str, unsupported_libraries: Mapping[str, object]) -> None:
    """Raise `InputError` if there is a retention method and a value of `unsupported_libraries` is true."""
    for name, is_enabled in unsupported_libraries.items():
        if is_enabled and retention != "none":
            raise InputError(
                f"retention={retention!r} does not support {name}; use FSDP2 through accelerate"
                " (`fsdp_version: 2`), DDP, or retention='none'"
            )


@dataclass
class RetentionArguments(RetentionConfig, TrainingArguments):
    """`TrainingArguments` and `RetentionConfig` in one class, with the defaults that were tuned on BERT.

    Args:
        retention: By default `"pcgrad"`.
        replay_batch_size: By default 12.
        replay_targets: By default `"labels"`.
        merge_lora: On by default.
        logging_nan_inf_filter: As in `TrainingArguments`, but off by default: it waits for the device.

    Examples:
        >>> from hf_syntax import RetentionArguments
        >>> args = RetentionArguments("runs/ewc", retention="ewc", ewc_lambda=1000.0)
        >>> args.fisher_samples
        256
    """

    retention: str = override_default("retention", "pcgrad")
    replay_batch_size: int | None = override_default("replay_batch_size", 12)
    replay_targets: ReplayTargets = override_default("replay_targets", "labels")
    merge_lora: bool = override_default("merge_lora", True)
    logging_nan_inf_filter: bool = make_option(
        False, "Omit losses that are not finite from the log. Each step then waits for the device."
    )

    def __post_init__(self) -> None:
        # The base class would first ask for DeepSpeed to be installed.
        uses_deepspeed = self.deepspeed or parse_flag_from_env("ACCELERATE_USE_DEEPSPEED")
        check_supports_sharding(self.retention, {"DeepSpeed": uses_deepspeed})
        super().__post_init__()
        is_reentrant = (self.activation_checkpointing_kwargs or {}).get("use_reentrant")
        if self.activation_checkpointing and not is_reentrant and self.ddp_find_unused_parameters is None:
            self.ddp_find_unused_parameters = True  # Otherwise a head that the loss does not use stops DDP.

    @property
    def n_gpu(self) -> int:
        """At most 1. `Trainer` would multiply the batch size by the number of visible GPUs."""
        return min(super().n_gpu, 1)

    @property
    def replay_micro_batch_size(self) -> int:
        """The maximum number of replay examples in one forward pass."""
        return self.per_device_train_batch_size
