"""Predict the next token from final states: with one softmax, or the type of action first."""

from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from .configuration_set import SETConfig
from .packing import IGNORE_INDEX

_ACTION_GAIN = 30.0  # Like `EMBEDDING_GAIN`, this lets a new layer learn faster than the pretrained ones.
FREQUENT_SUBWORD_COUNT = 2048  # A BPE vocabulary begins with its most frequent tokens.
_MAX_CHUNK_ROWS = {"cpu": 256}
_MAX_ACCELERATOR_CHUNK_ROWS = 4096


class Prediction(Protocol):
    """The distribution of the next token after each of several states. `rows` index those states.

    Attributes:
        is_lazy: Whether `compute_upper_bounds` is much cheaper than `compute_log_probs`.
    """

    is_lazy: bool

    def get_added_token_log_probs(self, rows: Tensor, token_ids: Tensor) -> Tensor:
        """Return the log-probabilities of nonterminals, for broadcastable `rows` and `token_ids`."""

    def compute_log_probs(self, rows: Tensor, token_ids: Tensor) -> Tensor:
        """Return the log-probability of one token for each of `rows`."""

    def compute_upper_bounds(self, rows: Tensor, token_ids: Tensor) -> Tensor:
        """Return upper bounds on `compute_log_probs`."""

    def sum_token_set(self, rows: Tensor, is_member: Tensor) -> Tensor:
        """Return the log-probability of a set of tokens. `is_member` is `(vocab_size,)`, with 1.0 or 0.0."""


class DensePrediction:
    """A `Prediction` from `(state_count, vocab_size)` log-probabilities."""

    is_lazy = False

    def __init__(self, log_probs: Tensor) -> None:
        self.log_probs = log_probs

    def compute_log_probs(self, rows: Tensor, token_ids: Tensor) -> Tensor:
        """See `Prediction`."""
        return self.log_probs[rows, token_ids]

    get_added_token_log_probs = compute_upper_bounds = compute_log_probs

    def sum_token_set(self, rows: Tensor, is_member: Tensor) -> Tensor:
        """See `Prediction`."""
        return (self.log_probs.index_select(0, rows).exp_() @ is_member.to(self.log_probs)).log()


class LazyPrediction:
    """A `Prediction` that computes the normalizer over a backbone's vocabulary only where it is needed.

    Args:
        action_log_probs: `(state_count, 1 + added_token_count)`, from `FactorizedLMHead`.
        hidden_states: `(state_count, hidden_size)`.
        layer: The backbone's head.

    Attributes:
        normalizers: `(state_count,)`, with NaN for those that have not been computed.
    """

    is_lazy = True

    def __init__(self, action_log_probs: Tensor, hidden_states: Tensor, layer: nn.Linear) -> None:
        self.action_log_probs, self.hidden_states = action_log_probs, hidden_states
        self.layer, self.weight = layer, layer.weight.detach()
        self.normalizers = torch.full_like(action_log_probs[:, 0], torch.nan)

    def get_added_token_log_probs(self, rows: Tensor, token_ids: Tensor) -> Tensor:
        """See `Prediction`."""
        return self.action_log_probs[rows, get_action_indices(token_ids, len(self.weight))]

    def compute_log_probs(self, rows: Tensor, token_ids: Tensor) -> Tensor:
        """See `Prediction`."""
        indices = (token_ids < len(self.weight)).nonzero()[:, 0]
        subword_rows = rows[indices]
        missing_rows = subword_rows[self.normalizers[subword_rows].isnan()].unique()
        for chunk, logits, offsets in self._iter_logits(missing_rows):
            self.normalizers[chunk] = logits.logsumexp(1) + offsets
        log_probs = self._compute_logits(subword_rows, token_ids[indices]) - self.normalizers[subword_rows]
        return self.get_added_token_log_probs(rows, token_ids).index_add_(0, indices, log_probs)

    def compute_upper_bounds(self, rows: Tensor, token_ids: Tensor) -> Tensor:
        """See `Prediction`. The sum over the frequent tokens is most of the normalizer."""
        partial_normalizers = torch.empty_like(self.normalizers)
        for chunk, logits, offsets in self._iter_logits(rows.unique(), FREQUENT_SUBWORD_COUNT):
            partial_normalizers[chunk] = logits.logsumexp(1) + offsets
        bounds = (
            self._compute_logits(rows, token_ids.clamp(max=len(self.weight) - 1)) - partial_normalizers[rows]
        )
        is_subword = token_ids < len(self.weight)
        return self.get_added_token_log_probs(rows, token_ids) + bounds.clamp(max=0) * is_subword

    def sum_token_set(self, rows: Tensor, is_member: Tensor) -> Tensor:
        """See `Prediction`."""
        subword_count, is_member = len(self.weight), is_member.to(self.normalizers)
        fractions = is_member[subword_count - 1 :].repeat(len(self.normalizers), 1)  # Of each type of action.
        for chunk, logits, offsets in self._iter_logits(rows.unique()):
            normalizers = logits.logsumexp(1)
            self.normalizers[chunk] = normalizers + offsets
            fractions[chunk, 0] = (logits - normalizers[:, None]).exp_() @ is_member[:subword_count]
        return (self.action_log_probs[rows].exp() * fractions[rows]).sum(1).log()

    def _compute_logits(self, rows: Tensor, token_ids: Tensor) -> Tensor:
        return torch.linalg.vecdot(upcast(self.hidden_states[rows]), upcast(self.weight[token_ids]))

    def _iter_logits(self, rows: Tensor, count: int | None = None) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield chunks of `rows`, each with the results of `_compute_centered_logits`."""
        for chunk in rows.split(_MAX_CHUNK_ROWS.get(rows.device.type, _MAX_ACCELERATOR_CHUNK_ROWS)):
            logits, offsets = _compute_centered_logits(self.hidden_states[chunk], self.layer, count)
            yield chunk, upcast(logits), offsets[:, 0]


class SoftmaxLMHead(nn.Linear):
    """One softmax over all tokens."""

    def __init__(self, config: SETConfig) -> None:
        super().__init__(config.hidden_size, config.vocab_size)

    def sum_losses(self, hidden_states: Tensor, targets: Tensor, subword_indices: Tensor) -> Tensor:
        """Return the summed cross-entropy of `(output_count,)` targets."""
        return sum_cross_entropy(self(hidden_states), targets)

    def predict(self, hidden_states: Tensor) -> Prediction:
        """Return the distribution after each of `(state_count, hidden_size)` states, without gradients."""
        logits = upcast(self(hidden_states))
        return DensePrediction(torch.log_softmax(logits, 1, out=logits))


class FactorizedLMHead(nn.Module):
    """p(subword) = p(any subword) * p(subword | any subword), where the second factor is the backbone's head.

    A nonterminal thus needs no pass over the backbone's vocabulary, in training or in a search.
    """

    def __init__(self, config: SETConfig) -> None:
        super().__init__()
        self.subword_count = config.backbone_vocab_size
        self.kinds = nn.Linear(config.hidden_size, 1 + config.vocab_size - self.subword_count)
        self.pieces = nn.Linear(config.hidden_size, self.subword_count, bias=False)

    def forward(self, hidden_states: Tensor) -> Tensor:
        """Convert `(..., hidden_size)` to `(..., vocab_size)` log-probabilities."""
        actions = self.compute_action_logits(hidden_states).log_softmax(-1)
        subwords = upcast(self.compute_subword_logits(hidden_states)).log_softmax(-1)
        return torch.cat([actions[..., :1] + subwords, actions[..., 1:]], dim=-1)

    def sum_losses(self, hidden_states: Tensor, targets: Tensor, subword_indices: Tensor) -> Tensor:
        """Return the summed cross-entropy of `targets`, whose subwords are all at `subword_indices`."""
        actions = get_action_indices(targets, self.subword_count).where(targets != IGNORE_INDEX, IGNORE_INDEX)
        subword_logits = self.compute_subword_logits(hidden_states.index_select(0, subword_indices))
        action_loss = sum_cross_entropy(self.compute_action_logits(hidden_states), actions)
        return action_loss + sum_cross_entropy(subword_logits, targets[subword_indices])

    def predict(self, hidden_states: Tensor) -> Prediction:
        """Return the distribution after each of `(state_count, hidden_size)` states, without gradients."""
        return LazyPrediction(
            self.compute_action_logits(hidden_states).log_softmax(1), hidden_states, self.pieces
        )

    def compute_action_logits(self, hidden_states: Tensor) -> Tensor:
        """Return the logit of any subword, followed by those of the added tokens."""
        # A few features of a backbone are a hundred times larger than the others, and would dominate.
        return _ACTION_GAIN * upcast(self.kinds(hidden_states.tanh()))

    def compute_subword_logits(self, hidden_states: Tensor) -> Tensor:
        """Return `(..., backbone_vocab_size)`, up to a constant for each row."""
        logits, _ = _compute_centered_logits(hidden_states.flatten(0, -2), self.pieces)
        return logits.unflatten(0, hidden_states.shape[:-1])


def sum_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Sum the loss of `(row_count, class_count)` logits, in at least float32."""
    return functional.cross_entropy(upcast(logits), targets, ignore_index=IGNORE_INDEX, reduction="sum")


def upcast(values: Tensor) -> Tensor:
    """Convert half precision to float32."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def get_action_indices(token_ids: Tensor, subword_count: int) -> Tensor:
    """Map all of a backbone's tokens to 0, and the added tokens to 1 and above."""
    return (token_ids - subword_count + 1).clamp(min=0)


def _compute_centered_logits(
    hidden_states: Tensor, layer: Any, count: int | None = None
) -> tuple[Tensor, Tensor]:
    """Return the first `count` logits minus an offset for each row, and those `(row_count, 1)` offsets.

    GPT-2's logits are around -100, where bfloat16 has steps of 0.5. `addmm` subtracts before it rounds.
    """
    if hidden_states.dtype.itemsize >= 4 and not torch.is_autocast_enabled(hidden_states.device.type):
        logits = (
            layer(hidden_states) if count is None else functional.linear(hidden_states, layer.weight[:count])
        )
        return logits, hidden_states.new_zeros(hidden_states.shape[0], 1)
    if hasattr(layer, "unshard"):  # FSDP gathers the weight only when the layer is called.
        layer.unshard()
    weight = layer.weight[:count]
    offsets = hidden_states.detach() @ weight.detach()[:FREQUENT_SUBWORD_COUNT].mean(0)[:, None]
    return torch.addmm(-offsets, hidden_states, weight.to(offsets.dtype).T), offsets
