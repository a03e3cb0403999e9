"""One optimizer step of additional syntactic training, in hf-syntax and in each baseline."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForMaskedLM, Trainer, TrainingArguments
lazy from torchjd import autojac
lazy from torchjd.aggregation import PCGrad

from hf_syntax.models.encoder.model import SyntacticModel, compute_syntax_loss
from hf_syntax.tokenization.packing import Packing
from hf_syntax.trainers.losses import Batch
from hf_syntax.trainers.retention_arguments import RetentionArguments
from hf_syntax.trainers.retention_trainer import RetentionTrainer

# Takes a task batch and a replay batch, and updates a model.
type Step = Callable[[Batch, Batch], None]


class PaddedModel(nn.Module):
    """A copy of a syntactic model on the transformers encoder, which computes padding and all MLM logits."""

    accepts_loss_kwargs = False

    def __init__(self, model: SyntacticModel) -> None:
        super().__init__()
        self.masked_lm = AutoModelForMaskedLM.from_config(deepcopy(model.config), attn_implementation="sdpa")
        self.masked_lm.load_state_dict(model.state_dict(), strict=False)
        self.syntax_head = deepcopy(model.syntax_head)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        labels: Tensor,
        word_starts: Tensor | None = None,
        packing: Packing | None = None,
    ) -> dict[str, Tensor]:
        """Compute the syntax loss if `word_starts` is passed, and the MLM loss otherwise."""
        if word_starts is None:
            return {"loss": self.masked_lm(input_ids, attention_mask=attention_mask, labels=labels).loss}
        output = self.masked_lm.base_model(
            input_ids, attention_mask=attention_mask, output_hidden_states=True
        )
        # The head takes flat states with their indices, and the collator's `node_indices`.
        state_indices = torch.arange(input_ids.numel(), device=input_ids.device).view_as(input_ids)
        hidden_states = [states.flatten(0, 1) for states in output.hidden_states]
        head_output = self.syntax_head(state_indices, attention_mask, word_starts, hidden_states, packing)
        return {"loss": compute_syntax_loss(head_output, labels)}


@dataclass(frozen=True)
class StepFactory:
    """Builds steps that all use the same precision, dropout, gradient clipping and fused AdamW.

    Attributes:
        model: The model of which each step trains a separate copy.
        training_kwargs: Keyword arguments for `TrainingArguments`.
    """

    model: SyntacticModel
    training_kwargs: dict[str, Any]

    def build_retention_trainer_step(self, retention: Any) -> Step:
        """Build the step of hf-syntax with the method `retention`."""
        current_replay_batch: Batch = {}
        trainer = RetentionTrainer(
            _copy_model(self.model),
            RetentionArguments(retention=retention, **self.training_kwargs),
            # The collator ignores the dataset, so that the trainer replays the same batch as the baselines.
            replay_dataset=[0],
            replay_collator=lambda _: current_replay_batch,
        )
        run_trainer_step = build_trainer_step(trainer)

        def run_step(task_batch: Batch, replay_batch: Batch) -> None:
            nonlocal current_replay_batch
            current_replay_batch = replay_batch
            run_trainer_step(task_batch, replay_batch)

        return run_step

    def build_transformers_trainer_step(self) -> Step:
        """Build the step of `transformers.Trainer`, without retention."""
        return build_trainer_step(Trainer(PaddedModel(self.model), TrainingArguments(**self.training_kwargs)))

    def build_autograd_ewc_step(self) -> Step:
        """Build the usual EWC step, which adds the penalty to the loss and differentiates the sum."""
        model = PaddedModel(self.model).to(self.model.device)
        # The values of the Fisher information do not affect the time, so they are random.
        terms = [
            (weight, weight.detach().clone(), torch.rand_like(weight))
            for weight in model.masked_lm.parameters()
        ]

        def compute_gradients(task_batch: Batch, _: Batch) -> None:
            penalty = sum((fisher * (weight - anchor) ** 2).sum() for weight, anchor, fisher in terms)
            (self._compute_loss(model, task_batch) + penalty / 2).backward()

        return _build_optimizer_step(model, compute_gradients)

    def build_flattened_pcgrad_step(self) -> Step:
        """Build PCGrad as in its paper: flatten each task's gradient, and project copies of those vectors."""
        model = PaddedModel(self.model).to(self.model.device)
        weights = list(model.parameters())

        def compute_gradients(task_batch: Batch, replay_batch: Batch) -> None:
            gradients = []
            for loss in self._compute_loss(model, task_batch), self._compute_loss(model, replay_batch):
                model.zero_grad()
                loss.backward()
                parts = (
                    torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights
                )
                gradients.append(nn.utils.parameters_to_vector(parts))
            projections = [gradient.clone() for gradient in gradients]
            for projection, other_gradient in zip(projections, reversed(gradients), strict=True):
                if (inner_product := projection @ other_gradient) < 0:
                    projection -= inner_product / (other_gradient @ other_gradient) * other_gradient
            weight_gradients = (projections[0] + projections[1]).split([weight.numel() for weight in weights])
            for weight, weight_gradient in zip(weights, weight_gradients, strict=True):
                weight.grad = weight_gradient.view_as(weight)

        return _build_optimizer_step(model, compute_gradients)

    def build_torchjd_pcgrad_step(self) -> Step:
        """Build the PCGrad step of the TorchJD library."""
        model = PaddedModel(self.model).to(self.model.device)
        weights = list(model.parameters())

        def compute_gradients(task_batch: Batch, replay_batch: Batch) -> None:
            losses = [self._compute_loss(model, task_batch), self._compute_loss(model, replay_batch)]
            # The chunk size is 1 because PyTorch cannot vectorize the backward pass of its attention kernels.
            autojac.backward(losses, inputs=weights, parallel_chunk_size=1)
            autojac.jac_to_grad(weights, PCGrad())

        return _build_optimizer_step(model, compute_gradients)

    def _compute_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        model.train("word_starts" in batch)  # As in `RetentionTrainer`, replay batches have no dropout.
        with torch.autocast(self.model.device.type, torch.bfloat16, enabled=self.training_kwargs["bf16"]):
            return model(**batch)["loss"]


def build_trainer_step(trainer: Trainer) -> Step:
    """Build a step that gets its gradients from `trainer.training_step`, outside the training loop."""
    model = trainer.accelerator.prepare(trainer.model)
    trainer.current_gradient_accumulation_steps = 1  # `Trainer` sets this only in its training loop.
    return _build_optimizer_step(model, lambda task_batch, _: trainer.training_step(model, task_batch))


def _build_optimizer_step(model: nn.Module, compute_gradients: Callable[[Batch, Batch], object]) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, weight_decay=0.0, fused=True)

    def run_step(task_batch: Batch, replay_batch: Batch) -> None:
        compute_gradients(task_batch, replay_batch)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        model.zero_grad()

    return run_step


def _copy_model(model: SyntacticModel) -> SyntacticModel:
    model_copy = type(model)(deepcopy(model.config))
    model_copy.load_state_dict(model.state_dict())
    return model_copy
