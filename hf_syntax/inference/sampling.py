"""Generate sentences and their trees with a SET or one of its baselines."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import LogitsProcessorList, MaxLengthCriteria, StoppingCriteriaList

from ..corpora.languages import get_model_language
from ..corpora.parser_input import split_words
from ..errors import InputError
from ..models.language_model import SETForCausalLM
from ..models.set.generation import find_inner_padding
from ..tokenization.tree_actions import TreeActionTokenizer
from ..utils.model_modes import check_finite, use_eval_mode
from .tree_scorer import TreeWordScorer

_MAX_BATCH_LOGITS = 2**21
_MIN_BATCH_SIZE = 128
# A frozen backbone runs once this fraction of the active rows has a pending subword.
_MIN_BACKBONE_ROW_FRACTION = 0.75
# An undertrained model occasionally generates these bytes, which a terminal would interpret.
_CONTROL_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in (*range(32), 127)]


class Sample(NamedTuple):
    """A generated sentence.

    Attributes:
        text: Its text, from `TreeActionTokenizer.decode_text`.
        tree: Its tree in bracket notation, or `None` if the model does not generate trees.
    """

    text: str
    tree: str | None


def generate_samples(
    model: SETForCausalLM,
    tokenizer: TreeActionTokenizer,
    count: int,
    prompt: str = "",
    **generate_kwargs: Any,
) -> Iterator[Sample]:
    """Generate sentences in batches, by default by sampling from the untruncated distribution.

    Args:
        model: The language model.
        tokenizer: The model's tokenizer.
        count: The number of sentences.
        prompt: The first words, or a prefix of a bracketed tree. For words, a model that generates trees
            continues the partial trees of a beam search: it samples them, or takes the best.
        **generate_kwargs: Passed to `model.generate`.

    Yields:
        `count` samples.

    Raises:
        InputError: `prompt` or one of `generate_kwargs` is invalid.
    """
    has_trees = model.config.has_trees
    prompts, log_probs = _encode_prompt(model, tokenizer, prompt)
    vocabulary = tokenizer.get_vocab()
    control_ids = [vocabulary[token] for token in _CONTROL_BYTE_TOKENS if token in vocabulary]
    generate_kwargs = {
        "do_sample": True,
        "top_k": None,
        "suppress_tokens": control_ids or None,
    } | generate_kwargs
    if generate_kwargs["do_sample"]:
        generate_kwargs["custom_generate"] = sample_sequences
        batch_size = max(_MAX_BATCH_LOGITS // model.config.vocab_size, _MIN_BATCH_SIZE)
    else:
        batch_size = count  # Search is deterministic, so a second batch would repeat the first.

    for start in range(0, count, batch_size):
        sample_count = min(batch_size, count - start)
        rows, return_count = [0], sample_count
        if generate_kwargs["do_sample"] and len(prompts) > 1:
            rows, return_count = log_probs.softmax(0).multinomial(sample_count, True).tolist(), 1
        input_ids = pad_sequence([prompts[row] for row in rows], True, model.config.pad_token_id, "left")
        try:
            with use_eval_mode(model), torch.inference_mode():
                sequences = model.generate(
                    input_ids.to(model.device), num_return_sequences=return_count, **generate_kwargs
                )
        except ValueError as error:  # `generate` validates its arguments.
            raise InputError(str(error)) from error
        for token_ids in sequences.tolist():
            yield Sample(
                tokenizer.decode_text(token_ids), tokenizer.decode_tree(token_ids) if has_trees else None
            )


def _encode_prompt(
    model: SETForCausalLM, tokenizer: TreeActionTokenizer, prompt: str
) -> tuple[list[Tensor], Tensor]:
    """Return the action sequences that `prompt` stands for, best first, and their log-probabilities."""
    if not model.config.has_trees:
        return [torch.tensor(tokenizer.encode_words(prompt.split())[:-1])], torch.zeros(1)
    if prompt.strip()[:1] in ("", "("):
        return [torch.tensor(tokenizer.encode_prefix(prompt))], torch.zeros(1)
    scorer = TreeWordScorer(model, tokenizer)
    words, _ = split_words(prompt, scorer.conventions, get_model_language(model.config))
    ((_, beams),) = scorer.search([[scorer.get_model_input(words)]])
    actions, log_probs = zip(*beams.get_hypotheses(word_index=-1), strict=True)
    return [torch.tensor([*scorer.start_ids, *ids]) for ids in actions], torch.tensor(log_probs)


def sample_sequences(
    model: SETForCausalLM,
    input_ids: Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    **_: Any,
) -> Tensor:
    """Run a sampling loop, for `custom_generate`, that removes finished sequences from the batch.

    The loop of transformers computes every row until the longest one ends, and tree lengths vary widely.
    With a frozen backbone, a row reads padding until most rows have a subword, so the backbone runs less
    often.

    Args:
        model: The language model.
        input_ids: `(batch_size, prompt_length)`: the prompts.
        logits_processor: As prepared by `generate`.
        stopping_criteria: As prepared by `generate`.

    Returns:
        `(batch_size, sequence_length)`: the prompts with their continuations, padded on the right.
    """
    config, cache, max_length = model.config, None, stopping_criteria.max_length
    # The width of `input_ids` includes the padding of delayed rows.
    end_criteria = StoppingCriteriaList(
        item for item in stopping_criteria if not isinstance(item, MaxLengthCriteria)
    )
    finished_sequences: dict[int, Tensor] = {}
    active_rows = torch.arange(len(input_ids), device=input_ids.device)
    next_ids, pending_ids = input_ids, input_ids[:, -1:].clone()
    sampled_rows: Tensor | slice = slice(None)  # A mask would copy the logits, and synchronize a GPU.
    while len(active_rows):
        output = model(next_ids, cache=cache, use_cache=True, logits_to_keep=1)
        cache, logits = output.cache, output.logits[sampled_rows, -1].float()
        probabilities = logits_processor(input_ids[sampled_rows], logits).softmax(1)
        pending_ids[sampled_rows] = sample_tokens(probabilities)
        input_ids = torch.cat([input_ids, pending_ids], dim=1)
        is_kept = ~find_inner_padding(input_ids, config.pad_token_id)
        if (is_finished := end_criteria(input_ids, None) | (is_kept.sum(1) >= max_length)).any():
            for index in is_finished.nonzero()[:, 0].tolist():
                finished_sequences[int(active_rows[index])] = input_ids[index, is_kept[index]]
            unfinished = (~is_finished).nonzero()[:, 0]
            active_rows, pending_ids, input_ids = (
                tensor[unfinished] for tensor in (active_rows, pending_ids, input_ids)
            )
            cache.reorder_cache(unfinished)
        next_ids = pending_ids.clone()
        if config.frozen_backbone:
            needs_backbone = pending_ids[:, 0] < config.backbone_vocab_size
            is_delayed = needs_backbone & (needs_backbone.float().mean() < _MIN_BACKBONE_ROW_FRACTION)
            input_ids[:, -1:] = next_ids.masked_fill_(is_delayed[:, None], config.pad_token_id)
            sampled_rows = ~is_delayed
    sequences = [finished_sequences[row] for row in sorted(finished_sequences)]
    return pad_sequence(sequences, batch_first=True, padding_value=config.pad_token_id)


def sample_tokens(probabilities: Tensor) -> Tensor:
    """Sample one token for each row.

    On a CPU this uses inverse transform sampling, with one random number for each row: `torch.multinomial`
    draws one for each token, which is slow there. On an accelerator, the parallel float32 `cumsum` is not
    monotonic and could select a token with probability 0, so `torch.multinomial` is used.

    Args:
        probabilities: `(batch_size, vocab_size)`.

    Returns:
        `(batch_size, 1)`: the token ids.
    """
    if not probabilities.is_cpu:
        check_finite(probabilities.sum(1).numpy(force=True))
        return torch.multinomial(probabilities, 1)
    cumulative_probabilities = probabilities.cumsum(1)
    totals = cumulative_probabilities[:, -1:]
    check_finite(totals.numpy(force=True))
    return torch.searchsorted(cumulative_probabilities, torch.rand_like(totals) * totals, right=True)
