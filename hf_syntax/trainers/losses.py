"""Losses from the output of any model, and the number of targets that they average over."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ..errors import InputError
from ..utils.batching import IGNORE_INDEX
from ..utils.transfers import move_to_device
from .lora import get_base_model

type Batch = Mapping[str, Any]

_NOT_SOFTMAX_MESSAGE = (
    "replay_targets='original' requires a model output with a softmax loss over its `logits`; return one"
    " from `replay_loss`, or set replay_targets='labels'"
)


def get_loss(output: Any) -> Tensor:
    """Return the loss, where `output` is either a loss or a model output that contains one."""
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if not isinstance(loss, Tensor):
        raise InputError(
            "the replay batch gave no loss; `replay_collator` must add labels, or pass `replay_loss`"
        )
    return loss


def get_logits(output: Any) -> Tensor | None:
    """Return the logits, if `output` is a model output that contains them."""
    return output.get("logits") if isinstance(output, Mapping) else None


def compute_sampled_loss(output: Any) -> Tensor:
    """Compute the mean loss on labels sampled from the model.

    Args:
        output: A model output with `loss` and `logits`.

    Returns:
        That loss, or the output's own if it is not a softmax loss over the logits.
    """
    if (gradient := _compute_logit_gradient(output)) is None:
        return get_loss(output)
    is_target = gradient.ne(0).any(-1)
    logits = _mask_logits(output, is_target).reshape(-1, gradient.shape[-1])
    # The random numbers come from the CPU's generator, so the labels are the same on every device.
    thresholds = move_to_device(torch.rand(len(logits), 1), logits.device)
    cumulative_probs = logits.detach().softmax(-1).cumsum(-1)
    labels = torch.searchsorted(cumulative_probs, (1 - thresholds) * cumulative_probs[:, -1:]).squeeze(1)
    sampled_loss = functional.cross_entropy(logits, labels.where(is_target.flatten(), IGNORE_INDEX))
    return sampled_loss.where(_is_softmax_gradient(gradient), get_loss(output))


def check_softmax_loss(output: Any) -> None:
    """Raise `InputError` unless `compute_distillation_loss` applies. This waits for the device."""
    if (gradient := _compute_logit_gradient(output)) is None or not _is_softmax_gradient(gradient):
        raise InputError(_NOT_SOFTMAX_MESSAGE)


def compute_distillation_loss(output: Any, reference_output: Any) -> Tensor:
    """Compute the KL divergence from the reference model's predictions.

    Args:
        output: Of the trained model, as `check_softmax_loss` requires it.
        reference_output: Of the reference model on the same batch.

    Returns:
        The mean over the positions that have a label.
    """
    if (gradient := _compute_logit_gradient(output)) is None:
        raise InputError(_NOT_SOFTMAX_MESSAGE)
    is_target = gradient.ne(0).any(-1)
    log_probs, reference_log_probs = (
        _mask_logits(item, is_target).log_softmax(-1) for item in (output, reference_output)
    )
    total_divergence = functional.kl_div(log_probs, reference_log_probs, log_target=True, reduction="sum")
    return total_divergence / is_target.sum().clamp(min=1)


def count_targets(model: nn.Module, batch: Batch, label_names: Sequence[str]) -> int:
    """Count the terms of the mean loss, so that the means of unequal batches can be combined.

    Args:
        model: If it has a `count_targets(batch)` method, that decides.
        batch: The model's inputs. Unless they are on the host, this waits for their device.
        label_names: The keys, besides `labels`, that may hold the labels.

    Returns:
        The number of labels that are not ignored, or the batch size if there are no labels.
    """
    model = get_base_model(model)
    if count_model_targets := getattr(model, "count_targets", None):
        return count_model_targets(batch)
    labels = next((batch[name] for name in ("shift_labels", "labels", *label_names) if name in batch), None)
    if not isinstance(labels, Tensor):
        return next((len(value) for value in batch.values() if isinstance(value, Tensor) and value.ndim), 1)
    if "shift_labels" not in batch and labels.ndim > 1 and is_causal_lm(model):
        labels = labels[..., 1:]
    return int((labels.long().numpy(force=True) != IGNORE_INDEX).sum())


def _compute_logit_gradient(output: Any) -> Tensor | None:
    """The loss's gradient. It is nonzero at the targets, however the model shifts or masks its labels."""
    loss, logits = get_loss(output), get_logits(output)
    if logits is None:
        return None
    return torch.autograd.grad(loss, logits, retain_graph=True, allow_unused=True)[0]


def _is_softmax_gradient(gradient: Tensor) -> Tensor:
    """Unlike regression and multi-label losses, a softmax loss is invariant to a shift of all logits."""
    is_shift_dependent = gradient.sum(-1).abs().sum() > 0.05 * gradient.abs().sum() + 1e-5
    return gradient.any() & ~is_shift_dependent


def _mask_logits(output: Any, is_target: Tensor) -> Tensor:
    """Set the other positions to 0. Selecting the targets instead would wait for the device to count them."""
    return output["logits"].where(is_target[..., None], 0).float()


def is_causal_lm(model: nn.Module) -> bool:
    """Whether `model` predicts each token from the previous ones, and shifts its labels itself."""
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return False
    # Only the Auto classes know older class names, such as GPT2LMHeadModel.
    causal_class_names = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    return LOSS_MAPPING.get(getattr(model, "loss_type", None)) is ForCausalLMLoss or any(
        base.__name__ in causal_class_names for base in type(model).__mro__
    )
