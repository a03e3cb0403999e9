from random import Random

import pytest

from hf_syntax import InputError
from hf_syntax.corpora.dependency.documents import DocumentReader
from hf_syntax.corpora.text_file import TextFile


def segment_text(text, input_format="auto", language="en"):
    reader = DocumentReader(None, language, input_format, has_layout=False)
    return list(reader.iter_file(TextFile.from_text("input", text)))


def test_segmentation_english_text_returns_sentences_and_words():
    sentences = segment_text('Dr. Lee didn’t go.  "Why?" she asked.\n\n# no stop\nIt is 3 @.@ 5 m.')
    assert [sentence.words for sentence in sentences[:3]] == [
        ["Dr.", "Lee", "did", "n’t", "go", "."],
        ['"', "Why", "?", '"', "she", "asked", "."],
        ["#", "no", "stop"],
    ]
    assert [sentence.text for sentence in sentences[3:]] == ["It is 3 @.@ 5 m."]


def test_segmentation_language_code_selects_rules():
    assert segment_text("Das ist z.B. gut.", "auto", "de")[0].words == ["Das", "ist", "z.B.", "gut", "."]
    assert [sentence.text for sentence in segment_text("你好。世界。", "auto", "zh")] == ["你好。", "世界。"]
    with pytest.raises(InputError, match="language 'qq'"):
        segment_text("Hello.", "auto", "qq")


@pytest.mark.parametrize("emoji", ["\U0001f469\u200d\U0001f527", "\U0001f44d\U0001f3fd", "\u2764\ufe0f"])
def test_segmentation_composed_emoji_is_one_word(emoji):
    assert segment_text(f"Nice {emoji}{emoji}!")[0].words == ["Nice", emoji, emoji, "!"]


def test_segmentation_pretokenized_line_is_unchanged():
    assert [sentence.words for sentence in segment_text("U.S. , don't . Go\n", "pretokenized")] == [
        ["U.S.", ",", "don't", ".", "Go"]
    ]


@pytest.mark.parametrize("seed", range(30))
def test_segmentation_random_text_preserves_characters(seed):
    text = "".join(Random(seed).choices("aB é.?!\"'()#_-\t\n\xa0\u200b你。🙂", k=120))
    sentences = segment_text(text, "text")
    assert "".join(word for sentence in sentences for word in sentence.words) == "".join(text.split())
    assert all(f"# text = {sentence.text}" in sentence.comments for sentence in sentences)


@pytest.mark.parametrize("text", ["word " * 2001, "x" * 100_000], ids=["words", "characters"])
def test_segmentation_oversized_sentence_raises(text):
    with pytest.raises(InputError, match=r"input, line 2: .* the limit is"):
        segment_text(f"Fine.\n{text}")
