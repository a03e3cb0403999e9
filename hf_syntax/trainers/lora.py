"""Add, inspect and merge peft's LoRA adapters."""

from copy import deepcopy

from peft import LoraConfig, PeftModel, PeftType, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ..errors import InputError


def add_lora_adapter(
    model: PreTrainedModel, rank: int, modules_to_save: list[str] | None = None
) -> PeftModel:
    """Adapt every linear layer of the base model.

    Args:
        model: Its output layer is not adapted, because merging would untie it from the embeddings.
        rank: Of the adapter.
        modules_to_save: Modules that are trained in full, such as a new head.

    Returns:
        The wrapped model.
    """
    layers = {
        f"{model.base_model_prefix}.{name}": module
        for name, module in model.base_model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and "pooler" not in name
    }
    config = LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules=list(layers),
        modules_to_save=modules_to_save,
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),  # as in GPT-2
    )
    return get_peft_model(model, config)


def get_base_model(model: nn.Module) -> PreTrainedModel:
    """Return the transformers model inside a `PeftModel`, or `model` itself. The adapter stays active."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def has_lora(model: nn.Module) -> bool:
    """Whether `model` is a `PeftModel` whose active adapter is LoRA."""
    return isinstance(model, PeftModel) and model.active_peft_config.peft_type == PeftType.LORA


def get_lora_layers(model: nn.Module) -> dict[str, LoraLayer]:
    """Return the adapted layers by name, or raise `InputError` if an adapter is not an additive update."""
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, LoraLayer)}
    has_other_adapter = isinstance(model, PeftModel) and not has_lora(model)
    if has_other_adapter or any(layer.lora_variant for layer in layers.values()):
        raise InputError("retention='ewc' supports plain LoRA, but not its variants (DoRA) or other adapters")
    return layers


def compute_weight_delta(layer: LoraLayer) -> Tensor:
    """Compute the update that merging the active adapters would add to the weight of `layer`."""
    adapter_names = [name for name in layer.active_adapters if name in layer.r]
    return sum(map(layer.get_delta_weight, adapter_names), start=layer.weight.new_zeros(()))


def merge_adapter(model: PeftModel) -> PreTrainedModel:
    """Return a copy of `model` with the adapter merged. `model` is unchanged, and can continue to train."""
    model_copy = deepcopy(model)
    if not getattr(model, "is_quantized", False):
        model_copy.to("cpu")  # The float32 copy may not fit on the accelerator.
        # An adapter's update is often smaller than the rounding step of a half-precision weight.
        if any(weight.is_floating_point() and weight.itemsize < 4 for weight in model_copy.parameters()):
            model_copy.float()
    return model_copy.merge_and_unload()
