from random import Random

import pytest

from hf_syntax.corpora.dependency.lemmas import apply_edit_script, compute_edit_script
from hf_syntax.corpora.dependency.word_labels import collect_word_labels, decode_word_label


def test_edit_script_random_pairs_round_trip():
    random = Random(0)
    for _ in range(2000):
        form, lemma = ("".join(random.choices("abAB_ßİé.", k=random.randint(1, 6))) for _ in range(2))
        assert apply_edit_script(form, compute_edit_script(form, lemma)) == lemma


@pytest.mark.parametrize(
    ("example", "form", "expected"),
    [
        (("the", "the"), "The", "the"),
        (("Bush", "Bush"), "McCain", "McCain"),
        (("cities", "city"), "Ponies", "pony"),
        (("gemacht", "machen"), "gelernt", "lernen"),
        (("went", "go"), "underwent", "undergo"),
        (("cafés", "café"), "e\u0301te\u0301s", "été"),
        (("cities", "city"), "dogs", None),
        (("dogs", "dog"), "s", None),
    ],
)
def test_edit_script_applies_to_other_forms(example, form, expected):
    assert apply_edit_script(form, compute_edit_script(*example)) == expected


def test_decode_lemma_skips_scripts_that_do_not_apply():
    scripts = [compute_edit_script("cities", "city"), compute_edit_script("dogs", "dog")]
    assert [decode_word_label(form, "lemma", scripts) for form in ("cats", "Oxen")] == ["cat", "Oxen"]


def test_collect_word_labels_omits_unannotated_columns():
    row = {"words": ["a", "_"], "upos": ["DET", "_"], "lemmas": ["_", "_"], "feats": ["_", "_"]}
    assert collect_word_labels([row]) == {"upos": ["DET"]}
    assert collect_word_labels([row | {"feats": ["A=B", "_"]}])["feats"] == ["A=B", "_"]
