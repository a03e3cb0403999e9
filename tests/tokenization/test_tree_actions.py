import random
import re

import pytest
import sentencepiece
from transformers import AutoTokenizer, LlamaTokenizer

from hf_syntax import InputError, SETConfig, TreeActionTokenizer, load_trees
from hf_syntax.tokenization.vocabulary import get_unknown_word_class
from tests.support.causal_lm import BYTE_TOKENIZER
from tests.support.tiny import TREES, get_shared_path

TRAINING_TREES = list(load_trees(TREES, "train")["tree"])
TOKENIZER = TreeActionTokenizer.train(TRAINING_TREES, 400)
# Strings that resemble actions or special tokens, and characters that normalization or splitting may alter.
EDGE_CASE_STRINGS = [
    *("-LRB-S", "NP-RRB-", "<s>", "</s>", "<unk>", "<pad>", "<0x41>", "▁", "a▁b", "-LSB-", "-LRB-RRB-"),
    *("\xa0", "\u2028", "\x85", "\x1c", "\0", "\ufeff", "\ufffd", "e\u0301", "é", "ﬁ", "漢字", "שלום", "🐦"),
]


def sample_tree(rng):
    def sample_word():
        strings = [*EDGE_CASE_STRINGS, "the", "S", chr(rng.randrange(0x2A, 0xD000))]
        return "".join(rng.choices(strings, k=rng.randint(1, 3)))

    return f"(S (NP {sample_word()} {sample_word()}) {sample_word()} (VP (VP {sample_word()})))"


def make_llama_2_tokenizer():
    """Build a tokenizer with `▁` for spaces, byte fallback, and the ordinary token `(S`."""
    byte_tokens = (f"<0x{byte:02X}>" for byte in range(256))
    tokens = ["<unk>", "<s>", "</s>", *byte_tokens, *"▁athe(S", "▁a", "th", "(S"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return LlamaTokenizer(vocabulary, [("▁", "a"), ("t", "h"), ("(", "S")])


def test_encode_tree_returns_actions_in_order():
    ids = TOKENIZER.encode_tree("(S (NP the market)\n  (VP is))")
    tokens = TOKENIZER.convert_ids_to_tokens(ids)
    assert "".join(tokens) == "<s>(S(NP the marketNP)(VP isVP)S)"
    assert TOKENIZER.decode(ids, skip_special_tokens=True) == "(S (NP the market NP) (VP is VP) S)"
    assert TOKENIZER.encode_prefix("(S (NP the market) (VP") == ids[: tokens.index("(VP") + 1]
    assert TOKENIZER.decode_tree([0, *ids[:-1], 2]) == "(S (NP the market) (VP is)"
    assert TOKENIZER.decode_words(ids) == ["the", "market", "is"]


@pytest.mark.parametrize(
    "backbone_tokenizer", [BYTE_TOKENIZER, make_llama_2_tokenizer()], ids=["gpt2", "llama 2"]
)
def test_from_backbone_encodes_words_with_backbone_ids(backbone_tokenizer, tmp_path):
    rng = random.Random(0)
    trees = [sample_tree(rng).replace("▁", "_") for _ in range(200)]
    TreeActionTokenizer.from_backbone(backbone_tokenizer, trees).save_pretrained(tmp_path)
    tokenizer = TreeActionTokenizer.from_pretrained(tmp_path)
    assert backbone_tokenizer.get_vocab().items() < tokenizer.get_vocab().items()
    for tree in trees:
        ids = tokenizer.encode_tree(tree)
        assert tokenizer.encode_tree(tokenizer.decode_tree(ids)) == ids
        words, escaped_words = tokenizer.decode_words(ids), re.findall(r" ([^ ()]+)", tree)
        assert len(words) == 4
        assert words == [word.replace("-LRB-", "(").replace("-RRB-", ")") for word in escaped_words]
        text = " ".join(["a", *words])
        expected = backbone_tokenizer(text, add_special_tokens=False, split_special_tokens=True).input_ids
        assert tokenizer(text).input_ids == [backbone_tokenizer.bos_token_id, *expected]
        assert [token_id for token_id in ids[1:] if token_id not in tokenizer.brackets] == expected[1:]


def test_from_backbone_with_extended_tokenizer_raises():
    tokenizer = TreeActionTokenizer.from_backbone(BYTE_TOKENIZER, TRAINING_TREES)
    with pytest.raises(InputError, match="already has tree actions"):
        TreeActionTokenizer.from_backbone(tokenizer, TRAINING_TREES)


@pytest.mark.parametrize("is_trained_on_trees", [False, True])
def test_encode_tree_with_edge_case_words_round_trips(is_trained_on_trees):
    rng = random.Random(0)
    trees = [sample_tree(rng) for _ in range(300)]
    tokenizer = TreeActionTokenizer.train(trees, 330) if is_trained_on_trees else TOKENIZER
    first_opening_id = tokenizer.id_ranges["first_opening_id"]
    assert len(tokenizer) <= (330 if is_trained_on_trees else 400)
    for tree in trees:
        ids = tokenizer.encode_tree(tree)
        assert tokenizer.decode_tree(ids) == tree
        assert sum(token_id >= first_opening_id for token_id in ids) == 8
        assert min(ids[1:]) > tokenizer.unk_token_id


def test_call_before_and_after_saving_encodes_actions_as_text(tmp_path):
    TOKENIZER.save_pretrained(tmp_path)
    loaded_tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert type(loaded_tokenizer) is TreeActionTokenizer
    words = ["(S", "NP)", "<s>", "(Sad)", "</s>"]
    for tokenizer in (TOKENIZER, loaded_tokenizer):
        ids = tokenizer("  ".join(words)).input_ids
        assert ids == tokenizer(words, is_split_into_words=True).input_ids
        assert ids == TOKENIZER.encode_words(words)[:-1]
        assert all(3 < token_id < TOKENIZER.id_ranges["first_opening_id"] for token_id in ids[1:])
        assert tokenizer.decode(ids[1:]) == " ".join(words)
    # The padding and truncation of this call must not affect `encode_tree`.
    assert loaded_tokenizer(["a", "a b c"], padding=True, truncation=True, max_length=3).input_ids[0][-1] == 0
    assert loaded_tokenizer.encode_tree("(S 漢字漢字)") == TOKENIZER.encode_tree("(S 漢字漢字)")


def test_encode_tree_with_unseen_label_uses_unknown_nonterminal():
    ids = TOKENIZER.encode_tree("(TITLE (NP the) (NML the))")
    expected = ["<s>", "(<unk>", "(NP", " the", "NP)", "(<unk>", " the", "<unk>)", "<unk>)"]
    assert TOKENIZER.convert_ids_to_tokens(ids) == expected
    assert TOKENIZER.count_unseen_labels(ids) == 2


@pytest.mark.parametrize("tree", ["", "the", "(S a", "(S a))", "(S (NP) a)", "((S a))"])
def test_encode_tree_with_malformed_tree_raises(tree):
    with pytest.raises(InputError):
        TOKENIZER.encode_tree(tree)


@pytest.mark.parametrize("closed_vocabulary", [False, True])
def test_train_with_too_small_vocab_size_raises(closed_vocabulary):
    with pytest.raises(InputError, match=r"`vocab_size` \(50\) must be at least"):
        TreeActionTokenizer.train(["(S a b)"], 50, closed_vocabulary=closed_vocabulary)


def test_closed_vocabulary_replaces_rare_words_with_classes(tmp_path):
    trees = [*TRAINING_TREES, "(S -LRB-S -LRB-S <s> <s>)"]
    TreeActionTokenizer.train(trees, closed_vocabulary=True).save_pretrained(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    ids = tokenizer.encode_tree("(S the -LRB-S <s> Zebras short 1990s re-reading NATO ;)")
    classes = ["-Title-s", "-lower", "-lower-digit", "-lower-dash-ing", "-UPPER", ""]
    assert tokenizer.decode_words(ids) == ["the", "(S", "<s>", *(f"<unk-word{name}>" for name in classes)]
    assert len(ids) == 12
    assert tokenizer.encode_tree(tokenizer.decode_tree(ids)) == ids
    rng, vocabulary = random.Random(0), tokenizer.get_vocab()
    for _ in range(500):
        word = "".join(rng.choices(["a", "B", "1", "-", "ing", "s", "ǅ", "字"], k=rng.randint(1, 4)))
        assert f" {get_unknown_word_class(word)}" in vocabulary


def test_id_ranges_match_vocabulary_order():
    config = SETConfig.for_tokenizer(TOKENIZER)
    tokens = TOKENIZER.convert_ids_to_tokens(list(range(config.vocab_size)))
    labels = [tokens[token_id][1:] for token_id in config.opening_ids]
    assert [tokens[token_id] for token_id in config.closing_ids] == [f"{label})" for label in labels]
    assert {"S", "DOC", "<unk>"} < set(labels)
    word_initial_ids = [token_id for token_id, token in enumerate(tokens) if token.startswith(" ")]
    assert word_initial_ids == list(range(config.first_word_id, config.first_opening_id))


@pytest.mark.slow
def test_tokenize_on_real_corpus_matches_sentencepiece(monkeypatch):
    processors, processor_class = [], sentencepiece.SentencePieceProcessor

    def record_processor(**kwargs):
        processors.append(processor_class(**kwargs))
        return processors[-1]

    monkeypatch.setattr(sentencepiece, "SentencePieceProcessor", record_processor)
    training_trees = load_trees(get_shared_path("constituency/gum/dev.tar.gz"))["tree"]
    tokenizer = TreeActionTokenizer.train(training_trees, 2000)
    held_out = load_trees(get_shared_path("constituency/craft/dev.tar.gz")).to_dict()
    decoded_sentences = [tokenizer.decode_words(tokenizer.encode_tree(tree)) for tree in held_out["tree"]]
    assert decoded_sentences == held_out["words"]
    words = sorted({word for row in held_out["words"] for word in row if word.isascii() and word.isalpha()})
    match_count = sum(
        [token.replace(" ", "▁") for token in tokenizer.tokenize(word)] == expected
        for word, expected in zip(words, processors[0].encode(words, out_type=str), strict=True)
    )
    # The results differ only if two segmentations have equal scores, such as `ff|f` and `f|ff`.
    assert match_count > 0.99 * len(words)
