"""Run a model with its initial weights, without a second model."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn

from ..errors import InputError
from .sharding import get_local_shard, is_sharded_model, reshard_model, shard_like


class ReferenceWeights:
    """The initial values of the tensors that training changes, sharded as they are.

    Frozen weights are not copied. Under LoRA, this therefore holds only the initial adapter, which is zero
    unless it was trained before. Since the model itself runs, a `forward` that trl has patched with a
    closure, or a `replay_loss` that reaches the model by another path, uses these values too.

    Attributes:
        tensors: The initial values, by name.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        buffers, self._aliases = set(model.buffers()), dict[Tensor, list[str]]()
        for name, tensor in model.state_dict(keep_vars=True).items():
            if isinstance(tensor, Tensor) and (tensor.requires_grad or tensor in buffers):
                self._aliases.setdefault(tensor, []).append(name)
        self._live_tensors = {names[0]: tensor for tensor, names in self._aliases.items()}
        self.tensors = {name: tensor.detach().clone() for name, tensor in self._live_tensors.items()}

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Give the model its initial weights, and disable gradients, until the context exits."""
        self._swap_weights()
        try:
            with torch.no_grad():
                yield
        finally:
            self._swap_weights()

    def load_file(self, file: Path) -> None:
        """Replace `tensors` with those in a safetensors file. A tied weight may have any of its names."""
        with safe_open(file, "pt") as saved:
            saved_names = set(saved.keys())
            for tensor, names in self._aliases.items():
                if (name := next(filter(saved_names.__contains__, names), None)) is None:
                    raise InputError(f"{file}: {names[0]} is missing; resume with the original model")
                self.tensors[names[0]].copy_(shard_like(saved.get_tensor(name), tensor))

    def _swap_weights(self) -> None:
        reshard_model(self._model)  # Gathered weights would be stale.
        is_sharded = is_sharded_model(self._model)
        for name, live_tensor in self._live_tensors.items():
            if is_sharded:  # FSDP keeps its own views of the shards, so the values must move.
                live_shard, stored_shard = map(get_local_shard, (live_tensor, self.tensors[name]))
                live_values = live_shard.clone()
                live_shard.copy_(stored_shard)
                stored_shard.copy_(live_values)
            else:
                live_tensor.data, self.tensors[name] = self.tensors[name], live_tensor.data
