"""Trees whose words are aligned with the tokens of naturally written text."""

import pytest

from hf_syntax import TreeActionTokenizer, load_trees
from hf_syntax.corpora.spacing import align_words, detokenize_words
from hf_syntax.tokenization.alignment import group_tokens
from tests.support.causal_lm import BYTE_TOKENIZER
from tests.support.frozen import ORDERS, make_natural_tokenizer
from tests.support.tiny import TREES

ROWS = list(load_trees(TREES, "train"))


def test_group_tokens_assigns_each_token_to_word_in_which_it_starts():
    segments = ["I", " do", "n't", " ", "1", ".", '"']
    assert group_tokens(segments, [1, 2, 3, 4, 5, 6], [0, 1, 5, 7, 8, 9]) == [
        [1],
        [2],
        [3],
        [4],
        [5],
        [6],
        [],
    ]


@pytest.mark.parametrize(
    ("words", "text", "expected"),
    [
        (
            ["``", "It", "'s", "and", "/", "or", "''"],
            "“It’s and / or”",
            ["“", "It", "’s", " and", " /", " or", "”"],
        ),
        (["left", "."], "left .", ["left", " ."]),
        (["in", "dem", "Haus", "."], "im Haus.", ["in", " dem", " Haus", "."]),
        (["left", "."], "left . Now", ["left", "."]),
        (["do", "n't"], None, ["do", "n't"]),
    ],
)
def test_align_words_follows_text_or_detokenizes(words, text, expected):
    assert align_words(words, text) == expected


@pytest.mark.parametrize("action_order", ORDERS)
def test_natural_tokenizer_keeps_backbone_tokens_and_round_trips(action_order, tmp_path):
    trees = [row["tree"] for row in ROWS]
    options = {"action_order": action_order, "natural_spacing": True}
    TreeActionTokenizer.from_backbone(BYTE_TOKENIZER, trees, **options).save_pretrained(tmp_path)
    tokenizer = TreeActionTokenizer.from_pretrained(tmp_path)
    for row in ROWS:
        text, token_ids = "".join(detokenize_words(row["words"])), tokenizer.encode_tree(row["tree"])
        assert [token_id for token_id in token_ids[1:] if token_id < len(BYTE_TOKENIZER)] == BYTE_TOKENIZER(
            text
        ).input_ids
        assert tokenizer.decode_text(token_ids) == text
        assert tokenizer.decode_tree(token_ids) == row["tree"]


@pytest.mark.parametrize("action_order", ORDERS)
def test_natural_tokenizer_omits_constituent_without_token(action_order):
    tokenizer = make_natural_tokenizer(action_order)
    token_ids = tokenizer.encode_tree("(S (NP I th) (S e) (NP ferry))", "I the ferry")
    assert tokenizer.decode_tree(token_ids) == "(S (NP I the) (NP ferry))"


def test_natural_tokenizer_treats_special_tokens_as_text():
    tokenizer, text = make_natural_tokenizer(), "<|endoftext|> (S </s> 鳥"
    (token_ids,) = tokenizer.encode_segments([text])
    assert 0 < min(token_ids) <= max(token_ids) < len(BYTE_TOKENIZER)
    assert tokenizer.decode_text(token_ids) == text
