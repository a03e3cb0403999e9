"""The baseline for beam search: each hypothesis has a dense cache, which is copied when the beam changes.

It searches one sentence at a time, and runs the model on every hypothesis in the beam until none can enter
the word beam. It calls the linear layers of `SETForCausalLM`, so both sides use the same matrix kernels.
"""

from collections.abc import Sequence
from copy import deepcopy
from itertools import compress, groupby
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hf_syntax.inference.tree_scorer import TreeWordScorer

from .segmented_set import build_sinusoid_table

# A closing nonterminal takes two positions, and any other action takes one.
_MAX_POSITIONS_PER_ACTION = 2


class _DenseCache(NamedTuple):
    """The state of a batch of hypotheses.

    `key_values` has the shape `(batch_size, num_layers, 2 * num_heads, cache_length, head_size)`, and every
    other tensor has the shape `(batch_size, cache_length)`.
    """

    key_values: Tensor
    token_ids: Tensor
    depths: Tensor
    is_filled: Tensor
    is_on_stack: Tensor
    is_open_nonterminal: Tensor


class _Hypothesis(NamedTuple):
    log_prob: float
    cache_row: tuple[_DenseCache, int]  # The state before `last_id`.
    last_id: int
    closing_ids: tuple[int, ...]  # Those of the open constituents, outermost first.


class BaselineSearch:
    """Word-synchronous beam search for a SET that was trained on sentences and has no unrestricted heads.

    Args:
        scorer: Provides the model, the tokenizer and the beam sizes.

    Attributes:
        action_count: The number of actions on which the model has run.
    """

    def __init__(self, scorer: TreeWordScorer) -> None:
        self.model: Any = scorer.model
        self.tokenizer, self.config = scorer.tokenizer, scorer.model.config
        self.settings = scorer.settings
        self.opening_ids = [
            token_id for token_id in self.config.opening_ids if token_id not in scorer.banned_ids
        ]
        self.first_closing_id, self.label_count = self.config.closing_ids.start, self.config.num_phrase_labels
        self.action_count = 0
        self._prepare_layers()

    @torch.no_grad()
    def compute_log_probs(self, words: Sequence[str]) -> list[float]:
        """Return the log probability of each word, followed by that of the final closing nonterminals."""
        beam = [_Hypothesis(0.0, (self._build_empty_cache(), 0), self.config.bos_token_id, ())]
        prefix_log_probs: list[Any] = [0.0]
        for word in words:
            first_id, *other_ids = self.tokenizer.pieces(word)
            beam = self._search_token(beam, first_id)
            for token_id in other_ids:
                beam = self._force_actions(beam, [token_id] * len(beam))
            prefix_log_probs.append(np.logaddexp.reduce([hypothesis.log_prob for hypothesis in beam]))
        tree_log_probs = []
        while beam:
            beam = self._force_actions(beam, [hypothesis.closing_ids[-1] for hypothesis in beam])
            tree_log_probs += [hypothesis.log_prob for hypothesis in beam if not hypothesis.closing_ids]
            beam = [hypothesis for hypothesis in beam if hypothesis.closing_ids]
        return np.diff([*prefix_log_probs, np.logaddexp.reduce(tree_log_probs)]).tolist()

    def _search_token(self, live: list[_Hypothesis], token_id: int) -> list[_Hypothesis]:
        """Return the best hypotheses that continue `live` with nonterminals and then `token_id`."""
        settings, opening_counts = self.settings, np.zeros(len(live), np.int64)
        completed: list[_Hypothesis] = []
        while True:
            cache, log_probs = self._run_model(live)
            depths = np.array([len(hypothesis.closing_ids) for hypothesis in live])
            # The columns are the opening nonterminals, the closing one and the token.
            action_ids = np.tile([*self.opening_ids, 0, token_id], (len(live), 1))
            action_ids[:, -2] = [(hypothesis.closing_ids or (0,))[-1] for hypothesis in live]
            scores = np.take_along_axis(log_probs, action_ids, 1) + [
                [hypothesis.log_prob] for hypothesis in live
            ]
            scores[opening_counts >= settings.max_openings, :-2] = -np.inf
            scores[(opening_counts > 0) | (depths < 2), -2] = -np.inf
            scores[depths == 0, -1] = -np.inf
            is_selected = _mask_largest(scores, settings.beam)
            is_selected[:, -1] |= _mask_largest(scores[:, -1], settings.fast_track)
            rows, columns = is_selected.nonzero()
            candidates = [
                self._append_action(live[row], (cache, row), action_id, score)
                for row, action_id, score in zip(
                    rows.tolist(), action_ids[is_selected].tolist(), scores[is_selected].tolist(), strict=True
                )
            ]
            is_token = columns == scores.shape[1] - 1
            completed += compress(candidates, is_token)
            completed = sorted(completed, key=lambda hypothesis: -hypothesis.log_prob)[: settings.word_beam]
            threshold = completed[-1].log_prob if len(completed) == settings.word_beam else -np.inf
            if not (scores[is_selected][~is_token] > threshold).any():
                return completed
            live = list(compress(candidates, ~is_token))
            opening_counts = (opening_counts[rows] + (columns < len(self.opening_ids)))[~is_token]

    def _force_actions(self, beam: Sequence[_Hypothesis], action_ids: Sequence[int]) -> list[_Hypothesis]:
        cache, log_probs = self._run_model(beam)
        return [
            self._append_action(
                hypothesis, (cache, row), action_id, hypothesis.log_prob + float(log_probs[row, action_id])
            )
            for row, (hypothesis, action_id) in enumerate(zip(beam, action_ids, strict=True))
        ]

    def _append_action(
        self, parent: _Hypothesis, cache_row: tuple[_DenseCache, int], action_id: int, log_prob: float
    ) -> _Hypothesis:
        closing_ids = parent.closing_ids
        if action_id >= self.first_closing_id:
            closing_ids = closing_ids[:-1]
        elif action_id >= self.first_closing_id - self.label_count:
            closing_ids = (*closing_ids, action_id + self.label_count)
        return _Hypothesis(log_prob, cache_row, action_id, closing_ids)

    def _prepare_layers(self) -> None:
        sinusoids = build_sinusoid_table(self.config).to(self.model.device)
        attentions: list[Any] = [layer.attention for layer in self.model.model.layers]
        self.key_shape = attentions[0].num_heads, attentions[0].head_size
        # For each layer: (num_heads, head_size, relative_position_count)
        self.position_keys = [
            attention.position(sinusoids).detach().unflatten(1, (attention.num_heads, -1)).permute(1, 2, 0)
            for attention in attentions
        ]

    def _build_empty_cache(self) -> _DenseCache:
        head_count, head_size = self.key_shape
        mask = torch.zeros(1, 0, dtype=torch.bool, device=self.model.device)
        shape = (1, self.config.num_hidden_layers, 2 * head_count, 0, head_size)
        return _DenseCache(
            mask.new_zeros(shape, dtype=self.model.dtype), mask.long(), mask.long(), mask, mask, mask
        )

    def _run_model(self, hypotheses: Sequence[_Hypothesis]) -> tuple[_DenseCache, np.ndarray]:
        """Read the last action of each hypothesis. Return the cache, and the next log-probabilities."""
        config, cache = self.config, _gather_caches([hypothesis.cache_row for hypothesis in hypotheses])
        token_ids = torch.tensor([hypothesis.last_id for hypothesis in hypotheses], device=self.model.device)
        self.action_count += len(token_ids)
        rows, columns = (torch.arange(size, device=token_ids.device) for size in cache.depths.shape)
        is_closing = token_ids >= config.closing_ids.start
        if len(closing_rows := rows[is_closing]):
            # The COMPOSE step attends to the innermost open constituent, and replaces it on the stack.
            opening_positions = (cache.is_open_nonterminal[closing_rows] * columns).argmax(1)
            is_popped = cache.is_on_stack[closing_rows] & (columns >= opening_positions[:, None])
            cache.is_open_nonterminal[closing_rows, opening_positions] = False
            _, positions = self._append_tokens(cache, closing_rows, token_ids[closing_rows], is_popped)
            cache.is_on_stack[closing_rows] &= ~is_popped
            cache.is_on_stack[closing_rows, positions] = True
        hidden_states, positions = self._append_tokens(cache, rows, token_ids, cache.is_on_stack)
        cache.is_on_stack[rows, positions] = ~is_closing
        cache.is_open_nonterminal[rows, positions] = ~is_closing & (token_ids >= config.opening_ids.start)
        scores = self.model.lm_head(hidden_states)  # With a backbone, these are already normalized.
        return cache, (scores if config.backbone else scores.log_softmax(1)).numpy(force=True)

    def _append_tokens(
        self, cache: _DenseCache, rows: Tensor, token_ids: Tensor, attention_mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Append one token to each of `rows`, and return the tokens' hidden states and positions."""
        positions = cache.is_filled[rows].sum(1)
        depths = cache.is_open_nonterminal[rows].sum(1) + (positions > 0)
        cache.is_filled[rows, positions], cache.depths[rows, positions] = True, depths
        cache.token_ids[rows, positions] = token_ids
        attention_bias = torch.where(attention_mask.scatter(1, positions[:, None], True), 0.0, -torch.inf)
        return self._run_layers(cache, rows, positions, attention_bias[:, None]), positions

    def _run_layers(
        self, cache: _DenseCache, rows: Tensor, positions: Tensor, attention_bias: Tensor
    ) -> Tensor:
        """Return the final hidden states. `attention_bias` has the shape `(len(rows), 1, cache_length)`."""
        token_ids, depths = cache.token_ids[rows, positions], cache.depths[rows, positions]
        depth_differences = depths[:, None] - cache.depths[rows]
        relative_positions = depth_differences.clamp(-1, self.config.max_relative_position) + 1
        hidden_states = self.model.model.embed_tokens(token_ids)
        for index, (layer, position_keys) in enumerate(
            zip(self.model.model.layers, self.position_keys, strict=True)
        ):
            attention = layer.attention
            head_count, head_size = attention.num_heads, attention.head_size
            key_values = attention.key_value(hidden_states).view(-1, 2 * head_count, head_size)
            keys, values = _update_key_values(cache, index, rows, positions, key_values)
            queries = attention.query(hidden_states).view(-1, head_count, head_size)
            position_scores = torch.einsum(
                "nhs,hsr->nhr", queries + attention.position_bias[:, 0], position_keys
            )
            position_scores = position_scores.gather(
                2, relative_positions[:, None].expand(-1, head_count, -1)
            )
            bias = attention_bias + head_size**-0.5 * position_scores
            queries = queries[:, :, None] + attention.content_bias
            attention_output = functional.scaled_dot_product_attention(
                queries, keys, values, bias[:, :, None]
            )
            hidden_states = layer.attention_norm(
                hidden_states + attention.output(attention_output.flatten(1))
            )
            intermediate_states = functional.gelu(layer.up(hidden_states), approximate="tanh")
            hidden_states = layer.feed_forward_norm(hidden_states + layer.down(intermediate_states))
        return hidden_states


class BaselineBackboneSearch(BaselineSearch):
    """The same search for a SET on a backbone, with SDPA attention and all logits at every action."""

    def _prepare_layers(self) -> None:
        self.backbone = deepcopy(self.model.model.backbone.transformer)
        self.backbone.set_attn_implementation("sdpa")
        backbone_config, head_count = self.backbone.config, self.config.num_attention_heads
        head_size = getattr(backbone_config, "head_dim", None) or backbone_config.hidden_size // head_count
        self.key_shape = getattr(backbone_config, "num_key_value_heads", head_count), head_size

    def _run_layers(
        self, cache: _DenseCache, rows: Tensor, positions: Tensor, attention_bias: Tensor
    ) -> Tensor:
        config, token_ids = self.config, cache.token_ids[rows]
        # Only subwords advance the backbone's position; nonterminals do not.
        subword_counts = (cache.is_filled[rows] & (token_ids < config.backbone_vocab_size)).cumsum(1)
        last_subword_ids = token_ids.gather(1, subword_counts.argmax(1, keepdim=True))[:, 0]
        embeddings = self.model.model.backbone.embed_tokens(
            cache.token_ids[rows, positions], last_subword_ids
        )
        head_biases = attention_bias.repeat(1, config.num_attention_heads, 1)
        if config.num_linear_heads:
            unrestricted_bias = torch.where(cache.is_filled[rows], 0.0, -torch.inf)
            head_biases[:, -config.num_linear_heads :] = unrestricted_bias[:, None]

        def update_cache(keys: Tensor, values: Tensor, layer_index: int, **_: Any) -> tuple[Tensor, ...]:
            key_values = torch.cat([keys, values], dim=1)[:, :, 0]
            return _update_key_values(cache, layer_index, rows, positions, key_values)

        output = self.backbone(
            inputs_embeds=embeddings[:, None],
            position_ids=subword_counts[:, -1:] - 1,
            attention_mask=head_biases[:, :, None].to(embeddings.dtype),
            cache=SimpleNamespace(update=update_cache),
            use_cache=False,
        )
        return output.last_hidden_state[:, 0]


def _mask_largest(scores: np.ndarray, count: int) -> np.ndarray:
    """Return a mask of the `count` largest of the finite `scores`."""
    mask = np.ones(scores.shape, dtype=bool)
    if count < scores.size:
        mask.flat[np.argpartition(-scores.ravel(), count)[count:]] = False
    return mask & (scores > -np.inf)


def _update_key_values(
    cache: _DenseCache, layer_index: int, rows: Tensor, positions: Tensor, key_values: Tensor
) -> tuple[Tensor, ...]:
    """Store one layer's `key_values` at `positions`, and return all keys and values of `rows`."""
    layer_cache = cache.key_values[:, layer_index]
    layer_cache[rows, :, positions] = key_values
    return (layer_cache if len(rows) == len(layer_cache) else layer_cache[rows]).chunk(2, dim=1)


def _gather_caches(parents: Sequence[tuple[_DenseCache, int]]) -> _DenseCache:
    """Copy each `(cache, row)` of `parents` into one new cache, which is long enough for one more action."""
    distinct_caches = {id(cache): cache for cache, _ in parents}.values()
    length = max(int(cache.is_filled.sum(1).max()) for cache in distinct_caches) + _MAX_POSITIONS_PER_ACTION
    template = parents[0][0]
    _, layer_count, head_count, _, head_size = template.key_values.shape
    target = _DenseCache(
        template.key_values.new_empty(len(parents), layer_count, head_count, length, head_size),
        *(tensor.new_zeros(len(parents), length) for tensor in template[1:]),
    )
    start_row = 0
    # Consecutive parents in the same cache are copied in one operation.
    for _, group in groupby(parents, key=lambda parent: id(parent[0])):
        (source, *_), row_indices = zip(*group, strict=True)
        source_rows = torch.tensor(row_indices, device=template.depths.device)
        target_rows = slice(start_row, start_row + len(row_indices))
        start_row = target_rows.stop
        copied_length = min(source.depths.shape[1], length)
        torch.index_select(
            source.key_values[..., :copied_length, :],
            0,
            source_rows,
            out=target.key_values[target_rows, ..., :copied_length, :],
        )
        target.key_values[target_rows, ..., copied_length:, :] = 0
        for target_tensor, source_tensor in zip(target[1:], source[1:], strict=True):
            target_tensor[target_rows, :copied_length] = source_tensor[source_rows, :copied_length]
    return target
