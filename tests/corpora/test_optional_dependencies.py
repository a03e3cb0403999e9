"""A reader names the missing extra, and requires it only for input that needs it."""

import sys

import pytest

from hf_syntax import InputError
from hf_syntax.corpora.benchmarks.keyphrases import read_gold_keyphrases
from hf_syntax.corpora.spacing import segment_words
from hf_syntax.corpora.tables import read_table
from hf_syntax.corpora.text_file import TextFile
from tests.support.downstream import write_json_lines


def test_read_table_without_calamine_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    assert read_table(TextFile.from_text("a.csv", "text\nGo."), ["text"])[0].fields == {"text": "Go."}
    with pytest.raises(InputError, match=r"a\.xlsx: .* requires python_calamine.*`spreadsheets` extra"):
        read_table(TextFile.from_text("a.xlsx", ""), ["text"])


def test_segment_words_without_icu_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "icu4py", None)
    assert segment_words("你好 世界") == ["你好", "世界"]
    with pytest.raises(InputError, match=r"requires icu4py.*`icu` extra"):
        segment_words("你好世界")


def test_read_gold_keyphrases_without_nltk_names_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "nltk", None)
    file = write_json_lines(tmp_path / "a.jsonl", [{"text": "a b", "spans": [[0, 3]], "keyphrases": ["a b"]}])
    assert read_gold_keyphrases(file).phrases == [[[(0, 3)]]]
    with pytest.raises(InputError, match=r"requires nltk.*`downstream` extra"):
        read_gold_keyphrases(file, "document")


def test_read_gold_keyphrases_stemmed_references_without_nltk_names_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "nltk", None)
    write_json_lines(tmp_path / "a.test.jsonl", [{"_id_": 1, "sents": ["a b"]}])
    write_json_lines(tmp_path / "stem.doc2references.json", [{"1": ["a b"]}])
    with pytest.raises(InputError, match=r"requires nltk.*`downstream` extra"):
        read_gold_keyphrases(tmp_path)
