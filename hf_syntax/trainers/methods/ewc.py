"""Elastic weight consolidation (Kirkpatrick et al. 2017): a quadratic penalty, weighted by the Fisher."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from tqdm.auto import tqdm

from ...errors import InputError
from ...utils.model_modes import use_seed
from ..collectives import sum_across_processes
from ..gradients import GradientAccumulator, Gradients, capture_gradients
from ..lora import compute_weight_delta, get_lora_layers
from ..losses import compute_sampled_loss, get_loss
from ..replay.replay_set import use_replay_model
from ..sharding import get_local_shard, has_nonzero_values, is_sharded_model, save_tensors, shard_like
from .base import RetentionMethod
lazy from ..retention_mixin import RetentionMixin

_PENALTY_BATCH_SIZE = 16  # Weights in one kernel launch. Their differences are held in memory together.


class EWCMethod(RetentionMethod):
    """`retention="ewc"`."""

    state_file_name = "ewc.safetensors"

    def __init__(self, trainer: RetentionMixin) -> None:
        super().__init__(trainer)
        get_lora_layers(trainer.model)  # This rejects an unsupported adapter before any work.

    @cached_property
    def regularizer(self) -> EWCRegularizer:
        """The penalty. It is created on first use, because FSDP replaces the parameters before that."""
        return EWCRegularizer(self.trainer.model)

    @property
    def hyperparameters(self) -> dict[str, Any]:
        return self._get_settings("ewc_lambda", "fisher_samples", "fisher_labels", "fisher_refresh_steps")

    def count_replay_examples(self, step_count: int) -> int:
        return self.config.fisher_samples * (self._get_estimate_index(step_count - 1) + 1)

    def set_gradients(self, task_gradients: Gradients) -> dict[str, float]:
        step, interval = self.trainer.state.global_step, self.config.fisher_refresh_steps
        # The estimate comes first, because it requires `.grad` to be None.
        if not self.regularizer.fisher or (interval and step % interval == 0):
            with use_replay_model(self.trainer.model, keep_checkpointing=True) as model:
                self.regularizer.estimate_fisher(
                    self._iter_example_losses(model, self._get_estimate_index(step))
                )
        for parameter, gradient in task_gradients.items():
            parameter.grad = gradient
        scaler = self.trainer.accelerator.scaler
        loss_scale = scaler.scale(torch.ones((), device=self.args.device)) if scaler else None
        self.regularizer.add_penalty_gradient(self.config.ewc_lambda, loss_scale)
        return {}

    def save_state(self, checkpoint: Path) -> None:
        if self.regularizer.fisher:
            save_tensors(
                self.regularizer.state_dict(), checkpoint / self.state_file_name, self.args.should_save
            )

    def load_state(self, checkpoint: Path) -> None:
        self.regularizer.load_file(self._get_state_file(checkpoint))

    def _get_estimate_index(self, step: int) -> int:
        return step // self.config.fisher_refresh_steps if self.config.fisher_refresh_steps else 0

    def _iter_example_losses(self, model: nn.Module, estimate_index: int) -> Iterator[tuple[Tensor, int]]:
        trainer, args, config = self.trainer, self.args, self.config
        compute_loss = compute_sampled_loss if config.fisher_labels == "sampled" else get_loss
        examples = [
            (replay_set, index, example)
            for replay_set in trainer.replay_sets
            for index, example in enumerate(
                replay_set.source.draw_examples(estimate_index, config.fisher_samples)
            )
        ]
        if not is_sharded_model(trainer.model):
            examples = examples[args.process_index :: args.world_size]
        is_quiet = args.disable_tqdm or args.process_index > 0
        for replay_set, index, example in tqdm(examples, "Fisher", leave=False, disable=is_quiet):
            with use_seed(args.seed, estimate_index, index):
                batch = replay_set.collator([example])
                if target_count := trainer.count_targets(batch):
                    yield (
                        compute_loss(replay_set.run_model(model, replay_set.prepare_batch(batch))),
                        target_count,
                    )


class EWCRegularizer:
    """The penalty `ewc_lambda / 2 * sum(fisher * (weight - anchor) ** 2)` on a model's trainable weights.

    Under LoRA it applies to the merged weights. The Fisher information of the adapter itself is useless: one
    factor is initialized to zero, which makes the gradient of the other zero.

    Attributes:
        anchor: The initial weights, by name and sharded as they are. A new adapter has none: its update is 0.
        fisher: The diagonal Fisher information, likewise.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self._lora_layers = model, get_lora_layers(model)
        self._lora_factors = dict.fromkeys(  # Every process must visit them in the same order.
            parameter
            for layer in self._lora_layers.values()
            for name, parameter in layer.named_parameters()
            if name.startswith("lora_")
        )
        self._weights: dict[str, Tensor] = {
            name: parameter
            for name, parameter in model.named_parameters()
            if parameter.requires_grad and parameter not in self._lora_factors
        } | {name: layer.weight for name, layer in self._lora_layers.items()}
        self.anchor: dict[str, Tensor] = {}
        self.fisher: dict[str, Tensor] = {}
        self._anchored_names: set[str] = set()  # includes the adapters that are omitted from `anchor`

    def estimate_fisher(self, example_losses: Iterable[tuple[Tensor, int]]) -> None:
        """Estimate the diagonal Fisher information. The first call also stores the weights in `anchor`.

        Weights that the losses do not use, such as those of a new head, are not penalized.

        Args:
            example_losses: The mean loss and the target count of one example at a time. In a batch, the
                gradients would cancel before they were squared. Under FSDP, every process must have the same
                examples, so that the mean over processes is the gradient of one. Otherwise each has its own.
        """
        self._anchored_names.update(self.fisher)
        self.fisher = {}  # Free the previous estimate first.
        weights = list(dict.fromkeys(self._weights.values()))
        sum_squares = _sum_sharded_squares if is_sharded_model(self._model) else _sum_replicated_squares
        with _require_only_gradients(self._model, weights):
            squares, target_count = sum_squares(weights, example_losses)
        fisher = {weight: total.div_(target_count) for weight, total in squares.items()}
        self.fisher = {name: fisher[weight] for name, weight in self._weights.items() if weight in fisher}
        if not self.fisher:
            raise InputError("the replay examples have no targets, so EWC has no Fisher information")
        self._extend_anchor()

    def add_penalty_gradient(self, ewc_lambda: float, loss_scale: Tensor | None = None) -> None:
        """Add the gradient of the penalty to `.grad`, times the scalar `loss_scale` under fp16."""
        for name in filter(self._lora_layers.__contains__, self.fisher):
            update = self._compute_lora_update(name)
            difference = update.detach() - self.anchor[name] if name in self.anchor else update.detach()
            gradient = ewc_lambda * self.fisher[name] * difference
            update.backward((gradient if loss_scale is None else gradient * loss_scale).to(update.dtype))
        for factor in self._lora_factors:
            if factor.grad is not None:  # The gradient of a sharded product may be an unreduced sum.
                factor.grad = shard_like(factor.grad, factor)
        weight_names = [name for name in self.fisher if name not in self._lora_layers]
        for names in batched(weight_names, _PENALTY_BATCH_SIZE, strict=False):
            rows = []
            for name in names:
                if (weight := self._weights[name]).grad is None:
                    weight.grad = torch.zeros_like(weight)
                rows.append(map(get_local_shard, (weight, weight.grad, self.anchor[name], self.fisher[name])))
            weights, gradients, anchors, fishers = zip(*rows, strict=True)
            differences = torch._foreach_sub(weights, anchors)
            if loss_scale is not None:
                for difference in differences:
                    difference.mul_(loss_scale.to(difference.device))
            torch._foreach_addcmul_(gradients, fishers, differences, value=ewc_lambda)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the tensors under the keys `anchor/NAME` and `fisher/NAME`."""
        return {
            f"{prefix}/{name}": tensor
            for prefix, tensors in {"anchor": self.anchor, "fisher": self.fisher}.items()
            for name, tensor in tensors.items()
        }

    def load_file(self, file: Path) -> None:
        """Restore a `state_dict` from a safetensors file, with the devices and sharding of the weights."""
        with safe_open(file, "pt") as saved:
            keys = set(saved.keys())
            self.anchor, self.fisher = (
                {
                    name: shard_like(saved.get_tensor(f"{prefix}/{name}"), weight)
                    for name, weight in self._weights.items()
                    if f"{prefix}/{name}" in keys
                }
                for prefix in ("anchor", "fisher")
            )
        if unknown_keys := keys - self.state_dict().keys():
            raise InputError(
                f"{file}: the model has no weight for {min(unknown_keys)}; resume with the original one"
            )

    @torch.no_grad()
    def _extend_anchor(self) -> None:
        for name in self.fisher:
            if name in self.anchor or name in self._anchored_names:
                continue
            if name in self._lora_layers:
                update = self._compute_lora_update(name)
                if has_nonzero_values(update):
                    self.anchor[name] = update
            else:
                self.anchor[name] = self._weights[name].detach().clone()

    def _compute_lora_update(self, name: str) -> Tensor:
        """The update of a LoRA layer, sharded as its weight is."""
        return shard_like(compute_weight_delta(self._lora_layers[name]), self._weights[name])


def _sum_replicated_squares(
    weights: list[Tensor], example_losses: Iterable[tuple[Tensor, int]]
) -> tuple[dict[Tensor, Tensor], int]:
    """Sum the squared gradient of each example, and its target count, over all processes."""
    squares, total_count = GradientAccumulator(weights, torch.float32), 0
    with capture_gradients(weights, lambda weight, gradient: squares.add(weight, gradient.float().square_())):
        for loss, target_count in example_losses:
            (loss * target_count).backward()
            total_count += target_count
    return squares.reduce(), sum_across_processes([total_count])[0]


def _sum_sharded_squares(
    weights: list[Tensor], example_losses: Iterable[tuple[Tensor, int]]
) -> tuple[dict[Tensor, Tensor], int]:
    """Square after each backward pass. During it, FSDP may reduce a tied weight's gradient in parts."""
    squares: dict[Tensor, Tensor] = {}
    total_count = 0
    for loss, target_count in example_losses:
        (loss.float() * target_count).backward()
        total_count += target_count
        for weight in weights:
            if (gradient := weight.grad) is not None:
                if weight not in squares:
                    squares[weight] = torch.zeros_like(gradient, dtype=torch.float32)
                shard, weight.grad = get_local_shard(gradient).float(), None
                get_local_shard(squares[weight]).addcmul_(shard, shard)
    return squares, total_count


@contextmanager
def _require_only_gradients(model: nn.Module, weights: list[Tensor]) -> Iterator[None]:
    """Temporarily unfreeze `weights`, such as those under a LoRA adapter, and freeze the other parameters."""
    flags, selected = {parameter: parameter.requires_grad for parameter in model.parameters()}, set(weights)
    for parameter in flags:
        parameter.requires_grad_(parameter in selected)
    try:
        yield
    finally:
        for parameter, flag in flags.items():
            parameter.requires_grad_(flag)
