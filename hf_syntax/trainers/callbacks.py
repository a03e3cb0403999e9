"""The callbacks that score a model and write its card, and the additional events that they receive."""

import logging
import math
from collections.abc import Callable, Mapping, Sized
from pathlib import Path
from typing import Any

from torch import Tensor, isfinite, nn, stack
from torch.distributed.fsdp import FSDPModule
from transformers import TrainerCallback

from ..errors import DivergenceError, InputError
from ..models.files import CARD_FILE
from ..publishing.cards import render_card
from .gathering import gather_model, use_inference_model
from .lora import get_base_model, has_lora
lazy from .retention_mixin import RetentionMixin

type Scores = dict[str, Any]

_OPTIMIZER_SETTINGS = (
    *("optim", "learning_rate", "lr_scheduler_type", "warmup_steps"),
    *("adam_beta2", "weight_decay", "max_grad_norm"),
)
_MAX_UNCHECKED_LOSSES = 500
_FALLBACK_CARD = (
    "---\ntags:\n- hf-syntax\n---\n\nTrained with hf-syntax. Its model card could not be generated.\n"
)


class RetentionCallback(TrainerCallback):
    """A `TrainerCallback` that also receives the events of `RetentionMixin`, in every process."""

    def on_micro_batch_end(self, trainer: RetentionMixin, loss: Tensor) -> None:
        """Called after `training_step`, with the loss that it returns."""

    def on_model_save_begin(
        self, trainer: RetentionMixin, directory: Path, card_metadata: Mapping[str, Any]
    ) -> None:
        """Called before a checkpoint or the final model is saved to `directory`."""

    def on_model_written(self, trainer: RetentionMixin, directory: Path, is_checkpoint: bool) -> None:
        """Called where `args.should_save`. Files that it adds to `directory` are saved with the weights."""

    def on_model_save_end(self, trainer: RetentionMixin, directory: Path, is_checkpoint: bool) -> None:
        """Called when the model is in `directory`. `Trainer` then adds its own state to a checkpoint."""


class SamplerEpochCallback(TrainerCallback):
    """Sets a batch sampler's epoch. In a resumed distributed run, `Trainer` does not find the sampler."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.sampler.set_epoch(int(state.epoch or 0))


class DivergenceCallback(RetentionCallback):
    """Raises `DivergenceError` before weights that are not finite can replace a good checkpoint.

    The losses stay on the device until a step logs, evaluates or saves.
    """

    def __init__(self) -> None:
        self._accelerator: Any = None
        self._steps: list[int] = []
        self._losses: list[Tensor] = []

    def on_micro_batch_end(self, trainer: RetentionMixin, loss: Tensor) -> None:
        self._accelerator = trainer.accelerator
        self._steps.append(trainer.state.global_step + 1)
        self._losses.append(loss)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        is_due = (
            control.should_log
            or control.should_evaluate
            or control.should_save
            or control.should_training_stop
        )
        if is_due or len(self._losses) >= _MAX_UNCHECKED_LOSSES:
            self._check_losses()

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self._check_losses()

    def _check_losses(self) -> None:
        steps, losses, self._steps, self._losses = self._steps, self._losses, [], []
        # Under fp16, a step that overflows is skipped and the scale is lowered. Below 1 that cannot help.
        if not losses or (self._accelerator.scaler and self._accelerator.scaler.get_scale() >= 1):
            return
        total_losses = self._accelerator.reduce(stack(losses), "sum").tolist()
        for step, loss in zip(steps, total_losses, strict=True):
            if not math.isfinite(loss):
                raise DivergenceError(f"the loss is {loss} at step {step}; try a lower --learning_rate")

    def on_model_save_begin(
        self, trainer: RetentionMixin, directory: Path, card_metadata: Mapping[str, Any]
    ) -> None:
        _check_weights_are_finite(trainer)


class ScoringCallback(RetentionCallback):
    """Evaluates the model with a function, in place of `Trainer`'s prediction loop.

    Each step's weights are scored once, without dropout or mixed precision.

    Args:
        compute_scores: Maps the model to its scores. Values may be nested.
        compute_final_scores: Further scores, only of the finished model, so they cannot select a checkpoint.
    """

    def __init__(
        self,
        compute_scores: Callable[[nn.Module], Scores],
        compute_final_scores: Callable[[nn.Module], Scores] | None = None,
    ) -> None:
        self.compute_scores, self.compute_final_scores = compute_scores, compute_final_scores
        self._cache: dict[tuple[Callable[[nn.Module], Scores], int], Scores] = {}

    def get_scores(self, trainer: RetentionMixin) -> Scores:
        """Return the scores of the current weights."""
        scores = self._compute_once(self.compute_scores, trainer)
        if self.compute_final_scores and not trainer.is_in_train:
            return scores | self._compute_once(self.compute_final_scores, trainer)
        return scores

    def get_metrics(self, trainer: RetentionMixin) -> dict[str, float]:
        """Return the scores as `eval_NAME`, and those under `tasks` as `eval_TASK_NAME`."""
        with gather_model(trainer):  # Only some processes may have these scores in their cache.
            _check_weights_are_finite(trainer)
            scores = self.get_scores(trainer)
        scores = scores | {
            f"{task}_{name}": value
            for task, task_scores in scores.get("tasks", {}).items()
            for name, value in task_scores.items()
        }
        return {f"eval_{name}": value for name, value in scores.items() if isinstance(value, float)}

    def _compute_once(self, compute: Callable[[nn.Module], Scores], trainer: RetentionMixin) -> Scores:
        if (key := (compute, get_weights_step(trainer))) not in self._cache:
            with use_inference_model(trainer) as model:
                self._cache[key] = compute(model)
        return self._cache[key]


class ModelCardCallback(RetentionCallback):
    """Saves a card with every model. If rendering fails, the weights are still saved.

    Args:
        render_card: Maps the trainer and the card's metadata to Markdown. By default `trainer.model_card`.
    """

    def __init__(self, render_card: Callable[[RetentionMixin, Mapping[str, Any]], str] | None = None) -> None:
        self.render_card = render_card or (lambda trainer, metadata: trainer.model_card(**metadata))
        self._card: str | Exception = _FALLBACK_CARD

    def on_model_save_begin(
        self, trainer: RetentionMixin, directory: Path, card_metadata: Mapping[str, Any]
    ) -> None:
        try:
            if trainer.args.should_save:
                self._card = self.render_card(trainer, card_metadata)
        except DivergenceError:
            raise  # Such weights must not replace good ones.
        except Exception as error:
            self._card = error

    def on_model_written(self, trainer: RetentionMixin, directory: Path, is_checkpoint: bool) -> None:
        card = self._card if isinstance(self._card, str) else _FALLBACK_CARD
        (directory / CARD_FILE).write_text(card, encoding="utf-8")

    def on_model_save_end(self, trainer: RetentionMixin, directory: Path, is_checkpoint: bool) -> None:
        if isinstance(error := self._card, Exception):
            message = f"{directory}: the model is saved, but its card could not be generated: {error!r}"
            if not is_checkpoint:
                raise InputError(message) from error
            logging.getLogger(__name__).warning(message)


def get_weights_step(trainer: RetentionMixin) -> int:
    """Return the step that the current weights are from: the best one, once `Trainer` has reloaded it."""
    return trainer.state.best_global_step if _has_best_weights(trainer) else trainer.state.global_step


def render_run_card(
    trainer: RetentionMixin,
    template_name: str,
    metadata: Mapping[str, Any],
    *,
    hyperparameter_names: tuple[str, ...] = (),
    **context: Any,
) -> str:
    """Render a model card, with the facts that every training run has.

    Args:
        trainer: The run to describe.
        template_name: A template in `publishing/templates`.
        metadata: For the card's header. It overrides what is derived from the run.
        hyperparameter_names: Arguments to list, besides those of the retention method and the optimizer.
        **context: Further variables of the template.

    Returns:
        Markdown with a YAML header.
    """
    args, model = trainer.args, get_base_model(trainer.model)
    config = getattr(model, "config", None)
    # `save_model_files` merges LoRA only into the final model.
    is_adapter = model is not trainer.model and (
        trainer.is_in_train or not (trainer.retention_config.merge_lora and has_lora(trainer.model))
    )
    training_size = len(trainer.train_dataset) if isinstance(trainer.train_dataset, Sized) else None
    return render_card(
        template_name,
        {
            "model_name": Path(args.output_dir).resolve().name,
            "base_model": getattr(config, "name_or_path", None),
            "library_name": "peft" if is_adapter else "transformers",
            "tags": getattr(model, "model_tags", None),
        },
        metadata,
        args=args,
        config=config,
        model_class=next(base for base in type(model).__mro__ if not issubclass(base, FSDPModule)),
        model_id=trainer.hub_model_id,
        is_adapter=is_adapter,
        parameter_count=sum(
            weight.numel() for name, weight in model.named_parameters() if "lora_" not in name
        ),
        training_size=training_size,
        replay_sets=trainer.replay_sets if trainer.method else [],
        held_out_losses=trainer.forgetting.latest_losses,
        hyperparameters=_collect_hyperparameters(trainer, hyperparameter_names),
        scores=next(
            (callback.get_scores(trainer) for callback in trainer.list_callbacks(ScoringCallback)), {}
        ),
        step=get_weights_step(trainer),
        is_best_checkpoint=_has_best_weights(trainer),
        log_history=trainer.state.log_history,
        **context,
    )


def _collect_hyperparameters(trainer: RetentionMixin, extra_names: tuple[str, ...]) -> dict[str, Any]:
    args = trainer.args
    batch_size = {"examples per step": trainer.get_total_train_batch_size(args)}
    if batch_tokens := getattr(args, "batch_tokens", None):
        batch_size = {"tokens per step": batch_tokens * args.world_size * args.gradient_accumulation_steps}
    settings = {
        **{name: getattr(args, name) for name in extra_names},
        "retention": trainer.retention_config.retention,
        **(trainer.method.hyperparameters if trainer.method else {}),
        **{name: getattr(args, name) for name in (*_OPTIMIZER_SETTINGS, "seed")},
    }
    return {
        "steps": f"{trainer.state.global_step} of {trainer.state.max_steps}",
        **batch_size,
        "mixed precision": trainer.accelerator.mixed_precision,
        **{f"`{name}`": value for name, value in settings.items()},
        **({"LoRA rank": trainer.model.active_peft_config.r} if has_lora(trainer.model) else {}),
    }


def _has_best_weights(trainer: RetentionMixin) -> bool:
    is_reloaded = trainer.args.load_best_model_at_end and trainer.state.best_model_checkpoint
    return bool(is_reloaded) and not trainer.is_in_train


def _check_weights_are_finite(trainer: RetentionMixin) -> None:
    """A finite loss may still have a gradient that is not finite."""
    if trainer.is_sharded and not trainer.accelerator.is_fsdp2:
        return
    # Under FSDP2, `isfinite` adds the sums of all shards, so every process gets the same result.
    if not all(isfinite(weight.sum()) for weight in trainer.model.parameters()):
        step = trainer.state.global_step
        raise DivergenceError(f"the weights are not finite after step {step}; try a lower --learning_rate")
