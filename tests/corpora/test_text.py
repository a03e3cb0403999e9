from hf_syntax import load_text
from tests.support.tiny import SAMPLE


def test_load_text_plain_file_or_treebank_returns_sentences(tmp_path):
    (tmp_path / "a.txt").write_bytes("One cat. Two dogs.\r\n\r\n1\tThree\r\n".encode("utf-8-sig"))
    assert load_text(tmp_path / "a.txt")["text"] == ["One cat.", "Two dogs.", "1 Three"]
    assert "I don't like crowded trains." in load_text(SAMPLE, "train")["text"]
