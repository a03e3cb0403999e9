"""Build the `tokenizers.Tokenizer` behind `TreeActionTokenizer`.

A trained vocabulary has this order: special tokens, tokens that continue a word, word-initial tokens, opening
nonterminals, closing nonterminals. A space marks a word-initial token, because a word may contain
SentencePiece's `▁` but never a space.
"""

import io
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import sentencepiece
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from ..corpora.constituency.brackets import WHITESPACE
from ..errors import InputError

PAD_TOKEN, BOS_TOKEN, EOS_TOKEN, UNK_TOKEN = SPECIAL_TOKENS = ("<pad>", "<s>", "</s>", "<unk>")
WORD_MARKER = " "
# Every nonterminal, special token and byte token combines one of these with other characters. The
# pre-tokenizer isolates them, so no word can match such a token.
_RESERVED_CHARACTERS = "<()"
_REQUIRED_SUBWORDS = (
    WORD_MARKER,
    *_RESERVED_CHARACTERS,
    *(WORD_MARKER + character for character in _RESERVED_CHARACTERS),
)
_BYTE_TOKENS = [
    f"<0x{byte:02X}>" for byte in range(256) if chr(byte) not in WHITESPACE + _RESERVED_CHARACTERS
]
_MAX_TRAINING_WORD_LENGTH = 200  # Training truncates longer words. Encoding does not.
# The features of the unknown-word classes.
_SUFFIXES = ("ed", "ing", "ion", "er", "est", "ly", "ity", "y", "al", "s")
_CASES = ("", "-lower", "-Title", "-UPPER")


def build_subword_backend(
    word_counts: Mapping[str, int], labels: Collection[str], vocab_size: int
) -> Tokenizer:
    """Train a SentencePiece unigram model with byte fallback.

    Args:
        word_counts: The frequency of each word.
        labels: The nonterminal labels.
        vocab_size: The maximum number of tokens of all types.

    Returns:
        The tokenizer.

    Raises:
        InputError: `vocab_size` is too small.
    """
    nonterminals = _list_nonterminal_tokens(labels)
    required_count = len(SPECIAL_TOKENS) + len(_BYTE_TOKENS) + len(_REQUIRED_SUBWORDS) + len(nonterminals)
    _check_vocab_size(vocab_size, required_count + 2, "byte tokens")
    scores = _train_unigram_model(word_counts, vocab_size - required_count)
    scores = dict.fromkeys(_REQUIRED_SUBWORDS, min(scores.values(), default=-1.0)) | scores
    subwords = sorted(scores, key=lambda token: (token.startswith(WORD_MARKER), -scores[token], token))
    tokens = [*SPECIAL_TOKENS, *_BYTE_TOKENS, *subwords, *nonterminals]
    scored_tokens = [(token, scores.get(token, 0.0)) for token in tokens]
    model = models.Unigram(scored_tokens, tokens.index(UNK_TOKEN), byte_fallback=True)
    reserved_pattern = Regex(f"{WORD_MARKER}?[{_RESERVED_CHARACTERS}]")
    return _build_backend(model, pre_tokenizers.Split(reserved_pattern, "isolated"))


def build_word_backend(word_counts: Mapping[str, int], labels: Collection[str], vocab_size: int) -> Tokenizer:
    """Build a closed vocabulary of the most frequent words, and all classes of `get_unknown_word_class`.

    Args:
        word_counts: The frequency of each word. Words that occur once are excluded.
        labels: The nonterminal labels.
        vocab_size: The maximum number of tokens of all types.

    Returns:
        The tokenizer.

    Raises:
        InputError: `vocab_size` is too small.
    """
    word_classes = [
        _format_word_class(case, has_digit, has_dash, suffix)
        for case in _CASES
        for has_digit in (False, True)
        for has_dash in (False, True)
        for suffix in ("", *_get_suffixes(case, has_digit))
    ]
    nonterminals = _list_nonterminal_tokens(labels)
    required_count = len(SPECIAL_TOKENS) + len(word_classes) + len(nonterminals)
    _check_vocab_size(vocab_size, required_count, "unknown-word classes")
    words = [word for word, count in word_counts.items() if count > 1 and word not in word_classes]
    words = sorted(words, key=lambda word: (-word_counts[word], word))[: vocab_size - required_count]
    tokens = [*SPECIAL_TOKENS, *(WORD_MARKER + word for word in (*word_classes, *words)), *nonterminals]
    return _build_backend(models.WordLevel({token: index for index, token in enumerate(tokens)}, UNK_TOKEN))


def extend_backend(pretrained_backend: Tokenizer, start_token_id: int, labels: Collection[str]) -> Tokenizer:
    """Append padding, `</s>` and the nonterminals to a copy of a pretrained vocabulary.

    The new tokens start with a literal space, which pretrained tokenizers remove or represent by another
    character. They thus collide with no existing token, and no text is encoded as one.

    Args:
        pretrained_backend: The backbone's tokenizer.
        start_token_id: The token to prepend to every text.
        labels: The nonterminal labels.

    Returns:
        The extended tokenizer.

    Raises:
        InputError: `pretrained_backend` has already been extended.
    """
    state, vocabulary = json.loads(pretrained_backend.to_str()), pretrained_backend.get_vocab()
    new_tokens = [WORD_MARKER + token for token in (PAD_TOKEN, EOS_TOKEN, *_list_nonterminal_tokens(labels))]
    if duplicates := vocabulary.keys() & new_tokens:
        raise InputError(f"the backbone's tokenizer already has tree actions, such as {min(duplicates)!r}")
    first_new_id = max(vocabulary.values()) + 1
    new_vocabulary = {token: index for index, token in enumerate(new_tokens, first_new_id)}
    vocabulary |= new_vocabulary
    if state["model"]["type"] == "Unigram":  # Its vocabulary is a list of tokens with their scores.
        scores = dict(state["model"]["vocab"])
        lowest_score = min(scores.values())
        tokens = sorted(vocabulary, key=vocabulary.__getitem__)
        state["model"]["vocab"] = [(token, scores.get(token, lowest_score)) for token in tokens]
    else:
        state["model"]["vocab"] = vocabulary
    backend = Tokenizer.from_str(json.dumps(state | {"padding": None, "truncation": None}))
    start_token = pretrained_backend.id_to_token(start_token_id)
    backend.post_processor = processors.TemplateProcessing(
        "start $A", special_tokens=[{"id": "start", "ids": [start_token_id], "tokens": [start_token]}]
    )
    return backend


def find_prepended_ids(tokenizer: Any) -> list[int]:
    """Return the ids of the special tokens that `tokenizer` prepends to a text."""
    encoding = tokenizer("a", return_special_tokens_mask=True)
    return encoding["input_ids"][: [*encoding["special_tokens_mask"], 0].index(0)]


def find_start_token_id(tokenizer: Any, vocab_size: int | None = None) -> int:
    """Find the token that a causal language model reads before a text.

    Args:
        tokenizer: The model's tokenizer.
        vocab_size: The number of embeddings in the model. Defaults to the size of `tokenizer`.

    Returns:
        The first of these ids that has an embedding: the prepended token, `bos_token_id`, `eos_token_id`.

    Raises:
        InputError: There is no such id, or `tokenizer` is not fast or prepends more than one token.
    """
    name = tokenizer.name_or_path
    if not getattr(tokenizer, "is_fast", False):
        raise InputError(f"{name}: a fast tokenizer, which has a tokenizer.json, is required")
    if len(prepended_ids := find_prepended_ids(tokenizer)) > 1:
        raise InputError(
            f"{name}: the tokenizer prepends {len(prepended_ids)} tokens; at most 1 is supported"
        )
    for token_id in (*prepended_ids, tokenizer.bos_token_id, tokenizer.eos_token_id):
        if token_id is not None and token_id < (vocab_size or len(tokenizer)):
            return token_id
    raise InputError(
        f"{name}: no start token: the tokenizer must have a `bos_token` or an `eos_token` for which the model"
        " has an embedding"
    )


def find_word_initial_tokens(backend: Tokenizer, token_count: int) -> list[bool]:
    """Return, for each id below `token_count`, whether its text starts with whitespace."""
    return [text.startswith(tuple(WHITESPACE)) for text in decode_token_texts(backend, token_count)]


def decode_token_texts(backend: Tokenizer, token_count: int) -> list[str]:
    """Return the text of each id below `token_count`, including its leading space."""
    # Decode after a prefix, because decoders may strip the leading space of the first token.
    prefix_ids = backend.encode("a", add_special_tokens=False).ids
    prefix_length = len(backend.decode(prefix_ids))
    texts = backend.decode_batch([[*prefix_ids, token_id] for token_id in range(token_count)])
    return [text[prefix_length:] for text in texts]


def get_unknown_word_class(word: str) -> str:
    """Classify `word` by case, digits, hyphens and English suffix, similarly to the Berkeley parser."""
    has_digit = any(map(str.isdigit, word))
    if not any(map(str.islower, word)):
        case = "-UPPER" if word.isupper() else ""
    else:
        case = "-Title" if word[0].isupper() else "-lower"
    suffixes = _get_suffixes(case, has_digit)
    matches = (suffix for suffix in suffixes if word.endswith(suffix) and len(word) > len(suffix) + 1)
    return _format_word_class(case, has_digit, "-" in word, next(matches, ""))


def _get_suffixes(case: str, has_digit: bool) -> tuple[str, ...]:
    """Return the suffixes that subdivide a word class."""
    return _SUFFIXES if case in ("-lower", "-Title") and not has_digit else ()


def _format_word_class(case: str, has_digit: bool, has_dash: bool, suffix: str) -> str:
    return f"<unk-word{case}{'-digit' * has_digit}{'-dash' * has_dash}{suffix and '-'}{suffix}>"


def _list_nonterminal_tokens(labels: Iterable[str]) -> list[str]:
    """Return all opening and then all closing nonterminals, each starting with the label `<unk>`."""
    sorted_labels = [UNK_TOKEN, *sorted(set(labels) - {UNK_TOKEN})]
    return [*(f"({label}" for label in sorted_labels), *(f"{label})" for label in sorted_labels)]


def _check_vocab_size(vocab_size: int, min_size: int, fallback_name: str) -> None:
    if vocab_size < min_size:
        raise InputError(
            f"`vocab_size` ({vocab_size}) must be at least {min_size}, to hold the nonterminals and the"
            f" {fallback_name}"
        )


def _train_unigram_model(word_counts: Mapping[str, int], max_size: int) -> dict[str, float]:
    """Return at most `max_size` subwords with their log-probabilities. A small corpus yields fewer."""
    character_counts: Counter[str] = Counter()
    for word, count in word_counts.items():
        for character in word:
            character_counts[character] += count
    # SentencePiece requires a token for each character in its input, so rare ones are left to byte fallback.
    excluded_characters = f"{_RESERVED_CHARACTERS}▁\0"
    alphabet = [
        character for character, _ in character_counts.most_common() if character not in excluded_characters
    ][: max_size // 2]
    if not alphabet:
        return {}
    pattern = re.compile(f"[{re.escape(''.join(alphabet))}]+")
    texts = [
        text
        for word, count in word_counts.items()
        for text in pattern.findall(word[:_MAX_TRAINING_WORD_LENGTH]) * count
    ]
    if not texts:
        return {}
    model_file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=model_file,
        vocab_size=max_size + 2,  # SentencePiece also counts its unknown token and the word marker.
        hard_vocab_limit=False,
        normalization_rule_name="identity",
        bos_id=-1,
        eos_id=-1,
        num_threads=1,  # With more threads, rounding errors would differ between distributed processes.
        minloglevel=2,
    )
    processor = sentencepiece.SentencePieceProcessor(model_proto=model_file.getvalue())
    return {
        processor.id_to_piece(token_id).replace("▁", WORD_MARKER): processor.get_score(token_id)
        for token_id in range(1, len(processor))
    }


def _build_backend(model: models.Model, *extra_pre_tokenizers: pre_tokenizers.PreTokenizer) -> Tokenizer:
    backend = Tokenizer(model)
    split_words = pre_tokenizers.Split(Regex(r"[ \t\n\r\f\v]+"), "removed")
    mark_words = pre_tokenizers.Metaspace(WORD_MARKER, prepend_scheme="always", split=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([split_words, mark_words, *extra_pre_tokenizers])
    backend.post_processor = processors.TemplateProcessing(
        f"{BOS_TOKEN} $A", special_tokens=[(BOS_TOKEN, SPECIAL_TOKENS.index(BOS_TOKEN))]
    )
    # Insert a space before each nonterminal, `<s>` and `</s>`.
    separate_actions = decoders.Replace(Regex(r"\A(?=\(.|[^ ]+\)\z|</?s>\z)"), " ")
    backend.decoder = decoders.Sequence(
        [separate_actions, decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    return backend
