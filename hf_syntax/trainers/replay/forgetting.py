"""Measure forgetting as the loss on held-out replay data, beside its value before training."""

import logging
from dataclasses import dataclass
from pathlib import Path

import torch
from datasets.fingerprint import Hasher

from ...errors import InputError
from ...utils.fingerprints import read_json_if_exists, write_json_atomically
from ..losses import get_loss
from .replay_set import ReplaySet, use_replay_model
from .self_replay import SampledSource
lazy from ..retention_mixin import RetentionMixin

REPLAY_STATE_FILE = "replay_state.json"


@dataclass(frozen=True)
class HeldOutLoss:
    """The latest measurement of one replay set.

    Attributes:
        replay_set: The set.
        step: The step that the weights are from.
        loss: The mean loss on the held-out examples.
        initial_loss: The same before training, unless a checkpoint did not have it.
    """

    replay_set: ReplaySet
    step: int
    loss: float
    initial_loss: float | None


class ForgettingMonitor:
    """Holds what only the initial weights can provide: the initial losses, and the samples of self-replay.

    Every process must call its methods.

    Args:
        trainer: Whose `replay_sets` are measured.

    Attributes:
        latest_losses: The result of the last evaluation.
    """

    def __init__(self, trainer: RetentionMixin) -> None:
        self._trainer = trainer
        self._sampled_sources = {
            item.name: item.source for item in trainer.replay_sets if isinstance(item.source, SampledSource)
        }
        self._initial_losses: dict[str, float] = {}
        self._has_begun = False
        self.latest_losses: list[HeldOutLoss] = []

    def begin_training(self, sample_count: int, checkpoint: Path | None) -> None:
        """Record the initial state, unless an earlier call has. `sample_count` is for self-replay."""
        if checkpoint:
            self._load_state(checkpoint)
        elif not self._has_begun:
            self._record_initial_state(sample_count)
        self._has_begun, self.latest_losses = True, []

    def evaluate(self, step: int) -> None:
        """Set `latest_losses` to those of the current weights, which are from `step`."""
        losses = self._compute_losses() if self._has_begun else self._record_initial_state(0)
        self.latest_losses = [
            HeldOutLoss(item, step, losses[item.name], self._initial_losses.get(item.name))
            for item in self._trainer.replay_sets
            if item.name in losses
        ]

    def get_metrics(self, prefix: str) -> dict[str, float]:
        """Return `latest_losses` under keys such as `eval_replay_loss` and `eval_replay_initial_loss`."""
        return {
            item.replay_set.format_metric_name(f"{prefix}_replay", suffix): value
            for item in self.latest_losses
            for suffix, value in (("loss", item.loss), ("initial_loss", item.initial_loss))
            if value is not None
        }

    def save_state(self, checkpoint: Path) -> None:
        """Write `REPLAY_STATE_FILE`, if there is replay data."""
        if self._trainer.replay_sets and self._trainer.args.should_save:
            state = {
                "initial_losses": self._initial_losses,
                "fingerprints": self._compute_fingerprints(),
                "samples": {name: source.samples for name, source in self._sampled_sources.items()},
            }
            write_json_atomically(checkpoint / REPLAY_STATE_FILE, state)

    def _load_state(self, checkpoint: Path) -> None:
        state = read_json_if_exists(checkpoint / REPLAY_STATE_FILE) or {}
        for name, source in self._sampled_sources.items():
            if name not in state.get("samples", {}):  # The weights may no longer be the initial ones.
                raise InputError(
                    f"{checkpoint}: has no self-replay samples; resume with the original `replay_dataset`"
                )
            source.set_samples(state["samples"][name])
        fingerprints, self._initial_losses = self._compute_fingerprints(), {}
        for name, loss in (state.get("initial_losses") or {}).items():
            if fingerprints.get(name) == state["fingerprints"][name]:
                self._initial_losses[name] = loss
            elif name in fingerprints:
                logging.getLogger(__name__).warning(
                    "%s: the replay data or its order has changed, so the initial replay loss is unknown",
                    checkpoint,
                )

    def _record_initial_state(self, sample_count: int) -> dict[str, float]:
        for source in self._sampled_sources.values():
            source.generate_samples(sample_count)
        self._initial_losses = self._compute_losses()
        return self._initial_losses

    def _compute_fingerprints(self) -> dict[str, str]:
        return {item.name: Hasher.hash(item.source.held_out) for item in self._trainer.replay_sets}

    def _compute_losses(self) -> dict[str, float]:
        losses = {item.name: self._compute_loss(item) for item in self._trainer.replay_sets}
        return {name: loss for name, loss in losses.items() if loss is not None}

    @torch.no_grad()
    def _compute_loss(self, replay_set: ReplaySet) -> float | None:
        trainer = self._trainer
        if not (examples := replay_set.source.held_out):
            return None
        batches = replay_set.collate_micro_batches(examples, draw_index=0)
        if not any(map(trainer.count_targets, batches)):
            return None
        total = torch.zeros((), device=trainer.args.device)
        with use_replay_model(trainer.model) as model, trainer.accelerator.autocast():
            for batch, weight in replay_set.select_local_batches(batches):
                output = replay_set.run_model(model, replay_set.prepare_batch(batch))
                total += weight * get_loss(output).float().to(total.device)
        return trainer.accelerator.reduce(total, "sum").item()
