import pytest

from hf_syntax.evaluation.metrics import Attachment, Brackets


def test_attachment_metric_incorrect_relation_lowers_only_las(tmp_path):
    gold = {"heads": [0, 1], "deprels": ["root", "obj"]}
    predicted = gold | {"deprels": ["root", "obl"]}
    scores = Attachment(cache_dir=str(tmp_path)).compute(predictions=[predicted], references=[gold])
    assert scores == {"uas": 100, "las": 50}


@pytest.mark.parametrize("tags", [["PRP", "VBD", "RP", ",", "NN", "."], [""] * 6], ids=["tags", "no tags"])
def test_brackets_metric_follows_evalb(tags, tmp_path):
    gold = {
        "tree": "(S (NP He) (VP gave (PRT up) , (NP (NP man))) (X .))",
        "words": ["He", "gave", "up", ",", "man", "."],
        "tags": tags,
    }
    # The matches are S, the subject, the particle and one of the two NPs. Punctuation is ignored.
    predicted = "(S (NP He) (VP gave (ADVP up ,)) (NP man .))"
    scores = Brackets(cache_dir=str(tmp_path)).compute(predictions=[predicted], references=[gold])
    expected = {"precision": 80, "recall": 400 / 6, "f1": 800 / 11, "exact_match": 0}
    assert {name: scores[name] for name in expected} == pytest.approx(expected)
