"""Word-synchronous beam search (Stern et al. 2017), as tensor operations over many sentences at once.

The sentences form a trie of tokens, so a common prefix is searched once. An *active* node expands its
parent's beam by nonterminals until it has the best hypotheses that generate its token. Each step advances all
active nodes by one action, and a node that finishes is replaced at once. The host reads back only tensor
sizes.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import accumulate, chain, repeat

import numpy as np
import torch
from torch import Tensor

from ...errors import InputError
from ...models.language_model import SETForCausalLM
from ...models.set.cache import Prefixes
from ...models.set.heads import Prediction
from ...models.set.transitions import ParserState, TensorRows, pad_columns
from ...utils.model_modes import check_finite, use_eval_mode
from ...utils.trie import Trie
from .beams import SentenceBeams
from .derivations import DerivationTrie
from .frozen import BackboneTable, LookaheadPrediction
from .prefixes import PrefixDecoder, get_score_dtype
from .probe import StateProbe
from .ranking import add_log_probs, rank_by_score, rank_in_groups, sort_by_score
from .settings import BeamSettings

type Document = Sequence[Sequence[Sequence[int]]]  # For each sentence, the token ids of each word.

_POSITIONS_PER_BEAM = 5  # An estimate of the positions that a node stores, in multiples of `beam`.
_POSITIONS_PER_TOKEN = 4


class _NodeType(IntEnum):
    WORD_START = 0
    CONTINUATION = 1  # No nonterminal may precede its token.
    SENTENCE_END = 2  # Its token is `</s>` in left-corner order, and it has none in top-down order.


@dataclass
class _Hypotheses(TensorRows):
    """The network has not read the last action of a hypothesis, because most are pruned before that."""

    nodes: Tensor
    scores: Tensor
    prefixes: Prefixes  # Without the last action.
    states: ParserState  # With the last action.
    parent_ranks: Tensor  # The index of its prefix in the beam of the parent node.
    nonterminal_ids: Tensor  # (hypothesis_count, max_count): the actions since then, padded with 0
    class_probs: Tensor  # (hypothesis_count, class_count) for a frozen backbone, and otherwise empty
    derivation_nodes: Tensor  # With given trees, its node in their `DerivationTrie`.
    lexical_log_probs: Tensor  # If the last action is a token, as in `SentenceBeams`.


class BeamSearch:
    """One search over `documents`. Iterating over it yields the `SentenceBeams` of each sentence in order.

    Probabilities are not renormalized over the legal actions. A sentence is conditioned on the best tree of
    each preceding sentence of its document.

    Args:
        model: A model that generates trees.
        settings: The beam sizes.
        documents: For each sentence of each document, the token ids of each word.
        start_ids: The tokens before a document's first sentence.
        banned_ids: Opening nonterminals that no sentence may contain.
        word_end_set: `(vocab_size,)`, with 1.0 for the tokens that end a word, for the word-boundary
            correction.
        table: For a frozen backbone, its states. Each of `documents` is then one of the table's sentences.
        derivations: If set, only these trees are searched. It has a root for each sentence of `documents`.
        probe: Computes the `state_measures` of `SentenceBeams`.
        splits_surprisal: Whether to compute its `lexical_log_probs`.

    Raises:
        InputError: A document has more tokens than the model's backbone can read.

    Attributes:
        live: The hypotheses of the active nodes that have not generated their token yet.
        completed: The beams that an active node is filling or a waiting node will read, sorted by node and
            then by descending score.
        scores: `(node_count, word_beam)`. It and the four similar tables are those of `SentenceBeams`.
        unpruned_log_probs: `(node_count,)`: with a frozen backbone, the sum over the hypotheses that have
            generated the token or been pruned. Their scores all include the token's probability.
    """

    def __init__(
        self,
        model: SETForCausalLM,
        settings: BeamSettings,
        documents: Sequence[Document],
        start_ids: Sequence[int],
        banned_ids: Sequence[int] = (),
        word_end_set: Tensor | None = None,
        table: BackboneTable | None = None,
        *,
        derivations: DerivationTrie | None = None,
        probe: StateProbe | None = None,
        splits_surprisal: bool = False,
    ) -> None:
        config, device = model.config, model.device
        self.model, self.settings, self.table = model, settings, table
        self.documents, self.word_end_set = documents, word_end_set
        self.derivations, self.probe, self.splits_surprisal = derivations, probe, splits_surprisal
        max_length = max(sum(map(len, chain.from_iterable(document))) for document in documents)
        if config.backbone and config.max_pieces and max_length > config.max_pieces:
            raise InputError(
                f"a sentence or document is longer than the model's {config.max_pieces:,} subword tokens"
            )

        # Node 0 is the root, which is like the end of a sentence.
        context_rows = table.sentence_rows if table else [repeat(0)] * len(documents)
        roots = iter(derivations.roots) if derivations else repeat(0)
        self.trie = Trie(
            [(_NodeType.SENTENCE_END, 0, 0, 0), *_list_trie_items(document, config.eos_token_id, rows, roots)]
            for document, rows in zip(documents, context_rows, strict=True)
        )
        self.node_types, self.token_ids, self.derivation_roots, self.context_rows = torch.tensor(
            self.trie.items, device=device
        ).unbind(1)
        self.parents = torch.tensor(self.trie.parents, device=device).clamp(min=0)
        self.is_finished = torch.arange(len(self.trie), device=device) == 0
        self.is_waiting = ~self.is_finished

        shape, dtype = (len(self.trie), settings.word_beam), get_score_dtype(device)
        self.scores = torch.full(shape, -torch.inf, dtype=dtype, device=device)
        self.boundary_scores, self.lexical_log_probs = self.scores.clone(), torch.zeros_like(self.scores)
        self.state_measures: dict[str, Tensor] = {}  # (node_count, size): of the state before each node
        self.parent_ranks = torch.zeros(shape, dtype=torch.long, device=device)
        self.nonterminal_ids = torch.zeros(*shape, 1, dtype=torch.int32, device=device)
        self.unpruned_log_probs = self.scores[:, 0].clone()
        opening_ids = [token_id for token_id in config.opening_ids if token_id not in banned_ids]
        self.opening_ids = torch.tensor(opening_ids, dtype=torch.long, device=device)

        history_length = _POSITIONS_PER_TOKEN * max_length if config.num_linear_heads else max_length
        node_positions = _POSITIONS_PER_BEAM * settings.beam + history_length
        self.decoder = PrefixDecoder(model, node_positions * len(documents), probe)
        self.system = self.decoder.pool.system
        # An active node has about half of `beam` hypotheses on average.
        step_limit = 2 * self.decoder.max_step_size // settings.beam
        self.max_active_count = max(min(step_limit, self.decoder.pool.capacity // node_positions), 1)
        self.root_level, self.completed = self._build_root_beam(start_ids)
        self.live = self.completed[:0]

    def __iter__(self) -> Iterator[SentenceBeams]:
        for document, path in zip(self.documents, self.trie.paths, strict=True):
            start = 1
            for words in document:
                word_ends = [end - 1 for end in accumulate(map(len, words))]
                end = start + word_ends[-1] + 2  # A node for each token, and one for the end.
                self._run_until_finished(path[end - 1])
                nodes = torch.tensor(path[start:end], device=self.scores.device)
                beams = self._copy_beams(list(chain.from_iterable(words)), word_ends, nodes)
                # A beam is empty, with a best score of -inf, if every hypothesis has probability 0.
                check_finite(abs(beams.scores[:, 0]))
                yield beams
                start = end

    def _copy_beams(self, token_ids: list[int], word_ends: list[int], nodes: Tensor) -> SentenceBeams:
        def copy_rows(table: Tensor) -> np.ndarray:
            return table[nodes].numpy(force=True)

        pruned_log_ratios = (self.unpruned_log_probs[nodes] - self.scores[nodes].logsumexp(1)).clamp(min=0)
        next_nodes = nodes[[end + 1 for end in word_ends]]
        return SentenceBeams(
            token_ids,
            word_ends,
            copy_rows(self.scores),
            copy_rows(self.boundary_scores),
            copy_rows(self.parent_ranks),
            copy_rows(self.nonterminal_ids),
            copy_rows(self.lexical_log_probs),
            pruned_log_ratios.numpy(force=True),
            {name: table[next_nodes].numpy(force=True) for name, table in self.state_measures.items()},
        )

    def _run_until_finished(self, node: int) -> None:
        if not self.is_finished[node]:
            with use_eval_mode(self.model):
                while not self.is_finished[node]:
                    self._activate_nodes()
                    self._run_step()

    def _build_root_beam(self, start_ids: Sequence[int]) -> tuple[int, _Hypotheses]:
        """Return the number of constituents that enclose each sentence, and the initial hypothesis."""
        with use_eval_mode(self.model):
            prefix = self.decoder.read_prefix(start_ids[:-1])
        state = self.system.apply_actions(torch.tensor([start_ids], device=self.scores.device))
        zeros = self.parents.new_zeros(1)
        class_probs = self.table.class_probs[:1] if self.table else zeros[:, None][:, :0]
        scores = zeros.to(self.scores)
        hypothesis = _Hypotheses(
            zeros, scores, prefix, state, zeros, zeros[:, None], class_probs, zeros, scores
        )
        return int(state.levels), hypothesis

    def _activate_nodes(self) -> None:
        """Start the first nodes whose parents have finished, up to `max_active_count` active nodes."""
        active_count = int((~self.is_waiting & ~self.is_finished).sum())
        is_ready = self.is_waiting & self.is_finished[self.parents]
        nodes = is_ready.nonzero()[: self.max_active_count - active_count, 0]
        if not nodes.shape[0]:
            return
        self.is_waiting[nodes] = False
        parents = self.parents[nodes]
        starts = torch.searchsorted(self.completed.nodes, parents)
        counts = torch.searchsorted(self.completed.nodes, parents, right=True) - starts
        # Later words hardly distinguish the trees of a sentence, so only the best one continues.
        is_new_sentence = self.node_types[parents] == _NodeType.SENTENCE_END
        counts = counts.clamp(max=1).where(is_new_sentence, counts)
        owners = torch.repeat_interleave(counts)
        ranks = rank_in_groups(owners)
        beams = self.completed[starts[owners] + ranks]
        beams.nodes, is_reset = nodes[owners], is_new_sentence[owners]
        beams.scores = beams.scores.masked_fill(is_reset, 0.0)
        beams.derivation_nodes = self.derivation_roots[beams.nodes].where(is_reset, beams.derivation_nodes)
        beams.parent_ranks, beams.nonterminal_ids = ranks, torch.zeros_like(ranks)[:, None]
        self.live = self.live.concatenate(beams)

    def _run_step(self) -> None:
        """Read the last action of each live hypothesis, and select the actions that follow."""
        live, is_active = self.live, ~self.is_waiting & ~self.is_finished
        if live.nodes.shape[0]:
            prediction, rows = self._read_last_actions(live)
            self._record_boundaries(live, prediction, rows)
            action_ids, scores = self._score_actions(live, prediction, rows)
            candidates, entries, is_complete = self._select_actions(
                live, prediction, rows, action_ids, scores
            )
            self._update_beams(candidates[is_complete.nonzero()[:, 0]])
            # Scores only decrease, so a hypothesis below a full beam can never enter it.
            is_viable = ~is_complete & (candidates.scores > self.scores[candidates.nodes, -1])
            viable_indices = is_viable.nonzero()[:, 0]
            self.live = candidates[viable_indices]
            if self.table:
                self._add_unpruned_scores(
                    live, scores.flatten().index_fill(0, entries[viable_indices], -torch.inf).view_as(scores)
                )
        self.is_finished |= is_active.index_fill_(0, self.live.nodes, False)

    def _add_unpruned_scores(self, live: _Hypotheses, scores: Tensor) -> None:
        """Add the `scores` of `_score_actions` to `unpruned_log_probs`. Those that remain live are -inf."""
        # At the end of a sentence, a pruned hypothesis might have continued with a word instead.
        is_end = self.node_types[live.nodes] == _NodeType.SENTENCE_END
        log_probs = scores[:, -1].where(is_end, scores.logsumexp(1))
        nodes, inverse = live.nodes.unique(return_inverse=True)
        self.unpruned_log_probs[nodes] = add_log_probs(self.unpruned_log_probs[nodes], inverse, log_probs)

    def _read_last_actions(self, live: _Hypotheses) -> tuple[Prediction, Tensor]:
        """Extend `live.prefixes`. Return the distributions that follow, and the row for each hypothesis."""
        last_ids, retained = live.states.last_ids, [self.completed.prefixes]
        if self.table is None:
            live.prefixes, prediction, rows = self.decoder.extend(live.prefixes, last_ids[:, None], retained)
            return prediction, rows[:, 0]
        live.prefixes, prediction = self.table.extend(
            *(self.decoder, live.prefixes, last_ids, retained),
            *(self.context_rows[live.nodes], self.token_ids[live.nodes], live.class_probs),
        )
        return prediction, torch.arange(last_ids.shape[0], device=last_ids.device)

    def _record_boundaries(self, live: _Hypotheses, prediction: Prediction, rows: Tensor) -> None:
        is_first_step = live.nonterminal_ids[:, 0] == 0
        indices = (is_first_step & (self.node_types[live.nodes] != _NodeType.CONTINUATION)).nonzero()[:, 0]
        scores = live.scores[indices]
        if self.word_end_set is not None and indices.shape[0]:
            scores += prediction.sum_token_set(rows[indices], self.word_end_set)
        self.boundary_scores[live.nodes[indices], live.parent_ranks[indices]] = scores
        if self.probe and indices.shape[0]:
            self._record_states(self.probe, live, prediction, indices)

    def _record_states(
        self, probe: StateProbe, live: _Hypotheses, prediction: Prediction, indices: Tensor
    ) -> None:
        """Measure the hypotheses at `indices`, which are the complete beams that their nodes start from."""
        (nodes, groups), scores = live.nodes[indices].unique(return_inverse=True), live.scores[indices]
        totals = add_log_probs(scores.new_full(nodes.shape, -torch.inf), groups, scores)
        measures = probe.measure_groups(
            probe.extension.output_rows[indices, 0],
            groups,
            (scores - totals[groups]).exp(),
            prediction.class_weights[indices] if isinstance(prediction, LookaheadPrediction) else None,
        )
        for name, values in measures.items():
            if name not in self.state_measures:
                self.state_measures[name] = values.new_zeros(len(self.trie), values.shape[1])
            self.state_measures[name][nodes] = values

    def _score_actions(
        self, live: _Hypotheses, prediction: Prediction, rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the ids and scores of the opening nonterminals, the closing one and the token."""
        legal = self.system.get_legal_actions(live.states, self.root_level)
        types, token_ids = self.node_types[live.nodes], self.token_ids[live.nodes]
        is_word_start, is_end = types == _NodeType.WORD_START, types == _NodeType.SENTENCE_END
        is_below_limit = self.system.is_opening(live.nonterminal_ids).sum(1) < self.settings.max_openings
        may_open, may_close = is_word_start, live.states.levels > self.root_level + 1
        if self.system.has_end_token:  # A word can follow the root only if a new root opens.
            may_open, may_close = is_word_start | is_end, may_close | is_below_limit
        can_open = legal.can_open & may_open & is_below_limit
        can_close = legal.can_close & (is_end | is_word_start & may_close)
        can_shift = torch.where(is_end, legal.can_end, legal.can_shift | ~is_word_start)

        closing_ids = legal.closing_ids.where(can_close, self.system.first_opening_id)
        nonterminal_ids = torch.cat([self.opening_ids.expand(rows.shape[0], -1), closing_ids[:, None]], dim=1)
        log_probs = prediction.get_added_token_log_probs(rows[:, None], nonterminal_ids)
        is_legal = torch.cat(
            [can_open[:, None].expand(-1, self.opening_ids.shape[0]), can_close[:, None]], dim=1
        )
        if self.derivations:
            is_legal &= self.derivations.find_children(live.derivation_nodes[:, None], nonterminal_ids) >= 0
            can_shift &= self.derivations.find_children(live.derivation_nodes, token_ids) >= 0
        token_scores = self._score_tokens(live, prediction, rows, token_ids, can_shift)
        scores = torch.cat(
            [(live.scores[:, None] + log_probs).where(is_legal, -torch.inf), token_scores[:, None]], 1
        )
        return torch.cat([nonterminal_ids, token_ids[:, None]], dim=1), check_finite(scores)

    def _score_tokens(
        self, live: _Hypotheses, prediction: Prediction, rows: Tensor, token_ids: Tensor, can_shift: Tensor
    ) -> Tensor:
        """Return the scores after `token_ids`. One that cannot enter its node's beam may be -inf."""
        bounds = (live.scores + prediction.compute_upper_bounds(rows, token_ids)).where(can_shift, -torch.inf)
        if not prediction.is_lazy:
            return bounds
        scores, thresholds = torch.full_like(bounds, -torch.inf), self.scores[:, -1].clone()

        def compute_scores(is_selected: Tensor) -> None:
            # A NaN is selected too, so that it is reported.
            indices = (is_selected & ~(bounds <= thresholds[live.nodes])).nonzero()[:, 0]
            scores[indices] = live.scores[indices] + prediction.compute_log_probs(
                rows[indices], token_ids[indices]
            )

        # The lowest exact score among the `word_beam` highest bounds is a threshold for all other hypotheses.
        is_top = rank_by_score(live.nodes, bounds) < self.settings.word_beam
        compute_scores(is_top)
        lowest_scores = torch.full_like(thresholds, torch.inf)
        lowest_scores.scatter_reduce_(0, live.nodes, scores.where(is_top, torch.inf), "amin")
        thresholds = thresholds.maximum(lowest_scores)
        compute_scores(~is_top)
        return scores

    def _select_actions(
        self,
        live: _Hypotheses,
        prediction: Prediction,
        state_rows: Tensor,
        action_ids: Tensor,
        scores: Tensor,
    ) -> tuple[_Hypotheses, Tensor, Tensor]:
        """Return the hypotheses after the best actions, their flat indices, and which complete their node."""
        rows, columns = (scores > self.scores[live.nodes, -1:]).nonzero(as_tuple=True)
        nodes, is_token = live.nodes[rows], columns == scores.shape[1] - 1
        is_selected = rank_by_score(nodes, scores[rows, columns]) < self.settings.beam
        is_selected |= is_token & (rank_by_score(live.nodes, scores[:, -1]) < self.settings.fast_track)[rows]
        is_opening = columns < self.opening_ids.shape[0]
        is_selected |= (self.node_types[nodes] != _NodeType.WORD_START) & ~is_opening
        indices = is_selected.nonzero()[:, 0]
        rows, columns, is_token = rows[indices], columns[indices], is_token[indices]

        candidates, selected_ids = live[rows], action_ids[rows, columns, None]
        counts = live.nonterminal_ids.count_nonzero(1)
        nonterminal_ids = pad_columns(candidates.nonterminal_ids, int(counts.max()) + 1)
        candidates.nonterminal_ids = nonterminal_ids.scatter(
            1, counts[rows, None], selected_ids * ~is_token[:, None]
        )
        candidates.scores = scores[rows, columns]
        if isinstance(prediction, LookaheadPrediction):
            candidates.class_probs = prediction.compute_class_probs(rows, selected_ids[:, 0])
        if self.derivations:
            candidates.derivation_nodes = self.derivations.find_children(
                candidates.derivation_nodes, selected_ids[:, 0]
            )
        if self.splits_surprisal:
            self._split_scores(candidates, live.scores[rows], prediction, state_rows[rows], is_token)
        candidates.states = self.system.apply_actions(selected_ids, candidates.states)
        is_complete = (
            is_token
            if self.system.has_end_token
            else is_token | (candidates.states.levels == self.root_level)
        )
        return candidates, rows * scores.shape[1] + columns, is_complete

    def _split_scores(
        self,
        candidates: _Hypotheses,
        previous_scores: Tensor,
        prediction: Prediction,
        rows: Tensor,
        is_token: Tensor,
    ) -> None:
        """Set `lexical_log_probs`. The choice to generate a word's first token is not lexical."""
        indices = (is_token & (self.node_types[candidates.nodes] == _NodeType.WORD_START)).nonzero()[:, 0]
        log_probs, rows = candidates.scores - previous_scores, rows[indices]
        if isinstance(prediction, LookaheadPrediction):
            log_probs[indices] = prediction.compute_lexical_log_probs(
                rows, candidates.class_probs[indices]
            ).to(log_probs)
        elif prediction.is_lazy:  # Every subword token has the same action.
            log_probs[indices] -= prediction.get_added_token_log_probs(rows, torch.zeros_like(rows))
        else:
            token_ids = torch.arange(self.model.config.vocab_size, device=rows.device)
            is_subword = (token_ids < self.system.first_opening_id) & (token_ids != self.system.end_id)
            log_probs[indices] -= prediction.sum_token_set(rows, is_subword)
        candidates.lexical_log_probs = log_probs

    def _update_beams(self, hypotheses: _Hypotheses) -> None:
        """Merge `hypotheses` into the beams of their nodes, and drop the beams that no node will read."""
        is_needed = ~self.is_finished
        is_needed[self.parents[self.is_waiting]] = True
        merged = self.completed.concatenate(hypotheses)
        order = sort_by_score(merged.nodes, merged.scores)
        nodes = merged.nodes[order]
        ranks = rank_in_groups(nodes)
        indices = ((ranks < self.settings.word_beam) & is_needed[nodes]).nonzero()[:, 0]
        self.completed, entries = merged[order[indices]], (nodes[indices], ranks[indices])

        self.scores[entries], self.parent_ranks[entries] = self.completed.scores, self.completed.parent_ranks
        self.lexical_log_probs[entries] = self.completed.lexical_log_probs
        width = self.completed.nonterminal_ids.shape[1]
        if width > self.nonterminal_ids.shape[2]:
            self.nonterminal_ids = pad_columns(self.nonterminal_ids, width)
        self.nonterminal_ids[*entries, :width] = self.completed.nonterminal_ids.int()


def _list_trie_items(
    document: Document, end_id: int, context_rows: Iterable[int], derivation_roots: Iterator[int]
) -> list[tuple[int, ...]]:
    """Return the type, token id, derivation root and context row of each node on the path of `document`."""
    items: list[tuple[int, int, int]] = []
    for words, root in zip(document, derivation_roots, strict=False):
        items += [
            (_NodeType.CONTINUATION if index else _NodeType.WORD_START, token_id, root)
            for word in words
            for index, token_id in enumerate(word)
        ]
        items.append((_NodeType.SENTENCE_END, end_id, root))
    return [(*item, row) for item, row in zip(items, context_rows, strict=False)]
