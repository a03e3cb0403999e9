import math
from random import Random
from types import SimpleNamespace

import pytest
import torch

from hf_syntax import InputError
from hf_syntax.corpora.benchmarks.syntaxgym import Formula, join_regions, read_suites
from hf_syntax.evaluation.syntaxgym import evaluate_syntaxgym
from hf_syntax.utils.batching import IGNORE_INDEX
from tests.support.causal_lm import BYTE_TOKENIZER, make_tiny_causal_lm, write_suite
from tests.support.scoring import run_evaluation
from tests.support.tiny import get_shared_path


class WordLengthScorer:
    """A stub of `Scorer`, for which the surprisal of a word is its length."""

    def __init__(self):
        self.protocol = {}

    def copy_without_start_token(self):
        return self

    def score_sentences(self, texts, progress):
        return [SimpleNamespace(surprisals=[len(word) for word in text.split()]) for text in texts]


def sample_expression(rng, depth):
    """Return a random sum of regions, and its value if the surprisal of a region is its number."""
    if not depth:
        number = rng.randint(1, 9)
        return f"({number};%c%)", number
    left, left_value = sample_expression(rng, rng.randrange(depth))
    right, right_value = sample_expression(rng, rng.randrange(depth))
    operator, sign = rng.choice([("+", 1), ("-", -1)])
    return f"{left} {operator} [{right}]", left_value + sign * right_value


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(2;%a-b_c%) - 1 - 1 = 0", True),
        ("((2;%x%) + (*;%x%)) > [ 10 - -1.5 ]", True),
        ("2 < 2 | 2 > 2", False),
        ("1 < 2 | 1 < 2 & 2 < 1", False),  # `|` and `&` have equal precedence, and associate to the left.
        ("1 = 1.0009 & 1000 = 1000.009", True),
        ("1 = 1.002", False),
        ("[" * 5000 + "1 < 2" + "]" * 5000, True),
    ],
    ids=lambda value: str(value)[:30],
)
def test_formula_valid_text_evaluates_to_expected_value(text, expected):
    assert Formula(text).evaluate(lambda region: region.number or 10) is expected


@pytest.mark.parametrize(
    "text", ["", "1", "1 <", "[1 < 2)", "[1 < 2", "1 < 2]", "1 < 2 < 3", "1 & 2", "1 2", "print(1) < 2"]
)
def test_formula_invalid_text_raises(text):
    with pytest.raises(ValueError):
        Formula(text)


def test_formula_random_sums_match_their_values():
    rng = Random(0)
    for _ in range(100):
        text, value = sample_expression(rng, 4)
        assert Formula(f"{text} = {value}").evaluate(lambda region: region.number)


@pytest.mark.parametrize(
    ("formula", "metadata", "message"),
    [
        ("(1;%a%) <", {}, "prediction 1: unexpected end of formula"),
        ("(2;%a%) < 1", {}, "item 1: a prediction needs region 2"),
        ("(1;%b%) < 1", {}, "item 1: a prediction needs the condition 'b'"),
        ("1 < 2", {"metric": "mean"}, "can only be summed"),
    ],
)
def test_read_suites_invalid_suite_raises(tmp_path, formula, metadata, message):
    with pytest.raises(InputError, match=message):
        read_suites(write_suite(tmp_path / "s.json", [formula], {"a": ["x"]}, **metadata))


@pytest.mark.slow
def test_read_suites_published_data_has_expected_counts():
    suites = read_suites(get_shared_path("syntaxgym"))
    texts = [join_regions(regions) for suite in suites for item in suite.items for regions in item.values()]
    assert (len(suites), sum(len(suite.items) for suite in suites), len(texts)) == (31, 799, 3132)
    assert sum(len(text.split()) for text in texts) == 38_534


def test_evaluate_syntaxgym_averages_suites_and_requires_all_predictions(tmp_path):
    correct = {"a": [" x ", "", "yy y"], "b": ["x", "z", "yyyy"]}
    incorrect = {"a": ["x", "", "yy"], "b": ["x", "", "y"]}
    write_suite(tmp_path / "npi_custom.json", ["(3;%a%) < (3;%b%)"], correct, correct, correct, incorrect)
    write_suite(tmp_path / "b.json", ["(2;%a%) = 0", "(*;%a%) > (*;%b%)"], correct, incorrect, name="custom")
    write_suite(tmp_path / "fgd_hierarchy.json", ["1 < 2", "2 < 1"], correct)
    scores = evaluate_syntaxgym(WordLengthScorer(), read_suites(tmp_path))
    assert scores["score"] == 75
    assert scores["suites"] == {"npi_custom": 75, "custom": 50, "fgd_hierarchy": 100}
    assert scores["circuits"] == {"Licensing": 75, "Other": 50, "Long-Distance Dependencies": 100}


@pytest.mark.parametrize(
    ("region_number", "flags"),
    [
        (3, ()),
        (3, ("--start_token",)),
        (2, ("--start_token", "published")),
        (3, ("--start_token", "published")),
    ],
)
def test_syntaxgym_command_omits_start_token_only_in_published_protocol(
    run_cli, tiny_gpt2_directory, tmp_path, region_number, flags
):
    is_published, scores_first_word = "published" in flags, region_number == 2
    start_ids = [BYTE_TOKENIZER.bos_token_id] if scores_first_word or not is_published else []
    context, region = ("", "The") if scores_first_word else ("The", " dog ,")
    context_ids, region_ids = start_ids + BYTE_TOKENIZER.encode(context), BYTE_TOKENIZER.encode(region)
    labels = torch.tensor([[IGNORE_INDEX] * len(context_ids) + region_ids])
    loss = make_tiny_causal_lm()(torch.tensor([context_ids + region_ids]), labels=labels).loss
    formula = f"({region_number};%a%) = {loss.item() * len(region_ids) / math.log(2)}"
    suite_file = write_suite(tmp_path / "s.json", [formula], {"a": ["", "The", "dog ,", "too"]})

    command = ("syntaxgym", "--model", tiny_gpt2_directory, "--data", suite_file)
    scores = run_evaluation(run_cli, *command, *flags)
    assert scores["score"] == 100
    assert scores["protocol"]["start_token"] == ("published" if is_published else "always")
    assert "[suites]" in run_cli("evaluate", *command)


def test_evaluate_syntaxgym_circuit_mean_weights_circuits_equally_and_pairs_baseline(tmp_path):
    class ConstantScorer(WordLengthScorer):
        def score_sentences(self, texts, progress):
            return [SimpleNamespace(surprisals=[1] * len(text.split())) for text in texts]

    for name, second in (("npi_a", "long"), ("reflexive_b", "long"), ("number_c", "a")):
        write_suite(tmp_path / f"{name}.json", ["(1;%a%) < (1;%b%)"], {"a": ["to"], "b": [second]})
    scores = evaluate_syntaxgym(WordLengthScorer(), read_suites(tmp_path), baseline=ConstantScorer())
    assert (scores["score"], scores["circuit_mean"]) == pytest.approx((200 / 3, 50))
    assert (scores["baseline"]["score"], scores["difference"]["circuit_interval"]) == (0, [50, 50])
