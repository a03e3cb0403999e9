"""Gather an FSDP2 model into an unsharded copy, for evaluation, sampling and saving.

Every forward pass of a sharded model is a collective operation in the training precision. The copy can run in
one process alone, for any number of passes, and in the precision of the saved weights.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

from torch import Tensor, nn
from transformers import TrainerCallback
lazy from torch.distributed.checkpoint.state_dict import get_model_state_dict

from ..utils.model_modes import disable_dropout_and_autocast
from .lora import get_base_model
from .sharding import gather_tensor
lazy from .retention_mixin import RetentionMixin


class GatherCallback(TrainerCallback):
    """Enables `gather_model` for a trainer that uses FSDP2.

    Args:
        model: The trainer's model before it is sharded, after which its modules cannot be copied.

    Attributes:
        template: A copy of `model` whose parameters are on the meta device.
        gathered_model: The copy of the active `gather_model` context, if there is one.
    """

    def __init__(self, model: nn.Module) -> None:
        self.template = _copy_model(model, {name: item.to("meta") for name, item in model.named_parameters()})
        self.gathered_model: nn.Module | None = None


@contextmanager
def gather_model(trainer: RetentionMixin, keep_weights: bool = True) -> Iterator[nn.Module]:
    """Provide the trainer's model with complete weights.

    Every process must enter the outermost context. A nested one reuses its result, without communication.

    Args:
        trainer: Without a `GatherCallback`, its model is used as it is.
        keep_weights: Whether this process uses the weights, or only sends its shards to the others.

    Yields:
        The trainer's model, or an unsharded copy of it on the host.
    """
    if (callback := next(iter(trainer.list_callbacks(GatherCallback)), None)) is None:
        yield trainer.model
    elif callback.gathered_model is not None:
        yield callback.gathered_model
    else:
        shards: dict[str, Any] = get_model_state_dict(trainer.model)
        weights = {}
        for name, _ in (*callback.template.named_parameters(), *callback.template.named_buffers()):
            if (weight := shards.get(name)) is not None:  # Non-persistent buffers are constant.
                weights[name] = gather_tensor(weight, "cpu" if keep_weights else "meta")
        callback.gathered_model = _copy_model(callback.template, weights)
        try:
            yield callback.gathered_model
        finally:
            callback.gathered_model = None


@contextmanager
def use_inference_model(trainer: RetentionMixin) -> Iterator[Any]:
    """Yield the base model of `gather_model`, on the training device and without dropout or autocast."""
    with gather_model(trainer) as model:
        if model is not trainer.model:
            model.to(trainer.args.device)
        with disable_dropout_and_autocast(get_base_model(model)) as inference_model:
            yield inference_model


def _copy_model(model: nn.Module, weights: dict[str, Tensor]) -> nn.Module:
    """Copy `model`, with `weights` in place of the tensors of those names. Tied parameters remain tied."""
    memo: dict[int, Any] = {
        id(parameter): nn.Parameter(weights[name].detach(), parameter.requires_grad)
        for name, parameter in model.named_parameters()
    }
    memo |= {id(buffer): weights[name] for name, buffer in model.named_buffers() if name in weights}
    # Trainer may later change the special tokens in these.
    configs = (getattr(model, name, None) for name in ("config", "generation_config"))
    return deepcopy(model, memo | {id(config): config for config in configs})
