"""The tokenizer of SET, which converts between bracketed trees and sequences of action ids."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from itertools import chain, groupby, repeat
from typing import Any, Self

from huggingface_hub import HfApi
from tokenizers import models
from transformers import TokenizersBackend
from transformers.utils import logging

from ..corpora.constituency.brackets import (
    Action,
    ActionType,
    format_tree,
    get_words,
    parse_tree,
    remove_words,
)
from ..corpora.constituency.orders import convert_to_left_corner, convert_to_top_down
from ..corpora.conventions import WordConventions
from ..corpora.languages import DEFAULT_LANGUAGE
from ..corpora.spacing import align_words
from ..errors import InputError
from ..models.hub import create_repository
from ..models.set.configuration_set import ACTION_ORDERS
from ..models.set.transitions import encode_mask
from .alignment import decode_natural_actions, group_tokens
from .vocabulary import (
    BOS_TOKEN,
    EOS_TOKEN,
    PAD_TOKEN,
    UNK_TOKEN,
    WORD_MARKER,
    build_subword_backend,
    build_word_backend,
    decode_token_texts,
    extend_backend,
    find_start_token_id,
    find_word_initial_tokens,
    get_unknown_word_class,
)

DOCUMENT_LABEL = "DOC"
_MAX_CACHED_WORDS = 1_000_000


class TreeActionTokenizer(TokenizersBackend):
    """Encodes a constituency tree as actions: opening nonterminals, subword tokens and closing nonterminals.

    Only `encode_tree` and `encode_prefix` produce nonterminals. Calling the tokenizer encodes plain text, in
    which `(S` and `<s>` are ordinary words.

    Examples:
        >>> from hf_syntax import TreeActionTokenizer
        >>> tokenizer = TreeActionTokenizer.from_pretrained("runs/set")
        >>> tokenizer.decode_tree(tokenizer.encode_tree("(S (NP the market) (VP rose))"))
        '(S (NP the market) (VP rose))'
    """

    model_input_names = ["input_ids", "attention_mask"]  # noqa: RUF012

    @classmethod
    def train(
        cls,
        trees: Iterable[str],
        vocab_size: int = 4096,
        *,
        closed_vocabulary: bool = False,
        action_order: str = "top-down",
    ) -> Self:
        """Learn a vocabulary of subword tokens and nonterminals.

        Args:
            trees: Bracketed trees without part-of-speech tags.
            vocab_size: The maximum number of tokens, including nonterminals and special tokens.
            closed_vocabulary: Whether each word is one token. Rare words are then replaced by a class, such
                as `<unk-word-Title-s>`.
            action_order: "top-down" or "left-corner", as in `SETConfig`.

        Returns:
            The tokenizer.

        Raises:
            InputError: `trees` is empty or has a malformed tree, or `vocab_size` is too small.

        Examples:
            >>> from hf_syntax import TreeActionTokenizer, load_trees
            >>> trees = load_trees("hf_syntax/corpora/sample_trees", split="train")
            >>> len(TreeActionTokenizer.train(trees["tree"], vocab_size=400)) <= 400
            True
        """
        word_counts, labels, conventions = _collect_statistics(trees)
        build_backend = build_word_backend if closed_vocabulary else build_subword_backend
        return cls(
            tokenizer_object=build_backend(word_counts, labels, vocab_size),
            pad_token=PAD_TOKEN,
            bos_token=BOS_TOKEN,
            eos_token=EOS_TOKEN,
            unk_token=UNK_TOKEN,
            action_order=_check_action_order(action_order),
            split_special_tokens=True,
            word_conventions=asdict(conventions),
        )

    @classmethod
    def from_backbone(
        cls,
        backbone_tokenizer: TokenizersBackend,
        trees: Iterable[str],
        *,
        action_order: str = "top-down",
        natural_spacing: bool = False,
        language: str = DEFAULT_LANGUAGE,
    ) -> Self:
        """Extend a pretrained tokenizer with nonterminals. The existing ids do not change.

        Args:
            backbone_tokenizer: The fast tokenizer of a causal language model. It is not modified.
            trees: Bracketed trees, whose labels become the nonterminals.
            action_order: "top-down" or "left-corner", as in `SETConfig`.
            natural_spacing: Whether to tokenize a sentence as it is written, as in `don't go.`, instead of
                one word at a time. A frozen backbone requires it.
            language: With `natural_spacing`, the code whose rules split decoded text into words.

        Returns:
            The tokenizer for `SETForCausalLM.from_backbone` or `SETForCausalLM.from_frozen_backbone`.

        Raises:
            InputError: `backbone_tokenizer` is not supported, or `trees` is empty or has a malformed tree.

        Examples:
            >>> from transformers import AutoTokenizer
            >>> from hf_syntax import TreeActionTokenizer
            >>> backbone_tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
            >>> tokenizer = TreeActionTokenizer.from_backbone(backbone_tokenizer, ["(S (NP it) (VP rose))"])
            >>> tokenizer.pieces("market") == backbone_tokenizer(" market").input_ids
            True
        """
        start_token_id = find_start_token_id(backbone_tokenizer)
        _, labels, conventions = _collect_statistics(trees)
        settings: dict[str, Any] = {"action_order": _check_action_order(action_order)}
        if natural_spacing:
            conventions = replace(conventions, quotes="as written")
            settings |= {
                "natural_spacing": True,
                "language": language,
                "unk_token": backbone_tokenizer.unk_token,
            }
        return cls(
            tokenizer_object=extend_backend(backbone_tokenizer.backend_tokenizer, start_token_id, labels),
            pad_token=WORD_MARKER + PAD_TOKEN,
            bos_token=backbone_tokenizer.convert_ids_to_tokens(start_token_id),
            eos_token=WORD_MARKER + EOS_TOKEN,
            split_special_tokens=True,
            word_conventions=asdict(conventions),
            **settings,
        )

    def push_to_hub(self, repo_id: str, **kwargs: Any) -> Any:
        """Upload the tokenizer.

        Args:
            repo_id: The repository, which is created if it does not exist.
            **kwargs: Passed to `PreTrainedTokenizerBase.push_to_hub`.

        Returns:
            The commit.

        Raises:
            ValueError: `private=True` is passed and the repository is public. The vocabulary contains parts
                of the training text.
        """
        create_repository(HfApi(token=kwargs.get("token")), repo_id, kwargs.get("private"))
        return super().push_to_hub(repo_id, **kwargs)

    def encode_tree(self, tree: str, text: str | None = None) -> list[int]:
        """Encode a complete tree.

        Args:
            tree: A bracketed tree. Every bracket is a constituent, so it must have no part-of-speech tags.
            text: With natural spacing, the sentence as it is written. Defaults to the detokenized words.

        Returns:
            The ids of `<s>` and of the tree's actions, with each closing nonterminal once. In left-corner
            order, `</s>` follows. A label that is not in the vocabulary becomes `<unk>`, with a warning.

        Raises:
            InputError: `tree` is malformed.

        Examples:
            >>> from hf_syntax import TreeActionTokenizer
            >>> tokenizer = TreeActionTokenizer.from_pretrained("runs/set")
            >>> tokenizer.decode(tokenizer.encode_tree("(S (NP the market) (VP rose))"))
            '<s> (S (NP the market NP) (VP rose VP) S)'
        """
        actions = parse_tree(tree)
        return self.encode_actions(actions, self._encode_leaves(get_words(actions), text), is_complete=True)

    def encode_prefix(self, prefix: str) -> list[int]:
        """Encode the start of a tree, as a prompt for `generate`.

        Args:
            prefix: A bracketed tree whose constituents may be unclosed. It may be empty.

        Returns:
            The ids, as in `encode_tree`, without `</s>`.

        Raises:
            InputError: `prefix` is malformed or, in left-corner order, has an unclosed constituent whose
                first child is incomplete.

        Examples:
            >>> from hf_syntax import TreeActionTokenizer
            >>> tokenizer = TreeActionTokenizer.from_pretrained("runs/set")
            >>> tokenizer.decode(tokenizer.encode_prefix("(S (NP The market) (VP"))
            '<s> (S (NP The market NP) (VP'
        """
        actions = parse_tree(prefix, allow_incomplete=True)
        return self.encode_actions(actions, self._encode_leaves(get_words(actions)), is_complete=False)

    def encode_actions(
        self, actions: Sequence[Action], word_ids: Sequence[Sequence[int]], *, is_complete: bool
    ) -> list[int]:
        """Encode top-down `actions`, given the token ids of each word. A word without tokens is omitted."""
        if not all(word_ids):
            actions = remove_words(actions, map(bool, word_ids))
        ids, remaining_words = [self.bos_token_id], filter(None, word_ids)
        for action in convert_to_left_corner(actions) if self.is_left_corner else actions:
            if action.type is ActionType.WORD:
                ids += next(remaining_words)
            elif action in self._nonterminal_ids:
                ids.append(self._nonterminal_ids[action])
            else:
                logging.get_logger("transformers").warning_once(
                    f"The label {action.text!r} is not in the vocabulary, and is encoded as {UNK_TOKEN}."
                )
                ids.append(self._nonterminal_ids[Action(action.type, UNK_TOKEN)])
        return [*ids, self.eos_token_id] if is_complete and self.is_left_corner else ids

    def encode_segments(self, segments: Sequence[str]) -> list[list[int]]:
        """Return the token ids of each word. With natural spacing, a word includes the space before it.

        Raises:
            InputError: A pretrained vocabulary cannot represent the text.
        """
        if not self.has_natural_spacing:
            return list(map(self.pieces, segments))
        text = "".join(segments)
        encoding = self(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        token_ids, spans = encoding["input_ids"], encoding["offset_mapping"]
        # The probability of an unknown token is not that of the text that it replaces.
        if text and (not token_ids or self.unk_token_id in token_ids):
            start, end = spans[token_ids.index(self.unk_token_id)] if token_ids else (0, len(text))
            raise InputError(
                f"the backbone's vocabulary cannot represent {text[start:end]!r} in {text[:60]!r}"
            )
        return group_tokens(segments, token_ids, (start for start, _ in spans))

    def encode_words(self, words: Sequence[str]) -> list[int]:
        """Encode a sentence without a tree, for the "txl-words" architecture.

        Args:
            words: The words of the sentence.

        Returns:
            The ids of `<s>`, of the words' subword tokens, and of `</s>`.

        Examples:
            >>> from hf_syntax import TreeActionTokenizer
            >>> tokenizer = TreeActionTokenizer.from_pretrained("runs/set")
            >>> tokenizer.decode(tokenizer.encode_words(["the", "market", "rose"]))
            '<s> the market rose </s>'
        """
        return [self.bos_token_id, *chain.from_iterable(self._encode_leaves(words)), self.eos_token_id]

    def pieces(self, word: str) -> list[int]:
        """Encode one word.

        Args:
            word: A word without whitespace.

        Returns:
            The ids of its subword tokens. The list is cached, and must not be modified.

        Examples:
            >>> from hf_syntax import TreeActionTokenizer
            >>> tokenizer = TreeActionTokenizer.from_pretrained("runs/set")
            >>> tokenizer.decode(tokenizer.pieces("market"))
            'market'
        """
        if word not in self._word_cache:
            if len(self._word_cache) == _MAX_CACHED_WORDS:
                self._word_cache.clear()
            self._word_cache[word] = self._encode_word(word)
        return self._word_cache[word]

    def decode_tree(self, ids: Any) -> str:
        """Decode ids to a bracketed tree.

        Args:
            ids: A sequence or a 1D tensor of ids. `<s>`, `</s>` and padding are skipped.

        Returns:
            The tree on one line. Constituents without a closing nonterminal remain unclosed.

        Examples:
            >>> from hf_syntax import TreeActionTokenizer
            >>> tokenizer = TreeActionTokenizer.from_pretrained("runs/set")
            >>> tokenizer.decode_tree(tokenizer.encode_prefix("(S (NP the market) (VP"))
            '(S (NP the market) (VP'
        """
        actions = self._decode_actions(ids)
        actions = convert_to_top_down(actions) if self.is_left_corner else actions
        # A constituent is empty if its tokens are only a part of a character.
        return format_tree(remove_words(actions, repeat(True)) if self.has_natural_spacing else actions)

    def decode_words(self, ids: Any) -> list[str]:
        """Decode ids to words.

        Args:
            ids: A sequence or a 1D tensor of ids. Nonterminals, `<s>`, `</s>` and padding are skipped.

        Returns:
            The words.

        Examples:
            >>> from hf_syntax import TreeActionTokenizer
            >>> tokenizer = TreeActionTokenizer.from_pretrained("runs/set")
            >>> tokenizer.decode_words(tokenizer.encode_tree("(S (NP the market) (VP rose))"))
            ['the', 'market', 'rose']
        """
        return [text for action_type, text in self._decode_actions(ids) if action_type is ActionType.WORD]

    def decode_text(self, ids: Any) -> str:
        """Decode ids to a sentence.

        Args:
            ids: A sequence or a 1D tensor of ids. Nonterminals, `<s>`, `</s>` and padding are skipped.

        Returns:
            The text with natural spacing if the tokenizer has it, and otherwise the words joined by spaces.

        Examples:
            >>> from hf_syntax import TreeActionTokenizer
            >>> tokenizer = TreeActionTokenizer.from_pretrained("runs/set")
            >>> tokenizer.decode_text(tokenizer.encode_tree("(S (NP the market) (VP rose))"))
            'the market rose'
        """
        if not self.has_natural_spacing:
            return " ".join(self.decode_words(ids))
        subword_ids = [
            token_id for token_id in self._remove_special_ids(ids) if token_id not in self.brackets
        ]
        return self._decode_subwords(subword_ids).strip()

    def count_unseen_labels(self, ids: Iterable[int]) -> int:
        """Count the constituents whose label is not in the vocabulary.

        Args:
            ids: The result of `encode_tree`.

        Returns:
            The number of `(<unk>` actions.

        Examples:
            >>> from hf_syntax import TreeActionTokenizer
            >>> tokenizer = TreeActionTokenizer.from_pretrained("runs/set")
            >>> tokenizer.count_unseen_labels(tokenizer.encode_tree("(HEADLINE (NP the market))"))
            1
        """
        return list(ids).count(self._nonterminal_ids[Action(ActionType.OPEN, UNK_TOKEN)])

    @property
    def id_ranges(self) -> dict[str, Any]:
        """The arguments of `SETConfig` that describe the vocabulary."""
        config_kwargs = {
            "vocab_size": len(self),
            "first_opening_id": min(self.brackets),
            "num_phrase_labels": len(self.brackets) // 2,
            "action_order": self.init_kwargs.get("action_order", "top-down"),
        } | {name: getattr(self, name) for name in ("pad_token_id", "bos_token_id", "eos_token_id")}
        if self.has_backbone_vocabulary:
            if self.is_left_corner:
                is_continuation = [not is_initial for is_initial in self._is_word_initial]
                config_kwargs["continuation_mask"] = encode_mask(is_continuation)
            return config_kwargs
        vocabulary = self.get_vocab()
        first_word_id = min(index for token, index in vocabulary.items() if token.startswith(WORD_MARKER))
        return config_kwargs | {"first_word_id": first_word_id, "word_marker_id": vocabulary.get(WORD_MARKER)}

    @property
    def token_texts(self) -> list[str]:
        """The text that each id decodes to, including a leading space."""
        return decode_token_texts(self.backend_tokenizer, len(self))

    @cached_property
    def brackets(self) -> dict[int, Action]:
        """The action of each opening and closing nonterminal, by id."""
        prefix, get_id = WORD_MARKER * self.has_backbone_vocabulary, self.backend_tokenizer.token_to_id
        # `<unk>` is the first label among both the opening and the closing nonterminals.
        opening_ids = range(get_id(f"{prefix}({UNK_TOKEN}"), get_id(f"{prefix}{UNK_TOKEN})"))
        labels = [token.removeprefix(f"{prefix}(") for token in self.convert_ids_to_tokens(list(opening_ids))]
        action_types = (ActionType.OPEN, ActionType.CLOSE)
        actions = (Action(action_type, label) for action_type in action_types for label in labels)
        return dict(enumerate(actions, opening_ids.start))

    @cached_property
    def word_end_ids(self) -> list[int]:
        """The ids that end the preceding word: word-initial tokens, nonterminals and `</s>`.

        With natural spacing, a comma may follow a nonterminal, so they are the backbone's word-initial tokens
        and its `<s>`, which usually also ends a text.
        """
        initial_ids = {index for index in range(min(self.brackets)) if self._is_word_initial[index]}
        other_ids = [self.bos_token_id] if self.has_natural_spacing else [*self.brackets, self.eos_token_id]
        return sorted({*(initial_ids - set(self.all_special_ids)), *other_ids})

    @cached_property
    def has_closed_vocabulary(self) -> bool:
        """Whether each word is one token."""
        return isinstance(self.backend_tokenizer.model, models.WordLevel) and not self.has_backbone_vocabulary

    @cached_property
    def has_backbone_vocabulary(self) -> bool:
        """Whether the tokenizer is a result of `from_backbone`."""
        return self.backend_tokenizer.token_to_id(f"{WORD_MARKER}({UNK_TOKEN}") is not None

    @cached_property
    def has_natural_spacing(self) -> bool:
        """Whether a sentence is tokenized as it is written, instead of one word at a time."""
        return self.init_kwargs.get("natural_spacing", False)

    @cached_property
    def is_left_corner(self) -> bool:
        """Whether a nonterminal opens after its first child."""
        return self.init_kwargs.get("action_order") == "left-corner"

    @cached_property
    def _is_word_initial(self) -> list[bool]:
        return find_word_initial_tokens(self.backend_tokenizer, len(self))

    @cached_property
    def _nonterminal_ids(self) -> dict[Action, int]:
        return {action: token_id for token_id, action in self.brackets.items()}

    @cached_property
    def _word_cache(self) -> dict[str, list[int]]:
        return {}

    def _encode_leaves(self, words: Sequence[str], text: str | None = None) -> list[list[int]]:
        return self.encode_segments(align_words(words, text) if self.has_natural_spacing else words)

    def _encode_word(self, word: str) -> list[int]:
        if self.has_backbone_vocabulary:
            # Tokenize after another word, because pretrained tokenizers treat the start of a text specially.
            return self._run_backend(f"a {word}")[len(self._run_backend("a")) :]
        if self.has_closed_vocabulary and self.backend_tokenizer.token_to_id(WORD_MARKER + word) is None:
            return self._run_backend(get_unknown_word_class(word))
        return self._run_backend(word)

    def _run_backend(self, text: str) -> list[int]:
        """Tokenize without `Tokenizer.encode`, which applies the padding and truncation of the last call."""
        backend = self.backend_tokenizer
        if backend.normalizer:
            text = backend.normalizer.normalize_str(text)
        splits = backend.pre_tokenizer.pre_tokenize_str(text) if backend.pre_tokenizer else [(text, None)]
        return [token.id for split, _ in splits for token in backend.model.tokenize(split)]

    def _remove_special_ids(self, ids: Any) -> Iterator[int]:
        special_ids = {self.pad_token_id, self.bos_token_id, self.eos_token_id}
        return (token_id for token_id in map(int, ids) if token_id not in special_ids)

    def _decode_subwords(self, token_ids: list[int]) -> str:
        return self.backend_tokenizer.decode(token_ids, skip_special_tokens=False)

    def _decode_actions(self, ids: Any) -> list[Action]:
        token_ids = self._remove_special_ids(ids)
        if self.has_natural_spacing:
            conventions = WordConventions.from_config_or_tokenizer(self)
            split_chunk = partial(conventions.split_chunk, language=self.init_kwargs["language"])
            return decode_natural_actions(token_ids, self.brackets, self._decode_subwords, split_chunk)
        actions = []
        for is_nonterminal, group in groupby(token_ids, self.brackets.__contains__):
            if is_nonterminal:
                actions += [self.brackets[token_id] for token_id in group]
            else:
                text = self._decode_subwords(list(group))
                actions += [Action(ActionType.WORD, word) for word in text.split(WORD_MARKER) if word]
        return actions


def _check_action_order(action_order: str) -> str:
    if action_order not in ACTION_ORDERS:
        raise InputError(f"`action_order` ({action_order!r}) must be one of {ACTION_ORDERS}")
    return action_order


def _collect_statistics(trees: Iterable[str]) -> tuple[dict[str, int], set[str], WordConventions]:
    """Return the word counts, the nonterminal labels and the word conventions of `trees`, in one pass."""
    action_counts: Counter[Action] = Counter()

    def iter_sentences() -> Iterator[list[str]]:
        for actions in map(parse_tree, trees):
            action_counts.update(actions)
            yield get_words(actions)

    conventions = WordConventions.from_sentences(iter_sentences())
    if not action_counts:
        raise InputError("`trees` is empty; a tokenizer requires at least one tree")
    word_counts = {
        action.text: count for action, count in action_counts.items() if action.type is ActionType.WORD
    }
    labels = {action.text for action in action_counts if action.type is ActionType.OPEN}
    return word_counts, {DOCUMENT_LABEL, *labels}, conventions
