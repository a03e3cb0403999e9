"""Handle the tensors of a model in the same way whether or not FSDP2 shards it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate import FullyShardedDataParallelPlugin
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer
from transformers import TrainerCallback
from transformers.modeling_layers import GradientCheckpointingLayer

from ..errors import InputError
from .collectives import sum_across_processes

_EMBEDDING_GETTERS = ("get_input_embeddings", "get_output_embeddings")


def is_sharded_model(model: nn.Module) -> bool:
    """Whether FSDP2 has sharded `model`. Every process must then run the same number of passes."""
    return isinstance(getattr(model, "_orig_mod", model), FSDPModule)  # `torch.compile` wraps it.


def reshard_model(model: nn.Module) -> None:
    """Free the gathered weights that a forward pass left behind. `parameters()` then yields the shards."""
    if is_sharded_model(model):
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()


def get_local_shard(tensor: Tensor) -> Tensor:
    """Return a view of the part of `tensor` that this process holds, outside the autograd graph."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


def has_nonzero_values(tensor: Tensor) -> bool:
    """Whether any shard of `tensor` has a nonzero value. Every process must call this."""
    return any(sum_across_processes([bool(get_local_shard(tensor).any())]))


def shard_like(tensor: Tensor, template: Tensor) -> Tensor:
    """Give `tensor` the device and the sharding of `template`. A plain tensor has the complete values."""
    if not isinstance(template, DTensor):
        return tensor.to(template.device)
    if isinstance(tensor, DTensor):
        return tensor.redistribute(placements=template.placements)
    shard = distribute_tensor(tensor, template.device_mesh, template.placements, src_data_rank=None)
    return shard.to(template.device, copy=True)  # A view would keep the complete tensor alive.


def gather_tensor(tensor: Tensor, device: str) -> Tensor:
    """Copy the complete values of `tensor` to `device`. If it is sharded, every process must call this."""
    if isinstance(tensor, DTensor):
        tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]
    return tensor.to(device, copy=True, memory_format=torch.contiguous_format)


def save_tensors(tensors: Mapping[str, Tensor], file: Path, should_save: bool) -> None:
    """Write the complete tensors in the processes that `should_save`. Every process must call this."""
    gathered = {name: gather_tensor(item, "cpu" if should_save else "meta") for name, item in tensors.items()}
    if should_save:
        save_file(gathered, file)


class LayerGroupingCallback(TrainerCallback):
    """Makes accelerate shard each transformer layer as one FSDP group, and everything else as another.

    accelerate would give the embeddings their own groups, which separates the tied weights of a masked
    language model's head. It has no option for that, so they are hidden from it until training begins.

    Args:
        model: The trainer's model, before it is sharded.
        plugin: The trainer's FSDP settings.
    """

    def __init__(self, model: nn.Module, plugin: FullyShardedDataParallelPlugin) -> None:
        layers = (module for module in model.modules() if isinstance(module, GradientCheckpointingLayer))
        if plugin.transformer_cls_names_to_wrap is None:
            plugin.transformer_cls_names_to_wrap = list({type(layer).__name__ for layer in layers})
        self._attributes = vars(model)
        self._attributes |= dict.fromkeys(_EMBEDDING_GETTERS, lambda: None)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        for name in _EMBEDDING_GETTERS:
            self._attributes.pop(name, None)


def add_empty_optimizer_states(optimizer: Optimizer) -> None:
    """Give each parameter a state. FSDP cannot resume if an unused one, such as a pooler, has none."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            optimizer.state.setdefault(parameter, {})


def check_trainable_parameters_are_sharded(model: nn.Module) -> None:
    """Raise `InputError` if FSDP ignores a trainable parameter. Nothing would sum its gradients."""
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and not isinstance(parameter, DTensor):
            raise InputError(
                f"`fsdp_ignored_modules` contains the trainable parameter {name}; freeze or shard it"
            )


def check_fsdp_plugin(plugin: FullyShardedDataParallelPlugin) -> None:
    """Raise `InputError` for settings with which a training command would hang or compute wrong gradients."""
    if plugin.fsdp_version != 2:
        raise InputError(f"`fsdp_version` must be 2, not {plugin.fsdp_version}")
    if plugin.activation_checkpointing:
        raise InputError(
            "`fsdp_activation_checkpointing` draws other dropout masks in the backward pass; set it to false,"
            " and pass --activation_checkpointing"
        )
