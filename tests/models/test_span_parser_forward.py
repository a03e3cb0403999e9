"""The span parser's logits and loss do not depend on how its input is batched or chunked."""

from itertools import combinations

import pytest
import torch
from torch.testing import assert_close

from hf_syntax import AutoModelForConstituencyParsing, DependencyCollator
from hf_syntax.corpora.constituency.brackets import collapse_unary_chains
from hf_syntax.corpora.constituency.treebank import read_trees
from hf_syntax.tokenization.parsing import collect_span_labels, encode_spans
from tests.support.tiny import MODEL_TYPES, TOKENIZER, TREES, make_tiny_config

TRAINING_ROWS = [tree.to_row() for tree in read_trees(TREES, "train")]
SPAN_LABELS = collect_span_labels(TRAINING_ROWS)
ROWS = TRAINING_ROWS[:3]


def make_span_parser(model_type="bert"):
    config = make_tiny_config(model_type)
    model = AutoModelForConstituencyParsing.from_config(config, span_labels=SPAN_LABELS)
    torch.nn.init.normal_(model.syntax_head.spans.weight)  # Zeros would give every span the same logits.
    return model.eval()


def make_batch(rows):
    return DependencyCollator(TOKENIZER)(encode_spans(rows, TOKENIZER, SPAN_LABELS))


def compute_summed_loss(row, span_logits):
    """Return the cross-entropy summed over all spans. Label 0 is for a span that is not a constituent."""
    gold_label_ids = {
        (start, end): 1 + SPAN_LABELS.index(label) for start, end, label in collapse_unary_chains(row["tree"])
    }
    labels = [gold_label_ids.get(span, 0) for span in combinations(range(len(row["words"]) + 1), 2)]
    return torch.nn.functional.cross_entropy(span_logits, torch.tensor(labels), reduction="sum")


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_span_parser_batch_matches_single_sentences(model_type):
    model = make_span_parser(model_type)
    expected_logits = [model(**make_batch([row])).span_logits for row in ROWS]
    summed_loss = sum(map(compute_summed_loss, ROWS, expected_logits, strict=True))
    output = model(**make_batch(ROWS))
    assert_close(output.span_logits, torch.cat(expected_logits), atol=1e-3, rtol=1e-3)
    assert_close(output.loss, summed_loss / sum(len(row["words"]) for row in ROWS))


def test_span_parser_chunk_size_changes_no_logit_or_gradient(monkeypatch):
    model, batch = make_span_parser(), make_batch(ROWS)

    def compute_logits_and_gradients(chunk_size):
        monkeypatch.setattr("hf_syntax.models.parser.model._SPAN_CHUNK_SIZE", chunk_size)
        output = model(**batch)
        return output.span_logits, torch.autograd.grad(output.loss, list(model.syntax_head.parameters()))

    assert_close(compute_logits_and_gradients(7), compute_logits_and_gradients(2**14), atol=1e-4, rtol=1e-4)
