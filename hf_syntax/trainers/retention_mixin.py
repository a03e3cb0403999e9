"""Add retention to `Trainer` or to one of its subclasses."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from itertools import islice
from math import ceil, inf
from pathlib import Path
from typing import Any

import torch
from accelerate.data_loader import DataLoaderShard
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import TrainerCallback
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from ..errors import InputError
from ..utils.transfers import move_to_device
from .callbacks import ModelCardCallback, RetentionCallback, ScoringCallback, get_weights_step
from .checkpoints import find_last_checkpoint
from .collectives import sum_across_processes
from .gathering import GatherCallback
from .gradients import Accumulator, capture_gradients, list_trainable_parameters, make_accumulator
from .lora import get_base_model
from .losses import Batch, count_targets
from .methods import RETENTION_METHODS, RetentionMethod
from .replay.forgetting import ForgettingMonitor
from .replay.preparation import build_replay_sets, prepare_for_sft
from .replay.replay_set import Collator, ReplayLoss
from .retention_arguments import RetentionConfig, check_supports_sharding
from .saving import manage_checkpoints
from .saving_mixin import SavingMixin
from .sharding import check_trainable_parameters_are_sharded, is_sharded_model, reshard_model

_DEFAULT_REPLAY_FRACTION = 0.25  # of the training examples


class RetentionMixin(SavingMixin):
    """Makes a trainer retain old tasks. List it before the trainer's class.

    The trainer also saves every model with a card, and deletes and uploads only the model's own files.

    Args:
        *trainer_args: Passed to the trainer.
        replay_dataset: The examples of the old task, indexable or iterable; `"self"` to sample them from a
            causal language model; or a dict of those by name. Every method but `"none"` requires it.
        replay_collator: Collates those examples. By default `data_collator`. It may be a dict by name.
        replay_loss: Maps `(model, batch)` to the old task's mean loss, or to a model output that contains
            it. By default `model(**batch)`. It may be a dict by name.
        retention_config: By default `args`, if that is a `RetentionConfig`, or else the default one.
        **trainer_kwargs: Passed to the trainer.

    Examples:
        >>> from transformers import Seq2SeqTrainer
        >>> from hf_syntax import RetentionMixin
        >>> class RetentionSeq2SeqTrainer(RetentionMixin, Seq2SeqTrainer): ...
    """

    def __init__(
        self,
        *trainer_args: Any,
        replay_dataset: Any = None,
        replay_collator: Collator | Mapping[str, Collator] | None = None,
        replay_loss: ReplayLoss | Mapping[str, ReplayLoss] | None = None,
        retention_config: RetentionConfig | None = None,
        **trainer_kwargs: Any,
    ) -> None:
        super().__init__(*trainer_args, **trainer_kwargs)
        default_config = self.args if isinstance(self.args, RetentionConfig) else RetentionConfig()
        self.retention_config = retention_config or default_config
        self._check_arguments()
        self.replay_sets = build_replay_sets(self, replay_dataset, replay_collator, replay_loss)
        if (retention := self.retention_config.retention) != "none" and not self.replay_sets:
            raise InputError(
                f"retention={retention!r} requires a `replay_dataset` of the task to retain; pass one, or"
                " 'self' for a causal language model, or set retention='none'"
            )
        if not self._uses_trainer_step:
            self.loss_is_scaled_for_ga = False  # `training_step` weights each micro-batch.
        if self.accelerator.is_fsdp2 and not is_sharded_model(self.model):
            self.add_callback(GatherCallback(self.model))
        if not self.list_callbacks(ModelCardCallback):
            self.add_callback(ModelCardCallback())
        self._reset_retention_state()
        self._task_accumulator: Accumulator | None = None
        self._pending_logs: dict[str, tuple[Tensor | float, int]] = {}  # a sum and its number of steps
        self._is_evaluating = False
        self._pending_metric_prefix: str | None = None

    @property
    def is_sharded(self) -> bool:
        """Whether each process holds only a part of the model, or of each sequence."""
        return self.accelerator.is_fsdp2 or self._uses_trainer_step

    @property
    def replay_batch_size(self) -> int:
        """The number of examples of each replay set in one optimizer step, over all processes."""
        total_size = self.get_total_train_batch_size(self.args) * _DEFAULT_REPLAY_FRACTION
        return self.retention_config.replay_batch_size or ceil(total_size / len(self.replay_sets))

    @property
    def replay_micro_batch_size(self) -> int:
        """The maximum number of replay examples in one forward pass."""
        size = getattr(self.args, "replay_micro_batch_size", self.args.per_device_train_batch_size)
        # Replay holds complete logits, which trl's training step never does.
        return size if self.retention_config.replay_batch_size else ceil(size * _DEFAULT_REPLAY_FRACTION)

    @property
    def _uses_trainer_step(self) -> bool:
        return any(self._get_unsupported_sharding().values())

    def prepare_replay_dataset(self, dataset: Any, argument_name: str) -> Any:
        """Prepare a replay set as the trainer prepares `train_dataset`. Override this for another trainer.

        Args:
            dataset: One dataset of `replay_dataset`.
            argument_name: Names it in error messages.

        Returns:
            Examples for the collator. Only trl's `SFTTrainer` changes them by default.
        """
        return prepare_for_sft(self, dataset, argument_name) if hasattr(self, "_formatting_func") else dataset

    def count_targets(self, batch: Batch) -> int:
        """Count the terms of the model's mean loss on `batch`."""
        return count_targets(self.model, batch, self.label_names)

    def move_batch(self, batch: Batch, *, pack: bool) -> Batch:
        """Move a batch to the training device. If `pack`, a `pack_batch` method of the model runs first."""
        if pack and (pack_batch := getattr(get_base_model(self.model), "pack_batch", None)):
            batch = pack_batch(batch)
        return move_to_device(batch, self.args.device)

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any
    ) -> TrainOutput:
        """Train with the output directory locked.

        Args:
            resume_from_checkpoint: A checkpoint, or True for the last complete one in `output_dir`.
            *args: Passed to `Trainer.train`.
            **kwargs: Passed to `Trainer.train`.

        Returns:
            The step count, the mean training loss and speed metrics.
        """
        checkpoint: Any = resume_from_checkpoint
        if checkpoint is True and not (checkpoint := find_last_checkpoint(self.args.output_dir)):
            raise InputError(f"{self.args.output_dir}: no complete checkpoint to resume from")
        if self.model_init:
            self._reset_retention_state()
        callback = _BoundaryCallback(self, Path(checkpoint) if checkpoint else None)
        self.callback_handler.callbacks.insert(0, callback)  # The others close their logs when training ends.
        try:
            with manage_checkpoints(self):
                output = super().train(str(checkpoint) if checkpoint else None, *args, **kwargs)
        finally:
            self.remove_callback(callback)
            self._task_accumulator = None
            if self.method:
                self.method.end_training()
        return output._replace(metrics=output.metrics | self.forgetting.get_metrics("eval"))

    def begin_retention(self, checkpoint: Path | None = None) -> None:
        """Record the initial model's state, or load it from `checkpoint`. `train` calls this."""
        reshard_model(self.model)
        sample_count = self.method.count_replay_examples(self.state.max_steps) if self.method else 0
        self.forgetting.begin_training(sample_count, checkpoint)
        if self.method:
            if is_sharded_model(self.model):
                check_trainable_parameters_are_sharded(self.model)
            self._task_accumulator = make_accumulator(self.model)
            self.method.begin_training()
            if checkpoint:
                self.method.load_state(checkpoint)

    def get_train_dataloader(self) -> DataLoader[Any]:
        """As in `Trainer`, but with batches on the host."""
        return self._keep_batches_on_host(super().get_train_dataloader())

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device
    ) -> tuple[list[Batch], Any]:
        """Return the micro-batches of one step, and their number of targets over all processes."""
        # When resumed from its final step, Trainer would take one more before checking `max_steps`.
        if 0 < self.state.max_steps <= self.state.global_step:
            self.control.should_training_stop = True
            return [], None
        if self._uses_trainer_step:
            return super().get_batch_samples(epoch_iterator, num_batches, device)
        # Trainer's count is missing or unused for many models, including BERT, and is on the device.
        batches = list(islice(epoch_iterator, num_batches))
        return batches, sum_across_processes([sum(map(self.count_targets, batches))])[0]

    def training_step(self, model: nn.Module, inputs: Batch, num_items_in_batch: Any = None) -> Tensor:
        """Run `Trainer.training_step`. After a step's last micro-batch, the retention method sets `.grad`.

        Args:
            model: The model, possibly wrapped.
            inputs: One micro-batch.
            num_items_in_batch: The number of targets in the step, over all processes.

        Returns:
            The micro-batch's contribution to the logged loss.
        """
        if is_sharded_model(model) and not self._uses_trainer_step:
            self.model.set_requires_gradient_sync(True)  # Trainer would accumulate unsharded gradients.
        if self._uses_trainer_step:
            loss = super().training_step(model, inputs, num_items_in_batch)
        elif self.method is None:
            loss = self._backward_weighted_loss(model, inputs, num_items_in_batch, self.args.world_size)
        else:
            loss = self._run_retention_step(self.method, model, inputs, num_items_in_batch)
        for callback in self.list_callbacks(RetentionCallback):
            callback.on_micro_batch_end(self, loss)
        return loss

    def evaluate(
        self,
        eval_dataset: Any = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
        **kwargs: Any,
    ) -> dict[str, float]:
        """As in `Trainer`, and measure forgetting. A `ScoringCallback` replaces the prediction loop."""
        scoring = next(iter(self.list_callbacks(ScoringCallback)), None)
        if scoring or (self.replay_sets and eval_dataset is None and self.eval_dataset is None):
            metrics = (scoring.get_metrics(self) if scoring else {}) | self.measure_forgetting(
                metric_key_prefix
            )
            self.log(metrics)
            self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
            return metrics
        with ExitStack() as stack:
            if not self._is_evaluating:  # Trainer calls this again for each of several datasets.
                self._is_evaluating, self._pending_metric_prefix = True, metric_key_prefix
                stack.callback(setattr, self, "_is_evaluating", False)
            return super().evaluate(eval_dataset, ignore_keys, metric_key_prefix, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        """As in `Trainer`. The first loop of an evaluation also returns the held-out replay losses."""
        prefix, self._pending_metric_prefix = self._pending_metric_prefix, None
        output = super().evaluation_loop(*args, **kwargs)
        if prefix and self._is_evaluating:
            output.metrics.update(self.measure_forgetting(prefix))
        return output

    def measure_forgetting(self, metric_key_prefix: str = "eval") -> dict[str, float]:
        """Compute the loss on the held-out examples of each replay set. Every process must call this.

        Args:
            metric_key_prefix: Starts each key.

        Returns:
            `eval_replay_loss` and `eval_replay_initial_loss`. A set's name follows `replay`.
        """
        self.forgetting.evaluate(get_weights_step(self))
        return self.forgetting.get_metrics(metric_key_prefix)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Add the retention method's values to each log of the training loss."""
        if "loss" in logs:
            logs |= {name: float(total) / count for name, (total, count) in self._pending_logs.items()}
            self._pending_logs.clear()
        super().log(logs, start_time)

    def _reset_retention_state(self) -> None:
        retention = self.retention_config.retention
        self.method = None if retention == "none" else RETENTION_METHODS[retention](self)
        self.forgetting = ForgettingMonitor(self)

    def _get_unsupported_sharding(self) -> dict[str, bool]:
        return {
            "DeepSpeed": self.is_deepspeed_enabled,
            "FSDP1": (self.is_fsdp_enabled or self.is_fsdp_xla_enabled) and not self.accelerator.is_fsdp2,
            "tensor, context or sequence parallelism": (
                self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1
            ),
            "a model that `from_pretrained` has sharded": self.is_distributed_loading_by_transformers,
        }

    def _check_arguments(self) -> None:
        args, retention = self.args, self.retention_config.retention
        check_supports_sharding(retention, self._get_unsupported_sharding())
        if retention != "none" and "lomo" in args.optim:
            raise InputError(
                f"optim={args.optim.value!r} updates the weights during the backward pass, before"
                f" retention={retention!r} can act"
            )
        if args.n_gpu > 1:
            raise InputError(
                f"{args.n_gpu} GPUs are visible to one process; use `accelerate launch`, or set"
                " CUDA_VISIBLE_DEVICES to one GPU"
            )
        if int(os.environ.get("WORLD_SIZE", 1)) != args.world_size:
            raise InputError(
                f"{os.environ.get('WORLD_SIZE')} processes were launched, but each would train alone and"
                " overwrite the others' output; without GPUs, set use_cpu=True"
            )

    def _keep_batches_on_host(self, dataloader: DataLoader[Any]) -> DataLoader[Any]:
        if isinstance(dataloader, DataLoaderShard) and not self._uses_trainer_step:
            dataloader.device = None  # `training_step` counts the targets, and then moves the batch.
        return dataloader

    def _backward_weighted_loss(
        self, model: nn.Module, inputs: Batch, total_count: int | None, scale: int
    ) -> Tensor:
        """Backpropagate the mean loss, times `scale` and the micro-batch's fraction of the step's targets."""
        target_count = self.count_targets(inputs)
        # Trainer divides the loss by this value, which by default would weight all micro-batches equally.
        self.current_gradient_accumulation_steps = (
            (total_count or target_count) / (target_count * scale) if target_count else inf
        )
        # A `compute_loss_func` divides by the count that it receives, and Trainer multiplies by this factor.
        process_count = self.args.world_size if self.args.average_tokens_across_devices else 1
        divisor = max(target_count, 1) * process_count if self.compute_loss_func else None
        inputs = self.move_batch(inputs, pack=True)
        loss = super().training_step(model, inputs, divisor).to(self.args.device)
        return loss if target_count else torch.zeros_like(loss)  # A mean over no targets is NaN.

    def _run_retention_step(
        self, method: RetentionMethod, model: nn.Module, inputs: Batch, total_count: int | None
    ) -> Tensor:
        if self._task_accumulator is None:  # `training_step` was called outside `train`.
            self.begin_retention()
        accumulator, is_last = self._task_accumulator, self.accelerator.sync_gradients
        assert accumulator is not None
        # A micro-batch without targets still runs, because FSDP and trl communicate in every pass.
        if self.count_targets(inputs) or is_sharded_model(model):
            context = accumulator.capture(is_last)
        else:
            context = capture_gradients(list_trainable_parameters(self.model), lambda *_: None)
        with context:
            # DDP would average the gradients before the method combines them. The accumulator sums them.
            model = self.accelerator.unwrap_model(model)
            loss = self._backward_weighted_loss(model, inputs, total_count, accumulator.loss_factor)
        if is_last:
            for name, value in method.set_gradients(accumulator.reduce()).items():
                total, count = self._pending_logs.get(name, (0.0, 0))
                self._pending_logs[name] = total + value, count + 1
        return loss * (self.args.world_size / accumulator.loss_factor)  # The log averages over processes.


class _BoundaryCallback(TrainerCallback):
    """Acts when the model is sharded and restored, and when it has its final weights."""

    def __init__(self, trainer: RetentionMixin, checkpoint: Path | None) -> None:
        self.trainer, self.checkpoint = trainer, checkpoint

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.trainer.begin_retention(self.checkpoint)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        trainer = self.trainer
        trainer.is_in_train = False  # Trainer has reloaded the best weights, but sets this only later.
        is_current = any(item.step == get_weights_step(trainer) for item in trainer.forgetting.latest_losses)
        if not is_current and (metrics := trainer.measure_forgetting()):
            trainer.log(metrics)
            history = trainer.state.log_history  # Programs expect the run's summary to be its last entry.
            history.insert(-1, history.pop())
