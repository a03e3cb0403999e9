import unicodedata

from tokenizers.pre_tokenizers import ByteLevel
from transformers import RobertaTokenizer

from hf_syntax.tokenization.subwords import encode_words
from tests.support.tiny import ROWS, TOKENIZER


def test_encode_words_matches_tokenizer_word_ids():
    sentences = [row["words"] for row in ROWS]
    for words, actual in zip(sentences, encode_words(TOKENIZER, sentences), strict=True):
        expected = TOKENIZER(words, is_split_into_words=True)
        assert actual["input_ids"] == expected.input_ids
        assert actual["word_starts"] == [expected.word_ids().index(index) for index in range(len(words))]


def test_encode_words_with_invisible_word_uses_unknown_token():
    (encoding,) = encode_words(TOKENIZER, [["a", "\u200b", "\xad", "\ufffd", "b"]])
    assert TOKENIZER.convert_ids_to_tokens(encoding["input_ids"][1:-1]) == ["a", *["[UNK]"] * 3, "b"]
    assert encoding["word_starts"] == [1, 2, 3, 4, 5]


def test_encode_words_with_special_token_text_produces_no_special_ids():
    (encoding,) = encode_words(TOKENIZER, [["[MASK]", "[SEP]"]])
    assert set(encoding["input_ids"][1:-1]).isdisjoint(TOKENIZER.all_special_ids)


def test_encode_words_with_nfd_matches_nfc():
    sentences = [[unicodedata.normalize(form, "café")] for form in ("NFC", "NFD")]
    nfc_encoding, nfd_encoding = encode_words(TOKENIZER, sentences)
    assert nfd_encoding == nfc_encoding
    assert TOKENIZER.unk_token_id not in nfc_encoding["input_ids"]


def test_encode_words_with_byte_level_tokenizer_prepends_space():
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *ByteLevel.alphabet(), "Ġa"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = RobertaTokenizer(vocab=vocabulary, merges=[("Ġ", "a")])
    (encoding,) = encode_words(tokenizer, [["ab", "a"]])
    assert tokenizer.convert_ids_to_tokens(encoding["input_ids"]) == ["<s>", "Ġa", "b", "Ġa", "</s>"]
    assert encoding["word_starts"] == [1, 3]
