import pytest
import torch
from torch.nn import functional

from hf_syntax import AutoModelForConstituencyParsing, DependencyCollator, InputError
from hf_syntax.tokenization.parsing import encode_spans
from tests.support.tiny import TOKENIZER, make_tiny_config, make_tiny_span_parser


def test_span_parser_loss_is_cross_entropy_per_word():
    model = make_tiny_span_parser()
    rows = [{"words": ["a", "b"], "tree": "(S (NP a) b)"}, {"words": ["c"], "tree": "(VP c)"}]
    batch = DependencyCollator(TOKENIZER)(encode_spans(rows, TOKENIZER, ["NP", "S", "VP"]))
    output = model(**batch)
    gold_label_ids = torch.tensor([1, 2, 0, 3])  # the spans "a", "a b", "b" and "c"
    total_loss = functional.cross_entropy(output.span_logits, gold_label_ids, reduction="sum")
    assert model.count_targets(batch) == 3
    torch.testing.assert_close(output.loss, total_loss / 3)


def test_span_parser_without_labels_raises():
    with pytest.raises(InputError, match="no `span_labels`"):
        AutoModelForConstituencyParsing.from_config(make_tiny_config())
