"""Predict the next token after many prefixes at once, on one pool of keys and values."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...errors import InputError
from ...models.language_model import SETForCausalLM
from ...models.set.cache import MAX_CHUNK_LENGTH, Extension, KeyValuePool, Prefixes
from ...models.set.heads import Prediction
from ...utils.model_modes import check_finite
from .probe import StateProbe

MAX_STEP_SIZES = {"cpu": 4096}
_MAX_ACCELERATOR_STEP_SIZE = 65_536
_MEMORY_BUDGET_BYTES = 2**30
_CUDA_MEMORY_FRACTION = 0.25
_LOGIT_BYTES = 4


class SequenceScores(NamedTuple):
    """One row for each token of a sequence but the last."""

    log_probs: np.ndarray  # Of the next token.
    set_log_probs: np.ndarray  # That the next token is in a given set, or 0.
    measures: dict[str, np.ndarray]  # Those of the decoder's `StateProbe`.


class PrefixDecoder:
    """Runs a SET on `Prefixes`. Call its methods in evaluation mode, without gradients.

    Args:
        model: The language model.
        max_positions: The number of positions to allocate the pool for, if the memory budget allows it.
        probe: Receives each step.

    Attributes:
        max_step_size: The number of prefixes or tokens that one call of `extend` should not exceed.
    """

    def __init__(
        self, model: SETForCausalLM, max_positions: int = 1, probe: StateProbe | None = None
    ) -> None:
        config, device = model.config, model.device
        budget = get_memory_budget(device)
        position_bytes = 2 * config.num_hidden_layers * config.hidden_size * model.dtype.itemsize
        capacity = max(min(max_positions, budget // position_bytes), 1)
        # With a backbone, the head does not compute all logits at once.
        step_bytes = max(
            position_bytes, 0 if config.backbone_vocab_size else _LOGIT_BYTES * config.vocab_size
        )
        max_step_size = MAX_STEP_SIZES.get(device.type, _MAX_ACCELERATOR_STEP_SIZE)
        self.max_step_size = max(min(max_step_size, budget // (2 * step_bytes)), 1)
        self.model, self.probe = model, probe
        self.needs_all_layers = probe is not None and probe.needs_all_layers
        shares_states = not (config.backbone or config.num_linear_heads or self.needs_all_layers)
        self.pool = KeyValuePool(config, device, capacity, shares_states)

    def run_extension(self, extension: Extension, context_inputs: Tensor | None = None) -> Tensor:
        """Return the last layer's states. The arguments are those of `SETModel.run_extension`."""
        if self.probe:
            self.probe.attach(extension)
        try:
            layer_states = self.model.model.run_extension(
                extension, self.pool.position_keys, self.needs_all_layers, context_inputs
            )
        except ValueError as error:  # The sequence is too long for the backbone.
            raise InputError(str(error)) from error
        if self.probe:
            self.probe.layer_states = layer_states
        return layer_states[-1]

    def extend(
        self, prefixes: Prefixes, input_ids: Tensor, retained: Sequence[Prefixes] = ()
    ) -> tuple[Prefixes, Prediction, Tensor]:
        """Append tokens to `prefixes`. The arguments are those of `KeyValuePool.extend`.

        Returns:
            The longer prefixes, the distributions after the new tokens, and the row of those for each token.
        """
        extension = self.pool.extend(prefixes, input_ids, retained)
        prediction = self.model.lm_head.predict(self.run_extension(extension))
        return extension.prefixes, prediction, extension.output_rows

    def read_prefix(self, token_ids: Sequence[int], prefix: Prefixes | None = None) -> Prefixes:
        """Append `token_ids` to one `prefix`, by default the empty one. All other prefixes become invalid."""
        prefix = prefix or self.pool.make_empty_prefixes(1)
        for start in range(0, len(token_ids), MAX_CHUNK_LENGTH):
            input_ids = torch.tensor([token_ids[start : start + MAX_CHUNK_LENGTH]], device=self.pool.device)
            prefix, _, _ = self.extend(prefix, input_ids)
        return prefix

    def score_sequences(
        self,
        sequences: Sequence[Sequence[int]],
        prefix: Prefixes | None = None,
        token_set: Tensor | None = None,
    ) -> list[SequenceScores]:
        """Compute the log-probability of each token but the first. Common prefixes are computed once.

        Args:
            sequences: Lists of token ids.
            prefix: One prefix that precedes every sequence. All other prefixes become invalid.
            token_set: `(vocab_size,)`, with 1.0 for the members of a set of tokens and 0.0 for the others.

        Returns:
            The scores of each sequence.
        """
        prefix = prefix or self.pool.make_empty_prefixes(1)
        order = sorted(range(len(sequences)), key=lambda index: list(sequences[index]))
        token_ids = np.full((len(order), max(map(len, sequences))), self.pool.system.pad_id)
        for row, index in enumerate(order):
            token_ids[row, : len(sequences[index])] = sequences[index]
        scores: dict[int, SequenceScores] = {}
        for rows in self._iter_batches(token_ids):
            tables = self._score_batch(
                torch.as_tensor(token_ids[rows], device=self.pool.device), prefix, token_set
            )
            arrays = {name: table.numpy(force=True) for name, table in tables.items()}
            log_probs = check_finite(arrays.pop("log_probs")).astype(np.float64)
            for row, index in enumerate(order[rows]):
                columns = slice(len(sequences[index]) - 1)
                measures = {name: array[row, columns] for name, array in arrays.items()}
                scores[index] = SequenceScores(
                    log_probs[row, columns, 0], log_probs[row, columns, 1], measures
                )
        return [scores[index] for index in range(len(sequences))]

    def _iter_batches(self, token_ids: np.ndarray) -> Iterator[slice]:
        """Group sorted rows, so that a chunk of a batch has at most `max_step_size` distinct tokens."""
        is_new = token_ids != self.pool.system.pad_id
        is_new[1:] &= np.logical_or.accumulate(token_ids[1:] != token_ids[:-1], axis=1)
        start = size = 0
        for row, count in enumerate(is_new.sum(1).clip(1, MAX_CHUNK_LENGTH).tolist()):
            if row > start and size + count > self.max_step_size:
                yield slice(start, row)
                start, size = row, 0
            size += count
        yield slice(start, len(token_ids))

    def _score_batch(
        self, token_ids: Tensor, prefix: Prefixes, token_set: Tensor | None
    ) -> dict[str, Tensor]:
        """Return `(batch_size, sequence_length - 1, size)` for each measure and for the two `log_probs`."""
        pad_id, targets = self.pool.system.pad_id, token_ids[:, 1:]
        input_ids = token_ids[:, :-1].where(targets != pad_id, pad_id)
        scores = torch.zeros(*targets.shape, 2, dtype=get_score_dtype(targets.device), device=targets.device)
        tables, lengths = {"log_probs": scores}, (input_ids != pad_id).sum(1)
        prefixes, rows = prefix[torch.zeros_like(lengths)], torch.arange(len(lengths), device=lengths.device)
        for start in range(0, max_length := int(lengths.max()), MAX_CHUNK_LENGTH):
            unfinished = (lengths[rows] > start).nonzero()[:, 0]
            rows = rows[unfinished]
            chunk = input_ids[rows, start : min(start + MAX_CHUNK_LENGTH, max_length)]
            prefixes, prediction, state_rows = self.extend(prefixes[unfinished], chunk, [prefix])
            chunk_rows, chunk_columns = (chunk != pad_id).nonzero(as_tuple=True)
            indices, state_rows = (
                (rows[chunk_rows], start + chunk_columns),
                state_rows[chunk_rows, chunk_columns],
            )
            if token_set is not None:
                scores[..., 1][indices] = prediction.sum_token_set(state_rows, token_set).to(scores)
            scores[..., 0][indices] = prediction.compute_log_probs(state_rows, targets[indices]).to(scores)
            if self.probe:
                groups = torch.arange(len(state_rows), device=state_rows.device)
                for name, values in self.probe.measure_groups(
                    state_rows, groups, torch.ones_like(groups)
                ).items():
                    if name not in tables:
                        tables[name] = values.new_zeros(*targets.shape, values.shape[1])
                    tables[name][indices] = values
        return tables


def get_memory_budget(device: torch.device) -> int:
    """Return the number of bytes for the pool. The activations of one step take at most as many again."""
    if device.type == "cuda":
        return int(_CUDA_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0])
    return _MEMORY_BUDGET_BYTES


def get_score_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype for sums of log-probabilities. Apple's GPUs have no float64."""
    return torch.float32 if device.type == "mps" else torch.float64
