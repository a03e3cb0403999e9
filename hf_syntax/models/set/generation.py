"""Constrain `generate` to complete trees of complete words."""

import re
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, LogitsProcessor, LogitsProcessorList

from .configuration_set import SETConfig
from .transitions import TransitionSystem

DEFAULT_NEW_TOKENS = 512
_SPECIAL_TOKEN_COUNT = 4  # `<pad>`, `<s>`, `</s>` and `<unk>` have the lowest ids.
_MIN_TREE_LENGTH = 3
_WORD_TOKEN_PATTERN = re.compile(r" ?[^\x00-\x20\x7f]+")


class TokenType(IntEnum):
    """The role of a token. Checkpoints with a backbone store these values."""

    OTHER = 0
    OPENING = 1
    CLOSING = 2
    WORD_START = 3
    WORD_MARKER = 4  # Starts a word, and has no characters.
    CONTINUATION = 5
    END = 6


def classify_tokens(texts: Sequence[str]) -> Tensor:
    """Return the `TokenType` of each token of a backbone. One with a control character is `OTHER`."""

    def classify_token(text: str) -> TokenType:
        if text == " ":
            return TokenType.WORD_MARKER
        if not _WORD_TOKEN_PATTERN.fullmatch(text):
            return TokenType.OTHER
        return TokenType.WORD_START if text[0] == " " else TokenType.CONTINUATION

    return torch.tensor(list(map(classify_token, texts)), dtype=torch.int8)


def find_inner_padding(input_ids: Tensor, pad_id: int) -> Tensor:
    """Return a mask of the padding that follows the first token of its row."""
    is_padding = input_ids == pad_id
    return is_padding & ((~is_padding).cumsum(1) > 0)


class TreeConstraintLogitsProcessor(LogitsProcessor):
    """Allows only the tokens that lead to one complete tree within the length limit, and then `</s>`.

    For a model without trees, it allows only complete words. It has no state, so beams may be reordered.

    Args:
        config: The model's config.
        max_length: The maximum length of a sequence, including its prompt and any padding before that.
        min_length: The length before which the root stays open, if possible.
        subword_types: For a model with a backbone, the result of `classify_tokens`.
    """

    def __init__(
        self, config: SETConfig, max_length: int, min_length: int = 0, subword_types: Tensor | None = None
    ) -> None:
        self.config, self.max_length, self.min_length = config, max_length, min_length
        self.system = TransitionSystem.from_config(config)
        types = torch.full((config.vocab_size,), TokenType.OTHER)
        if subword_types is None:
            types[_SPECIAL_TOKEN_COUNT:] = TokenType.CONTINUATION
            types[config.first_word_id :] = TokenType.WORD_START
        else:
            types[: len(subword_types)] = subword_types.cpu()
        types[config.opening_ids] = TokenType.OPENING
        types[config.closing_ids] = TokenType.CLOSING
        types[config.eos_token_id] = TokenType.END
        if config.word_marker_id is not None:
            types[config.word_marker_id] = TokenType.WORD_MARKER
        self.token_types = types

    def check_prompt(self, input_ids: Tensor) -> None:
        """Raise `ValueError` unless each row of `input_ids` can be completed within `max_length`."""
        config, input_ids = self.config, input_ids.cpu()
        is_token, types = input_ids != config.pad_token_id, self.token_types.cpu()[input_ids]
        if (input_ids.gather(1, is_token.int().argmax(1, keepdim=True)) != config.bos_token_id).any():
            raise ValueError(f"a prompt must start with `bos_token_id` ({config.bos_token_id})")
        if not is_token[:, -1].all():
            raise ValueError("prompts must be left-padded; use `padding_side='left'`")
        required_lengths = (types[:, -1] == TokenType.WORD_MARKER).long()
        if config.has_trees:
            self.system.check_brackets(input_ids)
            is_outside = _is_subword(types) & (self.system.compute_levels(input_ids) == 0)
            if is_outside.any() and not config.is_left_corner:
                raise ValueError(
                    "the prompt has a word outside any constituent; start it with a nonterminal, as in"
                    ' `tokenizer.encode_prefix("(S (NP The")`'
                )
            legal = self.system.get_legal_actions(self.system.apply_actions(input_ids))
            required_lengths += legal.min_remaining_lengths.where(is_token.sum(1) > 1, _MIN_TREE_LENGTH)
        if (required := int(required_lengths.max())) > (allowed := self.max_length - input_ids.shape[1]):
            raise ValueError(
                f"completing the prompt's tree requires at least {required} new tokens, but the length limit"
                f" allows {allowed}"
            )

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """Mask the `(batch_size, vocab_size)` scores of the tokens that must not follow `input_ids`."""
        self.token_types = self.token_types.to(scores.device)
        is_allowed_type, closing_ids = self._get_allowed_types(input_ids)
        is_allowed = is_allowed_type.index_select(1, self.token_types)
        if closing_ids is not None:
            start, stop = self.config.closing_ids.start, self.config.closing_ids.stop
            is_allowed[:, start:stop] &= closing_ids[:, None] == torch.arange(
                start, stop, device=scores.device
            )

        scores = scores.masked_fill(~is_allowed, -torch.inf)
        # A top-down model never learns `</s>`, and other processors may have masked every legal token.
        is_forced = scores.amax(dim=1, keepdim=True).isneginf()
        if closing_ids is not None and not self.system.has_end_token:
            is_forced |= is_allowed_type[:, TokenType.END, None]
        return scores.masked_fill_(is_forced & is_allowed, 0.0)

    def _get_allowed_types(self, input_ids: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return a `(batch_size, len(TokenType))` mask, and the matching closing nonterminals."""
        last_types = self.token_types[input_ids[:, -1]]
        lengths = (~find_inner_padding(input_ids, self.config.pad_token_id)).sum(1)
        is_in_word, is_word_complete = _is_subword(last_types), last_types != TokenType.WORD_MARKER
        never = torch.zeros_like(is_in_word)
        spare_lengths = self.max_length - lengths
        can_open, can_close, can_shift, can_end = never, never, ~never, is_in_word & is_word_complete
        closing_ids = None
        if self.config.has_trees:
            system, state = self.system, self.system.apply_actions(input_ids)
            legal = system.get_legal_actions(state)
            spare_lengths -= state.levels  # Each open constituent needs a closing nonterminal.
            is_outside, is_short = state.levels == 0, lengths + 1 < self.min_length
            can_open = legal.can_open & is_word_complete & (spare_lengths >= system.min_opening_length)
            is_early = (state.levels == 1) & (spare_lengths >= 1) & is_short
            can_close = legal.can_close & is_word_complete & ~is_early
            can_shift, closing_ids = legal.can_shift, legal.closing_ids
            if system.has_end_token:
                can_end = legal.can_end | (state.last_ids == system.end_id)
                spare_lengths -= is_outside * system.min_opening_length  # The first word needs a parent.
            else:
                can_open &= ~is_outside | (last_types == TokenType.OTHER)
                can_end = is_outside & ~can_open
        can_start_word = can_shift & is_word_complete & (spare_lengths >= 1)
        # In natural text, a word such as a full stop begins without a space.
        can_continue = (is_in_word | can_shift & bool(self.config.frozen_backbone)) & (spare_lengths >= 1)
        by_type = {
            TokenType.OPENING: can_open,
            TokenType.CLOSING: can_close,
            TokenType.WORD_START: can_start_word,
            TokenType.WORD_MARKER: can_start_word & (spare_lengths >= 2),
            TokenType.CONTINUATION: can_continue,
            TokenType.END: can_end,
        }
        return torch.stack([by_type.get(token_type, never) for token_type in TokenType], dim=1), closing_ids


class TreeGenerationMixin(GenerationMixin):
    """Adds `TreeConstraintLogitsProcessor` and a default length limit to `generate`."""

    config: SETConfig
    generation_config: GenerationConfig
    model: Any

    def generate(
        self,
        inputs: Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        logits_processor: LogitsProcessorList | None = None,
        *args: Any,
        well_formed: bool = True,
        **kwargs: Any,
    ) -> Any:
        """Generate trees, or complete the prefixes of trees.

        Args:
            inputs: `(batch_size, prompt_length)`: left-padded prompts from `tokenizer.encode_prefix`.
                Defaults to `<s>`.
            generation_config: As in `GenerationMixin.generate`.
            logits_processor: As in `GenerationMixin.generate`. The tree constraints are applied after these.
            *args: Passed to `GenerationMixin.generate`.
            well_formed: Whether to constrain each sequence to be one complete tree within the length limit.
            **kwargs: Passed to `GenerationMixin.generate`. Without a length limit, `max_new_tokens` is 512,
                or the number of positions that a backbone has left if that is less.

        Returns:
            The output of `GenerationMixin.generate`: by default, the prompts followed by the generated ids.

        Raises:
            ValueError: With `well_formed`, a prompt cannot be completed to a tree within the length limit.

        Examples:
            >>> import torch
            >>> from hf_syntax import SETForCausalLM, TreeActionTokenizer
            >>> tokenizer = TreeActionTokenizer.from_pretrained("runs/set")
            >>> model = SETForCausalLM.from_pretrained("runs/set")
            >>> prompt = torch.tensor([tokenizer.encode_prefix("(S (NP The market) (VP")])
            >>> output_ids = model.generate(prompt, do_sample=True, max_new_tokens=20)
            >>> tokenizer.decode_tree(output_ids[0]).startswith("(S (NP The market) (VP")
            True
        """
        prompt = inputs if inputs is not None else kwargs.get("input_ids")
        prompt = torch.tensor([[self.config.bos_token_id]]) if prompt is None else prompt

        def get_length_limit(bound: str) -> int | None:
            """Return the limit including the prompt, with the same precedence as in `GenerationMixin`."""
            for name, offset in ((f"{bound}_new_tokens", prompt.shape[1]), (f"{bound}_length", 0)):
                defaults = (
                    getattr(config, name, None) for config in (generation_config, self.generation_config)
                )
                value = kwargs.get(name, next((default for default in defaults if default is not None), None))
                if value is not None:
                    return value + offset
            return None

        if (max_length := get_length_limit("max")) is None:
            kwargs["max_new_tokens"] = self._get_default_new_tokens(prompt)
            max_length = prompt.shape[1] + kwargs["max_new_tokens"]
        if well_formed:
            subword_types = getattr(self.model.backbone or self.model.conditioner, "piece_kinds", None)
            constraint = TreeConstraintLogitsProcessor(
                self.config, max_length, get_length_limit("min") or 0, subword_types
            )
            constraint.check_prompt(prompt)
            logits_processor = LogitsProcessorList([*(logits_processor or ()), constraint])
        return super().generate(inputs, generation_config, logits_processor, *args, **kwargs)

    def _get_default_new_tokens(self, prompt: Tensor) -> int:
        """Return `DEFAULT_NEW_TOKENS`, or fewer if a backbone has fewer positions left."""
        if self.config.max_pieces is None:
            return DEFAULT_NEW_TOKENS
        subword_count = int((prompt < self.config.backbone_vocab_size).sum(1).max())
        return max(min(DEFAULT_NEW_TOKENS, self.config.max_pieces + 1 - subword_count), 1)


def _is_subword(types: Tensor) -> Tensor:
    return (types >= TokenType.WORD_START) & (types <= TokenType.CONTINUATION)
