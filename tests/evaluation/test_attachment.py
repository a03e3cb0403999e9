import io
from random import Random

import pytest
from udtools import udeval

from hf_syntax import InputError
from hf_syntax.evaluation.attachment import (
    compute_attachment_scores,
    compute_head_pair_f1,
    compute_label_scores,
)
from tests.support.scoring import run_evaluation
from tests.support.tiny import SAMPLE, format_conllu_rows, sample_heads


def compute_official_scores(predicted_conllu, gold_conllu):
    treebanks = (udeval.load_conllu(io.StringIO(text), "", {}) for text in (gold_conllu, predicted_conllu))
    scores = udeval.evaluate(*treebanks)
    return {"uas": 100 * scores["UAS"].f1, "las": 100 * scores["LAS"].f1}


def format_treebank(trees):
    sentences = (
        [(word_id, "w", *arc) for word_id, arc in enumerate(zip(*tree, strict=True), 1)] for tree in trees
    )
    return "".join(format_conllu_rows(*rows) + "\n" for rows in sentences)


@pytest.mark.parametrize("seed", range(5))
def test_attachment_scores_random_trees_match_official_scorer(seed):
    rng = Random(seed)
    lengths = [rng.randint(1, 6) for _ in range(40)]
    predicted, gold = (
        [
            (sample_heads(rng, length), rng.choices(["obl", "obl:tmod", "punct"], k=length))
            for length in lengths
        ]
        for _ in range(2)
    )
    expected = compute_official_scores(format_treebank(predicted), format_treebank(gold))
    assert compute_attachment_scores(predicted, gold) == pytest.approx(expected)


def test_attachment_scores_different_word_counts_raises():
    with pytest.raises(InputError, match="same number of words"):
        compute_attachment_scores([([0], ["root"])], [([0, 1], ["root", "obj"])])


def test_attachment_command_matches_official_scorer_on_parse_output(run_cli, trained_encoder_directory):
    gold_file = SAMPLE / "sample-dev.conllu"
    predicted_conllu = run_cli("parse", "--model", trained_encoder_directory, gold_file)
    expected = compute_official_scores(predicted_conllu, gold_file.read_text())
    scores = run_evaluation(run_cli, "attachment", "--model", trained_encoder_directory, "--data", gold_file)
    assert {name: scores[name] for name in expected} == pytest.approx(expected)
    assert 20 < scores["las"] < scores["uas"] < 100
    assert sum(label["support"] for label in scores["tasks"]["phrase"]["labels"].values()) == scores["words"]


def test_label_scores_include_labels_of_either_side():
    assert compute_label_scores(["a", "a", "a", "c"], ["a", "b", "b", "b"]) == {
        "a": {"precision": pytest.approx(100 / 3), "recall": 100, "f1": 50, "support": 1},
        "b": {"precision": 0, "recall": 0, "f1": 0, "support": 3},
        "c": {"precision": 0, "recall": 0, "f1": 0, "support": 0},
    }


def test_head_pair_f1_matches_enumeration_of_pairs():
    rng = Random(0)
    predicted, gold = ([sample_heads(rng, length) for length in range(1, 9)] for _ in range(2))
    is_correct = [
        (predicted_heads[index] == head) == (gold_heads[index] == head)
        for predicted_heads, gold_heads in zip(predicted, gold, strict=True)
        for index in range(len(gold_heads))
        for head in range(len(gold_heads) + 1)
        if head != index + 1
    ]
    assert compute_head_pair_f1(predicted, gold) == pytest.approx(100 * sum(is_correct) / len(is_correct))
