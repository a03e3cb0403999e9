"""A frozen causal language model, which reads the plain text once and on whose states a SET is conditioned.

It is not a submodule: checkpoints, optimizers and distributed wrappers see only the small network.
"""

import hashlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, DynamicCache
from transformers.cache_utils import DynamicLayer

_LAYER_FRACTIONS = (1 / 3, 2 / 3, 1)
_MAX_BATCH_TOKENS = {"cpu": 768}
_MAX_ACCELERATOR_BATCH_TOKENS = 4096
_MISSING_TOKEN_LOGIT = -1e4  # For tokens of the tokenizer that have no embedding.
_DIGEST_PREFIX = "sha256:"
_DIGEST_BLOCK_BYTES = 2**20


@dataclass
class BackboneStates:
    """The backbone's output after each of its tokens, including `<s>`."""

    hidden_states: Tensor  # (token_count, feature_size): the concatenated states of three layers
    next_log_probs: Tensor  # (token_count,): of the token that follows in the text, or any value at its end
    log_probs: Tensor  # (token_count, vocab_size), or (token_count, sample_size) with `token_ids`
    token_ids: Tensor | None = None  # The most probable tokens, and then a weighted sample of the others.

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Join the rows of `parts`."""
        return parts[0]._map_fields(lambda name: torch.cat([vars(part)[name] for part in parts]))

    def __getitem__(self, index: Any) -> Self:
        return self._map_fields(lambda name: vars(self)[name][index])

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Self:
        """Copy all tensors to `device`. accelerate's data loaders call this."""
        return self._map_fields(lambda name: vars(self)[name].to(device, non_blocking=non_blocking))

    def _map_fields(self, compute_field: Callable[[str], Tensor]) -> Self:
        return type(self)(
            **{name: compute_field(name) for name, field in vars(self).items() if field is not None}
        )


class FrozenBackbone:
    """Loads the pretrained model on first use, and runs it without gradients.

    Args:
        name: A Hub id or a directory.
        revision: The commit on the Hub, or the result of `compute_directory_digest`.
        vocab_size: The number of tokens in its tokenizer.
    """

    def __init__(self, name: str, revision: str, vocab_size: int) -> None:
        self.name, self.revision, self.vocab_size = name, revision, vocab_size
        self.hub_options: dict[str, Any] = {}
        self._model: Any = None

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Create the backbone that `SETConfig.frozen_backbone` describes."""
        return cls(settings["name"], settings["revision"], settings["vocab_size"])

    @property
    def hub_revision(self) -> str | None:
        """The commit on the Hub, or None for a directory."""
        return None if self.revision.startswith(_DIGEST_PREFIX) else self.revision

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # Copies of a SET share weights that never change.

    def get_model(self, device: torch.device, dtype: torch.dtype) -> Any:
        """Return the pretrained model on `device` and in `dtype`."""
        if self._model is None or self._model.dtype != dtype:  # A cast would retain earlier rounding errors.
            self._model = self.load_model(dtype)
        return self._model if self._model.device == device else self._model.to(device)

    def load_model(self, dtype: torch.dtype) -> Any:
        """Load the weights from safetensors, without running remote code.

        Raises:
            OSError: They cannot be loaded, or a directory no longer holds those that the SET was trained on.
        """
        if not self.hub_revision and compute_directory_digest(Path(self.name)) != self.revision:
            raise OSError(
                f"{self.name}: the frozen backbone is missing, or its weights have changed since the SET was"
                " trained; if it has moved, update `frozen_backbone.name` in the SET's config.json"
            )
        model = AutoModelForCausalLM.from_pretrained(
            self.name,
            revision=self.hub_revision,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            **self.hub_options,
        )
        return model.requires_grad_(False)

    def iter_states(
        self, sequences: Sequence[Sequence[int]], device: torch.device, dtype: torch.dtype
    ) -> Iterator[tuple[int, BackboneStates]]:
        """Yield the index and the states of each of `sequences`, in batches of similar length."""
        max_tokens = _MAX_BATCH_TOKENS.get(device.type, _MAX_ACCELERATOR_BATCH_TOKENS)
        pending = sorted(range(len(sequences)), key=lambda index: -len(sequences[index]))
        while pending:
            batch_size = max(max_tokens // len(sequences[pending[0]]), 1)
            indices, pending = pending[:batch_size], pending[batch_size:]
            # A causal model needs no mask for padding on the right.
            input_ids = pad_sequence([torch.tensor(sequences[index]) for index in indices], batch_first=True)
            states, _ = self.run_model(input_ids.to(device), dtype, use_cache=False)
            for row, index in enumerate(indices):
                yield index, states[row, : len(sequences[index])]

    @torch.no_grad()
    def run_model(self, input_ids: Tensor, dtype: torch.dtype, **kwargs: Any) -> tuple[BackboneStates, Any]:
        """Return states with the two leading dimensions of `input_ids`, and the model's own output."""
        with torch.autocast(input_ids.device.type, enabled=False):  # Training must see what inference does.
            output = self.get_model(input_ids.device, dtype)(input_ids, output_hidden_states=True, **kwargs)
        layers, logits = output.hidden_states, output.logits
        hidden_states = torch.cat([layers[round(part * (len(layers) - 1))] for part in _LAYER_FRACTIONS], -1)
        if extra_count := self.vocab_size - logits.shape[-1]:
            logits = functional.pad(logits, (0, extra_count), value=_MISSING_TOKEN_LOGIT)
        log_probs = logits.log_softmax(-1, dtype=torch.promote_types(dtype, torch.float32))
        next_log_probs = log_probs.gather(2, input_ids.roll(-1, 1)[..., None])[..., 0]
        return BackboneStates(hidden_states, next_log_probs, log_probs), output


class _CacheEntry(NamedTuple):
    states: BackboneStates  # One row: that after the last token.
    key_values: Tensor | None  # (sequence_length, layer_count, 2, head_count, head_size)


class BackboneCache:
    """The backbone's states during generation, by prefix, so that reordering beams does not affect it.

    Attributes:
        class_probs: The conditioner stores the classes of all tokens here.
    """

    def __init__(self) -> None:
        self.class_probs: Tensor | None = None
        self._entries: dict[tuple[int, ...], _CacheEntry] = {}

    def read_prefixes(
        self,
        backbone: FrozenBackbone,
        prefixes: Sequence[tuple[int, ...]],
        device: torch.device,
        dtype: torch.dtype,
    ) -> BackboneStates:
        """Return the state after each of `prefixes`, and discard those of all other prefixes."""
        entries = self._entries
        missing = sorted(set(prefixes) - entries.keys(), key=len, reverse=True)
        parents = {prefix: entries[prefix[:-1]].key_values for prefix in missing if prefix[:-1] in entries}
        if extensible := {prefix: past for prefix, past in parents.items() if past is not None}:
            self._append_tokens(backbone, extensible, dtype)
        for prefix in missing:
            if prefix not in entries:  # A prompt, or a model whose cache is not plain keys and values.
                states, output = backbone.run_model(
                    torch.tensor([prefix], device=device), dtype, use_cache=True
                )
                past = _stack_key_values(backbone.get_model(device, dtype), output)
                for length in range(1, len(prefix) + 1):
                    entries[prefix[:length]] = _CacheEntry(
                        states[0, length - 1 : length], None if past is None else past[0, :length]
                    )
        self._entries = {prefix: entries[prefix] for prefix in prefixes}
        return BackboneStates.concatenate([entries[prefix].states for prefix in prefixes])

    def _append_tokens(
        self, backbone: FrozenBackbone, parents: dict[tuple[int, ...], Tensor], dtype: torch.dtype
    ) -> None:
        """Run the last token of each prefix, after the left-padded keys and values of its parent."""
        past = pad_sequence(list(parents.values()), batch_first=True, padding_side="left")
        device, width = past.device, past.shape[1]
        position_ids = torch.tensor([[len(prefix) - 1] for prefix in parents], device=device)
        cache = DynamicCache()
        for layer_index, (keys, values) in enumerate(past.permute(2, 3, 0, 4, 1, 5)):
            cache.update(keys, values, layer_index)
        states, output = backbone.run_model(
            torch.tensor([prefix[-1:] for prefix in parents], device=device),
            dtype,
            attention_mask=(torch.arange(width + 1, device=device) >= width - position_ids).long(),
            position_ids=position_ids,
            cache=cache,
            use_cache=True,
        )
        key_values: Any = _stack_key_values(backbone.get_model(device, dtype), output)
        for row, prefix in enumerate(parents):
            self._entries[prefix] = _CacheEntry(states[row], key_values[row, -len(prefix) :])


def _stack_key_values(model: Any, output: Any) -> Tensor | None:
    """Return `_CacheEntry.key_values` for each row, or None if rows of several lengths cannot be batched."""
    cache: Any = getattr(output, "cache", None)
    if (
        type(cache) is not DynamicCache
        or "position_ids" not in inspect.signature(model.forward).parameters
        or any(type(layer) is not DynamicLayer or layer.keys is None for layer in cache.layers)
    ):
        return None
    tensors = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
    if len({tensor.shape for tensor in tensors}) != 1:
        return None
    return torch.stack(tensors).unflatten(0, (-1, 2)).permute(2, 4, 0, 1, 3, 5)


def compute_directory_digest(directory: Path) -> str:
    """Hash the safetensors files of a model that has no commit on the Hub."""
    digest = hashlib.sha256()
    for file in sorted(directory.glob("*.safetensors")):
        with file.open("rb") as stream:
            while block := stream.read(_DIGEST_BLOCK_BYTES):
                digest.update(block)
    return _DIGEST_PREFIX + digest.hexdigest()
