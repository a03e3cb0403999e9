import unicodedata
from random import Random

import pytest

from hf_syntax.corpora.sentence_splitting import split_sentences


@pytest.mark.parametrize(
    ("language", "separator", "expected"),
    [
        (
            "en",
            " ",
            ['"Why?" she asked.', '"It rains.', 'Stay here."', "(It did.", "All day.)", "Dr. Lee left."],
        ),
        ("en", " ", ["`` It rains .", "Stay here . ''", "`` No . ''"]),
        ("de", " ", ["„Geh!“, sagte er.", "»Es regnet.", "Bleib hier.«", "Sie aß Äpfel."]),
        ("fr", " ", ["Il pleut.", "« Reste ici.", "Il fait froid. »", "Elle est partie."]),
        ("zh", "", ["他说：“下雨了。", "别走。”", "“好。”", "她走了。"]),
    ],
)
@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_split_sentences_inside_quotations_keeps_marks_with_their_sentence(
    language, separator, expected, form
):
    expected = [unicodedata.normalize(form, sentence) for sentence in expected]
    assert split_sentences(separator.join(expected), language, splits_quotations=True) == expected


def test_split_sentences_by_default_keeps_short_quotation_whole():
    assert split_sentences('He said "Go. Now." It rained.', "en") == ['He said "Go. Now."', "It rained."]


@pytest.mark.parametrize(("opening", "closing"), ['""', "()"])
def test_split_sentences_with_distant_stray_marks_splits_between_them(opening, closing):
    expected = [f"He said {opening}go home.", *["It rained all day."] * 600, f"She said no{closing} twice."]
    assert split_sentences(" ".join(expected), "en") == expected


@pytest.mark.parametrize("seed", range(100))
def test_split_sentences_inside_quotations_preserves_characters(seed):
    rng = Random(seed)
    text = "".join(rng.choices("aB   e\u0301..?!\"'`«»“”()[<\n你。", k=rng.randrange(60)))
    sentences = split_sentences(text, "en", splits_quotations=True)
    assert "".join("".join(sentences).split()) == "".join(text.split())
