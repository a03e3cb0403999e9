"""Encode words and texts with an encoder's pretrained tokenizer."""

from collections.abc import Mapping, Sequence
from typing import Any

lazy from transformers import PreTrainedTokenizerBase

from ..corpora.normalization import normalize_nfc


def encode_words(
    tokenizer: PreTrainedTokenizerBase, sentences: Sequence[Sequence[str]]
) -> list[dict[str, list[int]]]:
    """Encode sentences that are split into words, with at least one token for each word.

    Args:
        tokenizer: The encoder's tokenizer.
        sentences: The words of each sentence.

    Returns:
        For each sentence, `input_ids` with [CLS] and [SEP], and `word_starts`: the index of each word's first
        token.
    """
    unique_words = list({word for words in sentences for word in words})
    # Byte-level tokenizers mark the start of a word with the preceding space.
    tokenized_words = _tokenize_texts(tokenizer, [f" {word}" for word in unique_words])
    word_token_ids = dict(zip(unique_words, tokenized_words, strict=True))
    # A word of invisible characters, such as U+200B, has no tokens and is encoded as the unknown token.
    unknown_ids = [tokenizer.unk_token_id]
    cls_token_id, sep_token_id = tokenizer.cls_token_id, tokenizer.sep_token_id
    encodings = []
    for words in sentences:
        input_ids, word_starts = [cls_token_id], []
        for word in words:
            word_starts.append(len(input_ids))
            input_ids += word_token_ids[word] or unknown_ids
        encodings.append({"input_ids": [*input_ids, sep_token_id], "word_starts": word_starts})
    return encodings


def encode_texts(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> list[dict[str, list[int]]]:
    """Return the `input_ids` of each text without truncation. The models split long ones into windows."""
    cls_token_id, sep_token_id = tokenizer.cls_token_id, tokenizer.sep_token_id
    return [{"input_ids": [cls_token_id, *ids, sep_token_id]} for ids in _tokenize_texts(tokenizer, texts)]


def encode_text_rows(
    tokenizer: PreTrainedTokenizerBase, rows: Sequence[Mapping[str, Any]]
) -> list[dict[str, list[int]]]:
    """Apply `encode_texts` to the `text` column of `rows`."""
    return encode_texts(tokenizer, [row["text"] for row in rows])


def _tokenize_texts(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> list[list[int]]:
    if not texts:
        return []
    return tokenizer(
        list(map(normalize_nfc, texts)),
        add_special_tokens=False,
        split_special_tokens=True,  # Treat "[SEP]" in the input as ordinary text.
        return_attention_mask=False,
        return_token_type_ids=False,
        verbose=False,
    )["input_ids"]
