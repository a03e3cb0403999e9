"""Compute word log-probabilities with any Hugging Face causal language model."""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from functools import cached_property
from itertools import accumulate, batched, pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..models.encoder.packing import get_attention_implementation
from ..models.registry import get_architecture
from ..tokenization.vocabulary import find_prepended_ids, find_start_token_id, find_word_initial_tokens
from ..tokenization.word_offsets import AlignedEncoding, encode_aligned_document
from ..utils.batching import iter_batch_indices
from ..utils.model_modes import check_finite, use_eval_mode
from ..utils.trie import ROOT, Trie
from ..utils.windows import get_window_size, iter_windows
from .measures import MeasureSettings
from .search.probe import compute_entropy
from .word_scorers import DOCUMENT_BATCH_SIZE, WordDocument, WordScores, convert_to_list

_MAX_CPU_TRIE_NODES = 512
_MAX_ACCELERATOR_TRIE_NODES = 2048
_BOUNDARY, _NO_BOUNDARY = 0, 1  # The columns of `CausalLMWordScorer._boundary_token_sets`.


class _TokenScores(NamedTuple):
    """The log-probabilities of one sequence."""

    token_log_probs: np.ndarray  # (sequence_length - 1,): of each token except the first
    # (sequence_length, ...): `entropy`, `hidden_state`, and `set_log_probs` for the sets of next tokens
    position_values: dict[str, np.ndarray]


class _BatchOutput(NamedTuple):
    """The output of one forward pass."""

    output: Any  # A row indexes the flattened batch and sequence dimensions of its tensors.
    sequence_rows: dict[int, list[int]]  # Maps the index of a sequence to the row of each of its tokens.


class CausalLMWordScorer:
    """A `WordScorer` for a model of `AutoModelForCausalLM`.

    Its input words are segments: each includes its preceding space, if the text has one.

    Args:
        model: A causal language model.
        tokenizer: The model's tokenizer, which must return offsets.
        word_boundaries: Whether to apply the word-boundary correction.
        measures: Members of `CAUSAL_MEASURES`. Defaults to surprisal.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        *,
        word_boundaries: bool = True,
        measures: MeasureSettings | None = None,
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.word_boundaries, self.measures = word_boundaries, measures or MeasureSettings()
        self.vocab_size = min(
            len(model.get_input_embeddings().weight), len(model.get_output_embeddings().weight)
        )
        self.start_token_id = find_start_token_id(tokenizer, self.vocab_size)
        self.omits_start_token = False
        self.window_size = get_window_size(model.config, tokenizer.model_max_length)

    def copy_without_start_token(self) -> Self:
        """Return a scorer that prepends a start token only if the tokenizer does.

        Without a start token, the first token of a document is only context, and has a log-probability of 0.
        """
        scorer = copy(self)
        scorer.omits_start_token = not find_prepended_ids(self.tokenizer)
        return scorer

    def score_documents(self, documents: Iterable[WordDocument]) -> Iterator[WordScores]:
        """Yield the scores of each sentence of `documents`. See `WordScorer`."""
        start_ids = [] if self.omits_start_token else [self.start_token_id]
        for batch in batched(documents, DOCUMENT_BATCH_SIZE, strict=False):
            encodings = [
                encode_aligned_document(self.tokenizer, document, self.vocab_size, self.model.name_or_path)
                for document in batch
            ]
            batch_scores = self._score_windows([[*start_ids, *encoding.input_ids] for encoding in encodings])
            for document, encoding, scores in zip(batch, encodings, batch_scores, strict=True):
                token_log_probs = np.concatenate([[0.0] * self.omits_start_token, scores.token_log_probs])
                word_log_probs = raw_log_probs = encoding.sum_by_word(token_log_probs)
                if self.word_boundaries:
                    set_log_probs = scores.position_values.pop("set_log_probs")
                    word_log_probs = raw_log_probs + np.diff(
                        self._get_boundary_log_probs(encoding, set_log_probs)
                    )
                last_positions = np.ceil(encoding.boundary_offsets[1:]).astype(int) - self.omits_start_token
                for start, end in pairwise(accumulate(map(len, document), initial=0)):
                    measures = {
                        name: convert_to_list(values[last_positions[start:end]])
                        for name, values in scores.position_values.items()
                    }
                    yield WordScores(
                        word_log_probs[start:end].tolist(),
                        float(raw_log_probs[start:end].sum()),
                        (),
                        measures,
                    )

    def _score_windows(self, sequences: Sequence[list[int]]) -> Iterator[_TokenScores]:
        """Score sequences of any length in windows."""
        all_windows = [list(iter_windows(ids, self.window_size)) for ids in sequences]
        windows = [window.token_ids for sequence_windows in all_windows for window in sequence_windows]
        token_sets = self._boundary_token_sets if self.word_boundaries else None
        window_scores = iter(_score_tokens(self.model, windows, token_sets, self.measures))
        for sequence_windows in all_windows:
            parts = [
                (window.columns, scores)
                for window, scores in zip(sequence_windows, window_scores, strict=False)
            ]
            position_values = {
                name: np.concatenate([scores.position_values[name][columns] for columns, scores in parts])
                for name in parts[0][1].position_values
            }
            token_log_probs = np.concatenate([scores.token_log_probs[columns] for columns, scores in parts])
            yield _TokenScores(token_log_probs, position_values)

    def _get_boundary_log_probs(self, encoding: AlignedEncoding, set_log_probs: np.ndarray) -> np.ndarray:
        """Return `(word_count + 1,)`: the log-probability of each word boundary, or 0 if it is unmarked."""
        positions = encoding.boundary_offsets.astype(int)
        next_ids = [encoding.input_ids[position] for position in positions[:-1]]
        is_boundary = np.append(self._is_word_initial[next_ids], True)
        log_probs = np.where(is_boundary, set_log_probs[positions, _BOUNDARY], 0.0)
        if not is_boundary[0]:  # Tokenizers such as GPT-2's put no space before the first word.
            log_probs[0] = set_log_probs[0, _NO_BOUNDARY]
        return np.where(encoding.is_boundary_marked, log_probs, 0.0)

    @cached_property
    def _is_word_initial(self) -> np.ndarray:
        """`(vocab_size,)`: whether each token begins with white space."""
        output_size = len(self.model.get_output_embeddings().weight)
        return np.array(find_word_initial_tokens(self.tokenizer.backend_tokenizer, output_size))

    @cached_property
    def _boundary_token_sets(self) -> Tensor:
        """`(vocab_size, 2)`: indicators of the word-initial tokens and of the others. EOS is in both sets."""
        is_word_initial, tokenizer = self._is_word_initial, self.tokenizer
        token_sets = torch.from_numpy(np.stack([is_word_initial, ~is_word_initial], axis=1)).float()
        end_token_id = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        if end_token_id is not None and end_token_id < len(token_sets):
            token_sets[end_token_id] = 1.0
        return token_sets.to(self.model.device)


def _score_tokens(
    model: PreTrainedModel,
    sequences: Sequence[Sequence[int]],
    token_sets: Tensor | None,
    measures: MeasureSettings,
) -> list[_TokenScores]:
    """Score each sequence. `token_sets`, `(vocab_size, set_count)`, is 1 for a member and 0 otherwise."""
    config = model.config
    supports_trie = (
        get_architecture(config).accepts_tree_mask
        and get_attention_implementation(model) in ("sdpa", "eager")
        and not getattr(config, "sliding_window", None)
    )
    iter_outputs = _iter_trie_outputs if supports_trie else _iter_padded_outputs
    scores = {}
    options = {"use_cache": False, "output_hidden_states": "hidden_state" in measures.names}
    with use_eval_mode(model):
        for output, sequence_rows in iter_outputs(model, sequences, options):
            log_probs = output.logits.flatten(0, 1).log_softmax(1, dtype=torch.float32)
            context_rows = [row for rows in sequence_rows.values() for row in rows[:-1]]
            target_ids = [token_id for index in sequence_rows for token_id in sequences[index][1:]]
            target_log_probs = log_probs[context_rows, target_ids].cpu().double()
            values = {}
            if "entropy" in measures.names:
                values["entropy"] = compute_entropy(log_probs.exp())
            if "hidden_state" in measures.names:
                values["hidden_state"] = measures.select_layer(output.hidden_states).flatten(0, 1).float()
            if token_sets is not None:
                values["set_log_probs"] = (log_probs.exp_() @ token_sets).log()
            arrays = {name: tensor.numpy(force=True) for name, tensor in values.items()}
            splits = target_log_probs.split([len(rows) - 1 for rows in sequence_rows.values()])
            for (index, rows), token_log_probs in zip(sequence_rows.items(), splits, strict=True):
                scores[index] = _TokenScores(
                    check_finite(token_log_probs.numpy()),
                    {name: array[rows] for name, array in arrays.items()},
                )
    return [scores[index] for index in range(len(sequences))]


def _iter_trie_outputs(
    model: PreTrainedModel, sequences: Sequence[Sequence[int]], options: dict[str, bool]
) -> Iterator[_BatchOutput]:
    """Run the model on tries, in which a token attends to its ancestors, to compute common prefixes once."""
    max_nodes = _MAX_CPU_TRIE_NODES if model.device.type == "cpu" else _MAX_ACCELERATOR_TRIE_NODES
    pending = sorted(range(len(sequences)), key=lambda index: list(sequences[index]), reverse=True)
    while pending:
        trie, indices = Trie[int](), list[int]()
        while pending and (not indices or len(trie) + len(sequences[pending[-1]]) <= max_nodes):
            indices.append(pending.pop())
            trie.add_sequence(sequences[indices[-1]])
        is_ancestor = np.eye(len(trie), dtype=bool)
        for node, parent in enumerate(trie.parents):
            if parent != ROOT:
                is_ancestor[node] |= is_ancestor[parent]
        attention_mask = torch.as_tensor(is_ancestor, device=model.device)
        output = model(
            input_ids=torch.tensor([trie.items], device=model.device),
            position_ids=attention_mask.sum(1)[None] - 1,
            attention_mask=torch.where(attention_mask, 0.0, -torch.inf).to(model.dtype)[None, None],
            **options,
        )
        yield _BatchOutput(output, dict(zip(indices, trie.paths, strict=True)))


def _iter_padded_outputs(
    model: PreTrainedModel, sequences: Sequence[Sequence[int]], options: dict[str, bool]
) -> Iterator[_BatchOutput]:
    """Run the model on right-padded batches, which a causal model reads without an attention mask."""
    # The small batches of a CPU are used on every device, to bound the memory of the logits.
    for indices in iter_batch_indices([{"input_ids": ids} for ids in sequences], "cpu"):
        input_ids = pad_sequence([torch.tensor(sequences[index]) for index in indices], batch_first=True)
        output = model(input_ids=input_ids.to(model.device), **options)
        padded_rows = np.arange(input_ids.numel()).reshape(input_ids.shape).tolist()
        sequence_rows = {
            index: rows[: len(sequences[index])] for index, rows in zip(indices, padded_rows, strict=True)
        }
        yield _BatchOutput(output, sequence_rows)
