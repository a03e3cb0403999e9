import csv
import io

import pytest

from hf_syntax import InputError
from hf_syntax.corpora.stimuli import read_stimuli
from hf_syntax.corpora.text_file import TextFile

ROWS = [["item", "Sentence", "note"], ["1", '"Go," she said.', "a;b"], ["2", "Größe, ja", ""]]


def read_text_stimuli(name, text, **options):
    return read_stimuli([TextFile.from_text(name, text)], **options)


def format_table(**dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(ROWS)
    return text.getvalue()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", format_table()),
        ("<stdin>", format_table().replace("\r\n", ",\n")),
        ("a.CSV", "\ufeff" + format_table(delimiter=";") + ";;\r\n"),
        ("excel.tsv", format_table(delimiter="\t")),
        ("r.tsv", format_table(delimiter="\t", quoting=csv.QUOTE_ALL)),
        ("<stdin>", "\n\n".join(map("\t".join, ROWS))),
    ],
)
def test_read_stimuli_any_dialect_returns_same_rows(name, text):
    assert [(stimulus.text, stimulus.columns) for stimulus in read_text_stimuli(name, text)] == [
        (sentence, {"item": item, "note": note}) for item, sentence, note in ROWS[1:]
    ]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "id,sentence\n1,Go, now", "a.csv, line 2: 3 columns"),
        ("a.csv", 'id,sentence\n1,"Go\n2,on', "a.csv, line 2: check this row's quotation"),
        ("a.csv", "id,sentence\n1,Go\n2, ", "line 3: the sentence is empty"),
        ("a.csv", "id,stimulus\n1,Go", "no column 'sentence' or 'text'"),
        ("a.csv", "sentence,text\n1,Go", "choose with --column"),
        ("a.csv", "id,id,text\n1,1,Go", "same name"),
        ("a.tsv", 'id\ttext\n1\t"Go, now"', "line 2: these quotation marks may be"),
        ("a.txt", "Go\n" + "on " * 2001, "line 2: the sentence has 2,001 words"),
    ],
)
def test_read_stimuli_invalid_input_raises(name, text, message):
    with pytest.raises(InputError, match=message):
        read_text_stimuli(name, text)


def test_read_stimuli_blank_line_or_column_separates_documents():
    for stimuli in (
        read_text_stimuli("a.txt", "text, sentence\nb\n\n\nc"),
        read_text_stimuli("a.csv", "story,s\n1,a\n1,b\n2,c", column="s", document_column="story"),
    ):
        first, second, third = (stimulus.document for stimulus in stimuli)
        assert first == second != third
