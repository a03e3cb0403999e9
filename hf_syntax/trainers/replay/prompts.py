"""The prompts from which self-replay samples."""

from math import log
from typing import Any

import torch

from ...errors import InputError
from ...utils.model_modes import use_eval_mode
from ..collectives import call_on_main_process
from ..lora import get_base_model
from ..sharding import reshard_model
lazy from ..retention_mixin import RetentionMixin

_QUESTION = "What is the capital of France?"
_MIN_TURN_LOG_PROB = log(0.1)  # per token


def build_prompts(trainer: RetentionMixin) -> list[list[int]]:
    """Return the start of a document and, for a chat model, that of a user's first message.

    A chat model continues the latter with a question and its own answer. Every process must call this.
    """
    processor = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
    tokenizer: Any = getattr(processor, "tokenizer", processor)
    owners = (tokenizer, get_base_model(trainer.model).config.get_text_config())
    token_ids = (getattr(owner, name, None) for name in ("bos_token_id", "eos_token_id") for owner in owners)
    if (start_id := next((item for item in token_ids if isinstance(item, int)), None)) is None:
        raise InputError(
            "replay_dataset='self' requires a `bos_token_id` or an `eos_token_id` to sample from"
        )
    if not getattr(tokenizer, "chat_template", None):
        return [[start_id]]
    messages = [{"role": "user", "content": _QUESTION}]
    chat = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    prefix = chat.partition(_QUESTION)[0]
    # A space belongs to the next token.
    prompt, question, turn = (
        tokenizer.encode(text, add_special_tokens=False)
        for text in (prefix.rstrip(" "), prefix + _QUESTION, chat)
    )
    # A base model may have a template that it has yet to learn. Its own continuations would conflict with
    # that.
    is_chat_model = prompt and compute_mean_log_prob(trainer, turn, len(question)) > _MIN_TURN_LOG_PROB
    return [[start_id], prompt] if is_chat_model else [[start_id]]


def compute_mean_log_prob(trainer: RetentionMixin, token_ids: list[int], start: int) -> float:
    """Compute the mean log-probability of `token_ids[start:]`, or 0 if there are none."""
    input_ids = torch.tensor([token_ids], device=trainer.args.device)
    with use_eval_mode(trainer.model):
        logits = trainer.model(input_ids=input_ids).logits[0, start - 1 : -1].float()
    reshard_model(trainer.model)
    log_probs = logits.log_softmax(-1).gather(1, input_ids[0, start:, None].to(logits.device))
    return call_on_main_process(lambda: log_probs.sum().item() / max(len(log_probs), 1))
