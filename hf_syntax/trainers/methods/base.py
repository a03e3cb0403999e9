"""The interface of a retention method."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from ...errors import InputError
from ..gradients import Gradients
lazy from ..retention_mixin import RetentionMixin


class RetentionMethod(ABC):
    """Turns the task's gradient into one that also retains the old tasks. Every process calls its methods.

    Args:
        trainer: Its model has the weights to retain. A method uses its `args`, `retention_config`,
            `accelerator`, `state`, `replay_sets` and `count_targets`.
    """

    state_file_name: ClassVar[str]  # in a checkpoint, for a method that has state

    def __init__(self, trainer: RetentionMixin) -> None:
        self.trainer, self.args, self.config = trainer, trainer.args, trainer.retention_config

    @property
    @abstractmethod
    def hyperparameters(self) -> dict[str, Any]:
        """The settings that the method uses, for the model card."""

    @abstractmethod
    def count_replay_examples(self, step_count: int) -> int:
        """Count the examples that `step_count` steps draw from a replay set."""

    def begin_training(self) -> None:  # noqa: B027 (optional)
        """Called before the first step of each `train` call. FSDP has replaced the parameters by then."""

    @abstractmethod
    def set_gradients(self, task_gradients: Gradients) -> Mapping[str, Tensor | float]:
        """Set `.grad` of the trainable parameters, once per optimizer step.

        Args:
            task_gradients: Summed over micro-batches and processes, sharded as the parameters are, and still
                scaled under fp16. The method may modify them in place.

        Returns:
            Values to log. They are averaged between logging steps, and a scalar tensor is read only then.
        """

    def save_state(self, checkpoint: Path) -> None:  # noqa: B027 (optional)
        """Write what resuming needs to `checkpoint / state_file_name`, where `args.should_save`."""

    def load_state(self, checkpoint: Path) -> None:  # noqa: B027 (optional)
        """Restore what `save_state` wrote. Called after `begin_training`."""

    def end_training(self) -> None:  # noqa: B027 (optional)
        """Free the buffers of a `train` call that has ended."""

    def _get_settings(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self.config, name) for name in names}

    def _get_state_file(self, checkpoint: Path) -> Path:
        if not (file := checkpoint / self.state_file_name).exists():
            raise InputError(
                f"{checkpoint}: {file.name} is missing; resume with the original retention arguments"
            )
        return file
