"""Control how a model runs: dropout, gradients, precision and random state."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

import numpy as np
import torch
from torch import nn
lazy from accelerate.utils import extract_model_from_parallel
lazy from torch.distributed.fsdp import FSDPModule
lazy from transformers.modeling_layers import GradientCheckpointingLayer

from ..errors import DivergenceError


@contextmanager
def use_eval_mode(model: nn.Module) -> Iterator[None]:
    """Disable dropout and gradients, and restore the model's previous mode on exit."""
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(was_training)


@contextmanager
def disable_dropout_and_autocast[Model: nn.Module](
    model: Model, *, keep_checkpointing: bool = False
) -> Iterator[Model]:
    """Run a model that is being trained as it runs in inference, but with gradients.

    Args:
        model: Its modules leave training mode until the context exits.
        keep_checkpointing: Whether its layers continue to checkpoint their activations.

    Yields:
        A shallow copy of `model` without accelerate's mixed-precision wrapper. That wrapper would also return
        copies of the logits, on which the loss does not depend.
    """
    training_flags = {module: module.training for module in model.modules()}
    for module in training_flags:
        # A layer checkpoints only in training mode. Its dropout is in its submodules.
        is_checkpointed = isinstance(module, GradientCheckpointingLayer) and module.gradient_checkpointing
        if not (is_checkpointed and keep_checkpointing):
            module.training = False
    try:
        unwrapped: Any = extract_model_from_parallel(model, keep_torch_compile=False)
        if isinstance(unwrapped, FSDPModule):  # It cannot be copied, and casts its weights without a wrapper.
            yield unwrapped  # type: ignore[misc]
        else:
            yield extract_model_from_parallel(copy(unwrapped), keep_fp32_wrapper=False)
    finally:
        for module, was_training in training_flags.items():
            module.training = was_training


def derive_seed(*seeds: int) -> int:
    """Mix `seeds` into one seed for PyTorch."""
    return int(np.random.SeedSequence(seeds).generate_state(1)[0])


@contextmanager
def use_seed(*seeds: int) -> Iterator[None]:
    """Seed PyTorch's CPU generator from `seeds`, and restore its state on exit."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(*seeds))
        yield


def has_fast_bfloat16(use_cpu: bool) -> bool:
    """Whether the device multiplies bfloat16 in hardware. Emulation is slower than float32."""
    if use_cpu or not torch.accelerator.is_available():
        return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)


def clone_weights(model: nn.Module) -> None:
    """Copy the parameters out of the memory-mapped checkpoint, which is unaligned and may be overwritten."""
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()


def check_finite[Scores: (np.ndarray, torch.Tensor)](scores: Scores) -> Scores:
    """Return `scores`, or raise `DivergenceError` if one is NaN or +inf. -inf is a valid log-probability."""
    # Every comparison with NaN is false, so a decoder would silently return a wrong result.
    if not (scores < np.inf).all():
        raise DivergenceError(
            "the model's scores are not finite; use float32, or try a lower --learning_rate"
        )
    return scores
