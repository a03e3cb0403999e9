from random import Random

import pytest

from hf_syntax import InputError
from hf_syntax.corpora.documents import Document, read_documents
from tests.support.downstream import write_json_lines


def test_document_from_text_irregular_whitespace_returns_original_words():
    text = "A title\r\n\r\n Web-based  (cafe\u0301)\r\n\tplatforms work. They do."
    assert Document.from_text("", text).get_words() == [
        ["A", "title"],
        ["Web-based", "(", "cafe\u0301", ")", "platforms", "work", "."],
        ["They", "do", "."],
    ]


@pytest.mark.parametrize("seed", range(20))
def test_document_from_text_random_text_preserves_characters(seed):
    rng = Random(seed)
    text = "".join(rng.choices([*"aB1 .-'\"(\n\t。漢é\u200b\u00a0\u2028", "Dr. ", "\r\n\r\n"], k=80))
    words = [word for sentence in Document.from_text("", text).get_words() for word in sentence]
    assert "".join(words) == "".join(text.split()) and all(words)


def test_read_documents_source_and_unit_determine_boundaries(tmp_path):
    (tmp_path / "a.txt").write_text("One\nwrapped.\n\nTwo.\n")
    documents = read_documents(str(tmp_path))
    assert [(document.id, document.text) for document in documents] == [("1", "One wrapped."), ("4", "Two.")]
    assert [document.id for document in read_documents(str(tmp_path), unit="lines")] == ["1", "2", "4"]
    (tmp_path / "b.txt").write_text("Three.")
    assert [len(document.sentences) for document in read_documents(str(tmp_path))] == [2, 1]
    assert read_documents(str(tmp_path), unit="lines")[-1].id == f"{tmp_path / 'b.txt'}:1"
    (tmp_path / "c.csv").write_text('ID,Text\nx,"One,\ntwo."\n')
    assert read_documents(str(tmp_path / "c.csv")) == [Document.from_text("x", "One,\ntwo.")]
    write_json_lines(tmp_path / "d.jsonl", [{"_id_": 7, "sents": ["a.b c", "d"]}, {"body": "x"}])
    with pytest.raises(InputError, match=r"d.jsonl, line 2: no `text`"):
        read_documents(str(tmp_path / "d.jsonl"))
