"""Run a frozen backbone once for each token of a search, and look its output up for each hypothesis."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...models.language_model import SETForCausalLM
from ...models.set.cache import Prefixes
from ...models.set.conditioning import Conditioning
from ...models.set.frozen import BackboneStates
from ...models.set.heads import get_action_indices
from ...utils.batching import iter_batch_indices
from ...utils.model_modes import check_finite, use_eval_mode
from ...utils.trie import Trie
from ...utils.windows import Window, iter_windows
from .beams import SentenceBeams
from .prefixes import PrefixDecoder, get_memory_budget
from .probe import compute_entropy

type _Documents = Sequence[Sequence[Sequence[Sequence[int]]]]  # The token ids of each word of each sentence.
type _RowWindow = tuple[Window, list[int]]  # An input of the backbone, with the rows of its document.

_START_ROW = 0  # The state after `<s>` without a context.


@dataclass
class LookaheadPrediction:
    """A `Prediction` for each hypothesis, in which every action is joint with the next token of the text.

    The first action after a token includes the probability of the next one, and the others are conditioned on
    it. The product is unchanged, but the search prunes what cannot precede that token at once.
    """

    log_probs: Tensor  # (hypothesis_count, action_count)
    joint_probs: Tensor  # (hypothesis_count, class_count, action_count), up to a factor for each hypothesis
    boundary_log_probs: Tensor  # (hypothesis_count,): for a first action, that a space comes next
    class_weights: Tensor  # For a first action, the next token has the probability `p(w) * dot(this, psi(w))`
    class_masses: Tensor
    token_classes: Tensor  # `psi` of the next token of the text. These three have one column for each class.
    token_log_probs: Tensor  # (hypothesis_count,): `log p` of that token
    subword_count: int
    is_lazy: bool = False

    def compute_log_probs(self, rows: Tensor, token_ids: Tensor) -> Tensor:
        """See `Prediction`. The only subword token that may be passed is the next one."""
        return self.log_probs[rows, get_action_indices(token_ids, self.subword_count)]

    get_added_token_log_probs = compute_upper_bounds = compute_log_probs

    def sum_token_set(self, rows: Tensor, is_member: Tensor) -> Tensor:
        """See `Prediction`. The set is that of the `BackboneReader`."""
        return self.boundary_log_probs[rows]

    def compute_class_probs(self, rows: Tensor, token_ids: Tensor) -> Tensor:
        """Return the `(row_count, class_count)` distribution of the class after the actions `token_ids`."""
        probs = self.joint_probs[rows, :, get_action_indices(token_ids, self.subword_count)]
        return probs / probs.sum(1, keepdim=True)

    def compute_lexical_log_probs(self, rows: Tensor, class_probs: Tensor) -> Tensor:
        """Return the next token's log-probability given that it is generated now, from the class after it."""
        token_classes = self.token_classes[rows].clamp(min=torch.finfo(class_probs.dtype).tiny)
        return (
            self.token_log_probs[rows] - (class_probs * self.class_masses[rows] / token_classes).sum(1).log()
        )


@dataclass
class BackboneTable:
    """The backbone's output, with one row for each distinct prefix of the documents.

    SET was trained on sentences without a context. In a later sentence of a document, `<s>` therefore gets
    the input that it has in the first, and the backbone's prediction of the first token is not reweighted.
    """

    model: SETForCausalLM
    distributions: list[tuple[Tensor, Tensor]]  # The rows and log-probabilities of the retained windows.
    other_windows: list[_RowWindow]
    sentence_rows: list[list[int]]  # For each sentence, the row before each token and after the last.
    inputs: Tensor  # (row_count, hidden_size)
    class_masses: Tensor  # (row_count, class_count)
    space_masses: Tensor  # The same shape: the part of each mass that is in the reader's `space_set`.
    space_set: Tensor  # (vocab_size,)
    class_probs: Tensor  # (backbone_vocab_size, class_count)
    token_keys: Tensor  # Ascending: `row * backbone_vocab_size + token_id` for each token that follows a row.
    token_log_probs: Tensor  # The backbone's log-probability for each of `token_keys`.

    def extend(
        self,
        decoder: PrefixDecoder,
        prefixes: Prefixes,
        last_ids: Tensor,
        retained: Sequence[Prefixes],
        rows: Tensor,
        next_ids: Tensor,
        class_probs: Tensor,
    ) -> tuple[Prefixes, LookaheadPrediction]:
        """Read one action of each hypothesis, and predict the next.

        Args:
            decoder: Holds the keys and values.
            prefixes: The hypotheses without their last actions.
            last_ids: `(hypothesis_count,)`: those actions.
            retained: As in `KeyValuePool.extend`.
            rows: `(hypothesis_count,)`: the row of each hypothesis.
            next_ids: `(hypothesis_count,)`: the next token of the text, or `</s>` at the end of a sentence.
            class_probs: For a last action that is a nonterminal, the result of `compute_class_probs`.
        """
        head, subword_count = self.model.lm_head, len(self.class_probs)
        is_start = last_ids == self.model.config.bos_token_id
        extension = decoder.pool.extend(
            prefixes, last_ids[:, None], retained, rows.masked_fill(is_start, _START_ROW)[:, None]
        )
        hidden_states = decoder.run_extension(extension, self.inputs)
        state_rows, class_masses = extension.output_rows[:, 0], self.class_masses[rows]
        is_reweighted = ~is_start | (rows == _START_ROW)
        weights = (head.compute_class_logits(hidden_states)[state_rows] * is_reweighted[:, None]).softmax(1)
        weights /= (weights * class_masses).sum(1, keepdim=True)

        is_first, is_end = last_ids < subword_count, next_ids >= subword_count
        token_log_probs, token_classes = self._look_up_tokens(rows, next_ids)
        first_probs = weights * class_masses.where(is_end[:, None], token_classes)
        transitions = head.compute_transitions(hidden_states).exp_()[state_rows]
        joint_probs = transitions.mul_(first_probs.where(is_first[:, None], class_probs)[..., None])
        log_probs = joint_probs.sum(1).log() + token_log_probs.where(is_first & ~is_end, 0)[:, None]
        boundary_log_probs = (
            (weights * self.space_masses[rows]).sum(1).log().where(is_end | self.space_set[next_ids], 0)
        )
        return extension.prefixes, LookaheadPrediction(
            *(log_probs, joint_probs, boundary_log_probs),
            *(weights, class_masses, token_classes, token_log_probs),
            subword_count=subword_count,
        )

    def score_trees(self, sentence_index: int, sequences: Sequence[Sequence[int]]) -> list[float]:
        """Return the log-probability of each of `sequences`, which encode trees of one sentence."""
        config, device, subword_count = self.model.config, self.model.device, len(self.class_probs)
        sentence_rows = torch.tensor(self.sentence_rows[sentence_index], device=device)
        scores = torch.zeros(len(sequences), dtype=torch.float64)
        for indices in iter_batch_indices([{"input_ids": ids} for ids in sequences], device.type):
            input_ids = pad_sequence(
                [torch.tensor(sequences[index]) for index in indices], True, config.pad_token_id
            ).to(device)
            rows = sentence_rows[(input_ids < subword_count).cumsum(1) - 1]
            is_start, is_token = input_ids == config.bos_token_id, input_ids != config.pad_token_id
            unused: Any = None  # Only the head reads the other fields.
            conditioning = Conditioning(rows.masked_fill(is_start, _START_ROW), self.inputs, *[unused] * 3)
            hidden_states = self.model.model(input_ids, conditioning=conditioning)[0][is_token]
            token_ids, rows = input_ids[is_token], rows[is_token]
            is_reweighted = ~is_start[is_token] | (rows == _START_ROW)
            head, next_ids = self.model.lm_head, token_ids.roll(-1)
            prediction = head.predict_sequence(
                hidden_states, token_ids, self.class_masses[rows], is_reweighted
            )
            log_probs = head.select_log_probs(*prediction, next_ids, *self._look_up_tokens(rows, next_ids))
            log_probs[next_ids == config.bos_token_id] = 0  # The last token of a tree predicts nothing.
            owners = torch.tensor(indices).repeat_interleave(is_token.sum(1).cpu())
            scores.index_add_(0, owners, log_probs.cpu().double())
        return check_finite(scores).tolist()

    def _look_up_tokens(self, rows: Tensor, token_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return the backbone's log-probability and the classes of the subword token after each row."""
        subword_ids = token_ids.clamp(max=len(self.class_probs) - 1)
        indices = torch.searchsorted(self.token_keys, rows * len(self.class_probs) + subword_ids)
        indices = indices.clamp(max=len(self.token_keys) - 1)  # An added token has no key.
        return self.token_log_probs[indices], self.class_probs[subword_ids]


class BackboneReader:
    """Builds `BackboneTable`s with the current weights of `model`.

    Args:
        model: A model with a frozen backbone.
        space_set: `(vocab_size,)`, with 1.0 for the tokens that end a word, for the word-boundary correction.
    """

    def __init__(self, model: SETForCausalLM, space_set: Tensor | None = None) -> None:
        self.model, self.conditioner = model, model.model.conditioner
        with use_eval_mode(model):
            self.class_probs = self.conditioner.classify_tokens()
        self.space_set, self.space_probs = self.class_probs.new_zeros(model.config.vocab_size).bool(), None
        if space_set is not None:
            self.space_set = space_set.bool()
            self.space_probs = self.class_probs * space_set[: len(self.class_probs), None]

    def read_documents(self, documents: _Documents, *, retains_distributions: bool = False) -> BackboneTable:
        """Run the backbone on each document, in windows if it is longer than the backbone's context.

        With `retains_distributions`, as many as fit in the memory budget are kept for
        `replace_class_weights`.
        """
        config, conditioner, device = self.model.config, self.conditioner, self.model.device
        sentences = [[list(chain.from_iterable(words)) for words in document] for document in documents]
        sequences = [[config.bos_token_id, *chain.from_iterable(document)] for document in sentences]
        trie, window_size = Trie(sequences), 1 + (config.max_pieces or 0)
        windows = {  # Equal documents have the same last node.
            (path[-1], window.start): (window, path)
            for token_ids, path in zip(sequences, trie.paths, strict=True)
            for window in iter_windows(token_ids, window_size)
        }
        distributions, other_windows = [], []
        free_bytes = get_memory_budget(device) if retains_distributions else 0

        inputs = torch.zeros(len(trie), config.hidden_size, dtype=self.model.dtype, device=device)
        masses, space_masses = self.class_probs.new_zeros(2, len(trie), config.num_token_classes)
        log_probs = self.class_probs.new_zeros(len(trie))  # Of each node's own token.
        with use_eval_mode(self.model):
            for window, nodes, states in self._iter_states(list(windows.values())):
                rows = nodes[: len(states.log_probs)]
                if states.log_probs.nbytes <= free_bytes:
                    distributions.append((rows, states.log_probs.clone()))  # A view would retain its batch.
                    free_bytes -= states.log_probs.nbytes
                else:
                    other_windows.append(window)
                conditioning = conditioner.project_states(states, self.class_probs, rows)
                inputs[rows], masses[rows] = conditioning.inputs, conditioning.class_masses
                log_probs[nodes[1:]] = states.next_log_probs[: len(nodes) - 1]
                if self.space_probs is not None:
                    space_masses[rows] = states.log_probs.exp() @ self.space_probs

        parents, token_ids = torch.tensor([trie.parents, trie.items], device=device)
        keys, order = (parents * len(self.class_probs) + token_ids).sort()
        sentence_rows = [
            path[start : end + 1]
            for document, path in zip(sentences, trie.paths, strict=True)
            for start, end in pairwise(accumulate(map(len, document), initial=0))
        ]
        return BackboneTable(
            *(
                self.model,
                distributions,
                other_windows,
                sentence_rows,
                inputs,
                masses,
                space_masses,
                self.space_set,
            ),
            *(self.class_probs, keys, log_probs[order]),
        )

    def replace_class_weights(self, table: BackboneTable, all_beams: Sequence[SentenceBeams]) -> None:
        """Replace the class weights that a `StateProbe` stored as each sentence's `entropy` with the entropy.

        It runs the backbone again on the windows whose distributions `table` has not retained.
        """
        word_rows = [
            sentence_rows[end + 1]
            for sentence_rows, beams in zip(table.sentence_rows, all_beams, strict=True)
            for end in beams.word_ends
        ]
        rows = torch.tensor(word_rows, device=self.model.device)
        class_weights = torch.cat(
            [torch.from_numpy(beams.state_measures["entropy"]) for beams in all_beams]
        ).to(self.class_probs)
        entropies = torch.full(rows.shape, torch.nan, device=rows.device)
        recomputed = (
            (nodes[: len(states.log_probs)], states.log_probs)
            for _, nodes, states in self._iter_states(table.other_windows)
        )
        for window_rows, log_probs in chain(table.distributions, recomputed):
            indices = (torch.isin(rows, window_rows) & entropies.isnan()).nonzero()[:, 0]
            probs = log_probs[torch.searchsorted(window_rows, rows[indices])].exp_()
            entropies[indices] = compute_entropy(probs.mul_(class_weights[indices] @ self.class_probs.T))
        table.distributions.clear()
        for beams, values in zip(
            all_beams, entropies.split([len(beams.word_ends) for beams in all_beams]), strict=True
        ):
            beams.state_measures["entropy"] = values[:, None].numpy(force=True)

    def _iter_states(
        self, windows: Sequence[_RowWindow]
    ) -> Iterator[tuple[_RowWindow, Tensor, BackboneStates]]:
        """Yield each window, the rows that it contributes and any row that follows, and their states."""
        sequences = [window.token_ids for window, _ in windows]
        for index, all_states in self.conditioner.backbone.iter_states(
            sequences, *self.conditioner.placement
        ):
            window, path = windows[index]
            states = all_states[window.columns]
            nodes = path[window.start : window.start + len(states.log_probs) + 1]
            yield windows[index], torch.tensor(nodes, device=self.model.device), states
