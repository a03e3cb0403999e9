import pytest

from hf_syntax import InputError, TreeActionTokenizer, TreeCollator, encode_trees

ROWS = [{"tree": f"(S {word} is)", "document": name} for word, name in zip("abc", "xxy", strict=True)]
TOKENIZER = TreeActionTokenizer.train([row["tree"] for row in ROWS] * 2, closed_vocabulary=True)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["<s> (S a is S)", "<s> (S b is S)", "<s> (S c is S)"]),
        ({"documents": True}, ["<s> (DOC (S a is S) (S b is S) DOC)", "<s> (DOC (S c is S) DOC)"]),
        ({"documents": True, "max_pieces": 3}, [f"<s> (DOC (S {word} is S) DOC)" for word in "abc"]),
        ({"documents": True, "architecture": "txl-words"}, ["<s> a is </s> b is </s>", "<s> c is </s>"]),
    ],
    ids=["sentences", "documents", "split documents", "txl-words"],
)
def test_encode_trees_groups_rows_into_examples(options, expected):
    examples = encode_trees(ROWS, TOKENIZER, **options)
    assert [TOKENIZER.decode(example["input_ids"]) for example in examples] == expected


def test_encode_trees_with_too_long_sentence_raises():
    with pytest.raises(InputError, match="'a is' has 2 subword tokens, but the backbone reads at most 1"):
        encode_trees(ROWS, TOKENIZER, max_pieces=1)


def test_tree_collator_pads_input_ids_and_labels():
    batch = TreeCollator(TOKENIZER)([{"input_ids": [1, 5]}, {"input_ids": [1, 6, 7]}])
    assert batch["input_ids"].tolist() == [[1, 5, 0], [1, 6, 7]]
    assert batch["labels"].tolist() == [[1, 5, -100], [1, 6, 7]]
