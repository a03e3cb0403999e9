import pytest

from hf_syntax import ChartParser, InputError
from hf_syntax.errors import DivergenceError
from hf_syntax.models.loading import ModelKind, load_model
from tests.support.tiny import DEVICES, ROWS, TOKENIZER, make_tiny_span_parser

SENTENCES = [["The", "market", "rose", "."], ["It", "fell", "again", "today", "."]]


@pytest.fixture(scope="module")
def model_and_tokenizer(trained_parser_directory):
    return load_model(str(trained_parser_directory), ModelKind.SPAN_PARSER, "cpu")


def test_chart_parser_k_best_trees_are_distinct_and_sorted(model_and_tokenizer):
    (trees,) = ChartParser(*model_and_tokenizer).parse(SENTENCES[:1], count=5)
    scores = [tree.score for tree in trees]
    assert len({tree.tree for tree in trees}) == 5
    assert scores == sorted(scores, reverse=True)


def test_chart_parser_samples_depend_on_seed_but_not_on_other_sentences(model_and_tokenizer):
    def sample_last_sentence(sentences, seed):
        *_, trees = ChartParser(*model_and_tokenizer, seed).parse(sentences, count=20)
        return [tree.tree for tree in trees]

    assert sample_last_sentence(SENTENCES, 0) == sample_last_sentence(SENTENCES[1:], 0)
    assert sample_last_sentence(SENTENCES, 0) != sample_last_sentence(SENTENCES, 1)


def test_chart_parser_empty_sentence_raises(model_and_tokenizer):
    with pytest.raises(InputError, match="sentence 2 has 0 words"):
        next(ChartParser(*model_and_tokenizer).parse([["Go"], []]))


@pytest.mark.parametrize("device", DEVICES)
def test_chart_parser_best_tree_is_first_of_k_best(device):
    model, sentences = make_tiny_span_parser().to(device), [row["words"] for row in ROWS]
    model.syntax_head.spans.weight.data *= 100  # Some spans then score higher with a label than without.
    parser = ChartParser(model, TOKENIZER)
    for (actual,), (expected, _) in zip(parser.parse(sentences), parser.parse(sentences, 2), strict=True):
        assert actual == (expected.tree, pytest.approx(expected.score))


@pytest.mark.parametrize("count", [1, 2])
def test_chart_parser_nan_scores_raise(count):
    model = make_tiny_span_parser()
    model.syntax_head.spans.bias.data[1] = float("nan")
    with pytest.raises(DivergenceError, match="not finite"):
        next(ChartParser(model, TOKENIZER).parse(SENTENCES, count))
