"""The input of a SET on a frozen backbone, and the token classes that `latent_head` uses."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .cache import StackCache
from .configuration_set import SETConfig
from .frozen import BackboneStates, FrozenBackbone
from .heads import upcast

_MAX_FEATURE = 6.0  # In standard deviations. A few features have extreme outliers, at `<s>` above all.
_MIN_FEATURE_STD = 1e-4
# The input has the class masses of only these most probable tokens. Masses that are estimated from a
# sample would reveal that sample in training.
TOP_TOKEN_COUNT = 64
_MIN_INPUT_MASS = 1e-3
_CLASS_LOGIT_GAIN = 2.0


class Conditioning(NamedTuple):
    """What SET uses of the backbone's output, with one row for each of its states."""

    rows: Tensor  # (batch_size, sequence_length): the state after the last subword up to each input id
    inputs: Tensor  # (state_count, hidden_size)
    class_masses: Tensor  # (state_count, class_count)
    states: BackboneStates
    # (vocab_size, class_count). For sampled `states`, (state_count, class_count): of each next token.
    class_probs: Tensor


class Conditioner(nn.Module):
    """Runs the frozen backbone on the subword tokens of a batch, and projects its output.

    Attributes:
        feature_means: `(feature_size,)`. With `feature_stds`, it standardizes the backbone's states.
        piece_kinds: `(backbone_vocab_size,)`: the result of `generation.classify_tokens`.
    """

    feature_means: Tensor
    feature_stds: Tensor
    piece_kinds: Tensor

    def __init__(self, config: SETConfig) -> None:
        super().__init__()
        settings, self.config = config.frozen_backbone or {}, config
        self.backbone = FrozenBackbone.from_settings(settings)
        self.token_classes = nn.Linear(settings["embedding_size"], config.num_token_classes)
        self.projection = nn.Linear(settings["feature_size"], config.hidden_size)
        self.mass_projection = nn.Linear(config.num_token_classes, config.hidden_size, bias=False)
        self.feature_dropout = nn.Dropout(config.feature_dropout)
        self.register_buffer("feature_means", torch.zeros(settings["feature_size"]))
        self.register_buffer("feature_stds", torch.ones(settings["feature_size"]))
        self.register_buffer("piece_kinds", torch.zeros(settings["vocab_size"], dtype=torch.int8))

    def forward(
        self, input_ids: Tensor, cache: StackCache | None, states: BackboneStates | None
    ) -> Conditioning:
        """Condition on the backbone. The arguments are those of `SETModel.compute_conditioning`."""
        is_subword = input_ids < self.backbone.vocab_size
        if cache is not None:
            return self._read_with_cache(input_ids, cache)
        rows = (is_subword.flatten().cumsum(0) - 1).clamp(min=0).view_as(input_ids)
        if states is None:
            sequences = [ids for row in input_ids.tolist() for ids in self._split_sequences(row)]
            parts = dict(
                self.backbone.iter_states(sequences or [[self.config.bos_token_id]], *self.placement)
            )
            states = BackboneStates.concatenate([parts[index] for index in range(len(parts))])
        if states.token_ids is None:
            return self.project_states(states, self.classify_tokens(), rows)

        # Only the tokens in the sample and in the text need their classes.
        sample_ids, states = states.token_ids.to(input_ids), states.to(input_ids.device)
        next_ids = input_ids[is_subword].roll(-1)[:, None]
        token_ids, indices = torch.cat([sample_ids, next_ids], 1).unique(return_inverse=True)
        class_probs = self.classify_tokens(token_ids)
        log_probs, top_count = (
            states.log_probs.to(class_probs),
            min(TOP_TOKEN_COUNT, self.backbone.vocab_size),
        )
        top_masses = _sum_classes(class_probs, log_probs[:, :top_count], indices[:, :top_count])
        class_masses = top_masses + _sum_classes(
            class_probs, log_probs[:, top_count:], indices[:, top_count:-1]
        )
        inputs = self._compute_inputs(states.hidden_states, top_masses)
        return Conditioning(rows, inputs, class_masses, states, class_probs.index_select(0, indices[:, -1]))

    @property
    def placement(self) -> tuple[torch.device, torch.dtype]:
        """The device and the dtype in which the backbone runs: those of this module."""
        return self.feature_means.device, self.feature_means.dtype

    def fit_features(self, hidden_states: Tensor) -> None:
        """Set the means and the standard deviations from `(token_count, feature_size)` states."""
        stds, means = torch.std_mean(upcast(hidden_states), 0, correction=0)
        self.feature_means.copy_(means)
        self.feature_stds.copy_(stds.clamp(min=_MIN_FEATURE_STD))

    def classify_tokens(self, token_ids: Tensor | None = None) -> Tensor:
        """Return the `(token_count, class_count)` class probabilities of `token_ids`, or of all tokens."""
        embeddings = self.backbone.get_model(*self.placement).get_input_embeddings().weight
        if token_ids is None:
            token_ids = torch.arange(self.backbone.vocab_size, device=embeddings.device)
        # A token of the tokenizer that has no embedding has no probability either.
        embeddings = embeddings.index_select(0, token_ids.clamp(max=len(embeddings) - 1))
        logits = self.token_classes(functional.layer_norm(embeddings, embeddings.shape[1:]))
        return (_CLASS_LOGIT_GAIN * upcast(logits)).softmax(1)

    def project_states(self, states: BackboneStates, class_probs: Tensor, rows: Tensor) -> Conditioning:
        """Compute the exact conditioning from complete distributions and the classes of all tokens."""
        with torch.autocast(class_probs.device.type, enabled=False):
            class_masses = states.log_probs.exp() @ class_probs
        top_tokens = states.log_probs.topk(min(TOP_TOKEN_COUNT, len(class_probs)), sorted=False)
        inputs = self._compute_inputs(states.hidden_states, _sum_classes(class_probs, *top_tokens))
        return Conditioning(rows, inputs, class_masses, states, class_probs)

    def _compute_inputs(self, hidden_states: Tensor, class_masses: Tensor) -> Tensor:
        dtype = self.feature_means.dtype
        features = (upcast(hidden_states) - self.feature_means) / self.feature_stds
        inputs = self.projection(self.feature_dropout(features.clamp_(-_MAX_FEATURE, _MAX_FEATURE).to(dtype)))
        log_masses = ((class_masses + _MIN_INPUT_MASS) * class_masses.shape[1]).log()
        return inputs + self.mass_projection(log_masses.to(dtype))

    def _read_with_cache(self, input_ids: Tensor, cache: StackCache) -> Conditioning:
        indices: dict[tuple[int, ...], int] = {}
        rows = []
        for past_ids, new_ids in zip(cache.input_ids.tolist(), input_ids.tolist(), strict=True):
            self._split_sequences(past_ids + new_ids)  # This validates the row.
            prefix = tuple([[self.config.bos_token_id], *self._split_sequences(past_ids)][-1])
            for token_id in new_ids:
                if token_id < self.backbone.vocab_size:
                    prefix = (token_id,) if token_id == self.config.bos_token_id else (*prefix, token_id)
                rows.append(indices.setdefault(prefix, len(indices)))
        backbone_cache = cache.backbone_cache
        states = backbone_cache.read_prefixes(self.backbone, list(indices), *self.placement)
        if backbone_cache.class_probs is None:
            backbone_cache.class_probs = self.classify_tokens()
        return self.project_states(
            states, backbone_cache.class_probs, input_ids.new_tensor(rows).view_as(input_ids)
        )

    def _split_sequences(self, token_ids: Sequence[int]) -> list[list[int]]:
        """Return the backbone's tokens from each `<s>` of a row on."""
        config = self.config
        sequences: list[list[int]] = []
        for token_id in token_ids:
            if token_id == config.bos_token_id:
                sequences.append([])
            elif token_id != config.pad_token_id and not sequences:
                raise ValueError(
                    f"each row of `input_ids` must start with `bos_token_id` ({config.bos_token_id})"
                )
            if token_id < self.backbone.vocab_size:
                sequences[-1].append(token_id)
        config.check_length(max(map(len, sequences), default=1) - 1)
        return sequences


def _sum_classes(class_probs: Tensor, log_probs: Tensor, indices: Tensor) -> Tensor:
    """Return the class masses of `(state_count, token_count)` tokens, at `indices` of `class_probs`."""
    return functional.embedding_bag(indices, class_probs, mode="sum", per_sample_weights=log_probs.exp())
