"""The head of a SET on a frozen backbone, in which a latent class links the nonterminals to the next token.

Each token `w` has a distribution `psi(w)` over soft classes, and a class has the mass `Z = sum_w p(w) psi(w)`
under the backbone's prediction `p`. After a token, the model

1. draws the class `c` of the next token, in proportion to `Z[c] * exp(g[c])`, where `g` is from SET's state;
2. draws actions from `q(action | state, c)`, until one is "subword";
3. draws that subword from `p(w) * psi(w)[c] / Z[c]`.

The class is summed out exactly, with no pass over the vocabulary for a state. The nonterminals only
redistribute probability among trees, so at `g = 0` the words have the backbone's probabilities.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from .cache import StackCache
from .conditioning import Conditioning
from .configuration_set import SETConfig
from .heads import get_action_indices, upcast
from .packing import IGNORE_INDEX

_INTERACTION_RANK = 64


class LatentClassLMHead(nn.Module):
    """Computes `g` and `q`. An action is any subword, at index 0, or an added token."""

    def __init__(self, config: SETConfig) -> None:
        super().__init__()
        self.subword_count, self.pad_id = config.backbone_vocab_size, config.pad_token_id
        action_count = 1 + config.vocab_size - self.subword_count
        self.classes = nn.Linear(config.hidden_size, config.num_token_classes, bias=False)
        self.kinds = nn.Linear(config.hidden_size, action_count)
        self.interaction_in = nn.Linear(config.hidden_size, _INTERACTION_RANK)
        self.interaction_out = nn.Linear(_INTERACTION_RANK, config.num_token_classes * action_count)

    def forward(
        self,
        hidden_states: Tensor,
        input_ids: Tensor,
        conditioning: Conditioning,
        columns: slice | Tensor,
        cache: StackCache | None,
    ) -> Tensor:
        """Return the `(batch_size, column_count, vocab_size)` log-probabilities at `columns`."""
        rows, past_length = conditioning.rows, 0
        if cache is not None:  # The class depends on the states since the last subword of each row.
            if cache.recent_states is not None:
                past_length = cache.recent_states.shape[1]
                hidden_states = torch.cat([cache.recent_states, hidden_states], 1)
                rows = functional.pad(rows, (past_length, 0))
            input_ids = cache.input_ids[:, -hidden_states.shape[1] :]
            recent_length = int((input_ids < self.subword_count).flip(1).byte().argmax(1).max()) + 1
            cache.recent_states = hidden_states[:, -recent_length:]
        is_token = input_ids != self.pad_id
        indices = (
            (is_token.flatten().cumsum(0) - 1).clamp(min=0).view_as(input_ids)[:, past_length:][:, columns]
        )
        rows = rows[is_token]
        actions, weights = self.predict_sequence(
            hidden_states[is_token], input_ids[is_token], conditioning.class_masses[rows]
        )
        with torch.autocast(weights.device.type, enabled=False):
            factors = weights[indices] @ conditioning.class_probs.T
        return torch.cat(
            [conditioning.states.log_probs[rows[indices]] + factors.log(), actions[indices, 1:]], dim=-1
        )

    def sum_losses(
        self, hidden_states: Tensor, input_ids: Tensor, targets: Tensor, conditioning: Conditioning
    ) -> Tensor:
        """Return the summed cross-entropy of `(batch_size, sequence_length)` `targets`."""
        is_token, states = input_ids != self.pad_id, conditioning.states
        rows, targets = conditioning.rows[is_token], targets[is_token]
        class_masses = conditioning.class_masses.index_select(0, rows)
        actions, weights = self.predict_sequence(hidden_states[is_token], input_ids[is_token], class_masses)
        subword_ids, is_exact = targets.clamp(0, self.subword_count - 1), states.token_ids is None
        class_probs = conditioning.class_probs.index_select(0, subword_ids if is_exact else rows)
        log_probs = states.log_probs[rows, subword_ids] if is_exact else states.next_log_probs[rows]
        log_probs = self.select_log_probs(actions, weights, targets, log_probs, class_probs)
        return -log_probs.where(targets != IGNORE_INDEX, 0).sum()

    def select_log_probs(
        self,
        actions: Tensor,
        weights: Tensor,
        targets: Tensor,
        backbone_log_probs: Tensor,
        class_probs: Tensor,
    ) -> Tensor:
        """Score `targets` with the result of `predict_sequence`, given `log p` and `psi` of the subwords."""
        return torch.where(
            targets < self.subword_count,
            backbone_log_probs + (weights * class_probs).sum(1).log(),
            actions.gather(1, get_action_indices(targets, self.subword_count)[:, None])[:, 0],
        )

    def predict_sequence(
        self,
        hidden_states: Tensor,
        token_ids: Tensor,
        class_masses: Tensor,
        is_reweighted: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Sum out the class at each position of concatenated sequences without padding.

        Args:
            hidden_states: `(token_count, hidden_size)`.
            token_ids: `(token_count,)`.
            class_masses: `(token_count, class_count)`.
            is_reweighted: `(token_count,)`: False where `g` is 0.

        Returns:
            The `(token_count, action_count)` log-probabilities of the actions, and the weights of the
            classes, with which a subword has the probability `p(w) * dot(weights, psi(w))`.
        """
        transitions, logits = (
            self.compute_transitions(hidden_states),
            self.compute_class_logits(hidden_states),
        )
        logits = logits if is_reweighted is None else logits * is_reweighted[:, None]
        indices = torch.arange(len(token_ids), device=token_ids.device)
        steps = transitions[indices, :, get_action_indices(token_ids.roll(-1), self.subword_count)]
        steps = steps if steps.is_mps else steps.double()  # The sums run over the whole batch.
        sums = steps.cumsum(0) - steps
        starts = indices.where(token_ids < self.subword_count, 0).cummax(0).values
        weights = (logits.index_select(0, starts) + (sums - sums.index_select(0, starts)).to(logits)).softmax(
            1
        )
        weights, transitions = weights / (weights * class_masses).sum(1, keepdim=True), transitions.exp()
        with torch.autocast(weights.device.type, enabled=False):
            actions = ((weights * class_masses)[:, None] @ transitions)[:, 0]
        return actions.clamp(min=torch.finfo(actions.dtype).tiny).log(), weights * transitions[..., 0]

    def compute_class_logits(self, hidden_states: Tensor) -> Tensor:
        """Return `g`, `(state_count, class_count)`."""
        return upcast(self.classes(hidden_states))

    def compute_transitions(self, hidden_states: Tensor) -> Tensor:
        """Return `log q`, `(state_count, class_count, action_count)`."""
        interactions = self.interaction_out(functional.gelu(self.interaction_in(hidden_states)))
        logits = (
            interactions.unflatten(1, (self.classes.out_features, -1)) + self.kinds(hidden_states)[:, None]
        )
        return upcast(logits).log_softmax(2)
