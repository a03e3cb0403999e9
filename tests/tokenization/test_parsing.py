from hf_syntax import encode_dependencies
from hf_syntax.tokenization.parsing import encode_spans
from tests.support.tiny import TOKENIZER


def test_encode_dependencies_sorts_tasks_and_ignores_unknown_labels():
    row = {"words": ["a", "b"], "heads": [0, 1], "deprels": ["root", "ccomp"]}
    (example,) = encode_dependencies([row], TOKENIZER, {"ud": ["obj", "root"], "main_sub": ["main", "sub"]})
    assert example["labels"] == [(0, 0, 1), (1, 1, -100)]


def test_encode_spans_collapses_unary_chains_and_ignores_unknown_labels():
    row = {"words": ["a", "b"], "tree": "(S (VP a (NP b)))"}
    (example,) = encode_spans([row], TOKENIZER, ["S VP"])
    assert example["labels"] == [(0, 1, 1), (1, 1, -100)]
