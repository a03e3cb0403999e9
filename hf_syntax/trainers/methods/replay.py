"""Experience replay: add the gradient of a batch of each old task to that of the new task."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import InputError
from ..gradients import Accumulator, Gradients, make_accumulator
from ..gramian import combine_gradients, compute_gramian
from ..losses import Batch, check_softmax_loss, compute_distillation_loss, get_loss
from ..reference import ReferenceWeights
from ..replay.replay_set import ReplaySet, use_replay_model
from ..sharding import is_sharded_model, save_tensors
from .base import RetentionMethod
lazy from ..retention_mixin import RetentionMixin

_MAX_PROBE_STEPS = 200  # whose replay batches are searched for a target


def compute_loss_weights(gramian: Tensor, ratio: float) -> Tensor:
    """Compute the weights, at most 1, that scale each replay gradient to `ratio` times the task's norm.

    The gradient of a small replay batch is mostly noise, and unscaled it would dominate the update.

    Args:
        gramian: `(loss_count, loss_count)`. The first loss is the task's, and its weight is 1.
        ratio: `replay_ratio`.

    Returns:
        `(loss_count,)`.
    """
    task, replay = gramian[0, :1], gramian.diagonal()[1:]
    return torch.cat(
        [torch.ones_like(task), (ratio * (task / replay).sqrt()).clamp(max=1).where(replay > 0, 1)]
    )


class ReplayMethod(RetentionMethod):
    """`retention="replay"`. With `replay_targets="original"`, it distills from the initial weights."""

    state_file_name = "original.safetensors"

    def __init__(self, trainer: RetentionMixin) -> None:
        super().__init__(trainer)
        self.reference: ReferenceWeights | None = None
        self._accumulators: list[Accumulator] = []

    @property
    def hyperparameters(self) -> dict[str, Any]:
        weight_name = "replay_ratio" if self.config.replay_weight is None else "replay_weight"
        batch_size = {"replay_batch_size": self.trainer.replay_batch_size}
        return self._get_settings("replay_targets") | batch_size | self._get_settings(weight_name)

    def count_replay_examples(self, step_count: int) -> int:
        return step_count * self.trainer.replay_batch_size

    def begin_training(self) -> None:
        model = self.trainer.model
        if self.config.replay_targets == "original" and self.reference is None:
            self.reference = ReferenceWeights(model)
        self._accumulators = [make_accumulator(model) for _ in self.trainer.replay_sets]
        for replay_set in self.trainer.replay_sets:
            self._check_targets(replay_set)

    def set_gradients(self, task_gradients: Gradients) -> dict[str, Tensor | float]:
        trainer, replay_sets = self.trainer, self.trainer.replay_sets
        with use_replay_model(trainer.model, keep_checkpointing=True) as model:
            results = [
                self._compute_gradients(model, replay_set, accumulator)
                for replay_set, accumulator in zip(replay_sets, self._accumulators, strict=True)
            ]
        gradients = [task_gradients, *(replay_gradients for replay_gradients, _ in results)]
        gramian = compute_gramian(gradients, self.args.device)
        if is_sharded_model(trainer.model):  # Replicas multiply every entry equally, which changes no weight.
            gramian = trainer.accelerator.reduce(gramian, "sum")
        if self.config.replay_weight is None:
            weights = compute_loss_weights(gramian, self.config.replay_ratio)
        else:
            weights = torch.full_like(gramian[0], self.config.replay_weight)
            weights[0].fill_(1)
        shared_weights = self.compute_shared_weights(gramian, weights)
        for parameter, gradient in combine_gradients(gradients, shared_weights, weights).items():
            parameter.grad = gradient

        losses = trainer.accelerator.reduce(torch.stack([loss for _, loss in results]), "sum")
        values = {
            ("replay", "loss"): losses,
            ("replay", "weight"): weights[1:],
            ("", "conflict_rate"): (gramian[0, 1:] < 0).float(),
        }
        return {
            replay_set.format_metric_name(*affixes): column[index]
            for index, replay_set in enumerate(replay_sets)
            for affixes, column in values.items()
        }

    def compute_shared_weights(self, gramian: Tensor, loss_weights: Tensor) -> Tensor:
        """Compute the weight of each loss's gradient on the parameters that several losses use."""
        return loss_weights

    def save_state(self, checkpoint: Path) -> None:
        if self.reference:
            save_tensors(self.reference.tensors, checkpoint / self.state_file_name, self.args.should_save)

    def load_state(self, checkpoint: Path) -> None:
        if self.reference:
            self.reference.load_file(self._get_state_file(checkpoint))

    def end_training(self) -> None:
        self._accumulators = []

    def _compute_gradients(
        self, model: nn.Module, replay_set: ReplaySet, accumulator: Accumulator
    ) -> tuple[Gradients, Tensor]:
        """Return the gradients of the step's replay batch, and this process's part of its mean loss."""
        batches = replay_set.sample_micro_batches(self.trainer.state.global_step)
        local_batches = replay_set.select_local_batches(batches)
        total_loss, scaler = torch.zeros((), device=self.args.device), self.trainer.accelerator.scaler
        for number, (batch, weight) in enumerate(local_batches, start=1):
            loss = self._compute_loss(model, replay_set, replay_set.prepare_batch(batch)).float() * weight
            total_loss += loss.detach().to(self.args.device)
            if loss.requires_grad:
                loss = loss * accumulator.loss_factor
                with accumulator.capture(is_last=number == len(local_batches)):
                    # Under fp16, Trainer unscales the gradients, and skips a step that overflowed.
                    (scaler.scale(loss) if scaler else loss).backward()
        gradients = accumulator.reduce()
        if not gradients and any(map(self.trainer.count_targets, batches)):
            raise InputError("the replay loss depends on no trainable parameter; check `replay_loss`")
        return gradients, total_loss

    def _compute_loss(self, model: nn.Module, replay_set: ReplaySet, batch: Batch) -> Tensor:
        if self.reference is None:
            return get_loss(self._run_model(model, replay_set, batch))
        with self.reference.activate():
            reference_output = self._run_model(model, replay_set, batch)
        return compute_distillation_loss(self._run_model(model, replay_set, batch), reference_output)

    def _run_model(self, model: nn.Module, replay_set: ReplaySet, batch: Batch) -> Any:
        with self.trainer.accelerator.autocast():  # It caches the weights that it casts until it exits.
            return replay_set.run_model(model, batch)

    def _check_targets(self, replay_set: ReplaySet) -> None:
        """Every process checks the same batch, so all of them raise or none does."""
        batches = (
            batch for step in range(_MAX_PROBE_STEPS) for batch in replay_set.sample_micro_batches(step)
        )
        if (batch := next(filter(self.trainer.count_targets, batches), None)) is None:
            raise InputError(
                f"the {' '.join(filter(None, (replay_set.name, 'replay')))} examples have no targets: every"
                " label is -100. Check `replay_dataset` and `replay_collator`"
            )
        if self.reference:
            with use_replay_model(self.trainer.model, keep_checkpointing=True) as model:
                check_softmax_loss(self._run_model(model, replay_set, replay_set.prepare_batch(batch)))
